"""An agent's requests in one episode. Each reply that reaches the agent is scored once, and no other."""

import asyncio
import hashlib
from dataclasses import dataclass, replace
from typing import Any

from fastapi import Request

from isograd.config.fields import flag
from isograd.endpoint.conversation import Conversation
from isograd.endpoint.protocols.answer import Answer
from isograd.endpoint.protocols.request import ChatRequest, Json
from isograd.endpoint.protocols.validation import FieldError
from isograd.sampling.settings import Sampling

_RESEND_HEADER = "x-stainless-retry-count"  # of OpenAI's and Anthropic's clients


@dataclass
class _Exchange:
    """One reply, and the HTTP requests that have asked for it.

    resends: the highest count that any of them stated. waiting: how many of them are open.
    """

    chat: ChatRequest
    answering: asyncio.Task[Answer]
    resends: int = 0
    waiting: int = 0
    is_delivered: bool = False

    @property
    def has_failed(self) -> bool:
        return self.answering.done() and (self.answering.cancelled() or self.answering.exception() is not None)


class EpisodeCalls:
    """distribution: the run's temperature, top_k and top_p, from which a request may not depart."""

    def __init__(self, conversation: Conversation, tokenizer: Any, distribution: Json) -> None:
        self._conversation, self._tokenizer, self._distribution = conversation, tokenizer, distribution
        self._exchanges: dict[bytes, list[_Exchange]] = {}  # by the digest of their request
        self._delivered: list[_Exchange] = []

    async def answer(self, request: Request, chat: ChatRequest) -> Answer:
        """If this is cancelled, sampling goes on: a client that has timed out is about to ask again."""
        exchange = await self._exchange_for(request, chat)
        exchange.waiting += 1
        try:
            answer = await asyncio.shield(exchange.answering)
        finally:
            exchange.waiting -= 1
        if not exchange.is_delivered:
            exchange.is_delivered = True
            self._delivered.append(exchange)
        return answer

    def count_tokens(self, chat: ChatRequest) -> int:
        """The length of this request's prompt. Asking uses no turn."""
        options = self._conversation.options_for(chat.forbids_reasoning)
        return len(self._conversation.prompt_for(chat.messages, chat.tools, options).ids)

    async def close(self) -> None:
        """Stop sampling, and take the replies that never reached the agent out of the conversation."""
        undelivered = [one for alike in self._exchanges.values() for one in alike if not one.is_delivered]
        for exchange in undelivered:
            exchange.answering.cancel()
        for answer in await asyncio.gather(*(one.answering for one in undelivered), return_exceptions=True):
            if isinstance(answer, Answer):
                self._conversation.discard(answer.reply.call)

    @property
    def answers(self) -> list[Answer]:
        """Those that reached the agent, in that order."""
        return [exchange.answering.result() for exchange in self._delivered]

    @property
    def messages(self) -> list[Json]:
        """Each reply, after what its request had added since the model's last turn. The first request is left out."""
        messages: list[Json] = []
        for exchange in self._delivered:
            history = exchange.chat.messages
            last_turn = max((i for i, message in enumerate(history) if message["role"] == "assistant"), default=-1)
            added = history[last_turn + 1 :] if messages else []
            messages += [*added, exchange.answering.result().reply.message]
        return messages

    async def _exchange_for(self, request: Request, chat: ChatRequest) -> _Exchange:
        """That of an earlier request, if this one repeats it by accident. Otherwise a new one."""
        settings = self._settings(chat)
        key = request.headers.get("idempotency-key", "")
        digest = hashlib.sha256(f"{request.url.path} {key} ".encode() + await request.body()).digest()
        count = request.headers.get(_RESEND_HEADER, "")
        resends = int(count[:9]) if count.isdecimal() else 0

        alike = self._exchanges.setdefault(digest, [])
        usable = [exchange for exchange in reversed(alike) if not exchange.has_failed]
        abandoned = [one for one in usable if not one.is_delivered and not one.waiting]
        # Of several equal requests that are all resent, each finds its own, since a count is taken only once.
        marked = usable if key or resends else []
        marked.sort(key=lambda one: (one.resends >= resends, one.is_delivered))
        exchange = next(iter(abandoned + marked), None)
        if exchange is None:
            exchange = _Exchange(chat, asyncio.create_task(self._sample(chat, settings)))
            alike.append(exchange)
        exchange.resends = max(exchange.resends, resends)
        return exchange

    async def _sample(self, chat: ChatRequest, settings: Sampling) -> Answer:
        options = self._conversation.options_for(chat.forbids_reasoning)
        return Answer(await self._conversation.reply(chat.messages, chat.tools, settings, options), self._tokenizer)

    def _settings(self, chat: ChatRequest) -> Sampling:
        """A request may shorten its reply, but not change the distribution: the loss knows only the run's."""
        if chat.seed is not None:
            raise FieldError("seed", "it would make a group's episodes all alike. Leave it out, and use --seed")
        for name, own in self._distribution.items():
            if chat.sampling.get(name, own) != own:
                raise FieldError(
                    name,
                    f"the request has {chat.sampling[name]}, but the run samples and trains with {own}. Leave it out, "
                    f"or set {flag(name)}",
                )
        defaults = self._conversation.settings
        settings = chat.settings(defaults)
        return replace(settings, max_new_tokens=min(settings.max_new_tokens, defaults.max_new_tokens))

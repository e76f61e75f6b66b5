"""Answer an agent's requests in one episode. Each reply that reaches the agent is scored once, and no other is."""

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

_RESEND_HEADER = "x-stainless-retry-count"  # OpenAI's and Anthropic's clients count their retries in it


@dataclass
class _Exchange:
    """Tracks one reply, and the HTTP requests that have asked for it."""

    chat: ChatRequest
    answering: asyncio.Task[Answer]
    resends: int = 0  # the highest retry count that any of the requests stated
    waiting: int = 0  # how many of the requests are open
    is_delivered: bool = False

    @property
    def has_failed(self) -> bool:
        return self.answering.done() and (self.answering.cancelled() or self.answering.exception() is not None)


class EpisodeCalls:
    """Holds one episode's replies. A request must keep to `distribution`: the run's temperature, top_k and top_p."""

    def __init__(self, conversation: Conversation, tokenizer: Any, distribution: Json) -> None:
        self._conversation, self._tokenizer, self._distribution = conversation, tokenizer, distribution
        self._exchanges: dict[bytes, list[_Exchange]] = {}  # by the digest of their request
        self._delivered: list[_Exchange] = []

    async def answer(self, request: Request, chat: ChatRequest) -> Answer:
        """Return the request's reply. If this is cancelled, sampling goes on, since a timed-out client will retry."""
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
        """Return the length of the request's prompt in tokens. This uses no turn."""
        return self._conversation.count_tokens(chat.messages, chat.tools, chat.forbids_reasoning)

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
        """Return the answers that reached the agent, in the order in which they did."""
        return [exchange.answering.result() for exchange in self._delivered]

    @property
    def messages(self) -> list[Json]:
        """Return the transcript after the first request: each reply, preceded by the new messages of its request."""
        messages: list[Json] = []
        for exchange in self._delivered:
            history = exchange.chat.messages
            last_turn = max((i for i, message in enumerate(history) if message["role"] == "assistant"), default=-1)
            added = history[last_turn + 1 :] if messages else []
            messages += [*added, exchange.answering.result().reply.message]
        return messages

    async def _exchange_for(self, request: Request, chat: ChatRequest) -> _Exchange:
        """Return the exchange of an earlier request if this request is a retry of it, and otherwise start one."""
        settings = self._settings(chat)
        key = request.headers.get("idempotency-key", "")
        digest = hashlib.sha256(f"{request.url.path} {key} ".encode() + await request.body()).digest()
        count = request.headers.get(_RESEND_HEADER, "")
        resends = int(count[:9]) if count.isdecimal() else 0

        alike = self._exchanges.setdefault(digest, [])
        usable = [exchange for exchange in reversed(alike) if not exchange.has_failed]
        abandoned = [one for one in usable if not one.is_delivered and not one.waiting]
        # Several equal requests may all be retried. Each finds its own reply, by preferring one that has not yet
        # seen this retry count.
        retried = usable if key or resends else []
        retried.sort(key=lambda one: (one.resends >= resends, one.is_delivered))
        exchange = next(iter(abandoned + retried), None)
        if exchange is None:
            exchange = _Exchange(chat, asyncio.create_task(self._sample(chat, settings)))
            alike.append(exchange)
        exchange.resends = max(exchange.resends, resends)
        return exchange

    async def _sample(self, chat: ChatRequest, settings: Sampling) -> Answer:
        options = self._conversation.options_for(chat.forbids_reasoning)
        return Answer(await self._conversation.reply(chat.messages, chat.tools, settings, options), self._tokenizer)

    def _settings(self, chat: ChatRequest) -> Sampling:
        """Return the request's settings. It may shorten its reply, but the loss assumes the run's distribution."""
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

"""The server's side of the OpenAI and Anthropic routes: which models there are, and who may ask how much."""

import asyncio
import json
import secrets
import threading
from collections.abc import Coroutine, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from fastapi import HTTPException, Request
from fastapi.concurrency import run_in_threadpool

from isograd.core.errors import require
from isograd.endpoint.conversation import Conversation
from isograd.endpoint.protocols.answer import Answer
from isograd.endpoint.protocols.request import ChatRequest
from isograd.sampling.request import Seed
from isograd.sampling.settings import Sample, Sampling
from isograd.server.backend.sampling import DEFAULT_NEW_TOKENS
from isograd.server.connections import max_connections
from isograd.server.guard import STATUSES, authorise, read_body
from isograd.server.jobs import BusyError
from isograd.server.service.sampling import SamplingService
from isograd.server.service.service import Service
from isograd.server.store import CheckpointKey, MissingError

T = TypeVar("T")
_MAX_CHARACTERS_PER_TOKEN = 64  # on average. A longer text cannot fit the model, and is not even tokenised


class ChatHost:
    """A `Host` that keeps nothing between requests: each brings its whole history."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._open, self._max_open = 0, max_connections() // 3  # each holds a connection until it is answered

    async def admit(self, request: Request) -> bytes:
        """See `Host`."""
        await authorise(request)
        return await read_body(request)

    async def model_names(self) -> list[str]:
        """The base model's names, and the paths of its saved sampler weights."""
        names = self._service.config.names
        stored = await run_in_threadpool(self._service.store.listing)
        paths = [
            key.path() for key, header in stored if key.kind == "sampler_weights" and header["base_model"] in names
        ]
        return names + paths

    async def check_model(self, name: str) -> None:
        """The name must be one of the base model's, or the path of a checkpoint."""
        names = self._service.config.names
        if name in names:
            return
        with _with_status():
            if "://" not in name:
                raise MissingError(
                    f"this server has no model {name[:200]!r}. Ask for {' or '.join(names)}, or for the path that "
                    "save_weights_for_sampler gave"
                )
            await run_in_threadpool(self._service.store.file, CheckpointKey.parse(name))

    async def count_tokens(self, request: Request, chat: ChatRequest) -> int:
        """See `Host`."""
        await self.check_model(chat.model)
        return await self._off_the_servers_loop(self._count_tokens(chat))

    async def answer(self, request: Request, chat: ChatRequest) -> Answer:
        """See `Host`."""
        await self.check_model(chat.model)
        return await self._off_the_servers_loop(self._answer(chat))

    async def _off_the_servers_loop(self, work: Coroutine[Any, Any, T]) -> T:
        self._open += 1
        try:
            with _with_status():
                if self._open > self._max_open:
                    work.close()
                    raise BusyError(f"the server holds {self._max_open} chat requests open. Try again")
                return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self._loop))
        finally:
            self._open -= 1

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        """Chats are rendered and tokenised on a thread of their own, so that a long one never delays a heartbeat."""
        loop = asyncio.new_event_loop()
        threading.Thread(target=loop.run_forever, daemon=True).start()
        return loop

    async def _count_tokens(self, chat: ChatRequest) -> int:
        conversation = self._conversation_for(chat)
        options = conversation.options_for(chat.forbids_reasoning)
        return len(conversation.prompt_for(chat.messages, chat.tools, options).ids)

    async def _answer(self, chat: ChatRequest) -> Answer:
        conversation = self._conversation_for(chat)
        options = conversation.options_for(chat.forbids_reasoning)
        reply = await conversation.reply(chat.messages, chat.tools, template_options=options)
        return Answer(reply, self._service.encoder.tokenizer)

    def _conversation_for(self, chat: ChatRequest) -> Conversation:
        service, encoder = self._service, self._service.encoder
        size = len(json.dumps([chat.messages, chat.tools], ensure_ascii=False))
        require(
            size <= _MAX_CHARACTERS_PER_TOKEN * encoder.max_length,
            f"the messages have {size} characters, far more than the maximum context length of {encoder.max_length} "
            "tokens. Shorten them",
        )
        generator = _ServedGenerator(service.sampling, None if chat.model in service.config.names else chat.model, size)
        seed = secrets.randbits(63) if chat.seed is None else chat.seed % 2**64
        settings = chat.settings(Sampling(max_new_tokens=service.max_length or DEFAULT_NEW_TOKENS))
        return Conversation(encoder, generator, settings, (seed,))


@contextmanager
def _with_status() -> Iterator[None]:
    """The routes would answer these errors with a 400."""
    try:
        yield
    except (MissingError, BusyError) as error:
        raise HTTPException(STATUSES[type(error)], str(error)) from None


@dataclass(frozen=True)
class _ServedGenerator:
    """A `Generator` for the base model or a checkpoint. `size` is what its request takes of the server's queue."""

    sampling: SamplingService
    path: str | None
    size: int

    async def generate(self, prompt: Sequence[int], settings: Sampling, seed: Seed) -> Sample:
        """See `Generator`."""
        seeds = (seed,) if isinstance(seed, int) else tuple(seed)
        result = await asyncio.wrap_future(self.sampling.sample_once(self.path, prompt, settings, seeds, self.size))
        return result.samples[0]

"""Supply the server's models and limits to the OpenAI and Anthropic routes."""

import asyncio
import json
import secrets
from collections.abc import Coroutine, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from fastapi import HTTPException, Request
from fastapi.concurrency import run_in_threadpool
from typing_extensions import override

from isograd.core.errors import require
from isograd.endpoint.conversation import Conversation
from isograd.endpoint.protocols.answer import Answer
from isograd.endpoint.protocols.openai_completions import Completion, CompletionRequest, response
from isograd.endpoint.protocols.request import ChatRequest, Json
from isograd.endpoint.routes import Host
from isograd.images.image import Image
from isograd.images.messages import images_in
from isograd.runtime.event_loop import BackgroundLoop
from isograd.sampling.generator import Generator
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


class ChatHost(Host):
    """Answers chat requests. It keeps nothing between them, since each request brings its whole history."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._open, self._max_open = 0, max_connections() // 3  # each holds a connection until it is answered
        # Chats are rendered and tokenised on a thread of their own, so that a long one never delays a heartbeat.
        self._loop = BackgroundLoop()  # never closed, since it is needed until the process ends

    @override
    async def admit(self, request: Request) -> bytes:
        await authorise(request)
        return await read_body(request)

    async def model_names(self) -> list[str]:
        """Return the base model's names, and the paths of the sampler weights that were saved from it."""
        names = self._service.config.names
        stored = await run_in_threadpool(self._service.store.listing)
        keys = [key for key, header in stored if header["base_model"] in names]
        return names + [key.path() for key in keys if key.kind == "sampler_weights"]

    async def check_model(self, name: str) -> None:
        """Raise a 404 unless the name is one of the base model's, or the path of a checkpoint."""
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

    @override
    async def count_tokens(self, request: Request, chat: ChatRequest) -> int:
        await self.check_model(chat.model)
        return await self._run_in_background(self._count_tokens(chat))

    @override
    async def answer(self, request: Request, chat: ChatRequest) -> Answer:
        await self.check_model(chat.model)
        return await self._run_in_background(self._answer(chat))

    async def complete(self, asked: CompletionRequest) -> Json:
        """Continue each prompt as plain text, with no chat template, and return the response's body."""
        await self.check_model(asked.model)
        return await self._run_in_background(self._complete(asked))

    async def _complete(self, asked: CompletionRequest) -> Json:
        service, tokenizer = self._service, self._service.encoder.tokenizer
        checkpoint = None if asked.model in service.config.names else asked.model
        seed = secrets.randbits(63) if asked.seed is None else asked.seed % 2**64
        most = _MAX_CHARACTERS_PER_TOKEN * service.encoder.max_length
        require(max(map(len, asked.prompt)) <= most, "a prompt is far above the maximum context length. Shorten it")
        prompts = [tokenizer.encode(prompt) if isinstance(prompt, str) else prompt for prompt in asked.prompt]
        completions = []
        with ExitStack() as unless_done:
            started = []
            for place, ids in enumerate(prompts):
                started.append(
                    service.sampling.sample_once(
                        checkpoint, ids, asked.settings, (seed, place), len(ids), asked.logprobs
                    )
                )
                unless_done.callback(started[-1].cancel)
            for ids, future in zip(prompts, started, strict=True):
                result = await asyncio.wrap_future(future)
                completions.append(Completion(ids, result.samples[0], result.ranked))
        return response(asked, completions, tokenizer)

    async def _run_in_background(self, work: Coroutine[Any, Any, T]) -> T:
        self._open += 1
        try:
            with _with_status():
                if self._open > self._max_open:
                    work.close()
                    raise BusyError(f"the server holds {self._max_open} chat requests open. Try again")
                return await asyncio.wrap_future(self._loop.submit(work))
        finally:
            self._open -= 1

    async def _count_tokens(self, chat: ChatRequest) -> int:
        return self._conversation_for(chat).count_tokens(chat.messages, chat.tools, chat.forbids_reasoning)

    async def _answer(self, chat: ChatRequest) -> Answer:
        conversation = self._conversation_for(chat)
        options = conversation.options_for(chat.forbids_reasoning)
        reply = await conversation.reply(chat.messages, chat.tools, template_options=options)
        return Answer(reply, self._service.encoder.tokenizer)

    def _conversation_for(self, chat: ChatRequest) -> Conversation:
        service, encoder = self._service, self._service.encoder
        size = len(json.dumps([chat.messages, chat.tools], ensure_ascii=False, default=str))
        require(
            size <= _MAX_CHARACTERS_PER_TOKEN * encoder.max_length,
            f"the messages have {size} characters, far more than the maximum context length of {encoder.max_length} "
            "tokens. Shorten them",
        )
        checkpoint = None if chat.model in service.config.names else chat.model
        images = set(images_in(chat.messages))
        generator = _ServedGenerator(service.sampling, checkpoint, size + sum(len(x.content()) for x in images))
        seed = secrets.randbits(63) if chat.seed is None else chat.seed % 2**64
        settings = chat.settings(Sampling(max_new_tokens=service.max_length or DEFAULT_NEW_TOKENS))
        settings = replace(settings, excluded=encoder.media_ids) if images else settings
        return Conversation(encoder, generator, settings, (seed,))


@contextmanager
def _with_status() -> Iterator[None]:
    """Give a `MissingError` or a `BusyError` its own HTTP status. The routes would otherwise answer with a 400."""
    try:
        yield
    except (MissingError, BusyError) as error:
        raise HTTPException(STATUSES[type(error)], str(error)) from None


@dataclass(frozen=True)
class _ServedGenerator(Generator):
    """Samples from the base model or a checkpoint, through the server's queue."""

    sampling: SamplingService
    path: str | None  # the checkpoint, or None for the base model
    size: int  # what the request counts towards the queue's limit on bytes

    @override
    async def generate(
        self, prompt: Sequence[int], settings: Sampling, seed: Seed, images: Sequence[Image] = ()
    ) -> Sample:
        seeds = (seed,) if isinstance(seed, int) else tuple(seed)
        started = self.sampling.sample_once(self.path, prompt, settings, seeds, self.size, images=images)
        result = await asyncio.wrap_future(started)
        return result.samples[0]

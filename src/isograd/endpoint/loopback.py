"""Serve the OpenAI and Anthropic routes to a training run's agents, on a loopback port."""

import asyncio
import secrets
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import uvicorn
from fastapi import FastAPI, HTTPException, Request
from starlette.requests import ClientDisconnect
from typing_extensions import override

from isograd.data.limits import MAX_WRITTEN_CHARACTERS
from isograd.endpoint.episode_calls import EpisodeCalls
from isograd.endpoint.protocols.answer import Answer
from isograd.endpoint.protocols.request import ChatRequest
from isograd.endpoint.routes import Host, api_key, create_router
from isograd.runtime.open_files import raise_open_file_limit

_BACKLOG = 4096
_KEEP_ALIVE_SECONDS = 75  # longer than clients keep a connection, so that none is closed under a request


class LoopbackEndpoint(Host):
    """Gives each running episode an API key. It serves on the event loop on which it is created, until `close`."""

    def __init__(self, model_name: str) -> None:
        self._model_name = model_name
        self._episodes: dict[str, EpisodeCalls] = {}  # by key
        raise_open_file_limit()  # each episode holds both ends of a connection
        listener = socket.socket(proto=socket.IPPROTO_TCP)  # without it, asyncio leaves Nagle's delay on
        listener.bind(("127.0.0.1", 0))
        listener.listen(_BACKLOG)
        self.base_url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"

        app = FastAPI(openapi_url=None)
        app.include_router(create_router(self))
        config = uvicorn.Config(
            app,
            lifespan="off",
            ws="none",
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            log_config=None,  # leave the user's logging configuration alone
            access_log=False,
        )
        self._server = uvicorn.Server(config)
        self._serving = asyncio.create_task(self._server.serve([listener]))

    @asynccontextmanager
    async def key_for(self, calls: EpisodeCalls) -> AsyncIterator[str]:
        """Yield an API key whose requests go to `calls`. When the block ends, the key expires and the calls close."""
        key = f"isograd-{secrets.token_urlsafe(24)}"
        self._episodes[key] = calls
        try:
            yield key
        finally:
            del self._episodes[key]
            await calls.close()

    async def close(self) -> None:
        """Free the port, without waiting for the connections that a hung agent holds."""
        self._server.should_exit = self._server.force_exit = True
        for connection in list(self._server.server_state.connections):
            connection.transport.abort()
        await self._serving

    @override
    async def admit(self, request: Request) -> bytes:
        self._calls_of(request)
        if int(request.headers.get("content-length", 0)) > MAX_WRITTEN_CHARACTERS:
            raise HTTPException(413, f"the request is over {MAX_WRITTEN_CHARACTERS // 2**20} MiB")
        try:
            return await request.body()
        except ClientDisconnect:
            raise HTTPException(400, "the connection was closed before the end of the request") from None

    @override
    async def model_names(self) -> list[str]:
        return [self._model_name]

    async def check_model(self, name: str) -> None:
        """Accept any name, since every request gets the model that is being trained."""

    @override
    async def count_tokens(self, request: Request, chat: ChatRequest) -> int:
        return self._calls_of(request).count_tokens(chat)

    @override
    async def answer(self, request: Request, chat: ChatRequest) -> Answer:
        try:
            return await self._calls_of(request).answer(request, chat)
        except asyncio.CancelledError:
            self._calls_of(request)  # raises a 401 if the episode has ended meanwhile
            raise

    def _calls_of(self, request: Request) -> EpisodeCalls:
        if calls := self._episodes.get(api_key(request)):
            return calls
        raise HTTPException(401, "the API key is wrong, or its episode is over. Use the api_key of each episode")

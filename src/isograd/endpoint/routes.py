"""Define the OpenAI and Anthropic routes, which both `--agent` and `isograd serve` use."""

import asyncio
import json
import logging
from collections.abc import Awaitable, Callable
from functools import partial
from types import ModuleType
from typing import Protocol, TypeVar

from fastapi import APIRouter, HTTPException, Request, Response

from isograd.core.errors import InputError
from isograd.endpoint.protocols import anthropic_messages, openai_chat, openai_responses
from isograd.endpoint.protocols.answer import Answer, server_sent_event
from isograd.endpoint.protocols.openai_completions import CompletionRequest
from isograd.endpoint.protocols.request import ChatRequest, Json
from isograd.endpoint.protocols.validation import FieldError, field_errors, parse_json

# Each protocol is a module with the functions `read`, `response`, `stream` and `error`, and a `HISTORY_FIELD`.
_CHAT_ROUTES = {"/chat/completions": openai_chat, "/responses": openai_responses, "/messages": anthropic_messages}
_COUNTING_ROUTES = {"/responses/input_tokens": openai_responses, "/messages/count_tokens": anthropic_messages}
# OpenAI's client wants a base URL that ends in /v1, and Anthropic's client adds another /v1 to the same URL.
_PREFIXES = ("/v1", "/v1/v1")
_CLIENT_HAS_LEFT = 499
T = TypeVar("T")


class Host(Protocol):
    """Supplies the models behind the routes. Its `HTTPException` keeps its status, and its `InputError` is a 400."""

    async def admit(self, request: Request) -> bytes:
        """Check the request's API key and size, and return its body."""

    async def model_names(self) -> list[str]:
        """Return the names that /v1/models lists."""

    async def check_model(self, name: str) -> None:
        """Raise a 404 unless a request may ask for this model."""

    async def count_tokens(self, request: Request, chat: ChatRequest) -> int:
        """Return the length of the request's prompt in tokens."""

    async def answer(self, request: Request, chat: ChatRequest) -> Answer:
        """Sample the reply, either honouring or rejecting `chat.sampling` and `chat.seed`.

        The call is cancelled if the client disconnects. If it returns, the answer is sent.
        """


_Handler = Callable[[Host, Request, bytes], Awaitable[Response]]
_Complete = Callable[[CompletionRequest], Awaitable[Json]]


def create_router(host: Host, complete: _Complete | None = None) -> APIRouter:
    """Return a router with every route under /v1. That for plain text exists only if `complete` can answer it."""
    router = APIRouter()

    def add(path: str, methods: list[str], handle: _Handler, protocol: ModuleType | None = None) -> None:
        """Add a route that admits its request first. It reports errors in `protocol`, or else in the client's."""

        async def respond(request: Request) -> Response:
            return await handle(host, request, await host.admit(request))

        async def route(request: Request) -> Response:
            clients_protocol = anthropic_messages if "anthropic-version" in request.headers else openai_chat
            return await _or_error(protocol or clients_protocol, respond(request))

        for method in methods:
            router.add_api_route(path, route, methods=[method])

    for prefix in _PREFIXES:
        for path, protocol in _CHAT_ROUTES.items():
            add(prefix + path, ["POST"], partial(_chat, protocol), protocol)
        for path, protocol in _COUNTING_ROUTES.items():
            add(prefix + path, ["POST"], partial(_count_tokens, protocol), protocol)
        if complete:
            add(f"{prefix}/completions", ["POST"], partial(_completions, complete), openai_chat)
        add(f"{prefix}/models", ["GET"], _list_models)
        add(f"{prefix}/models/{{name:path}}", ["GET"], _retrieve_model)
    add("/v1/{rest:path}", ["GET", "POST", "PUT", "PATCH", "DELETE"], _refuse_route)
    return router


def api_key(request: Request) -> str:
    """Return the API key from OpenAI's or Anthropic's header, or an empty string if there is none."""
    return request.headers.get("x-api-key") or request.headers.get("authorization", "").removeprefix("Bearer ")


def _read(protocol: ModuleType, body: bytes) -> ChatRequest:
    with field_errors():
        return protocol.read(parse_json(body))


async def _chat(protocol: ModuleType, host: Host, request: Request, body: bytes) -> Response:
    """Answer a chat request. A stream starts only once the reply is complete, so it too can fail with a status."""
    chat = _read(protocol, body)
    if chat.messages[-1]["role"] == "assistant":
        cause = "it ends in the assistant's turn, and continuing a partial reply is not supported"
        raise FieldError(protocol.HISTORY_FIELD, cause)
    answer = await _unless_client_leaves(request, asyncio.ensure_future(host.answer(request, chat)))
    if chat.stream:
        return Response("".join(protocol.stream(chat, answer)), media_type="text/event-stream")
    return _json_response(protocol.response(chat, answer))


async def _completions(complete: _Complete, _host: Host, request: Request, body: bytes) -> Response:
    with field_errors():
        asked = CompletionRequest.model_validate(parse_json(body))
    result = await _unless_client_leaves(request, asyncio.ensure_future(complete(asked)))
    if asked.stream:
        return Response(server_sent_event(result) + "data: [DONE]\n\n", media_type="text/event-stream")
    return _json_response(result)


async def _unless_client_leaves(request: Request, answering: asyncio.Future[T]) -> T:
    async def cancel_on_disconnect() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        answering.cancel()

    watching = asyncio.ensure_future(cancel_on_disconnect())
    try:
        await asyncio.wait([answering])
    finally:
        watching.cancel()
        answering.cancel()
    if answering.cancelled():
        raise HTTPException(_CLIENT_HAS_LEFT, "the request was cancelled")
    return answering.result()


async def _count_tokens(protocol: ModuleType, host: Host, request: Request, body: bytes) -> Response:
    tokens = await host.count_tokens(request, _read(protocol, body))
    return _json_response(protocol.token_count(tokens))


async def _list_models(host: Host, _request: Request, _body: bytes) -> Response:
    models = [_model(name) for name in await host.model_names()]
    return _json_response({"object": "list", "data": models, "has_more": False})


async def _retrieve_model(host: Host, request: Request, _body: bytes) -> Response:
    name = request.path_params["name"]
    await host.check_model(name)
    return _json_response(_model(name))


def _model(name: str) -> Json:
    """Describe a model with the fields of both OpenAI and Anthropic."""
    for_openai = {"object": "model", "created": 0, "owned_by": "isograd"}
    for_anthropic = {"type": "model", "created_at": "1970-01-01T00:00:00Z", "lifecycle": "active"}
    return {"id": name, "display_name": name} | for_openai | for_anthropic


async def _refuse_route(_host: Host, request: Request, _body: bytes) -> Response:
    served = ", ".join(f"/v1{path}" for path in _CHAT_ROUTES)
    raise HTTPException(404, f"{request.method} {request.url.path[:200]} is not served. For a reply, POST to {served}")


async def _or_error(protocol: ModuleType, responding: Awaitable[Response]) -> Response:
    field = None
    try:
        return await responding
    except HTTPException as error:
        status, message = error.status_code, error.detail
    except InputError as error:
        status, message = 400, str(error)
        field = error.field if isinstance(error, FieldError) else None
    except Exception as error:
        logging.getLogger("isograd").exception("a request failed")
        status, message = 500, f"{type(error).__name__}: {error}"
    return _json_response(protocol.error(status, message, field), status)


def _json_response(body: Json, status: int = 200) -> Response:
    return Response(json.dumps(body), status, media_type="application/json")

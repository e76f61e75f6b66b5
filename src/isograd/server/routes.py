"""Define the HTTP routes. A route written with `def` runs on a thread pool, so a large body delays no heartbeat."""

import time
import uuid
from collections.abc import AsyncIterator
from typing import Any
from urllib.parse import quote

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import FileResponse, JSONResponse

from isograd.core.errors import InputError
from isograd.endpoint.routes import create_router
from isograd.server.chat import ChatHost
from isograd.server.connections import LongPolls
from isograd.server.guard import LINK_SECONDS, STATUSES, Body, Signer, authorise
from isograd.server.jobs import Job
from isograd.server.requests import Address, CheckpointQuery, Expiry, Finish, Heartbeat, Poll, parse
from isograd.server.results import Json
from isograd.server.service.catalog import page, timestamp
from isograd.server.service.service import Service
from isograd.server.store import CheckpointKey, MissingError
from isograd.server.wire import address_from_start

_SDK_CONCURRENT_SAMPLES = 2000  # the SDK's own default for each sampling client
_CHECKPOINT = "/training_runs/{model_id}/checkpoints/{kind}/{name}"


def create_app(service: Service, key: str) -> FastAPI:
    """Return the application, with the routes of the Tinker SDK, xorl-client, OpenAI and Anthropic.

    Every route requires `key`, except the health checks and the signed download links.
    """
    app = FastAPI(openapi_url=None)
    app.state.config, app.state.key = service.config, key
    api = APIRouter(prefix="/api/v1", dependencies=[Depends(authorise)])
    _add_session_routes(api, service)
    _add_training_routes(api, service)
    _add_sampling_routes(api, service)
    _add_checkpoint_routes(api, service)
    _add_download_routes(app, api, service)

    @app.get("/health")
    @app.get("/api/v1/healthz")
    async def health() -> Json:
        return {"status": "ok"}

    @app.exception_handler(InputError)
    async def refuse(_: Request, error: InputError) -> Response:
        return JSONResponse({"detail": str(error)}, STATUSES.get(type(error), 400))

    app.include_router(api)
    host = ChatHost(service)
    app.include_router(create_router(host, host.complete))
    return app


def _add_session_routes(api: APIRouter, service: Service) -> None:
    polls = LongPolls()

    @api.post("/client/config")
    async def client_config() -> Json:
        return {
            # With parallel chunks, the SDK sends a call's first chunk last, and hangs if another is rejected.
            "parallel_fwdbwd_chunks": False,
            "sample_max_concurrent_requests": min(polls.limit, _SDK_CONCURRENT_SAMPLES),
        }

    @api.post("/client/dynamic_config")
    async def dynamic_config() -> Json:
        return {"sample_cancel_enabled": True}

    @api.post("/telemetry")
    async def telemetry() -> Json:
        return {"status": "accepted"}  # the body is never read

    @api.get("/get_server_capabilities")
    async def capabilities() -> Json:
        names = service.config.names
        return {"supported_models": [{"model_name": name, "max_context_length": service.max_length} for name in names]}

    @api.post("/create_session")
    async def create_session() -> Json:
        return {"session_id": uuid.uuid4().hex}

    @api.post("/session_heartbeat")
    async def heartbeat(body: Body) -> Json:
        service.sessions.find(parse(Heartbeat, body).session_id)
        return {}

    @api.post("/sessions/{session_id}/finish")
    async def finish(session_id: str, body: Body) -> Json:
        if parse(Finish, body or b"{}").was_interrupted:
            await run_in_threadpool(service.cleanup.close_session, session_id)
        else:
            await service.cleanup.close_when_done(session_id)
        return {}

    @api.post("/retrieve_future")
    async def retrieve(request: Request, body: Body) -> Response:
        found = service.jobs.find(parse(Poll, body).request_id)
        if found is None:
            raise MissingError(
                "the server does not know this request. If it has restarted, all unsaved state is gone: resume from "
                "a checkpoint. Otherwise the result was not fetched in time (see --max-results)"
            )
        if isinstance(found, Job):
            if not polls.has_room(found.owner):
                return _poll_later(request)
            await polls.wait(found)
            if not found.reply.done():
                return JSONResponse({"queue_state": "active"}, 408)
            found = found.reply.result()
        return Response(found.body, media_type=found.media_type)


def _poll_later(request: Request) -> Response:
    """Tell a client to pause before it polls again. The SDK pauses only after a 429, which is fatal to xorl-client."""
    if "x-tinker-request-type" in request.headers:
        return JSONResponse({"detail": "the server holds too many polls open. Try again"}, 429)
    return JSONResponse({"type": "try_again", "queue_state": "active"})


def _is_protobuf(request: Request) -> bool:
    return "protobuf" in request.headers.get("content-type", "")


def _reporting_refusals(service: Service) -> list[Any]:
    """Return a dependency that tells the model's open step when a request is rejected, and of which kind it was."""

    async def report(request: Request) -> AsyncIterator[None]:
        try:
            yield
        except Exception:
            address = address_from_start(getattr(request.state, "body_start", b""), _is_protobuf(request))
            if address is not None:
                # The SDK's `forward` takes the route of `forward_backward`.
                is_sdk_forward = request.headers.get("x-sdk-method", "").removesuffix("_async").endswith(".forward")
                backward = request.url.path.endswith("/forward_backward") and not is_sdk_forward
                await run_in_threadpool(service.training.note_refusal, address, backward)
            raise

    return [Depends(report)]


def _add_training_routes(api: APIRouter, service: Service) -> None:
    @api.post("/create_model")
    def create_model(body: Body) -> Json:
        return service.training.create_model(body)

    @api.post("/get_info")
    def get_info(body: Body) -> Json:
        return service.catalog.model_info(parse(Address, body).model_id)

    @api.post("/forward_backward", dependencies=_reporting_refusals(service))
    def forward_backward(request: Request, body: Body) -> Json:
        if _is_protobuf(request):
            custom = "forward_backward_custom" in request.headers.get("x-sdk-method", "")
            return service.training.run_proto(body, custom)
        return service.training.run_json(body, backward=True)

    @api.post("/forward", dependencies=_reporting_refusals(service))
    def forward(body: Body) -> Json:
        return service.training.run_json(body, backward=False)

    @api.post("/optim_step")
    def optim_step(body: Body) -> Json:
        return service.training.optim_step(body)

    @api.post("/unload_model")
    def unload_model(body: Body) -> Json:
        return service.training.unload(body)


def _add_sampling_routes(api: APIRouter, service: Service) -> None:
    @api.post("/create_sampling_session")
    def create_sampler(body: Body) -> Json:
        return service.sampling.create(body)

    @api.get("/samplers/{sampler_id}")
    def get_sampler(sampler_id: str) -> Json:
        sampler = service.sampling.find(sampler_id)
        return {"sampler_id": sampler_id, "base_model": service.config.model, "model_path": sampler.model_path}

    @api.post("/asample")
    def sample(body: Body) -> Json:
        return service.sampling.sample(body)

    @api.post("/cancel_future")
    def cancel(body: Body) -> Json:
        service.jobs.cancel_held(parse(Poll, body).request_id, "the client cancelled this request")
        return {}


def _add_checkpoint_routes(api: APIRouter, service: Service) -> None:
    @api.post("/save_weights", dependencies=_reporting_refusals(service))
    def save_weights(body: Body) -> Json:
        return service.training.save(body, "weights")

    @api.post("/save_weights_for_sampler", dependencies=_reporting_refusals(service))
    def save_for_sampler(body: Body) -> Json:
        return service.training.save(body, "sampler_weights")

    @api.post("/save_weights_external", dependencies=_reporting_refusals(service))
    def save_external(body: Body) -> Json:
        return service.training.save(body, "external_weights")

    @api.post("/load_weights")
    def load_weights(body: Body) -> Json:
        return service.training.load_weights(body)

    @api.post("/weights_info")
    def weights_info(body: Body) -> Json:
        return service.catalog.weights_info(parse(CheckpointQuery, body).path)

    @api.get("/training_runs")
    def training_runs(limit: int = 20, offset: int = 0) -> Json:
        return page("training_runs", service.catalog.training_runs(), limit, offset)

    @api.get("/training_runs/{model_id}")
    def training_run(model_id: str) -> Json:
        return service.catalog.training_runs(model_id)[0]

    @api.get("/checkpoints")
    def all_checkpoints(limit: int = 100, offset: int = 0) -> Json:
        return page("checkpoints", service.catalog.checkpoints(), limit, offset)

    @api.get("/training_runs/{model_id}/checkpoints")
    def checkpoints(model_id: str) -> Json:
        return {"checkpoints": service.catalog.checkpoints(model_id)}

    @api.post("/list_checkpoints")
    def xorl_checkpoints(body: Body) -> Json:
        return checkpoints(parse(CheckpointQuery, body).model_id)

    @api.delete(_CHECKPOINT)
    def delete(model_id: str, kind: str, name: str) -> Json:
        service.store.delete(CheckpointKey(model_id, kind, name))
        return {}

    @api.post("/delete_checkpoint")
    def xorl_delete(body: Body) -> Json:
        query = parse(CheckpointQuery, body)
        is_path = "://" in query.checkpoint_id
        key = CheckpointKey.parse(query.checkpoint_id if is_path else f"xorl://{query.model_id}/{query.checkpoint_id}")
        service.store.delete(key)
        return {"success": True, "deleted_path": key.path("xorl")}

    @api.put(f"{_CHECKPOINT}/ttl")
    def set_ttl(model_id: str, kind: str, name: str, body: Body) -> Json:
        service.store.expire_in(CheckpointKey(model_id, kind, name), parse(Expiry, body).ttl_seconds)
        return {}


def _add_download_routes(app: FastAPI, api: APIRouter, service: Service) -> None:
    signer = Signer()

    @api.get(f"{_CHECKPOINT}/external_weights_urls")
    def urls(model_id: str, kind: str, name: str, request: Request) -> Json:
        expires, links = int(time.time()) + LINK_SECONDS, {}
        for file in service.store.exported(CheckpointKey(model_id, kind, name)):
            resource = f"{model_id}/{name}/{file}"
            query = f"expires={expires}&signature={signer.sign(resource, expires)}"
            links[file] = f"{request.base_url}download/{quote(resource)}?{query}"
        return {"urls": links, "expires": timestamp(expires)}

    @app.get("/download/{model_id}/{name}/{file}")
    def download(model_id: str, name: str, file: str, expires: int = 0, signature: str = "") -> Response:
        signer.check(f"{model_id}/{name}/{file}", expires, signature)
        files = service.store.exported(CheckpointKey(model_id, "external_weights", name))
        if file not in files:
            raise MissingError(f"the export {name} has been replaced, and no longer holds {file}")
        return FileResponse(files[file])

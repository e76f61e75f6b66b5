"""Handle the requests that create, train, save and unload a model."""

import secrets
from collections.abc import Callable
from functools import partial

from isograd.config.options.serve import ServeConfig
from isograd.core.errors import InputError, require
from isograd.server.backend.training import TrainingBackend
from isograd.server.jobs import Job, Jobs
from isograd.server.requests import Address, CreateModel, Creation, LoadWeights, OptimStep, Save, parse
from isograd.server.results import Json, Result
from isograd.server.service.request_numbers import StepTracker
from isograd.server.service.sampling import SamplingService
from isograd.server.service.sessions import ModelSession, SamplingSession, Sessions, session_name
from isograd.server.store import check_name
from isograd.server.wire import (
    ForwardRequest,
    outputs_as_json,
    outputs_as_proto,
    parse_proto,
    request_from_json,
    request_from_proto,
)

Work = Callable[[], Result]
_UNKNOWN = "(unknown)"  # owns the requests for models that the server does not hold


class TrainingService:
    """Queues training jobs. Each method takes a request's body, and returns the id for which the client polls."""

    def __init__(
        self, config: ServeConfig, backend: TrainingBackend, sessions: Sessions, jobs: Jobs, sampling: SamplingService
    ) -> None:
        self._config, self._backend, self._sessions = config, backend, sessions
        self._jobs, self._sampling = jobs, sampling

    def create_model(self, body: bytes) -> Json:
        """Queue the creation of a model. Without a seed, Tinker's models start at random, and xorl's all alike."""
        request = parse(CreateModel, body)
        seed = secrets.randbits(63) if request.tinker else 0

        def work() -> Result:
            self._backend.create(request, seed)
            return {"model_id": request.id}

        return self._submit_creation(request, body, work)

    def load_weights(self, body: bytes) -> Json:
        """Queue the loading of a checkpoint: as a new model for Tinker, or into an existing one for xorl-client."""
        request = parse(LoadWeights, body)

        def work() -> Result:
            self._backend.load(request)
            return {"path": request.path, "model_id": request.id}

        if request.tinker:
            return self._submit_creation(request, body, work)
        return self._submit(parse(Address, body), body, work, ends_step=True)

    def run_proto(self, body: bytes, custom: bool) -> Json:
        """Queue the Tinker SDK's `forward` or `forward_backward`. `ForwardRequest` explains `custom`."""
        request = parse_proto(body)
        require(request.seq_id >= 0, "seq_id cannot be negative")
        address = Address(model_id=check_name("the model id", request.model_id), seq_id=request.seq_id or None)
        decode = partial(request_from_proto, request, custom, self._config.max_tokens)
        # Protobuf writes a map in no fixed order, so a retry is recognised by its canonical form.
        canonical = request.SerializeToString(deterministic=True)
        return self._run(address, canonical, not request.forward_only, decode, outputs_as_proto)

    def run_json(self, body: bytes, backward: bool) -> Json:
        """Queue xorl-client's `forward` or `forward_backward`."""
        decode = partial(request_from_json, body, self._config.max_tokens)
        return self._run(parse(Address, body), body, backward, decode, outputs_as_json)

    def optim_step(self, body: bytes) -> Json:
        """Queue the optimiser step. It fails if part of its batch is missing."""
        address = parse(Address, body)
        try:
            adam = parse(OptimStep, body).adam_params
        except InputError as error:
            # Otherwise this step's gradient would join that of the client's next batch.
            self._submit(address, body, partial(self._backend.drop_step, address.model_id), ends_step=True)
            raise InputError(f"{error}. This step is dropped") from None

        def work() -> Result:
            return {"metrics": self._backend.optim_step(address.model_id, adam)}

        return self._submit(address, body, work, ends_step=True, must_run=True)

    def save(self, body: bytes, kind: str) -> Json:
        """Queue the saving of a checkpoint of this kind. Sampler weights without a name become a new sampler."""
        address = parse(Address, body)

        def work() -> Result:
            request = parse(Save, body)
            sampler_number = request.sampling_session_seq_id
            if kind == "sampler_weights" and request.path is None and sampler_number is not None:
                snapshot = self._backend.snapshot(request.model_id)
                if request.kind == "inflight":
                    sampler = self._sampling.publish(request.model_id, snapshot)
                else:
                    sampler = SamplingSession(snapshot)
                return {"sampling_session_id": self._sampling.add(request.model_id, sampler_number, sampler)}
            require(request.kind == "snapshot", "a named checkpoint is a snapshot: only a sampler can be inflight")
            scheme = "tinker" if ":train:" in request.model_id else "xorl"
            return {"path": self._backend.save(kind, request).path(scheme)}

        return self._submit(address, body, work, must_run=True)

    def unload(self, body: bytes) -> Json:
        """Queue the freeing of a model, without saving it."""
        address = parse(Address, body)

        def work() -> Result:
            self._backend.free(address.model_id)
            return {"model_id": address.model_id}

        with self._sessions.lock:
            if self._sessions.find_model(address.model_id) is None:  # freed already, which is no error
                return self._submit_for_unknown(address.model_id, lambda: {"model_id": address.model_id})
            return self._submit(address, body, work)

    def note_refusal(self, address: Address, backward: bool) -> None:
        """Tell a model's open step that one of its requests was rejected, and whether that was a backward call."""
        with self._sessions.lock:
            model = self._sessions.find_model(address.model_id)
            if model is None:
                return
            if backward:
                model.step.note_refused_backward(address.seq_id)
            else:
                model.step.account_for(address.seq_id)

    def _run(
        self,
        address: Address,
        body: bytes,
        backward: bool,
        decode: Callable[[], ForwardRequest],
        encode: Callable[..., Result],
    ) -> Json:
        def work() -> Result:
            try:
                logprobs, sums = self._backend.run(address.model_id, decode(), backward)
                return encode(logprobs, sums)
            except Exception as error:
                if backward:
                    self._backend.fail_step(address.model_id, str(error))
                raise

        return self._submit(address, body, work, read_only=True)

    def _submit_creation(self, request: Creation, body: bytes, create: Work) -> Json:
        require(request.session_id or not request.tinker, "model_seq_id needs a session_id")
        model_id = check_name("the model id", request.id)
        owner = session_name(model_id)

        def replace() -> Result:
            """Replace a model whose id xorl-client reuses. If the save or the creation fails, the old one stays."""
            try:
                self._backend.autosave(model_id)
            except InputError as error:
                raise InputError(f"the model {model_id} has unsaved steps, so it is kept: {error}") from None
            result = create()
            with self._sessions.lock:
                session.models[model_id] = ModelSession()
            return result

        def submit() -> str:
            self._jobs.check_room(owner, len(body))
            work = replace if model_id in session.models else create
            session.models.setdefault(model_id, ModelSession())
            return self._jobs.submit(Job(work, owner, model_id, len(body)))

        with self._sessions.lock:
            session = self._sessions.find_or_start(model_id)
            request_id = session.creations.submit_once(request.model_seq_id, body, submit)
        return {"request_id": request_id, "model_id": model_id}

    def _submit(
        self,
        address: Address,
        body: bytes,
        work: Work,
        *,
        ends_step: bool = False,
        read_only: bool = False,
        must_run: bool = False,
    ) -> Json:
        """Queue a model's request, unless it is a retry. `Job` explains `read_only` and `must_run`."""
        model_id = check_name("the model id", address.model_id)
        owner = session_name(model_id)

        def run(step_failure: str | None) -> Result:
            if step_failure is not None:
                self._backend.fail_step(model_id, step_failure)
            return work()

        def submit(step: StepTracker) -> str:
            session = self._sessions.by_name[owner]
            # Calls before this one may have been dropped, so a step would take part of its batch.
            require(not session.closed, "the session was closed before this request arrived")
            session.model_requests += 1
            step.check_not_late(address.seq_id)
            self._jobs.check_room(owner, len(body))
            step_failure = step.end_step(address.seq_id) if ends_step else None
            step.account_for(address.seq_id)
            job = Job(partial(run, step_failure), owner, model_id, len(body), read_only=read_only, must_run=must_run)
            return self._jobs.submit(job)

        with self._sessions.lock:
            known = self._sessions.find_model(model_id)
            if known is not None:
                request_id = known.log.submit_once(address.seq_id, body, partial(submit, known.step))
                return {"request_id": request_id, "model_id": model_id}
        # The client gets a failed result, whose error says where to resume.
        return self._submit_for_unknown(model_id, partial(self._backend.raise_missing, model_id))

    def _submit_for_unknown(self, model_id: str, work: Work) -> Json:
        self._jobs.check_room(_UNKNOWN, 0)
        return {"request_id": self._jobs.submit(Job(work, _UNKNOWN)), "model_id": model_id}

"""Handle the requests that create a sampler or sample from one."""

from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial

from isograd.config.options.serve import ServeConfig
from isograd.core.errors import InputError, require
from isograd.images.image import Image
from isograd.sampling.settings import Sampling
from isograd.server.backend.checkpoints import Snapshot, check_model_name, read_checkpoint
from isograd.server.backend.sample_queue import Samples, SampleTask
from isograd.server.backend.sampling import SamplingBackend
from isograd.server.jobs import Job, Jobs
from isograd.server.requests import CreateSampler, SampleAddress, SampleRequest, parse
from isograd.server.results import Json
from isograd.server.service.sampling_turns import SamplingTurns
from isograd.server.service.sessions import SamplingSession, Sessions, session_name
from isograd.server.store import CheckpointKey, MissingError, Store
from isograd.server.wire import samples_as_proto

_CHAT = "(chat)"  # all requests to the OpenAI and Anthropic routes count as this one session


class SamplingService:
    """Keeps each session's samplers, and queues their requests."""

    def __init__(
        self, config: ServeConfig, backend: SamplingBackend, sessions: Sessions, jobs: Jobs, store: Store
    ) -> None:
        self._config, self._backend, self._sessions = config, backend, sessions
        self._jobs, self._store = jobs, store
        self._turns = SamplingTurns(config, backend, jobs)

    def create(self, body: bytes) -> Json:
        """Create a sampler for the base model, or for a checkpoint's current contents."""
        request = parse(CreateSampler, body)
        require(request.base_model or request.model_path, "a sampler needs a base_model or a model_path")
        check_model_name(self._config, request.base_model)
        self._sessions.find_or_start(request.session_id)
        snapshot = self._link(request.model_path) if request.model_path else None
        sampler = SamplingSession(snapshot, request.model_path)
        return {"sampling_session_id": self.add(request.session_id, request.sampling_session_seq_id, sampler)}

    def publish(self, model_id: str, snapshot: Snapshot) -> SamplingSession:
        """Switch the model's in-flight samplers to these weights, and return one more such sampler."""
        with self._sessions.lock:
            inflight = self._sessions.find_or_start(model_id).inflight
            if model_id in inflight:
                inflight[model_id].delete()
            inflight[model_id] = snapshot
        return SamplingSession(follows=model_id)

    def add(self, any_id: str, number: int, sampler: SamplingSession) -> str:
        """Give a sampler to the session that `any_id` belongs to, and return the sampler's id."""
        sampler_id = f"{session_name(any_id)}:sample:{number}"
        with self._sessions.lock:
            samplers = self._sessions.find_or_start(any_id).samplers
            if sampler_id in samplers:  # a retry
                sampler.delete_snapshot()
                return sampler_id
            samplers[sampler_id] = sampler
            if len(samplers) > self._config.max_samplers:
                _, oldest = samplers.popitem(last=False)
                oldest.delete_snapshot()
        return sampler_id

    def find(self, sampler_id: str) -> SamplingSession:
        """Return the sampler with this id, and mark it as the most recently used."""
        with self._sessions.lock:
            session = self._sessions.find(sampler_id)
            if session is None or sampler_id not in session.samplers:
                raise MissingError(
                    f"the sampler {sampler_id} is gone: the server has restarted, or dropped it (see --max-samplers). "
                    "Create a new one"
                )
            session.samplers.move_to_end(sampler_id)
            return session.samplers[sampler_id]

    def sample(self, body: bytes) -> Json:
        """Queue a sampling request. An invalid one is accepted too, and the client gets the error when it polls."""
        address = parse(SampleAddress, body)
        sampler_id = address.sampling_session_id
        owner = session_name(sampler_id)
        task: SampleTask | InputError
        try:
            task = self._backend.prepare(owner, parse(SampleRequest, body))
        except InputError as error:
            task = error

        def submit() -> str:
            session = self._sessions.by_name[owner]
            require(not session.closed, "the session was closed before this request arrived")
            self._jobs.check_room(owner, len(body))
            if isinstance(task, InputError):
                return self._jobs.submit(Job(partial(_raise, task), owner, sampler_id, len(body)))
            snapshot = session.inflight[sampler.follows] if sampler.follows else sampler.snapshot
            self._turns.submit(task, snapshot)
            return self._hold(task, len(body))

        with self._sessions.lock:
            sampler = self.find(sampler_id)
            request_id = sampler.log.submit_once(address.seq_id, body, submit)
        sequence_ids = [f"{request_id}:{index}" for index in range(address.num_samples)]
        return {"request_id": request_id, "sample_sequence_ids": sequence_ids}

    def sample_once(
        self,
        path: str | None,
        prompt: Sequence[int],
        settings: Sampling,
        seed: tuple[int, ...],
        size: int,
        top_logprobs: int | None = None,
        images: Sequence[Image] = (),
    ) -> Future[Samples]:
        """Start one sample from a checkpoint or the base model, for a caller that has no session."""
        task = self._backend.checked_task(_CHAT, prompt, settings, seed, images=images)
        task.top_logprobs = top_logprobs
        self._jobs.check_room(_CHAT, size)
        snapshot = self._link(path) if path else None
        try:
            self._turns.submit(task, snapshot)
        finally:
            if snapshot:
                snapshot.delete()
        place_in_queue = Job(lambda: None, _CHAT, size=size)
        self._jobs.hold(place_in_queue)
        task.result.add_done_callback(lambda _: self._jobs.release(place_in_queue, keep_result=False))
        return task.result

    def _link(self, path: str) -> Snapshot:
        """Return a snapshot of a checkpoint's current contents. The caller must delete it."""
        key = CheckpointKey.parse(path)
        require(key.kind != "external_weights", "an export cannot be sampled from: use save_weights_for_sampler")
        read_checkpoint(self._config, self._store.file(key))  # reject it now if it is damaged or of another model
        return Snapshot.of(self._store.link_snapshot(key))

    def _hold(self, task: SampleTask, size: int) -> str:
        """Hold a job that finishes when the task does, and return its id. Cancelling the job cancels the task."""
        job = Job(lambda: samples_as_proto(*task.result.result()[:2]), task.owner, size=size)
        self._jobs.hold(job)
        job.reply.add_done_callback(lambda _: task.result.cancel())

        def release(result: Future[Samples]) -> None:
            if not result.cancelled():
                self._jobs.release(job)

        task.result.add_done_callback(release)
        return job.id


def _raise(error: Exception) -> None:
    raise error

"""Let sampling take turns with other jobs. Each version of the weights with open requests has one turn queued."""

import threading
from collections.abc import Hashable
from functools import partial

from isograd.config.options.serve import ServeConfig
from isograd.server.backend.checkpoints import Snapshot, read_checkpoint
from isograd.server.backend.sample_queue import SampleQueue, SampleTask
from isograd.server.backend.sampling import SamplingBackend
from isograd.server.jobs import Job, Jobs

_BASE = "base"  # the base model's version


class SamplingTurns:
    """Keeps a queue of requests for each version of the weights, so that one version writes all of a reply."""

    def __init__(self, config: ServeConfig, backend: SamplingBackend, jobs: Jobs) -> None:
        self._config, self._backend, self._jobs = config, backend, jobs
        self._lock = threading.Lock()
        self._queues: dict[Hashable, SampleQueue] = {}  # by version
        self._has_failed = False

    def submit(self, task: SampleTask, snapshot: Snapshot | None) -> None:
        """Add a task to the queue of these weights, from any thread. The caller may then delete the snapshot."""
        version = snapshot.version if snapshot else _BASE
        with self._lock:
            if version in self._queues:
                self._queues[version].arrivals.append(task)
            else:
                checkpoint = read_checkpoint(self._config, snapshot.file) if snapshot else None
                self._open(SampleQueue(version, checkpoint, self._config.sampler_rows), task)

    def _open(self, queue: SampleQueue, task: SampleTask, is_retry: bool = False) -> None:
        self._queues[queue.version] = queue
        queue.arrivals.append(task)
        self._queue_turn(queue, task.owner, is_retry)

    def _queue_turn(self, queue: SampleQueue, owner: str, is_retry: bool) -> None:
        """Queue a turn as a job of `owner`. It serves every session, so it runs even if that session ends."""
        work = partial(self._take_turn, queue, is_retry, self._jobs.call_seconds)
        self._jobs.submit(Job(work, owner, queue.version, read_only=True, must_run=True, internal=True))

    def _take_turn(self, queue: SampleQueue, is_retry: bool, call_seconds_before: float) -> None:
        """Sample for a while. A turn may last as long as the training calls before it, so they cannot starve it."""
        try:
            self._backend.run_turn(queue, self._jobs.call_seconds - call_seconds_before, self._jobs.is_waiting)
        except Exception as error:  # the weights do not fit the model or the memory
            queue.fail(error)
            self._has_failed = True

        failures, queue.failures = queue.failures, {}
        for task, failure in failures.items():
            self._has_failed = True
            if is_retry:
                task.end(failure)
            else:
                with self._lock:  # retry it alone, so that only the request at fault fails
                    alone = SampleQueue(object(), queue.checkpoint, self._config.sampler_rows)
                    self._open(alone, task, is_retry=True)

        with self._lock:
            if owner := queue.next_owner():
                self._queue_turn(queue, owner, is_retry)
                return
            del self._queues[queue.version]
            if self._has_failed and not self._queues:
                self._backend.restart()
                self._has_failed = False

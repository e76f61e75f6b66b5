"""Sampling takes turns with the other jobs. Each version of the weights that has open requests has one turn queued."""

import threading
from collections.abc import Hashable
from functools import partial

from isograd.config.options.serve import ServeConfig
from isograd.server.backend.checkpoints import Snapshot, read_checkpoint
from isograd.server.backend.sample_queue import SampleQueue, SampleTask
from isograd.server.backend.sampling import SamplingBackend
from isograd.server.fair_queue import Job
from isograd.server.jobs import Jobs

_BASE = "base"  # the base model's version


class SamplingTurns:
    """A request keeps the weights that it arrived for, so one version writes all of a reply."""

    def __init__(self, config: ServeConfig, backend: SamplingBackend, jobs: Jobs) -> None:
        self._config, self._backend, self._jobs = config, backend, jobs
        self._lock = threading.Lock()
        self._batches: dict[Hashable, SampleQueue] = {}  # by version
        self._has_failed = False

    def submit(self, task: SampleTask, snapshot: Snapshot | None) -> None:
        """Add a task to the batch of these weights, from any thread. The snapshot may then be deleted."""
        version = snapshot.version if snapshot else _BASE
        with self._lock:
            if version in self._batches:
                self._batches[version].arrivals.append(task)
            else:
                checkpoint = read_checkpoint(self._config, snapshot.file) if snapshot else None
                self._open(SampleQueue(version, checkpoint, self._config.sampler_rows), task)

    def _open(self, batch: SampleQueue, task: SampleTask, is_retry: bool = False) -> None:
        self._batches[batch.version] = batch
        batch.arrivals.append(task)
        self._queue_turn(batch, task.owner, is_retry)

    def _queue_turn(self, batch: SampleQueue, owner: str, is_retry: bool) -> None:
        """It takes one session's place in the queue, but serves them all, so it runs even if that session ends."""
        work = partial(self._take_turn, batch, is_retry, self._jobs.call_seconds)
        self._jobs.submit(Job(work, owner, batch.version, read_only=True, must_run=True, internal=True))

    def _take_turn(self, batch: SampleQueue, is_retry: bool, call_seconds_before: float) -> None:
        """It may last as long as the training calls for which it has waited, so long calls cannot starve sampling."""
        try:
            self._backend.run_turn(batch, self._jobs.call_seconds - call_seconds_before, self._jobs.is_waiting)
        except Exception as error:  # the weights do not fit the model or the memory
            batch.fail(error)
            self._has_failed = True

        failures, batch.failures = batch.failures, {}
        for task, failure in failures.items():
            self._has_failed = True
            if is_retry:
                task.end(failure)
            else:
                with self._lock:  # alone, so that only the request that is at fault fails
                    alone = SampleQueue(object(), batch.checkpoint, self._config.sampler_rows)
                    self._open(alone, task, is_retry=True)

        with self._lock:
            if owner := batch.next_owner():
                self._queue_turn(batch, owner, is_retry)
                return
            del self._batches[batch.version]
            if self._has_failed and not self._batches:
                self._backend.restart()
                self._has_failed = False

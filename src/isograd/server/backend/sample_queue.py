"""Queue the sampling requests for one version of the weights, and share the sampler's rows fairly among them."""

from collections import Counter, deque
from collections.abc import Hashable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

import numpy as np

from isograd.core.errors import InputError
from isograd.images.image import Image
from isograd.sampling.scheduler import Scheduler
from isograd.sampling.settings import Sample, Sampling
from isograd.server.backend.checkpoints import Checkpoint

# A request or a session may hold at most this many rows for each free row, so a newcomer finds one at once. Of 160
# rows, that is 128 for a request and 143 for a session. Network switches share buffers by such dynamic thresholds.
_REQUEST_ROWS_PER_FREE_ROW = 4
_SESSION_ROWS_PER_FREE_ROW = 8
# This many samples of one request start before the session's next request has a turn, since they share their prompt.
_ROWS_IN_A_GO = 16


class Samples(NamedTuple):
    """Holds the result of a sampling request."""

    samples: list[Sample]
    prompt_logprobs: np.ndarray | None = None
    ranked: Sequence[dict[int, float]] = ()  # see `Completion`


@dataclass(eq=False)
class SampleTask:
    """Holds a checked sampling request. Cancelling its `result` frees its rows at the next token."""

    owner: str  # the session that the request belongs to
    prompt: np.ndarray
    settings: Sampling
    seed: tuple[int, ...]  # each sample appends its index
    num_samples: int = 1
    scored_tokens: int = 0  # how many of the prompt's last tokens get their log-probabilities
    top_logprobs: int | None = None  # if set, each token of the prompt and the sample gets this many alternatives
    images: Sequence[Image] = ()  # those whose keys the prompt holds
    result: Future[Samples] = field(default_factory=Future)

    def end(self, outcome: Samples | BaseException) -> None:
        """Set the result, unless it has one or was cancelled."""
        with suppress(InvalidStateError):
            if isinstance(outcome, Samples):
                self.result.set_result(outcome)
            else:
                self.result.set_exception(outcome)


@dataclass(eq=False)
class _Progress:
    task: SampleTask
    started: int = 0
    samples: dict[int, Sample] = field(default_factory=dict)  # by index
    has_failed: bool = False

    @property
    def rows(self) -> int:
        return self.started - len(self.samples)

    @property
    def is_over(self) -> bool:
        return self.has_failed or self.task.result.done()


class SampleQueue:
    """Feeds requests to the scheduler. Any thread may append to `arrivals`; only the model's thread uses the rest.

    checkpoint: the weights, or None for the base model's. They stay readable if their file is deleted or replaced.
    unscored: the tasks that have all their samples, and still need their prompt's log-probabilities.
    failures: the tasks that were in a forward pass that failed, with its error. Any of them may have caused it.
    """

    def __init__(self, version: Hashable, checkpoint: Checkpoint | None, max_rows: int) -> None:
        self.version, self.checkpoint, self._max_rows = version, checkpoint, max_rows
        self.arrivals: deque[SampleTask] = deque()
        self.unscored: dict[SampleTask, list[Sample]] = {}
        self.failures: dict[SampleTask, BaseException] = {}
        self._waiting: dict[str, deque[_Progress]] = {}  # by session: those with a sample that has not started
        self._rows: dict[Future[Sample], tuple[_Progress, int]] = {}

    def next_owner(self) -> str | None:
        """Return a session that is still waiting for samples from this queue, or None if there is none."""
        running = (progress.task.owner for progress, _ in self._rows.values())
        others = (task.owner for task in chain(self.unscored, self.arrivals))
        return next(chain(running, self._waiting, others), None)

    def refill(self, scheduler: Scheduler) -> None:
        """Collect the samples that have ended, and give their rows to others. This is called between two tokens."""
        self._collect()
        while self.arrivals:
            task = self.arrivals.popleft()
            self._waiting.setdefault(task.owner, deque()).append(_Progress(task))
        held = Counter(progress.task.owner for progress, _ in self._rows.values())
        while progress := self._next_to_start(held):
            if progress.is_over:
                self._stop_waiting(progress)
                continue
            task, index = progress.task, progress.started
            row = scheduler.submit(task.prompt, task.settings, (*task.seed, index), self.version, task.images)
            self._rows[row] = progress, index
            held[task.owner] += 1
            progress.started += 1
            if progress.started == task.num_samples:
                self._stop_waiting(progress)
            elif progress.started % _ROWS_IN_A_GO == 0:
                self._waiting[task.owner].remove(progress)
                self._waiting[task.owner].append(progress)

    def fail(self, error: BaseException) -> None:
        """Fail every task with an error that affects them all."""
        while self.arrivals:
            self.arrivals.popleft().end(error)
        for task in self.unscored:
            task.end(error)
        for progress in chain.from_iterable(self._waiting.values()):
            progress.task.end(error)
        for row, (progress, _) in self._rows.items():
            progress.task.end(error)
            row.cancel()
        self._waiting, self._rows, self.unscored = {}, {}, {}

    def _collect(self) -> None:
        for row, (progress, index) in list(self._rows.items()):
            if progress.is_over:
                row.cancel()
            elif not row.done():
                continue
            elif error := row.exception():
                progress.has_failed = True
                if isinstance(error, InputError):
                    progress.task.end(error)
                else:
                    self.failures[progress.task] = error
            else:
                self._add_sample(progress, index, row.result())
            del self._rows[row]

    def _add_sample(self, progress: _Progress, index: int, sample: Sample) -> None:
        task = progress.task
        progress.samples[index] = sample
        if len(progress.samples) == task.num_samples:
            samples = [progress.samples[index] for index in range(task.num_samples)]
            if task.scored_tokens or task.top_logprobs is not None:
                self.unscored[task] = samples
            else:
                task.end(Samples(samples))

    def _next_to_start(self, held: Counter[str]) -> _Progress | None:
        """Return a request that may have another row, preferring the session that holds the fewest rows."""
        free = self._max_rows - len(self._rows)
        for owner in sorted(self._waiting, key=held.__getitem__):
            if held[owner] >= _SESSION_ROWS_PER_FREE_ROW * free:
                break
            for progress in self._waiting[owner]:
                if progress.is_over or progress.rows < _REQUEST_ROWS_PER_FREE_ROW * free:
                    return progress
        return None

    def _stop_waiting(self, progress: _Progress) -> None:
        owner = progress.task.owner
        self._waiting[owner].remove(progress)
        if not self._waiting[owner]:
            del self._waiting[owner]

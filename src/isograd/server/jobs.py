"""Admit jobs within the server's limits, and run them on the model's thread, with the sessions taking turns."""

import logging
import threading
import time
import uuid
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from dataclasses import dataclass, field

from isograd.core.errors import InputError
from isograd.parallel.together import RankError
from isograd.server.results import Reply, Result, Results


@dataclass(eq=False)
class Job:
    """Describes one piece of work for the model's thread."""

    work: Callable[[], Result]
    owner: str  # the session that the job belongs to
    lane: Hashable = None  # the model that it is for, or the weights that it samples. A lane runs in order of arrival
    size: int = 0  # the bytes of its request
    read_only: bool = False  # it changes neither weights nor files, so the server may save and exit while it runs
    must_run: bool = False  # it runs even if its session ends first, and so do the earlier jobs of its lane
    internal: bool = False  # no client asked for it, so it counts towards no limit, keeps no result and logs its error
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    reply: Future[Reply] = field(default_factory=Future)


class FairQueue:
    """Serves sessions in a round robin, and the lanes of each session likewise. The caller must hold a lock."""

    def __init__(self) -> None:
        self._lanes: OrderedDict[str, OrderedDict[Hashable, deque[Job]]] = OrderedDict()

    def __bool__(self) -> bool:
        return bool(self._lanes)

    def append(self, job: Job) -> None:
        """Add a job at the end of its lane."""
        self._lanes.setdefault(job.owner, OrderedDict()).setdefault(job.lane, deque()).append(job)

    def pop(self) -> Job:
        """Remove and return the job whose turn it is."""
        lanes = next(iter(self._lanes.values()))
        job = next(iter(lanes.values())).popleft()
        self._remove_empty_lanes(job.owner)
        return job

    def end_turn(self, job: Job) -> None:
        """Move a job's session and lane behind all others, even those that arrived while it ran."""
        if job.owner in self._lanes:
            self._lanes.move_to_end(job.owner)
            if job.lane in self._lanes[job.owner]:
                self._lanes[job.owner].move_to_end(job.lane)

    def drop(self, owner: str) -> list[Job]:
        """Remove and return a session's jobs, except those that `Job.must_run` protects."""
        if owner not in self._lanes:
            return []
        dropped = []
        for lane in self._lanes[owner].values():
            while lane and not lane[-1].must_run:
                dropped.append(lane.pop())
        self._remove_empty_lanes(owner)
        return dropped

    def _remove_empty_lanes(self, owner: str) -> None:
        lanes = self._lanes[owner]
        for name in [name for name, lane in lanes.items() if not lane]:
            del lanes[name]
        if not lanes:
            del self._lanes[owner]


class BusyError(InputError):
    """Reports that the server is at a limit. It is answered with a 429, after which clients retry."""


class Jobs:
    """Takes jobs from any thread, and runs them on the model's thread.

    `max_bytes` limits the open requests and, separately, the results that are kept. `call_seconds` is the total time
    that the model's thread has spent on clients' jobs.
    """

    def __init__(self, max_queue: int, max_results: int, max_bytes: int) -> None:
        self._max_queue, self._max_bytes = max_queue, max_bytes
        self._changed = threading.Condition()
        self._queue = FairQueue()
        self._results = Results(max_results, max_bytes)
        self._open: dict[str, Job] = {}  # the clients' jobs that are waiting, held or running
        self._held: dict[str, Job] = {}
        self._open_counts: Counter[str] = Counter()  # this counter and the next are by session
        self._open_bytes: Counter[str] = Counter()
        self._running: Job | None = None
        self._stopped = False
        self.call_seconds = 0.0

    def owners(self) -> set[str]:
        """Return the sessions that have an open request."""
        with self._changed:
            return set(self._open_counts)

    def check_room(self, owner: str, size: int) -> None:
        """Raise `BusyError` if the queue is full, unless this session holds less than an equal share of it."""
        with self._changed:
            if self._fits(len(self._open) + 1, self._open_bytes.total() + size):
                return
            sessions = len(self._open_counts.keys() | {owner})
            if self._fits(sessions * (self._open_counts[owner] + 1), sessions * (self._open_bytes[owner] + size)):
                return
            raise BusyError(f"the server's queue is full ({len(self._open)} requests; see --max-queue). Try again")

    def submit(self, job: Job) -> str:
        """Queue a job, and return its id."""
        with self._changed:
            self._queue.append(job)
            self._count(job)
            self._changed.notify_all()
        return job.id

    def hold(self, job: Job) -> None:
        """Count a job as open without queueing it. A sampling job waits like this until `release` is called."""
        with self._changed:
            self._held[job.id] = job
            self._count(job)

    def release(self, job: Job, keep_result: bool = True) -> None:
        """Run a held job on this thread, unless it was cancelled."""
        reply = self._run(job)
        with self._changed:
            if self._held.pop(job.id, None):
                self._finish(job, reply, keep_result)

    def cancel_held(self, request_id: str, reason: str) -> None:
        """Fail a request's job with this reason, if the job is being held."""
        with self._changed:
            if job := self._held.pop(request_id, None):
                self._finish(job, Reply.of_error(reason, "user"))

    def is_waiting(self) -> bool:
        """Return whether any job is waiting for the model's thread."""
        with self._changed:
            return bool(self._queue)

    def find(self, request_id: str) -> Reply | Job | None:
        """Return a request's result, its job if it has not finished, or None if it is unknown."""
        with self._changed:
            return self._open.get(request_id) or self._results.get(request_id)

    def cancel(self, owner: str) -> None:
        """Fail a session's queued and held jobs, except those that `Job.must_run` protects."""
        reason = "the session was closed before this request was done"
        with self._changed:
            for job in self._queue.drop(owner):
                self._finish(job, Reply.of_error(reason, "user"))
            for job in [job for job in self._held.values() if job.owner == owner]:
                self.cancel_held(job.id, reason)

    def mark_departed(self, owner: str) -> None:
        """Note that a session has ended, so that its results are the first to be dropped."""
        with self._changed:
            self._results.mark_departed(owner)

    def stop(self) -> None:
        """Start no more jobs. When this returns, no weights and no files are changing."""
        with self._changed:
            self._stopped = True
            self._changed.wait_for(lambda: self._running is None or self._running.read_only)

    def work_forever(self) -> None:
        """Run jobs for ever. The model's thread calls this."""
        while True:
            self.work_one_turn()

    def work_one_turn(self) -> None:
        """Wait for the next job, and run it."""
        with self._changed:
            self._changed.wait_for(lambda: self._queue and not self._stopped)
            job = self._running = self._queue.pop()
        start = time.monotonic()
        reply = self._run(job)
        with self._changed:
            if not job.internal:
                self.call_seconds += time.monotonic() - start
            self._finish(job, reply)
            self._queue.end_turn(job)
            self._running = None
            self._changed.notify_all()

    def _fits(self, count: int, size: int) -> bool:
        return count <= self._max_queue and size <= self._max_bytes

    def _run(self, job: Job) -> Reply:
        try:
            return Reply.of(job.work())
        except Exception as error:  # the server goes on, and the client learns why
            if isinstance(error, InputError) and not isinstance(error, RankError) and not job.internal:
                return Reply.of_error(str(error), "user")
            logging.getLogger("isograd").exception("a job failed")
            return Reply.of_error(f"{type(error).__name__}: {error}", "server")

    def _count(self, job: Job) -> None:
        if not job.internal:
            self._open[job.id] = job
            self._open_counts[job.owner] += 1
            self._open_bytes[job.owner] += job.size

    def _finish(self, job: Job, reply: Reply, keep_result: bool = True) -> None:
        if not job.internal:
            del self._open[job.id]
            self._open_counts[job.owner] -= 1
            self._open_bytes[job.owner] -= job.size
            if not self._open_counts[job.owner]:
                del self._open_counts[job.owner], self._open_bytes[job.owner]
            if keep_result:
                self._results.add(job.owner, job.id, reply)
        job.reply.set_result(reply)

"""Order the jobs fairly: sessions take turns, and so do the models and samplers of one session."""

import uuid
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from dataclasses import dataclass, field

from isograd.server.results import Reply, Result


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

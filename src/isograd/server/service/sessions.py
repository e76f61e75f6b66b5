"""Which models and samplers belong to which client, and when it was last heard from."""

import threading
import time
from collections import OrderedDict
from dataclasses import dataclass, field

from isograd.server.backend.checkpoints import Snapshot
from isograd.server.jobs import BusyError
from isograd.server.service.request_log import RequestLog
from isograd.server.service.steps import StepTracker
from isograd.server.store import check_name

_MAX_SESSIONS = 4096


@dataclass
class SamplingSession:
    """One sampling client. With neither a snapshot nor a model to follow, it samples from the base model.

    follows: the model whose latest in-flight snapshot it samples from.
    """

    snapshot: Snapshot | None = None
    model_path: str | None = None
    follows: str | None = None
    log: RequestLog = field(default_factory=lambda: RequestLog(repeatable=True))

    def delete_snapshot(self) -> None:
        """Requests that are open go on."""
        if self.snapshot is not None:
            self.snapshot.delete()


@dataclass
class ModelSession:
    """One training client's requests. They run in the order of arrival, and a gap is never waited for."""

    log: RequestLog = field(default_factory=RequestLog)
    step: StepTracker = field(default_factory=StepTracker)


@dataclass
class Session:
    """A Tinker session, or one xorl model.

    model_requests: how many requests its models have been sent.
    samplers: the one unused for longest comes first.
    inflight: by model id, the weights that it has last published to its in-flight samplers.
    """

    last_seen: float = field(default_factory=time.monotonic)
    closed: bool = False
    model_requests: int = 0
    creations: RequestLog = field(default_factory=RequestLog)
    models: dict[str, ModelSession] = field(default_factory=dict)
    samplers: OrderedDict[str, SamplingSession] = field(default_factory=OrderedDict)
    inflight: dict[str, Snapshot] = field(default_factory=dict)

    def touch(self) -> None:
        """The client is still there."""
        self.last_seen = time.monotonic()


class Sessions:
    """All sessions, by name. `lock` guards them while a request is queued, and is never held while the model runs."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.by_name: dict[str, Session] = {}

    def find(self, any_id: str) -> Session | None:
        """The session that a session, model or sampler id belongs to. Asking counts as a sign of life."""
        session = self.by_name.get(session_name(any_id))
        if session is not None:
            session.touch()
        return session

    def find_model(self, model_id: str) -> ModelSession | None:
        """As `find`, for one training client."""
        session = self.find(model_id)
        return session.models.get(model_id) if session else None

    def find_or_start(self, any_id: str) -> Session:
        """As `find`. A session that the server has lost, by a restart say, starts afresh."""
        with self.lock:
            session = self.find(any_id)
            if session is None:
                if len(self.by_name) >= _MAX_SESSIONS:
                    raise BusyError(
                        f"the server holds {_MAX_SESSIONS} sessions. Close some, or wait until some are idle"
                    )
                session = Session()
                self.by_name[check_name("the id", session_name(any_id))] = session
            return session


def session_name(any_id: str) -> str:
    """Tinker's ids are SESSION:train:N and SESSION:sample:N. An xorl model's id is its own session."""
    return any_id.partition(":train:")[0].partition(":sample:")[0]

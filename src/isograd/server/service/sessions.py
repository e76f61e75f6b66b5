"""Track which models and samplers belong to which client, and when each client was last heard from."""

import threading
import time
from collections import OrderedDict
from dataclasses import dataclass, field

from isograd.server.backend.checkpoints import Snapshot
from isograd.server.jobs import BusyError
from isograd.server.service.request_numbers import RequestLog, StepTracker
from isograd.server.store import check_name

_MAX_SESSIONS = 4096


@dataclass
class SamplingSession:
    """Describes one sampling client. With neither a snapshot nor a model to follow, it samples from the base model."""

    snapshot: Snapshot | None = None
    model_path: str | None = None
    follows: str | None = None  # the id of the model whose latest in-flight snapshot it samples from
    log: RequestLog = field(default_factory=lambda: RequestLog(repeatable=True))

    def delete_snapshot(self) -> None:
        """Delete the sampler's scratch file, if it has one. Requests that are already open still finish."""
        if self.snapshot is not None:
            self.snapshot.delete()


@dataclass
class ModelSession:
    """Tracks one training client's requests. They run in order of arrival, without waiting for a missing one."""

    log: RequestLog = field(default_factory=RequestLog)
    step: StepTracker = field(default_factory=StepTracker)


@dataclass
class Session:
    """Holds the state of a Tinker session, or of one xorl model."""

    last_seen: float = field(default_factory=time.monotonic)
    closed: bool = False
    model_requests: int = 0  # how many requests its models have been sent
    creations: RequestLog = field(default_factory=RequestLog)
    models: dict[str, ModelSession] = field(default_factory=dict)
    samplers: OrderedDict[str, SamplingSession] = field(default_factory=OrderedDict)  # least recently used first
    inflight: dict[str, Snapshot] = field(default_factory=dict)  # the weights that each model has last published

    def touch(self) -> None:
        """Note that the client is still there."""
        self.last_seen = time.monotonic()


class Sessions:
    """Holds all sessions by name. `lock` guards them while a request is queued, but never while the model runs."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.by_name: dict[str, Session] = {}

    def find(self, any_id: str) -> Session | None:
        """Return the session that a session, model or sampler id belongs to, and note that its client is alive."""
        session = self.by_name.get(session_name(any_id))
        if session is not None:
            session.touch()
        return session

    def find_model(self, model_id: str) -> ModelSession | None:
        """Return the state of one training client, and note that the client is alive."""
        session = self.find(model_id)
        return session.models.get(model_id) if session else None

    def find_or_start(self, any_id: str) -> Session:
        """Return the id's session. Start it if it is new, or if the server has lost it, for example by a restart."""
        with self.lock:
            session = self.find(any_id)
            if session is None:
                if len(self.by_name) >= _MAX_SESSIONS:
                    raise BusyError(f"the server holds {_MAX_SESSIONS} sessions. Close some, or wait until some expire")
                session = Session()
                self.by_name[check_name("the id", session_name(any_id))] = session
            return session


def session_name(any_id: str) -> str:
    """Return an id's session. Tinker's ids are SESSION:train:N or SESSION:sample:N; an xorl id is its own session."""
    return any_id.partition(":train:")[0].partition(":sample:")[0]

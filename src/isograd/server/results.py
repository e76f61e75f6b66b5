"""Keep the results of finished requests, for polls and retries."""

from collections import Counter, OrderedDict
from typing import Any, NamedTuple, Self

from pydantic_core import to_json

from isograd.core.terminal import printable

Json = dict[str, Any]
Result = bytes | Json | None  # protobuf, JSON, or nothing
_DEPARTED = "(departed)"  # no session can have this name


class Reply(NamedTuple):
    """Holds a result that is encoded for the client."""

    body: bytes
    media_type: str

    @classmethod
    def of(cls, result: Result) -> Self:
        """Encode a job's result. JSON has no NaN or infinity, so they become null."""
        if isinstance(result, bytes):
            return cls(result, "application/x-protobuf")
        return cls(to_json(result, inf_nan_mode="null"), "application/json")

    @classmethod
    def of_error(cls, message: str, category: str) -> Self:
        """Encode the error of a failed request. `category` says whose fault it is: `user` or `server`."""
        return cls.of({"error": printable(message), "category": category})


class Results:
    """Keeps results even after they are fetched, since the response that carries one can be lost.

    Past the limits, the results of ended sessions are dropped first, and then the oldest of the session that holds
    most. So a busy client pushes out its own results, and not those of a quiet client.
    """

    def __init__(self, max_results: int, max_bytes: int) -> None:
        self._max_results, self._max_bytes = max_results, max_bytes
        self._replies: dict[str, Reply] = {}
        self._ids: dict[str, OrderedDict[str, None]] = {}  # for each session, oldest first
        self._bytes: Counter[str] = Counter()

    def get(self, request_id: str) -> Reply | None:
        """Return the result of a request, or None if it is unknown or was dropped."""
        return self._replies.get(request_id)

    def add(self, owner: str, request_id: str, reply: Reply) -> None:
        """Keep a result, however large it is, and drop older ones to make room."""
        while len(self._replies) >= self._max_results:
            self._drop_oldest(max(self._ids, key=lambda name: (name == _DEPARTED, len(self._ids[name]))))
        while self._replies and self._bytes.total() + len(reply.body) > self._max_bytes:
            self._drop_oldest(max(self._ids, key=lambda name: (name == _DEPARTED, self._bytes[name])))
        self._replies[request_id] = reply
        self._ids.setdefault(owner, OrderedDict())[request_id] = None
        self._bytes[owner] += len(reply.body)

    def mark_departed(self, owner: str) -> None:
        """Note that a session has ended, so that its results are the first to be dropped."""
        if owner in self._ids:
            self._ids.setdefault(_DEPARTED, OrderedDict()).update(self._ids.pop(owner))
            self._bytes[_DEPARTED] += self._bytes.pop(owner)

    def _drop_oldest(self, owner: str) -> None:
        request_id, _ = self._ids[owner].popitem(last=False)
        self._bytes[owner] -= len(self._replies.pop(request_id).body)
        if not self._ids[owner]:
            del self._ids[owner], self._bytes[owner]

"""Recognise retries among a client's numbered requests."""

import hashlib
from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple

from isograd.core.errors import require

_MAX_ENTRIES = 1024


class _Entry(NamedTuple):
    digest: bytes
    request_id: str


class RequestLog:
    """Gives a retry the result of the first attempt, so that a request applies once.

    repeatable: the requests change nothing, so a retry that the log has forgotten may simply run again.
    """

    def __init__(self, repeatable: bool = False) -> None:
        self._repeatable = repeatable
        self._entries: OrderedDict[int, _Entry] = OrderedDict()
        self._last_forgotten = -1

    def submit_once(self, seq_id: int | None, body: bytes, submit: Callable[[], str]) -> str:
        """Return the request's id. Call `submit` to get it the first time, and look it up for a retry."""
        if seq_id is None:
            return submit()
        digest = hashlib.blake2b(body, digest_size=16).digest()
        if seq_id in self._entries:
            require(
                self._entries[seq_id].digest == digest,
                f"seq_id {seq_id} was used for another request. Is a second client using this model id?",
            )
            return self._entries[seq_id].request_id
        require(
            self._repeatable or seq_id > self._last_forgotten,
            f"seq_id {seq_id} is too old to tell whether it was applied, so it is not",
        )
        request_id = submit()
        self._entries[seq_id] = _Entry(digest, request_id)
        if len(self._entries) > _MAX_ENTRIES:
            oldest, _ = self._entries.popitem(last=False)
            self._last_forgotten = max(self._last_forgotten, oldest)
        return request_id

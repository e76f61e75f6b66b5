"""Follow the numbers on a client's requests, to recognise retries and to notice when part of a step is missing."""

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


class StepTracker:
    """Follows one model's request numbers, which clients count from 1.

    A number that never arrives may have been a `forward_backward` that failed in the client, in a proxy or on the
    way. So any gap since the last step fails the open one, unless the missing request is known to be of another kind.
    """

    def __init__(self) -> None:
        self._last_step_end = -1
        self._first_missing = 1
        self._after_gap: set[int] = set()
        self._failure: str | None = None

    def check_not_late(self, seq_id: int | None) -> None:
        """Reject a request whose step has ended without it, since it would act on the next step."""
        require(
            seq_id is None or seq_id > self._last_step_end,
            f"request {seq_id} arrived after the end of its step, so it is not applied",
        )

    def account_for(self, seq_id: int | None) -> None:
        """Note that this number leaves no gap, because its request was queued or was not part of the batch."""
        if seq_id is not None and seq_id >= self._first_missing:
            self._after_gap.add(seq_id)
        while self._first_missing in self._after_gap:
            self._after_gap.remove(self._first_missing)
            self._first_missing += 1

    def note_refused_backward(self, seq_id: int | None) -> None:
        """Note a rejected backward call. A new number leaves a gap that a retry can fill; any other fails the step."""
        if seq_id is None or self._last_step_end < seq_id < self._first_missing or seq_id in self._after_gap:
            self._failure = "a forward_backward was refused"

    def end_step(self, seq_id: int | None) -> str | None:
        """End the step at this request. Return the reason why its gradient must be dropped, or None if it is whole."""
        highest = max(self._after_gap, default=self._first_missing - 1)
        end = highest if seq_id is None else seq_id
        failure = self._failure
        if self._first_missing < end:
            failure = f"request {self._first_missing} never arrived or was refused, and may have been part of its batch"
        elif highest > end:
            failure = f"request {highest} arrived before request {end}, which ends the step"
        self._last_step_end, self._first_missing = end, end + 1
        self._after_gap, self._failure = set(), None
        return failure

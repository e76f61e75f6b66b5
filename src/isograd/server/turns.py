"""A client's numbered requests: which are retries, and whether part of a step went missing."""

import hashlib
from collections import OrderedDict
from collections.abc import Callable

from isograd.core.errors import require

_REMEMBERED = 1024


class Turns:
    """Requests run in the order of arrival. A gap is never waited for, since a client may use up a number."""

    def __init__(self, ordered: bool = True) -> None:
        self._ordered = ordered
        self._taken: OrderedDict[int, tuple[bytes, str]] = OrderedDict()
        self._forgotten = -1
        self._step: set[int] = set()  # the numbers seen since the open step's first backward call

    def once(self, seq_id: int | None, body: bytes, submit: Callable[[], str]) -> str:
        """The request's id: from `submit` the first time, from memory for a retry."""
        if seq_id is None:
            return submit()
        digest = hashlib.blake2b(body, digest_size=16).digest()
        if seq_id in self._taken:
            require(
                self._taken[seq_id][0] == digest,
                f"seq_id {seq_id} was used for another request. Is a second client using this model id?",
            )
            return self._taken[seq_id][1]
        require(
            not self._ordered or seq_id > self._forgotten,
            f"seq_id {seq_id} is too old to tell whether it was applied, so it is not",
        )
        self._taken[seq_id] = digest, submit()
        if self._step:
            self._step.add(seq_id)
        if len(self._taken) > _REMEMBERED:
            self._forgotten = max(self._forgotten, self._taken.popitem(last=False)[0])
        return self._taken[seq_id][1]

    def note_backward(self, seq_id: int | None) -> None:
        if seq_id is not None:
            self._step.add(seq_id)

    def close_step(self, seq_id: int | None) -> int | None:
        """A number that never arrived between the step's first backward call and its end, if there is one."""
        seen, self._step = self._step, set()
        if seq_id is None or not seen:
            return None
        return next((number for number in range(min(seen), seq_id) if number not in seen), None)

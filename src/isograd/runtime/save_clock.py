"""Decide when to save, so that a kill costs minutes of work and saving costs little time."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

INTERVAL_SECONDS = 600
MOST_TIME_SHARE = 0.05


class SaveClock:
    """Asks for a save ten minutes after the last one, or later if saves are slow.

    A slow save is followed by a wait long enough that it and the next one stay under a twentieth of the time.
    """

    def __init__(self) -> None:
        self._started = self._last_saved = time.monotonic()
        self._last_seconds = self._total_seconds = self._waited_seconds = 0.0
        self._last_was_due = False

    def is_due(self) -> bool:
        """Return whether it is time to save."""
        now = time.monotonic()
        is_cheap_enough = self._total_seconds + self._last_seconds < MOST_TIME_SHARE * (now - self._started)
        return now - self._last_saved >= INTERVAL_SECONDS and is_cheap_enough

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Time the next save's wait for the last one's write in the background. It counts if either save was due."""
        started = time.monotonic()
        try:
            yield
        finally:
            self._waited_seconds += time.monotonic() - started

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Time a save, whatever asked for it. Only saves that were due count towards the share of time."""
        was_due, started = self.is_due(), time.monotonic()
        try:
            yield
        finally:  # one that fails is not tried again at once
            self._last_saved = time.monotonic()
            self._last_seconds = self._waited_seconds + self._last_saved - started
            if was_due:
                self._total_seconds += self._last_seconds
            elif self._last_was_due:
                self._total_seconds += self._waited_seconds
            self._waited_seconds, self._last_was_due = 0.0, was_due

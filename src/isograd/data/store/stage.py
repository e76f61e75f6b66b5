"""Derive one kind of chunk from the chunks of records, sharing the work with forked helpers and with other runs."""

import multiprocessing
import os
import signal
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import count
from multiprocessing.process import BaseProcess
from typing import Generic, TypeVar

import psutil

from isograd.data.store.chunks import Chunks

Summary = TypeVar("Summary")

RECORDS = "records"  # the kind of chunk from which the others are derived
_MOST_HELPERS = 16
_WAIT_SECONDS = 0.02
_LOWEST_PRIORITY = 19


class Stage(Generic[Summary]):
    """Makes the chunks of one kind, and hands their summaries to `take` in order, whichever process made them.

    make: returns the items and the summary for the chunk of records of this number.
    taken: how many summaries have been handed on.
    """

    def __init__(
        self,
        chunks: Chunks,
        kind: str,
        make: Callable[[int], tuple[Sequence[bytes], Summary]],
        take: Callable[[Summary], None],
    ) -> None:
        self._chunks, self._kind, self._make, self._take = chunks, kind, make, take
        self.taken = 0
        self._helpers: list[BaseProcess] = []

    def start_helpers(self, stop: int | None, in_background: bool = False) -> None:
        """Fork processes that make the chunks below `stop` or, if it is None, each one as its records appear."""
        is_done = stop is not None and all(self._chunks.has(self._kind, number) for number in range(self.taken, stop))
        if is_done or self._helpers or self._chunks.entry is None or multiprocessing.current_process().daemon:
            return
        own_cores = len(psutil.Process().cpu_affinity()) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # or each child would warn that it has no threads
        for _ in range(min(max(own_cores - 1, int(in_background)), _MOST_HELPERS)):
            arguments = (stop, in_background, os.getpid())
            helper = multiprocessing.get_context("fork").Process(target=self._help, args=arguments, daemon=True)
            # Forking is safe though there are threads, since a helper uses none of their locks. It is also optional.
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning), suppress(OSError):
                helper.start()
                self._helpers.append(helper)

    def stop_helpers(self) -> None:
        """End the helpers. What they have finished stays."""
        for helper in self._helpers:
            helper.kill()
            helper.join()
        self._helpers = []

    def take_finished(self, stop: int) -> None:
        """Hand on the summaries that are ready, up to the chunk `stop`, without making or waiting for any."""
        while self.taken < stop and self._chunks.has(self._kind, self.taken):
            self.taken += 1
            self._take(self._chunks.summary(self._kind, self.taken - 1))

    def finish(self, stop: int) -> None:
        """Hand on all the summaries up to the chunk `stop`. Make whichever chunks nobody else is making."""
        for wait in (False, True):
            for number in range(self.taken, stop):
                if number >= self.taken:
                    self._make_if_missing(number, wait)
                    self.take_finished(stop)

    def _make_if_missing(self, number: int, wait: bool) -> None:
        with self._chunks.claim(self._kind, number, wait) as is_claimed:
            if is_claimed and not self._chunks.has(self._kind, number):
                self._chunks.write(self._kind, number, *self._make(number))

    def _help(self, stop: int | None, in_background: bool, parent: int) -> None:
        """Make chunks in a forked process. It ends quietly on any error, which the parent then meets for itself."""
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        # It must not keep the parent's files open, or the run folder would stay locked after the parent was killed.
        _close_all_but_the_standard_files()
        if in_background:
            os.nice(_LOWEST_PRIORITY)
        with suppress(BaseException):
            for number in count(self.taken) if stop is None else range(self.taken, stop):
                while os.getppid() == parent and not self._chunks.has(RECORDS, number):
                    time.sleep(_WAIT_SECONDS)
                if os.getppid() != parent:
                    break
                self._make_if_missing(number, wait=False)
        os._exit(0)


def _close_all_but_the_standard_files() -> None:
    """Point each inherited descriptor at nothing. If it were closed, a new file could take a number still in use."""
    nothing = os.open(os.devnull, os.O_RDWR)
    for name in os.listdir("/dev/fd"):
        if int(name) > 2 and int(name) != nothing:
            os.dup2(nothing, int(name))

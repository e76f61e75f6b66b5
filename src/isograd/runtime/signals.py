"""Turn signals that would end the process into a request that a run can act on between steps."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import torch.distributed as dist

from isograd.core.errors import Interrupted

_ALWAYS = (signal.SIGINT, signal.SIGTERM)
# From a closed terminal or a cluster's scheduler. They are left alone if the caller ignores or handles them.
_UNLESS_HANDLED = (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)
_ALL = (*_ALWAYS, *_UNLESS_HANDLED)
# After a signal, rewards get this long to finish. Schedulers commonly kill a job after 30 s.
_GRACE_SECONDS = 5


class StopRequest:
    """Remembers that a signal has asked the run to stop. `number` is that of the signal, or 0 before any."""

    def __init__(self) -> None:
        self.number = 0
        self._received_at = 0.0
        self._interruptible = self._raises_at_once = False

    def __call__(self, number: int, _frame: object) -> None:
        """Handle a signal."""
        if self._raises_at_once and not self.number:
            self.number, self._received_at = number, time.monotonic()
            raise Interrupted(number)
        # torchrun passes on a Ctrl-C that its workers may also have had from the terminal.
        if self.number == number == signal.SIGINT and self._interruptible and not dist.is_initialized():
            raise KeyboardInterrupt
        if not self.number:
            self.number, self._received_at = number, time.monotonic()
        with suppress(OSError):  # the terminal may be gone
            os.write(2, b"\nFinishing this step, then saving.\n")

    @property
    def is_overdue(self) -> bool:
        """Return whether a signal came so long ago that the run must not wait for the user's code any longer."""
        return bool(self.number) and time.monotonic() - self._received_at > _GRACE_SECONDS

    @contextmanager
    def listening(self, raise_at_once: bool = False) -> Iterator[None]:
        """Catch the signals within this block. Off the main thread it does nothing, since only that one gets them.

        raise_at_once: there is nothing to save, but something to close. So the first signal raises `Interrupted`.
        """
        with ExitStack() as restore:
            restore.callback(setattr, self, "_raises_at_once", self._raises_at_once)
            self._raises_at_once = raise_at_once
            if threading.current_thread() is threading.main_thread():
                for number in _ALL:
                    earlier = signal.getsignal(number)
                    # None is a handler from outside Python, which could not be put back.
                    if earlier == signal.SIG_DFL or (number in _ALWAYS and earlier is not None):
                        restore.callback(signal.signal, number, earlier)
                        signal.signal(number, self)
            yield

    @contextmanager
    def interruptible(self, allowed: bool = True) -> Iterator[None]:
        """Set whether, in this block, a second Ctrl-C raises KeyboardInterrupt instead of waiting for the step."""
        earlier, self._interruptible = self._interruptible, allowed
        try:
            yield
        finally:
            self._interruptible = earlier


# A child that user code forks inherits the handlers, and would then outlive `terminate()`. The signals are held
# back during the fork, since one that reached the child before its handlers were reset would be lost.
_forking = threading.local()


def _before_fork() -> None:
    _forking.caught = {number for number in _ALL if isinstance(signal.getsignal(number), StopRequest)}
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _forking.caught)


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _after_fork_in_child() -> None:
    for number in _forking.caught:
        signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
    _after_fork()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child)

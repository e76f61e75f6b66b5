"""Stop the server on a signal. The model's thread may be in a long job, so another thread saves and exits."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from isograd.runtime.signals import StopRequest

_SIGNAL_EXIT = 128  # plus the signal's number, as shells report it
_FAILURE_EXIT = 2


class _StopServer(StopRequest):
    def __call__(self, number: int, _frame: object) -> None:
        """Do nothing. Python runs a handler only after torch returns, so `wait_then_exit` acts on the wake-up byte."""


@contextmanager
def exit_on_stop_signal(before_exit: Callable[[], bool]) -> Iterator[None]:
    """Call `before_exit` and end the process at the first stop signal in this block.

    `before_exit` returns whether it succeeded, and no further signal interrupts it. Only the innermost block acts.
    """
    if threading.current_thread() is not threading.main_thread():
        yield  # only the main thread can handle signals
        return
    reader, writer = os.pipe()
    os.set_blocking(writer, False)

    def wait_then_exit() -> None:
        with open(reader, "rb", buffering=0) as wake_ups:
            while byte := wake_ups.read(1):
                if isinstance(signal.getsignal(byte[0]), _StopServer):
                    succeeded = False
                    try:
                        succeeded = before_exit()
                    finally:
                        os._exit(_SIGNAL_EXIT + byte[0] if succeeded else _FAILURE_EXIT)

    threading.Thread(target=wait_then_exit, daemon=True).start()
    earlier_descriptor = signal.set_wakeup_fd(writer)
    try:
        with _StopServer().listening():
            yield
    finally:
        signal.set_wakeup_fd(earlier_descriptor)
        os.close(writer)

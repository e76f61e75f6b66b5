"""End user code that hangs."""

import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager
from typing import TypeVar

from isograd.runtime.threads import ThreadPerCall

T = TypeVar("T")

_TICK_SECONDS = 0.1
_TICK = signal.SIGVTALRM  # SIGALRM stays free for the user's code


class Overdue(KeyboardInterrupt):
    """Interrupts the code that hangs. As a KeyboardInterrupt it gets past `except Exception` and event loops."""


def call_until(is_overdue: Callable[[], bool], work: Callable[[], T]) -> T:
    """Return the result of `work`, or raise `Overdue` as soon as `is_overdue` returns True.

    On the main thread it runs there, since graders set alarms, which no other thread can. Elsewhere it gets a thread
    of its own, which is left behind if it hangs.
    """
    if threading.current_thread() is not threading.main_thread():
        return call_on_new_thread(is_overdue, work)
    with _interrupted_when(is_overdue):
        return work()


def call_on_new_thread(is_overdue: Callable[[], bool], work: Callable[[], T]) -> T:
    """Run `work` on a new thread, and wait for its result until it is overdue."""
    return result_until(is_overdue, ThreadPerCall().submit(work))


def result_until(is_overdue: Callable[[], bool], outcome: Future[T]) -> T:
    """Wait for what another thread is doing, until it is overdue."""
    while not wait([outcome], _TICK_SECONDS).done:
        if is_overdue():
            raise Overdue
    return outcome.result()


@contextmanager
def _interrupted_when(is_overdue: Callable[[], bool]) -> Iterator[None]:
    done = threading.Event()

    def on_tick(_number: int, _frame: object) -> None:
        if is_overdue() and not done.is_set():
            raise Overdue

    def watch(thread_id: int) -> None:
        while not done.wait(_TICK_SECONDS):
            if is_overdue():
                signal.pthread_kill(thread_id, _TICK)

    with ExitStack() as restore:
        restore.callback(signal.signal, _TICK, signal.signal(_TICK, on_tick))
        # The timer counts CPU time, and reaches code that holds the interpreter's lock, such as a regular expression.
        earlier = signal.setitimer(signal.ITIMER_VIRTUAL, _TICK_SECONDS, _TICK_SECONDS)
        restore.callback(signal.setitimer, signal.ITIMER_VIRTUAL, *earlier)
        # The thread reaches code that waits, and so uses no CPU time.
        watcher = threading.Thread(target=watch, args=(threading.get_ident(),), daemon=True)
        watcher.start()
        restore.callback(watcher.join)
        try:
            yield
        finally:
            done.set()

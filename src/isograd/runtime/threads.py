"""Run the user's blocking code on threads. Their number has no bound, and a hung one does not hold up the exit."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, thread as thread_pools
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")


class Worker:
    """Makes calls in order on one thread, so what they create, such as an SQLite connection, stays on that thread."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        threading.Thread(target=self._serve, daemon=True).start()

    def submit(self, work: Callable[[], T]) -> Future[T]:
        """Queue a call. One that is cancelled before its turn is not made."""
        result = Future[T]()
        self._jobs.put(partial(_settle, result, work))
        return result

    def close(self) -> None:
        """End the thread once it has made the calls that are queued."""
        self._jobs.put(None)

    def _serve(self) -> None:
        for job in iter(self._jobs.get, None):
            job()


class ThreadPerCall(ThreadPoolExecutor):
    """Gives each call a new thread. asyncio's own executor has only a few, and waits for them at the exit."""

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        """Make the call on a new thread."""
        worker = Worker()
        result = worker.submit(partial(fn, *args, **kwargs))
        worker.close()
        return result


def abandon_thread_pools() -> None:
    """Let the process end though a thread pool that the user's code started on one of these threads has hung.

    Such a pool's threads are daemons, like the thread that started them. Yet `concurrent.futures` joins them at the
    exit, and has no public way to be told otherwise.
    """
    joined_at_exit = getattr(thread_pools, "_threads_queues", {})
    for thread in threading.enumerate():
        if thread.daemon:
            joined_at_exit.pop(thread, None)


def _settle(result: Future[T], work: Callable[[], T]) -> None:
    if not result.set_running_or_notify_cancel():
        return
    try:
        result.set_result(work())
    except StopIteration as error:  # an asyncio future refuses it, and would never be done
        result.set_exception(RuntimeError(str(error) or "StopIteration").with_traceback(error.__traceback__))
    except BaseException as error:
        result.set_exception(error)

"""Run the user's async functions on one event loop, since their clients, locks and semaphores stay bound to it."""

import asyncio
import os
import selectors
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from isograd.core.errors import notify
from isograd.runtime.time_limit import Overdue, call_on_new_thread, call_until, result_until

T = TypeVar("T")

_CANCEL_SECONDS = 1.0
_CLOSE_SECONDS = 5.0
_CLEAN_UP_SECONDS = 30.0  # shutting a sandbox down may be slow
_loops = threading.local()  # so that a thread's next run finds the same loop, and runs side by side do not


def run_async(is_overdue: Callable[[], bool], coroutine: Coroutine[Any, Any, T]) -> T:
    """Return a coroutine's result, or raise `Overdue`. It is cancelled if it fails or is overdue.

    While episodes are playing, it joins them on their loop's thread. Otherwise it runs on the caller's thread, since
    graders set alarms, which only the main thread can.
    """
    if background := getattr(_loops, "background", None):
        future = background.submit(coroutine)
        try:
            return result_until(is_overdue, future)
        finally:
            future.cancel()
    loop = own_loop()
    task = loop.create_task(coroutine)
    # A thread runs one loop at a time, and in a notebook this one is running the kernel's.
    call = call_on_new_thread if _is_in_running_loop() else call_until
    try:
        return call(is_overdue, lambda: loop.run_until_complete(task))
    except BaseException:
        loop.call_soon_threadsafe(task.cancel)
        task.add_done_callback(lambda _: task.cancelled() or task.exception())  # or asyncio would log it
        if not loop.is_running():
            with suppress(KeyboardInterrupt):
                call(is_overdue, lambda: loop.run_until_complete(asyncio.wait([task], timeout=_CANCEL_SECONDS)))
        raise


class BackgroundLoop:
    """Runs an event loop on a thread that does not hold up the exit. The thread that creates it must close it.

    runs_user_code: it is the very loop of `run_async`, which sends its coroutines here until `close`.
    loop: another one to run. Like that of `run_async`, it is left open for the next run.
    """

    def __init__(self, runs_user_code: bool = False, loop: asyncio.AbstractEventLoop | None = None) -> None:
        self._runs_user_code, self._stays_open = runs_user_code, runs_user_code or loop is not None
        self._loop = loop or (own_loop() if runs_user_code else asyncio.new_event_loop())
        self._tasks: set[asyncio.Task[Any]] = set()
        self._thread = threading.Thread(target=self._run, name="isograd-episodes", daemon=True)
        self._thread.start()
        if runs_user_code:
            _loops.background = self

    def submit(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        """Start a coroutine on the loop. Cancelling the future cancels the coroutine."""

        async def tracked() -> T:
            self._tasks.add(task := asyncio.ensure_future(coroutine))
            task.add_done_callback(self._tasks.remove)
            return await task

        return asyncio.run_coroutine_threadsafe(tracked(), self._loop)

    def close(self, clean_up: Callable[[], Coroutine[Any, Any, None]] | None = None) -> None:
        """Cancel what was submitted, await `clean_up`, and stop. A loop that user code blocks is left behind."""

        async def cancel() -> None:
            for task in self._tasks:
                task.cancel()
            if self._tasks:
                await asyncio.wait(self._tasks, timeout=_CANCEL_SECONDS)

        if self._runs_user_code:
            _loops.background = None
        is_running = wait([asyncio.run_coroutine_threadsafe(cancel(), self._loop)], _CLOSE_SECONDS).done
        if clean_up and not (is_running and wait([self.submit(clean_up())], _CLEAN_UP_SECONDS).done):
            notify("an environment, a server or an agent hangs, so it is left behind and may not have closed")
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join(_CANCEL_SECONDS)

    def _run(self) -> None:
        while True:
            # asyncio lets these two out of the loop, besides giving them to whoever awaits the task that raised them.
            with suppress(SystemExit, KeyboardInterrupt):
                self._loop.run_forever()
                break
        if not self._stays_open:
            self._loop.run_until_complete(self._loop.shutdown_asyncgens())
            self._loop.close()


def own_loop(name: str = "user code") -> asyncio.AbstractEventLoop:
    """Return this thread's loop of that name. A new one is made at first, after a fork, or if the last has hung."""
    if getattr(_loops, "pid", None) != os.getpid():
        _loops.pid, _loops.by_name = os.getpid(), {}
    if name not in _loops.by_name or _loops.by_name[name].is_running():
        # Not epoll, whose state a forked child shares: when the child dropped its copy, this loop would never wake.
        _loops.by_name[name] = asyncio.SelectorEventLoop(selectors.PollSelector())
    return _loops.by_name[name]


def user_tasks() -> set[asyncio.Task[Any]]:
    """Return the unfinished tasks on this thread's stopped loops. They go on when their loop runs again."""
    loops = _loops.by_name.values() if getattr(_loops, "pid", None) == os.getpid() else ()
    return {task for loop in loops if not loop.is_running() for task in asyncio.all_tasks(loop)}


def cancel_user_tasks(spared: set[asyncio.Task[Any]]) -> None:
    """Cancel the tasks that the user's code has left behind, which would otherwise go on during the next run."""
    tasks = user_tasks() - spared
    for task in tasks:
        task.cancel()
    deadline = time.monotonic() + _CLOSE_SECONDS
    for loop in {task.get_loop() for task in tasks}:
        ending = asyncio.wait([task for task in tasks if task.get_loop() is loop], timeout=_CANCEL_SECONDS)
        with suppress(Overdue, SystemExit):  # a loop that their clean-up blocks is left behind
            call_on_new_thread(lambda: time.monotonic() > deadline, partial(loop.run_until_complete, ending))


def _is_in_running_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True

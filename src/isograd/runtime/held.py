"""Keep an async context manager entered for as long as a run needs it."""

import asyncio
from contextlib import AbstractAsyncContextManager
from typing import Generic, TypeVar

from isograd.core.errors import notify
from isograd.runtime.redaction import redact

T = TypeVar("T")


class Held(Generic[T]):
    """Enters a context manager at once, and exits it after `leave`. Create it on the event loop that will run it.

    One task of its own does both, as anyio's task groups demand, so cancelling an episode interrupts neither.

    task: ends once the context manager has exited, or has failed to enter.
    """

    def __init__(self, context: AbstractAsyncContextManager[T], label: str) -> None:
        self._entered: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._entered.add_done_callback(lambda done: done.cancelled() or done.exception())  # or asyncio would log it
        self._should_leave = asyncio.Event()
        self.task = asyncio.ensure_future(self._hold(context, label))
        self.task.add_done_callback(lambda _: self._entered.cancel())

    async def entered(self) -> T:
        """Return what the context manager gave on entering, or raise its error."""
        return await asyncio.shield(self._entered)

    @property
    def is_usable(self) -> bool:
        """Return whether the context manager is entering or entered, and has not been asked to leave."""
        return not self.task.done() and not self._should_leave.is_set()

    def leave(self, cancel_entering: bool = False) -> None:
        """Start to exit. A context manager that is still entering finishes that first, unless `cancel_entering`."""
        self._should_leave.set()
        if cancel_entering and not self._entered.done():
            self.task.cancel()

    async def _hold(self, context: AbstractAsyncContextManager[T], label: str) -> None:
        try:
            async with context as value:
                self._entered.set_result(value)
                await self._should_leave.wait()
        except Exception as error:
            if self._entered.done():
                notify(f"{label} did not close cleanly: {redact(cause_of(error))}")
            else:
                self._entered.set_exception(error)


def cause_of(error: BaseException) -> str:
    """Return an error's text. Of a task group's errors, return that of the first."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return str(error) or type(error).__name__

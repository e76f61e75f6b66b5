"""Make an error on one rank an error on all of them, so that none waits for ever and all can still save their work."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from isograd.core.errors import InputError, Interrupted
from isograd.core.lockstep import Lockstep, OtherRankFailedError
from isograd.core.out_of_memory import is_out_of_memory
from isograd.core.ranks import Ranks

T = TypeVar("T")
E = TypeVar("E", bound=BaseException)


class RankError(InputError):
    """Another rank has met an unexpected error. Its own output has the traceback, so this rank prints none."""


class LostRankError(RankError):
    """Another rank has died or hangs, so no collective can be used any more."""


@contextmanager
def failing_together(ranks: Ranks) -> Iterator[None]:
    """Raise on every rank if this block raises on any. Every rank must enter it, and blocks may be nested.

    Only an error inside a collective cannot be passed on. The ranks that waited there raise `LostRankError`.
    """
    lockstep = Lockstep(ranks.group, ranks.size)
    own_error: BaseException | None = None
    try:
        with lockstep.running():
            yield
        return
    except OtherRankFailedError:
        if ranks.size == 1:
            raise
    except (Exception, Interrupted) as error:
        if lockstep.is_broken and isinstance(error, RuntimeError) and not is_out_of_memory(error):
            cause = re.sub(r"^\[.*?\] ", "", str(error).partition("\n")[0])  # gloo begins with its source file
            raise LostRankError(f"another rank has died or does not answer ({cause:.100})") from error
        if lockstep.is_broken or ranks.size == 1:
            raise
        own_error = error
    raise_if_any_failed(ranks, own_error)


def on_first_rank(ranks: Ranks, work: Callable[[], T]) -> T:
    """Do the work on the first rank only, and give every rank its result or its error."""
    result: Any = None
    with failing_together(ranks):
        if ranks.rank == 0:
            result = work()
    return ranks.from_first(result)


def raise_if_any_failed(ranks: Ranks, own_error: BaseException | None) -> None:
    """Exchange errors, and raise on every rank if any has one. A rank with none of its own raises another's."""
    errors = ranks.gather(own_error and _copy_for_other_ranks(own_error, ranks.rank))
    for error in (own_error, *errors):
        if error is not None:
            raise mark_on_every_rank(error)


def _copy_for_other_ranks(error: BaseException, rank: int) -> BaseException:
    """Return a copy of the error that can be pickled and sent to the other ranks."""
    if isinstance(error, Interrupted):
        return error
    if isinstance(error, InputError):
        return InputError(f"rank {rank} failed: {error}")
    return RankError(f"rank {rank} failed: {error!r}")


def mark_on_every_rank(error: E) -> E:
    """Note that all ranks raise this error at the same point, so they can still use collectives to handle it."""
    vars(error)["on_every_rank"] = True
    return error


def is_on_every_rank(error: BaseException) -> bool:
    """Return whether `mark_on_every_rank` has marked this error."""
    return "on_every_rank" in vars(error)

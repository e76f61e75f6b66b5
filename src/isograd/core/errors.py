"""Define the exceptions that the command line reports without a traceback, and the one category of warning."""

import difflib
import signal
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from isograd.core.terminal import printable


class InputError(ValueError):
    """Reports bad input that the caller can fix. The command line prints it without a traceback."""

    def __str__(self) -> str:
        """Return the message with control characters escaped, since it may quote data."""
        return printable(super().__str__())


class EpisodeFailed(Exception):
    """Fails one episode for a reason that is not the policy's, such as an outage of its sandbox.

    Raise it from a tool, an environment, an agent or a reward. The episode is left out of training and of every mean.
    """


class Interrupted(KeyboardInterrupt):
    """Reports that a signal has stopped the run. Like Ctrl-C it passes `except Exception`, so a loop of runs stops.

    finished: the signal came so late that the run has finished all the same.
    """

    def __init__(self, number: int, finished: bool = False) -> None:
        super().__init__(number, finished)
        self.number, self.finished = number, finished

    def __str__(self) -> str:
        return f"stopped by {signal.Signals(self.number).name}"


class Notice(UserWarning):
    """Warns that the work goes on, but not quite as the caller may expect."""


def notify(message: str) -> None:
    """Issue a `Notice`. It may quote data, so control characters are escaped."""
    warnings.warn(printable(message), Notice, stacklevel=3)


def require(condition: object, message: str) -> None:
    """Raise `InputError(message)` unless the condition holds."""
    if not condition:
        raise InputError(message)


def require_known(kind: str, name: object, known: Iterable[str]) -> None:
    """Raise `InputError` unless `name` is among `known`. The message suggests the nearest."""
    known = list(known)
    if name not in known:
        nearest = difflib.get_close_matches(str(name), known, n=1)
        hint = f"Did you mean {nearest[0]!r}? " if nearest else ""
        raise InputError(f"unknown {kind} {name!r}. {hint}Known: {', '.join(known)}")


@contextmanager
def located(place: object) -> Iterator[None]:
    """Prefix bad input with where it came from: a file and line, an example's number."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from error.__cause__


@contextmanager
def needing_extra(extra: str) -> Iterator[None]:
    """Turn a failed import in this block into an `InputError` that names the extra to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise InputError(f"{error.name} is not installed. Run: pip install 'isograd[{extra}]'") from error

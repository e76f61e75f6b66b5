"""Keep the ranks in step under torchrun: rank 0 takes the requests, and its followers repeat its training calls."""

import logging
from collections.abc import Callable
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

from isograd.core.errors import InputError

P = ParamSpec("P")
T = TypeVar("T")


def repeated_by_followers(method: Callable[Concatenate[Any, P], T]) -> Callable[Concatenate[Any, P], T]:
    """Decorate a method of the backend, so that when rank 0 calls it, the other ranks make the same call."""

    @wraps(method)
    def broadcast_and_call(backend: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        if backend.ranks.rank == 0:
            backend.ranks.from_first((method.__name__, args, kwargs))
        return method(backend, *args, **kwargs)

    return broadcast_and_call


def follow(backend: Any) -> None:
    """Repeat the calls that rank 0 broadcasts, until it is gone. Every other rank runs this."""
    while True:
        try:
            name, args, kwargs = backend.ranks.from_first(None)
        except RuntimeError:
            raise InputError(f"rank {backend.ranks.rank} ends, since rank 0 has stopped or does not answer") from None
        try:
            getattr(backend, name)(*args, **kwargs)
        except InputError:
            pass  # rank 0 raised the same error, and tells the client
        except Exception:
            logging.getLogger("isograd").exception("a request failed")

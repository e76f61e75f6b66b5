"""Under torchrun, rank 0 takes the requests, and the other ranks repeat its training calls."""

import logging
from collections.abc import Callable
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

from isograd.core.errors import InputError

P = ParamSpec("P")
T = TypeVar("T")


def repeated_by_followers(method: Callable[Concatenate[Any, P], T]) -> Callable[Concatenate[Any, P], T]:
    """When rank 0 calls this method of the backend, the other ranks call it too, with the same arguments."""

    @wraps(method)
    def broadcast_and_call(backend: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        if backend.ranks.rank == 0:
            backend.ranks.from_first((method.__name__, args, kwargs))
        return method(backend, *args, **kwargs)

    return broadcast_and_call


def follow(backend: Any) -> None:
    """The loop of every rank but the first. It ends when the first is gone."""
    while True:
        try:
            name, args, kwargs = backend.ranks.from_first(None)
        except RuntimeError:
            raise InputError(f"rank {backend.ranks.rank} ends, since rank 0 has stopped or does not answer") from None
        try:
            getattr(backend, name)(*args, **kwargs)
        except InputError:
            pass  # rank 0 met the same one, and tells the client
        except Exception:
            logging.getLogger("isograd").exception("a request failed")

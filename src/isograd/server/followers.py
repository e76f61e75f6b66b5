"""Under torchrun, rank 0 takes the requests, and the other ranks repeat its training calls."""

import logging
from collections.abc import Callable
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

from isograd.core.errors import InputError

P = ParamSpec("P")
T = TypeVar("T")


def on_every_rank(method: Callable[Concatenate[Any, P], T]) -> Callable[Concatenate[Any, P], T]:
    @wraps(method)
    def announced(backend: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        if not backend.ranks.rank:
            backend.ranks.from_first((method.__name__, args, kwargs))
        return method(backend, *args, **kwargs)

    return announced


def follow(backend: Any) -> None:
    while True:
        name, args, kwargs = backend.ranks.from_first(None)
        try:
            getattr(backend, name)(*args, **kwargs)
        except InputError:
            pass  # rank 0 met the same one, and tells the client
        except Exception:
            logging.getLogger("isograd").exception("a request failed")

"""Wrap the `forward` of a stock module for the length of a block."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn


@contextmanager
def wrapping_forward(module: nn.Module, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Make the module run `wrapper(its forward, *args, **kwargs)` within this block. Its hooks run as usual."""
    attributes = vars(module)
    own = attributes.get("forward")
    attributes["forward"] = partial(wrapper, module.forward)
    try:
        yield
    finally:
        if own is None:
            del attributes["forward"]
        else:
            attributes["forward"] = own

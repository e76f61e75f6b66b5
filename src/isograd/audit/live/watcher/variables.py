"""Find a policy loss's advantages and mask, by name, among the variables of the script's running functions.

A gradient cannot tell a token's weight from its advantage. The mask is needed because a sequence of advantage 0 has no
gradient by which to count its tokens. Both are only candidates: the audit uses one if it fits the gradient.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

_ADVANTAGES = ("advantages", "advantage", "advs", "adv")
_MASKS = ("completion_mask", "response_mask", "loss_mask", "action_mask", "mask")
_MAX_KEYS = 64  # a larger dict is no batch


def find_variables() -> list[dict[str, Any]]:
    """Return the candidates, innermost first, each with its `kind` and one of its `values` for each sequence."""
    found = []
    for name, value in _named_values():
        if not isinstance(value, Tensor) or value.ndim not in (1, 2) or value.is_meta or not value.numel():
            continue
        rows = value.detach().reshape(len(value), -1)
        if name in _MASKS and value.ndim == 2:
            found.append({"kind": "counts", "values": (rows != 0).sum(1).tolist()})
        elif name in _ADVANTAGES:
            largest = rows.gather(1, rows.abs().argmax(1, keepdim=True))
            if torch.all((rows == largest) | (rows == 0)):  # each sequence has one advantage, or 0 if masked
                found.append({"kind": "advantages", "values": largest[:, 0].tolist()})
    return [entry for index, entry in enumerate(found) if entry not in found[:index]]


def _named_values() -> Iterator[tuple[Any, Any]]:
    """Yield the local variables of every caller outside the watcher, and the items of any batch among them."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__package__") != __package__:
            variables = dict(frame.f_locals)
            yield from variables.items()
            for value in variables.values():
                if issubclass(type(value), dict) or type(value).__name__ in ("BatchEncoding", "TensorDict"):
                    yield from _items(value)
        frame = frame.f_back


def _items(batch: Mapping[Any, Any]) -> list[tuple[Any, Any]]:
    keys = list(batch.keys())
    if len(keys) > _MAX_KEYS:
        return []
    return [(key, batch[key]) for key in keys if isinstance(key, str) and key in (*_ADVANTAGES, *_MASKS)]

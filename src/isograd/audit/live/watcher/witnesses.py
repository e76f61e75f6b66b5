"""Sample the first few numbers of each trained weight's gradient, as witnesses of what happens after backward.

The gradient at the step is the sum of what each backward call added, times a factor for each. The factors show all that
happens in between: DDP's mean, a scaler, a second division, a stray `zero_grad`.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from .ending import own_errors

_NUMBERS = 256
_MAX_REPORTED = 32


def local(tensor: Any) -> Tensor:
    """Return this rank's part of a tensor that may be sharded."""
    return tensor.to_local() if hasattr(tensor, "placements") else tensor


def _first_numbers(tensor: Tensor) -> Tensor:
    return local(tensor.detach()).reshape(-1)[:_NUMBERS].to("cpu", torch.float64, copy=True)


class Witnesses:
    """Keeps the samples by module name, since under FSDP a pass uses other tensors than the optimiser has."""

    def __init__(self, current_backward: Callable[[], int | None]) -> None:
        self._current_backward = current_backward
        self._names: dict[nn.Module, str] = {}
        self._places: dict[str, tuple[nn.Module, str]] = {}
        self._sizes: dict[str, int] = {}
        self._hooked: Any = WeakIdKeyDictionary()
        self._first_values: dict[str, Tensor] = {}
        self.added: dict[str, dict[int, Tensor]] = {}  # by name, and by the number of the backward call
        self.has_changed = False  # some weight has another value than in an earlier pass

    def name_modules(self, model: nn.Module) -> None:
        """Give a name to each module of one more model."""
        prefix = str(len(self._names))
        for name, module in model.named_modules(prefix=prefix):
            self._names.setdefault(module, name)

    def see(self, module: nn.Module) -> None:
        """Hook the weights of a module that has just run and still holds them, and notice if they have changed."""
        if module not in self._names:
            return
        for attribute in ("weight", "bias"):
            weight = vars(module).get(attribute, module._parameters.get(attribute))  # FSDP1 leaves plain tensors
            if not (isinstance(weight, Tensor) and weight.requires_grad) or hasattr(weight, "placements"):
                continue
            name = f"{self._names[module]}.{attribute}"
            if weight not in self._hooked:
                self._hooked[weight] = True
                self._places[name], self._sizes[name] = (module, attribute), weight.numel()
                weight.register_hook(partial(self._add, name))
            if self.added and name in self._first_values:
                self.has_changed |= not torch.equal(self._first_values[name], _first_numbers(weight))
            elif not self.added and isinstance(module, nn.Linear):  # an embedding may renormalise itself
                self._first_values[name] = _first_numbers(weight)

    @own_errors()
    def _add(self, name: str, grad: Tensor | None) -> None:
        backward = self._current_backward()
        if backward is not None and grad is not None and not grad.is_sparse:
            by_backward = self.added.setdefault(name, {})
            by_backward[backward] = by_backward.get(backward, 0) + _first_numbers(grad)

    def reported(self) -> list[str]:
        """Choose the names of weights from all over the model. Ranks that ran the same modules choose the same."""
        names = sorted(self._places)
        stride = (len(names) + _MAX_REPORTED - 1) // _MAX_REPORTED
        odd_stride = stride if stride % 2 else stride + 1  # so that it takes both of LoRA's matrices, A and B
        return names[::odd_stride]

    def gradients(self, among: Collection[Tensor] | None = None) -> dict[str, Tensor]:
        """Sample what `.grad` holds on this rank, for all reported weights or only for those that are `among` some."""
        ids = None if among is None else set(map(id, among))
        gradients = {}
        for name in self.reported():
            weight = getattr(*self._places[name])
            has_gradient = weight.is_leaf and weight.grad is not None and not weight.grad.is_sparse
            if has_gradient and (ids is None or id(weight) in ids):
                gradients[name] = _first_numbers(weight.grad)
        return gradients

    def record(self, final: dict[str, Tensor]) -> dict[str, Any]:
        """Return the samples as JSON values. `final` holds the gradients that the optimiser would apply."""
        return {
            name: {
                "size": self._sizes[name],
                "local_size": local(getattr(*self._places[name])).numel(),
                "added": {backward: grad.tolist() for backward, grad in self.added.get(name, {}).items()},
                "final": final[name].tolist() if name in final else None,
            }
            for name in self.reported()
        }

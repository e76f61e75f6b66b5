"""Reduce the memory that a forward pass on a CPU keeps for its backward pass, without changing a bit of the gradient.

1. A tensor is recomputed if one cheap operation gives it back from tensors that are kept anyway. In a Llama block
   those are the outputs of the norms, the activation and the gate. This reads the graph, so it suits any family.
2. Where memory is short, the rest is copied into large blocks, which costs a tenth of the time. Left between the pass's
   temporaries, it fragments malloc's heap.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.nn import functional
from torch.utils.weak import WeakIdKeyDictionary

from isograd.cpu.memory import ALIGNMENT, large_empty

# How to recompute a graph node's output from the inputs that it saved, by the node's name. A node's backward pass runs
# after those of the nodes that use its output, so its inputs still exist when they need that output.
_RECIPES: dict[str, Callable[[Any], Tensor]] = {
    "MulBackward0": lambda node: node._saved_self * node._saved_other,
    "SiluBackward0": lambda node: functional.silu(node._saved_self),
    "GeluBackward0": lambda node: functional.gelu(node._saved_self, approximate=node._saved_approximate),
}
BLOCK_BYTES = 2**26
_SMALL_BYTES = 2**16


class LeanActivations(saved_tensors_hooks):
    """Makes autograd keep less memory for the backward pass, within a `with` block. `compact` adds the second step."""

    def __init__(self, compact: bool) -> None:
        super().__init__(_Packer(compact).pack, lambda unpack: unpack())


class _Packer:
    def __init__(self, compact: bool) -> None:
        self._compact = compact
        self._free = torch.empty(0, dtype=torch.uint8)  # what is left of the current block
        self._copies = WeakIdKeyDictionary()  # so that views of one tensor share one copy, until it is changed in place

    def pack(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Save a tensor for the backward pass, and return a function that gives it back."""
        base = tensor if tensor._base is None else tensor._base
        node = base.grad_fn
        # Weights and inputs are saved as usual. So is a tensor that was reinterpreted, or is small.
        if node is None or base.dtype != tensor.dtype or base.nbytes < _SMALL_BYTES:
            return partial(_unchanged, tensor.detach(), tensor._version)

        shape, stride, offset = tensor.shape, tensor.stride(), tensor.storage_offset()
        # A multiplication saves both factors only if both need a gradient.
        saved_all_inputs = all(source for source, _ in node.next_functions)
        if node.name() in _RECIPES and saved_all_inputs and not base._version:
            return partial(_recompute, node, shape, stride, offset)
        if not self._compact:
            return partial(_unchanged, tensor.detach(), tensor._version)
        version, copy = self._copies.get(base, (None, None))
        if version != base._version:
            copy = self._copy(base)
            self._copies[base] = base._version, copy
        return partial(copy.as_strided, shape, stride, offset + copy.storage_offset())

    def _copy(self, base: Tensor) -> Tensor:
        storage = base.new_empty(0).set_(base.untyped_storage())
        size = storage.nbytes
        if len(self._free) < size:
            self._free = large_empty(max(BLOCK_BYTES, size), torch.uint8, base.device)
        copy = self._free[:size].view(storage.dtype).copy_(storage)
        padding = -size % ALIGNMENT
        self._free = self._free[size + padding :]
        return copy


@torch.no_grad()
def _recompute(node: Any, shape: torch.Size, stride: tuple[int, ...], offset: int | torch.SymInt) -> Tensor:
    return _RECIPES[node.name()](node).as_strided(shape, stride, offset)


def _unchanged(tensor: Tensor, version: int) -> Tensor:
    """Return the tensor if it was not modified in place. Autograd skips this check when hooks are in use."""
    if tensor._version != version:
        raise RuntimeError("a tensor that the backward pass needs was modified in place")
    return tensor

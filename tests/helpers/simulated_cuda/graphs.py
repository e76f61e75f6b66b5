"""Capture and replay CUDA graphs, and reject what CUDA forbids in one.

A capture records the device's operations, and a replay repeats them without the Python code around them. So a number
that was read on the host stays as it was, as on a GPU. Where a GPU would read freed memory, a replay raises.
"""

import weakref
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch.utils._pytree import tree_map_only

from simulated_cuda.labels import tensors_in


class _Made(NamedTuple):
    """Stands for the n-th tensor that the graph's operations return."""

    number: int


class _Outside:
    """Stands for a tensor from before the capture, which must stay where it was."""

    def __init__(self, tensor):
        self._tensor, self._place = weakref.ref(tensor), (tensor.data_ptr(), tensor.shape)

    def get(self):
        tensor = self._tensor()
        if tensor is None or (tensor.data_ptr(), tensor.shape) != self._place:
            raise RuntimeError("a CUDA graph reads a tensor that was freed, moved or resized after its capture")
        return tensor


class Pool:
    """Holds, for as long as it has a graph, the most memory that the temporaries of any capture took."""

    reserved = None


class Graph:
    """Stands in for `torch.cuda.CUDAGraph`."""

    def __init__(self, gpu):
        self._gpu, self._operations, self._made, self._numbers, self._outside = gpu, [], [], {}, {}

    @contextmanager
    def capturing(self, pool):
        gpu, self._pool = self._gpu, pool
        peak, before = gpu.memory.peak, gpu.memory.allocated
        gpu.capturing, gpu.memory.peak = self, before
        try:
            yield
        finally:
            gpu.capturing, needed = None, gpu.memory.peak - before
            gpu.memory.peak = max(peak, gpu.memory.peak)
        if pool.reserved is None or pool.reserved.nbytes < needed:
            pool.reserved = None
            pool.reserved = torch.empty(needed, dtype=torch.uint8, device="cuda")
        with gpu.one_kernel("capture"):  # a capture runs nothing, so its results hold nothing yet
            for tensor in (reference() for reference in self._made):
                if tensor is not None and tensor.is_floating_point() and not self._is_outside(tensor):
                    tensor.fill_(torch.nan)

    def record(self, op, args, kwargs, result):
        self._operations.append((op, *tree_map_only(torch.Tensor, self._stand_in, (args, kwargs))))
        for tensor in tensors_in(result):
            self._numbers[tensor._cdata] = len(self._made)
            self._made.append(weakref.ref(tensor))

    def _stand_in(self, tensor):
        number = self._numbers.get(tensor._cdata)
        if number is not None and self._made[number]() is tensor:  # and not an earlier one at its address
            return _Made(number)
        return self._outside.setdefault(tensor._cdata, _Outside(tensor)) if tensor.is_cuda else tensor

    def _is_outside(self, tensor):
        return any(torch._C._is_alias_of(tensor, outside.get()) for outside in self._outside.values())

    def replay(self):
        for outside in self._outside.values():
            outside.get()
        with self._gpu.one_kernel("graph"):
            made = []

            def resolved(value):
                if isinstance(value, _Made | _Outside):
                    return made[value.number] if isinstance(value, _Made) else value.get()
                return type(value)(map(resolved, value)) if type(value) in (list, tuple) else value

            with torch.autocast("cuda", enabled=False):
                for op, args, kwargs in () if self._gpu.hollow else self._operations:
                    made += tensors_in(op(*resolved(args), **{key: resolved(x) for key, x in kwargs.items()}))
            for reference, value in zip(self._made, made, strict=False):
                if (kept := reference()) is not None and not self._is_outside(kept):
                    kept.copy_(value)

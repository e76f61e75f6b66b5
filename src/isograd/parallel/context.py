"""Spread one micro-batch's tokens over several ranks (context parallelism), as DeepSpeed-Ulysses does.

A rank holds a slice of a micro-batch's packed tokens, or rows. For attention it trades that for all rows of some heads.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from isograd.core.lockstep import collective
from isograd.core.ranks import Ranks

# (query, key, value, the layer's attention parameters) -> output
Attention = Callable[..., Tensor]


class _AllToAll(torch.autograd.Function):
    """Sends part i of each rank's tensor to rank i. The backward pass is the same exchange."""

    @staticmethod
    def forward(ctx: Any, parts: Tensor, group: Any) -> Tensor:
        ctx.group = group
        parts = parts.contiguous()
        received = torch.empty_like(parts)
        with collective():
            dist.all_to_all_single(received, parts, group=group)
        return received

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _AllToAll.apply(grad, ctx.group), None


class ContextSlice:
    """Describes this rank's slice of a micro-batch's `rows`. In a context group of one, the slice is all of them."""

    def __init__(self, ranks: Ranks, rows: int, device: torch.device) -> None:
        self._ranks, self._rows, self._device = ranks, rows, device
        self._size = ranks.context_size
        length = math.ceil(rows / self._size)
        self._padding = length * self._size - rows  # makes all slices equally long
        self._start = ranks.context_rank * length
        self._stop = self._start + length

    def local(self, values: np.ndarray, fill: int = 0) -> Tensor:
        """Return `own_rows` as a tensor on the device."""
        return torch.from_numpy(self.own_rows(values, fill)).to(self._device)

    def own_rows(self, values: np.ndarray, fill: int = 0) -> np.ndarray:
        """Return this rank's slice of an array whose first axis is the rows. Padding rows hold `fill`."""
        padded = np.concatenate([values, np.full((self._padding, *values.shape[1:]), fill, values.dtype)])
        return padded[self._start : self._stop]

    def select(self, local: Tensor, rows: np.ndarray) -> tuple[Tensor, Tensor | None]:
        """Return the `rows` that lie in this rank's slice `local`, and their indices in `rows`: None if it has all."""
        (held,) = np.nonzero((rows >= self._start) & (rows < self._stop))
        selected = local.index_select(0, torch.from_numpy(rows[held] - self._start).to(self._device))
        return selected, None if self._size == 1 else torch.from_numpy(held).to(self._device)

    def assemble(self, selected: Tensor, held: Tensor | None, count: int) -> Tensor:
        """Gather what `select` gave on each rank into all `count` rows."""
        return selected if held is None else self._ranks.assemble(selected, held, count)

    def distribute(self, attention: Attention) -> Attention:
        """Turn an attention over all rows into one that takes and returns this rank's slice."""
        if self._size == 1:
            return attention

        def across_ranks(query: Tensor, key: Tensor, value: Tensor, params: Any) -> Tensor:
            heads = query.shape[1]
            if key.shape[1] % self._size:  # a rank's query heads would need another rank's key heads
                key, value = (x.repeat_interleave(heads // x.shape[1], 1) for x in (key, value))
            query, key, value = (self._to_all_rows(x) for x in (query, key, value))
            if params.sinks is not None:
                params = replace(params, sinks=self._own_heads(params.sinks))
            return self._to_all_heads(attention(query, key, value, params), heads)

        return across_ranks

    def _own_heads(self, x: Tensor) -> Tensor:
        """Keep this rank's heads: [heads, 1, 1] -> [own heads, 1, 1]."""
        return pad(x, (0, 0, 0, 0, 0, -len(x) % self._size)).chunk(self._size)[self._ranks.context_rank]

    def _to_all_rows(self, x: Tensor) -> Tensor:
        """Trade [1, heads, own rows, width] for [1, own heads, all rows, width]. Heads of zeros even the shares."""
        return self._exchange(x, padding=-x.shape[1] % self._size)[:, :, : self._rows]

    def _to_all_heads(self, x: Tensor, heads: int) -> Tensor:
        """Trade [1, all rows, own heads, width] for [1, own rows, heads, width]."""
        return self._exchange(x, self._padding)[:, :, :heads]

    def _exchange(self, x: Tensor, padding: int) -> Tensor:
        """Scatter axis 1 over the ranks and gather axis 2: [1, a, b, width] -> [1, a / ranks, b * ranks, width]."""
        parts = pad(x[0], (0, 0, 0, 0, 0, padding)).unflatten(0, (self._size, -1))
        received = _AllToAll.apply(parts, self._ranks.context_group)  # [ranks, a / ranks, b, width]
        return received.transpose(0, 1).flatten(1, 2)[None]

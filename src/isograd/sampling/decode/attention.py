"""Attend from one new token in each row to that row's keys and values in the cache."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from isograd.cpu import kernels
from isograd.models.attention.tree import AttentionParams
from isograd.sampling.cache import kv_store
from isograd.sampling.cache.kv_store import Window
from isograd.sequences.layout import first_visible


class DecodeAttention(ABC):
    """Computes attention for one decoding step. `slots` has each row's slots, ending with that of its new token.

    inputs: the tensors that it has made of the slots.
    """

    def __init__(self, layers: list[Tensor], slots: Sequence[np.ndarray], device: torch.device) -> None:
        self._all_layers = layers
        self.rewind()
        new_slots = np.array([row_slots[-1] for row_slots in slots])
        self._targets = torch.as_tensor(new_slots, device=device)
        self.inputs = [self._targets]

    def rewind(self) -> None:
        """Prepare for a pass. Attention is not told its layer, so the calls are counted."""
        self._layers, self._calls = self._all_layers, 0

    def before_compiled_layer(self) -> None:
        """Rotate the list of layers, so that every compiled layer reads index 0 and all can share one graph."""
        self._layers = self._layers[self._calls :] + self._layers[: self._calls]
        self._calls = 0

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        """Cache the new keys and values, and attend: [1, heads, rows, width] -> [1, rows, heads, width]."""
        layer = self._layers[self._calls]
        self._calls += 1
        kv_store.write(layer, self._targets, key, value)
        return self._attend(query[0].to(value.dtype), layer, params).to(value.dtype)[None]

    @abstractmethod
    def _attend(self, query: Tensor, layer: Tensor, params: AttentionParams) -> Tensor:
        """Return the output for these queries. Shapes go from [heads, rows, width] to [rows, heads, value width]."""


class KernelAttention(DecodeAttention):
    """Computes a decoding step's attention with the C kernel, in float32 on a CPU."""

    def __init__(self, layers: list[Tensor], windows: set[Window], slots: Sequence[np.ndarray]) -> None:
        super().__init__(layers, slots, torch.device("cpu"))
        lengths = np.array([len(row_slots) for row_slots in slots])
        stops = lengths.cumsum()
        self._slots, self._stops = torch.from_numpy(np.concatenate(slots)), torch.from_numpy(stops)
        self._starts = {}
        for width, chunked in windows:
            first = first_visible(lengths - 1, width, chunked).clip(0) if width else 0
            self._starts[width, chunked] = torch.from_numpy(stops - lengths + first)

    def _attend(self, query: Tensor, layer: Tensor, params: AttentionParams) -> Tensor:
        starts = self._starts[params.window, params.chunked]
        output, logsumexp = kernels.decode_attention(
            query.transpose(0, 1), layer, self._slots, starts, self._stops, params.scale, params.soft_cap or 0.0
        )
        if params.sinks is None:
            return output
        return params.with_sinks(output.transpose(0, 1), logsumexp.T[..., None]).transpose(0, 1)

"""The tensors of the KV cache, and what a model needs of them."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from isograd.models.attention.tree import AttentionParams, TreeAttention
from isograd.models.language_model import LanguageModel
from isograd.models.recurrence import Mixer, MixerState
from isograd.sampling.cache.prefix import State
from isograd.sequences.layout import Layout

# An attention layer's window, and whether it is chunked.
Window = tuple[int | None, bool]


class CacheShape(NamedTuple):
    """What a model keeps of a sequence.

    layers: for each call of attention, an empty [key heads, 0 slots, key width + value width].
    empty_state: a hybrid's state before its first token. None for other models.
    """

    layers: list[Tensor]
    widths: set[int]
    windows: set[Window]
    empty_state: State | None

    @property
    def token_bytes(self) -> int:
        """Of one slot."""
        return sum(layer.shape[0] * layer.shape[2] * layer.itemsize for layer in self.layers)

    @property
    def state_bytes(self) -> int:
        """Of one sequence's state."""
        return sum(state.nbytes for state in self.empty_state or ())


def cache_shape(model: LanguageModel) -> CacheShape:
    """Found by running two tokens, since no configuration tells it for every family."""
    layout = Layout.of([np.zeros(2, np.int64)])
    tree_attention = TreeAttention(layout, model.device)
    layers: list[Tensor] = []
    widths: set[int] = set()
    windows: set[Window] = set()
    empty_state: State = []

    def attention(query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        layers.append(value.new_empty(key.shape[1], 0, key.shape[3] + value.shape[3]))
        widths.update((key.shape[3], value.shape[3]))
        windows.add((params.window, params.chunked))
        return tree_attention(query, key, value, params)

    def recurrence(mixer: Mixer, hidden: Tensor) -> Tensor:
        state = MixerState()
        output = mixer(hidden, state)
        empty_state.append(state.map(torch.zeros_like))
        return output

    model.run_backbone(model.tensor(layout.input_ids), model.tensor(layout.positions), attention, recurrence)
    return CacheShape(layers, widths, windows, empty_state if model.mixers else None)


class KVStore:
    """layers: for each call of attention, [key heads, slots, key width + value width]."""

    def __init__(self, shape: CacheShape) -> None:
        self.layers = list(shape.layers)

    @property
    def nbytes(self) -> int:
        """Of all slots, used or not."""
        return sum(layer.nbytes for layer in self.layers)

    def grow_to(self, size: int) -> None:
        """One layer at a time, so that no more than one is ever held twice."""
        for index, layer in enumerate(self.layers):
            heads, slots, width = layer.shape
            if slots < size:
                self.layers[index] = layer.new_empty(heads, size, width)
                self.layers[index][:, :slots] = layer


def write(layer: Tensor, slots: Tensor, key: Tensor, value: Tensor) -> None:
    """Store keys and values, each [1, key heads, tokens, width]."""
    layer[:, slots] = torch.cat([key[0].to(layer.dtype), value[0]], -1)


def read(layer: Tensor, slots: Tensor, key_width: int) -> tuple[Tensor, Tensor]:
    """Keys and values, each [key heads, *slots.shape, width]."""
    both = layer.index_select(1, slots.flatten()).unflatten(1, slots.shape)
    return both[..., :key_width], both[..., key_width:]

"""Hold the tensors of the KV cache, and find out which shapes a model needs for them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from isograd.models.attention.tree import AttentionParams, TreeAttention
from isograd.models.language_model import LanguageModel
from isograd.models.recurrence import Mixer, MixerState
from isograd.sampling.cache.prefix import State
from isograd.sequences.layout import Layout

# The size of an attention layer's window, and whether the window is chunked rather than sliding.
Window = tuple[int | None, bool]


class CacheShape(NamedTuple):
    """Describes what a model caches for a sequence.

    layers: for each call of attention, an empty tensor of shape [key heads, 0 slots, key width + value width].
    empty_state: a hybrid model's recurrent state before its first token. It is None for other models.
    """

    layers: list[Tensor]
    widths: set[int]
    windows: set[Window]
    empty_state: State | None

    @property
    def token_bytes(self) -> int:
        """Return the size of one token's keys and values in all layers."""
        return sum(layer.shape[0] * layer.shape[2] * layer.itemsize for layer in self.layers)

    @property
    def state_bytes(self) -> int:
        """Return the size of one sequence's recurrent state."""
        return sum(state.nbytes for state in self.empty_state or ())


def cache_shape(model: LanguageModel) -> CacheShape:
    """Find the cache's shape by running two tokens, since no config field gives it for every model family."""
    layout = Layout.of([np.zeros(2, np.int64)])
    tree_attention = TreeAttention(layout, model.device)
    layers: list[Tensor] = []
    widths: set[int] = set()
    windows: set[Window] = set()
    empty_state: State = []

    def attention(query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        key_heads, key_width, value_width = key.shape[1], key.shape[3], value.shape[3]
        layers.append(value.new_empty(key_heads, 0, key_width + value_width))
        widths.update((key_width, value_width))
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
    """Holds a tensor of shape [key heads, slots, key width + value width] for each call of attention.

    experts: the modules whose routes are kept by slot too, so that a cached prompt still has them.
    """

    def __init__(self, shape: CacheShape, experts: Sequence[nn.Module] = ()) -> None:
        self.layers = list(shape.layers)
        self.experts = experts
        self._routes: Tensor | None = None  # [slots, layers with experts, experts per token]
        self.size = 0

    @property
    def nbytes(self) -> int:
        """Return the size of all slots, used or not."""
        return sum(layer.nbytes for layer in self.layers)

    def grow_to(self, size: int) -> None:
        """Grow to this many slots. The layers grow one at a time, so that only one is ever in memory twice."""
        self.size = size
        for index, layer in enumerate(self.layers):
            heads, slots, width = layer.shape
            if slots < size:
                self.layers[index] = layer.new_empty(heads, size, width)
                self.layers[index][:, :slots] = layer

    def keep_routes(self, slots: np.ndarray, by_layer: list[Tensor]) -> None:
        """Store the routes that a pass has recorded of `experts`. `slots` has the slot of each of its rows."""
        if not by_layer:
            return
        routes = torch.stack(by_layer, 1).to(torch.int16)
        stored = routes[:0] if self._routes is None else self._routes
        if len(stored) < self.size:
            stored = torch.cat([stored, stored.new_empty(self.size - len(stored), *stored.shape[1:])])
        stored[torch.as_tensor(slots, device=stored.device)] = routes
        self._routes = stored

    def routes(self, slots: np.ndarray) -> np.ndarray | None:
        """Return the routes of the tokens in these slots, if routes are kept."""
        if self._routes is None:
            return None
        return self._routes[torch.as_tensor(slots, device=self._routes.device)].cpu().numpy()


def write(layer: Tensor, slots: Tensor, key: Tensor, value: Tensor) -> None:
    """Store keys and values, each of shape [1, key heads, tokens, width], in these slots."""
    layer.index_copy_(1, slots, torch.cat([key[0].to(layer.dtype), value[0]], -1))


def read(layer: Tensor, slots: Tensor, key_width: int) -> tuple[Tensor, Tensor]:
    """Return the keys and the values in these slots, each of shape [key heads, *slots.shape, width]."""
    both = layer.index_select(1, slots.flatten()).unflatten(1, slots.shape)
    return both[..., :key_width], both[..., key_width:]

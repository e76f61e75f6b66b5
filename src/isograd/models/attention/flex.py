"""Compute attention over a `Layout` in one fused call per layer, by flex attention. Its backward pass needs CUDA.

torch compiles a graph for each kind of call, and past a limit runs unfused, with all scores in memory. So every call
is brought into one form: whatever the lengths and windows, a model needs one graph with gradients and one without.
"""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx.experimental import _config as shape_config
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from isograd.models.attention.tree import AttentionParams, Reach, last_visible
from isograd.sequences.layout import Layout

_BLOCK = 128
_MIN_BLOCKS = 2  # a size of 1 would get a graph of its own
_MAX_GRAPHS = 128  # for all the models of a process. A call that needs one more raises an error.


def visible_blocks(starts: np.ndarray, ends: np.ndarray, lasts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return two masks of [query blocks, key blocks]: the blocks that are partly visible, and the fully visible ones.

    Row i sees row j if starts[i] <= j <= lasts[i] and i < ends[j]. No mask of [rows, rows] is built.
    """
    starts, ends = starts.reshape(-1, _BLOCK), ends.reshape(-1, _BLOCK)  # [blocks, rows of a block]
    first_rows = np.arange(len(ends)) * _BLOCK
    first_query, first_key = first_rows[:, None], first_rows[None, :]
    last_query, last_key = first_query + _BLOCK - 1, first_key + _BLOCK - 1
    last_seen = lasts.reshape(-1, _BLOCK).max(1, keepdims=True)
    some = (starts.min(1, keepdims=True) <= last_key) & (first_key <= last_seen) & (first_query < ends.max(1))
    full = (starts.max(1, keepdims=True) <= first_key) & (last_key <= first_query) & (last_query < ends.min(1))
    return some & ~full, full


class FlexAttention:
    """Computes the same as `TreeAttention`, by torch's flex attention with a block mask."""

    def __init__(self, layout: Layout, device: torch.device, reach: Reach | None = None) -> None:
        self._layout, self._device, self._reach = layout, device, reach
        self._rows = len(layout.ends)
        self._padded_rows = max(math.ceil(self._rows / _BLOCK), _MIN_BLOCKS) * _BLOCK
        self._masks: dict[tuple[int | None, bool], BlockMask] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        """Return the output, [1, rows, heads, width], for a query, key and value of [1, heads, rows, width]."""
        window = params.window, params.chunked
        if window not in self._masks:
            self._masks[window] = self._block_mask(*window, last_visible(self._reach, params))
        score_mod = None if params.soft_cap is None else self._soft_cap_mod(params.soft_cap)
        # To keep to one graph, all three get a gradient if any needs one. Under LoRA the first layer's key may not.
        needs_grad = torch.is_grad_enabled() and any(x.requires_grad for x in (query, key, value))
        query, key, value = (self._padded(x, value.dtype).requires_grad_(needs_grad) for x in (query, key, value))

        attend = partial(_kernel(self._device.type), query, key, value, score_mod, self._masks[window], params.scale)
        with torch.set_grad_enabled(needs_grad), torch.autocast(self._device.type, enabled=False):
            if params.sinks is None:
                output = attend(enable_gqa=True)
            else:
                output, aux = attend(enable_gqa=True, return_aux=AuxRequest(lse=True))
        if params.sinks is not None:
            output = params.with_sinks(output, aux.lse[..., None])
        return output[:, :, : self._rows].transpose(1, 2).contiguous()

    def _padded(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """Return a copy of `x` padded to whole blocks. Unlike with `pad`, its strides do not depend on those of `x`."""
        batch, heads, _, width = x.shape
        padded = x.new_zeros(batch, heads, self._padded_rows, width, dtype=dtype)
        padded[:, :, : self._rows] = x
        return padded

    def _block_mask(self, window: int | None, chunked: bool = False, last: np.ndarray | None = None) -> BlockMask:
        padding = np.arange(self._rows, self._padded_rows)  # a padding row sees only itself
        starts = np.concatenate([self._layout.window_starts(window, chunked), padding])
        ends = np.concatenate([self._layout.ends, padding + 1])
        lasts = np.concatenate([np.arange(self._rows) if last is None else last, padding])
        some, full = visible_blocks(starts, ends, lasts)
        start_of, end_of, last_of = (torch.from_numpy(x).to(self._device) for x in (starts, ends, lasts))

        def mask_mod(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (start_of[query] <= key) & (key <= last_of[query]) & (query < end_of[key])

        return BlockMask.from_kv_blocks(*self._sparse(some), *self._sparse(full), _BLOCK, mask_mod)

    def _sparse(self, blocks: np.ndarray) -> tuple[Tensor, Tensor]:
        """Convert a mask to BlockMask's format: each query block's number of key blocks, and their indices first."""
        counts = torch.from_numpy(blocks.sum(1))
        indices = torch.from_numpy(np.argsort(~blocks, axis=1, kind="stable"))
        return counts[None, None].to(self._device, torch.int32), indices[None, None].to(self._device, torch.int32)

    def _soft_cap_mod(self, soft_cap: float) -> Callable[..., Tensor]:
        # A captured float would be symbolic, and break the graph.
        cap = torch.full((), soft_cap, dtype=torch.float32, device=self._device)
        return lambda score, batch, head, query, key: cap * torch.tanh(score / cap)


@cache
def _kernel(device_type: str) -> Callable[..., Any]:
    if device_type == "cuda":
        return compile_flex_attention("inductor")
    return flex_attention


def compile_flex_attention(backend: str | Callable[..., Any]) -> Callable[..., Tensor]:
    """Compile `flex_attention` for any length. Each call then runs as one compiled graph, or raises an error."""
    compiled = torch.compile(_only_if_compiled, backend=backend, dynamic=True, fullgraph=True)

    def attend(*args: Any, **options: Any) -> Tensor:
        # With duck shapes, a length that happens to equal the heads' number or width would be fixed in the graph.
        separate_sizes = shape_config.patch(use_duck_shape=False)  # type: ignore[attr-defined]
        with separate_sizes, torch._dynamo.config.patch(recompile_limit=_MAX_GRAPHS):
            return compiled(*args, **options)

    return attend


def _only_if_compiled(*args: Any, **options: Any) -> Any:
    """Call `flex_attention`, but never eagerly. As a function of its own, it also has its own count of graphs."""
    if not torch.compiler.is_compiling():
        raise RuntimeError("torch.compile is switched off")
    return flex_attention(*args, **options)

"""Compute attention over the prefix tree of a `Layout`, with PyTorch's own kernels."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from isograd.core.tokens import upcast
from isograd.models.attention.tiles import Tile, attend_in_tiles
from isograd.sequences.layout import Layout, first_visible

# Short branches share one masked call, up to this many rows, rather than paying for a call each.
_BLOCK_ROWS = 128
# With up to this many keys, a block keeps its mask and scores for the backward pass, which is quicker than tiles.
_UNTILED_KEYS = 1024
# A tile's mask or scores hold about this many numbers, provided that its number of rows stays within the bounds below.
_CPU_TILE_SCORES, _GPU_TILE_SCORES = 2**21, 2**26
_FEWEST_TILE_ROWS, _MOST_TILE_ROWS = 16, 256
_MOST_GPU_PREFIX_TILE_ROWS = 4096  # on a GPU, one more call costs more than the scores that smaller tiles would skip


@dataclass(frozen=True)
class AttentionParams:
    """Holds one layer's attention settings: the scores' scale, a sliding window in tokens, and a tanh cap on scores.

    chunked: the window does not slide. Positions fall into chunks of that length, and a token sees only its own.
    sinks: [query heads, 1, 1]. Each is one more score in its head's softmax, for a value of zero.
    """

    scale: float
    window: int | None
    soft_cap: float | None
    chunked: bool = False
    sinks: Tensor | None = None

    @property
    def can_fuse(self) -> bool:
        """Return whether torch's `scaled_dot_product_attention` supports these settings."""
        return self.soft_cap is None and self.sinks is None

    def limits(self, key_count: int) -> bool:
        """Return whether the window hides any key in a sequence of this length."""
        return self.window is not None and 0 < self.window < key_count

    def first_key(self, position: int) -> int:
        """Return the position of the first key that a query at this position can see."""
        return max(first_visible(position, self.window, self.chunked), 0) if self.window else 0

    def capped(self, scores: Tensor) -> Tensor:
        """Apply the soft cap, if there is one, to scores that are already scaled."""
        return scores if self.soft_cap is None else self.soft_cap * torch.tanh(scores / self.soft_cap)

    def softmax(self, raw_scores: Tensor, bias: Tensor) -> Tensor:
        """Return the attention weights, given query @ key.T and an additive mask."""
        scores = self.capped(upcast(raw_scores) * self.scale) + bias
        weights = scores.softmax(-1)
        if self.sinks is not None:
            weights = self.with_sinks(weights, scores.logsumexp(-1, keepdim=True))
        return weights.to(raw_scores.dtype)

    def with_sinks(self, values: Tensor, logsumexp: Tensor) -> Tensor:
        """Scale a softmax's weights or outputs down by the sinks' share. `logsumexp` is [..., heads, rows, 1]."""
        assert self.sinks is not None
        return (values * torch.sigmoid(logsumexp - self.sinks)).to(values.dtype)


class Reach(NamedTuple):
    """Lets the tokens of an image attend to its later tokens too.

    last: for each row, the last row that it sees. Outside an image, that is the row itself.
    only_windowed: this holds only in the layers that have a sliding window.
    """

    last: np.ndarray
    only_windowed: bool


def last_visible(reach: Reach | None, params: AttentionParams) -> np.ndarray | None:
    """Return the last row that each row sees in a layer with these settings, or None if the layer is causal."""
    return None if reach is None or (reach.only_windowed and not params.window) else reach.last


class Attention(Protocol):
    """Computes causal attention in which each packed token sees only the tokens of its own sequence."""

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        """Return [1, rows, heads, width] for inputs of [1, heads, rows, width]. Key and value may have fewer heads."""


def additive_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a mask to add to the scores: 0 where `visible` is true, and -inf elsewhere."""
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)


def _for_each_query_head(x: Tensor, query: Tensor) -> Tensor:
    """Repeat each head of the keys or values once for each query head that shares it."""
    repeats = query.shape[1] // x.shape[1]
    return x if repeats == 1 else x.repeat_interleave(repeats, 1)


def _fused_attention(query: Tensor, key: Tensor, value: Tensor, *args: Any, **options: Any) -> Tensor:
    """Call SDPA on grouped-query attention in such a way that it uses a kernel that does not hold all scores.

    On CUDA only one such kernel takes float32 or a mask, and it needs a key head for each query head.
    """
    if not query.is_cpu:
        key, value = _for_each_query_head(key, query), _for_each_query_head(value, query)
    options["enable_gqa"] = key.shape[1] != query.shape[1]
    return scaled_dot_product_attention(query, key, value, *args, **options)


class FusedStockAttention(TorchFunctionMode):
    """Sends a model's own grouped-query SDPA calls to `_fused_attention`, or CUDA would hold all float32 scores."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is scaled_dot_product_attention and kwargs.get("enable_gqa"):
            func = _fused_attention
        return func(*args, **kwargs)


class _Block(NamedTuple):
    """Selects the rows from `start` up to `stop`, which attend to each other and to one common prefix."""

    start: int
    stop: int
    key_count: int  # the rows of its prefix, plus its own
    is_one_sequence: bool  # its prefix and its rows form a single sequence, with no fork

    def needs_mask(self, params: AttentionParams) -> bool:
        """Return whether it needs a mask. If not, the causal kernel runs, with padding queries for any prefix."""
        prefix = self.key_count - (self.stop - self.start)
        is_worth_padding = self.key_count > _UNTILED_KEYS and 2 * prefix <= self.key_count
        return params.limits(self.key_count) or not self.is_one_sequence or (prefix > 0 and not is_worth_padding)


class TreeAttention:
    """Computes attention over a layout in blocks of rows. Each block attends to itself and to the prefix it continues.

    A block takes one call if it has few keys, or if neither a mask nor its scores must be held. Others run in tiles.
    """

    def __init__(self, layout: Layout, device: torch.device, reach: Reach | None = None) -> None:
        self._layout, self._reach = layout, reach
        self._blocks: list[_Block] = []
        for start, stop in pairwise(_block_edges(layout.branches)):
            key_count = int(layout.positions[start]) + stop - start
            is_one_sequence = bool(layout.positions[stop - 1] + 1 == key_count)
            self._blocks.append(_Block(start, stop, key_count, is_one_sequence))
        self._positions = torch.from_numpy(layout.positions).to(device)
        self._ends = torch.from_numpy(layout.ends).to(device)
        self._gathers: dict[tuple[_Block, ...], Tensor] = {}
        self._masks: dict[tuple[_Block, int | None, bool, torch.dtype], Tensor] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        """Return the output, [1, rows, heads, width], for a query, key and value of [1, heads, rows, width]."""
        query, key = query.to(value.dtype), key.to(value.dtype)  # under autocast, rotary leaves them in float32
        holds_scores = _holds_scores(query, value, params)
        whole: list[_Block] = []
        tiled: list[_Block] = []
        for block in self._blocks:
            if block.key_count > _UNTILED_KEYS and (holds_scores or self._needs_mask(block, params)):
                tiled.append(block)
            else:
                whole.append(block)

        outputs: dict[_Block, Tensor] = {}
        if whole:
            outputs.update(zip(whole, self._whole_blocks(whole, query, key, value, params), strict=True))
        if tiled:
            parts = self._tiled_blocks(tiled, query, key, value, params).split(self._sizes, 1)
            outputs = dict(zip(self._blocks, parts, strict=True)) | outputs  # the whole blocks replace their zeros
        return torch.cat([outputs[block] for block in self._blocks], 1)

    @property
    def _sizes(self) -> list[int]:
        return [block.stop - block.start for block in self._blocks]

    def _needs_mask(self, block: _Block, params: AttentionParams) -> bool:
        last = last_visible(self._reach, params)
        looks_ahead = last is not None and (last[block.start : block.stop] > np.arange(block.start, block.stop)).any()
        return bool(looks_ahead) or block.needs_mask(params)

    def _whole_blocks(
        self, blocks: list[_Block], query: Tensor, key: Tensor, value: Tensor, params: AttentionParams
    ) -> Iterator[Tensor]:
        """Yield each block's output from a single call. Autograd keeps its mask, which all layers share."""
        key_rows, key_counts = self._key_rows(tuple(blocks)), [block.key_count for block in blocks]
        if len(blocks) < len(self._blocks) or len(key_rows) > key.shape[2]:
            # Gather once and then split, since a gather for each block would need a full-size gradient for each.
            key, value = key.index_select(2, key_rows), value.index_select(2, key_rows)
        queries = dict(zip(self._blocks, query.split(self._sizes, 2), strict=True))
        keys, values = key.split(key_counts, 2), value.split(key_counts, 2)

        for index, block in enumerate(blocks):
            inputs = queries[block], keys[index], values[index]
            if params.can_fuse and not self._needs_mask(block, params):
                output = _causal_attention(*inputs, params)
            else:
                kind = block, params.window, params.chunked, query.dtype
                if kind not in self._masks:
                    tile = Tile(block.start, block.stop, key_rows.split(key_counts)[index])
                    self._masks[kind] = self._mask(tile, params, query.dtype)
                output = _masked_attention(*inputs, self._masks[kind], params)
            yield output.transpose(1, 2)

    def _key_rows(self, blocks: tuple[_Block, ...]) -> Tensor:
        """Return the rows of these blocks' keys, block after block. All layers share the result."""
        if blocks not in self._gathers:
            rows = [np.flatnonzero(self._layout.ends[: block.stop] > block.start) for block in blocks]
            self._gathers[blocks] = torch.from_numpy(np.concatenate(rows)).to(self._ends.device)
        return self._gathers[blocks]

    def _tiled_blocks(
        self, blocks: list[_Block], query: Tensor, key: Tensor, value: Tensor, params: AttentionParams
    ) -> Tensor:
        """Return the output, [1, rows, heads, width], with zeros outside these blocks. No mask or score is kept."""
        most_pairs = _tile_pairs(query, value, params)

        def tiles() -> Iterator[Tile]:
            for block in blocks:
                yield from self._tiles(block, params, most_pairs)

        def attend(tile: Tile, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None) -> Tensor:
            mask = self._mask(tile, params, query.dtype)
            return _masked_attention(query, key, value, mask, replace(params, sinks=sinks))

        return attend_in_tiles(attend, tiles, query, key, value, params.sinks)

    def _tiles(self, block: _Block, params: AttentionParams, most_pairs: int) -> Iterator[Tile]:
        """Cut a block into tiles, each with at most about `most_pairs` pairs of a query and a key."""
        # These are not cached: for all blocks together, their memory would grow as rows times keys.
        key_rows = torch.nonzero_static(self._ends[: block.stop] > block.start, size=block.key_count)[:, 0]
        size = _tile_rows(most_pairs, block.key_count, params, _MOST_TILE_ROWS)
        reach = last_visible(self._reach, params)
        for start in range(block.start, block.stop, size):
            stop = min(start + size, block.stop)
            # A key's position is at most its index among the block's keys, so the window hides all before `first`.
            first = params.first_key(int(self._layout.positions[start:stop].min()))
            keys_stop = stop if reach is None else int(reach[stop - 1]) + 1
            yield Tile(start, stop, key_rows[first : block.key_count - (block.stop - keys_stop)])

    def _mask(self, tile: Tile, params: AttentionParams, dtype: torch.dtype) -> Tensor:
        """Return a tile's additive mask, as [queries, keys]."""
        keys = tile.key_rows
        queries = torch.arange(tile.start, tile.stop, device=keys.device)[:, None]
        visible = (keys <= _last_keys(queries, self._reach, params)) & (queries < self._ends[keys])
        if params.window:
            visible &= self._positions[keys] >= first_visible(self._positions[queries], params.window, params.chunked)
        return additive_mask(visible, dtype)


def _last_keys(queries: Tensor, reach: Reach | None, params: AttentionParams) -> Tensor:
    last = last_visible(reach, params)
    return queries if last is None else torch.from_numpy(last).to(queries.device)[queries]


def attend_to_prefix(
    query: Tensor, key: Tensor, value: Tensor, params: AttentionParams, reach: Reach | None = None
) -> Tensor:
    """Attend from the last tokens of one sequence to all its keys. This `Attention` is for passes without gradient."""
    count, length = query.shape[2], key.shape[2]
    last = last_visible(reach, params)
    if count == length and last is None and not params.limits(length) and not _holds_scores(query, value, params):
        return _causal_attention(query, key, value, params).transpose(1, 2)

    most_rows = _MOST_TILE_ROWS if query.is_cpu else _MOST_GPU_PREFIX_TILE_ROWS
    size = _tile_rows(_tile_pairs(query, value, params), length, params, most_rows)
    positions = torch.arange(length, device=query.device)
    outputs = []
    for start, tile in zip(range(length - count, length, size), query.split(size, 2), strict=True):
        queries = positions[start : start + tile.shape[2], None]
        first = params.first_key(start)
        stop = start + tile.shape[2] if last is None else int(last[start + tile.shape[2] - 1]) + 1
        keys = positions[first:stop]
        visible = keys <= _last_keys(queries, reach, params)
        if params.window:
            visible &= keys >= first_visible(queries, params.window, params.chunked)
        mask = additive_mask(visible, query.dtype)
        outputs.append(_masked_attention(tile, key[:, :, first:stop], value[:, :, first:stop], mask, params))
    return torch.cat(outputs, 2).transpose(1, 2)


def _tile_pairs(query: Tensor, value: Tensor, params: AttentionParams) -> int:
    """Return the most query-key pairs that a tile may hold. All heads share a mask, but each has its own scores."""
    matrices = query.shape[1] if _holds_scores(query, value, params) else 1
    return (_CPU_TILE_SCORES if query.is_cpu else _GPU_TILE_SCORES) // matrices


def _tile_rows(most_pairs: int, key_count: int, params: AttentionParams, most_rows: int) -> int:
    keys_per_query = min(params.window or key_count, key_count)
    return min(max(most_pairs // keys_per_query, _FEWEST_TILE_ROWS), most_rows)


def _causal_attention(query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
    """Attend from the last queries of one sequence. The causal kernel needs a query per key, so a prefix is padded."""
    prefix = key.shape[2] - query.shape[2]
    if not prefix:
        return _fused_attention(query, key, value, is_causal=True, scale=params.scale)
    padded_query = pad(query, (0, 0, prefix, 0))
    return _causal_attention(padded_query, key, value, params)[:, :, prefix:]


def _masked_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, params: AttentionParams) -> Tensor:
    if params.can_fuse:
        return _fused_attention(query, key, value, mask, scale=params.scale)
    key, value = _for_each_query_head(key, query), _for_each_query_head(value, query)
    return params.softmax(query @ key.mT, mask) @ value


def _holds_scores(query: Tensor, value: Tensor, params: AttentionParams) -> bool:
    """Return whether all scores must be held in memory, because no fused kernel applies."""
    # The CPU's kernel needs values as wide as the queries, and CUDA has none for float64.
    has_kernel = query.shape[3] == value.shape[3] if query.is_cpu else query.dtype != torch.float64
    return not (has_kernel and params.can_fuse)


def _block_edges(branches: list[int]) -> list[int]:
    """Join neighbouring branches into blocks of up to `_BLOCK_ROWS` rows. A longer branch is a block of its own."""
    edges = [0]
    for start, stop in pairwise(branches):
        if stop - edges[-1] > _BLOCK_ROWS and start > edges[-1]:
            edges.append(start)
    return [*edges, branches[-1]]

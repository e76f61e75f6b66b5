"""Compute attention one tile at a time. A tile is a few queries, and the keys that they can reach.

Only the inputs are kept for the backward pass, which computes each tile again. So at most one tile's mask and scores
exist at once. Checkpointing each tile would do that too, but would give each tile a gradient as large as all keys.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from isograd.core.tokens import upcast


class Tile(NamedTuple):
    """Selects the queries from row `start` up to row `stop`, and the rows of their keys."""

    start: int
    stop: int
    key_rows: Tensor


# Maps (tile, its query, its key, its value, sinks) to its output. All but the sinks are [1, heads, rows, width].
AttendFn = Callable[[Tile, Tensor, Tensor, Tensor, Tensor | None], Tensor]
# Must return the same tiles at each call.
TilesFn = Callable[[], Iterable[Tile]]


def attend_in_tiles(
    attend: AttendFn, tiles: TilesFn, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None
) -> Tensor:
    """Return the output, [1, rows, heads, width], for inputs of [1, heads, rows, width]. Rows in no tile are zero."""
    # With the rows first, gathering some of them copies whole runs of memory.
    query, key, value = (_rows_first(x).contiguous() for x in (query, key, value))
    return _TiledAttention.apply(attend, tiles, query, key, value, sinks)[None]


class _TiledAttention(torch.autograd.Function):
    """Attends tile by tile on tensors of [rows, heads, width]. Autocast is off, so that both passes compute alike."""

    @staticmethod
    def forward(
        ctx: Any, attend: AttendFn, tiles: TilesFn, query: Tensor, key: Tensor, value: Tensor, sinks: Any
    ) -> Tensor:
        ctx.attend, ctx.tiles = attend, tiles
        ctx.save_for_backward(query, key, value, sinks)
        output = value.new_zeros(*query.shape[:2], value.shape[2])
        with torch.autocast(query.device.type, enabled=False):
            for tile in tiles():
                tile_output = attend(tile, *_inputs_of(tile, query, key, value), sinks)
                output[tile.start : tile.stop] = _rows_first(tile_output)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks = ctx.saved_tensors
        query_grad = torch.zeros_like(query)
        # Many tiles add to these two, which would round too often in bfloat16.
        key_grad, value_grad = upcast(torch.zeros_like(key)), upcast(torch.zeros_like(value))
        if sinks is not None:
            sinks = upcast(sinks).detach().requires_grad_()

        for tile in ctx.tiles():
            inputs = [x.detach().requires_grad_() for x in _inputs_of(tile, query, key, value)]
            with torch.enable_grad(), torch.autocast(query.device.type, enabled=False):
                ctx.attend(tile, *inputs, sinks).backward(_heads_first(output_grad[tile.start : tile.stop]))
            tile_query_grad, tile_key_grad, tile_value_grad = (
                _rows_first(x.grad) for x in inputs if x.grad is not None
            )
            query_grad[tile.start : tile.stop] = tile_query_grad
            key_grad.index_add_(0, tile.key_rows, upcast(tile_key_grad))
            value_grad.index_add_(0, tile.key_rows, upcast(tile_value_grad))
        return None, None, query_grad, key_grad, value_grad, None if sinks is None else sinks.grad


def _inputs_of(tile: Tile, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return (
        _heads_first(query[tile.start : tile.stop]),
        _heads_first(key.index_select(0, tile.key_rows)),
        _heads_first(value.index_select(0, tile.key_rows)),
    )


def _rows_first(x: Tensor) -> Tensor:
    """Rearrange [1, heads, rows, width] as [rows, heads, width]."""
    return x.squeeze(0).transpose(0, 1)


def _heads_first(x: Tensor) -> Tensor:
    """Rearrange [rows, heads, width] as [1, heads, rows, width]."""
    return x.transpose(0, 1)[None]

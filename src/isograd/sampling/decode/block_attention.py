"""A decoding step's attention in plain torch, for any device and type.

Every row's slots are cut into blocks of one size, so no row is padded to another's length. A block of a shared prefix
is read once for several rows. Each block gives each of its readers a part: an output and its log-sum-exp. A softmax
over a row's log-sum-exps then weighs its parts, which gives the attention over all its keys.

The shapes depend on three counts alone (rows, own blocks, shared blocks), and nothing waits for the host.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from isograd.core.tokens import upcast
from isograd.models.attention.tree import AttentionParams
from isograd.sampling.cache import kv_store
from isograd.sampling.cache.kv_store import Window
from isograd.sampling.decode.attention import DecodeAttention
from isograd.sequences.keys import common_prefix
from isograd.sequences.layout import first_visible

OWN_BLOCK_SLOTS, SHARED_BLOCK_SLOTS = 32, 128
SHARED_BLOCK_READERS = 8
# Finite, so that a block that a window hides altogether gives a part of no weight, and not NaN.
_HIDDEN = -1e30
_NO_ROW = -1


class Sharing(NamedTuple):
    """Rows whose first `length` slots are the same."""

    rows: list[int]
    length: int


def find_sharing(slots: Sequence[np.ndarray]) -> list[Sharing]:
    """Groups of neighbours in the prefix tree. A group takes in the next row as long as that saves more reads."""
    order = sorted(range(len(slots)), key=lambda row: slots[row].tobytes())
    groups = [Sharing(order[:1], 0)]
    for before, row in pairwise(order):
        rows, length = groups[-1]
        common = common_prefix(slots[before], slots[row])
        joined = min(common, length) if len(rows) > 1 else common
        saves_more = len(rows) * joined > (len(rows) - 1) * length
        if len(rows) < SHARED_BLOCK_READERS and joined >= OWN_BLOCK_SLOTS and saves_more:
            groups[-1] = Sharing([*rows, row], joined)
        else:
            groups.append(Sharing([row], 0))
    return [group for group in groups if len(group.rows) > 1]


class _Run(NamedTuple):
    """The slots of some rows, from position `start` on."""

    rows: list[int]
    start: int
    slots: np.ndarray


class _Blocks(NamedTuple):
    slots: Tensor  # [blocks, slots]
    readers: Tensor  # [blocks * readers], rows
    bias: dict[Window, Tensor]  # [blocks, readers, 1, slots]


class BlockAttention(DecodeAttention):
    """padded: rounds a count of blocks up."""

    def __init__(
        self,
        layers: list[Tensor],
        windows: set[Window],
        slots: Sequence[np.ndarray],
        sharing: Sequence[Sharing],
        padded: Callable[[int], int],
        device: torch.device,
    ) -> None:
        super().__init__(layers, slots, device)
        shared_lengths = {row: group.length for group in sharing for row in group.rows}
        own_runs = []
        for row, of_row in enumerate(slots):
            start = shared_lengths.get(row, 0)
            own_runs.append(_Run([row], start, of_row[start:]))
        shared_runs = [_Run(rows, 0, slots[rows[0]][:length]) for rows, length in sharing]

        positions = np.array([len(of_row) - 1 for of_row in slots])
        self._kinds: list[_Blocks] = []
        owners = []
        kinds = (own_runs, OWN_BLOCK_SLOTS, 1), (shared_runs, SHARED_BLOCK_SLOTS, SHARED_BLOCK_READERS)
        for runs, size, readers in kinds:
            if runs:
                block_slots, key_positions, rows = _cut_into_blocks(runs, size, readers, padded)
                bias = {window: _bias(key_positions, positions[rows], window) for window in windows}
                self._kinds.append(
                    _Blocks(
                        torch.as_tensor(block_slots, device=device),
                        torch.as_tensor(rows.clip(0).flatten(), device=device),
                        {window: torch.as_tensor(array, device=device) for window, array in bias.items()},
                    )
                )
                owners.append(rows.flatten())
        owner_of_part = torch.as_tensor(np.concatenate(owners), device=device)
        self._is_foreign = owner_of_part != torch.arange(len(slots), device=device)[:, None]  # [rows, parts]

    def _attend(self, query: Tensor, layer: Tensor, params: AttentionParams) -> Tensor:
        with torch.autocast(query.device.type, enabled=False):  # scores in bfloat16 would lose their small differences
            # [key heads, rows, queries for each key head, width]
            query = upcast(query).unflatten(0, (layer.shape[0], -1)).transpose(1, 2) * params.scale
            parts = [_attend_in_blocks(query, layer, blocks, params) for blocks in self._kinds]
            outputs, logsumexps = (torch.cat(tensors, 2) for tensors in zip(*parts, strict=True))
            scores = torch.where(self._is_foreign, -torch.inf, logsumexps[:, :, None])  # [heads, queries, rows, parts]
            # A weight of 0 would not keep one row's NaN from the others. Its own gets it through the log-sum-exp.
            output = (scores.softmax(-1) @ outputs.nan_to_num()).flatten(0, 1)
            if params.sinks is not None:
                output = params.with_sinks(output, scores.flatten(0, 1).logsumexp(-1, keepdim=True))
        return output.transpose(0, 1)


def _attend_in_blocks(query: Tensor, layer: Tensor, blocks: _Blocks, params: AttentionParams) -> tuple[Tensor, Tensor]:
    """The parts' outputs, [key heads, queries, parts, width], and log-sum-exps, [key heads, queries, parts]."""
    heads, _, queries, width = query.shape
    count, size = blocks.slots.shape
    keys, values = kv_store.read(layer, blocks.slots, width)
    query = query.index_select(1, blocks.readers).view(heads, count, -1, width)
    scores = params.capped(query @ upcast(keys).mT).view(heads, count, -1, queries, size)
    scores = scores + blocks.bias[params.window, params.chunked]
    weights = scores.softmax(-1)
    outputs = upcast(weights.flatten(2, 3).to(values.dtype) @ values).view(heads, -1, queries, values.shape[3])
    logsumexps = (scores.amax(-1) - weights.amax(-1).log()).flatten(1, 2)
    return outputs.transpose(1, 2), logsumexps.add(outputs[..., 0], alpha=0).transpose(1, 2)


def _cut_into_blocks(
    runs: list[_Run], size: int, readers: int, padded: Callable[[int], int]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each block's slots and their positions, [blocks, size], and its rows, [blocks, readers].

    Padding has the position -1, and repeats a slot of its own run: any other might hold NaN, which no mask removes.
    """
    lengths = np.array([len(run.slots) for run in runs])
    counts = -(-lengths // size)
    run_of_block = np.repeat(np.arange(len(runs)), counts)
    number_in_run = np.arange(len(run_of_block)) - (counts.cumsum() - counts)[run_of_block]
    used = len(run_of_block)
    run_of_block, number_in_run = (np.pad(x, (0, padded(used) - used)) for x in (run_of_block, number_in_run))

    offsets = number_in_run[:, None] * size + np.arange(size)
    last = lengths[run_of_block, None] - 1
    all_slots = np.concatenate([run.slots for run in runs])
    slots = all_slots[(lengths.cumsum() - lengths)[run_of_block, None] + np.minimum(offsets, last)]
    positions = np.where(offsets <= last, np.array([run.start for run in runs])[run_of_block, None] + offsets, -1)
    rows = np.array([run.rows + [_NO_ROW] * (readers - len(run.rows)) for run in runs])[run_of_block]
    rows[used:] = _NO_ROW
    return slots, positions, rows


def _bias(key_positions: np.ndarray, query_positions: np.ndarray, window: Window) -> np.ndarray:
    """[blocks, size] and [blocks, readers] -> [blocks, readers, 1, size], or with one reader that stands for all."""
    width, chunked = window
    first = 0 if width is None else first_visible(query_positions, width, chunked).clip(0)[:, :, None, None]
    return np.where(key_positions[:, None, None] >= first, np.float32(0), np.float32(_HIDDEN))

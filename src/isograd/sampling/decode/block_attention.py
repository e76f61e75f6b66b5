"""Compute a decoding step's attention in plain torch, on any device and in any dtype.

Every row's slots are cut into blocks of one size, so no row is padded to another's length. A block of a shared prefix
is loaded once for several rows, which are its readers. Each block gives each reader a part: an attention output and its
log-sum-exp. Weighting a row's parts by the softmax of their log-sum-exps gives the attention over all its keys.

The shapes depend only on the numbers of rows, own blocks and shared blocks, and nothing synchronises with the host.
"""

from collections.abc import Callable, Sequence
from functools import partial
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
from isograd.sampling.decode.padding import Padding
from isograd.sequences.keys import common_prefix
from isograd.sequences.layout import first_visible

OWN_BLOCK_SLOTS, SHARED_BLOCK_SLOTS = 32, 128
SHARED_BLOCK_READERS = 8
# The bias of a masked key. It is finite, so that a block wholly outside the window gets no weight instead of NaN.
_HIDDEN = -1e30
_NO_ROW = -1


class Sharing(NamedTuple):
    """Lists rows whose first `length` slots are the same."""

    rows: list[int]
    length: int


def find_sharing(slots: Sequence[np.ndarray]) -> list[Sharing]:
    """Group rows that share a prefix. In sorted order, a group takes in the next row if that saves more reads."""
    order = sorted(range(len(slots)), key=lambda row: slots[row].tobytes())
    groups = [Sharing(order[:1], 0)]
    for previous, row in pairwise(order):
        rows, length = groups[-1]
        common = common_prefix(slots[previous], slots[row])
        joined = min(common, length) if len(rows) > 1 else common
        saves_more = len(rows) * joined > (len(rows) - 1) * length
        if len(rows) < SHARED_BLOCK_READERS and joined >= OWN_BLOCK_SLOTS and saves_more:
            groups[-1] = Sharing([*rows, row], joined)
        else:
            groups.append(Sharing([row], 0))
    return [group for group in groups if len(group.rows) > 1]


class _Segment(NamedTuple):
    """Holds slots that these rows attend to. The first slot is at position `start`."""

    rows: list[int]
    start: int
    slots: np.ndarray


class _Blocks(NamedTuple):
    slots: Tensor  # [blocks, slots]
    readers: Tensor  # [blocks * readers], the row that each reader is
    bias: dict[Window, Tensor]  # [blocks, readers, 1, slots]


class BlockAttention(DecodeAttention):
    """Computes a decoding step's attention in blocks."""

    def __init__(
        self,
        layers: list[Tensor],
        windows: set[Window],
        slots: Sequence[np.ndarray],
        sharing: Sequence[Sharing],
        padding: Padding,
        device: torch.device,
    ) -> None:
        super().__init__(layers, slots, device)
        shared_lengths = {row: group.length for group in sharing for row in group.rows}
        own_segments = []
        for row, row_slots in enumerate(slots):
            start = shared_lengths.get(row, 0)
            own_segments.append(_Segment([row], start, row_slots[start:]))
        shared_segments = [_Segment(rows, 0, slots[rows[0]][:length]) for rows, length in sharing]

        positions = np.array([len(row_slots) - 1 for row_slots in slots])
        self._kinds: list[_Blocks] = []  # the rows' own blocks, and then any shared ones
        owners = []
        kinds = {
            "own": (own_segments, OWN_BLOCK_SLOTS, 1),
            "shared": (shared_segments, SHARED_BLOCK_SLOTS, SHARED_BLOCK_READERS),
        }
        for kind, (segments, size, readers) in kinds.items():
            if not segments:
                continue
            block_slots, key_positions, rows = _cut_into_blocks(segments, size, readers, partial(padding.blocks, kind))
            slot_tensor = torch.as_tensor(block_slots, device=device)
            reader_tensor = torch.as_tensor(rows.clip(0).flatten(), device=device)
            bias = {}
            for window in windows:
                bias[window] = torch.as_tensor(_bias(key_positions, positions[rows], window), device=device)
            self._kinds.append(_Blocks(slot_tensor, reader_tensor, bias))
            self.inputs += [slot_tensor, reader_tensor, *bias.values()]
            owners.append(rows.flatten())
        owner_of_part = torch.as_tensor(np.concatenate(owners), device=device)
        self._is_part_of_other_row = owner_of_part != torch.arange(len(slots), device=device)[:, None]  # [rows, parts]
        self.inputs.append(self._is_part_of_other_row)

    def _attend(self, query: Tensor, layer: Tensor, params: AttentionParams) -> Tensor:
        with torch.autocast(query.device.type, enabled=False):  # scores in bfloat16 would lose their small differences
            query = upcast(query).unflatten(0, (layer.shape[0], -1))  # [key heads, queries for each, rows, width]
            query = query.transpose(1, 2) * params.scale
            parts = [_attend_in_blocks(query, layer, blocks, params) for blocks in self._kinds]
            outputs = torch.cat([output for output, _ in parts], 2)
            logsumexps = torch.cat([logsumexp for _, logsumexp in parts], 2)
            # [key heads, queries, rows, parts]
            scores = torch.where(self._is_part_of_other_row, -torch.inf, logsumexps[:, :, None])
            # NaN times a weight of 0 would spread to other rows. Its own row still gets it, through the log-sum-exp.
            output = (scores.softmax(-1) @ outputs.nan_to_num()).flatten(0, 1)
            if params.sinks is not None:
                output = params.with_sinks(output, scores.flatten(0, 1).logsumexp(-1, keepdim=True))
        return output.transpose(0, 1)


def _attend_in_blocks(query: Tensor, layer: Tensor, blocks: _Blocks, params: AttentionParams) -> tuple[Tensor, Tensor]:
    """Return the parts' outputs, [key heads, queries, parts, width], and log-sum-exps, [key heads, queries, parts]."""
    heads, _, queries, width = query.shape
    count, size = blocks.slots.shape
    keys, values = kv_store.read(layer, blocks.slots, width)
    query = query.index_select(1, blocks.readers).view(heads, count, -1, width)
    scores = params.capped(query @ upcast(keys).mT).view(heads, count, -1, queries, size)
    scores = scores + blocks.bias[params.window, params.chunked]
    weights = scores.softmax(-1)
    outputs = upcast(weights.flatten(2, 3).to(values.dtype) @ values).view(heads, -1, queries, values.shape[3])
    logsumexps = (scores.amax(-1) - weights.amax(-1).log()).flatten(1, 2)
    logsumexps = logsumexps.add(outputs[..., 0], alpha=0)  # makes it NaN where the output is NaN
    return outputs.transpose(1, 2), logsumexps.transpose(1, 2)


def _cut_into_blocks(
    segments: list[_Segment], size: int, readers: int, round_up: Callable[[int], int]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the blocks' slots and token positions, each [blocks, size], and their rows, [blocks, readers].

    Padding has position -1 and repeats a slot of its own segment. Another slot might hold NaN, which no mask removes.
    """
    lengths = np.array([len(segment.slots) for segment in segments])
    block_counts = (lengths + size - 1) // size
    first_blocks = block_counts.cumsum() - block_counts
    segment_of_block = np.repeat(np.arange(len(segments)), block_counts)
    used = len(segment_of_block)
    index_in_segment = np.arange(used) - first_blocks[segment_of_block]
    # Spare blocks repeat the first block, and belong to no row.
    spare = round_up(used) - used
    segment_of_block = np.pad(segment_of_block, (0, spare))
    index_in_segment = np.pad(index_in_segment, (0, spare))

    offsets = index_in_segment[:, None] * size + np.arange(size)  # [blocks, size], from the start of the segment
    last_offset = lengths[segment_of_block, None] - 1
    all_slots = np.concatenate([segment.slots for segment in segments])
    first_slots = lengths.cumsum() - lengths
    slots = all_slots[first_slots[segment_of_block, None] + np.minimum(offsets, last_offset)]
    starts = np.array([segment.start for segment in segments])
    positions = np.where(offsets <= last_offset, starts[segment_of_block, None] + offsets, -1)
    padded_rows = [segment.rows + [_NO_ROW] * (readers - len(segment.rows)) for segment in segments]
    rows = np.array(padded_rows)[segment_of_block]
    rows[used:] = _NO_ROW
    return slots, positions, rows


def _bias(key_positions: np.ndarray, query_positions: np.ndarray, window: Window) -> np.ndarray:
    """Return the attention mask as a bias, [blocks, readers, 1, size]. Without a window, one reader stands for all."""
    width, chunked = window
    first = 0 if width is None else first_visible(query_positions, width, chunked).clip(0)[:, :, None, None]
    return np.where(key_positions[:, None, None] >= first, np.float32(0), np.float32(_HIDDEN))

"""Cutting a batch into pieces, and laying a piece out as one row with no padding and no repeated prefix."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise, starmap

import numpy as np

# A prefix shorter than this share of its sequence saves less than its attention mask costs.
_WORTH_SHARING = 1 / 16
# Changing this changes the bits of bitwise runs.
_FIXED_BUDGET = 4096


def _shared(previous: np.ndarray, sequence: np.ndarray) -> int:
    length = min(len(previous), len(sequence))
    (different,) = np.nonzero(previous[:length] != sequence[:length])
    shared = int(different[0]) if len(different) else length
    return shared if shared >= _WORTH_SHARING * len(sequence) else 0


def deal(
    units: Sequence[Sequence[np.ndarray]], budget: int, share_prefixes: bool, ranks: int = 1
) -> list[list[list[int]]]:
    """For each rank, its pieces, as indices of `units`. Ranks get about equally many rows."""
    # Sorted, sequences with a common prefix are neighbours.
    order = sorted(range(len(units)), key=lambda index: units[index][0].tobytes())
    alone, added = [], []  # the rows that a unit needs at the start of a piece, and after its neighbour
    previous = np.empty(0, np.int64)
    for index in order:
        unit = units[index]
        alone.append(sum(map(len, unit)) - share_prefixes * sum(starmap(_shared, pairwise(unit))))
        added.append(alone[-1] - share_prefixes * _shared(previous, unit[0]))
        previous = unit[-1]
    middles = np.cumsum(added) - np.array(added) / 2
    edges = [0, *np.searchsorted(middles, sum(added) * np.arange(1, ranks) / ranks).tolist(), len(order)]
    return [[order[a:b] for a, b in _even_pieces(alone, added, start, stop, budget)] for start, stop in pairwise(edges)]


def cut(units: Sequence[Sequence[np.ndarray]], budget: int, share_prefixes: bool) -> list[list[int]]:
    """Indices of `units` in pieces of at most `budget` rows. A unit over the budget goes alone."""
    return deal(units, budget, share_prefixes)[0]


def deal_fixed(lengths: Sequence[int], groups: Sequence[int | None], ranks: int) -> list[list[list[int]]]:
    """Like `deal`, but the pieces depend on the batch alone: each is a unit, or neighbours from one group."""
    pieces: list[list[int]] = []
    sizes: list[int] = []
    for index, (length, group) in enumerate(zip(lengths, groups, strict=True)):
        if group is None or not pieces or group != groups[index - 1] or sizes[-1] + length > _FIXED_BUDGET:
            pieces.append([])
            sizes.append(0)
        pieces[-1].append(index)
        sizes[-1] += length
    dealt: list[list[list[int]]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for size, piece in sorted(zip(sizes, pieces, strict=True), reverse=True):
        lightest = loads.index(min(loads))
        dealt[lightest].append(piece)
        loads[lightest] += size
    return dealt


def _even_pieces(alone: list[int], added: list[int], start: int, stop: int, budget: int) -> list[tuple[int, int]]:
    """As few pieces as the budget allows, and the largest as small as can be, since it sets the peak memory."""

    def starts(limit: int) -> list[int]:
        found, used = list[int](), 0
        for place in range(start, stop):
            used += added[place]
            if not found or used > limit:
                found.append(place)
                used = alone[place]
        return found

    fewest = len(starts(budget))
    limit = bisect_left(range(budget), True, key=lambda limit: len(starts(limit)) <= fewest)
    return list(pairwise([*starts(limit), stop]))


@dataclass(frozen=True)
class Layout:
    """A prefix tree of sequences in depth-first order. Row i attends to row j if j <= i < ends[j]."""

    input_ids: np.ndarray  # [rows]
    positions: np.ndarray  # [rows], each row's place in its own sequences
    ends: np.ndarray  # [rows], one past the last row that continues this one
    branches: list[int]  # where each unbranched run of rows starts, and where the last one ends
    rows: list[np.ndarray]  # for each sequence, the row of each of its tokens

    @classmethod
    def of(cls, sequences: Sequence[np.ndarray], share_prefixes: bool = True) -> "Layout":
        input_ids, positions, ends = np.empty((3, sum(map(len, sequences))), np.int64)
        previous = previous_rows = np.empty(0, np.int64)
        rows, branches = [previous_rows] * len(sequences), [0]
        for index in sorted(range(len(sequences)), key=lambda index: sequences[index].tobytes()):
            sequence = sequences[index]
            shared = _shared(previous, sequence) if share_prefixes else 0
            start, stop = branches[-1], branches[-1] + len(sequence) - shared
            input_ids[start:stop] = sequence[shared:]
            positions[start:stop] = np.arange(shared, len(sequence))
            rows[index] = np.concatenate([previous_rows[:shared], np.arange(start, stop)])
            ends[rows[index]] = stop
            if stop > start:
                branches.append(stop)
            previous, previous_rows = sequence, rows[index]
        size = branches[-1]
        return cls(input_ids[:size], positions[:size], ends[:size], branches, rows)

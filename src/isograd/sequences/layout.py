"""Pack sequences end to end, with no padding and no repeated prefix."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from isograd.sequences.keys import sequence_key, shared_prefix


def first_visible(positions: Any, window: int, chunked: bool) -> Any:
    """Return the first position that each position (int, array or tensor) sees through a window. It may be negative."""
    return positions - positions % window if chunked else positions - window + 1


@dataclass(frozen=True)
class Layout:
    """Holds packed sequences as a prefix tree, in depth-first order.

    A row is one token of the packed tensor, and stands for that token in every sequence that shares it.
    Row i attends to row j if j <= i < ends[j].
    """

    input_ids: np.ndarray  # [rows]
    positions: np.ndarray  # [rows], each row's position in its own sequences
    ends: np.ndarray  # [rows], one past the last row that continues this one
    branches: list[int]  # where each unbranched run of rows starts, and where the last one ends
    rows: list[np.ndarray]  # for each sequence, the row of each of its tokens

    @classmethod
    def of(cls, sequences: Sequence[np.ndarray], share_prefixes: bool = True) -> "Layout":
        """Pack the sequences. `rows` keeps the order in which they are given."""
        most_rows = sum(len(sequence) for sequence in sequences)  # if nothing is shared
        input_ids, positions, ends = np.empty((3, most_rows), np.int64)
        previous = previous_rows = np.empty(0, np.int64)
        rows = [np.empty(0, np.int64)] * len(sequences)
        branches = [0]
        # In sorted order, each sequence shares its longest prefix with the one before it.
        for index in sorted(range(len(sequences)), key=lambda index: sequence_key(sequences[index])):
            sequence = sequences[index]
            shared = shared_prefix(previous, sequence) if share_prefixes else 0
            start = branches[-1]
            stop = start + len(sequence) - shared
            input_ids[start:stop] = sequence[shared:]
            positions[start:stop] = np.arange(shared, len(sequence))
            rows[index] = np.concatenate([previous_rows[:shared], np.arange(start, stop)])
            ends[rows[index]] = stop
            if stop > start:
                branches.append(stop)
            previous, previous_rows = sequence, rows[index]
        size = branches[-1]
        return cls(input_ids[:size], positions[:size], ends[:size], branches, rows)

    def window_starts(self, window: int | None, chunked: bool = False) -> np.ndarray:
        """Return, for each row, the first row that it may attend to under a window of this many tokens."""
        starts = np.zeros_like(self.ends)
        if window is not None:
            for rows in self.rows:
                first_positions = first_visible(np.arange(len(rows)), window, chunked)
                starts[rows] = rows[np.maximum(first_positions, 0)]
        return starts

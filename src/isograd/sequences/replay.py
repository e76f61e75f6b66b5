"""Hold the discrete choices that a sampler made, so that training can score a sample as it was drawn.

A token's support is the set of tokens that top-k and top-p left for it to be drawn from. A token's routes are the
experts that a mixture-of-experts model sent it through. Both are stored, never recomputed: after any rounding, or with
newer weights, the trainer would choose other ones.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from isograd.core.errors import require
from isograd.sequences.keys import common_prefix, sequence_key

# Routes are int16 arrays of shape [tokens, layers with experts, experts per token]. A token that the sampler never fed
# to the model, such as the last of a reply, has this value, and the model then routes it freely.
UNROUTED = -1


@dataclass(frozen=True, eq=False)
class Supports:
    """Holds the supports of some tokens, end to end in `ids`. A size of 0 stands for the whole vocabulary."""

    ids: np.ndarray  # int32
    sizes: np.ndarray  # [tokens]

    @classmethod
    def of(cls, supports: Sequence[Sequence[int] | np.ndarray]) -> Self:
        """Pack one list of token ids for each token."""
        ids = np.concatenate([np.empty(0, np.int32), *(np.asarray(support, np.int32) for support in supports)])
        return cls(ids, np.array([len(support) for support in supports], np.int64))

    @classmethod
    def whole(cls, tokens: int) -> Self:
        """Return the supports of so many tokens that were drawn from the whole vocabulary."""
        return cls(np.empty(0, np.int32), np.zeros(tokens, np.int64))

    @classmethod
    def join(cls, parts: Sequence["Supports"]) -> Self:
        """Put the tokens of several parts end to end."""
        return cls(np.concatenate([part.ids for part in parts]), np.concatenate([part.sizes for part in parts]))

    def __getitem__(self, tokens: slice | np.ndarray) -> Self:
        """Return the supports of the tokens that a slice, a mask or an array of indices selects."""
        sizes = self.sizes[tokens]
        old_starts = (self.sizes.cumsum() - self.sizes)[tokens]
        new_starts = sizes.cumsum() - sizes
        places = np.arange(sizes.sum()) + np.repeat(old_starts - new_starts, sizes)
        return type(self)(self.ids[places], sizes)

    def padded(self) -> np.ndarray:
        """Return the ids as [tokens, largest size], with -1 after each token's own."""
        table = np.full((len(self.sizes), self.sizes.max(initial=1)), -1, np.int64)
        table[np.arange(table.shape[1]) < self.sizes[:, None]] = self.ids
        return table

    def check(self, tokens: np.ndarray) -> None:
        """Raise `InputError` unless these are supports that the `tokens` could have been drawn from."""
        require(len(self.sizes) == len(tokens), f"{len(tokens)} tokens were drawn, but {len(self.sizes)} have supports")
        times_listed = np.count_nonzero(self.ids == np.repeat(tokens, self.sizes))
        require(times_listed == np.count_nonzero(self.sizes), "a token that was drawn is not in its own support")


def with_last_token_unrouted(routes: np.ndarray) -> np.ndarray:
    """Complete a sampler's routes, which cover a prompt and its reply except for the last token."""
    return np.concatenate([routes.astype(np.int16), np.full((1, *routes.shape[1:]), UNROUTED, np.int16)])


def routes_of_rows(
    rows: Sequence[np.ndarray], routes: Sequence[np.ndarray | None], row_count: int
) -> np.ndarray | None:
    """Return the routes of a table of rows, in which several sequences may share a row. The first to route one wins.

    rows, routes: for each sequence, the row and the routes of each of its tokens. If none has routes, return None.
    """
    recorded = [(places, own) for places, own in zip(rows, routes, strict=True) if own is not None]
    if not recorded:
        return None
    table = np.full((row_count, *recorded[0][1].shape[1:]), UNROUTED, np.int16)
    for places, own in reversed(recorded):
        own = own[: len(places)]
        is_routed = own[:, 0, 0] != UNROUTED
        table[places[is_routed]] = own[is_routed]
    return table


def settle_routes(sequences: Sequence[np.ndarray], routes: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Return each sequence's routes, such that every shared prefix has those of the first sequence that holds it.

    A sampler may compute one prefix twice, as after an eviction, and route it in two ways. Training computes a prefix
    once, and if each micro-batch chose between the two for itself, the gradient would depend on the cut.
    """
    rows = [np.empty(0, np.int64)] * len(sequences)
    previous = previous_rows = np.empty(0, np.int64)
    row_count = 0
    for index in sorted(range(len(sequences)), key=lambda index: sequence_key(sequences[index])):
        shared = common_prefix(previous, sequences[index])
        new_rows = row_count + np.arange(len(sequences[index]) - shared)
        rows[index] = np.concatenate([previous_rows[:shared], new_rows])
        row_count += len(new_rows)
        previous, previous_rows = sequences[index], rows[index]
    table = routes_of_rows(rows, routes, row_count)
    return [] if table is None else [table[own_rows] for own_rows in rows]

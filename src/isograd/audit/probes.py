"""The rows that an audit trains on, and the ways in which it cuts them."""

from dataclasses import dataclass, replace
from itertools import cycle, islice

import numpy as np

from isograd.audit.tiny import VOCABULARY, likeliest_after


@dataclass(frozen=True)
class Row:
    """A sequence. `labelled` are the places whose label is not -100; place 0 can never be predicted."""

    name: str
    ids: tuple[int, ...]
    labelled: tuple[int, ...]

    @property
    def targets(self) -> tuple[int, ...]:
        return tuple(place for place in self.labelled if place)

    @property
    def advantage(self) -> float:
        return (1 + self.ids[0] / 16) * (-1) ** self.ids[0]

    def rejected(self) -> "Row":
        """In preference batches a row is the chosen side of a pair. This is its other side."""
        start = min(self.targets, default=len(self.ids))
        reply = tuple(3 + (7 * token) % (VOCABULARY - 3) for token in self.ids[-2:])
        return Row(self.name, self.ids[:start] + reply, (start, start + 1))


def _row(name: str, prompt: int, reply: int) -> Row:
    # No two rows start alike, so that no two tokens have the same gradient.
    ids = [ord(name) - 60, *np.random.default_rng(ord(name)).integers(3, VOCABULARY, prompt + reply - 1).tolist()]
    for place in range(max(prompt, 1), len(ids)):
        if (ord(name) + place) % 2:  # the model gets these right, so that an accuracy has something to merge
            ids[place] = likeliest_after(ids[:place])
    return Row(name, tuple(ids), tuple(range(prompt, prompt + reply)))


RAGGED = tuple(map(_row, "ABCDEFGH", (2, 2, 3, 2, 4, 2, 3, 2), (1, 3, 7, 2, 1, 5, 1, 4)))
SMALL = RAGGED[:2]
FULLY_LABELLED = (_row("P", 0, 2), _row("Q", 0, 4))
UNSCORED = _row("Z", 3, 0)

Piece = tuple[Row, ...]
# What gets a weight: a row's token, or a whole pair at place 0.
Unit = tuple[Row, int]


@dataclass(frozen=True)
class Probe:
    """One call of the step, on each rank.

    under_mask: what float inputs hold at unscored places. gain: multiplies every gradient, by a hook. It is tiny,
    so that no clip binds, except in the probe of clipping.
    """

    ranks: tuple[tuple[Piece, ...], ...]
    padding: int = 0
    under_mask: float = 0.0
    reference_shift: float = 0.0
    gain: float = 2.0**-24

    @property
    def pieces(self) -> list[Piece]:
        return [piece for pieces in self.ranks for piece in pieces]

    @property
    def rows(self) -> list[Row]:
        return [row for piece in self.pieces for row in piece]

    @property
    def size(self) -> tuple[int, int]:
        return sum(len(row.targets) for row in self.rows), len(self.pieces)

    def plus(self, piece: Piece) -> "Probe":
        return replace(self, ranks=tuple((piece, *pieces) for pieces in self.ranks))

    def with_tails(self) -> "Probe":
        """Each row goes on with real tokens that are not scored."""
        ranks = [[tuple(replace(row, ids=(*row.ids, 7, 8, 9)) for row in piece) for piece in own] for own in self.ranks]
        return replace(self, ranks=tuple(map(tuple, ranks)))

    def __str__(self) -> str:
        """Scored tokens in each row: `[1] [3]` is two micro-batches of one row."""
        ranks = [" ".join(str([len(row.targets) for row in piece]) for piece in pieces) for pieces in self.ranks]
        text = ranks[0] if len(ranks) == 1 else "; ".join(f"rank {rank}: {own}" for rank, own in enumerate(ranks))
        return text + ", with fully labelled rows" * any(0 in row.labelled for row in self.rows)


def cut(rows: tuple[Row, ...], each: int, ranks: int) -> Probe:
    """As unevenly as can be: single rows, then all the rest. Every rank gets `each` pieces, as DDP needs."""
    count = each * ranks
    rows = tuple(islice(cycle(rows), max(count, len(rows))))
    pieces = [(row,) for row in rows[: count - 1]] + [rows[count - 1 :]]
    return Probe(tuple(tuple(pieces[start : start + each]) for start in range(0, count, each)))


def units_of(row: Row, kind: str) -> list[Unit]:
    return [(row, 0)] if kind == "preference" else [(row, place) for place in row.targets]


def alone(unit: Unit) -> Probe:
    """A step on one unit, in which every way of averaging agrees."""
    row, place = unit
    return cut((replace(row, labelled=(place,)) if place else row,), 1, 1)

"""The weights that each known way of averaging gives, right or wrong.

A signature is a `base`, which averages some pieces as one batch, and a `combination`, which says which pieces.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from isograd.audit.probes import Piece, Probe, Row, Unit, units_of

# (a row, the pieces that are averaged together) -> the weight of each of the row's tokens
Base = Callable[[Row, Sequence[Piece]], float]


def _over(count: Callable[[Row], int], pieces: Sequence[Piece]) -> float:
    return 1 / max(1, sum(count(row) for piece in pieces for row in piece))


def _scored(row: Row) -> int:
    return len(row.targets)


def _slots(pieces: Sequence[Piece], shift: int) -> int:
    return sum(len(piece) * (max(len(row.ids) for row in piece) - shift) for piece in pieces)


AGGREGATIONS: dict[str, Base] = {
    "token_mean": lambda _, pieces: _over(_scored, pieces),
    "token_sum": lambda *_: 1.0,
    "seq_mean_token_mean": lambda row, pieces: _over(lambda _: 1, pieces) / _scored(row),
    "seq_mean_token_sum": lambda _, pieces: _over(lambda _: 1, pieces),
    "seq_sum_token_mean": lambda row, _: 1 / _scored(row),
}
# Here the unit is a whole pair, whose loss alone is already a mean over its own tokens if it has any.
PAIR_AGGREGATIONS: dict[str, Base] = {
    "pair_mean": lambda _, pieces: _over(lambda _: 1, pieces),
    "pair_sum": lambda *_: 1.0,
    "token_mean": lambda row, pieces: _scored(row) * _over(_scored, pieces),
}
# The same but for a constant factor.
WITH_CONSTANT = {"token_sum": "token_const", "seq_mean_token_sum": "seq_mean_token_const"}

# (fault, the aggregation that was meant, base)
_WRONG_BASES: list[tuple[str, str, Base]] = [
    ("count_before_shift", "token_mean", lambda _, pieces: _over(lambda row: len(row.labelled), pieces)),
    ("count_before_shift", "seq_mean_token_mean", lambda row, pieces: _over(lambda _: 1, pieces) / len(row.labelled)),
    # In a packed row, one shift drops only the first sequence's first label.
    (
        "count_before_shift",
        "token_mean",
        lambda _, pieces: (
            1 / max(1, sum(_scored(piece[0]) + sum(len(row.labelled) for row in piece[1:]) for piece in pieces))
        ),
    ),
    ("divided_twice", "token_mean", lambda _, pieces: _over(_scored, pieces) ** 2),
    ("divided_twice", "token_mean", lambda _, pieces: _over(_scored, pieces) * _over(lambda _: 1, pieces)),
    ("divided_twice", "seq_mean_token_mean", lambda row, pieces: _over(lambda _: 1, pieces) ** 2 / _scored(row)),
    (
        "divided_twice",
        "seq_mean_token_mean",
        lambda row, pieces: _over(lambda _: 1, pieces) * _over(_scored, pieces) / _scored(row),
    ),
    ("unmasked_term", "token_mean", lambda _, pieces: _over(lambda row: len(row.ids), pieces)),
    ("unmasked_term", "token_mean", lambda _, pieces: _over(lambda row: len(row.ids) - 1, pieces)),
    ("unmasked_term", "token_mean", lambda _, pieces: 1 / _slots(pieces, 0)),
    ("unmasked_term", "token_mean", lambda _, pieces: 1 / _slots(pieces, 1)),
]
_WRONG_PAIR_BASES: list[tuple[str, str, Base]] = [
    ("divided_twice", "pair_mean", lambda _, pieces: _over(lambda _: 1, pieces) ** 2),
]

# (the probe, a rank's pieces, one of them) -> (the pieces averaged with it, a further factor)
Combination = Callable[[Probe, Sequence[Piece], Piece], tuple[Sequence[Piece], float]]
_COMBINATIONS: list[tuple[str | None, Combination]] = [
    (None, lambda probe, own, piece: (probe.pieces, 1)),
    ("divided_twice", lambda probe, own, piece: (probe.pieces, 1 / len(own))),
    ("mean_of_means", lambda probe, own, piece: ([piece], 1 / len(probe.pieces))),
    ("mean_of_means", lambda probe, own, piece: (own, 1 / len(probe.ranks))),
    ("mean_of_means", lambda probe, own, piece: ([piece], len(piece) / len(probe.rows))),
    ("never_divided", lambda probe, own, piece: ([piece], 1)),
    ("never_divided", lambda probe, own, piece: (probe.pieces, len(own))),
    ("divided_twice", lambda probe, own, piece: ([piece], _over(_scored, probe.pieces))),
    ("divided_twice", lambda probe, own, piece: ([piece], _over(_scored, probe.pieces) / len(own))),
    ("divided_twice", lambda probe, own, piece: (own, _over(_scored, probe.pieces))),
    ("divided_twice", lambda probe, own, piece: ([piece], 1 / len(own) ** 2)),
]


@dataclass(frozen=True)
class Signature:
    kind: str
    aggregation: str
    faults: tuple[str, ...]
    base: Base
    combination: Combination = _COMBINATIONS[0][1]

    def weights(self, probe: Probe) -> dict[Unit, float]:
        """A row that occurs twice gets the sum of both weights, as its gradient does."""
        weights: Counter[Unit] = Counter()
        for own in probe.ranks:
            for piece in own:
                together, factor = self.combination(probe, own, piece)
                for row in piece:
                    for unit in units_of(row, self.kind):
                        weights[unit] += factor * self.base(row, together)  # type: ignore[assignment]
        return dict(weights)


def right(kind: str, aggregation: str) -> Signature:
    plain = {constant: name for name, constant in WITH_CONSTANT.items()}.get(aggregation, aggregation)
    return Signature(kind, aggregation, (), (PAIR_AGGREGATIONS if kind == "preference" else AGGREGATIONS)[plain])


def signatures(kind: str) -> Iterator[Signature]:
    """Those with fewest faults first, so that the simplest explanation wins."""
    pairs = kind == "preference"
    bases = [(None, name, base) for name, base in (PAIR_AGGREGATIONS if pairs else AGGREGATIONS).items()]
    found = []
    for base_fault, name, base in [*bases, *(_WRONG_PAIR_BASES if pairs else _WRONG_BASES)]:
        for fault, combination in _COMBINATIONS:
            if fault and name.endswith("_sum") and not name.startswith("seq_mean"):
                continue  # a sum of pieces is the whole; any further factor is a mean over micro-batches
            found.append(
                Signature(kind, name, tuple(dict.fromkeys(filter(None, (base_fault, fault)))), base, combination)
            )
    found.append(Signature(kind, bases[0][1], ("never_divided",), lambda *_: 1.0, _COMBINATIONS[1][1]))
    return iter(sorted(found, key=lambda signature: len(signature.faults)))

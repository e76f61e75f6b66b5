"""Every known way of averaging a loss, right or wrong, as the weight that it gives each token.

A scheme has two parts. Its normaliser divides by a count, such as the scored tokens, taken over some micro-batches.
Its accumulation says which micro-batches those are, and by what the result is then multiplied.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from isograd.audit.offline.probe_runner import Weights
from isograd.audit.offline.probes import MicroBatch, Probe, RankBatch
from isograd.audit.offline.rows import Row, targets_of

Group = Sequence[MicroBatch]  # the micro-batches over which one count is taken


def _inverse_count(group: Group, count_in: Callable[[Row], int]) -> float:
    return 1 / max(1, sum(count_in(row) for micro_batch in group for row in micro_batch))


def _per_token(group: Group) -> float:
    """1 / scored tokens"""
    return _inverse_count(group, lambda row: len(row.scored))


def _per_row(group: Group) -> float:
    """1 / rows"""
    return _inverse_count(group, lambda row: 1)


def _per_packed_label(group: Group) -> float:
    """1 / labels left by shifting each packed row as a whole, which drops only its first sequence's first label."""
    labels = 0
    for first_row, *other_rows in group:
        labels += len(first_row.scored) + sum(len(row.labelled) for row in other_rows)
    return 1 / max(1, labels)


def _per_padded_position(group: Group, shift: int) -> float:
    """1 / elements of the padded tensors, of shape [rows, longest - shift]."""
    positions = 0
    for micro_batch in group:
        longest = max(len(row.ids) for row in micro_batch)
        positions += len(micro_batch) * (longest - shift)
    return 1 / positions


@dataclass(frozen=True)
class Normalizer:
    """How a group's loss is averaged. With a `fault`, `aggregation` is what was probably meant."""

    aggregation: str
    weight: Callable[[Row, Group], float]
    """The weight of each of the row's targets."""
    fault: str | None = None


_TOKEN_NORMALIZERS = [
    Normalizer("token_mean", lambda row, group: _per_token(group)),
    Normalizer("token_sum", lambda row, group: 1.0),
    Normalizer("seq_mean_token_mean", lambda row, group: _per_row(group) / len(row.scored)),
    Normalizer("seq_mean_token_sum", lambda row, group: _per_row(group)),
    Normalizer("seq_sum_token_mean", lambda row, group: 1 / len(row.scored)),
    # Labels are counted before the shift.
    Normalizer("token_mean", lambda row, group: _inverse_count(group, lambda r: len(r.labelled)), "count_before_shift"),
    Normalizer("seq_mean_token_mean", lambda row, group: _per_row(group) / len(row.labelled), "count_before_shift"),
    Normalizer("token_mean", lambda row, group: _per_packed_label(group), "count_before_shift"),
    # A mean is divided again, by the tokens or by the rows.
    Normalizer("token_mean", lambda row, group: _per_token(group) ** 2, "divided_twice"),
    Normalizer("token_mean", lambda row, group: _per_token(group) * _per_row(group), "divided_twice"),
    Normalizer("seq_mean_token_mean", lambda row, group: _per_row(group) ** 2 / len(row.scored), "divided_twice"),
    Normalizer(
        "seq_mean_token_mean", lambda row, group: _per_row(group) * _per_token(group) / len(row.scored), "divided_twice"
    ),
    # The count takes in prompts, or prompts and padding, before or after the shift.
    Normalizer("token_mean", lambda row, group: _inverse_count(group, lambda r: len(r.ids)), "unmasked_term"),
    Normalizer("token_mean", lambda row, group: _inverse_count(group, lambda r: len(r.ids) - 1), "unmasked_term"),
    Normalizer("token_mean", lambda row, group: _per_padded_position(group, shift=0), "unmasked_term"),
    Normalizer("token_mean", lambda row, group: _per_padded_position(group, shift=1), "unmasked_term"),
]
_PAIR_NORMALIZERS = [
    Normalizer("pair_mean", lambda row, group: _per_row(group)),
    Normalizer("pair_sum", lambda row, group: 1.0),
    # The target is a whole pair, whose loss by itself is already a mean over its own tokens.
    Normalizer("token_mean", lambda row, group: len(row.scored) * _per_token(group)),
    Normalizer("pair_mean", lambda row, group: _per_row(group) ** 2, "divided_twice"),
]
# An aggregation -> its name when it is also divided by a constant, such as the maximum length.
CONSTANT_VARIANTS = {"token_sum": "token_const", "seq_mean_token_sum": "seq_mean_token_const"}


@dataclass(frozen=True)
class _Placement:
    """One micro-batch, with the rank and the probe that it is part of."""

    probe: Probe
    rank_batch: RankBatch
    micro_batch: MicroBatch

    def group(self, scope: str) -> Group:
        groups = {"batch": self.probe.micro_batches, "rank": self.rank_batch, "micro_batch": [self.micro_batch]}
        return groups[scope]

    @property
    def accumulation_steps(self) -> int:
        return len(self.rank_batch)

    @property
    def per_batch_token(self) -> float:
        return _per_token(self.probe.micro_batches)


@dataclass(frozen=True)
class Accumulation:
    """How the micro-batches' losses are combined."""

    scope: str
    """What the normaliser counts over: the whole `batch`, one `rank` or one `micro_batch`."""
    factor: Callable[[_Placement], float]
    """What a micro-batch's normalised loss is then multiplied by."""
    fault: str | None = None


_CORRECT_ACCUMULATION = Accumulation("batch", lambda at: 1)
_MEAN_OVER_STEPS = Accumulation("batch", lambda at: 1 / at.accumulation_steps, "divided_twice")
_ACCUMULATIONS = [
    _CORRECT_ACCUMULATION,
    _MEAN_OVER_STEPS,
    # Local means are averaged: over micro-batches, over ranks, or weighted by rows.
    Accumulation("micro_batch", lambda at: 1 / len(at.probe.micro_batches), "mean_of_means"),
    Accumulation("rank", lambda at: 1 / len(at.probe.ranks), "mean_of_means"),
    Accumulation("micro_batch", lambda at: len(at.micro_batch) / len(at.probe.rows), "mean_of_means"),
    # Local means are added up, or a division by the accumulation steps is undone that was never made.
    Accumulation("micro_batch", lambda at: 1, "never_divided"),
    Accumulation("batch", lambda at: at.accumulation_steps, "never_divided"),
    # Local means are divided by the batch's tokens as if they were sums, or twice by the accumulation steps.
    Accumulation("micro_batch", lambda at: at.per_batch_token, "divided_twice"),
    Accumulation("micro_batch", lambda at: at.per_batch_token / at.accumulation_steps, "divided_twice"),
    Accumulation("rank", lambda at: at.per_batch_token, "divided_twice"),
    Accumulation("micro_batch", lambda at: 1 / at.accumulation_steps**2, "divided_twice"),
]


@dataclass(frozen=True)
class WeightScheme:
    """One way of weighting tokens. `faults` is empty if it is a correct form of its aggregation."""

    batch_kind: str
    normalizer: Normalizer
    accumulation: Accumulation
    faults: tuple[str, ...] = ()

    @property
    def aggregation(self) -> str:
        """The aggregation that the scheme computes or, if it has faults, was probably meant to."""
        return self.normalizer.aggregation

    def weights(self, probe: Probe, scale: float = 1.0) -> Weights:
        """Each target's weight, times `scale`. A row that occurs twice gets the sum of both, as its gradient does."""
        weights: Weights = defaultdict(float)
        for rank_batch in probe.ranks:
            for micro_batch in rank_batch:
                placement = _Placement(probe, rank_batch, micro_batch)
                group = placement.group(self.accumulation.scope)
                factor = self.accumulation.factor(placement)
                for row in micro_batch:
                    for target in targets_of(row, self.batch_kind):
                        weights[target] += factor * self.normalizer.weight(row, group)
        return {target: scale * weight for target, weight in weights.items()}


def _normalizers(batch_kind: str) -> list[Normalizer]:
    return _PAIR_NORMALIZERS if batch_kind == "preference" else _TOKEN_NORMALIZERS


def default_aggregation(batch_kind: str) -> str:
    """What a step is taken to mean when nothing says otherwise."""
    return "pair_mean" if batch_kind == "preference" else "token_mean"


def correct_schemes(batch_kind: str) -> dict[str, WeightScheme]:
    """The scheme of each aggregation that applies to this kind of batch. A constant divisor is left out of it."""
    schemes = {}
    for normalizer in _normalizers(batch_kind):
        if normalizer.fault is None:
            schemes[normalizer.aggregation] = WeightScheme(batch_kind, normalizer, _CORRECT_ACCUMULATION)
    for aggregation, constant_variant in CONSTANT_VARIANTS.items():
        if aggregation in schemes:
            schemes[constant_variant] = schemes[aggregation]
    return schemes


def known_schemes(batch_kind: str) -> list[WeightScheme]:
    """Every normaliser with every accumulation. Those with fewest faults come first, so the simplest cause wins."""
    schemes = []
    for normalizer in _normalizers(batch_kind):
        is_plain_sum = normalizer.aggregation in ("token_sum", "pair_sum")
        # A plain sum has no count to get wrong, so only the one scheme below applies to it.
        accumulations = [_CORRECT_ACCUMULATION] if is_plain_sum else _ACCUMULATIONS
        for accumulation in accumulations:
            faults = [fault for fault in (normalizer.fault, accumulation.fault) if fault]
            distinct_faults = tuple(dict.fromkeys(faults))
            schemes.append(WeightScheme(batch_kind, normalizer, accumulation, distinct_faults))
    # Sums are averaged over the accumulation steps, and never divided by a count.
    undivided_sum = Normalizer(default_aggregation(batch_kind), lambda row, group: 1.0)
    schemes.append(WeightScheme(batch_kind, undivided_sum, _MEAN_OVER_STEPS, ("never_divided",)))
    return sorted(schemes, key=lambda scheme: len(scheme.faults))

"""List every known way of averaging a loss, right or wrong, as the weight that it gives each token of a batch.

A scheme has two parts. Its normaliser divides by a count, such as that of the scored tokens. Its accumulation says
which micro-batches that count covers, and by what the result is then multiplied.

The offline audit tells the schemes apart on many small batches, and tries them all. The live audit has only one batch,
on which a rare scheme may equal another by chance, so it leaves out those that are marked `is_rare`.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

# The name that an aggregation has when it is also divided by a constant, such as the maximum length.
CONSTANT_VARIANTS = {"token_sum": "token_const", "seq_mean_token_sum": "seq_mean_token_const"}
# Dr. GRPO divides by the longest reply allowed, which people choose among round numbers.
_ROUND_LENGTHS = sorted({*(2**power for power in range(1, 18)), *range(50, 1001, 50), *range(1024, 2**15, 1024)})


class Scheme(NamedTuple):
    """Holds the weight that one way of averaging gives the tokens of each sequence, or each preference pair.

    If the scheme has `faults`, its `aggregation` is the one that was probably meant.
    """

    aggregation: str
    faults: tuple[str, ...]
    weights: np.ndarray
    is_rare: bool = False


class SequenceCounts(NamedTuple):
    """Says where one sequence is in a step, and how many tokens it has by each way of counting."""

    rank: int
    micro_batch: int  # numbered across all ranks
    scored: int
    labelled: int  # before the labels are shifted
    length: int
    width: int  # with its padding


class BatchCounts:
    """Holds the `SequenceCounts` of a whole step, as arrays with one number for each sequence."""

    def __init__(self, sequences: Sequence[SequenceCounts], world_size: int, has_pairs: bool = False) -> None:
        self.rank, self.micro_batch, self.scored, self.labelled, self.length, self.width = np.array(sequences).T
        self.world_size, self.has_pairs = world_size, has_pairs
        self.ones = np.ones(len(sequences))
        self.whole = np.zeros(len(sequences), int)  # a grouping like `rank`, with all sequences in one group
        self.is_first = np.diff(self.micro_batch, prepend=-1) != 0  # of its micro-batch
        self.accumulation_steps = np.bincount(self.rank, self.is_first)[self.rank]


class _Accumulation(NamedTuple):
    """Takes the normaliser's counts within each `group` of sequences, and multiplies the result by `factor`."""

    group: np.ndarray
    factor: np.ndarray | float
    faults: tuple[str, ...] = ()
    rare_except_with: tuple[str, ...] | None = None  # if given, it is common only with these correct normalisers


def known_schemes(batch: BatchCounts) -> list[Scheme]:
    """Combine every normaliser with every accumulation, and put the schemes with the fewest faults first.

    Batches of the same kind and world size get the same schemes in the same order, with only other weights.
    """
    normalizers = _pair_normalizers if batch.has_pairs else _token_normalizers
    schemes = []
    if not batch.has_pairs:
        # The loop also gives these weights as a mean of means. They come first, as no micro-batch's mean is taken.
        weights = 1 / np.maximum(batch.scored, 1) / batch.accumulation_steps
        schemes.append(Scheme("seq_sum_token_mean", ("divided_twice",), weights, is_rare=True))
    for group, factor, faults, rare_except_with in _accumulations(batch):
        for normalizer in normalizers(batch, group):
            is_exempt = not normalizer.faults and normalizer.aggregation in (rare_except_with or ())
            is_rare = normalizer.is_rare or (rare_except_with is not None and not is_exempt)
            all_faults = tuple(dict.fromkeys(normalizer.faults + faults))
            schemes.append(Scheme(normalizer.aggregation, all_faults, factor * normalizer.weights, is_rare))

    # A plain sum has no count to get wrong, but it may be averaged over the micro-batches as if it were a mean.
    unit = "pair" if batch.has_pairs else "token"
    schemes.append(Scheme(f"{unit}_sum", (), batch.ones))
    schemes.append(Scheme(f"{unit}_mean", ("never_divided",), 1 / batch.accumulation_steps / batch.world_size))
    return sorted(schemes, key=lambda scheme: len(scheme.faults))


def live_schemes(batch: BatchCounts, is_policy: bool) -> list[Scheme]:
    """Return the common schemes at every scale that has a known cause, since one batch cannot show what is constant."""
    common = [scheme for scheme in known_schemes(batch) if not scheme.is_rare]
    schemes = list(common)
    if batch.world_size > 1:
        for power in (-1, 1, -2, 2):
            factor = float(batch.world_size) ** power
            schemes += [
                Scheme(scheme.aggregation, (*scheme.faults, "world_size_factor"), scheme.weights * factor)
                for scheme in common
                if len(scheme.faults) < 2
            ]
    if is_policy:
        limits = [length for length in _ROUND_LENGTHS if length >= batch.scored.max()]
        schemes += [Scheme("seq_mean_token_const", (), batch.ones / len(batch.ones) / limit) for limit in limits]
    return sorted(schemes, key=lambda scheme: len(scheme.faults))


def correct_scheme(schemes: Sequence[Scheme], aggregation: str) -> Scheme:
    """Return the scheme that computes `aggregation` with no fault. A constant divisor is left out of it."""
    plain_names = {constant: plain for plain, constant in CONSTANT_VARIANTS.items()}
    name = plain_names.get(aggregation, aggregation)
    return next(scheme for scheme in schemes if scheme.aggregation == name and not scheme.faults)


def _inverse_total(counts: np.ndarray, group: np.ndarray) -> np.ndarray:
    """Return, for each sequence, 1 over the sum of the counts in its group."""
    return 1 / np.maximum(np.bincount(group, counts), 1)[group]


def _token_normalizers(batch: BatchCounts, group: np.ndarray) -> Iterator[Scheme]:
    per_token, per_row = _inverse_total(batch.scored, group), _inverse_total(batch.ones, group)
    own_tokens = np.maximum(batch.scored, 1)
    yield Scheme("token_mean", (), per_token)
    for per_sequence in (per_row, _inverse_total(batch.scored > 0, group)):  # an empty sequence may count, or not
        yield Scheme("seq_mean_token_mean", (), per_sequence / own_tokens)
        yield Scheme("seq_mean_token_sum", (), per_sequence)
    yield Scheme("seq_sum_token_mean", (), 1 / own_tokens, is_rare=True)

    yield Scheme("token_mean", ("count_before_shift",), _inverse_total(batch.labelled, group))
    yield Scheme("seq_mean_token_mean", ("count_before_shift",), per_row / np.maximum(batch.labelled, 1))
    # Shifting a packed row as a whole drops only its first sequence's first label.
    packed_labels = batch.labelled.copy()
    packed_labels[batch.is_first] = batch.scored[batch.is_first]
    yield Scheme("token_mean", ("count_before_shift",), _inverse_total(packed_labels, group), is_rare=True)

    for second_division in (per_token, per_row):
        yield Scheme("token_mean", ("divided_twice",), per_token * second_division)
        yield Scheme("seq_mean_token_mean", ("divided_twice",), per_row / own_tokens * second_division)

    # The count takes in prompts, or prompts and padding, before or after the shift.
    for counts in (batch.length, batch.length - 1, batch.width, batch.width - 1):
        is_repeat = np.array_equal(counts, batch.labelled) or np.array_equal(counts, batch.scored)
        yield Scheme("token_mean", ("unmasked_term",), _inverse_total(counts, group), is_rare=is_repeat)


def _pair_normalizers(batch: BatchCounts, group: np.ndarray) -> Iterator[Scheme]:
    per_pair = _inverse_total(batch.ones, group)
    yield Scheme("pair_mean", (), per_pair)
    # The weight is that of a whole pair, whose loss by itself is already a mean over its own tokens.
    yield Scheme("token_mean", (), batch.scored * _inverse_total(batch.scored, group))
    yield Scheme("pair_mean", ("divided_twice",), per_pair**2)


def _accumulations(batch: BatchCounts) -> Iterator[_Accumulation]:
    whole, rank, micro_batch = batch.whole, batch.rank, batch.micro_batch
    steps, world_size = batch.accumulation_steps, batch.world_size
    yield _Accumulation(whole, 1.0)
    # Local means are averaged: over all micro-batches, over each rank's and then over the ranks, or over the ranks.
    yield _Accumulation(micro_batch, 1 / batch.is_first.sum(), ("mean_of_means",))
    yield _Accumulation(micro_batch, 1 / steps / world_size, ("mean_of_means",))
    if world_size > 1:
        yield _Accumulation(rank, 1 / world_size, ("mean_of_means",))
    # A finished mean is divided by the accumulation steps.
    yield _Accumulation(whole, 1 / steps, ("divided_twice",))
    yield _Accumulation(micro_batch, 1 / steps**2 / world_size, ("divided_twice",))
    # A division by the accumulation steps is undone that was never made, or local means are added up.
    yield _Accumulation(whole, steps, ("never_divided",))
    yield _Accumulation(micro_batch, 1 / world_size, ("never_divided",))
    # Local means are divided by the step's tokens, as if they were sums.
    per_token = _inverse_total(batch.scored, whole)
    yield _Accumulation(micro_batch, per_token, ("divided_twice",), ("token_mean", "seq_mean_token_mean"))
    yield _Accumulation(micro_batch, per_token / steps, ("divided_twice",), rare_except_with=())
    yield _Accumulation(rank, per_token, ("divided_twice",), rare_except_with=())
    # Local means are weighted by their rows, which is right only for a mean over sequences.
    share_of_rows = np.bincount(micro_batch)[micro_batch] / len(micro_batch)
    yield _Accumulation(micro_batch, share_of_rows, ("mean_of_means",), ("token_mean",))

"""The known ways of averaging, right or wrong, as the weight that each gives the tokens of one real batch.

The offline audit tells its schemes apart by many small inputs. Here there is one large input, on which several schemes
may give the same weights. So all of them are listed, with their exact scale.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from isograd.audit.live.step import RecordedStep


class Scheme(NamedTuple):
    """With `faults`, `aggregation` is what was probably meant. `weights` has one number for each sequence."""

    aggregation: str
    faults: tuple[str, ...]
    weights: np.ndarray


class _Batch:
    """One number for each sequence."""

    def __init__(self, step: RecordedStep) -> None:
        rows = [(index, one, row) for index, one in enumerate(step.micro_batches) for row in one.rows]
        self.scored, self.labelled, self.length, self.width = (
            np.array([getattr(row, name) for *_, row in rows], float)
            for name in ("scored", "labelled", "length", "width")
        )
        self.ones = np.ones(len(rows))
        self.rank = np.array([one.rank for _, one, _ in rows])
        self.micro_batch = np.array([index for index, *_ in rows])
        self.whole = np.zeros(len(rows), int)
        self.ranks, self.micro_batches = len(step.records), len(step.micro_batches)
        self.steps = np.bincount([one.rank for one in step.micro_batches])[self.rank]  # of accumulation, on its rank


def _per(counts: np.ndarray, group: np.ndarray) -> np.ndarray:
    """For each sequence: 1 over the sum of the counts in its group."""
    return 1 / np.maximum(np.bincount(group, counts), 1)[group]


def _normalizers(batch: _Batch, group: np.ndarray) -> Iterator[Scheme]:
    """Each divides by a count that is taken within the `group`."""
    per_token, own_tokens = _per(batch.scored, group), np.maximum(batch.scored, 1)
    yield Scheme("token_mean", (), per_token)
    for per_row in (_per(batch.ones, group), _per(batch.scored > 0, group)):  # an empty sequence may count, or not
        yield Scheme("seq_mean_token_mean", (), per_row / own_tokens)
        yield Scheme("seq_mean_token_sum", (), per_row)
    per_row = _per(batch.ones, group)
    yield Scheme("token_mean", ("count_before_shift",), _per(batch.labelled, group))
    yield Scheme("seq_mean_token_mean", ("count_before_shift",), per_row / np.maximum(batch.labelled, 1))
    for again in (per_token, per_row):
        yield Scheme("token_mean", ("divided_twice",), per_token * again)
        yield Scheme("seq_mean_token_mean", ("divided_twice",), per_row / own_tokens * again)
    for counts in (batch.length, batch.length - 1, batch.width, batch.width - 1):
        if not np.array_equal(counts, batch.labelled) and not np.array_equal(counts, batch.scored):
            yield Scheme("token_mean", ("unmasked_term",), _per(counts, group))


def _accumulations(batch: _Batch) -> Iterator[tuple[np.ndarray, np.ndarray | float, tuple[str, ...]]]:
    """The group within which counts are taken, what the result is multiplied by, and the fault in that."""
    yield batch.whole, 1.0, ()
    yield batch.micro_batch, 1 / batch.micro_batches, ("mean_of_means",)
    yield batch.micro_batch, 1 / batch.steps / batch.ranks, ("mean_of_means",)
    if batch.ranks > 1:
        yield batch.rank, 1 / batch.ranks, ("mean_of_means",)
    yield batch.whole, 1 / batch.steps, ("divided_twice",)
    yield batch.micro_batch, 1 / batch.steps**2 / batch.ranks, ("divided_twice",)
    yield batch.whole, batch.steps, ("never_divided",)
    yield batch.micro_batch, 1 / batch.ranks, ("never_divided",)


def known_schemes(step: RecordedStep, is_policy: bool) -> list[Scheme]:
    """Those with fewest faults come first."""
    batch = _Batch(step)
    schemes = [
        Scheme(aggregation, tuple(dict.fromkeys(own_faults + faults)), factor * weights)
        for group, factor, faults in _accumulations(batch)
        for aggregation, own_faults, weights in _normalizers(batch, group)
    ]
    schemes += [  # a micro-batch's own mean, over the step's count
        Scheme(x.aggregation, ("divided_twice",), x.weights * _per(batch.scored, batch.whole))
        for x in _normalizers(batch, batch.micro_batch)
        if x.aggregation.endswith("mean") and not x.faults
    ]
    share_of_rows = 1 / _per(batch.ones, batch.micro_batch) / len(batch.ones)  # right for a mean over sequences only
    schemes.append(Scheme("token_mean", ("mean_of_means",), share_of_rows * _per(batch.scored, batch.micro_batch)))
    schemes.append(Scheme("token_sum", (), batch.ones))
    schemes.append(Scheme("token_mean", ("never_divided",), 1 / batch.steps / batch.ranks))  # sums are averaged
    for power in (-1, 1, -2, 2) if batch.ranks > 1 else ():
        off = [x._replace(weights=x.weights * float(batch.ranks) ** power) for x in schemes if len(x.faults) < 2]
        schemes += [
            x._replace(faults=(*x.faults, "world_size_factor")) for x in off if "world_size_factor" not in x.faults
        ]
    if is_policy:  # Dr. GRPO divides by the longest reply allowed, which people choose among round numbers
        lengths = {2**power for power in range(1, 18)} | set(range(50, 1001, 50)) | set(range(1024, 2**15, 1024))
        longer = [length for length in sorted(lengths) if length >= batch.scored.max()]
        schemes += [Scheme("seq_mean_token_const", (), batch.ones / len(batch.ones) / length) for length in longer]
    return sorted(schemes, key=lambda scheme: len(scheme.faults))

"""Find the factor by which each backward call's gradient reached the optimiser, from `watcher.witnesses`."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from isograd.audit.live.launch import Record


class Factors(NamedTuple):
    """Says how the gradient at the optimiser is made up of the backward calls' gradients, without any loss scale."""

    by_call: dict[tuple[int, int], float]  # by rank and backward call. A call that added nothing is absent
    error: float  # how far a factor may be off, relative to the largest
    differing_rank: int | None  # a rank whose gradient differs from rank 0's
    norm: float  # of the whole gradient

    @property
    def negligible(self) -> float:
        """Return the largest factor that counts as 0."""
        return (1e-3 + self.error) * max(map(abs, self.by_call.values()))

    @property
    def arrived(self) -> set[tuple[int, int]]:
        """Return the backward calls whose gradient reaches the optimiser."""
        return {call for call, factor in self.by_call.items() if abs(factor) > self.negligible}


def find_factors(records: Sequence[Record], tolerance: float) -> Factors | None:
    """Fit the final gradient as a weighted sum of the backward calls'. Return None if it is hidden, or no such sum."""
    calls = [(record["rank"], backward) for record in records for backward in range(len(record["backwards"]))]
    blocks, is_sharded, differing_rank = [], False, None  # each sampled parameter gives a block of equations
    for name in records[0]["witnesses"]:
        by_rank = [record["witnesses"].get(name) for record in records]
        if not all(by_rank) or all(witness["final"] is None for witness in by_rank):
            continue
        if by_rank[0]["local_size"] < by_rank[0]["size"]:
            final, is_sharded = _first_of_shards(by_rank), True
        else:
            final, *others = (np.array(witness["final"] or [0.0]) for witness in by_rank)
            differing = (rank for rank, other in enumerate(others, 1) if _distance(other, final) > tolerance)
            differing_rank = next(differing, differing_rank)
        zeros = [0.0] * len(final)
        added = [by_rank[rank]["added"].get(str(backward), zeros)[: len(final)] for rank, backward in calls]
        block = np.array([*added, final]).T  # [numbers, calls + 1]
        if size := np.linalg.norm(block[:, :-1]):
            blocks.append(block / size)  # so that every parameter counts equally in the fit
    if not blocks or not all(np.isfinite(block).all() for block in blocks):
        return None

    table = np.concatenate(blocks)
    has_added = np.flatnonzero(table[:, :-1].any(0))
    fit = _fit(table[:, has_added], table[:, -1], tolerance)
    if fit is None:
        return None
    factors, error = fit
    calls = [calls[index] for index in has_added]
    scales = [records[rank]["backwards"][backward]["loss_scale"] for rank, backward in calls]
    squared_norm = sum(record["squared_norm"] for record in (records if is_sharded else records[:1]))
    by_call = dict(zip(calls, (factors * scales).tolist(), strict=True))
    return Factors(by_call, error, differing_rank, squared_norm**0.5)


def _first_of_shards(by_rank: Sequence[Record]) -> np.ndarray:
    """Return the first numbers of a sharded gradient: join the ranks' samples, up to one that is not a whole shard."""
    numbers: list[float] = []
    for witness in by_rank:
        numbers += witness["final"] or []
        if len(witness["final"] or []) < witness["local_size"]:
            break
    longest = max((len(grad) for witness in by_rank for grad in witness["added"].values()), default=0)
    return np.array(numbers[:longest])


def _fit(added: np.ndarray, final: np.ndarray, tolerance: float) -> tuple[np.ndarray, float] | None:
    """Return the least-squares factors and their error. Prefer a common one: similar gradients make others inexact."""
    if not final.any():
        return np.zeros(added.shape[1]), 0.0
    separate, _, rank, _ = np.linalg.lstsq(added, final, rcond=1e-6)
    residual = _distance(added @ separate, final)
    total = added.sum(1)  # the gradient that a common factor would multiply
    common = float(total @ final / (total @ total)) if total.any() else 0.0
    if _distance(common * total, final) <= min(2 * residual + 1e-6, tolerance):
        return np.full(added.shape[1], common), 0.0
    if residual > tolerance or np.count_nonzero(final) < 2 * rank:
        return None
    # The error is five standard deviations of the least certain factor.
    noise = residual * np.linalg.norm(final) / np.sqrt(len(final))
    deviations = noise * np.linalg.norm(np.linalg.pinv(added, rcond=1e-6), axis=1)
    return separate, float(5 * deviations.max() / np.abs(separate).max())


def _distance(actual: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(actual - expected) / (np.linalg.norm(expected) or 1.0))

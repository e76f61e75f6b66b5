"""Corrections for the gap between the sampler and the trainer. None of them carries gradient."""

from dataclasses import dataclass

import torch
from torch import Tensor

from isograd.core.errors import require, require_known
from isograd.core.metrics import Derived, Mean, Metric
from isograd.core.tokens import Tokens
from isograd.losses.base import Bounds, check_bounds, clamp, within
from isograd.losses.kl import ESTIMATORS

_LEVELS = ("token", "seq_sum", "seq_mean")


def mismatch(tokens: Tokens, numerator: str = "old") -> Tensor:
    """m = log(trainer / sampler), in float64 so that its exponential has room."""
    trainer = tokens["old_logprobs" if numerator == "old" else "logprobs"]
    return trainer.detach().double() - tokens["sampler_logprobs"]


def mismatch_metrics(tokens: Tokens, numerator: str = "old") -> dict[str, Metric]:
    """The size of the gap, before any clamp."""
    m = mismatch(tokens, numerator)
    values = {
        "k1": -m,
        "k2": ESTIMATORS["k2"](m),
        "k3": ESTIMATORS["k3"](-m),
        "k3_reverse": ESTIMATORS["k3"](m),
        "abs": m.abs(),
        "exp_abs": m.abs().exp(),
        "second_moment": (2 * m).exp(),
    }
    return {f"mismatch_{name}": Mean(value, tokens) for name, value in values.items()}


def _pool(tokens: Tokens, values: Tensor, how: str) -> Tensor:
    """Each token's value, replaced by its sequence's sum, mean or maximum."""
    match how.removeprefix("seq_"):
        case "sum":
            return tokens.spread(tokens.seq_sum(values))
        case "mean":
            return tokens.spread(tokens.seq_mean(values))
        case "max":
            start = values.new_zeros(len(tokens.lengths))
            return tokens.spread(start.scatter_reduce(0, tokens.seq_index, values, "amax", include_self=False))
    return values


@dataclass(frozen=True)
class Correction:
    """Importance weights exp(m), by token or by sequence.

    clip: truncates them (TIS). keep: zeroes those outside, tested at `keep_level`; the tokens still count.
    normalize: divides by their mean over the whole batch. numerator: the `old` or the `current` policy.
    """

    level: str = "token"
    clip: Bounds | None = None
    keep: Bounds | None = None
    keep_level: str | None = None
    normalize: bool = False
    numerator: str = "old"

    def __post_init__(self) -> None:
        require_known("correction level", self.level, _LEVELS)
        require_known("correction keep_level", self.keep_level or self.level, _LEVELS)
        require_known("correction numerator", self.numerator, ("old", "current"))
        require(self.keep_level is None or self.keep is not None, "correction keep_level needs keep bounds")
        check_bounds("correction clip", self.clip)
        check_bounds("correction keep", self.keep)

    def __call__(self, tokens: Tokens) -> tuple[Tensor, dict[str, Metric]]:
        """The weights, not yet normalised, and their metrics."""
        m = mismatch(tokens, self.numerator)
        raw = _pool(tokens, m, self.level).exp()
        kept = within(_pool(tokens, m, self.keep_level or self.level).exp(), self.keep)
        weights = torch.where(kept, clamp(raw, self.clip), 0)
        return weights, mismatch_metrics(tokens, self.numerator) | {
            "correction_mean": Mean(weights, tokens),
            "correction_ess": Derived(_effective_share, Mean(weights, tokens), Mean(weights.square(), tokens)),
            "correction_oob_frac": Mean(~(kept & within(raw, self.clip)), tokens),
        }

    def normalizer(self, tokens: Tokens, weights: Tensor) -> Mean:
        if self.level == "token":
            return Mean(weights, tokens)
        return Mean(tokens.seq_mean(weights), (tokens.lengths > 0) & (tokens.seq_weights > 0))


def _effective_share(mean: float, mean_square: float) -> float:
    return mean * mean / mean_square if mean_square else 0.0


@dataclass(frozen=True)
class Reject:
    """Removes tokens whose mismatch statistic is out of bounds, from the counts too."""

    bounds: Bounds
    stat: str = "k1"
    pool: str = "token"

    def __post_init__(self) -> None:
        require_known("reject stat", self.stat, ("k1", "k2", "k3"))
        require_known("reject pool", self.pool, ("token", "sum", "mean", "max"))
        check_bounds("reject bounds", self.bounds)

    def survivors(self, tokens: Tokens) -> Tensor:
        statistic = _pool(tokens, ESTIMATORS[self.stat](-mismatch(tokens)), self.pool)
        return within(statistic.exp() if self.stat == "k1" else statistic, self.bounds)

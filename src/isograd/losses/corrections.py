"""Correct for the mismatch between the sampler's and the trainer's probabilities. Nothing here carries gradient."""

from dataclasses import dataclass

import torch
from torch import Tensor

from isograd.core.errors import require, require_known
from isograd.core.metrics import Derived, Mean, Metric
from isograd.core.tokens import Tokens
from isograd.losses.base import Bounds, check_bounds, clamp, saturate, within
from isograd.losses.kl import ESTIMATORS

_LEVELS = ("token", "seq_sum", "seq_mean")


def mismatch(tokens: Tokens, numerator: str = "old") -> Tensor:
    """Return the mismatch m = log(trainer / sampler) of each token, in float64 so that exp(m) rarely overflows."""
    trainer = tokens["old_logprobs" if numerator == "old" else "logprobs"]
    return trainer.detach().double() - tokens["sampler_logprobs"]


def mismatch_metrics(tokens: Tokens, numerator: str = "old") -> dict[str, Metric]:
    """Return several measures of the mismatch m, before any clamp. `docs/objectives.md` defines each."""
    m = saturate(mismatch(tokens, numerator))
    values = {
        "k1": -m,
        "k2": ESTIMATORS["k2"](m),
        "k3": ESTIMATORS["k3"](-m),
        "k3_reverse": ESTIMATORS["k3"](m),
        "abs": m.abs(),
        "exp_abs": m.abs().exp(),
        "second_moment": (2 * m).exp(),
    }
    return {f"mismatch_{name}": Mean(saturate(value), tokens) for name, value in values.items()}


def _pool(tokens: Tokens, values: Tensor, how: str) -> Tensor:
    """Replace each token's value by its sequence's sum, mean or maximum. `token` leaves them as they are."""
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
    """Corrects a `PolicyLoss` by importance weights, for tokens drawn from a sampler whose probabilities differ from
    the trainer's. It reads the input `sampler_logprobs`.

    For the ratio rho = trainer / sampler, a token's weight is w = clamp(rho, clip) if rho is within `keep`, else 0.

    level: rho is the `token`'s own ratio, or its sequence's product (`seq_sum`) or geometric mean (`seq_mean`).
    clip: the bounds of truncated importance sampling, or TIS (Yao et al., 2025, the blog post "Your Efficient RL
        Framework Secretly Brings You Off-Policy RL Training").
    keep: the bounds of masking, as in IcePop (Ling Team, 2025, arXiv:2510.18855). A masked token is still counted.
    keep_level: the level of the rho that `keep` tests, if it differs from `level`.
    normalize: divide w by its mean over the whole batch, as verl does.
    numerator: take the trainer's probability from the `old` or from the `current` policy.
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
        """Return each token's weight, not yet normalised, and the metrics of the weights and of the mismatch."""
        m = mismatch(tokens, self.numerator)
        rho = _pool(tokens, m, self.level).exp()
        tested_rho = _pool(tokens, m, self.keep_level or self.level).exp()
        kept = within(tested_rho, self.keep)
        weights = torch.where(kept, clamp(rho, self.clip), 0)
        out_of_bounds = ~kept | ~within(rho, self.clip)

        metrics = mismatch_metrics(tokens, self.numerator)
        mean, mean_square = Mean(saturate(weights), tokens), Mean(saturate(weights).square(), tokens)
        metrics["correction_mean"] = mean
        metrics["correction_ess"] = Derived(_effective_sample_size, mean, mean_square)
        metrics["correction_oob_frac"] = Mean(out_of_bounds, tokens)
        return weights, metrics

    def normalizer(self, tokens: Tokens, weights: Tensor) -> Mean:
        """Return what `normalize` divides by: the mean of `weights` over tokens, or over non-empty sequences."""
        if self.level == "token":
            return Mean(weights, tokens)
        return Mean(tokens.seq_mean(weights), tokens.seq_weights * (tokens.lengths > 0))


def _effective_sample_size(mean: float, mean_square: float) -> float:
    """Return the weights' effective sample size, as a fraction of the real sample size."""
    return mean * mean / mean_square if mean_square else 0.0


@dataclass(frozen=True)
class Reject:
    """Removes the tokens on which the sampler and the trainer disagree too much from every term, count and metric of a
    `PolicyLoss`. This is rejection sampling, as verl's `rollout_rs` defines it. It reads `sampler_logprobs`.

    bounds: a token stays if its statistic is within (low, high). Either bound may be None.
    stat: with m = log(trainer / sampler), `k1` is -m, `k2` is m^2 / 2 and `k3` is exp(m) - m - 1.
    pool: test each `token`, or its sequence's `sum`, `mean` or `max`. For `k1`, the bounds apply to exp of that.
    """

    bounds: Bounds
    stat: str = "k1"
    pool: str = "token"

    def __post_init__(self) -> None:
        require_known("reject stat", self.stat, ("k1", "k2", "k3"))
        require_known("reject pool", self.pool, ("token", "sum", "mean", "max"))
        check_bounds("reject bounds", self.bounds)

    def survivors(self, tokens: Tokens) -> Tensor:
        """Return a mask of the tokens that stay."""
        per_token = ESTIMATORS[self.stat](-mismatch(tokens))
        statistic = _pool(tokens, per_token, self.pool)
        if self.stat == "k1":
            statistic = statistic.exp()
        return within(statistic, self.bounds)

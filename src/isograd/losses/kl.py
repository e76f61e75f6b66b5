"""Estimate the KL divergence from another model at each token, from the sampled token alone."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from isograd.core.errors import notify, require_known
from isograd.core.tokens import Tokens
from isograd.losses.base import check_positive, clamp_abs, saturate
from isograd.losses.surrogates import log_ratio, seq_log_ratio

# Each is a function of d = log(policy / other model).
ESTIMATORS: dict[str, Callable[[Tensor], Tensor]] = {
    "k1": lambda d: d,
    "k2": lambda d: d.square() / 2,
    "k3": lambda d: torch.expm1(-d) + d,
    "abs": torch.abs,
}

# Each gives the logarithm of a weight that `KL.weight` can name. All of them carry gradient.
_LOG_WEIGHTS: dict[str, Callable[[Tokens], Tensor]] = {
    "ratio": log_ratio,
    "seq_ratio": seq_log_ratio,
    "sampler_ratio": lambda tokens: tokens["logprobs"] - tokens["sampler_logprobs"],
    "score": lambda tokens: tokens["logprobs"] - tokens["logprobs"].detach(),
}


@dataclass(frozen=True)
class KL:
    """Estimates the policy's KL divergence from another model at each token, from the sampled token's log-probability
    under both. Give it to `PolicyLoss` as a penalty, or to `Distill` as the distance from a teacher.

    With the log-probabilities p under the policy and f under the other model, and d = p - f clamped to within
    `input_clamp`, the estimate is v * k(d), clamped to within `output_clamp`.

    estimator: k(d) is d for `k1`, d^2 / 2 for `k2`, and exp(-d) + d - 1 for `k3` (Schulman, 2020, the blog post
        "Approximating KL Divergence"). `abs` is |d|, as in verl. GRPO uses `k3` (Shao et al., 2024, arXiv:2402.03300).
    weight: chooses v, which carries gradient and is 1 by default. `ratio` is exp(p - old p), as in DeepSeek-V3.2
        (DeepSeek-AI, 2025, arXiv:2512.02556), and `seq_ratio` its geometric mean over the sequence, as in Liger.
        `sampler_ratio` is exp(p - sampler's p) and `score` is exp(p - p.detach()), both as in NeMo RL.
    grad: `k2` keeps the value, but makes the derivative p - f, as verl's estimators with a trailing `+` do.
    """

    estimator: str = "k3"
    weight: str | None = None
    input_clamp: float | None = None
    output_clamp: float | None = None
    grad: str | None = None

    def __post_init__(self) -> None:
        require_known("kl_estimator", self.estimator, ESTIMATORS)
        if self.weight is not None:
            require_known("kl_weight", self.weight, _LOG_WEIGHTS)
        if self.grad is not None:
            require_known("kl_grad", self.grad, ["k2"])
        check_positive(self, "input_clamp", "output_clamp")

    def __call__(self, tokens: Tokens, other: str = "ref_logprobs") -> Tensor:
        """Return the estimate at each token, against the log-probabilities in the input that `other` names."""
        difference = tokens["logprobs"] - tokens[other]
        log_weight = torch.zeros_like(difference) if self.weight is None else _LOG_WEIGHTS[self.weight](tokens)

        # Tokens that get no gradient are masked before any exp, since an overflow would turn that 0 into NaN. Their
        # value comes from a separate evaluation without gradient, which also shows where the output clamp acts.
        value = self._unclamped(difference.detach().double(), log_weight.detach().double())
        no_gradient = ~tokens.active
        if self.output_clamp is not None:
            no_gradient |= value.abs() > self.output_clamp
        estimate = self._unclamped(difference.masked_fill(no_gradient, 0), log_weight.masked_fill(no_gradient, 0))
        estimate = torch.where(no_gradient, saturate(value.nan_to_num(), estimate.dtype), estimate)
        estimate = clamp_abs(estimate, self.output_clamp)

        if self.grad == "k2":
            difference = difference.masked_fill(~tokens.active, 0)
            zero_with_gradient = difference - difference.detach()
            return estimate.detach() + difference.detach() * zero_with_gradient
        return estimate

    def _unclamped(self, difference: Tensor, log_weight: Tensor) -> Tensor:
        return ESTIMATORS[self.estimator](clamp_abs(difference, self.input_clamp)) * log_weight.exp()

    @property
    def is_plain_k1(self) -> bool:
        """Return whether this is plain `k1`, whose gradient as a loss term does not depend on the other model."""
        return (self.estimator, self.weight, self.grad) == ("k1", None, None)

    def warn_if_no_gradient(self, other: str) -> None:
        """Warn if this is plain `k1`. It is still computed, so that other trainers' results can be reproduced."""
        if self.is_plain_k1:
            notify(
                f"plain k1 as a loss term has derivative 1 whatever the {other} says, so the {other} has no "
                "effect on the gradient. Use kl_estimator k2 or k3, kl_grad k2, or kl_weight score"
            )

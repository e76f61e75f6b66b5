"""Per-token estimates of the KL divergence from another model, from the sampled token alone."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from isograd.core.errors import notify, require_known
from isograd.core.tokens import Tokens
from isograd.losses.base import check_positive, clamp_size
from isograd.losses.surrogates import log_ratio, seq_log_ratio

# Of d = log(policy / other).
ESTIMATORS: dict[str, Callable[[Tensor], Tensor]] = {
    "k1": lambda d: d,
    "k2": lambda d: d.square() / 2,
    "k3": lambda d: torch.expm1(-d) + d,
    "abs": torch.abs,
}

# The logarithm of each weight. All of them carry gradient.
_LOG_WEIGHTS: dict[str, Callable[[Tokens], Tensor]] = {
    "ratio": log_ratio,
    "seq_ratio": seq_log_ratio,
    "sampler_ratio": lambda tokens: tokens["logprobs"] - tokens["sampler_logprobs"],
    "score": lambda tokens: tokens["logprobs"] - tokens["logprobs"].detach(),
}


@dataclass(frozen=True)
class KL:
    """clamp(weight * estimator(clamp(p - f))). `grad="k2"` keeps that value, with the derivative p - f."""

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
        difference = tokens["logprobs"] - tokens[other]
        estimate = ESTIMATORS[self.estimator](clamp_size(difference, self.input_clamp))
        if self.weight is not None:
            estimate = estimate * _LOG_WEIGHTS[self.weight](tokens).exp()
        estimate = clamp_size(estimate, self.output_clamp)
        if self.grad == "k2":
            return estimate.detach() + difference.detach() * (difference - difference.detach())
        return estimate

    def warn_if_blind(self, other: str) -> None:
        """For callers that differentiate the estimate."""
        if (self.estimator, self.weight, self.grad) == ("k1", None, None):
            notify(
                f"plain k1 as a loss term has derivative 1 whatever the {other} says, so the {other} has no "
                "effect on the gradient. Use kl_estimator k2 or k3, kl_grad k2, or kl_weight score"
            )

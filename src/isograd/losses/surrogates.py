"""Per-token losses. In the formulas p and o are the current and old log-probability, r = exp(p - o)."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from isograd.core.errors import require, require_known
from isograd.core.metrics import Max, Mean, Metric, Min
from isograd.core.tokens import Tokens
from isograd.losses.base import check_bounds, check_positive, clamp, within


def log_ratio(tokens: Tokens) -> Tensor:
    return tokens["logprobs"] - tokens["old_logprobs"]


def seq_log_ratio(tokens: Tokens) -> Tensor:
    """The logarithm of the sequence's geometric mean ratio, at each of its tokens."""
    return tokens.spread(tokens.seq_mean(log_ratio(tokens)))


class Surrogate:
    """The loss of each token, before any weight, KL term or aggregation."""

    term: ClassVar[str] = "policy_loss"
    local: ClassVar[bool] = True
    # On policy with advantage 0, both the loss and its gradient are 0.
    needs_advantage: ClassVar[bool] = True

    def __call__(self, tokens: Tokens) -> Tensor:
        raise NotImplementedError

    def weighted(self, tokens: Tokens, weights: Tensor, by_sequence: bool) -> Tensor:
        """The loss under a sampler correction's weights."""
        return weights * self(tokens)

    def metrics(self, tokens: Tokens) -> dict[str, Metric]:
        return {}


@dataclass(frozen=True)
class SFT(Surrogate):
    """-p"""

    term = "nll"
    needs_advantage = False

    def __call__(self, tokens: Tokens) -> Tensor:
        return -tokens["logprobs"]


@dataclass(frozen=True)
class Reinforce(Surrogate):
    """-A p"""

    def __call__(self, tokens: Tokens) -> Tensor:
        return -tokens["advantages"] * tokens["logprobs"]


class RatioSurrogate(Surrogate):
    """A surrogate that compares with the old policy, and reports how far it has moved."""

    def log_ratio(self, tokens: Tokens) -> Tensor:
        return log_ratio(tokens)

    def metrics(self, tokens: Tokens) -> dict[str, Metric]:
        ratio = self.log_ratio(tokens).detach().exp()
        return {
            "ratio_mean": Mean(ratio, tokens),
            "ratio_min": Min(ratio, tokens),
            "ratio_max": Max(ratio, tokens),
            "approx_kl": Mean(-log_ratio(tokens), tokens),
        } | {name: Mean(flag, tokens) for name, flag in self.flags(ratio, tokens["advantages"]).items()}

    def flags(self, ratio: Tensor, advantages: Tensor) -> dict[str, Tensor]:
        return {}


@dataclass(frozen=True)
class ImportanceSampling(RatioSurrogate):
    """-A r"""

    def __call__(self, tokens: Tokens) -> Tensor:
        return -tokens["advantages"] * log_ratio(tokens).exp()


@dataclass(frozen=True)
class PPO(RatioSurrogate):
    """-A r, with r clipped on the side that would reward moving further. `dual_clip` caps r where A < 0."""

    clip_low: float = 0.2
    clip_high: float = 0.2
    dual_clip: float | None = None

    def __post_init__(self) -> None:
        require(min(self.clip_low, self.clip_high) >= 0, "clip_low and clip_high cannot be negative")
        require(self.dual_clip is None or self.dual_clip > 1, "dual_clip must be above 1")

    def __call__(self, tokens: Tokens) -> Tensor:
        advantages, logs = tokens["advantages"], self.log_ratio(tokens)
        floor = math.log1p(-self.clip_low) if self.clip_low < 1 else None
        cap = None if self.dual_clip is None else math.log(self.dual_clip)
        # Clip before exp: a clipped ratio that overflows would turn its zero gradient into NaN.
        logs = torch.where(advantages >= 0, logs.clamp(max=math.log1p(self.clip_high)), clamp(logs, (floor, cap)))
        return -advantages * logs.exp()

    def flags(self, ratio: Tensor, advantages: Tensor) -> dict[str, Tensor]:
        high = (advantages > 0) & (ratio > 1 + self.clip_high)
        low = (advantages < 0) & (ratio < 1 - self.clip_low)
        flags = {"clip_frac": high | low, "clip_high_frac": high, "clip_low_frac": low}
        if self.dual_clip is not None:
            flags["dual_clip_frac"] = (advantages < 0) & (ratio > self.dual_clip)
        return flags


@dataclass(frozen=True)
class GSPO(PPO):
    """PPO on the sequence's geometric mean ratio. `local` sends a token's gradient to that token only."""

    gspo_grad: str = "pooled"
    local = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require_known("gspo_grad", self.gspo_grad, ("pooled", "local"))

    def log_ratio(self, tokens: Tokens) -> Tensor:
        if self.gspo_grad == "pooled":
            return seq_log_ratio(tokens)
        return seq_log_ratio(tokens).detach() + (tokens["logprobs"] - tokens["logprobs"].detach())


@dataclass(frozen=True)
class CISPO(RatioSurrogate):
    """-A clamp(r) p, with no gradient through the clamped ratio: a clamped token still learns."""

    ratio_min: float | None = None
    ratio_max: float | None = None

    def __post_init__(self) -> None:
        check_bounds("ratio_min and ratio_max", (self.ratio_min, self.ratio_max))

    def __call__(self, tokens: Tokens) -> Tensor:
        weights = clamp(log_ratio(tokens).detach().exp(), (self.ratio_min, self.ratio_max))
        return -tokens["advantages"] * weights * tokens["logprobs"]

    def flags(self, ratio: Tensor, advantages: Tensor) -> dict[str, Tensor]:
        return {"ratio_outside_frac": ~within(ratio, (self.ratio_min, self.ratio_max))}


@dataclass(frozen=True)
class SAPO(RatioSurrogate):
    """-A (4 / tau) sigmoid(tau (r - 1)): a smooth gate in place of the clip."""

    tau_pos: float = 1.0
    tau_neg: float = 1.05

    def __post_init__(self) -> None:
        check_positive(self, "tau_pos", "tau_neg")

    def __call__(self, tokens: Tokens) -> Tensor:
        advantages = tokens["advantages"]
        tau = _by_sign(advantages > 0, self.tau_pos, self.tau_neg)
        return -advantages * 4 / tau * torch.sigmoid(tau * log_ratio(tokens).double().expm1())


@dataclass(frozen=True)
class DRO(RatioSurrogate):
    """-A p + (beta / 2) (p - o)^2"""

    dro_beta: float

    def __call__(self, tokens: Tokens) -> Tensor:
        return -tokens["advantages"] * tokens["logprobs"] + self.dro_beta / 2 * log_ratio(tokens).square()


@dataclass(frozen=True)
class GMPO(RatioSurrogate):
    """-A times the geometric mean of the sequence's ratios, each clipped in log space."""

    clip_low: float = 0.4
    clip_high: float = 0.4
    local = False

    def __post_init__(self) -> None:
        require(min(self.clip_low, self.clip_high) >= 0, "clip_low and clip_high cannot be negative")

    def __call__(self, tokens: Tokens) -> Tensor:
        advantages, logs = tokens["advantages"], log_ratio(tokens)
        logs = torch.where(advantages > 0, logs.clamp(max=self.clip_high), logs.clamp(min=-self.clip_low))
        return -advantages * tokens.spread(tokens.seq_mean(logs).exp())


@dataclass(frozen=True)
class VESPO(RatioSurrogate):
    """-A phi p, where phi = W^k exp(lambda (1 - W)) reshapes the sequence's whole ratio W."""

    k_pos: float = 2.0
    lambda_pos: float = 3.0
    k_neg: float = 3.0
    lambda_neg: float = 2.0
    local = False

    def __call__(self, tokens: Tokens) -> Tensor:
        return self.weighted(tokens, torch.ones_like(tokens["advantages"]), by_sequence=False)

    def weighted(self, tokens: Tokens, weights: Tensor, by_sequence: bool) -> Tensor:
        """The sampler's weight belongs in W: once if it is the sequence's, else once for each token."""
        advantages = tokens["advantages"]
        log_w = tokens.seq_sum(log_ratio(tokens).detach().clamp(-20, 20))
        log_w = log_w + (tokens.seq_mean if by_sequence else tokens.seq_sum)(weights.log())
        log_w = tokens.spread(log_w.clamp(math.log(1e-8), 20))
        k = _by_sign(advantages >= 0, self.k_pos, self.k_neg)
        rate = _by_sign(advantages >= 0, self.lambda_pos, self.lambda_neg)
        return -advantages * torch.exp(k * log_w - rate * log_w.expm1()) * tokens["logprobs"]


def _by_sign(positive: Tensor, if_positive: float, otherwise: float) -> Tensor:
    # torch.where would round two Python numbers to float32.
    return torch.full_like(positive, otherwise, dtype=torch.float64).masked_fill(positive, if_positive)

"""Define the per-token losses ("surrogates") that `PolicyLoss` turns into complete losses.

In the formulas, p and o are the token's log-probability under the current and the old policy (`logprobs` and
`old_logprobs`), r = exp(p - o) is their ratio, A is the input `advantages`, and sg() stops the gradient.
"""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from typing_extensions import override

from isograd.core.errors import require, require_known
from isograd.core.metrics import Max, Mean, Metric, Min
from isograd.core.tokens import Tokens
from isograd.losses.base import check_bounds, check_positive, clamp, saturate, within


def log_ratio(tokens: Tokens) -> Tensor:
    """Return p - o, the logarithm of the policy ratio, for each token."""
    return tokens["logprobs"] - tokens["old_logprobs"]


def seq_log_ratio(tokens: Tokens) -> Tensor:
    """Return the logarithm of each sequence's geometric mean ratio, repeated at each of its tokens."""
    return tokens.spread(tokens.seq_mean(log_ratio(tokens)))


class Surrogate:
    """Computes the loss of each token, before any weight, KL term or aggregation is applied.

    A subclass can set `term`, the name that its loss is logged under, and `local`, which is as in `Loss.local`.
    It can set `needs_advantage` if, on policy, a token with A = 0 has a loss and a gradient of 0. Sequences whose
    advantages are all 0 are then not computed.
    """

    term: ClassVar[str] = "policy_loss"
    local: ClassVar[bool] = True
    needs_advantage: ClassVar[bool] = False

    def __call__(self, tokens: Tokens) -> Tensor:
        """Return the loss of each token."""
        raise NotImplementedError

    def weighted(self, tokens: Tokens, weights: Tensor, by_sequence: bool) -> Tensor:
        """Return each token's loss under a correction's weights. If `by_sequence`, a sequence has a single weight."""
        return torch.where(self._contributes(tokens), weights, 0) * self(tokens)

    def metrics(self, tokens: Tokens) -> dict[str, Metric]:
        """Return the metrics that this surrogate logs."""
        return {}

    def _contributes(self, tokens: Tokens) -> Tensor:
        """Return a mask of the tokens whose loss is not multiplied by 0: by a mask, a weight or an advantage."""
        if self.needs_advantage:
            return tokens.active & (tokens["advantages"] != 0)
        return tokens.active


@dataclass(frozen=True)
class SFT(Surrogate):
    """Gives the loss of supervised fine-tuning: each token's negative log-likelihood, also called cross-entropy."""

    term = "nll"

    @override
    def __call__(self, tokens: Tokens) -> Tensor:
        return -tokens["logprobs"]


@dataclass(frozen=True)
class Reinforce(Surrogate):
    """Gives the plain policy gradient, REINFORCE (Williams, 1992): a token's loss is -advantage * log-probability."""

    needs_advantage = True

    @override
    def __call__(self, tokens: Tokens) -> Tensor:
        return -tokens["advantages"] * tokens["logprobs"]


class RatioSurrogate(Surrogate):
    """Serves as the base of surrogates that compare the policy with the old policy, and logs how far it has moved."""

    def log_ratio(self, tokens: Tokens) -> Tensor:
        """Return the logarithm of the ratio that this surrogate uses and reports."""
        return log_ratio(tokens)

    def metrics(self, tokens: Tokens) -> dict[str, Metric]:
        """Return the ratio's mean and extremes, the approximate KL from the old policy, and the clip fractions."""
        log_r = self.log_ratio(tokens).detach()
        ratio = log_r.exp()
        # A ratio that overflows float32 may be clipped or masked in the loss, so the metrics must survive it too.
        logged = saturate(torch.where(ratio.isinf(), log_r.double().exp(), ratio))
        metrics: dict[str, Metric] = {
            "ratio_mean": Mean(logged, tokens),
            "ratio_min": Min(logged, tokens),
            "ratio_max": Max(logged, tokens),
            "approx_kl": Mean(saturate(-log_ratio(tokens)), tokens),
        }
        for name, mask in self._clip_masks(ratio, tokens["advantages"]).items():
            metrics[name] = Mean(mask, tokens)
        return metrics

    def _masked_log_ratio(self, tokens: Tokens) -> Tensor:
        """Return the log-ratio, or 0 where a token does not contribute. Masking after exp could give a NaN gradient."""
        return torch.where(self._contributes(tokens), self.log_ratio(tokens), 0)

    def _clip_masks(self, ratio: Tensor, advantages: Tensor) -> dict[str, Tensor]:
        """Return, for each clip fraction to log, a mask of the tokens that it counts."""
        return {}


@dataclass(frozen=True)
class ImportanceSampling(RatioSurrogate):
    """Gives the importance-sampled policy gradient with no clipping, which TRPO optimises (Schulman et al., 2015,
    arXiv:1502.05477). A token's loss is -A * r, for its advantage A and its probability ratio r to the old policy.
    """

    needs_advantage = True

    @override
    def __call__(self, tokens: Tokens) -> Tensor:
        return -tokens["advantages"] * self._masked_log_ratio(tokens).exp()


@dataclass(frozen=True)
class PPO(RatioSurrogate):
    """Gives the clipped surrogate of proximal policy optimisation (PPO), which GRPO also uses. For a token's advantage
    A and probability ratio r to the old policy, its loss is -min(A * r, A * clamp(r, 1 - clip_low, 1 + clip_high)).

    It is from Schulman et al., 2017, arXiv:1707.06347. DAPO raises `clip_high` (Yu et al., 2025, arXiv:2503.14476).
    dual_clip: also caps r at this value where A < 0 (Ye et al., 2019, arXiv:1912.09729).
    """

    clip_low: float = 0.2
    clip_high: float = 0.2
    dual_clip: float | None = None
    needs_advantage = True

    def __post_init__(self) -> None:
        require(min(self.clip_low, self.clip_high) >= 0, "clip_low and clip_high cannot be negative")
        require(self.dual_clip is None or self.dual_clip > 1, "dual_clip must be above 1")

    @override
    def __call__(self, tokens: Tokens) -> Tensor:
        advantages, log_r = tokens["advantages"], self._masked_log_ratio(tokens)
        # Clip before exp: a clipped ratio that overflows would turn its zero gradient into NaN.
        log_high = math.log1p(self.clip_high)
        log_low = math.log1p(-self.clip_low) if self.clip_low < 1 else None
        log_dual = None if self.dual_clip is None else math.log(self.dual_clip)
        clipped = torch.where(advantages >= 0, log_r.clamp(max=log_high), clamp(log_r, (log_low, log_dual)))
        return -advantages * clipped.exp()

    def _clip_masks(self, ratio: Tensor, advantages: Tensor) -> dict[str, Tensor]:
        high = (advantages > 0) & (ratio > 1 + self.clip_high)
        low = (advantages < 0) & (ratio < 1 - self.clip_low)
        masks = {"clip_frac": high | low, "clip_high_frac": high, "clip_low_frac": low}
        if self.dual_clip is not None:
            masks["dual_clip_frac"] = (advantages < 0) & (ratio > self.dual_clip)
        return masks


@dataclass(frozen=True)
class GSPO(PPO):
    """Gives the loss of group sequence policy optimisation (GSPO; Zheng et al., 2025, arXiv:2507.18071). It is `PPO`
    with each token's probability ratio replaced by R, the geometric mean of the ratios in its sequence.

    gspo_grad: `pooled` differentiates R itself. `local` is the paper's GSPO-token, sg(R) * exp(p - sg(p)) for the
        log-probability p and the stop-gradient sg, which sends each token's gradient to that token only.
    """

    gspo_grad: str = "pooled"
    local = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require_known("gspo_grad", self.gspo_grad, ("pooled", "local"))

    def log_ratio(self, tokens: Tokens) -> Tensor:
        """Return log R, repeated at each of the sequence's tokens."""
        if self.gspo_grad == "pooled":
            return seq_log_ratio(tokens)
        zero_with_gradient = tokens["logprobs"] - tokens["logprobs"].detach()
        return seq_log_ratio(tokens).detach() + zero_with_gradient


@dataclass(frozen=True)
class CISPO(RatioSurrogate):
    """Gives the policy gradient with clipped importance-sampling weights (CISPO; MiniMax, 2025, arXiv:2506.13585).
    Unlike in `PPO`, a token whose probability ratio r is clipped still has a gradient.

    A token's loss is -advantage * w * log-probability, where w = clamp(r, ratio_min, ratio_max) carries no gradient.
    """

    ratio_min: float | None = None
    ratio_max: float | None = None
    needs_advantage = True

    def __post_init__(self) -> None:
        check_bounds("ratio_min and ratio_max", (self.ratio_min, self.ratio_max))

    @override
    def __call__(self, tokens: Tokens) -> Tensor:
        weights = clamp(self._masked_log_ratio(tokens).detach().exp(), (self.ratio_min, self.ratio_max))
        return -tokens["advantages"] * weights * tokens["logprobs"]

    def _clip_masks(self, ratio: Tensor, advantages: Tensor) -> dict[str, Tensor]:
        return {"ratio_outside_frac": ~within(ratio, (self.ratio_min, self.ratio_max))}


@dataclass(frozen=True)
class SAPO(RatioSurrogate):
    """Gives the loss of soft adaptive policy optimisation (SAPO; Gao et al., 2025, arXiv:2511.20347), which replaces
    PPO's clip with a smooth gate on the probability ratio r.

    A token's loss is -A * (4 / tau) * sigmoid(tau * (r - 1)). tau is `tau_pos` if its advantage A > 0, else `tau_neg`.
    """

    tau_pos: float = 1.0
    tau_neg: float = 1.05
    needs_advantage = True

    def __post_init__(self) -> None:
        check_positive(self, "tau_pos", "tau_neg")

    @override
    def __call__(self, tokens: Tokens) -> Tensor:
        advantages = tokens["advantages"]
        tau = _by_sign(advantages > 0, self.tau_pos, self.tau_neg)
        log_r = self._masked_log_ratio(tokens).double().clamp(max=300)  # the gate is flat long before exp overflows
        return -advantages * 4 / tau * torch.sigmoid(tau * log_r.expm1())


@dataclass(frozen=True)
class DRO(RatioSurrogate):
    """Gives the loss of direct reward optimisation (DRO; Richemond et al., 2024, arXiv:2405.19107): the policy gradient
    plus a quadratic penalty for moving from the old policy, in the per-token form of Tinker's and verl's `dro`.

    A token's loss is -advantage * p + (dro_beta / 2) * (p - o)^2, for its current and old log-probabilities p and o.
    """

    dro_beta: float
    needs_advantage = True

    @override
    def __call__(self, tokens: Tokens) -> Tensor:
        policy_gradient = -tokens["advantages"] * tokens["logprobs"]
        return policy_gradient + self.dro_beta / 2 * self._masked_log_ratio(tokens).square()

    def _contributes(self, tokens: Tokens) -> Tensor:
        return tokens.active  # the penalty applies whatever the advantage


@dataclass(frozen=True)
class GMPO(RatioSurrogate):
    """Gives the loss of geometric-mean policy optimisation (GMPO; Zhao et al., 2025, arXiv:2507.20673), which weights
    the advantage A by the geometric mean of the sequence's clipped probability ratios.

    A token's loss is -A * exp(the sequence's mean of c). For a token's ratio r, c is min(log r, clip_high) where A > 0,
    and max(log r, -clip_low) elsewhere.
    """

    clip_low: float = 0.4
    clip_high: float = 0.4
    local = False
    needs_advantage = True

    def __post_init__(self) -> None:
        require(min(self.clip_low, self.clip_high) >= 0, "clip_low and clip_high cannot be negative")

    @override
    def __call__(self, tokens: Tokens) -> Tensor:
        advantages, log_r = tokens["advantages"], log_ratio(tokens)
        clipped = torch.where(advantages > 0, log_r.clamp(max=self.clip_high), log_r.clamp(min=-self.clip_low))
        sequence_contributes = tokens.seq_sum(self._contributes(tokens)) > 0
        mean = torch.where(sequence_contributes, tokens.seq_mean(clipped), 0)
        return -advantages * tokens.spread(mean.exp())


@dataclass(frozen=True)
class VESPO(RatioSurrogate):
    """Gives the loss of variational sequence-level soft policy optimisation (VESPO; Shen et al., 2026,
    arXiv:2602.10693), which weights the policy gradient by a smooth function of the whole sequence's ratio.

    A token's loss is -A * w * log-probability, where w = W^k * exp(lambda * (1 - W)) carries no gradient. W is the
    product of the sequence's probability ratios to the old policy, clamped as in TRL. k and lambda are `k_pos` and
    `lambda_pos` where the advantage A >= 0, and `k_neg` and `lambda_neg` elsewhere.
    """

    k_pos: float = 2.0
    lambda_pos: float = 3.0
    k_neg: float = 3.0
    lambda_neg: float = 2.0
    local = False
    needs_advantage = True

    @override
    def __call__(self, tokens: Tokens) -> Tensor:
        return self.weighted(tokens, torch.ones_like(tokens["advantages"]), by_sequence=False)

    def weighted(self, tokens: Tokens, weights: Tensor, by_sequence: bool) -> Tensor:
        """Return each token's loss, with a correction's weights multiplied into W: once per sequence, or per token."""
        advantages = tokens["advantages"]
        log_policy_ratio = tokens.seq_sum(log_ratio(tokens).detach().clamp(-20, 20))
        log_weights = weights.log().clamp(max=1e4)  # finite, so that a weight of 0 outweighs one that overflowed
        log_correction = tokens.seq_mean(log_weights) if by_sequence else tokens.seq_sum(log_weights)
        log_w = tokens.spread((log_policy_ratio + log_correction).clamp(math.log(1e-8), 20))
        k = _by_sign(advantages >= 0, self.k_pos, self.k_neg)
        lambda_ = _by_sign(advantages >= 0, self.lambda_pos, self.lambda_neg)
        reshaped_w = torch.exp(k * log_w - lambda_ * log_w.expm1())
        return -advantages * reshaped_w * tokens["logprobs"]


def _by_sign(positive: Tensor, if_positive: float, otherwise: float) -> Tensor:
    # torch.where would round two Python numbers to float32.
    return torch.full_like(positive, otherwise, dtype=torch.float64).masked_fill(positive, if_positive)

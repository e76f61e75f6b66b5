"""Define `PolicyLoss`, which combines a per-token surrogate with corrections, masks, KL, entropy and z-loss."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from isograd.core.aggregation import Aggregation, quotient
from isograd.core.errors import require
from isograd.core.metrics import Mean
from isograd.core.terms import Term
from isograd.core.tokens import Tokens
from isograd.losses.base import Bounds, Loss, NamedEntries, check_bounds, within
from isograd.losses.corrections import Correction, Reject, mismatch_metrics
from isograd.losses.distill import Distill, Divergence
from isograd.losses.kl import KL
from isograd.losses.surrogates import Surrogate, log_ratio


@dataclass(frozen=True)
class PolicyLoss(Loss):
    """Turns a per-token surrogate, such as `SFT()` or `PPO()`, into a complete loss, with optional sampler corrections,
    a KL penalty, an entropy bonus and a z-loss. SFT, GRPO and distillation all train with it.

        loss = Agg(w * surrogate) + kl_coef * Agg(KL) - entropy_coef * Agg(entropy) + z_coef * Agg(logsumexp^2)

    Agg is the `aggregation`, and the weight w comes from the `correction`, or is 1. A token whose w is set to 0 still
    counts in the denominator, whereas `reject` removes tokens altogether. A coefficient of None leaves its term out,
    and 0 reports the term without training on it.

    on_policy: the old policy is the current one, so every ratio is 1 and no `old_logprobs` are needed.
    ratio_keep: set w to 0 where the policy ratio is outside these bounds, as xorl's `icepop_beta` does.
    negative_drift_limit: set w to 0 where the advantage is negative and the sequence's mean log(sampler / policy) is
        above this. It is the off-policy sequence masking of DeepSeek-V3.2 (DeepSeek-AI, 2025, arXiv:2512.02556).
    track_mismatch: report the sampler's mismatch metrics even if there is no correction.
    kl: how the KL divergence from the input `ref_logprobs` is estimated. The default is `KL()`.
    entropy_aggregation: an aggregation for the entropy alone.
    z_coef: the weight of PaLM's z-loss (Chowdhery et al., 2022, arXiv:2204.02311).
    """

    surrogate: Surrogate
    aggregation: Aggregation = field(default_factory=Aggregation)
    on_policy: bool = False
    correction: Correction | None = None
    reject: Reject | None = None
    ratio_keep: Bounds | None = None
    negative_drift_limit: float | None = None
    track_mismatch: bool = False
    kl_coef: float | None = None
    kl: KL | None = None
    entropy_coef: float | None = None
    entropy_aggregation: Aggregation | None = None
    z_coef: float | None = None

    def __post_init__(self) -> None:
        require(self.aggregation.mode != "pair_mean", "aggregation pair_mean is for preference losses")
        require(self.kl is None or self.kl_coef is not None, "the KL options apply only with a kl_coef")
        if self.entropy_aggregation is not None:
            require(self.entropy_coef is not None, "entropy_aggregation applies only with an entropy_coef")
        check_bounds("ratio_keep", self.ratio_keep)
        if self.kl and self.kl_coef:
            self.kl.warn_if_no_gradient("reference")

    def __call__(self, tokens: Tokens) -> NamedEntries:
        """Return the surrogate's term, one more term for each coefficient that is set, and their metrics."""
        named: NamedEntries = {}
        if self.on_policy:
            tokens = tokens.with_inputs(old_logprobs=tokens["logprobs"])
        if self.reject:
            survivors = self.reject.survivors(tokens)
            named["rejected_frac"] = Mean(~survivors, tokens)
            tokens = tokens.where(survivors, "not rejected")
        named |= self._surrogate_entries(tokens)
        named |= self.surrogate.metrics(tokens)
        if self.track_mismatch and not self.correction:
            named |= mismatch_metrics(tokens)
        if self.kl_coef is not None:
            only_reported = torch.full_like(tokens.active, self.kl_coef == 0)
            kl = (self.kl or KL())(tokens.with_inactive(only_reported))
            named["kl_loss"] = Term(kl, tokens, self.aggregation, self.kl_coef)
            named["kl_mean"] = Mean(kl, tokens)
        if self.entropy_coef is not None:
            aggregation = self.entropy_aggregation or self.aggregation
            named["entropy"] = Term(tokens["entropies"], tokens, aggregation, -self.entropy_coef)
        if self.z_coef is not None:
            named["z_loss"] = Term(tokens["logsumexp"].square(), tokens, self.aggregation, self.z_coef)
        return named

    def _surrogate_entries(self, tokens: Tokens) -> NamedEntries:
        """Return the surrogate's term, and the correction's metrics."""
        name, correction = self.surrogate.term, self.correction
        if correction is None:
            return {name: Term(self._masked_surrogate(tokens), tokens, self.aggregation)}
        weights, metrics = correction(tokens)

        def normalized(mean_weight: Tensor) -> Tensor:
            return self._masked_surrogate(tokens, quotient(weights, mean_weight))

        if correction.normalize:
            term = Term(normalized, tokens, self.aggregation, given=correction.normalizer(tokens, weights))
        else:
            term = Term(self._masked_surrogate(tokens, weights), tokens, self.aggregation)
        return {name: term, **metrics}

    def _masked_surrogate(self, tokens: Tokens, weights: Tensor | None = None) -> Tensor:
        """Return each token's surrogate loss under the correction's `weights`, and 0 for a masked token."""
        masked = self._masked_tokens(tokens)
        if self.correction is None or weights is None:
            values = self.surrogate(tokens.with_inactive(masked))
        else:
            masked |= weights == 0
            by_sequence = self.correction.level != "token"
            values = self.surrogate.weighted(tokens.with_inactive(masked), weights, by_sequence)
        return values.masked_fill(masked, 0)

    def _masked_tokens(self, tokens: Tokens) -> Tensor:
        """Return a mask of the tokens whose weight `ratio_keep` or `negative_drift_limit` sets to 0."""
        masked = torch.zeros_like(tokens.active)
        if self.ratio_keep is not None:
            masked |= ~within(log_ratio(tokens).exp(), self.ratio_keep)
        if self.negative_drift_limit is not None:
            drift = tokens.spread(tokens.seq_mean(tokens["sampler_logprobs"] - tokens["logprobs"]))
            masked |= (tokens["advantages"] < 0) & (drift > self.negative_drift_limit)
        return masked

    @property
    def local(self) -> bool:
        """Return True, unless the surrogate, a weight or a mask pools the current policy's outputs over a sequence."""
        if not self.surrogate.local or self.negative_drift_limit is not None:
            return False
        if self.reject and self.on_policy:
            return False
        if self.kl and self.kl.weight == "seq_ratio":
            return False
        if self.correction is None:
            return True
        # A pooled mismatch is a constant of the step, unless it is measured on the current policy.
        pooled = self.correction.level != "token" or self.correction.keep_level not in (None, "token")
        on_current_policy = self.on_policy or self.correction.numerator == "current"
        return not (pooled and on_current_policy)

    @property
    def divergence(self) -> Divergence | None:
        """Return the surrogate's `Divergence`, if it distils from the teacher's whole distribution."""
        if isinstance(self.surrogate, Distill) and isinstance(self.surrogate.source, Divergence):
            return self.surrogate.source
        return None

    def ignores(self, inputs: Mapping[str, Tensor]) -> bool:
        """Return True for a sequence whose advantages are all 0, if `on_policy` is the loss's only option."""
        has_no_options = self == PolicyLoss(self.surrogate, self.aggregation, on_policy=True)
        return has_no_options and self.surrogate.needs_advantage and not inputs["advantages"].any()

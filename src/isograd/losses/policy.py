"""The token objective: surrogate x correction x KL x aggregation."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from isograd.core.aggregation import Aggregation, quotient
from isograd.core.errors import require
from isograd.core.metrics import Mean
from isograd.core.terms import Term
from isograd.core.tokens import Tokens
from isograd.losses.base import Bounds, Loss, Named, check_bounds, within
from isograd.losses.corrections import Correction, Reject, mismatch_metrics
from isograd.losses.distill import Distill, Divergence
from isograd.losses.kl import KL
from isograd.losses.surrogates import Surrogate, log_ratio


@dataclass(frozen=True)
class PolicyLoss(Loss):
    """Agg(w * surrogate) + kl_coef * Agg(KL) - entropy_coef * Agg(H) + z_coef * Agg(logsumexp^2)

    on_policy: the old policy is the current one, so every ratio is 1 and needs no `old_logprobs`.
    ratio_keep: w = 0 where the policy ratio is outside these bounds.
    negative_drift_limit: w = 0 where A < 0 and the sequence's mean log(sampler / policy) is above this.
    track_mismatch: report the mismatch metrics even with no correction.
    A coefficient of None leaves its term out; 0 reports the term without training on it.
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
            self.kl.warn_if_blind("reference")

    def __call__(self, tokens: Tokens) -> Named:
        named: Named = {}
        if self.on_policy:
            tokens = tokens.with_inputs(old_logprobs=tokens["logprobs"])
        if self.reject:
            survivors = self.reject.survivors(tokens)
            named["rejected_frac"] = Mean(~survivors, tokens)
            tokens = tokens.where(survivors, "not rejected")
        named |= self._surrogate(tokens) | self.surrogate.metrics(tokens)
        if self.track_mismatch and not self.correction:
            named |= mismatch_metrics(tokens)
        if self.kl_coef is not None:
            kl = (self.kl or KL())(tokens)
            named |= {
                "kl_loss": Term(kl, tokens, self.aggregation, self.kl_coef),
                "kl_mean": Mean(kl, tokens),
            }
        if self.entropy_coef is not None:
            aggregation = self.entropy_aggregation or self.aggregation
            named["entropy"] = Term(tokens["entropies"], tokens, aggregation, -self.entropy_coef)
        if self.z_coef is not None:
            named["z_loss"] = Term(tokens["logsumexp"].square(), tokens, self.aggregation, self.z_coef)
        return named

    def _surrogate(self, tokens: Tokens) -> Named:
        name, correction = self.surrogate.term, self.correction
        if correction is None:
            return {name: Term(self._filter(tokens, self.surrogate), tokens, self.aggregation)}
        weights, metrics = correction(tokens)

        def values(weights: Tensor) -> Tensor:
            by_sequence = correction.level != "token"
            return self._filter(tokens, lambda tokens: self.surrogate.weighted(tokens, weights, by_sequence))

        if correction.normalize:
            mean = correction.normalizer(tokens, weights)
            term = Term(lambda mean: values(quotient(weights, mean)), tokens, self.aggregation, given=mean)
        else:
            term = Term(values(weights), tokens, self.aggregation)
        return {name: term, **metrics}

    def _filter(self, tokens: Tokens, surrogate: Callable[[Tokens], Tensor]) -> Tensor:
        """The surrogate, zeroed by the filters that leave tokens in the counts."""
        values = surrogate(tokens)
        if self.ratio_keep is not None:
            values = torch.where(within(log_ratio(tokens).exp(), self.ratio_keep), values, 0)
        if self.negative_drift_limit is not None:
            drift = tokens.spread(tokens.seq_mean(tokens["sampler_logprobs"] - tokens["logprobs"]))
            values = torch.where((tokens["advantages"] < 0) & (drift > self.negative_drift_limit), 0, values)
        return values

    @property
    def local(self) -> bool:
        # A pooled mismatch is a constant of the step, unless it is measured on the current policy.
        pools_mismatch = self.correction and {self.correction.level, self.correction.keep_level} - {
            "token",
            None,
        }
        current = self.on_policy or (self.correction and self.correction.numerator == "current")
        return self.surrogate.local and not (
            (pools_mismatch and current)
            or (self.reject and self.on_policy)
            or self.negative_drift_limit is not None
            or (self.kl and self.kl.weight == "seq_ratio")
        )

    @property
    def divergence(self) -> Divergence | None:
        source = self.surrogate.source if isinstance(self.surrogate, Distill) else None
        return source if isinstance(source, Divergence) else None

    def ignores(self, inputs: Mapping[str, Tensor]) -> bool:
        plain = self == PolicyLoss(self.surrogate, self.aggregation, on_policy=True)
        return plain and self.surrogate.needs_advantage and not inputs["advantages"].any()

"""DPO and its relatives."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from isograd.core.aggregation import Aggregation
from isograd.core.errors import require, require_known
from isograd.core.metrics import Mean
from isograd.core.terms import Term
from isograd.core.tokens import Tokens
from isograd.losses.base import Loss, Named, check_positive


@dataclass(frozen=True)
class DPO(Loss):
    """A loss on how much more the policy prefers the chosen reply than the reference does, by pair.

    SimPO is `reference_free`, `length_normalize` and a `margin_shift`. `sft_coef` adds the chosen reply's
    negative log-likelihood.
    """

    beta: float = 0.1
    variant: str = "sigmoid"
    label_smoothing: float = 0.0
    margin_shift: float = 0.0
    reference_free: bool = False
    length_normalize: bool = False
    sft_coef: float | None = None
    sft_length_normalize: bool = False

    def __post_init__(self) -> None:
        require_known("DPO variant", self.variant, ("sigmoid", "robust", "hinge", "ipo"))
        check_positive(self, "beta")
        require(0 <= self.label_smoothing < 0.5, "label_smoothing must be at least 0 and below 0.5")
        if self.variant in ("hinge", "ipo"):
            require(not self.label_smoothing, f"label_smoothing does not apply to variant {self.variant}")
        require(self.variant != "ipo" or not self.margin_shift, "margin_shift does not apply to variant ipo")
        require(self.sft_coef is not None or not self.sft_length_normalize, "sft_length_normalize needs sft_coef")

    def __call__(self, tokens: Tokens) -> Named:
        require(tokens.paired, "DPO needs pairs, given as (chosen, rejected)")
        by_pair, logprobs = Aggregation("pair_mean"), tokens["logprobs"]
        gains = logprobs if self.reference_free else logprobs - tokens["ref_logprobs"]
        summed, averaged = _lead(tokens.seq_sum(gains)), _lead(tokens.seq_mean(gains))
        lead = averaged if self.length_normalize or self.variant == "ipo" else summed
        reported = summed if self.variant == "ipo" else lead
        # At the first step every lead is rounding error, whose sign would depend on the cut.
        size = (tokens.seq_sum if reported is summed else tokens.seq_mean)(logprobs.detach().abs())
        rounding = 32 * torch.finfo(logprobs.dtype).eps * (size[0::2] + size[1::2])
        named: Named = {
            "preference_loss": Term(self._pair_loss(lead), tokens, by_pair),
            "accuracy": Mean(reported > rounding, tokens.seq_weights[0::2]),
            "margin": Mean(self.beta * reported, tokens.seq_weights[0::2]),
        }
        if self.sft_coef is not None:
            pool = tokens.seq_mean if self.sft_length_normalize else tokens.seq_sum
            named["nll"] = Term(-pool(logprobs)[0::2], tokens, by_pair, self.sft_coef)
        return named

    def _pair_loss(self, lead: Tensor) -> Tensor:
        x, noise = self.beta * (lead - self.margin_shift), self.label_smoothing
        match self.variant:
            case "sigmoid":
                return -(1 - noise) * logsigmoid(x) - noise * logsigmoid(-x)
            case "robust":
                return (-(1 - noise) * logsigmoid(x) + noise * logsigmoid(-x)) / (1 - 2 * noise)
            case "hinge":
                return (1 - x).relu()
        return (lead - 1 / (2 * self.beta)).square()


def _lead(per_sequence: Tensor) -> Tensor:
    return per_sequence[0::2] - per_sequence[1::2]

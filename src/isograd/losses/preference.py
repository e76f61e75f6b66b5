"""Define the losses that learn from preferences: DPO and its variants, KTO, and a reward model's loss."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from isograd.core.aggregation import Aggregation
from isograd.core.errors import require, require_known
from isograd.core.metrics import Mean
from isograd.core.terms import Term
from isograd.core.tokens import Tokens
from isograd.losses.base import Loss, NamedEntries, check_positive

# In a batch of pairs, the chosen and the rejected sequences alternate.
_CHOSEN = slice(0, None, 2)
_REJECTED = slice(1, None, 2)


@dataclass(frozen=True)
class DPO(Loss):
    """Trains on (chosen, rejected) pairs by direct preference optimisation (DPO): the policy learns to prefer the
    chosen reply more than a reference model does. It reads the input `ref_logprobs`, unless it is `reference_free`.

    A reply's implicit reward h is the sum over its tokens of log(policy / reference). With the margin
    M = h(chosen) - h(rejected), x = beta * (M - margin_shift) and e = label_smoothing, a pair's loss by `variant` is:

        sigmoid   -(1 - e) logsigmoid(x) - e logsigmoid(-x)               Rafailov et al., 2023, arXiv:2305.18290
        robust    (-(1 - e) logsigmoid(x) + e logsigmoid(-x)) / (1 - 2e)  Chowdhury et al., 2024, arXiv:2403.00409
        hinge     max(0, 1 - x)                                           Zhao et al., 2023, arXiv:2305.10425
        ipo       (M - 1 / (2 beta))^2, always length-normalised          Azar et al., 2023, arXiv:2310.12036

    beta: a larger value keeps the policy closer to the reference.
    label_smoothing: the assumed probability that a pair's label is the wrong way round.
    reference_free, length_normalize: leave the reference out of h, and make h a mean over the tokens instead of a sum.
        With both and a `margin_shift`, `sigmoid` is SimPO (Meng et al., 2024, arXiv:2405.14734).
    sft_coef: the weight of an added negative log-likelihood of the chosen reply, which is summed over its tokens, or
        averaged with `sft_length_normalize`.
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

    def __call__(self, tokens: Tokens) -> NamedEntries:
        """Return the terms `preference_loss` and (with `sft_coef`) `nll`, and the metrics `accuracy` and `margin`."""
        require(tokens.paired, "DPO needs pairs, given as (chosen, rejected)")
        logprobs = tokens["logprobs"]
        log_ratios = logprobs if self.reference_free else logprobs - tokens["ref_logprobs"]
        is_ipo = self.variant == "ipo"
        margin = _margin(tokens, log_ratios, length_normalize=self.length_normalize or is_ipo)

        # IPO trains on the mean but, as in TRL, reports the sum.
        reports_mean = self.length_normalize and not is_ipo
        reported = _margin(tokens, log_ratios.detach(), reports_mean)
        # At the first step every margin is rounding error, whose sign would depend on the cut.
        size = _per_reply(tokens, logprobs.detach().abs(), reports_mean)
        rounding_error = _rounding_error(size, logprobs.dtype)

        pair_mean, pair_weights = Aggregation("pair_mean"), tokens.seq_weights[_CHOSEN]
        named: NamedEntries = {
            "preference_loss": Term(self._pair_loss(margin), tokens, pair_mean),
            "accuracy": Mean(reported > rounding_error, pair_weights),
            "margin": Mean(self.beta * reported, pair_weights),
        }
        if self.sft_coef is not None:
            nll = -_per_reply(tokens, logprobs, self.sft_length_normalize)[_CHOSEN]
            named["nll"] = Term(nll, tokens, pair_mean, self.sft_coef)
        return named

    def _pair_loss(self, margin: Tensor) -> Tensor:
        x = self.beta * (margin - self.margin_shift)
        smoothing = self.label_smoothing
        match self.variant:
            case "sigmoid":
                return -(1 - smoothing) * logsigmoid(x) - smoothing * logsigmoid(-x)
            case "robust":
                return (-(1 - smoothing) * logsigmoid(x) + smoothing * logsigmoid(-x)) / (1 - 2 * smoothing)
            case "hinge":
                return (1 - x).relu()
            case _:  # ipo
                return (margin - 1 / (2 * self.beta)).square()


@dataclass(frozen=True)
class KTO(Loss):
    """Trains on single replies that are labelled desirable or not, by Kahneman-Tversky optimisation (KTO). It reads the
    inputs `ref_logprobs`, `desirable` (1 or 0) and `reference_point` (from `kto_reference_point`).

    With a reply's implicit reward h as in `DPO` and the reference point z, its loss is

        desirable_weight * sigmoid(beta (z - h))      if it is desirable
        undesirable_weight * sigmoid(beta (h - z))    if it is not

    Use the two weights to balance the labels. The method is from Ethayarajh et al., 2024, arXiv:2402.01306.
    """

    beta: float = 0.1
    desirable_weight: float = 1.0
    undesirable_weight: float = 1.0

    def __post_init__(self) -> None:
        check_positive(self, "beta")
        require(min(self.desirable_weight, self.undesirable_weight) >= 0, "KTO's weights cannot be negative")

    def __call__(self, tokens: Tokens) -> NamedEntries:
        """Return the term `kto_loss`. The metrics are the mean of beta * h for each kind of reply, and z."""
        rewards = self.beta * tokens.seq_sum(tokens["logprobs"] - tokens["ref_logprobs"])
        reference_point = tokens.seq_mean(tokens["reference_point"])
        is_desirable = tokens.seq_mean(tokens["desirable"]) > 0.5
        gain = rewards - self.beta * reference_point
        if_desirable = self.desirable_weight * torch.sigmoid(-gain)
        if_undesirable = self.undesirable_weight * torch.sigmoid(gain)
        values = torch.where(is_desirable, if_desirable, if_undesirable)  # [sequences]
        weights = tokens.seq_weights * (tokens.lengths > 0)  # an empty reply counts in no metric
        return {
            "kto_loss": Term(tokens.spread(values), tokens, Aggregation("seq_mean_token_mean")),
            "desirable_reward": Mean(rewards, weights * is_desirable),
            "undesirable_reward": Mean(rewards, weights * ~is_desirable),
            "reference_point": Mean(reference_point, weights),
        }


def kto_reference_point(log_ratios: Sequence[Tensor], weights: Sequence[float]) -> float:
    """Return KTO's reference point: an estimate, at least 0, of the policy's KL divergence from the reference model.

    log_ratios: for each record of the whole batch, log(policy / reference) at each token of another record's reply,
        placed after this record's prompt. The estimate is the mean of their sums, under the records' `weights`.
    """
    sums = torch.tensor([float(tokens.double().sum()) for tokens in log_ratios], dtype=torch.float64)
    estimate = Mean(sums, torch.tensor(weights, dtype=torch.float64)).mean()
    return max(float(estimate), 0.0)


@dataclass(frozen=True)
class BradleyTerry(Loss):
    """Trains a reward model on (chosen, rejected) pairs by the Bradley-Terry loss, -logsigmoid(score(chosen) -
    score(rejected) - m). A reply's score is the mean of the value head's `values`.

    m is the chosen reply's input `margin`, or 0 if there is no such input (Touvron et al., 2023, arXiv:2307.09288).
    center_coef: the weight of an added (score(chosen) + score(rejected))^2, which keeps scores centred on 0 (Eisenstein
        et al., 2023, arXiv:2312.09244).
    """

    center_coef: float | None = None

    def __call__(self, tokens: Tokens) -> NamedEntries:
        """Return the terms `preference_loss` and (with `center_coef`) `center`, and metrics `accuracy` and `margin`."""
        require(tokens.paired, "a reward model's loss needs pairs, given as (chosen, rejected)")
        scores = tokens.seq_mean(tokens["values"])
        chosen, rejected = scores[_CHOSEN], scores[_REJECTED]
        margin = chosen - rejected
        required = tokens.seq_mean(tokens["margin"])[_CHOSEN] if "margin" in tokens else 0.0
        # Two sides that are alike have the same score up to rounding, whose sign would depend on the cut.
        rounding_error = _rounding_error(scores.abs(), tokens["values"].dtype)

        pair_mean, pair_weights = Aggregation("pair_mean"), tokens.seq_weights[_CHOSEN]
        named: NamedEntries = {
            "preference_loss": Term(-logsigmoid(margin - required), tokens, pair_mean),
            "accuracy": Mean(margin > rounding_error, pair_weights),
            "margin": Mean(margin, pair_weights),
        }
        if self.center_coef is not None:
            named["center"] = Term((chosen + rejected).square(), tokens, pair_mean, self.center_coef)
        return named


def _rounding_error(sizes: Tensor, dtype: torch.dtype) -> Tensor:
    """Return each pair's largest margin that rounding alone can cause, given the size of each sequence's score."""
    return 32 * torch.finfo(dtype).eps * (sizes[_CHOSEN] + sizes[_REJECTED])


def _per_reply(tokens: Tokens, values: Tensor, length_normalize: bool) -> Tensor:
    return tokens.seq_mean(values) if length_normalize else tokens.seq_sum(values)


def _margin(tokens: Tokens, log_ratios: Tensor, length_normalize: bool) -> Tensor:
    rewards = _per_reply(tokens, log_ratios, length_normalize)
    return rewards[_CHOSEN] - rewards[_REJECTED]

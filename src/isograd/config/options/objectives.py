"""Declare the options that shape the loss."""

from collections.abc import Iterator
from typing import Any, Literal

from pydantic import NonNegativeFloat, PositiveFloat
from typing_extensions import override

from isograd.config.base import Options

Bounds = tuple[float | None, float | None]
Level = Literal["token", "seq_sum", "seq_mean"]
Mode = Literal[
    "token_mean",
    "token_sum",
    "token_const",
    "seq_mean_token_mean",
    "seq_mean_token_sum",
    "seq_mean_token_const",
    "group_mean_token_mean",
    "pair_mean",
]
# The losses hold their own defaults. These copies let a resumed run see that stating one changes nothing.
LOSS_DEFAULTS: dict[str, Any] = {
    **dict.fromkeys(("entropy_coef", "z_coef", "kl_coef", "kl_reward_coef", "moe_aux_coef", "sft_coef"), 0.0),
    **{"gspo_grad": "pooled", "tau_pos": 1.0, "tau_neg": 1.05},
    **{"k_pos": 2.0, "lambda_pos": 3.0, "k_neg": 3.0, "lambda_neg": 2.0},
    **{"kl_estimator": "k3", "correction_numerator": "old", "reject_stat": "k1", "reject_pool": "token"},
    **{"beta": 0.1, "variant": "sigmoid", "label_smoothing": 0.0, "margin_shift": 0.0},
    **{"desirable_weight": 1.0, "undesirable_weight": 1.0, "center_coef": 0.0},
    **{"divergence": "reverse_kl", "mix": 0.5, "divergence_temperature": 1.0},
}


class LossOptions(Options):
    """Holds the loss options that every method has."""

    loss: str | None = None
    """Your own loss, as FILE.py:FUNCTION, in place of the method's."""
    aggregation: Mode | None = None
    """How the loss is averaged. Default: token_mean, but seq_mean_token_mean for gspo, sapo and gmpo."""
    aggregation_length: PositiveFloat | None = None
    """The length that seq_mean_token_const divides by. Default: --max-new-tokens x --max-turns, or the length limit."""
    aggregation_denominator: PositiveFloat | None = None
    """The number that token_const divides by."""
    count_empty: bool = True
    """Count sequences with no scored token in a mean over sequences."""
    moe_aux_coef: NonNegativeFloat | None = None
    """The weight of a mixture-of-experts model's load-balancing loss."""


class TokenParameters(Options):
    """Holds the weights of the terms that any per-token loss can add."""

    entropy_coef: float | None = None
    """The weight of the entropy bonus. 0 only reports the entropy."""
    entropy_aggregation: Mode | None = None
    """A separate aggregation for the entropy."""
    z_coef: NonNegativeFloat | None = None
    """The weight of the z-loss, the squared log-sum-exp of the logits."""


class PolicyParameters(TokenParameters):
    """Holds the parameters of the policy losses and of the KL term."""

    clip_low: NonNegativeFloat | None = None
    """ppo and gspo clip the ratio at 1 - X, and gmpo its logarithm at -X. Default: 0.2, or 0.4 for gmpo."""
    clip_high: NonNegativeFloat | None = None
    """ppo and gspo clip the ratio at 1 + X, and gmpo its logarithm at X. Default: 0.2, or 0.4 for gmpo."""
    dual_clip: float | None = None
    """Cap the ratio at X where the advantage is negative."""
    gspo_grad: Literal["pooled", "local"] | None = None
    """gspo differentiates the sequence's ratio (pooled, the default) or each token's own."""
    ratio_min: float | None = None
    """cispo's lower bound on the ratio."""
    ratio_max: float | None = None
    """cispo's upper bound on the ratio."""
    tau_pos: float | None = None
    """sapo's temperature for positive advantages. Default: 1."""
    tau_neg: float | None = None
    """sapo's temperature for other advantages. Default: 1.05."""
    dro_beta: float | None = None
    """The weight of dro's quadratic penalty."""
    k_pos: float | None = None
    """vespo's exponent for advantages of 0 and above. Default: 2."""
    lambda_pos: float | None = None
    """vespo's rate for advantages of 0 and above. Default: 3."""
    k_neg: float | None = None
    """vespo's exponent for negative advantages. Default: 3."""
    lambda_neg: float | None = None
    """vespo's rate for negative advantages. Default: 2."""
    kl_coef: NonNegativeFloat | None = None
    """The weight of the KL divergence from the reference. Default: 0, which runs no reference."""
    kl_estimator: Literal["k1", "k2", "k3", "abs"] | None = None
    """The KL estimator. Default: k3. As a loss term, k1 needs --kl-weight or --kl-grad."""
    kl_weight: Literal["ratio", "seq_ratio", "sampler_ratio", "score"] | None = None
    """Multiply the KL estimate by this ratio, which keeps its gradient."""
    kl_input_clamp: PositiveFloat | None = None
    """Clamp the log-ratio that enters the estimator to +-X."""
    kl_output_clamp: PositiveFloat | None = None
    """Clamp the KL estimate to +-X."""
    kl_grad: Literal["k2"] | None = None
    """Keep the estimator's value, but take the gradient of k2."""
    ratio_keep: Bounds | None = None
    """Zero the loss of tokens whose policy ratio is outside these bounds. Either may be null."""
    negative_drift_limit: float | None = None
    """Zero the loss of negative-advantage sequences whose mean log(sampler / policy) is above X."""
    track_mismatch: bool = False
    """Report the sampler mismatch metrics even with no correction."""


class CorrectionOptions(Options):
    """Holds the corrections for the mismatch between the sampler's and the trainer's probabilities."""

    correction: Literal[Level, "none"] | None = None
    """Weight tokens by trainer over sampler probability. Default with --lag, vLLM or int8: token, clipped at 2."""
    correction_clip: Bounds | None = None
    """Clamp the correction weights to these bounds. Either may be null."""
    correction_keep: Bounds | None = None
    """Zero the correction weights outside these bounds. The tokens still count."""
    correction_keep_level: Level | None = None
    """The level at which --correction-keep tests the weights."""
    correction_normalize: bool = False
    """Divide the correction weights by their mean over the step."""
    correction_numerator: Literal["old", "current"] | None = None
    """Use the trainer's probability from before the rollout's updates (old, the default) or the current one."""
    reject_bounds: Bounds | None = None
    """Remove tokens whose mismatch statistic is outside these bounds, from the counts too."""
    reject_stat: Literal["k1", "k2", "k3"] | None = None
    """The statistic for --reject-bounds. k1, the default, is tested as the ratio of sampler to trainer."""
    reject_pool: Literal["token", "sum", "mean", "max"] | None = None
    """Test each token (the default), or its sequence's sum, mean or maximum."""

    @override
    def mistakes(self) -> Iterator[str]:
        yield from super().mistakes()
        yield from self.only_with(self._has_correction, "correction", *_names_with("correction_"))
        yield from self.only_with(self.reject_bounds, "reject_bounds", *_names_with("reject_"))

    def correction_parameters(self) -> dict[str, Any]:
        """Return the keywords `correction` and `reject` of `losses.named`, each only if it is switched on."""
        parameters: dict[str, Any] = {}
        if self._has_correction:
            chosen = {"level": self.correction} if self.correction else self.default_correction
            parameters["correction"] = chosen | self._nested("correction_")
        if self.reject_bounds:
            parameters["reject"] = self._nested("reject_")
        return parameters

    @property
    def default_correction(self) -> dict[str, Any]:
        """Return the correction that applies if the user names none. There is one for a lag, vLLM or int8."""
        return {}

    @property
    def _has_correction(self) -> bool:
        return self.correction != "none" and bool(self.correction or self.default_correction)

    def _nested(self, prefix: str) -> dict[str, Any]:
        return {name.removeprefix(prefix): value for name, value in self.stated(*_names_with(prefix)).items()}


def _names_with(prefix: str) -> list[str]:
    return [name for name in CorrectionOptions.model_fields if name.startswith(prefix)]


class BetaParameter(Options):
    """Holds the parameter that DPO and KTO share."""

    beta: PositiveFloat | None = None
    """How closely the model keeps to the reference. Default: 0.1."""


class KTOParameters(BetaParameter):
    """Holds the parameters of the KTO loss."""

    desirable_weight: NonNegativeFloat | None = None
    """The weight of replies labelled true. Default: 1."""
    undesirable_weight: NonNegativeFloat | None = None
    """The weight of replies labelled false. Raise the weight of the rarer kind. Default: 1."""


class PreferenceParameters(BetaParameter):
    """Holds the parameters of the DPO loss and its variants."""

    variant: Literal["sigmoid", "robust", "hinge", "ipo"] | None = None
    """The loss of a pair. Default: sigmoid."""
    label_smoothing: float | None = None
    """The share of pairs assumed to be labelled the wrong way round."""
    margin_shift: float | None = None
    """Subtract X from the chosen reply's margin, before --beta multiplies it."""
    reference_free: bool = False
    """Use no reference model."""
    length_normalize: bool = False
    """Compare the replies' mean log-probabilities, not their sums."""
    sft_coef: NonNegativeFloat | None = None
    """The weight of an added SFT loss on the chosen reply."""
    sft_length_normalize: bool = False
    """Divide that SFT loss by the reply's length."""


class DistillParameters(Options):
    """Holds the parameters of the distillation losses."""

    divergence: Literal["reverse_kl", "forward_kl", "mixed_kl", "jsd"] | None = None
    """The divergence that distill_full minimises. Default: reverse_kl."""
    mix: float | None = None
    """The teacher's share in mixed_kl and jsd. Default: 0.5."""
    divergence_temperature: PositiveFloat | None = None
    """The temperature at which the two distributions are compared. Default: 1."""
    student_logprob_floor: float | None = None
    """In forward_kl, raise the student's log-probabilities to at least X."""
    loss_clamp: PositiveFloat | None = None
    """Clamp each token's divergence from the teacher to +-X."""
    as_advantage: bool = False
    """Use the negated divergence as the advantage of a ppo loss, rather than differentiating it."""

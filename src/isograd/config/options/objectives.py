"""Options that shape the loss."""

from collections.abc import Iterator
from typing import Any, Literal

from pydantic import NonNegativeFloat, PositiveFloat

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
    """What applies to the loss of every method."""

    loss: str | None = None
    """Your own loss, as FILE.py:FUNCTION, in place of the method's."""
    aggregation: Mode | None = None
    """What is averaged over what. Default: token_mean, but seq_mean_token_mean for gspo, sapo and gmpo."""
    aggregation_length: PositiveFloat | None = None
    """The constant of seq_mean_token_const. Default: --max-new-tokens (times --max-turns), or else the length limit."""
    aggregation_denominator: PositiveFloat | None = None
    """The constant of token_const."""
    count_empty: bool = True
    """Sequences with no scored token count in a mean over sequences."""
    moe_aux_coef: NonNegativeFloat | None = None
    """Add the load-balancing loss of a mixture-of-experts model, times this."""


class TokenParameters(Options):
    """Terms that any per-token loss can add."""

    entropy_coef: float | None = None
    """Subtract the entropy, times this. 0 only reports it."""
    entropy_aggregation: Mode | None = None
    """Another aggregation for the entropy alone."""
    z_coef: NonNegativeFloat | None = None
    """Add the squared log-sum-exp of the logits, times this."""


class PolicyParameters(TokenParameters):
    """Of the policy losses, and of the KL term."""

    clip_low: NonNegativeFloat | None = None
    """ppo and gspo clip the ratio at 1 - this. Default: 0.2. gmpo clips its logarithm, at 0.4 by default."""
    clip_high: NonNegativeFloat | None = None
    """Likewise, at 1 + this."""
    dual_clip: float | None = None
    """Cap the ratio at this where the advantage is negative."""
    gspo_grad: Literal["pooled", "local"] | None = None
    """Whether gspo differentiates the sequence's ratio (the default), or each token's own."""
    ratio_min: float | None = None
    """cispo's lower bound on the ratio itself."""
    ratio_max: float | None = None
    """cispo's upper bound on the ratio itself."""
    tau_pos: float | None = None
    """sapo's temperature for positive advantages. Default: 1."""
    tau_neg: float | None = None
    """sapo's temperature for the others. Default: 1.05."""
    dro_beta: float | None = None
    """The weight of dro's quadratic penalty."""
    k_pos: float | None = None
    """vespo's exponent for advantages of 0 and above. Default: 2."""
    lambda_pos: float | None = None
    """vespo's rate for those. Default: 3."""
    k_neg: float | None = None
    """vespo's exponent for negative advantages. Default: 3."""
    lambda_neg: float | None = None
    """vespo's rate for those. Default: 2."""
    kl_coef: NonNegativeFloat | None = None
    """Add the KL divergence from the reference, times this. Default: 0, and no reference is run."""
    kl_estimator: Literal["k1", "k2", "k3", "abs"] | None = None
    """Default: k3. As a loss term, k1 needs --kl-weight or --kl-grad."""
    kl_weight: Literal["ratio", "seq_ratio", "sampler_ratio", "score"] | None = None
    """Multiply the estimate by this ratio, with its gradient."""
    kl_input_clamp: PositiveFloat | None = None
    """Bound on the size of the log-ratio that enters the estimator."""
    kl_output_clamp: PositiveFloat | None = None
    """Bound on the size of the estimate."""
    kl_grad: Literal["k2"] | None = None
    """Keep the estimator's value, but take the gradient of k2."""
    ratio_keep: Bounds | None = None
    """Zero the loss of tokens whose policy ratio is outside LOW HIGH. Either may be null."""
    negative_drift_limit: float | None = None
    """Zero negative-advantage sequences whose mean log(sampler / policy) is above this."""
    track_mismatch: bool = False
    """Report the sampler mismatch metrics even with no correction."""


class CorrectionOptions(Options):
    """Corrections for the mismatch between the sampler and the trainer."""

    correction: Level | None = None
    """Weigh each token by trainer / sampler probability, at this level."""
    correction_clip: Bounds | None = None
    """Truncate the weights to LOW HIGH. Either may be null."""
    correction_keep: Bounds | None = None
    """Zero the weights outside LOW HIGH. The tokens still count."""
    correction_keep_level: Level | None = None
    """Test --correction-keep on the weight of this level."""
    correction_normalize: bool = False
    """Divide the weights by their mean over the step."""
    correction_numerator: Literal["old", "current"] | None = None
    """The trainer's probability is from before the rollout's updates (the default), or from now."""
    reject_bounds: Bounds | None = None
    """Remove tokens whose mismatch statistic is outside LOW HIGH, from the counts too."""
    reject_stat: Literal["k1", "k2", "k3"] | None = None
    """That statistic. k1, the default, is tested as the ratio sampler / trainer."""
    reject_pool: Literal["token", "sum", "mean", "max"] | None = None
    """Test each token (the default), or its sequence's sum, mean or maximum."""

    def mistakes(self) -> Iterator[str]:
        """See `Options.mistakes`."""
        yield from super().mistakes()
        yield from self.only_with(self.correction, "correction", *_names_with("correction_"))
        yield from self.only_with(self.reject_bounds, "reject_bounds", *_names_with("reject_"))

    def correction_parameters(self) -> dict[str, Any]:
        """The two nested keywords of `losses.named`, where they are on."""
        parameters: dict[str, Any] = {}
        if self.correction:
            parameters["correction"] = {"level": self.correction} | self._nested("correction_")
        if self.reject_bounds:
            parameters["reject"] = self._nested("reject_")
        return parameters

    def _nested(self, prefix: str) -> dict[str, Any]:
        return {name.removeprefix(prefix): value for name, value in self.stated(*_names_with(prefix)).items()}


def _names_with(prefix: str) -> list[str]:
    return [name for name in CorrectionOptions.model_fields if name.startswith(prefix)]


class BetaParameter(Options):
    """Of DPO and KTO."""

    beta: PositiveFloat | None = None
    """How closely to keep to the reference. Default: 0.1."""


class KTOParameters(BetaParameter):
    """Of KTO."""

    desirable_weight: NonNegativeFloat | None = None
    """Multiplies the loss of replies whose label is true. Default: 1."""
    undesirable_weight: NonNegativeFloat | None = None
    """Multiplies the loss of the others. Raise the weight of the rarer kind. Default: 1."""


class PreferenceParameters(BetaParameter):
    """Of DPO and its variants."""

    variant: Literal["sigmoid", "robust", "hinge", "ipo"] | None = None
    """The pair loss. Default: sigmoid."""
    label_smoothing: float | None = None
    """The share of pairs taken to be labelled the wrong way round."""
    margin_shift: float | None = None
    """Subtracted from the chosen reply's lead, before --beta."""
    reference_free: bool = False
    """Use no reference model."""
    length_normalize: bool = False
    """Compare the replies' mean log-probabilities, not their sums."""
    sft_coef: NonNegativeFloat | None = None
    """Add the chosen reply's negative log-likelihood, times this."""
    sft_length_normalize: bool = False
    """Divide that by the reply's length."""


class DistillParameters(Options):
    """Of the distillation losses."""

    divergence: Literal["reverse_kl", "forward_kl", "mixed_kl", "jsd"] | None = None
    """For distill_full. Default: reverse_kl."""
    mix: float | None = None
    """The teacher's share in mixed_kl and jsd. Default: 0.5."""
    divergence_temperature: PositiveFloat | None = None
    """Both distributions are compared at this temperature. Default: 1."""
    student_logprob_floor: float | None = None
    """For forward_kl: the student's log-probabilities count as at least this."""
    loss_clamp: PositiveFloat | None = None
    """Bound on the size of each token's distance from the teacher."""
    as_advantage: bool = False
    """Use minus that distance as the advantage of a ppo loss, rather than differentiating it."""

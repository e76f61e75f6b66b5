"""Build the loss that a run's options describe, and try it on made-up numbers before any weights load."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from isograd import losses
from isograd.config.options.method import MethodConfig
from isograd.core.aggregation import Aggregation
from isograd.core.errors import InputError, require
from isograd.core.ledger import Ledger
from isograd.core.ranks import Ranks
from isograd.core.terms import Entries, split_terms_and_metrics
from isograd.core.tokens import Tokens
from isograd.losses.base import Loss, as_loss
from isograd.models.moe.routing import router_shape
from isograd.runtime.user_code import UserFunction
from isograd.train.inputs import Inputs

_MODEL_OUTPUTS = ("logprobs", "logsumexp", "entropies")
# These shape the loss only away from a policy ratio of 1. vespo's ratio takes in the sampler's correction too.
_RATIO_OPTIONS = ("clip_low", "clip_high", "dual_clip", "ratio_min", "ratio_max", "ratio_keep", "tau_pos", "tau_neg")
_VESPO_OPTIONS = ("k_pos", "lambda_pos", "k_neg", "lambda_neg")
_TRIAL_LENGTHS = (5, 1, 0, 3, 7, 2)


@dataclass(frozen=True)
class Objective:
    """Holds a loss and the names that it reads from its `Tokens`, so that no unread input is computed."""

    loss: Loss
    reads: set[str]


def build_objective(
    config: MethodConfig, inputs: Inputs, supplied: Sequence[str] = (), paired: bool = False
) -> Objective:
    """Return the user's --loss, or else the method's own. `supplied` names the inputs that the method can give it."""
    if config.loss:
        loss = _user_loss(config, inputs.function(config.loss))
    else:
        loss = named_loss(config, inputs.encoder.max_length)
    names = [*_MODEL_OUTPUTS, *supplied]
    if loss.divergence:
        names.append("divergences")
    metrics, reads = _trial_step(loss, names, paired, len(_TRIAL_LENGTHS))
    if isinstance(loss, _UserLoss):
        metrics_when_cut, _ = _trial_step(loss, names, paired, 2 if paired else 1)
        _check_independent_of_cut(metrics, metrics_when_cut, loss.code.label)

    if config.moe_aux_coef is not None:
        if (shape := router_shape(inputs.encoder.config)) is None:
            raise InputError(f"moe_aux_coef needs a mixture-of-experts model, which {inputs.model.name} is not")
        _, experts_per_token = shape
        loss += losses.BalanceLoss(experts_per_token, config.moe_aux_coef)
    return Objective(loss, reads)


def aggregation_of(config: MethodConfig, max_length: int) -> Aggregation:
    """Return the aggregation that the --aggregation options describe."""
    length = config.aggregation_length
    if config.aggregation == "seq_mean_token_const" and length is None:
        length = config.longest_reply or max_length
    return Aggregation(config.aggregation or "token_mean", length, config.aggregation_denominator, config.count_empty)


def named_loss(config: MethodConfig, max_length: int) -> Loss:
    """Return the built-in loss that the options describe. Reject an option that would have no effect on it."""
    parameters = config.loss_parameters()
    if parameters.get("kl_coef") == 0:
        del parameters["kl_coef"]  # so that no reference runs
    if "divergence_temperature" in parameters:
        parameters["temperature"] = parameters.pop("divergence_temperature")
    if config.ratio_is_one:
        parameters["on_policy"] = True
    if config.rules.checks_options:
        _check_not_plain_k1(config, parameters)
    loss = losses.named(config.objective_name, aggregation_of(config, max_length), **parameters)
    if config.rules.checks_options and config.ratio_is_one:
        _check_no_ratio_options(config, parameters)
    return loss


def _check_not_plain_k1(config: MethodConfig, parameters: dict[str, Any]) -> None:
    """Reject the k1 estimator as a plain loss term, since its gradient ignores the other model."""
    estimate = losses.KL(
        parameters.get("kl_estimator", "k3"), parameters.get("kl_weight"), grad=parameters.get("kl_grad")
    )
    if not estimate.is_plain_k1:
        return
    cause = "kl_estimator k1 as a loss term has the same gradient whatever the"
    fixes = "Use k2 or k3, or add --kl-grad k2 or --kl-weight score"
    require("kl_coef" not in parameters, f"{cause} reference says, so kl_coef has no effect. {fixes}")
    is_differentiated = config.objective_name == "distill_sampled" and not parameters.get("as_advantage")
    require(not is_differentiated, f"{cause} teacher says, so nothing is distilled. {fixes}, or --as-advantage")


def _check_no_ratio_options(config: MethodConfig, parameters: dict[str, Any]) -> None:
    """Reject options that need a ratio other than 1. A default is allowed, since config.yaml may state it."""
    names = _RATIO_OPTIONS if "correction" in parameters else _RATIO_OPTIONS + _VESPO_OPTIONS
    defaults = config.loss_defaults()
    idle = [name for name in names if name in parameters and parameters[name] != defaults.get(name)]
    require(
        not idle,
        f"on policy every ratio is 1, so {', '.join(idle)} would have no effect. Remove that, or let a rollout feed "
        "several steps: --steps-per-rollout or --rollout-epochs above 1, without --on-policy",
    )


def _user_loss(config: MethodConfig, code: UserFunction) -> Loss:
    shaping = {"objective", "aggregation", "aggregation_length", "aggregation_denominator"}
    unused = [*config.loss_parameters(), *config.stated(*sorted(shaping & type(config).model_fields.keys()))]
    if not config.count_empty:
        unused.append("count_empty")
    require(not unused, f"{', '.join(unused)} does not apply to your own loss, which chooses its own terms")
    return _UserLoss(code, config.ratio_is_one)


@dataclass
class _UserLoss(Loss):
    """Runs the function that --loss names, and reports its errors with the line of the user's file."""

    code: UserFunction
    ratio_is_one: bool

    def __call__(self, tokens: Tokens) -> Entries:
        if self.ratio_is_one:
            tokens = tokens.with_inputs(old_logprobs=tokens["logprobs"])
        with self.code.errors():
            entries = self.code.function(tokens)
            split_terms_and_metrics(entries)  # a malformed result is reported as this function's error
        return entries

    @property
    def local(self) -> bool:
        return as_loss(self.code.function).local

    @property
    def divergence(self) -> Callable[[Tensor, Tensor], Tensor] | None:
        return as_loss(self.code.function).divergence


def _trial_step(loss: Loss, names: Sequence[str], paired: bool, size: int) -> tuple[dict[str, float], set[str]]:
    """Take a step on made-up numbers, `size` sequences at a time. Return its metrics and the names that were read."""
    lengths = torch.tensor(_TRIAL_LENGTHS)
    generator = torch.Generator().manual_seed(0)
    numbers = -torch.rand(len(names), int(lengths.sum()), generator=generator, dtype=torch.float64)  # [names, tokens]
    if "advantages" in names:
        numbers[names.index("advantages")] += 0.5  # so that they have both signs
    numbers.requires_grad_()

    micro_batches = []
    for start in range(0, len(lengths), size):
        stop = start + size
        values = dict(zip(names, numbers[:, lengths[:start].sum() : lengths[:stop].sum()], strict=True))
        group_ids = torch.arange(start, stop) // 4
        micro_batches.append(Tokens(lengths[start:stop], group_ids=group_ids, paired=paired, **values))
    ledger = Ledger([numbers], ranks=Ranks())
    ledger.count(map(loss, micro_batches))
    for tokens in micro_batches:
        ledger.backward(loss(tokens))
    return ledger.settle(), {name for tokens in micro_batches for name in tokens.reads}


def _check_independent_of_cut(whole: dict[str, float], when_cut: dict[str, float], label: str) -> None:
    for name, value in when_cut.items():
        require(
            math.isclose(value, whole.get(name, math.nan), rel_tol=1e-5, abs_tol=1e-9) or math.isnan(value),
            f"{label} depends on the cut: on a trial batch its {name} is {whole.get(name)} uncut and "
            f"{value} in micro-batches. A value may depend on its own example only; "
            "for a statistic of the batch, use Term(given=...)",
        )

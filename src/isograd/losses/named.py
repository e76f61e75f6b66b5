"""Losses from an objective's name and flat parameters: the form that flags, YAML and the server use."""

import dataclasses
from typing import Any, TypeVar

from isograd.core.aggregation import Aggregation
from isograd.core.errors import require, require_known
from isograd.losses import surrogates
from isograd.losses.base import Loss, as_loss
from isograd.losses.corrections import Correction, Reject, mismatch_metrics
from isograd.losses.distill import Distill, Divergence
from isograd.losses.kl import KL
from isograd.losses.moe import BalanceLoss
from isograd.losses.policy import PolicyLoss
from isograd.losses.preference import DPO
from isograd.losses.value import ValueLoss

T = TypeVar("T")

_SURROGATES: dict[str, type[surrogates.Surrogate]] = {
    "sft": surrogates.SFT,
    "reinforce": surrogates.Reinforce,
    "importance_sampling": surrogates.ImportanceSampling,
    "ppo": surrogates.PPO,
    "gspo": surrogates.GSPO,
    "cispo": surrogates.CISPO,
    "sapo": surrogates.SAPO,
    "dro": surrogates.DRO,
    "gmpo": surrogates.GMPO,
    "vespo": surrogates.VESPO,
}
_OBJECTIVES = (*_SURROGATES, "distill_sampled", "distill_full", "dpo", "value", "moe_aux", "mismatch")


def named(objective: str, aggregation: Aggregation | None = None, **parameters: Any) -> Loss:
    """For example `named("gspo", Aggregation("seq_mean_token_mean"), clip_low=3e-4, kl_coef=0.01)`.

    A parameter that the objective does not use is an error. None stands for a parameter not given.
    """
    require_known("objective", objective, _OBJECTIVES)
    unused = _Parameters(objective, {name: value for name, value in parameters.items() if value is not None})
    fixed = {"dpo": Aggregation("pair_mean"), "moe_aux": None, "mismatch": None}
    if objective in fixed and aggregation is not None:
        require(aggregation == fixed[objective], f"aggregation {aggregation.mode} does not apply to {objective}")
    aggregation = aggregation or Aggregation()
    loss: Loss
    match objective:
        case "dpo":
            loss = unused.build(DPO)
        case "value":
            loss = unused.build(ValueLoss, aggregation=aggregation)
        case "moe_aux":
            loss = unused.build(BalanceLoss)
        case "mismatch":
            loss = as_loss(mismatch_metrics)
        case _:
            loss = _policy_loss(_surrogate(objective, unused), aggregation, unused)
    unused.check_empty()
    return loss


@dataclasses.dataclass
class _Parameters:
    """Each part of a loss takes its own parameters out. Any left over would have been ignored."""

    owner: str
    left: dict[str, Any]
    offered: list[str] = dataclasses.field(default_factory=list)

    def take(self, name: str, default: Any = None) -> Any:
        self.offered.append(name)
        return self.left.pop(name, default)

    def build(self, part: type[T], prefix: str = "", **settled: Any) -> T:
        for field in dataclasses.fields(part):  # type: ignore[arg-type]
            if field.name not in settled:
                settled[field.name] = self.take(prefix + field.name, field.default)
                require(settled[field.name] is not dataclasses.MISSING, f"{self.owner} needs {field.name}")
        return part(**settled)

    def build_nested(self, part: type[T], name: str) -> T | None:
        if (values := self.take(name)) is None:
            return None
        nested = _Parameters(name, {key: value for key, value in values.items() if value is not None})
        built = nested.build(part)
        nested.check_empty()
        return built

    def check_empty(self) -> None:
        takes = ", ".join(dict.fromkeys(self.offered)) or "no parameter"
        require(not self.left, f"{', '.join(self.left)} does not apply to {self.owner}, which takes {takes}")


def _surrogate(objective: str, unused: _Parameters) -> surrogates.Surrogate:
    if objective in ("ppo", "gspo") and "dual_clip" not in unused.left:
        # One function under two names.
        return unused.build(_SURROGATES[objective], dual_clip=unused.take("ratio_cap", unused.take("dual_clip")))
    if objective in _SURROGATES:
        return unused.build(_SURROGATES[objective])
    source: KL | Divergence
    if objective == "distill_sampled":
        source = unused.build(KL, "kl_")
    else:
        source = unused.build(Divergence, kind=unused.take("divergence", "reverse_kl"))
    as_advantage = _surrogate("ppo", unused) if unused.take("as_advantage") else None
    return unused.build(Distill, source=source, as_advantage=as_advantage)


def _policy_loss(surrogate: surrogates.Surrogate, aggregation: Aggregation, unused: _Parameters) -> PolicyLoss:
    has_kl_options = any(name.startswith("kl_") and name != "kl_coef" for name in unused.left)
    kl = unused.build(KL, "kl_")
    entropy_aggregation = unused.take("entropy_aggregation")
    if isinstance(entropy_aggregation, str):
        same = entropy_aggregation == aggregation.mode
        entropy_aggregation = aggregation if same else Aggregation(entropy_aggregation)
    return unused.build(
        PolicyLoss,
        surrogate=surrogate,
        aggregation=aggregation,
        correction=unused.build_nested(Correction, "correction"),
        reject=unused.build_nested(Reject, "reject"),
        kl=kl if has_kl_options else None,
        entropy_aggregation=entropy_aggregation,
    )

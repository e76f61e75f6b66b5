"""Build a loss from an objective's name and flat parameters, which is the form that flags, YAML and the server use."""

import dataclasses
from typing import Any, TypeVar

from isograd.core.aggregation import Aggregation
from isograd.core.errors import require, require_known
from isograd.losses.base import Loss, as_loss
from isograd.losses.corrections import Correction, Reject, mismatch_metrics
from isograd.losses.distill import Distill, Divergence
from isograd.losses.kl import KL
from isograd.losses.moe import BalanceLoss
from isograd.losses.policy import PolicyLoss
from isograd.losses.preference import DPO, KTO, BradleyTerry
from isograd.losses.surrogates import (
    CISPO,
    DRO,
    GMPO,
    GSPO,
    PPO,
    SAPO,
    SFT,
    VESPO,
    ImportanceSampling,
    Reinforce,
    Surrogate,
)
from isograd.losses.value import ValueLoss

T = TypeVar("T")

_SURROGATES: dict[str, type[Surrogate]] = {
    "sft": SFT,
    "reinforce": Reinforce,
    "importance_sampling": ImportanceSampling,
    "ppo": PPO,
    "gspo": GSPO,
    "cispo": CISPO,
    "sapo": SAPO,
    "dro": DRO,
    "gmpo": GMPO,
    "vespo": VESPO,
}
_OTHER_OBJECTIVES = ("distill_sampled", "distill_full", "dpo", "kto", "bradley_terry", "value", "moe_aux", "mismatch")
# The objectives that leave no choice of aggregation.
_FIXED_AGGREGATIONS = {
    "dpo": Aggregation("pair_mean"),
    "kto": Aggregation("seq_mean_token_mean"),
    "bradley_terry": Aggregation("pair_mean"),
    "moe_aux": None,
    "mismatch": None,
}


def named(objective: str, aggregation: Aggregation | None = None, **parameters: Any) -> Loss:
    """Build a loss from its objective's name and the parameters that the command line takes, as in `named("gspo",
    Aggregation("seq_mean_token_mean"), clip_low=3e-4, kl_coef=0.01)`.

    `docs/objectives.md` lists the objectives and their parameters. The default `aggregation` is the token mean. A
    parameter that the objective does not use is an error, and None stands for a parameter that is not given.
    """
    require_known("objective", objective, (*_SURROGATES, *_OTHER_OBJECTIVES))
    if objective in _FIXED_AGGREGATIONS and aggregation is not None:
        applies = aggregation == _FIXED_AGGREGATIONS[objective]
        require(applies, f"aggregation {aggregation.mode} does not apply to {objective}")
    aggregation = aggregation or Aggregation()

    given = _Parameters(objective, parameters)
    loss: Loss
    match objective:
        case "dpo":
            loss = given.build(DPO)
        case "kto":
            loss = given.build(KTO)
        case "bradley_terry":
            loss = given.build(BradleyTerry)
        case "value":
            loss = given.build(ValueLoss, aggregation=aggregation)
        case "moe_aux":
            loss = given.build(BalanceLoss)
        case "mismatch":
            loss = as_loss(mismatch_metrics)
        case _:
            loss = _build_policy_loss(_build_surrogate(objective, given), aggregation, given)
    given.require_all_used()
    return loss


class _Parameters:
    """Holds the caller's parameters. Each part of a loss takes its own out, so any that are left over are an error."""

    def __init__(self, owner: str, parameters: dict[str, Any]) -> None:
        self.unused = {name: value for name, value in parameters.items() if value is not None}
        self._owner = owner
        self._accepted: list[str] = []  # every name asked for so far, to list in an error

    def take(self, name: str, default: Any = None) -> Any:
        self._accepted.append(name)
        return self.unused.pop(name, default)

    def build(self, dataclass: type[T], prefix: str = "", **arguments: Any) -> T:
        """Call a dataclass with `arguments`, and with the parameter `prefix + name` for each of its other fields."""
        for field in dataclasses.fields(dataclass):  # type: ignore[arg-type]
            if field.name not in arguments:
                value = self.take(prefix + field.name, field.default)
                require(value is not dataclasses.MISSING, f"{self._owner} needs {field.name}")
                arguments[field.name] = value
        return dataclass(**arguments)

    def build_nested(self, dataclass: type[T], name: str) -> T | None:
        """Call a dataclass with the dict in the parameter `name`, if that was given."""
        values = self.take(name)
        if values is None:
            return None
        nested = _Parameters(name, values)
        built = nested.build(dataclass)
        nested.require_all_used()
        return built

    def require_all_used(self) -> None:
        accepted = ", ".join(dict.fromkeys(self._accepted)) or "no parameter"
        require(not self.unused, f"{', '.join(self.unused)} does not apply to {self._owner}, which takes {accepted}")


def _build_surrogate(objective: str, given: _Parameters) -> Surrogate:
    if objective in ("ppo", "gspo") and "dual_clip" not in given.unused:
        given.take("dual_clip")  # so that an error lists it
        return given.build(_SURROGATES[objective], dual_clip=given.take("ratio_cap"))  # another name for dual_clip
    if objective in _SURROGATES:
        return given.build(_SURROGATES[objective])
    source: KL | Divergence
    if objective == "distill_sampled":
        source = given.build(KL, prefix="kl_")
    else:
        source = given.build(Divergence, kind=given.take("divergence", "reverse_kl"))
    as_advantage = _build_surrogate("ppo", given) if given.take("as_advantage") else None
    return given.build(Distill, source=source, as_advantage=as_advantage)


def _build_policy_loss(surrogate: Surrogate, aggregation: Aggregation, given: _Parameters) -> PolicyLoss:
    has_kl_options = any(name.startswith("kl_") and name != "kl_coef" for name in given.unused)
    kl = given.build(KL, prefix="kl_")
    entropy_aggregation = given.take("entropy_aggregation")
    if entropy_aggregation == aggregation.mode:
        entropy_aggregation = aggregation  # which also carries the mode's constants
    elif isinstance(entropy_aggregation, str):
        entropy_aggregation = Aggregation(entropy_aggregation)
    return given.build(
        PolicyLoss,
        surrogate=surrogate,
        aggregation=aggregation,
        correction=given.build_nested(Correction, "correction"),
        reject=given.build_nested(Reject, "reject"),
        kl=kl if has_kl_options else None,
        entropy_aggregation=entropy_aggregation,
    )

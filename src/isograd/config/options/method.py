"""Declare what the options of all training methods share: the loss, and the defaults that follow from it."""

import math
from typing import Any, ClassVar

from typing_extensions import override

from isograd.config.base import Options
from isograd.config.options.objectives import (
    LOSS_DEFAULTS,
    LossOptions,
)
from isograd.config.options.training import TrainConfig

_SEQUENCE_OBJECTIVES = ("gspo", "sapo", "gmpo", "kto")


class MethodConfig(LossOptions, TrainConfig):
    """Holds the options of every training method, and answers the training loop's questions about them."""

    method: ClassVar[str]  # the command's name
    default_objective: ClassVar[str]  # the loss, by its name in `losses.named`
    default_lr: ClassVar[tuple[float, float]] = (1e-6, 1e-5)  # for training all weights, and for training an adapter

    @property
    def objective_name(self) -> str:
        """Return the name of the loss in effect, unless --loss replaces it."""
        return getattr(self, "objective", None) or self.default_objective

    @property
    def batches_per_round(self) -> int:
        """Return how many batches are collected together, as one round, before any is trained on."""
        return 1

    @property
    def passes_per_round(self) -> int:
        """Return how many steps are taken on each batch of a round."""
        return 1

    @property
    def steps_behind(self) -> int:
        """Return how many steps old the weights are that sample a round's batches."""
        return 0

    @property
    def versions_kept(self) -> int:
        """Return the most copies of the trained weights that sampling from old weights needs."""
        rounds_behind = math.ceil(self.steps_behind / (self.batches_per_round * self.passes_per_round))
        return rounds_behind + 1 if rounds_behind else 0

    @property
    def ratio_is_one(self) -> bool:
        """Return whether the policy ratio is 1, so that no old log-probabilities are needed."""
        return False

    @property
    def longest_reply(self) -> int | None:
        """Return the most tokens that the model may write for one record, or None if only max_length limits them."""
        return None

    @property
    def spare_batches(self) -> int:
        """Return how many extra batches a step may draw, to replace records that turn out to give no gradient."""
        return 0

    def loss_parameters(self) -> dict[str, Any]:
        """Return the keywords of `losses.named` that the user set."""
        return {}

    def loss_defaults(self) -> dict[str, Any]:
        """Return the default that the loss uses for each of its options."""
        clip = 0.4 if self.objective_name == "gmpo" else 0.2
        defaults = LOSS_DEFAULTS | {"objective": self.default_objective, "clip_low": clip, "clip_high": clip}
        defaults["entropy_aggregation"] = self.aggregation
        defaults["correction_keep_level"] = getattr(self, "correction", None)
        defaults["lam_returns"] = getattr(self, "lam", None)
        return defaults

    def all_defaults(self) -> dict[str, Any]:
        """Return the real default of each of this command's options, whether or not it applies to this run."""
        of_the_loss = {} if self.loss else self.resolved().loss_defaults()
        defaults = of_the_loss | self.defaults()
        return {name: value for name, value in defaults.items() if name in type(self).model_fields}

    @override
    def defaults(self) -> dict[str, Any]:
        for_all_weights, for_an_adapter = self.default_lr
        defaults = super().defaults() | {"lr": for_an_adapter if self.lora_rank else for_all_weights}
        if self.loss:
            return defaults
        aggregation = "token_mean"
        if self.objective_name in ("dpo", "bradley_terry"):
            aggregation = "pair_mean"
        elif self.objective_name in _SEQUENCE_OBJECTIVES:
            aggregation = "seq_mean_token_mean"
        return defaults | {"aggregation": aggregation}


class ReferenceOptions(Options):
    """Names a reference model, for the methods that can keep the policy close to one."""

    reference: str | None = None
    """The reference model of DPO, KTO or a KL term. Default: --model, as it was before the run."""


def with_value_lr(defaults: dict[str, Any], lr: float | None) -> dict[str, Any]:
    """Add the default learning rate of a value head, which follows from that of the model."""
    return defaults | {"value_lr": 10 * (defaults["lr"] if lr is None else lr)}

"""Define the loss that trains a critic."""

from dataclasses import dataclass, field

import torch

from isograd.core.aggregation import Aggregation
from isograd.core.metrics import Mean
from isograd.core.terms import Term
from isograd.core.tokens import Tokens
from isograd.losses.base import Loss, NamedEntries, check_positive


@dataclass(frozen=True)
class ValueLoss(Loss):
    """Trains a critic, as in PPO (Schulman et al., 2017, arXiv:1707.06347). A token's loss is value_coef * (V -
    returns)^2 / 2, where V is the value head's output and `returns` is an input.

    aggregation: how the tokens' losses are averaged. The default is the token mean.
    value_clip: use the larger of that error and the error of V clamped to within this distance of the input
        `old_values`. The paper has no such clip: it comes from OpenAI's Baselines, and verl has it too.
    """

    aggregation: Aggregation = field(default_factory=Aggregation)
    value_coef: float = 1.0
    value_clip: float | None = None

    def __post_init__(self) -> None:
        check_positive(self, "value_clip")

    def __call__(self, tokens: Tokens) -> NamedEntries:
        """Return the term `value_loss` and, with `value_clip`, the metric `value_clip_frac`."""
        values, returns = tokens["values"], tokens["returns"]
        error = (values - returns).square()
        named: NamedEntries = {}
        if self.value_clip is not None:
            old = tokens["old_values"]
            clipped_values = values.clamp(old - self.value_clip, old + self.value_clip)
            clipped_error = (clipped_values - returns).square()
            named["value_clip_frac"] = Mean(clipped_error > error, tokens)
            error = torch.maximum(error, clipped_error)
        return {"value_loss": Term(error / 2, tokens, self.aggregation, self.value_coef), **named}

    @property
    def local(self) -> bool:
        """Return True, since each token's gradient depends on its own value alone."""
        return True

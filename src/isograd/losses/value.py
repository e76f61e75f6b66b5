"""The critic's loss."""

from dataclasses import dataclass, field

import torch

from isograd.core.aggregation import Aggregation
from isograd.core.metrics import Mean
from isograd.core.terms import Term
from isograd.core.tokens import Tokens
from isograd.losses.base import Loss, Named, check_positive


@dataclass(frozen=True)
class ValueLoss(Loss):
    """Half the squared error of `values` against `returns`, with PPO's clip round `old_values` if asked."""

    aggregation: Aggregation = field(default_factory=Aggregation)
    value_coef: float = 1.0
    value_clip: float | None = None

    def __post_init__(self) -> None:
        check_positive(self, "value_clip")

    def __call__(self, tokens: Tokens) -> Named:
        values, returns = tokens["values"], tokens["returns"]
        error = (values - returns).square()
        named: Named = {}
        if self.value_clip is not None:
            old = tokens["old_values"]
            clipped = (values.clamp(old - self.value_clip, old + self.value_clip) - returns).square()
            named["value_clip_frac"] = Mean(clipped > error, tokens)
            error = torch.maximum(error, clipped)
        return {"value_loss": Term(error / 2, tokens, self.aggregation, self.value_coef), **named}

    @property
    def local(self) -> bool:
        return True

"""Define the `Loss` base class, and the checks and clamps that the losses share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from isograd.core.errors import require
from isograd.core.metrics import Metric
from isograd.core.terms import Entries, Term, split_terms_and_metrics
from isograd.core.tokens import Tokens

LossFunction = Callable[[Tokens], Entries]
NamedEntries = dict[str, Term | Metric]
Bounds = tuple[float | None, float | None]

_LARGEST_METRIC = 1e150  # its square fits in float64


class Loss:
    """Maps whole examples to unreduced terms and metrics. This is the base class of the built-in losses, but any plain
    function of `Tokens` works as a loss too. Losses can be added: `PolicyLoss(...) + ValueLoss(...)`.
    """

    def __call__(self, tokens: Tokens) -> Entries:
        """Return the unreduced terms and the metrics of these whole examples."""
        raise NotImplementedError

    def __add__(self, other: LossFunction) -> "Loss":
        return _SumOfLosses(self, as_loss(other))

    @property
    def local(self) -> bool:
        """Return whether each token's gradient depends only on that token's outputs.

        If so, the fused head takes its gradient during the forward pass. A wrong answer costs only time.
        """
        return False

    @property
    def divergence(self) -> Callable[[Tensor, Tensor], Tensor] | None:
        """Return the function of (student logits, teacher logits) that computes this loss's `divergences`, if any."""
        return None

    def ignores(self, inputs: Mapping[str, Tensor]) -> bool:
        """Return whether a sequence with these inputs may skip the model, because no term or metric depends on it."""
        return False


def as_loss(function: LossFunction) -> Loss:
    """Wrap a plain function of `Tokens` as a `Loss`."""
    return function if isinstance(function, Loss) else _FunctionLoss(function)


@dataclass(frozen=True)
class _FunctionLoss(Loss):
    function: LossFunction

    def __call__(self, tokens: Tokens) -> Entries:
        return self.function(tokens)


@dataclass(frozen=True)
class _SumOfLosses(Loss):
    first: Loss
    second: Loss

    def __call__(self, tokens: Tokens) -> NamedEntries:
        named: NamedEntries = {}
        for loss in (self.first, self.second):
            terms, metrics = split_terms_and_metrics(loss(tokens))
            for name, entry in (terms | metrics).items():
                if name == "loss":  # that name now belongs to the sum of both
                    name = "main_loss"
                require(name not in named, f"both of the added losses report {name!r}")
                named[name] = entry
        return named

    @property
    def local(self) -> bool:
        return self.first.local and self.second.local

    @property
    def divergence(self) -> Callable[[Tensor, Tensor], Tensor] | None:
        first, second = self.first.divergence, self.second.divergence
        require(not (first and second) or first == second, "one step can use only one teacher divergence")
        return first or second

    def ignores(self, inputs: Mapping[str, Tensor]) -> bool:
        return self.first.ignores(inputs) and self.second.ignores(inputs)


def check_bounds(name: str, bounds: Bounds | None) -> None:
    """Raise `InputError` unless `bounds` is None or an ordered pair, in which None means no bound."""
    if bounds is not None:
        require(len(bounds) == 2, f"{name} needs two bounds, [low, high]; either may be null")
        low, high = bounds
        require(low is None or high is None or low <= high, f"{name}: the low bound is above the high one")


def check_positive(owner: object, *names: str) -> None:
    """Raise `InputError` unless each of these attributes of `owner` is None or positive."""
    for name in names:
        value = getattr(owner, name)
        require(value is None or value > 0, f"{name} must be positive, not {value}")


def clamp(values: Tensor, bounds: Bounds | None) -> Tensor:
    """Clamp the values to [low, high], where None means no bound."""
    low, high = bounds or (None, None)
    return values if low is None and high is None else values.clamp(low, high)


def clamp_abs(values: Tensor, limit: float | None) -> Tensor:
    """Clamp to [-limit, limit], unless the limit is None."""
    return values if limit is None else values.clamp(-limit, limit)


def saturate(values: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Prepare values for a metric: detach them, cast them to `dtype`, and clamp them so that their sums stay finite."""
    dtype = dtype or values.dtype
    limit = min(torch.finfo(dtype).max, _LARGEST_METRIC)
    return values.detach().clamp(-limit, limit).to(dtype)


def within(values: Tensor, bounds: Bounds | None) -> Tensor:
    """Return a mask of the values that lie in [low, high], where None means no bound. NaN never does."""
    return clamp(values, bounds) == values

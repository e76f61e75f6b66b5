"""Define metrics that carry their own merge rule. They stay on the device until the step is settled."""

import copy
import math
import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor
from typing_extensions import override

from isograd.core.aggregation import quotient
from isograd.core.errors import InputError, require
from isograd.core.tokens import Tokens, check_shape


class Metric(ABC):
    """Holds a logged quantity as a float64 vector, `state`, which `merge` combines with another micro-batch's."""

    state: Tensor

    def merge(self, other: "Metric") -> Self:
        """Return this metric over the tokens of both micro-batches."""
        require(type(other) is type(self), "a metric must have the same merge rule in every micro-batch")
        merged = copy.copy(self)
        merged.state = self._combine(self.state, other.state)
        return merged

    def on_cpu(self) -> Self:
        """Return a copy that can be sent to another rank."""
        moved = copy.copy(self)
        moved.state = self.state.cpu()
        return moved

    def _combine(self, ours: Tensor, theirs: Tensor) -> Tensor:
        return ours + theirs

    @abstractmethod
    def read(self, state: list[float]) -> float | None:
        """Return the metric's value from its state on the host, or None if it has seen no token."""


class Mean(Metric):
    """Logs the mean of per-token values over the whole batch, however that is cut.

    Over `Tokens` it is the token average, under their sequence weights. For any other population,
    such as pairs, `over` holds one weight for each value.
    """

    def __init__(self, values: Tensor, over: Tokens | Tensor) -> None:
        weights = over.spread(over.seq_weights) if isinstance(over, Tokens) else over.detach().double()
        # The statistic that a term is `given` may have a vector for each member.
        has_vectors = isinstance(values, Tensor) and values.ndim == 2
        check_shape("Mean", values[:, 0] if has_vectors else values, len(weights), "member of the population")
        weights = weights.to(values.device)
        self._shape = values.shape[1:]
        self.dropped_gradient = values.requires_grad
        # Select before multiplying: a member of weight 0 may hold inf or NaN.
        counted = weights[:, None] != 0 if has_vectors else weights != 0
        count = weights.sum()
        total = weights @ torch.where(counted, values.detach().double(), 0)
        self.state = torch.cat([count[None], total.flatten()])

    def mean(self) -> Tensor:
        """Return the mean so far, as a tensor on the device."""
        return quotient(self.state[1:], self.state[0]).view(self._shape)

    def read(self, state: list[float]) -> float:
        """Return the mean, or 0 over an empty population."""
        require(len(state) == 2, "a logged Mean needs one number for each member, not a vector")
        count, total = state
        return total / count if count else 0.0


class Sum(Metric):
    """Logs the sum of per-token values over the whole batch, under their sequence weights."""

    def __init__(self, values: Tensor, over: Tokens) -> None:
        check_shape("Sum", values, len(over.seq_index))
        self.state = Mean(values, over).state[1:]

    @override
    def read(self, state: list[float]) -> float:
        return state[0]


class Max(Metric):
    """Logs the largest value among the scored tokens. The metric is absent if there are none."""

    _sign = 1

    def __init__(self, values: Tensor, over: Tokens) -> None:
        check_shape(type(self).__name__, values, len(over.seq_index))
        counted = over.spread(over.seq_weights > 0).to(values.device)
        candidates = torch.where(counted, self._sign * values.detach(), -math.inf).double()
        floor = candidates.new_full((1,), -math.inf)  # amax needs at least one value
        self.state = torch.cat([candidates, floor]).amax(0, keepdim=True)

    def _combine(self, ours: Tensor, theirs: Tensor) -> Tensor:
        return torch.maximum(ours, theirs)

    @override
    def read(self, state: list[float]) -> float | None:
        return None if state[0] == -math.inf else self._sign * state[0]


class Min(Max):
    """Logs the smallest value among the scored tokens. The metric is absent if there are none."""

    _sign = -1


class Derived(Metric):
    """Logs a function of means and sums, which is applied after they have been merged over the whole batch."""

    def __init__(self, function: Callable[..., float], *parts: Mean | Sum) -> None:
        require(all(isinstance(part, Mean | Sum) for part in parts), "Derived combines Mean and Sum metrics")
        self._function, self._parts = function, parts
        self.state = torch.cat([part.state for part in parts])

    def on_cpu(self) -> Self:
        """Return a copy that can be sent to another rank. The function must be one that pickle can store."""
        moved = super().on_cpu()
        moved._parts = tuple(part.on_cpu() for part in self._parts)
        try:
            pickle.dumps(self._function)
        except (pickle.PicklingError, AttributeError):
            raise InputError(
                "to travel between ranks, a Derived metric needs a function defined at the top of a module"
            ) from None
        return moved

    @override
    def read(self, state: list[float]) -> float:
        numbers = iter(state)
        arguments = [part.read([next(numbers) for _ in part.state]) for part in self._parts]
        return self._function(*arguments)

"""Keep the counts, sums and metrics of a step in a form that adds up over micro-batches and ranks."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor

from isograd.core.aggregation import Denominator, global_count, local_count, quotient
from isograd.core.errors import require
from isograd.core.metrics import Metric
from isograd.core.tagged import TaggedSums, tagged_losses
from isograd.core.terms import Term
from isograd.core.tokens import Tokens


@dataclass
class StepTotals:
    """Holds the totals of one or more micro-batches. Nothing is divided before `read`.

    counts: for each denominator, its count by group id, or under the single key 0.
    sums: the numerator of each (term name, denominator). Those named "loss" add up all terms, with coefficients.
    tagged: the sums behind the loss of each tag.
    tokens: the number of scored tokens.
    """

    counts: dict[Denominator, dict[int, Tensor]] = field(default_factory=dict)
    sums: dict[tuple[str, Denominator], Tensor] = field(default_factory=dict)
    metrics: dict[str, Metric] = field(default_factory=dict)
    tagged: TaggedSums = field(default_factory=dict)
    tokens: Tensor = field(default_factory=lambda: torch.zeros((), dtype=torch.long))

    @classmethod
    def of(cls, terms: dict[str, Term], numerators: dict[str, Tensor], metrics: dict[str, Metric]) -> Self:
        """Return the totals of one micro-batch. Terms with the same denominator count it once."""
        totals = cls(metrics=metrics)
        for denominator, tokens in _tokens_by_denominator(terms).items():
            totals.counts[denominator] = local_count(denominator.unit, tokens)
        if terms:
            totals.tokens = next(iter(terms.values())).over.scored
        for name, numerator in numerators.items():
            term = terms[name]
            _add_to(totals.sums, ("loss", term.denominator), term.coef * numerator.detach())
            if name != "loss":
                totals.sums[name, term.denominator] = numerator.detach()
        return totals

    @classmethod
    def sum(cls, parts: Sequence["StepTotals"]) -> Self:
        """Add up `parts`, in the order given."""
        totals = cls()
        for part in parts:
            totals.add(part)
        return totals

    def add(self, other: "StepTotals") -> None:
        """Add `other` to these totals, in place."""
        for denominator, counts in other.counts.items():
            own_counts = self.counts.setdefault(denominator, {})
            for group, count in counts.items():
                _add_to(own_counts, group, count)
        for key, numerator in other.sums.items():
            _add_to(self.sums, key, numerator)
        for key, sums in other.tagged.items():
            _add_to(self.tagged, key, sums)
        for name, metric in other.metrics.items():
            self.metrics[name] = self.metrics[name].merge(metric) if name in self.metrics else metric
        self.tokens = self.tokens + other.tokens

    def on_cpu(self) -> "StepTotals":
        """Return a copy that can be sent to another rank."""
        return StepTotals(
            counts={denominator: _on_cpu(counts) for denominator, counts in self.counts.items()},
            sums=_on_cpu(self.sums),
            metrics={name: metric.on_cpu() for name, metric in self.metrics.items()},
            tagged=_on_cpu(self.tagged),
            tokens=self.tokens.cpu(),
        )

    def sort_key(self) -> bytes:
        """Return a key that gives an order of addition which does not depend on which rank had which micro-batch."""
        counts = [count for by_group in self.counts.values() for count in by_group.values()]
        numbers = self._with_metric_states([*counts, *self.sums.values()]).cpu().numpy().tobytes()
        return numbers + repr(tagged_losses(self.tagged)).encode()

    def count(self, denominator: Denominator) -> Tensor | float:
        """Return the value of a denominator. These totals must cover the whole step."""
        return global_count(denominator.unit, self.counts[denominator])

    def read(self, **extra: Tensor) -> dict[str, float]:
        """Return the divided sums, the `extra` scalars and the metrics, in one transfer, and then each tag's loss."""
        scalars = {"loss": torch.zeros((), dtype=torch.float64)}
        for (name, denominator), numerator in self.sums.items():
            _add_to(scalars, name, quotient(numerator, self.count(denominator)))
        scalars.update(extra, tokens=self.tokens)

        numbers = iter(self._with_metric_states(list(scalars.values())).tolist())
        result = {name: next(numbers) for name in scalars}
        result["tokens"] = int(result["tokens"])
        for name, metric in self.metrics.items():
            value = metric.read([next(numbers) for _ in metric.state])
            if value is not None:
                result[name] = value
        return result | tagged_losses(self.tagged)

    def _with_metric_states(self, scalars: list[Tensor]) -> Tensor:
        """Join the scalars, each metric's state and the token count into one float64 vector."""
        states = [metric.state for metric in self.metrics.values()]
        parts = [*scalars, *states, self.tokens]
        return torch.cat([part.to(self.tokens.device, torch.float64).flatten() for part in parts])


def _tokens_by_denominator(terms: dict[str, Term]) -> dict[Denominator, Tokens]:
    found: dict[Denominator, Tokens] = {}
    for term in terms.values():
        first = found.setdefault(term.denominator, term.over)
        require(
            term.denominator.unit == "nothing" or first.identity is term.over.identity,
            f"two terms run over different Tokens that are both named {first.name!r}: build the Tokens once, and "
            "give each where() a name of its own",
        )
    return found


def _add_to(sums: dict[Any, Tensor], key: object, amount: Tensor) -> None:
    sums[key] = sums[key] + amount if key in sums else amount


def _on_cpu(tensors: dict[Any, Tensor]) -> dict[Any, Tensor]:
    return {key: tensor.cpu() for key, tensor in tensors.items()}

"""Counts, sums and metrics of some pieces, in a form that adds up."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor

from isograd.core.aggregation import Denominator, count, quotient, total
from isograd.core.errors import require
from isograd.core.metrics import Metric
from isograd.core.terms import Term
from isograd.core.tokens import Tokens


@dataclass
class Books:
    counts: dict[Denominator, dict[int, Tensor]] = field(default_factory=dict)
    sums: dict[tuple[str, Denominator], Tensor] = field(default_factory=dict)
    metrics: dict[str, Metric] = field(default_factory=dict)
    tokens: Tensor = field(default_factory=lambda: torch.zeros((), dtype=torch.long))

    @classmethod
    def of(cls, terms: dict[str, Term], numerators: dict[str, Tensor], metrics: dict[str, Metric]) -> Self:
        """One piece. Terms with the same denominator count it once."""
        views: dict[Denominator, Tokens] = {}
        for term in terms.values():
            first = views.setdefault(term.denominator, term.over)
            require(
                term.denominator.unit == "nothing" or first.lengths is term.over.lengths,
                f"two terms run over different Tokens that are both named {first.name!r}: build the Tokens once, and "
                "give each where() a name of its own",
            )
        books = cls({key: count(key.unit, tokens) for key, tokens in views.items()}, metrics=metrics)
        if views:
            books.tokens = next(iter(views.values())).scored
        for name, numerator in numerators.items():
            _add(books.sums, ("loss", terms[name].denominator), terms[name].coef * numerator.detach())
            if name != "loss":
                books.sums[name, terms[name].denominator] = numerator.detach()
        return books

    @classmethod
    def total_of(cls, pages: Sequence["Books"]) -> Self:
        books = cls()
        for page in pages:
            books.add(page)
        return books

    def add(self, other: "Books") -> None:
        for key, parts in other.counts.items():
            own = self.counts.setdefault(key, {})
            for part, amount in parts.items():
                _add(own, part, amount)
        for entry, amount in other.sums.items():
            _add(self.sums, entry, amount)
        for name, metric in other.metrics.items():
            self.metrics[name] = self.metrics[name].merge(metric) if name in self.metrics else metric
        self.tokens = self.tokens + other.tokens

    def on_cpu(self) -> "Books":
        return Books(
            {key: {part: amount.cpu() for part, amount in parts.items()} for key, parts in self.counts.items()},
            {entry: amount.cpu() for entry, amount in self.sums.items()},
            {name: metric.on_cpu() for name, metric in self.metrics.items()},
            self.tokens.cpu(),
        )

    def fingerprint(self) -> bytes:
        """Sorting by this gives an order of addition that does not depend on which rank had which piece."""
        counts = [amount for parts in self.counts.values() for amount in parts.values()]
        return self._flat([*counts, *self.sums.values()]).cpu().numpy().tobytes()

    def total(self, key: Denominator) -> Tensor | float:
        return total(key.unit, self.counts[key])

    def read(self, **more: Tensor) -> dict[str, float]:
        """The divided sums and the metrics. They reach the host in one transfer."""
        values = {"loss": torch.zeros((), dtype=torch.float64)}
        for (name, key), numerator in self.sums.items():
            _add(values, name, quotient(numerator, self.total(key)))
        values |= more | {"tokens": self.tokens}
        numbers = iter(self._flat(list(values.values())).tolist())
        result = {name: next(numbers) for name in values}
        result["tokens"] = int(result["tokens"])
        for name, metric in self.metrics.items():
            if (value := metric.read([next(numbers) for _ in metric.state])) is not None:
                result[name] = value
        return result

    def _flat(self, values: list[Tensor]) -> Tensor:
        states = [*values, *(metric.state for metric in self.metrics.values()), self.tokens]
        return torch.cat([state.to(self.tokens.device, torch.float64).flatten() for state in states])


def _add(sums: dict[Any, Tensor], key: object, amount: Tensor) -> None:
    sums[key] = sums[key] + amount if key in sums else amount

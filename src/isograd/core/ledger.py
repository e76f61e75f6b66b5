"""The one place that divides."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from isograd.core.aggregation import Denominator, count, quotient, total, value_weights
from isograd.core.errors import InputError, require
from isograd.core.metrics import Mean, Metric
from isograd.core.terms import Entries, Term, sort_entries
from isograd.core.tokens import Tokens

Counts = dict[Denominator, dict[int, Tensor]]


class Ledger:
    """Adds up one optimiser step, piece by piece, and divides once.

        ledger = Ledger(model)
        for piece in pieces:
            ledger.backward(loss(piece))
        metrics = ledger.settle(max_grad_norm=1.0)

    Until `settle`, `.grad` holds raw sums. One buffer can be divided by one number only, so a step with
    several denominators, with groups, or with a whole-batch statistic must first pass all its pieces to
    `count`. Each term is then divided on its way in, and `settle` checks that the counts came true.
    """

    def __init__(self, parameters: nn.Module | Iterable[Tensor] = ()) -> None:
        parameters = parameters.parameters() if isinstance(parameters, nn.Module) else parameters
        self._parameters = [parameter for parameter in dict.fromkeys(parameters) if parameter.requires_grad]
        require(
            all(parameter.dtype.itemsize >= 4 for parameter in self._parameters),
            "16-bit gradients cannot be added up independently of the cut: keep the trainable weights in "
            "float32, and compute in bfloat16 under autocast",
        )
        ranks = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
        require(ranks == 1, "the ledger does not add up over ranks yet: run in one process")
        self._counted: Counts = {}
        self._statistics: dict[str, Mean] = {}
        self._seen: Counts = {}
        self._sums: dict[tuple[str, Denominator], Tensor] = {}
        self._metrics: dict[str, Metric] = {}
        self._tokens = torch.zeros((), dtype=torch.long)
        self._started = self._differentiated = self._settled = False

    def count(self, pieces: Iterable[Entries]) -> None:
        """Announce every piece. Needs no gradient, nor real model outputs unless the counts depend on them."""
        self._require_open()
        require(
            not self._started and not self._counted,
            "this step needs its whole batch counted before the first backward pass: a batch with several "
            "denominators, groups or a whole-batch statistic cannot arrive in several calls",
        )
        for entries in pieces:
            terms, _ = sort_entries(entries)
            _add_counts(self._counted, terms)
            for name, term in terms.items():
                if term.given is not None:
                    _merge(self._statistics, name, term.given)

    def backward(self, entries: Entries) -> None:
        """Add a piece's terms, counts and metrics to the step, and its gradient to `.grad`."""
        self._require_open()
        if not self._differentiated:
            require(self._parameters, "the ledger has no trainable parameter: create it as Ledger(model)")
            require(
                not any(parameter.grad.any() for parameter in self._parameters if parameter.grad is not None),
                "the parameters still hold a gradient, which this step would divide a second time: call "
                "optimizer.zero_grad() first, and use one ledger for all pieces of a step",
            )
        terms, metrics = sort_entries(entries)
        require(terms, "the loss returned no Term")
        numerators = self._numerators(terms)
        objective = self._objective(terms, numerators)
        empty = not any(len(term.over.seq_index) for term in terms.values())
        require(objective.requires_grad or empty, "no term of the loss carries a gradient")
        self._enter(terms, numerators, metrics)
        self._differentiated = True
        if objective.requires_grad:
            objective.backward()

    def record(self, entries: Entries) -> None:
        """Like `backward` without the gradient: for evaluation, or a piece whose gradient is known to be 0."""
        self._require_open()
        terms, metrics = sort_entries(entries)
        self._enter(terms, self._numerators(terms), metrics)

    def derivative(self, entries: Entries, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """What `backward` would send to these model outputs. Adds nothing to the step."""
        terms, _ = sort_entries(entries)
        objective = self._objective(terms, self._numerators(terms))
        if not objective.requires_grad:
            return [torch.zeros_like(output) for output in outputs]
        return torch.autograd.grad(objective, outputs, materialize_grads=True)

    def settle(self, max_grad_norm: float = 0.0) -> dict[str, float]:
        """Divide, then clip (0: never), and return the step's metrics. This uses the ledger up.

        A `grad_norm` that is not finite means that the optimiser must not step.
        """
        self._require_open()
        require(max_grad_norm >= 0, "max_grad_norm cannot be negative")
        self._settled = True
        if self._counted:
            self._check_counts()
        totals = {key: total(key.unit, counts) for key, counts in self._seen.items()}
        values: dict[str, Tensor] = {"loss": torch.zeros((), dtype=torch.float64)}
        for (name, key), numerator in self._sums.items():
            _add(values, name, quotient(numerator, totals[key]))
        if self._parameters:
            divisor = 1.0 if self._counted else next(iter(totals.values()), 1.0)
            values["grad_norm"] = self._divide_and_clip(divisor, max_grad_norm)
        return self._read(values | {"tokens": self._tokens})

    def _require_open(self) -> None:
        require(not self._settled, "this ledger has been settled: each step needs a new one")

    def _numerators(self, terms: dict[str, Term]) -> dict[str, Tensor]:
        if self._counted:
            missing = [name for name, term in terms.items() if term.denominator not in self._counted]
            require(not missing, f"no piece given to count() had the denominator of {', '.join(missing)}")
        elif reason := reason_to_count(terms, self._seen):
            raise InputError(f"{reason}, so pass all pieces to ledger.count() before the first backward()")
        numerators = {}
        for name, term in terms.items():
            values = term.values
            if callable(values):
                require(name in self._statistics, f"no piece given to count() had the term {name!r}")
                values = term.check(values(self._statistics[name].mean()))
            weights = value_weights(term.aggregation, term.over, self._counted.get(term.denominator, {}))
            numerators[name] = (weights * values).sum()
        return numerators

    def _objective(self, terms: dict[str, Term], numerators: dict[str, Tensor]) -> Tensor:
        objective = torch.zeros((), dtype=torch.float64)
        for name, term in terms.items():
            key = term.denominator
            divisor = total(key.unit, self._counted[key]) if self._counted else 1.0
            objective = objective + quotient(term.coef * numerators[name], divisor)
        return objective

    def _enter(self, terms: dict[str, Term], numerators: dict[str, Tensor], metrics: dict[str, Metric]) -> None:
        _add_counts(self._seen, terms)
        self._started = True
        for name, term in terms.items():
            numerator = numerators[name].detach()
            _add(self._sums, ("loss", term.denominator), term.coef * numerator)
            if name != "loss":
                _add(self._sums, (name, term.denominator), numerator)
        if terms:
            self._tokens = self._tokens + next(iter(terms.values())).over.scored
        for name, metric in metrics.items():
            _merge(self._metrics, name, metric)

    def _check_counts(self) -> None:
        for key, counted in self._counted.items():
            seen = self._seen.get(key, {})
            for part in counted.keys() | seen.keys():
                before, after = float(counted.get(part, 0)), float(seen.get(part, 0))
                require(
                    math.isclose(before, after, rel_tol=1e-12),
                    f"count() announced {before:g} for the denominator of {key}, but the step had {after:g}: "
                    "the gradient is wrong. Give count() and backward() the same batch, once each",
                )

    def _divide_and_clip(self, divisor: Tensor | float, max_grad_norm: float) -> Tensor:
        grads = [parameter.grad for parameter in self._parameters if parameter.grad is not None]
        if not grads:
            return torch.zeros(())
        # Row by row first: one float32 norm over a whole embedding matrix loses several digits.
        squares = [torch.linalg.vector_norm(grad, dim=-1).double().square().sum() for grad in grads]
        norm = quotient(torch.stack(squares).sum().sqrt(), divisor)
        clip = (max_grad_norm / norm).clamp(max=1) if max_grad_norm else torch.ones_like(norm)
        scale = quotient(clip, divisor)
        for grad in grads:
            grad.mul_(scale)
        return norm

    def _read(self, values: dict[str, Tensor]) -> dict[str, float]:
        """Everything reaches the host in one transfer."""
        states = [*values.values(), *(metric.state for metric in self._metrics.values())]
        flat = [state.to(self._tokens.device, torch.float64).flatten() for state in states]
        numbers = iter(torch.cat(flat).tolist())
        result = {name: next(numbers) for name in values}
        result["tokens"] = int(result["tokens"])
        for name, metric in self._metrics.items():
            if (value := metric.read([next(numbers) for _ in metric.state])) is not None:
                result[name] = value
        return result


def reason_to_count(terms: dict[str, Term], earlier: Iterable[Denominator] = ()) -> str | None:
    """Why one division at the end of the step would not do, if it would not."""
    keys = {*earlier, *(term.denominator for term in terms.values())}
    if len(keys) > 1:
        return f"the step divides by {' and by '.join(sorted(map(str, keys)))}"
    if any(key.unit == "groups" for key in keys):
        return "a group may span several pieces"
    if any(term.given is not None for term in terms.values()):
        return "a term is given a statistic of the whole batch"
    return None


def _add_counts(counts: Counts, terms: dict[str, Term]) -> None:
    views: dict[Denominator, Tokens] = {}
    for term in terms.values():
        first = views.setdefault(term.denominator, term.over)
        require(
            term.denominator.unit == "nothing" or first.lengths is term.over.lengths,
            f"two terms run over different Tokens that are both named {first.name!r}: build the Tokens "
            "once, and give each where() a name of its own",
        )
    for key, tokens in views.items():
        parts = counts.setdefault(key, {})
        for part, amount in count(key.unit, tokens).items():
            _add(parts, part, amount)


def _add(sums: dict[Any, Tensor], key: object, amount: Tensor) -> None:
    sums[key] = sums[key] + amount if key in sums else amount


def _merge(metrics: dict[str, Any], name: str, metric: Metric) -> None:
    metrics[name] = metrics[name].merge(metric) if name in metrics else metric

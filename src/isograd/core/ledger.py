"""The ledger is the one place where a step's sums are divided by its counts."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain

import torch
from torch import Tensor, nn

from isograd.core.aggregation import Denominator, quotient, value_weights
from isograd.core.errors import require
from isograd.core.gradients import FixedPointGradients, Gradients
from isograd.core.metrics import Mean, Metric
from isograd.core.ranks import Ranks
from isograd.core.tagged import tagged_sums
from isograd.core.terms import Entries, Term, split_terms_and_metrics
from isograd.core.totals import StepTotals


class Ledger:
    """Adds up the loss, gradient and metrics of one optimiser step over its micro-batches, and divides once.

        ledger = Ledger(model)
        for micro_batch in micro_batches:
            ledger.backward(loss(micro_batch))
        metrics = ledger.settle(max_grad_norm=1.0)

    Until `settle`, `.grad` holds raw sums. One buffer can be divided by one number only, so a step with several
    denominators, with groups, or with a whole-batch statistic must first pass all its micro-batches to `count`. Each
    term is then divided on its way in, and `settle` checks those counts against what arrived.

    Under torch.distributed, the step spans all ranks. Give the ledger the DDP or FSDP2 model, before its forward pass.
    Every rank calls `settle`, and `count` if any does, even if it has no micro-batch.

    bitwise: the same micro-batches give the same bits, in any order and on any number of ranks.
    scaler: for float16. `backward` scales the loss by it, and `settle` leaves the gradient scaled, for `scaler.step`.
    """

    def __init__(
        self,
        parameters: nn.Module | Iterable[Tensor] = (),
        *,
        ranks: Ranks | None = None,
        bitwise: bool = False,
        scaler: torch.amp.GradScaler | None = None,
    ) -> None:
        self._ranks = ranks or Ranks.world()
        self._bitwise = bitwise
        self._scaler = scaler if scaler is not None and scaler.is_enabled() else None
        require(
            not (bitwise and self._scaler), "bitwise does not cover a scaler, whose scale would overflow its integers"
        )
        gradients_class = FixedPointGradients if bitwise else Gradients
        self._gradients = gradients_class(parameters, self._ranks)
        self._counted: StepTotals | None = None  # the whole step's counts, if `count` was called
        self._per_micro_batch: list[StepTotals] = []
        self._denominators: set[Denominator] = set()
        self._ran_backward = False
        self._settled = False

    def count(self, micro_batches: Iterable[Entries]) -> None:
        """Count all micro-batches in advance. It needs no gradient, nor real model outputs unless a count does."""
        self._require_open()
        started = any(self._ranks.gather(bool(self._per_micro_batch)))
        require(
            not started and self._counted is None,
            "this step needs its whole batch counted before the first backward pass: a batch with several "
            "denominators, groups or a whole-batch statistic cannot arrive in several calls",
        )
        per_micro_batch: list[StepTotals] = []
        for entries in micro_batches:
            terms, _ = split_terms_and_metrics(entries)
            statistics: dict[str, Metric] = {name: term.given for name, term in terms.items() if term.given}
            self._accumulate(per_micro_batch, StepTotals.of(terms, numerators={}, metrics=statistics))
        self._counted, _ = self._sum_over_ranks(per_micro_batch, squared_norm=torch.zeros(()))

    def backward(self, entries: Entries) -> None:
        """Add a micro-batch's terms, counts and metrics to the step, and its gradient to `.grad`."""
        self._require_ready_for_backward()
        terms, metrics = split_terms_and_metrics(entries)
        objective = self._add_terms(terms, metrics)
        require(terms, "the loss returned no Term")
        has_tokens = any(len(term.over.seq_index) for term in terms.values())
        require(objective.requires_grad or not has_tokens, "no term of the loss carries a gradient")
        self._ran_backward = True
        if objective.requires_grad:
            scaled = self._scaler.scale(objective) if self._scaler else objective
            scaled.backward()
            self._gradients.after_backward()

    def record(self, entries: Entries) -> None:
        """Add a micro-batch without its gradient, as in evaluation or where the gradient is known to be 0."""
        terms, metrics = split_terms_and_metrics(entries)
        self._add_terms(terms, metrics)

    def output_grad(self, entries: Entries, outputs: Tensor) -> Tensor:
        """Return the gradient that `backward` would send to these model outputs, and add nothing to the step."""
        terms, _ = split_terms_and_metrics(entries)
        objective = self._objective(terms, _sums(self._weighted_values(terms)))
        if not objective.requires_grad:
            return torch.zeros_like(outputs)
        return torch.autograd.grad(objective, outputs, materialize_grads=True)[0]

    @contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """Leave the step as it was before this block if the block raises, even in the middle of `backward`.

        Within it, `.grad` holds the block's own gradient alone, and the earlier gradient takes memory beside it.
        """
        if not self._ran_backward:
            self._gradients.require_empty()
        copies = [StepTotals.sum([totals]) for totals in self._per_micro_batch]
        before = self._counted, copies, set(self._denominators), self._ran_backward
        try:
            with self._gradients.all_or_nothing():
                yield
        except BaseException:
            self._counted, self._per_micro_batch, self._denominators, self._ran_backward = before
            raise

    def settle(self, max_grad_norm: float = 0.0) -> dict[str, float]:
        """Sum over the ranks, divide, clip (0: never), and return the step's metrics. Each step needs a new ledger.

        A `grad_norm` that is not finite means that the optimiser must not step. `scaler.step` sees to that itself.
        """
        self._require_open()
        require(max_grad_norm >= 0, "max_grad_norm cannot be negative")
        self._settled = True
        self._gradients.sum_over_ranks()
        totals, squared_norm = self._sum_over_ranks(self._per_micro_batch, self._gradients.local_squared_norm())
        if self._counted is None:
            require(
                len(totals.counts) < 2, "the ranks divide by different things, so each must call ledger.count() first"
            )
        else:
            _check_counts(self._counted, totals)
        if not self._gradients.parameters:
            return totals.read()

        divisor = self._divisor(self._counted or totals)
        loss_scale = self._scaler.get_scale() if self._scaler else 1.0
        grad_norm = quotient(squared_norm.sqrt() / loss_scale, divisor)
        clip_factor = (max_grad_norm / grad_norm).clamp(max=1) if max_grad_norm else torch.ones_like(grad_norm)
        self._gradients.scale(quotient(clip_factor, divisor))
        return totals.read(grad_norm=grad_norm)

    def _require_open(self) -> None:
        require(not self._settled, "this ledger has been settled: each step needs a new one")

    def _require_ready_for_backward(self) -> None:
        if not self._ran_backward:
            self._require_open()
            require(self._gradients.parameters, "the ledger has no trainable parameter: create it as Ledger(model)")
            self._gradients.require_empty()

    def _divisor(self, totals: StepTotals) -> Tensor | float:
        """Return what `settle` divides `.grad` by: the largest of the denominators, so that sums keep their size."""
        counts = [totals.count(denominator) for denominator in totals.counts]
        return max(counts, default=1.0)

    def _add_terms(self, terms: dict[str, Term], metrics: dict[str, Metric]) -> Tensor:
        """Add one micro-batch to the step's totals, and return the scalar to differentiate."""
        self._require_open()
        weighted = self._weighted_values(terms)
        numerators = _sums(weighted)
        totals = StepTotals.of(terms, numerators, metrics)
        totals.tagged = tagged_sums(terms, weighted, self._counted.counts if self._counted else {})
        self._accumulate(self._per_micro_batch, totals)
        self._denominators |= {term.denominator for term in terms.values()}
        return self._objective(terms, numerators)

    def _weighted_values(self, terms: dict[str, Term]) -> dict[str, Tensor]:
        """Return each term's values in one micro-batch, multiplied by their weights."""
        self._require_counted_if_needed(terms)
        counted = self._counted or StepTotals()
        weighted = {}
        for name, term in terms.items():
            values = term.values
            if callable(values):
                statistic = counted.metrics[name]
                assert isinstance(statistic, Mean)
                values = values(statistic.mean().to(term.over.lengths.device))
                term.check(values)
            weights = value_weights(term.aggregation, term.over, counted.counts.get(term.denominator, {}))
            if not weights.requires_grad:
                values = torch.where(weights == 0, 0, values)  # 0 * inf would be NaN
            weighted[name] = weights * values
        return weighted

    def _require_counted_if_needed(self, terms: dict[str, Term]) -> None:
        if self._counted is None:
            reason = reason_to_count(terms, self._denominators)
            require(
                reason is None, f"{reason}, so pass all micro-batches to ledger.count() before the first backward()"
            )
            return
        for name, term in terms.items():
            has_count = term.denominator in self._counted.counts
            has_statistic = term.given is None or name in self._counted.metrics
            require(has_count and has_statistic, f"no micro-batch given to count() had a term like {name!r}")

    def _objective(self, terms: dict[str, Term], numerators: dict[str, Tensor]) -> Tensor:
        """Return one micro-batch's share of the step's loss, multiplied by the divisor that `settle` will apply."""
        objective = torch.zeros((), dtype=torch.float64)
        for name, term in terms.items():
            share = term.coef * numerators[name]
            if self._counted is not None:
                share = quotient(share * self._divisor(self._counted), self._counted.count(term.denominator))
            objective = objective + share
        return objective

    def _accumulate(self, per_micro_batch: list[StepTotals], totals: StepTotals) -> None:
        """Bitwise mode keeps micro-batches apart, to add them in a fixed order. Otherwise one running total will do."""
        if self._bitwise or not per_micro_batch:
            per_micro_batch.append(totals)
        else:
            per_micro_batch[0].add(totals)

    def _sum_over_ranks(self, per_micro_batch: list[StepTotals], squared_norm: Tensor) -> tuple[StepTotals, Tensor]:
        """Return the totals and the squared gradient norm of all ranks, exchanged in one collective."""
        if self._ranks.size > 1:
            own = [totals.on_cpu() for totals in per_micro_batch] if self._ranks.reports_examples else []
            totals_by_rank, norm_by_rank = zip(*self._ranks.gather((own, squared_norm.cpu())), strict=True)
            per_micro_batch = list(chain.from_iterable(totals_by_rank))
            squared_norm = torch.stack(norm_by_rank).sum()
        if self._bitwise:
            per_micro_batch = sorted(per_micro_batch, key=StepTotals.sort_key)
        return StepTotals.sum(per_micro_batch), squared_norm


def backward_outputs(ledger: Ledger, outputs: Sequence[Tensor], grads: Sequence[Tensor]) -> None:
    """Backpropagate what `Ledger.output_grad` gave for these model outputs. Their terms must be added apart.

    Only the engine can make sure of that, so this is no method of the public class.
    """
    ledger._require_ready_for_backward()
    ledger._ran_backward = True
    torch.stack([(output * grad).sum() for output, grad in zip(outputs, grads, strict=True)]).sum().backward()
    ledger._gradients.after_backward()


def loss_derivatives(entries: Entries, outputs: Tensor) -> Tensor:
    """Return the derivatives of a step's loss by these model outputs, given the entries of its whole batch."""
    ledger = Ledger(ranks=Ranks())
    with torch.no_grad():
        ledger.count([entries])
    assert ledger._counted is not None
    return quotient(ledger.output_grad(entries, outputs), ledger._divisor(ledger._counted))


def reason_to_count(terms: dict[str, Term], earlier: Iterable[Denominator] = ()) -> str | None:
    """Return why these terms need `Ledger.count` after `earlier` denominators, or None if they do not."""
    denominators = {*earlier, *(term.denominator for term in terms.values())}
    if len(denominators) > 1:
        return f"the step divides by {' and by '.join(sorted(map(str, denominators)))}"
    if any(denominator.unit == "groups" for denominator in denominators):
        return "a group may span several micro-batches"
    if any(term.given is not None for term in terms.values()):
        return "a term is given a statistic of the whole batch"
    return None


def _sums(weighted: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: values.sum() for name, values in weighted.items()}


def _check_counts(counted: StepTotals, seen: StepTotals) -> None:
    for denominator, announced in counted.counts.items():
        found = seen.counts.get(denominator, {})
        for group in announced.keys() | found.keys():
            expected = float(announced[group].sum()) if group in announced else 0
            actual = float(found[group].sum()) if group in found else 0
            require(
                math.isclose(expected, actual, rel_tol=1e-12),
                f"count() announced {expected:g} for the denominator of {denominator}, but the step had {actual:g}: "
                "the gradient is wrong. Give count() and backward() the same batch, once each",
            )

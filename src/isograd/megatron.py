"""Turn a loss's terms into the result of a Megatron-Core `loss_func`. `docs/library.md` shows how to use it."""

from typing import Any

import torch
from megatron.core import parallel_state
from torch import Tensor

from isograd.core.aggregation import local_count
from isograd.core.errors import require
from isograd.core.ledger import Ledger
from isograd.core.ranks import Ranks
from isograd.core.terms import Entries, Term, split_terms_and_metrics
from isograd.core.totals import StepTotals

__all__ = ["MegatronLedger"]


class MegatronLedger(Ledger):
    """Adds up one step's loss terms under Megatron-Core, which itself runs backward, sums the gradients and divides.

    Only one of Megatron's four ways to scale a loss ignores the cut: the sum of all results over the sum of all counts.
    Only the last pipeline stage sees a loss and needs a ledger. The others may have one, which has no metrics.
    """

    def __init__(self, config: Any) -> None:
        require(
            config.calculate_per_token_loss,
            "Megatron would average the means of micro-batches: set calculate_per_token_loss=True",
        )
        require(
            config.finalize_model_grads_func,
            "nothing would divide the gradients by the token count: set finalize_model_grads_func",
        )
        for name in ("moe_aux_loss_coeff", "moe_z_loss_coeff", "mtp_num_layers", "hybrid_context_parallel"):
            value = getattr(config, name, None)
            is_on = any(value) if isinstance(value, list) else bool(value)
            require(not is_on, f"{name} is scaled by Megatron itself, in a way that depends on the cut: switch it off")
        group = parallel_state.get_data_parallel_group(with_context_parallel=True)
        context = parallel_state.get_context_parallel_group()
        super().__init__(ranks=Ranks(group.rank(), group.size(), group, context.rank(), context.size(), context))
        self._is_pipelined = parallel_state.get_pipeline_model_parallel_world_size() > 1
        self._is_last_stage = parallel_state.is_pipeline_last_stage(ignore_virtual=True)

    def assemble(self, own: Tensor, places: Tensor, tokens: int) -> Tensor:
        """Gather per-token outputs under context parallelism, so that every rank applies the loss to whole examples.

        The micro-batch has `tokens` scored tokens, and `own` holds this rank's outputs, at the indices `places`.
        """
        return self._ranks.assemble(own, places, tokens)

    def result(self, entries: Entries) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """Record a micro-batch's terms, and return the (sum, count, {}) that Megatron's `loss_func` must return."""
        terms, metrics = split_terms_and_metrics(entries)
        require(terms, "the loss returned no Term")
        objective = self._add_terms(terms, metrics)
        # Megatron skips the backward pass of such a result, and then sends nothing to the stage before.
        require(
            objective.requires_grad or not (self._is_pipelined and torch.is_grad_enabled()),
            "no term of the loss carries a gradient, so the pipeline would hang. If the micro-batch has no scored "
            "token, give the loss an empty slice of the model's output",
        )
        first = next(iter(terms.values()))
        count = _integer_count(first) if self._counted is None else first.over.scored.int()
        if not self._ranks.reports_examples:
            count = torch.zeros_like(count)
        return objective, count, {}

    def settle(self, max_grad_norm: float = 0.0) -> dict[str, float]:
        """Return the metrics of all data and context ranks after the schedule, or {} before the last pipeline stage."""
        require(
            not max_grad_norm,
            "max_grad_norm would clip nothing, since Megatron holds the gradients: set its optimiser's clip_grad",
        )
        if self._is_last_stage:
            return super().settle(max_grad_norm)
        self._require_open()
        self._settled = True
        return {}

    def _divisor(self, totals: StepTotals) -> Tensor | float:
        """Return what Megatron divides by after `count`, when each micro-batch reports its scored tokens."""
        return totals.tokens.clamp(min=1)


def _integer_count(term: Term) -> Tensor:
    """Return this micro-batch's share of the term's denominator, which Megatron needs as an integer."""
    counts = local_count(term.denominator.unit, term.over)
    require(
        counts and counts[0] == counts[0].round(),
        "Megatron divides by a sum of integers, which this loss's denominator is not: pass all micro-batches "
        "to count() first",
    )
    return counts[0].int()

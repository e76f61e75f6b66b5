"""Cut a batch into this rank's micro-batches, and run them one at a time."""

from collections.abc import Sequence
from dataclasses import dataclass

from isograd.core.ranks import Ranks
from isograd.core.tokens import Tokens
from isograd.engine.memory.budget import Budget, MicroBatchSize
from isograd.engine.scoring import Outputs, Scorer, TokensGradFn
from isograd.sequences.example import Unit, examples_of
from isograd.sequences.packing import (
    BITWISE_BUDGET,
    STRETCH,
    MicroBatch,
    assign_fixed_micro_batches,
    assign_micro_batches,
    computed_tokens,
)


@dataclass(frozen=True)
class MicroBatcher:
    """Cuts by the budget as it is at the time of each call. Units are named by their indices in the batch."""

    scorer: Scorer
    budget: Budget
    ranks: Ranks
    bitwise: bool

    def split_off_too_large(self, units: Sequence[Unit], chosen: Sequence[int]) -> tuple[list[int], list[int]]:
        """Divide the `chosen` units into those that run whole, and episodes that must span several micro-batches."""
        whole: list[int] = []
        too_large: list[int] = []
        for index in chosen:
            ids = self.scorer.ids_to_run(units[index])
            has_branches = len(ids) > len(units[index])
            if not self.scorer.packs:
                limit = 0
            elif self.bitwise:  # the limit must depend on the batch alone
                limit = max(BITWISE_BUDGET, STRETCH * max(map(len, ids)))
            else:
                limit = max(self.budget.tokens, self.budget.stretch_limit) * self.ranks.context_size
            if has_branches and computed_tokens([ids], self.scorer.share_prefixes) > limit:
                too_large.append(index)
            else:
                whole.append(index)
        return whole, too_large

    def cut(self, units: Sequence[Unit], chosen: Sequence[int]) -> list[MicroBatch]:
        """Return this rank's micro-batches of the `chosen` units. An empty one stands for a dummy pass."""
        scorer, ranks = self.scorer, self.ranks
        ids = [scorer.ids_to_run(units[index]) for index in chosen]
        # A model that cannot pack gains nothing from larger micro-batches, so each unit gets one of its own.
        if self.bitwise:
            groups = [units[index][0].group if scorer.packs else None for index in chosen]
            per_rank = assign_fixed_micro_batches(ids, groups, scorer.share_prefixes, ranks.data_size)
        else:
            budget = self.budget.tokens * ranks.context_size if scorer.packs else 0
            stretch_limit = self.budget.stretch_limit * ranks.context_size if scorer.packs else 0
            per_rank = assign_micro_batches(ids, budget, scorer.share_prefixes, ranks.data_size, stretch_limit)
        own = [[chosen[index] for index in micro_batch] for micro_batch in per_rank[ranks.data_rank]]

        # Where a pass has collectives, all ranks vote before each (see `Lockstep`), and need equally many passes.
        if any(model.sharded for model in scorer.models) or ranks.context_size > 1:
            most = max(len(micro_batches) for micro_batches in per_rank)
            own += [[] for _ in range(most - len(own))]
        return own

    def run(
        self, units: Sequence[Unit], micro_batch: MicroBatch, output_grad_fn: TokensGradFn | None = None
    ) -> tuple[Tokens, list[Outputs]]:
        """Run the model on one micro-batch, and return what `Scorer.run` returns."""
        selected = [units[index] for index in micro_batch]
        if not selected:
            selected = [tuple(example.as_dummy() for example in units[0])]
        self.budget.running = self._size_of(selected)
        return self.scorer.run(selected, output_grad_fn)

    def _size_of(self, units: Sequence[Unit]) -> MicroBatchSize:
        share_prefixes = self.scorer.share_prefixes
        ids = [self.scorer.ids_to_run(unit) for unit in units]
        has_branches = sum(map(len, ids)) > len(examples_of(units))
        inseparable = [[sequence] for unit in ids for sequence in unit] if has_branches else ids
        longest = max(computed_tokens([unit], share_prefixes) for unit in inseparable)
        return MicroBatchSize(computed_tokens(ids, share_prefixes), len(inseparable), longest)

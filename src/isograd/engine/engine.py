"""`forward_backward` and `optim_step`: the two calls that every trainer and the server are made of."""

import math
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain

import torch
from torch import Tensor

from isograd.core.errors import InputError, located, require, require_known
from isograd.core.ledger import Ledger, reason_to_count
from isograd.core.ranks import Ranks
from isograd.core.terms import Entries, split_terms_and_metrics
from isograd.core.tokens import Tokens
from isograd.cpu.memory import trim_heap
from isograd.engine.memory.budget import Budget, MicroBatchSize
from isograd.engine.memory.retry import Redo
from isograd.engine.scoring import Outputs, Scorer, TokensGradFn
from isograd.engine.spanning import SpanningUnits
from isograd.head.options import SOFTMAX_OUTPUTS, HeadOptions
from isograd.losses.base import Loss, LossFunction, as_loss
from isograd.models.language_model import LanguageModel
from isograd.sequences.branches import longest_sequence
from isograd.sequences.example import Batch, Example, Unit, examples_of, units_of
from isograd.sequences.packing import (
    BITWISE_BUDGET,
    STRETCH,
    MicroBatch,
    assign_fixed_micro_batches,
    assign_micro_batches,
    computed_tokens,
)


class Engine:
    """Trains `model` with `optimizer`; without one, it only scores and evaluates.

    micro_batch_tokens, activation_checkpointing, share_prefixes and head_chunk_tokens change speed and memory, and
    nothing else. Left at None, the first two are chosen from the memory that is free. A call that runs out of memory
    anyway is cut smaller and redone, with a notice; with checkpointing too, unless that is False.
    bitwise: the same bits whatever micro_batch_tokens and the number of ranks, given the same thread count.
    On several ranks, each makes every call with the same, whole batch, and computes its share of it.
    """

    def __init__(
        self,
        model: LanguageModel,
        optimizer: torch.optim.Optimizer | None = None,
        *,
        micro_batch_tokens: int | None = None,
        activation_checkpointing: bool | None = None,
        share_prefixes: bool = True,
        head_chunk_tokens: int | None = None,
        bitwise: bool = False,
        ranks: Ranks | None = None,
    ) -> None:
        require(isinstance(model, LanguageModel), "wrap the model first: Engine(LanguageModel(model), ...)")
        require(micro_batch_tokens is None or micro_batch_tokens > 0, "micro_batch_tokens must be positive")
        require(head_chunk_tokens is None or head_chunk_tokens > 0, "head_chunk_tokens must be positive")
        self.model = model
        self.optimizer = optimizer
        self.share_prefixes = share_prefixes and model.abilities.packing
        self.head_chunk_tokens = head_chunk_tokens
        self.bitwise = bitwise
        self.ranks = ranks or model.ranks
        require(not bitwise or self.ranks.context_size == 1, "bitwise does not cover context parallelism")
        require(not bitwise or not any(model.compiled), "bitwise does not cover compile")
        model.fixed_kernels |= bitwise
        self.budget = Budget(model, self.ranks, micro_batch_tokens, activation_checkpointing, bitwise)
        self._redo = Redo(model, self.ranks, self.budget)
        self._ledger: Ledger | None = None  # of the step in progress
        self._failure: str | None = None  # why that step must be dropped
        self.is_mid_update = False  # stays true if the optimiser's update breaks off

    @property
    def micro_batch_tokens(self) -> int:
        """The budget in force, which a lack of memory lowers."""
        return self.budget.tokens

    @micro_batch_tokens.setter
    def micro_batch_tokens(self, tokens: int) -> None:
        self.budget.tokens = self.budget.given_tokens = tokens

    def forward_backward(
        self, batch: Batch, loss: LossFunction, *, temperature: float = 1.0, teacher: LanguageModel | None = None
    ) -> list[Outputs]:
        """Add a batch to the step. Any number of calls give the gradient of one call on all their examples.

        Returns each example's per-token outputs, such as `logprobs`; none for one that was skipped or that another
        rank had. If a call fails, so does the step: no update is ever made from part of a batch.
        """
        try:
            parameters = self._parameters()
            for cache in self.model.caches:
                cache.make_room()
            if self._ledger is None:
                self._ledger = self._new_ledger(self.model if self.model.sharded else parameters)
            with torch.enable_grad():
                return self._run(self._ledger, batch, as_loss(loss), temperature, teacher, train=True)
        except BaseException as error:
            self.fail_step(str(error) if isinstance(error, InputError) else repr(error))
            raise

    def fail_step(self, reason: str) -> None:
        """Mark the step as missing part of its batch. The next `optim_step` drops the gradient and raises."""
        self._failure = self._failure or reason

    def optim_step(self, max_grad_norm: float = 0.0) -> dict[str, float]:
        """Divide, clip (0: never) and update.

        A step whose gradient is not finite, or that has no scored token, changes nothing and reports `skipped`.
        """
        parameters = self._parameters()
        assert self.optimizer is not None
        ledger, failure = self._ledger, self._failure
        self._ledger = self._failure = None
        try:
            require(failure is None, f"this step is dropped, since one of its batches failed ({failure})")
            if ledger is None:
                raise InputError("optim_step has no gradient to apply: call forward_backward first")
            metrics = ledger.settle(max_grad_norm)
            is_empty = metrics["tokens"] == 0 and metrics["grad_norm"] == 0  # momentum alone would move the weights
            if is_empty or not math.isfinite(metrics["grad_norm"]):
                return metrics | {"skipped": 1}
            for parameter in parameters:
                # Skipping an example must not matter, but optimisers treat a missing gradient unlike a zero one.
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
            self.is_mid_update = True
            self.optimizer.step()
            self.is_mid_update = False
            return metrics
        finally:
            self.optimizer.zero_grad()

    @torch.no_grad()
    def evaluate(
        self,
        batch: Batch,
        loss: LossFunction,
        *,
        temperature: float = 1.0,
        teacher: LanguageModel | None = None,
    ) -> dict[str, float]:
        """The loss and metrics of a batch, apart from any step."""
        ledger = self._new_ledger()
        self._run(ledger, batch, as_loss(loss), temperature, teacher, train=False)
        return ledger.settle()

    @torch.no_grad()
    def forward(
        self, batch: Batch, outputs: Sequence[str] = ("logprobs",), *, temperature: float = 1.0
    ) -> list[dict[str, Tensor]]:
        """Per-token outputs on the CPU, for each example: `logprobs`, `logsumexp`, `entropies` or `values`."""
        known = SOFTMAX_OUTPUTS if self.model.value_head is None else (*SOFTMAX_OUTPUTS, "values")
        for name in outputs:
            require_known("output", name, known)
        names = tuple(name for name in SOFTMAX_OUTPUTS if name in outputs or name == "logprobs")
        options = replace(self._head_options(temperature), names=names)
        scorer = Scorer(self.model, options, self.share_prefixes)

        # With no loss, pairs need not stay together, and a sequence of weight 0 is scored like any other.
        examples = examples_of(self._checked_units(batch))
        units = [(replace(example, weight=1.0, group=None, inputs={}, watched=None),) for example in examples]
        with_targets = [index for index, example in enumerate(examples) if len(example.targets)]

        def score_own_share() -> dict[int, Outputs]:
            own_results = {}

            def keep(indices: Sequence[int], by_example: list[Outputs]) -> None:
                for index, result in zip(indices, by_example, strict=False):  # a dummy's result is dropped
                    own_results[index] = {name: result[name].cpu().clone() for name in outputs}

            to_run, too_large = self._split_off_too_large(scorer, units, with_targets)
            if too_large:
                keep(too_large, self._spanning(scorer, units, too_large).by_example())
            for micro_batch in self._micro_batches(scorer, units, to_run):
                keep(micro_batch, self._score(scorer, units, micro_batch)[1])
            return own_results

        with self.budget.unchanged_on_error():
            own_share = self._redo.until_it_fits(score_own_share)
        results: dict[int, Outputs] = {}
        for rank_results in self.ranks.gather(own_share):
            results.update(rank_results)
        empty = dict.fromkeys(outputs, torch.zeros(0, dtype=self.model.master_dtype))
        return [results.get(index, empty) for index in range(len(examples))]

    @torch.no_grad()
    def outputs(self, batch: Batch, loss: LossFunction, *, teacher: LanguageModel | None = None) -> list[Outputs]:
        """What `forward_backward` would return, with nothing added to the step."""
        return self._run(self._new_ledger(), batch, as_loss(loss), 1.0, teacher, train=False)

    def take_row_counts(self) -> tuple[int, int]:
        """On this rank, since the last call: the tokens trained on, and those computed after sharing prefixes."""
        tokens, computed = self.model.row_counts.tolist()
        self.model.row_counts[:] = 0
        return tokens, computed

    def _run(
        self, ledger: Ledger, batch: Batch, loss: Loss, temperature: float, teacher: LanguageModel | None, train: bool
    ) -> list[Outputs]:
        """Add a batch to the ledger, with its gradient if `train`."""
        units = self._checked_units(batch)
        if not units:
            return []
        with self.budget.unchanged_on_error():
            if train and self.optimizer is not None:
                longest = max(sum(map(longest_sequence, unit)) for unit in units)
                self.budget.plan_for(longest, self.optimizer)
            attempt = partial(self._add_units, ledger, units, loss, temperature, teacher, train)
            return self._redo.until_it_fits(attempt, ledger, teacher)

    def _add_units(
        self,
        ledger: Ledger,
        units: Sequence[Unit],
        loss: Loss,
        temperature: float,
        teacher: LanguageModel | None,
        train: bool,
    ) -> list[Outputs]:
        """One attempt at `_run`, with the budget as it is."""
        # A dry run without the model shows what the loss reads and divides by, and finds missing inputs.
        scorer = self._scorer(loss, temperature, teacher).with_all_outputs()
        placeholders = scorer.placeholders(units)
        dry_run = loss(placeholders)
        scorer = scorer.with_used_outputs(placeholders)

        # Skip examples of zero weight or advantage, but still count them, on the first rank.
        to_run, to_skip = _split_off_skippable(units, scorer, loss)
        skipped = [scorer.placeholders(to_skip)] if to_skip and self.ranks.rank == 0 else []
        # Episodes that no micro-batch can hold run ahead, on all ranks. The first rank takes their loss too.
        to_run, too_large = self._split_off_too_large(scorer, units, to_run)
        spanning = self._spanning(scorer, units, too_large) if too_large else None
        spanned = [spanning.tokens()] if spanning and self.ranks.rank == 0 else []
        micro_batches = self._micro_batches(scorer, units, to_run)

        scored_lazily = (self._score(scorer, units, micro_batch)[0] for micro_batch in micro_batches)
        self._count_if_needed(ledger, loss, dry_run, chain(skipped, spanned, scored_lazily))
        for tokens in skipped:
            ledger.record(loss(tokens))

        def output_grad_fn(tokens: Tokens, outputs: Tensor) -> Tensor:
            return ledger.output_grad(loss(tokens), outputs)

        add_to_step = ledger.backward if train else ledger.record
        unit_size = len(units[0])
        results: list[Outputs] = [{} for _ in examples_of(units)]

        def keep(indices: Sequence[int], by_example: list[Outputs]) -> None:
            places = [index * unit_size + side for index in indices for side in range(unit_size)]
            for place, result in zip(places, by_example, strict=False):  # a dummy's result is dropped
                results[place] = result

        if spanning and spanned:
            add_to_step(loss(spanned[0]))
            keep(too_large, spanning.by_example())
        if spanning and train:
            spanning.backward(ledger, output_grad_fn)
        for number, micro_batch in enumerate(micro_batches):
            if number > 0 and self.model.lean_activations:
                trim_heap()
            tokens, by_example = self._score(scorer, units, micro_batch, output_grad_fn if loss.local else None)
            add_to_step(loss(tokens))
            keep(micro_batch, by_example)
        return results

    def _split_off_too_large(
        self, scorer: Scorer, units: Sequence[Unit], chosen: Sequence[int]
    ) -> tuple[list[int], list[int]]:
        """Of the `chosen` units: those that run whole, and those whose branches must span micro-batches."""
        whole: list[int] = []
        too_large: list[int] = []
        for index in chosen:
            ids = scorer.ids_to_run(units[index])
            has_branches = len(ids) > len(units[index])
            if not scorer.packs:
                limit = 0
            elif self.bitwise:  # it must depend on the batch alone
                limit = max(BITWISE_BUDGET, STRETCH * max(map(len, ids)))
            else:
                limit = max(self.micro_batch_tokens, self.budget.stretch_limit) * self.ranks.context_size
            spans = has_branches and computed_tokens([ids], self.share_prefixes) > limit
            (too_large if spans else whole).append(index)
        return whole, too_large

    def _spanning(self, scorer: Scorer, units: Sequence[Unit], chosen: Sequence[int]) -> SpanningUnits:
        """The `chosen` units with their outputs, which costs a pass of the model."""
        selected = [units[index] for index in chosen]
        cut, score = partial(self._micro_batches, scorer), partial(self._score, scorer)
        return SpanningUnits(selected, scorer, self.ranks, cut, score)

    def _score(
        self, scorer: Scorer, units: Sequence[Unit], micro_batch: MicroBatch, output_grad_fn: TokensGradFn | None = None
    ) -> tuple[Tokens, list[Outputs]]:
        """Run one micro-batch. If memory runs out from here until the next, it is this one that is too large."""
        selected = _select(units, micro_batch)
        ids = [scorer.ids_to_run(unit) for unit in selected]
        has_branches = sum(map(len, ids)) > len(examples_of(selected))
        inseparable = [[sequence] for unit in ids for sequence in unit] if has_branches else ids
        longest = max(computed_tokens([unit], self.share_prefixes) for unit in inseparable)
        self._redo.micro_batch = MicroBatchSize(computed_tokens(ids, self.share_prefixes), len(inseparable), longest)
        return scorer.run(selected, output_grad_fn)

    def _count_if_needed(self, ledger: Ledger, loss: Loss, dry_run: Entries, scored: Iterator[Tokens]) -> None:
        """Count the batch in advance, if this loss needs that. Reading `scored` costs a pass of the model."""
        terms, _ = split_terms_and_metrics(dry_run)
        if not reason_to_count(terms):
            return
        # Statistics and masks may depend on the model. Plain counts do not.
        if any(term.given is not None or term.over.masked for term in terms.values()):
            with torch.no_grad():
                ledger.count(loss(tokens) for tokens in scored)
        else:
            ledger.count([dry_run] if self.ranks.rank == 0 else [])

    def _micro_batches(self, scorer: Scorer, units: Sequence[Unit], chosen: Sequence[int]) -> list[MicroBatch]:
        """This rank's micro-batches of the `chosen` units. An empty one stands for a dummy pass."""
        ids = [scorer.ids_to_run(units[index]) for index in chosen]
        data_rank = self.ranks.rank // self.ranks.context_size
        data_ranks = self.ranks.size // self.ranks.context_size
        # A model that cannot pack gains nothing from company, so every unit goes alone: no groups, no budget.
        if self.bitwise:
            groups = [units[index][0].group if scorer.packs else None for index in chosen]
            per_rank = assign_fixed_micro_batches(ids, groups, self.share_prefixes, data_ranks)
        else:
            budget = self.micro_batch_tokens * self.ranks.context_size if scorer.packs else 0
            stretch_limit = self.budget.stretch_limit * self.ranks.context_size if scorer.packs else 0
            per_rank = assign_micro_batches(ids, budget, self.share_prefixes, data_ranks, stretch_limit)
        own = [[chosen[index] for index in micro_batch] for micro_batch in per_rank[data_rank]]

        # Where a pass has collectives, all ranks vote before each (see `Lockstep`), and need equally many passes.
        is_sharded = self.model.sharded or (scorer.teacher is not None and scorer.teacher.sharded)
        if is_sharded or self.ranks.context_size > 1:
            most = max(len(micro_batches) for micro_batches in per_rank)
            own += [[] for _ in range(most - len(own))]
        return own

    def _checked_units(self, batch: Batch) -> list[Unit]:
        units = units_of(batch)
        for index, unit in enumerate(units):
            for example in unit:
                with located(f"example {index}"):
                    self.model.check(example)
        if self.ranks.size > 1:
            digest = zlib.crc32(b"".join(example.input_ids.tobytes() for example in examples_of(units)))
            digests, sharing = zip(*self.ranks.gather((digest, self.share_prefixes)), strict=True)
            require(len(set(digests)) == 1, "every rank must give the engine the same, whole batch")
            # Each rank works out its own share, and the shares are balanced by the tokens that are computed.
            require(len(set(sharing)) == 1, "share_prefixes, and whether the model packs, must agree on all ranks")
        return units

    def _scorer(self, loss: Loss, temperature: float, teacher: LanguageModel | None) -> Scorer:
        require(teacher or not loss.divergence, "this loss needs a teacher")
        options = replace(self._head_options(temperature), divergence=loss.divergence)
        return Scorer(self.model, options, self.share_prefixes, teacher)

    def _head_options(self, temperature: float) -> HeadOptions:
        chunk_tokens, dtype = self.head_chunk_tokens, self.model.dtype
        return HeadOptions(temperature=temperature, chunk_tokens=chunk_tokens, dtype=dtype, fixed_kernels=self.bitwise)

    def _new_ledger(self, parameters: LanguageModel | Sequence[Tensor] = ()) -> Ledger:
        return Ledger(parameters, ranks=self.ranks, bitwise=self.bitwise)

    def _parameters(self) -> list[Tensor]:
        if self.optimizer is None:
            raise InputError("this engine has no optimizer, so it cannot train")
        return [p for group in self.optimizer.param_groups for p in group["params"] if p.requires_grad]


def _split_off_skippable(units: Sequence[Unit], scorer: Scorer, loss: Loss) -> tuple[list[int], list[Unit]]:
    """The indices of the units that need the model, and the other units."""

    def needs_model(example: Example) -> bool:
        has_tokens = any(len(ids) for ids in scorer.ids_to_run((example,)))
        return example.weight != 0 and has_tokens and not loss.ignores(example.inputs)

    to_run, to_skip = [], []
    for index, unit in enumerate(units):
        if any(needs_model(example) for example in unit):
            to_run.append(index)
        else:
            to_skip.append(unit)
    return to_run, to_skip


def _select(units: Sequence[Unit], micro_batch: MicroBatch) -> list[Unit]:
    """A micro-batch's units, or a dummy unit for an empty one."""
    if micro_batch:
        return [units[index] for index in micro_batch]
    return [tuple(example.as_dummy() for example in units[0])]

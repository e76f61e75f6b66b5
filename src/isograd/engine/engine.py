"""Provide `forward_backward` and `optim_step`, the two calls that every trainer and the server are made of."""

import math
import zlib
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from isograd.core.errors import InputError, located, require, require_known
from isograd.core.ledger import Ledger, loss_derivatives
from isograd.core.ranks import Ranks
from isograd.engine.memory.budget import Budget
from isograd.engine.memory.retry import retry_on_out_of_memory
from isograd.engine.micro_batches import MicroBatcher
from isograd.engine.passes import add_to_ledger, compute_outputs
from isograd.engine.scoring import Outputs, Scorer
from isograd.head.options import SOFTMAX_OUTPUTS, HeadOptions
from isograd.losses.base import Loss, LossFunction, as_loss
from isograd.models.language_model import LanguageModel
from isograd.sequences.branches import longest_sequence
from isograd.sequences.example import Example, ExampleBatch, Unit, examples_of, units_of


class Engine:
    """Trains `model` with `optimizer` on batches of any size. Without an optimizer, it only scores and evaluates.

    micro_batch_tokens, activation_checkpointing, share_prefixes and head_chunk_tokens change speed and memory, and
    nothing else. Left at None, the first two are chosen from the memory that is free. A call that runs out of memory
    anyway is retried in smaller micro-batches, and then with checkpointing unless that is False. A notice says so.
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
        self._ledger: Ledger | None = None  # of the step in progress
        self._failure: str | None = None  # why that step must be dropped
        self.is_mid_update = False  # stays true if the optimiser's update breaks off

    @property
    def micro_batch_tokens(self) -> int:
        """Return the current size of a micro-batch in tokens, which is lowered when memory runs out."""
        return self.budget.tokens

    def forward_backward(
        self, batch: ExampleBatch, loss: LossFunction, *, temperature: float = 1.0, teacher: LanguageModel | None = None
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
        """Divide the gradient, clip it (0: never), update the weights, and return the step's metrics.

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
        batch: ExampleBatch,
        loss: LossFunction,
        *,
        temperature: float = 1.0,
        teacher: LanguageModel | None = None,
    ) -> dict[str, float]:
        """Return the loss and the metrics of a batch, without adding anything to the step."""
        ledger = self._new_ledger()
        self._run(ledger, batch, as_loss(loss), temperature, teacher, train=False)
        return ledger.settle()

    @torch.no_grad()
    def forward(
        self, batch: ExampleBatch, outputs: Sequence[str] = ("logprobs",), *, temperature: float = 1.0
    ) -> list[dict[str, Tensor]]:
        """Return each example's per-token `logprobs`, `logsumexp`, `entropies` or `values`, on the CPU."""
        known = SOFTMAX_OUTPUTS if self.model.value_head is None else (*SOFTMAX_OUTPUTS, "values")
        for name in outputs:
            require_known("output", name, (*known, "route_flips"))
        names = tuple(name for name in SOFTMAX_OUTPUTS if name in outputs or name == "logprobs")
        options = replace(self._head_options(temperature), names=names)
        scorer = Scorer(self.model, options, self.share_prefixes, replays_routes="route_flips" in outputs)
        return self._outputs_on_every_rank(examples_of(self._checked_units(batch)), outputs, scorer)

    def token_figures(
        self, batch: ExampleBatch, loss: LossFunction, *, temperature: float = 1.0, teacher: LanguageModel | None = None
    ) -> list[Outputs]:
        """Return each example's per-token outputs, and the `derivatives` by its `logprobs` of this batch's loss.

        It is a forward pass of its own, and adds nothing to the step.
        """
        units, loss = self._checked_units(batch), as_loss(loss)
        examples = examples_of(units)
        scorer = self._scorer(loss, temperature, teacher).with_all_outputs()
        outputs = self._outputs_on_every_rank(examples, scorer.output_names, replace(scorer, routing=False))
        joined = {name: torch.cat([own[name] for own in outputs]).to(self.model.device) for name in scorer.output_names}
        with torch.enable_grad():
            logprobs = joined["logprobs"].requires_grad_()
            derivatives = loss_derivatives(loss(scorer.placeholders(units).with_inputs(**joined)), logprobs)
        by_example = derivatives.cpu().split([len(example.targets) for example in examples])
        return [own | {"derivatives": values} for own, values in zip(outputs, by_example, strict=True)]

    @torch.no_grad()
    def _outputs_on_every_rank(
        self, examples: Sequence[Example], names: Sequence[str], scorer: Scorer
    ) -> list[Outputs]:
        # With no loss, pairs need not stay together, and a sequence of weight 0 is scored like any other.
        units = [(replace(example, weight=1.0, group=None, inputs={}, watched=None),) for example in examples]
        attempt = partial(compute_outputs, units, names, self._batcher(scorer))
        with self.budget.unchanged_on_error():
            own_share = retry_on_out_of_memory(attempt, self.budget, self.ranks, scorer.models)
        results: dict[int, Outputs] = {}
        for rank_results in self.ranks.gather(own_share):
            results.update(rank_results)
        empty = dict.fromkeys(names, torch.zeros(0, dtype=self.model.master_dtype))
        return [results.get(index, empty) for index in range(len(examples))]

    @torch.no_grad()
    def outputs(
        self, batch: ExampleBatch, loss: LossFunction, *, teacher: LanguageModel | None = None
    ) -> list[Outputs]:
        """Return what `forward_backward` would return, without adding anything to the step."""
        return self._run(self._new_ledger(), batch, as_loss(loss), 1.0, teacher, train=False)

    def take_token_counts(self) -> tuple[int, int]:
        """Return and reset this rank's counts: the tokens trained on, and those computed after sharing prefixes."""
        tokens, computed = self.model.row_counts.tolist()
        self.model.row_counts[:] = 0
        return tokens, computed

    def _run(
        self,
        ledger: Ledger,
        batch: ExampleBatch,
        loss: Loss,
        temperature: float,
        teacher: LanguageModel | None,
        train: bool,
    ) -> list[Outputs]:
        """Add a batch to the ledger, with its gradient if `train`."""
        units = self._checked_units(batch)
        if not units:
            return []
        with self.budget.unchanged_on_error():
            if train and self.optimizer is not None:
                longest = max(sum(map(longest_sequence, unit)) for unit in units)
                self.budget.plan_for(longest, self.optimizer)
            scorer = self._scorer(loss, temperature, teacher)
            attempt = partial(add_to_ledger, ledger, units, loss, self._batcher(scorer), train)
            return retry_on_out_of_memory(attempt, self.budget, self.ranks, scorer.models, ledger)

    def _batcher(self, scorer: Scorer) -> MicroBatcher:
        return MicroBatcher(scorer, self.budget, self.ranks, self.bitwise)

    def _checked_units(self, batch: ExampleBatch) -> list[Unit]:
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

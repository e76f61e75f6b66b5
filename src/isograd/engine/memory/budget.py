"""Keep an engine's micro-batch size and activation checkpointing: as given, as planned, or as memory forces."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from isograd.core.errors import InputError, notify
from isograd.core.ranks import Ranks
from isograd.engine.memory.footprint import Workload
from isograd.engine.memory.free import free_bytes
from isograd.engine.memory.plan import FAST_BUDGET, UNLIMITED_TOKENS, Plan, make_plan
from isograd.models.language_model import LanguageModel
from isograd.sequences.packing import STRETCH

_ADAPTER = "train an adapter (--lora-rank)"
_BFLOAT16 = "compute in bfloat16 (--dtype)"
_MORE_GPUS = "shard over more GPUs (torchrun)"
SMALLER_STATE = f"{_ADAPTER}, {_BFLOAT16}, or {_MORE_GPUS}"


class MicroBatchSize(NamedTuple):
    """Holds a micro-batch's computed tokens, its number of sequences or pairs, and the tokens of the longest.

    Each branch of an episode counts as a sequence, since it can go in another micro-batch.
    """

    tokens: int
    units: int
    longest: int


class Limit(NamedTuple):
    """Holds the fields of a `Plan` that running out of memory changes."""

    micro_batch_tokens: int
    stretch_limit: int
    activation_checkpointing: bool


class Budget:
    """Holds how many tokens a micro-batch may have. It is the same on every rank, since all make the same calls.

    tokens, activation_checkpointing: the caller's choices. None leaves one to the plan.
    stretch_limit: the most tokens to which a long shared prefix may stretch a micro-batch. Only memory limits that.
        An episode that is larger, and also above the budget, spans several micro-batches.
    running: the size of the micro-batch that this rank began last, which is to blame if memory runs out.
    """

    def __init__(
        self,
        model: LanguageModel,
        ranks: Ranks,
        tokens: int | None,
        activation_checkpointing: bool | None,
        bitwise: bool,
    ) -> None:
        self._model, self._ranks, self._bitwise = model, ranks, bitwise
        self.given_tokens, self._never_checkpoint = tokens, activation_checkpointing is False
        self._planned_for = 0  # the longest sequence so far
        self.tokens = tokens or FAST_BUDGET[model.device.type]
        self.stretch_limit = UNLIMITED_TOKENS
        self.running: MicroBatchSize | None = None
        if activation_checkpointing is not None:
            model.activation_checkpointing = activation_checkpointing

    @property
    def limit(self) -> Limit:
        """Return what a new plan must keep to, if it is to need no more memory than this budget."""
        return Limit(self.tokens, self.stretch_limit, self._model.activation_checkpointing)

    def follow(self, plan: Plan) -> None:
        """Adopt a plan that was made for a whole run. It holds until a sequence is longer than the plan expected."""
        self.tokens, self._planned_for = plan.micro_batch_tokens, plan.longest
        self.stretch_limit = plan.stretch_limit
        self._model.activation_checkpointing |= plan.activation_checkpointing
        self._model.saves_memory, self._model.keeps_gathered = plan.saves_memory, plan.keeps_gathered

    @contextmanager
    def unchanged_on_error(self) -> Iterator[None]:
        """Restore the budget if the block fails, so that a failed batch does not slow down other clients'."""
        model, before = self._model, (self.tokens, self.stretch_limit, self._planned_for)
        modes = model.activation_checkpointing, model.saves_memory, model.keeps_gathered
        try:
            yield
        except Exception:
            self.tokens, self.stretch_limit, self._planned_for = before
            model.activation_checkpointing, model.saves_memory, model.keeps_gathered = modes
            raise

    def plan_for(self, longest: int, optimizer: torch.optim.Optimizer) -> None:
        """Plan again before a training pass whose longest sequence is the longest so far. A plan never gets looser."""
        if longest <= self._planned_for:
            return
        self._planned_for = longest
        model = self._model
        workload = Workload.of(model, optimizer, self._bitwise)
        state = workload.footprint(0, False)
        held = state.weights + (state.optimizer if optimizer.state else 0)
        plan = make_plan(
            workload,
            free_bytes(model.device, self._ranks) + held,
            longest,
            context_size=self._ranks.context_size,
            micro_batch_tokens=self.given_tokens,
            activation_checkpointing=None if self._can_checkpoint else model.activation_checkpointing,
        )
        model.saves_memory |= plan.saves_memory
        model.keeps_gathered &= plan.keeps_gathered
        turns_checkpointing_on = plan.activation_checkpointing and not model.activation_checkpointing
        if turns_checkpointing_on or plan.stretch_limit < self.stretch_limit:
            self.stretch_limit = plan.stretch_limit
        if turns_checkpointing_on or plan.micro_batch_tokens < self.tokens:
            notify(f"memory is tight: {plan.summary()}")
            self.tokens = min(self.tokens, plan.micro_batch_tokens)
            model.activation_checkpointing = plan.activation_checkpointing

    def tighten(self, failed: MicroBatchSize | None, train: bool) -> str:
        """Make room after running out of memory in this micro-batch, and return what changed, or raise `InputError`."""
        if failed is None:
            raise InputError(f"out of memory before the model ran. Lower --batch-size, {SMALLER_STATE}")
        where = f"out of memory in a micro-batch of {failed.tokens:,} tokens"
        context_size = self._ranks.context_size
        self._model.saves_memory = self._model.device.type == "cpu"
        if self._model.keeps_gathered:
            self._model.keeps_gathered = False
            return f"{where}. From here on each layer is gathered only while it runs"
        if failed.units > 1 and not self._bitwise:
            # No cut shortens the longest unit, so it is what goes beyond that unit that is halved.
            halved = min((failed.longest + failed.tokens) // 2, failed.tokens - 1)
            self.stretch_limit = min(self.stretch_limit, halved // context_size)
            if failed.tokens > self.tokens * context_size:
                return f"{where}. From here on a shared prefix stretches one to at most {self.stretch_limit:,} tokens"
            if self.tokens > 1:
                self.tokens = max(1, min(self.tokens, failed.tokens // context_size) // 2)
                return f"{where}. From here on --micro-batch-tokens is {self.tokens}"
        if train and self._can_checkpoint:
            self._model.activation_checkpointing = True
            self.stretch_limit = max(self.stretch_limit, STRETCH * failed.tokens // context_size)
            return f"{where}. From here on activation checkpointing is on"

        # Only the first kind leaves the training as it is, and so goes with --resume.
        fixes, in_new_run = [], ["shorten it (--max-length)"]
        if train and self._never_checkpoint:
            fixes.append("allow --activation-checkpointing")
        if self._bitwise:
            in_new_run.append("drop --bitwise")
        elif self._model.abilities.packing and not self._model.mixers:
            fixes.append("spread it over ranks (--context-parallel)")
        what = "one sequence or pair" if failed.units == 1 else "one group"
        raise InputError(
            f"out of memory: {what} of {failed.tokens:,} tokens does not fit. "
            f"To make it fit, {' or '.join([*fixes, _MORE_GPUS])}. "
            f"Or, in a new run, {', '.join(in_new_run)}, {_ADAPTER} or {_BFLOAT16}"
        )

    @property
    def _can_checkpoint(self) -> bool:
        """Return whether activation checkpointing is off and may be turned on."""
        return not self._never_checkpoint and not self._model.activation_checkpointing and bool(self._model.layers)

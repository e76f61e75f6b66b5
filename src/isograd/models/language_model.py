"""A stock causal language model, run on packed examples."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor, nn

from isograd.core.errors import InputError, notify, require
from isograd.core.ranks import Ranks
from isograd.head.projection import Projection
from isograd.models.attention.flex import FlexAttention
from isograd.models.attention.tree import TreeAttention
from isograd.models.compiled import Compile, outside_graphs
from isograd.models.flex_probe import flex_attention_works
from isograd.models.precision import master_and_compute_dtypes
from isograd.models.probe import AttentionCall, find_abilities
from isograd.models.wrapper import ModelWrapper
from isograd.parallel.context import ContextSlice
from isograd.parallel.placement import place, reshard, shard, upcast_layer_by_layer
from isograd.parallel.recovery import keep_in_lockstep
from isograd.sequences.branches import Branch, Requested, branches_of
from isograd.sequences.example import Example


class ModelOutput(NamedTuple):
    """The model's output at the requested positions: every example's scored ones, then every example's watched ones."""

    head: Projection  # at the requested positions that this rank holds
    hidden: Tensor  # at the same positions
    held: Tensor | None  # their indices among all requested positions; None without context parallelism
    rows: np.ndarray  # for each requested position, its row in the layout: equal rows mean equal hidden states
    values: Tensor | None  # for each requested position, if there is a value head
    router_logits: Tensor | None  # [tokens, layers, experts]: each example's tokens, those that its branches share once


class Cache(Protocol):
    """Memory that a sampler keeps between its calls."""

    def make_room(self) -> None:
        """A training pass is about to start."""


class LanguageModel(ModelWrapper):
    """Wraps a transformers causal LM, or a PEFT model of one. Its trainable weights become float32, unless float64.

    The abilities of the fast path (packing and prefix sharing, the fused head, batched sampling) are checked here
    against the model's own forward. A model that lacks one keeps the others, with a notice. See `abilities`.

    dtype: torch.bfloat16 computes under autocast, and stores frozen weights in bfloat16. The default on CUDA.
    value_head: adds a linear critic, zero at first, on the last hidden state. Or give the layer itself.
    ranks: those that an `Engine` spreads its batches over; by default all. shard_to: this rank's device, to
        shard the weights over them with FSDP2, layer by layer.
    compile: run the layers under `torch.compile`, in training passes and in decoding steps.
    The model is kept in eval mode: of all dropout, only LoRA's applies, and only if its config asks for it.
    """

    def __init__(
        self,
        model: Any,
        *,
        dtype: torch.dtype | None = None,
        activation_checkpointing: bool = False,
        value_head: bool | nn.Linear = False,
        ranks: Ranks | None = None,
        shard_to: torch.device | None = None,
        compile: bool | Compile = False,
    ) -> None:
        require(dtype in (None, torch.bfloat16, torch.float32, torch.float64), f"cannot compute in {dtype}")
        require(
            not getattr(model, "is_quantized", False),
            "a quantised model cannot be trained here: load its full-precision weights",
        )
        device = shard_to or next(model.parameters()).device
        master_dtype, compute_dtype = master_and_compute_dtypes(model, dtype, device)
        super().__init__(model, master_dtype)
        self.device = device
        self.ranks = ranks or Ranks.world()
        self.sharded = shard_to is not None
        self.row_counts = np.zeros(2, np.int64)  # in training passes: tokens of all sequences, and tokens computed
        self.caches: WeakSet[Cache] = WeakSet()
        if self._lora_dropouts:
            notify("LoRA dropout draws other masks for other cuts: the gradient now ignores the cut on average only")

        # The probe runs first, in the master dtype.
        self._attention_calls: list[AttentionCall] = []
        self.fixed_kernels = True  # its few rows say nothing of which kernels will be needed
        self._probe()
        self.fixed_kernels = False
        self.dtype = compute_dtype
        wants_flex = self.abilities.packing and self.device.type == "cuda" and self.dtype == torch.bfloat16
        self._flex = wants_flex and flex_attention_works(self._attention_calls, self.device)

        if not isinstance(value_head, nn.Linear) and value_head:
            value_head = self._new_value_head()
        self.value_head = value_head.to(self.device, self.master_dtype) if isinstance(value_head, nn.Linear) else None
        self._compile_layers(compile if isinstance(compile, Compile) else Compile(compile, compile))
        switched_on_by_caller = any(layer.gradient_checkpointing for layer in self.layers)
        self.activation_checkpointing = activation_checkpointing or switched_on_by_caller
        if not self.sharded:
            place(self, self.master_dtype, self.dtype, self.device)
        else:
            shard(self, self.layers, self.master_dtype, self.dtype, self.device)
            keep_in_lockstep(self)
            self._make_fsdp_root()

    def __getstate__(self) -> dict[str, Any]:
        """Without the samplers' caches, which belong to this model and not to a copy."""
        return {name: value for name, value in super().__getstate__().items() if name != "caches"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"caches": WeakSet()})

    def _probe(self) -> None:
        name = type(self.stock).__name__
        refusal = f"{name} cannot run with context parallelism"
        if self.mixers and self.ranks.context_size > 1:
            raise InputError(
                f"{refusal}: its {type(self.mixers[0]).__name__} layers carry a state along each sequence, which "
                "cannot be split over ranks. Leave out --context-parallel; --activation-checkpointing saves memory too"
            )
        with upcast_layer_by_layer(self.module, self.layers, self.master_dtype, self.device):
            self.abilities = find_abilities(self, self._attention_calls)
        if self.ranks.context_size > 1 and not self.abilities.packing:
            raise InputError(f"{refusal}: {self.abilities.lacks['packing']}")
        self.abilities.notify_of(name, "packing", "state_handover", "fused_head")  # a sampler tells of sampling

    def _new_value_head(self) -> nn.Linear:
        head = nn.Linear(self.config.hidden_size, 1, device=self.device, dtype=self.master_dtype)
        for parameter in head.parameters():
            nn.init.zeros_(parameter)
        return head

    def _make_fsdp_root(self) -> None:
        """FSDP takes the first module that runs for its root, so run this one."""
        with torch.no_grad():
            self([Example.from_completion([0], [0])])
        reshard(self)  # so that an optimiser gets the shards, not the root's gathered copies

    @contextmanager
    def without_adapter(self) -> Iterator[None]:
        """In this block a PEFT model runs as its base model, as the reference of a LoRA run does."""
        # PEFT flips requires_grad on the parameters that are in place, which must be the same ones both times.
        reshard(self)
        with self.module.disable_adapter():
            try:
                yield
            finally:
                reshard(self)

    def check(self, example: Example) -> None:
        """Raise `InputError` if the example is too long for this model, or has an id outside its vocabulary."""
        check_ids("input_ids", example.input_ids, self.vocabulary)
        check_ids("targets", example.targets, self.vocabulary)
        if example.watched:
            self.check(example.watched)
        length = max(len(branch.context) for branch in self.branches(example))
        require(
            not self.max_length or length <= self.max_length, f"{length} tokens exceed the model's {self.max_length}"
        )

    def branches(self, example: Example) -> list[Branch]:
        """The sequences that this model runs for an example."""
        return branches_of(example, self.long_rope.threshold)

    def forward(
        self, examples: Sequence[Example], share_prefixes: bool = True, whole: bool = False, routing: bool = False
    ) -> ModelOutput:
        """Run one micro-batch, up to the head.

        whole: run every token, not only those that a scored position depends on. routing: give the router logits too.
        """
        requested = Requested.of(examples, self.long_rope.threshold)
        if self.abilities.packing:
            return self._forward_packed(requested, share_prefixes, whole, routing)
        return self._forward_one_by_one(requested, routing)

    def _forward_packed(self, requested: Requested, share_prefixes: bool, whole: bool, routing: bool) -> ModelOutput:
        sequences = [branch.input_ids if whole else branch.context for branch in requested.branches]
        lengths = [len(branch.input_ids) for branch in requested.branches]
        layout, is_long = self.long_rope.layout(sequences, lengths, share_prefixes)
        self._count_tokens(sum(len(sequence) for sequence in sequences), computed=len(layout.input_ids))
        context = ContextSlice(self.ranks, len(layout.input_ids), self.device)
        attention_class = FlexAttention if self._flex else TreeAttention
        attention = context.distribute(attention_class(layout, self.device))
        input_ids, positions = context.local(layout.input_ids), context.local(layout.positions)
        is_compiled = self.compiled.training and torch.is_grad_enabled() and len(input_ids) > 1  # 1 is a case apart
        if is_compiled:
            attention = outside_graphs(attention)
        with self.long_rope.by_row(lambda: context.local(is_long)):
            output = self.run_backbone(
                input_ids, positions, attention, self.recurrence(layout), is_compiled, **_router_options(routing)
            )

        rows = np.concatenate([layout.rows[index][positions] for index, positions in requested.positions])[
            requested.order
        ]
        hidden, held = context.select(output.last_hidden_state[0], rows)
        values = router_logits = None
        if self.value_head is not None:
            values = context.assemble(self._values(hidden), held, len(rows))
        if routing:
            # A shared row appears once for each example that holds it.
            by_branch = zip(layout.rows, requested.branches, strict=True)
            all_rows = np.concatenate([own_rows[branch.repeated :] for own_rows, branch in by_branch])
            router_logits = context.assemble(*context.select(_router_logits(output), all_rows), len(all_rows))
        return ModelOutput(self.project(hidden), hidden, held, rows, values, router_logits)

    def _forward_one_by_one(self, requested: Requested, routing: bool) -> ModelOutput:
        """Each sequence alone: through the backbone if the head is fused, or else through the model's own forward."""
        is_fused = self.abilities.fused_head
        options = {"use_cache": False, **_router_options(routing)}
        if not is_fused and self.value_head is not None:
            options["output_hidden_states"] = True
        with self.running():
            run = self.backbone if is_fused else self.module
            outputs = {
                index: run(input_ids=self.tensor(branch.input_ids)[None], **options)
                for index, branch in enumerate(requested.branches)
                if len(branch.input_ids)
            }
        tokens = sum(len(branch.input_ids) for branch in requested.branches)
        self._count_tokens(tokens, computed=tokens)

        reads = [
            (outputs[index], self.tensor(positions)) for index, positions in requested.positions if index in outputs
        ]

        def at_requested(read: Callable[[Any], Tensor]) -> Tensor:
            return torch.cat([read(output)[0, positions] for output, positions in reads])[self.tensor(requested.order)]

        hidden = at_requested(lambda output: output.last_hidden_state if is_fused else output.logits)
        values = router_logits = None
        if self.value_head is not None:
            values = self._values(hidden if is_fused else at_requested(lambda output: output.hidden_states[-1]))
        if routing:
            router_logits = torch.cat(
                [_router_logits(output)[requested.branches[index].repeated :] for index, output in outputs.items()]
            )
        head = self.project(hidden) if is_fused else Projection((hidden,))
        return ModelOutput(head, hidden, None, np.arange(len(hidden)), values, router_logits)

    def _count_tokens(self, tokens: int, computed: int) -> None:
        if torch.is_grad_enabled():
            self.row_counts += (tokens, computed)

    def _values(self, hidden: Tensor) -> Tensor:
        assert self.value_head is not None
        return self.value_head(hidden.to(self.master_dtype))[:, 0]


def check_ids(name: str, ids: np.ndarray | Sequence[int], vocabulary: int) -> None:
    """Raise `InputError` if a token id lies outside the vocabulary."""
    ids = np.asarray(ids)
    outside = ids[(ids < 0) | (ids >= vocabulary)]
    if len(outside):
        raise InputError(f"{name} holds {outside[0]}, but the model's token ids run from 0 to {vocabulary - 1}")


def router_shape(config: Any) -> tuple[int, int] | None:
    """(experts, experts for each token) of a mixture-of-experts model. None for a dense one."""
    per_token = getattr(config, "num_experts_per_tok", None)
    for key in ("num_local_experts", "num_experts", "n_routed_experts"):  # families differ in the name
        experts = getattr(config, key, None)
        if experts and per_token:
            return experts, per_token
    return None


def _router_options(routing: bool) -> dict[str, bool]:
    return {"output_router_logits": True} if routing else {}


def _router_logits(output: Any) -> Tensor:
    require(getattr(output, "router_logits", None), "this model does not give its router_logits")
    return torch.stack([layer.flatten(0, -2) for layer in output.router_logits], 1)

"""Define `LanguageModel`, which runs a transformers causal language model on a micro-batch of examples."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple, Protocol
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor, nn

from isograd.core.errors import InputError, notify, require
from isograd.core.lockstep import collective
from isograd.core.ranks import Ranks
from isograd.head.projection import Projection
from isograd.images.image import Image
from isograd.images.processor import ImageProcessor
from isograd.models.abilities import Abilities
from isograd.models.attention.flex import FlexAttention
from isograd.models.attention.tree import TreeAttention
from isograd.models.compiled import Compile, outside_graphs
from isograd.models.flex_probe import flex_attention_works
from isograd.models.moe.expert_parallel import ExpertDispatch, place_own_experts
from isograd.models.moe.experts import find_experts, is_splittable, splittable_count
from isograd.models.moe.routing import RouteReplay, router_shape
from isograd.models.moe.unread import running_without_unread
from isograd.models.precision import master_and_compute_dtypes
from isograd.models.probe import AttentionCall, find_abilities
from isograd.models.towers import tower_weights
from isograd.models.vision.features import FeatureCache, ImageTokens, Vision, packed_tokens
from isograd.models.vision.probe import probe_images
from isograd.models.wrapper import ModelWrapper
from isograd.parallel.context import ContextSlice
from isograd.parallel.mesh import RankLayout, meshes_of
from isograd.parallel.placement import place, prefetch_in_order, reshard, shard, upcast_layer_by_layer
from isograd.parallel.recovery import keep_in_lockstep
from isograd.sequences.branches import Branch, Requested, branches_of
from isograd.sequences.example import Example, images_of
from isograd.sequences.layout import Layout
from isograd.sequences.replay import UNROUTED, routes_of_rows


class ModelOutput(NamedTuple):
    """Holds the output at the requested positions: all examples' scored positions, then all their watched ones."""

    head: Projection  # at the requested positions that this rank holds
    hidden: Tensor  # at the same positions
    held: Tensor | None  # their indices among all requested positions; None without context parallelism
    rows: np.ndarray  # for each requested position, its row in the layout: equal rows mean equal hidden states
    values: Tensor | None  # for each requested position, if there is a value head
    router_logits: Tensor | None  # [tokens, layers, experts]: each example's tokens, those that its branches share once
    route_flips: Tensor | None = None  # like `hidden`: the share of layers in which a replay overruled the router


class Cache(Protocol):
    """Stands for memory that a sampler keeps between its calls."""

    def make_room(self) -> None:
        """Free memory, because a training pass is about to start."""


class LanguageModel(ModelWrapper):
    """Wraps a transformers causal language model, or a PEFT model of one, so that an `Engine` or a `Sampler` can run
    it. Its trainable weights are converted to float32, unless they are float64.

    The constructor checks packing and prefix sharing, the fused head and batched sampling against the model's own
    forward pass. A model that fails one check gets a notice and keeps the other optimisations; `abilities` has the
    result. The model stays in eval mode, so the only dropout is LoRA's, and only if its config asks for it.

    dtype: torch.bfloat16, the default on CUDA, computes under autocast and stores frozen weights in bfloat16.
    activation_checkpointing: recompute each layer in the backward pass, to save memory.
    value_head: a linear layer from the last hidden state to one number, such as a critic. It gives the output `values`.
    ranks: the processes that an `Engine` spreads its batches over. The default is all of them.
    shard_to: this rank's device. If it is given, the weights are sharded over the ranks with FSDP2, layer by layer.
    replicas, expert_parallel: with `shard_to`, the number of groups of ranks that each shard a whole model, and the
        number of ranks that split each layer's experts between them.
    compile: run the layers under `torch.compile`. True covers training and decoding; a `Compile` chooses between them.
    image_processor, feature_cache: with these, as a run gives them, the model also reads examples that have images.
    """

    def __init__(
        self,
        model: Any,
        *,
        dtype: torch.dtype | None = None,
        activation_checkpointing: bool = False,
        value_head: nn.Linear | None = None,
        ranks: Ranks | None = None,
        shard_to: torch.device | None = None,
        replicas: int = 1,
        expert_parallel: int = 1,
        compile: bool | Compile = False,
        image_processor: ImageProcessor | None = None,
        feature_cache: FeatureCache | None = None,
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
        self.layout = self._checked_layout(replicas, expert_parallel, compile)
        self.keeps_gathered = False  # whether sharded layers stay gathered from one micro-batch to the next
        self.replica_group: Any = None  # the ledger adds up the replicas' gradients over it
        self.row_counts = np.zeros(2, np.int64)  # in training passes: tokens of all sequences, and tokens computed
        self.caches: WeakSet[Cache] = WeakSet()
        if self._lora_dropouts:
            notify("LoRA dropout draws other masks for other cuts, so the gradient ignores the cut on average only")

        self._vision = Vision(self, image_processor, feature_cache) if image_processor else None
        self.cannot_see = None if image_processor else "it was loaded for text alone"

        # The probe runs first, in the master dtype.
        self._attention_calls: list[AttentionCall] = []
        self.fixed_kernels = True  # the probe's few rows say nothing about which kernels are worth timing
        self._probe()
        self.fixed_kernels = False
        self.dtype = compute_dtype
        if self._vision:
            self._vision.place(self.dtype)
        wants_flex = self.abilities.packing and self.device.type == "cuda" and self.dtype == torch.bfloat16
        self._flex = wants_flex and flex_attention_works(self._attention_calls, self.device)

        self.value_head = None if value_head is None else value_head.to(self.device, self.master_dtype)
        self._compile_layers(compile if isinstance(compile, Compile) else Compile(compile, compile))
        switched_on_by_caller = any(layer.gradient_checkpointing for layer in self.layers)
        self.activation_checkpointing = activation_checkpointing or switched_on_by_caller
        if not self.sharded:
            place(self, self.master_dtype, self.dtype, self.device)
        else:
            self._shard()
            self._make_fsdp_root()

    def _checked_layout(self, replicas: int, expert_parallel: int, compile: bool | Compile) -> RankLayout:
        if not self.sharded:
            require(replicas == expert_parallel == 1, "replicas and expert_parallel need shard_to")
            return RankLayout(self.ranks.size, replicas=self.ranks.size)
        size = torch.distributed.get_world_size()
        require(
            size % (replicas * expert_parallel) == 0, f"replicas times expert_parallel must divide the {size} ranks"
        )
        if expert_parallel > 1:
            count = splittable_count(self.experts)
            require(count and count % expert_parallel == 0, f"expert_parallel must divide the model's {count} experts")
            require(compile in (False, Compile()), "compile does not cover expert_parallel: remove one of them")
        return RankLayout(size, replicas, expert_parallel)

    def _shard(self) -> None:
        """Shard each layer before the next is read. Split experts are a unit of their own, within their layer's."""
        meshes, placing = meshes_of(self.layout, self.device.type), (self.master_dtype, self.dtype, self.device)
        self.replica_group = meshes.replica_group
        for layer in self.layers:
            for experts in filter(is_splittable, find_experts(layer)):
                place_own_experts(experts, meshes, *placing)
                if meshes.expert_parallel is not None:
                    ExpertDispatch(layer, experts, meshes.expert_parallel)
                    shard(experts, meshes.expert_shards, *placing)
            shard(layer, meshes.shards, *placing)
        shard(self, meshes.shards, *placing, whole=tower_weights(self.stock), is_root=True)
        prefetch_in_order(self, self.layers)
        keep_in_lockstep(self)

    def sharing_one_vote(self) -> AbstractContextManager[None]:
        """Wrap a forward or a backward pass of a micro-batch, so that across hosts its collectives share one vote.

        A large model has over a thousand, and a vote between hosts is slow. A pass that fails then ends the job.
        """
        return collective() if self.sharded and len(self.ranks.hosts) > 1 else nullcontext()

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the samplers' caches, which belong to this model and not to a copy of it."""
        return {name: value for name, value in super().__getstate__().items() if name != "caches"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"caches": WeakSet()})

    def _probe(self) -> None:
        """Set `abilities`, give a notice for each missing one, and reject context parallelism if it cannot work."""
        name = type(self.stock).__name__
        refusal = f"{name} cannot run with context parallelism"
        if self.mixers and self.ranks.context_size > 1:
            raise InputError(
                f"{refusal}: its {type(self.mixers[0]).__name__} layers carry a state along each sequence, which "
                "cannot be split over ranks. Leave out --context-parallel; --activation-checkpointing saves memory too"
            )
        with (
            running_without_unread(self.module) as unread,
            upcast_layer_by_layer(self.module, self.layers, self.master_dtype, self.device, but=unread),
        ):
            self.abilities = find_abilities(self, self._attention_calls)
            if self._vision:
                self._probe_images(self._vision)
        if self.ranks.context_size > 1 and not self.abilities.packing:
            raise InputError(f"{refusal}: {self.abilities.lacks['packing']}")
        self.abilities.notify_of(name, "packing", "state_handover", "fused_head")  # a sampler reports the rest

    def _probe_images(self, vision: Vision) -> None:
        """Set `cannot_see`. A model whose images cannot be packed loses packing altogether."""
        vision.place(self.master_dtype)
        self.cannot_see, cannot_pack = probe_images(self, vision)
        if cannot_pack:
            self.abilities = Abilities({**self.abilities.lacks, "packing": cannot_pack}, packed_sampling=False)

    @property
    def vision(self) -> Vision:
        """Return the part that reads images, or raise `InputError` if the model cannot."""
        if self._vision is None or self.cannot_see:
            raise InputError(f"{type(self.stock).__name__} cannot read images: {self.cannot_see}")
        return self._vision

    def _make_fsdp_root(self) -> None:
        """Run one tiny forward pass, because FSDP takes the first module that runs as its root."""
        with torch.no_grad():
            self([Example.from_completion([0], [0])])
        reshard(self)  # so that an optimiser gets the shards, not the root's gathered copies

    @contextmanager
    def without_adapter(self) -> Iterator[None]:
        """Run a PEFT model as its base model within this block. The reference of a LoRA run is computed this way."""
        # PEFT flips requires_grad on entry and on exit. It must find the same parameters (the shards) both times.
        reshard(self)
        with self.module.disable_adapter():
            try:
                yield
            finally:
                reshard(self)

    def check(self, example: Example) -> None:
        """Raise `InputError` if the example is too long for this model, or has an id outside its vocabulary."""
        for branch in self.branches(example) if example.images else ():
            self.vision.check(branch.context, example.images)
        self.check_tokens("input_ids", example.input_ids, example.images)
        check_ids("excluded", example.excluded, self.vocabulary)
        check_ids("targets", example.targets, self.vocabulary)
        if example.supports:
            check_ids("a support", example.supports.ids, self.vocabulary)
            example.supports.check(example.targets)
        if example.routes is not None:
            self.check_routes(example.routes)
        if example.watched:
            self.check(example.watched)
        length = max(len(branch.context) for branch in self.branches(example))
        require(
            not self.max_length or length <= self.max_length, f"{length} tokens exceed the model's {self.max_length}"
        )

    def check_tokens(self, name: str, ids: np.ndarray, images: Mapping[int, Image]) -> None:
        """Raise `InputError` unless each id is in the vocabulary, or is the key of one of the images."""
        check_ids(name, ids[~np.isin(ids, list(images))] if images else ids, self.vocabulary)

    def own_inputs(self, ids: np.ndarray, images: Mapping[int, Image]) -> dict[str, Any]:
        """Return the keywords with which the model's own forward pass runs one sequence."""
        return self.vision.own_inputs(ids, images) if (ids < 0).any() else {"input_ids": self.tensor(ids)[None]}

    def check_routes(self, routes: np.ndarray) -> None:
        """Raise `InputError` unless these are routes that the model could have chosen, and can replay."""
        expert_count, per_token = router_shape(self.config) or (0, 0)
        require(expert_count and self.abilities.packing, f"{type(self.stock).__name__} cannot replay routes")
        shape = (len(self.routers), per_token)
        require(routes.shape[1:] == shape, f"a token's routes need the shape {shape}, not {routes.shape[1:]}")
        is_in_range = (routes >= UNROUTED) & (routes < expert_count)
        require(is_in_range.all(), f"routes name an expert that is not among the model's {expert_count}")

    def branches(self, example: Example) -> list[Branch]:
        """Return the sequences that this model runs for an example."""
        return branches_of(example, self.long_rope.threshold)

    def forward(
        self, examples: Sequence[Example], share_prefixes: bool = True, whole: bool = False, routing: bool = False
    ) -> ModelOutput:
        """Run one micro-batch through the layers, and return its hidden states with a head that gives their logits.

        whole: run every token, not only the tokens that a scored position depends on.
        routing: also return the router logits of a mixture-of-experts model.
        """
        requested = Requested.of(examples, self.long_rope.threshold)
        images = images_of(examples)
        with self.sharing_one_vote():
            if self.abilities.packing:
                output = self._forward_packed(requested, images, share_prefixes, whole, routing)
            else:
                output = self._forward_one_by_one(requested, images, routing)
        for excluded in sorted({example.excluded for example in examples} - {()}):
            output = output._replace(head=output.head.without(excluded, self._excluding(excluded, examples, output)))
        return output

    def _excluding(self, excluded: tuple[int, ...], examples: Sequence[Example], output: ModelOutput) -> Tensor:
        """Return a mask of the positions of `output.head` whose example excludes these ids. A watched one does not."""
        scored = np.repeat([x.excluded == excluded for x in examples], [len(x.targets) for x in examples])
        mask = self.tensor(np.pad(scored, (0, len(output.rows) - len(scored))))
        return mask if output.held is None else mask[output.held]

    def _forward_packed(
        self, requested: Requested, images: Mapping[int, Image], share_prefixes: bool, whole: bool, routing: bool
    ) -> ModelOutput:
        """Run all sequences in one packed pass. Under context parallelism each rank runs a slice of its rows."""
        sequences = [branch.input_ids if whole else branch.context for branch in requested.branches]
        lengths = [len(branch.input_ids) for branch in requested.branches]
        layout, is_long = self.long_rope.layout(sequences, lengths, share_prefixes)
        routes = _routes_of_layout(layout, requested.branches)
        if share_prefixes and routes is not None and not _keeps_all_routes(routes, layout, requested.branches):
            # A prefix that has two sets of routes is two different computations. `settle_routes` prevents this.
            return self._forward_packed(requested, images, False, whole, routing)
        self._count_tokens(sum(len(sequence) for sequence in sequences), computed=len(layout.input_ids))
        context = ContextSlice(self.ranks, len(layout.input_ids), self.device)
        attention_class = FlexAttention if self._flex else TreeAttention
        input_ids, positions = context.local(layout.input_ids), context.local(layout.positions)
        options: dict[str, Any] = _router_options(routing)
        reach = None
        if (layout.input_ids < 0).any():
            described = [self.vision.tokens_of(sequence, images) for sequence in sequences]
            tokens = packed_tokens(described, layout.rows, len(layout.input_ids))
            input_ids, with_images = self.vision.pass_inputs(ImageTokens(*map(context.own_rows, tokens)), images)
            options, reach = options | with_images, self.vision.reach(layout.input_ids)
        attention = context.distribute(attention_class(layout, self.device, reach))
        # A single row runs eagerly, since torch.compile would build a separate graph for a size of 1.
        is_compiled = self.compiled.training and torch.is_grad_enabled() and len(input_ids) > 1
        if is_compiled:
            attention = outside_graphs(attention)
        replay = None
        if routes is not None and (shape := router_shape(self.config)):
            replay = RouteReplay(context.local(routes, fill=UNROUTED), expert_count=shape[0])
        with self.long_rope.by_row(lambda: context.local(is_long)):
            recurrence = self.recurrence(layout)
            output = self.run_backbone(input_ids, positions, attention, recurrence, is_compiled, replay, **options)

        rows_by_branch = [layout.rows[index][positions] for index, positions in requested.positions]
        rows = np.concatenate(rows_by_branch)[requested.order]
        hidden, held = context.select(output.last_hidden_state[0], rows)
        values = router_logits = None
        if self.value_head is not None:
            values = context.assemble(self._values(hidden), held, len(rows))
        if routing:
            # A shared row appears once for each example that holds it.
            by_branch = zip(layout.rows, requested.branches, strict=True)
            all_rows = np.concatenate([own_rows[branch.repeated :] for own_rows, branch in by_branch])
            local_logits, held_logits = context.select(_router_logits(output), all_rows)
            router_logits = context.assemble(local_logits, held_logits, len(all_rows))
        route_flips = None
        if replay:
            route_flips, _ = context.select(replay.flips.to(self.master_dtype).mean(1), rows)
        return ModelOutput(self.project(hidden), hidden, held, rows, values, router_logits, route_flips)

    def _forward_one_by_one(self, requested: Requested, images: Mapping[int, Image], routing: bool) -> ModelOutput:
        """Run each sequence alone: through the backbone if the head is fused, or else through the whole model."""
        is_fused = self.abilities.fused_head
        options = {"use_cache": False, **_router_options(routing)}
        if not is_fused and self.value_head is not None:
            options["output_hidden_states"] = True
        with self.running():
            run = self.backbone if is_fused else self.module
            outputs = {
                index: run(**self.own_inputs(branch.input_ids, images), **options)
                for index, branch in enumerate(requested.branches)
                if len(branch.input_ids)
            }
        tokens = sum(len(branch.input_ids) for branch in requested.branches)
        self._count_tokens(tokens, computed=tokens)

        wanted = [(index, self.tensor(positions)) for index, positions in requested.positions if index in outputs]

        def at_requested(read: Callable[[Any], Tensor]) -> Tensor:
            """Gather one field of the outputs, each [1, tokens, width], into [requested positions, width]."""
            by_branch = [read(outputs[index])[0, positions] for index, positions in wanted]
            return torch.cat(by_branch)[self.tensor(requested.order)]

        hidden = at_requested(lambda output: output.last_hidden_state if is_fused else output.logits)
        values = router_logits = None
        if self.value_head is not None:
            values = self._values(hidden if is_fused else at_requested(lambda output: output.hidden_states[-1]))
        if routing:
            repeated = [branch.repeated for branch in requested.branches]
            router_logits = torch.cat([_router_logits(output)[repeated[index] :] for index, output in outputs.items()])
        head = self.project(hidden) if is_fused else Projection((hidden,))
        return ModelOutput(head, hidden, None, np.arange(len(hidden)), values, router_logits)

    def _count_tokens(self, tokens: int, computed: int) -> None:
        if torch.is_grad_enabled():
            self.row_counts += (tokens, computed)

    def _values(self, hidden: Tensor) -> Tensor:
        assert self.value_head is not None
        return self.value_head(hidden.to(self.master_dtype))[:, 0].clone()  # FSDP warns of a view


def check_ids(name: str, ids: np.ndarray | Sequence[int], vocabulary: int) -> None:
    """Raise `InputError` if a token id lies outside the vocabulary."""
    ids = np.asarray(ids)
    outside = ids[(ids < 0) | (ids >= vocabulary)]
    if len(outside):
        raise InputError(f"{name} holds {outside[0]}, but the model's token ids run from 0 to {vocabulary - 1}")


def _routes_of_layout(layout: Layout, branches: Sequence[Branch]) -> np.ndarray | None:
    return routes_of_rows(layout.rows, [branch.routes for branch in branches], len(layout.input_ids))


def _keeps_all_routes(routes: np.ndarray, layout: Layout, branches: Sequence[Branch]) -> bool:
    """Return whether every branch finds its own routes in the rows of the layout, also in those that it shares."""
    for rows, branch in zip(layout.rows, branches, strict=True):
        own = UNROUTED if branch.routes is None else branch.routes[: len(rows)]
        if (routes[rows] != own).any():
            return False
    return True


def _router_options(routing: bool) -> dict[str, Any]:
    return {"output_router_logits": True} if routing else {}


def _router_logits(output: Any) -> Tensor:
    require(getattr(output, "router_logits", None), "this model does not give its router_logits")
    return torch.stack([layer.flatten(0, -2) for layer in output.router_logits], 1)  # [tokens, layers, experts]

"""Work out, from shapes alone, how much memory a training step takes on one rank.

The coefficients count the tensors of a Llama or Qwen3 block. For other families they are a fair guess.
"""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from isograd.cpu.activations import BLOCK_BYTES
from isograd.lora.targets import LoraTargets, modules_named
from isograd.models.language_model import LanguageModel
from isograd.models.moe.experts import find_experts, splittable_count
from isograd.models.moe.routing import router_shape
from isograd.models.towers import parts_to_train, tower_weights
from isograd.models.vision.features import FEATURE_CACHE_BYTES
from isograd.parallel.mesh import RankLayout
from isograd.weight_formats.low_bit import BYTES_PER_WEIGHT, LowBitLinear, quantisable

_HEAD_CHUNK_TOKENS = {"cpu": 256, "cuda": 2048}
_TOWER_WIDTHS = 10  # tensors of the hidden width that a block of a vision tower holds for each patch
_UNEVEN_LOAD = 2  # the rows that one rank's experts are expected to get at most, over their even share
_FRAGMENTATION = 1.5  # the heap, over the activations that lie in it between freed temporaries


class ExpertsSize(NamedTuple):
    """Describes a mixture's experts: the layers that have some, their weights in one, and how many a token visits.

    number: of the experts in a layer, or 0 if ranks cannot split them.
    """

    layers: int = 0
    weights: int = 0
    number: int = 0
    per_token: int = 0

    @classmethod
    def of(cls, model: Any) -> Self:
        """Measure the experts of a model, which may have none."""
        modules, shape = find_experts(model), router_shape(model.config.get_text_config())
        if not (shape and splittable_count(modules)):
            return cls()
        return cls(len(modules), _count(modules[0].parameters()), splittable_count(modules), shape[1])


@dataclass(frozen=True)
class ModelSize:
    """Holds a model's numbers of weights, and the widths of one token's activations.

    trained: those of `weights` that get a gradient. adapter: whether these are a small addition to frozen layers.
    layer, outside_layers: the weights of the largest block, and those in no block.
    query, key: over all heads. feed_forward: over all experts that a token visits.
    low_bit_bytes: of quantised layers, whose weights count in `layer` alone.
    """

    weights: int
    trained: int
    adapter: bool
    layer: int
    outside_layers: int
    layers: int
    hidden: int
    query: int
    key: int
    feed_forward: int
    vocabulary: int
    low_bit_bytes: int = 0
    experts: ExpertsSize = field(default_factory=ExpertsSize)

    @classmethod
    def of(cls, model: Any, trained: Collection[Tensor] = ()) -> Self:
        """Measure a transformers or PEFT model, which may be sharded or on the meta device."""
        config = model.config.get_text_config()
        blocks = [_count(x.parameters()) for x in model.modules() if isinstance(x, GradientCheckpointingLayer)]
        weights, hidden = _count(model.parameters()), next(model.get_input_embeddings().parameters()).shape[1]
        low_bit = [module for module in model.modules() if isinstance(module, LowBitLinear)]
        low_bit_weights = sum(layer.in_features * layer.out_features for layer in low_bit)
        heads = _width(config, "num_attention_heads") or 1
        head_width = _width(config, "head_dim") or hidden // heads
        return cls(
            weights=weights,
            trained=_count(trained),
            adapter=hasattr(model, "peft_config") and _count(trained) < (weights + low_bit_weights) / 2,
            layer=max(blocks, default=0) + low_bit_weights // max(len(blocks), 1),
            outside_layers=weights - sum(blocks),
            layers=len(blocks) or _width(config, "num_hidden_layers"),
            hidden=hidden,
            query=heads * head_width,
            key=(_width(config, "num_key_value_heads") or heads) * head_width,
            feed_forward=_feed_forward_width(config) or 4 * hidden,
            vocabulary=config.vocab_size,
            low_bit_bytes=sum(layer.nbytes for layer in low_bit),
            experts=ExpertsSize.of(model),
        )

    def on_one_rank(self, layout: RankLayout) -> int:
        """Return the most weights in one rank's shards. A shard holds whole experts, so uneven ones are padded."""
        layout, experts = layout.for_experts(self.experts.number), self.experts
        in_experts = experts.layers * experts.weights
        own_experts = math.ceil(experts.number / layout.expert_parallel / layout.expert_shards)
        return (self.weights - in_experts) // layout.shards + in_experts * own_experts // (experts.number or 1)

    def running_layer(self, layout: RankLayout) -> int:
        """Return the weights of a layer that one rank runs, which are all but the experts of the other ranks."""
        return self.layer - self.experts.weights + self.experts.weights // layout.expert_parallel

    def with_lora(self, model: nn.Module, rank: int, targets: Sequence[str] | None, whole: Sequence[str] = ()) -> Self:
        """Return the size of `model`, frozen, with a new adapter on the named targets or on the default ones."""
        copied = modules_named(model, whole)
        adaptable, weights = LoraTargets(model, copied), dict(model.named_parameters(remove_duplicate=False))
        added = _count({weight for name in copied for weight in model.get_submodule(name).parameters()})
        for name in adaptable.matching(targets) if targets else adaptable.default():
            shape = weights[name if name in weights else f"{name}.weight"].shape
            added += rank * sum(shape[-2:]) * shape[:-2].numel()  # experts are stacked in front
        return replace(self, weights=self.weights + added, trained=added, adapter=True)

    def quantised(self, model: nn.Module, kind: str | None) -> Self:
        """Return the size of `model` once its linear layers are quantised, if they will be."""
        if kind is None:
            return self
        count = _count(layer.weight for layer in quantisable(model).values())
        return replace(self, weights=self.weights - count, low_bit_bytes=int(count * BYTES_PER_WEIGHT[kind]))


@dataclass(frozen=True)
class TowerSize:
    """Holds a vision tower's numbers of weights, and the numbers that its pass over the largest image holds.

    weights, trained: those that no `ModelSize` counts, for all models of the run. They are whole on each rank.
    """

    weights: int = 0
    trained: int = 0
    activations: int = 0

    @classmethod
    def of(cls, stock: Any, train_tower: str | None, pixel_values: int, copies: int) -> Self:
        """Measure a model's tower, given how many numbers the largest image has. Under LoRA, fewer weights train."""
        config = getattr(stock.config, "vision_config", None)
        trained = [attrgetter(name)(stock) for name in parts_to_train(stock, train_tower)]
        trained_weights = [
            x for part in trained for x in (part.parameters() if isinstance(part, nn.Module) else [part])
        ]
        patches = pixel_values // (3 * _width(config, "patch_size") ** 2 or 1)
        layer = _TOWER_WIDTHS * _width(config, "hidden_size") + 3 * _width(config, "intermediate_size")
        depth = _width(config, "depth") or _width(config, "num_hidden_layers")
        layers_held = depth if train_tower == "all" else 1
        return cls(copies * _count(tower_weights(stock)), _count(trained_weights), patches * layer * layers_held)


class Footprint(NamedTuple):
    """Holds the bytes that each part of a step takes on one rank at the step's peak."""

    weights: int
    gradients: int
    optimizer: int
    frozen_models: int
    weight_copies: int  # gathered from other ranks, or cast to the compute type
    activations: int
    head: int
    versions: int = 0
    vision: int = 0  # the tower with its gradients and optimiser state, its pass, and the cache of its features

    @property
    def total(self) -> int:
        """Return the peak, which is the sum of all parts."""
        return sum(self)


@dataclass(frozen=True)
class Workload:
    """Holds all that a step's memory depends on, apart from the size of its micro-batches.

    optimizer_states: what the optimiser keeps, in multiples of the trained weights.
    layout, host_size: how the weights lie on the ranks, and how many ranks a host has.
    frozen_models: a reference or a teacher, held throughout. reward_models: also held, but never sharded.
    saves_memory: on a CPU, time is spent to keep the heap compact, and to give freed memory back.
    versions: copies of the trained weights that a lag keeps.
    """

    model: ModelSize
    device_type: str
    dtype: torch.dtype
    optimizer_states: float = 2
    layout: RankLayout = field(default_factory=RankLayout)
    bitwise: bool = False
    frozen_models: Sequence[ModelSize] = ()
    saves_memory: bool = True
    versions: int = 0
    reward_models: Sequence[ModelSize] = ()
    tower: TowerSize | None = None
    host_size: int = 1

    @classmethod
    def of(cls, model: LanguageModel, optimizer: torch.optim.Optimizer, bitwise: bool = False) -> Self:
        """Describe a loaded model. An optimiser other than SGD is assumed to keep as much state as Adam."""
        trained = [weight for group in optimizer.param_groups for weight in group["params"] if weight.requires_grad]
        states = 2
        if isinstance(optimizer, torch.optim.SGD):
            states = 1 if optimizer.defaults["momentum"] else 0
        size, host_size = ModelSize.of(model.module, trained), model.ranks.host_size
        return cls(size, model.device.type, model.dtype, states, model.layout, bitwise, host_size=host_size)

    @property
    def trained_on_one_rank(self) -> int:
        """Return the number of trained weights in one rank's shards."""
        model = self.model
        if model.adapter:
            return model.trained // self.layout.shards
        return model.trained * model.on_one_rank(self.layout) // model.weights

    def footprint(self, tokens: int, activation_checkpointing: bool) -> Footprint:
        """Predict the memory for micro-batches of so many tokens, all of them scored, in any step but the first."""
        model, compute = self.model, self.dtype.itemsize
        trained = self.trained_on_one_rank * self.master_bytes
        last_block = BLOCK_BYTES if self.device_type == "cpu" else 0  # see `LeanActivations`
        integer_sums = model.trained * torch.int64.itemsize if self.bitwise else 0
        expanded = model.layer * compute if model.low_bit_bytes else 0
        frozen = sum(x.on_one_rank(self.layout) * compute + x.low_bit_bytes for x in self.frozen_models)
        frozen += sum(x.weights * compute + x.low_bit_bytes for x in self.reward_models)
        return Footprint(
            weights=trained
            + (model.on_one_rank(self.layout) - self.trained_on_one_rank) * compute
            + model.low_bit_bytes,
            gradients=trained + integer_sums,
            optimizer=int(trained * self.optimizer_states),
            frozen_models=frozen,
            weight_copies=self._weight_copies(activation_checkpointing) + expanded,
            activations=tokens * self._activations_per_token(activation_checkpointing) + last_block,
            head=self._head(tokens, activation_checkpointing),
            versions=trained * self.versions,
            vision=self._vision(self.tower) if self.tower else 0,
        )

    @property
    def gathered_bytes(self) -> int:
        """Return the size of all the layers that a rank runs, gathered."""
        model = self.model
        return model.layers * model.running_layer(self.layout) * self.dtype.itemsize

    def _vision(self, tower: TowerSize) -> int:
        trained = int(tower.trained * self.master_bytes * (2 + self.optimizer_states + self.versions))
        cache = FEATURE_CACHE_BYTES if self.device_type == "cpu" and not tower.trained else 0  # it is in the host
        return trained + (tower.weights - tower.trained + tower.activations) * self.dtype.itemsize + cache

    @property
    def master_bytes(self) -> int:
        """Return the number of bytes in one trained weight or gradient."""
        return max(self.dtype.itemsize, 4)

    def _weight_copies(self, activation_checkpointing: bool) -> int:
        model, compute = self.model, self.dtype.itemsize
        layer = model.running_layer(self.layout)
        # An adapter on experts is folded into a copy of their matrices, which then gets a gradient.
        folded = (model.experts.weights // self.layout.expert_parallel) if model.adapter else 0
        folded *= compute * (2 if activation_checkpointing else model.experts.layers + 1)
        if self.layout.shards > 1:
            # What is outside the layers stays gathered. One layer runs while the next arrives and the last is reduced.
            if model.adapter:
                return compute * (model.outside_layers + 2 * layer) + folded
            return self.master_bytes * model.outside_layers + 2 * (compute + self.master_bytes) * layer
        if compute == self.master_bytes:
            return folded
        # Autocast casts each trained weight, and the backward pass needs the cast.
        is_one_at_a_time = activation_checkpointing and not model.adapter
        return compute * (model.layer if is_one_at_a_time else model.trained) + folded

    @property
    def _layer_inputs_per_token(self) -> int:
        model = self.model
        is_narrow = model.adapter and not model.experts.layers  # experts return the dtype of the norm before them
        return model.layers * model.hidden * (self.dtype.itemsize if is_narrow else self.master_bytes)

    def _activations_per_token(self, activation_checkpointing: bool) -> int:
        model, compute = self.model, self.dtype.itemsize
        hidden, query, key, feed_forward = model.hidden, model.query, model.key, model.feed_forward
        if self.layout.expert_parallel > 1:
            feed_forward *= _UNEVEN_LOAD
        # Norms work in the master dtype, and keep their result too if their weight trains.
        norms = 2 * hidden + query + key
        kept = norms * self.master_bytes * (1 if model.adapter else 2)
        # Attention's inputs and output; the gate, its activation and its factor; the input of each matmul.
        kept += compute * (2 * query + 2 * key + 3 * feed_forward)
        kept += compute * (5 * hidden + query + feed_forward)
        in_backward = compute * 3 * feed_forward + self.master_bytes * 3 * hidden

        if activation_checkpointing:
            return self._layer_inputs_per_token + kept + in_backward
        if self.device_type == "cpu" and compute == self.master_bytes:  # see `LeanActivations`
            kept = compute * (4 * hidden + 4 * query + 3 * key + 2 * feed_forward)
        if self.device_type == "cpu" and not self.saves_memory:
            kept = int(kept * _FRAGMENTATION)
        return model.layers * kept + in_backward

    def _head(self, tokens: int, activation_checkpointing: bool) -> int:
        """Return what one chunk's logits and, if the head trains, its gradient add to the peak."""
        model, compute = self.model, self.dtype.itemsize
        chunk = min(tokens, _HEAD_CHUNK_TOKENS[self.device_type])
        is_upcast = self.device_type == "cpu" and compute < self.master_bytes
        bytes_per_logit = compute + self.master_bytes if is_upcast else compute
        logits = chunk * model.vocabulary * bytes_per_logit
        gradient = 0 if model.adapter else model.vocabulary * model.hidden * self.master_bytes
        # With checkpointing, the head's temporaries are gone before a layer is recomputed, and share its room.
        of_one_layer = tokens * (self._activations_per_token(True) - self._layer_inputs_per_token)
        return gradient + max(logits + gradient - of_one_layer * activation_checkpointing, 0)


def _count(weights: Iterable[Tensor]) -> int:
    return sum(weight.numel() for weight in weights)


def _width(config: Any, key: str) -> int:
    """Return a width from the config, or 0 if it has no such key. Of one for each layer, return the largest."""
    if getattr(config, "is_heterogeneous", False):  # then it refuses to give one value for all layers
        return max(_width(layer, key) for layer in config.per_layer_config)
    value = getattr(config, key, None) or 0
    return max(value) if isinstance(value, list | tuple) else value


def _feed_forward_width(config: Any) -> int:
    dense = _width(config, "intermediate_size")
    if (shape := router_shape(config)) is None:
        return dense
    _, experts_per_token = shape
    # A block holds seven tensors of this width. Each expert also holds four copies of the token or its result.
    return experts_per_token * ((_width(config, "moe_intermediate_size") or dense) + config.hidden_size * 4 // 7)

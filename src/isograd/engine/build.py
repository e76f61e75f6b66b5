"""Load a model onto this rank's device, and build its engine and its policy."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from isograd.config.options.training import ModelOptions, TrainConfig
from isograd.core.errors import InputError, require
from isograd.core.ranks import Ranks
from isograd.engine.engine import Engine
from isograd.engine.optimizers import build_optimizer
from isograd.engine.policy import Policy
from isograd.loading.fingerprint import vision_fingerprint
from isograd.loading.open_model import Adapter, base_fingerprint, record_from
from isograd.loading.pretrained import Pretrained
from isograd.loading.scalar_head import freeze_unused_head, new_head
from isograd.lora.adapter import add_lora
from isograd.models.compiled import Compile
from isograd.models.language_model import LanguageModel
from isograd.models.moe.experts import find_experts, splittable_count
from isograd.models.precision import master_and_compute_dtypes
from isograd.models.towers import hide_towers, parts_to_train, tower_weights
from isograd.models.vision.features import FeatureCache
from isograd.parallel.launch import own_device
from isograd.parallel.mesh import RankLayout
from isograd.parallel.placement import place
from isograd.runs.result_record import ResultRecord
from isograd.weight_formats.low_bit import quantisable, quantise
from isograd.weight_formats.rounding import dtype_name, round_matrices


@dataclass
class Loader:
    """Loads all models of a run or a server alike: same device, dtype, quantisation, sharding and micro-batches.

    layout: how the weights lie on the ranks. A run sets it once it has planned its memory.
    may_see_images: says, at the time of loading, whether a model that can read images should be prepared to.
    """

    options: ModelOptions
    ranks: Ranks
    bitwise: bool = False
    quantize: str | None = None
    quantize_others: bool = True
    may_see_images: Callable[[], bool] = lambda: False
    layout: RankLayout = field(default_factory=RankLayout)
    _feature_caches: dict[str, FeatureCache] = field(default_factory=dict)  # by tower

    def weights(self, source: Pretrained, frozen: bool = False, train_tower: str | None = None) -> Any:
        """Return the stock model, still mapped from its files. Its towers are hidden, unless they will train."""
        may_round = source.computed_in not in (None, "bfloat16") and self.options.dtype not in ("float32", "float64")
        if self.layout.shards > 1 and not may_round:  # rounding a weight takes all of it
            source = replace(source, leaves_experts_unread=True)
        stock = source.weights(float64=self.options.dtype == "float64", lazy=True, frozen=frozen)
        if not source.has_adapter:
            hide_towers(stock, but=parts_to_train(stock, train_tower))
        _, dtype = master_and_compute_dtypes(stock, self._dtype, own_device(self.options))
        if dtype == torch.bfloat16 and source.computed_in not in (None, "bfloat16"):
            # Placing it, or autocast, would round to the nearest, and so undo most of what an earlier stage learnt.
            round_matrices(self._weights_of_base(stock, source), dtype, source.computed_in)
        return stock

    def _weights_of_base(self, stock: Any, source: Pretrained) -> list[torch.Tensor]:
        """Return the model's weights, except for an adapter's own and those that will be quantised."""
        quantised = {layer.weight for layer in quantisable(stock).values()} if self.quantize else set()
        in_tower = tower_weights(stock) if self.may_see_images() and not source.has_adapter else []
        return in_tower + [
            weight
            for name, weight in stock.named_parameters()
            if weight not in quantised and not (source.has_adapter and stock.active_adapter in name.split("."))
        ]

    @property
    def _dtype(self) -> torch.dtype | None:
        return getattr(torch, self.options.dtype) if self.options.dtype else None

    def record(self, source: Pretrained, model: LanguageModel, with_base: bool = True) -> ResultRecord:
        """Return what the results of training `model` will record. The source is read now, as its files may change.

        with_base: they may be adapters, which need the fingerprint of their base.
        """
        record = record_from(source, dtype_name(model.dtype)).updated(quantize=self.quantize)
        if not with_base or self.ranks.rank > 0 or not source.is_stored:  # only the first rank writes
            return record
        if isinstance(source, Adapter) and source.has_adapter:
            source = replace(source.base, as_scorer=source.as_scorer)
        return record.updated(base=base_fingerprint(source))

    def image_options(self, source: Pretrained, stock: Any) -> dict[str, Any]:
        """Return the keywords of `wrap` with which a model reads images. Models with one tower share its features."""
        if not (self.may_see_images() and source.takes_images):
            return {}
        try:
            processor = source.image_processor
        except InputError:  # if an image does come, tokenising it gives this error
            return {}
        tower = repr(vision_fingerprint(stock.get_base_model() if hasattr(stock, "peft_config") else stock, processor))
        return {"image_processor": processor, "feature_cache": self._feature_caches.setdefault(tower, FeatureCache())}

    def wrap(self, stock: Any, **options: Any) -> LanguageModel:
        """Move or shard a stock or PEFT model, and wrap it in a `LanguageModel` with these `options`."""
        device, dtype = own_device(self.options), self._dtype
        options.setdefault("compile", bool(self.options.compile))
        if self.quantize:
            quantise(stock, self.quantize, device)
        if self.layout.shards > 1:
            split = self.layout.for_experts(splittable_count(find_experts(stock))).expert_parallel
            options |= {"shard_to": device, "replicas": self.layout.replicas, "expert_parallel": split}
            return LanguageModel(stock, dtype=dtype, ranks=self.ranks, **options)
        place(stock, *master_and_compute_dtypes(stock, dtype, device), device)
        return LanguageModel(stock.to(device), dtype=dtype, ranks=self.ranks, **options)

    def engine(
        self, model: LanguageModel, optimizer: torch.optim.Optimizer | None = None, ranks: Ranks | None = None
    ) -> Engine:
        """Return an engine for the model. It runs on the model's own ranks, unless others are given."""
        return Engine(
            model,
            optimizer,
            micro_batch_tokens=self.options.micro_batch_tokens,
            activation_checkpointing=self.options.activation_checkpointing if optimizer else None,
            share_prefixes=self.options.share_prefixes,
            bitwise=self.bitwise,
            ranks=ranks,
        )

    def quantize_of(self, other: Pretrained) -> str | None:
        """Return how a reference, teacher or reward model is quantised. One trained quantised keeps its own way."""
        return other.quantize or (self.quantize if self.quantize_others else None)

    def frozen_engine(self, source: Pretrained) -> Engine:
        """Load a reference, a teacher or a reward model, and return an engine that only scores."""
        return self.engine(replace(self, quantize=self.quantize_of(source))._frozen(source, compile=False))

    def frozen_policy(self, source: Pretrained) -> Policy:
        """Load a policy for sampling and evaluating only. It does not train, so it needs no float32 weights."""
        model = self._frozen(source, bool(self.options.compile))
        return Policy(self.engine(model, torch.optim.SGD(model.parameters())), {}, source.has_adapter, source)

    def _frozen(self, source: Pretrained, compile: bool) -> LanguageModel:
        head = new_head(source) if source.as_scorer else None
        stock = self.weights(source, frozen=True)
        return self.wrap(stock, value_head=head, compile=compile, **self.image_options(source, stock))

    def policy(
        self,
        source: Pretrained,
        config: TrainConfig,
        value_lr: float | None = None,
        peft_matches: bool = False,
        compile: bool | Compile = False,
        lora_tokens: Callable[[Any], Collection[int]] = lambda _: (),
    ) -> Policy:
        """Load a run's policy as it is at step 0. With a `value_lr` it has a value head.

        peft_matches: see `add_lora`.
        lora_tokens: given the stock model, the ids whose rows train beside a new adapter.
        """
        adds_adapter = bool(config.lora_rank) and not source.has_adapter
        stock = self.weights(source, adds_adapter, config.train_tower)
        if adds_adapter:
            rank, alpha, dropout = config.lora_rank, config.lora_alpha, config.lora_dropout
            assert alpha is not None and dropout is not None
            tokens, whole = lora_tokens(stock), config.lora_whole or ()
            targets, seed, tower = config.lora_targets, config.seed, config.train_tower
            stock = add_lora(stock, rank, alpha, targets, dropout, seed, peft_matches, tokens, whole, tower)
        elif source.as_scorer and not source.has_adapter:
            freeze_unused_head(stock)
        require(
            any(weight.requires_grad for weight in stock.parameters()),
            "no weight of the model requires a gradient. Unfreeze some, load its adapter with is_trainable=True, "
            "or add a new one with lora_rank",
        )
        model = self.wrap(
            stock,
            activation_checkpointing=bool(config.activation_checkpointing),
            value_head=None if value_lr is None else new_head(source),
            compile=compile,
            **self.image_options(source, stock),
        )
        is_adapter = model.module is not model.stock
        weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad or not is_adapter}
        record = self.record(source, model, with_base=is_adapter)
        earlier = {} if config.chat_template else record.template_options  # the source's template has them as defaults
        record = record.updated(template_options=earlier | (config.template_options or {}))
        return Policy(self.engine(model, build_optimizer(config, model, value_lr)), weights, is_adapter, source, record)

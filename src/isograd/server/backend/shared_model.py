"""Hold one copy of the base model, and swap each client's own weights into it for the length of a request."""

import warnings
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from isograd.config.options.serve import ServeConfig
from isograd.core.errors import require
from isograd.data.tokenize.encoder import Encoder
from isograd.engine.build import Loader
from isograd.loading.fingerprint import model_difference
from isograd.loading.open_model import base_fingerprint, open_model
from isograd.lora.adapter import add_lora, lora_config, new_lora_weight, prepare_config_for_saving
from isograd.lora.targets import LoraTargets
from isograd.models.towers import with_wrapper_names
from isograd.parallel.placement import rebound
from isograd.server.backend.adapters import AdapterSpec
from isograd.server.backend.checkpoints import Checkpoint

Parameters = dict[str, nn.Parameter]
_MAX_SLOTS = 8


class _Slot(NamedTuple):
    """Lists the places in the model where the weights of one `AdapterSpec` go."""

    adapter: str | None  # PEFT's name for it. None for the base model's own weights
    # For each weight's name, the (module, attribute) pairs that hold it. A tied weight has several.
    holders: dict[str, list[tuple[nn.Module, str]]]

    def placeholders(self) -> dict[str, Tensor]:
        """Return the weights that the slot holds between requests."""
        return {name: getattr(*holders[0]).detach() for name, holders in self.holders.items()}


class SharedModel:
    """Holds the model and tokenizer of all clients, with one PEFT adapter (a slot) for each spec in recent use.

    fingerprint: identifies the model as the base of the clients' adapters.
    record: says in the clients' exports how they were trained.
    has_own_template: whether the server was given a chat or a response template in place of the tokenizer's.
    """

    def __init__(self, config: ServeConfig, loader: Loader) -> None:
        self._config, self.loader = config, loader
        source = open_model(config.model, config.trust_remote_code).merged()  # clients' adapters go on top
        self.source = replace(source, image_options=config.image_options)
        if config.image_options:
            _ = self.source.image_processor  # which checks the options
        self.fingerprint = base_fingerprint(self.source)
        self.tokenizer = self.new_encoder().tokenizer_if_any  # clients that send only token ids need none
        self.has_own_template = bool(config.chat_template or config.response_template)
        stock = loader.weights(self.source)
        self.targets = LoraTargets(stock)
        self._weight_order = {name: list(module._parameters) for name, module in stock.named_modules()}
        self._wrapped_weights: list[str] = []  # the targets that PEFT wraps as weights, rather than as modules
        self._base_slot = _base_slot(stock)
        with _quiet_peft():
            # No client uses this first adapter. It lets the probe see a model with LoRA.
            self._peft = add_lora(stock, rank=1, alpha=1, targets=[self.targets.head])
        options = loader.image_options(self.source, self._peft)
        self.model = loader.wrap(self._peft, activation_checkpointing=bool(config.activation_checkpointing), **options)
        record = loader.record(self.source, self.model)
        self.record = record.updated(template_options=record.template_options | (config.template_options or {}))
        self._slots: OrderedDict[AdapterSpec, _Slot] = OrderedDict()
        self._slot_numbers = count(1)
        self._active_slot: _Slot | None = None

    def new_encoder(self) -> Encoder:
        """Return an encoder with the server's templates, and a copy of the tokenizer that no other thread uses."""
        encoder = Encoder(
            self.source,
            chat_template=self._config.chat_template,
            template_options=self._config.template_options,
            response_template=self._config.response_template,
        )
        encoder.allow_images()
        return encoder

    def make_room(self) -> None:
        """Free the sampler's cache, unless there is memory to spare."""
        for cache in self.model.caches:
            cache.make_room()

    def new_weights(self, spec: AdapterSpec, seed: int) -> Parameters:
        """Return a newly initialised adapter or, at LoRA rank 0, a copy of the base model's weights."""
        values = self._slot(spec).placeholders()
        if spec.rank:
            generator = torch.Generator().manual_seed(seed)
            values = {name: new_lora_weight(name, value.shape, generator) for name, value in values.items()}
        return self._as_parameters(values)

    def upgrade_and_check(self, checkpoint: Checkpoint) -> Checkpoint:
        """Bring an older checkpoint's weight names up to date, and reject an adapter of other base weights."""
        header, spec, state = checkpoint
        if trained_on := header.get("base_fingerprint"):  # the earliest checkpoints have none
            difference = model_difference(trained_on, self.fingerprint, ignored=set())
            require(
                not difference,
                f"{self._config.model} is not the model that this checkpoint's adapter was trained on: {difference}. "
                "Start the server with that model",
            )
        targets = tuple(with_wrapper_names(self.model.stock, dict.fromkeys(spec.targets)))
        return Checkpoint(header, replace(spec, targets=targets), with_wrapper_names(self.model.stock, state))

    def stored_weights(self, spec: AdapterSpec, state: Mapping[str, Tensor]) -> Parameters:
        """Check a checkpoint's weights against the model, and copy them in the order that `new_weights` uses."""
        stored = {key.removeprefix("weights/"): value for key, value in state.items() if key.startswith("weights/")}
        expected_shapes = {name: value.shape for name, value in self._slot(spec).placeholders().items()}
        stored_shapes = {name: value.shape for name, value in stored.items()}
        require(stored_shapes == expected_shapes, "the checkpoint does not fit this server's model")
        return self._as_parameters({name: stored[name] for name in expected_shapes})

    @contextmanager
    def use_weights(self, spec: AdapterSpec, weights: Mapping[str, nn.Parameter]) -> Iterator[None]:
        """Put these weights into the model for this block. LoRA rank 0 with no weights gives the base model."""
        slot = self._slot(spec)
        self._activate(slot)
        places = [(*holder, weight) for name, weight in weights.items() for holder in slot.holders[name]]
        with rebound(places):
            yield

    def _as_parameters(self, values: Mapping[str, Tensor]) -> Parameters:
        device, dtype = self.model.device, self.model.master_dtype
        return {name: nn.Parameter(value.to(device, dtype, copy=True)) for name, value in values.items()}

    def _activate(self, slot: _Slot) -> None:
        if slot is self._active_slot:
            return
        if slot.adapter is None:
            self._peft.base_model.disable_adapter_layers()
        else:
            self._peft.base_model.enable_adapter_layers()
            self._peft.set_adapter(slot.adapter)
        self._active_slot = slot

    def _slot(self, spec: AdapterSpec) -> _Slot:
        if not spec.rank:
            return self._base_slot
        if spec not in self._slots:
            self._active_slot = None  # adding and deleting change which adapter is on
            with _quiet_peft():
                self._slots[spec] = self._new_slot(spec)
                if len(self._slots) > _MAX_SLOTS:
                    _, least_recent = self._slots.popitem(last=False)
                    self._peft.delete_adapter(least_recent.adapter)
        self._slots.move_to_end(spec)
        return self._slots[spec]

    def _new_slot(self, spec: AdapterSpec) -> _Slot:
        adapter = f"slot{next(self._slot_numbers)}"
        options = self.targets.for_peft(spec.targets)
        if options["target_parameters"] and options["target_parameters"] != self._wrapped_weights:
            self._unwrap_weights()
            self._wrapped_weights = options["target_parameters"]
        self._peft.add_adapter(adapter, lora_config(spec.rank, spec.alpha, options))
        prepare_config_for_saving(self._peft.peft_config[adapter], options["target_modules"])
        holders = {}
        for name, module in self._peft.named_modules():
            if name.endswith((f"lora_A.{adapter}", f"lora_B.{adapter}")):
                stored_name = name.removesuffix(adapter) + "weight"
                holders[stored_name] = [(module, "weight")]
        return _Slot(adapter, holders)

    def _unwrap_weights(self) -> None:
        """Drop the slots on experts and routers, since PEFT lets only one set of such targets exist at a time."""
        if not self._wrapped_weights:
            return
        self._peft.set_adapter("default")  # PEFT breaks if the active adapter is deleted
        for spec in [spec for spec in self._slots if not set(spec.targets).isdisjoint(self._wrapped_weights)]:
            self._peft.delete_adapter(self._slots.pop(spec).adapter)
        stock = self.model.stock
        for name in {target.rpartition(".")[0] for target in self._wrapped_weights}:
            module = stock.get_submodule(name).get_base_layer()
            stock.set_submodule(name, module)
            # A pass through a wrapper reorders the module's weights, and an adapter's names follow their order.
            for attribute in self._weight_order[name]:
                module._parameters[attribute] = module._parameters.pop(attribute)


def _base_slot(stock: Any) -> _Slot:
    slot = _Slot(None, {})
    first_names: dict[nn.Parameter, str] = {}
    for name, weight in stock.named_parameters(remove_duplicate=False):
        module_name, _, attribute = name.rpartition(".")
        stored_name = first_names.setdefault(weight, name)
        slot.holders.setdefault(stored_name, []).append((stock.get_submodule(module_name), attribute))
    return slot


@contextmanager
def _quiet_peft() -> Iterator[None]:
    """Silence PEFT's warnings about tied heads, which matter only to a merge, and about GPT-2's transposed layers."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="peft")
        yield

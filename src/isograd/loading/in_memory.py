"""Train a model that a Python caller has already loaded."""

import copy
import inspect
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
import xxhash
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from typing_extensions import override

from isograd.core.errors import InputError, require
from isograd.loading.fingerprint import weight_hash
from isograd.loading.pretrained import Pretrained
from isograd.lora.settings import require_supported_settings
from isograd.models.towers import hide_towers, with_wrapper_names
from isograd.parallel.placement import whole
from isograd.runs.result_record import ResultRecord
from isograd.weight_formats.rounding import round_weight

# For each model that a training call has returned, this holds the tokenizer and template options that it trained with.
_TRAINED_WITH: WeakKeyDictionary[nn.Module, tuple[Any, dict[str, Any]]] = WeakKeyDictionary()


def remember_training(module: nn.Module, tokenizer: Any, template_options: dict[str, Any]) -> None:
    """Record how a model was trained, so that a later call that is given it renders prompts in the same way."""
    _TRAINED_WITH[module] = tokenizer, template_options


@dataclass(frozen=True)
class LoadedModel(Pretrained):
    """Wraps a caller's model. A run moves, casts, freezes and shards its model, so it works on a copy of this one."""

    module: Any = field(kw_only=True)

    def __post_init__(self) -> None:
        stock = self.module.get_base_model() if hasattr(type(self.module), "get_base_model") else self.module
        require(
            isinstance(stock, PreTrainedModel) and stock.get_output_embeddings() is not None,
            f"expected a name, a folder, or a causal language model from transformers or PEFT, not a "
            f"{type(stock).__name__}. Load it with AutoModelForCausalLM, and do not wrap or compile it",
        )
        require(not stock.config.is_encoder_decoder, "an encoder-decoder model is not a causal language model")
        require(
            not getattr(stock, "is_quantized", False),
            "a quantised model cannot be trained here: load its full-precision weights",
        )
        if stock is self.module:
            require(not self.has_adapter, "it has an adapter inside it: pass the PeftModel, or merge the adapter first")
        else:
            require(self.module.active_peft_config.peft_type == "LORA", "of PEFT's methods, only LoRA is supported")
            require_supported_settings(self.module.active_peft_config.to_dict(), "its adapter")
            _check_one_adapter_is_on(self.module)
            _check_only_adapter_trains(self.module)
        devices = {weight.device for weight in self.module.parameters()}
        require(
            len(devices) == 1 and torch.device("meta") not in devices,
            "its weights must all be on one device: load it without device_map, and use torchrun for several GPUs",
        )
        # A copy of such a function would still run the original's layers, and the copy would get no gradient.
        patched = any(inspect.isfunction(vars(part).get("forward")) for part in self.module.modules())
        require(not patched, "a layer's forward has been replaced by a plain function: load the model afresh")

    @cached_property
    def record(self) -> ResultRecord:
        """Return a record with template options at most, since the caller's weights are taken as they are."""
        _, template_options = _TRAINED_WITH.get(self.module, (None, {}))
        return ResultRecord(template_options=template_options)

    @property
    @override
    def is_stored(self) -> bool:
        return False

    @property
    @override
    def has_adapter(self) -> bool:
        return hasattr(self.module, "peft_config")

    @override
    def folders(self) -> list[str]:
        return [self.module.name_or_path]

    @override
    def score_weight(self) -> None:
        return None

    @override
    def config(self) -> Any:
        return self.module.config

    @override
    def generation_config(self) -> Any:
        return getattr(self.module, "generation_config", None)

    def tokenizer(self) -> Any:
        """Return the tokenizer that the caller gave, or else the one from training, or else the one in its folder."""
        if self.tokenizer_source is not None:
            return super().tokenizer()
        trained_with, _ = _TRAINED_WITH.get(self.module, (None, {}))
        if trained_with is not None:
            return copy.deepcopy(trained_with)
        require(self.module.name_or_path, "the model was not loaded from a folder or the Hub, so pass tokenizer=")
        return Pretrained(self.module.name_or_path, self.remote_code).tokenizer()

    @property
    @override
    def takes_images(self) -> bool:
        return super().takes_images and hasattr(self.module, "get_image_features")

    @property
    @override
    def processor_source(self) -> Pretrained:
        require(self.module.name_or_path, "to read images, the model must be loaded from a folder or the Hub")
        return Pretrained(self.module.name_or_path, self.remote_code)

    def skeleton(self) -> Any:
        """Return the caller's model itself, which must not be changed."""
        return self.module

    def weights(self, float64: bool = False, lazy: bool = False, frozen: bool = False) -> Any:
        """Return a copy on the same device. Weights that the caller froze stay frozen, and share their memory."""
        copies = {}
        for weight in self.module.parameters():
            trains = weight.requires_grad and not frozen
            copies[id(weight)] = nn.Parameter(weight.detach().clone() if trains else weight.detach(), trains)
        model = copy.deepcopy(self.module, memo=copies)
        if float64:
            model.set_experts_implementation("eager")  # grouped matmuls lack float64
        self._resize_embeddings(model)
        return model

    @cached_property
    @override
    def folder(self) -> Path:
        require(self.module.name_or_path, "the model was not loaded from a folder or the Hub")
        return Pretrained(self.module.name_or_path, self.remote_code).folder

    @cached_property
    @override
    def side_files(self) -> list[Path]:
        return self._origin.side_files if self._origin else []

    def other_tensors(self, stock: Any, names: Collection[str]) -> dict[str, Tensor]:
        """Return the towers as the caller holds them, and the stored tensors that transformers did not load."""
        state = self.module.state_dict()
        towers = {name: tensor.to("cpu", copy=True) for name, tensor in state.items() if name not in names}
        unloaded = self._origin.other_tensors(self.module, state.keys()) if self._origin else {}
        return unloaded | revert_weight_conversion(self.module, towers)

    @cached_property
    def _origin(self) -> Pretrained | None:
        """Return the source that the model was loaded from, if it still holds a model of this class and depth."""
        if not self.module.name_or_path:
            return None
        origin = Pretrained(self.module.name_or_path, self.remote_code)
        with suppress(InputError):
            theirs, ours = origin.config(), self.config()
            depths = {getattr(config.get_text_config(), "num_hidden_layers", None) for config in (theirs, ours)}
            if type(theirs) is type(ours) and len(depths) == 1:
                return origin
        return None

    def trained_copy(self, export: Path) -> dict[str, Tensor]:
        """Return the weights of a run's export, under this model's names for them."""
        if self.has_adapter:
            model = self.weights()
            model.load_adapter(export, model.active_adapter, is_trainable=True, torch_device="cpu")
        else:
            model = Pretrained(str(export), self.remote_code).weights(lazy=True)
        return dict(model.named_parameters())

    def base_copy(self) -> Any:
        """Return a frozen copy of the model without its adapter."""
        model = self.weights(frozen=True)
        return model.unload() if self.has_adapter else model

    def is_as_stored(self) -> bool:
        """Return whether loading the model's name gives exactly these weights, apart from any adapter and the dtype."""
        if not self.module.name_or_path:
            return False
        try:
            published = Pretrained(self.module.name_or_path, self.remote_code).weights(lazy=True)
        except InputError:
            return False
        base = self.base_copy()
        held = base.state_dict()
        if type(base) is not type(published):  # for some wrappers, AutoModelForCausalLM loads only the text model
            held = with_wrapper_names(hide_towers(published), held)
        stored = published.state_dict()
        return held.keys() == stored.keys() and all(torch.equal(x, stored[name].to(x)) for name, x in held.items())

    def trainable_hash(self) -> str:
        """Return a hash of the weights that `write_back` changes."""
        hashes = [weight_hash(weight) for weight in self.module.parameters() if weight.requires_grad]
        return xxhash.xxh3_64_hexdigest("".join(hashes).encode())

    @torch.no_grad()
    def write_back(self, trained: Mapping[str, Tensor], computed_in: str | None) -> None:
        """Copy trained weights into the caller's model, rounded by `round_weight`. Every rank must call this."""
        for name, weight in self.module.named_parameters():
            if weight.requires_grad and name in trained:  # a hidden tower is not
                weight.copy_(round_weight(whole(trained[name]), weight.dtype, computed_in))


def _check_one_adapter_is_on(model: Any) -> None:
    """Check that exactly one adapter is active. A run saves only one, which must give the trained model by itself."""
    status = model.get_model_status()
    require(
        status.enabled is True and len(status.active_adapters) == 1 and not status.merged_adapters,
        "exactly one of its adapters must be active, and none merged or disabled: see PEFT's get_model_status",
    )


def _check_only_adapter_trains(model: Any) -> None:
    """Check that only the adapter's weights are trainable, since PEFT would not save any others."""
    saves_biases = model.active_peft_config.bias != "none"
    for name, weight in model.named_parameters():
        is_saved = model.active_adapter in name.split(".") or (saves_biases and name.endswith(".bias"))
        require(
            is_saved or not weight.requires_grad,
            f"{name} requires a gradient, but is not part of the adapter. Freeze it, or list it in modules_to_save",
        )

"""Keep copies of the weights in the form that decodes fastest. The trainer's own weights are never changed."""

from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from isograd.core.errors import needing_extra, require
from isograd.core.lora_layer import adapted_linear, has_plain_adapter, is_lora_layer
from isograd.models.forwards import wrapping_forward
from isograd.models.language_model import LanguageModel
from isograd.models.moe.experts import find_experts
from isograd.parallel.placement import rebound


class _Copy(NamedTuple):
    source: Tensor
    value: Tensor
    version: Hashable


class DecodingWeights:
    """Caches cast or quantised weights. A trained weight is copied once for each version, a frozen one only once."""

    def __init__(self, model: LanguageModel, int8: bool) -> None:
        self._model, self._int8 = model, int8
        self._version: Hashable = None
        self._copies: dict[tuple[nn.Module, str], _Copy] = {}  # by the module and attribute that they replace

    @property
    def nbytes(self) -> int:
        """Return the size of all copies."""
        return sum(copy.value.nbytes for copy in self._copies.values())

    def clear(self) -> None:
        """Drop all copies."""
        self._copies.clear()

    @contextmanager
    def in_use(self, version: Hashable) -> Iterator[None]:
        """In this block the model runs on the copies."""
        model, self._version = self._model, version
        with ExitStack() as restore:
            if self._int8:
                layers = _plain_linear_layers(model)
                require(layers, f"int8 sampling needs nn.Linear layers, and {type(model.stock).__name__} has none")
                copies = [self._replacement(layer, "weight", to_int8=True) for layer in layers]
                restore.enter_context(rebound(copies))
            if model.dtype != model.master_dtype:  # autocast would cast them for every token
                copies = [self._replacement(module, name) for module, name in _autocast_weights(model)]
                restore.enter_context(rebound(copies))
                for layer in () if self._int8 else _plain_lora_layers(model):
                    restore.enter_context(wrapping_forward(layer, partial(_in_fewer_kernels, layer)))
            yield

    def _replacement(self, module: nn.Module, name: str, to_int8: bool = False) -> tuple[nn.Module, str, Tensor]:
        """Return an entry for `rebound`. Each module gets its own copy, as the head may be tied to the embeddings."""
        weight = getattr(module, name)
        copy = self._copies.get((module, name))
        if copy and copy.source is weight and (copy.version == self._version or not weight.requires_grad):
            return module, name, copy.value
        if copy and not to_int8 and copy.value.shape == weight.shape:
            value = copy.value.copy_(weight.detach())  # in place, where the CUDA graphs read it
        else:
            cast = weight.detach().to(self._model.dtype)
            value = _quantise_to_int8(cast) if to_int8 else cast
        self._copies[module, name] = _Copy(weight, value, self._version)
        return module, name, value


def _plain_linear_layers(model: LanguageModel) -> list[nn.Linear]:
    """Return the linear layers, except the head, LoRA's layers, and any whose `forward` has been replaced."""
    head = set(model.stock.get_output_embeddings().modules())
    return [
        module
        for name, module in model.stock.named_modules()
        if type(module) is nn.Linear and module not in head and "lora_" not in name and "forward" not in vars(module)
    ]


def _plain_lora_layers(model: LanguageModel) -> Iterator[nn.Module]:
    """Yield the LoRA layers that have a plain adapter, and whose `forward` has not been replaced."""
    layers: Iterator[Any] = filter(is_lora_layer, model.stock.modules())
    for layer in layers:
        if has_plain_adapter(layer) and "forward" not in vars(layer):
            yield layer


def _in_fewer_kernels(layer: Any, _stock_forward: Any, x: Tensor) -> Tensor:
    """Run a LoRA layer whose weights are all cast already."""
    return adapted_linear(layer, x.to(layer.base_layer.weight.dtype))


def _autocast_weights(model: LanguageModel) -> Iterator[tuple[nn.Module, str]]:
    """Yield the weights of linear layers and experts that are stored in a wider dtype than the model computes in."""
    linear = [module for module in model.stock.modules() if type(module) is nn.Linear]
    for module in (*linear, *find_experts(model.stock)):
        for name, weight in list(module.named_parameters(recurse=False)):
            if weight.dtype != model.dtype and (isinstance(module, nn.Linear) or weight.ndim == 3):
                yield module, name


def _quantise_to_int8(weight: Tensor) -> Tensor:
    """Quantise a weight with a scale for each row. Quantising activations would make a sample depend on its batch."""
    with needing_extra("int8"):
        from torchao.quantization import Int8WeightOnlyConfig, quantize_

    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = nn.Parameter(weight, requires_grad=False)
    # torchao's inductor settings would switch the whole process to TF32.
    quantize_(layer, Int8WeightOnlyConfig(set_inductor_config=False))
    # On a CPU torchao would dequantise the weights for each matmul, and once is enough.
    return layer.weight.dequantize() if weight.is_cpu else layer.weight

"""The weights in the form that decodes fastest. Each copy is made once, and the trainer's own are never touched."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from torch import Tensor, nn

from isograd.core.errors import needing_extra, require
from isograd.engine.weights import rebound
from isograd.models.experts import find_experts
from isograd.models.language_model import LanguageModel


class _Copy(NamedTuple):
    source: Tensor
    value: Tensor


class DecodingWeights:
    """Copies of trained weights last for one version. Those of frozen ones serve all, as under LoRA."""

    def __init__(self, model: LanguageModel, int8: bool) -> None:
        self._model, self._int8 = model, int8
        self._version: Hashable = None
        self._copies: dict[tuple[nn.Module, str], _Copy] = {}  # by the module and attribute that they stand in for

    @property
    def nbytes(self) -> int:
        """Of all copies."""
        return sum(copy.value.nbytes for copy in self._copies.values())

    def clear(self) -> None:
        """Drop all copies."""
        self._copies.clear()

    @contextmanager
    def in_use(self, version: Hashable) -> Iterator[None]:
        """In this block the model runs on the copies."""
        if version != self._version:
            self._copies = {place: copy for place, copy in self._copies.items() if not copy.source.requires_grad}
            self._version = version
        model = self._model
        with ExitStack() as restore:
            if self._int8:
                layers = _plain_linear_layers(model)
                require(layers, f"int8 sampling needs nn.Linear layers, and {type(model.stock).__name__} has none")
                copies = [self._copy(layer, "weight", lambda weight: _int8(weight.to(model.dtype))) for layer in layers]
                restore.enter_context(rebound(copies))
            if model.dtype != model.master_dtype:  # autocast would cast them for every token
                places = _autocast_weights(model)
                copies = [self._copy(module, name, lambda weight: weight.to(model.dtype)) for module, name in places]
                restore.enter_context(rebound(copies))
            yield

    def _copy(self, module: nn.Module, name: str, make: Callable[[Tensor], Tensor]) -> tuple[nn.Module, str, Tensor]:
        """Return a replacement for `rebound`. Each module has its own, since an embedding may be tied to the head."""
        weight = getattr(module, name)
        copy = self._copies.get((module, name))
        if copy is None or copy.source is not weight:
            copy = self._copies[module, name] = _Copy(weight, make(weight.detach()))
        return module, name, copy.value


def _plain_linear_layers(model: LanguageModel) -> list[nn.Linear]:
    """All but the head, LoRA's own, and any whose forward somebody else has replaced."""
    head = set(model.stock.get_output_embeddings().modules())
    return [
        module
        for name, module in model.stock.named_modules()
        if type(module) is nn.Linear and module not in head and "lora_" not in name and "forward" not in vars(module)
    ]


def _autocast_weights(model: LanguageModel) -> Iterator[tuple[nn.Module, str]]:
    """The trained weights of linear layers and experts, which are stored wider than they are multiplied."""
    linear = [module for module in model.stock.modules() if type(module) is nn.Linear]
    for module in (*linear, *find_experts(model.stock)):
        for name, weight in list(module.named_parameters(recurse=False)):
            if weight.dtype != model.dtype and (isinstance(module, nn.Linear) or weight.ndim == 3):
                yield module, name


def _int8(weight: Tensor) -> Tensor:
    """Weights only, with a scale for each output row: a scale over activations would tie a sample to its batch."""
    with needing_extra("int8"):
        from torchao.quantization import Int8WeightOnlyConfig, quantize_

    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = nn.Parameter(weight, requires_grad=False)
    # torchao's inductor settings would switch the whole process to TF32.
    quantize_(layer, Int8WeightOnlyConfig(set_inductor_config=False))
    # On a CPU torchao would dequantise the weights for each matmul, and once is enough.
    return layer.weight.dequantize() if weight.is_cpu else layer.weight

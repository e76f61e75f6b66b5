"""Frozen linear layers in 4 or 8 bits, stored by bitsandbytes and expanded for each matmul.

Only weights are quantised. LLM.int8() quantises activations too, by outliers that it finds in the whole micro-batch,
so that one sequence's gradient would depend on its neighbours.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from transformers.modeling_layers import GradientCheckpointingLayer

from isograd.core.errors import needing_extra, notify, require
from isograd.models.experts import find_experts

_NF4_BLOCK = 64  # weights that share a float32 scale
_INT8_LARGEST = 127
BYTES_PER_WEIGHT = {"nf4": 1 / 2 + 4 / _NF4_BLOCK, "int8": 1.0}


def bitsandbytes() -> Any:
    """The library, or an error that names its extra."""
    with needing_extra("quantize"):
        import bitsandbytes
    return bitsandbytes


class LowBitLinear(nn.Module):
    """Stands in for a frozen `nn.Linear`. Its codes and scales are no parameters: they stay whole on `device`."""

    def __init__(self, linear: nn.Linear, kind: str, device: torch.device) -> None:
        super().__init__()
        self.in_features, self.out_features, self.bias = linear.in_features, linear.out_features, linear.bias
        self.kind = kind
        weight, functional = linear.weight.detach().to(device), bitsandbytes().functional
        if kind == "nf4":
            weight = weight.float() if weight.dtype == torch.float64 else weight
            self.codes, state = functional.quantize_4bit(weight, blocksize=_NF4_BLOCK, quant_type="nf4")
            self.scales = state.absmax
        else:
            self.codes, largest, _ = functional.int8_vectorwise_quant(weight.half())  # all that its CUDA kernel takes
            self.scales = largest[:, None] / _INT8_LARGEST

    @property
    def nbytes(self) -> int:
        """Of the quantised weight."""
        return self.codes.nbytes + self.scales.nbytes

    @property
    def weight(self) -> Tensor:
        """For a model that reads a layer's weight rather than calling it."""
        return self.expanded(torch.float32)

    def expanded(self, dtype: torch.dtype) -> Tensor:
        """The weight that the codes stand for, [out_features, in_features]."""
        if self.kind == "int8":
            return (self.codes * self.scales).to(dtype)
        functional, shape = bitsandbytes().functional, torch.Size([self.out_features, self.in_features])
        kernel_dtype = torch.float32 if dtype == torch.float64 else dtype
        state = functional.QuantState(self.scales, shape, blocksize=_NF4_BLOCK, quant_type="nf4", dtype=kernel_dtype)
        return functional.dequantize_4bit(self.codes, state).to(dtype)

    def forward(self, inputs: Tensor) -> Tensor:
        """As `nn.Linear`, also under autocast."""
        if torch.is_autocast_enabled(inputs.device.type):
            inputs = inputs.to(torch.get_autocast_dtype(inputs.device.type))
        outputs = _Matmul.apply(inputs, self)
        return outputs if self.bias is None else outputs + self.bias.to(outputs.dtype)


class _Matmul(torch.autograd.Function):
    """Expands the weight again in the backward pass. Autograd would keep it, and so all layers' at once."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, layer: LowBitLinear) -> Tensor:
        context.layer = layer
        return inputs @ layer.expanded(inputs.dtype).T

    @staticmethod
    @once_differentiable
    def backward(context: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad @ context.layer.expanded(grad.dtype), None


def quantisable(model: nn.Module) -> dict[str, nn.Linear]:
    """The plain linear layers inside the blocks of a stock or PEFT model, but not an adapter's own. By name."""
    found = {
        f"{block_name}.{name}": module
        for block_name, block in model.named_modules()
        if isinstance(block, GradientCheckpointingLayer)
        for name, module in block.named_modules()
        if type(module) is nn.Linear and "lora_" not in name and "modules_to_save" not in name
    }
    require(found, f"quantize applies to the nn.Linear layers of a model's blocks, and {type(model).__name__} has none")
    return found


def quantise(model: nn.Module, kind: str, device: torch.device) -> None:
    """Replace those layers one by one, so that the device never holds more than one of them in full."""
    for name, linear in quantisable(model).items():
        model.set_submodule(name, LowBitLinear(linear, kind, device))
    if find_experts(model):
        notify("quantize leaves a mixture's experts as they are, and those are most of its weights")


def round_as_quantised(model: nn.Module, kind: str) -> None:
    """Give those layers, in their own type, the values that they have when quantised."""
    for linear in quantisable(model).values():
        linear.weight.data = LowBitLinear(linear, kind, linear.weight.device).expanded(linear.weight.dtype)

"""Hold frozen linear layers in 4 or 8 bits. bitsandbytes quantises them, and they are dequantised for each matmul.

Only weights are quantised. LLM.int8() also quantises activations, using outliers that it finds in the whole
micro-batch, so one sequence's gradient would depend on the other sequences.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from transformers.modeling_layers import GradientCheckpointingLayer

from isograd.core.errors import needing_extra, notify, require
from isograd.models.moe.experts import find_experts
from isograd.models.towers import tower_weights

_NF4_BLOCK = 64  # weights that share a float32 scale
_INT8_LARGEST = 127
BYTES_PER_WEIGHT = {"nf4": 1 / 2 + 4 / _NF4_BLOCK, "int8": 1.0}


def _bitsandbytes() -> Any:
    with needing_extra("quantize"):
        from bitsandbytes import functional
    return functional


class LowBitLinear(nn.Module):
    """Replaces a frozen `nn.Linear`. Its codes and scales are not parameters, so they stay unsharded on `device`."""

    def __init__(self, linear: nn.Linear, kind: str, device: torch.device) -> None:
        super().__init__()
        self.in_features, self.out_features, self.bias = linear.in_features, linear.out_features, linear.bias
        self.kind = kind
        weight, functional = linear.weight.detach().to(device), _bitsandbytes()
        if kind == "nf4":
            weight = weight.float() if weight.dtype == torch.float64 else weight
            self.codes, state = functional.quantize_4bit(weight, blocksize=_NF4_BLOCK, quant_type="nf4")
            self.scales = state.absmax
        else:
            self.codes, largest, _ = functional.int8_vectorwise_quant(weight.half())  # its CUDA kernel needs float16
            self.scales = largest[:, None] / _INT8_LARGEST

    @property
    def nbytes(self) -> int:
        """Return the size of the quantised weight."""
        return self.codes.nbytes + self.scales.nbytes

    @property
    def weight(self) -> Tensor:
        """Return the weight in float32, for a model that reads a layer's weight instead of calling the layer."""
        return self.dequantised(torch.float32)

    def dequantised(self, dtype: torch.dtype) -> Tensor:
        """Return the weight that the codes stand for, of shape [out_features, in_features]."""
        if self.kind == "int8":
            return (self.codes * self.scales).to(dtype)
        functional, shape = _bitsandbytes(), torch.Size([self.out_features, self.in_features])
        kernel_dtype = torch.float32 if dtype == torch.float64 else dtype
        state = functional.QuantState(self.scales, shape, blocksize=_NF4_BLOCK, quant_type="nf4", dtype=kernel_dtype)
        return functional.dequantize_4bit(self.codes, state).to(dtype)

    def forward(self, inputs: Tensor) -> Tensor:
        """Compute what `nn.Linear` would, with or without autocast."""
        if torch.is_autocast_enabled(inputs.device.type):
            inputs = inputs.to(torch.get_autocast_dtype(inputs.device.type))
        outputs = _Matmul.apply(inputs, self)
        return outputs if self.bias is None else outputs + self.bias.to(outputs.dtype)


class _Matmul(torch.autograd.Function):
    """Dequantises the weight again in the backward pass. Autograd would keep every layer's full weight in memory."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, layer: LowBitLinear) -> Tensor:
        context.layer = layer
        return inputs @ layer.dequantised(inputs.dtype).T

    @staticmethod
    @once_differentiable
    def backward(context: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad @ context.layer.dequantised(grad.dtype), None


def quantisable(model: Any) -> dict[str, nn.Linear]:
    """Return the plain linear layers in a model's blocks by name. Those of adapters and towers are left out."""
    in_towers = set(tower_weights(model.get_base_model() if hasattr(model, "peft_config") else model))
    found = {
        f"{block_name}.{name}": module
        for block_name, block in model.named_modules()
        if isinstance(block, GradientCheckpointingLayer)
        for name, module in block.named_modules()
        if type(module) is nn.Linear and "lora_" not in name and "modules_to_save" not in name
        if module.weight not in in_towers
    }
    require(found, f"quantize applies to the nn.Linear layers of a model's blocks, and {type(model).__name__} has none")
    return found


def quantise(model: nn.Module, kind: str, device: torch.device) -> None:
    """Quantise the linear layers one by one, so that the device never holds more than one in full precision."""
    for name, linear in quantisable(model).items():
        model.set_submodule(name, LowBitLinear(linear, kind, device))
    if find_experts(model):
        notify("quantize leaves a mixture's experts as they are, and those are most of its weights")


def round_as_quantised(model: nn.Module, kind: str) -> None:
    """Give the linear layers the values that they would have if quantised, without changing their dtype."""
    for linear in quantisable(model).values():
        linear.weight.data = LowBitLinear(linear, kind, linear.weight.device).dequantised(linear.weight.dtype)

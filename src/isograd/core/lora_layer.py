"""Run PEFT's linear LoRA layer in three matmuls and nothing else. Its own `forward` also casts, scales and adds."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn


def is_lora_layer(module: nn.Module) -> bool:
    """Return whether this is PEFT's LoRA layer around a stock linear layer."""
    kind = type(module)
    return (
        f"{kind.__module__}.{kind.__name__}" == "peft.tuners.lora.layer.Linear" and type(module.base_layer) is nn.Linear
    )


def has_plain_adapter(layer: Any) -> bool:
    """Return whether such a layer now adds one adapter, with no dropout, bias or variant such as DoRA."""
    if layer.disable_adapters or layer.merged or len(layer.active_adapters) != 1:
        return False
    (adapter,) = layer.active_adapters
    is_plain = adapter in layer.lora_A and adapter not in layer.lora_variant and not layer.lora_bias[adapter]
    return is_plain and type(layer.lora_dropout[adapter]) is nn.Identity and "forward" not in vars(layer.base_layer)


def adapted_linear(layer: Any, x: Tensor, matmul: Callable[[Tensor, Tensor], Tensor] = nn.functional.linear) -> Tensor:
    """Add a plain adapter's product into the base's, which `matmul` computes. All operands must have one dtype."""
    base, rows = layer.base_layer, x.reshape(-1, x.shape[-1])
    (adapter,) = layer.active_adapters
    output = matmul(rows, base.weight)
    output.addmm_(rows @ layer.lora_A[adapter].weight.T, layer.lora_B[adapter].weight.T, alpha=layer.scaling[adapter])
    return (output if base.bias is None else output + base.bias).view(*x.shape[:-1], base.out_features)

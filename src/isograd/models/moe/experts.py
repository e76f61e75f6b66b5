"""Make the experts of a mixture-of-experts model compute in the autocast dtype.

transformers runs them as grouped matmuls in their weights' dtype, which autocast does not cover. Trained weights are
float32, for which CUDA has no grouped kernel, so torch would loop over the experts and wait for the host.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ExpertsInterface, grouped_mm_experts_forward

_NAME = "isograd"
_GROUPED = ("auto", "grouped_mm")  # the implementations that take grouped matmuls
_ROW_BYTES = 16  # a grouped matmul's rows must be a multiple of this


def find_experts(model: nn.Module) -> list[nn.Module]:
    """Return the modules that hold a layer's experts as stacked matrices and use transformers' ExpertsInterface."""
    return [module for module in model.modules() if {"config", "has_gate", "is_transposed"} <= vars(module).keys()]


def adapters_on(experts: nn.Module, around: nn.Module) -> list[Any]:
    """Return PEFT's wrappers of a module of experts, one for each adapted weight, from a module that holds them."""
    wrappers: list[Any] = [module for module in around.modules() if hasattr(module, "get_delta_factors")]
    return [wrapper for wrapper in wrappers if wrapper.get_base_layer() is experts]


def is_splittable(experts: nn.Module) -> bool:
    """Return whether each of the module's weights stacks one part for each expert, so that ranks can divide them."""
    count = getattr(experts, "num_experts", None)
    return all("." not in name and x.ndim > 1 and len(x) == count for name, x in experts.named_parameters())


def splittable_count(experts: Sequence[Any]) -> int:
    """Return the number of experts in each of these modules, or 0 unless there are some and all can be split."""
    return math.gcd(*(module.num_experts for module in experts)) if all(map(is_splittable, experts)) else 0


@contextmanager
def experts_computing_in(dtype: torch.dtype, experts: list[Any]) -> Iterator[None]:
    """Make the experts compute in `dtype` within this block, which must run under autocast to that dtype."""
    with ExitStack() as restore:
        for module in experts:
            config = module.config  # layers share it
            name = _implementation(module, dtype) if config._experts_implementation in _GROUPED else None
            if name:
                restore.callback(setattr, config, "_experts_implementation", config._experts_implementation)
                config._experts_implementation = name
        yield


def _implementation(experts: nn.Module, dtype: torch.dtype) -> str | None:
    """Return the name of the implementation that must replace the stock grouped matmuls, or None to keep them."""
    matrices = [weight for weight in experts.parameters() if weight.ndim == 3]
    row_bytes = [size * dtype.itemsize for weight in matrices for size in weight.shape[1:]]
    if any(size % _ROW_BYTES != 0 for size in row_bytes):
        return "eager"  # a loop of linear layers, which autocast covers
    return _NAME if any(weight.dtype != dtype for weight in matrices) else None


class _CastMatrices:
    """Stands in for a module of experts, and casts its stacked matrices to `dtype` as they are read."""

    def __init__(self, experts: nn.Module, dtype: torch.dtype) -> None:
        self._experts, self._dtype = experts, dtype

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._experts, name)
        return value.to(self._dtype) if isinstance(value, Tensor) and value.ndim == 3 else value


def _autocast_forward(experts: nn.Module, hidden: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    dtype = torch.get_autocast_dtype(hidden.device.type)
    output = grouped_mm_experts_forward(_CastMatrices(experts, dtype), hidden.to(dtype), top_k_index, top_k_weights)
    return output.to(hidden.dtype)


ExpertsInterface.register(_NAME, _autocast_forward)

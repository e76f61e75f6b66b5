"""Choose the dtypes in which a model's weights are stored and its layers compute."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


class _KeepFloat64(TorchFunctionMode):
    """Keeps float64 where stock norms, routers and softmaxes cast to float32, which would limit accuracy to 1e-7."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if args and isinstance(args[0], Tensor) and args[0].dtype == torch.float64:
            if func is Tensor.float:
                return args[0]
            args = tuple(torch.float64 if arg is torch.float32 else arg for arg in args)
            kwargs = {name: torch.float64 if arg is torch.float32 else arg for name, arg in kwargs.items()}
        return func(*args, **kwargs)


def master_and_compute_dtypes(
    model: nn.Module, dtype: torch.dtype | None, device: torch.device
) -> tuple[torch.dtype, torch.dtype]:
    """Return the dtype of the trainable weights and the dtype that the layers compute in, given the one asked for."""
    if (dtype or next(model.parameters()).dtype) == torch.float64:
        return torch.float64, torch.float64
    default = torch.bfloat16 if device.type == "cuda" else torch.float32
    return torch.float32, dtype or default


def computing_in(dtype: torch.dtype, device: torch.device) -> AbstractContextManager[Any]:
    """Return a context in which a stock model computes in `dtype`: autocast for bfloat16, no downcasts for float64."""
    if dtype == torch.bfloat16:
        # Autocast's cache would keep a copy of every weight until the outermost block ends, which may be the caller's.
        # It would return stale weights after an update, and weights without gradient if it was filled under no_grad.
        return torch.autocast(device.type, dtype, cache_enabled=False)
    return _KeepFloat64() if dtype == torch.float64 else nullcontext()

"""Choose the fastest float32 matmul for this CPU.

No library wins everywhere: MKL, which torch uses, leaves AVX-512 unused on some CPUs where oneDNN does not, and neither
suits few rows. So the candidates for each kind of call are timed once, when that kind first occurs.
"""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from isograd.core.lora_layer import adapted_linear, has_plain_adapter, is_lora_layer
from isograd.cpu.kernels import FEWEST_OUTPUTS, OPERATORS, c_library, few_rows_matmul

Kernel = Callable[[Tensor, Tensor], Tensor]  # maps (x, weight) to x @ weight.T

_FEW_ROWS = 96
# Smaller weights gain too little to pay for the call.
_FEWEST_WEIGHTS = 2**16
# The (rows, inputs, outputs) to time. With few rows the weight is too large for the CPU's cache, as it is in decoding.
_FEW_ROWS_SHAPE, _MANY_ROWS_SHAPE = (16, 768, 16384), (1024, 768, 1536)
_BLOCK_ROWS = 2048
_TIMED_ROUNDS = 4
# To win, a candidate must take less than this fraction of the best earlier one's time. Otherwise noise would decide.
_CLEAR_WIN = 0.85


def _by_torch(x: Tensor, weight: Tensor) -> Tensor:
    return x @ weight.T


def _by_torch_weight_first(x: Tensor, weight: Tensor) -> Tensor:
    return (weight @ x.T).T.clone(memory_format=torch.contiguous_format)  # never a view, so that LoRA can add to it


def _by_onednn(x: Tensor, weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")


def candidates(few_rows: bool) -> Iterator[Kernel]:
    """Yield the matmul kernels that can run on this machine."""
    yield _by_torch
    if torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        yield _by_onednn
    if few_rows:
        yield _by_torch_weight_first
        if c_library():
            yield few_rows_matmul


@cache
def _fastest(few_rows: bool, x_by_rows: bool, weight_by_rows: bool) -> Kernel:
    """Time the candidates and return the fastest. Each operand is stored row by row, or else column by column."""
    rows, inputs, outputs = _FEW_ROWS_SHAPE if few_rows else _MANY_ROWS_SHAPE

    def operand(length: int, by_rows: bool) -> Tensor:
        ones = torch.ones(length * inputs, dtype=torch.float32, device="cpu")
        return ones.view(length, inputs) if by_rows else ones.view(inputs, length).T

    x, weight = operand(rows, x_by_rows), operand(outputs, weight_by_rows)
    seconds = dict.fromkeys(candidates(few_rows), math.inf)
    for _ in range(_TIMED_ROUNDS):
        for kernel in seconds:
            started = time.perf_counter()
            kernel(x, weight)
            seconds[kernel] = min(seconds[kernel], time.perf_counter() - started)
    best: Kernel = _by_torch
    for kernel in seconds:
        if seconds[kernel] < _CLEAR_WIN * seconds[best]:
            best = kernel
    return best


def _kernel_for(x: Tensor, weight: Tensor) -> Kernel:
    if not x.numel() or not weight.numel():
        return _by_torch
    x_by_rows, weight_by_rows = x.stride(1) == 1, weight.stride(1) == 1
    if x.shape[0] <= _FEW_ROWS and weight_by_rows and weight.shape[0] >= FEWEST_OUTPUTS:
        return _fastest(True, True, True)
    return _fastest(False, x_by_rows, weight_by_rows)


def _matmul(x: Tensor, weight: Tensor) -> Tensor:
    return _kernel_for(x, weight)(x, weight)


def fastest_addmm_(output: Tensor, left: Tensor, right: Tensor, beta: int = 1) -> Tensor:
    """Do what `Tensor.addmm_` does with a beta of 0 or 1, by the fastest kernel. It suits a head's long output."""
    kernel = _kernel_for(left, right.T)
    if kernel is _by_torch:
        return output.addmm_(left, right, beta=beta)
    # The other kernels return a new tensor, so they run on blocks of rows whose result stays in the CPU's cache.
    for block, rows in zip(output.split(_BLOCK_ROWS), left.split(_BLOCK_ROWS), strict=True):
        write = block.add_ if beta else block.copy_
        write(kernel(rows, right.T))
    return output


OPERATORS.define("matmul(Tensor x, Tensor weight) -> Tensor", tags=[torch.Tag.needs_exact_strides])
OPERATORS.impl("matmul", _matmul, "CPU")
OPERATORS.impl("matmul", lambda x, weight: x.new_empty(x.shape[0], weight.shape[0]), "Meta")


def _without_grad(x: Tensor, weight: Tensor) -> Tensor:
    """Multiply by the fastest kernel. Only `torch.compile` needs the operator, whose dispatch slows a decoding step."""
    return torch.ops.isograd.matmul.default(x, weight) if torch.compiler.is_compiling() else _matmul(x, weight)


class _Matmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        x_needs_grad, weight_needs_grad = ctx.needs_input_grad
        ctx.save_for_backward(x if weight_needs_grad else None, weight if x_needs_grad else None)
        return _without_grad(x, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        x_grad = None if weight is None else _without_grad(grad, weight.T)
        weight_grad = None if x is None else _without_grad(grad.T, x.T)
        return x_grad, weight_grad


def _product(x: Tensor, weight: Tensor) -> Tensor:
    """Return `x @ weight.T` for two matrices, with a gradient if those are enabled."""
    return _Matmul.apply(x, weight) if torch.is_grad_enabled() else _without_grad(x, weight)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `torch.nn.functional.linear`, by the fastest kernel if both operands are float32."""
    if x.dtype != torch.float32 or weight.dtype != torch.float32:
        return nn.functional.linear(x, weight, bias)
    output = _product(x.reshape(-1, x.shape[-1]), weight).view(*x.shape[:-1], weight.shape[0])
    return output if bias is None else output + bias


def is_worth_tuning(weight: Tensor) -> bool:
    """Return whether a matmul with this weight takes long enough to gain from a tuned kernel."""
    return weight.numel() >= _FEWEST_WEIGHTS


def _forward(layer: nn.Linear, x: Tensor) -> Tensor:
    return linear(x, layer.weight, layer.bias)


def _adapted_forward(layer: Any, x: Tensor) -> Tensor:
    if x.dtype != torch.float32 or layer.base_layer.weight.dtype != torch.float32:
        return type(layer).forward(layer, x)
    return adapted_linear(layer, x, _product)


def tunable_layers(model: nn.Module) -> list[nn.Module]:
    """Return the linear layers that are worth tuning, and the LoRA layers around them."""

    def is_tunable(module: Any) -> bool:
        inner = module.base_layer if is_lora_layer(module) else module
        return type(inner) is nn.Linear and is_worth_tuning(inner.weight)

    return list(filter(is_tunable, model.modules()))


@contextmanager
def fastest_matmuls(layers: Sequence[nn.Module]) -> Iterator[None]:
    """Make these `tunable_layers` use the fastest kernels within this block, unless their `forward` is replaced."""
    plain = [x for x in layers if "forward" not in vars(x) and (type(x) is nn.Linear or has_plain_adapter(x))]
    try:
        for layer in plain:
            vars(layer)["forward"] = MethodType(_forward if type(layer) is nn.Linear else _adapted_forward, layer)
        yield
    finally:
        for layer in plain:
            vars(layer).pop("forward", None)

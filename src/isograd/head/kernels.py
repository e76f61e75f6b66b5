"""Compute the head's outputs in Triton, with one read of the logits, and overwrite the logits with their gradient."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from isograd.head.options import SOFTMAX_OUTPUTS
from isograd.head.rows import BackwardFn

_BLOCK = 4096


@triton.jit
def _tempered(raw: tl.tensor, cap: float, temperature: float, CAPPED: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return a logit after the soft cap and the temperature, and its derivative with respect to the raw logit."""
    value = raw.to(tl.float32)
    slope = value * 0 + 1 / temperature
    if CAPPED:
        tanh = 2 * tl.sigmoid(2 * value / cap) - 1
        value = cap * tanh
        slope = slope * (1 - tanh * tanh)
    return value / temperature, slope


@triton.jit
def forward(
    logits: tl.tensor,
    targets: tl.tensor,
    outputs: tl.tensor,
    rows: int,
    cap: float,
    temperature: float,
    VOCABULARY: tl.constexpr,
    CAPPED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write one row's log-probability, log-sum-exp and entropy to `outputs`, [3, rows]. Each row has a program."""
    row = tl.program_id(0).to(tl.int64)
    logits += row * VOCABULARY
    # This is an online softmax. `sum_exp` sums exp(z - row_max), and `moment` sums (z - row_max) exp(z - row_max).
    row_max, _ = _tempered(tl.load(logits), cap, temperature, CAPPED)
    sum_exp = row_max * 0
    moment = row_max * 0
    for start in range(0, VOCABULARY, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        inside = columns < VOCABULARY
        z, _slope = _tempered(tl.load(logits + columns, inside, 0), cap, temperature, CAPPED)
        new_max = tl.maximum(row_max, tl.max(tl.where(inside, z, row_max), 0))
        z = tl.where(inside, z - new_max, 0)
        exps = tl.where(inside, tl.exp(z), 0)
        rescale = tl.exp(row_max - new_max)
        moment = rescale * (moment + (row_max - new_max) * sum_exp) + tl.sum(z * exps, 0)
        sum_exp = rescale * sum_exp + tl.sum(exps, 0)
        row_max = new_max
    target_logit, _ = _tempered(tl.load(logits + tl.load(targets + row)), cap, temperature, CAPPED)
    tl.store(outputs + row, target_logit - row_max - tl.log(sum_exp))
    tl.store(outputs + rows + row, row_max + tl.log(sum_exp))
    tl.store(outputs + 2 * rows + row, tl.log(sum_exp) - moment / sum_exp)


@triton.jit
def backward(
    logits: tl.tensor,
    targets: tl.tensor,
    outputs: tl.tensor,
    output_grad: tl.tensor,
    rows: int,
    cap: float,
    temperature: float,
    VOCABULARY: tl.constexpr,
    CAPPED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Overwrite one block of a row's logits with their gradient. Each block of each row has a program."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    pointers = logits + row * VOCABULARY + columns
    inside = columns < VOCABULARY
    z, slope = _tempered(tl.load(pointers, inside, 0), cap, temperature, CAPPED)
    logprobs = z - tl.load(outputs + rows + row)
    entropy = tl.load(outputs + 2 * rows + row)
    logprob_grad = tl.load(output_grad + row)
    logsumexp_grad = tl.load(output_grad + rows + row)
    entropy_grad = tl.load(output_grad + 2 * rows + row) * (logprobs + entropy)
    grad = tl.exp(logprobs) * (logsumexp_grad - logprob_grad - entropy_grad)
    grad += tl.where(columns == tl.load(targets + row), logprob_grad, 0)
    tl.store(pointers, (grad * slope).to(logits.dtype.element_ty), inside)


def outputs_by_triton(
    raw_logits: Tensor, targets: Tensor, names: tuple[str, ...], temperature: float, soft_cap: float | None
) -> tuple[Tensor, BackwardFn]:
    """Return the outputs in `names`, and a backward function that overwrites `raw_logits` with their gradient.

    raw_logits: [rows, vocabulary] before the soft cap, in bfloat16 or float32.
    """
    raw_logits, targets = raw_logits.contiguous(), targets.contiguous()
    rows, vocabulary = raw_logits.shape
    outputs = raw_logits.new_empty(len(SOFTMAX_OUTPUTS), rows, dtype=torch.float32)
    is_capped = soft_cap is not None
    constants = rows, float(soft_cap or 1), float(temperature), vocabulary, is_capped, _BLOCK
    with _on_device_of(raw_logits):
        forward[(rows,)](raw_logits, targets, outputs, *constants)

    def backward_fn(output_grad: Tensor) -> tuple[Tensor, Tensor]:
        by_name = dict(zip(names, output_grad, strict=True))
        zeros = torch.zeros_like(output_grad[0])
        full_grad = torch.stack([by_name.get(name, zeros) for name in SOFTMAX_OUTPUTS])
        with _on_device_of(raw_logits):
            backward[(rows, triton.cdiv(vocabulary, _BLOCK))](raw_logits, targets, outputs, full_grad, *constants)
        return raw_logits, torch.ones_like(zeros)

    return torch.stack([outputs[SOFTMAX_OUTPUTS.index(name)] for name in names]), backward_fn


def _on_device_of(tensor: Tensor) -> AbstractContextManager[Any]:
    """Make the tensor's GPU the current one, where Triton launches. Triton's interpreter takes CPU tensors."""
    return torch.cuda.device(tensor.device) if tensor.is_cuda else nullcontext()

"""The head's row work in Triton: one read of the logits for the outputs, and the gradient written over them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from isograd.head.rows import PullBack

OUTPUTS = ("logprobs", "logsumexp", "entropies")
_BLOCK = 4096


@triton.jit
def _tempered(raw: tl.tensor, cap: float, temperature: float, CAPPED: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A logit as the softmax sees it, and its derivative by the raw one."""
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
    WIDTH: tl.constexpr,
    CAPPED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits += row * WIDTH
    # An online softmax. `total` sums exp(z - top), and `moment` sums (z - top) exp(z - top).
    top, _ = _tempered(tl.load(logits), cap, temperature, CAPPED)
    total = top * 0
    moment = top * 0
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        inside = columns < WIDTH
        z, _slope = _tempered(tl.load(logits + columns, inside, 0), cap, temperature, CAPPED)
        higher = tl.maximum(top, tl.max(tl.where(inside, z, top), 0))
        z = tl.where(inside, z - higher, 0)
        weights = tl.where(inside, tl.exp(z), 0)
        shrink = tl.exp(top - higher)
        moment = shrink * (moment + (top - higher) * total) + tl.sum(z * weights, 0)
        total = shrink * total + tl.sum(weights, 0)
        top = higher
    picked, _ = _tempered(tl.load(logits + tl.load(targets + row)), cap, temperature, CAPPED)
    tl.store(outputs + row, picked - top - tl.log(total))
    tl.store(outputs + rows + row, top + tl.log(total))
    tl.store(outputs + 2 * rows + row, tl.log(total) - moment / total)


@triton.jit
def backward(
    logits: tl.tensor,
    targets: tl.tensor,
    outputs: tl.tensor,
    upstream: tl.tensor,
    rows: int,
    cap: float,
    temperature: float,
    WIDTH: tl.constexpr,
    CAPPED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    places, inside = logits + row * WIDTH + columns, columns < WIDTH
    z, slope = _tempered(tl.load(places, inside, 0), cap, temperature, CAPPED)
    logprobs = z - tl.load(outputs + rows + row)
    by_logprob, by_logsumexp = tl.load(upstream + row), tl.load(upstream + rows + row)
    by_entropy = tl.load(upstream + 2 * rows + row) * (logprobs + tl.load(outputs + 2 * rows + row))
    grad = tl.exp(logprobs) * (by_logsumexp - by_logprob - by_entropy)
    grad += tl.where(columns == tl.load(targets + row), by_logprob, 0)
    tl.store(places, (grad * slope).to(logits.dtype.element_ty), inside)


def rows_in_triton(
    product: Tensor, targets: Tensor, names: tuple[str, ...], temperature: float, soft_cap: float | None
) -> tuple[Tensor, PullBack]:
    """`product` is [rows, vocabulary] before the cap, in bfloat16 or float32. The pull-back overwrites it."""
    product, targets, (rows, width) = product.contiguous(), targets.contiguous(), product.shape
    outputs = product.new_empty(len(OUTPUTS), rows, dtype=torch.float32)
    constants = rows, float(soft_cap or 1), float(temperature), width, soft_cap is not None, _BLOCK
    forward[(rows,)](product, targets, outputs, *constants)

    def pull_back(upstream: Tensor) -> tuple[Tensor, Tensor]:
        by_name = dict(zip(names, upstream, strict=True))
        every = torch.stack([by_name.get(name, torch.zeros_like(upstream[0])) for name in OUTPUTS])
        backward[(rows, triton.cdiv(width, _BLOCK))](product, targets, outputs, every, *constants)
        return product, torch.ones_like(upstream[0])

    return torch.stack([outputs[OUTPUTS.index(name)] for name in names]), pull_back

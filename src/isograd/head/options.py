"""Name the per-token outputs that the head can compute, and hold the options of one call to it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from isograd.head.projection import Projection
from isograd.sequences.replay import Supports

# These come from the model's own softmax. The Triton kernels store them in this order.
SOFTMAX_OUTPUTS = ("logprobs", "logsumexp", "entropies")
# `divergences` needs a teacher too.
OUTPUTS = (*SOFTMAX_OUTPUTS, "divergences")


@dataclass(frozen=True)
class HeadOptions:
    """Says which of `OUTPUTS` to compute, and how.

    teacher, divergence: `divergences` needs the teacher's head at the same tokens, and a function of both logits.
    supports: the tokens over which each target's `logprobs` are normalised. The other outputs use the whole softmax.
    chunk_tokens: at most this many tokens' logits exist at once. The default depends on the device.
    dtype: the dtype of the matmuls. Everything else is float32 or float64.
    fixed_kernels: always use torch's own matmul, instead of the one that is timed to be fastest.
    """

    names: tuple[str, ...] = ("logprobs",)
    temperature: float = 1.0
    teacher: Projection | None = None
    divergence: Callable[[Tensor, Tensor], Tensor] | None = None
    chunk_tokens: int | None = None
    dtype: torch.dtype | None = None
    fixed_kernels: bool = False
    supports: Supports | None = None

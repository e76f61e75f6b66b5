"""Round trained weights to a 16-bit dtype without losing what they have learnt.

A short run moves most weights by less than half a bfloat16 step, so rounding to the nearest value would undo it.
Stochastic rounding picks either neighbour, the nearer one more often, and so keeps the update on average.
"""

from collections.abc import Iterable

import numpy as np
import torch
import xxhash
from torch import Tensor

_CHUNK = 2**20  # weights that are rounded at once
_LEVELS = 2**16  # the values that a random draw can take


def dtype_name(dtype: torch.dtype) -> str:
    """Return a dtype's name as flags and config.json spell it."""
    return str(dtype).removeprefix("torch.")


def round_weight(weight: Tensor, dtype: torch.dtype, computed_in: str | None = None) -> Tensor:
    """Return `weight` in `dtype`, rounded stochastically. The draws are seeded by its values, so they are repeatable.

    computed_in: the dtype that the weight's run computed in. If that is `dtype`, the run was evaluated with the nearest
        values, so those are returned.
    """
    if dtype.itemsize >= torch.float32.itemsize or weight.dtype == dtype or computed_in == dtype_name(dtype):
        return weight.to(dtype)
    exact = weight.detach().to("cpu", torch.float32).contiguous().flatten()
    generator = np.random.PCG64(xxhash.xxh3_64_intdigest(exact.numpy().data))
    rounded = torch.empty_like(exact, dtype=dtype)
    for values, result in zip(exact.split(_CHUNK), rounded.split(_CHUNK), strict=True):
        draws = generator.random_raw(len(values) // 4 + 1).view(np.uint16)[: len(values)]  # four from each 64 bits
        uniform = torch.from_numpy((draws + np.float32(0.5)) / _LEVELS)
        result.copy_(_round_stochastically(values, dtype, uniform))
    return rounded.view(weight.shape).to(weight.device)


def _round_stochastically(values: Tensor, dtype: torch.dtype, uniform: Tensor) -> Tensor:
    nearest = values.to(dtype)
    error = values - nearest
    other = torch.nextafter(nearest, error.sign().to(dtype) * torch.inf)
    chance_of_other = error / (other.float() - nearest)  # an exact value gives NaN, and so stays as it is
    return torch.where(uniform < chance_of_other, other, nearest)


def round_matrices(weights: Iterable[Tensor], dtype: torch.dtype, computed_in: str | None) -> None:
    """Round matrices to `dtype` in place. Other weights are left alone, as they are when a model computes in it.

    A model that isograd did not train has no `computed_in`. It is rounded to the nearest values, as other tools do.
    """
    for weight in weights:
        if weight.ndim > 1:
            weight.data = round_weight(weight.data, dtype, computed_in or dtype_name(dtype))

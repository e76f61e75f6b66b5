"""Narrowing trained weights to a smaller type without losing what they have learnt.

A short run moves most weights by less than half a step of bfloat16, so rounding to the nearest would put them back.
Stochastic rounding goes to either neighbour, the nearer one more often, and so keeps the update on average.
"""

from collections.abc import Iterable

import numpy as np
import torch
import xxhash
from torch import Tensor

_CHUNK = 2**20  # weights that are rounded at once
_LEVELS = 2**16  # of a random draw


def dtype_name(dtype: torch.dtype) -> str:
    """As flags and config.json spell it."""
    return str(dtype).removeprefix("torch.")


def narrowed(weight: Tensor, dtype: torch.dtype, computed_in: str | None = None) -> Tensor:
    """`weight` in `dtype`, rounded stochastically. A value that `dtype` can hold stays as it is.

    The draws are seeded by the weight's own values, so the result depends on nothing else.
    computed_in: the type that the weight's run computed in. Such a run was evaluated with the nearest values of that
        type, so those are its model.
    """
    if dtype.itemsize >= torch.float32.itemsize or weight.dtype == dtype or computed_in == dtype_name(dtype):
        return weight.to(dtype)
    exact = weight.detach().to("cpu", torch.float32).contiguous().flatten()
    generator = np.random.PCG64(xxhash.xxh3_64_intdigest(exact.numpy().data))
    rounded = torch.empty_like(exact, dtype=dtype)
    for values, result in zip(exact.split(_CHUNK), rounded.split(_CHUNK), strict=True):
        draws = generator.random_raw(len(values) // 4 + 1).view(np.uint16)[: len(values)]
        result.copy_(_to_a_neighbour(values, dtype, torch.from_numpy((draws + np.float32(0.5)) / _LEVELS)))
    return rounded.view(weight.shape).to(weight.device)


def _to_a_neighbour(values: Tensor, dtype: torch.dtype, uniform: Tensor) -> Tensor:
    nearest = values.to(dtype)
    error = values - nearest
    other = torch.nextafter(nearest, error.sign().to(dtype) * torch.inf)
    chance_of_other = error / (other.float() - nearest)  # NaN where there is no error, which no draw is below
    return torch.where(uniform < chance_of_other, other, nearest)


def narrow_matrices(weights: Iterable[Tensor], dtype: torch.dtype, computed_in: str | None) -> None:
    """Narrow, in place, those weights that a model uses in `dtype` when it computes in that type.

    A model that isograd did not train has no `computed_in`. It gets the nearest values, as it does everywhere else.
    """
    for weight in weights:
        if weight.ndim > 1:
            weight.data = narrowed(weight.data, dtype, computed_in or dtype_name(dtype))

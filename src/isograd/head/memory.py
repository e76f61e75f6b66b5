"""Host memory: large buffers without their page faults, and a heap that does not creep."""

import ctypes
import sys

import numpy as np
import torch
from torch import Tensor

ALIGNMENT = 64  # torch's own, on which a CPU kernel's rounding may depend
_MALLOC_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def large_empty(count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """On a CPU, numpy asks Linux for huge pages, which torch does not. They take 500 times fewer faults."""
    if device.type != "cpu" or not count:
        return torch.empty(count, dtype=dtype, device=device)
    size = count * dtype.itemsize
    memory = np.empty(size + ALIGNMENT, np.uint8)
    return torch.from_numpy(memory[-memory.ctypes.data % ALIGNMENT :][:size]).view(dtype)


def trim_heap() -> None:
    """glibc keeps the holes that one piece leaves, and pieces of other sizes fit them ever worse."""
    if _MALLOC_TRIM:
        _MALLOC_TRIM(0)

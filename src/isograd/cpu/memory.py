"""Manage host memory: avoid page faults where memory is plentiful, and keep the heap small where it is not."""

import ctypes
import mmap
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from isograd.cpu.switch import is_tuned

ALIGNMENT = 64  # the same as torch's, since a CPU kernel's rounding may depend on it
_LIBC = ctypes.CDLL(None) if sys.platform == "linux" else None
_GLIBC = _LIBC if hasattr(_LIBC, "malloc_trim") else None
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4  # from malloc.h
_MADV_HUGEPAGE = 14  # from mman.h
_FEWEST_KEPT_BYTES = 2**27  # a smaller run has too few page faults to matter


def large_empty(count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return a large, flat, uninitialised buffer, as `torch.empty` would.

    On a CPU it comes from numpy, which asks Linux for huge pages where torch does not: 500 times fewer page faults.
    """
    if not is_tuned(device) or not count:
        return torch.empty(count, dtype=dtype, device=device)
    size = count * dtype.itemsize
    memory = np.empty(size + ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    return torch.from_numpy(memory[start : start + size]).view(dtype)


def trim_heap() -> None:
    """Return free memory to the system. glibc keeps the holes that one micro-batch leaves, which fit the next badly."""
    if _GLIBC and is_tuned(torch.device("cpu")):
        _GLIBC.malloc_trim(0)


@contextmanager
def keeping_freed_memory(peak_bytes: int) -> Iterator[None]:
    """Make glibc keep freed memory within this block. Otherwise each step pays a page fault for every 4 KiB it uses."""
    if _GLIBC is None or peak_bytes < _FEWEST_KEPT_BYTES:
        yield
        return
    _GLIBC.mallopt(_M_MMAP_MAX, 0)
    _GLIBC.mallopt(_M_TRIM_THRESHOLD, -1)
    _ask_for_huge_pages(_GLIBC, peak_bytes)
    try:
        yield
    finally:
        # glibc's earlier settings cannot be read. These are the values that it adopts once large blocks are freed.
        _GLIBC.mallopt(_M_MMAP_MAX, 65536)
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, 64 * 2**20)
        trim_heap()


def _ask_for_huge_pages(glibc: ctypes.CDLL, size: int) -> None:
    """Extend the heap by `size` bytes, and advise Linux to back them with huge pages. None is resident until used."""
    glibc.malloc.restype = ctypes.c_void_p
    if address := glibc.malloc(ctypes.c_size_t(size)):
        first_page = address - address % mmap.PAGESIZE
        glibc.madvise(ctypes.c_void_p(first_page), ctypes.c_size_t(size), _MADV_HUGEPAGE)
        glibc.free(ctypes.c_void_p(address))

"""Count the bytes that tensors hold."""

import math
import weakref

import torch

_BLOCK = 512  # torch's CUDA allocator rounds each request up to this


class Memory:
    """Counts `allocated` and `peak` in bytes. There is no cache of freed blocks, and so no fragmentation."""

    def __init__(self, capacity=math.inf):
        self.capacity = capacity
        self.allocated = self.peak = 0
        self.refusals = 0  # times that it ran out
        self._sizes = {}

    def reset_peak(self):
        self.peak = self.allocated

    def hold(self, storage, size=None):
        """Count a storage until it is freed, at `size` if it is about to be resized."""
        key = storage._cdata
        size = math.ceil((storage.nbytes() if size is None else size) / _BLOCK) * _BLOCK
        growth = size - self._sizes.get(key, 0)
        if growth > 0 and self.allocated + growth > self.capacity:
            self.refusals += 1
            raise torch.OutOfMemoryError(
                f"CUDA out of memory. Tried to allocate {growth} bytes on a simulated device of {self.capacity}, "
                f"of which {self.allocated} are in use"
            )
        if key not in self._sizes:
            weakref.finalize(storage, self._release, key)
        self._sizes[key] = size
        self.allocated += growth
        self.peak = max(self.peak, self.allocated)

    def _release(self, key):
        self.allocated -= self._sizes.pop(key)

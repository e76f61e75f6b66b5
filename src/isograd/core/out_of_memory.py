"""Tell a failed allocation from any other error."""

import torch

# In the RuntimeErrors of torch's CPU allocator, the C and C++ libraries, CUDA and Triton, and cuBLAS and cuDNN.
_OUT_OF_MEMORY_TEXTS = ("allocate memory", "bad_alloc", "out of memory", "alloc_failed")


def is_out_of_memory(error: BaseException | None) -> bool:
    """Return whether this error, or one that it was raised from, is a failed allocation."""
    if error is None:
        return False
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    if isinstance(error, RuntimeError) and any(text in str(error).lower() for text in _OUT_OF_MEMORY_TEXTS):
        return True
    return is_out_of_memory(error.__cause__)

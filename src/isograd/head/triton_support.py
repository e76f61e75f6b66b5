"""Find out whether Triton works on this machine. The head's kernels and flex attention both need it."""

from functools import cache

import torch

from isograd.core.errors import notify
from isograd.core.out_of_memory import is_out_of_memory


@cache
def uses_triton(device: torch.device) -> bool:
    """Return whether Triton's kernels run on this device. On a GPU where they do not, the first call warns."""
    if device.type != "cuda":
        return False
    try:
        _launch_kernels(device)
    except Exception as error:  # no Triton, no C compiler, no Python.h, or a GPU that is too old
        if is_out_of_memory(error):
            raise
        notify(
            "the head and attention will take PyTorch's slower kernels, since Triton does not work here "
            f"({one_line(error)}). Triton needs a C compiler and Python's headers"
        )
        return False
    return True


def one_line(error: Exception) -> str:
    """Return an error's type and the start of its message on one line. A compiler's message may run to pages."""
    message = " ".join(str(error).split())
    return f"{type(error).__name__}: {message[:200].rstrip('.')}"


def _launch_kernels(device: torch.device) -> None:
    """Run both kernels once. Triton builds its launcher in C at the first launch, so only a launch shows a fault."""
    from isograd.head.kernels import outputs_by_triton  # Triton may not be installed

    logits = torch.zeros(2, 16, dtype=torch.float32, device=device)
    targets = torch.zeros(2, dtype=torch.long, device=device)
    outputs, backward_fn = outputs_by_triton(logits, targets, ("logprobs",), temperature=1.0, soft_cap=None)
    backward_fn(outputs)

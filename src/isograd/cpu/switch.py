"""Read the environment variable that turns this package off. Set it to 1 if a new torch breaks any of the package."""

import os

import torch

VARIABLE = "ISOGRAD_PLAIN_TORCH"


def is_tuned(device: torch.device) -> bool:
    """Return whether this package's optimisations apply: the device is a CPU, and they are not switched off."""
    return device.type == "cpu" and os.environ.get(VARIABLE, "0") in ("", "0")

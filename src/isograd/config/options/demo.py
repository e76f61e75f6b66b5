"""Declare the options of `isograd demo`."""

from typing import Literal

from pydantic import NonNegativeInt, PositiveInt

from isograd.config.base import Options


class DemoConfig(Options):
    """Show that micro-batches do not change the gradient, then train a small model by GRPO."""

    common_options = "task steps output"
    help_example = "isograd demo"

    task: Literal["sums", "tools", "images"] = "sums"
    """sums: learn to add two numbers. tools: after a short SFT, learn to answer questions by calling two tools.
    images: learn to read the digit on a ticket, and to name its desk."""
    output: str | None = None
    """The run folder. Default: runs/demo-DATE-TIME."""
    overwrite: bool = False
    """Replace the run in --output."""
    seed: NonNegativeInt = 0
    """Seeds the held-out questions, the data order and all sampling."""
    steps: PositiveInt | None = None
    """Steps of GRPO to take. Default: 120 for sums, 50 for tools or images."""
    device: str | None = None
    """cpu, cuda or cuda:N. Default: a GPU if there is one."""

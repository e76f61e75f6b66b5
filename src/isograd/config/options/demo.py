"""The options of `isograd demo`."""

from typing import Literal

from pydantic import NonNegativeInt, PositiveInt

from isograd.config.base import Options


class DemoConfig(Options):
    """Show that the cut does not matter, then teach a small model to add, or to use tools, by GRPO."""

    task: Literal["sums", "tools"] = "sums"
    """sums: add two numbers. tools: answer questions about an office by calling two tools, after a short SFT."""
    output: str | None = None
    """The run folder. Default: runs/demo-DATE-TIME."""
    overwrite: bool = False
    """Replace the run that the folder already holds."""
    seed: NonNegativeInt = 0
    """Decides the held-out questions, the data order and every sample."""
    steps: PositiveInt = 120
    """Steps of GRPO to take. The task tools takes 50 unless this is given."""
    device: str | None = None
    """cpu, cuda or cuda:N. Default: a GPU if there is one."""

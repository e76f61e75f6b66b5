"""Show a run's progress: as a bar on a terminal, and as plain lines elsewhere."""

import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from isograd.core.terminal import printable

_HEADLINE = ("loss", "reward", "accuracy", "grad_norm")


class Display:
    """Writes a run's progress to stderr. On every rank but the first it is `quiet`, and writes nothing."""

    def __init__(self, steps: int, done: int, quiet: bool) -> None:
        self._console = Console(
            quiet=quiet, stderr=True, force_jupyter=False, markup=False, highlight=False, emoji=False, soft_wrap=True
        )
        columns = (BarColumn(bar_width=16), MofNCompleteColumn(), TextColumn("{task.description}", markup=False))
        self._bar = Progress(*columns, console=self._console)
        self._task = self._bar.add_task("", total=steps, completed=done)
        self._steps, self._first, self._started = steps, done, time.monotonic()
        if self._console.is_terminal:
            self._bar.start()

    def step(self, row: Mapping[str, float]) -> None:
        """Show a step's main metrics, the throughput and the time left."""
        step = int(row["step"])
        seconds_per_step = (time.monotonic() - self._started) / (step - self._first)
        figures = "  ".join(f"{name} {row[name]:.3g}" for name in _HEADLINE if name in row)
        left = timedelta(seconds=round(seconds_per_step * (self._steps - step)))
        text = f"{figures}  {row['tokens_per_second']:.0f} tokens/s  {left} left"
        self._bar.update(self._task, completed=step, description=text)
        if not self._console.is_terminal:
            self.say(f"step {step}/{self._steps}  {text}")

    def evaluation(self, step: int, metrics: Mapping[str, float]) -> None:
        """Print the held-out metrics after this step."""
        self.say(f"held out, after {step} steps:  " + "  ".join(f"{name} {x:.4g}" for name, x in metrics.items()))

    def say(self, text: str) -> None:
        """Print a line above the progress bar."""
        with suppress(OSError, SystemExit):  # rich exits on a closed terminal or pipe, but the run must go on
            self._console.print(printable(text))

    def close(self) -> None:
        """Stop the progress bar and restore the terminal."""
        if self._console.is_terminal:
            self._bar.stop()

"""Pass each step's metrics to the terminal, the alarms, the picture of the curves, and the trackers."""

import time
from collections.abc import Mapping
from typing import Any

from isograd.config.options.method import MethodConfig
from isograd.core.errors import InputError, notify
from isograd.runs.folder import RunFolder
from isograd.runs.layout import CURVES, METRICS
from isograd.runs.logs import read_rows
from isograd.train.reporting.alarms import Alarms
from isograd.train.reporting.curves import picture
from isograd.train.reporting.progress import Display
from isograd.train.reporting.trackers import Trackers

_REDRAW_SECONDS = 60


class Reporter:
    """Reports each step. Create it once the run folder is started. On other ranks than the first, `folder` is None."""

    def __init__(
        self,
        config: MethodConfig,
        options: dict[str, Any],
        folder: RunFolder | None,
        display: Display,
        steps_done: int,
        reward_signs: Mapping[str, int],
    ) -> None:
        is_stale = config.steps_behind > 0 or config.batches_per_round * config.passes_per_round > 1
        self._folder, self._display, self._alarms = folder, display, Alarms(is_stale, reward_signs)
        self._trackers = Trackers(config.trackers or (), options, folder.path, steps_done) if folder else None
        self._drawn = time.monotonic()

    def step(self, row: Mapping[str, float]) -> None:
        """Report a step whose row is already in metrics.jsonl."""
        self._display.step(row)
        evaluation = {name.removeprefix("eval_"): value for name, value in row.items() if name.startswith("eval_")}
        if evaluation:
            self._display.evaluation(int(row["step"]), evaluation)
        for text in self._alarms.after(row):
            self._display.say(f"warning: at step {row['step']}, {text}")
        if self._trackers:
            self._trackers.log(row)
        if time.monotonic() - self._drawn > _REDRAW_SECONDS:
            self._draw()

    def close(self) -> None:
        """Close the trackers, and draw the curves a last time."""
        if self._trackers:
            self._trackers.close()
        self._draw()

    def _draw(self) -> None:
        self._drawn = time.monotonic()
        if self._folder and (self._folder.path / METRICS).exists():
            try:
                self._folder.replace(CURVES, picture(read_rows(self._folder.path / METRICS)))
            except InputError as error:  # failing to draw a picture must not end the run
                notify(str(error))

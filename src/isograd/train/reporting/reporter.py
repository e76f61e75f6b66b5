"""Pass each step's metrics to the terminal, the alarms and the trackers."""

from collections.abc import Mapping
from typing import Any

from isograd.config.options.method import MethodConfig
from isograd.runs.folder import RunFolder
from isograd.runs.layout import ALARMS
from isograd.runs.logs import LOG_FORMAT
from isograd.train.reporting.alarms import Alarms
from isograd.train.reporting.progress import Display
from isograd.train.reporting.trackers import Trackers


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

    def step(self, row: Mapping[str, float]) -> None:
        """Report a step whose row is already in metrics.jsonl."""
        self._display.step(row)
        evaluation = {name.removeprefix("eval_"): value for name, value in row.items() if name.startswith("eval_")}
        if evaluation:
            self._display.evaluation(int(row["step"]), evaluation)
        for text in self._alarms.after(row):
            self._display.say(f"warning: at step {row['step']}, {text}")
            if self._folder:
                self._folder.log(ALARMS, [{"format_version": LOG_FORMAT, "step": row["step"], "text": text}])
        if self._trackers:
            self._trackers.log(row)

    def close(self) -> None:
        """Close the trackers."""
        if self._trackers:
            self._trackers.close()

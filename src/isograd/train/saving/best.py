"""--keep-best: the model at the best held-out value so far, in `best`, with a best.json that says which that is."""

import json
import math
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from isograd.config.options.training import TrainConfig
from isograd.core.errors import notify, require
from isograd.rollout.source import Metrics
from isograd.runs.layout import BEST_RECORD

_FORMAT_VERSION = 1


def read_record(folder: Path) -> dict[str, Any]:
    """What the best.json of a run holds. Nothing, if it has none that can be read."""
    with suppress(FileNotFoundError, NotADirectoryError, ValueError):
        record = json.loads((folder / "best" / BEST_RECORD).read_bytes())
        require(isinstance(record, dict) and record.get("format_version") == _FORMAT_VERSION, "another format")
        return record
    return {}


class Best:
    """held_out: a digest of the data, since values on other data cannot be compared. export: takes the new record."""

    def __init__(self, config: TrainConfig, held_out: str, export: Callable[[dict[str, Any]], None]) -> None:
        self._name, self._direction = config.best_metric
        self._measure = {"metric": f"eval_{self._name}", "higher_is_better": self._direction > 0, "data": held_out}
        if (missing_reward := getattr(config, "missing_reward", None)) is not None:
            self._measure["missing_reward"] = missing_reward
        self._export = export
        self.record: dict[str, Any] = {}

    def resume(self, record: dict[str, Any]) -> None:
        """Go on from an earlier record, if it measured the same."""
        if record.items() >= self._measure.items():
            self.record = record
        elif record:
            notify("best/ was chosen by another metric or on other data, so the next evaluation replaces it")

    def check(self, metrics: Metrics) -> None:
        """Refuse a name that an evaluation does not give."""
        require(self._name in metrics, self._absent_from(metrics))

    def _absent_from(self, metrics: Metrics) -> str:
        known = ", ".join(f"eval_{name}" for name in metrics)
        absent = f"keep_best names eval_{self._name}, but an evaluation gives only {known}"
        if any(metrics[name] for name in metrics if name.startswith(("unrewarded_frac", "failed_frac", "scored_frac"))):
            return f"{absent}. Some of its episodes have no reward: say what they count as, with --missing-reward"
        return absent

    def offer(self, step: int, metrics: Metrics) -> None:
        """Write the policy if this evaluation of it is the best. Of equal ones, the first stays."""
        if self._name not in metrics:
            notify(f"an evaluation does not count for best/: {self._absent_from(metrics)}")
        value = metrics.get(self._name, math.nan)
        if math.isfinite(value) and (not self.record or self._direction * (value - self.record["value"]) > 0):
            record = {"format_version": _FORMAT_VERSION, "step": step, "value": value, **self._measure}
            self._export(record)
            self.record = record

    def compare_with_start(self, first_row: Metrics) -> None:
        """Only trained models are candidates, so the best of them may be worse than the untrained one."""
        before = first_row.get(f"initial_eval_{self._name}")
        if self.record and before is not None and self._direction * (self.record["value"] - before) < 0:
            notify(f"best/ is worse than the model that the run began with, whose eval_{self._name} is {before:.4g}")

"""Implement --keep-best: keep the model with the best held-out metric so far in the run's folder `best`."""

import math
from collections.abc import Callable
from typing import Any

from isograd.config.options.training import TrainConfig
from isograd.core.errors import notify, require
from isograd.rollout.source import Metrics
from isograd.runs.reader import BEST_FORMAT_VERSION


class Best:
    """Tracks the best evaluation so far, and exports the policy whenever an evaluation beats it.

    held_out: a digest of the held-out data, since values on other data cannot be compared.
    export: writes the policy, with the record that it is given as best.json.
    record: the step, the metric and the value of the best evaluation. It is empty before the first.
    """

    def __init__(self, config: TrainConfig, held_out: str, export: Callable[[dict[str, Any]], None]) -> None:
        self._name, self._direction = config.best_metric
        self._measure = {"metric": f"eval_{self._name}", "higher_is_better": self._direction > 0, "data": held_out}
        for name in ("missing_reward", "eval_samples", "eval_temperature", "pass_reward"):
            if (value := getattr(config, name, None)) is not None:
                self._measure[name] = value
        self._export = export
        self.record: dict[str, Any] = {}

    def resume(self, record: dict[str, Any]) -> None:
        """Continue from an earlier record, if it measured the same metric on the same data."""
        measure = {name: value for name, value in record.items() if name not in ("format_version", "step", "value")}
        if measure == self._measure:
            self.record = record
        elif record:
            notify("best/ was chosen by another metric or on other data, so the next evaluation replaces it")

    def check_has_metric(self, metrics: Metrics) -> None:
        """Check that an evaluation gives the metric that --keep-best names."""
        require(self._name in metrics, self._missing_metric_message(metrics))

    def _missing_metric_message(self, metrics: Metrics) -> str:
        known = ", ".join(f"eval_{name}" for name in metrics)
        absent = f"keep_best names eval_{self._name}, but an evaluation gives only {known}"
        if any(metrics[name] for name in metrics if name.startswith(("unrewarded_frac", "failed_frac", "scored_frac"))):
            return f"{absent}. Some of its episodes have no reward: say what they count as, with --missing-reward"
        return absent

    def export_if_best(self, step: int, metrics: Metrics) -> None:
        """Export the policy if this evaluation of it is the best so far. In a tie, the earlier one stays."""
        if self._name not in metrics:
            notify(f"an evaluation does not count for best/: {self._missing_metric_message(metrics)}")
        value = metrics.get(self._name, math.nan)
        if math.isfinite(value) and (not self.record or self._direction * (value - self.record["value"]) > 0):
            record = {"format_version": BEST_FORMAT_VERSION, "step": step, "value": value, **self._measure}
            self._export(record)
            self.record = record

    def notify_if_worse_than_start(self, first_row: Metrics) -> None:
        """Warn if the best model is worse than the untrained one, which is never a candidate."""
        before = first_row.get(f"initial_eval_{self._name}")
        if self.record and before is not None and self._direction * (self.record["value"] - before) < 0:
            notify(f"best/ is worse than the model that the run began with, whose eval_{self._name} is {before:.4g}")

"""Append to, read and truncate the logs of a run folder, which hold one JSON object on each line."""

import json
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from isograd.runs.layout import ALARMS, LOGS, LOSSES, METRICS, SAMPLES, SPEED, TOKENS
from isograd.runtime.files import read_errors, sync, write_errors
from isograd.runtime.json_values import to_json

Row = dict[str, Any]
# A row's `format_version`. One that has none is of version 1, as the rows of metrics.jsonl and speed.jsonl still are.
LOG_FORMAT = 2


class LogEnds(NamedTuple):
    """Holds the last step that a checkpoint has trained on, has written the metrics of, and has sampled a batch for."""

    trained: int
    logged: int
    sampled: int


def append_rows(log: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    """Append rows to a log. If the write fails, the log is left as it was."""
    text = "".join(to_json(row) + "\n" for row in rows)
    with write_errors(log):
        size = log.stat().st_size if log.exists() else 0
        try:
            with log.open("a", encoding="utf-8") as file:
                file.write(text)
        except OSError:
            with suppress(OSError):
                os.truncate(log, size)  # half a row is not valid JSON
            raise


def read_rows(log: Path) -> Iterator[Row]:
    """Yield the rows of a log. A log that does not exist has no rows."""
    return (row for row, _ in _rows_with_ends(log))


def sync_logs(run: Path) -> None:
    """Flush a run's logs to the disk. This comes before any weights are saved, so that their steps are logged."""
    for log in LOGS:
        if (run / log).exists():
            sync(run / log)


def truncate_logs(run: Path, ends: LogEnds, written: Collection[str]) -> None:
    """Drop the rows that a run logged after the checkpoint from which it resumes. `written` names the run's files."""
    last_steps = {
        METRICS: ends.logged,
        ALARMS: ends.logged,
        SPEED: ends.trained,
        LOSSES: ends.trained,
        TOKENS: ends.trained,
    }
    for name in last_steps.keys() & written:
        _keep_rows_while(run / name, partial(_is_up_to, last_steps[name]))
    if SAMPLES in written:
        last_step = {"train": ends.sampled, "eval": ends.logged}
        _keep_rows_while(run / SAMPLES, lambda row: row["step"] <= last_step[row["split"]])


def _is_up_to(step: int, row: Row) -> bool:
    return row["step"] <= step


def _keep_rows_while(log: Path, keep: Callable[[Row], bool]) -> None:
    """Truncate a log just before the first row for which `keep` is false."""
    size = 0
    for row, end in _rows_with_ends(log):
        if not keep(row):
            break
        size = end
    if log.exists():
        os.truncate(log, size)


def _rows_with_ends(log: Path) -> Iterator[tuple[Row, int]]:
    """Yield each complete row with the offset at which it ends, and skip any that a crash left incomplete."""
    if not log.exists():
        return
    end = 0
    with read_errors(log), log.open("rb") as lines:
        for line in lines:
            end += len(line)
            try:
                row = json.loads(line)
            except ValueError:
                continue
            if line.endswith(b"\n"):
                yield row, end

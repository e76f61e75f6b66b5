"""Read a run's logs of any version, for users and for the viewer. The run may be going on, or be damaged."""

import json
import os
from array import array
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, overload

from pydantic_core import from_json

from isograd.core.errors import notify, require
from isograd.runs.calls import whole_calls
from isograd.runs.layout import ALARMS, CONFIG, LOSSES, METRICS, SAMPLES, SPEED, TOKENS
from isograd.runs.logs import LOG_FORMAT, Row
from isograd.runs.reader import run_options
from isograd.runtime.files import read_errors


def parsed_line(line: bytes) -> Row:
    """Parse a line of a log. Its text may hold half a surrogate pair, which only the slower parser accepts."""
    try:
        return from_json(line, allow_inf_nan=False)
    except ValueError:
        return json.loads(line, parse_constant=int)  # which refuses NaN and the infinities


class Log(Sequence[Row]):
    """Gives the rows of one log by their numbers. It holds only where each starts, so the log may be of any size.

    position: how many bytes have been read.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.position = path, 0
        self._starts, self._last_line = array("q"), b""
        self._damaged = self._newer = 0
        self._is_cut_short = False

    @property
    def problems(self) -> list[str]:
        """Describe the lines so far that gave no row."""
        found = {
            f"{self._damaged:,} of its lines are damaged, and are left out": self._damaged,
            f"{self._newer:,} of its rows are from a newer isograd, and are left out. Upgrade": self._newer,
            "its last line is only half written, and is left out": self._is_cut_short,
        }
        return [f"{self.path.name}: {problem}" for problem, is_there in found.items() if is_there]

    def is_rewritten(self) -> bool:
        """Return whether what has been read is gone, as it is after a resume or an overwrite."""
        if not self.position or not self.path.is_file():
            return bool(self.position)
        with read_errors(self.path), self.path.open("rb") as file:
            file.seek(self.position - len(self._last_line))
            return file.read(len(self._last_line)) != self._last_line

    def read_on(self) -> Iterator[Row]:
        """Yield the rows that have not been read, as they are stored. The caller may stop at any one."""
        if not self.path.is_file():
            return
        with read_errors(self.path), self.path.open("rb") as file:
            file.seek(self.position)
            for line in file:
                self._is_cut_short = not line.endswith(b"\n")
                if self._is_cut_short:
                    return
                self.position, self._last_line = self.position + len(line), line
                if (row := self._parsed(line)) is not None:
                    self._starts.append(self.position - len(line))
                    yield row

    def _parsed(self, line: bytes) -> Row | None:
        try:
            row = parsed_line(line)
            is_known, is_sound = row.get("format_version", 1) <= LOG_FORMAT, 0 <= row["step"] < 2**31
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            is_known, is_sound = True, False
        self._damaged += not is_sound and bool(line.strip())
        self._newer += is_sound and not is_known
        return row if is_sound and is_known else None

    def lines(self, first: int = 0) -> Iterator[bytes]:
        """Yield the rows that have been read, from this one on, as their text."""
        if first < len(self):
            with read_errors(self.path), self.path.open("rb") as file:
                for number in range(first, len(self)):
                    file.seek(self._starts[number])
                    yield file.readline()

    def stored(self, number: int) -> Row:
        """Return a row as it is stored."""
        return parsed_line(next(self.lines(range(len(self))[number])))

    def __len__(self) -> int:
        return len(self._starts)

    def __iter__(self) -> Iterator[Row]:
        return (_with_whole_prompts(parsed_line(line)) for line in self.lines())

    @overload
    def __getitem__(self, number: int) -> Row: ...
    @overload
    def __getitem__(self, number: slice) -> list[Row]: ...
    def __getitem__(self, number: int | slice) -> Row | list[Row]:
        if isinstance(number, slice):
            return [self[one] for one in range(len(self))[number]]
        return _with_whole_prompts(self.stored(number))


def _with_whole_prompts(row: Row) -> Row:
    return row | {"calls": list(whole_calls(row["calls"]))} if "calls" in row else row


class RunLog:
    """Gives what a run has logged. Each log is read when it is first asked for, and a damaged line gets a notice.

    options: the contents of config.yaml.
    """

    def __init__(self, folder: Path) -> None:
        with read_errors(folder):
            options = run_options(folder)
        require(options or (folder / METRICS).is_file(), f"{folder} is no run folder: it has no {CONFIG} of isograd")
        self.folder, self.options = folder, options or {}
        self._logs: dict[str, Log] = {}

    @property
    def metrics(self) -> list[Row]:
        """Return a row for each step."""
        return list(self._log(METRICS))

    @property
    def speed(self) -> list[Row]:
        """Return each step's speed and memory."""
        return list(self._log(SPEED))

    @property
    def alarms(self) -> list[Row]:
        """Return the warnings that the run gave, each with its `step` and its `text`."""
        return list(self._log(ALARMS))

    @property
    def episodes(self) -> Sequence[Row]:
        """Return the rows of samples.jsonl, which load one at a time. Every call has its whole `prompt_ids`."""
        return self._log(SAMPLES)

    @property
    def losses(self) -> Sequence[Row]:
        """Return the rows of losses.jsonl: each step's records, for a method that trains on a data set."""
        return self._log(LOSSES)

    @property
    def tokens(self) -> Sequence[Row]:
        """Return the rows that --log-tokens has written: each step's examples, with figures for each scored token."""
        return self._log(TOKENS)

    def _log(self, name: str) -> Log:
        if name not in self._logs:
            log = self._logs[name] = Log(self.folder / name)
            for _ in log.read_on():
                pass
            for problem in log.problems:
                notify(f"{self.folder}: {problem}")
        return self._logs[name]


def read_run(folder: str | os.PathLike[Any]) -> RunLog:
    """Read a run's options, metrics and episodes, of this or any earlier release. It does not import torch."""
    return RunLog(Path(folder).expanduser())

"""The run folder's logs: one JSON object on each line."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from isograd.runtime.files import read_errors, write_errors
from isograd.runtime.json_values import to_json

Row = dict[str, Any]


def append_rows(log: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    """Add rows at the end."""
    text = "".join(to_json(row) + "\n" for row in rows)
    with write_errors(log):
        size = log.stat().st_size if log.exists() else 0
        try:
            with log.open("a", encoding="utf-8") as file:
                file.write(text)
        except OSError:
            with suppress(OSError):
                os.truncate(log, size)  # half a row is no JSON
            raise


def read_rows(log: Path) -> Iterator[Row]:
    """None if there is no such log."""
    return (row for row, _ in _rows_with_ends(log))


def keep_rows_while(log: Path, keep: Callable[[Row], bool]) -> None:
    """Cut the log off before its first row that is not to be kept."""
    size = 0
    for row, end in _rows_with_ends(log):
        if not keep(row):
            break
        size = end
    if log.exists():
        os.truncate(log, size)


def _rows_with_ends(log: Path) -> Iterator[tuple[Row, int]]:
    """Each whole row, and the offset at which it ends. A crash may have left part of one."""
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

"""Filter and search a log of episodes or records. It is read a little at each request, so none waits long."""

import math
import time
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, NonNegativeInt

from isograd.runs.logs import Row
from isograd.runs.run_log import Log, parsed_line

_COLUMNS = {"step": "i", "record": "q", "value": "d", "source": "i", "is_held_out": "b", "has_failed": "b"}
_COLUMNS |= {"group": "q"}
_SEARCHES_KEPT = 8  # each tab may have its own


class Query(BaseModel):
    """Holds what the page's address asks for. `low` and `high` bound an episode's reward, or a record's loss."""

    run: str
    log: Literal["episodes", "records"] = "episodes"
    split: Literal["train", "eval"] = "train"
    number: NonNegativeInt = 0
    step: int | None = None
    record: int | None = None
    source: str | None = None
    low: float | None = None
    high: float | None = None
    failed: bool | None = None
    search: str = ""
    order: Literal["step", "highest", "lowest"] = "step"
    page: NonNegativeInt = 0


class Index:
    """Holds a few numbers for each row of a log. `value` is the key by which its rows are ranked."""

    def __init__(self, path: Path, value: str) -> None:
        self.log, self._value = Log(path), value
        self.sources: dict[str, int] = {}
        self._columns: dict[str, array[Any]] = {name: array(kind) for name, kind in _COLUMNS.items()}
        self._found: dict[str, array[int]] = {}  # by the text searched for, with the latest last

    def read_until(self, deadline: float) -> float:
        """Read on, and return the share of the log that is done."""
        for row in self.log.read_on():
            record, value, source = row.get("record"), row.get(self._value), row.get("source")
            numbers = (
                int(row["step"]),
                record if isinstance(record, int) and abs(record) < 2**63 else -1,
                value if isinstance(value, int | float) else math.nan,
                self.sources.setdefault(source, len(self.sources)) if isinstance(source, str) else -1,
                row.get("split") == "eval",
                bool(row.get("failure")),
                group if isinstance(group := row.get("group"), int) and abs(group) < 2**63 else -1,
            )
            for column, number in zip(self._columns.values(), numbers, strict=True):
                column.append(number)
            if time.monotonic() > deadline:
                return min(self.log.position / max(self.log.path.stat().st_size, 1), 1.0)
        return 1.0

    def search_until(self, text: str, deadline: float) -> float:
        """Search on for a text, in any case, and return the share of the rows that is done."""
        text = text.lower()
        found = self._found[text] = self._found.pop(text, array("b"))
        if len(self._found) > _SEARCHES_KEPT:
            del self._found[next(iter(self._found))]
        is_stored_as_typed = text.isascii() and text.isprintable() and not set(text) & set('"\\')
        for line in self.log.lines(len(found)):
            may_hold_it = not is_stored_as_typed or text.encode() in line.lower()
            found.append(may_hold_it and any(text in own.lower() for own in reply_texts(parsed_line(line))))
            if time.monotonic() > deadline:
                break
        return len(found) / len(self.log) if self.log else 1.0

    def column(self, name: str) -> np.ndarray:
        """Return a copy of one of the `_COLUMNS`."""
        return np.array(self._columns[name])

    def filtered(self, query: Query) -> np.ndarray:
        """Return a mask of the rows that pass all filters but the step and the search."""
        mask = self.column("is_held_out") == (query.split == "eval")
        source = None if query.source is None else self.sources.get(query.source, -2)
        for name, wanted in (("record", query.record), ("source", source), ("has_failed", query.failed)):
            if wanted is not None:
                mask &= self.column(name) == wanted
        if query.low is not None:
            mask &= self.column("value") >= query.low
        if query.high is not None:
            mask &= self.column("value") <= query.high
        return mask

    def found(self, text: str) -> np.ndarray:
        """Return a mask of the rows in which `search_until` has found a text so far."""
        found = self._found[text.lower()]
        return np.pad(np.array(found, bool), (0, len(self.log) - len(found)))


def reply_texts(row: Row) -> Iterator[str]:
    """Yield all that followed the prompt, and the cause of any failure."""
    return _texts_in([row.get(key) for key in ("completion", "messages", "rejected", "failure")])


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from _texts_in(
            [item for key, item in value.items() if key not in ("role", "type", "id", "tool_call_id", "image")]
        )
    elif isinstance(value, list):
        for item in value:
            yield from _texts_in(item)

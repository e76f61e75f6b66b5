"""Answer the page's questions about one run, as it is at that moment."""

import base64
import math
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from isograd.core.errors import InputError, require
from isograd.runs.layout import ALARMS, CONFIG, IMAGE_PATH, LOSSES, METRICS, SAMPLE_IMAGES, SAMPLES, SPEED, TOKENS
from isograd.runs.logs import Row
from isograd.runs.reader import run_options
from isograd.runs.run_log import Log
from isograd.runtime.files import read_errors
from isograd.runtime.json_values import json_value
from isograd.viewer.index import Index, Query
from isograd.viewer.token_text import TokenText

_LOGS = {"episodes": (SAMPLES, "reward"), "records": (LOSSES, "loss"), "tokens": (TOKENS, "index")}
_SECONDS_OF_READING = 0.4  # for each request
_PAGE_ROWS, _ROWS_OF_A_STEP = 50, 1024
_SHOWN_CHARACTERS = 400
_OF_A_SUMMARY = ("step", "split", "group", "record", "source", "reward", "loss", "advantage", "stopped", "label")


class _Curves:
    """Follows a log that has a row of numbers for each step."""

    def __init__(self, path: Path) -> None:
        self.log = Log(path)
        self._points: dict[str, tuple[list[int], list[float]]] = defaultdict(lambda: ([], []))

    def so_far(self) -> Row:
        """Read on, and return each curve. The evaluation before training is at step 0."""
        if self.log.is_rewritten():
            self.log = Log(self.log.path)
            self._points.clear()
        for row in self.log.read_on():
            for name, value in row.items():
                if isinstance(value, int | float) and name not in ("step", "format_version"):
                    is_initial = name.startswith("initial_eval_")
                    steps, values = self._points[name.removeprefix("initial_") if is_initial else name]
                    steps.insert(0 if is_initial else len(steps), 0 if is_initial else row["step"])
                    values.insert(0 if is_initial else len(values), value)
        return {name: {"x": list(x), "y": list(y)} for name, (x, y) in self._points.items()}


class WatchedRun:
    """Follows a run folder. `name` is what the page calls it. Any thread may call its methods."""

    def __init__(self, folder: Path, name: str) -> None:
        self._folder, self.name = folder, name
        self._lock, self._token_text = threading.Lock(), TokenText(folder)
        self._curves = {name: _Curves(folder / name) for name in (METRICS, SPEED)}
        self._indices: dict[str, Index] = {}

    def version(self) -> str:
        """Return a text that changes whenever the overview may."""
        states = []
        for name in (CONFIG, METRICS, SPEED, ALARMS):
            with suppress(OSError):
                states.append((self._folder / name).stat().st_mtime_ns)
        return f"{hash(tuple(states)):x}"

    def overview(self) -> Row:
        """Return the options, curves and alarms, or as many of them as can be read, and the problems."""
        overview: Row = {"name": self.name, "options": {}, "curves": {}, "alarms": [], "problems": []}
        overview["logs"] = [log for log in ("episodes", "records") if (self._folder / _LOGS[log][0]).is_file()]
        for part in (self._options, self._curves_so_far, self._alarms):
            try:
                with self._lock:
                    overview |= part(overview["problems"])
            except InputError as error:
                overview["problems"].append(str(error))
        return overview

    def _options(self, _problems: list[str]) -> Row:
        with read_errors(self._folder / CONFIG):
            options = run_options(self._inside(CONFIG).parent)
        require(options, f"{CONFIG} is missing or damaged, so the run's options are not known")
        return {"options": json_value(options)}

    def _curves_so_far(self, problems: list[str]) -> Row:
        curves: Row = {}
        for name, own in self._curves.items():
            self._inside(name)
            curves |= {metric: curve for metric, curve in own.so_far().items() if metric not in curves}
            problems += own.log.problems
        return {"curves": curves}

    def _alarms(self, problems: list[str]) -> Row:
        log = Log(self._inside(ALARMS))
        alarms = list(log.read_on())
        problems += log.problems
        return {"alarms": alarms}

    def rows(self, query: Query) -> Row:
        """Return a page of summaries of the rows that a query finds. Below a `progress` of 1, more may be found."""
        with self._reading():
            deadline = time.monotonic() + _SECONDS_OF_READING
            index = self._index(query.log)
            progress = index.read_until(deadline)
            steps, mask = index.column("step"), index.filtered(query)
            answer: Row = {"sources": sorted(index.sources), "problems": index.log.problems}
            if query.search:
                progress *= index.search_until(query.search, deadline + _SECONDS_OF_READING)
                answer["share"] = _means_by_step(steps[mask], index.found(query.search)[mask])
                mask &= index.found(query.search)
            elif query.record is not None:
                answer["course"] = _means_by_step(steps[mask], index.column("value")[mask])
            group_sizes: Counter[int] = Counter()
            if query.step is not None:
                is_of_step = (steps == query.step) & (index.column("is_held_out") == (query.split == "eval"))
                group_sizes.update(index.column("group")[is_of_step].tolist())
                answer["unfiltered"] = group_sizes.total()
                earlier, later = steps[mask & (steps < query.step)], steps[mask & (steps > query.step)]
                answer["earlier"] = int(earlier.max()) if len(earlier) else None
                answer["later"] = int(later.min()) if len(later) else None
                mask &= steps == query.step

            numbers = np.flatnonzero(mask)
            if query.order != "step":
                values = index.column("value")[numbers]
                numbers = numbers[np.argsort(-values if query.order == "highest" else values, kind="stable")]
            size = _PAGE_ROWS if query.step is None else _ROWS_OF_A_STEP
            shown = numbers[query.page * size : (query.page + 1) * size].tolist()
            answer |= {"total": len(numbers), "pages": math.ceil(len(numbers) / size), "progress": progress}
            rows = [summary(number, index.log.stored(number)) for number in shown]
            return answer | {"rows": [row | {"group_size": group_sizes[row["group"]]} for row in rows]}

    def row(self, query: Query) -> Row:
        """Return one episode or record whole, with its tokens. Until it is reached, return only the `progress`."""
        with self._reading():
            deadline = time.monotonic() + _SECONDS_OF_READING
            index, tokens = self._index(query.log), self._index("tokens")
            if query.number >= len(index.log) and (progress := index.read_until(deadline)) < 1:
                return {"progress": progress}
            require(query.number < len(index.log), f"the run has only {len(index.log):,} {query.log}")
            row = index.log.stored(query.number)

            answer = {"row": {key: value for key, value in row.items() if key not in ("calls", "completion_ids")}}
            logged = []
            if row.get("split") != "eval":
                is_reached = tokens.column("step").max(initial=-1) > row["step"]
                if not is_reached and (progress := tokens.read_until(deadline)) < 1:
                    return {"progress": progress}
                is_own = (tokens.column("step") == row["step"]) & (tokens.column("value") == row.get("index", -1))
                logged = [tokens.log.stored(number) for number in np.flatnonzero(is_own).tolist()]
            sequences = self._sequences(row, logged)
            images, missing = self._images(row.get("images", ()))
            sequences["problems"] += missing
            return answer | {"progress": 1, "images": images} | sequences

    def _images(self, names: list[str]) -> tuple[dict[str, str], list[str]]:
        """Return each of an episode's images as a data URL, and a problem for each that cannot be shown."""
        images, problems = {}, []
        for name in names:
            try:
                require(IMAGE_PATH.fullmatch(name), "an image's name is damaged")
                self._inside(SAMPLE_IMAGES)
                with read_errors(self._folder / name):
                    content = base64.b64encode(self._inside(name).read_bytes()).decode()
                images[name] = f"data:image/{name.rpartition('.')[2]};base64,{content}"
            except InputError as error:
                problems.append(str(error))
        return images, problems

    def _sequences(self, row: Row, logged: list[Row]) -> Row:
        """Spell a row's tokens: those that tokens.jsonl has for it, or else those of its own calls."""
        problems = []
        try:
            sequences = [self._token_text.of(one, row) for one in logged if _are_same_tokens(one, row)]
        except (LookupError, TypeError, ValueError):
            sequences, problems = [], [f"{TOKENS}: its row for this one is damaged, and is left out"]
        if not sequences and "calls" in row:
            sequences = [self._token_text.of(row, row)]
        if sequences and not self._token_text.has_tokenizer:
            problems.append("The run has no tokenizer that can be read, so its tokens show as their ids")
        return {"sequences": sequences, "problems": problems}

    def steps(self, log: str, split: str) -> list[int]:
        """Read a whole log, and return the steps at which it has rows."""
        with self._reading():
            index = self._index(log)
            index.read_until(math.inf)
            return np.unique(index.column("step")[index.column("is_held_out") == (split == "eval")]).tolist()

    def _index(self, log: str) -> Index:
        name, value = _LOGS[log]
        path = self._inside(name)
        if log not in self._indices or self._indices[log].log.is_rewritten():
            self._indices[log] = Index(path, value)
        return self._indices[log]

    def _inside(self, name: str) -> Path:
        path = self._folder / name
        require(not path.is_symlink(), f"{name} is a symbolic link, and the viewer reads nothing outside the run")
        return path

    @contextmanager
    def _reading(self) -> Iterator[None]:
        with self._lock:
            try:
                yield
            except InputError:
                raise
            except (LookupError, TypeError, ValueError, AttributeError, OverflowError, OSError) as error:
                raise InputError(f"a row of the log is damaged, or the run has just replaced it: {error!r}") from None


def summary(number: int, row: Row) -> Row:
    """Return what a list shows of a row."""
    texts = {
        "prompt": _last_text(row.get("prompt")) + _last_text(row.get("observation")),
        "reply": _last_text(row.get("completion") or row.get("messages")),
        "rejected": _last_text(row.get("rejected")),
        "failure": _last_text(row.get("failure")),
        "answer": "" if row.get("answer") is None else str(row["answer"]),
    }
    shown = {
        key: text if len(text) <= _SHOWN_CHARACTERS else text[:_SHOWN_CHARACTERS] + "…" for key, text in texts.items()
    }
    return {"number": number} | {key: row.get(key) for key in _OF_A_SUMMARY} | shown


def _last_text(value: Any) -> str:
    """Return a text, or that of the last of some messages."""
    if isinstance(value, list) and value and isinstance(value[-1], dict):
        if "role" in value[-1]:
            return _last_text(value[-1].get("content")) or str(value[-1].get("tool_calls") or "")
        return "".join(str(part.get("text", "[image] ")) for part in value if isinstance(part, dict))
    return value if isinstance(value, str) else ""


def _are_same_tokens(logged: Row, row: Row) -> bool:
    """Return whether a row of tokens.jsonl is an episode's. A failed episode has calls, but trains on none."""
    scored = [token for call in logged["calls"] for token in call["completion_ids"]]
    return scored == row.get("completion_ids", scored)


def _means_by_step(steps: np.ndarray, values: np.ndarray) -> Row:
    is_known = ~np.isnan(values)
    distinct, places = np.unique(steps[is_known], return_inverse=True)
    return {"x": distinct.tolist(), "y": (np.bincount(places, values[is_known]) / np.bincount(places)).tolist()}

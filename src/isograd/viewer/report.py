"""Implement `isograd view --html`: the page as one file, with all curves and a bounded sample of the rows."""

import json
import math
import os
from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby
from operator import itemgetter
from pathlib import Path

import numpy as np

from isograd.core.errors import InputError, require
from isograd.runs.logs import Row
from isograd.runtime.files import atomic_write, draft_of, make_folder, read_errors, write_errors
from isograd.viewer.document import document
from isograd.viewer.index import Query, reply_texts
from isograd.viewer.watched import WatchedRun

_STEPS, _ROWS_OF_A_STEP = 12, 16
_BYTES_OF_ROWS = 8 * 2**20  # for all runs together
_TITLE = b"<title>isograd view</title>"


def write_report(runs: Sequence[WatchedRun], path: Path) -> None:
    """Write the file whole or not at all. It replaces only an earlier report."""
    if os.path.lexists(path):
        with read_errors(path), path.open("rb") as file:
            require(_TITLE in file.read(200), f"{path} exists, and is no report of isograd view. Choose another name")
    overviews = [run.overview() for run in runs]
    logs = [(run, overview, log) for run, overview in zip(runs, overviews, strict=True) for log in overview["logs"]]
    for run, overview, log in logs:
        try:
            overview.setdefault("sample", {})[log] = list(_sample(run, log, _BYTES_OF_ROWS // len(logs)))
        except InputError as error:
            overview["problems"].append(str(error))
    with write_errors(path):
        make_folder(path.parent)
        with atomic_write(draft_of(path), path) as draft:
            draft.write_bytes(document({"runs": overviews}))


def _sample(run: WatchedRun, log: str, room: int) -> Iterator[Row]:
    """Yield the first groups, or the records of the highest loss, of steps that are spread over the run."""
    steps = [(split, step) for split in ("train", "eval") for step in _spread(run.steps(log, split))]
    for split, step in steps:
        query = Query.model_validate({"run": run.name, "log": log, "split": split, "step": step})
        summaries = run.rows(query.model_copy(update={"order": "highest" if log == "records" else "step"}))["rows"]
        own_room = room // len(steps)
        for summary in summaries[:_ROWS_OF_A_STEP] if log == "records" else _first_groups(summaries):
            whole: Row = {"progress": 0}
            while whole["progress"] < 1:
                whole = run.row(query.model_copy(update={"number": summary["number"]}))
            summary["texts"] = list(reply_texts(whole["row"]))
            if (size := len(json.dumps([summary, whole]))) <= own_room:
                own_room -= size
                yield summary | {"whole": whole}


def _first_groups(episodes: list[Row]) -> list[Row]:
    """Return as many whole groups as fit or, if not even one does, the best and the worst of the first."""
    groups = [list(group) for _, group in groupby(episodes, itemgetter("group"))]
    if groups and len(groups[0]) > _ROWS_OF_A_STEP:
        ranked = sorted(groups[0], key=lambda episode: -math.inf if episode["reward"] is None else episode["reward"])
        return ranked[: _ROWS_OF_A_STEP // 2] + ranked[-_ROWS_OF_A_STEP // 2 :]
    return episodes[: max((end for end in accumulate(map(len, groups)) if end <= _ROWS_OF_A_STEP), default=0)]


def _spread(steps: list[int]) -> list[int]:
    return [steps[place] for place in np.unique(np.linspace(0, len(steps) - 1, _STEPS).round().astype(int)) if steps]

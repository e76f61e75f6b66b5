"""Implement `isograd eval --output`: a file with a row for each record."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from isograd.core.errors import require
from isograd.data.base import DataSet
from isograd.images.messages import with_images_as
from isograd.rollout.metrics import groups_of, pass_chance
from isograd.rollout.rewards.builtin import ground_truth
from isograd.rollout.source import Batch, Metrics
from isograd.runtime.files import atomic_write, draft_of, make_folder, write_errors
from isograd.runtime.json_values import to_json
from isograd.sequences.example import Example

Row = dict[str, Any]

_RECORD_TAG = "record/"
_OF_A_REPLY = ("completion", "messages", "observation", "seed", "reward", "scores", "notes", "stopped", "failure")


def check_writable(path: Path) -> None:
    """Check, before any work is done, that the file is new and can be written."""
    require(not os.path.lexists(path), f"{path} exists already. Delete it, or give --output another name")
    with write_errors(path):
        make_folder(path.parent)
        draft_of(path).touch()
        draft_of(path).unlink()


def write_rows(path: Path, rows: Iterable[Row]) -> None:
    """Write the whole file, or none of it."""
    with write_errors(path), atomic_write(draft_of(path), path) as draft, draft.open("w", encoding="utf-8") as file:
        file.writelines(to_json(row) + "\n" for row in rows)


def reward_rows(batch: Batch, data: DataSet[Any], pass_reward: float | None) -> Iterator[Row]:
    """Yield each record's replies and their scores. An excused episode is listed, but enters neither of its means."""
    assert pass_reward is not None
    for index, group in enumerate(groups_of(batch.episodes)):
        counted = [episode for episode in group if not episode.is_excused]
        rewards = [episode.reward for episode in counted if episode.reward is not None]
        prompt = group[0].prompt
        yield _heading(data, index) | {
            "pass_rate": pass_chance(counted, 1, pass_reward) if counted else None,
            "reward": fmean(rewards) if rewards and len(rewards) == len(counted) else None,
            "prompt": with_images_as(str, prompt.shown),
            "answer": ground_truth(prompt.fields),
            "replies": [{key: x for key, x in episode.as_row().items() if key in _OF_A_REPLY} for episode in group],
        }


def with_record_tags(batch: Batch, data: DataSet[Any]) -> Batch:
    """Return a held-out batch whose evaluation also gives each record's own loss, for `loss_rows`."""

    def tagged(example: Example, index: int) -> Example:
        return replace(example, tags=(*example.tags, f"{_RECORD_TAG}{data.number_of(index)}"))

    examples = [
        tagged(unit, index) if isinstance(unit, Example) else tuple(tagged(side, index) for side in unit)
        for index, unit in enumerate(batch.examples)
    ]
    return replace(batch, examples=examples)


def loss_rows(metrics: Metrics, data: DataSet[Any]) -> tuple[Metrics, Iterator[Row]]:
    """Split the records' losses off an evaluation's metrics. That of a record in which nothing counts is None."""
    items = {data.number_of(index): index for index in range(len(data))}  # a text that was split has several items
    rows = (_heading(data, index) | {"loss": metrics.get(f"{_RECORD_TAG}{x}/loss")} for x, index in items.items())
    return {name: value for name, value in metrics.items() if not name.startswith(_RECORD_TAG)}, rows


def _heading(data: DataSet[Any], index: int) -> Row:
    source = data.source_of(index)
    return {"record": data.number_of(index)} | ({"source": source} if source else {})

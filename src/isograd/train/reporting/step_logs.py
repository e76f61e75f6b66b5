"""Make the rows that say what a step trained on: its episodes, its records with their losses, and its tokens."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from isograd.data.base import DataSet
from isograd.data.records.contents import Chat, Content, Text
from isograd.engine.scoring import Outputs
from isograd.images.messages import IMAGE_MARK
from isograd.rollout.episode import logged_name
from isograd.rollout.rewards.builtin import ground_truth
from isograd.rollout.source import Batch, Metrics
from isograd.runs.calls import compact_calls
from isograd.runs.logs import LOG_FORMAT, Row
from isograd.runtime.json_values import to_json
from isograd.sequences.example import Example, examples_of, units_of
from isograd.templates.template import reasoning_of

_TAG = "unit/"
_EARLIER_POLICIES = ("old_logprobs", "sampler_logprobs", "ref_logprobs")  # a ratio is to the first that there is
_SHOWN_CHARACTERS, _SHOWN_TOKENS = 1000, 250  # of each of a record's texts. The data has the rest


def episode_rows(step: int, split: str, batch: Batch) -> list[Row]:
    """Return the rows of samples.jsonl. The episodes have advantages if the method has prepared the batch."""
    rows = []
    for index, episode in enumerate(batch.episodes):
        is_trained = split == "train" and len(batch.examples) == len(batch.episodes)
        advantages = batch.examples[index].inputs.get("advantages") if is_trained else None
        advantage = float(advantages.double().mean()) if advantages is not None and len(advantages) else None
        known = {"answer": ground_truth(episode.prompt.fields), "advantage": advantage}
        rows.append(_heading(step) | {"split": split, "index": index} | episode.as_row(logged_name) | known)
    return rows


def with_own_losses(batch: Batch) -> list[Any]:
    """Return a batch's examples or pairs, tagged so that the step also measures the loss of each alone."""
    units = units_of(batch.examples)
    tagged = [tuple(replace(side, tags=(*side.tags, f"{_TAG}{n}")) for side in unit) for n, unit in enumerate(units)]
    return [unit if len(unit) == 2 else unit[0] for unit in tagged]


def take_own_losses(metrics: Metrics, count: int) -> list[float | None]:
    """Remove from a step's metrics what `with_own_losses` has added. A unit in which nothing counts has no loss."""
    return [metrics.pop(f"{_TAG}{n}/loss", None) for n in range(count)]


def record_rows(
    step: int, batch: Batch, losses: Sequence[float | None], data: DataSet[Any], tokenizer: Any
) -> list[Row]:
    """Return the rows of losses.jsonl. Their texts have the keys of an episode's."""
    rows = []
    for place, (index, unit, loss) in enumerate(zip(batch.indices, units_of(batch.examples), losses, strict=True)):
        row = _heading(step) | {"index": place, "record": data.number_of(index), "loss": loss}
        row["tokens"] = sum(len(side.targets) for side in unit)
        if source := data.source_of(index):
            row["source"] = source
        if data.is_part_of_a_record(index):
            contents: Sequence[Content] = unit
        else:
            row["place"], record = data.recognised(index)
            contents = record.contents
            row |= {} if record.desirable else {"label": False}
        (row["prompt"], row["messages"]), *other = (_as_shown(content, tokenizer) for content in contents)
        rows.append(row | ({"rejected": other[0][1]} if other else {}))
    return rows


def _as_shown(content: Content, tokenizer: Any) -> tuple[Any, list[Row]]:
    """Return a record's prompt, and the messages that follow it."""
    if isinstance(content, Chat):
        messages = list(map(_short_message, content.messages))
        roles = [message["role"] for message in messages]
        start = content.start or [*roles, "assistant"].index("assistant")
        return messages[:start], messages[start:]
    if isinstance(content, Example):
        first = content.positions[0] + 1 if len(content.positions) else len(content.input_ids)
        parts = content.input_ids[:first][-_SHOWN_TOKENS:].tolist(), content.targets[:_SHOWN_TOKENS].tolist()
        content = Text(*(tokenizer.decode(ids) if tokenizer else " ".join(map(str, ids)) for ids in parts))
    return _short(content.prompt), [{"role": "assistant", "content": _short(content.completion)}]


def _short_message(message: Row) -> Row:
    shown = {"role": message["role"], "content": _short(message["content"]).replace(IMAGE_MARK, "[image]")}
    shown["reasoning_content"] = _short(reasoning_of(message))
    shown["tool_calls"] = [
        {"function": {"name": call["function"]["name"], "arguments": _short(to_json(call["function"]["arguments"]))}}
        for call in message.get("tool_calls", ())
    ]
    return {key: value for key, value in shown.items() if value}


def _short(text: str) -> str:
    half = _SHOWN_CHARACTERS // 2
    left_out = len(text) - 2 * half
    return f"{text[:half]} [{left_out:,} more characters] {text[-half:]}" if left_out > half else text


def token_rows(step: int, batch: Batch, figures: Sequence[Outputs]) -> list[Row]:
    """Return the rows of tokens.jsonl, given `Engine.token_figures`. The two sides of a pair share their `index`."""
    units = units_of(batch.examples)
    indices = [index for index, unit in enumerate(units) for _ in unit]
    rows = []
    for index, example, own in zip(indices, examples_of(units), figures, strict=True):
        earlier = next((example.inputs[x] for x in _EARLIER_POLICIES if x in example.inputs), None)
        own = own | ({} if earlier is None else {"ratios": (own["logprobs"] - earlier).exp()})
        own.pop("logsumexp")
        own |= {name: values for name, values in example.inputs.items() if name == "advantages"}
        calls = list(compact_calls(_stretches(example)))
        rows.append(_heading(step) | {"index": index, "calls": calls} | {name: _rounded(x) for name, x in own.items()})
    return rows


def _stretches(example: Example) -> Iterator[Row]:
    """Yield each unbroken stretch of scored tokens in the form of a model call."""
    for sequence in example.split():
        breaks = np.flatnonzero(np.diff(sequence.positions) != 1) + 1
        for positions, targets in zip(
            np.split(sequence.positions, breaks), np.split(sequence.targets, breaks), strict=True
        ):
            if len(targets):
                yield {
                    "prompt_ids": sequence.input_ids[: positions[0] + 1].tolist(),
                    "completion_ids": targets.tolist(),
                }


def _rounded(values: Tensor) -> list[float]:
    return [float(f"{value:.7g}") for value in values.tolist()]


def _heading(step: int) -> Row:
    return {"format_version": LOG_FORMAT, "step": step}

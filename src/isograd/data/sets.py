"""Whole data sets: read, tokenised and checked before any weight is loaded."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from isograd.core.errors import located, notify, require
from isograd.data.files import read
from isograd.data.records import Encoder, Fields, Prompt, weight_of
from isograd.engine.example import Example
from isograd.engine.model import check_ids


def load_examples(
    paths: Sequence[str], encoder: Encoder, encode: Callable[[Fields], list[Example]]
) -> Sequence[list[Example]]:
    """The sequences of each record, cut to the length limit. No record is dropped."""
    records: list[list[Example]] = []
    groups: dict[str, int] = {}
    shortened = empty = lost = kept = 0
    for place, fields in read(paths):
        with located(place):
            whole = encode(fields)
            for example in whole:
                check_ids("input_ids", example.input_ids, encoder.config.vocab_size)
                check_ids("labels", example.targets, encoder.config.vocab_size)
        # A record is a group of its own, unless it names one.
        group = groups.setdefault(str(fields["group_id"]), len(records)) if "group_id" in fields else len(records)
        examples = [replace(example.truncate(encoder.max_length), group=group) for example in whole]
        scored = sum(len(example.targets) for example in examples)
        shortened += any(len(example.input_ids) > encoder.max_length for example in whole)
        lost += sum(len(example.targets) for example in whole) - scored
        empty += not scored
        kept += scored * (examples[0].weight > 0)
        records.append(examples)
    name, limit = ", ".join(paths), f"max_length {encoder.max_length}"
    require(
        kept or not lost,
        f"{name}: no scored token is left in any record after truncation to {limit}. Raise --max-length",
    )
    require(
        kept,
        f"{name}: no record has a scored token: an assistant turn, a completion or a label, with weight above 0",
    )
    if shortened:
        notify(f"{name}: {shortened} of {len(records)} records are cut to {limit}, which loses {lost} scored tokens")
    if empty:
        notify(f"{name}: {empty} of {len(records)} records have no scored token. They stay in their batches")
    return records


def load_prompts(
    paths: Sequence[str], encoder: Encoder, check: Callable[[Fields], None] = lambda _: None
) -> Sequence[Prompt]:
    prompts = []
    for place, fields in read(paths):
        with located(place):
            prompts.append(encoder.prompt(fields))
            check_ids("the prompt", np.array(prompts[-1].ids), encoder.config.vocab_size)
            weight_of(fields)
            check(fields)
    return prompts

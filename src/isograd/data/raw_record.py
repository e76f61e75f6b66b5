"""What every reader yields."""

from typing import Any, NamedTuple

Fields = dict[str, Any]


class Record(NamedTuple):
    """One record's keys and values, and its place for messages, such as "train.jsonl, line 7"."""

    place: str
    fields: Fields

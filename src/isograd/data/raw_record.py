"""Define the raw record that every reader yields."""

from typing import Any, NamedTuple

Fields = dict[str, Any]


class Record(NamedTuple):
    """Holds one record's keys and values, and the place that messages name for it, such as "train.jsonl, line 7"."""

    place: str
    fields: Fields

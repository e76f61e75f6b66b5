"""Records that a Python call was given: a list of dicts, or a `datasets.Dataset`."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from isograd.core.errors import InputError, located
from isograd.data.limits import MAX_DEPTH, TOO_DEEP
from isograd.data.raw_record import Record


class InMemory(NamedTuple):
    """Records that are in no file. `name` is for messages."""

    name: str
    records: Collection[Any]


def memory_records(source: InMemory) -> Iterator[Record]:
    """Each record as a file would give it, placed by its index."""
    # Arrow gives every object in a column the keys of all, and a template would print the null ones.
    drop_nulls = hasattr(source.records, "features")
    for index, record in enumerate(source.records):
        if not isinstance(record, Mapping):
            raise InputError(f"{source.name}: record {index} must be a dict, not a {type(record).__name__}")
        place = f"{source.name}, record {index}"
        with located(place):
            fields = {str(key): _plain_value(value, drop_nulls) for key, value in record.items()}
        yield Record(place, fields)


def _plain_value(value: Any, drop_nulls: bool, depth: int = 0) -> Any:
    """Arrays, tensors and tuples become lists."""
    if depth > MAX_DEPTH:
        raise InputError(TOO_DEEP)
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        kept = {key: item for key, item in value.items() if item is not None or not drop_nulls}
        return {key: _plain_value(item, drop_nulls, depth + 1) for key, item in kept.items()}
    if isinstance(value, list | tuple):
        return [_plain_value(item, drop_nulls, depth + 1) for item in value]
    return value

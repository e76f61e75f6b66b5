"""Read the records that were passed to a Python call: any iterable of dicts, such as a `datasets.Dataset`."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from isograd.core.errors import InputError, located
from isograd.data.limits import MAX_DEPTH, TOO_DEEP
from isograd.data.raw_record import Record


class InMemory(NamedTuple):
    """Holds records that come from Python and not from a file, with the name by which messages call them."""

    name: str
    records: Iterable[Any]


def memory_records(source: InMemory) -> Iterator[Record]:
    """Yield each record with the plain values that a file would give, and with its index as its place."""
    # A `datasets.Dataset` adds null keys to give all objects in a column one schema, and templates would print them.
    drop_nulls = hasattr(source.records, "features")
    for index, record in enumerate(source.records):
        if not isinstance(record, Mapping):
            raise InputError(f"{source.name}: record {index} must be a dict, not a {type(record).__name__}")
        place = f"{source.name}, record {index}"
        with located(place):
            fields = {str(key): _plain_value(value, drop_nulls) for key, value in record.items()}
        yield Record(place, fields)


def _plain_value(value: Any, drop_nulls: bool, depth: int = 0) -> Any:
    """Return a copy of a value in which arrays, tensors and tuples have become lists."""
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

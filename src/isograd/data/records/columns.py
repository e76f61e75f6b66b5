"""Translate a record's own names for its keys, both other spellings and those that --columns maps, into known keys."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from isograd.core.errors import InputError, require, require_known
from isograd.data.raw_record import Fields
from isograd.data.records.keys import KEYS
from isograd.data.records.tracking import is_filled
from isograd.data.spelling import normal_name, normal_path, parse_structure

_KNOWN = frozenset(KEYS)
_VERL_OBJECTS = ("reward_model", "extra_info")


class Columns:
    """Applies --columns. `mapping` goes from a known key to the record's own key or path, such as extra_info.answer."""

    def __init__(self, mapping: Mapping[str, str]) -> None:
        self.mapping = {normal_name(key): column for key, column in mapping.items()}
        for key in self.mapping:
            require_known("key in --columns KEY=COLUMN:", key, KEYS)
        self._mapped_paths = set(map(normal_path, self.mapping.values()))

    def keys_in_header(self, cells: Sequence[str]) -> set[str]:
        """Return the known keys that a table with the given header would have."""
        names = set(map(normal_name, cells))
        keys = names & _KNOWN
        for key, column in self.mapping.items():
            if normal_name(column) in names or normal_name(column.partition(".")[0]) in names:
                keys.add(key)
        return keys

    def named(self, record: Fields) -> Fields:
        """Return a record under the known keys. Any other key is there both as it was and in its normal spelling."""
        fields = {normal_name(key): value for key, value in record.items()}
        if len(fields) < len(record):
            for key, count in Counter(map(normal_name, record)).items():
                require(count == 1 or key not in _KNOWN, f"two of its keys are spellings of {key}. Remove one")
        for key in _VERL_OBJECTS:
            value = fields.get(key)
            if isinstance(value, str) and value.startswith("{"):
                with suppress(InputError):
                    fields[key] = parse_structure(value)
        for key, value in record.items():
            if key not in _KNOWN:
                fields[key] = value
        if self.mapping:
            fields |= {key: look_up(fields, column) for key, column in self.mapping.items()}
        return fields

    def without_sources(self, named: Fields, keys: Collection[str]) -> Fields:
        """Drop the columns that are mapped to `keys`. With answer=label, `label` is an answer and not a verdict."""
        if not self.mapping:
            return named
        sources = {normal_name(column) for key, column in self.mapping.items() if key in keys}
        sources.difference_update(keys, self.mapping)
        return {key: value for key, value in named.items() if key not in sources}

    def unused(self, record: Fields, named: Fields, taken: Collection[str]) -> Fields:
        """Return the record's unused keys that hold a value. `taken` are the keys of `named` that were used."""
        if not self.mapping:
            return {key: value for key, value in record.items() if normal_name(key) not in taken and is_filled(value)}
        unused = {key: named[key] for key in self.mapping if key not in taken and is_filled(named[key])}
        for key, value in record.items():
            name = normal_name(key)
            if name in self.mapping:
                unused.update(self._unmapped(key, value))
            elif name not in taken:
                unused.update(self._unmapped(key, named[name] if name in _VERL_OBJECTS else value))
        return unused

    def _unmapped(self, path: str, value: Any) -> Iterator[tuple[str, Any]]:
        """Yield a key and its value unless a mapping reads it. If a mapping reads part of it, yield the rest."""
        normal = normal_path(path)
        if normal in self._mapped_paths or not is_filled(value):
            return
        if isinstance(value, dict) and any(mapped.startswith(f"{normal}.") for mapped in self._mapped_paths):
            for key, item in value.items():
                yield from self._unmapped(f"{path}.{key}", item)
        else:
            yield path, value


def look_up(fields: Fields, column: str) -> Any:
    """Return the value of a mapped column. A dot in `column` leads into an object, unless a key has that very name."""
    names = [column] if normal_name(column) in fields else column.split(".")
    value: Any = fields
    for name in names:
        inside = value if isinstance(value, dict) else {}
        respelt = {normal_name(key): item for key, item in inside.items()}
        if name in inside:
            value = inside[name]
        elif normal_name(name) in respelt:
            value = respelt[normal_name(name)]
        else:
            raise InputError(f"--columns names {column}, but the record has only {', '.join(map(str, inside))[:400]}")
    return value

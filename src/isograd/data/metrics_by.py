"""Give each record a source, by which a run splits its figures: a column's value, or else the record's file."""

import math
import os
import re
from array import array
from collections import Counter
from collections.abc import Sequence
from typing import Any

from isograd.core.errors import InputError, notify, require
from isograd.data.raw_record import Fields
from isograd.data.read.sources import DataSource
from isograd.data.records.columns import look_up
from isograd.data.spelling import normal_name

MAX_SOURCES = 32  # of those that get figures of their own
_OTHER = "(other)"
_DEFAULT_COLUMNS = ("environment", "data_source")
_LONGEST_NAME = 100
_SHARD_NUMBER = re.compile(r"[-_.]?(?<!\d)(\d+-of-\d+|0\d\d+|\d{5})(?=\.)")


class Sources:
    """Collects the source of each record of a data set. Index it by the record's number, after `finish`.

    column: the value of --metrics-by.
    columns: the normal names of the keys that may hold a source.
    """

    def __init__(self, column: str | None, files: Sequence[DataSource]) -> None:
        self._column, self._file_names = column, _file_names(files)
        self.columns = {normal_name(column), normal_name(column.partition(".")[0])} if column else {*_DEFAULT_COLUMNS}
        self._codes: dict[str | None, int] = {}
        self._of_records = array("i")
        self._names: list[str | None] = []

    def name_of(self, fields: Fields, file: int) -> str | None:
        """Return the source of a record that comes from the file at this index."""
        return self._stated_name(self._column, fields) if self._column else self._default_name(fields, file)

    def extend(self, names: Sequence[str | None]) -> None:
        """Note the sources of the next records."""
        for name in dict.fromkeys(names):
            self._codes.setdefault(name, len(self._codes))
        self._of_records.extend(map(self._codes.__getitem__, names))

    def finish(self, data_name: str, needs_column: bool) -> None:
        """Pool all but the largest sources. With `needs_column`, check that some record has the column asked for."""
        names, sizes = list(self._codes), Counter(self._of_records)
        by_size = sorted(filter(None, names), key=lambda name: (-sizes[self._codes[name]], name))
        require(
            by_size or not (names and self._column and needs_column),
            f"--metrics-by names {self._column}, but no record of {data_name} has a value there. Check the name",
        )
        if len(by_size) > MAX_SOURCES:
            notify(
                f"{data_name} has {len(by_size):,} sources. The largest {MAX_SOURCES} get figures of their own, and "
                f"the rest share by/{_OTHER}. --metrics-by COLUMN chooses what a source is"
            )
        kept = {None, *by_size[:MAX_SOURCES]}
        self._names, self._codes = [name if name in kept else _OTHER for name in names], {}

    def __getitem__(self, number: int) -> str | None:
        return self._names[self._of_records[number]]

    def _stated_name(self, column: str, fields: Fields) -> str | None:
        try:
            value = look_up(fields, column)
        except InputError:
            return None
        require(
            not isinstance(value, list | dict),
            f"--metrics-by needs a text or a number, but {column} holds a list or an object. Name a key within it, as "
            "in extra_info.topic",
        )
        return name_of_value(value)

    def _default_name(self, fields: Fields, file: int) -> str | None:
        for column in _DEFAULT_COLUMNS:
            if column in fields and (name := name_of_value(fields[column])):
                return name
        return self._file_names[file]


def name_of_value(value: Any) -> str | None:
    """Return a text or a number as a name, in the same way for every file format. Return None for anything else."""
    if isinstance(value, float) and math.isnan(value):  # an empty cell of a data frame
        return None
    if not isinstance(value, str | int | float):
        return None
    words = str(value).encode(errors="replace").decode().split()
    return re.sub(r"^(-?\d+)\.0$", r"\1", " ".join(words))[:_LONGEST_NAME] or None


def _file_names(files: Sequence[DataSource]) -> Sequence[str | None]:
    """Name each file by its path below the folder that all share. Numbered shards count as one file."""
    paths = [os.path.abspath(file) for file in files if isinstance(file, str)]
    shared = os.path.commonpath(map(os.path.dirname, paths)) if paths else ""
    names = [
        _SHARD_NUMBER.sub("", os.path.relpath(file, shared)) if isinstance(file, str) else file.name for file in files
    ]
    return names if len(set(names)) > 1 else [None] * len(files)

"""Records from files, each with the place that it came from."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from isograd.core.errors import InputError, require


class Record(NamedTuple):
    place: str
    fields: dict[str, Any]


def read(paths: Sequence[str]) -> Iterator[Record]:
    for path in paths:
        count = 0
        try:
            with Path(path).open("rb") as lines:
                for number, line in enumerate(lines, 1):
                    if line.strip():
                        count += 1
                        yield _parse(f"{path}, line {number}", line)
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}. Check the path") from None
        require(count, f"{path} holds no record")


def _parse(place: str, line: bytes) -> Record:
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{place}: not valid JSON ({getattr(error, 'msg', error)}). Mend or remove the line") from None
    require(isinstance(fields, dict), f"{place}: a record must be a JSON object")
    return Record(place, fields)

"""Report all mistakes in a command's options at once, including missing files."""

import glob
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from isograd.core.errors import InputError

_DATA_SUFFIXES = {".jsonl", ".ndjson", ".json", ".parquet", ".arrow", ".csv", ".tsv", ".txt"}
CODE_OPTIONS = ("reward", "loss", "tools", "env", "agent")  # these name the user's functions and classes


def refuse(mistakes: Sequence[str]) -> None:
    """Raise one `InputError` that lists the mistakes, if there are any."""
    if len(mistakes) > 1:
        raise InputError(f"{len(mistakes)} things to fix:" + "".join(f"\n  - {text}" for text in mistakes))
    if mistakes:
        raise InputError(mistakes[0])


def missing_files(options: Mapping[str, Any]) -> list[str]:
    """Return a message for each missing file of data or code. The options need not have been validated."""
    mistakes = []
    for name in _texts(options, "data", "eval_data"):
        is_file_name = Path(without_compression(name)).suffix in _DATA_SUFFIXES  # any other name may be on the Hub
        if is_file_name and not _exists(name) and not glob.has_magic(name):
            mistakes.append(f"cannot read {name}: no file has that name or matches it. Check the path")
    for spec in _texts(options, *CODE_OPTIONS):
        file = spec.rpartition(":")[0]
        if ".py:" in spec and not _exists(file) and not _exists(file.partition("=")[2]):  # after an environment's name
            mistakes.append(f"cannot read {file}: no such file. Check the path")
    return list(dict.fromkeys(mistakes))


def without_compression(name: str) -> str:
    """Return a file's name without an ending such as .gz."""
    return re.sub(r"\.(gz|bz2|xz|zst|zstd|lz4)$", "", name)


def _exists(name: str) -> bool:
    return os.path.exists(os.path.expanduser(name))  # pathlib would raise for a name that cannot be looked up


def code_specs(value: Any) -> list[Any]:
    """Return the value of one of the `CODE_OPTIONS` as a list: it may be unset, one text, a list, or a dict by name."""
    if isinstance(value, dict):
        return list(value.values())
    return value if isinstance(value, list) else [value] if value else []


def _texts(options: Mapping[str, Any], *names: str) -> Iterator[str]:
    return (item for name in names for item in code_specs(options.get(name)) if isinstance(item, str))

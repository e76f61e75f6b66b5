"""Read the records of any source one at a time, each with the place that it came from."""

import bz2
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from isograd.core.errors import InputError, notify, require
from isograd.data.limits import MAX_WRITTEN_CHARACTERS
from isograd.data.raw_record import Record
from isograd.data.read.arrow import MAGIC_BYTES, arrow_records, file_batches, hub_records
from isograd.data.read.headers import HeaderFinder, KnownColumns
from isograd.data.read.in_memory import InMemory, memory_records
from isograd.data.read.json_text import json_opening, json_records
from isograd.data.read.lines import Lines
from isograd.data.read.sources import DataSource, HubSet, suffix_of
from isograd.data.read.tables import table_records
from isograd.runtime.files import open_text


def _through_arrow(codec: str, file: Any) -> Any:
    import pyarrow  # slow to import

    return io.BufferedReader(pyarrow.CompressedInputStream(file, codec))


# What unpacks a file, by the bytes that it starts with.
_COMPRESSIONS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    rb"BZh[1-9]1AY&SY": bz2.open,
    b"\xfd7zXZ": lzma.open,
    rb"\x28\xb5\x2f\xfd|\x50\x2a\x4d\x18": partial(_through_arrow, "zstd"),  # pzstd starts with a frame to skip
    b"\x04\x22\x4d\x18": partial(_through_arrow, "lz4"),
}
# Kinds of file that cannot be read, by the bytes that they start with.
_UNSUPPORTED = {
    b"PK\x03\x04": "a zip archive or a spreadsheet. Unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "a spreadsheet. Save it as CSV",
    b"version https://git-lfs": "a Git LFS pointer. Fetch the data with git lfs pull",
}


def read(source: DataSource, encoding: str | None, known_columns: KnownColumns) -> Iterator[Record]:
    """Yield every record of a source, and reject an empty one. `known_columns` helps to find a table's header."""
    if isinstance(source, InMemory):
        name, records = source.name, memory_records(source)
    elif isinstance(source, HubSet):
        name, records = source.name, hub_records(source)
    else:
        name, records = source, _file_records(source, encoding, known_columns)
    try:
        first = next(records, None)
        if first is None:
            raise InputError(f"{name} holds no record")
        yield first
        yield from records
    except (OSError, EOFError, zlib.error, lzma.LZMAError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read {name}: {cause}") from None


def _file_records(path: str, encoding: str | None, known_columns: KnownColumns) -> Iterator[Record]:
    with open(path, "rb") as file:
        unpackers = [unpack for magic, unpack in _COMPRESSIONS.items() if re.match(magic, file.peek())]
        stream: Any = unpackers[0](file) if unpackers else file
        head = stream.peek(4096)
        for magic, description in _UNSUPPORTED.items():
            require(not head.startswith(magic), f"{path}: this is {description}")
        suffix = suffix_of(path)
        if head.startswith(MAGIC_BYTES) or suffix in (".parquet", ".arrow"):
            yield from arrow_records(path, file_batches(stream, head))
        else:
            with open_text(stream, encoding) as text:
                yield from _text_records(Lines(path, text), suffix, known_columns)


def _text_records(lines: Lines, suffix: str, known_columns: KnownColumns) -> Iterator[Record]:
    """Read JSON, a table or plain text. The file's extension says which, or else the start of its text does."""
    if _is_json(lines, suffix):
        return json_records(lines)
    finder = HeaderFinder(lines, known_columns, usual_delimiter="\t" if suffix == ".tsv" else ",")
    header = finder.header()
    if suffix == ".txt" and not (header and finder.is_table(header)):
        return _plain_text_records(lines)
    if header:
        return table_records(lines, header)
    finder.require_blank()
    return iter(())


def _is_json(lines: Lines, suffix: str) -> bool:
    if suffix in (".csv", ".tsv"):
        return False
    if suffix == ".txt":  # prose may start with a bracket too
        return json_opening(lines.head) in ('{"', "[{")
    return "json" in suffix or json_opening(lines.head).startswith(("{", "["))


def _plain_text_records(lines: Lines) -> Iterator[Record]:
    """Yield a record for each line that is not blank, as `datasets` and LlamaFactory do."""
    notify(f'{lines.name}: each line is one text. For texts of several lines, use JSONL with the key "text"')
    number = lines.number
    while line := lines.read(MAX_WRITTEN_CHARACTERS):  # a line that is cut here is well above the size limit
        if line.strip():
            yield Record(lines.place(number), {"text": line.removesuffix("\n")})
        number = lines.number

"""Read the rows of CSV and TSV files, as spreadsheets save them."""

import csv
from collections.abc import Iterator
from typing import Any

from isograd.core.errors import InputError, notify
from isograd.data.limits import MAX_WRITTEN_CHARACTERS, TOO_LARGE
from isograd.data.raw_record import Record
from isograd.data.read.headers import Header
from isograd.data.read.lines import BYTE_ORDER_MARK, Lines
from isograd.data.spelling import normal_name, parse_structure


def table_records(lines: Lines, header: Header) -> Iterator[Record]:
    """Yield a record for each row below the header, with the line on which the row starts."""
    columns = {index: name for index, name in enumerate(header.names) if name.strip()}
    if len({name.strip() for name in columns.values()}) < len(columns):
        raise lines.error(header.line_index + 1, "two columns have the same name. Rename one")
    if header.title_lines:
        notify(f"{lines.name}: skipping {header.title_lines} lines of text above the header")
    for _ in range(header.line_index + 1):
        lines.read(MAX_WRITTEN_CHARACTERS)

    width = max(columns) + 1
    unnamed = [index for index in range(width) if index not in columns]
    unnamed_with_text: set[int] = set()
    repeated_headers = 0
    for line, cells in _rows(lines, header):
        if cells == header.names:
            repeated_headers += 1
        elif _has_text(cells):
            if len(cells) < width or _has_text(cells[width:]):
                fix = f"Put a cell in quotes if it holds {header.delimiter!r} or a line break"
                if BYTE_ORDER_MARK in "".join(cells):
                    fix = "It holds a byte-order mark, so two files may have been joined. Give them separately"
                raise lines.error(line, f"the row has {len(cells)} cells, and the header names {width}. {fix}")
            unnamed_with_text.update(index + 1 for index in unnamed if cells[index].strip())
            yield Record(lines.place(line), {name: _cell_value(cells[index]) for index, name in columns.items()})
    if repeated_headers:
        notify(f"{lines.name}: skipping {repeated_headers} rows that repeat the header")
    if unnamed_with_text:
        numbers = ", ".join(map(str, sorted(unnamed_with_text)))
        notify(f"{lines.name}: skipping the columns that have no name in the header: {numbers}")


def _rows(lines: Lines, header: Header) -> Iterator[tuple[int, list[str]]]:
    """Yield the number of each row's first line, and its cells. Stop reading a row once it is far too large."""
    row_line, row_size = lines.number, 0

    def next_line() -> str:
        nonlocal row_size
        line = lines.read(MAX_WRITTEN_CHARACTERS + 2)  # a line that is cut here is rejected below
        row_size += len(line)
        if row_size > MAX_WRITTEN_CHARACTERS:
            raise lines.error(row_line, TOO_LARGE)
        return line

    csv.field_size_limit(max(csv.field_size_limit(), MAX_WRITTEN_CHARACTERS))
    reader = csv.reader(iter(next_line, ""), delimiter=header.delimiter, skipinitialspace=header.spaced, strict=True)
    try:
        for cells in reader:
            yield row_line, cells
            row_line, row_size = lines.number, 0
    except csv.Error as error:
        cause = f'not valid CSV ({error}). Put the cell in quotes, with "" for each " in it'
        raise lines.error(row_line, cause) from None


def _has_text(cells: list[str]) -> bool:
    return any(map(str.strip, cells))


def _cell_value(cell: str) -> Any:
    """Return the list of messages that a cell holds. Any other cell stays text."""
    looks_like_objects = "{" in cell[:16] and cell.lstrip().startswith("[") and cell.rstrip().endswith("]")
    if not looks_like_objects:
        return cell
    try:
        items = parse_structure(cell)
    except InputError:
        return cell
    return items if isinstance(items, list) and all(map(_is_message, items)) else cell


def _is_message(item: Any) -> bool:
    return isinstance(item, dict) and any(normal_name(key) in ("role", "from") for key in item)

"""Rows of CSV and TSV files, as spreadsheets save them."""

import csv
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, TextIO

from isograd.core.errors import InputError, located, notify, require
from isograd.data import limits
from isograd.data.spelling import check_decoded, parsed, plain

_DELIMITERS = ",;\t|"
_LINES_ABOVE_HEADER = 100
_LONGEST_HEADER = 2**16


class _Lines:
    """Counts lines, and the characters since `size` was last reset."""

    def __init__(self, text: TextIO) -> None:
        self._text, self.name, self.number, self.size = text, getattr(text, "name", "the table"), 0, 0

    def __iter__(self) -> Iterator[str]:
        return self

    def __next__(self) -> str:
        if not (line := self._text.readline(limits.CHARACTERS + 1)):
            raise StopIteration
        self.number, self.size = self.number + 1, self.size + len(line)
        if self.size > limits.CHARACTERS:
            raise limits.too_large()
        return check_decoded(line).removeprefix("\ufeff")


def table_rows(
    text: TextIO, is_header: Callable[[Sequence[str]], bool], usual_delimiter: str
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each row, with the line on which it starts."""
    csv.field_size_limit(max(csv.field_size_limit(), limits.CHARACTERS))
    lines = _Lines(text)
    if not (found := _find_header(lines, is_header, usual_delimiter + _DELIMITERS)):
        return
    header, dialect = found
    reader, repeats = csv.reader(lines, strict=True, **dialect), 0
    while True:
        line, lines.size = lines.number + 1, 0
        with located(f"line {line}"):
            try:
                cells = next(reader, None)
            except csv.Error as error:
                raise InputError(f'not valid CSV ({error}). Put the cell in quotes, with "" for each " in it') from None
            if cells is None:
                break
            repeats += cells == header
            if cells == header or not "".join(cells).strip():
                continue
            row = _row(header, cells, dialect["delimiter"])
        yield line, row
    if repeats:
        notify(f"{lines.name}: passing over {repeats} rows that repeat the header")


def _find_header(
    lines: _Lines, is_header: Callable[[Sequence[str]], bool], delimiters: str
) -> tuple[list[str], dict[str, Any]] | None:
    """The first line that names the columns of a known format, and how it separates them."""
    above: list[str] = []
    while len(above) < _LINES_ABOVE_HEADER:
        with located(f"line {lines.number + 1}"):
            line, lines.size = next(lines, None), 0
        if line is None:
            break
        line = line[:_LONGEST_HEADER]
        readings = [(_cells(line, delimiter), delimiter) for delimiter in delimiters]
        if usable := [reading for reading in readings if is_header(reading[0])]:
            header, delimiter = max(usable, key=lambda reading: len(reading[0]))
            names = [name for name in map(str.strip, header) if name]
            require(len(set(names)) == len(names), f"line {lines.number}: two columns have the same name. Rename one")
            if above:
                notify(f"{lines.name}: passing over {len(above)} lines of text above the header")
            spaced = len(header) > 1 and line.count(delimiter + " ") == len(header) - 1
            return header, {"delimiter": delimiter, "skipinitialspace": spaced}
        if line.strip(_DELIMITERS + ' \n"') and not line.lower().startswith("sep="):
            above.append(line.strip())
    if above:
        raise InputError(
            f"no row names the columns of a known format. The first is {above[0][:200]!r}. Add a header, or say what "
            "the columns are, as in --columns question=COLUMN answer=COLUMN"
        )
    return None


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line.rstrip("\n")], delimiter=delimiter, skipinitialspace=True), [])


def _row(header: list[str], cells: list[str], delimiter: str) -> dict[str, Any]:
    named = max(index for index, name in enumerate(header, 1) if name.strip())
    require(
        len(cells) >= named and not "".join(cells[named:]).strip(),
        f"the row has {len(cells)} cells, and the header names {named}. Put a cell in quotes if it holds "
        f"{delimiter!r} or a line break",
    )
    return {name: _value(cell) for name, cell in zip(header, cells, strict=False) if name.strip()}


def _value(cell: str) -> Any:
    """A cell is text, unless it is a list of messages."""
    if cell.lstrip().startswith("[") and cell.rstrip().endswith("]") and "{" in cell[:16]:
        with suppress(InputError):
            items = parsed(cell)
            dicts = isinstance(items, list) and all(isinstance(item, dict) for item in items)
            if dicts and all({"role", "from"} & set(map(plain, item)) for item in items):
                return items
    return cell

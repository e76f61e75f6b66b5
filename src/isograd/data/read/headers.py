"""Finding a table's header, which may have title lines above it, and the delimiter that it uses.

A header is a row that names the columns of a known format. But a title or a row of data may also hold a word such
as "text", so the rows around it have a say.
"""

import csv
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from isograd.core.errors import InputError
from isograd.data.read.lines import Lines, without_file_mark

# How many known keys a table with this header would have, or 0 if they make up no format.
KnownColumns = Callable[[Sequence[str]], int]

_DELIMITERS = ",;\t|"
_SAMPLE_LINES = 100
_SAMPLE_CHARACTERS = 2**17  # what `csv` takes in one cell by default
_COLUMN_NAME = re.compile(r"[^\W\d][^?!\n]{0,39}")


class Header(NamedTuple):
    """A table's header row."""

    line_index: int  # from 0
    names: list[str]
    delimiter: str
    spaced: bool  # a space follows each delimiter
    known: int  # columns that hold known keys
    title_lines: int  # lines of text above it


class _Row(NamedTuple):
    lines: range
    cells: list[str]


class Sample:
    """The first lines of a file that may be a table. Looking at them uses none up."""

    def __init__(self, lines: Lines, known_columns: KnownColumns, usual_delimiter: str) -> None:
        self._name = lines.name
        self._known_columns = known_columns
        self._lines = _first_lines(lines)
        self._rows = {delimiter: _rows(self._lines, delimiter) for delimiter in usual_delimiter + _DELIMITERS}

    def header(self) -> Header | None:
        """None if no line qualifies."""
        best = None
        for candidate in self._candidates():
            if best is None:
                if candidate.known > 1 or not self._continues_a_table(candidate):
                    best = candidate
            elif self._is_title_of(best, candidate):
                best = candidate
        return best

    def require_blank(self) -> None:
        """Refuse a file that has no header, unless it has no text either."""
        first = next(filter(_has_text, self._lines), None)
        if first:
            raise InputError(
                f"{self._name}: no row names the columns of a known format. The first is {first.strip()[:200]!r}. Add "
                "a header, or say what the columns are, as in --columns question=COLUMN answer=COLUMN. A file of "
                "plain text needs the ending .txt"
            )

    def is_table(self, header: Header) -> bool:
        """Whether a file that may as well be prose is a table with this header."""
        if header.known > 1 and _are_names(header.names):
            return True
        rows = self._rows_below(header)
        if _filled(header.names) == 1 and header.title_lines:
            return False
        return _are_names(header.names) and bool(rows) and all(_fits(cells, header) for cells in rows)

    def _candidates(self) -> Iterator[Header]:
        """Each line that names the columns of a known format, read with the delimiter that gives it most cells."""
        title_lines = 0
        for index, line in enumerate(self._lines):
            readings = [(_cells(line, delimiter), delimiter) for delimiter in self._rows]
            readings = [(names, delimiter) for names, delimiter in readings if self._known_columns(names)]
            if readings:
                names, delimiter = max(readings, key=lambda reading: len(reading[0]))
                spaced = len(names) > 1 and line.count(delimiter + " ") == len(names) - 1
                yield Header(index, names, delimiter, spaced, self._known_columns(names), title_lines)
            if _has_text(line):
                title_lines += 1

    def _continues_a_table(self, candidate: Header) -> bool:
        """Whether the line is data of a table that starts further up, under column names that are not known."""
        # A line with no delimiter may lie inside a quoted cell, of a table with any delimiter.
        delimiters = [candidate.delimiter] if len(candidate.names) > 1 else self._rows
        for delimiter in delimiters:
            *above, own = (row for row in self._rows[delimiter] if row.lines.start <= candidate.line_index)
            if len(own.lines) > 1 or not _are_names(own.cells):
                above = [row for row in above if _filled(row.cells)]  # otherwise, a blank line ends a title
            for row in reversed(above):
                if len(row.cells) != len(own.cells) or not _filled(row.cells):
                    break
                if _filled(row.cells) > 1 and _are_names(row.cells):
                    return True
        return False

    def _is_title_of(self, title: Header, candidate: Header) -> bool:
        """Whether a line that would do as a header is the title of the table that a later one heads."""
        if not _are_names(candidate.names) or candidate.names == title.names:
            return False
        if candidate.title_lines == title.title_lines + 1 and candidate.known >= max(2, title.known):
            return True
        if _filled(title.names) > 1 or _filled(candidate.names) == 1:
            return False
        is_own_row = any(row.lines.start == candidate.line_index for row in self._rows[title.delimiter])
        rows = self._rows_below(candidate)
        return is_own_row and bool(rows) and _fits(rows[0], candidate)

    def _rows_below(self, header: Header) -> list[list[str]]:
        rows = [row for row in self._rows[header.delimiter] if row.lines.start > header.line_index]
        if len(rows) > 1 and rows[-1].lines.stop == len(self._lines):
            rows.pop()  # the sample may end in the middle of it
        return [row.cells for row in rows if _filled(row.cells)]


def _first_lines(lines: Lines) -> list[str]:
    sample: list[str] = []
    with_text = characters = 0
    while with_text < _SAMPLE_LINES and (line := lines.peek(len(sample))):
        characters += len(line)
        if characters > _SAMPLE_CHARACTERS:
            break
        sample.append(without_file_mark(line))
        if _has_text(line):
            with_text += 1
    return sample


def _rows(lines: list[str], delimiter: str) -> list[_Row]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows = []
    start = 0
    for cells in reader:
        rows.append(_Row(range(start, reader.line_num), cells))
        start = reader.line_num
    return rows


def _cells(line: str, delimiter: str) -> list[str]:
    return _rows([line.rstrip("\n")], delimiter)[0].cells


def _has_text(line: str) -> bool:
    """Neither an empty row nor Excel's note of the delimiter."""
    return bool(line.strip(_DELIMITERS + ' \n"')) and not line.lower().startswith("sep=")


def _filled(cells: Sequence[str]) -> int:
    return sum(1 for cell in cells if cell.strip())


def _are_names(cells: Sequence[str]) -> bool:
    """Whether the cells look like names of columns, and not like sentences or numbers."""
    return all(_COLUMN_NAME.fullmatch(cell.strip()) for cell in cells if cell.strip())


def _fits(cells: Sequence[str], header: Header) -> bool:
    return len(cells) == len(header.names)

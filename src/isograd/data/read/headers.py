"""Find a table's header, which may have title lines above it, and the delimiter that it uses.

A header is a row that names the columns of a known format. But a title or a row of data may also hold a word such as
"text", so the rows around it are checked too.
"""

import csv
import io
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from isograd.core.errors import InputError
from isograd.data.read.lines import Lines

# Given a header's cells, returns how many of them are known keys, or 0 if those keys make up no format.
KnownColumns = Callable[[Sequence[str]], int]

_DELIMITERS = ",;\t|"
_SAMPLE_LINES = 100
_COLUMN_NAME = re.compile(r"[^\W\d][^?!\n]{0,39}")


class Header(NamedTuple):
    """Describes a table's header row."""

    line_index: int  # counted from 0
    names: list[str]
    delimiter: str
    spaced: bool  # a space follows each delimiter
    known: int  # how many columns hold known keys
    title_lines: int  # how many lines of text are above the header


class _Row(NamedTuple):
    lines: range
    cells: list[str]


class HeaderFinder:
    """Looks for a header in the first lines of a file, without consuming them."""

    def __init__(self, lines: Lines, known_columns: KnownColumns, usual_delimiter: str) -> None:
        self._name = lines.name
        self._known_columns = known_columns
        self._lines = list(_first_lines(lines))
        self._rows = {delimiter: _rows(self._lines, delimiter) for delimiter in usual_delimiter + _DELIMITERS}

    def header(self) -> Header | None:
        """Return the table's header, or None if no line qualifies as one."""
        best = None
        for candidate in self._candidates():
            if best is None:
                if candidate.known > 1 or not self._continues_a_table(candidate):
                    best = candidate
            elif self._is_title_of(best, candidate):
                best = candidate
        return best

    def require_blank(self) -> None:
        """Raise an error for a file without a header, unless the file is blank."""
        first = next(filter(_has_text, self._lines), None)
        if first:
            raise InputError(
                f"{self._name}: no row names the columns of a known format. The first is {first.strip()[:200]!r}. Add "
                "a header, or say what the columns are, as in --columns question=COLUMN answer=COLUMN. A file of "
                "plain text needs the ending .txt"
            )

    def is_table(self, header: Header) -> bool:
        """Return whether a file that could also be prose is a table with the given header."""
        if header.known > 1 and _are_names(header.names):
            return True
        rows = self._rows_below(header)
        if _count_filled(header.names) == 1 and header.title_lines:
            return False
        return _are_names(header.names) and bool(rows) and all(len(cells) == len(header.names) for cells in rows)

    def _candidates(self) -> Iterator[Header]:
        """Yield each line that names the columns of a known format, split by the delimiter that gives most cells."""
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
        """Return whether the candidate is a row of a table that starts further up, under unknown column names."""
        # A line with no delimiter may lie inside a quoted cell, of a table with any delimiter.
        delimiters = [candidate.delimiter] if len(candidate.names) > 1 else self._rows
        for delimiter in delimiters:
            *above, own = (row for row in self._rows[delimiter] if row.lines.start <= candidate.line_index)
            if len(own.lines) > 1 or not _are_names(own.cells):
                above = [row for row in above if _count_filled(row.cells)]  # otherwise, a blank line ends a title
            for row in reversed(above):
                if len(row.cells) != len(own.cells) or not _count_filled(row.cells):
                    break
                if _count_filled(row.cells) > 1 and _are_names(row.cells):
                    return True
        return False

    def _is_title_of(self, title: Header, candidate: Header) -> bool:
        """Return whether `title`, which could be a header, is only the title of the table that `candidate` heads."""
        if not _are_names(candidate.names) or candidate.names == title.names:
            return False
        if candidate.title_lines == title.title_lines + 1 and candidate.known >= max(2, title.known):
            return True
        if _count_filled(title.names) > 1 or _count_filled(candidate.names) == 1:
            return False
        is_own_row = any(row.lines.start == candidate.line_index for row in self._rows[title.delimiter])
        rows = self._rows_below(candidate)
        return is_own_row and bool(rows) and len(rows[0]) == len(candidate.names)

    def _rows_below(self, header: Header) -> list[list[str]]:
        rows = [row for row in self._rows[header.delimiter] if row.lines.start > header.line_index]
        if len(rows) > 1 and rows[-1].lines.stop == len(self._lines):
            rows.pop()  # the sample may end in the middle of this row
        return [row.cells for row in rows if _count_filled(row.cells)]


def _first_lines(lines: Lines) -> Iterator[str]:
    with_text = 0
    for line in io.StringIO(lines.head):
        if with_text and lines.has_more and not line.endswith("\n"):
            return  # the start of a line that was cut could pass for a header
        yield line
        if _has_text(line):
            with_text += 1
        if with_text == _SAMPLE_LINES:
            return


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
    """Return whether a line is neither an empty row nor the "sep=" line in which Excel names the delimiter."""
    return bool(line.strip(_DELIMITERS + ' \n"')) and not line.lower().startswith("sep=")


def _count_filled(cells: Sequence[str]) -> int:
    return sum(1 for cell in cells if cell.strip())


def _are_names(cells: Sequence[str]) -> bool:
    """Return whether the cells look like names of columns, and not like sentences or numbers."""
    return all(_COLUMN_NAME.fullmatch(cell.strip()) for cell in cells if cell.strip())

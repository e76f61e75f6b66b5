"""Read JSON objects from a text file, one at a time. Each may take one line or several, or be in an array."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import Any

from isograd.core.errors import InputError
from isograd.data.limits import TOO_DEEP, TOO_LARGE, is_surely_too_large
from isograd.data.raw_record import Fields, Record
from isograd.data.read.lines import BYTE_ORDER_MARK, Lines

# Matches any character but those that may stand between records, where `cat` may also have joined two files.
_NOT_A_SEPARATOR = re.compile(rf"[^\s,{BYTE_ORDER_MARK}]")
_CHUNK = 2**16
_LONGEST_LITERAL = len(r"\ud83d\ude00")


def _object_with_unique_keys(pairs: list[tuple[str, Any]]) -> Fields:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        ((repeated, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise InputError(f"the key {repeated!r} is there twice. Remove one")
    return fields


_DECODER = json.JSONDecoder(object_pairs_hook=_object_with_unique_keys)


def json_opening(text: str) -> str:
    """Return the first two characters of a text that are not separators, which tell JSON from other text."""
    return "".join(match.group() for match in islice(_NOT_A_SEPARATOR.finditer(text), 2))


def json_records(lines: Lines) -> Iterator[Record]:
    """Yield each JSON object of the file, with the line on which it starts."""
    buffer = _Buffer(lines)
    if buffer.next_character() != "[":
        while buffer.next_character():
            yield buffer.take_record()
        return

    buffer.skip_character()
    while buffer.next_character() not in ("]", ""):
        yield buffer.take_record()
    if not buffer.next_character():
        raise buffer.error("the array has no closing ], so the file may be cut off")
    buffer.skip_character()
    if buffer.next_character():
        raise buffer.error("more follows the array. A file may hold one array, and each record must be an object")


class _Buffer:
    """Holds the text that has been read from the file, and parses it. The text from `_start` on is unparsed."""

    def __init__(self, lines: Lines) -> None:
        self._lines = lines
        self._text = ""
        self._start = 0
        self._line = 1  # the line that `_start` is on

    def error(self, cause: object) -> InputError:
        return self._lines.error(self._line, cause)

    def next_character(self) -> str:
        """Skip separators, and return the character that follows without consuming it, or "" at the file's end."""
        while not (match := _NOT_A_SEPARATOR.search(self._text, self._start)):
            self._advance(len(self._text))
            if not self._read_more():
                return ""
        self._advance(match.start())
        return match.group()

    def skip_character(self) -> None:
        self._advance(self._start + 1)

    def take_record(self) -> Record:
        if self._text[self._start] != "{":
            raise self.error("a record must be a JSON object. Fix or remove the line")
        fields, end = self._parse_object()
        record = Record(self._lines.place(self._line), fields)
        self._advance(end)
        return record

    def _parse_object(self) -> tuple[Fields, int]:
        """Return the object at `_start` and the position of its end. Read more text until it is complete."""
        while True:
            try:
                return _DECODER.raw_decode(self._text, self._start)
            except json.JSONDecodeError as error:
                self._read_more_or_refuse(error)
            except RecursionError:
                raise self.error(TOO_DEEP) from None
            except InputError as error:
                raise self.error(error) from None
            except ValueError:
                raise self.error("it holds a number of thousands of digits. Put that number in quotes") from None

    def _read_more_or_refuse(self, error: json.JSONDecodeError) -> None:
        cause = error.msg.removesuffix(" at")
        line = self._line + self._text.count("\n", self._start, error.pos)
        if line != self._line:
            cause += f", seen on line {line}"

        may_be_incomplete = error.msg.startswith("Unterminated") or error.pos > len(self._text) - _LONGEST_LITERAL
        if may_be_incomplete and is_surely_too_large(self._text[self._start :]):
            raise self.error(TOO_LARGE) from None
        if not (may_be_incomplete and self._read_more()):
            raise self.error(f"not valid JSON ({cause}). Fix or remove the record") from None

    def _read_more(self) -> bool:
        """Double the unparsed text, so that retrying a long record takes linear time. Return False at the end."""
        parts = [self._text[self._start :]]
        wanted = max(_CHUNK, len(parts[0]))
        while wanted > 0 and (part := self._lines.read(_CHUNK)):
            parts.append(part)
            wanted -= len(part)
        self._text = "".join(parts)
        self._start = 0
        return len(parts) > 1

    def _advance(self, position: int) -> None:
        self._line += self._text.count("\n", self._start, position)
        self._start = position

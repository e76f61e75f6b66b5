"""JSON objects from a stream: one on each line, spread over several, or in an array. One is held at a time."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from isograd.core.errors import InputError, located, require
from isograd.data import limits
from isograd.data.spelling import check_decoded

_BETWEEN = re.compile(r"[\s,\ufeff]*")  # files joined with `cat` have a byte-order mark each
_CHUNK = 2**16
_LONGEST_LITERAL = len(r"\ud83d\ude00")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        repeated = next(key for key, _ in pairs if fields.pop(key, pairs) is pairs)
        raise InputError(f"the key {repeated!r} is there twice. Remove one")
    return fields


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)


def json_records(text: TextIO) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each object, with the line on which it starts."""
    window = _Window(text)
    if in_array := window.next_character() == "[":
        window.advance(window.start + 1)
    while (character := window.next_character()) and not (in_array and character == "]"):
        line = window.line
        with located(f"line {line}"):
            require(character == "{", "a record must be a JSON object. Mend or remove the line")
            fields = window.take_object()
        yield line, fields
    if in_array:
        require(character, f"line {window.line}: the array has no closing ], so the file may be cut off")
        window.advance(window.start + 1)
        require(not window.next_character(), f"line {window.line}: more follows the array. A record must be an object")


class _Window:
    def __init__(self, text: TextIO) -> None:
        self._text, self._held, self.start, self.line = text, "", 0, 1

    def _extend(self) -> bool:
        """By doubling, so that parsing a long record again and again stays linear."""
        rest = self._held[self.start :]
        self._held, self.start = rest + self._text.read(max(_CHUNK, len(rest))), 0
        return len(self._held) > len(rest)

    def advance(self, end: int) -> None:
        self.line += self._held.count("\n", self.start, end)
        self.start = end

    def next_character(self) -> str:
        while True:
            self.advance(_BETWEEN.match(self._held, self.start).end())  # type: ignore[union-attr]
            if self.start < len(self._held) or not self._extend():
                return self._held[self.start : self.start + 1]

    def take_object(self) -> dict[str, Any]:
        while True:
            try:
                fields, end = _DECODER.raw_decode(self._held, self.start)
                break
            except RecursionError:
                raise limits.too_deep() from None
            except json.JSONDecodeError as error:
                unfinished = error.msg.startswith("Unterminated") or error.pos > len(self._held) - _LONGEST_LITERAL
                if unfinished and len(self._held) - self.start > limits.CHARACTERS:
                    raise limits.too_large() from None
                line = self.line + self._held.count("\n", self.start, error.pos)
                if not (unfinished and self._extend()):
                    cause = error.msg.removesuffix(" at") + f", seen on line {line}" * (line != self.line)
                    raise InputError(f"not valid JSON ({cause}). Mend or remove the record") from None
            except InputError:
                raise
            except ValueError:
                raise InputError("it holds a number of thousands of digits") from None
        if end - self.start > limits.CHARACTERS:
            raise limits.too_large()
        check_decoded(self._held[self.start : end])
        self.advance(end)
        return fields

"""The lines of a text file, counted so that an error can name its place."""

import io
import json
import re
from collections import deque
from functools import partial
from itertools import islice
from typing import Any

from isograd.core.errors import InputError

# A longer line comes in parts, so that a JSON array on one line is never held whole.
_PART_CHARACTERS = 2**16
_PARTS_AT_ONCE = 64


def without_file_mark(line: str) -> str:
    """Where files were joined with `cat`, each one's first line may start with U+FEFF, which is no part of it."""
    return line.removeprefix("\ufeff")


class Lines:
    """Reads a binary stream as text. `number` is the line that the next read starts on."""

    def __init__(self, name: str, stream: Any, encoding: str | None = None) -> None:
        self.name = name
        self.number = 1
        text = io.TextIOWrapper(stream, encoding or json.detect_encoding(stream.peek(4)))
        self._parts = iter(partial(text.readline, _PART_CHARACTERS), "")
        self._ahead: deque[str] = deque()  # decoded, and not yet read

    def place(self, line: int) -> str:
        """The file and this line."""
        return f"{self.name}, line {line}"

    def error(self, line: int, cause: object) -> InputError:
        """Bad input on this line."""
        return InputError(f"{self.place(line)}: {cause}")

    def read(self) -> str:
        """The next line with its line break, or the next part of a long one. Empty at the end of the file."""
        if not (self._ahead or self._decode_more()):
            return ""
        part = self._ahead.popleft()
        if part.endswith("\n"):
            self.number += 1
        return part

    def read_whole(self, limit: int) -> str:
        """The next line in one piece. Reading stops soon after `limit` characters."""
        parts = [self.read()]
        while len(parts[-1]) == _PART_CHARACTERS and parts[-1][-1] != "\n":
            if (len(parts) - 1) * _PART_CHARACTERS > limit:
                break
            parts.append(self.read())
        return without_file_mark("".join(parts))

    def read_block(self) -> str:
        """Several lines or parts at once, which is faster. Empty at the end of the file."""
        if not self._ahead:
            self._decode_more()
        block = "".join(self._ahead)
        self._ahead.clear()
        self.number += block.count("\n")
        return block

    def peek(self, index: int) -> str:
        """What `read` will return after `index` other calls."""
        while len(self._ahead) <= index:
            if not self._decode_more():
                return ""
        return self._ahead[index]

    def _decode_more(self) -> bool:
        """False at the end of the file."""
        before = len(self._ahead)
        try:
            self._ahead.extend(islice(self._parts, _PARTS_AT_ONCE))
        except UnicodeDecodeError as error:
            # The decoder works on a block of bytes, which starts within the line that was asked for.
            skipped = "".join(self._ahead) + error.object[: error.start].decode(error.encoding, "ignore")
            raise self.error(
                self.number + len(re.findall("\r\n?|\n", skipped)),
                f"the byte {error.object[error.start]:#x} is not text in this encoding, and a file does not say which "
                "8-bit encoding it has. Save it as UTF-8, or name it: --data-encoding cp1252 is Windows' Western one",
            ) from None
        return len(self._ahead) > before

"""Read a text file line by line, and count the lines so that an error can say where it is."""

import io
import re
from typing import TextIO

from isograd.core.errors import InputError

BYTE_ORDER_MARK = "\ufeff"
_HEAD_CHARACTERS = 2**17  # the most that `csv` takes in one cell by default


class Lines:
    """Reads the lines of a text stream, which may be a pipe.

    head: the start of the text, from which its format can be recognised. `read` still returns these lines.
    has_more: whether the text may go on after the head, whose last line may then be cut.
    number: the number of the line on which the next read starts.
    """

    def __init__(self, name: str, text: TextIO) -> None:
        self.name = name
        self.number = 1
        self._text = text
        self._decoded_lines = 0
        self._is_at_line_start = True
        self._unread_head = io.StringIO()
        while line := self._decode(_HEAD_CHARACTERS - self._unread_head.tell()):
            self._unread_head.write(line)
        self._unread_head.seek(0)
        self.head = self._unread_head.getvalue()
        self.has_more = len(self.head) == _HEAD_CHARACTERS

    def place(self, line: int) -> str:
        """Name the file and a line in it, for a message."""
        return f"{self.name}, line {line}"

    def error(self, line: int, cause: object) -> InputError:
        """Return an error for bad input on the given line."""
        return InputError(f"{self.place(line)}: {cause}")

    def read(self, limit: int) -> str:
        """Return the next line, or "" at the end of the file. A line of over `limit` characters may come in parts."""
        line = self._unread_head.readline()
        if not line.endswith("\n"):
            line += self._decode(limit)
        if line.endswith("\n"):
            self.number += 1
        return line

    def _decode(self, limit: int) -> str:
        """Decode the stream up to its next line break, but no more than `limit` characters of it."""
        try:
            line = self._text.readline(limit)
        except UnicodeDecodeError as error:
            # The decoder works on a block of bytes, which starts within the line that was asked for.
            before_error = error.object[: error.start].decode(error.encoding, "ignore")
            raise self.error(
                self._decoded_lines + 1 + len(re.findall("\r\n?|\n", before_error)),
                f"the byte {error.object[error.start]:#x} is not text in this encoding, and a file does not say which "
                "8-bit encoding it has. Save it as UTF-8, or name it: --data-encoding cp1252 is Windows' Western one",
            ) from None
        if self._is_at_line_start:  # if files were joined with `cat`, any line may be the first line of a file
            line = line.removeprefix(BYTE_ORDER_MARK)
        if line:
            self._is_at_line_start = line.endswith("\n")
        if line.endswith("\n"):
            self._decoded_lines += 1
        return line

"""Limit the size of one record. Beyond these limits, tokenising it would take minutes or gigabytes."""

from typing import Any

import PIL.Image

from isograd.core.errors import InputError
from isograd.images.image import loaded

MAX_CHARACTERS = 2**22
MAX_DEPTH = 32
MAX_MESSAGES = 1024
# A record within the limit takes at most this much in a file: JSON writes an emoji as two six-character escapes.
MAX_WRITTEN_CHARACTERS = 12 * MAX_CHARACTERS

TOO_LARGE = f"the record is above the limit of {MAX_CHARACTERS:,} characters. Split it"
TOO_DEEP = f"the record is nested beyond the limit of {MAX_DEPTH} levels. Flatten it"
_LONG_TEXT = MAX_CHARACTERS // 8
# An image's file is never tokenised, so so many of its bytes count as one character.
_IMAGE_DISCOUNT = 12
_ENCODED_IMAGES = ("data:image/", "iVBORw0KGgo", "/9j/4", "R0lGOD", "UklGR")  # then PNG, JPEG, GIF and WebP in base64


def checked_size(record: Any) -> int:
    """Return a record's size: its characters plus one for each value. Reject one that is too large or too deep."""
    size = 0
    level = [record]
    for _ in range(MAX_DEPTH + 1):
        size += len(level)
        next_level: list[Any] = []
        for value in level:
            if type(value) is int:  # tested first for speed, since token ids come by the million
                continue
            if isinstance(value, str) and len(value) >= _LONG_TEXT and value.startswith(("[", "{")):
                size += _unescaped_length(value)  # a table holds a list or an object as JSON text
            elif isinstance(value, str):
                size += len(value) // _IMAGE_DISCOUNT if value.startswith(_ENCODED_IMAGES) else len(value)
            elif isinstance(value, bytes):
                size += len(value) // _IMAGE_DISCOUNT
            elif isinstance(value, dict):
                next_level.extend(value.values())
            elif isinstance(value, list):
                next_level.extend(value)
            elif isinstance(value, PIL.Image.Image):
                loaded(value)
        if size > MAX_CHARACTERS:
            raise InputError(TOO_LARGE)
        if not next_level:
            return size
        level = next_level
    raise InputError(TOO_DEEP)


def is_surely_too_large(written: str) -> bool:
    """Return whether the start of a JSON record is already too large, even allowing for indentation."""
    return len(written) > MAX_WRITTEN_CHARACTERS or _unescaped_length(written) > 2 * MAX_CHARACTERS


def _unescaped_length(written: str) -> int:
    """Return the length of JSON text, counting each escape as the one character that it stands for."""
    escapes = min(written.count("\\u"), len(written) // 6)
    return len(written) - 5 * escapes


def check_message_count(count: int) -> None:
    """Raise an error if a conversation has too many messages."""
    if count > MAX_MESSAGES:
        raise InputError(f"its {count:,} messages are above the limit of {MAX_MESSAGES:,}. Split the conversation")

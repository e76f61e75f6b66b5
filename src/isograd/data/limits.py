"""How large one record may be. Past these limits, tokenising it would take minutes or gigabytes."""

from typing import Any

from isograd.core.errors import InputError, require

CHARACTERS = 2**22
DEPTH = 32
MESSAGES = 1024


def too_large() -> InputError:
    return InputError(f"the record is above the limit of {CHARACTERS:,} characters. Split it")


def too_deep() -> InputError:
    return InputError(f"the record is nested beyond the limit of {DEPTH} levels")


def checked_size(value: Any) -> int:
    """Characters of text, and one for every other value."""
    size, level = 0, [value]
    for _ in range(DEPTH + 1):
        size += len(level) + sum(len(item) for item in level if isinstance(item, str | bytes))
        if size > CHARACTERS:
            raise too_large()
        nested = [item.values() if type(item) is dict else item for item in level if type(item) in (dict, list)]
        if not nested:
            return size
        level = [item for items in nested for item in items]
    raise too_deep()


def check_turns(count: int) -> None:
    require(count <= MESSAGES, f"its {count:,} messages are above the limit of {MESSAGES:,}. Split the conversation")

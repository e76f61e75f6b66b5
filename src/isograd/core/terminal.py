"""Escape text from data, samples and models, so that it cannot control the terminal."""

import re

# Control characters but tab and line feed, which could move the cursor or retitle the window; separators at which
# `splitlines` would cut a row of JSON; marks that reverse the direction of writing; and halves of surrogate pairs,
# which cannot be written at all.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object) -> str:
    """Return `str(text)` with control characters escaped. The escapes are JSON's, so valid JSON stays valid."""
    return _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", str(text))

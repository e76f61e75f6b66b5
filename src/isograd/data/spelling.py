"""The ways in which people and their tools spell one thing."""

import ast
import json
import re
import unicodedata
import warnings
from functools import lru_cache
from typing import Any

from isograd.core.errors import InputError
from isograd.data import limits

_SURROGATE = re.compile("[\ud800-\udfff]")


@lru_cache(maxsize=1024)
def plain(name: object) -> str:
    """Of a key or a role: ' Input IDs' is input_ids."""
    return re.sub(r"[\s-]+", "_", unicodedata.normalize("NFKC", str(name)).replace("\ufeff", "").strip().lower())


def check_decoded(text: str) -> str:
    if not text.isascii() and (found := _SURROGATE.search(text)):
        raise InputError(
            f"the byte {ord(found[0]) & 0xFF:#x} is not text in this encoding, and a file does not say which 8-bit "
            "encoding it has. Save it as UTF-8, or name it: --data-encoding cp1252 is Windows' Western one"
        )
    return text


def is_text(text: str) -> bool:
    return text.isascii() or not _SURROGATE.search(text)


def parsed(text: str) -> Any:
    """A list or object that was stored as text: as JSON, or as Python prints it, which pandas' to_csv does."""
    try:
        try:
            value = json.loads(text)
        except ValueError:
            with warnings.catch_warnings(action="ignore"):
                value = ast.literal_eval(text.strip().replace("}\n {", "}, {"))  # numpy prints no commas
            value = json.loads(json.dumps(value))  # no sets, bytes, or the ... of a list that was printed short
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise InputError(f"expected JSON, not {text[:40]!r}") from None
    limits.checked_size(value)
    return value

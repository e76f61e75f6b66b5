"""Normalise the different ways in which people and their tools spell the same key or value."""

import ast
import json
import re
import unicodedata
import warnings
from functools import lru_cache
from typing import Any

from isograd.core.errors import InputError, located
from isograd.data.limits import checked_size

_INVISIBLE = "Cf"  # Unicode's category of zero-width spaces, marks of direction and the like


@lru_cache(maxsize=1024)
def normal_name(name: object) -> str:
    """Return the usual spelling of a key or a role. For example, ' Input IDs' becomes input_ids."""
    text = unicodedata.normalize("NFKC", str(name))
    if not text.isascii():
        text = "".join(character for character in text if unicodedata.category(character) != _INVISIBLE)
    return re.sub(r"[\s-]+", "_", text.strip().lower())


def normal_path(path: str) -> str:
    """Normalise the spelling of each key in a dotted path such as extra_info.answer."""
    return ".".join(map(normal_name, path.split(".")))


def text_of(name: str, value: Any) -> str:
    """Check that a value is a string, and return it. The error calls the value `name`."""
    if not isinstance(value, str):
        raise InputError(f"{name} must be text, not {type(value).__name__}")
    return value


def structure_of(name: str, value: Any) -> Any:
    """Return a value that should be a list or an object, after parsing it if it was stored as text."""
    if not isinstance(value, str):
        return value
    with located(name):
        return parse_structure(value)


def parse_structure(text: str) -> Any:
    """Parse a list or an object from JSON, or from the Python syntax that pandas' `to_csv` writes."""
    try:
        try:
            value = json.loads(text)
        except ValueError:
            value = _parse_python_literal(text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise InputError(f"expected JSON, not {text[:40]!r}") from None
    checked_size(value)
    return value


def _parse_python_literal(text: str) -> Any:
    with_commas = text.strip().replace("}\n {", "}, {")  # numpy prints no commas between objects
    with warnings.catch_warnings(action="ignore"):
        value = ast.literal_eval(with_commas)
    # The round trip through JSON rejects sets, bytes, and the "..." of a list that was abbreviated when printed.
    return json.loads(json.dumps(value))

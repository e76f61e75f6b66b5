"""The ways in which people and their tools spell one key, or one value."""

import ast
import json
import re
import unicodedata
import warnings
from functools import lru_cache
from typing import Any

from isograd.core.errors import InputError, located
from isograd.data.limits import checked_size

_SURROGATE = re.compile("[\ud800-\udfff]")
_INVISIBLE = "Cf"  # Unicode's category of zero-width spaces, marks of direction and the like


@lru_cache(maxsize=1024)
def normal_name(name: object) -> str:
    """A key or a role in its usual spelling: ' Input IDs' is input_ids."""
    text = unicodedata.normalize("NFKC", str(name))
    if not text.isascii():
        text = "".join(character for character in text if unicodedata.category(character) != _INVISIBLE)
    return re.sub(r"[\s-]+", "_", text.strip().lower())


def normal_path(path: str) -> str:
    """A path of keys, such as extra_info.answer, with each key in its usual spelling."""
    return ".".join(map(normal_name, path.split(".")))


def is_text(text: str) -> bool:
    """False if it holds half of a surrogate pair, which a JSON escape can write and no tokenizer takes."""
    return text.isascii() or not _SURROGATE.search(text)


def text_of(name: str, value: Any) -> str:
    """The value, which must be text. `name` is for the error."""
    if not isinstance(value, str):
        raise InputError(f"{name} must be text, not {type(value).__name__}")
    if not is_text(value):
        raise InputError(f"{name} holds half of a surrogate pair, which is not text")
    return value


def structure_of(name: str, value: Any) -> Any:
    """The value, which is a list or an object by nature, parsed if it was stored as text."""
    if not isinstance(value, str):
        return value
    with located(name):
        return parse_structure(value)


def parse_structure(text: str) -> Any:
    """A list or an object, from JSON or from what Python prints, as in the files of pandas' `to_csv`."""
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
    with_commas = text.strip().replace("}\n {", "}, {")  # numpy prints none between objects
    with warnings.catch_warnings(action="ignore"):
        value = ast.literal_eval(with_commas)
    # Going through JSON refuses sets, bytes, and the ... of a list that was printed short.
    return json.loads(json.dumps(value))

"""Turn any Python value into valid JSON."""

import json
import math
from collections.abc import Mapping
from typing import Any

from isograd.core.terminal import printable

_MAX_DEPTH = 64  # reached by a value that holds itself


def json_value(value: Any, depth: int = 0) -> Any:
    """Convert a value for JSON: NaN and infinity become None, arrays lists, and any other object its text."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, Mapping) and depth < _MAX_DEPTH:
        return {str(key): json_value(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple) and depth < _MAX_DEPTH:
        return [json_value(item, depth + 1) for item in value]
    return str(value)


def to_json(value: Any) -> str:
    """Return a value as one line of JSON that is safe to print."""
    return printable(json.dumps(json_value(value), ensure_ascii=False, allow_nan=False))

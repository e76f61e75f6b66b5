"""Read what a reward function, an environment or an agent returns for an episode: a number, None or a dict."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from isograd.core.errors import EpisodeFailed, InputError, require
from isograd.runtime.json_values import json_value


class Score(NamedTuple):
    """Holds one reward for one episode, which is None where it does not apply, and the rest of a dict that held it."""

    reward: float | None
    details: dict[str, Any]


Verdict = Score | EpisodeFailed


def read_score(result: Any, keys: tuple[str, str] = ("reward", "score")) -> Score:
    """Return the score in a result. A dict holds its reward under the first of `keys` that it has."""
    if isinstance(result, EpisodeFailed):
        raise result
    details = {}
    if isinstance(result, Mapping):
        key = next(filter(result.__contains__, keys), None)
        require(key, f"a dict that it returns needs the key {keys[0]!r} or {keys[1]!r}")
        details = json_value({name: value for name, value in result.items() if name != key})
        result = result[key]
    return Score(None if result is None else finite_number(result), details)


def finite_number(value: Any) -> float:
    """Convert a number, a bool, or an array or tensor that holds one, to a finite float. Reject anything else."""
    holds_one = hasattr(value, "item") and math.prod(getattr(value, "shape", ())) == 1
    number = value.item() if holds_one else value
    if hasattr(number, "tolist") or not hasattr(number, "__float__") or not math.isfinite(number):
        raise InputError(f"it returned {value!r:.200} where a finite number belongs. To leave a reply out, return None")
    return float(number)

"""A record's right answer, in the forms in which data sets hold it."""

import math
import re
from numbers import Number
from typing import Any

import numpy as np

from isograd.core.errors import InputError, require
from isograd.data.raw_record import Fields

ANSWER_KEYS = ("ground_truth", "answer", "solution")
# The keys by which an object of answers is known, and those of them that hold the answers.
_ANSWER_OBJECTS = {
    ("value", "aliases"): ("value", "aliases"),  # TriviaQA
    ("text", "answer_start"): ("text",),  # SQuAD
    ("target",): ("target",),  # Search-R1
}
# What a CSV file or a text column makes of a list of texts, and of such an object.
_PRINTED_ANSWERS = re.compile(r"""\[\s*["'].*["']\s*\]|\{.*["'](aliases|answer_start|target)["']\s*:.*\}""", re.DOTALL)


def ground_truth(fields: Fields) -> Any:
    """A record's right answer, or None. verl nests it under `reward_model`."""
    nested = fields.get("reward_model")
    places = [nested, fields] if isinstance(nested, dict) else [fields]
    return next((place[key] for place in places for key in ANSWER_KEYS if place.get(key) is not None), None)


def accepted_answers(truth: Any) -> list[str]:
    """The texts of which a right reply gives one. An answer that is empty, or has two readings, is refused."""
    shown = f"the answer {truth!r:.80}"
    require(
        not (isinstance(truth, str) and _PRINTED_ANSWERS.fullmatch(truth.strip())),
        f"{shown} is a text that spells a list or an object. If it holds the accepted answers, store it as a real "
        "list, in JSON lines or Parquet. If a reply must be this very text, make it the only entry of a list",
    )
    choices = [choice for choice in _choices(truth) if not _is_blank(choice)]
    require(choices, f"{shown} is empty, so no reply could be right. Fill it in, or remove the record")
    if any(isinstance(choice, list | tuple | set | dict | bytes | np.ndarray) for choice in choices):
        raise InputError(f"{shown} is no text, number or list of accepted answers. Make it one, or use your own reward")
    require(
        not all(isinstance(choice, Number) for choice in choices) or len(set(choices)) == 1,
        f"{shown} may be a choice of numbers, or one answer with several parts. Write a choice as a list of texts, "
        "and one answer as one text",
    )
    return list(dict.fromkeys(spelling for choice in choices for spelling in _spellings(choice)))


def _choices(truth: Any) -> list[Any]:
    if isinstance(truth, dict):
        for known_by, holders in _ANSWER_OBJECTS.items():
            if truth.keys() >= set(known_by):
                return [choice for key in holders for choice in _choices(truth[key])]
    is_list = isinstance(truth, list | tuple) or (isinstance(truth, np.ndarray) and truth.ndim > 0)
    return list(truth) if is_list else [truth]


def _is_blank(choice: Any) -> bool:
    """A table marks an empty cell with NaN."""
    if isinstance(choice, float | np.floating):
        return math.isnan(choice)
    return choice is None or (isinstance(choice, str) and not final_answer(choice))


def _spellings(choice: Any) -> list[str]:
    """Python prints a number as 18.0 or 1e-05, which few replies do. JSON writes True as true."""
    if isinstance(choice, float | np.floating):
        return [np.format_float_positional(choice, trim="-"), str(choice)]
    if isinstance(choice, bool | np.bool_):
        return [str(choice), str(choice).lower()]
    return [final_answer(str(choice))]


def final_answer(text: str) -> str:
    """GSM8K's worked solutions end in "#### 42". With more lines after it, that may as well be a Markdown heading."""
    last = text.rpartition("####")[2].strip()
    return text.strip() if "\n" in last and "\\boxed" in text else last

"""Provide the rewards that --reward knows by name, and read the right answers that they compare replies with."""

import math
import re
from collections.abc import Callable
from numbers import Number
from typing import Any

import numpy as np

from isograd.core.errors import InputError, require, require_known
from isograd.data.raw_record import Fields
from isograd.rollout.rewards.grader import MathGrader

NAMES = ("exact_match", "math")
ANSWER_KEYS = ("ground_truth", "answer", "solution")
# This maps the keys that identify an object of answers to those of its keys that hold the answers.
_ANSWER_OBJECTS = {
    ("value", "aliases"): ("value", "aliases"),  # TriviaQA
    ("text", "answer_start"): ("text",),  # SQuAD
    ("target",): ("target",),  # Search-R1
}
# This matches a list of texts, or such an object, that a CSV file or a text column has turned into a string.
_PRINTED_ANSWERS = re.compile(r"""\[\s*["'].*["']\s*\]|\{.*["'](aliases|answer_start|target)["']\s*:.*\}""", re.DOTALL)


def builtin_reward(name: str) -> Callable[..., float]:
    """Return the reward of this name, in verl's signature. It is given a reply's answer, without the reasoning."""
    require_known("reward (yours needs the form FILE.py:FUNCTION or MODULE:FUNCTION)", name, NAMES)
    judge = MathGrader() if name == "math" else _exact_match

    def reward(solution_str: str, ground_truth: Any) -> float:
        try:
            answers = accepted_answers(ground_truth)
        except InputError:  # only a resumed run of format 1 accepts such a record, and compares its `str`
            answers = [final_answer(str(ground_truth))]
        return float(any(judge(solution_str, answer) for answer in answers))

    return reward


def _exact_match(reply: str, answer: str) -> float:
    return float(reply.strip() == answer)


def ground_truth(fields: Fields) -> Any:
    """Return a record's right answer, or None. verl's data sets nest it under `reward_model`."""
    nested = fields.get("reward_model")
    places = [nested, fields] if isinstance(nested, dict) else [fields]
    for place in places:
        for key in ANSWER_KEYS:
            if place.get(key) is not None:
                return place[key]
    return None


def accepted_answers(truth: Any) -> list[str]:
    """Return the texts that count as a right reply. Reject an answer that is empty or ambiguous."""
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
    """Return whether an answer is empty. A table marks an empty cell with NaN."""
    if isinstance(choice, float | np.floating):
        return math.isnan(choice)
    return choice is None or (isinstance(choice, str) and not final_answer(choice))


def _spellings(choice: Any) -> list[str]:
    """Return the ways of writing an answer. Few replies write 18.0 or 1e-05 as Python does, and JSON has `true`."""
    if isinstance(choice, float | np.floating):
        return [np.format_float_positional(choice, trim="-"), str(choice)]
    if isinstance(choice, bool | np.bool_):
        return [str(choice), str(choice).lower()]
    return [final_answer(str(choice))]


def final_answer(text: str) -> str:
    """Return what follows "####" in a worked solution like GSM8K's, unless that looks like a Markdown heading."""
    last = text.rpartition("####")[2].strip()
    return text.strip() if "\n" in last and "\\boxed" in text else last

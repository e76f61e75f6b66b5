"""The rewards that --reward knows by name, in verl's signature."""

from collections.abc import Callable
from typing import Any

from isograd.core.errors import InputError, require_known
from isograd.rollout.rewards.answers import accepted_answers, final_answer
from isograd.rollout.rewards.grader import MathGrader

NAMES = ("exact_match", "math")


def builtin_reward(name: str) -> Callable[..., float]:
    """The function of this name. It is given a reply's answer, without the reasoning."""
    require_known("reward (yours needs the form FILE.py:FUNCTION)", name, NAMES)
    judge = MathGrader() if name == "math" else _exact_match

    def reward(solution_str: str, ground_truth: Any) -> float:
        try:
            answers = accepted_answers(ground_truth)
        except InputError:  # only a resumed run of format 1 has such a record, which it compares as Python prints it
            answers = [final_answer(str(ground_truth))]
        return float(any(judge(solution_str, answer) for answer in answers))

    return reward


def _exact_match(reply: str, answer: str) -> float:
    return float(reply.strip() == answer)

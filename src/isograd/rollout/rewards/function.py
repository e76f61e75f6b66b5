"""Call one reward function, in TRL's or verl's signature, and check what it returns."""

import copy
import inspect
import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

from isograd.core.errors import EpisodeFailed, require
from isograd.data.raw_record import Fields
from isograd.data.records.keys import IMAGE_KEYS
from isograd.data.records.tracking import is_filled
from isograd.images.image import Image
from isograd.images.messages import with_images_as
from isograd.rollout.episode import Episode
from isograd.rollout.rewards.builtin import ANSWER_KEYS, accepted_answers, builtin_reward, ground_truth
from isograd.rollout.score import Verdict, finite_number, read_score
from isograd.rollout.source import TrainerState
from isograd.runtime.json_values import json_value
from isograd.runtime.user_code import UserFunction

_FROM_TRL = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")
_FROM_VERL = ("data_source", "solution_str", "ground_truth", "extra_info")


class RewardFunction:
    """Wraps a built-in reward or the user's function. `load` turns FILE.py:NAME into the user's function."""

    def __init__(self, spec: str, load: Callable[[str], UserFunction], has_environments: bool = False) -> None:
        self._is_builtin = ":" not in spec
        self.code = UserFunction(builtin_reward(spec), spec, None, spec) if self._is_builtin else load(spec)
        require(
            "ForSequenceClassification" not in type(self.code.function).__name__,
            "a reward model is given by its name: save it with its tokenizer, and pass that folder as the reward",
        )
        with self.code.errors():
            parameters = inspect.signature(self.code.function).parameters.values()
        self._takes_any = any(p.kind == p.VAR_KEYWORD for p in parameters)
        self._names = {p.name for p in parameters}
        self._required = [
            p.name for p in parameters if p.default is p.empty and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
        ]
        self._is_verl = "solution_str" in self._names
        takes_environments = not self._is_verl and (self._takes_any or "environments" in self._names)
        self.reads_environments = has_environments and takes_environments
        require(
            self._is_verl or self._takes_any or self._names & {"completions", "completion_ids", "environments"},
            f"{self.code.label} needs TRL's signature, (prompts, completions, **columns), or verl's, "
            f"({', '.join(_FROM_VERL)})",
        )

    def check_answer(self, fields: Fields) -> None:
        """Check that a built-in reward cannot misread a record's answer."""
        if self._is_builtin:
            accepted_answers(ground_truth(fields))

    def check(self, fields: Fields) -> None:
        """Check that a record has every key that the function needs."""
        if self._is_builtin:
            require(
                ground_truth(fields) is not None,
                f"reward {self.code.name} needs the right answer, "
                f"under the key {', '.join(ANSWER_KEYS)} or reward_model.ground_truth",
            )
        available: tuple[str, ...] = _FROM_VERL if self._is_verl else (*_FROM_TRL, *fields)
        available += ("environments",) if self.reads_environments else ()
        missing = ", ".join(name for name in self._required if name not in available)
        require(not missing, f"{self.code.label} needs the argument {missing}, but the record has no such key")

    def call(self, episodes: Sequence[Episode], state: TrainerState) -> list[Any]:
        """Return the results, which may be awaitable, of one call for each episode (verl) or one for all (TRL)."""
        calls = map(self._verl_arguments, episodes) if self._is_verl else [self._trl_arguments(episodes, state)]
        with self.code.errors():
            return list(map(self._result_or_failure, calls))

    def verdicts(self, results: list[Any], episodes: Sequence[Episode]) -> list[Verdict]:
        """Turn the finished calls' results into a verdict for each episode. The calls shared the episodes equally."""
        with self.code.errors():
            if self._is_verl:
                values, keys = results, ("score", "reward")
            else:
                count, keys = len(episodes) // len(results), ("reward", "score")
                values = [value for result in results for value in _trl_scores(result, count)]
            return [value if isinstance(value, EpisodeFailed) else read_score(value, keys) for value in values]

    def _result_or_failure(self, arguments: Fields) -> Any:
        try:
            return self.code.function(**self._accepted(arguments))
        except EpisodeFailed as failure:
            return failure

    def _accepted(self, arguments: Fields) -> Fields:
        """Return those of the arguments that the function accepts, and that no `partial` has bound already."""
        bound = self.code.function.keywords if isinstance(self.code.function, partial) else ()
        names = arguments.keys() if self._takes_any else self._names
        return {name: value for name, value in arguments.items() if name in names and name not in bound}

    def _trl_arguments(self, episodes: Sequence[Episode], state: TrainerState) -> Fields:
        keys = dict.fromkeys(key for episode in episodes for key in episode.prompt.fields if key != "prompt")
        columns = {key: [episode.prompt.fields.get(key) for episode in episodes] for key in keys}
        if self.reads_environments:
            columns["environments"] = [episode.outcome and episode.outcome.environment for episode in episodes]
        decoded = cache(Image.decoded)  # the episodes of a group share theirs
        for key in columns.keys() & IMAGE_KEYS:
            columns[key] = [_decoded_column(key, x, decoded) for x in episodes]
        return columns | {
            "prompts": [with_images_as(decoded, copy.deepcopy(episode.opening.shown)) for episode in episodes],
            "completions": [with_images_as(decoded, _completion(episode)) for episode in episodes],
            "completion_ids": [episode.completion_ids for episode in episodes],
            "trainer_state": state,
            "log_extra": partial(_log_extra, episodes),
            "log_metric": partial(_log_metric, episodes),
        }

    def _verl_arguments(self, episode: Episode) -> Fields:
        fields = episode.prompt.fields
        return {
            "data_source": fields.get("data_source"),
            "solution_str": episode.answer if self._is_builtin else episode.transcript or episode.text,
            "ground_truth": ground_truth(fields),
            "extra_info": fields.get("extra_info") or {},
        }


def _decoded_column(key: str, episode: Episode, decoded: Callable[[Image], Any]) -> Any:
    """Return a record's `images` or `image` as PIL images, as TRL does, if those are what the model was shown."""
    value, images = episode.prompt.fields.get(key), episode.prompt.images
    if not (images and is_filled(value)):
        return value
    return list(map(decoded, images)) if key == "images" or len(images) > 1 else decoded(images[0])


def _completion(episode: Episode) -> Any:
    if episode.outcome:
        return copy.deepcopy(episode.outcome.messages)
    is_chat = not isinstance(episode.prompt.shown, str)
    return [{"role": "assistant", "content": episode.text}] if is_chat else episode.text


def _trl_scores(result: Any, count: int) -> list[Any]:
    """Return the scores as a list. Reject a dict, a set, bytes or a table, even one of the right length."""
    if isinstance(result, EpisodeFailed):
        return [result] * count
    values = result.tolist() if hasattr(result, "tolist") else result
    is_list = isinstance(values, Sequence) and not isinstance(values, str | bytes | bytearray)
    expected = f"it must return a list with one reward for each of the {count} completions"
    require(is_list, f"{expected}, not a {type(result).__name__}")
    require(len(values) == count, f"{expected}, not {len(values)}")
    # A reward model gives a column of shape [count, 1], whose rows `finite_number` accepts.
    return list(result) if getattr(result, "ndim", 1) > 1 else list(values)


def _log_extra(episodes: Sequence[Episode], column: str, values: Sequence[Any]) -> None:
    require(len(values) == len(episodes), f"log_extra needs one value for each of the {len(episodes)} completions")
    for episode, value in zip(episodes, values, strict=True):
        episode.notes[str(column)] = json_value(value)


def _log_metric(episodes: Sequence[Episode], name: str, value: float) -> None:
    if isinstance(value, float) and math.isnan(value):
        return  # NaN is the mean of nothing, so the metric is absent from this step
    for episode in episodes:
        episode.scores[name] = finite_number(value)

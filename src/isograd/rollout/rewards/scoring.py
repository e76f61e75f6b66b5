"""Score a batch of episodes: run every reward within its time limit, and add up the scores."""

import asyncio
import inspect
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from isograd.config.options.online import RLConfig
from isograd.core.errors import EpisodeFailed, InputError, Interrupted, require
from isograd.data.raw_record import Fields
from isograd.data.spelling import normal_name
from isograd.data.tokenize.encoder import Prompt
from isograd.rollout.episode import Episode
from isograd.rollout.rewards.function import RewardFunction
from isograd.rollout.rewards.judge import Judge
from isograd.rollout.rewards.missing import MissingRewards
from isograd.rollout.rewards.model import RewardModel
from isograd.rollout.score import Score
from isograd.rollout.source import TrainerState
from isograd.runtime.event_loop import run_async
from isograd.runtime.redaction import redact
from isograd.runtime.signals import StopRequest
from isograd.runtime.time_limit import Overdue, call_until
from isograd.runtime.user_code import UserFunction

Reward = RewardFunction | RewardModel | Judge  # one entry of --reward, or --judge
Results = dict[Reward, list[Any]]  # what each call of each reward returned


class Rewards:
    """Adds up the weighted rewards of a run, and an environment's or agent's own reward with weight 1.

    A reward that returns None for an episode does not apply to it.

    players: the environments or the agent. Their own reward has the name of the only one, or else `environment`.
    signs: for each part of the reward, by name, 1 if more of it is better, and -1 if less is.
    labels: the names of all the rewards, for messages.
    missing: supplies stand-ins for the rewards that episodes did not get.
    """

    def __init__(
        self,
        config: RLConfig,
        functions: Sequence[Reward],
        players: Sequence[UserFunction],
        max_length: int,
        stop: StopRequest,
    ) -> None:
        assert config.reward_weights is not None
        self._weights, self._timeout, self._stop = config.reward_weights, config.reward_timeout, stop
        self.pass_reward = 1.0 if config.pass_reward is None else config.pass_reward
        self._functions, self._players = functions, players
        self._own_name = "environment" if len(players) > 1 else players[0].name if players else None
        names = [function.code.name for function in functions] + ([self._own_name] if self._own_name else [])
        distinct = len(set(names)) == len(names)
        require(distinct, "two reward functions have the same name, but each needs its own for its metric. Rename one")
        self.labels = ", ".join(code.label for code in [*(function.code for function in functions), *players])
        self.missing = MissingRewards(config.missing_reward, names, self._own_name)
        self.signs = {name: -1 if weight < 0 else 1 for name, weight in zip(names, [*self._weights, 1], strict=False)}

        self._config, self._max_length = config, max_length
        self._callables = [function for function in self._functions if isinstance(function, RewardFunction)]
        models = [function for function in self._functions if isinstance(function, RewardModel)]
        self._checked_models = models if config.rules.checks_data else []
        require(
            functions or not config.reward_timeout or not config.rules.checks_options,
            "reward_timeout applies only with reward: remove it. An environment or an agent has --episode-timeout",
        )
        if config.has_turns:
            for model in self._checked_models:
                model.check_room_for_episode(self._max_length)

    @property
    def reads_environments(self) -> bool:
        """Return whether any reward function is given the episodes' environments."""
        return any(function.reads_environments for function in self._callables)

    @property
    def judge(self) -> Judge | None:
        """Return the model that --judge names, if there is one."""
        return next((function for function in self._functions if isinstance(function, Judge)), None)

    def passes_on(self, key: str) -> bool:
        """Return whether a reward function, the environment or the agent receives this key of a record."""
        receivers = [function.code.function for function in self._callables]
        for player in self._players:
            # Only an environment's class shows what it accepts. An agent gets the whole record, and so may a factory.
            reset = getattr(player.function, "reset", None)
            if self._config.agent or not callable(reset):
                return True
            receivers.append(reset)
        return any(_takes(receiver, key) for receiver in receivers)

    def check(self, fields: Fields) -> None:
        """Check that a record has what every reward function needs."""
        if self.judge:
            self.judge.check_record(fields)
        for function in self._callables:
            function.check(fields)
            if self._config.rules.checks_data:
                function.check_answer(fields)

    def check_prompt(self, prompt: Prompt) -> None:
        """Check that every reward model could read this prompt with the longest reply."""
        longest_reply = min(self._config.max_new_tokens, self._max_length - len(prompt.ids))
        if not self._config.has_turns:
            for model in self._checked_models:
                model.check_room_for_reply(prompt, longest_reply)

    def check_reads_tool_calls(self) -> None:
        """Check that every reward model would see tool calls and their results."""
        for model in self._checked_models:
            model.check_reads_tool_calls()

    def score(self, episodes: list[Episode], state: TrainerState) -> list[Episode]:
        """Set the episodes' rewards, and return the episodes. A failed or unscored one keeps the reward None."""
        for episode in episodes:
            episode.is_judged = True
            if not episode.failure:
                for model in self._checked_models:
                    model.fail_if_unreadable(episode)
        played = [episode for episode in episodes if not episode.failure]
        for episode in played:
            if self._own_name and episode.outcome:
                episode.add_score(self._own_name, Score(episode.outcome.reward, episode.outcome.details), weight=1.0)
        if played:
            self._add_scores(played, state)
        return episodes

    def _add_scores(self, episodes: list[Episode], state: TrainerState) -> None:
        results = self._results(self._functions, [episodes], state)
        # Where one call for all the episodes has raised `EpisodeFailed`, a call for each shows which it meant.
        if unclear := [function for function, returned in results.items() if _fails_several(returned, episodes)]:
            results |= self._results(unclear, [[episode] for episode in episodes], state)

        for function, weight in zip(self._functions, self._weights, strict=True):
            for episode, verdict in zip(episodes, function.verdicts(results[function], episodes), strict=True):
                if isinstance(verdict, EpisodeFailed):
                    episode.excuse(f"{function.code.label}: {redact(str(verdict)) or 'it raised EpisodeFailed'}")
                elif not episode.failure:
                    episode.add_score(function.code.name, verdict, weight)

    def _results(self, functions: Sequence[Reward], parts: list[list[Episode]], state: TrainerState) -> Results:
        """Call each function on each part of the episodes, and await what they return, all at once."""

        def call_on_parts(function: Reward) -> None:
            for part in parts:
                results[function] += function.call(part, state)

        results: Results = {function: [] for function in functions}
        try:
            for function in functions:
                call = partial(call_on_parts, function)
                with self._time_limit([function]) as is_overdue:
                    if self._can_be_overdue():
                        call_until(is_overdue, call)
                    else:
                        call()
            if waiting := _unfinished(results):
                with self._time_limit(waiting) as is_overdue:
                    run_async(is_overdue, _await_all(results, waiting))
        finally:
            _close_coroutines(results)
        return results

    def _can_be_overdue(self) -> bool:
        """Return whether a time limit or a signal can end a reward. Only the main thread receives signals."""
        return self._timeout is not None or threading.current_thread() is threading.main_thread()

    @contextmanager
    def _time_limit(self, running: list[Reward]) -> Iterator[Callable[[], bool]]:
        """Yield a function that says whether time is up. The error then names the rewards still in `running`."""
        deadline = time.monotonic() + (self._timeout or math.inf)
        try:
            yield lambda: time.monotonic() > deadline or self._stop.is_overdue
        except Overdue:
            if self._stop.number:
                raise Interrupted(self._stop.number) from None
            raise InputError(
                f"{_labels(running)} did not score a batch within {self._timeout:g} s. Fix it, or raise "
                "--reward-timeout"
            ) from None


def _fails_several(returned: list[Any], episodes: Sequence[Episode]) -> bool:
    return len(returned) < len(episodes) and isinstance(returned[0], EpisodeFailed)


def _takes(function: Callable[..., Any], key: str) -> bool:
    """Return whether a function accepts a record's key. In verl's signature, only `extra_info` is passed on."""
    parameters = inspect.signature(function).parameters
    if "solution_str" in parameters and normal_name(key) != "extra_info":
        return False
    takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
    return takes_any or key in parameters or normal_name(key) in parameters


async def _await_all(results: Results, waiting: list[Reward]) -> None:
    """Replace each awaitable by its result. They all run at once, and the first error cancels the rest.

    A function leaves `waiting` when all its calls have finished.
    """

    async def finish(function: Reward, index: int) -> None:
        with function.code.errors():
            try:
                results[function][index] = await results[function][index]
            except EpisodeFailed as failure:
                results[function][index] = failure
        waiting[:] = _unfinished(results)

    tasks = [
        asyncio.ensure_future(finish(function, index))
        for function, returned in results.items()
        for index, result in enumerate(returned)
        if inspect.isawaitable(result)
    ]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def _unfinished(results: Results) -> list[Reward]:
    return [function for function, returned in results.items() if any(map(inspect.isawaitable, returned))]


def _close_coroutines(results: Results) -> None:
    """Close the coroutines that an error has kept from starting, or Python would warn of each."""
    for returned in results.values():
        for result in returned:
            if inspect.iscoroutine(result) and inspect.getcoroutinestate(result) == inspect.CORO_CREATED:
                result.close()


def _labels(functions: Sequence[Reward]) -> str:
    return ", ".join(function.code.label for function in functions)

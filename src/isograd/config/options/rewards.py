"""Declare the options that say how an episode is played and rewarded, in training and in evaluation."""

from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import Field, PositiveFloat, PositiveInt
from typing_extensions import override

from isograd.config.base import Names, Options


class RewardOptions(Options):
    """Says what scores an episode, and what answers the model in an episode of several turns."""

    reward: Names | None = None
    """exact_match, math, a reward model, or a TRL or verl FILE.py:FUNCTION. All add up, with --env's or --agent's."""
    reward_weights: list[float] | None = None
    """One weight for each reward. Default: all 1."""
    reward_timeout: PositiveFloat | None = None
    """Seconds that a reward function may take for a batch, or the run saves and ends. Default: no limit."""
    missing_reward: float | None = None
    """The reward of an episode that got none. By default, an agent that a limit stopped gets 0, or the batch's lowest
    reward if that is lower, and other such episodes are left out."""
    tools: Annotated[Names, Field(min_length=1)] | None = None
    """Functions that the model may call, each as FILE.py:FUNCTION, like TRL's tools."""
    env: str | None = None
    """An environment, as FILE.py:CLASS. Its public methods are tools, apart from reset and get_reward."""
    agent: str | None = None
    """An agent, as FILE.py:FUNCTION. f(record, base_url, api_key) plays one episode and returns its reward."""
    max_turns: PositiveInt | None = None
    """The most model calls in an episode. Default: as many as the length limit allows."""
    episode_timeout: PositiveFloat | None = None
    """An episode fails after this many seconds outside the model's calls. Default: 600."""
    response_template: Annotated[str, Field(min_length=1)] | None = None
    """A JSON file that tells transformers how to parse tool calls. Default: the tokenizer's."""

    @property
    def has_reward(self) -> bool:
        """Return whether anything scores an episode."""
        return bool(self.reward or self.env or self.agent)

    @property
    def has_turns(self) -> bool:
        """Return whether an episode may take several model calls."""
        return bool(self.tools or self.env or self.agent)

    @override
    def mistakes(self) -> Iterator[str]:
        yield from super().mistakes()
        for_turns = ("max_turns", "episode_timeout", "response_template")
        yield from self.only_with(self.has_turns, "tools, env or agent", *for_turns)
        yield from self.only_with(self.has_reward, "reward, env or agent", "missing_reward")
        if self.agent and (self.tools or self.env):
            yield "an agent brings its own tools: remove tools and env"
        count = len(self.reward or ())
        if self.reward_weights is not None and len(self.reward_weights) != count:
            yield f"reward_weights needs one weight for each of the {count} rewards"

    @override
    def defaults(self) -> dict[str, Any]:
        timeout = {"episode_timeout": 600.0} if self.has_turns else {}
        return super().defaults() | timeout | {"reward_weights": [1.0] * len(self.reward or ())}

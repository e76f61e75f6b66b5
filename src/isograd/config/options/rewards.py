"""The options that say how an episode is played and rewarded, in training and in evaluation."""

from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import Field, PositiveFloat, PositiveInt

from isograd.config.base import Names, Options


class RewardOptions(Options):
    """What scores an episode, and who answers the model's replies if it has several."""

    reward: Names | None = None
    """exact_match, math, a reward model, or FILE.py:FUNCTION as for TRL or verl. Summed, with --env's or --agent's."""
    reward_weights: list[float] | None = None
    """One weight for each reward. Default: all 1."""
    reward_timeout: PositiveFloat | None = None
    """Seconds in which a reward function must score a batch, or the run saves and ends. Default: no limit."""
    missing_reward: float | None = None
    """What an episode with no reward counts as, as when an agent runs out of turns. Default: 0, if that is low."""
    tools: Annotated[Names, Field(min_length=1)] | None = None
    """Functions that the model may call, each as FILE.py:FUNCTION. As TRL's tools."""
    env: str | None = None
    """FILE.py:CLASS, whose public methods are tools, beside reset and get_reward. As TRL's environment_factory."""
    agent: str | None = None
    """FILE.py:FUNCTION, called as f(record, base_url, api_key). It plays one episode, and returns its reward."""
    max_turns: PositiveInt | None = None
    """Model calls in an episode. Default: as many as the length limit allows."""
    episode_timeout: PositiveFloat | None = None
    """Seconds that an episode may spend outside the model's calls, or it fails. Default: 600."""
    response_template: Annotated[str, Field(min_length=1)] | None = None
    """A JSON file that tells transformers how to parse a reply's tool calls, in place of the tokenizer's."""

    @property
    def has_reward(self) -> bool:
        """Whether anything scores an episode."""
        return bool(self.reward or self.env or self.agent)

    @property
    def has_turns(self) -> bool:
        """Whether an episode may take several model calls."""
        return bool(self.tools or self.env or self.agent)

    def mistakes(self) -> Iterator[str]:
        """See `Options.mistakes`."""
        yield from super().mistakes()
        for_turns = ("max_turns", "episode_timeout", "response_template")
        yield from self.only_with(self.has_turns, "tools, env or agent", *for_turns)
        yield from self.only_with(self.has_reward, "reward, env or agent", "missing_reward")
        if self.agent and (self.tools or self.env):
            yield "an agent brings its own tools: remove tools and env"
        count = len(self.reward or ())
        if self.reward_weights is not None and len(self.reward_weights) != count:
            yield f"reward_weights needs one weight for each of the {count} rewards"

    def defaults(self) -> dict[str, Any]:
        """See `Options.defaults`."""
        timeout = {"episode_timeout": 600.0} if self.has_turns else {}
        return super().defaults() | timeout | {"reward_weights": [1.0] * len(self.reward or ())}

"""Declare the options that say how an episode is played and rewarded, in training and in evaluation."""

import os
import re
from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveFloat, PositiveInt
from typing_extensions import override

from isograd.config.base import Names, Options
from isograd.config.options.data import key_value_pairs
from isograd.core.errors import require
from isograd.runtime.redaction import names_a_secret, redact


def _environments(given: Any) -> Any:
    """Return one unnamed environment as a text, and named ones as a dict."""
    words = [given] if isinstance(given, str) else given
    if isinstance(words, list):
        only = str(words[0]) if len(words) == 1 else "="
        if "=" not in only or os.path.exists(os.path.expanduser(only.rpartition(":")[0])):
            return only
        given = key_value_pairs(words, "NAME=FILE.py:CLASS for each of several environments")
    if isinstance(given, dict):
        require(given and all(given.values()), "expected NAME=FILE.py:CLASS")
    return given


def _holds_a_secret(command: str) -> bool:
    set_to_a_text = re.findall(r"""(\w+)=["']?[^\s$"']""", command)
    return redact(command) != command or any(map(names_a_secret, set_to_a_text))


Environments = Annotated[dict[str, str] | str, BeforeValidator(_environments)]


class RewardOptions(Options):
    """Says what scores an episode."""

    reward: Names | None = None
    """exact_match, math, a reward model, or a TRL or verl FILE.py:FUNCTION. All add up, with any other reward."""
    reward_weights: list[float] | None = None
    """One weight for each reward, and then one for --judge. Default: all 1."""
    reward_timeout: PositiveFloat | None = None
    """Seconds that a reward function may take for a batch, or the run saves and ends. Default: no limit."""
    missing_reward: float | None = None
    """The reward of an episode that got none. By default, an agent that a limit stopped gets 0, or the batch's lowest
    reward if that is lower, and other such episodes are left out."""
    pass_reward: float | None = None
    """For pass@k, a reply passes if its reward is at least X. Default: 1."""
    judge: str | None = Field(None, title="URL")
    """A model at this OpenAI-compatible address scores each episode. Its key is in the variable JUDGE_API_KEY."""
    judge_model: str | None = None
    """The name of that model."""
    judge_prompt: str | None = Field(None, title="FILE")
    """A text file that tells the judge how to score a reply."""
    judge_concurrency: PositiveInt | None = None
    """The most calls to the judge at once. Default: 16."""

    @property
    def has_reward(self) -> bool:
        """Return whether anything scores an episode."""
        return bool(self.reward or self.judge)

    @override
    def mistakes(self) -> Iterator[str]:
        yield from super().mistakes()
        yield from self.only_with(self.has_reward, "a reward", "missing_reward", "pass_reward")
        yield from self.only_with(self.judge, "judge", "judge_model", "judge_prompt", "judge_concurrency")
        if self.judge is not None:
            yield from (f"judge needs {name}" for name in ("judge_model", "judge_prompt") if not getattr(self, name))
            if not self.judge.startswith(("http://", "https://")):
                yield "judge must start with http:// or https://"
            if redact(self.judge) != self.judge:
                yield "the address of judge holds a secret, which the run would store. Put it in JUDGE_API_KEY"
        count = len(self.reward or ()) + bool(self.judge)
        if self.reward_weights is not None and len(self.reward_weights) != count:
            last = ", with the judge's last" if self.judge else ""
            yield f"reward_weights needs one weight for each of the {count} rewards{last}"

    @override
    def defaults(self) -> dict[str, Any]:
        defaults = super().defaults() | {"reward_weights": [1.0] * (len(self.reward or ()) + bool(self.judge))}
        return defaults | ({"judge_concurrency": 16} if self.judge else {})


class PlayerOptions(RewardOptions):
    """Adds what answers the model in an episode of several turns."""

    tools: Annotated[Names, Field(min_length=1)] | None = None
    """Functions that the model may call, like TRL's tools, or isograd.Tool objects, each as FILE.py:NAME."""
    mcp: Annotated[Names, Field(min_length=1)] | None = Field(None, title="SERVER", repr=False)
    """MCP servers whose tools the model may call, each a quoted command or an address. NAME=SERVER offers them only
    in that environment."""
    env: Environments | None = Field(None, title="[NAME=]FILE.py:CLASS")
    """An environment, whose public methods are tools. If several have names, a record's `environment` chooses one."""
    agent: str | None = None
    """An agent, as FILE.py:FUNCTION. f(record, base_url, api_key) plays one episode and returns its reward."""
    max_turns: PositiveInt | None = None
    """The most model calls in an episode. Default: as many as the length limit allows."""
    episode_timeout: PositiveFloat | None = None
    """An episode fails after this many seconds outside the model's calls. Default: 600."""
    response_template: Annotated[str, Field(min_length=1)] | None = None
    """A JSON file that tells transformers how to parse tool calls. Default: the tokenizer's."""

    @property
    @override
    def has_reward(self) -> bool:
        return bool(super().has_reward or self.env or self.agent)

    @property
    def has_turns(self) -> bool:
        """Return whether an episode may take several model calls."""
        return bool(self.tools or self.mcp or self.env or self.agent)

    @property
    def mcp_servers(self) -> list[tuple[str | None, str]]:
        """Return each server of --mcp, after the name of the only environment that gets its tools, or None."""
        names = self.env if isinstance(self.env, dict) else {}
        servers: list[tuple[str | None, str]] = []
        for entry in self.mcp or ():
            name, equals, server = entry.partition("=")
            servers.append((name, server.strip()) if equals and name in names else (None, entry.strip()))
        return servers

    @override
    def mistakes(self) -> Iterator[str]:
        yield from super().mistakes()
        for_turns = ("max_turns", "episode_timeout", "response_template")
        yield from self.only_with(self.has_turns, "tools, env or agent", *for_turns)
        if self.agent and (self.tools or self.env):
            yield "an agent brings its own tools: remove tools and env"
        if self.agent and getattr(self, "system", None):
            yield "an agent writes its own messages: remove system"
        if self.agent and self.mcp:
            yield "an agent brings its own tools: remove mcp"
        for _, server in self.mcp_servers:
            if named := re.match(r"([a-z][\w-]*)=", server):  # a shell's variables are in capitals
                yield f"mcp offers a server to {named[1]}, but env has no environment of that name"
        if any(map(_holds_a_secret, self.mcp or ())):
            yield "mcp holds a secret, which the run would store. Put it in a variable, and write '... $VARIABLE'"

    @override
    def defaults(self) -> dict[str, Any]:
        return super().defaults() | ({"episode_timeout": 600.0} if self.has_turns else {})


class HeldOutSampleOptions(RewardOptions):
    """Says how a training run samples the held-out episodes that it rewards."""

    eval_samples: PositiveInt | None = None
    """Episodes played for each held-out prompt. With several, an evaluation reports pass@k. Default: 1."""
    eval_temperature: NonNegativeFloat | None = None
    """The temperature of held-out episodes. Default: 0, which is greedy, but that of training, or 1, for several."""

    @override
    def mistakes(self) -> Iterator[str]:
        yield from super().mistakes()
        is_evaluated = self.has_reward and getattr(self, "has_held_out", False)
        yield from self.only_with(is_evaluated, "a reward and held-out data", "eval_samples", "eval_temperature")
        is_several = (self.eval_samples or 1) > 1
        yield from self.only_with(is_several or not self.has_reward, "eval_samples above 1", "pass_reward")
        if is_several and self.eval_temperature == 0:
            yield "at eval_temperature 0 all samples of a prompt are the same: raise it, or remove eval_samples"


class HeldOutReplyOptions(HeldOutSampleOptions):
    """Lets a method that trains on a data set measure the reward of its own replies to the held-out prompts."""

    reward: Names | None = None
    """Also evaluate sampled replies: by exact_match, math, a reward model, or a TRL or verl FILE.py:FUNCTION."""
    max_new_tokens: PositiveInt | None = None
    """The longest held-out reply, in tokens. Default: 256."""
    stop: Names | None = None
    """Strings that end a reply."""

    @override
    def mistakes(self) -> Iterator[str]:
        yield from super().mistakes()
        yield from self.only_with(self.has_reward, "a reward", "max_new_tokens", "stop", "reward_timeout")
        is_held_out = getattr(self, "has_held_out", False)
        yield from self.only_with(is_held_out, "eval_data or eval_split", "reward", "judge")

    @override
    def defaults(self) -> dict[str, Any]:
        return super().defaults() | ({"max_new_tokens": 256} if self.has_reward else {})

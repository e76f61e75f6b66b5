"""The model's calls for one prompt, and what became of them."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from isograd.data.tokenize.encoder import Prompt
from isograd.endpoint.conversation import Conversation, ModelCall
from isograd.sequences.example import Example


@dataclass(frozen=True)
class Outcome:
    """How an episode ended. The model's calls are in its conversation.

    messages: all that followed the prompt, the assistant's and the tools', in transformers' chat form.
    reward: the environment's or the agent's own, if it gives one.
    environment: as the episode left it, for the reward functions.
    tool_calls: how many the model made. tool_errors: how many of them raised, or were malformed.
    truncated: the episode ran into --max-turns or the length limit. A reply that is cut off shows in its own call.
    lost_reward: a limit stopped the agent before it could return its reward.
    release: to call once the rewards have seen the environment, which may then serve another episode.
    """

    messages: list[dict[str, Any]]
    reward: float | None = None
    environment: object | None = None
    tool_calls: int = 0
    tool_errors: int = 0
    truncated: bool = False
    lost_reward: bool = False
    release: Callable[[], None] | None = None


class Player(Protocol):
    """Created before the weights load. Both methods run on one event loop, on a thread that is not the model's.

    Many episodes play at once, so nothing may block that loop. Code that blocks belongs on a daemon thread, which
    does not hold up the exit if it hangs.
    """

    async def play(self, prompt: Prompt, conversation: Conversation) -> Outcome:
        """If it raises, the episode has failed. It is cancelled when it times out, or when the run ends."""

    async def close(self) -> None:
        """The run is over."""


@dataclass
class Episode:
    """A prompt with one reply, or with all the turns that tools, an environment or an agent led to.

    batch: the number of its batch. group: the prompt's place in that. Episodes of one prompt share both.
    version: the steps that the weights which played it had taken.
    text: the last reply as a user would see it, with any reasoning between its markers.
    answer: that text without the reasoning.
    outcome: from its player. None for a single reply, and if it failed while it was played.
    failure: why it failed, if it did. It then has no reward.
    is_judged: the method has rewards, and they have seen this episode's batch.
    reward: None if none of them applied to it.
    scores: each reward function's own score, and the figures that they logged.
    notes: whatever else they returned or logged, for samples.jsonl.
    """

    prompt: Prompt
    batch: int
    group: int
    version: int
    calls: list[ModelCall]
    text: str = ""
    answer: str = ""
    outcome: Outcome | None = None
    failure: str | None = None
    is_judged: bool = False
    reward: float | None = None
    scores: dict[str, float] = field(default_factory=dict)
    notes: dict[str, Any] = field(default_factory=dict)

    @property
    def completion_ids(self) -> list[int]:
        """All that the model wrote, in order."""
        return [token for call in self.calls for token in call.sample.tokens]

    @property
    def is_truncated(self) -> bool:
        """Whether any of its replies was cut off, or a limit kept it from another."""
        return bool(self.outcome and self.outcome.truncated) or not all(call.sample.stopped for call in self.calls)

    @property
    def has_lost_reward(self) -> bool:
        """Whether a limit stopped its agent before that could return a reward."""
        return bool(self.outcome and self.outcome.lost_reward)

    def as_example(self, train_on_truncated: bool) -> Example:
        """The very ids that were sampled, with their `sampler_logprobs`. A failed episode has none."""
        is_cut_off = self.is_truncated and not train_on_truncated
        is_unrewarded = self.is_judged and self.reward is None
        weight = 0.0 if is_cut_off or is_unrewarded else self.prompt.weight
        calls = [] if self.failure else self.calls
        example = Example.from_calls([(call.prompt_ids, call.sample.tokens) for call in calls], weight, self.group)
        logprobs = [logprob for call in calls for logprob in call.sample.logprobs]
        return replace(example, group_weight=self.prompt.weight).with_inputs(sampler_logprobs=logprobs)

    def as_row(self) -> dict[str, Any]:
        """For samples.jsonl."""
        row = {"group": self.group, "prompt": self.prompt.shown, "completion": self.text}
        if self.outcome:
            row["messages"] = self.outcome.messages
        if self.is_judged:
            row |= {"reward": self.reward, "scores": self.scores, "notes": self.notes}
        if self.failure:
            row["failure"] = self.failure
        calls = [{"prompt_ids": call.prompt_ids, "completion_ids": call.sample.tokens} for call in self.calls]
        row |= {"version": self.version, "stopped": not self.is_truncated}
        return row | {"completion_ids": self.completion_ids, "calls": calls}

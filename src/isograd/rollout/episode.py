"""Define an episode, which is all that the model writes for one prompt, and the player that answers the model."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from isograd.data.records.contents import Chat
from isograd.data.tokenize.encoder import Prompt
from isograd.endpoint.conversation import Conversation, ModelCall
from isograd.images.image import Image
from isograd.images.messages import Pieces, content_of_pieces, images_in, pieces_of, with_images_as, with_pieces
from isograd.rollout.score import Score
from isograd.runs.calls import compact_calls
from isograd.runs.layout import image_path
from isograd.sequences.example import Example
from isograd.templates.template import user

_LOGGED_DECIMALS = 6


@dataclass(frozen=True)
class Outcome:
    """Holds what a player reports about a finished episode. The model's calls are in the episode's conversation.

    messages: the assistant's and the tools' messages that followed the prompt, in transformers' chat form.
    reward: the environment's or the agent's own reward, if it gives one.
    details: the rest of the dict that held that reward.
    observation: what the environment's `reset` returned, and `seed` is the one that it got.
    environment: the environment as the episode left it, for the reward functions.
    tool_calls: the number of tool calls that the model made.
    tool_errors: the number of those that raised an error or were malformed.
    truncated: whether the episode reached --max-turns or the length limit. A reply that is cut off shows in its own
        call.
    lost_reward: whether a limit stopped the agent before it could return its reward.
    release: frees the environment for another episode. Call it once the reward functions have seen the environment.
    """

    messages: list[dict[str, Any]]
    reward: float | None = None
    details: dict[str, Any] = field(default_factory=dict)
    observation: Pieces = ()
    seed: int | None = None
    environment: object | None = None
    tool_calls: int = 0
    tool_errors: int = 0
    truncated: bool = False
    lost_reward: bool = False
    release: Callable[[], None] | None = None


class Player(Protocol):
    """Plays the other side of an episode: the user's tools, environment or agent. It is created before weights load.

    Its methods run on one event loop, in a thread other than the model's. Many episodes play at once, so nothing may
    block that loop. Run blocking code on a daemon thread, which does not hold up the exit if it hangs.
    """

    async def open(self) -> None:
        """Acquire and check what the episodes need, before any data is read. `close` follows even if this raises."""
        return

    async def play(self, prompt: Prompt, conversation: Conversation, task_seed: int) -> Outcome:
        """Play one episode, which fails if this raises. It is cancelled when it times out, or when the run ends."""

    async def close(self) -> None:
        """Release the player's resources at the end of the run."""


@dataclass
class Episode:
    """Holds a prompt with its one reply, or with all the turns that tools, an environment or an agent led to.

    batch: the number of its batch.
    group: the prompt's place in that batch. The episodes of one prompt share both numbers.
    version: the number of steps that the weights which played it had taken.
    text: the last reply as a user would see it, with any reasoning between its markers.
    answer: that text without the reasoning.
    transcript: with tools, all the text after the prompt: the replies and the tools' results.
    outcome: what its player reported. It is None for a single reply, and for an episode that failed during play.
    failure: why it failed, if it did. It then has no reward.
    is_excused: whether it failed by `EpisodeFailed`, so that even an evaluation does not hold it against the policy.
    is_judged: whether the method has rewards and they have scored this episode's batch.
    reward: its total reward, or None if no reward function applied to it.
    scores: each reward function's own score, and the metrics that they logged.
    notes: whatever else they returned or logged, for samples.jsonl.
    """

    prompt: Prompt
    batch: int
    group: int
    version: int
    calls: list[ModelCall]
    text: str = ""
    answer: str = ""
    transcript: str = ""
    outcome: Outcome | None = None
    failure: str | None = None
    is_excused: bool = False
    is_judged: bool = False
    reward: float | None = None
    scores: dict[str, float] = field(default_factory=dict)
    notes: dict[str, Any] = field(default_factory=dict)

    @property
    def opening(self) -> Prompt:
        """Return the prompt as the model first read it, with what its environment's `reset` returned."""
        observation = self.outcome and self.outcome.observation
        return with_observation(self.prompt, observation) if observation else self.prompt

    @property
    def images(self) -> list[Image]:
        """Return each image of its prompt, of its messages and of its calls, once."""
        in_calls = [image for call in self.calls for image in call.sample.images.values()]
        in_messages = images_in(self.outcome.messages) if self.outcome else []
        return list(dict.fromkeys([*self.opening.images, *in_calls, *in_messages]))

    @property
    def completion_ids(self) -> list[int]:
        """Return all the tokens that the model wrote, in order."""
        return [token for call in self.calls for token in call.sample.tokens]

    @property
    def is_truncated(self) -> bool:
        """Return whether any reply was cut off, or a limit prevented a further reply."""
        return bool(self.outcome and self.outcome.truncated) or not all(call.sample.stopped for call in self.calls)

    @property
    def has_lost_reward(self) -> bool:
        """Return whether a limit stopped the episode's agent before it could return a reward."""
        return bool(self.outcome and self.outcome.lost_reward)

    def add_score(self, name: str, score: Score, weight: float) -> None:
        """Add one part of the reward. Its details become notes, and the numbers among them become metrics too."""
        if score.reward is not None:
            self.scores[name] = score.reward
            self.reward = (self.reward or 0.0) + weight * score.reward
        self.notes |= {f"{name}/{key}" if key in self.notes else key: x for key, x in score.details.items()}
        self.scores |= {f"{name}/{key}": float(x) for key, x in score.details.items() if isinstance(x, int | float)}

    def excuse(self, cause: str) -> None:
        """Fail the episode through no fault of the policy, and drop any scores that it has."""
        self.failure, self.is_excused = self.failure or cause, True
        self.reward, self.scores = None, {}

    def as_example(self, train_on_truncated: bool) -> Example:
        """Return an example of exactly the sampled ids, as `Sample.as_example` does. A failed episode has no ids."""
        is_cut_off = self.is_truncated and not train_on_truncated
        is_unrewarded = self.is_judged and self.reward is None
        weight = 0.0 if is_cut_off or is_unrewarded else self.prompt.weight
        calls = [] if self.failure else self.calls
        example = Example.join([call.sample.as_example(call.prompt_ids) for call in calls], weight, self.group)
        example = replace(example, group_weight=self.prompt.weight)
        return example if calls else example.with_inputs(sampler_logprobs=[])

    def as_row(self, name_of: Callable[[Image], str] | None = None) -> dict[str, Any]:
        """Return the episode's row for samples.jsonl. `name_of` says where each image is kept, if anywhere."""
        prompt = with_images_as(name_of, self.prompt.shown)
        row = {"group": self.group, "record": self.prompt.record, "prompt": prompt, "completion": self.text}
        if self.prompt.source:
            row["source"] = self.prompt.source
        if self.outcome:
            row["messages"] = with_images_as(name_of, self.outcome.messages)
            if self.outcome.observation:
                (observed,) = with_images_as(name_of, [content_of_pieces(self.outcome.observation)])
                row["observation"] = observed["content"]
            if self.outcome.seed is not None:
                row["seed"] = self.outcome.seed
        if self.is_judged:
            row |= {"reward": self.reward, "scores": self.scores, "notes": self.notes}
        if self.failure:
            row["failure"] = self.failure
        if name_of and (images := self.images):
            row["images"] = list(map(name_of, images))
        calls = list(compact_calls(map(_call_as_row, self.calls)))
        row |= {"version": self.version, "stopped": not self.is_truncated}
        return row | {"completion_ids": self.completion_ids, "calls": calls}


def logged_name(image: Image) -> str:
    """Return how the logs refer to an image: by the path of its copy, within the run folder."""
    return image_path(image.key, image.format)


def _call_as_row(call: ModelCall) -> dict[str, Any]:
    logprobs = [round(logprob, _LOGGED_DECIMALS) for logprob in call.sample.logprobs]
    return {"prompt_ids": call.prompt_ids, "completion_ids": call.sample.tokens, "logprobs": logprobs}


def with_observation(prompt: Prompt, observation: Pieces) -> Prompt:
    """Return a prompt with an environment's first observation after its text, or after that of its last message."""
    texts = [piece for piece in observation if isinstance(piece, str)]
    if prompt.chat is None and len(texts) == len(observation):
        return replace(prompt, shown=prompt.shown + "".join(texts))
    chat = prompt.chat or Chat([user(prompt.shown)])
    *earlier, last = chat.messages
    messages = [*earlier, with_pieces(last, [*pieces_of(last), *observation])]
    return replace(prompt, shown=messages, chat=chat._replace(messages=messages))

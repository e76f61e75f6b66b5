"""Use a reward model as a reward. It reads each episode as text, so its tokenizer need not be the policy's."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from isograd.core.errors import InputError, notify, require
from isograd.core.ranks import Ranks
from isograd.data.records.contents import Chat, Content, Text
from isograd.data.records.formats import Recognised
from isograd.data.tokenize.chat import NOTICES, FaultHandler
from isograd.data.tokenize.encoder import Encoder, Prompt
from isograd.engine.build import Loader
from isograd.engine.engine import Engine
from isograd.loading.pretrained import Pretrained
from isograd.loading.scalar_head import at_scored_token
from isograd.parallel.mesh import RankLayout
from isograd.rollout.episode import Episode
from isograd.rollout.rewards.builtin import NAMES
from isograd.rollout.score import Verdict, read_score
from isograd.rollout.source import TrainerState
from isograd.runs.layout import EXPORTS
from isograd.runtime.user_code import UserFunction
from isograd.sequences.example import Example

_CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "look_up", "arguments": {"word": "tide"}}}
_EPISODE_WITH_A_TOOL: list[dict[str, Any]] = [
    {"role": "user", "content": "What is a tide?"},
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "name": "look_up", "tool_call_id": _CALL["id"], "content": "The rise and fall of the sea."},
    {"role": "assistant", "content": "It is the rise and fall of the sea."},
]


def names_model(spec: str) -> bool:
    """Return whether an entry of --reward names a model: a folder, or a name on the Hub."""
    is_function = ":" in spec or spec.endswith(".py") or spec in NAMES
    return not is_function and ("/" in spec or Path(spec).is_dir())


class RewardModel:
    """Scores episodes as a `RewardFunction` does. Its first call loads the model, unsharded, on the scoring rank."""

    def __init__(self, spec: str, source: Pretrained, loader: Loader) -> None:
        folder = Path(spec).absolute()
        name = folder.parent.name if folder.name in EXPORTS else folder.name
        self.code = UserFunction(self._score, name, None, spec)
        self._source = source
        self._encoder = Encoder(self._source)
        self._encoder.allow_images()
        self._loader = replace(loader, ranks=Ranks(), layout=RankLayout())

    def check_room_for_reply(self, prompt: Prompt, longest_reply: int) -> None:
        """Check that the model could read this prompt with a reply of `longest_reply` tokens."""
        unanswered = Episode(prompt, batch=0, group=0, version=0, calls=[])
        length, limit = self._whole_length(_content(unanswered)), self._encoder.max_length
        fix = f"Lower --max-new-tokens to {limit - length}" if length < limit else "Shorten the prompt"
        require(
            length + longest_reply <= limit,
            f"the reward model {self.code.name} reads {limit} tokens, too few for this prompt's {length} and a reply "
            f"of {longest_reply}. {fix}, or use a reward model with a longer limit",
        )

    def check_room_for_episode(self, longest_episode: int) -> None:
        """Check that the model could read the longest episode of several turns that the run allows."""
        limit = self._encoder.max_length
        require(
            longest_episode <= limit,
            f"the reward model {self.code.name} reads {limit} tokens, and an episode may have {longest_episode}. "
            f"Add --max-length {limit}, or use a reward model with a longer limit",
        )

    def check_reads_tool_calls(self) -> None:
        """Check that the model's chat template renders tool calls and their results."""
        self._whole_length(Chat(_EPISODE_WITH_A_TOOL))

    def fail_if_unreadable(self, episode: Episode) -> None:
        """Mark an episode as failed if this model would read only a part of it.

        The checks before the run cannot rule that out. An agent writes its own messages, and a text may take more of
        this model's tokens than of the policy's.
        """
        try:
            require(
                self._whole_length(_content(episode)) <= self._encoder.max_length,
                f"it is longer than the {self._encoder.max_length} tokens that the reward model {self.code.name} "
                "reads. Lower --max-new-tokens or --max-length",
            )
        except InputError as error:
            episode.failure = str(error)

    def call(self, episodes: Sequence[Episode], state: TrainerState) -> list[Any]:
        """Return each episode's score."""
        with self.code.errors():
            return self._score(episodes)

    def verdicts(self, results: list[Any], episodes: Sequence[Episode]) -> list[Verdict]:
        """Return the results of `call`, after checking that they are finite."""
        with self.code.errors():
            return [read_score(result) for result in results]

    def _score(self, episodes: Sequence[Episode]) -> list[float]:
        examples, limit = [], self._encoder.max_length
        for episode in episodes:
            example = self._example(_content(episode), NOTICES)
            if len(example.input_ids) > limit:  # only in a resumed run of format 1
                notify(f"the reward model {self.code.name} reads only the first {limit} tokens of some episodes")
            examples.append(at_scored_token(example.truncate(limit), self._encoder.config))
        return [float(output["values"]) for output in self._engine.forward(examples, ["values"])]

    def _whole_length(self, content: Content) -> int:
        """Return the content's length in this model's tokens. Reject it if the chat template leaves any of it out."""

        def refuse(fault: str) -> None:
            cause, _, _ = fault.partition(". ")  # the rest is advice for a data set
            raise InputError(f"for the reward model {self.code.name}, {cause}. Use one whose template renders that")

        return len(self._example(content, FaultHandler(notify, refuse)).input_ids)

    def _example(self, content: Content, report: FaultHandler) -> Example:
        (example,) = self._encoder.examples(Recognised("episode", [content], 1.0, {}), report)
        return example

    @cached_property
    def _engine(self) -> Engine:
        return self._loader.frozen_engine(self._source)


def _content(episode: Episode) -> Content:
    """Return the prompt and all that followed it, as a text or a chat."""
    prompt = episode.opening
    chat = prompt.chat
    if chat is None and episode.outcome is None:
        return Text(prompt.shown, episode.text)
    if chat is None:
        chat = Chat([{"role": "user", "content": prompt.shown}] if prompt.shown else [])
    if episode.outcome:
        return chat._replace(messages=[*chat.messages, *episode.outcome.messages], prefill="")
    earlier = chat.messages[:-1] if chat.prefill else chat.messages
    reply = {"role": "assistant", "content": chat.prefill + episode.text}
    return chat._replace(messages=[*earlier, reply], prefill="")

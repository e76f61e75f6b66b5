"""Build the token ids of a conversation's next prompt, so that earlier replies keep the ids that were sampled.

The chat template decides what the model reads, as it does at inference. If the rendered text continues an earlier call,
that call's ids are reused as the prefix, and only the rest is tokenised. Otherwise the whole prompt is.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from isograd.core.errors import require
from isograd.data.records.messages import messages_of
from isograd.data.records.tool_calls import tools_of
from isograd.data.records.tracking import TrackedFields
from isograd.data.tokenize.turns import Dialect
from isograd.endpoint.escaping import Escaper, unescaped
from isograd.images.image import Image
from isograd.images.messages import images_in
from isograd.sampling.settings import Sample
from isograd.templates.template import FOLLOW_UP, Message, Tools, reasoning_of


@dataclass(frozen=True)
class Rendered:
    """Holds a rendered prompt. `text` has placeholders for escaped tokens, and `depth` is the number of messages.

    In `ids` all images look alike. `Encoder.with_image_keys` tells them apart, by `images`.
    """

    ids: list[int]
    text: str
    depth: int
    tools: Tools
    images: list[Image]


@dataclass(frozen=True)
class _Turn:
    prompt: Rendered
    sample: Sample
    message: Message


class History:
    """Remembers the turns of one conversation. They form a tree, since any turn may be continued more than once."""

    def __init__(self, dialect: Dialect, escaper: Escaper) -> None:
        self._dialect, self._escaper, self._template = dialect, escaper, dialect.template
        self._tokenizer = dialect.template.tokenizer
        self._turns: dict[str, list[_Turn]] = {}  # by `_meaning` of their message

    def add(self, prompt: Rendered, sample: Sample, message: Message) -> None:
        """Remember a reply, together with its prompt and the message that it was parsed into."""
        (own_copy,) = _normalised([json.loads(json.dumps(message))])
        self._turns.setdefault(_meaning(own_copy), []).append(_Turn(prompt, sample, own_copy))

    def render(self, messages: Sequence[Message], tools: Tools, options: Mapping[str, Any]) -> Rendered:
        """Return the prompt for a reply to these messages. `options` are passed to the chat template."""
        messages, tools = _normalised(messages), tools_of(list(tools or ()))
        matches = [self._matches(message) for message in messages]
        shown = [self._shown(message, turns) for message, turns in zip(messages, matches, strict=True)]

        def text_of(messages: Sequence[Message]) -> str:
            return self._template.render(messages, tools, **options, add_generation_prompt=True)

        text = text_of(shown)
        for depth in reversed(range(len(messages))):
            for turn in matches[depth]:
                stop = self._end_of_reply(turn, text) if turn.prompt.depth == depth else None
                if stop is None:
                    continue
                # The stop token must be this reply's own, and not that of a later message.
                altered = [*shown[: depth + 1], *(later | {"content": FOLLOW_UP} for later in shown[depth + 1 :])]
                if text_of(altered).startswith(text[:stop]):
                    ids = turn.prompt.ids + self._without_stop(turn.sample) + self._escaper.encode(text[stop:])
                    return Rendered(ids, text, len(messages), tools, images_in(messages))
        return Rendered(self._escaper.encode(text), text, len(messages), tools, images_in(messages))

    def _matches(self, message: Message) -> list[_Turn]:
        """Return the remembered turns whose reply this message repeats. Turns with the same call ids come first."""
        turns = self._turns.get(_meaning(message), []) if message["role"] == "assistant" else []
        return sorted(turns, key=lambda turn: (_call_ids(turn.message) != _call_ids(message), turn.sample.tokens))

    def _shown(self, message: Message, turns: list[_Turn]) -> Message:
        """Return the message as the template gets it. A reply of the model's is spelt the same in every prompt."""
        if turns:
            # A control token that the model spelt in ordinary tokens, perhaps copying a tool, must stay ordinary.
            written = set(self._tokenizer.convert_ids_to_tokens(turns[0].sample.tokens)) - self._escaper.media_tokens
            keep = {token for token in written if token and not self._dialect.stop_tokens.fullmatch(token)}
            own = self._escaper.escape(turns[0].message, keep)
            for call, call_id in zip(own.get("tool_calls", ()), _call_ids(message), strict=True):
                call["id"] = call_id or call["id"]
            message = own
        elif message["role"] == "tool" or getattr(self._tokenizer, "sanitize_control_tokens", False):
            message = self._escaper.escape(message)
        else:  # an agent may pass on what it observes as the user's words
            message = self._escaper.escape(message, self._escaper.within_turns)
        return self._template.adapt(message)

    def _end_of_reply(self, turn: _Turn, text: str) -> int | None:
        """Return where this turn's stop token begins in `text`, or None if the text alters its prompt or reply."""
        if not text.startswith(turn.prompt.text):
            return None
        stop = self._dialect.stop_tokens.search(text, len(turn.prompt.text))
        if stop is None:
            return None
        rendered = unescaped(text[len(turn.prompt.text) : stop.start()])
        sampled = self._tokenizer.decode(self._without_stop(turn.sample))

        needed = [turn.message["content"], reasoning_of(turn.message)]
        if self._dialect.markers.end in sampled:
            needed.append(self._dialect.markers.end)
        if turn.sample.stopped and turn.sample.tokens[-1] not in self._dialect.stops.ids:
            needed.append(sampled)  # a stop string, which the message may lack
        return stop.start() if all(part.strip() in rendered for part in needed) else None

    def _without_stop(self, sample: Sample) -> list[int]:
        """Return the sampled ids without the stop token. The template's own follows, even after a cut-off reply."""
        return sample.tokens[:-1] if sample.tokens[-1] in self._dialect.stops.ids else sample.tokens


def _normalised(messages: Sequence[Message]) -> list[Message]:
    """Return the messages with text for content, objects for arguments, and no null values."""
    filled = [
        message | {"content": ""} if isinstance(message, dict) and message.get("content") is None else message
        for message in messages
    ]
    normalised = messages_of(TrackedFields({}, read_image=Image.of), "messages", filled)
    require(None not in images_in(normalised), "a part of type image must hold its image")
    return normalised


def _meaning(message: Message) -> str:
    """Return a key that stays the same when a client sends an assistant's message back with harmless changes."""
    calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", ())]
    return json.dumps([message["content"].strip(), reasoning_of(message).strip(), calls], sort_keys=True, default=str)


def _call_ids(message: Message) -> list[str | None]:
    return [call.get("id") for call in message.get("tool_calls", ())]

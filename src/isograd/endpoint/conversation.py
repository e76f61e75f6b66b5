"""Make one episode's model calls, and record the exact token ids that the model read and wrote in each."""

import hashlib
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple
from weakref import WeakKeyDictionary

from isograd.core.errors import InputError, require
from isograd.data.tokenize.encoder import Encoder
from isograd.data.tokenize.turns import Dialect
from isograd.endpoint.escaping import Escaper
from isograd.endpoint.history import History, Rendered
from isograd.endpoint.parsing import ReplyParser
from isograd.images.image import Image
from isograd.sampling.generator import Generator
from isograd.sampling.settings import Sample, Sampling
from isograd.templates.reasoning import find_markers
from isograd.templates.template import ANSWER, REASONING, THINKING_ON, Message, Template, Tools, assistant

Seed = tuple[int, ...]
_THINKING_OFF = {"enable_thinking": False, "thinking": False, "thinking_mode": "chat", "reasoning_effort": "none"}


class LimitReached(InputError):
    """Signals that no further call fits in the episode. The episode is then truncated, which is not a failure."""


@dataclass(frozen=True)
class ModelCall:
    """Holds the prompt that the model read, and the sample that it then wrote."""

    prompt_ids: list[int]
    sample: Sample


@dataclass(frozen=True)
class Reply:
    """Holds a model call, parsed as an assistant's turn.

    `message` is in transformers' chat format. It has `content`, and may have `reasoning_content` and `tool_calls`.
    Each tool call has an id, and its arguments as an object.
    """

    message: Message
    call: ModelCall
    prompt_ids: list[int]  # those of the call, with real ids in place of images' keys
    finish_reason: Literal["stop", "length", "tool_calls"]
    is_malformed: bool = False  # the model began a tool call that cannot be parsed, which is left in the content


class _ChatFormat(NamedTuple):
    """Holds the chat machinery that all conversations with one tokenizer share."""

    dialect: Dialect
    escaper: Escaper
    parser: ReplyParser


_formats: WeakKeyDictionary[Encoder, _ChatFormat] = WeakKeyDictionary()


def _format_of(encoder: Encoder) -> _ChatFormat:
    if encoder not in _formats:
        dialect = Dialect(encoder.template, encoder.replies.markers, encoder.stops)
        parser = ReplyParser(dialect, encoder.replies, encoder.response_template)
        _formats[encoder] = _ChatFormat(dialect, Escaper(encoder.template, encoder.media_tokens), parser)
    return _formats[encoder]


def check_tool_support(encoder: Encoder) -> None:
    """Reject a chat template that leaves out tools, calls or results, or whose calls cannot be parsed."""
    _format_of(encoder).parser.check_tools()


class Conversation:
    """Makes and records model calls. They may run concurrently on one event loop, and a cancelled one is forgotten.

    `settings` apply to each call that has none of its own, and `max_turns` limits the number of calls. `limit_reached`
    becomes true once a call has raised `LimitReached`.
    """

    def __init__(
        self, encoder: Encoder, generator: Generator, settings: Sampling, seed: Seed, max_turns: int | None = None
    ) -> None:
        self.settings, self.max_turns, self.limit_reached = settings, max_turns, False
        self._encoder, self._generator, self._seed = encoder, generator, seed
        self._calls: dict[Seed, ModelCall | None] = {}  # by seed, in starting order. A running call is None

    @property
    def calls(self) -> list[ModelCall]:
        """Return the calls that have finished, in the order in which they began."""
        return [call for call in self._calls.values() if call]

    async def reply(
        self,
        messages: Sequence[Message],
        tools: Tools = None,
        settings: Sampling | None = None,
        template_options: Mapping[str, Any] | None = None,
    ) -> Reply:
        """Sample the assistant's next turn. Earlier replies in `messages` keep their token ids: see `History`."""
        prompt = self._prompt_for(messages, tools, template_options)
        ids = self._encoder.with_image_keys(prompt.ids, prompt.images)
        settings, seed = self._settings_for(settings, ids), self._seed_for(ids)
        call = await self._call(ids, settings, seed, prompt.images)

        in_reasoning = self._encoder.replies.ends_in_reasoning(prompt.text)
        parser = _format_of(self._encoder).parser
        message, is_malformed = parser.parse(prompt.ids, call.sample, settings, prompt.tools, in_reasoning)
        for index, tool_call in enumerate(message.get("tool_calls", ())):
            tool_call["id"] = _digest([*seed, index])[:9]  # Mistral's templates insist on nine letters or digits
        self._history.add(prompt, call.sample, message)
        if "tool_calls" in message:
            return Reply(message, call, prompt.ids, "tool_calls")
        return Reply(message, call, prompt.ids, "stop" if call.sample.stopped else "length", is_malformed)

    def count_tokens(self, messages: Sequence[Message], tools: Tools, forbids_reasoning: bool) -> int:
        """Return the length of the prompt for a reply to these messages. This uses no turn."""
        return len(self._prompt_for(messages, tools, self.options_for(forbids_reasoning)).ids)

    def options_for(self, forbids_reasoning: bool) -> dict[str, Any]:
        """Return the chat template's options for a request that does or does not forbid reasoning."""
        return _options_without_reasoning(self._encoder.template) if forbids_reasoning else {}

    async def complete(
        self, prompt_ids: Sequence[int], settings: Sampling | None = None, images: Sequence[Image] = ()
    ) -> ModelCall:
        """Sample from a prompt that is tokenised already. If this is the first call, it uses the seed unchanged."""
        ids = list(prompt_ids)
        seed = self._seed_for(ids) if self._calls else self._seed
        return await self._call(ids, self._settings_for(settings, ids), seed, images)

    def discard(self, call: ModelCall) -> None:
        """Forget a call whose reply never reached whoever asked for it."""
        self._calls = {seed: other for seed, other in self._calls.items() if other is not call}

    @cached_property
    def _history(self) -> History:
        """Create the history on first use, since a prompt that is tokenised already needs no chat template."""
        dialect, escaper, _ = _format_of(self._encoder)
        return History(dialect, escaper)

    def _prompt_for(self, messages: Sequence[Message], tools: Tools, options: Mapping[str, Any] | None) -> Rendered:
        if tools:
            check_tool_support(self._encoder)
        return self._history.render(messages, tools, options or {})

    def _settings_for(self, settings: Sampling | None, prompt_ids: list[int]) -> Sampling:
        """Return the settings of one more call, with stop tokens and a length that fits. Raise if none fits."""
        room = self._encoder.max_length - len(prompt_ids)
        if self.max_turns is not None and len(self._calls) >= self.max_turns:
            self.limit_reached = True
            raise LimitReached(f"the episode has made its {self.max_turns} model calls. To allow more, raise max_turns")
        if room < 1:
            self.limit_reached = True
            raise LimitReached(
                f"the prompt has {len(prompt_ids)} tokens, which leaves no room for a reply within the maximum context "
                f"length of {self._encoder.max_length}. Shorten the messages"
            )
        settings = settings or self.settings
        stop_tokens = self._encoder.stops.ids if settings.stop_tokens is None else settings.stop_tokens
        return replace(settings, max_new_tokens=min(settings.max_new_tokens, room), stop_tokens=stop_tokens)

    def _seed_for(self, prompt_ids: list[int]) -> Seed:
        """Derive a seed from the prompt and how often it was asked, so that the order of calls does not matter."""
        place = int(_digest(prompt_ids)[:15], 16)
        seeds = ((*self._seed, place, repeat) for repeat in itertools.count())
        return next(seed for seed in seeds if seed not in self._calls)

    async def _call(self, prompt_ids: list[int], settings: Sampling, seed: Seed, images: Sequence[Image]) -> ModelCall:
        self._calls[seed] = None
        try:
            sample = await self._generator.generate(prompt_ids, settings, seed, images)
            call = self._calls[seed] = ModelCall(prompt_ids, sample)
        except BaseException:
            del self._calls[seed]
            raise
        return call


def _options_without_reasoning(template: Template) -> dict[str, Any]:
    """Return the template options that switch reasoning off. Raise an error if the model reasons and has no switch."""
    # A text value counts only if the template names it: gpt-oss's prints any effort, and the model reasons anyway.
    options: dict[str, Any] = {
        name: value
        for name, value in _THINKING_OFF.items()
        if name in template.variables and (value is False or value in template.keys)
    }
    prompt = template.probe(add_generation_prompt=True, **options)
    switched_on: dict[str, Any] = {name: THINKING_ON[name] for name in options}
    prompt_if_on = template.probe(add_generation_prompt=True, **switched_on)

    markers = find_markers(template)
    has_reasoning = markers.end in template.source or REASONING in template.probe(assistant(ANSWER, REASONING))
    may_reason = markers.is_open(prompt) or (has_reasoning and prompt == prompt_if_on)
    require(
        markers.is_closed(prompt) or not may_reason,
        "the request forbids reasoning, but the chat template is that of a model that reasons, and has no "
        "enable_thinking to switch that off. Leave out thinking, or the reasoning effort",
    )
    return options


def _digest(numbers: Sequence[int]) -> str:
    return hashlib.sha256(",".join(map(str, numbers)).encode()).hexdigest()

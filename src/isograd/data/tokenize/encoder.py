"""Tokenise recognised records, as examples to train on or as prompts to sample from."""

import difflib
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from isograd.config.options.data import options_read_by
from isograd.core.errors import InputError, require
from isograd.data.raw_record import Fields
from isograd.data.records.contents import Chat, Content, Text
from isograd.data.records.formats import Recognised
from isograd.data.records.images import images_of
from isograd.data.tokenize.chat import NOTICES, ChatEncoder, FaultHandler
from isograd.data.tokenize.seams import encode, encode_turn
from isograd.data.tokenize.turns import Turn
from isograd.images.image import Image
from isograd.images.messages import images_in
from isograd.images.processor import ids_of_media
from isograd.loading.open_model import open_model
from isograd.loading.pretrained import Pretrained
from isograd.models.language_model import check_ids
from isograd.models.length_limit import length_limit
from isograd.sequences.example import UNSCORED, Example
from isograd.templates.reasoning import ReplyReader
from isograd.templates.source import copy_template, names_a_model, read_response_template, replace_template
from isograd.templates.stops import Stops, find_stops
from isograd.templates.template import THINKING_ON, Template


@dataclass(frozen=True)
class Prompt:
    """Holds a tokenised record for which the model writes the reply.

    shown: the text or the messages, as a reward function sees them.
    in_reasoning: whether the prompt ends inside the model's reasoning, as it does after `<think>`.
    chat: the messages with their tools and template options, or None if the prompt is text or ids.
    source: the name under which its figures are also reported, if it has one.
    record: its position in its data set's files.
    """

    ids: list[int]
    shown: Any
    weight: float
    fields: Fields
    in_reasoning: bool = False
    chat: Chat | None = None
    source: str | None = None
    record: int | None = None

    @property
    def images(self) -> list[Image]:
        """Return its images, whose keys stand in `ids` for their placeholders."""
        return images_in(self.chat.messages) if self.chat else []


@dataclass
class Seen:
    """Holds what tokenising has shown about some records as a whole.

    ids: those of their ids that are added tokens, or for which the model has no embedding.
    thinking: the template options on thinking that all their chats share, or None if there is no chat.
    """

    ids: set[int] = field(default_factory=set)
    thinking: dict[str, Any] | None = None

    def add(self, other: "Seen") -> None:
        """Add what further records have shown."""
        self.ids |= other.ids
        if self.thinking is None or other.thinking is None:
            self.thinking = other.thinking if self.thinking is None else self.thinking
        else:
            self.thinking = {name: x for name, x in other.thinking.items() if (name, x) in self.thinking.items()}


class Encoder:
    """Tokenises records for one model, without loading its weights.

    chat_template: a Jinja file or a model, whose template replaces the tokenizer's.
    template_options: keyword arguments for the template. A record's own options override them.
    response_template: a JSON file that says how to parse tool calls, in place of what the tokenizer says.
    seen: what the records so far have shown.
    has_images: whether any record so far has an image.
    """

    def __init__(
        self,
        model: Pretrained,
        max_length: int | None = None,
        chat_template: str | None = None,
        template_options: Mapping[str, Any] | None = None,
        response_template: str | None = None,
    ) -> None:
        self._model, self.config = model, model.config().get_text_config()
        self._template_file, self._template_options = chat_template, template_options or {}
        self.response_template = read_response_template(response_template) if response_template else None
        limit = length_limit(self.config)
        too_long = max_length and limit and max_length > limit
        require(not too_long, f"max_length {max_length} is above the model's own limit of {limit}")
        self.max_length: int = max_length or limit or 2**31
        self.seen, self.has_images = Seen(), False
        if chat_template or template_options:
            self._check_template()

    @property
    def settings(self) -> tuple[Any, ...]:
        """Return all that decides the ids, apart from the tokenizer with its template and stop tokens."""
        return self.max_length, self.config.vocab_size, self._model.as_scorer

    @cached_property
    def takes_images(self) -> bool:
        """Return whether the model has a vision tower."""
        return self._model.takes_images

    @cached_property
    def media_ids(self) -> tuple[int, ...]:
        """Return the ids of the placeholders for images and video, which a model that sees images must not write."""
        return ids_of_media(self._model.config()) if self.takes_images else ()

    @cached_property
    def media_tokens(self) -> frozenset[str]:
        """Return those placeholders as text, and the token with which Gemma's template marks an image."""
        ids = [*self.media_ids, getattr(self._model.config(), "boi_token_id", None)] if self.takes_images else []
        return frozenset(self.tokenizer.convert_ids_to_tokens([id for id in ids if id is not None]))

    def expect_images(self) -> None:
        """Note that there are images. If the tokenizer's template has no place for one, take that of the processor."""
        if not (self.has_images or self._template_file or self.template.shows_images):
            self._take_template_of_processor()
        self.has_images = True

    def allow_images(self) -> None:
        """Prepare for later images: if the tokenizer's template has no place for one, take the processor's."""
        with suppress(InputError):  # if an image does come, rendering it gives this error
            if self.takes_images and not (self._template_file or self.template.shows_images):
                self._take_template_of_processor()

    def _take_template_of_processor(self) -> None:
        if template := self._model.image_processor.stock.chat_template:
            self.tokenizer.chat_template = template
            for derived in ("template", "stops", "replies", "_chats"):
                vars(self).pop(derived, None)

    def with_image_keys(self, ids: list[int], images: Sequence[Image]) -> list[int]:
        """Return the ids of a rendered chat, with the keys of its images in place of their placeholders."""
        return self._model.image_processor.with_keys(ids, images).tolist() if images else ids

    def with_real_ids(self, ids: Sequence[int]) -> list[int]:
        """Undo `with_image_keys`, so that the tokenizer can decode the ids."""
        return [token if token >= 0 else self._model.image_processor.placeholder for token in ids]

    @contextmanager
    def watching(self) -> Iterator[Seen]:
        """Yield what the records of this block show, and keep it out of `seen`."""
        earlier, self.seen = self.seen, Seen()
        try:
            yield self.seen
        finally:
            self.seen = earlier

    @cached_property
    def tokenizer(self) -> Any:
        """Return the run's own tokenizer, with the run's templates. It loads on first use, as token ids need none."""
        tokenizer = self._model.tokenizer()
        if self._template_file and names_a_model(self._template_file):
            other = open_model(self._template_file, self._model.remote_code)
            copy_template(tokenizer, other.tokenizer(), self._template_file)
        elif self._template_file:
            replace_template(tokenizer, self._template_file)
        if self.response_template:
            tokenizer.response_template = self.response_template
        return tokenizer

    @cached_property
    def tokenizer_if_any(self) -> Any:
        """Return the tokenizer to export, or None: a model that trains on token ids may have no tokenizer."""
        try:
            return self.tokenizer
        except InputError:
            return None

    @cached_property
    def stops(self) -> Stops:
        """Return the tokens that end a reply."""
        return find_stops(self.tokenizer, self._model.generation_config(), self.config)

    @cached_property
    def replies(self) -> ReplyReader:
        """Return the reader that turns sampled ids into text."""
        return ReplyReader(self.template)

    def with_thinking(self, record: Recognised, report: FaultHandler = NOTICES) -> Recognised:
        """Switch the template's thinking on for a record, if it is off by default and a reply has reasoning."""
        chats = [content for content in record.contents if isinstance(content, Chat)]
        if not chats or self._model.as_scorer or not self.tokenizer.chat_template:
            return record
        options = self._chats.thinking_options(chats)
        if not options:
            return record
        ((name, value),) = options.items()
        report.notice(
            f"records that have reasoning are trained with the template option {name}={json.dumps(value)}, which "
            "leaves room for it. If all records have some, the result keeps that option. Otherwise it chooses whether "
            "the model reasons"
        )
        contents = [chat._replace(template_options={**chat.template_options, **options}) for chat in chats]
        return replace(record, contents=[*contents])

    def examples(self, record: Recognised, report: FaultHandler = NOTICES) -> list[Example]:
        """Return a record's example, not truncated, or the chosen and the rejected example of a pair."""
        sides = [self._example(self._for_this_model(content), report) for content in record.contents]
        examples = [replace(side, weight=record.weight) for side in sides]
        for example in examples:
            ids = example.input_ids
            self._check_and_note_ids("input_ids", (ids[ids >= 0] if example.images else ids).tolist())
            self._check_and_note_ids("labels", example.targets.tolist())
        return examples

    def prompt(self, record: Recognised, report: FaultHandler = NOTICES) -> Prompt:
        """Tokenise the prompt after which the model writes its reply to a record."""
        content = self._for_this_model(record.contents[0])
        shown: Any
        prefill = ""
        if isinstance(content, Example):
            ids = content.input_ids.tolist()
            shown = text = self.tokenizer.decode([token for token in ids if 0 <= token < len(self.tokenizer)])
        elif isinstance(content, Text):
            shown = text = content.prompt
            ids = self._with_start_token(encode(self.tokenizer, text))
        else:
            self._note_thinking(content)
            shown, text, prefill = content.messages, self._chats.prompt(content, report), content.prefill
            ids = self.with_image_keys(encode(self.tokenizer, text), images_of([content]))
        require(ids, "the prompt is empty")
        self._check_and_note_ids("the prompt", [id for id in ids if id >= 0] if images_of([content]) else ids)
        in_reasoning = self.replies.ends_in_reasoning(text, prefill)
        chat = content if isinstance(content, Chat) else None
        return Prompt(ids, shown, record.weight, record.fields, in_reasoning, chat)

    @cached_property
    def template(self) -> Template:
        """Return the chat template, with the run's options."""
        # A saved result's template has its training options as defaults. A result still in memory must inherit them.
        earlier = {} if self._model.is_stored else self._model.record.template_options
        inherited = options_read_by(str(self.tokenizer.chat_template), earlier)
        return Template(self.tokenizer, inherited | dict(self._template_options), lambda: self._model.image_processor)

    @property
    def has_thinking_options(self) -> bool:
        """Return whether the chat template has an option that switches thinking on or off."""
        has_template = self.tokenizer_if_any is not None and self.tokenizer.chat_template
        return bool(has_template and THINKING_ON.keys() & self.template.variables)

    @cached_property
    def _chats(self) -> ChatEncoder:
        return ChatEncoder(self.template, self.stops)

    def _note_thinking(self, chat: Chat) -> None:
        own = {name: value for name, value in chat.template_options.items() if name in THINKING_ON}
        self.seen.add(Seen(thinking=own))

    def _check_and_note_ids(self, name: str, ids: list[int]) -> None:
        distinct, vocab_size = set(ids), self.config.vocab_size
        lowest, highest = min(distinct, default=0), max(distinct, default=0)
        if highest >= vocab_size:
            with suppress(InputError):  # a model that trains on token ids may have no tokenizer
                vocab_size = max(vocab_size, self.tokenizer_size)
        if lowest < 0 or highest >= vocab_size:
            check_ids(name, ids, vocab_size)
        if self.has_images:
            require(self._model.image_processor.placeholder not in distinct, self._model.image_processor.spelt_in_text)
        self.seen.ids |= distinct & self._notable_ids

    @cached_property
    def _notable_ids(self) -> set[int]:
        if self.tokenizer_if_any is None:
            return set()
        return {*self.tokenizer.get_added_vocab().values(), *range(self.config.vocab_size, self.tokenizer_size)}

    @cached_property
    def tokenizer_size(self) -> int:
        """Return how many embedding rows the tokenizer's ids need."""
        return max(self.tokenizer.get_vocab().values()) + 1

    def _check_template(self) -> None:
        template = self.template
        require(
            template.source, "template_options needs a chat template, and the tokenizer has none. Add --chat-template"
        )
        for name in template.unread(template.options):
            nearest = difflib.get_close_matches(name, template.variables, n=1)
            fix = f"Did you mean {nearest[0]}?" if nearest else "Remove it from --template-options"
            raise InputError(f"the chat template never reads the option {name}. {fix}")

    def _for_this_model(self, content: Content) -> Content:
        """Turn a question and its answer into paragraphs of plain text, if the model has no chat template."""
        if not (isinstance(content, Chat) and content.or_text and not self.tokenizer.chat_template):
            return content
        require(not images_of([content]), "an image needs a chat template, and there is none. Add --chat-template")
        texts = [message["content"] for message in content.messages]
        start = content.start or len(texts)
        return Text("".join(f"{text}\n\n" for text in texts[:start]), "".join(texts[start:]))

    def _example(self, content: Content, report: FaultHandler) -> Example:
        if self._model.as_scorer:
            return self._for_reward_model(content, report)
        if isinstance(content, Chat):
            self._note_thinking(content)
            return self._with_images(self._chats.example(content, report), images_of([content]))
        if isinstance(content, Text):
            return self._plain(content)
        return content

    def _for_reward_model(self, content: Content, report: FaultHandler) -> Example:
        """Return the one sequence that a reward model reads. All tokens are labelled, so any truncation is reported."""
        if isinstance(content, Chat):
            ids = encode(self.tokenizer, self._chats.whole(content, report))
        else:
            ids = (self._plain(content) if isinstance(content, Text) else content).input_ids.tolist()
        example = self._with_images(Example.from_labels(ids, ids), images_of([content]))
        after_images = np.flatnonzero(example.input_ids < 0).max(initial=0)  # no placeholder is a target
        return replace(example, positions=example.positions[after_images:], targets=example.targets[after_images:])

    def _with_images(self, example: Example, images: Sequence[Image]) -> Example:
        """Return the example of a chat with its images' keys. Each of its sequences holds the first few images."""
        if not images:
            return example
        parts = []
        for part in example.split():
            ids = self._model.image_processor.with_keys(part.input_ids, images)
            parts.append(replace(part, input_ids=ids, images={x.key: x for x in images if x.key in ids}))
        return Example.join(parts)

    def _plain(self, text: Text) -> Example:
        """Tokenise text without a template: the tokenizer's own start token, the text, and a scored end token."""
        ids, labels = encode_turn(self.tokenizer, Turn(text.prompt, text.completion))
        started = self._with_start_token(ids)
        labels = [UNSCORED] * (len(started) - len(ids)) + labels
        end = self.tokenizer.eos_token_id
        if end is None or labels[-1:] == [end]:
            return Example.from_labels(started, labels)
        return Example.from_labels([*started, end], [*labels, end])

    def _with_start_token(self, ids: list[int]) -> list[int]:
        return ids if ids[:1] == self.start_token else self.start_token + ids

    @cached_property
    def start_token(self) -> list[int]:
        """Return the token with which the tokenizer starts a text, in a list that is empty if it has none."""
        first = self.tokenizer.encode("a")[:1]
        return first if first == [self.tokenizer.bos_token_id] else []

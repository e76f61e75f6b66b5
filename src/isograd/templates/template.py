"""Render messages with a tokenizer's chat template, after adapting them to the form that the template needs."""

import inspect
import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import groupby, pairwise
from typing import Any

import jinja2

from isograd.core.errors import InputError, notify, require
from isograd.images.image import Image
from isograd.images.messages import IMAGES, in_parts, pieces_of, with_pieces
from isograd.images.processor import ImageProcessor

Message = dict[str, Any]
Tools = Sequence[dict[str, Any]] | None

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
# Templates switch reasoning on and off by these options. Each maps to the value that switches it on.
THINKING_ON = {"enable_thinking": True, "thinking": True, "thinking_mode": "thinking", "reasoning_effort": "high"}

# Probe conversations hold these texts. Where they land in a rendering shows what the template puts around them.
SYSTEM, QUESTION, FOLLOW_UP = "isogradsystem", "isogradquestion", "isogradfollowup"
REASONING, ANSWER = "isogradreasoning", "isogradanswer"
ARGUMENT, RESULT = "isogradargument", "isogradresult"

_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "Key."}}, "required": ["key"]}
PROBE_TOOLS = [{"type": "function", "function": {"name": "find", "description": "Finds.", "parameters": _PARAMETERS}}]
PROBE_RESULT = {"role": "tool", "name": "find", "tool_call_id": "call00001", "content": RESULT}


def user(content: str) -> Message:
    """Return a user's message with the given content."""
    return {"role": "user", "content": content}


def assistant(content: str, reasoning: str = "") -> Message:
    """Return an assistant's message with the given content and reasoning."""
    return with_reasoning({"role": "assistant", "content": content}, reasoning)


def with_reasoning(message: Message, reasoning: str) -> Message:
    """Return a copy of a message with `reasoning` under every key that a template might read. "" removes it."""
    bare = {key: value for key, value in message.items() if key not in REASONING_KEYS}
    return bare | dict.fromkeys(REASONING_KEYS, reasoning) if reasoning else bare


def reasoning_of(message: Message) -> str:
    """Return the reasoning that a message holds under one of `REASONING_KEYS`, or "" if it has none."""
    reasoning = next((message[key] for key in REASONING_KEYS if message.get(key)), "")
    require(isinstance(reasoning, str), f"a message's reasoning must be text, not {type(reasoning).__name__}")
    return reasoning


def probe_calls(*arguments: Any) -> Message:
    """Return an assistant's message that calls the probe tool once with each of the given arguments."""
    calls = [
        {"id": f"call{number:05}", "type": "function", "function": {"name": "find", "arguments": value}}
        for number, value in enumerate(arguments, 1)
    ]
    return assistant("") | {"tool_calls": calls}


def thinking_switched_off(options: Mapping[str, Any]) -> list[str]:
    """List the names of the template options that tell the model not to reason."""
    return [name for name in THINKING_ON if name in options and options[name] in (False, "chat", "none")]


def after(text: str, mark: str) -> str:
    """Return what follows the last `mark` in a text, or "" if the mark is missing."""
    _, found, rest = text.rpartition(mark)
    return rest if found else ""


def between(text: str, first: str, second: str) -> str:
    """Return what lies between two marks in a text, or "" if either is missing."""
    inside, found, _ = after(text, first).partition(second)
    return inside if found else ""


def shared_start(one: str, other: str) -> str:
    """Return the longest common prefix of two texts."""
    return os.path.commonprefix([one, other])  # noqa: RUF071 (these are not paths)


class Template:
    """Wraps a tokenizer's `apply_chat_template`, which renders all text. `options` are the template's keywords.

    image_processor: returns the model's, or raises an error if it has none. It is called only if there are images.
    """

    def __init__(
        self,
        tokenizer: Any,
        options: Mapping[str, Any] | None = None,
        image_processor: Callable[[], ImageProcessor] | None = None,
    ) -> None:
        self.tokenizer, self.options, self._image_processor = tokenizer, dict(options or {}), image_processor
        stored = tokenizer.chat_template or ""
        self.source: str = "\n".join(stored.values()) if isinstance(stored, dict) else stored

    def render(self, messages: Sequence[Message], tools: Tools = None, **keywords: Any) -> str:
        """Render messages that `adapt` has prepared. `keywords` go to `apply_chat_template`, and override `options`."""
        require(
            self.source,
            "the tokenizer has no chat template: give one with --chat-template, use a chat model, or give text",
        )
        if not any(IMAGES in message for message in messages):
            return self._apply(self._as_read(messages), tools, **keywords)
        if any(message["role"] == "tool" and IMAGES in message for message in messages):
            messages = messages if self._shows_images_of_tools else _with_images_after_results(messages)
        images = [piece for message in messages for piece in pieces_of(message) if isinstance(piece, Image)]
        return self._with_images_expanded(self._apply(self._as_read(messages), tools, **keywords), images)

    @property
    def image_processor(self) -> ImageProcessor:
        """Return the model's image processor."""
        assert self._image_processor is not None
        return self._image_processor()

    @property
    def shows_images(self) -> bool:
        """Return whether the template has a place for an image in a user's message."""
        *earlier, question = self.probe_question
        return self._shows_an_image([*earlier, with_pieces(question, [None, QUESTION])])

    @cached_property
    def _shows_images_of_tools(self) -> bool:
        messages = [*self.probe_question, self.adapt(probe_calls({"key": ARGUMENT}))]
        if self._shows_an_image([*messages, with_pieces(PROBE_RESULT, [RESULT, None])], PROBE_TOOLS):
            return True
        notify("the chat template has no place for an image in a tool's result, so it follows in a user's message")
        return False

    def _shows_an_image(self, messages: Sequence[Message], tools: Tools = None) -> bool:
        return self._attempt(self._as_read(messages), tools).count(self.image_processor.mark) == 1

    def _as_read(self, messages: Sequence[Message]) -> list[Message]:
        """Return the messages with their content in parts, if they have images or if the template reads only parts."""
        if self._needs_parts:
            return _in_parts(messages)
        return [in_parts(message) if IMAGES in message else message for message in messages]

    def _with_images_expanded(self, text: str, images: Sequence[Image]) -> str:
        """Replace the template's mark for each image with all of that image's tokens."""
        processor = self.image_processor
        first, *rest = text.split(processor.mark)
        require(
            len(rest) >= len(images),
            "the chat template leaves out images, so the model would not see them. Give one that renders them with "
            "--chat-template",
        )
        spells_placeholder = any(processor.placeholder_token in piece for piece in (first, *rest))
        require(len(rest) == len(images) and not spells_placeholder, processor.spelt_in_text)
        return first + "".join(processor.expansion(image).text + x for image, x in zip(images, rest, strict=True))

    def adapt(self, message: Message) -> Message:
        """Return a message with its reasoning, tool arguments and role in the form that this template reads."""
        if reasoning := reasoning_of(message):
            message = with_reasoning(message, reasoning)
        if message.get("tool_calls"):
            message = message | {"tool_calls": [self._adapt_call(call) for call in message["tool_calls"]]}
        if message["role"] == "developer" and self._knows_only_system:
            message = message | {"role": "system"}
        return message

    def probe(self, *messages: Message, tools: Tools = None, **keywords: Any) -> str:
        """Render the probe question followed by the given messages. Return "" if the template rejects them.

        Some templates insist on tools, and some on reasoning in every reply, so both are tried too.
        """
        plain = [*self.probe_question, *map(self.adapt, messages)]
        reasoned = [with_reasoning(turn, REASONING) if turn["role"] == "assistant" else turn for turn in plain]
        for conversation, given_tools in [(plain, tools), (plain, PROBE_TOOLS), (reasoned, tools)]:
            with suppress(InputError):
                return self.render(conversation, given_tools, **keywords)
        return ""

    def added_tokens_in(self, text: str) -> list[str]:
        """List the tokenizer's added tokens that a text holds, in order."""
        return self.added_tokens.findall(text)

    def unread(self, options: Mapping[str, Any]) -> list[str]:
        """List the options that the template never reads. Raise an error for an option that isograd sets itself."""
        reserved = {"self", "messages", *inspect.signature(self.tokenizer.apply_chat_template).parameters}
        reserved.discard("documents")
        for name in options:
            require(name not in reserved, f"{name} cannot be a template option, since isograd sets it. Remove it")
        return [name for name in options if name not in self.variables]

    @cached_property
    def variables(self) -> set[str]:
        """Return every name that appears in the template's code."""
        try:
            return {text for _, kind, text in jinja2.Environment().lex(self.source) if kind == "name"}
        except jinja2.TemplateSyntaxError as error:
            raise InputError(f"line {error.lineno} of the chat template is not valid Jinja: {error.message}") from None

    @cached_property
    def keys(self) -> set[str]:
        """Return the keys that the template may look up in an object: each name after a dot, and each quoted text."""
        code = [(kind, text) for _, kind, text in jinja2.Environment().lex(self.source) if kind != "whitespace"]
        attributes = {text for (_, before), (_, text) in pairwise(code) if before == "."}
        return attributes | {text[1:-1] for kind, text in code if kind == "string"}

    @cached_property
    def commands(self) -> re.Pattern[str]:
        """Return a pattern for the words, such as /no_think, that the template may remove from a message."""
        return any_of([text for text in self.keys if re.fullmatch(r"/\w+|<\S+>", text)])

    @cached_property
    def added_tokens(self) -> re.Pattern[str]:
        """Return a pattern for the added tokens, which are split off first and never merge with their neighbours."""
        return any_of([token for token in self.tokenizer.get_added_vocab() if token.strip()])

    @cached_property
    def lead_in(self) -> str:
        """Return what the model writes between the generation prompt and a plain reply's text, such as a space."""
        prompt = self.probe(add_generation_prompt=True)
        header = self.probe(assistant(ANSWER)).partition(ANSWER)[0]
        return header.removeprefix(prompt) if header.startswith(prompt) and REASONING not in header else ""

    @cached_property
    def probe_question(self) -> list[Message]:
        """Return the shortest conversation that the template accepts: a question, perhaps after a system prompt."""
        alone = [user(QUESTION)]
        if self._attempt(alone) or self._attempt(_in_parts(alone)):
            return alone
        return [{"role": "system", "content": SYSTEM}, *alone]

    @cached_property
    def _needs_parts(self) -> bool:
        """Return whether the template reads content only as a list of parts, as some for image models do."""
        messages = [*self.probe_question, assistant(ANSWER)]
        as_text, in_parts = self._attempt(messages), self._attempt(_in_parts(messages))
        return not (QUESTION in as_text and ANSWER in as_text) and QUESTION in in_parts and ANSWER in in_parts

    @cached_property
    def _needs_arguments_as_text(self) -> bool:
        arguments = {"key": ARGUMENT}

        def shown(form: Any) -> str:
            messages = [*self.probe_question, probe_calls(form)]
            return self._attempt(_in_parts(messages) if self._needs_parts else messages, PROBE_TOOLS)

        as_object = shown(arguments)
        takes_object = ARGUMENT in as_object and repr(arguments) not in as_object
        return not takes_object and json.dumps(arguments) in shown(json.dumps(arguments))

    @cached_property
    def _knows_only_system(self) -> bool:
        def shows(role: str) -> bool:
            messages = [{"role": role, "content": SYSTEM}, user(QUESTION)]
            return SYSTEM in self._attempt(_in_parts(messages) if self._needs_parts else messages)

        return shows("system") and not shows("developer")

    def _adapt_call(self, call: dict[str, Any]) -> dict[str, Any]:
        function = dict(call["function"])
        text = function.pop("arguments_text", None)
        if self._needs_arguments_as_text and not isinstance(function["arguments"], str):
            function["arguments"] = text or json.dumps(function["arguments"], ensure_ascii=False, default=str)
        return call | {"function": function}

    def _attempt(self, messages: Sequence[Message], tools: Tools = None) -> str:
        try:
            return self._apply(messages, tools)
        except InputError:
            return ""

    def _apply(self, messages: Sequence[Message], tools: Tools, **keywords: Any) -> str:
        keywords = {"tokenize": False} | self.options | keywords
        try:
            return self.tokenizer.apply_chat_template(list(messages), tools=tools, **keywords)
        except Exception as error:  # templates raise what they like
            raise InputError(
                f"the chat template refuses these messages: {str(error).rstrip('.')[:300]}. "
                "Change them, or give another template with --chat-template"
            ) from None


def any_of(texts: Sequence[str]) -> re.Pattern[str]:
    """Return a pattern that matches any of the given texts, and prefers the longest."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def _in_parts(messages: Sequence[Message]) -> list[Message]:
    return list(map(in_parts, messages))


def _with_images_after_results(messages: Sequence[Message]) -> list[Message]:
    """Move the images of each run of tools' results into a user's message that follows it."""
    moved: list[Message] = []
    for is_result, run in groupby(messages, lambda message: message["role"] == "tool"):
        images = []
        for message in run:
            pieces = pieces_of(message)
            if is_result:
                images += [piece for piece in pieces if not isinstance(piece, str)]
                message = with_pieces(message, [piece for piece in pieces if isinstance(piece, str)])
            moved.append(message)
        moved += [with_pieces(user(""), images)] if images else []
    return moved

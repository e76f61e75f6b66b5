"""Find whatever a record holds that the chat template leaves out, so that the model would neither see nor learn it."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from isograd.core.errors import InputError
from isograd.data.records.keys import MESSAGE_KEYS
from isograd.data.records.meanings import is_for_the_model
from isograd.data.records.messages import is_blank
from isograd.data.records.tracking import how_to_ignore, is_filled
from isograd.data.tokenize.turns import ChatRenderer
from isograd.images.messages import IMAGE_MARK
from isograd.templates.template import (
    THINKING_ON,
    Message,
    Template,
    reasoning_of,
    thinking_switched_off,
    with_reasoning,
)


class Omission(NamedTuple):
    """Describes something that is left out. It is a fault, unless the model learns the same without it."""

    text: str
    is_fault: bool = True


_FIX = "Give a template that renders this with --chat-template"
_TOOLS = Omission(
    f"the chat template leaves out tools, so the model would not see them. {_FIX}. "
    f"{how_to_ignore('tools', 'functions')}"
)
_CALLS = Omission(
    f"the chat template leaves out tool calls, so the model would not see or learn them. {_FIX}. "
    f"{how_to_ignore('tool_calls')}"
)
_TRAILING = Omission(
    "some records go on after their last scored reply. Those messages are left out, since the model learns nothing "
    "from them. Remove them, or add the reply that follows",
    is_fault=False,
)
_EARLIER_REASONING = Omission(
    "the chat template leaves out the reasoning of turns that are not scored, as it does at inference. To learn that "
    "reasoning, score those turns",
    is_fault=False,
)
_EARLIER_TEXT = Omission(
    "the chat template shortens the assistant's earlier turns that are not scored, as it does at inference. To learn "
    "all their text, score those turns",
    is_fault=False,
)
_REMEMBERED_SHAPES = 1024


class Omissions:
    """Finds omissions by two checks, since either alone can miss some.

    The first renders the messages with a unique mark in place of each text, which shows what the template has no place
    for, however short the text. The second looks for the real texts in the real rendering, which shows what it cuts.
    """

    def __init__(self) -> None:
        self._by_shape: dict[str, list[Omission]] = {}  # caches the first check, which ignores the texts

    def find(self, conversation: ChatRenderer, texts: Sequence[str], replies: Mapping[int, str]) -> list[Omission]:
        """List what is left out. `texts` is all that the model reads or writes, and `replies` its scored replies."""
        used = conversation.messages[: max(replies) + 1] if replies else conversation.messages
        shape = repr((conversation.options, len(conversation.tools or ()), list(replies), list(map(_shape, used))))
        if shape not in self._by_shape:
            if len(self._by_shape) == _REMEMBERED_SHAPES:
                self._by_shape.clear()
            self._by_shape[shape] = list(_without_a_place(conversation, used, replies))

        found = list(self._by_shape[shape])
        for index, message in enumerate(used):
            if index in replies:
                found += _missing_from_reply(conversation, message, replies[index])
            else:
                found += _missing_from_context(conversation, message, texts, index == len(used) - 1)
        if len(used) < len(conversation.messages):
            found.append(_TRAILING)
        return list(dict.fromkeys(found))


def _shape(message: Message) -> tuple[Any, ...]:
    return message["role"], _filled_keys(message), len(message.get("tool_calls") or ())


def _filled_keys(message: Message) -> list[str]:
    """List the keys of a message that hold a value. False and 0 count, since they may mean "do not train on this"."""
    return [key for key, value in message.items() if value or is_filled(value)]


def _without_a_place(
    conversation: ChatRenderer, messages: list[Message], replies: Mapping[int, str]
) -> Iterator[Omission]:
    """Yield what the template has no place for: keys that it never reads, and marks that it does not render."""
    template = conversation.dialect.template
    for index, message in enumerate(messages):
        is_blank_reply = index in replies and is_blank(message)  # it would be learnt in place of what the key holds
        for key in _filled_keys(message):
            if key not in MESSAGE_KEYS and key not in template.keys:
                yield _key_omission(key, is_blank_reply or is_for_the_model(key, message))

    omissions: dict[str, Omission] = {}  # what is left out if the rendering lacks a mark

    def mark(omission: Omission) -> str:
        text = f"isogradmark{len(omissions)}x"
        omissions[text] = omission
        return text

    def renamed(tools: Sequence[dict[str, Any]], omission: Omission) -> list[dict[str, Any]]:
        return [tool | {"function": tool["function"] | {"name": mark(omission)}} for tool in tools]

    marked = []
    for index, message in enumerate(messages):
        message = with_reasoning(message, "")
        if message["content"] and index not in replies:
            message["content"] = mark(_context_omission(message, index == len(messages) - 1))
        if message.get("name") and message["role"] != "tool":
            message["name"] = mark(_key_omission("name", is_fault=True))
        if message.get("tool_calls"):
            message["tool_calls"] = renamed(message["tool_calls"], _CALLS)
        marked.append(message)
    tools = renamed(conversation.tools or (), _TOOLS) or None

    last = max(replies, default=len(marked))
    try:
        # Some templates show the system prompt only before a reply that is still to be written.
        text = template.render(marked[:last], tools, add_generation_prompt=True, **conversation.options) if last else ""
        text += template.render(marked, tools, **conversation.options)
    except InputError:
        return  # the template checks the texts themselves, and it has accepted the real ones
    shown = set(re.findall(r"isogradmark\d+x", text))
    yield from (omission for text, omission in omissions.items() if text not in shown)


def _missing_from_reply(conversation: ChatRenderer, message: Message, reply: str) -> Iterator[Omission]:
    template = conversation.dialect.template
    _, answer = conversation.dialect.split(message)
    if not _holds(reply, answer):
        yield _text_omission(message)
    if not conversation.dialect.has_reasoning(reply, message):
        yield _reasoning_omission(template, template.options | dict(conversation.options))
    for call in message.get("tool_calls") or ():
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        if not all(_holds(reply, text) for text in _keys_and_strings([name, arguments])):
            yield _CALLS


def _missing_from_context(
    conversation: ChatRenderer, message: Message, texts: Sequence[str], is_last: bool
) -> Iterator[Omission]:
    reasoning, content = reasoning_of(message), message["content"]
    if message["role"] == "assistant":
        reasoning, content = conversation.dialect.split(message)
    for stretch in content.split(IMAGE_MARK):
        if not any(_holds(text, stretch) for text in reversed(texts)):
            without_commands = conversation.dialect.template.commands.sub(" ", stretch)
            if not any(_holds(text, without_commands) for text in reversed(texts)):
                yield _context_omission(message, is_last)
    if not any(_holds(text, reasoning) for text in reversed(texts)):
        yield _EARLIER_REASONING


def _context_omission(message: Message, is_last: bool) -> Omission:
    """Describe text that a prompt loses. The model can spare its earlier turns, but continues or judges a last one."""
    return _EARLIER_TEXT if message["role"] == "assistant" and not is_last else _text_omission(message)


def _text_omission(message: Message) -> Omission:
    beside = " beside a tool call" if message.get("tool_calls") else ""
    return Omission(
        f"the chat template leaves out or changes the text of {message['role']} messages{beside}. {_FIX}, or change "
        "the record"
    )


def _key_omission(key: str, is_fault: bool) -> Omission:
    text = f"the chat template leaves out the key {key} of messages"
    return Omission(f"{text}. {_FIX}. {how_to_ignore(key)}" if is_fault else text, is_fault)


def _reasoning_omission(template: Template, options: Mapping[str, Any]) -> Omission:
    names = thinking_switched_off(options) or [name for name in THINKING_ON if name in template.variables]
    fix = _FIX
    if names:
        fix = f"Set {names[0]}={json.dumps(THINKING_ON[names[0]])} in --template-options or in chat_template_kwargs"
    return Omission(
        "the reasoning of some replies is left out, since the chat template's prompt leaves the model no room for it. "
        f"{fix}. {how_to_ignore('reasoning_content')}"
    )


def _holds(rendering: str, text: str) -> bool:
    """Return whether a rendering holds a text, or else its words in order: a template may trim, escape or reformat."""
    if text.strip() in rendering:
        return True
    escaped = (json.dumps(text.strip(), ensure_ascii=only_ascii)[1:-1] for only_ascii in (False, True))
    if any(form in rendering for form in escaped):
        return True
    position = 0
    words = re.findall(r"\w+", text)
    for word in words:
        position = rendering.find(word, position)
        if position < 0:
            return False
        position += len(word)
    return bool(words)


def _keys_and_strings(value: Any) -> Iterator[str]:
    """Yield the keys and strings in a value. Each template has its own spelling for values of other types."""
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list):
        for item in value:
            yield from _keys_and_strings(item)
    elif isinstance(value, str):
        yield value

"""Extract what a record gives the model to read and to write: plain text, a chat, or token ids."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from isograd.core.errors import notify, require
from isograd.data.limits import check_message_count
from isograd.data.records.keys import CHAT_KEYS, CONTEXT_KEYS, MASK_KEYS
from isograd.data.records.messages import continued, is_blank, messages_of
from isograd.data.records.tool_calls import tools_of
from isograd.data.records.tracking import TrackedFields, how_to_ignore, is_filled
from isograd.data.spelling import structure_of, text_of
from isograd.sequences.example import UNSCORED, Example, integers
from isograd.templates.template import Message


class Text(NamedTuple):
    """Holds text to which no chat template applies. Only the completion is scored."""

    prompt: str
    completion: str = ""


class Chat(NamedTuple):
    """Holds a conversation, to be rendered with the model's chat template.

    `prefill` is the text of a partial assistant turn that ends the prompt. Without a reply, it is the last message, and
    the model continues it. With a reply, `messages[start]` holds the prefill, which is not scored, and then the reply.
    """

    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    start: int = 0  # the assistant turns from this index on are scored
    or_text: bool = False  # a model with no chat template gets the turns as paragraphs
    template_options: Mapping[str, Any] = MappingProxyType({})  # the record's chat_template_kwargs
    prefill: str = ""


Content = Text | Chat | Example


def content_of(fields: TrackedFields, key: str) -> Content:
    """Read a format's first key, which holds either the whole record or all that comes before its reply."""
    if key == "input_ids":
        return token_ids_of(fields)
    value = fields.take(key)
    if key == "text":
        return Text("", text_of(key, value))
    if isinstance(value, dict) and (key == "input" or "messages" in value):  # OpenAI's pairs have it under `input`
        return chat_under(fields, key)
    if key == "prompt":
        return _prompt_chat(fields, value) if isinstance(value, list) else Text(text_of(key, value))
    if key in CHAT_KEYS or isinstance(value, list):
        return chat_of(fields, messages_of(fields, key, value))
    return _question_chat(fields, key)


def chat_under(fields: TrackedFields, key: str) -> Chat:
    """Read a key that holds a list of messages, or an object with `messages` and their tools."""
    value = fields.take(key)
    if not isinstance(value, dict) or not value.keys().isdisjoint(("role", "from")):
        return chat_of(fields, messages_of(fields, key, value))
    request = fields.inner(key, fields.without_ignored(key, value))
    return chat_of(request, messages_of(request, "messages", request.take("messages")))


def with_system(chat: Chat, system: str) -> Chat:
    """Put a system message before a chat that has none."""
    if chat.messages[0]["role"] in ("system", "developer"):
        return chat
    messages = [{"role": "system", "content": system}, *chat.messages]
    return chat._replace(messages=messages, start=chat.start and chat.start + 1)


def chat_of(fields: TrackedFields, messages: list[Message]) -> Chat:
    """Build a chat from messages, with the record's system prompt, tools and template options."""
    for key in ("system", "system_prompt"):  # a system prompt that differs from the chat's own stays unused
        system = fields.peek(key)
        if system and is_filled(system) and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": text_of("system", system)}, *messages]
        if system and system == messages[0]["content"]:
            fields.take(key)

    options = structure_of("chat_template_kwargs", fields.take("chat_template_kwargs") or {})
    require(isinstance(options, dict), 'chat_template_kwargs must be an object, such as {"enable_thinking": false}')
    return Chat(messages, tools_of(fields.take_first("tools", "functions")), template_options=options)


def with_reply(fields: TrackedFields, prompt: Content, key: str) -> Content:
    """Return the prompt followed by the reply under `key`. Only that reply is scored."""
    reply = fields.take(key)
    if type(reply) is int:
        reply = str(reply)
    if reply == "":
        notify(f"some records have an empty {key}, which stands for a reply that ends at once")

    if isinstance(reply, (list, dict)):
        replies = messages_of(fields, key, reply)
    elif isinstance(prompt, Text):
        return Text(prompt.prompt, text_of(key, reply))
    else:
        replies = [{"role": "assistant", "content": text_of(key, reply)}]

    if isinstance(prompt, Text):
        prompt = chat_of(fields, [{"role": "user", "content": prompt.prompt}])
    assert isinstance(prompt, Chat)
    if prompt.prefill and replies[0]["role"] == "assistant":
        *earlier, partial = prompt.messages
        return prompt._replace(messages=[*earlier, continued(partial, replies[0]), *replies[1:]], start=len(earlier))
    return prompt._replace(messages=prompt.messages + replies, start=len(prompt.messages), prefill="")


def split_off_answer(content: Content) -> tuple[Content, Message | None]:
    """Split a chat into its prompt and its final assistant turn, if it has one. A prefill stays in the prompt."""
    if not isinstance(content, Chat) or content.prefill or content.messages[-1]["role"] != "assistant":
        return content, None
    *earlier, answer = content.messages
    require(earlier, "the prompt is empty")
    return content._replace(messages=earlier), answer


def token_ids_of(fields: TrackedFields) -> Example:
    """Read a tokenised record, without its padding. A token is scored if it has a label and every mask allows it."""
    ids = integers("input_ids", structure_of("input_ids", fields.take("input_ids")))
    labels = _per_token(fields, "labels", default=ids)
    ones = np.ones_like(ids)
    for key in MASK_KEYS:
        if is_filled(fields.peek(key)):
            mask = _per_token(fields, key, default=ones)
            require(np.isin(mask, (0, 1)).all(), f"{key} must hold only 0 and 1")
            labels = np.where(mask, labels, UNSCORED)
    attention = _per_token(fields, "attention_mask", default=ones)
    if not np.isin(attention, (0, 1)).all():
        fields.faults.append(
            "the key attention_mask numbers packed sequences, but in a record each token sees all before it. Give "
            f"each sequence a record. {how_to_ignore('attention_mask')}"
        )
    real = attention != 0
    return Example.from_labels(ids[real], labels[real])


def _per_token(fields: TrackedFields, key: str, default: np.ndarray) -> np.ndarray:
    given = fields.take(key)
    if given in (None, ""):
        return default
    given = structure_of(key, given)
    if key != "labels" and isinstance(given, list) and given and type(given[0]) is not int:
        given = [int(flag) if flag in (0, 1) else flag for flag in given]  # a mask of true and false, or of 1.0 and 0.0
    values = integers(key, given)
    require(len(values) == len(default), f"{len(default)} input_ids but {len(values)} {key}")
    return values


def _prompt_chat(fields: TrackedFields, value: list[Any]) -> Chat:
    """Read `prompt` as messages. As in TRL, a final assistant turn is a prefill, unless it calls a tool."""
    chat = chat_of(fields, messages_of(fields, "prompt", value))
    *earlier, last = chat.messages
    if last["role"] != "assistant" or "tool_calls" in last:
        return chat
    if earlier and is_blank(last):
        return chat._replace(messages=earlier)
    return chat._replace(prefill=last["content"])


def _question_chat(fields: TrackedFields, key: str) -> Chat:
    """Build a chat as Alpaca does: the turns under `history`, then the question with its input as a paragraph."""
    history = structure_of("history", fields.take("history") or [])
    is_pairs = isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history)
    require(is_pairs, "history must be a list of [instruction, output] pairs")
    check_message_count(2 * len(history) + 1)
    turns = []
    for question, answer in history:
        turns += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    messages = messages_of(fields, "history", turns) if turns else []

    paragraphs = []
    for name in dict.fromkeys((key, *CONTEXT_KEYS)):
        value = fields.take(name)
        if value not in (None, ""):
            paragraphs.append(text_of(name, value))
    messages.append({"role": "user", "content": "\n\n".join(paragraphs)})
    return chat_of(fields, messages)._replace(or_text=True)

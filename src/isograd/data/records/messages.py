"""Convert the messages of OpenAI, TRL, ShareGPT, LlamaFactory and axolotl into the form that chat templates expect."""

from typing import Any

from isograd.core.errors import InputError, located, require
from isograd.data.limits import check_message_count
from isograd.data.records.items import as_turns
from isograd.data.records.tool_calls import tool_call_of, tool_calls_of
from isograd.data.records.tracking import TrackedFields, how_to_ignore
from isograd.data.spelling import normal_name, structure_of, text_of
from isograd.images.image import SOURCE_KEYS
from isograd.images.messages import IMAGE_PARTS, IMAGES, content_of_pieces
from isograd.templates.template import REASONING_KEYS, Message

_KEY_ALIASES = {
    "from": "role",
    "value": "content",
    "loss_weight": "weight",
    "loss": "weight",
    "train": "weight",
    "training": "weight",
    "trainable": "weight",
    "loss_mask": "weight",
    "step_loss_mask": "weight",
}
_ROLES = {
    "system": "system",
    "developer": "developer",
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function_response", "tool_response", "ipython"), "tool"),
}
# These are the types that the parts of a message's content may have.
_TEXT_PARTS = ("text", "input_text", "output_text")
_REASONING_PARTS = ("reasoning", "thinking", "reasoning_text")
_TOOL_CALL_PARTS = ("tool_call", "tool_use")


def messages_of(fields: TrackedFields, name: str, value: Any) -> list[Message]:
    """Read the messages under the key `name`. Each gets a role and a text, and keeps other keys for the template."""
    value = structure_of(name, value)
    if isinstance(value, dict):
        value = [value]
    if not (isinstance(value, list) and value):
        raise InputError(f"{name} must be a list of messages, with one at least")
    check_message_count(len(value))
    if not fields.ignores_any and all(map(_is_plain, value)):  # as nearly all are, and data sets have millions
        return [dict(message) for message in value]
    with located(name):
        value = as_turns(value)

    messages: list[Message] = []
    try:
        for given in value:
            messages.append(_message(fields, name, given))
    except InputError as error:
        raise InputError(f"message {len(messages) + 1} of {name}: {error}") from None
    return messages


def continued(partial: Message, reply: Message) -> Message:
    """Join the partial assistant turn that ends a prompt with the reply that continues it."""
    require(
        not _has_reasoning(reply),
        "the reply has reasoning, which cannot follow the partial assistant turn that ends the prompt. Remove one",
    )
    opening = {key: value for key, value in partial.items() if key != "weight"}
    return reply | opening | {"content": partial["content"] + reply["content"]}


def is_blank(message: Message) -> bool:
    """Return whether a message has no text, no reasoning and no tool call."""
    return not (message["content"] or message.get("tool_calls") or _has_reasoning(message))


def _is_plain(message: Any) -> bool:
    """Return whether a message is only a usual role and a text, and so needs no conversion."""
    is_pair = type(message) is dict and len(message) == 2
    return is_pair and message.get("role") in ("user", "assistant", "system") and type(message.get("content")) is str


def _has_reasoning(message: Message) -> bool:
    return any(message.get(key) for key in REASONING_KEYS)


def _message(fields: TrackedFields, name: str, given: Any) -> Message:
    require(isinstance(given, dict), "it needs a role and a content")
    kept = fields.without_ignored(name, given)
    message = _with_normal_keys(kept)
    has_ignored = len(kept) < len(given)  # whether --ignore-keys has removed something from the message
    role = normal_name(text_of("role", message.get("role", "")))
    has_substance = "content" in message or message.get("tool_calls") or message.get("function_call")
    require(role and (has_substance or has_ignored or _has_reasoning(message)), "it needs a role and a content")
    if role not in _ROLES:
        raise InputError(f"it has the role {message['role']!r}: use system, user, assistant or tool")
    message["role"] = _ROLES[role]
    if message["role"] == "tool" and given.get("name"):
        message["name"] = given["name"]  # a tool's name stays, even if the names of speakers are ignored

    calls = []
    if role == "function_call" and message.get("content"):  # ShareGPT
        calls += tool_calls_of(fields, f"{name}.value", message.pop("content"))
    for key in ("tool_calls", "function_call"):
        if value := message.pop(key, None):
            calls += tool_calls_of(fields, f"{name}.{key}", value)

    content = message.get("content", "")
    require(isinstance(message.get(IMAGES, ()), tuple), f"the key {IMAGES} is isograd's own. Rename it")
    if isinstance(content, list):
        parts = [part for part in content if not _is_ignored_part(fields, f"{name}.content", part)]
        has_ignored |= len(parts) < len(content)
        is_scored = message["role"] == "assistant" and bool(message.get("weight", 1))
        pieces, reasoning, calls_in_parts = _split_parts(fields, f"{name}.content", parts, is_scored)
        message |= content_of_pieces(pieces)
        content = message["content"]
        require(IMAGES not in message or message["role"] != "assistant", "an assistant's turn cannot hold an image")
        calls += calls_in_parts
        if reasoning:
            require(not _has_reasoning(message), "it has reasoning both under a key and as a part. Remove one")
            message["reasoning_content"] = reasoning
    # A template would print anything but text as Python does, and the model would be trained on that.
    message["content"] = text_of("content", content)
    if calls:
        message["tool_calls"] = calls
    if ignored := _ignored_in_any_spelling(fields, name) & message.keys():
        message = {key: value for key, value in message.items() if key not in ignored}
        has_ignored = True
    reasonings = [message[key] for key in REASONING_KEYS if message.get(key)]
    require(
        all(reasoning == reasonings[0] for reasoning in reasonings),
        f"it has different reasoning under two of the keys {', '.join(REASONING_KEYS)}. Remove one",
    )
    _check_weight(fields, message, kept)
    if has_ignored and message["role"] == "assistant" and is_blank(message):
        message["weight"] = 0  # otherwise it would teach an empty reply in place of what was ignored
    return message


def _with_normal_keys(given: Message) -> Message:
    """Return a copy of a message with its keys under their usual names, and without its null values."""
    message: Message = {}
    for key, value in given.items():
        if value is None:
            continue
        name = normal_name(key)
        name = _KEY_ALIASES.get(name, name)
        if name in message and message[name] != value:
            raise InputError(f"two of its keys mean the same: {', '.join(map(str, given))}. Remove one")
        message[name] = value
    return message


def _check_weight(fields: TrackedFields, message: Message, given: Message) -> None:
    """Check that a message's weight is 0 or 1, and 1 only on an assistant turn. No other turn can be scored."""
    if "weight" not in message:
        return
    keys = [key for key in given if _KEY_ALIASES.get(normal_name(key), normal_name(key)) == "weight"]
    if message["weight"] not in (0, 1):
        raise InputError(f"its {keys[0]} must be 0 or 1. {how_to_ignore(*keys)}")
    if message["weight"] and message["role"] != "assistant":
        fields.faults.append(
            f"the key {keys[0]} marks a {message['role']} message for training, but only assistant turns are scored. "
            f"To score other tokens, give text, or input_ids and labels. {how_to_ignore(*keys)}"
        )


def _ignored_in_any_spelling(fields: TrackedFields, name: str) -> set[str]:
    """Return the keys to drop because tool_calls or reasoning_content is ignored, in whatever form they came."""
    calls = {"tool_calls"} if fields.is_ignored(name, "tool_calls") else set()
    return calls.union(REASONING_KEYS) if fields.is_ignored(name, "reasoning_content") else calls


def _is_ignored_part(fields: TrackedFields, name: str, part: Any) -> bool:
    """Return whether --ignore-keys names the type of a content part, such as image_url."""
    return isinstance(part, dict) and isinstance(part.get("type"), str) and fields.is_ignored(name, part["type"])


def _split_parts(
    fields: TrackedFields, name: str, parts: list[Any], is_scored: bool
) -> tuple[list[Any], str, list[dict[str, Any]]]:
    """Return the texts and images, the reasoning and the tool calls of a content that is a list of parts."""
    texts: list[Any] = []
    reasoning, calls = [], []
    for given in parts:
        part = fields.inner(name, given if isinstance(given, dict) else {"text": given})
        kind = normal_name(text_of("a part's type", part.take("type") or "text"))
        if kind in _TEXT_PARTS:
            texts.append(_part_text(part, kind, is_scored))
        elif kind in _REASONING_PARTS:
            reasoning.append(_part_text(part, kind, is_scored))
        elif kind in _TOOL_CALL_PARTS and part.peek("value"):
            calls += tool_calls_of(part, "value", part.take("value"))
        elif kind in _TOOL_CALL_PARTS:
            calls.append(tool_call_of(part))
        elif kind in IMAGE_PARTS and fields.read_image:
            part.take("detail")
            source = part.take_first(*SOURCE_KEYS)
            texts.append(None if source is None else fields.read_image(source))  # None: the record's images have it
        else:
            supported = "text and images are" if fields.read_image else "text is"
            raise InputError(
                f"it has a part of type {kind}: only {supported} supported by this model. {how_to_ignore(kind)}"
            )
        for key in ("train", "weight"):
            if part.take(key) not in (None, is_scored) and not fields.is_ignored(name, key):
                fields.faults.append(
                    f"the key {key} marks part of a message, but an assistant turn is scored whole or not at all, and "
                    f"no other is. Give input_ids and labels. {how_to_ignore(key)}"
                )
    return texts, "".join(reasoning), calls


def _part_text(part: TrackedFields, kind: str, is_scored: bool) -> str:
    key = next((key for key in ("text", "value", kind) if part.peek(key) is not None), "text")
    value = part.take(key)
    if kind in _REASONING_PARTS and isinstance(value, list):  # Mistral nests text parts here
        texts, reasoning, calls = _split_parts(part, key, value, is_scored)
        only_text = all(isinstance(text, str) for text in texts) and not (reasoning or calls)
        require(only_text, "a part that holds reasoning may hold only text")
        return "".join(texts)
    return text_of("a part of the content", value)

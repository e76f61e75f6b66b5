"""Messages in OpenAI's, TRL's or ShareGPT's spelling, brought to the one that chat templates expect."""

from typing import Any

from isograd.core.errors import located, require
from isograd.data import limits
from isograd.data.spelling import is_text, parsed, plain

Message = dict[str, Any]

_KEYS = {"from": "role", "value": "content"}
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("function", "observation", "function_response", "ipython"), "tool"),
}


def text_of(name: str, value: Any) -> str:
    require(isinstance(value, str), f"{name} must be text, not {type(value).__name__}")
    require(is_text(value), f"{name} holds half of a surrogate pair, which is not text")
    return value


def structure_of(name: str, value: Any) -> Any:
    """For what can never be text, but is often stored as such."""
    with located(name):
        return parsed(value) if isinstance(value, str) else value


def messages_of(name: str, value: Any) -> list[Message]:
    value = structure_of(name, value)
    value = [value] if isinstance(value, dict) else value
    require(isinstance(value, list) and value, f"{name} must be a list of messages, with one at least")
    limits.check_turns(len(value))
    messages = []
    for number, message in enumerate(value, 1):
        with located(f"message {number} of {name}"):
            messages.append(_message(message))
    return messages


def tools_of(value: Any) -> list[dict[str, Any]] | None:
    tools = structure_of("tools", value or None) or []
    tools = tools if isinstance(tools, list) else [tools]
    tools = [x if isinstance(x, dict) and "function" in x else {"type": "function", "function": x} for x in tools]
    require(all(isinstance(tool["function"], dict) for tool in tools), "tools must be a list of objects")
    return tools or None


def _message(given: Any) -> Message:
    require(isinstance(given, dict), "it needs a role and a content")
    present = [(plain(key), value) for key, value in given.items() if value is not None]
    message = {_KEYS.get(key, key): value for key, value in present}
    require(len(message) == len(present), f"two of its keys mean the same: {', '.join(map(str, given))}")
    role = plain(text_of("role", message.get("role", "")))
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if role == "function_call":
        calls = message.pop("content", None)
    require(role and ("content" in message or calls), "it needs a role and a content")
    require(role in _ROLES, f"it has the role {message['role']!r}: use system, user, assistant or tool")
    require(message.get("weight", 1) in (0, 1), "its weight must be 0 or 1")
    message |= {"role": _ROLES[role], "content": _content(message.get("content", ""))}
    if calls:
        calls = structure_of("tool_calls", calls)
        message["tool_calls"] = [_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    return message


def _content(content: Any) -> str:
    """A template would print anything but text as Python does, and the model would be trained on that."""
    if not isinstance(content, list):
        return text_of("content", content)
    texts = []
    for part in content:
        part = {plain(key): value for key, value in part.items()} if isinstance(part, dict) else {"text": part}
        kind = plain(text_of("a part's type", part.get("type") or "text"))
        require(kind in ("text", "input_text", "output_text"), f"it has a part of type {kind}: only text is supported")
        texts.append(text_of("a part of the content", part.get("text")))
    return "".join(texts)


def _call(call: Any) -> dict[str, Any]:
    """Templates take arguments as an object. OpenAI stores them as JSON text."""
    require(isinstance(call, dict), "a tool call must be an object")
    call = call if "function" in call else {"function": call}
    function = call["function"]
    require(isinstance(function, dict) and isinstance(function.get("name"), str), "a tool call needs a name")
    arguments = structure_of("a tool call's arguments", function.get("arguments") or {})
    return {"type": "function"} | call | {"function": function | {"arguments": arguments}}

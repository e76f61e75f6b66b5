"""Regroup a conversation whose entries are not turns: OpenAI's items, Anthropic's tool results, ms-swift's steps."""

from collections.abc import Iterator
from typing import Any

from isograd.core.errors import require

_ITEM_TYPES = ("function_call", "function_call_output", "reasoning")
_USUAL_ROLES = ("user", "assistant", "system")


def as_turns(entries: list[Any]) -> list[Any]:
    """Return one message for each turn. A conversation that has those already is returned as it is."""
    if all(map(_is_a_turn, entries)):
        return entries
    turns: list[Any] = []
    names: dict[Any, Any] = {}  # of the tools, by their calls' ids. Some templates print a result's name
    was_piece = False
    for entry in entries:
        for message, is_piece in _messages_in(entry):
            calls = [*_calls_in(message)]
            names |= {str(call.get("id") or call.get("call_id")): call.get("name") for call in calls}
            if isinstance(message, dict) and names.get(str(message.get("tool_call_id", ""))):
                message = {"name": names[str(message["tool_call_id"])]} | message
            if (is_piece or was_piece) and turns and _is_reply(turns[-1]) and _is_reply(message):
                turns[-1] = _joined(turns[-1], message)
            else:
                turns.append(message)
            was_piece = is_piece
    return turns


def _is_a_turn(entry: Any) -> bool:
    if not isinstance(entry, dict):
        return True  # its error comes later
    if entry.get("role") in _USUAL_ROLES and isinstance(entry.get("content"), str):
        return True
    is_item = entry.get("type") in _ITEM_TYPES and not entry.get("role")
    return not (is_item or entry.get("role") == "tool_call" or _is_exchange(entry) or _results_in(entry))


def _is_exchange(entry: dict[str, Any]) -> bool:
    return "human" in entry and "assistant" in entry and "role" not in entry


def _results_in(entry: dict[str, Any]) -> list[dict[str, Any]]:
    parts = entry.get("content") if isinstance(entry.get("content"), list) else []
    return [part for part in parts or () if isinstance(part, dict) and part.get("type") == "tool_result"]


def _messages_in(entry: Any) -> Iterator[tuple[Any, bool]]:
    """Yield an entry's messages, each with whether it is only a piece of the assistant's turn."""
    if _is_a_turn(entry):
        yield entry, False
    elif _is_exchange(entry):
        for role, key in (("system", "system"), ("user", "human"), ("assistant", "assistant")):
            if entry.get(key) is not None:
                yield {"role": role, "content": entry[key]}, False
    elif results := _results_in(entry):
        for result in results:
            content = result.get("content") or ""
            yield {"role": "tool", "tool_call_id": result.get("tool_use_id"), "content": content}, False
        if rest := [part for part in entry["content"] if part not in results]:
            yield entry | {"content": rest}, False
    elif entry.get("role") == "tool_call":
        yield entry | {"role": "assistant", "content": [{"type": "tool_call", "value": entry.get("content")}]}, True
    elif entry["type"] == "function_call":
        call = {"type": "tool_call"} | {key: entry.get(key) for key in ("call_id", "name", "arguments")}
        yield {"role": "assistant", "content": [call]}, True
    elif entry["type"] == "function_call_output":
        yield {"role": "tool", "tool_call_id": entry.get("call_id"), "content": entry.get("output")}, False
    else:  # reasoning. Where its text is withheld, the summary is all that there is
        parts = entry.get("content") or entry.get("summary") or []
        require(
            isinstance(parts, list) and all(isinstance(x, dict) for x in parts), "reasoning must be a list of parts"
        )
        text = "\n".join(str(part.get("text", "")) for part in parts)
        yield {"role": "assistant", "content": [{"type": "reasoning", "text": text}]}, True


def _calls_in(message: Any) -> Iterator[dict[str, Any]]:
    for part in _parts(message) if _is_reply(message) else ():
        if isinstance(part, dict) and part.get("type") in ("tool_call", "tool_use"):
            yield part


def _is_reply(message: Any) -> bool:
    return isinstance(message, dict) and message.get("role") == "assistant"


def _parts(message: dict[str, Any]) -> list[Any]:
    content = message.get("content") or []
    return content if isinstance(content, list) else [content]


def _joined(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    """Join two pieces of one turn. It is scored whole or not at all, so their other keys must agree."""
    for key in first.keys() & second.keys() - {"content", "id"}:
        require(first[key] == second[key], f"the pieces of one assistant's turn differ in their {key}")
    require(
        all(piece.get(key, 1) for piece in (first, second) for key in ("loss", "weight"))
        or not any(piece.get("loss", piece.get("weight", 1)) for piece in (first, second)),
        "only a piece of an assistant's turn is marked as not scored. Mark its text and its tool calls alike",
    )
    return first | second | {"content": _parts(first) + _parts(second)}

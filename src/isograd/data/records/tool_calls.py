"""Convert tools and tool calls from their several spellings into OpenAI's, which chat templates expect."""

import json
from typing import Any

from isograd.core.errors import InputError, require
from isograd.data.records.tracking import TrackedFields
from isograd.data.spelling import parse_structure, structure_of

_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")


def tools_of(value: Any) -> list[dict[str, Any]] | None:
    """Return the tools that a record offers, each with all its keys under "function", or None if it offers none."""
    tools = []
    for tool in _as_list(structure_of("tools", value or None) or []):
        if not (isinstance(tool, dict) and "function" in tool):
            tool = {"type": "function", "function": tool}
        require(isinstance(tool["function"], dict), "tools must be a list of objects")
        if "input_schema" in tool["function"] and "parameters" not in tool["function"]:  # Anthropic's name
            function = {"parameters" if key == "input_schema" else key: item for key, item in tool["function"].items()}
            tool = tool | {"function": function}
        tools.append(tool)
    return tools or None


def tool_calls_of(fields: TrackedFields, name: str, value: Any) -> list[dict[str, Any]]:
    """Read one tool call or a list of them. `name` is their path in the record."""
    calls = []
    for call in _as_list(structure_of("tool_calls", value)):
        require(isinstance(call, dict), "a tool call must be an object")
        calls.append(tool_call_of(fields.inner(name, call)))
    return calls


def tool_call_of(call: TrackedFields) -> dict[str, Any]:
    """Read one tool call, which has its name and arguments either under "function" or beside its id."""
    function = call
    if call.peek("function") is not None:
        require(isinstance(call.peek("function"), dict), "a tool call needs a name")
        function = call.inner("function", call.take("function"))
    name = function.take("name")
    require(isinstance(name, str), "a tool call needs a name")

    call.take("type")
    call_id = call.take_first("id", "call_id")
    identity = {} if call_id is None else {"id": call_id}
    arguments = _arguments(function.take_first(*_ARGUMENT_KEYS) or function.take("arguments") or {})
    return {"type": "function", **identity, "function": {"name": name, **arguments}}


def _arguments(given: Any) -> dict[str, Any]:
    """Return `arguments`, parsed if possible, and also `arguments_text` if they came as JSON text."""
    if not isinstance(given, str):
        return {"arguments": given}
    try:
        value = parse_structure(given)
    except InputError:
        return {"arguments": given}
    if isinstance(value, str):  # encoded twice
        return _arguments(value)
    try:
        json.loads(given)
    except ValueError:  # it is in Python's syntax, so a template must not show it as it came
        return {"arguments": value}
    return {"arguments": value, "arguments_text": given}


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]

"""Describe the common ways to write a tool call, as response templates for transformers' parser.

They serve tokenizers that have no response template. A model gets the one that parses what its chat template renders.
"""

# ruff: noqa: RUF001 (DeepSeek's tokens hold fullwidth bars)

from collections.abc import Iterator
from typing import Any

from isograd.templates.reasoning import Markers

ResponseTemplate = dict[str, Any]
_Field = dict[str, Any]


def _json_arguments(opening: str, closing: str, **dialect: Any) -> _Field:
    """Describe a call whose name is captured by the pattern `opening`, and whose arguments follow as a JSON object."""
    return {
        "open_pattern": opening,
        "close_pattern": closing,
        "content": "json",
        "content_args": dialect,
        "transform": {"name": "{name}", "arguments": "{content}"},
    }


def _tagged_arguments(opening: str, closing: str, argument: str) -> _Field:
    """Describe a call that tags each argument. A value is text until the tool's schema gives it a type."""
    return _json_arguments(opening, closing, tag_pattern=argument) | {"content": "xml-inline"}


def _whole_calls(opening: str, closing: str, content: str = "json") -> _Field:
    """Describe a region that holds one call or a list of calls, including their names."""
    return {"open_pattern": opening, "close_pattern": closing, "content": content}


_CALLS = (
    # Hermes, Qwen2.5 and Qwen3
    _whole_calls(r"<tool_call>", r"</tool_call>"),
    # Qwen3-Coder, Qwen3.5 and Nemotron
    _tagged_arguments(
        r"<tool_call>\s*<function=(?P<name>[^>\n]+)>",
        r"</tool_call>",
        r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>",
    ),
    # GLM and Laguna
    _tagged_arguments(
        r"<tool_call>(?P<name>[\w.-]+)",
        r"</tool_call>",
        r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
    ),
    # Llama 3
    _json_arguments(r'(?:<\|python_tag\|>)?\{\s*"name":\s*"(?P<name>[^"]+)",\s*"parameters":', r"\}\s*\Z"),
    # Mistral
    _json_arguments(r"\[TOOL_CALLS\](?P<name>[\w.-]+)(?:\[CALL_ID\]\w+)?\[ARGS\]", r"(?=\[TOOL_CALLS\])"),
    _whole_calls(r"\[TOOL_CALLS\]", r"\Z"),
    # Gemma 4
    _json_arguments(
        r"<\|tool_call>call:(?P<name>[\w.-]+)", r"<tool_call\|>", unquoted_keys=True, string_delims=[['<|"|>'] * 2]
    ),
    # LFM2
    _whole_calls(r"<\|tool_call_start\|>", r"<\|tool_call_end\|>", "python-call-list"),
    # DeepSeek V3, V3.1 and V4
    _json_arguments(
        r"(?:<｜tool▁calls▁begin｜>)?<｜tool▁call▁begin｜>function<｜tool▁sep｜>(?P<name>[\w.-]+)\s*```json",
        r"```<｜tool▁call▁end｜>(?:<｜tool▁calls▁end｜>)?",
    ),
    _json_arguments(
        r"(?:<｜tool▁calls▁begin｜>)?<｜tool▁call▁begin｜>(?P<name>[\w.-]+)<｜tool▁sep｜>",
        r"<｜tool▁call▁end｜>(?:<｜tool▁calls▁end｜>)?",
    ),
    _tagged_arguments(
        r'(?:<｜DSML｜ ?\w*calls>\s*)?<｜DSML｜ ?invoke name="(?P<name>[^"]+)">',
        r"</｜DSML｜ ?invoke>(?:\s*</｜DSML｜ ?\w*calls>)?",
        r'<｜DSML｜ ?parameter name="(?P<key>[^"]+)"[^>]*>(?P<value>.*?)</｜DSML｜ ?parameter>',
    ),
)

# gpt-oss puts reasoning, text and tool calls in separate messages. Whatever is outside those is a header.
_CHANNELS = {
    "reasoning_content": {"open": "<|channel|>analysis<|message|>", "close": "<|end|>"},
    "content": {"open_pattern": r"<\|channel\|>(?:final|commentary)<\|message\|>", "close": "<|end|>"},
    "tool_calls": _json_arguments(r"to=functions\.(?P<name>[\w.-]+).*?<\|message\|>", r"\Z"),
}


def known_formats(markers: Markers | None) -> Iterator[ResponseTemplate]:
    """Yield each known format, for a reply without its stop token. With no `markers`, reasoning stays in the text."""
    shared: dict[str, _Field] = {"content": {"repeats": True, "join": "", "content_args": {"strip": False}}}
    if markers:
        shared["reasoning_content"] = {"open": markers.start, "close": markers.end}
    for fields in [*(shared | {"tool_calls": calls} for calls in _CALLS), _CHANNELS]:
        calls = fields["tool_calls"] | {"repeats": True}
        calls["transform"] = {"type": "function", "function": calls.get("transform", "{content}")}
        yield {"start_anchor_pattern": r"\A", "fields": fields | {"tool_calls": calls}}

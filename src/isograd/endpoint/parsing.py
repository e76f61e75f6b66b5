"""Parse sampled token ids into an assistant's message, with its reasoning and its tool calls."""

import json
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

from isograd.core.errors import InputError, require
from isograd.data.records.contents import Chat
from isograd.data.tokenize.seams import encode, encode_turn
from isograd.data.tokenize.turns import ChatRenderer, Dialect
from isograd.sampling.settings import Sample, Sampling
from isograd.sequences.example import UNSCORED
from isograd.templates.call_formats import ResponseTemplate, known_formats
from isograd.templates.reasoning import ReplyReader, ReplyText
from isograd.templates.template import (
    ANSWER,
    ARGUMENT,
    PROBE_RESULT,
    PROBE_TOOLS,
    REASONING,
    RESULT,
    Message,
    Tools,
    assistant,
    probe_calls,
    reasoning_of,
)

_PROBE_CALL = probe_calls({"key": ARGUMENT})
_SHOWN_TOOL = "isogradtool"


class Parsed(NamedTuple):
    """Holds the assistant's message that a reply was parsed into."""

    message: Message
    is_malformed: bool = False  # the model began a tool call that cannot be parsed, so the message holds it as text


class _Format(NamedTuple):
    """Describes one way in which models write tool calls."""

    response_template: ResponseTemplate
    is_own: bool  # it is one of `known_formats`, which are given neither the prompt nor the stop token


class ReplyParser:
    """Parses replies. transformers finds the tool calls, by the user's response template, the tokenizer's or ours."""

    def __init__(self, dialect: Dialect, reader: ReplyReader, response_template: ResponseTemplate | None) -> None:
        self._dialect, self._reader, self._given = dialect, reader, response_template
        self._template, self._tokenizer = dialect.template, dialect.template.tokenizer
        # If the template has no key for reasoning, it must stay in the content, or the next prompt would lose it.
        self._has_reasoning_key = REASONING in self._template.probe(assistant(ANSWER, REASONING))

    def check_tools(self) -> None:
        """Reject a chat template that leaves out tools, calls or results, or whose calls cannot be parsed."""
        _ = self._format

    def parse(
        self, prompt_ids: list[int], sample: Sample, settings: Sampling, tools: Tools, in_reasoning: bool
    ) -> Parsed:
        """Parse one reply. A reply that was cut off calls no tool, even if the call's arguments are complete."""
        is_malformed = False
        if tools and sample.stopped:
            try:
                if message := self._with_real_calls(prompt_ids, sample.tokens, tools, in_reasoning):
                    self._check_calls(message, tools)
                    return Parsed(message)
            except Exception:  # the parser and the template may raise any error on what the model wrote
                is_malformed = True
        text = self._reader.read(sample.tokens, settings.stop_tokens or (), settings.stop_strings, in_reasoning)
        return Parsed(self._without_calls(text, in_reasoning), is_malformed)

    def _without_calls(self, reply: ReplyText, in_reasoning: bool) -> Message:
        if not self._has_reasoning_key or (reply.answer == reply.text and not in_reasoning):
            return _message(reply.text)
        return _message(reply.answer.lstrip("\n"), self._reader.reasoning(reply))

    def _with_real_calls(
        self, prompt_ids: list[int], ids: list[int], tools: Tools, in_reasoning: bool
    ) -> Message | None:
        """Parse a reply's calls, but none that its reasoning only drafts.

        If the chat template has a key for reasoning, the parser knows the markers. Otherwise they are looked for here.
        """
        text, markers = self._tokenizer.decode(ids), self._dialect.markers
        before, opening, _ = text.partition(markers.start)
        if self._has_reasoning_key or not (in_reasoning or opening):
            return self._with_calls(self._format, prompt_ids, ids, tools, in_reasoning)
        if not in_reasoning and self._starts_a_call(prompt_ids, before, tools):  # the marker is within or after it
            return self._with_calls(self._format, prompt_ids, ids, tools, in_reasoning)

        reasoning, closing, rest = text.partition(markers.end)
        message = self._with_real_calls(prompt_ids, encode(self._tokenizer, rest), tools, False) if rest else None
        return message and message | {"content": reasoning + closing + message["content"]}

    def _starts_a_call(self, prompt_ids: list[int], text: str, tools: Tools) -> bool:
        try:
            ids = encode(self._tokenizer, text)
            return bool(ids and self._with_calls(self._format, prompt_ids, ids, tools, False))
        except Exception:  # the text ends within the call
            return True

    def _with_calls(
        self, form: _Format, prompt_ids: list[int], ids: list[int], tools: Tools, in_reasoning: bool
    ) -> Message | None:
        stop = ids[-1:] if ids[-1] in self._dialect.stops.ids else []
        if form.is_own:
            ids = ids[: len(ids) - len(stop)]
            is_open = in_reasoning and self._has_reasoning_key
            prompt_ids = encode(self._tokenizer, self._dialect.markers.start) if is_open else []
        if not ids:
            return None
        parsed = self._tokenizer.parse_response(ids, form.response_template, prefix=prompt_ids, tools=tools)
        calls = [_call(function) for function in _functions(parsed.get("tool_calls") or [])]
        if not calls:
            return None
        content = (parsed.get("content") or "").removesuffix(self._tokenizer.decode(stop))
        return _message(content.strip(), reasoning_of(parsed)) | {"tool_calls": calls}

    def _check_calls(self, message: Message, tools: Tools) -> None:
        """Raise an error unless the message can be sent as JSON, and rendered and tokenised in the next prompt."""
        json.dumps(message, ensure_ascii=False, allow_nan=False).encode()  # fails on half of a surrogate pair too
        calls = [call | {"id": PROBE_RESULT["tool_call_id"]} for call in message["tool_calls"]]
        template = self._template
        template.render([*template.probe_question, template.adapt(message | {"tool_calls": calls})], tools)

    @cached_property
    def _format(self) -> _Format:
        self._require_tools_shown()
        if self._given:
            given = _Format(self._given, is_own=False)
            require(
                self._reads_probe(given),
                "--response-template does not read back a tool call that the chat template renders, so the model's "
                "calls would not be run as it wrote them. Correct it, or give a --chat-template that it fits",
            )
            return given

        stored = getattr(self._tokenizer, "response_template", None)
        forms = [_Format(stored, is_own=False)] if stored else []
        markers = self._dialect.markers if self._has_reasoning_key else None
        forms += [_Format(known, is_own=True) for known in known_formats(markers)]
        form = next(filter(self._reads_probe, forms), None)
        if form is None:
            raise InputError(
                "the chat template writes tool calls in a way that isograd does not know, and the tokenizer has no "
                "response template that reads them. Describe that way with --response-template FILE.json"
            )
        return form

    def _require_tools_shown(self) -> None:
        tool: dict[str, Any] = PROBE_TOOLS[0]
        tools = [*PROBE_TOOLS, tool | {"function": tool["function"] | {"name": _SHOWN_TOOL}}]
        text = self._template.probe(_PROBE_CALL, PROBE_RESULT, tools=tools, add_generation_prompt=True)
        marks = {"the tools": _SHOWN_TOOL, "tool calls": ARGUMENT, "tool results": RESULT}
        missing = [name for name, mark in marks.items() if mark not in text]
        require(
            not missing,
            f"the chat template leaves out {' and '.join(missing)}, so the model would never see them. Give one that "
            "renders tools, tool_calls and the role tool with --chat-template, or use a model that has one",
        )

    def _reads_probe(self, form: _Format) -> bool:
        try:
            message = self._with_calls(form, *self._probe_turn)
        except Exception:  # the parser may raise any error
            return False
        expected = [call["function"] for call in _PROBE_CALL["tool_calls"]]
        return message is not None and [call["function"] for call in message["tool_calls"]] == expected

    @cached_property
    def _probe_turn(self) -> tuple[list[int], list[int], Tools, bool]:
        """Return an example for `_with_calls`: a prompt, and the tool call with which the model would answer it."""
        chat = Chat([*self._template.probe_question, _PROBE_CALL], PROBE_TOOLS)
        ((turn,),) = ChatRenderer(chat, self._dialect).sequences()
        ids, labels = encode_turn(self._tokenizer, turn)
        start = labels.count(UNSCORED)
        return ids[:start], ids[start:], PROBE_TOOLS, self._reader.ends_in_reasoning(turn.context)


def _message(content: str, reasoning: str = "") -> Message:
    return {"role": "assistant", "content": content} | ({"reasoning_content": reasoning} if reasoning else {})


def _functions(calls: Sequence[Any]) -> list[Any]:
    """Return the name and arguments of each call, as a flat list. One region of a reply may hold several calls."""
    functions = []
    for call in calls:
        inner = call.get("function", call) if isinstance(call, dict) else call
        functions += _functions(inner) if isinstance(inner, list) else [inner]
    return functions


def _call(function: Any) -> dict[str, Any]:
    """Check one parsed function, since the parser lets any JSON through, and return it as a tool call."""
    name, arguments = function["name"], function.get("arguments")
    require(name and isinstance(name, str), "a tool call needs a name")
    require(isinstance(arguments, dict | None), "a tool call's arguments must be an object")
    return {"type": "function", "function": {"name": name, "arguments": arguments or {}}}

"""What a request asks for, in whichever protocol it came, and the parts that the protocols spell alike."""

import json
import math
from dataclasses import dataclass, field, replace
from typing import Any

from isograd.core.errors import notify
from isograd.endpoint.protocols.validation import FieldError, JsonObject
from isograd.sampling.settings import Sampling

Json = dict[str, Any]

_TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text")
_MAX_STOP_STRINGS, _MAX_STOP_LENGTH = 64, 256


@dataclass(frozen=True)
class ChatRequest:
    """messages, tools: in transformers' chat form.

    sampling: the fields of `Sampling` that the request states.
    token_ids, logprobs: whether the response is to hold them.
    tokens_as_ids: in its log-probabilities, a token is spelt token_id:N.
    usage_chunk: a stream of chat completions is to end in the usage.
    text_logprobs: the text of a response is to hold the log-probabilities.
    forbids_reasoning: the model is to answer without reasoning first.
    echo: the request's fields that its response repeats.
    """

    model: str
    messages: list[Json]
    tools: list[Json] | None
    sampling: Json
    seed: int | None
    stream: bool
    token_ids: bool
    logprobs: bool
    tokens_as_ids: bool
    usage_chunk: bool = False
    text_logprobs: bool = False
    forbids_reasoning: bool = False
    echo: Json = field(default_factory=dict)

    def settings(self, defaults: Sampling) -> Sampling:
        """`defaults`, with what the request states. Its stop strings are added to theirs."""
        stop_strings = (*defaults.stop_strings, *self.sampling.get("stop_strings", ()))
        return replace(replace(defaults, **self.sampling), stop_strings=stop_strings)


def read_request(
    body: JsonObject, messages: list[Json], tools: list[Json], max_tokens_keys: tuple[str, ...], stop_key: str
) -> ChatRequest:
    """The last step of each protocol: read the fields that they share, vLLM's among them, and refuse what is left."""
    sampling = _read_distribution(body)
    for key in max_tokens_keys:
        if (limit := body.take(key, int)) is not None:
            if limit < 1:
                body.refuse(key, "it must be positive")
            sampling["max_new_tokens"] = min(limit, sampling.get("max_new_tokens", limit))
    sampling["stop_strings"] = _read_stop_strings(body, stop_key)

    for key in ("frequency_penalty", "presence_penalty", "min_p", "top_logprobs"):
        body.allow_only(key, 0)
    body.allow_only("repetition_penalty", 1)
    body.allow_only("n", 1, fix="Send one request for each sample")
    body.allow_only("chat_template_kwargs", {}, fix="The template's options are fixed at the start")
    body.skip("metadata", "service_tier", "store", "user", "safety_identifier", "cache_salt", "stream_options")
    body.skip("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "cache_control")
    request = ChatRequest(
        model=body.take("model", str, ""),
        messages=_with_tool_names(messages),
        tools=tools or None,
        sampling=sampling,
        seed=body.take("seed", int),
        stream=body.take("stream", bool, False),
        token_ids=body.take("return_token_ids", bool, False),
        logprobs=body.take("logprobs", bool, False),
        tokens_as_ids=body.take("return_tokens_as_token_ids", bool, False),
    )
    body.refuse_unread()
    return request


def read_text(parent: JsonObject, key: str) -> str:
    """A content that is text, or a list of text parts."""
    if parent.holds(key, list):
        return joined(*(read_text_part(part, part.need("type", str)) for part in parent.objects(key)))
    return parent.take(key, str, "")


def joined(*texts: str) -> str:
    """Several blocks of one message as one text. Each starts a line, as in vLLM, so that no two words run together."""
    return "\n".join(filter(None, texts))


def read_text_part(part: JsonObject, kind: str) -> str:
    """Its text. A part of any other kind, such as an image, is refused."""
    if kind not in _TEXT_PARTS:
        part.refuse("type", f"only text is supported, not {kind[:40]}")
    part.skip("cache_control", "prompt_cache_breakpoint")
    part.skip("annotations", "citations", "logprobs", "parsed", "parsed_output")  # from a response that is sent back
    return part.need("text", str)


def read_tool(function: JsonObject, schema_key: str) -> Json:
    """A tool as chat templates take it. It is the same in every protocol, and so is the prompt."""
    if function.take("strict", bool):  # the default of agent frameworks, so it cannot be refused
        notify("a request marks a tool as strict, but sampling is not constrained: a call may break the tool's schema")
    function.skip("cache_control")
    function.allow_only("defer_loading", False)
    function.allow_only("allowed_callers", ["direct"])
    fields = {
        "name": function.need("name", str),
        "description": function.take("description", str),
        "parameters": function.take(schema_key, dict),
    }
    return {"type": "function", "function": {key: value for key, value in fields.items() if value is not None}}


def offered_tools(tools: list[Json], choice: Any, allows_several_calls: bool) -> list[Json]:
    """What the model is shown. Sampling is not constrained, so it cannot be made to call a tool, or only one."""
    if choice not in ("auto", "none"):
        raise FieldError("tool_choice", "only auto and none are supported: the model cannot be made to call a tool")
    if tools and choice == "auto" and not allows_several_calls:
        raise FieldError(
            "parallel_tool_calls", "the model cannot be held to one call. Leave out this, or disable_parallel_tool_use"
        )
    return tools if choice == "auto" else []


def read_openai_tool_choice(body: JsonObject, tools: list[Json]) -> list[Json]:
    """The tools that are offered, by OpenAI's two fields."""
    choice = body.take("tool_choice", dict if body.holds("tool_choice", dict) else str, "auto")
    return offered_tools(tools, choice, body.take("parallel_tool_calls", bool, True))


def read_reasoning_effort(parent: JsonObject, key: str) -> bool:
    """Whether OpenAI's field for the effort forbids reasoning. No other effort can be honoured."""
    effort = parent.take(key, str)
    if effort not in (None, "none"):
        parent.refuse(key, 'only "none" is supported. The chat template\'s options say how much the model reasons')
    return effort == "none"


def read_caller(call: JsonObject) -> None:
    """Accept the mark of a tool call that the model made itself, and not from code that it runs."""
    call.allow_only("caller", {"type": "direct"})


def tool_call(call_id: str, name: str, arguments: Json | str) -> Json:
    """A call in a history. Templates take its arguments as an object, so text is parsed if it holds one."""
    if isinstance(arguments, str):
        try:
            parsed = json.loads(arguments or "{}")
        except (ValueError, RecursionError):
            parsed = None
        arguments = parsed if isinstance(parsed, dict) else arguments
    return {"type": "function", "id": call_id, "function": {"name": name, "arguments": arguments}}


def _read_distribution(body: JsonObject) -> Json:
    sampling: Json = {}
    if (temperature := body.take("temperature", float)) is not None:
        if not 0 <= temperature < math.inf:
            body.refuse("temperature", "it must be finite, and cannot be negative")
        sampling["temperature"] = temperature
    if (top_p := body.take("top_p", float)) is not None:
        if not 0 < top_p <= 1:
            body.refuse("top_p", "it must be above 0 and at most 1")
        sampling["top_p"] = top_p
    if (top_k := body.take("top_k", int)) is not None:
        sampling["top_k"] = top_k if top_k > 0 else None  # vLLM's 0 and -1 mean all tokens
    return sampling


def _read_stop_strings(body: JsonObject, key: str) -> tuple[str, ...]:
    strings = [body.take(key, str)] if body.holds(key, str) else body.take(key, list, [])
    are_usable = all(isinstance(string, str) and 0 < len(string) <= _MAX_STOP_LENGTH for string in strings)
    if not are_usable or len(strings) > _MAX_STOP_STRINGS:
        body.refuse(key, f"it must be up to {_MAX_STOP_STRINGS} texts, of 1 to {_MAX_STOP_LENGTH} characters each")
    return tuple(strings)


def _with_tool_names(messages: list[Json]) -> list[Json]:
    """Some templates print the tool's name with its result, and the protocols give only the call's id."""
    names: dict[str, str] = {}
    for message in messages:
        names |= {call["id"]: call["function"]["name"] for call in message.get("tool_calls", ())}
        if message.get("tool_call_id") in names:
            message.setdefault("name", names[message["tool_call_id"]])
    return messages

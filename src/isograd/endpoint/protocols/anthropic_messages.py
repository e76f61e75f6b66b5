"""Serve Anthropic's messages protocol: POST /v1/messages."""

import json
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, PositiveInt

from isograd.core.errors import require
from isograd.endpoint.protocols import request as common
from isograd.endpoint.protocols.answer import Answer, server_sent_event
from isograd.endpoint.protocols.request import ChatRequest, Json, TextPart
from isograd.endpoint.protocols.validation import Fields, Items, checked, chosen_by, only

HISTORY_FIELD = "messages"

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
}


class _Thinking(Fields):
    thinking: str
    ignored = ("type", "cache_control", "signature")


class _ToolUse(Fields):
    caller: common.DirectCaller = None
    id: str
    name: str
    input: Json
    ignored = ("type", "cache_control")


class _ToolResult(Fields):
    status: Annotated[Any, only("completed", "failed")] = None
    tool_use_id: str
    content: common.ContentWithImages = ()
    ignored = ("type", "cache_control", "is_error")  # chat templates mark no errors: the model reads the error's text


_AssistantBlock = Annotated[Fields, chosen_by("type", {"thinking": _Thinking, "tool_use": _ToolUse}, TextPart)]
_UserBlock = Annotated[Fields, chosen_by("type", {"tool_result": _ToolResult, **common.IMAGE_PARTS}, TextPart)]


class _Turn(Fields):
    role: Literal["system", "user", "assistant"]  # the last two have their own models, but an error lists them
    content: common.Content


class _UserTurn(Fields):
    role: Literal["user"]
    content: Annotated[Items[_UserBlock], BeforeValidator(common.text_as_one_part)]


class _AssistantTurn(Fields):
    role: Literal["assistant"]
    content: Annotated[Items[_AssistantBlock], BeforeValidator(common.text_as_one_part)]


class _Tool(common.Function):
    type: Annotated[Any, only("custom", fix="Tools that run on the server are not offered")] = None
    input_schema: Json | None = None
    ignored = (*common.Function.ignored, "eager_input_streaming")


class _ToolChoice(Fields):
    type: str = "auto"
    disable_parallel_tool_use: bool = False


class _ThinkingOptions(Fields):
    type: str = "adaptive"
    display: Annotated[Any, only("summarized")] = None  # the response has the whole reasoning


def _of_type(*supported: str, cause: str) -> BeforeValidator:
    """Return an annotation that rejects an object as a whole if its `type` names a feature that is not supported."""

    def check(sent: Any) -> Any:
        kind = sent.get("type") if isinstance(sent, dict) else None
        require(kind in supported or not isinstance(kind, str), cause)
        return sent

    return BeforeValidator(check)


_AnyTurn = Annotated[_Turn, chosen_by("role", {"user": _UserTurn, "assistant": _AssistantTurn}, _Turn)]
_NO_BUDGET = "only adaptive and disabled are supported: the model cannot be held to a budget"


class _Body(common.CommonBody):
    # This comes first, since the SDK's tool runner then sends the request again without a thread. See `error`.
    thread: Annotated[Any, only(fix="Messages are not stored: send the whole history")] = None
    messages: Annotated[Items[_AnyTurn], checked(bool, "there must be at least one")]
    system: common.Content = ()
    tools: Items[_Tool] = ()
    tool_choice: Annotated[_ToolChoice, _of_type("auto", "none", cause=common.CANNOT_FORCE_TOOL)] = _ToolChoice()
    thinking: Annotated[_ThinkingOptions, _of_type("adaptive", "disabled", cause=_NO_BUDGET)] = _ThinkingOptions()
    max_tokens: PositiveInt | None = None
    stop_sequences: common.StopStrings = ()
    speed: Annotated[Any, only("standard")] = None
    ignored = (*common.CommonBody.ignored, "inference_geo", "diagnostics")


def read(sent: Any) -> ChatRequest:
    """Validate a request's JSON, and return what it asks for."""
    body = _Body.model_validate(sent)
    messages = [message for turn in body.messages for message in _read_turn(turn)]
    if system := common.text_of(body.system):
        messages.insert(0, {"role": "system", "content": system})
    tools = [tool.as_tool(tool.input_schema) for tool in body.tools]
    tools = common.offered_tools(tools, body.tool_choice.type, not body.tool_choice.disable_parallel_tool_use)
    no_reasoning = body.thinking.type == "disabled"
    return body.as_request(messages, tools, body.max_tokens, body.stop_sequences, no_reasoning)


def response(request: ChatRequest, answer: Answer) -> Json:
    """Return the body of a response that is not streamed."""
    blocks: list[Json] = []
    if answer.reasoning:
        blocks.append({"type": "thinking", "thinking": answer.reasoning, "signature": ""})
    if answer.text or not answer.tool_calls:
        blocks.append({"type": "text", "text": answer.text})
    for call in answer.tool_calls:
        function = call["function"]
        blocks.append({"type": "tool_use", "id": call["id"], "name": function["name"], "input": function["arguments"]})
    stop_sequence = _stop_sequence(request, answer)
    return answer.token_fields(request) | {
        "id": f"msg_{answer.id}",
        "type": "message",
        "role": "assistant",
        "model": request.model,
        "content": blocks,
        "stop_reason": "stop_sequence" if stop_sequence else _STOP_REASONS[answer.reply.finish_reason],
        "stop_sequence": stop_sequence,
        "usage": {"input_tokens": len(answer.prompt_ids), "output_tokens": len(answer.token_ids)},
    }


def stream(request: ChatRequest, answer: Answer) -> Iterator[str]:
    """Yield the events of a stream, each block in one delta. Token fields go in the first event, which clients keep."""
    whole = response(request, answer)
    ending = {key: whole[key] for key in ("stop_reason", "stop_sequence")}
    empty: Json = {**whole, **dict.fromkeys(ending), "content": [], "usage": whole["usage"] | {"output_tokens": 0}}
    yield server_sent_event({"type": "message_start", "message": empty})
    for index, block in enumerate(whole["content"]):
        opening, delta = _split_block(block)
        yield server_sent_event({"type": "content_block_start", "index": index, "content_block": opening})
        yield server_sent_event({"type": "content_block_delta", "index": index, "delta": delta})
        yield server_sent_event({"type": "content_block_stop", "index": index})
    yield server_sent_event({"type": "message_delta", "delta": ending, "usage": whole["usage"]})
    yield server_sent_event({"type": "message_stop"})


def token_count(tokens: int) -> Json:
    """Return the body of a response to /v1/messages/count_tokens."""
    return {"input_tokens": tokens}


def error(status: int, message: str, field: str | None) -> Json:
    """Return the body of an error response. The protocol has no key for the field, so only the message names it."""
    details: Json = {"type": _ERROR_TYPES.get(status, "invalid_request_error"), "message": message}
    if field == "thread":
        # The SDK's tool runner asks for a thread by default. When it gets this code, it goes on without one.
        details["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": details}


def _read_turn(turn: _Turn | _UserTurn | _AssistantTurn) -> list[Json]:
    """Turn one turn into messages. Each tool result becomes a message of its own, before the user's text."""
    message: Json = {"role": turn.role, **common.content_of(turn.content)}
    results = []
    for block in turn.content:
        match block:
            case _Thinking():
                message["reasoning_content"] = common.joined(message.get("reasoning_content", ""), block.thinking)
            case _ToolUse():
                message.setdefault("tool_calls", []).append(common.tool_call(block.id, block.name, block.input))
            case _ToolResult():
                results.append({"role": "tool", **common.content_of(block.content), "tool_call_id": block.tool_use_id})
    return results if results and not message["content"] else [*results, message]


def _stop_sequence(request: ChatRequest, answer: Answer) -> str | None:
    if answer.reply.finish_reason != "stop":
        return None
    sampled = answer.tokenizer.decode(answer.token_ids)
    found = [stop for stop in request.sampling["stop_strings"] if stop in sampled]
    return min(found, key=sampled.index, default=None)


def _split_block(block: Json) -> tuple[Json, Json]:
    """Return the block without its content, and the delta that supplies the content."""
    kind = block["type"]
    if kind == "tool_use":
        return block | {"input": {}}, {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
    return block | {kind: ""}, {"type": f"{kind}_delta", kind: block[kind]}

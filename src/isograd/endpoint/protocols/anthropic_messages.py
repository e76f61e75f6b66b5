"""Anthropic's messages: POST /v1/messages."""

import json
from collections.abc import Iterator
from dataclasses import replace

from isograd.endpoint.protocols.answer import Answer, server_sent_event
from isograd.endpoint.protocols.request import (
    ChatRequest,
    Json,
    joined,
    offered_tools,
    read_caller,
    read_request,
    read_text,
    read_text_part,
    read_tool,
    tool_call,
)
from isograd.endpoint.protocols.validation import JsonObject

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


def read(body: JsonObject) -> ChatRequest:
    """The request that this body makes."""
    # First, since the tool runner then sends the request again without a thread. See `error`.
    body.allow_only("thread", fix="Messages are not stored: send the whole history")
    messages = [message for turn in body.objects("messages") for message in _read_turn(turn)]
    if not messages:
        body.refuse("messages", "there must be one at least")
    if system := read_text(body, "system"):
        messages.insert(0, {"role": "system", "content": system})
    tools = []
    for tool in body.objects("tools"):
        tool.allow_only("type", "custom", fix="Tools that run on the server are not offered")
        tool.skip("eager_input_streaming")
        tools.append(read_tool(tool, "input_schema"))
    choice = body.object("tool_choice")
    allows_several_calls = not choice.take("disable_parallel_tool_use", bool)
    tools = offered_tools(tools, choice.take("type", str, "auto"), allows_several_calls)
    body.allow_only("speed", "standard")
    body.skip("inference_geo", "diagnostics")
    forbids_reasoning = _forbids_reasoning(body)
    request = read_request(body, messages, tools, ("max_tokens",), "stop_sequences")
    return replace(request, forbids_reasoning=forbids_reasoning)


def response(request: ChatRequest, answer: Answer) -> Json:
    """The body of a plain response."""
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
    """Each block in one delta. The token fields come with the message's start, which clients keep."""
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
    """The body of a response to /v1/messages/count_tokens."""
    return {"input_tokens": tokens}


def error(status: int, message: str, field: str | None) -> Json:
    """The body of an error. It has no place for the field, which the message names."""
    details: Json = {"type": _ERROR_TYPES.get(status, "invalid_request_error"), "message": message}
    if field == "thread":
        # The SDK's tool runner asks for a thread by default. At this code it goes on without one.
        details["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": details}


def _forbids_reasoning(body: JsonObject) -> bool:
    thinking = body.object("thinking")
    kind = thinking.take("type", str, "adaptive")
    if kind not in ("adaptive", "disabled"):
        body.refuse("thinking", "only adaptive and disabled are supported: the model cannot be held to a budget")
    thinking.allow_only("display", "summarized")  # the reasoning is given whole
    return kind == "disabled"


def _read_turn(turn: JsonObject) -> list[Json]:
    """Each tool result becomes a message of its own, before the user's text."""
    role = turn.need("role", str)
    if role not in ("system", "user", "assistant"):
        turn.refuse("role", "it must be user or assistant")
    if not turn.holds("content", list):
        return [{"role": role, "content": turn.need("content", str)}]

    message: Json = {"role": role, "content": ""}
    results = []
    for block in turn.objects("content"):
        block.skip("cache_control")
        match role, block.need("type", str):
            case "assistant", "thinking":
                block.skip("signature")
                message["reasoning_content"] = joined(message.get("reasoning_content", ""), block.need("thinking", str))
            case "assistant", "tool_use":
                read_caller(block)
                call = tool_call(block.need("id", str), block.need("name", str), block.need("input", dict))
                message.setdefault("tool_calls", []).append(call)
            case "user", "tool_result":
                block.skip("is_error")  # chat templates have no such mark: the model reads the error's text
                block.allow_only("status", "completed", "failed")
                call_id = block.need("tool_use_id", str)
                results.append({"role": "tool", "content": read_text(block, "content"), "tool_call_id": call_id})
            case _, kind:
                message["content"] = joined(message["content"], read_text_part(block, kind))
    return results if results and not message["content"] else [*results, message]


def _stop_sequence(request: ChatRequest, answer: Answer) -> str | None:
    if answer.reply.finish_reason != "stop":
        return None
    sampled = answer.tokenizer.decode(answer.token_ids)
    return min((stop for stop in request.sampling["stop_strings"] if stop in sampled), key=sampled.index, default=None)


def _split_block(block: Json) -> tuple[Json, Json]:
    """The block without its content, and the delta that brings it."""
    kind = block["type"]
    if kind == "tool_use":
        return block | {"input": {}}, {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
    return block | {kind: ""}, {"type": f"{kind}_delta", kind: block[kind]}

"""OpenAI's chat completions: POST /v1/chat/completions."""

from collections.abc import Iterator
from dataclasses import replace

from isograd.endpoint.protocols.answer import Answer, arguments_text, server_sent_event
from isograd.endpoint.protocols.request import (
    ChatRequest,
    Json,
    read_openai_tool_choice,
    read_reasoning_effort,
    read_request,
    read_text,
    read_tool,
    tool_call,
)
from isograd.endpoint.protocols.validation import JsonObject

HISTORY_FIELD = "messages"

_ROLES = ("system", "developer", "user", "assistant", "tool")


def read(body: JsonObject) -> ChatRequest:
    """The request that this body makes."""
    messages = [_read_message(message) for message in body.objects("messages")]
    if not messages:
        body.refuse("messages", "there must be one at least")
    tools = []
    for tool in body.objects("tools"):
        tool.allow_only("type", "function")
        tool.skip("cache_control")
        tools.append(read_tool(tool.object("function"), "parameters"))
    body.allow_only("response_format", {"type": "text"}, fix="Ask for the format in the prompt")
    body.allow_only("modalities", ["text"])
    body.allow_only("verbosity", "medium")
    body.skip("prediction")  # a hint for speed
    forbids_reasoning = read_reasoning_effort(body, "reasoning_effort")
    stream_options = body.object("stream_options")
    stream_options.skip("include_obfuscation", "continuous_usage_stats")
    includes_usage = stream_options.take("include_usage", bool, False)
    tools = read_openai_tool_choice(body, tools)
    request = read_request(body, messages, tools, ("max_tokens", "max_completion_tokens"), "stop")
    return replace(request, usage_chunk=includes_usage, forbids_reasoning=forbids_reasoning)


def response(request: ChatRequest, answer: Answer) -> Json:
    """The body of a plain response."""
    message: Json = {"role": "assistant", "content": answer.text if answer.text or not answer.tool_calls else None}
    if answer.reasoning:
        message["reasoning_content"] = answer.reasoning
    if answer.tool_calls:
        message["tool_calls"] = [_written_call(call) for call in answer.tool_calls]
    choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": answer.reply.finish_reason}
    choice |= answer.token_fields(request)
    prompt_tokens, completion_tokens = len(answer.prompt_ids), len(answer.token_ids)
    usage = {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "completion_tokens_details": {"reasoning_tokens": answer.reasoning_tokens},
        "total_tokens": prompt_tokens + completion_tokens,
    }
    completion = _head(request, answer, "chat.completion") | {"choices": [choice], "usage": usage}
    if request.token_ids:
        completion["prompt_token_ids"] = choice.pop("prompt_token_ids")
    return completion


def stream(request: ChatRequest, answer: Answer) -> Iterator[str]:
    """The role, the whole message as one delta, the finish reason, and the usage if it was asked for."""
    whole = response(request, answer)
    (choice,) = whole["choices"]
    delta, finish_reason = choice.pop("message"), choice.pop("finish_reason")
    for index, call in enumerate(delta.get("tool_calls", ())):
        call["index"] = index
    head = _head(request, answer, "chat.completion.chunk")
    prompt = {"prompt_token_ids": answer.prompt_ids} if request.token_ids else {}

    opening = {"index": 0, "delta": {"role": delta.pop("role")}, "finish_reason": None}
    yield server_sent_event(head | prompt | {"choices": [opening]})
    yield server_sent_event(head | {"choices": [choice | {"delta": delta, "finish_reason": None}]})
    yield server_sent_event(head | {"choices": [{"index": 0, "delta": {}, "finish_reason": finish_reason}]})
    if request.usage_chunk:
        yield server_sent_event(head | {"choices": [], "usage": whole["usage"]})
    yield "data: [DONE]\n\n"


def error(status: int, message: str, field: str | None) -> Json:
    """The body of an error."""
    kind = "invalid_request_error" if status < 500 else "server_error"
    code = "invalid_api_key" if status == 401 else None
    return {"error": {"message": message, "type": kind, "param": field, "code": code}}


def _read_message(given: JsonObject) -> Json:
    role = given.need("role", str)
    if role not in _ROLES:
        given.refuse("role", f"it must be one of {', '.join(_ROLES)}")
    message: Json = {"role": role, "content": read_text(given, "content")}
    if name := given.take("name", str):
        message["name"] = name
    if role == "tool":
        message["tool_call_id"] = given.need("tool_call_id", str)
    if role == "assistant":
        spellings = [given.take(key, str) for key in ("reasoning_content", "reasoning")]
        if reasoning := spellings[0] or spellings[1]:
            message["reasoning_content"] = reasoning
        if calls := [_read_call(call) for call in given.objects("tool_calls")]:
            message["tool_calls"] = calls
    given.skip("annotations", "parsed", "provider_specific_fields", "cache_control")  # clients' own notes
    return message


def _read_call(call: JsonObject) -> Json:
    call.allow_only("type", "function")
    call.skip("index")
    function = call.object("function")
    function.skip("parsed_arguments")
    arguments = function.need("arguments", dict if function.holds("arguments", dict) else str)
    return tool_call(call.need("id", str), function.need("name", str), arguments)


def _written_call(call: Json) -> Json:
    function = {"name": call["function"]["name"], "arguments": arguments_text(call)}
    return {"id": call["id"], "type": "function", "function": function}


def _head(request: ChatRequest, answer: Answer, kind: str) -> Json:
    return {"id": f"chatcmpl-{answer.id}", "object": kind, "created": answer.created, "model": request.model}

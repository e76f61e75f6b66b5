"""OpenAI's Responses: POST /v1/responses. None is stored, so each request brings its whole history."""

from collections.abc import Iterator
from dataclasses import replace

from isograd.endpoint.protocols import openai_chat
from isograd.endpoint.protocols.answer import Answer, arguments_text, server_sent_event
from isograd.endpoint.protocols.request import (
    ChatRequest,
    Json,
    read_caller,
    read_openai_tool_choice,
    read_reasoning_effort,
    read_request,
    read_text,
    read_tool,
    tool_call,
)
from isograd.endpoint.protocols.validation import JsonObject

HISTORY_FIELD = "input"
error = openai_chat.error

_ROLES = ("system", "developer", "user", "assistant")
_TEXT_LOGPROBS = "message.output_text.logprobs"
# The fields that a response repeats from its request, each with its value if the request has none.
_ECHOED: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "reasoning": None,
    "temperature": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "top_p": None,
    "truncation": "disabled",
    "user": None,
}


def read(body: JsonObject) -> ChatRequest:
    """The request that this body makes."""
    echo = _ECHOED | body.peek(*_ECHOED)
    for key in ("previous_response_id", "conversation"):
        body.allow_only(key, fix="Responses are not stored: send the whole history as input")
    messages = _read_input(body)
    if instructions := body.take("instructions", str):
        messages.insert(0, {"role": "system", "content": instructions})
    tools = []
    for tool in body.objects("tools"):
        tool.allow_only("type", "function")
        tools.append(read_tool(tool, "parameters"))
    echo["tools"] = [{"type": "function", "parameters": None} | tool["function"] for tool in tools]
    text = body.object("text")
    text.allow_only("format", {"type": "text"}, fix="Ask for the format in the prompt")
    text.allow_only("verbosity", "medium")
    forbids_reasoning = _forbids_reasoning(body.object("reasoning"))
    body.skip("max_tool_calls", "storage_routing")  # the first counts only the calls of hosted tools
    body.allow_only("truncation", "disabled")
    body.allow_only("background", False)
    # All else that can be included belongs to hosted tools, images or encrypted reasoning, of which there are none.
    text_logprobs = _TEXT_LOGPROBS in body.take("include", list, [])
    request = read_request(body, messages, read_openai_tool_choice(body, tools), ("max_output_tokens",), "stop")
    return replace(request, text_logprobs=text_logprobs, forbids_reasoning=forbids_reasoning, echo=echo)


def response(request: ChatRequest, answer: Answer) -> Json:
    """The body of a plain response."""
    is_cut_off = answer.reply.finish_reason == "length"
    status = "incomplete" if is_cut_off else "completed"
    input_tokens, output_tokens = len(answer.prompt_ids), len(answer.token_ids)
    body = {
        "id": f"resp_{answer.id}",
        "object": "response",
        "created_at": answer.created,
        "model": request.model,
        "status": status,
        "error": None,
        "incomplete_details": {"reason": "max_output_tokens"} if is_cut_off else None,
        "output": _output(request, answer, status),
        "usage": {
            "input_tokens": input_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": output_tokens,
            "output_tokens_details": {"reasoning_tokens": answer.reasoning_tokens},
            "total_tokens": input_tokens + output_tokens,
        },
    }
    return request.echo | answer.token_fields(request) | body


def stream(request: ChatRequest, answer: Answer) -> Iterator[str]:
    """Each item of the output in one delta, and then the whole response."""
    whole = response(request, answer)
    empty: Json = {**whole, "status": "in_progress", "incomplete_details": None, "output": [], "usage": None}
    events: list[Json] = [{"type": f"response.{stage}", "response": empty} for stage in ("created", "in_progress")]
    for index, item in enumerate(whole["output"]):
        events += [event | {"output_index": index} for event in _item_events(item)]
    events.append({"type": f"response.{whole['status']}", "response": whole})
    for number, event in enumerate(events):
        yield server_sent_event(event | {"sequence_number": number})


def token_count(tokens: int) -> Json:
    """The body of a response to /v1/responses/input_tokens."""
    return {"object": "response.input_tokens", "input_tokens": tokens}


def _forbids_reasoning(reasoning: JsonObject) -> bool:
    reasoning.skip("summary", "generate_summary")  # the reasoning is given whole
    reasoning.allow_only("context", "auto")
    reasoning.allow_only("mode", "standard")
    return read_reasoning_effort(reasoning, "effort")


def _read_input(body: JsonObject) -> list[Json]:
    """One turn of the model is several items: its reasoning, its text, and each of its calls."""
    if body.holds("input", str):
        return [{"role": "user", "content": body.take("input", str)}]
    messages: list[Json] = []
    for item in body.objects("input"):
        item.skip("id", "status", "phase", "parsed_arguments", "provider_data")
        message = _read_item(item)
        if messages and _continues_turn(messages[-1], message):
            calls = [*messages[-1].get("tool_calls", ()), *message.get("tool_calls", ())]
            messages[-1]["content"] += message["content"]
            messages[-1] |= {"tool_calls": calls} if calls else {}
        else:
            messages.append(message)
    if not messages:
        body.refuse("input", "it must be text, or hold one item at least")
    return messages


def _read_item(item: JsonObject) -> Json:
    match item.take("type", str, "message"):
        case "message":
            role = item.need("role", str)
            if role not in _ROLES:
                item.refuse("role", f"it must be one of {', '.join(_ROLES)}")
            return {"role": role, "content": read_text(item, "content")}
        case "reasoning":
            item.skip("summary", "encrypted_content")
            return {"role": "assistant", "content": "", "reasoning_content": read_text(item, "content")}
        case "function_call":
            read_caller(item)
            call = tool_call(item.need("call_id", str), item.need("name", str), item.need("arguments", str))
            return {"role": "assistant", "content": "", "tool_calls": [call]}
        case "function_call_output":
            read_caller(item)
            result = {"role": "tool", "content": read_text(item, "output"), "tool_call_id": item.need("call_id", str)}
            name = item.take("name", str)
            return result | {"name": name} if name else result
        case kind:
            item.refuse("type", f"{kind[:40]} is not supported, only messages, reasoning and function calls")


def _continues_turn(turn: Json, item: Json) -> bool:
    """A turn opens with its reasoning, and has one text."""
    is_second_text = turn["content"] and item["content"]
    return turn["role"] == item["role"] == "assistant" and "reasoning_content" not in item and not is_second_text


def _output(request: ChatRequest, answer: Answer, status: str) -> list[Json]:
    items: list[Json] = []
    if answer.reasoning:
        part: Json = {"type": "reasoning_text", "text": answer.reasoning}
        items.append({"type": "reasoning", "id": f"rs_{answer.id}", "summary": [], "content": [part]})
    if answer.text or not answer.tool_calls:
        logprobs = answer.logprobs(request) if request.text_logprobs else []
        part = {"type": "output_text", "text": answer.text, "annotations": [], "logprobs": logprobs}
        items.append({"type": "message", "id": f"msg_{answer.id}", "role": "assistant", "content": [part]})
    for index, call in enumerate(answer.tool_calls):
        function = {"call_id": call["id"], "name": call["function"]["name"], "arguments": arguments_text(call)}
        items.append({"type": "function_call", "id": f"fc_{answer.id}_{index}"} | function)
    return [item | {"status": status} for item in items]


def _item_events(item: Json) -> Iterator[Json]:
    is_call = item["type"] == "function_call"
    empty: Json = {"arguments": ""} if is_call else {"content": []}
    yield {"type": "response.output_item.added", "item": item | empty | {"status": "in_progress"}}
    place: Json = {"item_id": item["id"]}
    if is_call:
        yield place | {"type": "response.function_call_arguments.delta", "delta": item["arguments"]}
        yield place | {"type": "response.function_call_arguments.done", "arguments": item["arguments"]}
    else:
        (part,) = item["content"]
        place["content_index"] = 0
        logprobs = {"logprobs": part["logprobs"]} if "logprobs" in part else {}
        yield place | {"type": "response.content_part.added", "part": part | {"text": ""}}
        yield place | logprobs | {"type": f"response.{part['type']}.delta", "delta": part["text"]}
        yield place | logprobs | {"type": f"response.{part['type']}.done", "text": part["text"]}
        yield place | {"type": "response.content_part.done", "part": part}
    yield {"type": "response.output_item.done", "item": item}

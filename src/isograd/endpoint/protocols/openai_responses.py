"""Serve OpenAI's Responses protocol: POST /v1/responses. Nothing is stored, so a request brings its whole history."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, PositiveInt

from isograd.core.errors import require
from isograd.endpoint.protocols import openai_chat, request as common
from isograd.endpoint.protocols.answer import Answer, arguments_text, server_sent_event
from isograd.endpoint.protocols.request import ChatRequest, Json
from isograd.endpoint.protocols.validation import Fields, Items, checked, chosen_by, only

HISTORY_FIELD = "input"
error = openai_chat.error

_TEXT_LOGPROBS = "message.output_text.logprobs"
# A response repeats these fields of its request. The values are for a request that leaves them out.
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


class _Item(Fields):
    type: str = "message"
    ignored: ClassVar[tuple[str, ...]] = ("id", "status", "phase", "parsed_arguments", "provider_data")


class _Message(_Item):
    type: Annotated[str, only("message", "reasoning", "function_call", "function_call_output")] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: common.ContentWithImages = ()


class _Reasoning(_Item):
    content: common.Content = ()
    ignored = (*_Item.ignored, "summary", "encrypted_content")


class _Call(_Item):
    caller: common.DirectCaller = None
    call_id: str
    name: str
    arguments: str


class _CallOutput(_Item):
    caller: common.DirectCaller = None
    output: common.ContentWithImages = ()
    call_id: str
    name: str = ""


class _Tool(common.Function):
    type: Annotated[Any, only("function")] = None
    parameters: Json | None = None


class _TextOptions(Fields):
    format: openai_chat.TextFormat = None
    verbosity: Annotated[Any, only("medium")] = None


class _ReasoningOptions(Fields):
    effort: openai_chat.ReasoningEffort = None
    context: Annotated[Any, only("auto")] = None
    mode: Annotated[Any, only("standard")] = None
    ignored = ("summary", "generate_summary")  # the response has the whole reasoning


def _text_as_one_item(sent: Any) -> Any:
    return [{"role": "user", "content": sent}] if isinstance(sent, str) else sent


_ITEM_TYPES = {"reasoning": _Reasoning, "function_call": _Call, "function_call_output": _CallOutput}
_Input = Annotated[
    Items[Annotated[_Item, chosen_by("type", _ITEM_TYPES, _Message)]], BeforeValidator(_text_as_one_item)
]
_NotStored = Annotated[Any, only(fix="Responses are not stored: send the whole history as input")]


class _Body(common.CommonBody):
    previous_response_id: _NotStored = None
    conversation: _NotStored = None
    input: Annotated[_Input, checked(bool, "it must be text, or hold at least one item")]
    instructions: str = ""
    tools: Items[_Tool] = ()
    tool_choice: openai_chat.ToolChoice = "auto"
    parallel_tool_calls: bool = True
    max_output_tokens: PositiveInt | None = None
    stop: common.StopStrings = ()
    text: _TextOptions = _TextOptions()
    reasoning: _ReasoningOptions = _ReasoningOptions()
    include: Items[Any] = ()  # all but `_TEXT_LOGPROBS` concerns hosted tools, images or encrypted reasoning
    truncation: Annotated[Any, only("disabled")] = None
    background: Annotated[Any, only(False)] = None
    ignored = (*common.CommonBody.ignored, "storage_routing", "max_tool_calls")  # the last counts only hosted tools


def read(sent: Any) -> ChatRequest:
    """Validate a request's JSON, and return what it asks for."""
    body = _Body.model_validate(sent)
    messages = _read_input(body.input)
    if body.instructions:
        messages.insert(0, {"role": "system", "content": body.instructions})
    tools = [tool.as_tool(tool.parameters) for tool in body.tools]
    echo = _ECHOED | {key: sent[key] for key in _ECHOED if sent.get(key) is not None}
    echo["tools"] = [{"type": "function", "parameters": None} | tool["function"] for tool in tools]
    tools = common.offered_tools(tools, body.tool_choice, body.parallel_tool_calls)
    no_reasoning = body.reasoning.effort == "none"
    request = body.as_request(messages, tools, body.max_output_tokens, body.stop, no_reasoning)
    return replace(request, text_logprobs=_TEXT_LOGPROBS in body.include, echo=echo)


def response(request: ChatRequest, answer: Answer) -> Json:
    """Return the body of a response that is not streamed."""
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
    """Yield the events of a stream: each item of the output in one delta, and then the whole response."""
    whole = response(request, answer)
    empty: Json = {**whole, "status": "in_progress", "incomplete_details": None, "output": [], "usage": None}
    events: list[Json] = [{"type": f"response.{stage}", "response": empty} for stage in ("created", "in_progress")]
    for index, item in enumerate(whole["output"]):
        events += [event | {"output_index": index} for event in _item_events(item)]
    events.append({"type": f"response.{whole['status']}", "response": whole})
    for number, event in enumerate(events):
        yield server_sent_event(event | {"sequence_number": number})


def token_count(tokens: int) -> Json:
    """Return the body of a response to /v1/responses/input_tokens."""
    return {"object": "response.input_tokens", "input_tokens": tokens}


def _read_input(items: Items[_Item]) -> list[Json]:
    """Turn items into messages. The reasoning, the text and the calls of one assistant turn become one message."""
    messages: list[Json] = []
    for message in map(_read_item, items):
        if messages and _continues_turn(messages[-1], message):
            messages[-1]["content"] += message["content"]
            if "tool_calls" in message:
                messages[-1].setdefault("tool_calls", []).extend(message["tool_calls"])
        else:
            messages.append(message)
    return messages


def _read_item(item: _Item) -> Json:
    if isinstance(item, _Reasoning):
        return {"role": "assistant", "content": "", "reasoning_content": common.text_of(item.content)}
    if isinstance(item, _Call):
        call = common.tool_call(item.call_id, item.name, item.arguments)
        return {"role": "assistant", "content": "", "tool_calls": [call]}
    if isinstance(item, _CallOutput):
        result = {"role": "tool", **common.content_of(item.output), "tool_call_id": item.call_id}
        return result | {"name": item.name} if item.name else result
    assert isinstance(item, _Message)
    has_image = any(isinstance(part, common.ImagePart) for part in item.content)
    require(item.role != "assistant" or not has_image, "an assistant's turn cannot hold an image")
    return {"role": item.role, **common.content_of(item.content)}


def _continues_turn(turn: Json, item: Json) -> bool:
    """Return whether the item belongs to this assistant turn. Reasoning or a second text starts a new turn."""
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

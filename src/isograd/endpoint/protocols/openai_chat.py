"""Serve OpenAI's chat completions protocol: POST /v1/chat/completions."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt

from isograd.endpoint.protocols import request as common
from isograd.endpoint.protocols.answer import Answer, arguments_text, server_sent_event
from isograd.endpoint.protocols.request import ChatRequest, Json
from isograd.endpoint.protocols.validation import Fields, Items, checked, chosen_by, only

HISTORY_FIELD = "messages"

# The Responses protocol has these fields too.
ToolChoice = Annotated[Any, checked(lambda choice: choice in ("auto", "none"), common.CANNOT_FORCE_TOOL)]
ReasoningEffort = Annotated[Any, only("none", fix="The chat template's options say how much the model reasons")]
TextFormat = Annotated[Any, only({"type": "text"}, fix="Ask for the format in the prompt")]


class _CalledFunction(Fields):
    arguments: Annotated[Any, checked(lambda sent: isinstance(sent, str | dict), "it must be text or an object")]
    name: str
    ignored = ("parsed_arguments",)


class _ToolCall(Fields):
    type: Annotated[Any, only("function")] = None
    function: _CalledFunction = Field({}, validate_default=True)  # so that an error names the field that it lacks
    id: str
    ignored = ("index",)


class _Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: common.ContentWithImages = ()
    name: str = ""
    ignored = ("annotations", "parsed", "provider_specific_fields", "cache_control")  # the clients' own notes


class _ToolMessage(_Message):
    tool_call_id: str


class _AssistantMessage(_Message):
    content: common.Content = ()
    reasoning_content: str = ""
    reasoning: str = ""
    tool_calls: Items[_ToolCall] = ()


class _Function(common.Function):
    parameters: Json | None = None


class _Tool(Fields):
    type: Annotated[Any, only("function")] = None
    function: _Function = Field({}, validate_default=True)
    ignored = ("cache_control",)


class _StreamOptions(Fields):
    include_usage: bool = False
    ignored = ("include_obfuscation", "continuous_usage_stats")


_AnyMessage = Annotated[_Message, chosen_by("role", {"tool": _ToolMessage, "assistant": _AssistantMessage}, _Message)]


class _Body(common.CommonBody):
    messages: Annotated[Items[_AnyMessage], checked(bool, "there must be at least one")]
    tools: Items[_Tool] = ()
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    stop: common.StopStrings = ()
    stream_options: _StreamOptions = _StreamOptions()
    reasoning_effort: ReasoningEffort = None
    response_format: TextFormat = None
    modalities: Annotated[Any, only(["text"])] = None
    verbosity: Annotated[Any, only("medium")] = None
    ignored = (*common.CommonBody.ignored, "prediction")  # a prediction is only a hint for speed


def read(sent: Any) -> ChatRequest:
    """Validate a request's JSON, and return what it asks for."""
    body = _Body.model_validate(sent)
    messages = [_read_message(message) for message in body.messages]
    tools = [tool.function.as_tool(tool.function.parameters) for tool in body.tools]
    tools = common.offered_tools(tools, body.tool_choice, body.parallel_tool_calls)
    max_tokens = min(filter(None, [body.max_tokens, body.max_completion_tokens]), default=None)
    request = body.as_request(messages, tools, max_tokens, body.stop, no_reasoning=body.reasoning_effort == "none")
    return replace(request, usage_chunk=body.stream_options.include_usage)


def response(request: ChatRequest, answer: Answer) -> Json:
    """Return the body of a response that is not streamed."""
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
    """Yield the events of a stream: the role, the whole message as one delta, the finish reason and any usage."""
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
    """Return the body of an error response."""
    kind = "invalid_request_error" if status < 500 else "server_error"
    code = "invalid_api_key" if status == 401 else None
    return {"error": {"message": message, "type": kind, "param": field, "code": code}}


def _read_message(sent: _Message) -> Json:
    message: Json = {"role": sent.role, **common.content_of(sent.content)}
    if sent.name:
        message["name"] = sent.name
    if isinstance(sent, _ToolMessage):
        message["tool_call_id"] = sent.tool_call_id
    if isinstance(sent, _AssistantMessage):
        if reasoning := sent.reasoning_content or sent.reasoning:
            message["reasoning_content"] = reasoning
        calls = [common.tool_call(call.id, call.function.name, call.function.arguments) for call in sent.tool_calls]
        if calls:
            message["tool_calls"] = calls
    return message


def _written_call(call: Json) -> Json:
    function = {"name": call["function"]["name"], "arguments": arguments_text(call)}
    return {"id": call["id"], "type": "function", "function": function}


def _head(request: ChatRequest, answer: Answer, kind: str) -> Json:
    return {"id": f"chatcmpl-{answer.id}", "object": kind, "created": answer.created, "model": request.model}

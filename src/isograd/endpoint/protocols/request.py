"""Define the request that all three protocols are read into, and the fields that they have in common."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, ClassVar

from pydantic import AliasChoices, BeforeValidator, Field, PlainValidator

from isograd.core.errors import notify, require
from isograd.endpoint.protocols.validation import FieldError, Fields, Items, checked, chosen_by, only
from isograd.images.image import Image
from isograd.images.messages import content_of_pieces
from isograd.sampling.settings import Sampling

Json = dict[str, Any]

_TEXT_TYPES = ("text", "input_text", "output_text", "reasoning_text")
_MAX_STOP_STRINGS, _MAX_STOP_LENGTH = 64, 256
CANNOT_FORCE_TOOL = "only auto and none are supported: the model cannot be made to call a tool"


@dataclass(frozen=True)
class ChatRequest:
    """Holds what a request asks for, whichever protocol it came in."""

    model: str
    messages: list[Json]  # the messages and the tools are in transformers' chat format
    tools: list[Json] | None
    sampling: Json  # the fields of `Sampling` that the request sets
    seed: int | None
    stream: bool
    token_ids: bool  # the response includes the token ids
    logprobs: bool  # the response includes the log-probabilities
    tokens_as_ids: bool  # the log-probabilities name each token as token_id:N
    forbids_reasoning: bool  # the model must answer without reasoning first
    usage_chunk: bool = False  # a stream of chat completions ends with the usage
    text_logprobs: bool = False  # the text item of a Responses result includes the log-probabilities
    echo: Json = field(default_factory=dict)  # the fields of the request that its response repeats

    def settings(self, defaults: Sampling) -> Sampling:
        """Return `defaults` with the request's settings applied. The stop strings of both are kept."""
        stop_strings = (*defaults.stop_strings, *self.sampling.get("stop_strings", ()))
        return replace(replace(defaults, **self.sampling), stop_strings=stop_strings)


def _stop_strings(sent: Any) -> tuple[str, ...]:
    strings = sent if isinstance(sent, list) else [sent]
    are_usable = all(isinstance(string, str) and 0 < len(string) <= _MAX_STOP_LENGTH for string in strings)
    require(
        are_usable and len(strings) <= _MAX_STOP_STRINGS,
        f"it must be up to {_MAX_STOP_STRINGS} texts, of 1 to {_MAX_STOP_LENGTH} characters each",
    )
    return tuple(strings)


def text_as_one_part(content: Any) -> Any:
    """Turn a message's content into a list of parts. Plain text is short for a single text part."""
    require(isinstance(content, str | list), "it must be text or a list")
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class TextPart(Fields):
    """Holds one part of a message's content. Any part other than text, such as a sound, is rejected."""

    type: Annotated[
        str, checked(lambda kind: kind in _TEXT_TYPES, "only text, and images from a user or a tool, are supported")
    ]
    text: str
    ignored: ClassVar[tuple[str, ...]] = ("cache_control", "prompt_cache_breakpoint")
    ignored += ("annotations", "citations", "logprobs", "parsed", "parsed_output")  # from a response that is sent back


def _sent_image(sent: Any) -> Image:
    image = Image.of(sent)  # with no folder, so that a request cannot name a file
    _ = image.size
    return image


class ImagePart(Fields):
    """Holds an image, in the form of any of the three protocols."""

    image: Annotated[Any, PlainValidator(_sent_image)] = Field(validation_alias=AliasChoices("image_url", "source"))
    ignored: ClassVar[tuple[str, ...]] = ("type", "detail", "cache_control")


IMAGE_PARTS = dict.fromkeys(("image", "image_url", "input_image"), ImagePart)
Content = Annotated[Items[TextPart], BeforeValidator(text_as_one_part)]
_TextOrImage = Annotated[Fields, chosen_by("type", IMAGE_PARTS, TextPart)]
ContentWithImages = Annotated[Items[_TextOrImage], BeforeValidator(text_as_one_part)]
StopStrings = Annotated[tuple[str, ...], PlainValidator(_stop_strings)]
DirectCaller = Annotated[Any, only({"type": "direct"})]  # the model made the call itself, not from code that it runs


class Function(Fields):
    """Describes a tool, apart from its schema, for which each protocol has its own key."""

    name: str
    description: str | None = None
    strict: bool = False
    defer_loading: Annotated[Any, only(False)] = None
    allowed_callers: Annotated[Any, only(["direct"])] = None
    ignored: ClassVar[tuple[str, ...]] = ("cache_control",)

    def as_tool(self, schema: Json | None) -> Json:
        """Return the tool as chat templates take it, so that the prompt is the same in every protocol."""
        if self.strict:  # the default of agent frameworks, so it cannot be rejected
            notify("a request marks a tool as strict, but sampling is not constrained: a call may break its schema")
        fields = {"name": self.name, "description": self.description, "parameters": schema}
        return {"type": "function", "function": {key: value for key, value in fields.items() if value is not None}}


class CommonBody(Fields):
    """Lists the fields that a request may have in every protocol, including those that vLLM adds."""

    model: str = ""
    temperature: float | None = Field(None, ge=0)
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int | None = None
    seed: int | None = None
    stream: bool = False
    logprobs: bool = False
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    frequency_penalty: Annotated[Any, only(0)] = None
    presence_penalty: Annotated[Any, only(0)] = None
    repetition_penalty: Annotated[Any, only(1)] = None
    min_p: Annotated[Any, only(0)] = None
    top_logprobs: Annotated[Any, only(0)] = None
    n: Annotated[Any, only(1, fix="Send one request for each sample")] = None
    chat_template_kwargs: Annotated[Any, only({}, fix="The template's options are fixed at the start")] = None
    ignored: ClassVar[tuple[str, ...]] = ("metadata", "service_tier", "store", "user", "safety_identifier")
    ignored += ("stream_options", "cache_control", "cache_salt")
    ignored += ("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention")

    def as_request(
        self, messages: list[Json], tools: list[Json], max_tokens: int | None, stop: StopStrings, no_reasoning: bool
    ) -> ChatRequest:
        """Combine these fields with those that each protocol spells in its own way."""
        stated = {"temperature": self.temperature, "top_p": self.top_p, "max_new_tokens": max_tokens}
        sampling: Json = {name: value for name, value in stated.items() if value is not None}
        if self.top_k is not None:
            sampling["top_k"] = self.top_k if self.top_k > 0 else None  # vLLM's 0 and -1 mean all tokens
        return ChatRequest(
            model=self.model,
            messages=_with_tool_names(messages),
            tools=tools or None,
            sampling=sampling | {"stop_strings": stop},
            seed=self.seed,
            stream=self.stream,
            token_ids=self.return_token_ids,
            logprobs=self.logprobs,
            tokens_as_ids=self.return_tokens_as_token_ids,
            forbids_reasoning=no_reasoning,
        )


def joined(*texts: str) -> str:
    """Join the texts of one message. Each starts a line, as in vLLM, so that no two words run together."""
    return "\n".join(filter(None, texts))


def text_of(content: Content) -> str:
    """Return the whole text of a message's content."""
    return joined(*(part.text for part in content))


def content_of(content: Sequence[Fields]) -> Json:
    """Return the keys of a message that hold these parts, as `images/messages.py` describes them."""
    pieces: list[str | Image] = []
    for part in content:
        if isinstance(part, ImagePart):
            pieces.append(part.image)
        elif isinstance(part, TextPart) and pieces and isinstance(pieces[-1], str):
            pieces[-1] = joined(pieces[-1], part.text)
        elif isinstance(part, TextPart):
            pieces.append(part.text)
    return content_of_pieces(pieces)


def offered_tools(tools: list[Json], choice: str, allows_several_calls: bool) -> list[Json]:
    """Return the tools that the model is shown. Sampling is not constrained, so it cannot be limited to one call."""
    if tools and choice == "auto" and not allows_several_calls:
        cause = "the model cannot be held to one call. Leave out this, or disable_parallel_tool_use"
        raise FieldError("parallel_tool_calls", cause)
    return tools if choice == "auto" else []


def tool_call(call_id: str, name: str, arguments: Json | str) -> Json:
    """Return a tool call as chat templates take it. Arguments that are the JSON text of an object are parsed."""
    if isinstance(arguments, str):
        try:
            parsed = json.loads(arguments or "{}")
        except (ValueError, RecursionError):
            parsed = None
        arguments = parsed if isinstance(parsed, dict) else arguments
    return {"type": "function", "id": call_id, "function": {"name": name, "arguments": arguments}}


def _with_tool_names(messages: list[Json]) -> list[Json]:
    """Add the tool's name to each tool result. Some templates print it, and the protocols give only the call's id."""
    names: dict[str, str] = {}
    for message in messages:
        names |= {call["id"]: call["function"]["name"] for call in message.get("tool_calls", ())}
        if message.get("tool_call_id") in names:
            message.setdefault("name", names[message["tool_call_id"]])
    return messages

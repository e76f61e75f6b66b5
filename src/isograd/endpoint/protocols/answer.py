"""Hold a reply on its way to a client, and write the parts of a response that the protocols have in common."""

import json
import time
import uuid
from dataclasses import dataclass, field
from typing import Any

from isograd.endpoint.conversation import Reply
from isograd.endpoint.protocols.request import ChatRequest, Json


@dataclass(frozen=True)
class Answer:
    """Holds a reply with its id and time. A retried request gets the same answer, and so an identical response."""

    reply: Reply
    tokenizer: Any
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    created: int = field(default_factory=lambda: int(time.time()))

    @property
    def text(self) -> str:
        """Return the reply's text, without the reasoning and the tool calls."""
        return self.reply.message.get("content") or ""

    @property
    def reasoning(self) -> str:
        """Return the reply's reasoning, which is empty if there is none."""
        return self.reply.message.get("reasoning_content") or ""

    @property
    def tool_calls(self) -> list[Json]:
        """Return the tool calls in transformers' format, with the arguments as an object."""
        return self.reply.message.get("tool_calls") or []

    @property
    def prompt_ids(self) -> list[int]:
        """Return the token ids that the model was given."""
        return self.reply.prompt_ids

    @property
    def token_ids(self) -> list[int]:
        """Return the token ids that the model sampled, including the stop token."""
        return self.reply.call.sample.tokens

    @property
    def reasoning_tokens(self) -> int:
        """Return how many of the reply's tokens are reasoning, not counting the markers around it."""
        return min(len(self.tokenizer.encode(self.reasoning, add_special_tokens=False)), len(self.token_ids))

    def logprobs(self, request: ChatRequest) -> list[Json]:
        """Return the log-probability of each sampled token, in OpenAI's format."""
        entries = []
        for token, logprob in zip(self.token_ids, self.reply.call.sample.logprobs, strict=True):
            text = self.tokenizer.decode([token])
            spelling = f"token_id:{token}" if request.tokens_as_ids else text
            entries.append({"token": spelling, "logprob": logprob, "bytes": list(text.encode()), "top_logprobs": []})
        return entries

    def token_fields(self, request: ChatRequest) -> Json:
        """Return whichever of vLLM's fields `prompt_token_ids`, `token_ids` and `logprobs` the request asks for."""
        fields: Json = {}
        if request.token_ids:
            fields |= {"prompt_token_ids": self.prompt_ids, "token_ids": self.token_ids}
        if request.logprobs:
            fields["logprobs"] = {"content": self.logprobs(request)}
        return fields


def arguments_text(call: Json) -> str:
    """Return a tool call's arguments as JSON text."""
    return json.dumps(call["function"]["arguments"], ensure_ascii=False)


def server_sent_event(data: Json) -> str:
    """Format one event of a stream. The JSON is ASCII, so nothing in a reply can be taken for the end of a line."""
    name = f"event: {data['type']}\n" if "type" in data else ""
    return f"{name}data: {json.dumps(data)}\n\n"

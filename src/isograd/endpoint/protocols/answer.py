"""A reply on its way to a client, and the parts of a response that the protocols spell alike."""

import json
import time
import uuid
from dataclasses import dataclass, field
from typing import Any

from isograd.endpoint.conversation import Reply
from isograd.endpoint.protocols.request import ChatRequest, Json


@dataclass(frozen=True)
class Answer:
    """A request that is resent gets the same one, so the response is the same to the byte."""

    reply: Reply
    tokenizer: Any
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    created: int = field(default_factory=lambda: int(time.time()))

    @property
    def text(self) -> str:
        """Without the reasoning and the tool calls."""
        return self.reply.message.get("content") or ""

    @property
    def reasoning(self) -> str:
        """Empty if there is none."""
        return self.reply.message.get("reasoning_content") or ""

    @property
    def tool_calls(self) -> list[Json]:
        """In transformers' form, with the arguments as an object."""
        return self.reply.message.get("tool_calls") or []

    @property
    def prompt_ids(self) -> list[int]:
        """The ids that the model was given."""
        return self.reply.call.prompt_ids

    @property
    def token_ids(self) -> list[int]:
        """The ids that it sampled, with the one that stopped it."""
        return self.reply.call.sample.tokens

    @property
    def reasoning_tokens(self) -> int:
        """How many tokens spell the reasoning, without its markers. They are part of the reply's, for its usage."""
        return min(len(self.tokenizer.encode(self.reasoning, add_special_tokens=False)), len(self.token_ids))

    def logprobs(self, request: ChatRequest) -> list[Json]:
        """One entry for each of `token_ids`, as OpenAI spells it."""
        entries = []
        for token, logprob in zip(self.token_ids, self.reply.call.sample.logprobs, strict=True):
            text = self.tokenizer.decode([token])
            spelling = f"token_id:{token}" if request.tokens_as_ids else text
            entries.append({"token": spelling, "logprob": logprob, "bytes": list(text.encode()), "top_logprobs": []})
        return entries

    def token_fields(self, request: ChatRequest) -> Json:
        """Those of `prompt_token_ids`, `token_ids` and `logprobs` that the request asks for, under vLLM's names."""
        fields: Json = {}
        if request.token_ids:
            fields |= {"prompt_token_ids": self.prompt_ids, "token_ids": self.token_ids}
        if request.logprobs:
            fields["logprobs"] = {"content": self.logprobs(request)}
        return fields


def arguments_text(call: Json) -> str:
    """A tool call's arguments, as JSON."""
    return json.dumps(call["function"]["arguments"], ensure_ascii=False)


def server_sent_event(data: Json) -> str:
    """Named by its type, if it has one. The JSON is ASCII, so nothing in a reply can pass for the end of a line."""
    name = f"event: {data['type']}\n" if "type" in data else ""
    return f"{name}data: {json.dumps(data)}\n\n"

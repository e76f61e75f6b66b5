"""Serve OpenAI's protocol for plain text: POST /v1/completions. With `echo`, it also scores the prompt."""

import time
import uuid
from collections.abc import Sequence
from itertools import accumulate
from typing import Annotated, Any, NamedTuple

from pydantic import Field, NonNegativeInt, PlainValidator

from isograd.core.errors import require
from isograd.endpoint.protocols import request as common
from isograd.endpoint.protocols.request import Json
from isograd.endpoint.protocols.validation import only
from isograd.sampling.settings import Sample, Sampling

_MAX_PROMPTS, _MAX_TOP_LOGPROBS = 256, 20


def _prompts(sent: Any) -> list[str | list[int]]:
    def is_one(prompt: Any) -> bool:
        return isinstance(prompt, str) or (isinstance(prompt, list) and all(type(token) is int for token in prompt))

    prompts = [sent] if is_one(sent) else sent
    require(isinstance(prompts, list) and all(map(is_one, prompts)), "it must be a text, token ids, or a list of those")
    require(len(prompts) <= _MAX_PROMPTS, f"a request may have up to {_MAX_PROMPTS} prompts")
    return prompts


class CompletionRequest(common.CommonBody):
    """Holds a request for a completion of each of its prompts."""

    prompt: Annotated[list[str | list[int]], PlainValidator(_prompts)]
    max_tokens: NonNegativeInt = 16
    stop: common.StopStrings = ()
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=_MAX_TOP_LOGPROBS)  # type: ignore[assignment]
    best_of: Annotated[Any, only(1)] = None
    return_token_ids: Annotated[Any, only(False)] = None

    @property
    def settings(self) -> Sampling:
        """Return how to sample. For a request that only scores, one token is drawn and then dropped."""
        return self.as_request([], [], max(self.max_tokens, 1), self.stop, False).settings(Sampling())


class Completion(NamedTuple):
    """Holds a prompt and its reply.

    ranked: if log-probabilities were asked for, an entry for each token of both but the first. It maps that token, and
        the likeliest ones in its place, to their log-probabilities under the model's own softmax.
    """

    prompt: list[int]
    sample: Sample
    ranked: Sequence[dict[int, float]]


def response(request: CompletionRequest, completions: Sequence[Completion], tokenizer: Any) -> Json:
    """Return the body of the response."""
    asked = sum(len(completion.prompt) for completion in completions)
    written = sum(len(completion.sample.tokens[: request.max_tokens]) for completion in completions)
    return {
        "id": f"cmpl-{uuid.uuid4().hex}",
        "object": "text_completion",
        "created": int(time.time()),
        "model": request.model,
        "choices": [_choice(request, index, completion, tokenizer) for index, completion in enumerate(completions)],
        "usage": {"prompt_tokens": asked, "completion_tokens": written, "total_tokens": asked + written},
    }


def _choice(request: CompletionRequest, index: int, completion: Completion, tokenizer: Any) -> Json:
    prompt, reply = completion.prompt, completion.sample.tokens[: request.max_tokens]
    # The reply is decoded after its prompt, since alone it might lose its first space.
    text = tokenizer.decode(prompt + reply).removeprefix(tokenizer.decode(prompt))
    is_stopped = bool(reply) and completion.sample.stopped
    if ends := [text.index(string) for string in request.stop if string in text]:
        text = text[: min(ends)]
    elif is_stopped:
        text = text.removesuffix(tokenizer.decode(reply[-1:]))
    if request.echo:
        given = request.prompt[index]
        text = (given if isinstance(given, str) else tokenizer.decode(given)) + text
    logprobs = None
    if request.logprobs is not None:
        shown = slice(0 if request.echo else len(prompt), len(prompt) + len(reply))
        logprobs = _logprobs(request, (prompt + reply)[shown], [None, *completion.ranked][shown], tokenizer)
    return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": "stop" if is_stopped else "length"}


def _logprobs(
    request: CompletionRequest, ids: list[int], ranked: list[dict[int, float] | None], tokenizer: Any
) -> Json:
    def name(token: int) -> str:
        return f"token_id:{token}" if request.return_tokens_as_token_ids else tokenizer.decode([token])

    def by_name(logprobs: dict[int, float]) -> dict[str, float]:
        """Name the tokens. Of several with one text, the likeliest stays."""
        return {name(token): logprobs[token] for token in sorted(logprobs, key=logprobs.__getitem__)}

    tokens = list(map(name, ids))
    return {
        "tokens": tokens,
        "token_logprobs": [logprobs and logprobs[token] for token, logprobs in zip(ids, ranked, strict=True)],
        "top_logprobs": [logprobs and by_name(logprobs) for logprobs in ranked],
        "text_offset": list(accumulate(map(len, tokens), initial=0))[:-1],
    }

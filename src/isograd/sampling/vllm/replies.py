"""Read a sample from the events that vLLM has streamed, and check that all its parts fit together."""

import base64
import io
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from isograd.core.errors import located, require
from isograd.sampling.settings import Sample, Sampling
from isograd.sampling.vllm.connection import Json
from isograd.sequences.replay import Supports, with_last_token_unrouted


def read_sample(parts: list[Json], prompt_length: int, settings: Sampling, route_layers: Sequence[int]) -> Sample:
    """Join the parts of a reply. Any of them may hold no token, and then lacks the other fields too."""
    reason = parts[-1].get("finish_reason") if parts else None
    require(reason in ("stop", "length"), f"vLLM broke off a reply, with the reason {reason!r}: see its log")
    tokens = [token for part in parts for token in part.get("token_ids") or ()]
    logprobs = [entry["logprob"] for part in parts for entry in (part.get("logprobs") or {}).get("content") or ()]
    require(tokens and len(tokens) == len(logprobs), "vLLM did not return token ids with one log-probability each")
    require(
        reason == "stop" or len(tokens) == settings.max_new_tokens,
        f"vLLM cut a reply at {len(tokens)} tokens, where {settings.max_new_tokens} were asked for: start it with a "
        "larger --max-model-len",
    )
    sample = Sample(tokens, logprobs, reason == "stop")
    if settings.record_supports:
        sample = replace(sample, supports=_read_supports(parts, tokens))
    if route_layers:
        sample = replace(sample, routes=read_routes(parts, prompt_length + len(tokens), route_layers))
    return sample


def _read_supports(parts: list[Json], tokens: list[int]) -> Supports:
    supports = Supports.of([support for part in parts for support in part.get("sampling_mask") or ()])
    require(
        len(supports.sizes) and supports.sizes.all(),
        "with --top-k or --top-p, vLLM must say which tokens it kept: start it with --return-sampling-mask",
    )
    with located("vLLM's sampling mask is wrong"):
        supports.check(np.array(tokens))
    return supports


def read_routes(parts: list[Json], length: int, layers: Sequence[int]) -> np.ndarray:
    """Return the routes of a prompt and its reply, which have `length` tokens together, in the given layers."""
    encoded = [part["routed_experts"] for part in parts if part.get("routed_experts")]
    require(encoded, "vLLM did not say which experts it chose: start it with --enable-return-routed-experts")
    routes = np.concatenate([np.load(io.BytesIO(base64.b64decode(text)), allow_pickle=False) for text in encoded])
    has_only_these_layers = routes.ndim == 3 and routes.shape[1] == len(layers)
    has_all_layers = routes.ndim == 3 and routes.shape[1] > max(layers)
    require(
        (has_only_these_layers or has_all_layers) and len(routes) == length - 1,
        f"vLLM returned routes of shape {routes.shape} for {length} tokens. Add --no-replay-routes",
    )
    return with_last_token_unrouted(routes if has_only_these_layers else routes[:, list(layers)])

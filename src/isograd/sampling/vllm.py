"""A client for vLLM's HTTP server: token ids in, token ids and their log-probabilities out."""

import json
import os
import time
import urllib.error
import urllib.request
import uuid
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException
from pathlib import Path
from typing import Any

import numpy as np

from isograd.core.errors import InputError, require
from isograd.sampling.settings import Sample, Sampling

_TRIES = 4
_AT_ONCE = 256
# In nats, on average over the probe. bfloat16 kernels differ from the trainer's by a few hundredths.
_ANOTHER_MODEL = 0.25
# If the trainer's probe has moved by this much and the server's not at all, its weights are old.
_MOVED = 0.01
_SWITCHES = (
    "Start vLLM with VLLM_SERVER_DEV_MODE=1, and for LoRA with VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 and --enable-lora"
)


class VLLMSampler:
    def __init__(self, url: str, timeout: float) -> None:
        self._url, self._timeout = url.rstrip("/").removesuffix("/v1"), timeout
        self._adapter_name = f"isograd-{uuid.uuid4().hex[:8]}"
        self._model: str | None = None
        self._last: tuple[np.ndarray, np.ndarray] | None = None  # the probe, here and there, when it last changed there

    def _call(self, route: str, body: dict[str, Any] | None = None) -> bytes:
        """Every call here can safely be repeated."""
        headers = {"Content-Type": "application/json"}
        if key := os.environ.get("VLLM_API_KEY"):
            headers["Authorization"] = f"Bearer {key}"
        request = urllib.request.Request(
            self._url + route, None if body is None else json.dumps(body).encode(), headers
        )
        for attempt in range(_TRIES):
            time.sleep((2**attempt - 1) / 4)
            try:
                with urllib.request.urlopen(request, timeout=self._timeout) as response:
                    return response.read()
            except urllib.error.HTTPError as error:
                cause = f"{error.code} {error.read()[:300].decode(errors='replace')}"
                if error.code < 500 and error.code != 429:
                    raise InputError(
                        f"vLLM at {self._url} refuses {route}: {cause}. {_SWITCHES * (error.code == 404)}"
                    ) from None
            except (OSError, HTTPException) as error:
                cause = str(getattr(error, "reason", error))
        raise InputError(
            f"vLLM at {self._url} failed {route} {_TRIES} times ({cause}). Check --sampler-url and --sampler-timeout"
        )

    def reload(self, folder: Path, lora: bool) -> None:
        if lora:
            self._model = self._adapter_name
            self._call(
                "/v1/load_lora_adapter", {"lora_name": self._model, "lora_path": str(folder), "load_inplace": True}
            )
        else:
            self._model = self._model or json.loads(self._call("/v1/models"))["data"][0]["id"]
            self._call("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}})
        self._call("/reset_prefix_cache", {})  # it holds keys and values of the old weights

    def _complete(self, prompt: Sequence[int], **options: Any) -> dict[str, Any]:
        body = {"model": self._model, "prompt": list(prompt), "return_token_ids": True, "logprobs": 0} | options
        # A model's generation_config.json would otherwise supply these.
        body = {"temperature": 1.0, "top_k": -1, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0} | body
        return json.loads(self._call("/v1/completions", body))["choices"][0]

    def verify(self, probe: list[int], expected: np.ndarray) -> None:
        """Check that the server holds the trainer's weights, and reports the distribution that it draws from."""
        choice = self._complete(probe, max_tokens=1, top_k=1, prompt_logprobs=0)
        processed = abs(choice["logprobs"]["token_logprobs"][0]) < 1e-6  # the only candidate has probability 1
        require(processed, "vLLM reports raw log-probabilities: start it with --logprobs-mode processed_logprobs")
        seen = np.array(
            [
                place[str(token)]["logprob"]
                for token, place in zip(probe[1:], choice["prompt_logprobs"][1:], strict=True)
            ]
        )
        gap = np.abs(seen - expected).mean()
        require(
            gap < _ANOTHER_MODEL,
            f"vLLM does not hold the trainer's weights: their log-probabilities differ by {gap:.2f}",
        )
        if self._last is None or not np.array_equal(seen, self._last[1]):
            self._last = expected, seen
        moved = np.abs(expected - self._last[0]).mean()
        require(
            moved < _MOVED,
            f"vLLM still holds old weights: the trainer's log-probabilities have moved by {moved:.3f}, and its own not "
            "at all",
        )

    def sample(
        self, prompts: Sequence[list[int]], seeds: Sequence[tuple[int, ...]], settings: Sequence[Sampling]
    ) -> list[Sample]:
        pool = ThreadPoolExecutor(_AT_ONCE)
        try:
            return list(pool.map(self._one, prompts, seeds, settings))
        finally:
            pool.shutdown(cancel_futures=True)

    def _one(self, prompt: list[int], seed: tuple[int, ...], settings: Sampling) -> Sample:
        choice = self._complete(
            prompt,
            max_tokens=settings.max_new_tokens,
            temperature=settings.temperature,
            top_k=settings.top_k or -1,
            top_p=settings.top_p,
            seed=int(np.random.default_rng(seed).integers(2**63)),
            stop=list(settings.stop_strings),
            stop_token_ids=list(settings.stop_tokens or ()),
            include_stop_str_in_output=True,
        )
        tokens, logprobs = choice.get("token_ids"), choice["logprobs"]["token_logprobs"]
        require(tokens and len(tokens) == len(logprobs), "vLLM did not return token ids with one log-probability each")
        require(choice["finish_reason"] in ("stop", "length"), f"vLLM ended a reply with {choice['finish_reason']!r}")
        return Sample(choice["token_ids"], logprobs, choice["finish_reason"] == "stop")

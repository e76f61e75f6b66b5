"""Sample from a vLLM server by token ids, and make sure that it holds the trainer's weights."""

import math
import uuid
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from typing_extensions import override

from isograd.core.errors import notify, require
from isograd.sampling.generator import Generator
from isograd.sampling.request import Seed
from isograd.sampling.settings import Sample, Sampling
from isograd.sampling.vllm.connection import Connection, HTTPError, Json
from isograd.sampling.vllm.limits import AdapterShape, Limits

# The mean gap over the probe's tokens, in nats. bfloat16 kernels differ from the trainer's by a few hundredths.
_MAX_GAP = 0.25
# If the trainer's log-probabilities have moved by this much and the server's not at all, its weights are old.
_MAX_UNSEEN_CHANGE = 0.01
_TOKENS_PER_EVENT = 8  # streaming an event for each token would keep both sides busy with JSON
_LABEL_PREFIX = "isograd-"
_UNLABELLED = "this vLLM does not say which weights wrote a reply: let no other run use it, or upgrade it"
# If a request left one of these out, the server would fill it in from generation_config.json or from its own flags.
_NEUTRAL_SETTINGS = {
    "temperature": 1.0,
    "top_k": -1,
    "top_p": 1.0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "watermarking": False,
    # Stop strings are sought in the text as the tokenizer decodes it, special tokens included.
    "skip_special_tokens": False,
    "spaces_between_special_tokens": False,
}


class _ProbeLogprobs(NamedTuple):
    trainer: np.ndarray
    server: np.ndarray


class VLLMSampler(Generator):
    """Samples from a vLLM server that can read the trainer's files. `Connection` explains `timeout`.

    Each reload gets a random label, which salts the server's prefix cache. So a request never reuses keys and values
    that other weights computed, whether in this run, an earlier attempt or another run. A server has only one set of
    full weights, so in full training the label is also set as its weight version, which it reports for every token.
    """

    def __init__(self, url: str, timeout: float) -> None:
        self._connection = Connection(url, timeout)
        self._limits = Limits()
        self._adapter_name = _new_label()
        self._model_name: str | None = None  # None selects the server's default model
        self._cache_salt = _new_label()
        self._weight_version: str | None = None  # every reply must carry it, if the server reports versions
        self._at_last_change: _ProbeLogprobs | None = None  # from when the server's log-probabilities last changed

    @property
    def dtype(self) -> torch.dtype | None:
        """Return the dtype in which the server holds its weights, if `check` has found it out."""
        return self._limits.dtype

    def check(self, settings: Sampling, longest_sequence: int, lora_rank: int = 0) -> None:
        """Raise an error if the server's flags do not suit the run. This changes nothing on the server."""
        models = self._connection.call("/v1/models").get("data", [])
        require(models, f"{self._connection.url} lists no model, so it is not a vLLM server: check --sampler-url")
        self._model_name = models[0]["id"]
        info = self._server_info()
        self._limits = Limits(models[0].get("max_model_len"), info.get("vllm_config", {}), info.get("vllm_env", {}))
        self._weight_version = self._call_if_present("/weight_info").get("weight_version")

        problems = list(self._limits.sampling_problems(settings, longest_sequence))
        if lora_rank:
            problems += self._adapter_problems(AdapterShape(lora_rank))
        self._require_no_problems(problems)

    def _server_info(self) -> Json:
        with suppress(HTTPError):
            info = self._connection.call("/server_info?config_format=json")
            if isinstance(info.get("vllm_config"), dict):
                return info
        notify(
            "vLLM does not say how it was started, so a missing flag will show only at the first rollout, if at all. "
            "Start it with VLLM_SERVER_DEV_MODE=1"
        )
        return {}

    def reload(self, folder: Path, lora: bool) -> None:
        """Make the server load the weights, or the LoRA adapter, in `folder`. No `generate` may be under way."""
        self._cache_salt = _new_label()
        if lora:
            self._load_adapter(folder)
        else:
            self._load_weights(folder, label=self._cache_salt)

    def _load_adapter(self, folder: Path) -> None:
        adapter = AdapterShape.read(folder)
        self._require_no_problems(self._adapter_problems(adapter))
        self._model_name = self._adapter_name
        request = {"lora_name": self._model_name, "lora_path": str(folder), "load_inplace": True}
        # PEFT stores the adapters of all a layer's experts as one tensor.
        self._connection.call("/v1/load_lora_adapter", request | {"is_3d_lora_weight": "experts" in adapter.modules})

    def _adapter_problems(self, adapter: AdapterShape) -> list[str]:
        problems = list(self._limits.adapter_problems(adapter))
        if (self._weight_version or "").startswith(_LABEL_PREFIX):
            problems.append("a run of full training has replaced the weights that the adapter belongs on: restart it")
        return problems

    def _load_weights(self, folder: Path, label: str) -> None:
        """Set the label and then load the weights, so that another run notices before any weight changes under it."""
        self._weight_version = self._set_weight_version(label)
        if self._weight_version is None:
            notify(_UNLABELLED)
        self._connection.call("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}})
        if self._weight_version:
            found = self._connection.call("/weight_info").get("weight_version")
            if found != label:
                # Another run reloaded at the same time. Our weights may have come last, so its label is void too.
                self._set_weight_version(_new_label())
            self._require_own_weights([found])

    def _set_weight_version(self, label: str) -> str | None:
        return self._call_if_present("/update_weight_version", {"new_version": label}).get("new_version")

    def verify(self, probe: list[int], expected: np.ndarray) -> None:
        """Check that the server holds the trainer's weights, and that it reports the distribution that it draws from.

        expected: the trainer's log-probability of each token of `probe` after the first.
        """
        request = self._request(probe, max_tokens=1, top_k=1, prompt_logprobs=0)
        (choice,) = self._connection.call("/v1/completions", request)["choices"]
        self._check_weight_versions(choice)
        # With top_k=1, the token is drawn from one candidate, or from several that tie. So if the server reports the
        # distribution that it draws from, the inverse of the token's probability is a whole number.
        logprob = choice["logprobs"]["token_logprobs"][0]
        candidates = math.exp(min(-logprob, 20))
        is_processed = candidates > 0.5 and abs(candidates - round(candidates)) < 1e-5
        require(is_processed, "vLLM reports raw log-probabilities: start it with --logprobs-mode processed_logprobs")

        per_position = zip(probe[1:], choice["prompt_logprobs"][1:], strict=True)
        reported = np.array([logprobs[str(token)]["logprob"] for token, logprobs in per_position])
        gap = np.abs(reported - expected).mean()
        require(
            gap < _MAX_GAP, f"vLLM does not hold the trainer's weights: their log-probabilities differ by {gap:.2f}"
        )

        if self._at_last_change is None or not np.array_equal(reported, self._at_last_change.server):
            self._at_last_change = _ProbeLogprobs(trainer=expected, server=reported)
        moved = np.abs(expected - self._at_last_change.trainer).mean()
        require(
            moved < _MAX_UNSEEN_CHANGE,
            f"vLLM still holds old weights: the trainer's log-probabilities have moved by {moved:.3f}, and its own not "
            "at all",
        )

    @override
    async def generate(self, prompt: Sequence[int], settings: Sampling, seed: Seed) -> Sample:
        request = self._request(
            prompt,
            max_tokens=settings.max_new_tokens,
            temperature=settings.temperature,
            top_k=settings.top_k or -1,
            top_p=settings.top_p,
            seed=int(np.random.default_rng(seed).integers(2**63)),
            stop=list(settings.stop_strings),
            stop_token_ids=list(settings.stop_tokens or ()),
            ignore_eos=settings.stop_tokens is not None,  # or vLLM adds the stop tokens of generation_config.json
            include_stop_str_in_output=True,
            stream=True,
            stream_interval=_TOKENS_PER_EVENT,
        )
        events = await self._connection.stream("/v1/completions", request)
        return self._read_sample(events, settings)

    def _request(self, prompt: Sequence[int], **options: Any) -> Json:
        weights = {"model": self._model_name, "cache_salt": self._cache_salt, "return_weight_versions": True}
        return _NEUTRAL_SETTINGS | weights | {"prompt": list(prompt), "return_token_ids": True, "logprobs": 0} | options

    def _read_sample(self, events: list[Json], settings: Sampling) -> Sample:
        parts = [choice for event in events for choice in event.get("choices", ())]
        reason = parts[-1].get("finish_reason") if parts else None
        require(reason in ("stop", "length"), f"vLLM broke off a reply, with the reason {reason!r}: see its log")
        self._check_weight_versions(parts[-1])
        tokens = [token for part in parts for token in part.get("token_ids") or ()]
        logprobs = [logprob for part in parts for logprob in part["logprobs"]["token_logprobs"]]
        require(tokens and len(tokens) == len(logprobs), "vLLM did not return token ids with one log-probability each")
        require(
            reason == "stop" or len(tokens) == settings.max_new_tokens,
            f"vLLM cut a reply at {len(tokens)} tokens, where {settings.max_new_tokens} were asked for: start it with "
            "--generation-config vllm, and without max_new_tokens in --override-generation-config",
        )
        return Sample(tokens, logprobs, reason == "stop")

    def _check_weight_versions(self, last_choice: Json) -> None:
        if self._weight_version is None:
            return
        spans = last_choice.get("weight_versions")
        if spans:
            self._require_own_weights(span["version"] for span in spans)
        else:
            notify(_UNLABELLED)

    def _require_own_weights(self, versions: Iterable[str | None]) -> None:
        require(
            all(version == self._weight_version for version in versions),
            f"the weights of vLLM at {self._connection.url} have changed under this run: another run has loaded its "
            "own, or it was restarted. Full training needs a server to itself. Continue with --resume",
        )

    def _require_no_problems(self, problems: list[str]) -> None:
        lines = "".join(f"\n  - {problem}" for problem in problems)
        require(not problems, f"vLLM at {self._connection.url} does not suit this run:{lines}")

    def _call_if_present(self, route: str, body: Json | None = None) -> Json:
        """Call a route, or return {} if it is missing, as in an old vLLM or one without its development routes."""
        try:
            return self._connection.call(route, body)
        except HTTPError as error:
            if error.status != 404:
                raise
            return {}


def _new_label() -> str:
    """Return a unique label. It does not come from a seeded generator, so two runs never share one."""
    return f"{_LABEL_PREFIX}{uuid.uuid4().hex}"

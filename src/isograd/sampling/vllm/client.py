"""Sample from a vLLM server by token ids, and make sure that it holds the trainer's weights."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from typing_extensions import override

from isograd.core.errors import InputError, notify, require
from isograd.images.image import Image
from isograd.images.processor import ImageProcessor
from isograd.sampling.generator import Generator
from isograd.sampling.request import Seed
from isograd.sampling.settings import Sample, Sampling
from isograd.sampling.vllm.connection import GENERATE, Connection, HTTPError, Json, ServerLostError
from isograd.sampling.vllm.limits import AdapterShape, Limits, Needs
from isograd.sampling.vllm.prompts import ImagePrompt
from isograd.sampling.vllm.publisher import LABEL_PREFIX, PublishedWeights, new_label
from isograd.sampling.vllm.replies import read_routes, read_sample
from isograd.sampling.vllm.transfer import WeightTransfer

# The mean gap over the probe's tokens, in nats. bfloat16 kernels differ from the trainer's by a few hundredths.
_MAX_GAP = 0.25
# If the trainer's log-probabilities have moved by this much and the server's not at all, its weights are old.
_MAX_UNSEEN_CHANGE = 0.01
_TOKENS_PER_EVENT = 8  # streaming an event for each token would keep both sides busy with JSON
_LOWEST_BIAS = -100  # that vLLM accepts for a logit
_MAX_ABORTS = 10  # of one request
_LOADING = "-loading"  # ends the label of weights that a server does not hold yet
_UNLABELLED = "this vLLM does not say which weights wrote a reply: let no other run use it, or upgrade it"
# Every request states these, so that no default of the server can reach a sample.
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


class VLLMClient(Generator):
    """Samples from one vLLM server. Each host of a run has such a client, and one of them loads the server.

    After each load, requests have a new random salt for the server's prefix cache. So none reuses keys and values
    that other weights computed, whether in this run, an earlier attempt or another run. A server has only one set of
    full weights, so in full training their label is set as its weight version, which it reports for every token.

    limits: what the server said of its flags at the last `check`.
    probe_routes: the experts that it chose for the probe at the last `load`, if samples carry routes.
    """

    def __init__(self, connection: Connection, image_processor: Callable[[], ImageProcessor] | None = None) -> None:
        self.connection, self._image_processor = connection, image_processor
        self.limits = Limits()
        self.probe_routes: np.ndarray | None = None
        self._needs: Needs | None = None
        self.transfer = WeightTransfer(connection)
        self._model_name: str | None = None  # None selects the server's default model
        self._route_layers: Sequence[int] = ()
        self._labels: set[str] = set()  # of all this run's weights so far
        self._salt = new_label()
        self._weight_version: str | None = None  # every reply must carry it, if the server reports versions
        self._at_last_change: _ProbeLogprobs | None = None  # from when the server's log-probabilities last changed

    async def check(self, needs: Needs) -> None:
        """Raise an error if the server's flags do not suit the run. This changes nothing on the server."""
        models = (await self.connection.call("/v1/models")).get("data", [])
        require(models, f"{self.connection.url} lists no model, so it is not a vLLM server: check --sampler-url")
        info = await self._server_info()
        self.limits = Limits(models[0].get("max_model_len"), info.get("vllm_config", {}), info.get("vllm_env", {}))
        self._weight_version = (await self._call_if_present("/weight_info")).get("weight_version")

        self._needs = needs
        problems = list(self.limits.sampling_problems(needs))
        if needs.lora_rank and (self.limits.serves_adapters or not self.limits.takes_transfers):
            problems += self._adapter_problems(AdapterShape(needs.lora_rank))
        self._require_no_problems(problems)

    async def _server_info(self) -> Json:
        fix = "Start it with VLLM_SERVER_DEV_MODE=1"
        try:
            info = await self._call_if_present("/server_info?config_format=json")
        except HTTPError as error:
            info = {}
            fix = f"Its /server_info fails with status {error.status}, as it does in an environment without pip"
        if isinstance(info.get("vllm_config"), dict):
            return info
        notify(f"vLLM does not say how it was started, so a missing flag will show only at the first rollout. {fix}")
        return {}

    async def start_transfer(self, weights: PublishedWeights, device: torch.device) -> None:
        """Begin to send these weights through `transfer`. `load` then completes that."""
        if (await self._call_if_present("/weight_info")).get("weight_version") not in self._labels:
            self.transfer.close()  # it has been restarted, and has left any group
        await self._announce(weights.label)
        await self.transfer.start(device)

    async def load(self, weights: PublishedWeights) -> None:
        """Make the server load these weights, and verify that it holds them."""
        if weights.folder and weights.adapter_name:
            await self._load_adapter(weights.folder, weights.adapter_name)
        else:
            await self._load_weights(weights)
        await self.join(weights)

    async def join(self, weights: PublishedWeights) -> None:
        """Sample from these weights, which the server has loaded, after verifying that it holds them."""
        self._labels |= {weights.label, weights.label + _LOADING}
        self._salt, self._route_layers, self._model_name = new_label(), weights.route_layers, weights.adapter_name
        if self._weight_version is not None and not weights.adapter_name:
            self._weight_version = weights.label
        await self._verify(weights)

    async def rejoin(self, weights: PublishedWeights) -> None:
        """Sample from a server that was lost and has been checked again. Another host may have loaded it by now."""
        if self._weight_version == weights.label + _LOADING and weights.folder:
            raise ServerLostError(f"vLLM at {self.connection.url} has not finished loading this run's weights")
        await (self.join if self._weight_version == weights.label else self.load)(weights)

    async def unload(self) -> None:
        """Make the server drop this run's adapter, if it has loaded one."""
        name, self._model_name = self._model_name, None
        if name:
            await self._call_if_present("/v1/unload_lora_adapter", {"lora_name": name})

    async def _load_adapter(self, folder: Path, name: str) -> None:
        adapter = AdapterShape.read(folder)
        self._require_no_problems(self._adapter_problems(adapter))
        self._model_name = name
        request = {"lora_name": name, "lora_path": str(folder), "load_inplace": True}
        request["is_3d_lora_weight"] = "experts" in adapter.modules  # PEFT stores all a layer's experts as one tensor
        await self.connection.call("/v1/load_lora_adapter", request)

    def _adapter_problems(self, adapter: AdapterShape) -> list[str]:
        problems = list(self.limits.adapter_problems(adapter))
        if (self._weight_version or "").startswith(LABEL_PREFIX):
            problems.append("a run of full training has replaced the weights that the adapter belongs on: restart it")
        return problems

    async def _announce(self, label: str) -> None:
        """Change the label before the weights, so that another run notices before any weight changes under it."""
        self._labels |= {label, label + _LOADING}
        self._weight_version = await self._set_weight_version(label + _LOADING)
        if self._weight_version is None:
            notify(_UNLABELLED)

    async def _load_weights(self, weights: PublishedWeights) -> None:
        if weights.folder:
            await self._announce(weights.label)
            reload = {"method": "reload_weights", "kwargs": {"weights_path": str(weights.folder)}}
            await self.connection.call("/collective_rpc", reload)
        else:
            require(
                self.transfer.is_under_way,
                f"vLLM at {self.connection.url} has lost this run's weights, which are sent only between rollouts",
            )
            await self.transfer.finish()
        if self._image_processor:  # the tower may have changed
            await self._call_if_present("/reset_encoder_cache", {})
        if self._weight_version:
            found = (await self.connection.call("/weight_info")).get("weight_version")
            if self._is_another_runs(found):
                # That run reloaded at the same time. Our weights may have come last, so its label is void too.
                await self._set_weight_version(new_label())
            if found != weights.label:  # or another host has loaded the same weights meanwhile
                self._require_version(weights.label + _LOADING, [found])
            await self._set_weight_version(weights.label)

    async def _set_weight_version(self, label: str) -> str | None:
        return (await self._call_if_present("/update_weight_version", {"new_version": label})).get("new_version")

    async def _verify(self, weights: PublishedWeights) -> None:
        """Check that the server holds the trainer's weights, and reports the distribution that it draws from."""
        probe, expected = weights.probe, weights.logprobs
        events, (choice,) = await self._generate(
            probe, weights.probe_images, stream=False, max_tokens=1, top_k=1, prompt_logprobs=0
        )
        self.limits = replace(self.limits, has_sent_support=bool(choice.get("sampling_mask")))
        if self._needs:
            self._require_no_problems(list(self.limits.sampling_problems(self._needs)))
        # With top_k=1, the token is drawn from one candidate, or from several that tie. So if the server reports the
        # distribution that it draws from, the inverse of the token's probability is a whole number.
        logprob = choice["logprobs"]["content"][0]["logprob"]
        candidates = math.exp(min(-logprob, 20))
        is_processed = candidates > 0.5 and abs(candidates - round(candidates)) < 1e-5
        require(is_processed, "vLLM reports raw log-probabilities: start it with --logprobs-mode processed_logprobs")

        per_position = zip(probe[-len(expected) :], events[0]["prompt_logprobs"][-len(expected) :], strict=True)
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
        if self._route_layers:
            self.probe_routes = read_routes([choice], len(probe) + 1, self._route_layers)[:-1]

    @override
    async def generate(
        self, prompt: Sequence[int], settings: Sampling, seed: Seed, images: Sequence[Image] = ()
    ) -> Sample:
        temperature, top_k = settings.temperature, settings.top_k or -1
        if temperature == 0 and self.limits.returns_supports:  # such a server refuses a greedy request
            temperature, top_k = 1.0, 1
        _, parts = await self._generate(
            prompt,
            images,
            stream=True,
            stream_interval=_TOKENS_PER_EVENT,
            max_tokens=settings.max_new_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=settings.top_p,
            seed=int(np.random.default_rng(seed).integers(2**63)),
            stop=list(settings.stop_strings),
            stop_token_ids=list(settings.stop_tokens or ()),
            ignore_eos=settings.stop_tokens is not None,  # or vLLM adds the stop tokens of generation_config.json
            include_stop_str_in_output=True,
            **({"logit_bias": dict.fromkeys(settings.excluded, _LOWEST_BIAS)} if settings.excluded else {}),
        )
        sample = read_sample(parts, len(prompt), settings, self._route_layers)
        return replace(sample, images={image.key: image for image in images}, excluded=settings.excluded)

    async def _generate(
        self, prompt: Sequence[int], images: Sequence[Image], stream: bool, **settings: Any
    ) -> tuple[list[Json], list[Json]]:
        """Return the events of a reply and the parts in them. If someone else aborts the request, it is sent again."""
        request: Json = {
            "token_ids": list(prompt),
            "model": self._model_name,
            "cache_salt": self._salt,
            "stream": stream,
        }
        with_images = ImagePrompt(prompt, images, self._image_processor()) if images and self._image_processor else None
        request |= with_images.request() if with_images else {}
        request["sampling_params"] = _NEUTRAL_SETTINGS | {"logprobs": 0} | settings
        version = self._weight_version  # a restarted server may be loaded again while this request is open
        for _ in range(_MAX_ABORTS):
            events = await self.connection.stream(GENERATE, request)
            parts = [choice for event in events for choice in event.get("choices", ())]
            if not parts or not parts[-1].get("finish_reason"):
                raise ServerLostError(f"vLLM at {self.connection.url} broke off a reply: see its log")
            if parts[-1]["finish_reason"] != "abort":
                break
        else:
            raise InputError(f"vLLM at {self.connection.url} has aborted a request {_MAX_ABORTS} times: see its log")

        if with_images:
            with_images.check(events)
        spans = [span for part in parts for span in part.get("weight_versions") or ()]
        if version is not None and spans:
            self._require_version(version, [span["version"] for span in spans])
        elif version is not None:
            notify(_UNLABELLED)
        return events, parts

    def _require_version(self, expected: str, found: list[str | None]) -> None:
        url = self.connection.url
        require(
            not any(version != expected and self._is_another_runs(version) for version in found),
            f"the weights of vLLM at {url} have changed under this run, because another run has loaded its own. Full "
            "training needs a server to itself. Continue with --resume",
        )
        if any(version != expected for version in found):
            raise ServerLostError(f"vLLM at {url} has lost this run's weights, as it does in a restart")

    def _is_another_runs(self, version: str | None) -> bool:
        return version is not None and version.startswith(LABEL_PREFIX) and version not in self._labels

    def _require_no_problems(self, problems: list[str]) -> None:
        lines = "".join(f"\n  - {problem}" for problem in problems)
        require(not problems, f"vLLM at {self.connection.url} does not suit this run:{lines}")

    async def _call_if_present(self, route: str, body: Json | None = None) -> Json:
        """Call a route, or return {} if it is missing, as in a vLLM without its development routes."""
        try:
            return await self.connection.call(route, body)
        except HTTPError as error:
            if error.status != 404:
                raise
            return {}

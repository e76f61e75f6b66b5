"""Answer the model calls of a rollout with vLLM: the servers of --sampler-url, or the one of --start-vllm."""

import json
import time
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future, wait
from contextlib import nullcontext
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from typing_extensions import override

from isograd.config.options.online import SamplingConfig
from isograd.core.errors import located, require
from isograd.core.ranks import Ranks
from isograd.data.tokenize.encoder import Encoder
from isograd.engine.by_layer import published_layers
from isograd.engine.memory.footprint import Workload
from isograd.engine.memory.retry import release_memory
from isograd.engine.policy import Policy
from isograd.engine.weights import copied_in
from isograd.images.image import Image
from isograd.models.language_model import LanguageModel
from isograd.parallel.together import failing_together
from isograd.rollout.episode import Episode
from isograd.rollout.replay import should_replay_routes
from isograd.rollout.runner import EpisodeRunner, EpisodeSpec
from isograd.rollout.samplers import TICK_SECONDS, Rollout, RolloutSampler, share_of_groups
from isograd.rollout.source import PolicyVersion
from isograd.runs.layout import VLLM_LOG
from isograd.runtime.event_loop import run_async
from isograd.runtime.signals import StopRequest
from isograd.sampling.settings import Sampling
from isograd.sampling.vllm import launch, nccl
from isograd.sampling.vllm.client import VLLMClient
from isograd.sampling.vllm.connection import Connection
from isograd.sampling.vllm.limits import AdapterShape, Needs
from isograd.sampling.vllm.pool import ServerPool
from isograd.sampling.vllm.publisher import PublishedWeights, describe_weights, write_weights
from isograd.sequences.example import Example

T = TypeVar("T")

# Rounding changes up to a third of the choices of a random model. Routes that are misread change almost all.
_MAX_PROBE_FLIPS = 0.7
_POLL_SECONDS = 0.5
_NO_ROUTES = "vLLM does not report its own. It needs --enable-return-routed-experts and VLLM_SERVER_DEV_MODE=1"


class VLLMSampler(RolloutSampler):
    """Samples with vLLM servers, which get each version of the weights over NCCL, or else from the run folder.

    Each host's first rank plays a share of the groups, and only those ranks talk to the servers. The servers hold one
    version at a time, so a rollout starts only when those of other versions have ended.
    """

    def __init__(
        self,
        config: SamplingConfig,
        encoder: Encoder,
        ranks: Ranks,
        runner: EpisodeRunner,
        run: Path,
        stop: StopRequest,
    ) -> None:
        assert config.sampler_timeout is not None
        self._config, self._tokenizer, self._ranks, self._runner = config, encoder.tokenizer, ranks, runner
        self._run, self._stop, self._timeout = run.absolute(), stop, config.sampler_timeout
        self._process: launch.VLLMProcess | None = None
        connections = [Connection(url, self._timeout) for url in config.sampler_url or ()]
        if config.start_vllm and ranks.rank == 0:
            executable = launch.find_executable(config.start_vllm)
            self._process = launch.VLLMProcess(executable, self._run / VLLM_LOG, self._timeout)
            connections = [self._process.connection]
        image_processor = (lambda: encoder.template.image_processor) if encoder.takes_images else None
        clients = [VLLMClient(connection, image_processor) for connection in connections]
        self._players = ranks.hosts[:1] if config.start_vllm else ranks.hosts  # a started server is on loopback
        self._player = self._players.index(ranks.rank) if ranks.rank in self._players else None
        self._pool = ServerPool(clients, self._timeout, self._raise_if_hopeless, self._player or 0, len(self._players))
        self._adapter_name: str | None = None
        self._route_layers: list[int] = []
        self._sent_step: int | None = None
        self._probe_image: Image | None = None
        self._playing: list[Future[list[Episode]]] = []  # the rollouts that use the weights last sent
        self._shares_gpu = self._is_asleep = False

    @override
    def check(self, settings: Sampling, longest_sequence: int) -> None:
        self._needs = Needs(settings, longest_sequence, self._config.lora_rank)
        if self._config.start_vllm:
            require(AdapterShape(self._config.lora_rank).max_lora_rank, "vLLM takes no such rank: lower --lora-rank")
        else:
            self._on_players(lambda: _wait(self._pool.check(self._needs)))

    @override
    def start(self, specs: Sequence[EpisodeSpec], version: PolicyVersion, policy: Policy) -> Rollout:
        if self._sent_step is None:
            self._probe_image = next((image for spec in specs for image in spec.prompt.images), None)
        if self._sent_step != version.step:
            self._on_players(lambda: self._wait_for(self._playing))
            with copied_in(policy, version.weights) if version.is_past and version.weights else nullcontext():
                self._send_weights(policy)
            self._sent_step, self._playing = version.step, []
        rollout = Rollout(version)

        def play() -> None:
            self._wake_up(policy.model.device)
            own = [spec for group in share_of_groups(specs, self._player or 0, len(self._players)) for spec in group]
            part = self._runner.start(own, lambda x: self._pool.generator_for((x.batch, x.group)), version.step)
            rollout.parts.append(part)
            self._playing.append(part)
            if self._shares_gpu:  # the trainer needs the memory as soon as this returns
                self._wait_for([part])
                self._sleep()

        self._on_players(play)
        return rollout

    @override
    def finish(self, rollout: Rollout, policy: Policy) -> list[Episode]:
        self._on_players(lambda: self._wait_for(rollout.parts))
        return rollout.episodes()

    @override
    def close(self) -> None:
        if self._process:
            self._process.close()
        else:
            _wait(self._pool.unload())

    def _send_weights(self, policy: Policy) -> None:
        """Have every server load the weights, and verify them."""
        model, is_first = policy.model, self._sent_step is None
        dtype, max_length, returns_routes = self._ranks.from_first(self._what_servers_take(model))
        if is_first and should_replay_routes(
            self._config, model, dtype != torch.float32, None if returns_routes else _NO_ROUTES
        ):
            self._route_layers = _layers_with_experts(model)
        weights = describe_weights(policy, self._tokenizer, max_length, self._probe_image)
        weights = weights._replace(route_layers=self._route_layers)
        if self._ranks.from_first(self._can_transfer(policy)):
            self._transfer(weights, policy, dtype)
        else:
            self._adapter_name = (self._adapter_name or weights.label) if policy.is_adapter else None
            weights = weights._replace(folder=self._run / "sampler", adapter_name=self._adapter_name)
            write_weights(policy, self._tokenizer, self._run / "sampler", dtype)

        def load() -> list[str]:
            if self._process and is_first:
                self._launch(self._process, weights, policy, dtype or model.dtype)
            self._wake_up(model.device)
            return _wait(self._pool.load(weights))

        loaded = [url for urls in self._ranks.gather(self._on_players(load)) for url in urls or ()]
        self._on_players(lambda: _wait(self._pool.join(loaded)))
        if is_first:
            for routes in self._ranks.from_first([client.probe_routes for client in self._pool.clients]):
                if routes is not None:
                    _check_routes(policy, weights, routes)

    def _can_transfer(self, policy: Policy) -> bool:
        """Return whether all servers take the weights over NCCL. An adapter's file is smaller, if they take that."""
        limits = [client.limits for client in self._pool.clients]
        prefers_files = policy.is_adapter and (self._config.quantize or any(own.serves_adapters for own in limits))
        are_taken = self._config.sampler_url and all(own.takes_transfers for own in limits)
        return bool(are_taken and not prefers_files and nccl.NCCLGroup.works_on(policy.model.device))

    def _transfer(self, weights: PublishedWeights, policy: Policy, dtype: torch.dtype | None) -> None:
        """Gather one layer at a time, and have each host send it to its share of the servers."""
        layers = published_layers(policy, dtype)
        first = next(layers)  # any refusal comes here, before a server has begun to change
        deadline = time.monotonic() + self._timeout

        def start() -> bool:
            self._raise_if_hopeless()
            is_late = time.monotonic() > deadline
            require(not is_late, f"no vLLM server came back within {self._timeout:g} s. Continue with --resume")
            return _wait(self._pool.start_transfer(weights, policy.model.device))

        while not any(self._ranks.gather(self._on_players(start))):
            time.sleep(_POLL_SECONDS)
        with failing_together(self._ranks):
            for layer in chain([first], layers):
                if self._player is not None:
                    _wait(self._pool.transfer(layer))
                layer.clear()

    def _on_players(self, work: Callable[[], T]) -> T | None:
        """Do the work on each rank that plays, and give every rank its error."""
        with failing_together(self._ranks):
            return None if self._player is None else work()

    def _what_servers_take(self, model: LanguageModel) -> tuple[torch.dtype | None, int, bool]:
        """Return the dtype that they hold, if all agree, their shortest length limit, and whether all return routes."""
        longest = model.max_length or 2**31
        if self._config.start_vllm:
            return (torch.bfloat16 if model.dtype == torch.bfloat16 else torch.float32), longest, True
        limits = [client.limits for client in self._pool.clients]
        dtypes = {own.dtype for own in limits}
        max_length = min((own.max_length or longest for own in limits), default=longest)
        return (dtypes.pop() if len(dtypes) == 1 else None), max_length, all(own.returns_routes for own in limits)

    def _launch(
        self, process: launch.VLLMProcess, weights: PublishedWeights, policy: Policy, dtype: torch.dtype
    ) -> None:
        optimizer_bytes = Workload.of(policy.model, policy.optimizer).footprint(0, False).optimizer
        placement = launch.place_beside(policy.model.device, 0 if policy.optimizer.state else optimizer_bytes)
        self._shares_gpu = placement.memory_share is not None
        arguments = launch.serve_arguments(self._needs, weights, dtype, placement, self._config.trust_remote_code)
        if self._config.image_options and weights.adapter_name:  # a whole model's own processor has them
            arguments += ["--mm-processor-kwargs", json.dumps(self._config.image_options)]
        process.start(arguments, self._needs, placement.gpu)
        _wait(process.wait_until_ready(self._raise_if_hopeless))
        _wait(self._pool.check(self._needs))

    def _sleep(self) -> None:
        """Make the server move its weights to the host and drop its cache."""
        assert self._process is not None
        _wait(self._process.connection.call("/sleep?level=1", {}))
        self._is_asleep = True

    def _wake_up(self, device: torch.device) -> None:
        if self._process and self._is_asleep:
            release_memory(device)
            _wait(self._process.connection.call("/wake_up", {}))
            self._is_asleep = False

    def _raise_if_hopeless(self) -> None:
        require(not self._stop.number, "a signal has stopped the run while it was waiting for vLLM")
        if self._process:
            self._process.raise_if_dead()

    def _wait_for(self, parts: Sequence[Future[list[Episode]]]) -> None:
        is_playing = True
        while is_playing:
            is_playing = bool(wait(parts, TICK_SECONDS).not_done)
            self._runner.raise_if_interrupted()
        for part in parts:
            part.result()  # raises the server's error


def _wait(call: Coroutine[Any, Any, T]) -> T:
    return run_async(lambda: False, call)


def _layers_with_experts(model: LanguageModel) -> list[int]:
    experts = set(model.experts)
    return [index for index, layer in enumerate(model.layers) if not experts.isdisjoint(layer.modules())]


def _check_routes(policy: Policy, weights: PublishedWeights, routes: np.ndarray) -> None:
    """Check that a server's routes for the probe are mostly those that the trainer would choose."""
    first = len(weights.probe) - len(weights.logprobs)
    example = Example.from_completion(weights.probe[:first], weights.probe[first:])
    example = replace(example, routes=routes, images={image.key: image for image in weights.probe_images})
    with located("vLLM's routes do not fit this model. Add --no-replay-routes"):
        (scored,) = policy.engine.forward([example], ["route_flips"])
        flips = float(scored["route_flips"].mean())
        require(flips < _MAX_PROBE_FLIPS, f"{flips:.0%} of its choices of experts differ from the trainer's")

"""Who answers a rollout's model calls: the built-in sampler on all the run's ranks, or a vLLM server."""

import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import numpy as np

from isograd.config.options.methods import SamplingConfig
from isograd.core.ranks import Ranks
from isograd.data.tokenize.encoder import Encoder
from isograd.engine.policy import Policy, Weights
from isograd.engine.weights import copied_in, swapped_in
from isograd.parallel.placement import gathered, whole
from isograd.parallel.together import failing_together, on_first_rank
from isograd.rollout.episode import Episode
from isograd.rollout.runner import EpisodeRunner, EpisodeSpec
from isograd.rollout.source import Version
from isograd.runtime.files import atomic_write, draft_of, write_errors
from isograd.sampling.generator import LocalGenerator
from isograd.sampling.scheduler import Scheduler
from isograd.sampling.settings import Sampling
from isograd.sampling.vllm import VLLMSampler
from isograd.sequences.example import Example

_PROBE_TOKENS = 64
_TICK_SECONDS = 0.1  # between looks at whether a signal has come


@dataclass(eq=False)
class Rollout:
    """This rank's share of the episodes that one version of the weights plays, in parts that were started apart."""

    version: Version
    parts: list[Future[list[Episode]]] = field(default_factory=list)

    def is_done(self) -> bool:
        """Whether all its episodes have ended, or the sampler has failed them."""
        return all(part.done() for part in self.parts)

    def episodes(self) -> list[Episode]:
        """Once it is done. It raises the sampler's error."""
        return [episode for part in self.parts for episode in part.result()]


class RolloutSampler(Protocol):
    """Every rank makes the same calls. Each plays whole groups, and the ranks' shares follow each other in order."""

    def check(self, settings: Sampling, longest_sequence: int) -> None:
        """Refuse a run that could not be sampled. A sequence is a prompt with its reply."""

    def start(self, specs: Sequence[EpisodeSpec], version: Version, policy: Policy) -> Rollout:
        """Set the episodes going. They go on as far as they can while the caller trains."""

    def finish(self, rollout: Rollout, policy: Policy) -> list[Episode]:
        """Wait for this rank's share, however slow."""


class LocalSampler:
    """The built-in sampler, which works only within `start` and `finish`. Each rank takes a share of the groups."""

    def __init__(self, config: SamplingConfig, encoder: Encoder, ranks: Ranks, runner: EpisodeRunner) -> None:
        self._config, self._encoder, self._ranks, self._runner = config, encoder, ranks, runner
        self._scheduler: Scheduler | None = None
        self._open: dict[int, Rollout] = {}  # those that are not finished, by the scheduler's name for their weights
        self._names = itertools.count()
        self._has_news = threading.Event()  # a request has come, or a rollout has ended

    def check(self, settings: Sampling, longest_sequence: int) -> None:
        """Its only limits are the model's own."""

    def start(self, specs: Sequence[EpisodeSpec], version: Version, policy: Policy) -> Rollout:
        """Answers the first calls. If nothing but the model takes part, that is the whole rollout."""
        scheduler = self._scheduler = self._scheduler or self._new_scheduler(policy)
        name, rollout = next(self._names), Rollout(version)
        self._open[name] = rollout
        with self._whole_weights(policy) as weights:
            for part in self._own_parts(specs):
                rollout.parts.append(self._runner.start(part, LocalGenerator(scheduler, name), version.step))
                rollout.parts[-1].add_done_callback(lambda _: self._has_news.set())
                self._serve(policy, weights, until=lambda: self._runner.has_player or rollout.is_done())
        return rollout

    def finish(self, rollout: Rollout, policy: Policy) -> list[Episode]:
        """Meanwhile it answers the calls of the later rollouts too."""
        if self._runner.has_player:
            with self._whole_weights(policy) as weights:
                self._serve(policy, weights, until=rollout.is_done)
        self._open = {name: other for name, other in self._open.items() if other is not rollout}
        with failing_together(self._ranks):
            return rollout.episodes()

    def _new_scheduler(self, policy: Policy) -> Scheduler:
        config = self._config
        return Scheduler(
            policy.model,
            self._encoder.tokenizer,
            max_rows=config.group_size if config.bitwise else config.sampler_rows,
            cache_bytes=int(config.sampler_cache_gib * 2**30) + 1 if config.sampler_cache_gib else None,
            int8=config.sampler_int8,
            on_submit=self._has_news.set,
        )

    def _own_parts(self, specs: Sequence[EpisodeSpec]) -> list[list[EpisodeSpec]]:
        rank, size = self._ranks.rank, self._ranks.size
        groups = [list(group) for _, group in itertools.groupby(specs, lambda spec: (spec.batch, spec.group))]
        own_groups = groups[len(groups) * rank // size : len(groups) * (rank + 1) // size]
        if self._config.bitwise:  # a matmul's rounding depends on its number of rows, so each group is sampled alone
            return own_groups
        return [[spec for group in own_groups for spec in group]]

    @contextmanager
    def _whole_weights(self, policy: Policy) -> Iterator[dict[int, Weights]]:
        """Gather all that the open rollouts need first, since each rank then goes at the pace of its own episodes."""
        names = list(self._open) if self._runner.has_player else [max(self._open)]  # else the others have ended
        weights = {}
        for name in names:
            weights[name] = {key: whole(x) for key, x in (self._open[name].version.weights or {}).items()}
        with gathered(policy.model), failing_together(self._ranks):
            yield weights

    def _serve(self, policy: Policy, weights: dict[int, Weights], until: Callable[[], bool]) -> None:
        """Answer calls until that holds and none is left, so that no episode waits for the model in vain."""
        scheduler = self._scheduler
        assert scheduler is not None
        while True:
            self._has_news.clear()
            self._runner.raise_if_interrupted()
            # The newest goes first: its tools then wait while the others are sampled.
            if names := [name for name in reversed(weights) if name in scheduler.open_versions()]:
                with swapped_in(policy, weights[names[0]]):
                    scheduler.run(names[0], should_pause=self._runner.is_interrupted)
            elif until():
                break
            else:
                self._has_news.wait(_TICK_SECONDS)
        # Training gets the memory, and no sample's rounding depends on what an earlier rollout left in the cache.
        if all(rollout.is_done() for rollout in self._open.values()):
            scheduler.clear()


class RemoteSampler:
    """A vLLM server, which reads each new version of the weights from the run folder. The first rank plays all.

    The server holds one version at a time, so a rollout starts only when those of other versions have ended.
    """

    def __init__(
        self, config: SamplingConfig, encoder: Encoder, ranks: Ranks, runner: EpisodeRunner, folder: Path
    ) -> None:
        assert config.sampler_url is not None and config.sampler_timeout is not None
        self._server, self._runner = VLLMSampler(config.sampler_url, config.sampler_timeout), runner
        self._encoder, self._ranks, self._lora_rank = encoder, ranks, config.lora_rank
        self._folder = folder.absolute()
        self._sent_step: int | None = None
        self._playing: list[Future[list[Episode]]] = []  # with the weights that were sent
        self._probe: list[int] = []  # tokens on which the server's weights are compared with the policy's

    def check(self, settings: Sampling, longest_sequence: int) -> None:
        """See `RolloutSampler`."""
        on_first_rank(self._ranks, lambda: self._server.check(settings, longest_sequence, self._lora_rank))

    def start(self, specs: Sequence[EpisodeSpec], version: Version, policy: Policy) -> Rollout:
        """See `RolloutSampler`."""
        if not self._probe:
            prompt = specs[0].prompt.ids or list(self._encoder.stops.ids)  # an agent's record may have none
            self._probe = prompt[-_PROBE_TOKENS:] if len(prompt) > 1 else prompt * 2  # the first token is not scored
        if self._sent_step != version.step:
            on_first_rank(self._ranks, lambda: self._wait_for(self._playing))
            with copied_in(policy, version.weights) if version.is_past and version.weights else nullcontext():
                self._send_weights(policy)
            self._sent_step, self._playing = version.step, []
        parts = [self._runner.start(specs, self._server, version.step)] if self._ranks.rank == 0 else []
        self._playing += parts
        return Rollout(version, parts)

    def finish(self, rollout: Rollout, policy: Policy) -> list[Episode]:
        """See `RolloutSampler`."""
        on_first_rank(self._ranks, lambda: self._wait_for(rollout.parts))
        return rollout.episodes()

    def _wait_for(self, parts: Sequence[Future[list[Episode]]]) -> None:
        is_playing = True
        while is_playing:
            is_playing = bool(wait(parts, _TICK_SECONDS).not_done)
            self._runner.raise_if_interrupted()
        for part in parts:
            part.result()  # raises the server's error

    def _send_weights(self, policy: Policy) -> None:
        # vLLM would round them to its type anyway. Only the first rank knows that, and only it keeps a snapshot.
        snapshot = policy.snapshot(None if policy.is_adapter else self._server.dtype or policy.model.dtype)
        probe = np.array(self._probe)
        (expected,) = policy.engine.forward([Example.from_labels(probe, probe)])

        def reload() -> None:
            with write_errors(self._folder), atomic_write(draft_of(self._folder), self._folder) as draft:
                policy.export(draft, snapshot, self._encoder.tokenizer)
                (draft / "value_head.safetensors").unlink(missing_ok=True)  # vLLM reads every such file as the model's
            self._server.reload(self._folder, lora=policy.is_adapter)
            self._server.verify(self._probe, expected["logprobs"].numpy())

        on_first_rank(self._ranks, reload)

"""Define what answers the model calls of a rollout, and do that with the built-in sampler on the run's own ranks."""

import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Protocol

from isograd.config.options.online import SamplingConfig
from isograd.core.ranks import Ranks
from isograd.data.tokenize.encoder import Encoder
from isograd.engine.policy import Policy, Weights
from isograd.engine.weights import swapped_in
from isograd.parallel.placement import gathered, whole
from isograd.parallel.together import failing_together
from isograd.rollout.episode import Episode
from isograd.rollout.replay import should_replay_routes
from isograd.rollout.runner import EpisodeRunner, EpisodeSpec
from isograd.rollout.source import PolicyVersion
from isograd.sampling.generator import LocalGenerator
from isograd.sampling.scheduler import Scheduler
from isograd.sampling.settings import Sampling

TICK_SECONDS = 0.1  # how often a wait checks for a signal


@dataclass(eq=False)
class Rollout:
    """Holds this rank's share of a rollout: the episodes that are started together on one version of the weights."""

    version: PolicyVersion
    parts: list[Future[list[Episode]]] = field(default_factory=list)

    def is_done(self) -> bool:
        """Return whether all its episodes have ended, or the sampler has failed."""
        return all(part.done() for part in self.parts)

    def episodes(self) -> list[Episode]:
        """Return the episodes of a rollout that is done, or raise the sampler's error."""
        return [episode for part in self.parts for episode in part.result()]


class RolloutSampler(Protocol):
    """Samples rollouts. Every rank makes the same calls and plays whole groups, which are shared out in order."""

    def check(self, settings: Sampling, longest_sequence: int) -> None:
        """Check that the run can be sampled. A sequence is a prompt with its reply."""

    def start(self, specs: Sequence[EpisodeSpec], version: PolicyVersion, policy: Policy) -> Rollout:
        """Start the episodes. They continue as far as they can while the caller trains."""

    def finish(self, rollout: Rollout, policy: Policy) -> list[Episode]:
        """Wait for this rank's share of the episodes, however long it takes, and return it."""

    def close(self) -> None:
        """Release what the sampler holds outside this process. It involves no other rank."""


def share_of_groups(specs: Sequence[EpisodeSpec], player: int, players: int) -> list[list[EpisodeSpec]]:
    """Return the groups of episodes that one of so many players plays."""
    groups = [list(group) for _, group in itertools.groupby(specs, lambda spec: (spec.batch, spec.group))]
    return groups[len(groups) * player // players : len(groups) * (player + 1) // players]


class LocalSampler(RolloutSampler):
    """Samples with the built-in sampler, only within `start` and `finish`. Each rank takes a share of the groups."""

    def __init__(self, config: SamplingConfig, encoder: Encoder, ranks: Ranks, runner: EpisodeRunner) -> None:
        self._config, self._encoder, self._ranks, self._runner = config, encoder, ranks, runner
        self._scheduler: Scheduler | None = None
        self._open: dict[int, Rollout] = {}  # unfinished rollouts, by the scheduler's name for their weights
        self._names = itertools.count()
        self._has_news = threading.Event()  # set when a request comes or a rollout ends

    def check(self, settings: Sampling, longest_sequence: int) -> None:
        """Accept any run, since the built-in sampler has no limits beyond the model's own."""

    def start(self, specs: Sequence[EpisodeSpec], version: PolicyVersion, policy: Policy) -> Rollout:
        """Start the episodes and answer their first calls. If there is no player, that is the whole rollout."""
        scheduler = self._scheduler = self._scheduler or self._new_scheduler(policy)
        name, rollout = next(self._names), Rollout(version)
        self._open[name] = rollout
        with self._whole_weights(policy) as weights:
            for part in self._own_parts(specs):
                rollout.parts.append(self._runner.start(part, lambda _: LocalGenerator(scheduler, name), version.step))
                rollout.parts[-1].add_done_callback(lambda _: self._has_news.set())
                self._serve(policy, weights, until=lambda: self._runner.has_player or rollout.is_done())
        return rollout

    def finish(self, rollout: Rollout, policy: Policy) -> list[Episode]:
        """Answer calls, including those of later rollouts, until this rollout is done. Return its episodes."""
        if self._runner.has_player:
            with self._whole_weights(policy) as weights:
                self._serve(policy, weights, until=rollout.is_done)
        self._open = {name: other for name, other in self._open.items() if other is not rollout}
        with failing_together(self._ranks):
            return rollout.episodes()

    def close(self) -> None:
        """Do nothing, since the built-in sampler holds nothing outside this process."""

    def _new_scheduler(self, policy: Policy) -> Scheduler:
        config = self._config
        obstacle = None if policy.model.abilities.packed_sampling else "the model cannot sample in packed passes"
        return Scheduler(
            policy.model,
            self._encoder.tokenizer,
            max_rows=config.group_size if config.bitwise else config.sampler_rows,
            cache_bytes=int(config.sampler_cache_gib * 2**30) + 1 if config.sampler_cache_gib else None,
            int8=config.sampler_int8,
            record_routes=should_replay_routes(config, policy.model, config.sampler_int8, obstacle),
            on_submit=self._has_news.set,
        )

    def _own_parts(self, specs: Sequence[EpisodeSpec]) -> list[list[EpisodeSpec]]:
        """Return this rank's share of the episodes, in parts that are each sampled together."""
        own_groups = share_of_groups(specs, self._ranks.rank, self._ranks.size)
        if self._config.bitwise:  # a matmul's rounding depends on its number of rows, so each group is sampled alone
            return own_groups
        return [[spec for group in own_groups for spec in group]]

    @contextmanager
    def _whole_weights(self, policy: Policy) -> Iterator[dict[int, Weights]]:
        """Unshard all the weights that the open rollouts need, so that each rank can then go at its own pace."""
        names = list(self._open) if self._runner.has_player else [max(self._open)]  # with no player, others are done
        weights = {}
        for name in names:
            weights[name] = {key: whole(x) for key, x in (self._open[name].version.weights or {}).items()}
        with gathered(policy.model), failing_together(self._ranks):
            yield weights

    def _serve(self, policy: Policy, weights: dict[int, Weights], until: Callable[[], bool]) -> None:
        """Answer calls until `until` is true and none is waiting, so that no episode waits for the model in vain."""
        scheduler = self._scheduler
        assert scheduler is not None
        while True:
            self._has_news.clear()
            self._runner.raise_if_interrupted()
            # The newest rollout goes first, so that its tools run while the others are sampled.
            names = [name for name in reversed(weights) if name in scheduler.open_versions()]
            if names:
                with swapped_in(policy, weights[names[0]]):
                    scheduler.run(names[0], should_pause=self._runner.is_interrupted)
            elif until():
                break
            else:
                self._has_news.wait(TICK_SECONDS)
        # Free the cache, so that training gets the memory and no sample's rounding depends on an earlier rollout.
        if all(rollout.is_done() for rollout in self._open.values()):
            scheduler.clear()

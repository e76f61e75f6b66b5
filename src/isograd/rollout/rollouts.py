"""Supply the batches that the policy writes itself: sample episodes for each prompt, and have them scored."""

import time
from collections.abc import Mapping, Sequence
from functools import partial

from typing_extensions import override

from isograd.config.options.online import SamplingConfig
from isograd.core.errors import InputError, notify
from isograd.data.read.in_memory import InMemory
from isograd.data.tokenize.encoder import Encoder
from isograd.engine.policy import Policy
from isograd.parallel.together import mark_on_every_rank
from isograd.rollout.episode import Episode
from isograd.rollout.metrics import (
    entropy_metric,
    episode_metrics,
    groups_of,
    has_signal,
    means_by_source,
    no_signal_metric,
    reward_metrics,
)
from isograd.rollout.prompts import open_prompts, prompt_at, with_stand_in_records
from isograd.rollout.replay import settle_shared_prefixes, support_metrics
from isograd.rollout.rewarded import RewardedSampler
from isograd.rollout.runner import EpisodeSpec
from isograd.rollout.samplers import Rollout
from isograd.rollout.source import Batch, BatchIndices, BatchSource, PolicyVersion, Round, TrainerState, with_source
from isograd.sequences.example import Example

_MAX_FAILED_BATCHES = 3  # the run stops once every episode has failed in this many batches in a row


class RolloutSource(BatchSource):
    """Supplies batches of sampled episodes, one example for each. A single reply is an episode with one model call."""

    def __init__(
        self, config: SamplingConfig, encoder: Encoder, in_memory: Mapping[str, InMemory], episodes: RewardedSampler
    ) -> None:
        self._config, self._episodes = config, episodes
        self._sampler, self._rewards = episodes.sampler, episodes.rewards
        if self._rewards:
            self.reward_signs = self._rewards.signs
            self.judge = self._rewards.judge.fingerprint() if self._rewards.judge else None
        if config.data:
            self.open_data(config, partial(open_prompts, config, encoder, in_memory, episodes))
        else:
            options, stand_ins = with_stand_in_records(config)
            read = partial(open_prompts, options, encoder, {**in_memory, **stand_ins}, episodes)
            self.data, self.eval_data = read(held_out=False), read(held_out=True)
        self._started: dict[int, Rollout] = {}  # those not yet collected, by the number of their first batch
        self._seconds_starting = 0.0  # the time that `start` took in this step
        self._failed_batches = 0  # how many in a row had only failed episodes

    @override
    def check(self) -> None:
        if self._config.uses_vllm:
            self.finish_tokenising("vLLM must have room for the longest prompt")
        self._episodes.check(max(max(data.lengths, default=0) for data in self.data_sets))

    @override
    def start(self, rounds: Sequence[Round], policy: Policy) -> None:
        started = time.perf_counter()
        for batches, version in rounds:
            if batches[0].number not in self._started:
                self._started[batches[0].number] = self._sampler.start(self._specs(batches), version, policy)
        self._seconds_starting = time.perf_counter() - started

    def collect(self, round_indices: Sequence[BatchIndices], policy: Policy, state: TrainerState) -> list[Batch]:
        """Return batches with a group of episodes for each prompt. The first one reports the round's sampling time."""
        started = time.perf_counter()
        rollout = self._started.pop(round_indices[0].number, None)
        if rollout is None:
            rollout = self._sampler.start(self._specs(round_indices), PolicyVersion(state.global_step), policy)
        own_episodes = self._sampler.finish(rollout, policy)
        sample_time = self._seconds_starting + time.perf_counter() - started

        batches: list[Batch] = []
        for indices in round_indices:
            own_of_batch = [episode for episode in own_episodes if episode.batch == indices.number]
            episodes = self._judge_for_training(own_of_batch, state)
            self._stop_if_all_keep_failing(episodes, state)
            started = time.perf_counter()
            if self._config.spare_batches:
                episodes, kept = self._sample_dynamically(episodes, indices, rollout.version, policy, state)
                sample_time += time.perf_counter() - started
            else:
                kept = episodes
            batches.append(self._training_batch(episodes, kept, indices.indices, sample_time))
            sample_time = 0.0
        return batches

    def _sample_dynamically(
        self, episodes: list[Episode], batch: BatchIndices, version: PolicyVersion, policy: Policy, state: TrainerState
    ) -> tuple[list[Episode], list[Episode]]:
        """Sample spare prompts until the batch is full of groups whose rewards differ.

        Return all the episodes, and those of such groups. If there is no such group, the original batch is kept.
        """
        size, version = len(batch.indices), version._replace(is_past=version.step < state.global_step)
        sampled = list(episodes)
        for first in range(0, len(batch.spare), size):
            if sum(map(has_signal, groups_of(sampled))) >= size:
                break
            more = BatchIndices(batch.number, list(batch.spare[first : first + size]))
            rollout = self._sampler.start(self._specs([more], first_group=size + first), version, policy)
            sampled += self._judge_for_training(self._sampler.finish(rollout, policy), state)
        useful = [group for group in groups_of(sampled) if has_signal(group)]
        kept = [episode for group in useful[:size] for episode in group]
        return sampled, kept or episodes

    @override
    def held_out(self, policy: Policy, state: TrainerState) -> Batch:
        indices = range(len(self.eval_data))
        episodes = self._episodes.play_held_out([prompt_at(self.eval_data, index) for index in indices], policy, state)
        examples, metrics = self._examples(episodes, train_on_truncated=True), self._episodes.held_out_metrics(episodes)
        return Batch(examples, indices, episodes, metrics, self._config.temperature, held_out=True)

    @override
    def close(self) -> None:
        super().close()
        self._episodes.close()

    def _specs(self, batches: Sequence[BatchIndices], first_group: int = 0) -> list[EpisodeSpec]:
        specs = []
        for batch in batches:
            for group, index in enumerate(batch.indices, first_group):
                specs += self._episodes.training_group(prompt_at(self.data, index), batch.number, group)
        return specs

    def _judge_for_training(self, own_episodes: list[Episode], state: TrainerState) -> list[Episode]:
        """Return a batch's episodes with their rewards, and fill in the rewards that are missing."""
        episodes = self._episodes.judge(own_episodes, state)
        if self._rewards is None:
            return episodes
        if self._config.rules.fills_in_missing_rewards or self._config.is_stated("missing_reward"):
            self._rewards.missing.fill_in(episodes)
        if any(episode.reward is None and not episode.failure for episode in episodes):
            notify(
                f"{self._rewards.labels} gave no reward to some episodes, which are left out of the baseline and the "
                "loss. unrewarded_frac counts them. To train on them, add --missing-reward"
            )
        return episodes

    def _stop_if_all_keep_failing(self, episodes: Sequence[Episode], state: TrainerState) -> None:
        self._failed_batches = self._failed_batches + 1 if all(episode.failure for episode in episodes) else 0
        batches_in_run = max(state.max_steps // self._config.passes_per_round, 1)
        if self._failed_batches >= min(_MAX_FAILED_BATCHES, batches_in_run):
            where = f"{self._failed_batches} batches in a row" if self._failed_batches > 1 else "the batch"
            raise mark_on_every_rank(InputError(f"every episode of {where} has failed: {episodes[0].failure}"))

    def _training_batch(
        self, episodes: list[Episode], kept: list[Episode], indices: list[int], sample_time: float
    ) -> Batch:
        """Return a batch that trains on the `kept` episodes, with metrics over all the `episodes`."""
        replay_metrics = settle_shared_prefixes(kept) | support_metrics(episodes)
        examples = self._examples(kept, self._config.train_on_truncated)
        metrics = reward_metrics(episodes) | episode_metrics(episodes, self._episodes.has_turns, count_failed=False)
        metrics |= means_by_source("reward", [(e, e.reward) for e in episodes if e.reward is not None])
        metrics |= entropy_metric(episodes) | replay_metrics | {"sample_time": sample_time}
        if self._rewards and self._config.group_size > 1:
            metrics |= no_signal_metric(episodes)
        if self._config.spare_batches:
            metrics |= {"groups_sampled": len(groups_of(episodes)), "groups_trained": len(groups_of(kept))}
        return Batch(examples, indices, kept, metrics, self._config.temperature)

    def _examples(self, episodes: Sequence[Episode], train_on_truncated: bool) -> list[Example]:
        """Return the episodes as examples. A method with no reward reports its loss by source instead."""
        examples = [episode.as_example(train_on_truncated) for episode in episodes]
        if self._rewards:
            return examples
        return [with_source(x, episode.prompt.source) for x, episode in zip(examples, episodes, strict=True)]

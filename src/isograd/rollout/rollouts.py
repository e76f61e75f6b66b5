"""Supply the batches that the policy writes itself: sample episodes for each prompt, and have them scored."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

from typing_extensions import override

from isograd.config.options.online import RLConfig, SamplingConfig
from isograd.core.errors import InputError, notify, require
from isograd.core.ranks import Ranks
from isograd.data.read.in_memory import InMemory
from isograd.data.records.formats import Recognised
from isograd.data.sets import PromptSet, TaskSet
from isograd.data.tokenize.chat import FaultHandler
from isograd.data.tokenize.encoder import Encoder, Prompt
from isograd.engine.policy import Policy
from isograd.parallel.together import failing_together, mark_on_every_rank, on_first_rank
from isograd.rollout.episode import Episode
from isograd.rollout.metrics import (
    entropy_metric,
    episode_metrics,
    groups_of,
    has_signal,
    no_signal_metric,
    reward_metrics,
)
from isograd.rollout.players.tools import ToolPlayer
from isograd.rollout.replay import settle_shared_prefixes, support_metrics, with_supports_recorded
from isograd.rollout.rewards.scoring import Rewards
from isograd.rollout.runner import EpisodeRunner, EpisodeSpec
from isograd.rollout.samplers import Rollout, RolloutSampler
from isograd.rollout.source import Batch, BatchIndices, BatchSource, PolicyVersion, Round, TrainerState
from isograd.runtime.event_loop import cancel_user_tasks, user_tasks
from isograd.sampling.settings import Sampling

_TRAINING, _HELD_OUT = 0, 1  # training and evaluation draw from separate streams of seeds
_MAX_FAILED_BATCHES = 3  # the run stops once every episode has failed in this many batches in a row


class _CheckedPrompts(PromptSet):
    """Calls `check_prompt` on each prompt as it is tokenised, so that an error names the record's line."""

    def __init__(self, check_prompt: Callable[[Prompt], None], *arguments: Any, **keywords: Any) -> None:
        self._check_prompt = check_prompt
        super().__init__(*arguments, **keywords)

    def _encode(self, index: int, record: Recognised, report: FaultHandler) -> Prompt:
        prompt = super()._encode(index, record, report)
        self._check_prompt(prompt)
        return prompt


class RolloutSource(BatchSource):
    """Supplies batches of sampled episodes, one example for each. A single reply is an episode with one model call."""

    def __init__(
        self,
        config: SamplingConfig,
        encoder: Encoder,
        in_memory: Mapping[str, InMemory],
        ranks: Ranks,
        runner: EpisodeRunner,
        sampler: RolloutSampler,
        rewards: Rewards | None,
    ) -> None:
        self._config, self._encoder, self._ranks, self._rewards = config, encoder, ranks, rewards
        self._runner, self._player, self._sampler = runner, runner.player, sampler
        self._earlier_tasks = user_tasks()  # if another run's callback started this run, these are that run's
        if rewards and isinstance(self._player, ToolPlayer) and self._player.has_tools:
            rewards.check_reads_tool_calls()
        check = rewards.check if rewards else None
        has_agent = isinstance(config, RLConfig) and config.agent
        is_passed_on = rewards.passes_on if rewards else None
        records = TaskSet if has_agent else partial(_CheckedPrompts, self._check_prompt, is_passed_on=is_passed_on)
        self.open_data(config, partial(records, config, encoder, check, in_memory=in_memory))

        own_stop_tokens = config.stop_tokens or ()
        are_known = all(token < encoder.config.vocab_size for token in own_stop_tokens)
        require(are_known, "stop_tokens holds an id outside the model's vocabulary")
        stop_tokens, stop_strings = (*encoder.stops.ids, *own_stop_tokens), tuple(config.stop or ())
        self._settings = Sampling(
            config.max_new_tokens, config.temperature, config.top_k, config.top_p, stop_tokens, stop_strings
        )
        if config.data and config.replays_support:
            self._settings = with_supports_recorded(self._settings, encoder.config.vocab_size)
        self._started: dict[int, Rollout] = {}  # those not yet collected, by the number of their first batch
        self._seconds_starting = 0.0  # the time that `start` took in this step
        self._failed_batches = 0  # how many in a row had only failed episodes

    def check(self) -> None:
        """Check that the sampler accepts the settings, and the longest prompt with the longest reply."""
        longest_sequence = self._encoder.max_length  # only this limits an episode of several turns
        if not self._runner.has_player:
            longest_prompt = max(max(data.lengths, default=0) for data in self.data_sets)
            longest_sequence = min(longest_prompt + self._settings.max_new_tokens, longest_sequence)
        self._sampler.check(self._settings, longest_sequence)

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

    def held_out(self, policy: Policy, state: TrainerState) -> Batch:
        """Play one episode for each prompt: greedily if it is to be rewarded, and otherwise with fixed seeds."""
        temperature = 0 if self._rewards else self._settings.temperature
        return self.play_held_out(policy, state, temperature, samples=1)

    def play_held_out(self, policy: Policy, state: TrainerState, temperature: float, samples: int) -> Batch:
        """Play `samples` episodes for each prompt of `eval_data`, and return them as one batch."""
        config = self._config
        is_scored = self._settings.record_supports and not self._rewards  # a reward needs no log-probabilities
        settings = replace(self._settings, temperature=temperature, record_supports=is_scored)
        specs = [
            EpisodeSpec(prompt, 0, group, (config.seed, _HELD_OUT, 0, group, member), settings)
            for group, prompt in enumerate(self.eval_data)
            for member in range(samples)
        ]
        # An episode holds a thread and an environment until it is judged, and held-out data may be large.
        rollout_size = config.batch_size * config.group_size * config.steps_per_rollout
        at_once = max(rollout_size, config.sampler_rows) if self._runner.has_player else len(specs)
        episodes: list[Episode] = []
        for first in range(0, len(specs), at_once):
            rollout = self._sampler.start(specs[first : first + at_once], PolicyVersion(state.global_step), policy)
            episodes += self._judge(self._sampler.finish(rollout, policy), state)
        return self._held_out_batch(episodes)

    @override
    def close(self) -> None:
        with closing(self._sampler):
            self._runner.close()
        cancel_user_tasks(spared=self._earlier_tasks)

    def _check_prompt(self, prompt: Prompt) -> None:
        if self._rewards:
            self._rewards.check_prompt(prompt)
        if isinstance(self._player, ToolPlayer) and self._config.rules.checks_data:
            self._player.check_prompt(prompt)

    def _specs(self, batches: Sequence[BatchIndices], first_group: int = 0) -> list[EpisodeSpec]:
        specs = []
        for batch in batches:
            for group, index in enumerate(batch.indices, first_group):
                prompt = self.data[index]
                for member in range(self._config.group_size):
                    seed = (self._config.seed, _TRAINING, batch.number, group, member)
                    specs.append(EpisodeSpec(prompt, batch.number, group, seed, self._settings))
        return specs

    def _judge(self, own_episodes: list[Episode], state: TrainerState) -> list[Episode]:
        """Take this rank's share of a batch's episodes, and return all the batch's episodes with their rewards."""
        rewards = self._rewards
        if rewards is None:
            return self._gather(own_episodes)
        if rewards.reads_environments:  # environments cannot leave their process
            with failing_together(self._ranks):
                rewards.score(own_episodes, state)
            return self._gather(own_episodes)
        # One rank scores them all, so that a stateful or random reward does not depend on the number of ranks.
        episodes = self._gather(own_episodes)
        return on_first_rank(self._ranks, lambda: rewards.score(episodes, state))

    def _judge_for_training(self, own_episodes: list[Episode], state: TrainerState) -> list[Episode]:
        """Return a batch's episodes with their rewards, and fill in the rewards that are missing."""
        episodes = self._judge(own_episodes, state)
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

    def _gather(self, own_episodes: list[Episode]) -> list[Episode]:
        """Release this rank's environments, and return the episodes of all ranks."""
        for episode in own_episodes:
            if episode.outcome:
                if episode.outcome.release:
                    episode.outcome.release()
                episode.outcome = replace(episode.outcome, environment=None, release=None)
        return [episode for share in self._ranks.gather(own_episodes) for episode in share]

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
        _notify_of_failure(episodes)
        replay_metrics = settle_shared_prefixes(kept) | support_metrics(episodes)
        examples = [episode.as_example(self._config.train_on_truncated) for episode in kept]
        metrics = reward_metrics(episodes) | episode_metrics(episodes, self._runner.has_player, count_failed=False)
        metrics |= entropy_metric(episodes) | replay_metrics | {"sample_time": sample_time}
        if self._rewards and self._config.group_size > 1:
            metrics |= no_signal_metric(episodes)
        if self._config.spare_batches:
            metrics |= {"groups_sampled": len(groups_of(episodes)), "groups_trained": len(groups_of(kept))}
        return Batch(examples, indices, kept, metrics, self._config.temperature)

    def _held_out_batch(self, episodes: Sequence[Episode]) -> Batch:
        """Return a batch in whose metrics every episode counts, even one that was cut off, failed or got no reward."""
        _notify_of_failure(episodes)
        examples = [episode.as_example(train_on_truncated=True) for episode in episodes]
        metrics = self._rewards.missing.held_out_means(episodes) if self._rewards else {}
        metrics |= episode_metrics(episodes, self._runner.has_player, count_failed=True)
        return Batch(examples, range(len(self.eval_data)), episodes, metrics, self._config.temperature, held_out=True)


def _notify_of_failure(episodes: Sequence[Episode]) -> None:
    failures = [episode.failure for episode in episodes if episode.failure]
    if failures:
        notify(
            f"an episode has failed: {failures[0]}. Such episodes are not trained on, and an evaluation counts them as "
            "having no reward. failed_frac counts them, and a run's samples.jsonl has each one's cause"
        )

"""Play episodes for prompts and have them scored: the part that training and evaluation share."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np

from isograd.config.options.online import SamplingConfig
from isograd.core.errors import notify, require
from isograd.core.ranks import Ranks
from isograd.data.raw_record import Fields
from isograd.data.tokenize.encoder import Encoder, Prompt
from isograd.engine.policy import Policy
from isograd.images.messages import Pieces
from isograd.parallel.together import failing_together, on_first_rank
from isograd.rollout.episode import Episode
from isograd.rollout.metrics import episode_metrics, groups_of, pass_metrics
from isograd.rollout.players.tools import ToolPlayer
from isograd.rollout.replay import with_supports_recorded
from isograd.rollout.rewards.scoring import Rewards
from isograd.rollout.runner import EpisodeRunner, EpisodeSpec
from isograd.rollout.samplers import RolloutSampler
from isograd.rollout.source import Metrics, PolicyVersion, TrainerState
from isograd.runtime.event_loop import cancel_user_tasks, user_tasks
from isograd.sampling.settings import Sampling

_TRAINING, _HELD_OUT, _TASKS = 0, 1, 2  # these draw from separate streams of seeds
_FIRST_HELD_OUT_TASK = 2**30  # the seeds of training's tasks lie below it, and all fit a signed 32-bit integer


class RewardedSampler:
    """Owns a run's sampler, player and rewards. Close it even if `open` raises.

    tools: the player, if it is that of --tools, --mcp or --env.
    """

    def __init__(
        self,
        config: SamplingConfig,
        encoder: Encoder,
        ranks: Ranks,
        runner: EpisodeRunner,
        sampler: RolloutSampler,
        rewards: Rewards | None,
    ) -> None:
        self.sampler, self.rewards, self.has_turns = sampler, rewards, runner.has_player
        self.tools = runner.player if isinstance(runner.player, ToolPlayer) else None
        self._config, self._encoder, self._ranks, self._runner = config, encoder, ranks, runner
        self._earlier_tasks = user_tasks()  # if another run's callback started this run, these are that run's
        self._has_noted_openings = False

        own_stop_tokens = config.stop_tokens or ()
        are_known = all(token < encoder.config.vocab_size for token in own_stop_tokens)
        require(are_known, "stop_tokens holds an id outside the model's vocabulary")
        stop_tokens, stop_strings = (*encoder.stops.ids, *own_stop_tokens), tuple(config.stop or ())
        self._for_text = Sampling(
            config.max_new_tokens, config.temperature, config.top_k, config.top_p, stop_tokens, stop_strings
        )
        if config.trains and config.replays_support:
            self._for_text = with_supports_recorded(self._for_text, encoder.config.vocab_size)

    @property
    def _settings(self) -> Sampling:
        """Return how to sample. Where there may be images, a placeholder in a reply would be taken for one."""
        may_see_images = self._encoder.has_images or self.has_turns
        return replace(self._for_text, excluded=self._encoder.media_ids) if may_see_images else self._for_text

    def open(self) -> None:
        """Create the first environments and connect to any servers of tools, so that records can be checked."""
        self._runner.open()
        if self.rewards and self.tools and self.tools.has_tools:
            self.rewards.check_reads_tool_calls()

    def close(self) -> None:
        """Close the environments, the servers and the sampler, and cancel what the user's code has left running."""
        with closing(self.sampler):
            self._runner.close()
        cancel_user_tasks(spared=self._earlier_tasks)

    def check_record(self, fields: Fields) -> None:
        """Check that a record chooses a known environment, and has what the rewards need."""
        if self.tools:
            self.tools.pool_for(fields)
        if self.rewards:
            self.rewards.check(fields)

    def check_prompt(self, prompt: Prompt) -> None:
        """Check that a tokenised prompt can be played and scored."""
        if self.rewards:
            self.rewards.check_prompt(prompt)
        if self.tools and self._config.rules.checks_data:
            self.tools.check_prompt(prompt)

    def check(self, longest_prompt: int) -> None:
        """Check that any judge answers, and that the sampler accepts the longest prompt with the longest reply."""
        if self.rewards and (judge := self.rewards.judge):
            with failing_together(self._ranks):
                judge.check()
        longest_sequence = self._encoder.max_length  # only this limits an episode of several turns
        if not self.has_turns:
            longest_sequence = min(longest_prompt + self._settings.max_new_tokens, longest_sequence)
        self.sampler.check(self._settings, longest_sequence)

    def training_group(self, prompt: Prompt, batch: int, group: int) -> list[EpisodeSpec]:
        """Return the episodes to play for one prompt of a batch. They share their task's seed."""
        seed = self._config.seed
        task_seed = int(np.random.default_rng([seed, _TASKS, batch, group]).integers(_FIRST_HELD_OUT_TASK))
        return [
            EpisodeSpec(prompt, batch, group, (seed, _TRAINING, batch, group, member), task_seed, self._settings)
            for member in range(self._config.group_size)
        ]

    def play_held_out(self, prompts: Sequence[Prompt], policy: Policy, state: TrainerState) -> list[Episode]:
        """Play each held-out prompt, with the same seeds at every evaluation. Its task's seed is that of any run."""
        config = self._config
        samples, temperature = config.held_out_sampling
        is_scored = self._settings.record_supports and not self.rewards  # a reward needs no log-probabilities
        settings = replace(self._settings, temperature=temperature, record_supports=is_scored)
        specs = []
        for group, prompt in enumerate(prompts):
            seeds = [(config.seed, _HELD_OUT, 0, group, member) for member in range(samples)]
            specs += [EpisodeSpec(prompt, 0, group, seed, _FIRST_HELD_OUT_TASK + group, settings) for seed in seeds]
        # An episode holds a thread and an environment until it is judged, and held-out data may be large.
        rollout_size = config.batch_size * config.group_size * config.steps_per_rollout
        at_once = max(rollout_size, config.sampler_rows) if self.has_turns else len(specs)
        episodes: list[Episode] = []
        for first in range(0, len(specs), at_once):
            rollout = self.sampler.start(specs[first : first + at_once], PolicyVersion(state.global_step), policy)
            episodes += self.judge(self.sampler.finish(rollout, policy), state)
        return episodes

    def held_out_metrics(self, episodes: Sequence[Episode]) -> Metrics:
        """Return means in which an episode counts even if it was cut off, failed or got no reward, unless excused."""
        metrics = {}
        if self.rewards:
            metrics = self.rewards.missing.held_out_means([episode for episode in episodes if not episode.is_excused])
        metrics |= episode_metrics(episodes, self.has_turns, count_failed=True)
        samples, _ = self._config.held_out_sampling
        if self.rewards and samples > 1:
            metrics |= pass_metrics(episodes, samples, self.rewards.pass_reward)
        return metrics

    def judge(self, own_episodes: list[Episode], state: TrainerState) -> list[Episode]:
        """Take this rank's share of a batch's episodes, and return all the batch's episodes with their rewards."""
        rewards = self.rewards
        if rewards is None:
            episodes = self._gather(own_episodes)
        elif rewards.reads_environments:  # environments cannot leave their process
            with failing_together(self._ranks):
                rewards.score(own_episodes, state)
            episodes = self._gather(own_episodes)
        else:
            # One rank scores them all, so that a stateful or random reward does not depend on the number of ranks.
            unscored = self._gather(own_episodes)
            episodes = on_first_rank(self._ranks, lambda: rewards.score(unscored, state))
        _notify_of_failure(episodes)
        self._notify_of_unlike_openings(episodes)
        return episodes

    def _gather(self, own_episodes: list[Episode]) -> list[Episode]:
        """Release this rank's environments, and return the episodes of all ranks."""
        for episode in own_episodes:
            if episode.outcome:
                if episode.outcome.release:
                    episode.outcome.release()
                episode.outcome = replace(episode.outcome, environment=None, release=None)
        return [episode for share in self._ranks.gather(own_episodes) for episode in share]

    def _notify_of_unlike_openings(self, episodes: Sequence[Episode]) -> None:
        for group in groups_of(episodes):
            observations = list(dict.fromkeys(episode.outcome.observation for episode in group if episode.outcome))
            if len(observations) > 1 and not self._has_noted_openings:
                self._has_noted_openings = True
                first, second = map(_described, observations[:2])
                notify(
                    f"the episodes of one group open differently, as with {first!r:.80} and "
                    f"{second!r:.80}, so their rewards compare unlike tasks. Give reset the parameter seed, "
                    "which a group shares, and draw the whole task from it, as with random.Random(seed)"
                )


def _described(observation: Pieces) -> str:
    return "".join(piece if isinstance(piece, str) else "[an image]" for piece in observation)


def _notify_of_failure(episodes: Sequence[Episode]) -> None:
    failed = next((episode for episode in episodes if episode.failure), None)
    if failed:
        in_evaluation = "leaves them out" if failed.is_excused else "counts them as having no reward"
        notify(
            f"an episode has failed: {failed.failure}. Such episodes are not trained on, and an evaluation "
            f"{in_evaluation}. failed_frac counts them, and a run's samples.jsonl has each one's cause"
        )

"""Implement GRPO and the other kinds of reinforcement learning without a critic."""

import torch
from torch import Tensor

from isograd import losses
from isograd.config.options.online import GRPOConfig
from isograd.engine.policy import Policy
from isograd.rollout.episode import Episode
from isograd.rollout.source import Batch
from isograd.train.inputs import Inputs
from isograd.train.methods.advantages import add_advantages, add_reference_kl, token_rewards
from isograd.train.methods.sampled import RewardMethod


class GRPO(RewardMethod):
    """Takes a reply's advantage from its reward relative to its group or, as in REINFORCE++, from its return."""

    def __init__(self, config: GRPOConfig, inputs: Inputs) -> None:
        super().__init__(config, inputs, supplies=["advantages"])
        self._config = config

    def prepare(self, batch: Batch, policy: Policy) -> Batch:
        """Add `advantages`."""
        config = self._config
        batch = self.add_old_logprobs(batch, policy)
        batch = self.add_ref_logprobs(batch, policy)
        batch = add_reference_kl(batch, config)
        rewards = token_rewards(batch, config)
        if config.advantage == "return":
            assert config.gamma is not None
            advantages, _ = losses.discounted_returns(rewards, gamma=config.gamma)
        else:
            advantages = self._group_advantages(batch, rewards)
        return add_advantages(batch, advantages, config.whiten)

    def _group_advantages(self, batch: Batch, rewards: list[Tensor]) -> list[Tensor]:
        """Return each episode's advantage over its group, at each of its tokens. It is 0 if it has no reward."""
        options = self._config.model_dump(include={"baseline", "scale", "skip_zero_std", "singleton"})
        options |= {"eps": self._config.scale_eps, "ddof": self._config.scale_ddof}
        rewarded = [index for index, episode in enumerate(batch.episodes) if episode.reward is not None]
        advantages = torch.zeros(len(rewards), dtype=torch.float64)
        if rewarded:
            totals = [_total(batch.episodes[index], rewards[index]) for index in rewarded]
            groups = [batch.episodes[index].group for index in rewarded]
            weights = [batch.episodes[index].prompt.weight for index in rewarded]
            advantages[rewarded] = losses.group_advantages(totals, groups, weights=weights, **options)
        return [advantage.expand(len(reply)) for advantage, reply in zip(advantages, rewards, strict=True)]


def _total(episode: Episode, rewards: Tensor) -> float:
    """Return an episode's total reward. An episode with no tokens to carry its reward still enters the baseline."""
    return float(rewards.sum()) if len(rewards) else (episode.reward or 0.0)

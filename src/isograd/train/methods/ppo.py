"""Implement PPO, which is reinforcement learning with a critic."""

from isograd import losses
from isograd.config.options.online import PPOConfig
from isograd.engine.policy import Policy
from isograd.rollout.source import Batch
from isograd.train.inputs import Inputs
from isograd.train.methods.advantages import add_advantages, add_reference_kl, token_rewards
from isograd.train.methods.base import add_inputs, add_outputs
from isograd.train.methods.objective import aggregation_of
from isograd.train.methods.sampled import RewardMethod


class PPO(RewardMethod):
    """Estimates advantages by GAE, from a value head on the policy's own last hidden state."""

    def __init__(self, config: PPOConfig, inputs: Inputs) -> None:
        super().__init__(config, inputs, supplies=["advantages", "returns", "values", "old_values"])
        aggregation = aggregation_of(config, inputs.encoder.max_length)
        self.loss += losses.ValueLoss(aggregation, config.value_coef, config.value_clip)
        self.value_lr = config.value_lr
        self._config = config

    def prepare(self, batch: Batch, policy: Policy) -> Batch:
        """Add `old_values`, `returns` and `advantages`."""
        config = self._config
        assert config.gamma is not None
        batch = self.add_ref_logprobs(batch, policy)
        batch = add_outputs(batch, policy.engine, old_logprobs="logprobs", old_values="values")
        batch = add_reference_kl(batch, config)
        rewards = token_rewards(batch, config)
        values = [example.inputs["old_values"] for example in batch.examples]
        advantages, returns = losses.gae(
            rewards, values, gamma=config.gamma, lam=config.lam, lam_returns=config.lam_returns
        )
        return add_advantages(add_inputs(batch, returns=returns), advantages, config.whiten)

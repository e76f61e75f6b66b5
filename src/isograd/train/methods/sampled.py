"""Provide the base classes of the methods that train on the policy's own samples."""

from collections.abc import Sequence

from isograd.config.options.online import RLConfig, SamplingConfig
from isograd.core.errors import notify, require
from isograd.engine.policy import Policy
from isograd.models.moe.routing import router_shape
from isograd.rollout.source import Batch, Metrics
from isograd.sequences.packing import BITWISE_BUDGET, STRETCH
from isograd.train.inputs import Inputs
from isograd.train.methods.base import Method, UnitSizes, add_outputs, add_outputs_of_other_model
from isograd.train.methods.objective import build_objective
from isograd.train.methods.reference import Reference
from isograd.train.methods.rollout_source import build_rollouts
from isograd.train.schedule import Schedule

_LOGPROBS = ("old_logprobs", "sampler_logprobs", "ref_logprobs")


class SampledMethod(Method):
    """Samples its batches, and adds the old policy's and the reference's log-probabilities if anything reads them.

    supplies: the other inputs that the subclass adds for the loss.
    reads: the log-probabilities that the subclass reads itself.
    """

    def __init__(
        self, config: SamplingConfig, inputs: Inputs, supplies: Sequence[str], reads: Sequence[str] = ()
    ) -> None:
        objective = build_objective(config, inputs, [*supplies, *_LOGPROBS])
        self.loss = objective.loss
        if config.lag and config.loss and not config.on_policy and config.rules.checks_options:
            require(
                "sampler_logprobs" in objective.reads,
                f"{config.loss} does not read sampler_logprobs, so nothing corrects for the older weights of --lag. "
                "Weigh its tokens by them, or add --on-policy to train as if the samples were fresh",
            )
        if config.samples_with_other_numbers and config.loss and "sampler_logprobs" not in objective.reads:
            notify(f"{config.loss} does not read sampler_logprobs, so it does not correct for the sampler's rounding")
        has_no_experts = config.replay_routes and not router_shape(inputs.encoder.config)
        require(not has_no_experts, "replay_routes applies only to a mixture-of-experts model: remove it")
        # With a ratio of 1, the training pass supplies its own old log-probabilities.
        loss_reads_old = "old_logprobs" in objective.reads and not config.ratio_is_one
        self._needs_old_logprobs = loss_reads_old or "old_logprobs" in reads
        self._reference = Reference(config, inputs, needed="ref_logprobs" in {*objective.reads, *reads})
        self.measures_from_start = self._reference.is_starting_model
        self.frozen_models = self._reference.frozen_models
        self.uses_builtin_sampler = not config.uses_vllm
        self._sampling, self._max_length = config, inputs.encoder.max_length
        self.source = build_rollouts(config, inputs)

    def unit_sizes(self) -> UnitSizes:
        """Return the sizes if every reply is as long as allowed. If tools add more, the engine plans again."""
        group_size, reply = self._sampling.group_size, self._sampling.episode_tokens
        prompt = max(self.source.data.lengths)
        longest = sequence = min(prompt + reply, self._max_length)
        if self._sampling.bitwise:
            longest = max(sequence, min(group_size * sequence, BITWISE_BUDGET))
        if group_size == 1:
            return UnitSizes(longest)
        mostly_prompt = min(sequence, 2 * prompt)  # only such a sequence stretches a micro-batch
        return UnitSizes(longest, stretched=min(prompt + group_size * reply, STRETCH * mostly_prompt))

    def before_training(self, policy: Policy, schedule: Schedule) -> None:
        """Load the reference."""
        self._reference.keep_loaded(policy)

    def add_old_logprobs(self, batch: Batch, policy: Policy) -> Batch:
        """Add `old_logprobs`, which are the policy's log-probabilities before any step on this batch."""
        return add_outputs(batch, policy.engine, old_logprobs="logprobs") if self._needs_old_logprobs else batch

    def add_ref_logprobs(self, batch: Batch, policy: Policy) -> Batch:
        """Add `ref_logprobs`, which are the reference's log-probabilities."""
        if not self._reference.needed:
            return batch
        with self._reference.running(policy) as engine:
            return add_outputs_of_other_model(batch, engine, ref_logprobs="logprobs")


class RewardMethod(SampledMethod):
    """Trains on rewarded episodes, and is evaluated by the reward of its held-out replies."""

    def __init__(self, config: RLConfig, inputs: Inputs, supplies: Sequence[str]) -> None:
        reads = ("old_logprobs", "ref_logprobs") if config.kl_reward_coef or config.track_kl else ()
        super().__init__(config, inputs, supplies, reads)

    def evaluate(self, batch: Batch, policy: Policy) -> Metrics:
        """Return the held-out rewards. `loss` is minus the reward, so that lower is better for every method."""
        if "reward" not in batch.metrics:  # some episodes have no reward, and no value stands in for it
            return batch.metrics
        return {"loss": -batch.metrics["reward"], **batch.metrics}

"""Implement DPO and the other objectives on preference pairs."""

from dataclasses import replace

from torch import Tensor

from isograd.config.options.offline import DPOConfig
from isograd.engine.engine import Engine
from isograd.engine.policy import Policy
from isograd.rollout.source import Batch, RecordSource
from isograd.train.inputs import Inputs
from isograd.train.methods.base import Method, UnitSizes
from isograd.train.methods.objective import build_objective
from isograd.train.methods.reference import Reference
from isograd.train.methods.rollout_source import build_records
from isograd.train.schedule import Schedule


class DPO(Method):
    """Makes the chosen reply likelier than the rejected one. A pair's reference log-probabilities are computed once."""

    source: RecordSource

    def __init__(self, config: DPOConfig, inputs: Inputs) -> None:
        objective = build_objective(config, inputs, ["ref_logprobs"], paired=True)
        self.loss = objective.loss
        self._reference = Reference(config, inputs, needed="ref_logprobs" in objective.reads)
        self.source = build_records(config, inputs, "preference")
        self.uses_builtin_sampler = config.has_reward
        self.measures_from_start = self._reference.is_starting_model
        self._ref_logprobs: dict[tuple[bool, int], tuple[Tensor, Tensor]] = {}  # by (held out, record)

    def unit_sizes(self) -> UnitSizes:
        """Return the sizes of a unit, which is both sides of a pair."""
        return UnitSizes(2 * self.source.longest_sequence, self.source.data.largest_tree)

    def before_training(self, policy: Policy, schedule: Schedule) -> None:
        """Run the reference over the pairs still to come, so that no second model is held during training."""
        if not self._reference.frozen_models:
            self._reference.keep_loaded(policy)
            return
        # Until the first step the policy is its own reference.
        engine = policy.engine if self._reference.is_starting_model else self._reference.load()
        for batch in schedule.batches():
            self._cache_ref_logprobs(self.source.batch(batch.indices), engine)
        self._cache_ref_logprobs(self.source.batch(range(len(self.source.eval_data)), held_out=True), engine)

    def prepare(self, batch: Batch, policy: Policy) -> Batch:
        """Add `ref_logprobs`."""
        if not self._reference.needed:
            return batch
        if self._reference.is_in_policy:
            with self._reference.running(policy) as engine:
                self._cache_ref_logprobs(batch, engine)
        pairs = []
        for index, (chosen, rejected) in zip(batch.indices, batch.examples, strict=True):
            ref_chosen, ref_rejected = self._ref_logprobs[batch.held_out, index]
            pairs.append((chosen.with_inputs(ref_logprobs=ref_chosen), rejected.with_inputs(ref_logprobs=ref_rejected)))
        return replace(batch, examples=pairs)

    def _cache_ref_logprobs(self, batch: Batch, reference: Engine) -> None:
        keys = [(batch.held_out, index) for index in batch.indices]
        new = {key: pair for key, pair in zip(keys, batch.examples, strict=True) if key not in self._ref_logprobs}
        logprobs = [output["logprobs"] for output in reference.forward(list(new.values()))]
        for key, chosen, rejected in zip(new, logprobs[0::2], logprobs[1::2], strict=True):
            self._ref_logprobs[key] = chosen, rejected

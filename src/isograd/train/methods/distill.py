"""On-policy distillation."""

from isograd.config.options.methods import DistillConfig
from isograd.engine.policy import Policy
from isograd.rollout.source import Batch
from isograd.train.inputs import Inputs
from isograd.train.methods.base import add_outputs
from isograd.train.methods.rollout_source import build_rollouts
from isograd.train.methods.sampled import SampledMethod
from isograd.train.schedule import Schedule


class Distill(SampledMethod):
    """The student samples, and moves towards the teacher on its own replies."""

    def __init__(self, config: DistillConfig, inputs: Inputs) -> None:
        teacher, self._inputs = inputs.companion(config.teacher, "teacher"), inputs
        super().__init__(config, inputs, supplies=["teacher_logprobs"])
        self.frozen_models = [*self.frozen_models, teacher]
        self.source = build_rollouts(config, inputs)

    def before_training(self, policy: Policy, schedule: Schedule) -> None:
        """Loads the teacher."""
        super().before_training(policy, schedule)
        self._teacher_engine = self._inputs.loader.frozen_engine(self._inputs.models["teacher"])
        if self.loss.divergence:
            # A whole distribution is too large to store, so the teacher runs beside the student in each micro-batch.
            self.teacher = self._teacher_engine.model

    def prepare(self, batch: Batch, policy: Policy) -> Batch:
        """Adds `teacher_logprobs`, unless the loss compares whole distributions."""
        batch = self.add_old_logprobs(batch, policy)
        batch = self.add_ref_logprobs(batch, policy)
        return batch if self.teacher else add_outputs(batch, self._teacher_engine, teacher_logprobs="logprobs")

"""Implement on-policy distillation."""

from isograd.config.options.online import DistillConfig
from isograd.engine.policy import Policy
from isograd.rollout.source import Batch
from isograd.train.inputs import Inputs
from isograd.train.methods.base import add_outputs_of_other_model
from isograd.train.methods.sampled import SampledMethod
from isograd.train.schedule import Schedule


class Distill(SampledMethod):
    """Samples replies from the student, and moves the student towards the teacher on them."""

    def __init__(self, config: DistillConfig, inputs: Inputs) -> None:
        teacher = inputs.add_model(config.teacher, "teacher")
        self._loader, self._models = inputs.loader, inputs.models  # the models may yet get new embedding rows
        super().__init__(config, inputs, supplies=["teacher_logprobs"])
        self.frozen_models = [*self.frozen_models, teacher]

    def before_training(self, policy: Policy, schedule: Schedule) -> None:
        """Load the teacher."""
        super().before_training(policy, schedule)
        self._teacher_engine = self._loader.frozen_engine(self._models["teacher"])
        if self.loss.divergence:
            # A whole distribution is too large to store, so the teacher runs beside the student in each micro-batch.
            self.teacher = self._teacher_engine.model

    def prepare(self, batch: Batch, policy: Policy) -> Batch:
        """Add `teacher_logprobs`, unless the loss compares whole distributions."""
        batch = self.add_old_logprobs(batch, policy)
        batch = self.add_ref_logprobs(batch, policy)
        return (
            batch
            if self.teacher
            else add_outputs_of_other_model(batch, self._teacher_engine, teacher_logprobs="logprobs")
        )

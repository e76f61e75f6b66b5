"""Training a reward model."""

from dataclasses import replace

from isograd.config.options.methods import RewardModelConfig
from isograd.engine.policy import Policy
from isograd.loading.scalar_head import at_scored_token
from isograd.rollout.source import Batch, Records
from isograd.sequences.example import Example
from isograd.train.inputs import Inputs
from isograd.train.methods.base import Method, UnitSizes
from isograd.train.methods.objective import build_objective


class RewardModelling(Method):
    """Raises the chosen side's score over the rejected one's. The score is a linear head at a sequence's last token."""

    source: Records

    def __init__(self, config: RewardModelConfig, inputs: Inputs) -> None:
        objective = build_objective(config, inputs, ["values", "margin"], paired=True)
        self.loss = objective.loss
        self.source = Records(
            config, inputs.encoder, inputs.in_memory, "preference", reads_margin="margin" in objective.reads
        )
        self.value_lr = config.value_lr
        self._model_config = inputs.encoder.config

    def unit_sizes(self) -> UnitSizes:
        """A unit is both sides of a pair."""
        return UnitSizes(2 * self.source.longest_sequence)

    def prepare(self, batch: Batch, policy: Policy) -> Batch:
        """Leaves one position of each side."""
        return replace(batch, examples=[tuple(map(self._at_scored_token, pair)) for pair in batch.examples])

    def _at_scored_token(self, side: Example) -> Example:
        """An input has the same value at each of a side's tokens. A side with none has the weight 0."""
        inputs = {name: float(values[0]) if len(values) else 0.0 for name, values in side.inputs.items()}
        return at_scored_token(replace(side, inputs={}), self._model_config).with_inputs(**inputs)

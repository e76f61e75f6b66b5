"""Train a reward model on preference pairs."""

from dataclasses import replace

from isograd.config.options.offline import RewardModelConfig
from isograd.engine.policy import Policy
from isograd.loading.scalar_head import at_scored_token
from isograd.rollout.source import Batch, RecordSource
from isograd.sequences.example import Example
from isograd.train.inputs import Inputs
from isograd.train.methods.base import Method, UnitSizes
from isograd.train.methods.objective import build_objective


class RewardModelling(Method):
    """Raises the chosen side's score over the rejected one's. A linear head at the last token gives the score."""

    source: RecordSource

    def __init__(self, config: RewardModelConfig, inputs: Inputs) -> None:
        objective = build_objective(config, inputs, ["values", "margin"], paired=True)
        self.loss = objective.loss
        self.source = RecordSource(
            config, inputs.encoder, inputs.in_memory, "preference", reads_margin="margin" in objective.reads
        )
        self.value_lr = config.value_lr
        self._model_config = inputs.encoder.config

    def unit_sizes(self) -> UnitSizes:
        """Return the sizes of a unit, which is both sides of a pair."""
        return UnitSizes(2 * self.source.longest_sequence)

    def prepare(self, batch: Batch, policy: Policy) -> Batch:
        """Score each side of each pair at one position only."""
        pairs = [tuple(map(self._at_scored_token, pair)) for pair in batch.examples]
        return replace(batch, examples=pairs)

    def _at_scored_token(self, side: Example) -> Example:
        """Keep only the position that gives a side's score. Its inputs are the same at every token, so one is kept."""
        # A side with no scored token has the weight 0, so any value will do.
        inputs = {name: float(values[0]) if len(values) else 0.0 for name, values in side.inputs.items()}
        return at_scored_token(replace(side, inputs={}), self._model_config).with_inputs(**inputs)

"""Implement supervised fine-tuning."""

from isograd.config.options.offline import SFTConfig
from isograd.rollout.source import RecordSource
from isograd.train.inputs import Inputs
from isograd.train.methods.base import Method, UnitSizes
from isograd.train.methods.objective import build_objective
from isograd.train.methods.rollout_source import build_records


class SFT(Method):
    """Minimises the negative log-likelihood of each record's scored tokens."""

    source: RecordSource

    def __init__(self, config: SFTConfig, inputs: Inputs) -> None:
        self.loss = build_objective(config, inputs).loss
        self.source = build_records(config, inputs, "supervised")
        self.uses_builtin_sampler = config.has_reward

    def unit_sizes(self) -> UnitSizes:
        """Return the sizes of a unit, which is one record."""
        return UnitSizes(self.source.longest_sequence, self.source.data.largest_tree)

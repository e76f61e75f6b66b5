"""Batches straight from a data set."""

from collections.abc import Sequence
from functools import partial

from isograd.config.options.methods import MethodConfig
from isograd.data.records.formats import Use
from isograd.data.sets import Examples
from isograd.engine.policy import Policy
from isograd.inputs import Inputs
from isograd.rollout.source import Batch, BatchIndices, Source, TrainerState


class Records(Source):
    """Supervised or labelled examples, or preference pairs."""

    data: Examples

    def __init__(self, config: MethodConfig, inputs: Inputs, use: Use, reads_margin: bool = False) -> None:
        self._paired = use == "preference"
        self._max_length = inputs.encoder.max_length
        read = partial(Examples, config, inputs.encoder, use, in_memory=inputs.in_memory, reads_margin=reads_margin)
        self.open_data(config, read)

    def collect(self, round_indices: Sequence[BatchIndices], policy: Policy, state: TrainerState) -> list[Batch]:
        """The policy plays no part."""
        return [self.batch(batch.indices) for batch in round_indices]

    def held_out(self, policy: Policy, state: TrainerState) -> Batch:
        """The policy plays no part."""
        return self.batch(range(len(self.eval_data)), held_out=True)

    @property
    def longest_sequence(self) -> int:
        """Of `data`, after truncation."""
        return min(max(self.data.lengths), self._max_length)

    def batch(self, indices: Sequence[int], held_out: bool = False) -> Batch:
        """These records of `data`, or of `eval_data`."""
        data = self.eval_data if held_out else self.data
        if self._paired:
            return Batch([tuple(data[index]) for index in indices], indices, held_out=held_out)
        return Batch([example for index in indices for example in data[index]], indices, held_out=held_out)

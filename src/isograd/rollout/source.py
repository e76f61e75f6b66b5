"""Define the batches that the training loop takes, and the source that it takes them from."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple, Self

import numpy as np
from typing_extensions import override

from isograd.config.options.method import MethodConfig
from isograd.config.options.training import TrainConfig
from isograd.data.base import DataSet
from isograd.data.read.in_memory import InMemory
from isograd.data.records.formats import Use
from isograd.data.sets import ExampleSet
from isograd.data.tokenize.encoder import Encoder
from isograd.engine.policy import Policy, Weights
from isograd.rollout.episode import Episode
from isograd.sequences.example import Example

Metrics = dict[str, float]


class BatchIndices(NamedTuple):
    """Names the records of the run's batch of this number. Dynamic sampling may also draw the `spare` ones."""

    number: int
    indices: list[int]
    spare: Sequence[int] = ()


class PolicyVersion(NamedTuple):
    """Identifies the weights that sample a rollout: those of the policy after `step` steps.

    weights: a copy of them. None means the policy's own, which must then not change until the rollout has ended.
    is_past: whether the policy had taken further steps before the rollout started, as it has in a resumed run.
    """

    step: int
    weights: Weights | None = None
    is_past: bool = False


class Round(NamedTuple):
    """Holds the batches that are collected at once, and the weights that sample them. `Schedule` explains rounds."""

    batches: list[BatchIndices]
    version: PolicyVersion


class TrainerState(NamedTuple):
    """Holds the steps taken and the steps in all. Reward functions get it, so its names are TRL's."""

    global_step: int
    max_steps: int


@dataclass(frozen=True)
class Batch:
    """Holds what one optimiser step trains on, or what one evaluation measures.

    examples: `Example`s, or (chosen, rejected) pairs of them.
    indices: the indices of its records in the data.
    episodes: if it was sampled, the episode behind each example.
    metrics: what the source measured, such as the mean reward.
    temperature: the temperature at which it was sampled, and so at which it is trained.
    """

    examples: Sequence[Any]
    indices: Sequence[int] = ()
    episodes: Sequence[Episode] = ()
    metrics: Metrics = field(default_factory=dict)
    temperature: float = 1.0
    held_out: bool = False

    def repeated(self) -> Self:
        """Return the batch for another step on it, which takes no time to sample."""
        return replace(self, metrics=self.metrics | {"sample_time": 0.0})


class BatchSource(ABC):
    """Supplies a method's batches. The step alone decides a batch's records, so a source has no state to save.

    reward_signs: for each part of the reward that it trains on, 1 if more is better, and -1 if less is.
    judge: the fingerprint of the model of --judge and its instructions, if there is one.
    """

    data: DataSet[Any]
    eval_data: DataSet[Any]
    reward_signs: Mapping[str, int] = MappingProxyType({})
    judge: dict[str, str] | None = None

    def open_data(self, config: TrainConfig, read: Callable[..., DataSet[Any]]) -> None:
        """Set `data` and `eval_data`. `read` opens a data set, and takes the keyword `held_out`."""
        self.data = read(held_out=False)
        if config.eval_split:
            self.eval_data = self.data.hold_out(config.eval_split, config.seed)
        else:
            self.eval_data = read(held_out=True)
            self.eval_data.leave_out_prompts_of(self.data)

    @property
    def data_sets(self) -> list[DataSet[Any]]:
        """Return `data`, and `eval_data` if it has any records."""
        return [data for data in (self.data, self.eval_data) if len(data)]

    def tokenize(self, used: np.ndarray) -> None:
        """Tokenise the items of `data` that this mask marks, and all of `eval_data`, or start to if they are many."""
        self.data.prepare(used)
        self.eval_data.prepare()
        if self.eval_data.files:  # the first evaluation comes at once
            self.eval_data.finish()

    def finish_tokenising(self, reason: str) -> None:
        """Wait for the tokenising, for a decision that depends on every record. `reason` says which."""
        for data in self.data_sets:
            data.finish(reason)

    def check(self) -> None:  # noqa: B027
        """Check that the run can get all its batches. It is called after `tokenize`, before the weights load."""

    def start(self, rounds: Sequence[Round], policy: Policy) -> None:  # noqa: B027
        """Start sampling those of these rounds that have not started. It is called before each step, for --lag."""

    @abstractmethod
    def collect(self, round_indices: Sequence[BatchIndices], policy: Policy, state: TrainerState) -> list[Batch]:
        """Return the batches of one round. The current policy samples them, unless `start` has begun the round."""

    @abstractmethod
    def held_out(self, policy: Policy, state: TrainerState) -> Batch:
        """Return all of `eval_data` as one batch."""

    def close(self) -> None:
        """Release the source's resources at the end of the run."""
        self.data.close()
        self.eval_data.close()


class RecordSource(BatchSource):
    """Supplies batches straight from a data set: supervised examples, labelled replies or preference pairs."""

    data: ExampleSet

    def __init__(
        self,
        config: MethodConfig,
        encoder: Encoder,
        in_memory: Mapping[str, InMemory],
        use: Use,
        reads_margin: bool = False,
    ) -> None:
        self._paired = use == "preference"
        self._max_length = encoder.max_length
        read = partial(ExampleSet, config, encoder, use, in_memory=in_memory, reads_margin=reads_margin)
        self.open_data(config, read)

    @override
    def collect(self, round_indices: Sequence[BatchIndices], policy: Policy, state: TrainerState) -> list[Batch]:
        return [self.batch(batch.indices) for batch in round_indices]

    @override
    def held_out(self, policy: Policy, state: TrainerState) -> Batch:
        return self.batch(range(len(self.eval_data)), held_out=True)

    @property
    def longest_sequence(self) -> int:
        """Return the longest tokenised sequence's length, after truncation. The engine adapts to a longer one."""
        return min(max(self.data.lengths), self._max_length)

    def batch(self, indices: Sequence[int], held_out: bool = False) -> Batch:
        """Return the batch of these records of `data`, or of `eval_data`."""
        data = self.eval_data if held_out else self.data
        records = [[with_source(example, data.source_of(index)) for example in data[index]] for index in indices]
        examples = list(map(tuple, records)) if self._paired else [example for (example,) in records]
        return Batch(examples, indices, held_out=held_out)


def with_source(example: Example, source: str | None) -> Example:
    """Return an example whose loss is also reported as part of `by/SOURCE/loss`, if it has a source."""
    return replace(example, tags=(f"by/{source}",)) if source else example

"""What the training loop takes its batches from."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from isograd.config.options.methods import MethodConfig
from isograd.config.options.training import TrainConfig
from isograd.data.read.in_memory import InMemory
from isograd.data.records.formats import Use
from isograd.data.sets import DataSet, Examples
from isograd.data.tokenize.encoder import Encoder
from isograd.engine.policy import Policy, Weights
from isograd.rollout.episode import Episode

Metrics = dict[str, float]


class BatchIndices(NamedTuple):
    """The run's batch of this number, as indices into the data. `spare` are those that dynamic sampling may draw."""

    number: int
    indices: list[int]
    spare: Sequence[int] = ()


class Version(NamedTuple):
    """The policy after so many steps.

    weights: from `copy_weights`. None for the policy's own, which must then not change until the rollout has ended.
    is_past: the policy had moved on even before the rollout started, as it has in a resumed run.
    """

    step: int
    weights: Weights | None = None
    is_past: bool = False


class Round(NamedTuple):
    """Batches that are collected at once, and the weights that sample them."""

    batches: list[BatchIndices]
    version: Version


class TrainerState(NamedTuple):
    """The steps taken, and the steps in all. Reward functions get it under TRL's names."""

    global_step: int
    max_steps: int


@dataclass(frozen=True)
class Batch:
    """What one step trains on.

    examples: `Example`s, or (chosen, rejected) pairs of them.
    indices: its records in the data.
    episodes: if it was sampled, one for each example.
    metrics: what the source has to say of it, such as the mean reward.
    temperature: at which it was sampled, and so at which it is trained.
    """

    examples: Sequence[Any]
    indices: Sequence[int] = ()
    episodes: Sequence[Episode] = ()
    metrics: Metrics = field(default_factory=dict)
    temperature: float = 1.0
    held_out: bool = False

    def repeated(self) -> Self:
        """For another step on the same batch, which takes no time to sample."""
        return replace(self, metrics=self.metrics | {"sample_time": 0.0})


class Source(ABC):
    """Which records a batch holds follows from the step alone, so a source has no position to save."""

    data: DataSet[Any]
    eval_data: DataSet[Any]

    def open_data(self, config: TrainConfig, read: Callable[..., DataSet[Any]]) -> None:
        """Set `data` and `eval_data`. `read` makes a data set, and takes the keyword `held_out`."""
        self.data = read(held_out=False)
        if config.eval_split:
            self.eval_data = self.data.hold_out(config.eval_split, config.seed)
        else:
            self.eval_data = read(held_out=True)
            self.eval_data.leave_out_prompts_of(self.data)

    @property
    def data_sets(self) -> list[DataSet[Any]]:
        """`data`, and `eval_data` if there is any."""
        return [data for data in (self.data, self.eval_data) if len(data)]

    def tokenize(self, used: np.ndarray) -> None:
        """Make ready the records of `data` that this mask marks, and all of `eval_data`."""
        self.data.prepare(used)
        self.eval_data.prepare()
        for data in self.data_sets:
            data.report()

    def check(self) -> None:  # noqa: B027
        """After `tokenize`, and before weights load: refuse a run that could not get all its batches."""

    def start(self, rounds: Sequence[Round], policy: Policy) -> None:  # noqa: B027
        """Before each step of a run with a lag: begin those of the coming rounds that have not begun."""

    @abstractmethod
    def collect(self, round_indices: Sequence[BatchIndices], policy: Policy, state: TrainerState) -> list[Batch]:
        """The batches of one round, all from the policy as it is now, unless `start` has begun it."""

    @abstractmethod
    def held_out(self, policy: Policy, state: TrainerState) -> Batch:
        """All of `eval_data`."""

    def close(self) -> None:  # noqa: B027
        """The run is over."""


class Records(Source):
    """Supervised or labelled examples, or preference pairs."""

    data: Examples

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
        read = partial(Examples, config, encoder, use, in_memory=in_memory, reads_margin=reads_margin)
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

"""Which records and which learning rate each step gets: pure functions of the options and the step."""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from isograd.config.base import TrainConfig
from isograd.config.methods import SamplingConfig


class Draw(NamedTuple):
    """The run's batch of this number, as indices into the data."""

    number: int
    indices: list[int]


class Schedule:
    """Steps come in rounds. A round draws its batches at once, as a rollout needs, and may use each again."""

    def __init__(self, config: TrainConfig, records: int) -> None:
        self._config, self._records = config, records
        self._per_epoch = math.ceil(records / config.batch_size)
        self._per_round, self.passes = 1, 1
        if isinstance(config, SamplingConfig):
            self._per_round, self.passes = config.steps_per_rollout, config.rollout_epochs
        self._batches = math.inf if config.steps else (config.epochs or 1) * self._per_epoch
        self.steps = config.steps or int(self._batches) * self.passes

    def rounds(self, steps_done: int = 0) -> Iterator[list[Draw]]:
        for step in range(steps_done, self.steps, self._per_round * self.passes):
            first = step // self.passes
            count = min(self._per_round, self.steps - step, self._batches - first)
            yield [self._draw(number) for number in range(first, first + int(count))]

    def records_used(self) -> np.ndarray:
        """A mask over the data."""
        used = np.zeros(self._records, bool)
        for draws in self.rounds():
            for draw in draws:
                used[draw.indices] = True
                if draw.number + 1 == self._per_epoch:
                    return used
        return used

    def between_rounds(self, steps_done: int) -> bool:
        return steps_done % (self._per_round * self.passes) == 0

    def _draw(self, number: int) -> Draw:
        epoch, place = divmod(number, self._per_epoch)
        size = self._config.batch_size
        order = _order(self._records, self._config.seed, epoch) if self._config.shuffle else range(self._records)
        return Draw(number, [int(index) for index in order[place * size : (place + 1) * size]])

    def rate_factor(self, step: int) -> float:
        """For step 1, 2, ... No step gets the rate 0, which would waste its batch."""
        warmup = self._config.warmup_steps
        if step <= warmup:
            return step / warmup
        progress = (step - warmup - 1) / (self.steps - warmup)
        factors = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
        return factors[self._config.lr_decay]


@lru_cache(maxsize=1)
def _order(records: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(records)

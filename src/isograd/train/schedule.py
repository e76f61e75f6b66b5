"""Which records and which learning rate each step gets: pure functions of the options and the step."""

import copy
import math
from collections.abc import Iterator, Sequence
from itertools import accumulate, cycle, islice

import numpy as np

from isograd.config.options.methods import MethodConfig
from isograd.config.options.training import TrainConfig
from isograd.core.errors import require
from isograd.rollout.source import BatchIndices


class Order:
    """sizes: the records of each entry of --data. With --data-weights, an epoch draws from each its share of their sum.

    An entry that is drawn from more often than it has records goes round again. One that is drawn from less often
    goes on in the next epoch where it stopped.
    """

    def __init__(self, config: TrainConfig, sizes: Sequence[int]) -> None:
        self._config, self._sizes = config, sizes
        self.records = sum(sizes)
        self._draws: list[int] = []  # from each entry in an epoch, if they are mixed by weight
        if weights := config.data_weights:
            for entry, size in zip(config.data, sizes, strict=True):
                require(size, f"{entry} has no record left to draw, but has a weight. Lower --eval-split")
            self._draws = [max(round(self.records * weight / sum(weights)), 1) for weight in weights]
        self._latest: tuple[int, np.ndarray] | None = None

    def __len__(self) -> int:
        """The draws of an epoch."""
        return sum(self._draws) or self.records

    def of_epoch(self, epoch: int) -> np.ndarray:
        """Indices into the data."""
        if self._latest is None or self._latest[0] != epoch:
            self._latest = epoch, self._mixed(epoch) if self._draws else self._one_pass(self.records, epoch)
        return self._latest[1]

    def _one_pass(self, records: int, *stream: int) -> np.ndarray:
        if not self._config.shuffle:
            return np.arange(records)
        return np.random.default_rng([self._config.seed, *stream]).permutation(records)

    def _mixed(self, epoch: int) -> np.ndarray:
        """Each entry's draws are spread evenly, so that every batch has nearly its share."""
        indices, times = [], []
        starts = accumulate(self._sizes, initial=0)
        for entry, (size, draws, start) in enumerate(zip(self._sizes, self._draws, starts, strict=False)):
            first_pass, skipped = divmod(epoch * draws, size)
            passes = range(first_pass, first_pass + (skipped + draws) // size + 1)
            stream = np.concatenate([self._one_pass(size, number, entry + 1) for number in passes])
            indices.append(start + stream[skipped : skipped + draws])
            times.append((np.arange(draws) + 0.5) / draws)
        return np.concatenate(indices)[np.argsort(np.concatenate(times), kind="stable")]


_SPARE = 2**31  # a stream of random numbers apart from those of the epochs
_EVALUATIONS_FOR_BEST = 10


class Schedule:
    """Steps come in rounds. A round collects its batches at once, as a rollout does, and may use each again."""

    def __init__(self, config: MethodConfig, sizes: Sequence[int]) -> None:
        """sizes: the records of each entry of --data."""
        self._config, self._order = config, Order(config, sizes)
        self._batches_per_epoch = math.ceil(len(self._order) / config.batch_size)
        self._steps_per_round = config.batches_per_round * config.passes_per_round
        self._steps_done = 0
        if config.steps:
            self.steps = self._max_batches = config.steps
        else:
            assert config.epochs is not None
            self._max_batches = config.epochs * self._batches_per_epoch
            self.steps = self._max_batches * config.passes_per_round

    def round_after(self, steps_done: int) -> list[BatchIndices]:
        """The batches of the round that starts after this step.

        The last round may be short. But where --steps ends a run within a round and --save-every keeps its last
        checkpoint, that holds the rest of the round, so that the run can be made longer as if it had never stopped.
        """
        first, count = steps_done // self._config.passes_per_round, self._config.batches_per_round
        if not (self._config.steps and self._config.save_every):
            count = min(count, self.steps - steps_done, self._max_batches - first)
        return [self._batch(number) for number in range(first, first + count)]

    def after(self, steps_done: int) -> "Schedule":
        """The same schedule for a run that resumes after this step. Its `batches` are those that are left."""
        rest = copy.copy(self)
        rest._steps_done = steps_done
        return rest

    def batches(self) -> Iterator[BatchIndices]:
        """The batches of the whole run or, for a schedule from `after`, those of the rounds that are not finished."""
        for steps_done in range(self.round_start(self._steps_done), self.steps, self._steps_per_round):
            yield from self.round_after(steps_done)

    def records_used(self) -> np.ndarray:
        """A mask over the data."""
        used = np.zeros(self._order.records, bool)
        for batch in self.batches():
            if batch.number == self._batches_per_epoch:
                return np.ones_like(used)
            used[[*batch.indices, *batch.spare]] = True
        return used

    def round_start(self, steps_done: int) -> int:
        """The steps that were done when the current round began."""
        return steps_done - steps_done % self._steps_per_round

    def version_of(self, round_start: int) -> int:
        """The steps taken by the weights that sample the round which starts after this step."""
        return max(round_start - self._config.steps_behind, 0)

    def rounds_under_way(self, steps_done: int) -> range:
        """The starts of the rounds that are yet to be collected, though their weights have been reached.

        Some may lie past the run's end. Their weights are kept all the same, since it may be made longer.
        """
        if not self._config.steps_behind:
            return range(0)
        next_start = steps_done + -steps_done % self._steps_per_round
        return range(next_start, steps_done + self._config.steps_behind + 1, self._steps_per_round)

    def evaluates_after(self, step: int) -> bool:
        """Every --eval-every steps, and after the last."""
        evaluations = _EVALUATIONS_FOR_BEST if self._config.keep_best else 1
        every = self._config.eval_every or math.ceil(self.steps / evaluations)
        return self._config.has_held_out and (step % every == 0 or step == self.steps)

    def saves_after(self, step: int) -> bool:
        """With --save-every: at the end of each round that passes a multiple of it, and after the last step."""
        every = self._config.save_every
        if every is None:
            return False
        passes_a_multiple = step // every > (step - self._steps_per_round) // every
        return step == self.steps or (step == self.round_start(step) and passes_a_multiple)

    def lr_factor(self, step: int) -> float:
        """For step 1, 2, ... No step gets the rate 0, which would waste its batch."""
        warmup = self._config.warmup_steps
        if step <= warmup:
            return step / warmup
        progress = (step - warmup - 1) / (self.steps - warmup)
        factors = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
        return factors[self._config.lr_decay]

    def _batch(self, number: int) -> BatchIndices:
        epoch, place = divmod(number, self._batches_per_epoch)
        size, order = self._config.batch_size, self._order.of_epoch(epoch)
        indices = order[place * size : (place + 1) * size].tolist()
        if not self._config.spare_batches:
            return BatchIndices(number, indices)
        # Drawn at random, and not from the batches to come, so that those still follow from the step alone.
        wanted = self._config.spare_batches * len(indices)
        random = np.random.default_rng([self._config.seed, _SPARE, number])
        drawn = order[random.choice(len(order), min(wanted + len(indices), len(order)), replace=False)].tolist()
        others = [index for index in drawn if index not in indices] or drawn
        return BatchIndices(number, indices, list(islice(cycle(others), wanted)))

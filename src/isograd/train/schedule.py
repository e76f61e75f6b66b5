"""Work out the records and the learning rate of each step. Both depend only on the options and the step."""

import copy
import math
from collections.abc import Iterator, Sequence
from itertools import accumulate, cycle, islice

import numpy as np

from isograd.config.options.method import MethodConfig
from isograd.config.options.training import TrainConfig
from isograd.core.errors import require
from isograd.rollout.source import BatchIndices

_SPARE = 2**31  # spare prompts are drawn from this stream of random numbers, which no epoch uses
_EVALUATIONS_FOR_BEST = 10  # a run with --keep-best and no --eval-every evaluates this many times


class Order:
    """Gives the order in which each epoch draws the records. `sizes` counts the records in each entry of --data.

    With --data-weights, an epoch draws as many records as there are in all, and each entry supplies its weighted share.
    An entry with fewer records than its share is repeated. One with more continues in the next epoch.
    """

    def __init__(self, config: TrainConfig, sizes: Sequence[int]) -> None:
        self._config, self._sizes = config, sizes
        self.records = sum(sizes)
        self._draws: list[int] = []  # with --data-weights, how many records an epoch draws from each entry
        if weights := config.data_weights:
            for entry, size in zip(config.data, sizes, strict=True):
                require(size, f"{entry} has no record left to draw, but has a weight. Lower --eval-split")
            self._draws = [max(round(self.records * weight / sum(weights)), 1) for weight in weights]
        self._latest: tuple[int, np.ndarray] | None = None  # an epoch and its order

    def __len__(self) -> int:
        """Return the number of records that an epoch draws."""
        return sum(self._draws) or self.records

    def of_epoch(self, epoch: int) -> np.ndarray:
        """Return the indices of the records that this epoch draws, in order."""
        if self._latest is None or self._latest[0] != epoch:
            order = self._mixed(epoch) if self._draws else self._one_pass(self.records, epoch)
            self._latest = epoch, order
        return self._latest[1]

    def _one_pass(self, records: int, *stream: int) -> np.ndarray:
        if not self._config.shuffle:
            return np.arange(records)
        return np.random.default_rng([self._config.seed, *stream]).permutation(records)

    def _mixed(self, epoch: int) -> np.ndarray:
        """Interleave the entries of --data evenly, so that every batch has nearly the weighted share of each."""
        indices, times = [], []
        starts = accumulate(self._sizes, initial=0)
        for entry, (size, draws, start) in enumerate(zip(self._sizes, self._draws, starts, strict=False)):
            first_pass, skipped = divmod(epoch * draws, size)
            passes = range(first_pass, first_pass + (skipped + draws) // size + 1)
            stream = np.concatenate([self._one_pass(size, number, entry + 1) for number in passes])
            indices.append(start + stream[skipped : skipped + draws])
            times.append((np.arange(draws) + 0.5) / draws)
        return np.concatenate(indices)[np.argsort(np.concatenate(times), kind="stable")]


class Schedule:
    """Says which records each step trains on, at which learning rate, and when to evaluate and to save.

    Steps come in rounds. A round collects --steps-per-rollout batches at once, and then makes --rollout-epochs passes
    over them, with one step for each batch. For a method that does not sample, a round is a single step.

    sizes: the number of records in each entry of --data.
    """

    def __init__(self, config: MethodConfig, sizes: Sequence[int]) -> None:
        self._config, self._order = config, Order(config, sizes)
        self._batches_per_epoch = math.ceil(len(self._order) / config.batch_size)
        self._steps_per_round = config.batches_per_round * config.passes_per_round
        self._steps_done = 0
        if config.steps:
            self.steps = self._max_batches = config.steps
        else:
            assert config.epochs is not None
            self._max_batches = _rounded_up(config.epochs * self._batches_per_epoch)
            self.steps = self._max_batches * config.passes_per_round

    def round_after(self, steps_done: int) -> list[BatchIndices]:
        """Return the batches of the round that starts after this many steps. The last round may be short.

        But if --steps ends a run within a round and --save-every keeps its last checkpoint, the round is collected in
        full. The checkpoint holds the rest of it, so that the run can be made longer as if it had never stopped.
        """
        first, count = steps_done // self._config.passes_per_round, self._config.batches_per_round
        if not (self._config.steps and self._config.save_every):
            count = min(count, self.steps - steps_done, self._max_batches - first)
        return [self._batch(number) for number in range(first, first + count)]

    def after(self, steps_done: int) -> "Schedule":
        """Return this schedule for a run that resumes after this many steps. Only `batches` differs."""
        rest = copy.copy(self)
        rest._steps_done = steps_done
        return rest

    def batches(self) -> Iterator[BatchIndices]:
        """Yield the batches of the whole run or, for a schedule from `after`, those of the unfinished rounds."""
        for steps_done in range(self.round_start(self._steps_done), self.steps, self._steps_per_round):
            yield from self.round_after(steps_done)

    def records_used(self) -> np.ndarray:
        """Return a boolean mask of the records that the run will use."""
        has_whole_epoch = self.steps // self._config.passes_per_round >= self._batches_per_epoch
        if has_whole_epoch and not self._config.data_weights:
            return np.ones(self._order.records, bool)
        used = np.zeros(self._order.records, bool)
        for batch in self.batches():
            if batch.number == self._batches_per_epoch:
                return np.ones_like(used)
            used[[*batch.indices, *batch.spare]] = True
        return used

    def round_start(self, steps_done: int) -> int:
        """Return the number of steps that were done when the current round began."""
        return steps_done - steps_done % self._steps_per_round

    def version_of(self, round_start: int) -> int:
        """Return the step whose weights sample the round that starts after `round_start` steps."""
        return max(round_start - self._config.steps_behind, 0)

    def rounds_under_way(self, steps_done: int) -> range:
        """With --lag, return the starts of the rounds that are not yet collected but whose weights have been reached.

        Some may lie past the run's end. Their weights are kept all the same, since the run may be made longer.
        """
        if not self._config.steps_behind:
            return range(0)
        next_start = math.ceil(steps_done / self._steps_per_round) * self._steps_per_round
        return range(next_start, steps_done + self._config.steps_behind + 1, self._steps_per_round)

    def evaluates_after(self, step: int) -> bool:
        """Return whether an evaluation is due, as it is every --eval-every steps and after the last step."""
        evaluations = _EVALUATIONS_FOR_BEST if self._config.keep_best else 1
        every = self._config.eval_every or math.ceil(self.steps / evaluations)
        return self._config.has_held_out and (step % every == 0 or step == self.steps)

    def saves_after(self, step: int) -> bool:
        """Return whether --save-every asks for a checkpoint after this step. It waits for the end of a round."""
        every = self._config.save_every
        if every is None:
            return False
        passes_a_multiple = step // every > (step - self._steps_per_round) // every
        return step == self.steps or (step == self.round_start(step) and passes_a_multiple)

    def lr_factor(self, step: int) -> float:
        """Return the learning rate's factor for a step, from 1. It is never 0, which would waste the batch."""
        config = self._config
        warmup = config.warmup_steps or _rounded_up((config.warmup_ratio or 0) * self.steps)
        if step <= warmup:
            return step / warmup
        progress = (step - warmup - 1) / (self.steps - warmup)
        factors = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
        floor = config.min_lr / config.lr if config.min_lr and config.lr else 0.0
        return floor + (1 - floor) * factors[config.lr_decay]

    def _batch(self, number: int) -> BatchIndices:
        epoch, place = divmod(number, self._batches_per_epoch)
        size, order = self._config.batch_size, self._order.of_epoch(epoch)
        indices = order[place * size : (place + 1) * size].tolist()
        if not self._config.spare_batches:
            return BatchIndices(number, indices)
        # Spare prompts are drawn at random, not taken from later batches, so that those depend on the step alone.
        wanted = self._config.spare_batches * len(indices)
        random = np.random.default_rng([self._config.seed, _SPARE, number])
        drawn = order[random.choice(len(order), min(wanted + len(indices), len(order)), replace=False)].tolist()
        others = [index for index in drawn if index not in indices] or drawn
        return BatchIndices(number, indices, list(islice(cycle(others), wanted)))


def _rounded_up(steps: float) -> int:
    """Round up to whole steps. A product such as 0.07 * 100 is 7, though as a float it is a little more."""
    return math.ceil(steps * (1 - 1e-12))

"""The order in which a run draws its records: a pure function of the options and the epoch."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from isograd.config.options.training import TrainConfig
from isograd.core.errors import require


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

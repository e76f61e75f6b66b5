"""How strictly a run takes its data. A resumed run keeps the rules of the run format in which it began."""

import numpy as np

from isograd.config.options.data import DataOptions
from isograd.config.options.methods import MethodConfig
from isograd.core.errors import InputError, notify
from isograd.data.held_out import whole_prompts


class Rules:
    """The rules of a new run.

    mends: whether data is put right where that can be done. Margins are read, and thinking is switched on for
        reasoning. Pairs whose sides are the same, a pattern's README and held-out prompts that are trained on are
        left out. A text file whose name only starts like a README's or a licence's is read.
    """

    mends = True

    def refuse(self, fault: str) -> None:
        """Deal with data that would not be trained on as it is meant."""
        raise InputError(fault)

    def held_out(self, prompts: np.ndarray, count: int, seed: int) -> np.ndarray:
        """A mask of the records to hold out, given each one's `prompt_hash`. The run's seed plays no part."""
        return whole_prompts(prompts, count)


class _Format1Rules(Rules):
    """Such a run must go on with the very records, split and loss that it has had so far."""

    mends = False
    _has_told = False

    def refuse(self, fault: str) -> None:
        if not self._has_told:
            notify("a new run would refuse this data, and isograd inspect says why. This run goes on as it began")
        self._has_told = True

    def held_out(self, prompts: np.ndarray, count: int, seed: int) -> np.ndarray:
        return np.random.default_rng(seed).permutation(len(prompts)) < count


def rules_of(options: DataOptions) -> Rules:
    """The rules for the command that has these options."""
    return _Format1Rules() if isinstance(options, MethodConfig) and options.run_format == 1 else Rules()

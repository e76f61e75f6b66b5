"""Apply a run's rules to its data. Only a resumed run of an older format has other rules than the defaults."""

import numpy as np

from isograd.core.errors import InputError, notify
from isograd.data.held_out import whole_prompts
from isograd.runs.migrate import RunRules


class DataRules:
    """Decides what happens to faulty records and which records are held out, according to a run's `RunRules`."""

    def __init__(self, rules: RunRules | None = None) -> None:
        self._rules = rules or RunRules()
        self.repairs = self._rules.repairs_data

    def refuse(self, fault: str) -> None:
        """Raise an error for data that would not be trained on as it is meant, unless the run began with such data."""
        if self._rules.checks_data:
            raise InputError(fault)
        notify("a new run would refuse this data, and isograd inspect says why. This run goes on as it began")

    def held_out(self, prompts: np.ndarray, count: int, seed: int) -> np.ndarray:
        """Return a mask of the records to hold out, given the `prompt_hash` of each."""
        if self._rules.holds_out_whole_prompts:
            return whole_prompts(prompts, count)
        return np.random.default_rng(seed).permutation(len(prompts)) < count

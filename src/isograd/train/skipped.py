"""Watch for steps that leave the weights unchanged. One may be chance, but a series means that nothing is learnt."""

import math
from collections.abc import Mapping

from isograd.core.errors import InputError, notify

_MOST_BATCHES_IN_A_ROW = 3
_NOT_FINITE = ("its gradient is not finite", "Check the loss, or lower --lr")
_NO_REPLY = (
    "none of its replies counts in the loss",
    "Check that the reward does not return None for all, and that no option leaves them all out",
)
_NO_RECORD = ("its records have no scored token", "See what is scored with isograd inspect")


class SkippedSteps:
    """Reports each skipped step, and stops a run in which they keep coming."""

    def __init__(self, steps_per_batch: int) -> None:
        self._most_in_a_row = _MOST_BATCHES_IN_A_ROW * steps_per_batch
        self.count = self._in_a_row = 0
        self._last_reason = ""

    def note(self, row: Mapping[str, float], is_sampled: bool) -> None:
        """Look at a step's metrics. `is_sampled` says whether the policy sampled the batch itself."""
        if "skipped" not in row:
            self._in_a_row = 0
            return
        self.count += 1
        reason = _NO_REPLY if is_sampled else _NO_RECORD
        if not math.isfinite(row["grad_norm"]):
            reason = _NOT_FINITE
        cause, fix = reason
        self._last_reason = f"The last step was skipped because {cause}. {fix}"
        notify(f"step {row['step']} is skipped: {cause}, so the weights stay as they were")
        if reason is not _NO_RECORD:  # that depends on the order of the data, and says nothing about later steps
            self._in_a_row += 1
        if self._in_a_row >= self._most_in_a_row:
            raise InputError(f"{self._in_a_row} steps in a row have trained nothing. {self._last_reason}")

    def nothing_trained_error(self) -> InputError:
        """Return the error for a run that has skipped all its steps."""
        return InputError(f"no step has trained anything, so no model is written. {self._last_reason}")

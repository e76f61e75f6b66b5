"""Call a Python caller's callbacks after each step, and collect their requests to save or to stop."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from isograd.core.ranks import Ranks
from isograd.parallel.together import failing_together
from isograd.runtime.event_loop import run_async
from isograd.runtime.user_code import UserFunction, name_of


class Step:
    """Tells a callback about the step that has just finished, and lets it save a checkpoint or stop the run.

    number: the step's number, counted from 1.
    metrics: the step's row of metrics.jsonl.

    Under torchrun the callbacks run on every rank, and a request from any rank counts for all.
    """

    def __init__(self, metrics: Mapping[str, Any]) -> None:
        self.number: int = metrics["step"]
        self.metrics = dict(metrics)
        self._requests: set[str] = set()

    def save(self) -> None:
        """Save a checkpoint after this step, in place of the previous one."""
        self._requests.add("save")

    def stop(self) -> None:
        """End the run after this step. It saves a checkpoint and its model, and the training call returns."""
        self._requests.add("stop")


Callback = Callable[[Step], object]


def run_callbacks(callbacks: Sequence[Callback], row: Mapping[str, Any], ranks: Ranks) -> set[str]:
    """Run the callbacks, and return what they requested on any rank: `save`, `stop`, both or neither."""
    step = Step(row)
    with failing_together(ranks):
        for callback in callbacks:
            with UserFunction.of(callback, name_of(callback)).errors():
                result = callback(step)
                if inspect.iscoroutine(result):
                    run_async(lambda: False, result)
    return set().union(*ranks.gather(step._requests))

"""What a Python caller sees of each step, and may ask for."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from isograd.core.ranks import Ranks
from isograd.parallel.together import failing_together
from isograd.runtime.event_loop import run_async
from isograd.runtime.user_code import UserFunction, name_of


class Step:
    """What a callback is given after each step.

    number: the step, from 1.
    metrics: its row of metrics.jsonl.

    Under torchrun the callbacks run on every rank, and a request from any rank counts for all.
    """

    def __init__(self, metrics: Mapping[str, Any]) -> None:
        self.number: int = metrics["step"]
        self.metrics = dict(metrics)
        self._requests: set[str] = set()

    def save(self) -> None:
        """Save a checkpoint, in place of the one before."""
        self._requests.add("save")

    def stop(self) -> None:
        """End the run here. It saves a checkpoint and its model, and the call returns."""
        self._requests.add("stop")


Callback = Callable[[Step], object]


def run_callbacks(callbacks: Sequence[Callback], row: Mapping[str, Any], ranks: Ranks) -> set[str]:
    """What they asked for, on any rank: `save`, `stop`, both or neither."""
    step = Step(row)
    with failing_together(ranks):
        for callback in callbacks:
            with UserFunction.of(callback, name_of(callback)).errors():
                result = callback(step)
                if inspect.iscoroutine(result):
                    run_async(lambda: False, result)
    return set().union(*ranks.gather(step._requests))

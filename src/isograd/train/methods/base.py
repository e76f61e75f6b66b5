"""What the training loop asks of a method."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from isograd.engine.engine import Engine
from isograd.engine.policy import Policy
from isograd.loading.pretrained import Pretrained
from isograd.losses.base import Loss
from isograd.models.language_model import LanguageModel
from isograd.rollout.source import Batch, Metrics, Source
from isograd.train.inputs import Inputs
from isograd.train.schedule import Schedule


class UnitSizes(NamedTuple):
    """What the memory plan must know of a method's examples or pairs.

    longest: the most tokens that must share a micro-batch.
    stretched: the most that would share one if memory allowed, because they have a prefix in common.
    """

    longest: int
    stretched: int = 0


class Method(ABC):
    """A way of training: where its batches come from, what it adds to them, and its loss."""

    source: Source
    loss: Loss
    teacher: LanguageModel | None = None  # runs beside the policy, for a loss on whole distributions
    value_lr: float | None = None  # if set, the policy gets a value head
    measures_from_start = False  # the model as it was at step 0 is the reference
    frozen_models: Sequence[Pretrained] = ()  # those that stay loaded beside the policy
    uses_builtin_sampler = False

    @abstractmethod
    def __init__(self, config: Any, inputs: Inputs) -> None:
        """Set `source` and `loss`. No weight is loaded yet."""

    @abstractmethod
    def unit_sizes(self) -> UnitSizes:
        """Once the data is tokenised."""

    def before_training(self, policy: Policy, schedule: Schedule) -> None:  # noqa: B027
        """Load other models here. The policy is as it is at step 0, also in a run that is resumed."""

    def prepare(self, batch: Batch, policy: Policy) -> Batch:
        """The batch, with what the loss reads beside the model's outputs: advantages, a reference's outputs."""
        return batch

    def evaluate(self, batch: Batch, policy: Policy) -> Metrics:
        """Of the held-out batch."""
        examples = self.prepare(batch, policy).examples
        return policy.engine.evaluate(examples, self.loss, temperature=batch.temperature, teacher=self.teacher)


def add_outputs(batch: Batch, engine: Engine, **outputs: str) -> Batch:
    """Run a model over a batch, and add its outputs under new names, as in `ref_logprobs="logprobs"`."""
    results = engine.forward(batch.examples, list(outputs.values()), temperature=batch.temperature)
    return add_inputs(batch, **{name: [result[output] for result in results] for name, output in outputs.items()})


def add_inputs(batch: Batch, **inputs: Sequence[Any]) -> Batch:
    """Each input holds, for each example, a number or one value for each of its scored tokens."""
    examples = [
        example.with_inputs(**{name: values[index] for name, values in inputs.items()})
        for index, example in enumerate(batch.examples)
    ]
    return replace(batch, examples=examples)

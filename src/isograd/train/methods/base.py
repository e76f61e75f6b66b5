"""Define what the training loop asks of a method, such as SFT or GRPO."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from isograd.engine.engine import Engine
from isograd.engine.policy import Policy
from isograd.loading.pretrained import Pretrained
from isograd.losses.base import Loss
from isograd.models.language_model import LanguageModel
from isograd.rollout.source import Batch, BatchSource, Metrics
from isograd.sequences.example import without_routes
from isograd.train.inputs import Inputs
from isograd.train.schedule import Schedule


class UnitSizes(NamedTuple):
    """Holds what the memory plan needs to know about a method's units: the examples or pairs that are never split.

    longest: the most tokens that must share a micro-batch.
    stretched: the most that would share one if memory allowed, because they have a prefix in common.
    """

    longest: int
    stretched: int = 0


class Method(ABC):
    """Defines a way of training: where its batches come from, what it adds to them, and its loss.

    teacher: a model that runs beside the policy in each micro-batch, for a loss on whole distributions.
    value_lr: the learning rate of a value head. If it is set, the policy gets one.
    measures_from_start: whether the reference is the model as it was at step 0.
    frozen_models: the other models that stay loaded during training, for the memory plan.
    """

    source: BatchSource
    loss: Loss
    teacher: LanguageModel | None = None
    value_lr: float | None = None
    measures_from_start = False
    frozen_models: Sequence[Pretrained] = ()
    uses_builtin_sampler = False

    @abstractmethod
    def __init__(self, config: Any, inputs: Inputs) -> None:
        """Set `source` and `loss`. No weights are loaded yet."""

    @abstractmethod
    def unit_sizes(self) -> UnitSizes:
        """Return the sizes that the memory plan needs. It is called once the data is tokenised."""

    def before_training(self, policy: Policy, schedule: Schedule) -> None:  # noqa: B027
        """Load any other models. The policy still has its weights of step 0, even in a resumed run."""

    def prepare(self, batch: Batch, policy: Policy) -> Batch:
        """Return the batch with the other inputs that the loss reads, such as advantages or a reference's outputs."""
        return batch

    def evaluate(self, batch: Batch, policy: Policy) -> Metrics:
        """Return the metrics of the held-out batch."""
        examples = self.prepare(batch, policy).examples
        metrics = policy.engine.evaluate(examples, self.loss, temperature=batch.temperature, teacher=self.teacher)
        return metrics | batch.metrics


def add_outputs(batch: Batch, engine: Engine, **outputs: str) -> Batch:
    """Run a model over a batch, and add its outputs under new names, as in `ref_logprobs="logprobs"`."""
    results = engine.forward(batch.examples, list(outputs.values()), temperature=batch.temperature)
    inputs = {name: [result[output] for result in results] for name, output in outputs.items()}
    return add_inputs(batch, **inputs)


def add_outputs_of_other_model(batch: Batch, engine: Engine, **outputs: str) -> Batch:
    """Add a reference's or a teacher's outputs. It is scored on the batch's supports, but chooses its own experts."""
    results = engine.forward(without_routes(batch.examples), list(outputs.values()), temperature=batch.temperature)
    return add_inputs(batch, **{name: [result[output] for result in results] for name, output in outputs.items()})


def add_inputs(batch: Batch, **inputs: Sequence[Any]) -> Batch:
    """Add loss inputs to a batch. Each gives every example a number, or one value for each of its scored tokens."""
    examples = []
    for index, example in enumerate(batch.examples):
        own_inputs = {name: values[index] for name, values in inputs.items()}
        examples.append(example.with_inputs(**own_inputs))
    return replace(batch, examples=examples)

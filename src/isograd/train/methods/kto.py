"""Implement KTO, which tunes on replies that are each labelled desirable or undesirable."""

from dataclasses import replace

from isograd import losses
from isograd.config.options.offline import KTOConfig
from isograd.core.errors import notify
from isograd.engine.policy import Policy
from isograd.rollout.source import Batch, RecordSource
from isograd.sequences.example import Example
from isograd.train.inputs import Inputs
from isograd.train.methods.base import Method, UnitSizes, add_inputs, add_outputs
from isograd.train.methods.objective import build_objective
from isograd.train.methods.reference import Reference
from isograd.train.schedule import Schedule

_MOST_IMBALANCE = 2


class KTO(Method):
    """Raises desirable replies above a reference point and lowers the others. The whole batch shares that point."""

    source: RecordSource

    def __init__(self, config: KTOConfig, inputs: Inputs) -> None:
        self.loss = build_objective(config, inputs, ["ref_logprobs", "desirable", "reference_point"]).loss
        self._reference = Reference(config, inputs, needed=True)
        self.measures_from_start, self.frozen_models = self._reference.is_starting_model, self._reference.frozen_models
        self.source = RecordSource(config, inputs.encoder, inputs.in_memory, "labelled")
        self._max_length = inputs.encoder.max_length
        _notify_if_unbalanced(config, sum(self.source.data.formats.values()), self.source.data.undesirable)

    def unit_sizes(self) -> UnitSizes:
        """Return the sizes of a unit, which is one record."""
        return UnitSizes(self.source.longest_sequence, self.source.data.largest_tree)

    def before_training(self, policy: Policy, schedule: Schedule) -> None:
        """Load the reference."""
        self._reference.keep_loaded(policy)

    def prepare(self, batch: Batch, policy: Policy) -> Batch:
        """Add `ref_logprobs` and `reference_point`."""
        mismatched = _mismatched(batch, self._max_length)
        with self._reference.running(policy) as reference:
            batch = add_outputs(batch, reference, ref_logprobs="logprobs")
            theirs = reference.forward(mismatched)
        ours = policy.engine.forward(mismatched)
        log_ratios = [own["logprobs"] - other["logprobs"] for own, other in zip(ours, theirs, strict=True)]
        point = losses.kto_reference_point(log_ratios, [example.weight for example in mismatched])
        return add_inputs(batch, reference_point=[point] * len(batch.examples))


def _notify_if_unbalanced(config: KTOConfig, records: int, undesirable: int) -> None:
    """Say so if one label outweighs the other. KTO's authors advise that both weigh about the same in all."""
    counts = {"desirable": records - undesirable, "undesirable": undesirable}
    weights = {label: getattr(config, f"{label}_weight") or 1.0 for label in counts}
    lighter, heavier = sorted(counts, key=lambda label: counts[label] * weights[label])
    if not counts[lighter]:
        notify(f"all {records:,} records are {heavier}, and KTO learns by contrasting the two labels. Check them")
    elif counts[heavier] * weights[heavier] > _MOST_IMBALANCE * counts[lighter] * weights[lighter]:
        balancing = counts[heavier] * weights[heavier] / counts[lighter]
        notify(
            f"{counts[lighter]:,} of {records:,} records are {lighter}, so the others outweigh them. To balance the "
            f"two, add --{lighter}-weight {balancing:.3g}"
        )


def _mismatched(batch: Batch, max_length: int) -> list[Example]:
    """Pair each record's prompt with the previous record's reply. A batch of one record gives no such pair."""
    records = [example for example in batch.examples if example.weight and len(example.targets)]
    if len(records) < 2:
        return []
    mismatched = []
    for index, record in enumerate(records):
        first = next(part for part in record.split() if len(part.targets))
        prompt = first.input_ids[: first.positions[0] + 1]
        example = Example.from_completion(prompt, records[index - 1].targets, record.weight)
        mismatched.append(replace(example, images=record.images).truncate(max_length))
    return mismatched

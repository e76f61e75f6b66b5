"""Record how far a run has come. Together with the policy's state, that determines the rest of the run."""

import io
from dataclasses import dataclass, field
from typing import Any

import torch

from isograd.engine.policy import Weights
from isograd.images.image import Image
from isograd.rollout.source import Batch
from isograd.runs.logs import LogEnds
from isograd.sequences.example import Example
from isograd.sequences.replay import Supports

# These are an example's keys in round.pt. They are part of the checkpoint format, so adding one needs a new version.
_STORED_ARRAYS = ("input_ids", "positions", "targets")
_STORED_VALUES = ("weight", "group", "inputs", "watched", "group_weight", "spans", "tags", "excluded")


@dataclass
class Position:
    """Holds a run's place in its schedule. The data order, the learning rate and every seed follow from `step`.

    step: the number of steps taken.
    batches: the batches for the rest of the current round. Earlier weights sampled them, so they cannot be made again.
    unlogged: the last step's metrics, until they are in the log together with any evaluation that is due.
    versions: with --lag, the trained weights after earlier steps, by step. They sample the coming rounds.
    has_trained: whether a step has updated the weights. Until then the run saves nothing, and replaces no earlier run.
    """

    step: int = 0
    batches: list[Batch] = field(default_factory=list)
    unlogged: dict[str, Any] | None = None
    versions: dict[int, Weights] = field(default_factory=dict)
    has_trained: bool = False

    @property
    def log_ends(self) -> LogEnds:
        """Return where the logs end at this position. A round logs the samples of all its steps when it starts."""
        logged = self.step - 1 if self.unlogged else self.step
        return LogEnds(trained=self.step, logged=logged, sampled=self.step + len(self.batches))


def batches_to_bytes(batches: list[Batch]) -> bytes:
    """Serialise batches as tensors and plain values only, so that loading them runs no code."""
    stored = [
        {
            "examples": list(map(_example_to_dict, batch.examples)),
            "metrics": batch.metrics,
            "temperature": batch.temperature,
        }
        for batch in batches
    ]
    buffer = io.BytesIO()
    torch.save(stored, buffer)
    return buffer.getvalue()


def batches_from_bytes(data: bytes) -> list[Batch]:
    """Load the batches that `batches_to_bytes` serialised."""
    batches = []
    for stored in torch.load(io.BytesIO(data), weights_only=True):
        examples = [_example_from_dict(fields) for fields in stored.pop("examples")]
        batches.append(Batch(examples, **stored))
    return batches


def _example_to_dict(example: Example) -> dict[str, Any]:
    arrays = {name: torch.tensor(getattr(example, name)) for name in _STORED_ARRAYS}
    stored = arrays | {name: getattr(example, name) for name in _STORED_VALUES}
    if example.supports is not None:
        stored["supports"] = torch.tensor(example.supports.ids), torch.tensor(example.supports.sizes)
    if example.routes is not None:
        stored["routes"] = torch.tensor(example.routes)
    if example.images:
        stored["images"] = [image.content() for image in example.images.values()]
    return stored


def _example_from_dict(stored: dict[str, Any]) -> Example:
    if "supports" in stored:
        ids, sizes = stored["supports"]
        stored["supports"] = Supports(ids.numpy(), sizes.numpy())
    if "routes" in stored:
        stored["routes"] = stored["routes"].numpy()
    images = [Image.of(content) for content in stored.pop("images", ())]
    return Example(**stored, images={image.key: image for image in images})

"""How far a run has come. With the policy's state, that determines all that follows."""

import io
from dataclasses import dataclass, field
from typing import Any

import torch

from isograd.engine.policy import Weights
from isograd.rollout.source import Batch
from isograd.sequences.example import Example

# The keys of an example in round.pt. They are part of the checkpoint's format, so adding one needs a new version.
_STORED_ARRAYS = ("input_ids", "positions", "targets")
_STORED_VALUES = ("weight", "group", "inputs", "watched", "group_weight", "spans")


@dataclass
class Position:
    """The data order, the learning rate and every seed follow from `step`.

    step: the steps taken.
    batches: for the rest of the current round. Weights that are gone sampled them, so they cannot be made again.
    unlogged: the last step's metrics, until they are in the log together with the evaluation that is due.
    versions: with a lag, the trained weights after earlier steps, by step, from which coming rounds are sampled.
    has_trained: a step has updated the weights. Until then the run has nothing to save, and replaces no earlier run.
    """

    step: int = 0
    batches: list[Batch] = field(default_factory=list)
    unlogged: dict[str, Any] | None = None
    versions: dict[int, Weights] = field(default_factory=dict)
    has_trained: bool = False


def batches_to_bytes(batches: list[Batch]) -> bytes:
    """Tensors and plain values only, so that loading them runs no code."""
    stored = [
        {
            "examples": list(map(_example_to_dict, batch.examples)),
            "metrics": batch.metrics,
            "temperature": batch.temperature,
        }
        for batch in batches
    ]
    torch.save(stored, buffer := io.BytesIO())
    return buffer.getvalue()


def batches_from_bytes(data: bytes) -> list[Batch]:
    """The inverse of `batches_to_bytes`."""
    stored = torch.load(io.BytesIO(data), weights_only=True)
    return [Batch(**batch | {"examples": [Example(**fields) for fields in batch["examples"]]}) for batch in stored]


def _example_to_dict(example: Example) -> dict[str, Any]:
    arrays = {name: torch.tensor(getattr(example, name)) for name in _STORED_ARRAYS}
    return arrays | {name: getattr(example, name) for name in _STORED_VALUES}

"""Describe a version of a policy's weights to vLLM's servers, and write it once to a folder from which all load it."""

import uuid
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from isograd.engine.policy import Policy, Weights
from isograd.images.image import Image
from isograd.loading.scalar_head import VALUE_HEAD_FILE
from isograd.parallel.together import failing_together
from isograd.runtime.files import atomic_write, draft_of, write_errors
from isograd.sequences.example import Example

# Ordinary text, since rounding moves the log-probability of a very unlikely token by more than a check can allow.
_PROBE_TEXT = (
    "The river runs through the middle of the town, and on warm days people sit on its banks to eat their lunch. In "
    "the winter the water rises, and the path along it is closed until the spring. There are two bridges, an old one "
    "and a new one."
)
PROBE_TOKENS = 48
LABEL_PREFIX = "isograd-"


def new_label() -> str:
    """Return a unique label. It does not come from a seeded generator, so two runs never share one."""
    return f"{LABEL_PREFIX}{uuid.uuid4().hex}"


class PublishedWeights(NamedTuple):
    """Describes one version of the weights, and how a server can show that it holds them.

    label: unique to this version. folder: holds the weights, unless they are sent by vLLM's transfer.
    adapter_name: if they are an adapter, the name under which the servers hold each of this run's in turn.
    probe, logprobs: some tokens, and the trainer's log-probability of each one after the first or, if it starts with
        one of `probe_images`, after that.
    route_layers: if samples must carry routes, the indices of the model's layers that have experts.
    """

    label: str
    probe: list[int]
    logprobs: np.ndarray
    probe_images: Sequence[Image] = ()
    folder: Path | None = None
    adapter_name: str | None = None
    route_layers: Sequence[int] = ()


def describe_weights(policy: Policy, tokenizer: Any, max_length: int, image: Image | None = None) -> PublishedWeights:
    """Label the policy's weights, and score the probe. Every rank must call this.

    max_length: the most tokens that every server takes.
    image: one of the run's images, which the probe then starts with, so that it covers the tower.
    """
    first, *text = tokenizer.encode(_PROBE_TEXT)[:PROBE_TOKENS]
    opening, images = [first], [image] if image else []
    if image:
        processor = policy.model.vision.processor
        expanded = tokenizer.encode(processor.expansion(image).text, add_special_tokens=False)
        opening += processor.with_keys(expanded, images).tolist()
    example = Example.from_completion(opening, text[: max_length - 1 - len(opening)])
    probe = example.input_ids.tolist()
    (scored,) = policy.engine.forward([replace(example, images={x.key: x for x in images})])
    return PublishedWeights(policy.model.ranks.from_first(new_label()), probe, scored["logprobs"].numpy(), images)


def write_weights(policy: Policy, tokenizer: Any, folder: Path, dtype: torch.dtype | None) -> None:
    """Write the policy's adapter, or its weights in `dtype`, a few layers at a time. Every rank must call this."""

    def write(parts: Iterator[Weights]) -> None:
        with write_errors(folder), atomic_write(draft_of(folder), folder) as draft:
            policy.export(draft, parts, tokenizer)
            (draft / VALUE_HEAD_FILE).unlink(missing_ok=True)  # vLLM reads every safetensors file as the model's

    with failing_together(policy.model.ranks):
        policy.hand_to_first_rank(write, None if policy.is_adapter else dtype)

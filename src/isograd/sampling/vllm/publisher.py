"""Write a policy's weights, once, to a folder from which all vLLM servers load them."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from isograd.engine.policy import Policy
from isograd.images.image import Image
from isograd.loading.scalar_head import VALUE_HEAD_FILE
from isograd.parallel.together import on_first_rank
from isograd.runtime.files import atomic_write, draft_of, write_errors
from isograd.sequences.example import Example

# Ordinary text, since rounding moves the log-probability of a very unlikely token by more than a check can allow.
_PROBE_TEXT = (
    "The river runs through the middle of the town, and on warm days people sit on its banks to eat their lunch. In "
    "the winter the water rises, and the path along it is closed until the spring. There are two bridges, an old one "
    "and a new one."
)
PROBE_TOKENS = 48


class PublishedWeights(NamedTuple):
    """Describes the weights in a folder, and how a server can show that it holds them.

    probe, logprobs: some tokens, and the trainer's log-probability of each one after the first or, if it starts with
        one of `probe_images`, after that.
    route_layers: if samples must carry routes, the indices of the model's layers that have experts.
    """

    folder: Path
    is_adapter: bool
    probe: list[int]
    logprobs: np.ndarray
    route_layers: Sequence[int] = ()
    probe_images: Sequence[Image] = ()


def publish_weights(
    policy: Policy, tokenizer: Any, folder: Path, dtype: torch.dtype | None, max_length: int, image: Image | None = None
) -> PublishedWeights:
    """Write the policy's weights or its adapter to `folder`, and score the probe. Every rank must call this.

    dtype: for whole weights, the type to which the servers would round them anyway.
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
    # This comes second, since it also reshards on every rank what the probe has left gathered.
    snapshot = policy.snapshot(None if policy.is_adapter else dtype)

    def write() -> None:
        with write_errors(folder), atomic_write(draft_of(folder), folder) as draft:
            policy.export(draft, snapshot, tokenizer)
            (draft / VALUE_HEAD_FILE).unlink(missing_ok=True)  # vLLM reads every safetensors file as the model's

    on_first_rank(policy.model.ranks, write)
    return PublishedWeights(folder, policy.is_adapter, probe, scored["logprobs"].numpy(), probe_images=images)

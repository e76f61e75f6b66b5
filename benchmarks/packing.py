"""Cutting a batch and building its prefix trees, from 1,000 to 100,000 sequences shaped like the grpo workload's."""

import harness
import numpy as np
import torch

from isograd.models.attention.tree import TreeAttention
from isograd.sequences.layout import Layout
from isograd.sequences.packing import assign_micro_batches


def build_layouts(sequences: list[np.ndarray], device: torch.device) -> None:
    """All that the engine does on the host to prepare a batch for the model."""
    for micro_batch in assign_micro_batches([[sequence] for sequence in sequences], 1024, share_prefixes=True)[0]:
        TreeAttention(Layout.of([sequences[index] for index in micro_batch]), device)


if __name__ == "__main__":
    args, random = harness.parser(__doc__, repeats=1).parse_args(), np.random.default_rng(0)
    system = random.integers(49152, size=250)
    for count in (1_000, 10_000, 100_000):
        questions = random.integers(49152, size=(count // 8, 50))
        batch = [
            np.concatenate([system, question, random.integers(49152, size=64)])
            for question in questions
            for _ in range(8)
        ]
        (seconds,) = harness.take_turns(
            {"": lambda batch=batch: build_layouts(batch, torch.device(args.device))}, args.repeats
        ).values()
        print(f"{count:7} sequences: {1e6 * min(seconds) / count:.0f} microseconds each")

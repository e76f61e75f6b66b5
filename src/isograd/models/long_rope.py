"""LongRoPE, whose rotary frequencies depend on whether the whole sequence is longer than a threshold.

The stock model decides that by the largest position in its input, which in a packed pass may be another sequence's.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from isograd.models.dispatch import wrapping_forward
from isograd.sequences.layout import Layout


class LongRope:
    """A model's LongRoPE modules. With none, every sequence counts as short, and nothing here has any effect.

    threshold: the length of the longest short sequence.
    """

    def __init__(self, model: nn.Module) -> None:
        self.modules: list[Any] = [part for part in model.modules() if getattr(part, "rope_type", None) == "longrope"]
        self.threshold: float = math.inf
        for module in self.modules:
            parameters = getattr(module.config, "rope_parameters", None) or {}
            self.threshold = parameters.get("original_max_position_embeddings", math.inf)

    def layout(
        self, sequences: Sequence[np.ndarray], lengths: Sequence[int], share_prefixes: bool
    ) -> tuple[Layout, np.ndarray]:
        """A layout in which long and short sequences share no row, and whether each row is of a long one.

        lengths: of the whole sequences, of which `sequences` may be only the start.
        """
        # A long sequence's ids are inverted, so that none of them equals a short one's.
        marked = [~ids if length > self.threshold else ids for ids, length in zip(sequences, lengths, strict=True)]
        layout = Layout.of(marked, share_prefixes)
        is_long = layout.input_ids < 0
        return replace(layout, input_ids=np.where(is_long, ~layout.input_ids, layout.input_ids)), is_long

    @contextmanager
    def by_row(self, is_long: Callable[[], Tensor]) -> Iterator[None]:
        """In this block each row of a packed pass gets the frequencies of its own sequence."""
        with ExitStack() as stack:
            for module in self.modules:
                stack.enter_context(wrapping_forward(module, partial(self._rotary, is_long())))
            yield

    def _rotary(self, is_long: Tensor, forward: Callable[..., Any], x: Tensor, position_ids: Tensor) -> Any:
        """(cos, sin), each [1, rows, width]"""
        short = forward(x, position_ids.clamp(max=int(self.threshold) - 1))
        long = forward(x, pad(position_ids, (0, 1), value=self.threshold))
        return tuple(torch.where(is_long[:, None], a[:, :-1], b) for a, b in zip(long, short, strict=True))

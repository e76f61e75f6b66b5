"""Support LongRoPE, whose rotary frequencies depend on whether the whole sequence is longer than a threshold.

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

from isograd.models.forwards import wrapping_forward
from isograd.sequences.layout import Layout


class LongRope:
    """Gives each packed sequence its own LongRoPE frequencies. It has no effect on a model without LongRoPE.

    threshold: a sequence of more tokens than this is long. It is infinite without LongRoPE.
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
        """Return a layout in which long and short sequences share no row, and a mask of the long sequences' rows.

        lengths: the lengths of the whole sequences, of which `sequences` may hold only the start.
        """
        # Equal ids share their rows (see `sequences/keys.py`), so a long sequence's are inverted.
        marked = [~ids if length > self.threshold else ids for ids, length in zip(sequences, lengths, strict=True)]
        layout = Layout.of(marked, share_prefixes)
        is_long = np.zeros(len(layout.input_ids), bool)
        for rows, length in zip(layout.rows, lengths, strict=True):
            is_long[rows] = length > self.threshold
        true_ids = np.where(is_long, ~layout.input_ids, layout.input_ids)
        return replace(layout, input_ids=true_ids), is_long

    @contextmanager
    def by_row(self, is_long: Callable[[], Tensor]) -> Iterator[None]:
        """Give each row of a packed pass the frequencies of its own sequence, within this block."""
        with ExitStack() as stack:
            for module in self.modules:
                stack.enter_context(wrapping_forward(module, partial(self._rotary, is_long())))
            yield

    def _rotary(self, is_long: Tensor, forward: Callable[..., Any], x: Tensor, position_ids: Tensor) -> Any:
        """Return (cos, sin), each [1, rows, width]. The stock module runs once for each set of frequencies."""
        short_tables = forward(x, position_ids.clamp(max=int(self.threshold) - 1))
        # One extra position at the threshold makes the module choose the long frequencies. It is dropped again below.
        long_tables = forward(x, pad(position_ids, (0, 1), value=self.threshold))
        tables = zip(long_tables, short_tables, strict=True)
        return tuple(torch.where(is_long[:, None], long[:, :-1], short) for long, short in tables)

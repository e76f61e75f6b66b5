"""Recurrent and convolutional layers over a `Layout`.

A mixer is the part of such a layer that mixes tokens: a gated delta net, a Mamba block, a short convolution. It cannot
be masked as attention can. So the stock mixer runs on the prefix tree in segments, each from its parent's final state.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby, pairwise
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from isograd.sequences.layout import Layout

# A state is handed over after at least this many rows. For fewer, each child runs them again, which costs less.
HANDOVER_ROWS = 16
# From a state, a single token takes a mixer's decoding kernel, which has no backward pass.
_FEWEST_ROWS = 2
# Leaves share a call if padding them to the longest adds no more than this share, or these few rows.
_PADDING_SHARE, _PADDING_ROWS = 0.25, 8
# The kernels work in chunks, so a shorter segment takes as much memory as one of this length.
_CHUNK_ROWS = 64
# If the calls hold this many times the layout's rows, they are recomputed in the backward pass.
_RECOMPUTE_FACTOR = 3


class MixerState:
    """What a mixer carries along a batch of sequences. It stands in for transformers' Cache.

    Nothing is written in place, so that a state can go to several children, and their gradients flow back through it.
    """

    def __init__(self, tensors: dict[tuple[str, int], Tensor] | None = None) -> None:
        self._tensors = tensors or {}  # each [sequences, ...]

    @classmethod
    def stack(cls, states: Sequence[Self]) -> Self:
        """One state for a batch, from those that `unbind` gave."""
        return cls({key: torch.stack([state._tensors[key] for state in states]) for key in states[0]._tensors})

    def unbind(self) -> list[Self]:
        """Each sequence's own state."""
        parts = zip(*(tensor.unbind() for tensor in self._tensors.values()), strict=True)
        return [type(self)(dict(zip(self._tensors, part, strict=True))) for part in parts]

    @classmethod
    def cat(cls, states: Sequence[Self]) -> Self:
        """One state for the sequences of all these batches."""
        return cls({key: torch.cat([state._tensors[key] for state in states]) for key in states[0]._tensors})

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        """A state of what the function makes of each tensor."""
        return type(self)({key: function(tensor) for key, tensor in self._tensors.items()})

    @property
    def nbytes(self) -> int:
        """Of all its tensors."""
        return sum(tensor.nbytes for tensor in self._tensors.values())

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        """The convolution's last inputs: [sequences, channels, kernel size]."""
        return self._tensors.get(("conv", state_idx))

    def update_conv_state(self, inputs: Tensor, layer_idx: int, state_idx: int = 0, *, conv_kernel_size: int) -> Tensor:
        """The convolution's inputs, with the earlier ones in front."""
        if (earlier := self.get_conv_state(layer_idx, state_idx)) is not None:
            inputs = torch.cat([earlier, inputs], -1)
        last = inputs[..., -conv_kernel_size:]
        self._tensors["conv", state_idx] = pad(last, (conv_kernel_size - last.shape[-1], 0))
        return inputs

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        """None at the start of a sequence."""
        return self._tensors.get(("recurrent", state_idx))

    def update_recurrent_state(self, state: Tensor, layer_idx: int, state_idx: int = 0) -> Tensor:
        """Keep the state that follows the tokens just run."""
        self._tensors["recurrent", state_idx] = state
        return state

    def get_linear_cache(self, layer_idx: int) -> Tensor | None:
        """MiniMax's name for `get_recurrent_state`."""
        return self.get_recurrent_state(layer_idx)

    def set_linear_cache(self, layer_idx: int, state: Tensor) -> None:
        """MiniMax's name for `update_recurrent_state`."""
        self.update_recurrent_state(state, layer_idx)

    def is_recording_past(self, layer_idx: int) -> bool:
        """Always, since that keeps a mixer from updating its convolution in place."""
        return True

    def get_recurrent_states_to_keep(self, layer_idx: int) -> int:
        """None but the last."""
        return 0


# A stock mixer on [sequences, tokens, width]. It starts from the state and updates it; given None, it keeps no state.
Mixer = Callable[[Tensor, MixerState | None], Tensor]


class Recurrence(Protocol):
    """Runs a mixer on packed tokens, so that each follows only the tokens of its own sequence."""

    def __call__(self, mixer: Mixer, hidden: Tensor) -> Tensor:
        """[1, rows, width] -> [1, rows, width]"""


def find_mixers(model: nn.Module) -> list[nn.Module]:
    """The innermost modules that take a cache, and hold a depthwise convolution or are MiniMax's linear attention."""

    def is_or_holds_mixer(module: nn.Module) -> bool:
        if not hasattr(module, "layer_idx") or "cache" not in inspect.signature(type(module).forward).parameters:
            return False
        return any(is_lightning(part) or (isinstance(part, nn.Conv1d) and part.groups > 1) for part in module.modules())

    return innermost(list(filter(is_or_holds_mixer, model.modules())))


def innermost(modules: list[nn.Module]) -> list[nn.Module]:
    """Those of these modules that hold no other of them."""
    return [module for module in modules if len(set(modules).intersection(module.modules())) == 1]


def is_lightning(module: nn.Module) -> bool:
    """Whether this is MiniMax's linear attention."""
    return type(module).__name__ == "MiniMaxLightningAttention"


class _Segment(NamedTuple):
    """Rows that follow each other in a sequence, and go through a mixer together."""

    rows: np.ndarray
    parent: "_Segment | None"  # from whose final state it starts
    depth: int
    keeps_state: bool  # else it may be padded

    @property
    def end(self) -> int:
        """Its last row, which no other segment ends in."""
        return int(self.rows[-1])


class TreeRecurrence:
    """A `Recurrence` over a layout, in few calls: segments of about one length share a call, as a batch.

    handover_rows: the fewest rows after which a fork hands its state to its children. None: each starts from the root.
    checkpointed: wraps a function in activation checkpointing.
    """

    def __init__(
        self,
        layout: Layout,
        device: torch.device,
        handover_rows: int | None,
        checkpointed: Callable[[Any], Any] | None = None,
    ) -> None:
        rows = len(layout.ends)
        self._calls = _calls(_segments(layout, handover_rows), rows)

        # A row that several segments run has the same output in each. The first gives it, and the others drop it.
        batches = [_padded_rows(call) for call in self._calls]
        is_given = np.zeros(rows, bool)
        kept, output_rows = [], []
        for batch in batches:
            distinct_rows, first_places = np.unique(batch, return_index=True)  # padding comes after its original
            is_new = ~is_given[distinct_rows]
            is_given[distinct_rows] = True
            kept.append(first_places[is_new])
            output_rows.append(distinct_rows[is_new])
        self._input_rows = [torch.from_numpy(batch).to(device) for batch in batches]
        self._kept = [torch.from_numpy(places).to(device) for places in kept]
        self._order = torch.from_numpy(np.argsort(np.concatenate(output_rows))).to(device)

        # The budget of a micro-batch counts the layout's rows, and must bound the memory here too.
        held_rows = sum(len(batch) * max(batch.shape[1], _CHUNK_ROWS) for batch in batches)
        self._checkpointed = checkpointed if held_rows > _RECOMPUTE_FACTOR * rows else None

    def __call__(self, mixer: Mixer, hidden: Tensor) -> Tensor:
        """[1, rows, width] -> [1, rows, width]"""
        states: dict[int, MixerState] = {}  # by the row that they follow

        def run(index: int, hidden: Tensor) -> Tensor:
            call, rows = self._calls[index], self._input_rows[index]
            parents = [states[segment.parent.end] for segment in call if segment.parent]
            state = MixerState.stack(parents) if parents else MixerState()
            batch = hidden[0].index_select(0, rows.flatten()).unflatten(0, rows.shape)
            output = mixer(batch, state if parents or call[0].keeps_state else None)
            if call[0].keeps_state:
                states.update(zip([segment.end for segment in call], state.unbind(), strict=True))
            return output.flatten(0, 1).index_select(0, self._kept[index])

        run_leaves = self._checkpointed(run) if self._checkpointed else run
        outputs = [
            (run if call[0].keeps_state else run_leaves)(index, hidden) for index, call in enumerate(self._calls)
        ]
        return torch.cat(outputs).index_select(0, self._order)[None]


def _segments(layout: Layout, handover_rows: int | None) -> list[_Segment]:
    """Cut the tree at its forks."""
    parent_rows = np.full(len(layout.ends), -1)
    for rows in layout.rows:
        parent_rows[rows[1:]] = rows[:-1]
    children = np.bincount(parent_rows[parent_rows >= 0], minlength=len(parent_rows))
    last_rows = np.flatnonzero(children != 1).tolist()

    segments = []
    # By row, what its children start from: a segment's state, and the rows since then.
    starts: dict[int, tuple[_Segment | None, np.ndarray]] = {-1: (None, np.empty(0, np.int64))}
    for before, last in pairwise([-1, *last_rows]):
        parent, rows_since = starts[int(parent_rows[before + 1])]
        rows = np.concatenate([rows_since, np.arange(before + 1, last + 1)])
        is_leaf = children[last] == 0
        hands_over = not is_leaf and handover_rows is not None and len(rows) >= max(handover_rows, _FEWEST_ROWS)
        segment = _Segment(rows, parent, parent.depth + 1 if parent else 0, bool(hands_over))
        if is_leaf or segment.keeps_state:
            segments.append(segment)
        starts[last] = (segment, rows[:0]) if hands_over else (parent, rows)
    return segments


def _calls(segments: list[_Segment], most_rows: int) -> list[list[_Segment]]:
    """Batches of segments, parents before their children. In each, the first is the longest."""

    def kind(segment: _Segment) -> tuple[int, ...]:
        """Padding would change a state that is kept, so such segments need equal lengths."""
        return (0, segment.depth, len(segment.rows)) if segment.keeps_state else (1, segment.parent is not None)

    ordered = sorted(segments, key=lambda segment: (kind(segment), -len(segment.rows)))
    return [call for _, alike in groupby(ordered, kind) for call in _of_similar_length(list(alike), most_rows)]


def _of_similar_length(segments: list[_Segment], most_rows: int) -> Iterator[list[_Segment]]:
    """Split segments, longest first, into batches with little padding."""
    call = segments[:1]
    for segment in segments[1:]:
        longest, length = len(call[0].rows), len(segment.rows)
        is_full = (len(call) + 1) * max(longest, _CHUNK_ROWS) > _RECOMPUTE_FACTOR * most_rows
        if is_full or longest - length > max(_PADDING_ROWS, _PADDING_SHARE * length):
            yield call
            call = []
        call.append(segment)
    yield call


def _padded_rows(call: list[_Segment]) -> np.ndarray:
    """[segments, longest]. Padding repeats a segment's last row. It comes last, so no real token depends on it."""
    length = len(call[0].rows) if call[0].keeps_state else max(len(call[0].rows), _FEWEST_ROWS)
    return np.stack([np.pad(segment.rows, (0, length - len(segment.rows)), mode="edge") for segment in call])

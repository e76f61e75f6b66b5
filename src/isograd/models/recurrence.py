"""Run recurrent and convolutional layers over packed sequences.

A mixer is the part of such a layer that mixes tokens: a gated delta net, a Mamba block or a short convolution. Unlike
attention, it cannot be masked. So the prefix tree of a `Layout` is cut into segments, and the stock mixer runs on each
segment from its parent's final state. Passing that state on to the children is called a handover.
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
# Given a state and a single token, a mixer would use its decoding kernel, which has no backward pass.
_FEWEST_ROWS = 2
# Leaves of the tree share a call if padding them to the longest adds at most this fraction, or this many rows.
_PADDING_SHARE, _PADDING_ROWS = 0.25, 8
# The kernels work in chunks, so a shorter segment takes as much memory as one of this length.
_CHUNK_ROWS = 64
# If the calls hold this many times the layout's rows, they are recomputed in the backward pass.
_RECOMPUTE_FACTOR = 3


class MixerState:
    """Holds the state that a mixer carries along a batch of sequences. It stands in for transformers' Cache.

    Nothing is written in place, so that a state can go to several children, and their gradients flow back through it.
    """

    def __init__(self, tensors: dict[tuple[str, int], Tensor] | None = None) -> None:
        self._tensors = tensors or {}  # each [sequences, ...]

    @classmethod
    def stack(cls, states: Sequence[Self]) -> Self:
        """Combine the states of single sequences, as `unbind` returns them, into the state of a batch."""
        return cls({key: torch.stack([state._tensors[key] for state in states]) for key in states[0]._tensors})

    def unbind(self) -> list[Self]:
        """Split the state of a batch into one state for each sequence."""
        parts = zip(*(tensor.unbind() for tensor in self._tensors.values()), strict=True)
        return [type(self)(dict(zip(self._tensors, part, strict=True))) for part in parts]

    @classmethod
    def cat(cls, states: Sequence[Self]) -> Self:
        """Join the states of several batches into the state of one larger batch."""
        return cls({key: torch.cat([state._tensors[key] for state in states]) for key in states[0]._tensors})

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        """Return a new state with the function applied to each tensor."""
        return type(self)({key: function(tensor) for key, tensor in self._tensors.items()})

    @property
    def nbytes(self) -> int:
        """Return the total size of the state's tensors, in bytes."""
        return sum(tensor.nbytes for tensor in self._tensors.values())

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        """Return the convolution's last inputs, as [sequences, channels, kernel size], or None at the start."""
        return self._tensors.get(("conv", state_idx))

    def update_conv_state(self, inputs: Tensor, layer_idx: int, state_idx: int = 0, *, conv_kernel_size: int) -> Tensor:
        """Remember the convolution's last inputs, and return `inputs` with the earlier ones in front."""
        if (earlier := self.get_conv_state(layer_idx, state_idx)) is not None:
            inputs = torch.cat([earlier, inputs], -1)
        last = inputs[..., -conv_kernel_size:]
        self._tensors["conv", state_idx] = pad(last, (conv_kernel_size - last.shape[-1], 0))
        return inputs

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        """Return the recurrent state, or None at the start of a sequence."""
        return self._tensors.get(("recurrent", state_idx))

    def update_recurrent_state(self, state: Tensor, layer_idx: int, state_idx: int = 0) -> Tensor:
        """Keep the state that follows the tokens just run."""
        self._tensors["recurrent", state_idx] = state
        return state

    def get_linear_cache(self, layer_idx: int) -> Tensor | None:
        """Return the recurrent state. MiniMax calls `get_recurrent_state` by this name."""
        return self.get_recurrent_state(layer_idx)

    def set_linear_cache(self, layer_idx: int, state: Tensor) -> None:
        """Keep the recurrent state. MiniMax calls `update_recurrent_state` by this name."""
        self.update_recurrent_state(state, layer_idx)

    def is_recording_past(self, layer_idx: int) -> bool:
        """Return True, which keeps a mixer from updating its convolution's state in place."""
        return True

    def get_recurrent_states_to_keep(self, layer_idx: int) -> int:
        """Return 0, since no recurrent state but the last is needed."""
        return 0


# A stock mixer on [sequences, tokens, width]. It starts from the state and updates it; given None, it keeps no state.
Mixer = Callable[[Tensor, MixerState | None], Tensor]


class Recurrence(Protocol):
    """Runs a mixer on packed tokens, so that each follows only the tokens of its own sequence."""

    def __call__(self, mixer: Mixer, hidden: Tensor) -> Tensor:
        """Return the mixer's output for `hidden`. Both are [1, rows, width]."""


def find_mixers(model: nn.Module) -> list[nn.Module]:
    """Return the innermost modules that take a cache and hold a depthwise convolution or MiniMax's linear attention."""

    def is_or_holds_mixer(module: nn.Module) -> bool:
        if not hasattr(module, "layer_idx") or "cache" not in inspect.signature(type(module).forward).parameters:
            return False
        return any(is_lightning(part) or (isinstance(part, nn.Conv1d) and part.groups > 1) for part in module.modules())

    return innermost(list(filter(is_or_holds_mixer, model.modules())))


def innermost(modules: list[nn.Module]) -> list[nn.Module]:
    """Return the modules of the list that contain no other module of the list."""
    return [module for module in modules if len(set(modules).intersection(module.modules())) == 1]


def is_lightning(module: nn.Module) -> bool:
    """Return whether a module is MiniMax's linear ("lightning") attention."""
    return type(module).__name__ == "MiniMaxLightningAttention"


class _Segment(NamedTuple):
    """Holds consecutive tokens of a sequence, which go through a mixer together."""

    rows: np.ndarray
    parent: "_Segment | None"  # the segment whose final state this one starts from
    depth: int  # the number of its ancestors
    keeps_state: bool  # its children need its final state, so it cannot be padded

    @property
    def end(self) -> int:
        """Return the segment's last row, which identifies it."""
        return int(self.rows[-1])


class TreeRecurrence:
    """Runs a mixer over a layout in few calls, by batching segments of similar length.

    handover_rows: a fork hands its state to its children if at least this many rows lead up to it. With None, every
        sequence is run from its first token.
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
        self._calls = _batched(_segments(layout, handover_rows), rows)

        # A row that several segments run has the same output in each. Only its first occurrence is kept.
        batches = [_padded_rows(call) for call in self._calls]  # each [segments, longest]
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

        # A micro-batch's token budget counts only the layout's rows. Calls that hold far more must be checkpointed.
        held_rows = sum(len(batch) * max(batch.shape[1], _CHUNK_ROWS) for batch in batches)
        self._checkpointed = checkpointed if held_rows > _RECOMPUTE_FACTOR * rows else None

    def __call__(self, mixer: Mixer, hidden: Tensor) -> Tensor:
        """Return the mixer's output for `hidden`. Both are [1, rows, width]."""
        states: dict[int, MixerState] = {}  # each segment's final state, by its last row

        def run(index: int, hidden: Tensor) -> Tensor:
            call, rows = self._calls[index], self._input_rows[index]
            parents = [states[segment.parent.end] for segment in call if segment.parent]
            state = MixerState.stack(parents) if parents else MixerState()
            batch = hidden[0].index_select(0, rows.flatten()).unflatten(0, rows.shape)  # [segments, longest, width]
            keeps_state = call[0].keeps_state
            output = mixer(batch, state if parents or keeps_state else None)
            if keeps_state:
                states.update(zip([segment.end for segment in call], state.unbind(), strict=True))
            return output.flatten(0, 1).index_select(0, self._kept[index])

        run_leaves = self._checkpointed(run) if self._checkpointed else run
        outputs = []
        for index, call in enumerate(self._calls):
            outputs.append(run(index, hidden) if call[0].keeps_state else run_leaves(index, hidden))
        return torch.cat(outputs).index_select(0, self._order)[None]


def _segments(layout: Layout, handover_rows: int | None) -> list[_Segment]:
    """Cut the prefix tree into segments, each of which ends at a leaf or at a fork that hands its state over."""
    parent_rows = np.full(len(layout.ends), -1)
    for rows in layout.rows:
        parent_rows[rows[1:]] = rows[:-1]
    children = np.bincount(parent_rows[parent_rows >= 0], minlength=len(parent_rows))
    last_rows = np.flatnonzero(children != 1).tolist()  # the leaves and the forks

    segments = []
    # For each fork's row: the segment whose state its children start from, and the rows since, which they run again.
    starts: dict[int, tuple[_Segment | None, np.ndarray]] = {-1: (None, np.empty(0, np.int64))}
    for before, last in pairwise([-1, *last_rows]):
        parent, rows_since = starts[int(parent_rows[before + 1])]
        rows = np.concatenate([rows_since, np.arange(before + 1, last + 1)])
        is_leaf = children[last] == 0
        hands_over = not is_leaf and handover_rows is not None and len(rows) >= max(handover_rows, _FEWEST_ROWS)
        segment = _Segment(rows, parent, depth=parent.depth + 1 if parent else 0, keeps_state=bool(hands_over))
        if is_leaf or segment.keeps_state:
            segments.append(segment)
        starts[last] = (segment, rows[:0]) if hands_over else (parent, rows)
    return segments


def _batched(segments: list[_Segment], most_rows: int) -> list[list[_Segment]]:
    """Group segments into batches, with parents before their children. Each batch starts with its longest segment."""

    def kind(segment: _Segment) -> tuple[int, ...]:
        """Return a key that is equal for segments that may share a batch."""
        if segment.keeps_state:  # padding would change the state, so the lengths must be equal
            return 0, segment.depth, len(segment.rows)
        return 1, segment.parent is not None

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
    """Return a batch's rows, [segments, longest]. Padding repeats the last row, so no real token depends on it."""
    length = len(call[0].rows) if call[0].keeps_state else max(len(call[0].rows), _FEWEST_ROWS)
    return np.stack([np.pad(segment.rows, (0, length - len(segment.rows)), mode="edge") for segment in call])

"""Decoding all rows in one packed pass, over a cache that is bounded and outlives them."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from operator import itemgetter

import numpy as np
import torch
from torch import Tensor

from isograd.cpu import kernels
from isograd.models.language_model import LanguageModel
from isograd.models.recurrence import HANDOVER_ROWS, Mixer, MixerState
from isograd.sampling.cache.kv_store import KVStore, cache_shape
from isograd.sampling.cache.prefill import Span, prefill
from isograd.sampling.cache.prefix import Match, PrefixCache, State
from isograd.sampling.decode.attention import DecodeAttention, KernelAttention
from isograd.sampling.decode.block_attention import BlockAttention, Sharing, find_sharing
from isograd.sampling.request import Request

_MAX_REMEMBERED = 4096  # sequences
# A request is admitted only if this many more steps then fit, or it would soon be sent back to wait.
_STEPS_IN_HAND = 16


@dataclass(eq=False)
class _Row:
    """A running request. `slots` and `state` cover its tokens but the last, which the next step takes in."""

    namespace: Hashable
    is_long: bool
    slots: np.ndarray
    state: State | None


class CachedDecoder:
    """A `Decoder`. A hybrid's states take up to half of `cache_bytes`, and keys and values the rest."""

    def __init__(self, model: LanguageModel, max_rows: int, cache_bytes: int, prefill_tokens: int) -> None:
        self._model, self._prefill_tokens = model, prefill_tokens
        self._shape = shape = cache_shape(model)
        self.max_rows, remembered = max_rows, _MAX_REMEMBERED
        if shape.state_bytes:
            # A step holds each row's state before and after, and a third while rows come and go.
            states = cache_bytes // 2 // shape.state_bytes
            self.max_rows = min(max_rows, max(states // 4, 1))
            remembered = min(remembered, max(states - 3 * self.max_rows, 1))
            cache_bytes -= (remembered + 3 * self.max_rows) * shape.state_bytes
        capacity = max(cache_bytes, 0) // max(shape.token_bytes, 1)
        self._cache, self._store = PrefixCache(capacity, remembered), KVStore(shape)
        self._rows: dict[Request, _Row] = {}
        self._to_prefill: list[Span] = []
        self._batch = _Batch([], 0)

    @property
    def nbytes(self) -> int:
        """See `Decoder`."""
        return self._store.nbytes + self._cache.sequences * self._shape.state_bytes

    def admit(self, request: Request) -> bool:
        """See `Decoder`. Its prompt is remembered at once, so that the next request shares it before it is computed."""
        cache, ids = self._cache, request.ids[:-1]
        is_long = len(request.ids) > self._model.long_rope.threshold
        namespace = request.version, is_long
        match = cache.match(namespace, ids)
        missing = len(ids) - len(match.slots)
        if not self._rows:
            cache.capacity = max(cache.capacity, len(request.ids))
        elif cache.room_beside(match.slots) < missing + _STEPS_IN_HAND * (len(self._rows) + 1):
            return False

        cache.pin(match.slots)
        slots = np.concatenate([match.slots, cache.allocate(missing)])
        state = self._shape.empty_state if match.state is None else match.state
        row = self._rows[request] = _Row(namespace, is_long, slots, state)
        for span in self._spans(ids, row, match):
            self._to_prefill.append(span)
            row.state = span.after if self._model.mixers else None
            cache.remember(namespace, span.ids, span.slots, row.state)
        return True

    def _spans(self, ids: np.ndarray, row: _Row, match: Match) -> list[Span]:
        """What is left to compute of these tokens."""
        stored = len(match.slots)
        start, state = stored, None
        if self._model.mixers:
            can_resume = self._model.abilities.state_handover or match.state_length == len(ids)
            start, state = (match.state_length, match.state) if can_resume else (0, None)
        if start == len(ids):
            return []
        span = Span(ids, row.slots, start, stored, state, [], row.is_long)
        # Here it leaves another sequence, as at the end of a system prompt. More requests are likely to do so.
        is_fork = self._model.abilities.state_handover and start + HANDOVER_ROWS <= stored < len(ids)
        return list(span.split(stored)) if is_fork else [span]

    def can_step(self) -> bool:
        """See `Decoder`. The bound gives way to a request that runs alone."""
        if len(self._rows) == 1 and not self._cache.room:
            self._cache.capacity += _STEPS_IN_HAND
        return self._cache.room >= len(self._rows)

    def step(self, requests: Sequence[Request]) -> Tensor:
        """See `Decoder`."""
        model, rows = self._model, [self._rows[request] for request in requests]
        new_slots = self._cache.allocate(len(rows))
        self._store.grow_to(self._cache.size)
        spans, self._to_prefill = self._to_prefill, []
        prefill(model, self._store, spans, self._prefill_tokens)

        if rows != self._batch.rows:
            self._batch.disband()
            self._batch = _Batch(rows, self._padded(len(rows)))
        for row, slot in zip(rows, new_slots, strict=True):
            row.slots = np.append(row.slots, slot)
        hidden = self._decode(self._batch, [request.ids[-1] for request in requests])
        return model.logits(hidden)[: len(rows)]

    def _decode(self, batch: "_Batch", tokens: list[int]) -> Tensor:
        """The last hidden state of each of the batch's places."""
        model, rows = self._model, [batch.rows[index] for index in batch.places]
        slots = [row.slots for row in rows]
        attention = self._attention(slots, batch.sharing)
        ids = model.tensor([tokens[index] for index in batch.places])
        positions = model.tensor([len(of_row) - 1 for of_row in slots])
        states = iter(batch.state)

        def recurrence(mixer: Mixer, hidden: Tensor) -> Tensor:
            """Each row goes on from its own state, as a sequence of one token."""
            return mixer(hidden[0, :, None], next(states))[None, :, 0]

        with model.long_rope.by_row(lambda: torch.tensor([row.is_long for row in rows], device=model.device)):
            output = model.run_backbone(ids, positions, attention, recurrence, model.compiled.decoding)
        return output.last_hidden_state[0]

    def _attention(self, slots: list[np.ndarray], sharing: list[Sharing]) -> DecodeAttention:
        model, layers, windows = self._model, self._store.layers, self._shape.windows
        fits_kernel = all(width % kernels.WIDTH_MULTIPLE == 0 for width in self._shape.widths)
        if model.uses_cpu_kernels and fits_kernel and kernels.c_library():
            return KernelAttention(layers, windows, slots)
        return BlockAttention(layers, windows, slots, sharing, self._padded, model.device)

    def release(self, request: Request) -> None:
        """See `Decoder`. What it has computed is remembered."""
        self._batch.disband()
        row = self._rows.pop(request)
        self._cache.remember(row.namespace, request.ids[: len(row.slots)], row.slots, row.state)
        self._cache.unpin(row.slots)

    def _padded(self, count: int) -> int:
        """A number of rows or blocks, rounded up so that few shapes occur."""
        if self._model.device.type == "cpu":
            return max(count, 2) if self._model.compiled.decoding else count  # a size of 1 would get a graph of its own
        step = 2 ** max(count.bit_length() - 2, 1)  # 2, 4, 6, 8, 12, 16, 24, ...
        return -(-count // step) * step


class _Batch:
    """Rows that take their steps together, for as long as none joins or leaves.

    places: the index of a row for each place in the pass. Spare places repeat a row, and write what it writes.
    state: a hybrid's, for all places.
    """

    def __init__(self, rows: list[_Row], size: int) -> None:
        self.rows = rows
        self.places = [*range(len(rows)), *[0] * (size - len(rows))]
        self.sharing: list[Sharing] = find_sharing([rows[index].slots for index in self.places]) if rows else []
        states = [rows[index].state or () for index in self.places]
        self.state = [MixerState.cat(of_mixer) for of_mixer in zip(*states, strict=True)]

    def disband(self) -> None:
        """Give each row its own state back, as a copy that does not keep the whole batch's alive."""
        if self.state:
            for index, row in enumerate(self.rows):
                row.state = [state.map(itemgetter(slice(index, index + 1))).map(Tensor.clone) for state in self.state]
        self.rows, self.state = [], []

"""Decode all running requests in one packed pass, over a KV cache of limited size that outlives them."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from operator import itemgetter

import numpy as np
from torch import Tensor
from typing_extensions import override

from isograd.cpu import kernels
from isograd.models.language_model import LanguageModel
from isograd.models.moe.routing import recording_routes
from isograd.models.recurrence import HANDOVER_ROWS, Mixer, MixerState
from isograd.sampling.cache.kv_store import KVStore, cache_shape
from isograd.sampling.cache.prefill import Span, prefill
from isograd.sampling.cache.prefix import SCRATCH_SLOT, Match, PrefixCache, State
from isograd.sampling.decode.attention import DecodeAttention, KernelAttention
from isograd.sampling.decode.base import Decoder
from isograd.sampling.decode.block_attention import BlockAttention, Sharing, find_sharing
from isograd.sampling.decode.graphs import StepGraphs
from isograd.sampling.decode.padding import GraphPadding, Padding
from isograd.sampling.request import Request

_MAX_CACHED_SEQUENCES = 4096
# A request is admitted only if that leaves room for this many more steps. Otherwise it would soon be preempted.
_RESERVED_STEPS = 16
# On a GPU the cache starts large, since all CUDA graphs must be captured again when it grows. It still starts small
# enough to be kept through a training pass.
_FIRST_SLOTS_ON_GPU, _MOST_FIRST_SHARE = 2**15, 1 / 16


@dataclass(eq=False)
class _Row:
    """Holds a running request's cache, which covers all its tokens but the last. The next step feeds that one.

    position_shift: a new token's position minus its index. In some models an image takes fewer positions than tokens.
    """

    namespace: Hashable
    is_long: bool
    slots: np.ndarray
    state: State | None
    position_shift: int = 0


class CachedDecoder(Decoder):
    """Decodes over the prefix cache. A hybrid model's recurrent states take up to half of `cache_bytes`."""

    def __init__(
        self,
        model: LanguageModel,
        graphs: StepGraphs,
        max_rows: int,
        cache_bytes: int,
        prefill_tokens: int,
        record_routes: bool,
    ) -> None:
        self._model, self._graphs, self._prefill_tokens = model, graphs, prefill_tokens
        self._shape = shape = cache_shape(model)
        self.max_rows, max_sequences = max_rows, _MAX_CACHED_SEQUENCES
        if shape.state_bytes:
            # A running row needs three states: before and after a step, and a copy while the batch is rebuilt.
            states = cache_bytes // 2 // shape.state_bytes
            self.max_rows = min(max_rows, max(states // 4, 1))
            running_states = 3 * self.max_rows
            max_sequences = min(max_sequences, max(states - running_states, 1))
            cache_bytes -= (max_sequences + running_states) * shape.state_bytes
        capacity = max(cache_bytes, 0) // max(shape.token_bytes, 1)
        is_on_gpu = model.device.type == "cuda"
        first_size = min(_FIRST_SLOTS_ON_GPU, int(_MOST_FIRST_SHARE * capacity)) if is_on_gpu else 0
        self._cache = PrefixCache(capacity, max_sequences, first_size)
        smallest = 2 if model.compiled.decoding else 1  # a size of 1 would be compiled separately
        self._padding = GraphPadding(smallest) if is_on_gpu else Padding(smallest)
        self._store = KVStore(shape, model.experts if record_routes else ())
        self._rows: dict[Request, _Row] = {}
        self._to_prefill: list[Span] = []
        self._batch = _Batch([], 0)

    @property
    @override
    def nbytes(self) -> int:
        return self._store.nbytes + self._cache.sequences * self._shape.state_bytes

    @override
    def admit(self, request: Request) -> bool:
        cache, ids = self._cache, request.ids[:-1]
        is_long = len(request.ids) > self._model.long_rope.threshold
        namespace = request.version, is_long
        match = cache.match(namespace, ids)
        missing = len(ids) - len(match.slots)
        if not self._rows:
            cache.capacity = max(cache.capacity, len(request.ids))
        elif cache.room_after_pinning(match.slots) < missing + _RESERVED_STEPS * (len(self._rows) + 1):
            return False

        cache.pin(match.slots)
        slots = np.concatenate([match.slots, cache.allocate(missing)])
        state = self._shape.empty_state if match.state is None else match.state
        row = self._rows[request] = _Row(namespace, is_long, slots, state)
        tokens = self._model.vision.tokens_of(request.ids, request.images) if request.images else None
        if tokens is not None:
            row.position_shift = int(tokens.rotary[-1, 0]) - len(ids)
        for span in self._spans_to_prefill(ids, row, match):
            span = span._replace(image_tokens=tokens, images=request.images)
            self._to_prefill.append(span)
            row.state = span.after if self._model.mixers else None
            # Caching the span before it is computed lets the next request share it.
            cache.insert(namespace, span.ids, span.slots, row.state)
        return True

    def _spans_to_prefill(self, ids: np.ndarray, row: _Row, match: Match) -> list[Span]:
        """Return the spans of these tokens that still have to be computed."""
        stored = len(match.slots)
        start, state = stored, None
        if self._model.mixers:
            can_resume = self._model.abilities.state_handover or match.state_length == len(ids)
            start, state = (match.state_length, match.state) if can_resume else (0, None)
        if start == len(ids):
            return []
        span = Span(ids, row.slots, start, stored, state, [], row.is_long)
        # Save a state where this sequence forks from a cached one, as after a system prompt: others may fork there too.
        is_fork = self._model.abilities.state_handover and start + HANDOVER_ROWS <= stored < len(ids)
        return list(span.split(stored)) if is_fork else [span]

    @override
    def can_step(self) -> bool:
        if len(self._rows) == 1 and not self._cache.room:  # a request that runs alone may exceed the limit
            self._cache.capacity += _RESERVED_STEPS
        return self._cache.room >= len(self._rows)

    @override
    def step(self, requests: Sequence[Request]) -> Tensor:
        model, rows = self._model, [self._rows[request] for request in requests]
        new_slots = self._cache.allocate(len(rows))
        if self._cache.size > self._store.size:
            self._graphs.clear()
            self._store.grow_to(self._cache.size)
        spans, self._to_prefill = self._to_prefill, []
        prefill(model, self._store, spans, self._prefill_tokens)

        if rows != self._batch.rows:
            self._batch.dissolve()
            self._batch = _Batch(rows, self._padding.rows(len(rows)))
        for row, slot in zip(rows, new_slots, strict=True):
            row.slots = np.append(row.slots, slot)
        hidden = self._decode(self._batch, [request.ids[-1] for request in requests])
        return model.logits(hidden)[: len(rows)]

    def _decode(self, batch: "_Batch", tokens: list[int]) -> Tensor:
        """Run the model on one token for each row, and return the last hidden state of each place in the batch."""
        model = self._model
        slots = [row.slots for row in batch.rows] + [np.array([SCRATCH_SLOT])] * batch.spare
        attention = self._attention(slots, batch.sharing)
        by_row = [
            (token, len(row.slots) - 1, len(row.slots) - 1 + row.position_shift, row.is_long)
            for token, row in zip(tokens, batch.rows, strict=True)
        ]
        by_row += [(tokens[0], 0, 0, False)] * batch.spare  # any token, at the start of a short sequence
        inputs = model.tensor(np.array(by_row).T.copy())

        def step() -> list[Tensor]:
            ids, positions, rotary, is_long = inputs
            states = iter(batch.state)

            def recurrence(mixer: Mixer, hidden: Tensor) -> Tensor:
                """Treat each row as a sequence of one token, which continues from its own state."""
                return mixer(hidden[0, :, None], next(states))[None, :, 0]

            attention.rewind()
            with model.long_rope.by_row(is_long.bool), recording_routes(self._store.experts) as routes:
                is_compiled = model.compiled.decoding
                output = model.run_backbone(
                    ids, positions, attention, recurrence, is_compiled, position_ids=rotary[None]
                )
            return [output.last_hidden_state[0], *routes]

        hidden, *routes = self._graphs.run(step, [inputs, *attention.inputs])
        self._store.keep_routes(np.array([row_slots[-1] for row_slots in slots]), routes)
        return hidden

    def _attention(self, slots: list[np.ndarray], sharing: list[Sharing]) -> DecodeAttention:
        model, layers, windows = self._model, self._store.layers, self._shape.windows
        fits_kernel = all(width % kernels.WIDTH_MULTIPLE == 0 for width in self._shape.widths)
        if model.uses_cpu_kernels and fits_kernel and kernels.c_library():
            return KernelAttention(layers, windows, slots)
        return BlockAttention(layers, windows, slots, sharing, self._padding, model.device)

    @override
    def release(self, request: Request) -> None:
        self._batch.dissolve()
        row = self._rows.pop(request)
        if (routes := self._store.routes(row.slots)) is not None:
            request.add_routes(routes)
        self._cache.insert(row.namespace, request.ids[: len(row.slots)], row.slots, row.state)
        self._cache.unpin(row.slots)
        if not self._rows:
            self._padding.forget()


class _Batch:
    """Holds the rows that take their steps together. It is rebuilt whenever a row joins or leaves.

    spare: the places that pad the pass. Each runs a sequence of one token, in the scratch slot.
    state: a hybrid model's recurrent state for all places.
    """

    def __init__(self, rows: list[_Row], size: int) -> None:
        self.rows = rows
        self.spare = size - len(rows)
        self.sharing: list[Sharing] = find_sharing([row.slots for row in rows]) if rows else []
        states = [row.state or () for row in rows + rows[:1] * self.spare]
        self.state = [MixerState.cat(of_mixer) for of_mixer in zip(*states, strict=True)]

    def dissolve(self) -> None:
        """Give each row its own state back, as a copy that does not keep the whole batch's tensors alive."""
        if self.state:
            for index, row in enumerate(self.rows):
                take_row = itemgetter(slice(index, index + 1))
                row.state = [state.map(take_row).map(Tensor.clone) for state in self.state]
        self.rows, self.state = [], []

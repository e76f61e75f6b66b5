"""Prefill the KV cache: run the model over the prompt tokens that the cache does not hold yet."""

from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from isograd.images.image import Image
from isograd.models.attention.tree import AttentionParams, attend_to_prefix
from isograd.models.language_model import LanguageModel
from isograd.models.moe.routing import recording_routes
from isograd.models.recurrence import Mixer, MixerState
from isograd.models.vision.features import ImageTokens
from isograd.sampling.cache import kv_store
from isograd.sampling.cache.kv_store import KVStore
from isograd.sampling.cache.prefix import SCRATCH_SLOT, State


class Span(NamedTuple):
    """Describes the tokens `ids[start:]` of one sequence, which are to be computed.

    slots: the slots of all of `ids`. The first `stored` are filled already, or will be by an earlier span.
    before, after: a hybrid model's recurrent states at the span's two ends. The pass that computes the span appends to
        `after`, and the same list may be the `before` of a later span.
    is_long: whether the whole sequence is past LongRoPE's threshold.
    image_tokens, images: if the sequence has images, the description of at least all of `ids`, and those images.
    """

    ids: np.ndarray
    slots: np.ndarray
    start: int
    stored: int
    before: State | None
    after: State
    is_long: bool
    image_tokens: ImageTokens | None = None
    images: Mapping[int, Image] = MappingProxyType({})

    @property
    def length(self) -> int:
        """Return the number of tokens to compute."""
        return len(self.ids) - self.start

    def cut_after(self, position: int) -> int:
        """Return the first place from `position` on that is not inside an image, whose tokens may see each other."""
        while position < len(self.ids) and self.ids[position - 1] == self.ids[position] < 0:
            position += 1
        return position

    def split(self, position: int) -> tuple["Span", "Span"]:
        """Return two spans: the part before this position, and the rest."""
        between: State = []
        first = self._replace(ids=self.ids[:position], slots=self.slots[:position], after=between)
        return first, self._replace(start=position, before=between)


def prefill(model: LanguageModel, store: KVStore, spans: Sequence[Span], budget: int) -> None:
    """Compute the spans in order, in passes of about `budget` tokens."""
    can_split = not model.mixers or model.abilities.state_handover
    for in_pass in _group_into_passes(spans, budget, can_split):
        _PrefillPass(model, store, in_pass).run()


def _group_into_passes(spans: Sequence[Span], budget: int, can_split: bool) -> Iterator[list[Span]]:
    in_pass: list[Span] = []
    room = budget
    for span in spans:
        while span.length > room and (can_split or in_pass):
            if can_split and room > 0:
                cut = span.cut_after(span.start + room)
                if cut == len(span.ids):
                    break
                first, span = span.split(cut)
                in_pass.append(first)
            yield in_pass
            in_pass, room = [], budget
        in_pass.append(span)
        room -= span.length
    if in_pass:
        yield in_pass


class _PrefillPass:
    """Runs one forward pass. Each layer stores all keys first, so that a span can attend to an earlier span's keys."""

    def __init__(self, model: LanguageModel, store: KVStore, spans: list[Span]) -> None:
        self._model, self._store, self._spans = model, store, spans
        self._layers = iter(store.layers)  # attention is not told its layer, so the layers are taken in order
        self._lengths = [span.length for span in spans]
        self._positions = [np.arange(span.start, len(span.ids)) for span in spans]
        self._reaches = [model.vision.reach(span.ids) if span.images else None for span in spans]
        self._slots = [model.tensor(span.slots) for span in spans]
        # A hybrid model may recompute cached tokens to get their state. It must not overwrite slots that others read.
        targets = [
            np.where(positions < span.stored, SCRATCH_SLOT, span.slots[span.start :])
            for span, positions in zip(spans, self._positions, strict=True)
        ]
        self._target_slots = np.concatenate(targets)
        self._targets = model.tensor(self._target_slots)

    def run(self) -> None:
        model, spans = self._model, self._spans
        ids, options = self._inputs()
        positions = model.tensor(np.concatenate(self._positions))
        is_long = np.repeat([span.is_long for span in spans], self._lengths)
        with (
            model.long_rope.by_row(lambda: torch.as_tensor(is_long, device=model.device)),
            recording_routes(self._store.experts) as routes,
        ):
            model.run_backbone(ids, positions, self._attention, self._recurrence, **options)
        self._store.keep_routes(self._target_slots, routes)

    def _inputs(self) -> tuple[Tensor, dict[str, Any]]:
        """Return the ids of the pass, and the keywords that any images need."""
        model, spans = self._model, self._spans
        images = {key: image for span in spans for key, image in span.images.items()}
        if not images:
            return model.tensor(np.concatenate([span.ids[span.start :] for span in spans])), {}
        whole = [span.image_tokens or model.vision.tokens_of(span.ids, {}) for span in spans]
        own = [tokens.take(slice(span.start, len(span.ids))) for span, tokens in zip(spans, whole, strict=True)]
        return model.vision.pass_inputs(ImageTokens(*map(np.concatenate, zip(*own, strict=True))), images)

    def _attention(self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        layer = next(self._layers)
        kv_store.write(layer, self._targets, key, value)
        outputs = []
        queries_by_span = query.to(value.dtype).split(self._lengths, 2)
        for queries, slots, reach in zip(queries_by_span, self._slots, self._reaches, strict=True):
            keys, values = kv_store.read(layer, slots, key.shape[3])
            outputs.append(attend_to_prefix(queries, keys[None], values[None], params, reach))
        return torch.cat(outputs, 1)

    def _recurrence(self, mixer: Mixer, hidden: Tensor) -> Tensor:
        outputs = []
        for span, tokens in zip(self._spans, hidden.split(self._lengths, 1), strict=True):
            mixer_index = len(span.after)  # each earlier mixer has appended its state
            state = MixerState() if span.before is None else span.before[mixer_index].map(Tensor.detach)
            outputs.append(mixer(tokens, state))
            span.after.append(state.map(Tensor.clone))  # a view might keep the whole pass's tensor alive
        return torch.cat(outputs, 1)

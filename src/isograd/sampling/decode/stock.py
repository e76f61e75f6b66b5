"""Decode with the model's own forward pass and cache, for models that cannot run packed."""

from collections.abc import Sequence

import torch
from torch import Tensor
from typing_extensions import override

from isograd.models.language_model import LanguageModel
from isograd.models.stock_batch import StockBatch
from isograd.sampling.decode.base import Decoder
from isograd.sampling.request import Request
from isograd.sequences.keys import sequence_key


class StockDecoder(Decoder):
    """Runs one batch for each set of requests that start together on the same prompt. It caches nothing after them."""

    nbytes = 0

    def __init__(self, model: LanguageModel, max_rows: int) -> None:
        self._model, self.max_rows = model, max_rows
        self._places: dict[Request, tuple[StockBatch, int]] = {}  # a request's batch, and its index there

    @override
    def admit(self, request: Request) -> bool:
        return True

    @override
    def can_step(self) -> bool:
        return True

    @override
    def step(self, requests: Sequence[Request]) -> Tensor:
        continuing: dict[StockBatch, list[Request]] = {}
        joining: dict[bytes, list[Request]] = {}
        for request in requests:
            if request.images:
                continue
            if request in self._places:
                batch, _ = self._places[request]
                continuing.setdefault(batch, []).append(request)
            else:
                joining.setdefault(sequence_key(request.ids), []).append(request)

        for batch, members in continuing.items():
            indices = [self._places[member][1] for member in members]
            batch.advance(indices, [member.ids[-1] for member in members])
            self._places |= {member: (batch, index) for index, member in enumerate(members)}
        for members in joining.values():
            prompt = self._model.tensor(members[0].ids)[None]
            batch = StockBatch(self._model, prompt, self._model.abilities.batched_sampling)
            self._places |= dict.fromkeys(members, (batch, 0))
        return torch.stack(list(map(self._logits, requests)))

    def _logits(self, request: Request) -> Tensor:
        """Return a request's next logits. One with images runs whole, as families differ in how they cache those."""
        if not request.images:
            batch, index = self._places[request]
            return batch.logits[index]
        model = self._model
        with model.running():
            output = model.module(**model.own_inputs(request.ids, request.images), use_cache=False)
        return output.logits[0, -1].to(model.master_dtype)

    @override
    def release(self, request: Request) -> None:
        self._places.pop(request, None)

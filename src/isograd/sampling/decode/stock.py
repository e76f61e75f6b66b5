"""Decoding for a model that cannot run packed, through its own forward and its own cache."""

from collections.abc import Sequence

import torch
from torch import Tensor

from isograd.models.language_model import LanguageModel
from isograd.models.stock_batch import StockBatch
from isograd.sampling.request import Request
from isograd.sequences.keys import sequence_key


class StockDecoder:
    """A `Decoder`. Requests that join together with one prompt are one batch. Nothing outlives them."""

    nbytes = 0

    def __init__(self, model: LanguageModel, max_rows: int) -> None:
        self._model, self.max_rows = model, max_rows
        self._places: dict[Request, tuple[StockBatch, int]] = {}  # a request's batch, and its index there

    def admit(self, request: Request) -> bool:
        """See `Decoder`."""
        return True

    def can_step(self) -> bool:
        """See `Decoder`."""
        return True

    def step(self, requests: Sequence[Request]) -> Tensor:
        """See `Decoder`."""
        going_on: dict[StockBatch, list[Request]] = {}
        joining: dict[bytes, list[Request]] = {}
        for request in requests:
            if request in self._places:
                going_on.setdefault(self._places[request][0], []).append(request)
            else:
                joining.setdefault(sequence_key(request.ids), []).append(request)

        for batch, members in going_on.items():
            batch.advance([self._places[member][1] for member in members], [member.ids[-1] for member in members])
            self._places |= {member: (batch, index) for index, member in enumerate(members)}
        for members in joining.values():
            model = self._model
            batch = StockBatch(model, model.tensor(members[0].ids)[None], model.abilities.batched_sampling)
            self._places |= dict.fromkeys(members, (batch, 0))
        return torch.stack([batch.logits[index] for batch, index in map(self._places.__getitem__, requests)])

    def release(self, request: Request) -> None:
        """See `Decoder`."""
        self._places.pop(request, None)

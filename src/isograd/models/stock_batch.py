"""Decode through a model's own forward pass and its own cache."""

import inspect
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from isograd.models.wrapper import ModelWrapper


class StockBatch:
    """Holds growing sequences of equal length. They need no padding, so no model can misread a position or a mask.

    `ids` is [rows, tokens]. The attribute `logits` is [rows, vocabulary], and predicts each row's next token.
    """

    def __init__(self, model: ModelWrapper, ids: Tensor, use_cache: bool) -> None:
        self._model, self._ids, self._use_cache = model, ids, use_cache
        self._accepted = inspect.signature(model.stock.forward).parameters
        self._caches: dict[str, Any] = {}  # under the keyword that the model takes each by
        self.logits = self._next_logits()

    def advance(self, rows: list[int], tokens: list[int]) -> None:
        """Keep these rows, append a token to each, and update `logits`. A row that is listed twice is copied."""
        if rows != list(range(len(self._ids))):
            indices = self._model.tensor(rows)
            self._ids = self._ids[indices]
            for cache in self._caches.values():
                cache.reorder_cache(indices)
        self._ids = torch.cat([self._ids, self._model.tensor(tokens)[:, None]], 1)
        self.logits = self._next_logits()

    def _next_logits(self) -> Tensor:
        ids = self._ids
        options: dict[str, Any] = {"logits_to_keep": 1}
        if self._caches:
            # Not every model counts its position from its cache.
            options["position_ids"] = torch.full_like(ids[:, -1:], ids.shape[1] - 1)
            ids = ids[:, -1:]
        options = {name: value for name, value in options.items() if name in self._accepted}
        with self._model.running():
            output = self._model.module(input_ids=ids, use_cache=self._use_cache, **self._caches, **options)
        if self._use_cache:  # a model that returns no cache is recomputed each time
            self._caches = {name: value for name, value in output.items() if isinstance(value, Cache)}
        return output.logits[:, -1].to(self._model.master_dtype)

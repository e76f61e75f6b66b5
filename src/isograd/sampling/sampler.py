"""The built-in sampler, as one blocking call."""

from collections.abc import Hashable, Sequence
from concurrent.futures import Future
from typing import Any

import torch
from numpy.typing import ArrayLike

from isograd.core.errors import require
from isograd.models.language_model import LanguageModel
from isograd.sampling.request import Seed
from isograd.sampling.scheduler import Scheduler
from isograd.sampling.settings import Sample, Sampling


class Sampler:
    """Samples from a model's current weights. A sample depends on its prompt and seed, not on its batch.

    What a call has computed is kept, so the next turn of a conversation computes only what is new. A change of the
    weights empties that cache.

    max_rows: how many samples are decoded at once. When one ends, the next takes its place.
    cache_bytes: the cache's bound. By default a share of the memory that is free.
    int8: decode with linear layers quantised afresh whenever the weights have changed.
    """

    def __init__(
        self,
        model: LanguageModel,
        tokenizer: Any = None,
        *,
        max_rows: int = 128,
        int8: bool = False,
        cache_bytes: int | None = None,
    ) -> None:
        self.model = model
        self._scheduler = Scheduler(model, tokenizer, max_rows=max_rows, cache_bytes=cache_bytes, int8=int8)
        self._version: Hashable = None

    def sample(
        self, prompts: Sequence[ArrayLike], seeds: Sequence[Seed], settings: Sampling | Sequence[Sampling]
    ) -> list[Sample]:
        """One sample for each prompt and seed. Repeat a prompt to get a group: it is computed once."""
        if isinstance(settings, Sampling):
            settings = [settings] * len(prompts)
        require(len(prompts) == len(seeds) == len(settings), "each prompt needs one seed and one Sampling")
        version = _version_of(self.model)
        if version != self._version:
            self.clear()
            self._version = version
        return sample_all(self._scheduler, prompts, seeds, settings, version=None)

    def clear(self) -> None:
        """Give back the memory of the cache. An `Engine` does so by itself before it trains, if memory is short."""
        self._scheduler.clear()


def sample_all(
    scheduler: Scheduler,
    prompts: Sequence[ArrayLike],
    seeds: Sequence[Seed],
    settings: Sequence[Sampling],
    version: Hashable,
) -> list[Sample]:
    """Submit the requests and run them, on the model's thread. The first that fails ends the others."""
    futures: list[Future[Sample]] = []
    errors: list[BaseException] = []

    def note_error(future: Future[Sample]) -> None:
        if not future.cancelled() and (error := future.exception()):
            errors.append(error)

    try:
        for prompt, seed, own_settings in zip(prompts, seeds, settings, strict=True):
            futures.append(scheduler.submit(prompt, own_settings, seed, version))
            futures[-1].add_done_callback(note_error)
        scheduler.run(version, should_pause=lambda: bool(errors))
        if errors:
            raise errors[0]
        return [future.result() for future in futures]
    finally:
        for future in futures:
            future.cancel()


def _version_of(model: LanguageModel) -> Hashable:
    """Changes with the weights, with the adapters that are on, and with the caller's autocast.

    It reads every weight, as one decoding step does: torch's own count of changes misses a write through `.data`.
    """
    tensors = [*model.module.parameters(), *model.module.buffers()]
    checksums = torch.stack([_checksum(tensor).to(model.device) for tensor in tensors]).tolist()
    changes = [0 if tensor.is_inference() else tensor._version for tensor in tensors]
    adapters = [
        repr((layer.active_adapters, layer.disable_adapters, getattr(layer, "scaling", None)))
        for layer in model.module.modules()
        if hasattr(layer, "disable_adapters") and hasattr(layer, "base_layer")
    ]
    autocast = torch.is_autocast_enabled(model.device.type) and torch.get_autocast_dtype(model.device.type)
    return (*checksums, *changes, *adapters, autocast)


def _checksum(tensor: torch.Tensor) -> torch.Tensor:
    """The sum of its bytes, eight at a time, which wraps around and is exact."""
    raw = tensor.detach().flatten().view(torch.uint8)
    is_aligned = len(raw) % 8 == 0 and raw.storage_offset() % 8 == 0
    return (raw.view(torch.int64) if is_aligned else raw).sum()

"""Offer the built-in sampler as one blocking call."""

from collections.abc import Hashable, Sequence
from concurrent.futures import Future
from typing import Any

import torch
from numpy.typing import ArrayLike

from isograd.core.errors import require
from isograd.images.image import Image
from isograd.models.language_model import LanguageModel
from isograd.sampling.request import Seed
from isograd.sampling.scheduler import Scheduler
from isograd.sampling.settings import Sample, Sampling


class Sampler:
    """Samples from a model's current weights. A sample depends on its prompt and seed, not on the rest of the batch.

    The KV cache is kept between calls, so the next turn of a conversation computes only its new tokens. The cache is
    emptied when the weights change.

    max_rows: how many samples are decoded at once. When one ends, the next takes its place.
    cache_bytes: the most memory that the cache may take. By default it is a share of the free memory.
    int8: decode with the linear layers quantised to 8 bits. They are quantised again whenever the weights change.
    record_routes: in a mixture of experts, give each sample the experts that its tokens went through.
    """

    def __init__(
        self,
        model: LanguageModel,
        tokenizer: Any = None,
        *,
        max_rows: int = 128,
        int8: bool = False,
        cache_bytes: int | None = None,
        record_routes: bool = False,
    ) -> None:
        require(isinstance(model, LanguageModel), "wrap the model first: Sampler(LanguageModel(model), ...)")
        self.model = model
        self._scheduler = Scheduler(
            model, tokenizer, max_rows=max_rows, cache_bytes=cache_bytes, int8=int8, record_routes=record_routes
        )
        self._version: Hashable = None

    def sample(
        self,
        prompts: Sequence[ArrayLike],
        seeds: Sequence[Seed],
        settings: Sampling | Sequence[Sampling],
        images: Sequence[Image] = (),
    ) -> list[Sample]:
        """Return one sample for each prompt and seed. To get a group, repeat a prompt: it is computed only once.

        images: those whose keys the prompts hold.
        """
        if isinstance(settings, Sampling):
            settings = [settings] * len(prompts)
        require(len(prompts) == len(seeds) == len(settings), "each prompt needs one seed and one Sampling")
        version = _weights_version(self.model)
        if version != self._version:
            self.clear()
            self._version = version

        futures: list[Future[Sample]] = []
        errors: list[BaseException] = []

        def note_error(future: Future[Sample]) -> None:
            if not future.cancelled() and (error := future.exception()):
                errors.append(error)

        try:
            for prompt, seed, own_settings in zip(prompts, seeds, settings, strict=True):
                future = self._scheduler.submit(prompt, own_settings, seed, None, images)
                futures.append(future)
                future.add_done_callback(note_error)
            self._scheduler.run(version=None, should_pause=lambda: bool(errors))
            if errors:
                raise errors[0]
            return [future.result() for future in futures]
        finally:
            for future in futures:  # the first request that fails ends the others
                future.cancel()

    def clear(self) -> None:
        """Free the memory of the cache. If memory is short, an `Engine` does this by itself before it trains."""
        self._scheduler.clear()


def _weights_version(model: LanguageModel) -> Hashable:
    """Return a value that changes with the weights, the active adapters and the caller's autocast.

    This reads every weight, as one decoding step does, because torch's version counter misses a write through `.data`.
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
    """Return the sum of a tensor's bytes, eight at a time where possible. The sum wraps around, so it is exact."""
    raw = tensor.detach().flatten().view(torch.uint8)
    is_aligned = len(raw) % 8 == 0 and raw.storage_offset() % 8 == 0
    return (raw.view(torch.int64) if is_aligned else raw).sum()

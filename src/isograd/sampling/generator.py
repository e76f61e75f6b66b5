"""Define the async interface through which episodes, agents and the server's routes ask for samples."""

import asyncio
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Protocol

from typing_extensions import override

from isograd.images.image import Image
from isograd.sampling.request import Seed
from isograd.sampling.scheduler import Scheduler
from isograd.sampling.settings import Sample, Sampling


class Generator(Protocol):
    """Samples from one version of the weights. Several versions may sample at once, each with its own generator."""

    async def generate(
        self, prompt: Sequence[int], settings: Sampling, seed: Seed, images: Sequence[Image] = ()
    ) -> Sample:
        """Sample one reply. Concurrent calls are batched, and cancelling a call stops its sampling."""


@dataclass(frozen=True)
class LocalGenerator(Generator):
    """Calls the built-in sampler from any event loop. The thread that owns the model must call `scheduler.run`."""

    scheduler: Scheduler
    version: Hashable

    @override
    async def generate(
        self, prompt: Sequence[int], settings: Sampling, seed: Seed, images: Sequence[Image] = ()
    ) -> Sample:
        return await asyncio.wrap_future(self.scheduler.submit(prompt, settings, seed, self.version, images))

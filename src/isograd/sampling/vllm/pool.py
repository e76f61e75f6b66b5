"""Spread a run's requests over several vLLM servers, and carry on when one of them dies or is restarted."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection, Coroutine, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from isograd.core.errors import InputError, notify
from isograd.images.image import Image
from isograd.sampling.generator import Generator
from isograd.sampling.request import Seed
from isograd.sampling.settings import Sample, Sampling
from isograd.sampling.vllm.client import VLLMClient
from isograd.sampling.vllm.connection import ServerLostError, SilenceError
from isograd.sampling.vllm.limits import Needs
from isograd.sampling.vllm.publisher import PublishedWeights

_Load = Callable[[PublishedWeights], Awaitable[None]]

_POLL_SECONDS = 0.5
_UNLOAD_SECONDS = 5.0


class ServerPool:
    """Holds the servers of a run. Only those that have loaded and verified the current weights get requests.

    A request that a server loses is sent to another with the same seed, so its episode goes on where it was. A lost
    server is tried again at each `load`. If none is left, requests wait `timeout` seconds for one to come back.

    raise_if_hopeless: is called during that wait, to end it early.
    host, hosts: each of so many hosts has such a pool. Each loads its share of the servers, and samples from all.
    """

    def __init__(
        self,
        clients: Sequence[VLLMClient],
        timeout: float,
        raise_if_hopeless: Callable[[], None] = lambda: None,
        host: int = 0,
        hosts: int = 1,
    ) -> None:
        first = host % len(clients) if clients else 0  # so that the hosts' first groups go to different servers
        self.clients, self._own = [*clients[first:], *clients[:first]], clients[host::hosts]
        self._timeout, self._raise_if_hopeless = timeout, raise_if_hopeless
        self._weights: PublishedWeights | None = None
        self._ready: dict[VLLMClient, object] = {}  # each with a mark that is new whenever it joins
        self._lost: dict[VLLMClient, ServerLostError] = {}
        self._client_of_group: dict[Hashable, VLLMClient] = {}
        self._waiting: asyncio.Future[None] | None = None

    async def check(self, needs: Needs) -> None:
        """Raise an error unless every server answers, and has flags that suit the run."""
        self._needs = needs
        await _all(client.check(needs) for client in self.clients)

    async def start_transfer(self, weights: PublishedWeights, device: torch.device) -> bool:
        """Begin to send to this host's servers, and return whether any takes it. `transfer` and `load` go on."""
        await _all(self._try(client, partial(client.start_transfer, weights, device)) for client in self._own)
        return any(client.transfer.is_under_way for client in self._own)

    async def transfer(self, layer: Mapping[str, Tensor]) -> None:
        """Send a layer to each server that has got all earlier ones."""

        async def send(client: VLLMClient) -> None:
            try:
                await client.transfer.send(layer)
            except ServerLostError as error:
                self._note_loss(client, error)

        await _all(send(client) for client in self._own if client.transfer.is_under_way)

    async def load(self, weights: PublishedWeights) -> list[str]:
        """Make this host's servers load these weights, and return the addresses of those that have.

        No host may have a request open.
        """
        self._weights, self._ready, self._client_of_group = weights, {}, {}
        await _all(self._try_to_load(client) for client in self._own if weights.folder or client.transfer.is_under_way)
        return [client.connection.url for client in self._ready]

    async def join(self, loaded: Collection[str]) -> None:
        """Use the servers that the other hosts have loaded too."""
        others = [client for client in self.clients if client not in self._own]
        await _all(self._try_to_load(client, client.join) for client in others if client.connection.url in loaded)
        for client in others:
            if client.connection.url not in loaded:
                self._lost.setdefault(client, ServerLostError(f"vLLM at {client.connection.url} was not loaded"))
        await self._wait_for_a_server()

    async def unload(self) -> None:
        """Make this host's servers drop the run's adapter, as far as they answer quickly."""
        for client in self._own:
            client.transfer.close()
        with suppress(InputError, TimeoutError):
            unloads = (client.unload() for client in self._own if client in self._ready)
            await asyncio.wait_for(_all(unloads), _UNLOAD_SECONDS)

    def generator_for(self, group: Hashable) -> Generator:
        """Return the generator of one group, whose requests share a prompt and so keep to one server's cache."""
        return _GroupGenerator(self, group)

    async def generate(
        self, group: Hashable, prompt: Sequence[int], settings: Sampling, seed: Seed, images: Sequence[Image] = ()
    ) -> Sample:
        """Sample one reply from this group's server or, if that is lost, from another."""
        losses = 0
        while True:
            await self._wait_for_a_server()
            client = self._client_for(group)
            mark = self._ready[client]
            try:
                return await client.generate(prompt, settings, seed, images)
            except ServerLostError as error:
                losses += 1
                if losses > len(self.clients) + 1:  # it must be this request that makes them fail
                    raise
                if self._ready.get(client) is mark:
                    self._note_loss(client, error)

    def _client_for(self, group: Hashable) -> VLLMClient:
        if self._client_of_group.get(group) not in self._ready:
            assigned = list(self._client_of_group.values())
            self._client_of_group[group] = min((c for c in self.clients if c in self._ready), key=assigned.count)
        return self._client_of_group[group]

    async def _try_to_load(self, client: VLLMClient, load: _Load | None = None) -> None:
        assert self._weights is not None
        load = load or (client.rejoin if client in self._lost else client.load)
        if await self._try(client, partial(load, self._weights)):
            self._ready[client] = object()
            if self._lost.pop(client, None):
                notify(f"vLLM at {client.connection.url} is back, and holds the current weights")

    async def _try(self, client: VLLMClient, call: Callable[[], Awaitable[None]]) -> bool:
        """Make a call to a server that may be lost, or get lost. Return whether it has succeeded."""
        try:
            if client in self._lost:
                if not await client.connection.answers():
                    return False
                await client.check(self._needs)  # it may have come back with other flags
            await call()
        except ServerLostError as error:
            self._note_loss(client, error)
            return False
        except InputError as error:
            if client not in self._lost or len(self._lost) == len(self.clients):
                raise
            notify(f"a server is back, but stays unused: {error}")
            return False
        return True

    def _note_loss(self, client: VLLMClient, error: ServerLostError) -> None:
        self._raise_if_hopeless()
        self._ready.pop(client, None)
        self._lost[client] = error
        client.transfer.close()
        if len(self._lost) < len(self.clients):
            notify(f"{error}. The other servers take over its requests")

    async def _wait_for_a_server(self) -> None:
        """Return once a server is ready. All requests share one wait, so that a server that is back loads only once."""
        while not self._ready:
            if self._waiting is None or self._waiting.done():
                self._waiting = asyncio.ensure_future(self._bring_one_back())
            await asyncio.shield(self._waiting)

    async def _bring_one_back(self) -> None:
        error = list(self._lost.values())[-1]
        if isinstance(error, SilenceError):  # the time-out has passed once already
            raise InputError(str(error))
        notify(f"{error}. The run waits up to {self._timeout:g} s (--sampler-timeout) for a server to come back")
        deadline = time.monotonic() + self._timeout
        while True:
            self._raise_if_hopeless()
            await _all(map(self._try_to_load, self.clients))
            if self._ready:
                return
            if time.monotonic() > deadline:
                raise InputError(f"{error}. No server came back within {self._timeout:g} s. Continue with --resume")
            await asyncio.sleep(_POLL_SECONDS)


@dataclass(frozen=True)
class _GroupGenerator(Generator):
    pool: ServerPool
    group: Hashable

    @override
    async def generate(
        self, prompt: Sequence[int], settings: Sampling, seed: Seed, images: Sequence[Image] = ()
    ) -> Sample:
        return await self.pool.generate(self.group, prompt, settings, seed, images)


async def _all(calls: Iterable[Coroutine[Any, Any, Any]]) -> None:
    """Make these calls at once, and raise the first one's error only after all have ended."""
    for result in await asyncio.gather(*calls, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result

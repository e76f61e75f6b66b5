"""Describe the processes that share a step."""

import math
import pickle
from bisect import bisect_right
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self, TypeVar

import torch.distributed as dist
from torch import Tensor

from isograd.core.errors import require
from isograd.core.lockstep import collective

T = TypeVar("T")

_SMALL_BYTES = 2**16  # of a value that is gathered with those of the other ranks, at the size of the largest


@dataclass(frozen=True)
class Ranks:
    """Holds this process's place among those that share a step. `Ranks()` is this process alone.

    Under context parallelism, `context_size` neighbouring ranks form a context group. They hold the same examples,
    and each computes a slice of the tokens. `hosts` holds the first rank of each host.
    """

    rank: int = 0
    size: int = 1
    group: Any = None
    context_rank: int = 0
    context_size: int = 1
    context_group: Any = None
    hosts: tuple[int, ...] = (0,)

    @classmethod
    def world(cls, context_parallel: int = 1, timeout: timedelta | None = None) -> Self:
        """Return all processes of torch.distributed, if it is in use. Under context parallelism all must call this.

        timeout: how long a rank waits for its context group. A new group has torch's default, not the world's.
        """
        rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        require(
            size % context_parallel == 0,
            f"context_parallel {context_parallel} must divide the number of ranks, {size}: start the run with torchrun",
        )
        context_group = dist.new_subgroups(context_parallel, timeout=timeout)[0] if context_parallel > 1 else None
        return cls(rank, size, None, rank % context_parallel, context_parallel, context_group)

    @property
    def data_size(self) -> int:
        """Return the number of shares into which a batch's examples are divided: one for each context group."""
        return self.size // self.context_size

    @property
    def data_rank(self) -> int:
        """Return the index of the share of the examples that this rank holds."""
        return self.rank // self.context_size

    @property
    def reports_examples(self) -> bool:
        """Return whether this rank counts its examples. A context group has the same ones, so only its first does."""
        return self.context_rank == 0

    @property
    def own_host(self) -> range:
        """Return the ranks on this rank's host."""
        index = bisect_right(self.hosts, self.rank)
        return range(self.hosts[index - 1], (*self.hosts, self.size)[index])

    @property
    def host_size(self) -> int:
        """Return the number of ranks on a host or, if hosts differ, the largest number that divides them all."""
        return math.gcd(*self.hosts, self.size)

    def gather(self, value: T) -> list[T]:
        """Return every rank's `value`, in rank order. All ranks must call this."""
        if self.size == 1:
            return [value]
        own = pickle.dumps(value)
        pickles: list[Any] = [None] * self.size
        with collective():
            # torch pads every value to the largest, so a large one would cost its size times the number of ranks.
            dist.all_gather_object(pickles, own if len(own) <= _SMALL_BYTES else None, self.group)
            for rank in [rank for rank, arrived in enumerate(pickles) if arrived is None]:
                large = [own]
                dist.broadcast_object_list(large, group=self.group, group_src=rank)
                pickles[rank] = large[0]
        return list(map(pickle.loads, pickles))

    def from_first(self, value: T) -> T:
        """Broadcast rank 0's `value`. All ranks must call this."""
        values = [value]
        if self.size > 1:
            with collective():
                dist.broadcast_object_list(values, group=self.group, group_src=0)
        return values[0]

    def assemble(self, own: Tensor, places: Tensor, count: int) -> Tensor:
        """Gather `count` rows that are spread over the context group. This rank has `own`, at the indices `places`.

        Only this rank's own rows carry gradient.
        """
        places = places.to(own.device)
        ours = own.new_zeros(count, *own.shape[1:]).index_put((places,), own)
        if self.context_size == 1:
            return ours
        everyones = ours.detach().clone()
        with collective():
            dist.all_reduce(everyones, group=self.context_group)
        theirs = everyones.index_fill_(0, places, 0)
        return ours + theirs

"""The processes that share a step."""

from dataclasses import dataclass
from typing import Any, Self, TypeVar

import torch.distributed as dist
from torch import Tensor

from isograd.core.errors import require

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    """`Ranks()` is this process alone. Neighbouring ranks form a context group, which holds the same examples."""

    rank: int = 0
    size: int = 1
    group: Any = None
    context_rank: int = 0
    context_size: int = 1
    context_group: Any = None

    @classmethod
    def world(cls, context_parallel: int = 1) -> Self:
        """All processes of torch.distributed, if it is in use. With context parallelism, every rank must call this."""
        rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        require(
            size % context_parallel == 0,
            f"context_parallel {context_parallel} must divide the number of ranks, {size}: start the run with torchrun",
        )
        context_group = dist.new_subgroups(context_parallel)[0] if context_parallel > 1 else None
        return cls(rank, size, None, rank % context_parallel, context_parallel, context_group)

    def gather(self, value: T) -> list[T]:
        if self.size == 1:
            return [value]
        values = [value] * self.size
        dist.all_gather_object(values, value, self.group)
        return values

    def from_first(self, value: T) -> T:
        values = [value]
        if self.size > 1:
            dist.broadcast_object_list(values, group=self.group, group_src=0)
        return values[0]

    def assemble(self, own: Tensor, places: Tensor, count: int) -> Tensor:
        """Rows that are spread over the context group -> all `count` of them, with gradient to this rank's own."""
        whole = own.new_zeros(count, *own.shape[1:]).index_put((places,), own)
        if self.context_size == 1:
            return whole
        others = whole.detach().clone()
        dist.all_reduce(others, group=self.context_group)
        return whole + others.index_fill_(0, places, 0)

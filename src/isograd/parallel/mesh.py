"""Arrange the ranks into replicas, and within each into the groups that shard the weights and split the experts."""

import logging
import math
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh


@dataclass(frozen=True)
class RankLayout:
    """Says how the weights lie on the ranks. Each rank computes its own share of a batch, whatever the layout.

    replicas: neighbouring ranks form this many groups, each of which shards a whole model.
    expert_parallel: this many neighbouring ranks each run other experts, and send each other the tokens for them.
    """

    ranks: int = 1
    replicas: int = 1
    expert_parallel: int = 1

    @property
    def shards(self) -> int:
        """Return the number of ranks in a replica, over which each weight is spread."""
        return self.ranks // self.replicas

    @property
    def expert_shards(self) -> int:
        """Return the number of ranks in a replica that run the same experts, and so shard those."""
        return self.shards // self.expert_parallel

    def for_experts(self, count: int) -> "RankLayout":
        """Return the layout of a model with so many experts in a layer. A teacher may have another number, or none."""
        return replace(self, expert_parallel=math.gcd(self.expert_parallel, count or 1))

    def __str__(self) -> str:
        if self.shards == 1:
            return "whole weights on each rank"
        replicas = f"{self.replicas} replicas, each " if self.replicas > 1 else ""
        experts = f", with the experts split over groups of {self.expert_parallel}" if self.expert_parallel > 1 else ""
        return f"{replicas}sharded over {self.shards} ranks{experts}"


class Meshes(NamedTuple):
    """Holds this rank's groups in a layout.

    shards, expert_shards: the ranks with which it shards the other weights, and its own experts.
    expert_parallel: the ranks that have the other experts, if they are split.
    replica_group: the ranks that hold the same shards in the other replicas, if there are any.
    """

    shards: DeviceMesh
    expert_shards: DeviceMesh
    expert_parallel: DeviceMesh | None = None
    replica_group: Any = None


def meshes_of(layout: RankLayout, device_type: str) -> Meshes:
    """Return the groups of a layout. Every rank must call this. All models with one layout share them."""
    return _meshes_in(dist.group.WORLD, layout, device_type)


@cache
def _meshes_in(world: Any, layout: RankLayout, device_type: str) -> Meshes:
    def mesh(**sizes: int) -> DeviceMesh:
        made = init_device_mesh(device_type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
        for group in set(made.get_all_groups()) - {world}:  # a new group has torch's time-out, not the world's
            group.set_timeout(world.get_group_store().timeout)
        return made

    if layout.replicas == 1:
        shards, replica_group = mesh(shard=layout.shards), None
    else:
        dense = mesh(replica=layout.replicas, shard=layout.shards)
        shards, replica_group = dense["shard"], dense.get_group("replica")
    if layout.expert_parallel == 1:
        return Meshes(shards, shards, None, replica_group)
    # Gathering an expert takes two collectives, of which torch would warn on every rank.
    logging.getLogger("torch.distributed.tensor._redistribute").setLevel(logging.ERROR)
    sparse = mesh(replica=layout.replicas, expert_shard=layout.expert_shards, expert=layout.expert_parallel)
    return Meshes(shards, sparse["expert_shard"], sparse["expert"], replica_group)

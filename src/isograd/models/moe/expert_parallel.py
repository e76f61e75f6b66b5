"""Split each layer's experts over a group of ranks, which send each other the tokens for them.

No token is dropped, since a limit on an expert's load would make the gradient depend on the cut. An expert's gradient
holds the tokens of the whole group. That needs no correction, because the ranks only ever add up their gradients.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch.nn.functional import pad
from transformers.integrations.moe import _weighted_sum

from isograd.core.lockstep import collective
from isograd.models.moe.experts import adapters_on
from isograd.models.moe.unread import in_pieces, mark_unread
from isograd.parallel.mesh import Meshes
from isograd.parallel.placement import placed_dtype


def place_own_experts(
    experts: Any, meshes: Meshes, master_dtype: torch.dtype, compute_dtype: torch.dtype, device: torch.device
) -> None:
    """Give a module the experts that this rank runs, ready to be sharded. Only those in its own shard are read."""
    group, shards = meshes.expert_parallel, meshes.expert_shards
    own = _share(range(experts.num_experts), group)
    weights = {
        name: torch.empty(len(own), *x.shape[1:], dtype=placed_dtype(x, master_dtype, compute_dtype), device=device)
        for name, x in experts.named_parameters()
    }
    for some, values in in_pieces(experts, _share(own, shards)):
        for name, value in values.items():
            weights[name][some.start - own.start : some.stop - own.start].copy_(value)
    for name, weight in weights.items():
        weight = weight if group is None else DTensor.from_local(weight, group, [Shard(0)])
        setattr(experts, name, nn.Parameter(weight, getattr(experts, name).requires_grad))
    mark_unread(experts, None)


def _share(experts: range, mesh: DeviceMesh | None) -> range:
    """Return this rank's part of these experts, as FSDP divides them: the last ranks may get fewer, or none."""
    if mesh is None:
        return experts
    size = -(-len(experts) // mesh.size())
    return experts[mesh.get_local_rank() * size :][:size]


class ExpertDispatch:
    """Takes the place of the forward of a layer's experts, which `place_own_experts` splits over `mesh`.

    It sends the rows in the compute dtype and votes before each exchange, which transformers' own dispatch does not.
    """

    def __init__(self, layer: nn.Module, experts: Any, mesh: DeviceMesh) -> None:
        self._experts, self._forward, self._group = experts, type(experts).forward, mesh.get_group()
        self._own = _share(range(experts.num_experts), mesh)
        # PEFT's wrappers would read the experts before they are gathered. Their factors stay with the layer's weights.
        self._adapters = adapters_on(experts, layer)
        for wrapper in self._adapters:
            wrapper.forward = wrapper.base_layer.__call__
        experts.forward = self

    def __call__(self, hidden: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """Return the weighted sum of each token's experts."""
        experts = self._experts
        if not isinstance(next(experts.parameters()), DTensor):  # the built-in sampler has gathered them all
            return self._forward(self._adapted(range(experts.num_experts)), hidden, top_k_index, top_k_weights)

        # Sort the pairs of a token and an expert by expert, and so by rank. Tell each rank what it will get.
        chosen = top_k_index.flatten()
        order = chosen.argsort(stable=True)
        counts = chosen.new_zeros(experts.num_experts).scatter_add_(0, chosen, torch.ones_like(chosen))
        counts = counts.view(-1, len(self._own))  # [ranks, experts of each]
        arriving = arriving_counts(counts, self._group)
        sent, received = torch.stack([counts.sum(1), arriving.sum(1)]).tolist()

        device_type = hidden.device.type
        dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else hidden.dtype
        rows = _Exchange.apply(hidden.to(dtype)[order // top_k_index.shape[1]], sent, received, self._group)
        results = _Exchange.apply(self._run_own(rows, arriving), received, sent, self._group)

        by_token = torch.empty_like(results).index_copy_(0, order, results).view(*top_k_index.shape, -1)
        return _weighted_sum(by_token, top_k_weights).to(hidden.dtype)

    def _run_own(self, rows: Tensor, arriving: Tensor) -> Tensor:
        """Run each row through its one expert. `arriving` counts the rows that each rank has sent for each."""
        count, ranks = len(rows), len(arriving)
        own_ids = torch.arange(len(self._own), device=rows.device).repeat(ranks)
        ids = own_ids.repeat_interleave(arriving.flatten(), output_size=count)
        if count == 0:  # without a row, this rank's backward pass would skip the others' collectives
            rows, ids = pad(rows, (0, 0, 0, 1)), own_ids[:1]
        results = self._forward(self._adapted(self._own), rows, ids[:, None], rows.new_ones(len(rows), 1))
        return results[:count].to(rows.dtype)  # all ranks must send one dtype, whatever autocast has made of it

    def _adapted(self, own: range) -> "_SomeExperts":
        """Return the experts that this rank holds, with the active adapters folded into their matrices."""
        weights = {name: x.to_local() if isinstance(x, DTensor) else x for name, x in self._experts.named_parameters()}
        for wrapper in self._adapters:
            for adapter in () if wrapper.disable_adapters else wrapper.active_adapters:
                left, right, scale = wrapper.get_delta_factors(adapter)
                name, ours = wrapper.parameter_name, slice(own.start, own.stop)
                with torch.autocast(left.device.type, enabled=False):
                    weights[name] = torch.baddbmm(weights[name], left[ours], right[ours], alpha=scale)
        return _SomeExperts(self._experts, weights, len(own))


class _SomeExperts:
    """Stands in for a module of experts, with other weights."""

    def __init__(self, experts: nn.Module, weights: Mapping[str, Tensor], count: int) -> None:
        vars(self).update(weights, num_experts=count)
        self._experts = experts

    def __getattr__(self, name: str) -> Any:
        return getattr(self._experts, name)


def arriving_counts(counts: Tensor, group: Any) -> Tensor:
    """Send each rank its row of the counts, and return the rows that the ranks have for this one."""
    ones = [1] * len(counts)
    return _Exchange.apply(counts, ones, ones, group)


class _Exchange(torch.autograd.Function):
    """Sends each rank of the group its part of the rows. The gradient goes back the same way."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: Sequence[int], received: Sequence[int], group: Any) -> Tensor:
        ctx.way_back = received, sent, group
        rows, arrived = rows.contiguous(), rows.new_empty(sum(received), rows.shape[1])
        with collective():
            dist.all_to_all_single(arrived, rows, received, sent, group)
        return arrived

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _Exchange.apply(grad, *ctx.way_back), None, None, None

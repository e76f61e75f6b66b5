"""The raw gradient sums of one step, wherever they live: in `.grad`, in FSDP's shards, or in integers."""

import math
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from isograd.core.errors import require
from isograd.core.ranks import Ranks


class Gradients:
    def __init__(self, source: nn.Module | Iterable[Tensor], ranks: Ranks) -> None:
        modules = list(source.modules()) if isinstance(source, nn.Module) else []
        for module in modules:
            if isinstance(module, FSDPModule):
                # Add, do not average. Set on the root alone, this would be silently wrong.
                module.set_gradient_divide_factor(1.0)
                module.set_force_sum_reduction_for_comms(True)
                module.reshard()  # a pass without gradients leaves the root holding gathered copies
        # DDP would wait at every backward pass, though ranks may have different numbers of them.
        self._paused = [module for module in modules if isinstance(module, DistributedDataParallel)]
        self._let_ddp_sync(False)
        parameters = source.parameters() if isinstance(source, nn.Module) else source
        self.parameters = [parameter for parameter in dict.fromkeys(parameters) if parameter.requires_grad]
        self._ranks = ranks
        require(
            all(parameter.dtype.itemsize >= 4 for parameter in self.parameters),
            "16-bit gradients cannot be added up independently of the cut: keep the trainable weights in float32, and "
            "compute in bfloat16 under autocast",
        )
        sharded = any(isinstance(parameter, DTensor) for parameter in self.parameters)
        require(
            not sharded or any(isinstance(module, FSDPModule) for module in modules),
            "give the ledger the FSDP2 model itself, not its parameters",
        )

    def _let_ddp_sync(self, sync: bool) -> None:
        for module in self._paused:
            module.require_backward_grad_sync = module.require_forward_param_sync = sync

    def _local(self) -> list[Tensor]:
        grads = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        return [grad.to_local() if isinstance(grad, DTensor) else grad for grad in grads]

    def require_empty(self) -> None:
        require(
            not any(grad.any() for grad in self._local()),
            "the parameters still hold a gradient, which this step would divide a second time: call "
            "optimizer.zero_grad() first, and use one ledger for all pieces of a step",
        )

    def piece_done(self) -> None:
        """Called after each backward pass."""

    def add_up(self) -> Tensor:
        """Sum over the ranks what FSDP has not, and return this rank's share of the squared norm."""
        self._let_ddp_sync(True)
        self._sum_over_ranks()
        square = torch.zeros((), dtype=torch.float64)
        for parameter in self.parameters:
            grad, copies = parameter.grad, self._ranks.size
            if isinstance(grad, DTensor):
                shards = [
                    size
                    for size, place in zip(grad.device_mesh.shape, grad.placements, strict=True)
                    if not place.is_replicate()
                ]
                grad, copies = grad.to_local(), copies // math.prod(shards)
            elif self._ranks.rank:
                continue
            else:
                copies = 1
            if grad is not None:
                # Row by row first: one float32 norm over a whole embedding matrix loses several digits.
                square = square + torch.linalg.vector_norm(grad, dim=-1).double().square().sum() / copies
        return square

    def _sum_over_ranks(self) -> None:
        whole = [parameter for parameter in self.parameters if not isinstance(parameter, DTensor)]
        if self._ranks.size > 1:
            for parameter in whole:
                parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            self._all_reduce([parameter.grad for parameter in whole if parameter.grad is not None])

    def _all_reduce(self, tensors: list[Tensor]) -> None:
        for work in [dist.all_reduce(tensor, group=self._ranks.group, async_op=True) for tensor in tensors]:
            work.wait()

    def scale(self, factor: Tensor) -> None:
        for grad in self._local():
            grad.mul_(factor)


class FixedPointGradients(Gradients):
    """Each piece's gradient is rounded to a multiple of 2^-32, and added as an integer: in any order, the same bits."""

    _SCALE = 2.0**32

    def __init__(self, source: nn.Module | Iterable[Tensor], ranks: Ranks) -> None:
        super().__init__(source, ranks)
        require(
            not any(isinstance(parameter, DTensor) for parameter in self.parameters),
            "bitwise needs whole weights on every rank",
        )
        self._totals = [
            torch.zeros(parameter.numel(), dtype=torch.long, device=parameter.device) for parameter in self.parameters
        ]
        self._bound = torch.zeros((), dtype=torch.float64)  # on the size of any total

    def piece_done(self) -> None:
        extremes: list[Tensor] = []
        for parameter, total in zip(self.parameters, self._totals, strict=True):
            if parameter.grad is not None:
                size = 2**16 if total.is_cpu else len(total)  # four passes over a part that stays in the cache
                for part, own in zip(parameter.grad.flatten().split(size), total.split(size), strict=True):
                    extremes += (part.amin(), part.amax())
                    own.add_(part.mul_(self._SCALE).round_().long())
                parameter.grad = None
        if extremes:
            self._bound = self._bound + torch.stack(extremes).abs().max()

    def _sum_over_ranks(self) -> None:
        bound = sum(self._ranks.gather(float(self._bound)))
        require(
            not math.isfinite(bound) or bound < 2**30,
            f"the raw gradient may reach {bound:.1e}, which overflows bitwise mode's integers. Scale the loss, weights "
            "or rewards down",
        )
        if self._ranks.size > 1:
            self._all_reduce(self._totals)
        factor = 1 / self._SCALE if math.isfinite(bound) else math.nan
        for parameter in reversed(self.parameters):
            parameter.grad = self._totals.pop().to(parameter.dtype).mul_(factor).view_as(parameter)

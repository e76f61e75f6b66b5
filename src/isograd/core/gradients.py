"""Hold the raw gradient sums of one step, wherever they live: in `.grad`, in FSDP's shards, or in integers."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from isograd.core.errors import require
from isograd.core.lockstep import collective
from isograd.core.ranks import Ranks


class Gradients:
    """Accumulates in `.grad`, and makes DDP and FSDP2 add the ranks' gradients rather than average them.

    If several replicas each shard the model, its attribute `replica_group` joins the ranks that hold the same shards.
    """

    def __init__(self, source: nn.Module | Iterable[Tensor], ranks: Ranks) -> None:
        modules = list(source.modules()) if isinstance(source, nn.Module) else []
        fsdp_modules = [module for module in modules if isinstance(module, FSDPModule)]
        for module in fsdp_modules:
            # Add, do not average. Set on the root alone, this would be silently wrong.
            module.set_gradient_divide_factor(1.0)
            module.set_force_sum_reduction_for_comms(True)
            module.reshard()  # a pass without gradients leaves the root holding gathered copies
        # DDP would wait at every backward pass, though ranks may have different numbers of them.
        self._ddp_modules = [module for module in modules if isinstance(module, DistributedDataParallel)]
        self._set_ddp_sync(False)

        parameters = source.parameters() if isinstance(source, nn.Module) else source
        self.parameters = [parameter for parameter in dict.fromkeys(parameters) if parameter.requires_grad]
        self._ranks, self._replica_group = ranks, getattr(source, "replica_group", None)
        require(
            all(parameter.dtype.itemsize >= 4 for parameter in self.parameters),
            "16-bit gradients cannot be added up independently of the cut: keep the trainable weights in float32, and "
            "compute in bfloat16 under autocast",
        )
        sharded = any(isinstance(parameter, DTensor) for parameter in self.parameters)
        require(not sharded or fsdp_modules, "give the ledger the FSDP2 model itself, not its parameters")

    def require_empty(self) -> None:
        """Raise an error if the parameters still hold a gradient from another step."""
        require(
            not any(grad.any() for grad in self._local_grads()),
            "the parameters still hold a gradient, which this step would divide a second time: call "
            "optimizer.zero_grad() first, and use one ledger for all micro-batches of a step",
        )

    @contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """Add up this block's gradient separately, and add it to the earlier one only if the block succeeds."""
        earlier = [parameter.grad for parameter in self.parameters]
        self._drop_grads()
        try:
            yield
        except BaseException:
            self._drop_grads()
            raise
        finally:
            for parameter, grad in zip(self.parameters, earlier, strict=True):
                if grad is not None:
                    parameter.grad = grad if parameter.grad is None else grad.add_(parameter.grad)

    def after_backward(self) -> None:
        """Take in a micro-batch's gradient. Nothing is left to do, since autograd has added it to `.grad`."""

    def sum_over_ranks(self) -> None:
        """Add up over the ranks those gradients that FSDP has not added up already."""
        self._set_ddp_sync(True)
        if self._ranks.size == 1:
            return
        whole = [parameter for parameter in self.parameters if not isinstance(parameter, DTensor)]
        self._all_reduce(list(map(_local_grad, whole)), self._ranks.group)
        if self._replica_group is not None:
            sharded = [parameter for parameter in self.parameters if isinstance(parameter, DTensor)]
            self._all_reduce(list(map(_local_grad, sharded)), self._replica_group)

    def local_squared_norm(self) -> Tensor:
        """Return this rank's share of the squared gradient norm. The shares of all ranks add up to it."""
        total = torch.zeros((), dtype=torch.float64)
        for parameter in self.parameters:
            grad = parameter.grad
            if isinstance(grad, DTensor):
                replicas = self._ranks.size // _shard_count(grad)
                total = total + _squared_norm(grad.to_local()) / replicas
            elif grad is not None and self._ranks.rank == 0:  # every rank holds the same, so one counts it
                total = total + _squared_norm(grad)
        return total

    def scale(self, factor: Tensor) -> None:
        """Multiply every gradient by `factor`, in place."""
        for grad in self._local_grads():
            grad.mul_(factor)

    def _drop_grads(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def _set_ddp_sync(self, sync: bool) -> None:
        for module in self._ddp_modules:
            module.require_backward_grad_sync = module.require_forward_param_sync = sync

    def _local_grads(self) -> list[Tensor]:
        return [_local_grad(parameter) for parameter in self.parameters if parameter.grad is not None]

    def _all_reduce(self, tensors: list[Tensor], group: Any) -> None:
        with collective():
            pending = [dist.all_reduce(tensor, group=group, async_op=True) for tensor in tensors]
            for work in pending:
                work.wait()


class FixedPointGradients(Gradients):
    """Rounds each micro-batch's gradient to a multiple of 2^-32 and adds it as int64, so that order cannot matter."""

    _SCALE = 2.0**32
    _MAX_SUM = 2**30  # times the scale, this still fits in int64
    _CPU_CHUNK = 2**16  # stays in the cache over the four passes that convert it

    def __init__(self, source: nn.Module | Iterable[Tensor], ranks: Ranks) -> None:
        super().__init__(source, ranks)
        require(
            not any(isinstance(parameter, DTensor) for parameter in self.parameters),
            "bitwise needs whole weights on every rank",
        )
        self._sums = [
            torch.zeros(parameter.numel(), dtype=torch.long, device=parameter.device) for parameter in self.parameters
        ]
        self._bound = torch.zeros((), dtype=torch.float64)  # no element of any sum is larger

    @contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """Restore the integer sums too, if this block raises an error."""
        bound = self._bound
        earlier = [total.clone() for total in self._sums] if bound else None
        try:
            with super().all_or_nothing():
                yield
        except BaseException:
            self._sums, self._bound = earlier or [total.zero_() for total in self._sums], bound
            raise

    def after_backward(self) -> None:
        """Move `.grad` into the integer sums."""
        extremes: list[Tensor] = []
        for parameter, total in zip(self.parameters, self._sums, strict=True):
            if parameter.grad is None:
                continue
            size = self._CPU_CHUNK if total.is_cpu else len(total)
            for grad_chunk, total_chunk in zip(parameter.grad.flatten().split(size), total.split(size), strict=True):
                extremes += [grad_chunk.amin(), grad_chunk.amax()]
                total_chunk.add_(grad_chunk.mul_(self._SCALE).round_().long())
            parameter.grad = None
        if extremes:
            self._bound = self._bound + torch.stack(extremes).abs().max()

    def sum_over_ranks(self) -> None:
        """All-reduce the integer sums, and put them back in `.grad` as floats."""
        self._set_ddp_sync(True)
        bound = sum(self._ranks.gather(float(self._bound)))
        require(
            not math.isfinite(bound) or bound < self._MAX_SUM,
            f"the raw gradient may reach {bound:.1e}, which overflows bitwise mode's integers. Scale the loss, weights "
            "or rewards down",
        )
        if self._ranks.size > 1:
            self._all_reduce(self._sums, self._ranks.group)
        # Integers cannot hold inf or NaN, so the bound carries them to the gradient.
        factor = 1 / self._SCALE if math.isfinite(bound) else math.nan
        for parameter in reversed(self.parameters):  # popped, so that each sum is freed once it is converted
            parameter.grad = self._sums.pop().to(parameter.dtype).mul_(factor).view_as(parameter)


def _local_grad(parameter: Tensor) -> Tensor:
    """Return this rank's part of a parameter's gradient. One that has none gets zeros."""
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    return parameter.grad.to_local() if isinstance(parameter.grad, DTensor) else parameter.grad


def _shard_count(tensor: DTensor) -> int:
    mesh_axes = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
    return math.prod(size for size, placement in mesh_axes if not placement.is_replicate())


def _squared_norm(grad: Tensor) -> Tensor:
    # Row by row first: one float32 norm over a whole embedding matrix loses several digits.
    return torch.linalg.vector_norm(grad, dim=-1).double().square().sum()

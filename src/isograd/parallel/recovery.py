"""Let a pass under FSDP break off, on all ranks together, and be run again."""

from typing import Any

from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultAllGather, DefaultReduceScatter

from isograd.core.lockstep import collective


def keep_in_lockstep(root: nn.Module) -> None:
    """Put FSDP's collectives inside `collective`."""
    for module in root.modules():
        if isinstance(module, FSDPModule):
            module.set_custom_all_gather(_AllGather())
            module.set_custom_reduce_scatter(_ReduceScatter())


def reset_after_failure(root: nn.Module) -> None:
    """Forget a pass that broke off. The shards' gradients stay as they are."""
    if not isinstance(root, FSDPModule):
        return
    # From torch 2.15 on, the reset also clears the shards' gradients, which may be those of earlier passes.
    gradients = {shard: shard.grad for shard in _shards(root)}
    for parameter in root.parameters():
        if parameter not in gradients:
            parameter.grad = None  # of a gathered weight. FSDP would add the next pass's gradient to it
    root.reset_iter_state()
    for shard, gradient in gradients.items():
        shard.grad = gradient


def _shards(root: nn.Module) -> list[nn.Parameter]:
    """Return all sharded parameters, including those of gathered layers, which `parameters()` does not show."""
    states = [module._get_fsdp_state() for module in root.modules() if isinstance(module, FSDPModule)]
    groups = [state._fsdp_param_group for state in states if state._fsdp_param_group]
    return [weight.sharded_param for group in groups for weight in group.fsdp_params]


class _AllGather(DefaultAllGather):
    def __call__(self, output_tensor: Tensor, *args: Any, **options: Any) -> Any:
        _try_scratch_space(output_tensor)
        with collective():
            return super().__call__(output_tensor, *args, **options)


class _ReduceScatter(DefaultReduceScatter):
    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, *args: Any, **options: Any) -> Any:
        _try_scratch_space(input_tensor)
        with collective():
            return super().__call__(output_tensor, input_tensor, *args, **options)


def _try_scratch_space(buffer: Tensor) -> None:
    """Check for room for gloo's copies of the buffer, so that a rank fails while the others can still be told."""
    if buffer.device.type == "cpu":
        buffer.new_empty(2 * buffer.numel())

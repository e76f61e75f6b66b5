"""Put a model's weights on their device and in their dtype, without ever holding the whole model in memory."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from isograd.core.lockstep import collective

_ALIGNMENT = 64  # bytes, as torch allocates


@contextmanager
def upcast_layer_by_layer(
    model: nn.Module,
    layers: Sequence[nn.Module],
    dtype: torch.dtype,
    device: torch.device,
    but: Collection[Tensor] = (),
) -> Iterator[None]:
    """In this block the model computes in `dtype` on `device`, though each of its `layers` is there only while it runs.

    The weights outside the layers, and all buffers, stay there. Those in `but` are left where they are.
    """
    in_layers = {parameter for layer in layers for parameter in layer.parameters()}
    outside_layers = [parameter for parameter in model.parameters() if parameter not in in_layers]
    for tensor in [*outside_layers, *model.buffers()]:
        tensor.data = tensor.data.to(device, dtype if tensor.is_floating_point() else None)
    stored: dict[Tensor, Tensor] = {}

    def upcast(layer: nn.Module, *_: Any) -> None:
        for parameter in set(layer.parameters()).difference(but):
            stored[parameter] = parameter.data
            parameter.data = parameter.data.to(device).to(dtype)

    def restore(*_: Any) -> None:
        while stored:
            parameter, data = stored.popitem()
            parameter.data = data

    with ExitStack() as stack:
        for layer in layers:
            stack.enter_context(layer.register_forward_pre_hook(upcast))
            stack.enter_context(layer.register_forward_hook(restore, always_call=True))
        yield


def place(module: nn.Module, master_dtype: torch.dtype, compute_dtype: torch.dtype, device: torch.device) -> None:
    """Move the weights to `device` one by one, each in its `placed_dtype`."""
    for parameter in module.parameters():
        if not isinstance(parameter, DTensor):  # else it is in a layer that is sharded already
            # Mapped from a file, a weight may lie at any address, and a CPU's matmuls round by their alignment.
            copy = parameter.requires_grad and device.type == "cpu" and parameter.data_ptr() % _ALIGNMENT != 0
            parameter.data = parameter.data.to(device, placed_dtype(parameter, master_dtype, compute_dtype), copy=copy)


def placed_dtype(weight: Tensor, master_dtype: torch.dtype, compute_dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which a weight is held: `compute_dtype` for a frozen matrix, and else `master_dtype`."""
    return compute_dtype if weight.ndim > 1 and not weight.requires_grad else master_dtype


def shard(
    module: nn.Module,
    mesh: DeviceMesh,
    master_dtype: torch.dtype,
    compute_dtype: torch.dtype,
    device: torch.device,
    whole: Collection[nn.Parameter] = (),
    is_root: bool = False,
) -> None:
    """Place a module's weights and shard them with FSDP, apart from those of its parts that are sharded already.

    whole: the weights that every rank keeps whole. They need no collective, so a rank may use them when others do not.
    is_root: the module is the whole model. It keeps its weights after forward, since the fused head uses them.
    """
    place(module, master_dtype, compute_dtype, device)
    unsharded = set(whole) & set(module.parameters())
    fully_shard(module, mesh=mesh, reshard_after_forward=not is_root, ignored_params=unsharded or None)
    if not is_root and compute_dtype != master_dtype:
        _gather_matrices_in(compute_dtype, module)


def prefetch_in_order(root: Any, layers: Sequence[nn.Module]) -> None:
    """Have each layer gather the one that runs next.

    By default FSDP goes by the history of forward passes, which sampling makes differ between ranks. In the forward
    pass it relies on the host running ahead, which it cannot if a layer waits to learn its experts' loads.
    """
    units: list[Any] = [[x for x in layer.modules() if isinstance(x, FSDPModule)] for layer in layers]
    for before, own in pairwise([[root], *units]):
        for unit in own:
            unit.set_modules_to_backward_prefetch(before)
    for own, after in pairwise(units):
        if len(own) > 1:
            own[0].set_modules_to_forward_prefetch(after)


def _gather_matrices_in(dtype: torch.dtype, layer: Any) -> None:
    """Gather a layer's trained matmul weights in `dtype`, to which autocast would round them anyway.

    FSDP's own policy holds for a whole layer. It would round the norms too, and a sharded model would then compute
    something other than an unsharded one. So it is given to each matrix alone, through FSDP's private state.
    """
    group = layer._get_fsdp_state()._fsdp_param_group
    matrices = [weight for weight in (group.fsdp_params if group else ()) if _is_trained_matrix(weight)]
    policy = MixedPrecisionPolicy(param_dtype=dtype)
    for weight in matrices:
        weight.init_dtype_attrs = lambda _, init=weight.init_dtype_attrs: init(policy)

    def keep_gradients_wide(*_: Any) -> None:
        """Have the matrices' gradients reduced over the ranks in the master dtype, together with the norms'."""
        for weight in matrices:
            weight.unsharded_param.grad_dtype = weight.orig_dtype

    layer.register_forward_pre_hook(keep_gradients_wide)


def _is_trained_matrix(weight: Any) -> bool:
    """Return whether a weight trains, and is a linear layer's matrix or a stack of experts' matrices."""
    parameter, owner = weight.sharded_param, weight._module_info.module
    is_linear = isinstance(owner, nn.Linear) and parameter.ndim == 2
    return parameter.requires_grad and (is_linear or parameter.ndim == 3)


def reshard(root: nn.Module) -> None:
    """Drop any gathered weights, so that every FSDP module holds its shards again."""
    for module in root.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


@contextmanager
def kept_gathered(root: nn.Module) -> Iterator[None]:
    """Keep each layer gathered from its first pass in this block to the block's end. Gradients are reduced as usual."""
    sharded = [module for module in root.modules() if isinstance(module, FSDPModule)]

    def set_resharding(is_on: bool) -> None:
        for module in sharded:
            module.set_reshard_after_forward(is_on and module is not root, recurse=False)
            module.set_reshard_after_backward(is_on, recurse=False)

    set_resharding(False)
    try:
        yield
    finally:
        set_resharding(True)
    reshard(root)  # after an error that is left to `reset_after_failure`, which must find the gathered weights


@contextmanager
def gathered(root: nn.Module) -> Iterator[None]:
    """Give every rank the whole weights for this block, so that it may run the model without the others."""
    with ExitStack() as restore:
        restore.callback(reshard, root)
        restore.enter_context(kept_gathered(root))
        for module in root.modules():
            if isinstance(module, FSDPModule):
                module.unshard()
        weights = [(owner, *named) for owner in root.modules() for named in owner.named_parameters(recurse=False)]
        split_experts = [(owner, name, weight) for owner, name, weight in weights if isinstance(weight, DTensor)]
        with rebound((owner, name, nn.Parameter(whole(weight), False)) for owner, name, weight in split_experts):
            yield


@contextmanager
def rebound(replacements: Iterable[tuple[nn.Module, str, Tensor]]) -> Iterator[None]:
    """In this block, each (module, name, tensor) makes that tensor the module's weight of that name."""
    with ExitStack() as restore:
        for module, name, tensor in replacements:
            weights: Any = module._parameters  # `setattr` would take nothing but a Parameter
            restore.callback(weights.__setitem__, name, weights[name])
            weights[name] = tensor
        yield


def whole(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Return the full tensor, detached. For a sharded one this is a collective, so every rank must call it."""
    tensor = tensor.detach().to(dtype or tensor.dtype)
    if not isinstance(tensor, DTensor):
        return tensor
    with collective():
        return tensor.full_tensor()

"""Say which mixtures of devices CUDA rejects, and which operations make the host wait for it."""

from functools import cache

import torch
import torch.distributed as dist

from simulated_cuda.labels import tensors_in

aten = torch.ops.aten
_COPIES = {aten._to_copy, aten.copy_, aten._foreach_copy_}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_FILLS = {aten.fill_, aten.masked_fill, aten.masked_fill_}
# Their result, or its shape, depends on the values.
_READS = {
    aten._local_scalar_dense,
    aten._unique2,
    aten.bincount,
    aten.equal,
    aten.masked_select,
    aten.nonzero,
    aten.unique_consecutive,
    aten.unique_dim,
}


def check_devices(op, args, on_device, on_host):
    """Raise the error that CUDA or NCCL would raise for this operation."""
    if op.namespace in ("c10d", "_c10d_functional") and on_host and not _is_over_gloo(args):
        raise RuntimeError(f"No backend type associated with device type cpu: {op} under NCCL")
    if not on_device or op.overloadpacket in _COPIES:
        return
    if not all(_may_be_on_host(tensor, op, args) for tensor in on_host):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {op} got both cuda:0 and cpu")


def _is_over_gloo(args):
    """Return whether a collective's group was asked for as gloo's. See `_gloo_as_nccl`."""
    groups = [x for x in args if isinstance(x, torch.ScriptObject) and x._type().name() == "ProcessGroup"]
    return any(dist.ProcessGroup.unbox(group).group_desc == "gloo" for group in groups)


def _may_be_on_host(tensor, op, args):
    if op.overloadpacket in _INDEXING:
        is_index = any(tensor is index for index in args[1])
        return args[0].is_cuda and (is_index or tensor.ndim == 0)
    takes_scalars = torch.Tag.pointwise in op.tags or op.overloadpacket in _FILLS
    is_written = op._schema.is_mutable and tensor is args[0]
    return tensor.ndim == 0 and takes_scalars and not is_written


def host_waits(op, args, on_device, on_host, result_on_device):
    """Return whether the host waits. A copy between host and device counts either way, since no memory is pinned."""
    if op.overloadpacket in _COPIES:
        return bool(on_host if result_on_device else on_device)
    if not on_device:
        return False
    if op.overloadpacket in _INDEXING:
        return any(index.is_cpu or index.dtype == torch.bool for index in tensors_in(args[1]))
    return op.overloadpacket in _READS or op is aten.repeat_interleave.Tensor


@cache
def launches_kernel(op):
    name = op.overloadpacket.__name__
    return not (op.is_view or "empty" in name or name in ("_unsafe_view", "set_", "_local_scalar_dense"))

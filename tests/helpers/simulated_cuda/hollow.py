"""Make hollow tensors: exact shapes and bytes at the size of real models, with no arithmetic and no memory behind them.

A large tensor of floats gets pages that nothing touches, which the system therefore never provides. What is computed
from one is hollow too or, if it is small, zero. All else, such as token ids and counts, has its real values.
"""

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from simulated_cuda.labels import tensors_in

aten = torch.ops.aten
_LARGE_BYTES = 2**19
_ALWAYS_RUN = {aten._local_scalar_dense, aten._unsafe_view, aten.set_, aten.resize_}
_MAY_GROW = {aten.mm, aten.bmm, aten.addmm, aten.cat, aten.new_zeros, aten.new_ones, aten.new_full}
_EMPTY = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty}
_results_on_meta = {}  # meta kernels are slow, and a model's layers are alike


def is_hollow(tensor):
    could_be_weights = tensor.is_floating_point() or tensor.dtype == torch.uint8  # FSDP gathers mixed dtypes as bytes
    size = tensor.nbytes if tensor.is_meta else tensor.untyped_storage().nbytes()
    return could_be_weights and size >= _LARGE_BYTES


def run_hollow(op, args, kwargs):
    """Run `op(*args, **kwargs)` on tensors that are labelled `cpu`."""
    inputs = tensors_in(*args, *kwargs.values())
    has_hollow_input = any(map(is_hollow, inputs))
    on_meta = any(tensor.is_meta for tensor in inputs) or str(kwargs.get("device")) == "meta"
    if op.is_view or op.overloadpacket in _ALWAYS_RUN or on_meta or op.namespace == "profiler":
        return op(*args, **kwargs)
    # A stand-in kernel may never fill what it allocates, and absent ranks send no rows.
    if has_hollow_input or op.overloadpacket in (*_EMPTY, torch.ops.c10d.alltoall_base_):
        return _without_arithmetic(op, args, kwargs)
    takes_rows = op is aten.index.Tensor and inputs[0].is_floating_point() and inputs[1].dtype != torch.bool
    may_grow = not inputs or op.overloadpacket in _MAY_GROW or takes_rows
    if op.namespace == "aten" and not op._schema.is_mutable and may_grow:
        shapes = _on_meta(op, args, kwargs)
        if any(map(is_hollow, tensors_in(shapes))):
            return _allocate(shapes)
    return op(*args, **kwargs)


def _without_arithmetic(op, args, kwargs):
    name = op.overloadpacket.__name__
    if name in ("_allgather_base_", "_reduce_scatter_base_"):  # (output, input, ...) -> output, work
        return args[0], op(args[0][:0], args[1][:0], *args[2:], **kwargs)[1]
    if name == "alltoall_base_":  # (output, input, group, output's splits, input's splits, ...) -> work
        return op(args[0][:0], args[1][:0], args[2], [], [], *args[5:], **kwargs)
    if name == "all_gather_copy_in":  # (inputs, output, sizes, this rank's elements, rank) -> its part, output
        return args[1].narrow(0, args[3] * args[4], args[3]), args[1]
    if name in ("wait_tensor", "_wrap_tensor_autograd"):
        return args[0]
    if name == "equal":
        return True
    if op.namespace == "c10d":
        return op(*args, **kwargs)
    if op._schema.is_mutable:
        return kwargs.get("out", args[0]) if op._schema.returns else None
    return _allocate(_on_meta(op, args, kwargs))


def _describe(value):
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    return tuple(map(_describe, value)) if isinstance(value, list | tuple) else (type(value), value)


def _on_meta(op, args, kwargs):
    def to_meta(tensor):
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")

    key = op, _describe([args, *kwargs.items()])
    if key not in _results_on_meta:
        args, kwargs = tree_map_only(Tensor, to_meta, (args, kwargs))
        if any(argument.name == "device" for argument in op._schema.arguments):
            kwargs["device"] = torch.device("meta")
        _results_on_meta[key] = op(*args, **kwargs)
    return _results_on_meta[key]


def _allocate(like):
    if not isinstance(like, Tensor):
        return type(like)(map(_allocate, like)) if isinstance(like, list | tuple) else like
    tensor = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype)
    return tensor if is_hollow(tensor) else tensor.zero_()

"""Define the dispatch mode that checks and counts every operation, and has the CPU's kernel compute it."""

import sys
from collections import Counter
from contextlib import ExitStack, contextmanager
from functools import cache

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from simulated_cuda import rules
from simulated_cuda.cuda_api import simulated_api
from simulated_cuda.hollow import run_hollow
from simulated_cuda.kernels import simulated_kernels
from simulated_cuda.labels import label, library, on_host, tensors_in
from simulated_cuda.memory import Memory

aten = torch.ops.aten
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_MATMULS = {aten.mm, aten.bmm, aten.addmm, aten.addmm_, aten.baddbmm, aten._grouped_mm}


class SimulatedGPU(TorchDispatchMode):
    """In this block, and on this thread, torch has a `cuda:0` of `capacity` bytes. Enter it in a process of its own.

    hollow: large tensors have their shapes and sizes, but no values. See hollow.py.
    memory, host_memory: the bytes of the tensors made in the block, on either side. Mapped files do not count.
    launches: by operation. syncs: by the line of isograd that waited. matmuls: by operation and dtype.
    """

    def __init__(self, capacity=79 * 2**30, hollow=False):
        super().__init__()
        self.hollow = hollow
        self.memory, self.host_memory = Memory(capacity), Memory()
        self.launches, self.syncs, self.matmuls = Counter(), Counter(), Counter()
        self._counting = True
        self.capturing = None  # the graph that records the operations

    def reset(self):
        """Start the counts and the peaks afresh."""
        for counter in (self.launches, self.syncs, self.matmuls):
            counter.clear()
        self.memory.reset_peak()
        self.host_memory.reset_peak()

    @contextmanager
    def one_kernel(self, name):
        """Count this block's work as one fused kernel, whose temporaries take no memory."""
        self.launches[name] += 1
        was_counting, self._counting = self._counting, False
        try:
            yield
        finally:
            self._counting = was_counting

    def __enter__(self):
        library().announce_device()
        self._patches = ExitStack()
        self._patches.enter_context(simulated_kernels(self))  # first, so that what it imports sees no GPU
        self._patches.enter_context(simulated_api(self))
        return super().__enter__()

    def __exit__(self, *error):
        super().__exit__(*error)
        self._patches.close()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if torch._guards.active_fake_mode():  # DTensor is working out shapes
            return op(*args, **kwargs)
        if any(kind not in (torch.Tensor, torch.nn.Parameter) for kind in types):
            return NotImplemented  # the subclass comes back with its plain tensors
        if _is_composite(op):
            return self._decompose(op, args, kwargs)

        inputs, given_kwargs = tensors_in(*args, *kwargs.values()), dict(kwargs)
        device_inputs, host_inputs = [x for x in inputs if x.is_cuda], [x for x in inputs if x.is_cpu]
        rules.check_devices(op, args, device_inputs, host_inputs)
        to_device = args[0].is_cuda if op is aten.copy_.default else bool(device_inputs)
        if kwargs.get("device") is not None:
            to_device = torch.device(kwargs["device"]).type == "cuda"
            if to_device:
                kwargs["device"] = torch.device("cpu")

        if self.capturing and rules.host_waits(op, args, device_inputs, host_inputs, to_device):
            raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing: {op}")
        with on_host(device_inputs):
            result = self._compute(op, args, kwargs)
        outputs = [x for x in tensors_in(result) if not x.is_meta and not any(x is y for y in host_inputs)]
        if to_device:
            label(outputs, cuda=True)
        if self.capturing and to_device:
            self.capturing.record(op, args, given_kwargs, result)
        if self._counting:
            self._count_memory(op, outputs)
            if rules.host_waits(op, args, device_inputs, host_inputs, to_device):
                self.syncs[_line_of_isograd()] += 1
            if to_device and rules.launches_kernel(op):
                self.launches[op.overloadpacket.__name__] += 1
            if to_device and op.overloadpacket in _MATMULS:
                self.matmuls[op.overloadpacket.__name__, device_inputs[0].dtype] += 1
        return result

    def _decompose(self, op, args, kwargs):
        """Autograd usually does this before a mode sees the operation, but not in inference mode."""
        TorchDispatchMode.__enter__(self)
        try:
            if op is aten.scaled_dot_product_attention.default and args[0].is_cuda:
                return op._op_dk(torch._C.DispatchKey.AutogradCUDA, *args, **kwargs)  # see kernels.py
            return op._op_dk(_COMPOSITE, *args, **kwargs)
        finally:
            TorchDispatchMode.__exit__(self, None, None, None)

    def _compute(self, op, args, kwargs):
        if op is aten.histc.default:  # CUDA's takes integers too
            return op(args[0].float(), *args[1:], **kwargs).to(args[0].dtype)
        result = run_hollow(op, args, kwargs) if self.hollow else op(*args, **kwargs)
        # gloo's threads must be done with the tensors before their labels change back.
        if op.namespace == "c10d":
            work = result[-1] if isinstance(result, tuple) else result
            if isinstance(work, torch.ScriptObject):
                dist.Work.unbox(work).wait()
        elif op.namespace == "_c10d_functional" and "wrap" not in op.__name__:
            for tensor in tensors_in(result):
                torch.ops._c10d_functional.wait_tensor(tensor)
        return result

    def _count_memory(self, op, outputs):
        if op.is_view or op.overloadpacket in (aten._unsafe_view, aten.set_):
            return
        for tensor in outputs:
            (self.memory if tensor.is_cuda else self.host_memory).hold(tensor.untyped_storage())


@cache
def _is_composite(op):
    return op.namespace == "aten" and op.has_kernel_for_dispatch_key(_COMPOSITE)


def _line_of_isograd():
    frame = sys._getframe()
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith("isograd."):
            return f"{frame.f_globals['__name__']}:{frame.f_lineno}"
        frame = frame.f_back
    return "elsewhere"

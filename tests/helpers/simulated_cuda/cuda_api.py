"""Replace `torch.cuda`, and the few other parts of torch that reach for the device without an operation."""

from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch.distributed as dist

from simulated_cuda.graphs import Graph, Pool
from simulated_cuda.labels import label_storage

_H100 = {
    "name": "simulated H100",
    "major": 9,
    "minor": 0,
    "multi_processor_count": 132,
    "memory_clock_rate": 2_619_000,
    "memory_bus_width": 5120,
}
_DO_NOTHING = "_lazy_init empty_cache manual_seed manual_seed_all set_device set_rng_state synchronize"
_DEVICES = {"gloo": "cpu", "nccl": "cuda"}


class _Stream(torch.cpu.Stream):
    """Every operation is done when it returns, so there is nothing to wait for."""

    def record_event(self, event=None):
        return event or torch.cpu.Event()

    def synchronize(self):
        pass


def _answers(memory):
    """Map each function of `torch.cuda` to what it returns, whatever its arguments."""
    return dict.fromkeys(_DO_NOTHING.split(), lambda: None) | {
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "is_bf16_supported": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "current_stream": _Stream,
        "device": nullcontext,
        "stream": nullcontext,
        "get_rng_state": torch.get_rng_state,  # the CPU's generator draws for both
        "get_device_name": lambda: _H100["name"],
        "get_device_capability": lambda: (_H100["major"], _H100["minor"]),
        "get_device_properties": lambda: SimpleNamespace(total_memory=memory.capacity, **_H100),
        "mem_get_info": lambda: (memory.capacity - memory.allocated, memory.capacity),
        "memory_allocated": lambda: memory.allocated,
        "memory_reserved": lambda: memory.allocated,
        "max_memory_allocated": lambda: memory.peak,
        "max_memory_reserved": lambda: memory.peak,
        "reset_peak_memory_stats": memory.reset_peak,
        "get_per_process_memory_fraction": lambda: 1.0,
    }


@contextmanager
def simulated_api(gpu):
    memory = gpu.memory

    def ignoring_arguments(answer):
        return lambda *_, **__: answer()

    functions = {name: ignoring_arguments(answer) for name, answer in _answers(memory).items()}
    functions |= {
        "CUDAGraph": lambda: Graph(gpu),
        "graph_pool_handle": Pool,
        "graph": lambda graph, pool, **_: graph.capturing(pool),
        "is_current_stream_capturing": lambda: gpu.capturing is not None,
    }
    with ExitStack() as patches:
        patches.enter_context(patch.multiple(torch.cuda, Stream=_Stream, Event=torch.cpu.Event, **functions))
        patches.enter_context(_counted_resize(memory))
        patches.enter_context(_gloo_as_nccl())
        # A dispatch mode belongs to one thread, so the backward pass and transformers' loading must stay on it.
        patches.enter_context(_backward_on_this_thread())
        patches.enter_context(patch.dict("os.environ", HF_DEACTIVATE_ASYNC_LOAD="1"))
        # Otherwise `torch.tensor(..., device=)` copies where no mode sees it.
        torch._C._set_only_lift_cpu_tensors(True)
        patches.callback(torch._C._set_only_lift_cpu_tensors, False)
        yield


def _backward_on_this_thread():
    """Set at each call, since `inference_mode(False)` switches autograd's threads back on."""
    run_backward = torch.autograd._engine_run_backward

    def run_here(*args, **options):
        with torch.autograd.set_multithreading_enabled(False):
            return run_backward(*args, **options)

    return patch.object(torch.autograd, "_engine_run_backward", run_here)


def _counted_resize(memory):
    """FSDP frees and allocates its gathered weights this way."""
    resize_on_host = torch.UntypedStorage.resize_

    def resize(storage, size):
        is_cuda = storage.device.type == "cuda"
        if is_cuda:
            memory.hold(storage, size)
        label_storage(storage, cuda=False)
        resize_on_host(storage, size)
        label_storage(storage, is_cuda)
        return storage

    return patch.object(torch.UntypedStorage, "resize_", resize)


@contextmanager
def _gloo_as_nccl():
    """gloo carries the data. As under NCCL, pickled objects travel through the device."""
    init_process_group, new_group = dist.init_process_group, dist.new_group

    def init_gloo(backend, **options):
        return init_process_group(backend.replace("nccl", "gloo"), **options)

    def new_described_group(*args, backend=None, **options):
        return new_group(*args, **options | {"group_desc": backend})

    def get_backend(group=None):
        return "gloo" if group is not None and group.group_desc == "gloo" else "nccl"

    with (
        patch.multiple(dist, init_process_group=init_gloo, new_group=new_described_group, get_backend=get_backend),
        patch.object(torch.cuda.nccl, "version", lambda: (2, 0, 0)),  # logged when a collective fails
        patch.object(dist.distributed_c10d, "_get_object_coll_device", lambda x=None: _DEVICES[get_backend(x)]),
    ):
        yield

"""Simulate `cuda:0` on a CPU build of torch. CONTRIBUTING.md says what it can and cannot show.

    def work(gpu):
        model = LanguageModel(tiny.model().to("cuda"))
        ...
        return gpu.memory.peak, gpu.launches.total(), gpu.syncs.total()

    [(peak, launches, syncs)] = simulate(work, capacity=2**20)

Torch cannot forget a device again, so `simulate` forks, and `work` may be a closure.
"""

import importlib
import os

import torch
import torch.distributed as dist
from forking import on_ranks
from torch.testing._internal.distributed.fake_pg import FakeStore

from isograd.core.gradients import Gradients
from isograd.core.ranks import Ranks
from isograd.models.moe import expert_parallel
from simulated_cuda.device import SimulatedGPU
from simulated_cuda.labels import library

__all__ = ["SimulatedGPU", "join_absent_ranks", "simulate"]


def simulate(work, ranks=1, meanwhile=None, timeout=240, **options):
    """Run `work(gpu)` on real ranks, and return their results. Each has its own `SimulatedGPU(**options)`."""
    library()
    # Once, rather than in each fork. And bitsandbytes would look for real CUDA, if its import saw a device.
    for module in ("isograd.train.run", "peft", "bitsandbytes"):
        importlib.import_module(module)

    def on_device(_):
        with SimulatedGPU(**options) as gpu:
            return work(gpu)

    return on_ranks(ranks, on_device, meanwhile, timeout)


def join_absent_ranks(size):
    """Become the first of `size` ranks. The others do not exist, so collectives give no values: use hollow tensors."""
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=size)
    os.environ["LOCAL_WORLD_SIZE"] = str(min(size, 8))
    Ranks.gather = lambda ranks, value: [value] * ranks.size
    dist.ProcessGroup.set_timeout = lambda *_: None
    # The absent ranks send this one's experts twice their even share of the rows.
    expert_parallel.arriving_counts = lambda counts, _: torch.full_like(counts, 2 * int(counts.sum()) // counts.numel())
    # A gradient without values may come out as 0 or NaN, and a run would then skip the update that is to be measured.
    squared_norm = Gradients.local_squared_norm
    Gradients.local_squared_norm = lambda gradients: squared_norm(gradients).fill_(1)

"""Choose this process's device, and join the other ranks."""

import atexit
import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta

import torch
import torch.distributed as dist

from isograd.config.options.training import ModelOptions
from isograd.core.errors import InputError, require
from isograd.core.ranks import Ranks
from isograd.parallel.together import is_on_every_rank


def own_device(options: ModelOptions) -> torch.device:
    """Return the device that --device names, or else a GPU if there is one. Under torchrun each rank has its own."""
    name = options.device or ("cuda" if torch.cuda.is_available() else "cpu")
    if name == "cuda":
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    unknown = f"unknown device {name!r}: use cpu, cuda or cuda:N"
    try:
        device = torch.device(name)
    except RuntimeError:
        raise InputError(unknown) from None
    require(device.type in ("cpu", "cuda"), unknown)
    present = device.type == "cpu" or device.index < torch.cuda.device_count()
    require(present, f"device {name} is not on this machine: use --device cpu")
    return device


def join_ranks(options: ModelOptions) -> Ranks:
    """Join the ranks that torchrun has started. The process group lasts until exit, so later runs can use it too."""
    device, timeout = own_device(options), timedelta(seconds=options.rank_timeout)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
        backend = "nccl" if device.type == "cuda" else "gloo"
        store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
        store.set_timeout(timeout)
        store = dist.PrefixStore(_name_of_attempt(store, rank, size, options.rank_timeout), store)
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
        atexit.register(_leave_ranks)
    ranks = Ranks.world()
    host_sizes, hosts = ranks.gather(int(os.environ.get("LOCAL_WORLD_SIZE", ranks.size))), [0]
    while (next_host := hosts[-1] + host_sizes[hosts[-1]]) < ranks.size:
        hosts.append(next_host)
    return replace(ranks, hosts=tuple(hosts))


def in_context_groups(world: Ranks, options: ModelOptions, context_parallel: int) -> Ranks:
    """Divide the ranks that `join_ranks` has returned into context groups of this size. Every rank must call this."""
    return replace(Ranks.world(context_parallel, timedelta(seconds=options.rank_timeout)), hosts=world.hosts)


def _name_of_attempt(store: dist.Store, rank: int, size: int, seconds: float) -> str:
    """Agree on a new name under which to meet. After a restart, torchrun's store still has the old ranks' addresses.

    Each rank asks with a random word, so it cannot take an earlier attempt's answer for its own.
    """
    word = uuid.uuid4().hex
    if rank > 0:
        store.set(f"isograd/asks/{rank}", word)
        name = store.get(f"isograd/answers/{word}").decode()
        store.set(f"{name}/knows/{rank}", "yes")
        return name
    deadline = time.monotonic() + seconds
    for other in range(1, size):
        while not store.check([f"{word}/knows/{other}"]):
            require(time.monotonic() < deadline, f"rank {other} has not joined within --rank-timeout")
            store.set(f"isograd/answers/{store.get(f'isograd/asks/{other}').decode()}", word)
            time.sleep(0.002)
    return word


def may_be_restarted() -> bool:
    """Return whether torchrun would start this job again after a failure."""
    return int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)) > 0


def require_one_job() -> None:
    """Refuse to be one of several tasks that Slurm or MPI has started, and that would each train alone."""
    if may_be_restarted():  # such a job may have lost some of its tasks, and its run folder's lock admits no second
        return
    # A batch script's own process has SLURM_NTASKS too. It is task 0, and belongs to no step.
    of_job = ["SLURM_NTASKS"] if int(os.environ.get("SLURM_PROCID", 0)) else []
    joined = int(os.environ.get("GROUP_WORLD_SIZE") or os.environ.get("WORLD_SIZE", "1"))
    for variable in (*of_job, "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"):
        tasks = int(os.environ.get(variable, 1))
        require(
            tasks <= joined,
            f"this is one of {tasks} tasks ({variable}) that have not joined, so each would train alone. Start one "
            f"torchrun on each host, with --nnodes. If they are meant as separate runs, set {variable}=1",
        )


def _leave_ranks() -> None:
    if dist.is_initialized():  # a Python caller may have left already
        dist.destroy_process_group()


@contextmanager
def leaving_alone_on_error() -> Iterator[None]:
    """Let the process exit without closing its NCCL groups after an error that may be this rank's alone.

    Closing waits for the other ranks, which wait for this one in a collective. torchrun ends them once it has exited.
    """
    try:
        yield
    except BaseException as error:
        if not is_on_every_rank(error) and dist.is_initialized() and "nccl" in dist.get_backend():
            atexit.unregister(_leave_ranks)
        raise

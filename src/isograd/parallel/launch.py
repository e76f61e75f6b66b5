"""This process's device, and its fellow ranks."""

import atexit
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from isograd.config.options.training import ModelOptions
from isograd.core.errors import InputError, require
from isograd.core.lockstep import Lockstep, OtherRankFailedError
from isograd.core.out_of_memory import is_out_of_memory
from isograd.core.ranks import Ranks
from isograd.runtime.signals import Interrupted

T = TypeVar("T")
E = TypeVar("E", bound=BaseException)


def own_device(options: ModelOptions) -> torch.device:
    """--device, or a GPU if there is one. Under torchrun, each rank takes its own."""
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


def join_ranks(options: ModelOptions, context_parallel: int = 1) -> Ranks:
    """Join the ranks that torchrun has started. The process group lasts until exit, so later runs can use it too."""
    device, timeout = own_device(options), timedelta(seconds=options.rank_timeout)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, timeout=timeout)
        atexit.register(_leave_ranks)
    return Ranks.world(context_parallel, timeout)


def _leave_ranks() -> None:
    if dist.is_initialized():  # a Python caller may have left already
        dist.destroy_process_group()


@contextmanager
def leaving_alone_on_error() -> Iterator[None]:
    """After an error that may be this rank's alone, the process exits without closing its NCCL groups.

    Closing waits for the other ranks, which wait for this one in a collective. torchrun ends them once it has exited.
    """
    try:
        yield
    except BaseException as error:
        if not is_on_every_rank(error) and dist.is_initialized() and "nccl" in dist.get_backend():
            atexit.unregister(_leave_ranks)
        raise


class LostRankError(InputError):
    """Another rank has died or hangs, so no collective can be used any more."""


@contextmanager
def failing_together(ranks: Ranks) -> Iterator[None]:
    """An error on any rank in this block is raised on all of them, which can then still work together.

    Only an error inside a collective cannot be passed on. The ranks that waited there raise `LostRankError`.
    """
    lockstep, own_error = Lockstep(ranks.group, ranks.size), None
    try:
        with lockstep.running():
            yield
        return
    except OtherRankFailedError:
        pass
    except Exception as error:
        if lockstep.is_broken and isinstance(error, RuntimeError) and not is_out_of_memory(error):
            cause = re.sub(r"^\[.*?\] ", "", str(error).partition("\n")[0])  # gloo begins with its source file
            raise LostRankError(f"another rank has died or does not answer ({cause:.100})") from error
        if lockstep.is_broken or ranks.size == 1:
            raise
        own_error = error
    cause = str(own_error) if isinstance(own_error, InputError) else repr(own_error)
    messages = ranks.gather(own_error and f"rank {ranks.rank} failed: {cause}")
    raise mark_on_every_rank(own_error or InputError(next(filter(None, messages))))


def on_first_rank(ranks: Ranks, work: Callable[[], T]) -> T:
    """Only the first rank does the work. Every rank gets its result, or its error."""
    if ranks.size == 1:
        return work()
    outcome: Any = None
    if ranks.rank == 0:
        try:
            outcome = work()
        except (InputError, Interrupted) as error:
            outcome = error
    outcome = ranks.from_first(outcome)
    if isinstance(outcome, InputError | Interrupted):
        raise mark_on_every_rank(outcome)
    return outcome


def on_every_rank(ranks: Ranks, work: Callable[[], T]) -> T:
    """Each rank gets its own result. If the work fails on one, it fails on all. It must not wait for other ranks."""
    if ranks.size == 1:
        return work()
    own_error = None
    try:
        result = work()
    except (InputError, Interrupted) as error:
        own_error = error
    for shared_error in ranks.gather(own_error):
        if shared_error is not None:
            raise mark_on_every_rank(own_error or shared_error)
    return result


def mark_on_every_rank(error: E) -> E:
    """Note that all ranks raise this at the same point, so that they can still work together while they handle it."""
    vars(error)["on_every_rank"] = True
    return error


def is_on_every_rank(error: BaseException) -> bool:
    """See `mark_on_every_rank`."""
    return "on_every_rank" in vars(error)

"""Let all ranks leave some work together if it fails on one, even though that work contains collectives.

A rank that just left would keep the others waiting in their next collective. So the ranks vote before each one, and
at the end. One that has failed casts a single vote, which meets the others' next. A collective then starts on all
ranks or on none. Votes go between CPUs, and do not wait for a GPU.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
import torch.distributed as dist

from isograd.core.errors import Interrupted

# No context variable: on a GPU, the backward pass has a thread of its own.
_running: "Lockstep | None" = None


class OtherRankFailedError(Exception):
    """Makes this rank leave the work because another rank has failed."""


class Lockstep:
    """Holds the votes of the `size` ranks of `group` on one run of some work. Its collectives must be in `collective`.

    is_broken: the work failed within a collective. The others may be waiting there, and nothing can reach them.
    """

    def __init__(self, group: Any, size: int) -> None:
        self.is_broken = False
        self._group = _cpu_group(group or dist.group.WORLD) if size > 1 else None
        self._someone_failed = torch.zeros((), dtype=torch.int32, device="cpu")

    @contextmanager
    def running(self) -> Iterator[None]:
        """Make the block succeed on all ranks or on none. A rank with no error raises `OtherRankFailedError`.

        Blocks may be nested. To the outer one, the inner one is a single collective.
        """
        global _running
        if self._group is None:
            yield
            return
        outer = _running
        if outer:
            outer._wait_for_all()
        _running = self
        try:
            yield
        except (Exception, Interrupted):
            if not self.is_broken:
                self._vote(failed=True)
            raise
        else:
            self._wait_for_all()
        finally:
            _running = outer
            if outer:
                outer.is_broken = self.is_broken

    def _wait_for_all(self) -> None:
        self._vote(failed=False)
        if self._someone_failed:
            raise OtherRankFailedError

    def _vote(self, failed: bool) -> None:
        if self._someone_failed:  # all ranks know, and none votes again
            return
        self.is_broken = True
        dist.all_reduce(self._someone_failed.fill_(failed), dist.ReduceOp.MAX, self._group)
        self.is_broken = False


@contextmanager
def collective() -> Iterator[None]:
    """Wrap a collective whose buffers are allocated already. Outside `Lockstep.running` this does nothing.

    The block may hold many collectives, which then share its one vote. No failure within it can be passed on.
    """
    lockstep = _running
    if lockstep is None or lockstep.is_broken:
        yield
        return
    lockstep._wait_for_all()
    lockstep.is_broken = True
    yield
    lockstep.is_broken = False


def new_cpu_group(group: Any) -> Any:
    """Return a new group of the same ranks, with the same time-out, that takes CPU tensors."""
    return dist.new_group(
        dist.get_process_group_ranks(group),
        timeout=group.get_group_store().timeout,
        backend="gloo",
        use_local_synchronization=group is not dist.group.WORLD,
    )


@cache
def _cpu_group(group: Any) -> Any:
    takes_cpu_tensors = "nccl" not in dist.get_backend(group) or "gloo" in dist.get_backend(group)
    return group if takes_cpu_tensors else new_cpu_group(group)

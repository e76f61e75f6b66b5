"""Find out how much more memory this process may take."""

import os
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from isograd.core.ranks import Ranks

_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")
# The controller that /proc names -> the limit's file, the usage's file, and the key of the page cache in memory.stat.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def free_bytes(device: torch.device, ranks: Ranks) -> int:
    """Return the free memory of the rank that has least. Every rank must call this."""
    return min(ranks.gather(own_free_bytes(device)))


def own_free_bytes(device: torch.device) -> int:
    """Return the memory that is free for this rank on its device."""
    return _free_on_gpu(device) if device.type == "cuda" else _free_on_cpu()


def _free_on_gpu(device: torch.device) -> int:
    unclaimed, total = torch.cuda.mem_get_info(device)
    in_use = torch.cuda.memory_allocated(device)
    cached = torch.cuda.memory_reserved(device) - in_use
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
    return min(unclaimed + cached, allowed - in_use)


def _free_on_cpu() -> int:
    """Return this rank's share of what the machine and its cgroup have free, within the process's own limits."""
    shared = min([psutil.virtual_memory().available, *_free_in_cgroups()])
    share = shared // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return max(0, min([share, *_free_under_resource_limits()]))


def _free_under_resource_limits() -> Iterator[int]:
    usage = psutil.Process().memory_info()
    for kind, used in ((resource.RLIMIT_AS, usage.vms), (resource.RLIMIT_DATA, getattr(usage, "data", usage.rss))):
        limit, _ = resource.getrlimit(kind)
        if limit != resource.RLIM_INFINITY:
            yield limit - used


def _free_in_cgroups() -> Iterator[int]:
    """Yield what is free under the limit of this process's cgroup, and of each cgroup above it."""
    lines = _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else []
    for line in lines:
        _, controller, path = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        own = Path(path.lstrip("/"))
        for cgroup in (own, *own.parents):
            # A container may hide the folder, and a cgroup without a limit has "max" for it.
            with suppress(OSError, ValueError):
                yield _free_in_cgroup(_CGROUP_ROOT / controller / cgroup, *_CGROUP_FILES[controller])


def _free_in_cgroup(folder: Path, limit_file: str, usage_file: str, cache_key: str) -> int:
    limit, usage = (int((folder / name).read_text()) for name in (limit_file, usage_file))
    statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
    return limit - usage + int(statistics.get(cache_key, 0))  # the kernel gives that cache up before it kills

"""Time the GRPO loss through a trainable head, forward and backward, for isograd and for Liger."""

from collections.abc import Callable, Iterator
from functools import partial

import harness
from head import SCORED, Workload

from checks.gpu.report import Result
from checks.gpu.setting import Check, Setting, needs

_LIGER_CHUNK_SIZES = (2, 8)  # in sequences


def checks(setting: Setting) -> Iterator[Check]:
    """Yield the timings. The workload is that of benchmarks/head.py, with the head of Qwen3-1.7B."""
    vocabulary, scored, width = (64, [3, 1], 16) if setting.tiny else (151_936, 4 * SCORED, 2048)
    work, repeats = Workload(setting.device.type, vocabulary, scored, width), 1 if setting.tiny else 9
    yield f"head, {sum(scored):,} tokens", partial(alone, work, repeats)
    yield "beside Liger", partial(beside_liger, work, repeats)


def alone(work: Workload, repeats: int) -> Iterator[Result]:
    """Time isograd's head, and compare it with the three matmuls that every head needs."""
    seconds = _median_seconds({"isograd": work.isograd, "matmuls": work.floor()}, repeats)
    yield Result("milliseconds", "measured", 1e3 * seconds["isograd"])
    yield Result("time over that of its three matmuls", "measured", seconds["isograd"] / seconds["matmuls"])


def beside_liger(work: Workload, repeats: int) -> Iterator[Result]:
    """Compare isograd's head with Liger's, at the better of Liger's two chunk sizes."""
    needs("liger_kernel")
    ligers = {str(size): partial(work.liger, size) for size in _LIGER_CHUNK_SIZES}
    seconds = _median_seconds({"isograd": work.isograd, **ligers}, repeats)
    ours = seconds.pop("isograd")
    yield Result("Liger's time over isograd's", "measured", min(seconds.values()) / ours)
    yield Result.at_most("difference of the losses", abs(work.isograd() / work.liger(_LIGER_CHUNK_SIZES[0]) - 1), 5e-2)


def _median_seconds(contenders: dict[str, Callable[[], object]], repeats: int) -> dict[str, float]:
    harness.take_turns(contenders, 1)  # compiles
    return harness.medians(harness.take_turns(contenders, repeats))

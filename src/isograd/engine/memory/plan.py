"""Choose the size of micro-batches, and whether to use activation checkpointing, from the memory that is free."""

import math
from bisect import bisect_right
from dataclasses import dataclass, field, replace

from isograd.engine.memory.footprint import Footprint, Workload
from isograd.engine.memory.traffic import Traffic, hides_gathering, traffic_of
from isograd.parallel.mesh import RankLayout
from isograd.sequences.packing import STRETCH

# Larger micro-batches are no faster.
FAST_BUDGET = {"cpu": 1024, "cuda": 8192}
# Between hosts, a large mixture needs larger ones to hide the traffic of its weights.
_LARGER_BUDGETS = (8192, 12288, 16384)
# The rest is left for fragmentation, for libraries' own buffers, and for the estimate's error.
_USABLE_SHARE = 0.9
# On a CPU, memory is traded for speed only while a step takes less than this share of it.
_AMPLE_SHARE = 0.5
# Micro-batches that must be smaller than this share of the fast budget cost more time than checkpointing does.
_SMALLEST_SHARE = 0.25
# More than any micro-batch holds.
UNLIMITED_TOKENS = 2**31

_LABELS = {
    "weights": "weights",
    "gradients": "gradients",
    "optimizer": "optimiser state",
    "frozen_models": "reference and teacher",
    "weight_copies": "gathered or cast weights",
    "activations": "activations",
    "head": "head",
    "versions": "weights kept for the lag",
    "vision": "vision tower and features",
}
_TRAFFIC = {
    "weights": "weights, each micro-batch",
    "tokens": "tokens, each micro-batch",
    "step": "once in each step",
}


@dataclass(frozen=True)
class Plan:
    """Says how a run's steps are cut, and how much memory that is expected to take on each rank.

    longest: the tokens of the longest sequence or pair, which no cut divides.
    free_bytes: what there is for all of `footprint`.
    stretch_limit: the most tokens that fit, and so the most to which a long shared prefix may stretch a micro-batch.
    stretched_peak_bytes: the peak if the longest sequence is mostly such a prefix.
    saves_memory, layout: see `Workload`.
    keeps_gathered: there is room to gather each sharded layer once for all the micro-batches of a call.
    """

    micro_batch_tokens: int
    activation_checkpointing: bool
    longest: int
    footprint: Footprint
    free_bytes: int
    stretch_limit: int
    stretched_peak_bytes: int
    saves_memory: bool = False
    layout: RankLayout = field(default_factory=RankLayout)
    traffic: Traffic = field(default_factory=Traffic)
    keeps_gathered: bool = False

    @property
    def fits(self) -> bool:
        """Return whether the peak leaves the usual margin."""
        return self.peak_bytes <= _USABLE_SHARE * self.free_bytes

    @property
    def peak_bytes(self) -> int:
        """Return the memory that a step is expected to take at its peak."""
        return self.footprint.total

    def summary(self) -> str:
        """Describe the plan in one line."""
        return (
            f"micro-batches of up to {self.micro_batch_tokens:,} tokens, "
            f"{'with' if self.activation_checkpointing else 'without'} activation checkpointing, "
            f"are expected to take {size_text(self.peak_bytes)} of the {size_text(self.free_bytes)} that are free"
        )

    def __str__(self) -> str:
        rows = {
            "micro-batch tokens": f"{self.micro_batch_tokens:,}",
            "activation checkpointing": "on" if self.activation_checkpointing else "off",
            "longest sequence or pair": f"{self.longest:,}",
            "expected peak memory": size_text(self.peak_bytes),
            **{f"  {_LABELS[name]}": size_text(size) for name, size in self.footprint._asdict().items() if size},
        }
        if self.stretched_peak_bytes > self.peak_bytes:
            rows["with a long shared prefix"] = size_text(self.stretched_peak_bytes)
        rows["free memory"] = size_text(self.free_bytes)
        if any(self.traffic):
            rows["traffic"] = ""
            rows |= {f"  {_TRAFFIC[name]}": size_text(size) for name, size in self.traffic._asdict().items() if size}
        layout = [f"{'layout':<10}{self.layout}"] if self.layout.ranks > 1 else []
        return "\n".join(layout + [f"{label:<28}{value:>12}".rstrip() for label, value in rows.items()])


def make_plan(
    workload: Workload,
    free_bytes: int,
    longest: int,
    *,
    stretched: int = 0,
    context_size: int = 1,
    micro_batch_tokens: int | None = None,
    activation_checkpointing: bool | None = None,
) -> Plan:
    """Choose whichever of the last two arguments is None. If nothing fits, return the plan that comes nearest.

    stretched: the tokens to which a shared prefix is expected to stretch a micro-batch, if memory allows.
    """
    fast = FAST_BUDGET[workload.device_type]
    if workload.device_type == "cuda":
        fast = next((tokens for tokens in _LARGER_BUDGETS if hides_gathering(workload, tokens)), _LARGER_BUDGETS[-1])
    longest_share, stretched_share = math.ceil(longest / context_size), math.ceil(stretched / context_size)
    largest = max(micro_batch_tokens or fast, STRETCH * longest_share)
    at_full_speed = replace(workload, saves_memory=False)
    is_ample = at_full_speed.footprint(largest, False).total <= _AMPLE_SHARE * free_bytes
    if workload.device_type != "cpu" or (is_ample and not activation_checkpointing):
        workload = at_full_speed

    def fits(tokens: int, checkpointing: bool) -> bool:
        return workload.footprint(tokens, checkpointing).total <= _USABLE_SHARE * free_bytes

    if activation_checkpointing is None:
        smallest = max(longest_share, 0 if micro_batch_tokens else int(_SMALLEST_SHARE * fast))
        # With little room beside it, a prefix would be computed for almost every reply.
        smallest = max(smallest, (longest_share + stretched_share) // 2)
        is_needed = not fits(longest_share, False) or (not fits(smallest, False) and fits(smallest, True))
        activation_checkpointing = is_needed and workload.model.layer > 0  # else it has no blocks to checkpoint

    sizes = range(1, UNLIMITED_TOKENS)
    most = bisect_right(sizes, False, key=lambda tokens: not fits(tokens, activation_checkpointing))  # that fit
    if micro_batch_tokens is None:
        # The longest sequence sets the peak in any case, so a budget below it would save nothing.
        micro_batch_tokens = min(fast, max(most, longest_share, 1))

    def footprint(stretched_to: int) -> Footprint:
        if workload.bitwise:  # its micro-batches heed neither the budget nor the memory
            return workload.footprint(max(longest_share, stretched_share), activation_checkpointing)
        tokens = max(longest_share, micro_batch_tokens, min(stretched_to, most))
        return workload.footprint(tokens, activation_checkpointing)

    expected, worst = footprint(stretched_share), footprint(STRETCH * longest_share)
    plan = Plan(micro_batch_tokens, activation_checkpointing, longest, expected, free_bytes, most, worst.total)
    share = _USABLE_SHARE if workload.device_type == "cuda" else _AMPLE_SHARE
    if workload.layout.shards > 1 and worst.total + workload.gathered_bytes <= share * free_bytes:
        with_layers = expected._replace(weight_copies=expected.weight_copies + workload.gathered_bytes)
        plan = replace(plan, footprint=with_layers, keeps_gathered=True)
        plan = replace(plan, stretched_peak_bytes=worst.total + workload.gathered_bytes)
    traffic = traffic_of(
        workload, max(micro_batch_tokens, longest_share), activation_checkpointing, plan.keeps_gathered
    )
    return replace(plan, saves_memory=workload.saves_memory, layout=workload.layout, traffic=traffic)


def size_text(count: int) -> str:
    """Format a number of bytes in GiB or MiB."""
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.1f} MiB"

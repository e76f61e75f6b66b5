"""Cut a batch into micro-batches, and share those out over the ranks.

Here a unit is the token ids of the sequences that must stay together: those of an example, or of a pair.
A micro-batch is a list of indices of units.

Two units in different micro-batches compute their common prefix twice. If a prompt fills the token budget, it would be
computed once for each reply. So for units that are mostly a shared prefix, a micro-batch may exceed the budget
("stretch"), up to twice the length of the longest of them.
"""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import groupby, pairwise

import numpy as np

from isograd.sequences.keys import sequence_key, shared_prefix

MicroBatch = list[int]

# Changing this changes the bits of bitwise runs.
BITWISE_BUDGET = 4096
# A stretched micro-batch holds at most this many times its longest unit, so a prefix is at most half of a full one.
STRETCH = 2


def assign_micro_batches(
    units: Sequence[Sequence[np.ndarray]], budget: int, share_prefixes: bool, ranks: int = 1, stretch_limit: int = 0
) -> list[list[MicroBatch]]:
    """Return each rank's micro-batches, of at most `budget` computed tokens. A unit over the budget goes alone.

    The ranks get about equally many tokens. No micro-batch stretches beyond `stretch_limit` tokens.
    """
    # In sorted order, sequences with a common prefix are neighbours.
    order = sorted(range(len(units)), key=lambda index: sequence_key(units[index][0]))
    cost_alone, cost_after_previous = _token_costs([units[index] for index in order], share_prefixes)
    per_rank = []
    for first, last in pairwise(_rank_boundaries(cost_after_previous, ranks)):
        costs = cost_alone[first:last], cost_after_previous[first:last]
        limits = [max(budget, min(stretched, stretch_limit)) for stretched in _stretched_sizes(*costs)]
        starts = _even_starts(*costs, limits)
        own = order[first:last]
        per_rank.append([own[start:stop] for start, stop in pairwise([*starts, len(own)])])
    return per_rank


def assign_fixed_micro_batches(
    units: Sequence[Sequence[np.ndarray]], groups: Sequence[int | None], share_prefixes: bool, ranks: int
) -> list[list[MicroBatch]]:
    """Return each rank's micro-batches for bitwise mode, in which they must depend on the batch alone.

    Each micro-batch is one unit, or consecutive units of one group.
    """
    cost_alone, cost_after_previous = _token_costs(units, share_prefixes)
    stretched = _stretched_sizes(cost_alone, cost_after_previous)
    micro_batches: list[MicroBatch] = []
    sizes: list[int] = []
    computed = 0  # the tokens that the last micro-batch would compute if this unit joined it
    for index, (unit, group) in enumerate(zip(units, groups, strict=True)):
        length = sum(len(sequence) for sequence in unit)
        computed += cost_after_previous[index]
        continues_group = index > 0 and group is not None and group == groups[index - 1]
        if continues_group and (sizes[-1] + length <= BITWISE_BUDGET or computed <= stretched[index]):
            micro_batches[-1].append(index)
            sizes[-1] += length
        else:
            micro_batches.append([index])
            sizes.append(length)
            computed = cost_alone[index]

    # Hand them out largest first, each to the rank with the least work so far.
    per_rank: list[list[MicroBatch]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for size, micro_batch in sorted(zip(sizes, micro_batches, strict=True), reverse=True):
        lightest = loads.index(min(loads))
        per_rank[lightest].append(micro_batch)
        loads[lightest] += size
    return per_rank


def computed_tokens(units: Sequence[Sequence[np.ndarray]], share_prefixes: bool) -> int:
    """Return how many tokens a micro-batch of these units counts against the budget."""
    _, cost_after_previous = _token_costs(units, share_prefixes)
    return sum(cost_after_previous)


def _token_costs(units: Sequence[Sequence[np.ndarray]], share_prefixes: bool) -> tuple[list[int], list[int]]:
    """Return two lists of the tokens that each unit adds to a micro-batch: if it comes first, and if it follows on."""
    cost_alone, cost_after_previous = [], []
    previous = np.empty(0, np.int64)
    for unit in units:
        tokens = sum(len(sequence) for sequence in unit)
        shared_with_previous = 0
        if share_prefixes:
            tokens -= sum(shared_prefix(a, b) for a, b in pairwise(unit))
            shared_with_previous = shared_prefix(previous, unit[0])
        cost_alone.append(tokens)
        cost_after_previous.append(tokens - shared_with_previous)
        previous = unit[-1]
    return cost_alone, cost_after_previous


def _stretched_sizes(cost_alone: list[int], cost_after_previous: list[int]) -> list[int]:
    """Return how far a micro-batch may stretch to take in each unit: 0 unless it shares half with the unit before."""
    sizes: list[int] = []
    costs = zip(cost_alone, cost_after_previous, strict=True)
    marked = [(2 * added <= alone, alone) for alone, added in costs]
    for is_mostly_shared, run in groupby(marked, key=lambda mark: mark[0]):
        lengths = [alone for _, alone in run]
        size = STRETCH * max(lengths) if is_mostly_shared else 0
        sizes += [size] * len(lengths)
    return sizes


def _rank_boundaries(costs: list[int], ranks: int) -> list[int]:
    """Split the total cost into equal shares. A unit goes to the rank whose share holds its midpoint."""
    midpoints = np.cumsum(costs) - np.array(costs) / 2
    share_ends = sum(costs) * np.arange(1, ranks) / ranks
    return [0, *np.searchsorted(midpoints, share_ends).tolist(), len(costs)]


def _even_starts(cost_alone: list[int], cost_after_previous: list[int], limits: list[int]) -> list[int]:
    """Return where each micro-batch starts: first as few as possible, then with the largest as small as possible.

    The largest sets the peak memory. `limits` has the most tokens that a micro-batch may hold once each unit joins it.
    """

    def greedy_starts(largest: int) -> list[int]:
        starts: list[int] = []
        used = 0
        for index, cost in enumerate(cost_after_previous):
            used += cost
            if not starts or used > largest or used > limits[index]:
                starts.append(index)
                used = cost_alone[index]
        return starts

    highest = max(limits, default=0)
    fewest = len(greedy_starts(highest))
    # A binary search finds the smallest size limit that needs no more micro-batches than that.
    smallest_limit = bisect_left(range(highest), True, key=lambda limit: len(greedy_starts(limit)) <= fewest)
    return greedy_starts(smallest_limit)

"""Work out which sequences ("branches") a model must run for an example. Only an episode can have several."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from isograd.sequences.example import Example, call_ranges
from isograd.sequences.keys import common_prefix, sequence_key


class Branch(NamedTuple):
    """Holds one of the sequences of an example."""

    input_ids: np.ndarray
    context: np.ndarray  # the prefix of `input_ids` on which the scored and watched positions depend
    positions: np.ndarray  # the positions that are scored
    scored: np.ndarray  # for each scored position, its index among the example's targets
    routes: np.ndarray | None  # for each token of `input_ids`, if the example has them
    spans: Sequence[tuple[int, int, int]] = ()  # the model calls that it holds, in the format of `Example.spans`
    repeated: int = 0  # how many of its first tokens an earlier branch of the example holds too


class Requested(NamedTuple):
    """Holds the branches of a micro-batch, and the positions in them at which the model's output is needed."""

    branches: list[Branch]
    positions: list[tuple[int, np.ndarray]]  # (a branch's index, positions in it)
    order: np.ndarray  # sorts all those positions into every example's scored ones, then every example's watched ones

    @classmethod
    def of(cls, examples: Sequence[Example], long_rope_threshold: float) -> "Requested":
        """Collect the branches of these examples, with their scored and watched positions."""
        branches: list[Branch] = []
        watched, places = [], []  # `places` says where each position belongs in the output
        targets_so_far = 0
        for example in examples:
            if example.watched:  # such an example has a single branch
                watched.append((len(branches), example.watched.positions))
            for branch in branches_of(example, long_rope_threshold):
                branches.append(branch)
                places.append(targets_so_far + branch.scored)
            targets_so_far += len(example.targets)
        watched_count = sum(len(positions) for _, positions in watched)
        places.append(targets_so_far + np.arange(watched_count))
        scored = [(index, branch.positions) for index, branch in enumerate(branches)]
        return cls(branches, scored + watched, np.argsort(np.concatenate(places)))


def branches_of(example: Example, long_rope_threshold: float = math.inf) -> list[Branch]:
    """Return an example's branches. Merged calls form one branch, unless LongRoPE counts only some of them as long."""
    indices = np.arange(len(example.targets))
    if not example.spans:
        return [Branch(example.input_ids, example.context, example.positions, indices, example.routes)]

    merged_calls = defaultdict(list)  # calls that were merged start at the same place in `input_ids`
    for start, stop, written in call_ranges(example):
        is_long = stop - start > long_rope_threshold
        merged_calls[start, is_long].append((stop, indices[written]))
    short: list[Branch] = []
    long: list[Branch] = []
    for (start, is_long), calls in merged_calls.items():
        input_ids = example.input_ids[start : max(stop for stop, _ in calls)]
        scored = np.concatenate([own_targets for _, own_targets in calls])
        spans = [(0, stop - start, len(own_targets)) for stop, own_targets in calls]
        positions = example.positions[scored] - start
        context = input_ids[: positions.max(initial=-1) + 1]
        routes = None if example.routes is None else example.routes[start : start + len(input_ids)]
        (long if is_long else short).append(Branch(input_ids, context, positions, scored, routes, spans))
    return _as_prefix_tree(short) + _as_prefix_tree(long)


def tree_tokens(branches: Sequence[Branch]) -> int:
    """Return the number of tokens in an example's branches, counting a shared prefix once."""
    return sum(len(branch.input_ids) - branch.repeated for branch in branches)


def longest_sequence(example: Example) -> int:
    """Return the number of tokens in an example's longest sequence."""
    return max(stop - start for start, stop, _ in call_ranges(example))


def _as_prefix_tree(branches: list[Branch]) -> list[Branch]:
    """Sort the branches, and set each one's `repeated` to the length of its common prefix with the previous one."""
    tree = []
    previous = np.empty(0, np.int64)
    for branch in sorted(branches, key=lambda branch: sequence_key(branch.input_ids)):
        tree.append(branch._replace(repeated=common_prefix(previous, branch.input_ids)))
        previous = branch.input_ids
    return tree

"""Define a probe, the input of one call of the step: rows that are split into ranks and micro-batches."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import cycle, islice

from isograd.audit.findings import describe_ranks
from isograd.audit.offline.rows import Row, Target, targets_of
from isograd.audit.schemes import BatchCounts, SequenceCounts

MicroBatch = tuple[Row, ...]
RankBatch = tuple[MicroBatch, ...]  # all the micro-batches of one rank


@dataclass(frozen=True)
class Probe:
    """Describes what each rank is given in one call of the step."""

    ranks: tuple[RankBatch, ...]
    extra_padding: int = 0
    """This many pad tokens follow the longest row of each micro-batch."""
    masked_value: float = 0.0
    """The old and reference log-probabilities hold this value at unscored positions."""
    reference_shift: float = 0.0
    """A larger shift moves the reference's log-probabilities further from the policy's."""
    grad_scale: float = 2.0**-24
    """A hook multiplies every gradient by this. The default is so small that no gradient is ever clipped."""

    @property
    def micro_batches(self) -> list[MicroBatch]:
        """Return the micro-batches of all ranks, rank by rank."""
        return [micro_batch for rank_batch in self.ranks for micro_batch in rank_batch]

    @property
    def rows(self) -> list[Row]:
        """Return the rows of all micro-batches, repeats included."""
        return [row for micro_batch in self.micro_batches for row in micro_batch]

    @property
    def size(self) -> tuple[int, int]:
        """Return the numbers of scored tokens and of micro-batches, which sort the easiest input to read first."""
        scored_tokens = sum(len(row.scored) for row in self.rows)
        return scored_tokens, len(self.micro_batches)

    def targets(self, batch_kind: str) -> list[Target]:
        """Return the distinct tokens or pairs that get a weight, in order."""
        all_targets = [target for row in self.rows for target in targets_of(row, batch_kind)]
        return list(dict.fromkeys(all_targets))

    def counts(self, batch_kind: str) -> BatchCounts:
        """Return the place and the token counts of each of `rows`, from which the schemes are computed."""
        placed = [(rank, micro_batch) for rank, rank_batch in enumerate(self.ranks) for micro_batch in rank_batch]
        sequences = []
        for index, (rank, rows) in enumerate(placed):
            width = max(len(row.ids) for row in rows)
            sequences += [SequenceCounts(rank, index, len(r.scored), len(r.labelled), len(r.ids), width) for r in rows]
        return BatchCounts(sequences, world_size=len(self.ranks), has_pairs=batch_kind == "preference")

    def map_ranks(self, change: Callable[[RankBatch], RankBatch]) -> "Probe":
        """Return a copy with `change` applied to each rank's micro-batches."""
        return replace(self, ranks=tuple(change(rank_batch) for rank_batch in self.ranks))

    def with_unscored_suffix(self, suffix: tuple[int, ...]) -> "Probe":
        """Return a copy in which `suffix` is appended to every row. Its tokens are attended to, but not scored."""

        def extend(micro_batch: MicroBatch) -> MicroBatch:
            return tuple(replace(row, ids=row.ids + suffix) for row in micro_batch)

        return self.map_ranks(lambda rank_batch: tuple(map(extend, rank_batch)))

    def __str__(self) -> str:
        """List the number of scored tokens in each row: `[1] [3]` is two micro-batches of one row."""
        text = describe_ranks([_describe(rank_batch) for rank_batch in self.ranks])
        if any(row.fully_labelled for row in self.rows):
            text += ", with fully labelled rows"
        return text


def _describe(rank_batch: RankBatch) -> str:
    scored_counts = [[len(row.scored) for row in micro_batch] for micro_batch in rank_batch]
    return " ".join(map(str, scored_counts))


def split_unevenly(rows: tuple[Row, ...], per_rank: int, world_size: int) -> Probe:
    """Give every rank `per_rank` micro-batches, as DDP needs. Each holds one row, and the last holds all the rest.

    If there are fewer rows than micro-batches, the rows are repeated.
    """
    count = per_rank * world_size
    if len(rows) < count:
        rows = tuple(islice(cycle(rows), count))
    micro_batches: list[MicroBatch] = [(row,) for row in rows[: count - 1]]
    micro_batches.append(rows[count - 1 :])
    return Probe(tuple(tuple(micro_batches[start : start + per_rank]) for start in range(0, count, per_rank)))


def single_target_probe(target: Target) -> Probe:
    """Return a probe that scores only one token or pair, to which every way of averaging gives weight 1."""
    row = target.row
    if target.position is not None:
        row = replace(row, labelled=(target.position,))
    return split_unevenly((row,), per_rank=1, world_size=1)

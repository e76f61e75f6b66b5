"""The ranks' records as one step: its sequences, with the weight that each got in the backward pass."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from typing import Any

import numpy as np

from isograd.audit.findings import Finding, Report
from isograd.audit.live.after_backward import Factors, find_factors
from isograd.audit.live.launch import Record
from isograd.audit.schemes import BatchCounts, SequenceCounts

# Relative errors that count as rounding: in float32, and in 16 bits.
OF_A_WEIGHT = {False: 1e-4, True: 1e-2}
_OF_A_GRADIENT = {False: 1e-3, True: 3e-2}
_IGNORED_LABEL = -100
_MOST_SHOWN = 16


@dataclass
class Row:
    """One sequence.

    weights, sizes: of each token that has a gradient. See `watcher.reading`.
    scored: its tokens that count. More than have a gradient, if its advantage is 0.
    labelled, length, width: its labels before the shift, its tokens, and those with their padding.
    """

    weights: np.ndarray
    sizes: np.ndarray
    scored: int
    labelled: int
    length: int
    width: int
    advantage: float = 1.0

    @property
    def certainty(self) -> float:
        """How much its tokens say of its weight."""
        return float(self.sizes @ self.sizes)

    @property
    def weight(self) -> float:
        """The one weight that fits its tokens best, without its advantage."""
        return float(self.sizes**2 @ self.weights) / self.certainty / self.advantage if self.certainty else 0.0


@dataclass
class MicroBatch:
    """A forward pass that got a gradient. `backward` is the number of its backward call on its rank.

    loss: the sum of its tokens' negative log-likelihoods under their weights, if all are known.
    on_padding, across_sequences: its tokens that have a gradient there, or whose target is the next sequence's.
    """

    rank: int
    number: int
    backward: int
    rows: list[Row]
    variables: list[dict[str, Any]]
    loss: float | None
    on_padding: int
    across_sequences: int
    is_packed: bool

    @property
    def has_gradient(self) -> bool:
        """False if nothing in it is scored."""
        return any(len(row.weights) for row in self.rows)


@dataclass
class RecordedStep:
    """is_half: it ran in 16 bits. is_rough: or its weights are no more exact than that.

    unread: the least residual of each gradient that is not of the form that the audit reads.
    without_backward: forward passes that recorded a graph and never got a gradient.
    factors: what became of each backward call's gradient, if that can be seen.
    """

    records: Sequence[Record]
    micro_batches: list[MicroBatch] = field(default_factory=list)
    is_half: bool = False
    is_rough: bool = False
    unread: list[float] = field(default_factory=list)
    without_backward: int = 0
    factors: Factors | None = None

    @property
    def rows(self) -> list[Row]:
        """Of all micro-batches."""
        return [row for micro_batch in self.micro_batches for row in micro_batch.rows]

    @property
    def rounding(self) -> float:
        """Of a token's weight."""
        return OF_A_WEIGHT[self.is_rough]

    def counts(self) -> BatchCounts:
        """Return the place and the token counts of every sequence, from which the schemes are computed."""
        sequences = [
            SequenceCounts(micro_batch.rank, index, row.scored, row.labelled, row.length, row.width)
            for index, micro_batch in enumerate(self.micro_batches)
            for row in micro_batch.rows
        ]
        return BatchCounts(sequences, world_size=len(self.records))

    def factor(self, micro_batch: MicroBatch) -> float:
        """By what its gradient was multiplied after backward. If that cannot be seen, by DDP's mean."""
        usual = 1 / len(self.records)
        return self.factors.by_call.get((micro_batch.rank, micro_batch.backward), usual) if self.factors else usual

    def as_input(self) -> str:
        """For a report: each micro-batch's sequences, by their scored tokens."""
        by_rank = [
            shortened([f"[{shortened([row.scored for row in one.rows], ', ')}]" for one in own])
            for _, own in groupby(self.micro_batches, lambda one: one.rank)
        ]
        return "; ".join(f"rank {rank}: {text}" for rank, text in enumerate(by_rank)) if by_rank[1:] else by_rank[0]

    def accuse(self, report: Report, fault: str, right: str, seen: str) -> None:
        """Add a finding on this step, unless that fault has one."""
        if fault not in report.faults:
            report.findings.append(Finding(fault, self.as_input(), right, seen))

    def place(self, micro_batch: MicroBatch) -> str:
        """For a report."""
        rank = f"rank {micro_batch.rank}, " if len(self.records) > 1 else ""
        return f"{rank}micro-batch {micro_batch.number}"


def shortened(items: Sequence[object], separator: str = " ") -> str:
    """The first few, for a report."""
    return separator.join([*map(str, items[:_MOST_SHOWN]), *["..."] * (len(items) > _MOST_SHOWN)])


def read_step(records: Sequence[Record]) -> RecordedStep:
    """Weights are free of any loss scale."""
    step = RecordedStep(records, is_half=any(record["has_half_gradients"] for record in records))
    for record in records:
        number = 0
        for one in record["passes"]:
            step.is_half |= one["is_half"]
            step.without_backward += not one["readings"]
            for backward, reading in one["readings"].items():
                number += 1
                step.is_rough |= reading.get("is_rough", False)
                if not reading["is_read"]:
                    step.unread.append(reading["residual"])
                scale = record["backwards"][int(backward)]["loss_scale"]
                step.micro_batches.append(_micro_batch(one, reading, scale, record["rank"], number, int(backward)))
    step.is_rough |= step.is_half
    step.factors = find_factors(records, _OF_A_GRADIENT[step.is_half])
    return step


def _micro_batch(one: Record, reading: Record, scale: float, rank: int, number: int, backward: int) -> MicroBatch:
    rows, columns = (np.array(reading[key], int) for key in ("rows", "columns"))
    weights, sizes, nll = (np.array(reading.get(key, np.zeros(len(rows)))) for key in ("weight", "size", "nll"))
    weights = weights / scale
    attended = np.array(one.get("attention_mask", np.ones(one["shape"]))) != 0
    labelled = np.array(one["labels"]) != _IGNORED_LABEL if "labels" in one else None

    sequences, starts = [], np.zeros((len(attended), attended.shape[1] + 1), bool)
    for row, start, stop in _sequences(one, attended):
        own = (rows == row) & (columns >= start) & (columns < stop)
        starts[row, start] = True
        scored, first_token = int(own.sum()), start + attended[row, start:stop].argmax()
        # With no labels to see, a sequence whose second token is scored is taken to have a label on its first.
        labels = scored + (first_token in columns[own])
        if labelled is not None:  # other labels without a gradient are the script's own choice, as at a reward of 0
            labels = min(int(labelled[row, start:stop].sum()), scored + int(labelled[row, first_token]))
        length = int(attended[row, start:stop].sum())
        sequences.append(Row(weights[own], sizes[own], scored, max(labels, scored), length, stop - start))

    # Only then is it certain which position of the input a row of logits belongs to.
    is_next = np.array(reading.get("is_next", []), bool)
    is_aligned = is_next.sum() > len(rows) / 2
    return MicroBatch(
        rank,
        number,
        backward,
        sequences,
        one["variables"],
        loss=float(weights @ nll) if (sizes > 0).all() else None,
        on_padding=int((~attended[rows, columns]).sum()) if is_aligned else 0,
        across_sequences=int((starts[rows, columns + 1] & is_next).sum()) if is_aligned else 0,
        is_packed=len(sequences) > len(attended),
    )


def _sequences(one: Record, attended: np.ndarray) -> Iterator[tuple[int, int, int]]:
    """The row, the start and the stop of each. A packed row's positions start again at each sequence."""
    for row, mask in enumerate(attended):
        restarts: Any = (
            np.flatnonzero((np.array(one["position_ids"][row]) == 0) & mask) if "position_ids" in one else []
        )
        for start, stop in pairwise([0, *map(int, restarts[1:]), len(mask)]):
            yield row, start, stop


def take_out_advantages(step: RecordedStep) -> bool:
    """If the script's variables hold advantages that fit every micro-batch's gradient, give them to its rows."""
    chosen = []
    for rank in range(len(step.records)):
        own = [micro_batch for micro_batch in step.micro_batches if micro_batch.rank == rank]
        total, start = sum(len(micro_batch.rows) for micro_batch in own), 0
        for micro_batch in own:
            share = slice(start, start + len(micro_batch.rows))
            advantages = next(
                (x for x in _candidates(micro_batch, "advantages", total, share) if _fit(x, micro_batch)), None
            )
            if advantages is None:
                return False
            counts = next((x for x in _candidates(micro_batch, "counts", total, share) if _count(x, micro_batch)), None)
            chosen.append((micro_batch, advantages, counts))
            start = share.stop
    for micro_batch, advantages, counts in chosen:
        for index, row in enumerate(micro_batch.rows):
            row.advantage = advantages[index]
            row.scored = row.labelled = counts[index] if counts else row.scored
    return True


def _candidates(micro_batch: MicroBatch, kind: str, total: int, share: slice) -> Iterator[list[Any]]:
    """A variable holds the micro-batch's own values, or those of the whole rank, of which it has this share."""
    for values in (variable["values"] for variable in micro_batch.variables if variable["kind"] == kind):
        if len(values) == len(micro_batch.rows):
            yield values
        elif len(values) == total:
            yield values[share]


def _fit(advantages: Sequence[float], micro_batch: MicroBatch) -> bool:
    pairs = zip(advantages, micro_batch.rows, strict=True)
    return all(advantage * row.weight > 0 for advantage, row in pairs if row.certainty)


def _count(counts: Sequence[int], micro_batch: MicroBatch) -> bool:
    return all(count == row.scored for count, row in zip(counts, micro_batch.rows, strict=True) if row.scored)

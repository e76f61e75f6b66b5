"""Join the ranks' records into one step: its sequences, with the weight that each got in the backward pass."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from typing import Any

import numpy as np

from isograd.audit.findings import Finding, Report, describe_ranks
from isograd.audit.live.after_backward import Factors, find_factors
from isograd.audit.live.launch import Record
from isograd.audit.schemes import BatchCounts, SequenceCounts

# The relative errors that count as rounding, by whether the step ran in 16 bits.
WEIGHT_TOLERANCE = {False: 1e-4, True: 1e-2}
_GRADIENT_TOLERANCE = {False: 1e-3, True: 3e-2}
_IGNORED_LABEL = -100
_MAX_SHOWN = 16


@dataclass
class Row:
    """Holds one sequence. The two arrays have a number for each token with a gradient: see `watcher.reading`."""

    weights: np.ndarray
    sizes: np.ndarray
    scored: int  # the tokens that count in the loss. If the advantage is 0, they have no gradient
    labelled: int  # before the labels are shifted
    length: int
    width: int  # with its padding
    advantage: float = 1.0

    @property
    def signal(self) -> float:
        """Return the tokens' summed squared gradient sizes. The larger it is, the more exactly `weight` is known."""
        return float(self.sizes @ self.sizes)

    @property
    def weight(self) -> float:
        """Return the one weight that fits all the tokens best, with the advantage divided out."""
        if not self.signal:
            return 0.0
        return float(self.sizes**2 @ self.weights) / self.signal / self.advantage


@dataclass
class MicroBatch:
    """Holds one forward pass that got a gradient."""

    rank: int
    number: int  # on its rank, counted from 1
    backward: int  # the index of its backward call on its rank
    rows: list[Row]
    variables: list[dict[str, Any]]  # the script's variables that may hold advantages or masks
    loss: float | None  # the weighted sum of its tokens' negative log-likelihoods, if all are known
    on_padding: int  # the number of padding positions with a gradient
    across_sequences: int  # the number of tokens whose target is in the next packed sequence
    is_packed: bool

    @property
    def has_gradient(self) -> bool:
        """Return whether any token of the micro-batch has a gradient."""
        return any(len(row.weights) for row in self.rows)


@dataclass
class RecordedStep:
    """Holds the optimiser step that the watcher recorded, over all ranks."""

    records: Sequence[Record]
    micro_batches: list[MicroBatch] = field(default_factory=list)
    is_half: bool = False  # the step ran in 16 bits
    is_low_precision: bool = False  # it ran in 16 bits, or its weights were read no more exactly than that
    unread_residuals: list[float] = field(default_factory=list)  # of the gradients that no token weights explain
    without_backward: int = 0  # the number of forward passes that recorded a graph and never got a gradient
    factors: Factors | None = None  # what happened to the gradients after backward, if that can be seen

    @property
    def rows(self) -> list[Row]:
        """Return the sequences of all micro-batches."""
        return [row for micro_batch in self.micro_batches for row in micro_batch.rows]

    @property
    def tolerance(self) -> float:
        """Return the relative error of a token's weight that counts as rounding."""
        return WEIGHT_TOLERANCE[self.is_low_precision]

    def counts(self) -> BatchCounts:
        """Return the place and the token counts of every sequence, from which the schemes are computed."""
        sequences = [
            SequenceCounts(micro_batch.rank, index, row.scored, row.labelled, row.length, row.width)
            for index, micro_batch in enumerate(self.micro_batches)
            for row in micro_batch.rows
        ]
        return BatchCounts(sequences, world_size=len(self.records))

    def factor(self, micro_batch: MicroBatch) -> float:
        """Return what a micro-batch's gradient was multiplied by after backward. If unknown, assume DDP's mean."""
        by_call = self.factors.by_call if self.factors else {}
        return by_call.get((micro_batch.rank, micro_batch.backward), 1 / len(self.records))

    def as_input(self) -> str:
        """List the number of scored tokens in each sequence, by rank and micro-batch, as a finding's `input`."""
        by_rank = []
        for _, batches in groupby(self.micro_batches, lambda batch: batch.rank):
            counts = [shortened([row.scored for row in batch.rows], ", ") for batch in batches]
            by_rank.append(shortened([f"[{text}]" for text in counts]))
        return describe_ranks(by_rank)

    def add_finding(self, report: Report, fault: str, right: str, seen: str) -> None:
        """Add a finding on this step to `report`, unless it already has one for that fault."""
        if fault not in report.faults:
            report.findings.append(Finding(fault, self.as_input(), right, seen))

    def place(self, micro_batch: MicroBatch) -> str:
        """Name a micro-batch by its rank and number, for a report."""
        rank = f"rank {micro_batch.rank}, " if len(self.records) > 1 else ""
        return f"{rank}micro-batch {micro_batch.number}"


def shortened(items: Sequence[object], separator: str = " ") -> str:
    """Join the first few items, for a report."""
    shown = items if len(items) <= _MAX_SHOWN else [*items[:_MAX_SHOWN], "..."]
    return separator.join(map(str, shown))


def read_step(records: Sequence[Record]) -> RecordedStep:
    """Build a step from its ranks' records, and divide any loss scale out of the weights."""
    step = RecordedStep(records, is_half=any(record["has_half_gradients"] for record in records))
    for record in records:
        number = 0
        for forward in record["passes"]:
            step.is_half |= forward["is_half"]
            if not forward["readings"]:
                step.without_backward += 1
            for backward, reading in forward["readings"].items():
                number += 1
                step.is_low_precision |= reading.get("is_low_precision", False)
                if not reading["is_read"]:
                    step.unread_residuals.append(reading["residual"])
                scale = record["backwards"][int(backward)]["loss_scale"]
                step.micro_batches.append(_micro_batch(forward, reading, scale, record["rank"], number, int(backward)))
    step.is_low_precision |= step.is_half
    step.factors = find_factors(records, _GRADIENT_TOLERANCE[step.is_half])
    return step


def _micro_batch(forward: Record, reading: Record, scale: float, rank: int, number: int, backward: int) -> MicroBatch:
    rows, columns = (np.array(reading[key], int) for key in ("rows", "columns"))
    weights, sizes, nll = (np.array(reading.get(key, np.zeros(len(rows)))) for key in ("weight", "size", "nll"))
    weights = weights / scale
    attended = np.array(forward.get("attention_mask", np.ones(forward["shape"]))) != 0
    labelled = np.array(forward["labels"]) != _IGNORED_LABEL if "labels" in forward else None

    sequences, starts = [], np.zeros((len(attended), attended.shape[1] + 1), bool)
    for row, start, stop in _sequences(forward, attended):
        own = (rows == row) & (columns >= start) & (columns < stop)
        starts[row, start] = True
        scored, first_token = int(own.sum()), start + attended[row, start:stop].argmax()
        if labelled is None:  # take a sequence whose second token is scored to have a label on its first
            labels = scored + 1 if first_token in columns[own] else scored
        else:  # other labels without a gradient are the script's own choice, as at a reward of 0
            labels = min(int(labelled[row, start:stop].sum()), scored + int(labelled[row, first_token]))
        length = int(attended[row, start:stop].sum())
        sequences.append(Row(weights[own], sizes[own], scored, max(labels, scored), length, stop - start))

    # The logits are surely aligned with the input's positions only if most targets are the next input token.
    is_next = np.array(reading.get("is_next", []), bool)
    is_aligned = is_next.sum() > len(rows) / 2
    return MicroBatch(
        rank,
        number,
        backward,
        sequences,
        forward["variables"],
        loss=float(weights @ nll) if (sizes > 0).all() else None,
        on_padding=int((~attended[rows, columns]).sum()) if is_aligned else 0,
        across_sequences=int((starts[rows, columns + 1] & is_next).sum()) if is_aligned else 0,
        is_packed=len(sequences) > len(attended),
    )


def _sequences(forward: Record, attended: np.ndarray) -> Iterator[tuple[int, int, int]]:
    """Yield the row, start and stop of each sequence. A packed row's positions start again at each sequence."""
    for row, mask in enumerate(attended):
        starts = []
        if "position_ids" in forward:
            starts = np.flatnonzero((np.array(forward["position_ids"][row]) == 0) & mask).tolist()
        for start, stop in pairwise([0, *starts[1:], len(mask)]):
            yield row, start, stop


def assign_advantages(step: RecordedStep) -> bool:
    """Give each row its advantage, and return True, if the script's variables hold ones that fit every gradient."""
    chosen = []
    for rank in range(len(step.records)):
        own = [micro_batch for micro_batch in step.micro_batches if micro_batch.rank == rank]
        total, start = sum(len(micro_batch.rows) for micro_batch in own), 0
        for micro_batch in own:
            share = slice(start, start + len(micro_batch.rows))
            advantages = _find_variable(micro_batch, "advantages", total, share)
            if advantages is None:
                return False
            chosen.append((micro_batch, advantages, _find_variable(micro_batch, "counts", total, share)))
            start = share.stop
    for micro_batch, advantages, counts in chosen:
        for index, row in enumerate(micro_batch.rows):
            row.advantage = advantages[index]
            row.scored = row.labelled = counts[index] if counts else row.scored
    return True


def _find_variable(micro_batch: MicroBatch, kind: str, total: int, share: slice) -> list[Any] | None:
    """Return the first `advantages` or token `counts` among the script's variables that fit the gradient.

    A variable may hold the micro-batch's own values, or the rank's `total`, of which the micro-batch has this `share`.
    """
    rows = micro_batch.rows
    for variable in micro_batch.variables:
        values = variable["values"]
        if variable["kind"] != kind or len(values) not in (len(rows), total):
            continue
        own = values if len(values) == len(rows) else values[share]
        if kind == "advantages":
            fits = all(advantage * row.weight > 0 for advantage, row in zip(own, rows, strict=True) if row.signal)
        else:
            fits = all(count == row.scored for count, row in zip(own, rows, strict=True) if row.scored)
        if fits:
            return own
    return None

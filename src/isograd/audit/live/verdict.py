"""From one recorded step to a report. What that step cannot show is said, and never taken for clean."""

import math
from collections.abc import Sequence

from isograd.audit.findings import Report
from isograd.audit.live.aggregation import WEIGHTS, check_aggregation
from isograd.audit.live.launch import Record
from isograd.audit.live.step import OF_A_WEIGHT, RecordedStep, read_step, shortened
from isograd.core.errors import require

_AFTER_BACKWARD = "what happens after backward"


def judge(records: Sequence[Record], declared: str | None) -> Report:
    """`declared` is the aggregation that the user says is meant."""
    step, report = read_step(records), Report()
    require(
        any(micro_batch.has_gradient for micro_batch in step.micro_batches),
        "the script stepped its optimiser, but no gradient had passed through a language model in a backward call. "
        "That is a module that embeds token ids with nn.Embedding, and whose last hidden state or logits come out of "
        "a module",
    )
    if not all(math.isfinite(record["squared_norm"]) for record in records):
        _judge_non_finite(step, report)
        return report

    _check_clipping(step, report)
    if _check_after_backward(step, report) and _can_read_weights(step, report):
        _check_positions(step, report)
        check_aggregation(step, declared, report)
    if step.is_half:
        report.precision = OF_A_WEIGHT[True]
        report.not_applied["differences below 0.01"] = "16 bits hide them: audit the script in float32"
    report.not_applied["logged metrics, and what other batches would show"] = (
        "one step of a script cannot show them: see the audit of a step function"
    )
    return report


def _judge_non_finite(step: RecordedStep, report: Report) -> None:
    if not all(one.has_gradient for one in step.micro_batches):
        seen = "one that is not, beside a micro-batch with nothing scored"
        step.accuse(report, "empty_piece", "a finite gradient", seen)
    else:
        report.cannot_tell(WEIGHTS, "the gradient is not finite. Look for an overflow, or a mean of no token")


def _check_clipping(step: RecordedStep, report: Report) -> None:
    """The watcher lifts the limit, so a clip shows whether or not it would bind."""
    changes = [changed for record in step.records for changed in record["changed_since_clip"]]
    if not changes:
        report.not_applied["the place of clipping"] = "the script does not call torch's clip_grad_norm_"
        return
    report.probes.append("the place of clipping")
    if any(changes):
        seen = "a clip of a gradient that is then still added to, divided or unscaled"
        step.accuse(report, "clipped_too_early", "one clip, of the gradient that the optimiser gets", seen)


def _check_after_backward(step: RecordedStep, report: Report) -> bool:
    """Whether all micro-batches reach the step, so that their weights can be compared."""
    factors = step.factors
    if factors is None:
        report.cannot_tell(
            _AFTER_BACKWARD,
            "the gradient at the step is not in .grad, or is no weighted sum of the backward passes. Switch off "
            "whatever rewrites it, such as noise, compression, clipping by value or DeepSpeed",
        )
        return True
    report.probes.append(_AFTER_BACKWARD)
    lost = [one for one in step.micro_batches if abs(step.factor(one)) <= factors.negligible]
    if not lost:
        if factors.differing_rank is not None:
            seen = f"another on rank {factors.differing_rank}"
            step.accuse(report, "unexplained", "the same gradient on every rank", seen)
        return True

    places = shortened(list(map(step.place, lost)), "; ")
    kept = [one for one in step.micro_batches if not any(one is other for other in lost)]
    total = sum(step.factor(one) * row.weights.sum() for one in kept for row in one.rows)
    is_first = all(one.number < other.number for one in lost for other in kept) and factors.differing_rank is None
    if is_first and math.isclose(total, 1, rel_tol=step.rounding):
        report.cannot_tell(
            "lost_micro_batch",
            f"the gradient of {places} was cleared, and the rest is a whole mean. That is right for a warm-up "
            "pass, and a lost micro-batch otherwise. Remove any warm-up, and audit again",
        )
    else:
        step.accuse(report, "lost_micro_batch", "every micro-batch's gradient at the step", f"none of {places}")
    return False


def _can_read_weights(step: RecordedStep, report: Report) -> bool:
    if step.unread:
        report.cannot_tell(
            WEIGHTS,
            "the loss reads more of the logits than the target's log-probability, or the head is no plain linear "
            f"layer: {max(step.unread):.1%} of a gradient is something else. Switch off label smoothing, "
            "entropy, z-loss, distillation and value terms, and any fused head, or audit a step function",
        )
        return False
    arrived = step.factors.arrived if step.factors else set()
    if other_calls := arrived - {(one.rank, one.backward) for one in step.micro_batches}:
        report.cannot_tell(
            WEIGHTS,
            f"{len(other_calls)} backward calls add a gradient that was not read, as when a head is differentiated in "
            "chunks, or a term by itself. Call backward once for each forward pass, or audit a step function",
        )
    return not other_calls


def _check_positions(step: RecordedStep, report: Report) -> None:
    micro_batches = step.micro_batches
    if count := sum(one.on_padding for one in micro_batches):
        seen = f"one at {count} such positions. With left padding, a sequence's first token must have no label"
        step.accuse(report, "unmasked_term", "no gradient where attention_mask is 0", seen)
    if count := sum(one.across_sequences for one in micro_batches):
        step.accuse(report, "boundary_leak", "no target in the next packed sequence", f"{count} such targets")
    if any(one.is_packed for one in micro_batches):
        report.not_applied["attention across packed sequences"] = "audit a step function, with --batches packed"

"""Run the live audit, from a command to its report. What its one step cannot show is never taken for clean."""

import math
import os
from collections.abc import Sequence
from typing import Any

from isograd.audit.findings import Report
from isograd.audit.live.aggregation import WEIGHTS, AggregationCheck
from isograd.audit.live.launch import Record, record_first_step
from isograd.audit.live.step import WEIGHT_TOLERANCE, RecordedStep, read_step, shortened
from isograd.config.options.audit import AuditConfig
from isograd.config.resolve import resolve
from isograd.core.errors import require

_AFTER_BACKWARD = "what happens after backward"


def audit_live(command: Sequence[str | os.PathLike[str]], **options: Any) -> Report:
    """Run a training script, unedited, up to its first optimiser step, and report what weight each token got.

    Args:
        command: a list such as `["python", "train.py"]`, which starts with python, torchrun or accelerate launch.
        options: `aggregation` and `timeout`, as for `isograd audit --live`.

    Raises:
        InputError: if an option is wrong, or the script crashes, hangs or never steps.
    """
    require(not isinstance(command, str), "the command is one string: give it as a list of its words")
    given = options | {"live": True, "script": [os.fspath(word) for word in command]}
    return audit_script(resolve(AuditConfig, "audit", given, spell=str))


def audit_script(config: AuditConfig) -> Report:
    """Record the first step of the command in `config.script`, and judge it."""
    assert config.script is not None
    return judge(record_first_step(config.script, config.live_timeout), config.aggregation)


def judge(records: Sequence[Record], declared: str | None) -> Report:
    """Check the step that the ranks recorded. `declared` is the aggregation that the user says is meant."""
    step, report = read_step(records), Report()
    require(
        any(micro_batch.has_gradient for micro_batch in step.micro_batches),
        "the script stepped its optimiser, but no gradient had passed through a language model in a backward call. "
        "The audit needs a model that embeds token ids with nn.Embedding, and whose last hidden state or logits are "
        "the output of a module",
    )
    if not all(math.isfinite(record["squared_norm"]) for record in records):
        _judge_non_finite(step, report)
        return report

    _check_clipping(step, report)
    if _check_after_backward(step, report) and _can_read_weights(step, report):
        _check_positions(step, report)
        AggregationCheck(step, declared, report).judge()
    if step.is_half:
        report.precision = WEIGHT_TOLERANCE[True]
        report.not_applied["differences below 0.01"] = "16 bits hide them: audit the script in float32"
    report.not_applied["logged metrics, and what other batches would show"] = (
        "one step of a script cannot show them: see the audit of a step function"
    )
    return report


def _judge_non_finite(step: RecordedStep, report: Report) -> None:
    if not all(batch.has_gradient for batch in step.micro_batches):
        seen = "a gradient that is not finite, in a step in which a micro-batch has nothing scored"
        step.add_finding(report, "empty_piece", "a finite gradient", seen)
    else:
        report.cannot_tell(WEIGHTS, "the gradient is not finite. Look for an overflow, or a mean over no tokens")


def _check_clipping(step: RecordedStep, report: Report) -> None:
    """Check that the gradient does not change after it is clipped, whether or not it exceeded the limit."""
    changes = [changed for record in step.records for changed in record["changed_since_clip"]]
    if not changes:
        report.not_applied["the place of clipping"] = "the script does not call torch's clip_grad_norm_"
        return
    report.probes.append("the place of clipping")
    if any(changes):
        seen = "a clip of a gradient that is then still added to, divided or unscaled"
        step.add_finding(report, "clipped_too_early", "one clip, of the gradient that the optimiser gets", seen)


def _check_after_backward(step: RecordedStep, report: Report) -> bool:
    """Check that every micro-batch reaches the optimiser, and return whether their weights can be compared."""
    factors = step.factors
    if factors is None:
        report.cannot_tell(
            _AFTER_BACKWARD,
            "the gradient at the step is not in .grad, or is no weighted sum of the backward passes. Switch off "
            "whatever rewrites it, such as noise, compression, clipping by value or DeepSpeed",
        )
        return True
    report.probes.append(_AFTER_BACKWARD)
    lost = [batch for batch in step.micro_batches if abs(step.factor(batch)) <= factors.negligible]
    if not lost:
        if factors.differing_rank is not None:
            seen = f"another on rank {factors.differing_rank}"
            step.add_finding(report, "unexplained", "the same gradient on every rank", seen)
        return True

    places = shortened(list(map(step.place, lost)), "; ")
    kept = [batch for batch in step.micro_batches if abs(step.factor(batch)) > factors.negligible]
    total = sum(step.factor(batch) * row.weights.sum() for batch in kept for row in batch.rows)
    lost_come_first = all(batch.number < other.number for batch in lost for other in kept)
    if lost_come_first and factors.differing_rank is None and math.isclose(total, 1, rel_tol=step.tolerance):
        report.cannot_tell(
            "lost_micro_batch",
            f"the gradient of {places} was cleared, and the rest is a whole mean. That is right for a warm-up "
            "pass, and a lost micro-batch otherwise. Remove any warm-up, and audit again",
        )
    else:
        step.add_finding(report, "lost_micro_batch", "every micro-batch's gradient at the step", f"none of {places}")
    return False


def _can_read_weights(step: RecordedStep, report: Report) -> bool:
    if step.unread_residuals:
        report.cannot_tell(
            WEIGHTS,
            "the loss reads more of the logits than the target's log-probability, or the head is no plain linear "
            f"layer: {max(step.unread_residuals):.1%} of a gradient is something else. Switch off label smoothing, "
            "entropy, z-loss, distillation and value terms, and any fused head, or audit a step function",
        )
        return False
    arrived = step.factors.arrived if step.factors else set()
    other_calls = arrived - {(batch.rank, batch.backward) for batch in step.micro_batches}
    if other_calls:
        report.cannot_tell(
            WEIGHTS,
            f"{len(other_calls)} backward calls add a gradient that was not read, as when a head is differentiated in "
            "chunks, or a term by itself. Call backward once for each forward pass, or audit a step function",
        )
    return not other_calls


def _check_positions(step: RecordedStep, report: Report) -> None:
    if count := sum(batch.on_padding for batch in step.micro_batches):
        seen = f"a gradient at {count} such positions. With left padding, a sequence's first token must have no label"
        step.add_finding(report, "unmasked_term", "no gradient where attention_mask is 0", seen)
    if count := sum(batch.across_sequences for batch in step.micro_batches):
        step.add_finding(report, "boundary_leak", "no target in the next packed sequence", f"{count} such targets")
    if any(batch.is_packed for batch in step.micro_batches):
        report.not_applied["attention across packed sequences"] = "audit a step function, with --batches packed"

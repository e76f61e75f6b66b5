"""Compare calls of the step that must agree. Each check returns its first finding, from the smallest input, or None."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from isograd.audit.findings import Finding
from isograd.audit.offline.probe_runner import ProbeRunner, relative_error
from isograd.audit.offline.probes import MicroBatch, Probe, split_unevenly
from isograd.audit.offline.workers import StepError

_CLIPPING_GRAD_SCALE = 2.0**12  # puts the gradient's norm above any usual limit


def check_determinism(runner: ProbeRunner) -> Finding | None:
    """Check that the same input gives the same gradient."""
    # The probe with the most micro-batches is repeated twice, since it has the most room for randomness.
    for probe in [*_small_then_ragged(runner), runner.most_cut, runner.most_cut]:
        first = runner.gradient(probe)
        second = runner.run_uncached(probe)[0].gradient
        if second is None or not math.isfinite(first.sum()):
            continue  # other checks report a missing or non-finite gradient
        error = relative_error(second, first)
        if error > runner.tolerance:
            return Finding("nondeterministic", f"{probe}, twice", "one gradient", f"two that differ by {error:.2g}")
    return None


def check_padding(runner: ProbeRunner) -> Finding | None:
    """Check that more padding changes nothing."""
    return _check_masking(runner, partial(replace, extra_padding=6), ", with 6 more places of padding")


def check_unscored_tokens(runner: ProbeRunner) -> Finding | None:
    """Check that unscored tokens after the end of each row change nothing."""
    lengthen = partial(Probe.with_unscored_suffix, suffix=(7, 8, 9))
    return _check_masking(runner, lengthen, ", with 3 unscored tokens after each row")


def check_masked_values(runner: ProbeRunner) -> Finding | None:
    """Check that other log-probabilities at masked positions change nothing."""
    return _check_masking(runner, partial(replace, masked_value=-3.0), ", with -3 under the mask")


def _check_masking(runner: ProbeRunner, alter: Callable[[Probe], Probe], change: str) -> Finding | None:
    for probe in _small_then_ragged(runner):
        if finding := _compare(runner, "unmasked_term", alter(probe), probe, change):
            return finding
    return None


def check_non_finite_masked_values(runner: ProbeRunner) -> Finding | None:
    """Check that NaN, infinity or a value that overflows `exp` changes nothing at masked positions."""
    probe = runner.split(runner.rows.small, per_rank=1)
    for value in (-1e4, -math.inf, math.inf, math.nan):
        changed = replace(probe, masked_value=value)
        if finding := _compare(runner, "nan_under_mask", changed, probe, change=f", with {value:g} under the mask"):
            return finding
    return None


def check_reference_gradient(runner: ProbeRunner) -> Finding | None:
    """Check that if the reference's log-probabilities change the loss, they change the gradient too."""
    probe = runner.split(runner.rows.small, per_rank=1)
    shifted = replace(probe, reference_shift=1.5)
    if runner.same_loss(shifted, probe) or runner.gradient_error(shifted, probe) >= 1e-6:
        return None
    before, after = runner.loss_candidates(probe)[0], runner.loss_candidates(shifted)[0]
    seen = f"loss {before:.4g}, then {after:.4g}, and the same gradient"
    return Finding("dead_kl", f"{probe}, under two references", "another gradient", seen)


def check_empty_micro_batch(runner: ProbeRunner) -> Finding | None:
    """Check that a micro-batch with no scored token changes nothing, be it first, last, or all that a rank has.

    A row with nothing scored may rightly count as a sequence. So the baseline has that row too, among scored ones.
    """
    scored_rows = runner.rows.small * runner.world_size
    empty = (runner.rows.unscored,)
    scored_only = runner.split(scored_rows, per_rank=1)
    baseline = scored_only.map_ranks(lambda micro_batches: (empty + micro_batches[0],))
    probes = [
        scored_only.map_ranks(lambda micro_batches: (empty, *micro_batches)),
        scored_only.map_ranks(lambda micro_batches: (*micro_batches, empty)),
    ]
    if runner.world_size > 1:
        probes.append(_only_rank_zero_scores(runner, scored_rows + empty))
    try:
        if not math.isfinite(runner.gradient(baseline).sum() + sum(runner.loss_candidates(baseline))):
            seen = "NaN, from the row with nothing scored"
            return Finding("empty_piece", str(baseline), "a finite loss and gradient", seen)
        for probe in probes:
            if finding := _compare(runner, "empty_piece", probe, baseline):
                return finding
    except StepError as error:
        return _raised_on_empty_micro_batch(runner, error)
    return None


def check_idle_rank(runner: ProbeRunner) -> Finding | None:
    """Check that the step returns when some ranks have nothing to score. If it hangs, the runner raises HangError."""
    try:
        runner.run(_only_rank_zero_scores(runner, runner.rows.small))
    except StepError as error:
        return _raised_on_empty_micro_batch(runner, error)
    return None


def check_clipping(runner: ProbeRunner) -> Finding | None:
    """Check that two inputs with the same gradient also get the same update when that gradient is clipped."""
    small = runner.rows.small * runner.world_size
    pairs = [
        (runner.split(small, per_rank=2), runner.split(small, per_rank=1)),
        (runner.split(small * 2, per_rank=1), runner.split(small, per_rank=1)),
        (runner.split(runner.rows.ragged, per_rank=2), runner.least_cut),
    ]
    for probe, baseline in pairs:
        if not runner.same_gradient(probe, baseline):
            continue
        clipped_probe = replace(probe, grad_scale=_CLIPPING_GRAD_SCALE)
        clipped_baseline = replace(baseline, grad_scale=_CLIPPING_GRAD_SCALE)
        error = runner.gradient_error(clipped_probe, clipped_baseline)
        if error > runner.tolerance:
            return Finding(
                "clipped_too_early",
                input=f"{probe}, with a gradient far above any limit",
                right=f"the update of {baseline}",
                seen=f"an update that differs by {error:.2g}",
            )
    return None


def check_any_difference(runner: ProbeRunner) -> Finding | None:
    """Check that every rank and cut gives the same gradient. This names no cause, but works for any loss."""
    cuts = runner.cuts_of_one_batch()
    for probe in cuts:
        if finding := _compare_ranks(runner, probe):
            return finding

    small = runner.rows.small * runner.world_size
    pairs = [(runner.split(small, per_rank=2), runner.split(small, per_rank=1))]
    pairs += [(probe, runner.least_cut) for probe in cuts]
    if runner.world_size > 1 and not runner.loss_is_cross_entropy:
        one_rank = split_unevenly(runner.rows.ragged, per_rank=1, world_size=1)
        pairs.append((runner.least_cut, one_rank))
    for probe, baseline in pairs:
        if finding := _compare_gradients(runner, "unexplained", probe, baseline):
            return finding
    return None


class _MetricMismatch(NamedTuple):
    name: str
    expected: float
    actual: float
    probe: Probe


def check_metrics(runner: ProbeRunner) -> Finding | None:
    """Check that every returned metric is the same in every cut. One finding lists all the metrics that differ."""
    second_call = runner.run_uncached(runner.least_cut)[0].metrics
    mismatches = []
    for name, expected in runner.run(runner.least_cut)[0].metrics.items():
        by_probe = _metric_in_each_cut(runner, name)
        is_repeatable = second_call.get(name) == expected  # a timing is not
        if not is_repeatable or runner.least_cut not in by_probe or _counts_micro_batches(by_probe):
            continue
        for probe, actual in by_probe.items():
            if not runner.is_close(actual, expected):
                mismatches.append(_MetricMismatch(name, expected, actual, probe))
                break
    if not mismatches:
        return None
    distinct_inputs = dict.fromkeys(str(mismatch.probe) for mismatch in mismatches)
    return Finding(
        "metric_merge",
        input=" or ".join(distinct_inputs),
        right=", ".join(f"{mismatch.name} {mismatch.expected:.4g}" for mismatch in mismatches),
        seen=", ".join(f"{mismatch.name} {mismatch.actual:.4g}" for mismatch in mismatches),
    )


def _metric_in_each_cut(runner: ProbeRunner, name: str) -> dict[Probe, float]:
    """Return the metric's value in each cut, except where the ranks disagree, since there it describes only a rank."""
    by_probe = {}
    for probe in runner.cuts_of_one_batch():
        value, *other_values = {result.metrics.get(name) for result in runner.run(probe)}
        if value is not None and not other_values:
            by_probe[probe] = value
    return by_probe


def _counts_micro_batches(by_probe: dict[Probe, float]) -> bool:
    """Return whether the metric is the number of micro-batches, which rightly depends on the cut."""
    counts_all = all(value == len(probe.micro_batches) for probe, value in by_probe.items())
    counts_per_rank = all(value == len(probe.ranks[0]) for probe, value in by_probe.items())
    return counts_all or counts_per_rank


def _small_then_ragged(runner: ProbeRunner) -> list[Probe]:
    return [runner.split(runner.rows.small, per_rank=1), runner.split(runner.rows.ragged, per_rank=2)]


def _only_rank_zero_scores(runner: ProbeRunner, micro_batch: MicroBatch) -> Probe:
    """Give rank 0 `micro_batch`, and every other rank one row with nothing to score."""
    empty = (runner.rows.unscored,)
    idle_ranks = [(empty,)] * (runner.world_size - 1)
    return Probe(ranks=((micro_batch,), *idle_ranks))


def _raised_on_empty_micro_batch(runner: ProbeRunner, error: StepError) -> Finding:
    return Finding("empty_piece", str(runner.last_probe), "a step like any other", str(error))


def _compare(runner: ProbeRunner, fault: str, probe: Probe, baseline: Probe, change: str = "") -> Finding | None:
    """Return a finding if the gradients or losses differ. `change` adds what the probe's own description lacks."""
    if finding := _compare_gradients(runner, fault, probe, baseline, change):
        return finding
    if runner.same_loss(probe, baseline):
        return None
    expected, actual = runner.loss_candidates(baseline)[0], runner.loss_candidates(probe)[0]
    return Finding(fault, f"{probe}{change}", f"loss {expected:.4g}", f"loss {actual:.4g}")


def _compare_gradients(
    runner: ProbeRunner, fault: str, probe: Probe, baseline: Probe, change: str = ""
) -> Finding | None:
    error = runner.gradient_error(probe, baseline)
    if error <= runner.tolerance:
        return None
    seen = f"a gradient that differs by {error:.2g}" if math.isfinite(error) else "a gradient that is not finite"
    return Finding(fault, f"{probe}{change}", f"the gradient of {baseline}", seen)


def _compare_ranks(runner: ProbeRunner, probe: Probe) -> Finding | None:
    for rank, result in enumerate(runner.run(probe)):
        if result.gradient is None or relative_error(result.gradient, runner.gradient(probe)) > runner.tolerance:
            right = "the same finite gradient on every rank"
            return Finding("unexplained", str(probe), right, f"another on rank {rank}")
    return None

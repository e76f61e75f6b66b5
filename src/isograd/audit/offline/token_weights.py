"""Recover the weight that the step gave each token, and name the known scheme that gives those weights."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from isograd.audit.findings import Finding, Report, WeightMap, format_weight
from isograd.audit.offline.probe_runner import ProbeRunner, Weights, relative_error
from isograd.audit.offline.probes import Probe
from isograd.audit.offline.rows import Row, targets_of
from isograd.audit.schemes import CONSTANT_VARIANTS, Scheme, correct_scheme, known_schemes

WeightsByProbe = dict[Probe, Weights]  # smallest probe first


class _Match(NamedTuple):
    """Says that the step's weights are `scale` times those of `scheme`."""

    scheme: Scheme
    scale: float


def check_token_weights(runner: ProbeRunner, declared: str | None, report: Report) -> list[Finding]:
    """Find faults in how the loss is averaged. `declared` is the aggregation that the user says is meant.

    This also fills in the report's `aggregation` and `weights`, or says in `not_applied` why it cannot.
    """
    fits = {probe: runner.fit_weights(probe) for probe in _probes(runner)}
    actual = {probe: weights for probe, weights in fits.items() if weights is not None}
    unfitted = [probe for probe in fits if probe not in actual]
    if unfitted:
        return _explain_unfitted(runner, unfitted, declared, report)

    match = _match_scheme(runner, actual)
    if match is None and runner.loss_is_cross_entropy:
        # A focal loss, say, rescales each token's cross-entropy gradient. Fit again, against the step's own loss.
        runner.loss_is_cross_entropy = False
        return check_token_weights(runner, declared, report)
    if match is None and declared is None and _has_custom_weights(runner, actual):
        report.not_applied["a known aggregation"] = "the step weighs tokens in a way of its own, the same in every cut"
        return []

    faults, detected = _classify(runner, match, actual)
    if detected and not faults:
        report.aggregation = detected
        faults = _faults_against_declared(detected, declared)
        if not faults and _returns_mean_of_sum(runner, actual, detected):
            faults = ["never_divided"]

    intended = declared or _guess_intended(runner, match, detected, faults)
    expected = _expected_weights(runner, intended, match, actual)
    report.weights = [_weight_map(probe, expected[probe], actual[probe]) for probe in actual]
    if faults:
        return [_weight_finding(runner, fault, expected, actual) for fault in faults]
    wrong_loss = _check_returned_loss(runner, actual)
    return [wrong_loss] if wrong_loss else []


def _probes(runner: ProbeRunner) -> list[Probe]:
    """Return inputs that tell all known schemes apart, smallest first."""
    small, fully_labelled = runner.rows.small, runner.rows.fully_labelled
    probes = [
        runner.split(small, per_rank=1),
        runner.split(small, per_rank=2),
        runner.split(small[::-1], per_rank=2),
        runner.split(small * 2, per_rank=1),
    ]
    if runner.batch_kind != "preference":
        probes.append(runner.split(fully_labelled, per_rank=1))
        probes.append(runner.split(fully_labelled[::-1] + small, per_rank=2))
    probes += runner.cuts_of_one_batch()
    return sorted(dict.fromkeys(probes), key=lambda probe: probe.size)


def _explain_unfitted(
    runner: ProbeRunner, unfitted: list[Probe], declared: str | None, report: Report
) -> list[Finding]:
    """Explain why the gradients of the `unfitted` probes are not weighted sums of their tokens' own gradients."""
    all_pack_several_rows = all(len(probe.rows) > len(probe.micro_batches) for probe in unfitted)
    if runner.batch_kind == "packed" and all_pack_several_rows:
        right = "a weighted sum of the sequences' own gradients"
        return [Finding("boundary_leak", str(unfitted[0]), right, "a gradient with something else in it")]
    reason = "the step's gradient is not a weighted sum over single tokens or pairs"
    if declared:
        report.cannot_tell("token weights", f"{reason}. Leave out --aggregation to check only that the cut is harmless")
    else:
        report.not_applied["token weights"] = reason
    return []


def _weights_agree(runner: ProbeRunner, actual: Weights, expected: Weights) -> bool:
    actual_values = np.array(list(actual.values()))
    expected_values = np.array([expected[target] for target in actual])
    return relative_error(actual_values, expected_values) <= max(2e-3, 2 * runner.tolerance)


def _target_weights(runner: ProbeRunner, probe: Probe, scheme: Scheme, scale: float = 1.0) -> Weights:
    """Spread a scheme's row weights over the targets. A row that occurs twice gets both, as its gradient does."""
    weights: Weights = {}
    for row, weight in zip(probe.rows, scheme.weights.tolist(), strict=True):
        for target in targets_of(row, runner.batch_kind):
            weights[target] = weights.get(target, 0.0) + scale * weight
    return weights


def _match_scheme(runner: ProbeRunner, actual: WeightsByProbe) -> _Match | None:
    """Return the simplest known scheme that gives every probe's weights, up to one constant factor."""
    least_cut = actual[runner.least_cut]
    schemes = {probe: known_schemes(probe.counts(runner.batch_kind)) for probe in actual}
    for index, scheme in enumerate(schemes[runner.least_cut]):
        unscaled = _target_weights(runner, runner.least_cut, scheme)
        scale = sum(least_cut.values()) / sum(unscaled[target] for target in least_cut)
        if all(
            _weights_agree(runner, weights, _target_weights(runner, probe, schemes[probe][index], scale))
            for probe, weights in actual.items()
        ):
            return _Match(scheme, scale)
    return None


def _has_custom_weights(runner: ProbeRunner, actual: WeightsByProbe) -> bool:
    """Return whether the weights are uneven, yet the same in every cut. Even ones that match nothing are a miscount."""
    weights = np.array(list(actual[runner.least_cut].values()))
    is_uneven = relative_error(weights, np.full_like(weights, weights.mean())) > 0.01
    return is_uneven and all(runner.same_gradient(probe, runner.least_cut) for probe in runner.cuts_of_one_batch())


def _classify(runner: ProbeRunner, match: _Match | None, actual: WeightsByProbe) -> tuple[list[str], str | None]:
    """Return the faults that the weights show, and the aggregation that they follow, if any."""
    if match is None:
        if any(_loses_a_micro_batch(runner, probe, actual) for probe in runner.cuts_of_one_batch()):
            return ["lost_micro_batch"], None
        return ["unexplained"], None
    if match.scheme.faults:
        return list(match.scheme.faults), None

    # The scheme is a correct one, so only its scale can be wrong.
    aggregation, scale = match.scheme.aggregation, match.scale
    if runner.is_close(scale, 1):
        return [], aggregation
    if runner.world_size > 1 and any(runner.is_close(scale, runner.world_size**power) for power in (-2, -1, 1, 2)):
        return ["world_size_factor"], aggregation
    if aggregation in CONSTANT_VARIANTS:
        return [], CONSTANT_VARIANTS[aggregation]
    if 0 < scale < 1:
        return ["divided_twice"], None
    if scale > 1:
        return ["never_divided"], None
    return ["unexplained"], None


def _loses_a_micro_batch(runner: ProbeRunner, probe: Probe, actual: WeightsByProbe) -> bool:
    """Return whether a whole micro-batch of `probe` has no weight, though its tokens have some in the uncut batch."""
    least_cut = actual[runner.least_cut]
    magnitudes = [abs(weight) for weight in least_cut.values()]
    negligible = 10 * runner.tolerance * max(magnitudes)
    # On several ranks even the least cut batch has several micro-batches, and may itself have lost one.
    if runner.world_size == 1 and min(magnitudes) <= negligible:
        return False
    for micro_batch in probe.micro_batches:
        targets = [target for row in micro_batch for target in targets_of(row, runner.batch_kind)]
        weights = [actual[probe][target] for target in targets if target in least_cut]
        if weights and all(abs(weight) <= negligible for weight in weights):
            return True
    return False


def _faults_against_declared(detected: str, declared: str | None) -> list[str]:
    # A constant divisor is seen only against the float64 reference. Otherwise it is part of the step's own loss.
    if declared is None or declared in (detected, CONSTANT_VARIANTS.get(detected)):
        return []
    if "mean" in declared and detected not in ("token_mean", "seq_mean_token_mean"):
        return ["never_divided"]
    if declared == "token_mean" and detected == "seq_mean_token_mean":
        return ["mean_of_means"]
    return ["unexplained"]


def _guess_intended(runner: ProbeRunner, match: _Match | None, detected: str | None, faults: list[str]) -> str:
    """Choose the aggregation whose weights a finding shows as right, when the user has declared none."""
    is_undivided_sum = detected in ("token_sum", "token_const", "pair_sum") and faults == ["never_divided"]
    if match is None or is_undivided_sum:
        return "pair_mean" if runner.batch_kind == "preference" else "token_mean"
    return detected or match.scheme.aggregation


def _expected_weights(
    runner: ProbeRunner, aggregation: str, match: _Match | None, probes: Iterable[Probe]
) -> WeightsByProbe:
    scale = 1.0
    if match and aggregation in CONSTANT_VARIANTS.values():
        scale = match.scale  # any constant is right, so take the step's
    expected = {}
    for probe in probes:
        scheme = correct_scheme(known_schemes(probe.counts(runner.batch_kind)), aggregation)
        expected[probe] = _target_weights(runner, probe, scheme, scale)
    return expected


def _weighted_losses(runner: ProbeRunner, weights: Weights) -> list[float]:
    """Return each target's loss times its weight. Their sum is the loss that the step differentiated."""
    return [weight * runner.target_loss_and_gradient(target)[0] for target, weight in weights.items()]


def _check_returned_loss(runner: ProbeRunner, actual: WeightsByProbe) -> Finding | None:
    """Check that the loss that the step returns is the one that it differentiated."""
    for probe, weights in actual.items():
        terms = _weighted_losses(runner, weights)
        differentiated = sum(terms)
        returned = runner.loss_candidates(probe)
        every_weight_is_known = len(weights) == len(probe.targets(runner.batch_kind))
        if not (returned and every_weight_is_known and math.isfinite(differentiated)):
            continue
        # Terms of either sign may cancel, so rounding scales with their sizes, not with their sum.
        allowed_error = 10 * runner.tolerance * sum(map(abs, terms)) + 1e-6
        if not any(abs(loss - differentiated) <= allowed_error for loss in returned):
            right = f"loss {differentiated:.4g}, whose gradient this is"
            return Finding("metric_merge", str(probe), right, f"loss {returned[0]:.4g}")
    return None


def _returns_mean_of_sum(runner: ProbeRunner, actual: WeightsByProbe, detected: str) -> bool:
    """Return whether the step differentiates a sum but returns a mean, which does not double when the batch does."""
    if "mean" in detected or _check_returned_loss(runner, actual) is None:
        return False
    differentiated = sum(_weighted_losses(runner, actual[runner.least_cut]))
    doubled_losses = runner.loss_candidates(runner.split(runner.rows.ragged * 2, per_rank=1))
    single_losses = runner.loss_candidates(runner.least_cut)
    pairs = zip(doubled_losses, single_losses, strict=False)
    stays_level = all(abs(doubled) < 1.5 * abs(single) for doubled, single in pairs)
    return stays_level and differentiated != 0


def _weight_finding(runner: ProbeRunner, fault: str, expected: WeightsByProbe, actual: WeightsByProbe) -> Finding:
    """Show the fault on the smallest probe whose weights are wrong."""
    wrong = [probe for probe in actual if not _weights_agree(runner, actual[probe], expected[probe])]
    candidates = wrong or list(actual)
    if fault == "count_before_shift":
        candidates = [probe for probe in candidates if probe.rows[0].fully_labelled] or candidates
    probe = candidates[0]
    right = _format_weights(expected[probe].values())
    seen = _format_weights(actual[probe].get(target, 0) for target in expected[probe])
    return Finding(fault, str(probe), right, seen)


def _format_weights(weights: Iterable[float]) -> str:
    return "weights " + " ".join(map(format_weight, weights))


def _weight_map(probe: Probe, expected: Weights, actual: Weights) -> WeightMap:
    """List each row's right and seen weights. A row that occurs twice is listed only where it first occurs."""
    locations: dict[Row, str] = {}
    for rank, rank_batch in enumerate(probe.ranks):
        prefix = f"rank {rank}, " if len(probe.ranks) > 1 else ""
        for number, micro_batch in enumerate(rank_batch, start=1):
            for row in micro_batch:
                locations.setdefault(row, f"{prefix}micro-batch {number}")
    entries = []
    for row, location in locations.items():
        targets = [target for target in expected if target.row == row]
        right = [expected[target] for target in targets]
        seen = [actual.get(target, 0.0) for target in targets]
        entries.append((location, right, seen))
    return WeightMap(str(probe), entries)

"""Run the checks in order. A check is skipped if a fault that is already known would only show in it again."""

from collections.abc import Callable, Collection
from contextlib import closing
from typing import Any

import torch

import isograd.audit.offline.checks as checks
from isograd.audit.findings import Finding, Report
from isograd.audit.offline.probe_runner import ProbeRunner
from isograd.audit.offline.step_call import StepFunction, StepSpec
from isograd.audit.offline.token_weights import check_token_weights
from isograd.audit.offline.workers import HangError, StepError
from isograd.audit.report import as_text
from isograd.config.options.audit import AuditOptions
from isograd.config.resolve import resolve
from isograd.core.errors import InputError, require

Check = Callable[[ProbeRunner], Finding | None]
_DEFAULT_TIMEOUT = 10.0  # seconds for one call of the step

# With any other fault, moving a row to a micro-batch of its own may change the result for that reason alone.
_CUT_INDEPENDENT_FAULTS = {"count_before_shift", "world_size_factor", "dead_kl", "nan_under_mask", "clipped_too_early"}


def audit(step: StepFunction, *, model: Callable[[], Any] | None = None, **options: Any) -> Report:
    """Find out whether a step function's gradient depends on how its batch is cut, and return a `Report`.

    Args:
        step: `step(model, micro_batches)`, which leaves the batch's gradient in `.grad`. See docs/audit.md.
        model: a function that builds a small model of your own, to use in place of the audit's.
        options: the options of `isograd audit`: `batches`, `ranks`, `aggregation`, `family` and `timeout`.

    Raises:
        InputError: if an option is wrong, or the step raises or leaves no gradient.
    """
    settings = resolve(AuditOptions, "audit", options)
    # An adapter's step has these two attributes: see `as_adapter`.
    required_kind = getattr(step, "batches", None)
    is_external_package = hasattr(step, "one_process")

    batch_kind = settings.batches or required_kind or "padded"
    require(required_kind in (None, batch_kind), f"this adapter does not take {batch_kind} batches")
    require(settings.ranks == 1 or not is_external_package, "this adapter runs in one process: leave --ranks out")
    if batch_kind == "preference":
        applies = settings.aggregation in (None, "pair_mean", "token_mean")
    else:
        applies = settings.aggregation != "pair_mean"
    require(applies, f"aggregation {settings.aggregation} does not apply to {batch_kind} batches")

    require(model is None or "family" not in options, "give model or family, not both")
    is_factory = model is None or (callable(model) and not isinstance(model, torch.nn.Module))
    require(is_factory, "model must be a function that builds the model, such as lambda: MyModel()")

    report = Report()
    spec = StepSpec(step, batch_kind, model or settings.family)
    with closing(ProbeRunner(spec, settings.ranks, settings.timeout or _DEFAULT_TIMEOUT)) as runner:
        try:
            _Diagnosis(runner, report, settings.aggregation, is_external_package).run()
        except HangError as error:
            report.findings.append(Finding("hang", str(runner.last_probe), "every rank returns", str(error)))
            report.not_applied["any probe not listed"] = "the step hung"
        except StepError as error:
            message = f"the step raised on the {batch_kind} micro-batches {runner.last_probe}: {error}"
            raise InputError(message) from None
    return report


def assert_clean(step: StepFunction, **options: Any) -> None:
    """Audit a step function in a test, and raise AssertionError with the report unless it is clean."""
    __tracebackhide__ = True  # pytest then points at the caller's line
    report = audit(step, **options)
    if report.findings:
        raise AssertionError(f"the step depends on the cut\n{as_text(report)}")
    if report.open_questions:
        raise AssertionError(f"the audit is inconclusive\n{as_text(report)}")


def _skip_if(condition: bool, reason: str) -> str | None:
    return reason if condition else None


class _Diagnosis:
    """Takes one audit through the checks, and fills in `report`."""

    def __init__(self, runner: ProbeRunner, report: Report, declared: str | None, is_external_package: bool) -> None:
        self._runner = runner
        self._report = report
        self._declared = declared
        self._skip_external_package = _skip_if(is_external_package, "the package computes these inputs itself")
        self._skip_pairs = _skip_if(runner.batch_kind == "preference", "every pair is scored")

    def run(self) -> None:
        runner, report = self._runner, self._report
        first_result = runner.run(runner.least_cut)[0]  # a step that cannot run fails here, before any check is listed
        self._check("one cut twice", checks.check_determinism)
        if report.findings:
            report.not_applied["all other probes"] = "they need a deterministic step"
            return
        runner.calibrate()
        if first_result.used_16_bits:
            report.precision = runner.tolerance
            reason = "16 bits hide them, and a small term of the loss with them: audit the step in float32"
            report.not_applied[f"differences below {runner.tolerance:g}"] = reason
        report.cut_difference = runner.gradient_error(runner.most_cut, runner.least_cut)

        self._check_masking()
        self._check_token_weights()
        skip_wrong_gradient = self._fix_first(set(report.faults) - {"metric_merge"})
        self._check("any difference between cuts", checks.check_any_difference, skip_wrong_gradient)
        self._check_policy_inputs()
        skip_own_gradient = _skip_if(not runner.grad_scale_works, "the step writes .grad itself")
        self._check("clipping that binds", checks.check_clipping, skip_own_gradient)
        self._check(
            "an empty micro-batch",
            checks.check_empty_micro_batch,
            self._skip_pairs,
            self._fix_first(set(report.faults) - _CUT_INDEPENDENT_FAULTS),
        )
        self._check(
            "returned metrics",
            checks.check_metrics,
            skip_wrong_gradient,
            self._fix_first({"unexplained", "clipped_too_early"}),
            _skip_if(not runner.run(runner.least_cut)[0].metrics, "the step returns none"),
        )
        skip_one_rank = _skip_if(runner.world_size == 1, "needs --ranks")
        self._check("a rank with nothing to score", checks.check_idle_rank, skip_one_rank, self._skip_pairs)

    def _check_masking(self) -> None:
        runner, report = self._runner, self._report
        skip_packed = _skip_if(runner.batch_kind == "packed", "packed rows have none")
        self._check("more padding", checks.check_padding, skip_packed)
        self._check(
            "more unscored tokens",
            checks.check_unscored_tokens,
            self._needs_batches("padded", "policy"),
            _skip_if(runner.family == "mixtral", "the router loss rightly covers every token"),
            self._fix_first(report.faults),
        )
        self._check(
            "other values under the mask",
            checks.check_masked_values,
            self._needs_batches("policy"),
            self._skip_external_package,
            self._fix_first(report.faults),
        )

    def _check_token_weights(self) -> None:
        runner, report = self._runner, self._report
        if not report.findings:
            runner.detect_cross_entropy()
        name = "uneven cuts, swapped order, a repeated batch"
        if runner.batch_kind != "preference":
            name += ", fully labelled rows"
        if self._record_check(name, self._fix_first(report.faults)):
            report.findings += check_token_weights(runner, self._declared, report)

        # These two checks make no call of their own. They tell the reader what the check above covered.
        own_loss = "the weights were read against the step's own loss, token by token"
        self._record_check("a float64 reference", _skip_if(not runner.loss_is_cross_entropy, own_loss))
        self._record_check("packed rows", self._needs_batches("packed"))

    def _check_policy_inputs(self) -> None:
        runner = self._runner
        self._check(
            "poison under the mask",
            checks.check_non_finite_masked_values,
            self._needs_batches("policy"),
            self._skip_external_package,
            self._fix_first({"unmasked_term"}),
        )
        self._check(
            "changed reference log-probabilities",
            checks.check_reference_gradient,
            self._needs_batches("policy", "preference"),
            _skip_if(not runner.loss_candidates(runner.least_cut), "the step returns no loss"),
        )

    def _check(self, name: str, check: Check, *skip_reasons: str | None) -> None:
        """Run `check` unless there is a reason to skip it, and keep its finding if the fault is new."""
        if not self._record_check(name, *skip_reasons):
            return
        finding = check(self._runner)
        if finding and finding.fault not in self._report.faults:
            self._report.findings.append(finding)

    def _record_check(self, name: str, *skip_reasons: str | None) -> bool:
        """List a check as run, or as skipped for the first reason that is not None. Return whether to run it."""
        for reason in skip_reasons:
            if reason is not None:
                self._report.not_applied[name] = reason
                return False
        self._report.probes.append(name)
        return True

    def _fix_first(self, faults: Collection[str]) -> str | None:
        """Return a reason to skip a check if any of `faults` has been found."""
        found = [fault for fault in self._report.faults if fault in faults]
        return _skip_if(bool(found), f"fix {' and '.join(found)} first, which would show here too")

    def _needs_batches(self, *kinds: str) -> str | None:
        """Return a reason to skip a check if the step takes none of these kinds of batch."""
        return _skip_if(self._runner.batch_kind not in kinds, f"needs --batches {' or '.join(kinds)}")

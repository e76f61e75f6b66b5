"""Find out which of the known schemes, right or wrong, gave a recorded step's sequences their weights."""

import math
from itertools import groupby

import numpy as np

from isograd.audit.findings import Report, WeightMap
from isograd.audit.live.step import WEIGHT_TOLERANCE, RecordedStep, assign_advantages, shortened
from isograd.audit.schemes import Scheme, correct_scheme, live_schemes

WEIGHTS, _SCALE, _OTHER_TERMS = "each token's weight", "the gradient's scale", "terms beside the tokens' own"
_MAX_SCATTER = {False: 2e-3, True: 0.05}  # of the weights within a sequence, by whether the step ran in 16 bits
_MAX_SMOOTHING = 0.25  # the most label smoothing that a script is expected to use
_UNEVEN = "Audit a step of at least two micro-batches, each with at least two sequences, all of different lengths"
_UNEVEN_ROWS = "Audit a step whose micro-batches, and any ranks, have different numbers of sequences"


def _check_other_terms(step: RecordedStep, report: Report) -> None:
    """Compare the differentiated loss with the tokens' own, to notice terms that bypass the head, like a router's."""
    for (rank, backward), batches in groupby(step.micro_batches, lambda batch: (batch.rank, batch.backward)):
        call, losses = step.records[rank]["backwards"][backward], [batch.loss for batch in batches]
        if call["loss"] is None or None in losses:
            report.not_applied[_OTHER_TERMS] = "some targets are unknown without logits"
            continue
        whole, explained = call["loss"] / call["loss_scale"], sum(filter(None, losses))
        if not math.isclose(whole, explained, rel_tol=step.tolerance, abs_tol=1e-7):
            report.cannot_tell(
                _OTHER_TERMS,
                f"a loss of {whole:.6g} was differentiated, and its tokens' cross-entropy makes {explained:.6g} of "
                "that. Switch the other terms off, such as a router's loss, or audit a step function",
            )
            return


class AggregationCheck:
    """Matches the sequences' weights against the schemes: `_raw` in the backward pass, and `_seen` at the optimiser."""

    def __init__(self, step: RecordedStep, declared: str | None, report: Report) -> None:
        self._step, self._declared, self.report = step, declared, report
        self._is_policy = assign_advantages(step)
        self._is_known = np.array([row.signal > 0 for row in step.rows])  # the others have no gradient to read
        self._raw = np.array([row.weight for row in step.rows])
        self._seen = self._raw * [step.factor(batch) for batch in step.micro_batches for _ in batch.rows]
        self._schemes = live_schemes(step.counts(), self._is_policy)

    def judge(self) -> None:
        """Judge by the schemes that give exactly these weights or, failing that, by those that do at some scale."""
        step = self._step
        self._show(None)
        if not self._set_tolerances():
            return
        self.report.probes.append(WEIGHTS)
        if self._is_policy:
            self.report.not_applied[_OTHER_TERMS] = "a policy loss's value does not show them"
        else:
            _check_other_terms(step, self.report)

        lacks_counts = any(row.advantage == 0 and not row.scored for row in step.rows)
        has_known_scale = step.factors is not None and not lacks_counts
        fitting = [scheme for scheme in self._schemes if has_known_scale and self._fits(scheme, self._seen)]
        correct = [scheme for scheme in fitting if not scheme.faults]
        total = self._seen @ [row.scored for row in step.rows]
        if step.without_backward and not correct and 0 < total < 1 - step.tolerance:
            seen = f"{step.without_backward} forward passes with no backward pass, and weights that sum to less than 1"
            step.add_finding(self.report, "lost_micro_batch", "a backward pass for every micro-batch", seen)
        elif correct:
            self._judge_correct(correct, [scheme for scheme in fitting if len(scheme.faults) == 1])
        elif self._may_be_smoothed():
            self.report.cannot_tell(_SCALE, "label smoothing would shrink the weights like this. Switch it off")
        elif fitting:  # the schemes with the fewest faults come first
            self._judge_faulty([scheme for scheme in fitting if len(scheme.faults) == len(fitting[0].faults)])
        else:
            self._judge_by_shape(lacks_counts)

    def _set_tolerances(self) -> bool:
        """Set each sequence's tolerance from the scatter of its tokens' weights. Return False if they share none."""
        rows = [row for row in self._step.rows if row.signal]
        if not rows or min(row.weight for row in rows) <= 0:
            self.report.cannot_tell(
                WEIGHTS,
                "the sequences' weights differ in sign, as in DPO or RL, and no variable holds the factors that would "
                "explain that. Keep one for each sequence in a tensor named advantages, or audit a step function",
            )
            return False
        errors = np.concatenate([row.sizes * (row.weights / row.advantage / row.weight - 1) for row in rows])
        scatter = float(np.linalg.norm(errors))
        if scatter > _MAX_SCATTER[self._step.is_low_precision] * math.sqrt(sum(row.signal for row in rows)):
            self.report.cannot_tell(
                WEIGHTS,
                "the weights differ within a sequence, as with advantages or corrections for each token, or a focal "
                "loss. Switch that off, or audit a step function",
            )
            return False
        degrees_of_freedom = max(len(errors) - len(rows), 1)
        noise = 4 * scatter / math.sqrt(degrees_of_freedom)  # four standard deviations
        rounding = self._step.tolerance + (self._step.factors.error if self._step.factors else 0)
        self._tolerances = rounding + noise / np.sqrt([row.signal for row in rows])
        return True

    def _fits(self, scheme: Scheme, weights: np.ndarray, at_any_scale: bool = False) -> bool:
        """Return whether `weights` are the scheme's, within each sequence's tolerance."""
        ratios = weights[self._is_known] / scheme.weights[self._is_known]
        if at_any_scale:
            ratios = ratios / np.average(ratios, weights=self._tolerances**-2)
        return bool((np.abs(ratios - 1) <= self._tolerances).all())

    def _may_be_smoothed(self) -> bool:
        """Return whether label smoothing may explain the scale. On an untrained model, only the loss reveals it."""
        scales = [self._scale(scheme) for scheme in self._fitting_at_any_scale() if not scheme.faults]
        is_shrunk = any(1 - _MAX_SMOOTHING < scale < 1 for scale in scales)
        return is_shrunk and _OTHER_TERMS in self.report.open_questions

    def _fitting_at_any_scale(self) -> list[Scheme]:
        return [scheme for scheme in self._schemes if self._fits(scheme, self._seen, at_any_scale=True)]

    def _judge_correct(self, correct: list[Scheme], faulty: list[Scheme]) -> None:
        """Name the aggregation, and raise an open question for each of the `faulty` schemes that fit as well."""
        names = list(dict.fromkeys(scheme.aggregation for scheme in correct))
        if len(names) > 1 and "seq_mean_token_const" in names and self._declared != "seq_mean_token_const":
            names.remove("seq_mean_token_const")  # among so many constants, one may fit by chance
        declared = "token_sum" if self._declared == "token_const" else self._declared
        if declared and declared not in names:
            return self._judge_against_declared(faulty)
        best = next(scheme for scheme in correct if scheme.aggregation == (declared or names[0]))
        self._show(best)
        if declared or len(names) == 1:
            self.report.aggregation = best.aggregation
        else:
            reason = f"on this batch {' and '.join(names)} give the same weights"
            self.report.cannot_tell("the aggregation", f"{reason}. {_UNEVEN}")

        for scheme in faulty:
            (fault,) = scheme.faults
            if declared and scheme.aggregation != declared:
                continue
            if not np.allclose(scheme.weights[self._is_known], best.weights[self._is_known], rtol=1e-9, atol=0):
                advice = "in float32" if self._step.is_low_precision else "shorter sequences, of more different lengths"
                self.report.cannot_tell(fault, f"it would change the weights by less than rounding. Audit {advice}")
            elif fault == "count_before_shift":
                self.report.not_applied.setdefault(fault, "no first token has a label, so it would change nothing")
            else:
                advice = _UNEVEN_ROWS if best.aggregation.startswith("seq_mean") else _UNEVEN
                reason = "on this batch it would give the same weights, so it is harmless if all batches are like this"
                self.report.cannot_tell(fault, f"{reason}. {advice}")

    def _judge_faulty(self, simplest: list[Scheme]) -> None:
        """Report the faults of all the simplest schemes. A factor of 2 may come from two ranks or two micro-batches."""
        simplest = [scheme for scheme in simplest if scheme.aggregation == self._declared] or simplest
        faults = list(dict.fromkeys(fault for scheme in simplest for fault in scheme.faults))
        right = correct_scheme(self._schemes, self._declared or simplest[0].aggregation)
        seen = self._text(self._seen)
        if len(faults) > len(simplest[0].faults):
            seen += f". Any of {', '.join(faults)} explains that here: other numbers of micro-batches would tell which"
        for fault in faults:
            self._step.add_finding(self.report, fault, self._text(right.weights), seen)
        self._show(right)

    def _judge_against_declared(self, faulty: list[Scheme]) -> None:
        """Judge weights that follow another aggregation than the declared one, or follow that at another scale."""
        assert self._declared is not None
        right = correct_scheme(self._schemes, self._declared)
        if any(scheme.aggregation == self._declared for scheme in faulty):
            return self._judge_faulty(faulty)
        has_shape, scale = self._fits(right, self._seen, at_any_scale=True), self._scale(right)
        if has_shape and "const" in self._declared:
            self.report.aggregation = self._declared
            return self._show(right._replace(weights=scale * right.weights))
        fault, sequence_mean = "unexplained", correct_scheme(self._schemes, "seq_mean_token_mean")
        if has_shape:
            fault = "divided_twice" if scale < 1 else "never_divided"
        elif self._declared == "token_mean" and self._fits(sequence_mean, self._seen):
            fault = "mean_of_means"
        self._judge_faulty([right._replace(faults=(fault,))])

    def _judge_by_shape(self, lacks_counts: bool) -> None:
        """Judge weights that no scheme gives exactly, since their scale is unknown, deliberate, or oddly wrong."""
        shaped = self._fitting_at_any_scale()
        correct = next((scheme for scheme in shaped if not scheme.faults), None)
        if correct is None:
            if means := [scheme for scheme in shaped if scheme.faults == ("mean_of_means",)]:
                return self._judge_faulty(means)
            if self._depends_on_micro_batch():
                return self._judge_faulty([Scheme("token_mean", ("unexplained",), self._seen)])
            if self._declared:
                return self._judge_against_declared([])
            reason = "the sequences are weighted in a way of the script's own. Give them equal weights, or say which"
            return self.report.cannot_tell("the aggregation", f"{reason} is meant with --aggregation")

        self._show(correct)
        if lacks_counts:
            reason = "some advantages are 0, and no variable named completion_mask or mask counts their tokens"
        elif self._step.factors is None:
            reason = "it depends on what happens after backward, which could not be checked"
        elif self._seems_clipped():
            reason = f"its norm is {self._step.factors.norm:.2g}, so it seems to be clipped by hand. Lift that limit"
        elif self._declared:
            return self._judge_against_declared([])
        elif self._judge_late_change():
            return
        else:
            reason = (
                f"the weights are {self._scale(correct):.4g} times those of {correct.aggregation}. One step cannot "
                "show whether that is a constant of the script's own. Say what is meant with --aggregation"
            )
        self.report.cannot_tell(_SCALE, reason)

    def _judge_late_change(self) -> bool:
        """Report a fault, and return True, if the backward passes had a right mean that was then multiplied."""
        weights = self._raw / len(self._step.records)
        for scheme in self._schemes:
            if not scheme.faults and scheme.aggregation.endswith("mean") and self._fits(scheme, weights):
                fault = "divided_twice" if self._scale(scheme) < 1 else "never_divided"
                self._judge_faulty([scheme._replace(faults=(fault,))])
                return True
        return False

    def _seems_clipped(self) -> bool:
        """Return whether the gradient shrank after backward, to a norm that is a round number."""
        step = self._step
        assert step.factors is not None
        has_shrunk = max(step.factors.by_call.values()) * len(step.records) < 1 - WEIGHT_TOLERANCE[step.is_half]
        return has_shrunk and _is_round(step.factors.norm, step.records[0]["has_half_gradients"])

    def _depends_on_micro_batch(self) -> bool:
        """Return whether sequences of different lengths share a weight within each micro-batch, but not across them."""
        places = self._step.counts().micro_batch
        sums, counts = np.bincount(places, self._seen * self._is_known), np.bincount(places, self._is_known)
        by_micro_batch = Scheme("token_mean", (), (sums / np.maximum(counts, 1))[places])
        lengths = [{row.scored for row in batch.rows if row.signal} for batch in self._step.micro_batches]
        return any(len(distinct) > 1 for distinct in lengths) and self._fits(by_micro_batch, self._seen)

    def _scale(self, scheme: Scheme) -> float:
        """Return the typical ratio of the weights seen to the scheme's."""
        return float(np.median(self._seen[self._is_known] / scheme.weights[self._is_known]))

    def _text(self, weights: np.ndarray) -> str:
        return "by sequence, weights " + shortened([f"{weight:.4g}" for weight in weights[self._is_known]])

    def _show(self, right: Scheme | None) -> None:
        """Put each token's weight, without its advantage, into the report, beside its weight under `right`."""
        step = self._step
        rows: list[tuple[str, list[float], list[float]]] = []
        for batch in step.micro_batches:
            for row in batch.rows:
                by_token = np.where(row.sizes > 0, row.weights / (row.advantage or 1), row.weight)
                expected = [] if right is None else [float(right.weights[len(rows)])] * len(by_token)
                rows.append((step.place(batch), expected, (by_token * step.factor(batch)).tolist()))
        self.report.weights = [WeightMap(self._step.as_input(), rows)]


def _is_round(number: float, is_half: bool) -> bool:
    """Return whether a person may have typed the number. With more digits it must be closer, to rule out chance."""
    if number <= 0:
        return False
    mantissa = number / 10 ** math.floor(math.log10(number))
    is_multiple_of_half = math.isclose(mantissa, round(2 * mantissa) / 2, rel_tol=WEIGHT_TOLERANCE[is_half])
    has_two_digits = math.isclose(mantissa, round(mantissa, 1), rel_tol=1e-5)
    return is_multiple_of_half or has_two_digits

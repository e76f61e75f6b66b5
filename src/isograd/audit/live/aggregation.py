"""Which of the known schemes, right or wrong, gave a step's sequences their weights."""

import math
from itertools import groupby

import numpy as np

from isograd.audit.findings import Report, WeightMap
from isograd.audit.live.step import OF_A_WEIGHT, RecordedStep, shortened, take_out_advantages
from isograd.audit.schemes import Scheme, correct_scheme, live_schemes

WEIGHTS, _SCALE, _OTHER_TERMS = "each token's weight", "the gradient's scale", "terms beside the tokens' own"
_SCATTER = {False: 2e-3, True: 0.05}  # of the weights within a sequence: in float32, and in 16 bits
_MOST_SMOOTHING = 0.25
_UNEVEN = "Audit a step of at least two micro-batches, each with at least two sequences, all of different lengths"
_UNEVEN_ROWS = "Audit a step whose micro-batches, and any ranks, have different numbers of sequences"


def check_aggregation(step: RecordedStep, declared: str | None, report: Report) -> None:
    """Add to `report`. `declared` is the aggregation that the user says is meant."""
    _Matching(step, declared, report).judge()


def _check_other_terms(step: RecordedStep, report: Report) -> None:
    """A router's loss, say, never passes through the head. But it is part of the number that is differentiated."""
    for (rank, backward), own in groupby(step.micro_batches, lambda one: (one.rank, one.backward)):
        call, losses = step.records[rank]["backwards"][backward], [one.loss for one in own]
        if call["loss"] is None or None in losses:
            report.not_applied[_OTHER_TERMS] = "some targets are unknown without logits"
            continue
        whole, explained = call["loss"] / call["loss_scale"], sum(filter(None, losses))
        if not math.isclose(whole, explained, rel_tol=step.rounding, abs_tol=1e-7):
            report.cannot_tell(
                _OTHER_TERMS,
                f"a loss of {whole:.6g} was differentiated, and its tokens' cross-entropy makes {explained:.6g} of "
                "that. Switch the other terms off, such as a router's loss, or audit a step function",
            )
            return


class _Matching:
    """Its arrays have one number for each sequence: `_raw` from the backward pass, `_seen` at the optimiser."""

    def __init__(self, step: RecordedStep, declared: str | None, report: Report) -> None:
        self._step, self._declared, self.report = step, declared, report
        self._is_policy = take_out_advantages(step)
        self._is_known = np.array([row.certainty > 0 for row in step.rows])
        self._raw = np.array([row.weight for row in step.rows])
        self._seen = self._raw * [self._step.factor(one) for one in step.micro_batches for _ in one.rows]
        self._schemes = live_schemes(step.counts(), self._is_policy)

    def judge(self) -> None:
        """By the schemes that give these very weights. Failing that, by those that give them at some scale."""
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
        fitting = (
            [] if lacks_counts or not self._step.factors else [x for x in self._schemes if self._fits(x, self._seen)]
        )
        correct = [scheme for scheme in fitting if not scheme.faults]
        total = self._seen @ [row.scored for row in step.rows]
        if step.without_backward and not correct and 0 < total < 1 - step.rounding:
            seen = (
                f"{step.without_backward} forward passes with no backward pass, and weights that add up to less than 1"
            )
            self._step.accuse(self.report, "lost_micro_batch", "a backward pass for every micro-batch", seen)
        elif correct:
            self._judge_correct(correct, [scheme for scheme in fitting if len(scheme.faults) == 1])
        elif self._may_be_smoothed():
            self.report.cannot_tell(_SCALE, "label smoothing would shrink the weights like this. Switch it off")
        elif fitting:
            self._judge_faulty([scheme for scheme in fitting if len(scheme.faults) == len(fitting[0].faults)])
        else:
            self._judge_by_shape(lacks_counts)

    def _set_tolerances(self) -> bool:
        """For each sequence's weight, from how much its tokens' weights scatter. False if it has no one weight."""
        rows = [row for row in self._step.rows if row.certainty]
        if not rows or min(row.weight for row in rows) <= 0:
            self.report.cannot_tell(
                WEIGHTS,
                "the sequences' weights differ in sign, as in DPO or RL, and no variable holds the factors that would "
                "explain that. Keep one for each sequence in a tensor named advantages, or audit a step function",
            )
            return False
        errors = np.concatenate([row.sizes * (row.weights / row.advantage / row.weight - 1) for row in rows])
        if np.linalg.norm(errors) > _SCATTER[self._step.is_rough] * math.sqrt(sum(row.certainty for row in rows)):
            self.report.cannot_tell(
                WEIGHTS,
                "the weights differ within a sequence, as with advantages or corrections for each token, or a focal "
                "loss. Switch that off, or audit a step function",
            )
            return False
        noise = 4 * float(np.linalg.norm(errors)) / math.sqrt(max(len(errors) - len(rows), 1))
        rounding = self._step.rounding + (self._step.factors.error if self._step.factors else 0)
        self._tolerances = rounding + noise / np.sqrt([row.certainty for row in rows])
        return True

    def _fits(self, scheme: Scheme, weights: np.ndarray, at_any_scale: bool = False) -> bool:
        ratios = weights[self._is_known] / scheme.weights[self._is_known]
        if at_any_scale:
            ratios = ratios / np.average(ratios, weights=self._tolerances**-2)
        return bool((np.abs(ratios - 1) <= self._tolerances).all())

    def _may_be_smoothed(self) -> bool:
        """On an untrained model, label smoothing looks like a constant factor. Only the loss's value gives it away."""
        shaped = (x for x in self._schemes if not x.faults and self._fits(x, self._seen, at_any_scale=True))
        is_shrunk = any(1 - _MOST_SMOOTHING < self._scale(scheme, self._seen) < 1 for scheme in shaped)
        return is_shrunk and _OTHER_TERMS in self.report.open_questions

    def _judge_correct(self, correct: list[Scheme], faulty: list[Scheme]) -> None:
        names = list(dict.fromkeys(scheme.aggregation for scheme in correct))
        if names[1:] and "seq_mean_token_const" in names and self._declared != "seq_mean_token_const":
            names.remove("seq_mean_token_const")  # among so many constants, one may fit by chance
        declared = "token_sum" if self._declared == "token_const" else self._declared
        if declared and declared not in names:
            return self._judge_against_declared(faulty)
        best = next(scheme for scheme in correct if scheme.aggregation == (declared or names[0]))
        self._show(best)
        if declared or len(names) == 1:
            self.report.aggregation = best.aggregation
        else:
            self.report.cannot_tell("the aggregation", f"on this batch {' and '.join(names)} are alike. {_UNEVEN}")

        for scheme in faulty:
            (fault,) = scheme.faults
            if declared and scheme.aggregation != declared:
                continue
            if not np.allclose(scheme.weights[self._is_known], best.weights[self._is_known], rtol=1e-9, atol=0):
                advice = "in float32" if self._step.is_rough else "shorter sequences, of more different lengths"
                self.report.cannot_tell(fault, f"it would change the weights by less than rounding. Audit {advice}")
            elif fault == "count_before_shift":
                self.report.not_applied.setdefault(fault, "no first token has a label, so it would change nothing")
            else:
                advice = _UNEVEN_ROWS if best.aggregation.startswith("seq_mean") else _UNEVEN
                reason = "on this batch it would give the same weights, so it is harmless if all batches are like this"
                self.report.cannot_tell(fault, f"{reason}. {advice}")

    def _judge_faulty(self, simplest: list[Scheme]) -> None:
        """Several may be as simple: with two ranks and two micro-batches on each, either may have been divided by."""
        simplest = [scheme for scheme in simplest if scheme.aggregation == self._declared] or simplest
        faults = list(dict.fromkeys(fault for scheme in simplest for fault in scheme.faults))
        right = self._right(self._declared or simplest[0].aggregation)
        seen = self._text(self._seen)
        if len(faults) > len(simplest[0].faults):
            seen += f". Any of {', '.join(faults)} explains that here: other numbers of micro-batches would tell which"
        for fault in faults:
            self._step.accuse(self.report, fault, self._text(right.weights), seen)
        self._show(right)

    def _judge_against_declared(self, faulty: list[Scheme]) -> None:
        """The weights are those of another aggregation, or have the declared one's shape at another scale."""
        assert self._declared is not None
        right = self._right(self._declared)
        if own := [scheme for scheme in faulty if scheme.aggregation == self._declared]:
            return self._judge_faulty(own)
        has_shape, scale = self._fits(right, self._seen, at_any_scale=True), self._scale(right, self._seen)
        if has_shape and "const" in self._declared:
            self.report.aggregation = self._declared
            return self._show(right._replace(weights=scale * right.weights))
        fault = "unexplained"
        if has_shape:
            fault = "divided_twice" if scale < 1 else "never_divided"
        elif self._declared == "token_mean" and self._fits(self._right("seq_mean_token_mean"), self._seen):
            fault = "mean_of_means"
        self._judge_faulty([right._replace(faults=(fault,))])

    def _judge_by_shape(self, lacks_counts: bool) -> None:
        """No scheme has these very weights. So the scale is unknown, the script's own, or wrong in a rare way."""
        shaped = [scheme for scheme in self._schemes if self._fits(scheme, self._seen, at_any_scale=True)]
        correct = next((scheme for scheme in shaped if not scheme.faults), None)
        if correct is None:
            if means := [scheme for scheme in shaped if scheme.faults == ("mean_of_means",)]:
                return self._judge_faulty(means)
            if self._depends_on_micro_batch():
                return self._judge_faulty([self._right("token_mean")._replace(faults=("unexplained",))])
            if self._declared:
                return self._judge_against_declared([])
            reason = "the sequences are weighted in a way of the script's own. Give them equal weights, or say which"
            return self.report.cannot_tell("the aggregation", f"{reason} is meant with --aggregation")

        self._show(correct)
        if lacks_counts:
            reason = (
                "some advantages are 0, and no variable named completion_mask or mask counts those sequences' tokens"
            )
        elif self._step.factors is None:
            reason = "it is set after backward"
        elif self._seems_clipped():
            reason = (
                f"its norm is {self._step.factors.norm:.2g}, so it seems clipped by other means than torch's. Lift that"
            )
        elif self._declared:
            return self._judge_against_declared([])
        elif not self._judge_late_change():
            scale = self._scale(correct, self._seen)
            reason = (
                f"the weights are {scale:.4g} times those of {correct.aggregation}. One step cannot show whether that "
                "is a constant of the script's own. Say what is meant with --aggregation"
            )
        else:
            return
        self.report.cannot_tell(_SCALE, reason)

    def _judge_late_change(self) -> bool:
        """Whether the backward passes had a right mean, and the gradient was multiplied after them."""
        weights = self._raw / len(self._step.records)
        for scheme in self._schemes:
            if not scheme.faults and scheme.aggregation.endswith("mean") and self._fits(scheme, weights):
                fault = "divided_twice" if self._scale(scheme, self._seen) < 1 else "never_divided"
                self._judge_faulty([scheme._replace(faults=(fault,))])
                return True
        return False

    def _seems_clipped(self) -> bool:
        """Whether the gradient shrank after backward, to a round norm."""
        step = self._step
        assert step.factors is not None
        has_shrunk = max(step.factors.by_call.values()) * len(step.records) < 1 - OF_A_WEIGHT[step.is_half]
        return has_shrunk and _is_round(step.factors.norm, step.records[0]["has_half_gradients"])

    def _depends_on_micro_batch(self) -> bool:
        """Whether sequences of different lengths have one weight within each micro-batch, but not across them."""
        places = np.array([index for index, one in enumerate(self._step.micro_batches) for _ in one.rows])
        sums, counts = (np.bincount(places, x) for x in (self._seen * self._is_known, self._is_known))
        lengths = [{row.scored for row in one.rows if row.certainty} for one in self._step.micro_batches]
        by_micro_batch = Scheme("token_mean", (), (sums / np.maximum(counts, 1))[places])
        return any(len(own) > 1 for own in lengths) and self._fits(by_micro_batch, self._seen)

    def _right(self, aggregation: str) -> Scheme:
        return correct_scheme(self._schemes, aggregation)

    def _scale(self, scheme: Scheme, weights: np.ndarray) -> float:
        return float(np.median(weights[self._is_known] / scheme.weights[self._is_known]))

    def _text(self, weights: np.ndarray) -> str:
        return "by sequence, weights " + shortened([f"{x:.4g}" for x in weights[self._is_known]])

    def _show(self, right: Scheme | None) -> None:
        """Each token's weight, without its advantage."""
        step = self._step
        rows: list[tuple[str, list[float], list[float]]] = []
        placed = [(one, row) for one in step.micro_batches for row in one.rows]
        for one, row in placed:
            seen = np.where(row.sizes > 0, row.weights / (row.advantage or 1), row.weight) * self._step.factor(one)
            expected = [] if right is None else [float(right.weights[len(rows)])] * len(seen)
            rows.append((step.place(one), expected, seen.tolist()))
        self.report.weights = [WeightMap(self._step.as_input(), rows)]


def _is_round(number: float, is_half: bool) -> bool:
    """Whether someone may have typed it. The more digits, the closer it must be, or chance would do as well."""
    if number <= 0:
        return False
    leading = number / 10 ** math.floor(math.log10(number))
    is_plain = math.isclose(leading, round(2 * leading) / 2, rel_tol=OF_A_WEIGHT[is_half])
    return is_plain or math.isclose(leading, round(leading, 1), rel_tol=1e-5)

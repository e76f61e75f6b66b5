"""A step under observation: its outcome for any probe, and the weight that each token got."""

import math
from dataclasses import replace

import numpy as np

from isograd.audit.probes import RAGGED, Probe, Unit, alone, cut, units_of
from isograd.audit.runner import Outcome, Runner, Step
from isograd.audit.subject import cross_entropy
from isograd.audit.tiny import tiny_model
from isograd.config.audit import AuditOptions
from isograd.core.errors import require


def distance(seen: np.ndarray, right: np.ndarray) -> float:
    """Relative L2; infinite if either is not finite."""
    gap, size = float(np.linalg.norm(seen - right)), float(np.linalg.norm(right))
    return gap / size if math.isfinite(gap) and size else math.inf if gap else 0.0


class Bench:
    def __init__(self, step: Step, kind: str, options: AuditOptions) -> None:
        self.kind, self.ranks, self.family = kind, options.ranks, options.family
        sizes = {1, options.ranks}
        self._runners = {
            size: Runner(step, kind, options.family, size, options.ranks > 1, options.timeout) for size in sizes
        }
        self._outcomes: dict[Probe, list[Outcome]] = {}
        self.last = self.whole = self.cut(RAGGED, 1)
        self.tolerance = 1e-4  # float32 rounding is about 1e-6
        self.controls_gain = True
        self.plain_loss = False  # the step's loss of a token is its cross-entropy

    def close(self) -> None:
        for runner in self._runners.values():
            runner.close()

    def cut(self, rows: tuple, each: int) -> Probe:
        return cut(rows, each, self.ranks)

    def run(self, probe: Probe) -> list[Outcome]:
        self.last = probe
        return self._runners[len(probe.ranks)](probe if self.controls_gain else replace(probe, gain=1.0))

    def outcomes(self, probe: Probe) -> list[Outcome]:
        if probe not in self._outcomes:
            self._outcomes[probe] = self.run(probe)
        return self._outcomes[probe]

    def gradient(self, probe: Probe) -> np.ndarray:
        gradient = self.outcomes(probe)[0].gradient
        return np.zeros(tiny_model(self.family).num_parameters()) if gradient is None else gradient

    def losses(self, probe: Probe) -> list[float]:
        """What the step's loss may be. Ranks that return different numbers may each hold a share or a mean."""
        values = [outcome.metrics["loss"] for outcome in self.outcomes(probe) if "loss" in outcome.metrics]
        return [values[0], sum(values), sum(values) / len(values)] if len(set(values)) > 1 else values[:1]

    def calibrate(self) -> None:
        first = self.outcomes(self.whole)[0]
        require(
            self.gradient(self.whole).any(),
            "the step left no gradient. It must call backward, and leave .grad in place or take an `optimizer` "
            "parameter and step that",
        )
        if first.autocast:
            self.tolerance = 3e-2
        # A step that writes .grad itself gets past the hook that applies the gain.
        halved = self.gradient(replace(self.whole, gain=self.whole.gain / 2))
        if distance(halved, self.gradient(self.whole)) > 0.9:
            self.controls_gain, self._outcomes = False, {}

    def same_gradient(self, one: Probe, other: Probe) -> bool:
        return distance(self.gradient(one), self.gradient(other)) <= self.tolerance

    def same_loss(self, one: Probe, other: Probe) -> bool:
        pairs = [(a, b) for a in self.losses(one) for b in self.losses(other)]
        return not pairs or any(self.close_to(a, b) for a, b in pairs)

    def close_to(self, seen: float, right: float) -> bool:
        return math.isclose(seen, right, rel_tol=10 * self.tolerance, abs_tol=1e-6)

    def choose_reference(self) -> None:
        """The float64 cross-entropy, if the step's gradient is made of it. Else the step's own loss, unit by unit."""
        self.plain_loss = self.kind in ("padded", "packed")
        if self.plain_loss:
            self.plain_loss = self.weights(self.cut(RAGGED[2:3], 1)) is not None

    def unit(self, unit: Unit) -> tuple[float, np.ndarray]:
        """The loss and gradient of one token or pair, at weight 1."""
        if self.plain_loss:
            loss, gradient = cross_entropy(self.family, unit)
            return loss, gradient.numpy()
        return next(iter(self.losses(alone(unit))), math.nan), self.gradient(alone(unit))

    def weights(self, probe: Probe) -> dict[Unit, float] | None:
        """The gradient as a weighted sum of the units' own, by least squares. None if it is no such sum."""
        units = list(dict.fromkeys(unit for row in probe.rows for unit in units_of(row, self.kind)))
        gradients = {unit: self.unit(unit)[1] for unit in units}
        units = [unit for unit in units if gradients[unit].any()]  # a unit with no gradient shows no weight
        gradient = self.gradient(probe)
        if not units or not all(np.isfinite(x).all() for x in (gradient, *gradients.values())):
            return None
        basis = np.stack([gradients[unit] for unit in units], 1)
        weights = np.linalg.lstsq(basis, gradient)[0]
        fits = distance(basis @ weights, gradient) <= self.tolerance
        return dict(zip(units, weights.tolist(), strict=True)) if fits else None

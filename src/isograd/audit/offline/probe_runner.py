"""Run the step on probes, cache the results, and compare them within the step's rounding error."""

import math
from dataclasses import replace

import numpy as np

from isograd.audit.offline.probes import Probe, single_target_probe, split_unevenly
from isograd.audit.offline.reference import token_cross_entropy
from isograd.audit.offline.rows import Row, Target, probe_rows
from isograd.audit.offline.step_call import StepResult, StepSpec
from isograd.audit.offline.tiny_model import tiny_model, trained_weights
from isograd.audit.offline.workers import WorkerPool
from isograd.core.errors import require

Weights = dict[Target, float]

_FLOAT32_TOLERANCE = 1e-4  # float32 rounding is about 1e-6
_HALF_TOLERANCE = 3e-2


def relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """Return the relative L2 error, which is infinite if either array is not finite, or if only `expected` is 0."""
    error = float(np.linalg.norm(actual - expected))
    norm = float(np.linalg.norm(expected))
    if error == 0:
        return 0.0
    if norm == 0 or not math.isfinite(error):
        return math.inf
    return error / norm


class ProbeRunner:
    """Runs the step under audit for all the checks, and compares its results.

    Attributes:
        least_cut: the ragged rows in one micro-batch for each rank. Other cuts of those rows are compared with it.
        last_probe: the probe that was last run, which is the one to name if the step raises or hangs.
        tolerance: the relative error of a gradient that counts as rounding. It is larger in 16 bits.
        grad_scale_works: whether the step's gradient goes through the hook that applies a probe's `grad_scale`.
        loss_is_cross_entropy: whether the float64 reference can stand in for the step's loss on single tokens.
    """

    def __init__(self, spec: StepSpec, world_size: int, timeout: float) -> None:
        self.batch_kind = spec.batch_kind
        self.family = spec.family
        self.world_size = world_size
        self.rows = probe_rows()
        self.least_cut = self.split(self.rows.ragged, per_rank=1)
        self.last_probe = self.least_cut
        self.tolerance = _FLOAT32_TOLERANCE
        self.grad_scale_works = True
        self.loss_is_cross_entropy = False
        # Single tokens run on one rank, but under DDP too, since a distributed step calls collectives.
        use_ddp = world_size > 1
        self._pools = {size: WorkerPool(spec, size, use_ddp, timeout) for size in {1, world_size}}
        self._cache: dict[Probe, list[StepResult]] = {}

    def close(self) -> None:
        """End all worker processes."""
        for pool in self._pools.values():
            pool.close()

    # Making probes

    def split(self, rows: tuple[Row, ...], per_rank: int) -> Probe:
        """Cut `rows` unevenly into `per_rank` micro-batches on each of the audit's ranks."""
        return split_unevenly(rows, per_rank, self.world_size)

    def cuts_of_one_batch(self) -> list[Probe]:
        """Return the ragged rows cut in several ways and in both orders, from fewest to most micro-batches."""
        ragged = self.rows.ragged
        most_per_rank = len(ragged) // self.world_size
        finer_counts = sorted({2, min(3, most_per_rank), most_per_rank})
        reversed_cuts = [self.split(ragged[::-1], per_rank) for per_rank in (1, 2)]
        finer_cuts = [self.split(ragged, per_rank) for per_rank in finer_counts]
        return [self.least_cut, *reversed_cuts, *finer_cuts]

    @property
    def most_cut(self) -> Probe:
        """Return the ragged rows in as many micro-batches as the ranks can share equally."""
        return self.cuts_of_one_batch()[-1]

    # Running them

    def run_uncached(self, probe: Probe) -> list[StepResult]:
        """Call the step, even on a probe that it has seen, and return each rank's result."""
        self.last_probe = probe
        if not self.grad_scale_works:
            probe = replace(probe, grad_scale=1.0)
        return self._pools[len(probe.ranks)].run(probe)

    def run(self, probe: Probe) -> list[StepResult]:
        """Return each rank's result. The step is called only once for each probe."""
        if probe not in self._cache:
            self._cache[probe] = self.run_uncached(probe)
        return self._cache[probe]

    def gradient(self, probe: Probe) -> np.ndarray:
        """Return rank 0's gradient, or zeros if it has none."""
        gradient = self.run(probe)[0].gradient
        if gradient is None:
            return np.zeros(sum(weight.numel() for weight in trained_weights(tiny_model(self.family))))
        return gradient

    def loss_candidates(self, probe: Probe) -> list[float]:
        """Return the values that the batch's loss may have, with rank 0's first, or none if the step returns no loss.

        Where ranks return different numbers, the batch's loss may also be their sum or their mean.
        """
        losses = [result.metrics["loss"] for result in self.run(probe) if "loss" in result.metrics]
        if len(set(losses)) <= 1:
            return losses[:1]
        return [losses[0], sum(losses), sum(losses) / len(losses)]

    # Comparing results

    def gradient_error(self, probe: Probe, baseline: Probe) -> float:
        """Return the relative L2 error of one probe's gradient against another's."""
        return relative_error(self.gradient(probe), self.gradient(baseline))

    def same_gradient(self, probe: Probe, baseline: Probe) -> bool:
        """Return whether two probes' gradients differ by no more than rounding."""
        return self.gradient_error(probe, baseline) <= self.tolerance

    def same_loss(self, probe: Probe, baseline: Probe) -> bool:
        """Return whether two probes' losses may be equal. That is so if the step returns no loss."""
        pairs = [(loss, other) for loss in self.loss_candidates(probe) for other in self.loss_candidates(baseline)]
        return not pairs or any(self.is_close(loss, other) for loss, other in pairs)

    def is_close(self, actual: float, expected: float) -> bool:
        """Return whether two scalars differ by no more than rounding."""
        return math.isclose(actual, expected, rel_tol=10 * self.tolerance, abs_tol=1e-6)

    # Learning about the step

    def calibrate(self) -> None:
        """Set `tolerance` and `grad_scale_works`. Raise InputError if the step leaves no gradient."""
        result = self.run(self.least_cut)[0]
        require(
            result.called_model or self.gradient(self.least_cut).any(),
            "the step never called the `model` that it was given, and only that one's gradient is read. To audit a "
            "model of your own, give a function that builds it: --model FILE.py:FUNCTION, or model= in Python",
        )
        require(
            self.gradient(self.least_cut).any(),
            "the step left no gradient. It must call backward, and leave .grad in place or take an `optimizer` "
            "parameter and step that",
        )
        require(
            result.called_model or self.gradient_error(self.split(self.rows.ragged[1:], 1), self.least_cut) > 0,
            "the step's gradient does not depend on its batch, so there is nothing to audit. It must run the `model` "
            "on its `micro_batches`",
        )
        if result.used_16_bits:
            self.tolerance = _HALF_TOLERANCE
        # A step that writes .grad itself bypasses the hook. Its gradient then seems to double when the scale halves.
        half_scale = replace(self.least_cut, grad_scale=self.least_cut.grad_scale / 2)
        if self.gradient_error(half_scale, self.least_cut) > 0.9:
            self.grad_scale_works = False
            self._cache.clear()

    def detect_cross_entropy(self) -> None:
        """Set `loss_is_cross_entropy` if the longest row's gradient is a weighted sum of its tokens' reference ones."""
        if self.batch_kind not in ("padded", "packed"):
            return
        longest_row = max(self.rows.ragged, key=lambda row: len(row.scored))
        self.loss_is_cross_entropy = True  # assumed for the fit
        self.loss_is_cross_entropy = self.fit_weights(self.split((longest_row,), per_rank=1)) is not None

    def target_loss_and_gradient(self, target: Target) -> tuple[float, np.ndarray]:
        """Return the loss and gradient of one token or pair, at weight 1. The loss is NaN if the step returns none."""
        if self.loss_is_cross_entropy:
            loss, gradient = token_cross_entropy(self.family, target.row, target.position)
            return loss, gradient.numpy()
        probe = single_target_probe(target)
        losses = self.loss_candidates(probe)
        loss = losses[0] if losses else math.nan
        return loss, self.gradient(probe)

    def fit_weights(self, probe: Probe) -> Weights | None:
        """Solve gradient = sum(weight[t] * gradient[t]) over the targets t, by least squares.

        Returns None if no weights fit. A target with no gradient of its own is left out: any weight would fit it.
        """
        target_gradients = {}
        for target in probe.targets(self.batch_kind):
            _, target_gradient = self.target_loss_and_gradient(target)
            if target_gradient.any():
                target_gradients[target] = target_gradient
        gradient = self.gradient(probe)
        if not target_gradients:
            return None
        basis = np.stack(list(target_gradients.values()), axis=1)  # [parameters, targets]
        if not (np.isfinite(basis).all() and np.isfinite(gradient).all()):
            return None
        weights = np.linalg.lstsq(basis, gradient)[0]
        if relative_error(basis @ weights, gradient) > self.tolerance:
            return None
        return dict(zip(target_gradients, weights.tolist(), strict=True))

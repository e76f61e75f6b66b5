"""Warn when a run's metrics show that it is not learning as it should. The loss curve alone would not show that."""

from collections import deque
from collections.abc import Iterator, Mapping
from statistics import fmean, median

from isograd.train.reporting.reward_hack import RewardHackWatch

_WINDOW = 3
_LARGE_MISMATCH = 1e-2  # of k3. Rounding to bfloat16 gives about 1e-4 on a CPU
_QUIET_STEPS = 100  # an alarm is not repeated for this many steps


class Alarms:
    """Looks for signs of trouble in the last few steps, comparing them with the first few."""

    def __init__(self, samples_are_stale: bool = False, reward_signs: Mapping[str, int] | None = None) -> None:
        self._hack_watch = RewardHackWatch(reward_signs or {})
        self._samples_are_stale = samples_are_stale  # older weights drew them, which explains a large mismatch
        self._recent: deque[Mapping[str, float]] = deque(maxlen=_WINDOW)
        self._first: dict[str, list[float]] = {"grad_norm": [], "mismatch_k3": []}
        self._quiet_until: dict[str, float] = {}

    def after(self, row: Mapping[str, float]) -> Iterator[str]:
        """Take in a step's metrics, and yield any warnings that they raise."""
        self._recent.append(row)
        for name, values in self._first.items():
            if len(values) < _WINDOW and row.get(name, 0) > 0:
                values.append(row[name])
        checks = (self._no_signal, self._collapse, self._truncation, self._mismatch, self._large_mismatch, self._hack)
        for check in checks:
            text = check()
            if text and row["step"] >= self._quiet_until.get(check.__name__, 0):
                self._quiet_until[check.__name__] = row["step"] + _QUIET_STEPS
                yield text

    def _values(self, name: str) -> list[float]:
        return [row.get(name, 0.0) for row in self._recent]

    def _hack(self) -> str | None:
        return self._hack_watch.after(self._recent[-1])

    def _no_signal(self) -> str | None:
        if min(self._values("no_signal_frac")) < 1:
            return None
        return (
            "no group has a signal: all replies to a prompt get the same reward, so comparing them teaches nothing. "
            "Read them in isograd view. The task may be too hard or too easy, or the reward too coarse"
        )

    def _collapse(self) -> str | None:
        # A step with no signal is left out. It has no gradient, but that has its own alarm.
        norms = [row["grad_norm"] for row in self._recent if row["tokens"] and row.get("no_signal_frac", 0) < 1]
        first = median(self._first["grad_norm"] or [0])
        if len(norms) < _WINDOW or not all(norm < max(first / 1000, 1e-7) for norm in norms):
            return None
        return (
            f"the gradient norm has collapsed to {norms[-1]:.1e}, from {first:.1e} at the start. The model has stopped "
            "learning: it may fit the data already, or a mask, clip or weight may be zeroing the loss"
        )

    def _truncation(self) -> str | None:
        share = fmean(self._values("truncated_frac"))
        if share <= 0.5:
            return None
        if any(self._values("turns")):
            return (
                f"most episodes ({share:.0%}) are truncated. Raise whichever of --max-turns, --max-new-tokens and "
                "--max-length their calls in samples.jsonl reach, unless the reward is meant to teach the model to "
                "end sooner"
            )
        return (
            f"most samples ({share:.0%}) hit the length limit, so their replies are unfinished. Raise "
            "--max-new-tokens, or add --stop, unless the reward is meant to teach the model to end sooner"
        )

    def _mismatch(self) -> str | None:
        now, first = fmean(self._values("mismatch_k3")), median(self._first["mismatch_k3"] or [0])
        if not now > max(5 * first, 1e-3):
            return None
        return (
            f"the sampler mismatch is growing: mismatch_k3 is {now:.1e}, from {first:.1e} at the start. The samples "
            "come less and less from the policy that is trained. Lower --lr, or use a --correction or --reject-bounds"
        )

    def _large_mismatch(self) -> str | None:
        smallest = min(self._values("mismatch_k3"))
        if self._samples_are_stale or len(self._recent) < _WINDOW or not smallest > _LARGE_MISMATCH:
            return None
        return (
            f"mismatch_k3 stays above {smallest:.1e}, which is more than rounding explains. Check that the sampler has "
            "the trainer's dtype and quantisation, and that neither --no-replay-support nor --no-replay-routes is set"
        )

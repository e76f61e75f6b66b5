"""Notice a likely reward hack: one part of the reward climbs while another falls."""

import math
from collections import deque
from collections.abc import Mapping
from statistics import fmean

_WINDOW = 5  # steps, over which a part is averaged
_STANDARD_ERRORS = 6  # by so many a part must have moved, so that noise alone raises no alarm even in a long run
_SHARE = 0.2  # and by this share of its size
# A reward may log these beside its score. They count as parts, though nothing trains on them.
_ACCURACIES = ("acc", "accuracy", "correct", "success")


class _Part:
    """Follows one part of the reward, with its sign chosen so that more is better."""

    def __init__(self) -> None:
        self.recent: deque[float] = deque(maxlen=_WINDOW)
        self._squared_steps, self._steps = 0.0, 0

    def add(self, value: float) -> None:
        if self.recent:
            self._squared_steps += (value - self.recent[-1]) ** 2
            self._steps += 1
        self.recent.append(value)

    def has_risen(self, low: float, high: float) -> bool:
        """Return whether two of its means differ by more than noise, as estimated from consecutive steps."""
        standard_error = math.sqrt(self._squared_steps / self._steps / _WINDOW)
        return high - low > max(_STANDARD_ERRORS * standard_error, _SHARE * max(abs(low), abs(high)))


class RewardHackWatch:
    """Compares each part of the reward with its own best, and the others with what they were at that time.

    signs: for each part, by name, 1 if more of it is better, and -1 if less is.
    """

    def __init__(self, signs: Mapping[str, int]) -> None:
        self._signs = {f"reward/{name}": sign for name, sign in signs.items()}
        self._parts: dict[str, _Part] = {}
        self._means_at_best: dict[str, dict[str, float]] = {}  # for each part, the means of all

    def after(self, row: Mapping[str, float]) -> str | None:
        """Take in a step's metrics, and return a warning if they suggest a hack."""
        for name, value in row.items():
            if name.startswith("reward/") and name.rpartition("/")[2] in _ACCURACIES:
                self._signs.setdefault(name, 1)
            if name in self._signs:
                self._parts.setdefault(name, _Part()).add(self._signs[name] * value)
        now = {name: fmean(part.recent) for name, part in self._parts.items() if len(part.recent) == _WINDOW}
        for name, mean in now.items():
            if name not in self._means_at_best or mean > self._means_at_best[name][name]:
                self._means_at_best[name] = now

        for falling, then in self._means_at_best.items():
            if self._parts[falling].has_risen(now[falling], then[falling]):
                for rising in then:
                    if self._parts[rising].has_risen(then[rising], now[rising]):
                        return (
                            f"the reward may be hacked: {rising} has improved {self._change(rising, then, now)}, while "
                            f"{falling} has worsened {self._change(falling, then, now)}. Read the best episodes in "
                            "isograd view"
                        )
        return None

    def _change(self, name: str, then: Mapping[str, float], now: Mapping[str, float]) -> str:
        return f"from {self._signs[name] * then[name]:.3g} to {self._signs[name] * now[name]:.3g}"

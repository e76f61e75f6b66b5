"""Draw a run's curves as an SVG picture. It is quick enough to redraw during the run, and needs no plotting library."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

_NAMES = (
    *("loss", "reward", "accuracy", "grad_norm", "lr", "kl_mean", "reference_kl", "entropy", "sampled_entropy"),
    *("clip_frac", "mismatch_k3", "reply_length", "truncated_frac", "no_signal_frac", "tokens", "step_time"),
)
_COLUMNS, _WIDTH, _HEIGHT = 3, 340, 210
_LEFT, _RIGHT, _TOP, _BOTTOM = 66, 326, 30, 180
_MOST_POINTS = 500

Points = list[tuple[float, float]]


def picture(rows: Iterable[Mapping[str, Any]]) -> str:
    """Return an SVG with one panel for each metric, by step. Held-out values are dots in the same panel."""
    trained: dict[str, Points] = {name: [] for name in _NAMES}
    held_out: dict[str, Points] = {name: [] for name in _NAMES}
    for row in rows:
        for name in _NAMES:
            for prefix, step, into in (
                ("", row["step"], trained),
                ("initial_eval_", 0, held_out),
                ("eval_", row["step"], held_out),
            ):
                if row.get(prefix + name) is not None:
                    into[name].append((step, row[prefix + name]))
    if trained["reward"]:
        held_out["loss"] = []  # it is minus the held-out reward, which is not on the scale of the training loss
    names = [name for name in _NAMES if trained[name]]
    panels = "".join(
        f'<g transform="translate({index % _COLUMNS * _WIDTH},{index // _COLUMNS * _HEIGHT})">'
        f"{_panel(name, trained[name], held_out[name])}</g>\n"
        for index, name in enumerate(names)
    )
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_COLUMNS * _WIDTH}" '
        f'height="{math.ceil(len(names) / _COLUMNS) * _HEIGHT}" font-family="sans-serif" font-size="11">\n'
        f'<rect width="100%" height="100%" fill="white"/>\n{panels}</svg>\n'
    )


def _panel(name: str, line: Points, dots: Points) -> str:
    """Return the SVG elements of one panel. A long line is averaged down to `_MOST_POINTS` points."""
    last = line[-1][0]
    line = [tuple(part.mean(0)) for part in np.array_split(np.array(line), min(len(line), _MOST_POINTS))]
    low, high = min(y for _, y in line + dots), max(y for _, y in line + dots)
    if low == high:
        low, high = low - (abs(low) or 1), high + (abs(high) or 1)

    def x_of(step: float) -> str:
        return f"{_LEFT + (_RIGHT - _LEFT) * step / last:.1f}"

    def y_of(value: float) -> str:
        return f"{_BOTTOM - (_BOTTOM - _TOP) * (value - low) / (high - low):.1f}"

    parts = [f'<text x="{_LEFT}" y="18" font-size="13" font-weight="bold">{name}</text>']
    for value in (low, (low + high) / 2, high):
        parts.append(f'<path d="M{_LEFT} {y_of(value)}H{_RIGHT}" stroke="#ddd"/>')
        parts.append(f'<text x="{_LEFT - 6}" y="{y_of(value)}" dy="4" text-anchor="end">{value:.4g}</text>')
    parts.append(f'<text x="{_LEFT}" y="{_BOTTOM + 16}">0</text>')
    parts.append(f'<text x="{_RIGHT}" y="{_BOTTOM + 16}" text-anchor="end">step {last}</text>')
    path = " ".join(f"{x_of(step)},{y_of(value)}" for step, value in line[:1] + line)  # so that a single point shows
    parts.append(f'<polyline points="{path}" fill="none" stroke="#2563eb" stroke-width="2" stroke-linecap="round"/>')
    parts += [f'<circle cx="{x_of(step)}" cy="{y_of(value)}" r="3.5" fill="#ea580c"/>' for step, value in dots]
    if dots:
        parts.append(f'<text x="{_RIGHT}" y="18" text-anchor="end" fill="#ea580c">dots: held out</text>')
    return "".join(parts)

"""Format a report as text, JSON or HTML."""

import io
import json
import math
from collections.abc import Sequence
from dataclasses import asdict
from html import escape
from itertools import groupby
from statistics import median

from rich.console import Console
from rich.table import Table

from isograd.audit.findings import Finding, Report, WeightMap, format_weight
from isograd.core.terminal import printable

_LEGEND = "An input lists each micro-batch's rows by their scored tokens: [1] [3] is two micro-batches of one row."
_RED_HUE, _BLUE_HUE = 15, 215
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 60rem; margin: 2rem auto; color: #222; background: #fff }
th { text-align: left; vertical-align: top; padding-right: 1rem; white-space: nowrap }
.map th { font-weight: normal; color: #555 }
.map td { text-align: center; min-width: 3.8rem; line-height: 1.2; padding: .3rem 0 }
.map small { display: block }
h3 { font: 600 14px ui-monospace, monospace; margin-bottom: .3rem }
"""


def as_json(report: Report) -> str:
    """Format the report as one JSON object, whose keys are the report's fields."""
    result = {"verdict": report.verdict} | asdict(report)
    keys = ("fault", "cause", "input", "right", "seen", "mend")
    result["findings"] = [{key: getattr(finding, key) for key in keys} for finding in report.findings]
    if report.cut_difference is not None and not math.isfinite(report.cut_difference):
        result["cut_difference"] = None  # JSON has no infinity
    return json.dumps(result)


def as_text(report: Report, width: int = 100, with_weights: bool = False) -> str:
    """Format the report as a summary, a table for each finding, and the checks that ran or were skipped."""
    output = io.StringIO()
    console = Console(file=output, width=width, markup=False, highlight=False, emoji=False)
    console.print(_summary(report))
    if with_weights:
        for weight_map in report.weights:
            console.print(_weights_table(weight_map))
    for finding in report.findings:
        table = Table("fault", finding.fault)
        for label, text in _details(finding).items():
            table.add_row(label, printable(text))
        console.print(table)
    if report.findings:
        console.print(_LEGEND)
    console.print(f"\nProbed: {'; '.join(report.probes)}.")
    for name, reason in report.not_applied.items():
        label = "Could not check" if name in report.open_questions else "Not probed"
        console.print(f"{label}: {name} ({reason}).")
    return output.getvalue()


def as_html(report: Report, title: str) -> str:
    """Format the report as a self-contained page, which adds a heat map of the token weights."""
    parts = [
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>isograd audit</title><style>{_STYLE}</style>',
        f"<h1>Audit of {escape(title)}</h1><p>{escape(_summary(report))}</p><p>{_LEGEND}</p>",
    ]
    parts += [_finding_table(finding) for finding in report.findings]
    if report.weights:
        parts.append("<h2>The weight of each token</h2>")
        parts.append("<p>A cell shows the weight seen, above the right one. Red is too much, and blue too little.</p>")
        parts += [_heat_map(weight_map) for weight_map in report.weights]
    parts.append(f"<h2>Probed</h2><p>{escape('; '.join(report.probes))}</p>")
    skipped = "".join(f"<li>{escape(name)}: {escape(reason)}</li>" for name, reason in report.not_applied.items())
    parts.append(f"<h2>Not probed</h2><ul>{skipped}</ul></html>")
    return "".join(parts)


def _summary(report: Report) -> str:
    if report.findings:
        summary = f"Found: {', '.join(report.faults)}."
    elif report.open_questions:
        summary = f"Inconclusive: no finding, but the audit could not check {'; '.join(report.open_questions)}."
    elif report.precision:
        summary = f"No finding. But in 16 bits, differences below {report.precision:g} cannot be seen: try float32."
    else:
        summary = "Clean."
    if report.aggregation:
        summary += f" The gradient is that of the aggregation {report.aggregation}."
    if report.cut_difference is not None:
        summary += f" One batch's gradients in the fewest and most micro-batches differ by {report.cut_difference:.2g}."
    return summary


def _weights_table(weight_map: WeightMap) -> Table:
    """Make a table with a line for each micro-batch, which shows the range of its sequences' weights."""
    table = Table("", "sequences", "tokens", "weight of a token", "right")
    for location, own in groupby(weight_map.rows, lambda row: row[0]):
        _, right, seen = zip(*own, strict=True)
        table.add_row(location, str(len(seen)), str(sum(map(len, seen))), _range(seen), _range(right))
    return table


def _range(by_sequence: Sequence[list[float]]) -> str:
    typical = [median(weights) for weights in by_sequence if weights]
    if not typical:
        return ""
    least, greatest = f"{min(typical):.3g}", f"{max(typical):.3g}"
    return least if least == greatest else f"{least} to {greatest}"


def _details(finding: Finding) -> dict[str, str]:
    """Return the rows of a finding's table, by their printed labels."""
    details = {name: getattr(finding, name) for name in ("cause", "input", "right", "seen")}
    return details | {"fix": finding.mend}


def _finding_table(finding: Finding) -> str:
    rows = "".join(f"<tr><th>{label}</th><td>{escape(text)}</td></tr>" for label, text in _details(finding).items())
    return f"<h2>{escape(finding.fault)}</h2><table>{rows}</table>"


def _heat_map(weight_map: WeightMap) -> str:
    rows = []
    for location, right_weights, seen_weights in weight_map.rows:
        cells = "".join(map(_heat_map_cell, right_weights or seen_weights, seen_weights))
        rows.append(f"<tr><th>{escape(location)}</th>{cells}</tr>")
    return f'<h3>{escape(weight_map.input)}</h3><table class="map">{"".join(rows)}</table>'


def _heat_map_cell(right: float, seen: float) -> str:
    return f'<td style="background: {_cell_colour(right, seen)}">{format_weight(seen)}<small>{right:.3g}</small></td>'


def _cell_colour(right: float, seen: float) -> str:
    """Return grey for a right weight, red for a larger one and blue for a smaller one. A factor of 4 is darkest."""
    has_same_sign = seen * right > 0
    log_ratio = math.log2(seen / right) if has_same_sign else -math.inf
    if abs(log_ratio) <= 0.01:
        return "#f2f2f2"
    hue = _RED_HUE if log_ratio > 0 else _BLUE_HUE
    lightness = 96 - 18 * min(abs(log_ratio), 2)
    return f"hsl({hue} 85% {lightness:.0f}%)"

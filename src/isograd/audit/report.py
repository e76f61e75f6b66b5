"""A report for a terminal, for a program, and for a browser."""

import io
import json
import math
from dataclasses import asdict
from html import escape

from rich.console import Console
from rich.table import Table

from isograd.audit.findings import Finding, Report, WeightMap
from isograd.core.terminal import printable

_LEGEND = "An input lists each micro-batch's rows by their scored tokens: [1] [3] is two micro-batches of one row."
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 60rem; margin: 2rem auto; color: #222; background: #fff }
th { text-align: left; vertical-align: top; padding-right: 1rem; white-space: nowrap }
.map th { font-weight: normal; color: #555 }
.map td { text-align: center; min-width: 3.8rem; line-height: 1.2; padding: .3rem 0 }
.map small { display: block }
h3 { font: 600 14px ui-monospace, monospace; margin-bottom: .3rem }
"""


def _verdict(report: Report) -> str:
    verdict = f"Found: {', '.join(report.faults)}." if report.findings else "Clean."
    if report.aggregation:
        verdict += f" The gradient is that of the aggregation {report.aggregation}."
    if report.cut_difference is not None:
        verdict += f" Least cut and most cut, one batch's gradients differ by {report.cut_difference:.2g}."
    return verdict


def _fields(finding: Finding) -> dict[str, str]:
    return {name: getattr(finding, name) for name in ("fault", "cause", "input", "right", "seen", "mend")}


def as_json(report: Report) -> str:
    result = asdict(report) | {"findings": list(map(_fields, report.findings))}
    if not math.isfinite(report.cut_difference or 0):
        result["cut_difference"] = None
    return json.dumps(result)


def as_text(report: Report, width: int = 100) -> str:
    console = Console(file=(text := io.StringIO()), width=width, markup=False, highlight=False, emoji=False)
    console.print(_verdict(report))
    for finding in report.findings:
        table = Table("fault", finding.fault)
        for name, value in list(_fields(finding).items())[1:]:
            table.add_row(name, printable(value))
        console.print(table)
    if report.findings:
        console.print(_LEGEND)
    console.print(f"\nProbed: {'; '.join(report.probes)}.")
    for name, reason in report.not_applied.items():
        console.print(f"Not probed: {name} ({reason}).")
    return text.getvalue()


def _heat_map(weights: WeightMap) -> str:
    def cell(right: float, seen: float) -> str:
        doublings = math.log2(seen / right) if seen * right > 0 else -math.inf
        colour = f"hsl({15 if doublings > 0 else 215} 85% {96 - 18 * min(abs(doublings), 2):.0f}%)"
        colour = colour if abs(doublings) > 0.01 else "#f2f2f2"
        return f'<td style="background: {colour}">{round(seen, 5) + 0:.3g}<small>{right:.3g}</small></td>'

    rows = "".join(
        f"<tr><th>{escape(place)}</th>{''.join(map(cell, right, seen))}</tr>" for place, right, seen in weights.rows
    )
    return f'<h3>{escape(weights.input)}</h3><table class="map">{rows}</table>'


def as_html(report: Report, title: str) -> str:
    parts = [f"<h1>Audit of {escape(title)}</h1><p>{escape(_verdict(report))}</p><p>{_LEGEND}</p>"]
    for finding in report.findings:
        rows = "".join(
            f"<tr><th>{name}</th><td>{escape(value)}</td></tr>" for name, value in list(_fields(finding).items())[1:]
        )
        parts.append(f"<h2>{escape(finding.fault)}</h2><table>{rows}</table>")
    if report.weights:
        parts.append(
            "<h2>The weight of each token</h2><p>Seen, above the right one. Red is too much, blue too little.</p>"
        )
        parts += map(_heat_map, report.weights)
    skipped = "".join(f"<li>{escape(name)}: {escape(reason)}</li>" for name, reason in report.not_applied.items())
    parts.append(f"<h2>Probed</h2><p>{escape('; '.join(report.probes))}</p><h2>Not probed</h2><ul>{skipped}</ul>")
    head = f'<!doctype html><html lang="en"><meta charset="utf-8"><title>isograd audit</title><style>{_STYLE}</style>'
    return f"{head}{''.join(parts)}</html>"

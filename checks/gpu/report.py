"""Hold the results of the checks, and format them as a report."""

from collections import Counter
from dataclasses import dataclass
from typing import Literal, Self

Verdict = Literal["pass", "FAIL", "skipped", "measured"]


@dataclass(frozen=True)
class Result:
    """Holds one row of the report. `detail` says why a check was skipped, or holds a failure's traceback."""

    name: str
    verdict: Verdict
    figure: float | None = None
    limit: float | None = None
    detail: str = ""

    @classmethod
    def at_most(cls, name: str, figure: float, limit: float) -> Self:
        """Return a result that passes if the figure is at most the limit. NaN fails."""
        return cls(name, "pass" if figure <= limit else "FAIL", float(figure), limit)


def tally(results: list[Result]) -> str:
    """Return a phrase that counts the checks that passed, failed and were skipped."""
    counts = Counter(result.verdict for result in results)
    return f"{counts['pass']} passed, {counts['FAIL']} failed, {counts['skipped']} skipped"


def markdown(machine: dict[str, str], results: list[Result], seconds: float) -> str:
    """Return the whole report as Markdown."""
    lines = ["# isograd's GPU check", "", f"{tally(results)}, in {seconds:.0f} s.", ""]
    lines += [f"- {name}: {value}" for name, value in machine.items()]
    lines += ["", "| Check | Figure | Limit | Verdict |", "|---|---|---|---|"]
    for result in results:
        verdict = f"skipped: {result.detail}" if result.verdict == "skipped" else result.verdict
        lines.append(f"| {result.name} | {_number(result.figure)} | {_number(result.limit)} | {verdict} |")
    for result in results:
        if result.verdict == "FAIL" and result.detail:
            lines += ["", f"## {result.name}", "", "```", result.detail.strip(), "```"]
    return "\n".join(lines) + "\n"


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.3g}"

"""Format the zoo's findings, for the terminal and for the table in docs/models.md."""

import re
from pathlib import Path

import transformers

PAGE = Path(__file__).parents[2] / "docs/models.md"
_MARKED = re.compile(r"(?<=<!-- zoo -->\n).*(?=<!-- /zoo -->)", re.DOTALL)


def line(findings):
    """Return one configuration's findings as a line for the terminal."""
    errors = [f"{check} {error:.0e}" for check, error in findings.errors.items()]
    lacks = [f"lacks {ability}: {reason[:90]}" for ability, reason in findings.lacks.items()]
    faults = [f"FAILS {check}: {fault}" for check, fault in findings.faults.items()]
    return " | ".join([findings.name, *errors, *lacks, *faults])


def summary(results):
    """Return one sentence that counts the configurations that pass, and those that take the fast path."""
    passed = sum(not findings.faults for findings in results)
    fast = sum(findings.fast for findings in results)
    return (
        f"Of {len(results)} configurations of transformers {transformers.__version__}, {passed} pass every check, "
        f"and {fast} take the fast path."
    )


def write_page(results):
    """Replace the table between the zoo's markers in docs/models.md."""
    rows = ["| Model type | Lacks | LoRA on experts | Gradient's error | Fails |", "|---|---|---|---|---|"]
    for findings in results:
        lacks = ", ".join(ability.replace("_", " ") for ability in findings.lacks)
        experts = "yes" if findings.has_experts and "lora" not in findings.faults else ""
        error = f"{findings.errors['gradient']:.0e}" if "gradient" in findings.errors else ""
        rows.append(f"| `{findings.name}` | {lacks} | {experts} | {error} | {', '.join(findings.faults)} |")
    table = "\n".join([summary(results), "", *rows, ""])
    PAGE.write_text(_MARKED.sub(lambda _: table, PAGE.read_text()))

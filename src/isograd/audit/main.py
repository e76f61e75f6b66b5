"""Run the command `isograd audit`."""

import os
import shutil
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import yaml

from isograd.audit.findings import Report
from isograd.audit.live.verdict import audit_script
from isograd.audit.report import as_html, as_json, as_text
from isograd.config.options.audit import AuditConfig, AuditOptions
from isograd.core.errors import InputError, require, require_known
from isograd.runtime.files import write_errors
from isograd.runtime.user_code import UserFunction, user_code_errors

_MAX_TEXT_WIDTH = 120
_EXIT_CODES = {"clean": 0, "faulty": 1, "inconclusive": 3}  # 2 is for bad input


def main(config: AuditConfig) -> int:
    """Run the audit, print its report, and return the exit code of its verdict."""
    if config.html is not None:
        require(Path(config.html).parent.is_dir(), f"cannot write {config.html}: its folder does not exist")
    report = audit_script(config) if config.live else _audit_step(config)

    if config.json_output:
        print(as_json(report))
    else:
        width = min(_MAX_TEXT_WIDTH, shutil.get_terminal_size().columns)
        print(as_text(report, width, with_weights=config.live))
    if config.html:
        path = Path(config.html)
        with write_errors(path):
            path.write_text(as_html(report, title=config.step or _script_title(config.script or ())), encoding="utf-8")
    return _EXIT_CODES[report.verdict]


def _script_title(command: Sequence[str]) -> str:
    """Name only the program and the script, since a report is shared and other arguments may hold an access token."""
    program, *arguments = command
    scripts = [word for word in arguments if word.endswith(".py") and os.path.isfile(word)]
    return " ".join(Path(word).name for word in [program, *scripts[:1]])


def _audit_step(config: AuditConfig) -> Report:
    from isograd.audit.offline.diagnosis import audit  # imported late, since a live audit needs no torch

    with redirect_stdout(sys.stderr):  # the user's file may print
        step = _load_step(config)
        factory = UserFunction.load(config.model).function if config.model else None
    options = config.model_dump(include=AuditOptions.model_fields.keys() & config.model_fields_set)
    return audit(step, model=factory, **options)


def _load_step(config: AuditConfig) -> Callable[..., Any]:
    """Load the user's FILE.py:FUNCTION, or build the named adapter with the settings of `--set`."""
    from isograd.audit import adapters

    assert config.step is not None
    if ":" in config.step or config.step.endswith(".py"):
        require(not config.set, "--set applies to an adapter, not to your own function: remove it")
        return UserFunction.load(config.step).function
    by_name = {name.replace("_", "-"): getattr(adapters, name) for name in adapters.__all__}
    require_known("adapter (your own step needs the form FILE.py:FUNCTION)", config.step, by_name)
    settings = dict(_parse_setting(text) for text in config.set or ())
    with user_code_errors(config.step, file=None):
        return by_name[config.step](**settings)


def _parse_setting(text: str) -> tuple[str, object]:
    """Split KEY=VALUE, and read the value as YAML."""
    name, equals_sign, value = text.partition("=")
    require(equals_sign, "--set takes KEY=VALUE, and one of its words has no equals sign")
    has_exponent = value[:1].isdigit() and "e" in value  # YAML would read 1e-3 as a string
    try:
        parsed = float(value) if has_exponent else yaml.safe_load(value)
    except (ValueError, yaml.YAMLError):
        raise InputError(f"--set cannot read the value of {name}: write it as a number or as YAML") from None
    return name, parsed

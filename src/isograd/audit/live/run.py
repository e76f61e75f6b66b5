"""The live audit, from a command to its report."""

import os
from collections.abc import Sequence
from typing import Any

from isograd.audit.findings import Report
from isograd.audit.live.launch import record_first_step
from isograd.audit.live.verdict import judge
from isograd.config.options.audit import AuditConfig
from isograd.config.resolve import resolve
from isograd.core.errors import require


def audit_live(command: Sequence[str | os.PathLike[str]], **options: Any) -> Report:
    """Run a training script, unedited, up to its first optimiser step, and say what weight each token got.

    Args:
        command: such as `["python", "train.py"]`. It starts with python, torchrun or accelerate launch.
        options: `aggregation` and `timeout`, as for `isograd audit --live`.

    Raises:
        InputError: if an option is wrong, or the script crashes, hangs or never steps.
    """
    require(not isinstance(command, str), "give the command as a list of its words")
    given = options | {"live": True, "script": [os.fspath(word) for word in command]}
    return run(resolve(AuditConfig, "audit", given, spell=str))


def run(config: AuditConfig) -> Report:
    """With `live` set."""
    assert config.script is not None
    return judge(record_first_step(config.script, config.live_timeout), config.aggregation)

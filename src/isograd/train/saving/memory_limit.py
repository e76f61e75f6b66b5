"""Carry a smaller budget over a restart. Across hosts, that is the only answer to running out of memory in a pass."""

import json
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from isograd.core.errors import notify
from isograd.engine.memory.budget import Limit
from isograd.engine.memory.plan import Plan
from isograd.runs.layout import MEMORY_LIMIT
from isograd.train.saving.run_writer import RunWriter

_FORMAT_VERSION = 1


def save_limit(run: Path, limit: Limit, layout: str) -> None:
    """Leave the limit in the run folder. Any rank may do so, without the others."""
    draft = run / f"{MEMORY_LIMIT}.{os.urandom(4).hex()}"
    with suppress(OSError):  # the restart would then meet the same error, whose message says what to do
        draft.write_text(json.dumps({"format_version": _FORMAT_VERSION, "layout": layout, "limit": limit._asdict()}))
        draft.replace(run / MEMORY_LIMIT)


def within_limit(plan: Plan, writer: RunWriter, resume: bool) -> Plan:
    """Tighten the plan of a resumed run to any limit that was left for the same layout. Every rank must call this."""
    stored = writer.read(lambda run: _read_or_remove(run / MEMORY_LIMIT, resume))
    if stored.get("format_version") != _FORMAT_VERSION or stored["layout"] != str(plan.layout):
        return plan
    limit = Limit(**stored["limit"])
    plan = replace(
        plan,
        keeps_gathered=False,
        micro_batch_tokens=min(plan.micro_batch_tokens, limit.micro_batch_tokens),
        stretch_limit=min(plan.stretch_limit, limit.stretch_limit),
        activation_checkpointing=plan.activation_checkpointing or limit.activation_checkpointing,
    )
    notify(f"this run has run out of memory before, so micro-batches have up to {plan.micro_batch_tokens:,} tokens")
    return plan


def _read_or_remove(file: Path, resume: bool) -> dict:
    with suppress(FileNotFoundError, ValueError):
        if resume:
            return json.loads(file.read_bytes())
        file.unlink()
    return {}

"""Read the state of the folders checkpoints/step-N, and remove old ones. All else in checkpoints/ is the user's."""

import json
from collections.abc import Collection
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from isograd.core.errors import InputError, require
from isograd.runs.layout import CHECKPOINTS
from isograd.runs.migrate import upgraded_checkpoint_state
from isograd.runs.reader import run_checkpoints
from isograd.runtime.files import ABSENT, discard, draft_of, read_errors, remove

FORMAT_VERSION = 3
DRAFT = draft_of(Path("step")).name
STATE = "state.json"
ROUND = "round.pt"
_FILES = (STATE, ROUND, ".metadata", "*.distcp")


def read_state(checkpoint: Path) -> dict[str, Any]:
    """Return a checkpoint's state.json in the current format. Reject one from a later release."""
    with read_errors(checkpoint):
        state = _stored_state(checkpoint)
    version = state["format_version"]
    is_known = version in range(1, FORMAT_VERSION + 1)
    require(is_known, f"the checkpoint {checkpoint} has format {version}, from another isograd: upgrade")
    require(isinstance(state.get("settings"), dict), f"the checkpoint {checkpoint} is damaged: it has no settings")
    return upgraded_checkpoint_state(state)


def _stored_state(checkpoint: Path) -> dict[str, Any]:
    """Return state.json as it is stored. A disk error stays an OSError, since the checkpoint may be undamaged."""
    try:
        state = json.loads((checkpoint / STATE).read_bytes())
        has_own_name = "format_version" in state and checkpoint.name == f"step-{state['step']}"
    except (*ABSENT, ValueError, KeyError, TypeError) as error:
        raise InputError(f"the checkpoint {checkpoint} is damaged, or not isograd's: {error}") from None
    require(has_own_name, f"{checkpoint} is not a checkpoint that isograd wrote under that name. Rename it")
    return state


def lasting_checkpoints(run: Path) -> list[Path]:
    """Return a run's checkpoints, oldest first, without the temporary ones that only the save timer asked for."""
    return [checkpoint for checkpoint in run_checkpoints(run) if not _is_temporary(checkpoint)]


def _is_temporary(checkpoint: Path) -> bool:
    try:
        return _stored_state(checkpoint).get("temporary", False)
    except InputError:
        return False


def remove_older_checkpoints(run: Path, keep: int) -> None:
    """Remove all checkpoints except the latest one and the latest `keep` lasting ones."""
    remove_checkpoints(run, but=[*run_checkpoints(run)[-1:], *lasting_checkpoints(run)[-keep:]])


def remove_checkpoints(run: Path, but: Collection[Path] = ()) -> None:
    """Remove a run's checkpoints, oldest first, except those in `but` and any to which the user has added a file."""
    remove(run / CHECKPOINTS / DRAFT)
    for checkpoint in run_checkpoints(run):
        if checkpoint not in but and _has_only_our_files(checkpoint):
            discard(checkpoint, run / CHECKPOINTS / DRAFT)


def check_removable(run: Path) -> None:
    """Check that all of a run's checkpoints can be removed. One that stayed would be mistaken for the next run's."""
    for checkpoint in run_checkpoints(run):
        if not _has_only_our_files(checkpoint):
            raise InputError(f"{checkpoint} holds files that isograd did not write. Rename or remove it")


def _has_only_our_files(checkpoint: Path) -> bool:
    try:
        _stored_state(checkpoint)
    except InputError:
        return False
    for file in checkpoint.iterdir():
        if not any(fnmatch(file.name, pattern) for pattern in _FILES):
            return False
    return not checkpoint.is_symlink()

"""Finding and removing the folders checkpoints/step-N. Whatever else is in checkpoints/ is the user's."""

import json
from collections.abc import Collection
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from isograd.core.errors import InputError, require
from isograd.runs.migrate import upgraded_checkpoint_state
from isograd.runs.reader import checkpoints_in
from isograd.runtime.files import ABSENT, discard, draft_of, read_errors, remove

FORMAT_VERSION = 2
DRAFT = draft_of(Path("step")).name
STATE = "state.json"
ROUND = "round.pt"
_FILES = (STATE, ROUND, ".metadata", "*.distcp")


def stored_checkpoints(root: Path) -> list[Path]:
    """Oldest first."""
    with read_errors(root):
        return checkpoints_in(root)


def read_state(checkpoint: Path) -> dict[str, Any]:
    """Return a checkpoint's state.json in today's format, and refuse one from a later release."""
    with read_errors(checkpoint):
        state = _stored_state(checkpoint)
    version = state["format_version"]
    is_known = version in range(1, FORMAT_VERSION + 1)
    require(is_known, f"the checkpoint {checkpoint} has format {version}, from another isograd: upgrade")
    require(isinstance(state.get("settings"), dict), f"the checkpoint {checkpoint} is damaged: it has no settings")
    return upgraded_checkpoint_state(state)


def _stored_state(checkpoint: Path) -> dict[str, Any]:
    """Its state.json. A failing disk raises OSError, since the checkpoint may be sound."""
    try:
        state = json.loads((checkpoint / STATE).read_bytes())
        named_rightly = "format_version" in state and checkpoint.name == f"step-{state['step']}"
    except (*ABSENT, ValueError, KeyError, TypeError) as error:
        raise InputError(f"the checkpoint {checkpoint} is damaged, or not isograd's: {error}") from None
    require(named_rightly, f"{checkpoint} is not a checkpoint that isograd wrote under that name. Rename it")
    return state


def lasting_checkpoints(root: Path) -> list[Path]:
    """All but the temporary ones, which only the clock asked for. Oldest first."""
    return [checkpoint for checkpoint in stored_checkpoints(root) if not _is_temporary(checkpoint)]


def _is_temporary(checkpoint: Path) -> bool:
    try:
        return _stored_state(checkpoint).get("temporary", False)
    except InputError:
        return False


def remove_older_checkpoints(root: Path, keep: int) -> None:
    """The latest one stays, and so do the latest `keep` of the lasting ones."""
    remove_checkpoints(root, but=[*stored_checkpoints(root)[-1:], *lasting_checkpoints(root)[-keep:]])


def remove_checkpoints(root: Path, but: Collection[Path] = ()) -> None:
    """Oldest first. One to which the user has added a file stays."""
    remove(root / DRAFT)
    for checkpoint in stored_checkpoints(root):
        if checkpoint not in but and _is_only_ours(checkpoint):
            discard(checkpoint, root / DRAFT)


def check_removable(root: Path) -> None:
    """A checkpoint that stayed would be taken for the next run's."""
    for checkpoint in stored_checkpoints(root):
        require(_is_only_ours(checkpoint), f"{checkpoint} holds files that isograd did not write. Rename or remove it")


def _is_only_ours(checkpoint: Path) -> bool:
    try:
        _stored_state(checkpoint)
    except InputError:
        return False
    files = [file.name for file in checkpoint.iterdir()]
    return not checkpoint.is_symlink() and all(any(fnmatch(file, own) for own in _FILES) for file in files)

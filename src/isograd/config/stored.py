"""Reading options back from the config.yaml that a run wrote, to resume the run or to repeat it."""

import os
import stat
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from isograd.config.base import Options
from isograd.config.fields import flag
from isograd.config.methods import MethodConfig
from isograd.config.mistakes import CODE_OPTIONS
from isograd.config.yaml_file import Entry, as_in_a_file, is_on, read_options

# A resumed run may have moved to other machines, and no file can grant trust in the caller's name.
_NEVER_RESUMED = ("device", "context_parallel", "trust_remote_code")
# A new run takes these from the model that it starts from. A run that did not store them ran without them.
_TAKEN_FROM_THE_MODEL = ("quantize", "template_options")


def file_options(file: Path, kind: type[Options], command: str, mistakes: list[str]) -> dict[str, Entry]:
    """The options that any YAML file states.

    A run's file also lists what the defaults were. Each of those counts as stated only if today's default is another,
    so the run can be repeated by any release, and also with other flags to which that default does not apply.
    """
    entries = read_options(file, kind, command, mistakes)
    stated = {name: entry for name, entry in entries.items() if not entry.was_default}
    if len(stated) == len(entries) or not issubclass(kind, MethodConfig):
        return stated
    try:
        today = kind.model_validate({name: entry.value for name, entry in stated.items()}).all_defaults()
    except ValidationError:
        return entries  # the caller reports the mistake, unless a flag mends it
    return {
        name: entry for name, entry in entries.items() if name in stated or entry.value != as_in_a_file(today.get(name))
    }


def folder_to_resume(options: Mapping[str, Any]) -> Path | None:
    """The run folder that these options ask to resume, if it has stored options of its own."""
    if not is_on(options.get("resume")) or not isinstance(options.get("output"), str):
        return None
    folder = Path(options["output"]).expanduser()
    return folder if os.path.exists(folder / "config.yaml") else None


def resumed_options(
    folder: Path, kind: type[Options], command: str, given: Mapping[str, Any], mistakes: list[str]
) -> dict[str, Entry]:
    """What a resumed run takes from its own config.yaml: each option that is not among those `given`."""
    file = folder / "config.yaml"
    entries = dict.fromkeys(_TAKEN_FROM_THE_MODEL, Entry(None, str(file))) | file_options(file, kind, command, mistakes)
    entries = {name: entry for name, entry in entries.items() if name not in (*_NEVER_RESUMED, *given)}
    code = [flag(name) for name in CODE_OPTIONS if name in entries and ":" in str(entries[name].value)]
    if code and _others_can_write(file):
        mistakes.append(f"{file} names code to run, but another user can write it. Give {' and '.join(code)} yourself")
    return entries


def _others_can_write(file: Path) -> bool:
    status = file.stat()
    return status.st_uid not in (0, os.geteuid()) or bool(status.st_mode & stat.S_IWOTH)

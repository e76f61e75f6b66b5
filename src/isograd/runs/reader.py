"""Read a run folder without loading a model: its options, its metrics, its exports and its checkpoints."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from isograd.core.errors import InputError, require
from isograd.runs.hub_names import fetched_adapter, is_hub_name
from isograd.runs.layout import (
    ADAPTER_CONFIG,
    BEST_RECORD,
    CHECKPOINTS,
    CONFIG,
    METRICS,
    MODEL_FILES,
    run_folder_around,
)
from isograd.runs.logs import Row, read_rows
from isograd.runtime.files import read_errors

BEST_FORMAT_VERSION = 1


def holds_model(folder: Path) -> bool:
    """Return whether a folder holds a full model or an adapter."""
    return any(os.path.exists(folder / file) for file in MODEL_FILES)


def model_in(name: str) -> str:
    """Return the `best` of a run folder if it has one, or else its `model`.

    For an adapter on the Hub, return the folder that it is downloaded to. Return any other name unchanged.
    """
    if "/" in name and is_hub_name(name):
        return fetched_adapter(name) or name
    folder = Path(name).expanduser()
    try:
        if holds_model(folder) or run_options(folder) is None:
            return name
        kinds = ("best", "model") if (folder / "best" / BEST_RECORD).exists() else ("model",)
        exports = [folder / kind for kind in kinds if holds_model(folder / kind)]
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror}. Check the path") from None
    require(
        exports,
        f"the run in {name} has written no model yet. Finish it with --resume, or give isograd export one of its "
        "checkpoints",
    )
    return str(exports[0])


def run_options(folder: Path) -> dict[str, Any] | None:
    """Return the options in a run folder's config.yaml, or None if this is not a run folder."""
    try:
        text = (folder / CONFIG).read_bytes()
        options = yaml.safe_load(text) if text.startswith(b"format_version:") else None
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, yaml.YAMLError):
        return None
    return options if isinstance(options, dict) else None


def run_metrics(run: Path) -> list[Row]:
    """Return the rows of a run's metrics.jsonl, one for each step."""
    return list(read_rows(run / METRICS))


def best_record(run: Path) -> dict[str, Any]:
    """Return the best.json that says why a run's `best` was chosen. It is empty if there is no readable one."""
    with suppress(FileNotFoundError, NotADirectoryError, ValueError):
        record = json.loads((run / "best" / BEST_RECORD).read_bytes())
        if isinstance(record, dict) and record.get("format_version") == BEST_FORMAT_VERSION:
            return record
    return {}


def run_checkpoints(run: Path) -> list[Path]:
    """Return a run's folders checkpoints/step-N, oldest first. `checkpoint_files.read_state` reads one."""
    with read_errors(run / CHECKPOINTS):
        paths = list((run / CHECKPOINTS).glob("step-*"))
    return sorted((path for path in paths if re.fullmatch(r"step-[1-9][0-9]*", path.name)), key=_step_of)


def latest_checkpoint(run: Path) -> Path | None:
    """Return the checkpoint with the highest step, or None if the run has none."""
    checkpoints = run_checkpoints(run)
    return checkpoints[-1] if checkpoints else None


def _step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def steps_taken(run: Path) -> int:
    """Return the number of steps that a run has taken, going by its log and its checkpoints."""
    logged, checkpoint = 0, latest_checkpoint(run)
    with suppress(FileNotFoundError), (run / METRICS).open("rb") as lines:
        logged = sum(line.endswith(b"\n") for line in lines)  # each step has one row
    return max(logged, _step_of(checkpoint) if checkpoint else 0)


def options_behind(name: str) -> dict[str, Any]:
    """Return the options of the run that wrote this model or checkpoint, if it is still in its run folder."""
    run = run_folder_around(Path(model_in(name)).expanduser().absolute())
    return (run_options(run) if run else None) or {}


def adapter_options(name: str) -> dict[str, Any] | None:
    """Return the contents of adapter_config.json if the named model is an adapter, or else None."""
    file = Path(model_in(name)).expanduser() / ADAPTER_CONFIG
    if not file.exists():
        return None
    try:
        options = json.loads(file.read_bytes())
        method, base = options["peft_type"], options["base_model_name_or_path"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"cannot read {file} as PEFT writes it: {error!r}") from None
    require(method == "LORA", f"{name} holds an adapter of PEFT's kind {method}, and only LoRA is supported")
    require(base and isinstance(base, str), f"{file} names no base. Set base_model_name_or_path to its base model")
    # PEFT would import the module that megatron_core names.
    require(not options.get("megatron_config"), f"{file}: megatron_config is set. Give an adapter for transformers")
    return options

"""Read what a run has left behind, without loading a model: its options, its exports and its checkpoints."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from isograd.core.errors import InputError, require
from isograd.runs.layout import ADAPTER_CONFIG, BEST_RECORD, MODEL_FILES, run_folder_around



def holds_model(folder: Path) -> bool:
    """Whether it holds a whole model or an adapter."""
    return any(os.path.exists(folder / file) for file in MODEL_FILES)


def model_in(name: str) -> str:
    """For a run folder, the `best` that --keep-best wrote, or else its `model`. Any other name stays as it is."""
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
    """What the config.yaml of a run folder holds. None for any other folder."""
    try:
        text = (folder / "config.yaml").read_bytes()
        options = yaml.safe_load(text) if text.startswith(b"format_version:") else None
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, yaml.YAMLError):
        return None
    return options if isinstance(options, dict) else None


def checkpoints_in(root: Path) -> list[Path]:
    """The folders step-N in a run's `checkpoints`, oldest first."""
    return sorted((path for path in root.glob("step-*") if re.fullmatch(r"step-[1-9][0-9]*", path.name)), key=_step_of)


def latest_checkpoint(run: Path) -> Path | None:
    """The checkpoint of a run folder that has the highest step, if it has any."""
    checkpoints = checkpoints_in(run / "checkpoints")
    return checkpoints[-1] if checkpoints else None


def _step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def steps_taken(run: Path) -> int:
    """How far the run in this folder got, by its log and its checkpoints."""
    logged, checkpoint = 0, latest_checkpoint(run)
    with suppress(FileNotFoundError), (run / "metrics.jsonl").open("rb") as lines:
        logged = sum(line.endswith(b"\n") for line in lines)  # a row for each step
    return max(logged, _step_of(checkpoint) if checkpoint else 0)


def options_behind(name: str) -> dict[str, Any]:
    """Those of the run that wrote this model or checkpoint, if it still lies in its run folder."""
    run = run_folder_around(Path(model_in(name)).expanduser().absolute())
    return (run_options(run) if run else None) or {}


def adapter_options(name: str) -> dict[str, Any] | None:
    """What adapter_config.json holds, if this name leads to an adapter."""
    file = Path(model_in(name)).expanduser() / ADAPTER_CONFIG
    if not file.exists():
        return None
    try:
        options = json.loads(file.read_bytes())
        method, base = options["peft_type"], options["base_model_name_or_path"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"cannot read {file} as PEFT writes it: {error!r}") from None
    require(method == "LORA", f"{name} holds an adapter of PEFT's kind {method}, and only LoRA is supported")
    require(base and isinstance(base, str), f"{file} names no base. Put the adapter's under base_model_name_or_path")
    # PEFT would import the module that megatron_core names.
    require(not options.get("megatron_config"), f"{file}: megatron_config is set. Give an adapter for transformers")
    return options

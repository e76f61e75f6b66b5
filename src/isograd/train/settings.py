"""A run's options as its folder stores them."""

import os
from pathlib import Path
from typing import Any

import torch

from isograd.config.methods import MethodConfig
from isograd.config.mistakes import CODE_OPTIONS
from isograd.core.addresses import without_login
from isograd.data.sources import on_hub
from isograd.inputs import is_placeholder
from isograd.rollout.reward_model import names_model

# Their defaults depend on other options or on the machine, so config.yaml states them.
_ALWAYS_STATED = ("lr", "epochs", "threads", "aggregation")
_NEVER_STORED = {"overwrite", "resume", "dry_run", "trust_remote_code"}  # each is the choice of one call
_MAY_BE_PATHS = ("model", "tokenizer", "chat_template", "response_template", "reference", "teacher")


def options_to_store(config: MethodConfig, output: Path, dtype: torch.dtype) -> dict[str, Any]:
    """For config.yaml, which repeats the run from any directory."""
    stated = config.without_defaults().keys() | {*_ALWAYS_STATED, "output", "dtype"}
    options = with_absolute_paths(config.model_dump(mode="json", exclude=_NEVER_STORED))
    if options.get("sampler_url"):
        options["sampler_url"] = without_login(options["sampler_url"])
    for switch in ("activation_checkpointing", "compile"):
        options[switch] = config.choice(switch)  # a stored "false" would mean never
    options |= {"output": config.output or os.path.relpath(output), "dtype": dtype_name(dtype)}
    return {name: value for name, value in options.items() if name in stated and value is not None}


def dtype_name(dtype: torch.dtype) -> str:
    """As --dtype spells it."""
    return str(dtype).removeprefix("torch.")


def with_absolute_paths(options: dict[str, Any]) -> dict[str, Any]:
    """Names on the Hub, built-in rewards and Python objects stay as they are."""
    options = dict(options)
    for name, value in options.items():
        if isinstance(value, list):
            options[name] = [_absolute(item) if _is_path(name, item) else item for item in value]
        elif _is_path(name, value):
            options[name] = _absolute(value)
    return options


def _is_path(option: str, value: Any) -> bool:
    if not isinstance(value, str) or is_placeholder(value):
        return False
    if option in ("data", "eval_data"):
        return not on_hub(value)
    if option in CODE_OPTIONS:
        return ".py:" in value or (names_model(value) and Path(value).expanduser().exists())
    return option in _MAY_BE_PATHS and Path(value).expanduser().exists()


def _absolute(path: str) -> str:
    return str(Path(path).expanduser().absolute())

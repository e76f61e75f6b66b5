"""Prepare a run's options for its config.yaml, from which the run can be repeated or resumed."""

import os
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError

from isograd.config.mistakes import CODE_OPTIONS
from isograd.config.options.method import MethodConfig
from isograd.core.errors import InputError
from isograd.data.read.sources import on_hub
from isograd.rollout.rewards.model import names_model
from isograd.runs.result_record import record_of
from isograd.runtime.json_values import json_value
from isograd.runtime.redaction import without_login
from isograd.train.inputs import is_placeholder
from isograd.train.methods.objective import named_loss
from isograd.weight_formats.rounding import dtype_name

# Their defaults depend on other options or on the machine, so config.yaml states them.
_ALWAYS_STATED = ("lr", "epochs", "threads", "aggregation")
_NEVER_STORED = {"overwrite", "resume", "dry_run", "trust_remote_code"}  # these apply to one call only
_MAY_BE_PATHS = (
    *("model", "tokenizer", "reference", "teacher"),
    *("chat_template", "response_template", "judge_prompt", "image_root"),
)


def options_to_store(config: MethodConfig, output: Path, dtype: torch.dtype) -> dict[str, Any]:
    """Return the options that config.yaml states. Paths are absolute, so that it works from any directory."""
    stated = config.without_defaults().keys() | {*_ALWAYS_STATED, "output", "dtype"}
    options = with_absolute_paths(config.model_dump(mode="json", exclude=_NEVER_STORED))
    if options.get("sampler_url"):
        options["sampler_url"] = [without_login(url) for url in options["sampler_url"]]
    options |= {"output": config.output or os.path.relpath(output), "dtype": dtype_name(dtype)}
    if config.adapter and not config.quantize and record_of(config.model).quantize:
        options["quantize"], stated = "none", stated | {"quantize"}  # or a repeat would inherit the adapter's
    return {name: value for name, value in options.items() if name in stated and value is not None}


def defaults_in_effect(config: MethodConfig, max_length: int) -> dict[str, Any]:
    """Return the defaults of the unstated options that shape this run. A default of 0 is off, and is left out."""
    stated = config.without_defaults()

    def applies(name: str, value: Any) -> bool:
        try:
            with_it_stated = type(config).model_validate(stated | {name: value}).resolved()
            if not config.loss:
                named_loss(with_it_stated, max_length)
        except (InputError, ValidationError):
            return False
        return True

    left_out = {name: x for name, x in config.all_defaults().items() if name not in (*stated, *_ALWAYS_STATED)}
    return {name: json_value(value) for name, value in left_out.items() if value and applies(name, value)}


def with_absolute_paths(options: dict[str, Any]) -> dict[str, Any]:
    """Return the options with each path made absolute. Hub names, built-in rewards and placeholders are unchanged."""
    options = dict(options)
    for name, value in options.items():
        if isinstance(value, list):
            options[name] = [_absolute(item) if _is_path(name, item) else item for item in value]
        elif isinstance(value, dict):
            options[name] = {key: _absolute(item) if _is_path(name, item) else item for key, item in value.items()}
        elif _is_path(name, value):
            options[name] = _absolute(value)
    return options


def _is_path(option: str, value: Any) -> bool:
    if not isinstance(value, str) or is_placeholder(value):
        return False
    if option in ("data", "eval_data"):
        return not on_hub(value)
    if option == "start_vllm":
        return "/" in value  # a bare name is looked up in PATH
    if option in CODE_OPTIONS:
        return ".py:" in value or (names_model(value) and Path(value).expanduser().exists())
    return option in _MAY_BE_PATHS and Path(value).expanduser().exists()


def _absolute(path: str) -> str:
    return str(Path(path).expanduser().absolute())

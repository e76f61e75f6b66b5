"""Describe a run for the model cards of its results, and of all that is later trained from them."""

import math
from pathlib import Path, PurePath
from typing import Any

from isograd.config.mistakes import code_specs
from isograd.config.options.method import MethodConfig
from isograd.data.read.sources import on_hub
from isograd.runs.hub_names import hub_name_of
from isograd.runs.reader import run_metrics
from isograd.runs.result_record import ResultRecord, Stage
from isograd.train.inputs import is_placeholder

_SETTINGS = ("batch_size", "group_size", "lr", "lora_rank", "quantize", "system")
_NAMED = ("teacher", "reward", "env", "agent")
_HELD_OUT = ("loss", "accuracy", "reward", "pass@")  # how the names of the metrics worth publishing start


def with_stage(record: ResultRecord, config: MethodConfig, run: Path, step: int) -> ResultRecord:
    """Return the record with one more stage: this run, up to `step`."""
    settings: dict[str, Any] = {"steps": step} | {name: getattr(config, name, None) for name in _SETTINGS}
    settings |= {name: list(map(_public_name, code_specs(getattr(config, name, None)))) for name in _NAMED}
    hub_data = [entry for entry in config.data if not is_placeholder(entry) and on_hub(entry)]
    stage = Stage(
        method=config.method,
        data=[entry if entry in hub_data else _last_part(entry) for entry in config.data],
        hub_data=[entry.partition(":")[0] for entry in hub_data],
        settings={name: value for name, value in settings.items() if value},
        held_out=_held_out(run_metrics(run)[:step]),
    )
    return record.updated(stages=[*record.stages, stage])


def _public_name(spec: str) -> str:
    """Return the name of a function without its file, or that of a model without its folders."""
    return hub_name_of(spec) or _last_part(spec if is_placeholder(spec) else spec.rpartition(":")[2])


def _last_part(path: str) -> str:
    return path if is_placeholder(path) else PurePath(path).name


def _held_out(rows: list[dict[str, Any]]) -> dict[str, tuple[float | None, float | None]]:
    """Return the main held-out metrics before the first step, and after the last if that one was evaluated."""
    first, last = (rows[0], rows[-1]) if rows else ({}, {})
    names = [key.removeprefix("eval_") for key in last if key.startswith("eval_")]
    names = [name for name in names if name.startswith(_HELD_OUT)]
    if {"reward", "loss"} <= set(names) and _rounded(last.get("eval_loss")) == _rounded(-(last["eval_reward"] or 0)):
        names.remove("loss")  # in RL it only repeats the reward
    return {name: (_rounded(first.get(f"initial_eval_{name}")), _rounded(last[f"eval_{name}"])) for name in names}


def _rounded(figure: Any) -> float | None:
    return float(f"{figure:.4g}") if isinstance(figure, int | float) and math.isfinite(figure) else None

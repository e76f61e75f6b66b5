"""What a run leaves behind: its exports, and what a Python call returns."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from isograd.config.options.methods import MethodConfig
from isograd.core.errors import notify
from isograd.engine.memory.plan import Plan
from isograd.engine.policy import Policy, Weights
from isograd.exporting.model import export_source, stored_dtype
from isograd.loading.earlier_stage import Adapter, base_fingerprint
from isograd.loading.in_memory import LoadedModel, remember_training
from isograd.loading.pretrained import Pretrained
from isograd.lora.adapter import load_adapter, set_base_name
from isograd.runs.folder import RunFolder
from isograd.runs.layout import BEST_RECORD
from isograd.runs.reader import steps_taken
from isograd.runs.result_record import record_of
from isograd.runtime.json_values import to_json
from isograd.train.inputs import Inputs
from isograd.weight_formats.low_bit import round_as_quantised
from isograd.weight_formats.safetensors_files import save_model


@dataclass(frozen=True)
class Result:
    """What a training call returns.

    folder: the run folder. The trained model, or adapter, is in `folder / "model"`.
    metrics: the rows of metrics.jsonl, one for each step.
    model: if the call was given a loaded model, the trained one: that very model or, with `lora_rank`, a PEFT model
        that shares its weights. Otherwise None, and so for a reward model.
    plan: the memory plan that the run began with. A `dry_run` gives only this, and its `folder` is not created.
    """

    folder: Path
    metrics: list[dict[str, Any]] = field(repr=False)
    model: Any = field(default=None, repr=False)
    plan: Plan | None = field(default=None, repr=False)

    def __fspath__(self) -> str:
        """So the next stage takes a result wherever it takes a run folder."""
        return str(self.folder)


def export_model(
    folder: RunFolder, config: MethodConfig, inputs: Inputs, policy: Policy, snapshot: Iterator[Weights]
) -> None:
    """Write `model`, and `merged` if it was asked for."""
    if config.merge_lora:
        folder.remove_export("merged")  # a crash must not leave an older one beside the new model
    destination, step = folder.path / "model", steps_taken(folder.path)
    folder.export("model", lambda draft: _write(draft, destination, config, inputs, policy, snapshot, step))
    if config.merge_lora:
        export_merged(folder, config, inputs)


def export_best(
    folder: RunFolder,
    config: MethodConfig,
    inputs: Inputs,
    policy: Policy,
    snapshot: Iterator[Weights],
    record: dict[str, Any],
) -> None:
    """Write `best`. Its record goes inside, so that the two are replaced together."""

    def write(draft: Path) -> None:
        _write(draft, folder.path / "best", config, inputs, policy, snapshot, record["step"])
        (draft / BEST_RECORD).write_text(to_json(record), encoding="utf-8")

    folder.export("best", write)


def _write(
    draft: Path,
    destination: Path,
    config: MethodConfig,
    inputs: Inputs,
    policy: Policy,
    snapshot: Iterator[Weights],
    step: int,
) -> None:
    assert policy.record is not None
    policy.export(draft, snapshot, inputs.encoder.tokenizer_if_any, stored_dtype(config.save_dtype, policy.record))
    record = policy.record.updated(step=step)
    if policy.is_adapter and isinstance(inputs.model, LoadedModel):
        record = record.updated(base=base_fingerprint(_stored_base(inputs.model, draft, destination)))
    record.write(draft)


def _stored_base(source: LoadedModel, draft: Path, destination: Path) -> Pretrained:
    """An adapter names its base. One that was built or changed in memory has no name, so it is saved too."""
    if source.is_as_stored():
        return Pretrained(source.module.name_or_path, source.remote_code)
    save_model(source.base_copy(), draft / "base")
    set_base_name(draft, str(destination / "base"))
    notify(f"the model that was passed in is stored nowhere, so the adapter's base is saved in {destination / 'base'}")
    return Pretrained(str(draft / "base"), source.remote_code)


def export_merged(folder: RunFolder, config: MethodConfig, inputs: Inputs) -> None:
    """Write `merged`: the base model, with the adapter in `model` folded in."""
    source = inputs.model
    base = source.base if isinstance(source, Adapter) else source
    trained = Adapter(
        str(folder.path / "model"), source.remote_code, source.tokenizer_source, as_scorer=source.as_scorer, base=base
    )
    tokenizer = inputs.encoder.tokenizer_if_any
    folder.export("merged", lambda draft: export_source(trained, tokenizer, draft, config.save_dtype, config.quantize))


def model_for_caller(config: MethodConfig, inputs: Inputs, policy: Policy | None) -> Any:
    """`Result.model`. With no `policy`, the run had finished before this call, and its export is used."""
    source, exported = inputs.model, inputs.output / "model"
    if not isinstance(source, LoadedModel) or source.as_scorer:
        return None
    model = _trained_model(config, source, exported, policy)
    remember_training(model, inputs.encoder.tokenizer_if_any, record_of(str(exported)).template_options)
    return model


def _trained_model(config: MethodConfig, source: LoadedModel, exported: Path, policy: Policy | None) -> Any:
    if config.lora_rank:
        notify("the model that was passed in is unchanged. `result.model` is that model with the trained adapter")
        base = source.weights(frozen=True)
        if config.quantize:
            round_as_quantised(base, config.quantize)
        return load_adapter(base, exported)
    if policy is None:
        trained = source.trained_copy(exported)
    else:
        trained = {name.removeprefix("module."): weight for name, weight in policy.weights.items()}
    source.write_back(trained, record_of(str(exported)).computed_in)
    return source.module

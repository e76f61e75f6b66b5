"""Export a run's trained model, and build the result that a Python call returns."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from isograd.config.options.method import MethodConfig
from isograd.core.errors import notify
from isograd.data.tokenize.encoder import Encoder
from isograd.engine.memory.plan import Plan
from isograd.engine.policy import Policy, Weights
from isograd.exporting.card import card_written
from isograd.exporting.model import export_source, stored_dtype
from isograd.loading.in_memory import LoadedModel, remember_training
from isograd.loading.open_model import Adapter, base_fingerprint
from isograd.loading.pretrained import Pretrained
from isograd.lora.adapter import load_adapter, set_base_name
from isograd.runs.folder import RunFolder
from isograd.runs.layout import BEST_RECORD
from isograd.runs.reader import run_metrics, steps_taken
from isograd.runs.result_record import record_of
from isograd.runtime.json_values import to_json
from isograd.train.saving.run_writer import RunWriter
from isograd.train.saving.stage import with_stage
from isograd.weight_formats.low_bit import round_as_quantised
from isograd.weight_formats.safetensors_files import save_model


@dataclass(frozen=True)
class Result:
    """Holds the folder, the metrics and the trained model of a finished run. Every training call returns one.

    folder: the run folder. The trained model or adapter is in `folder / "model"`.
    metrics: the rows of metrics.jsonl, one for each step.
    model: the trained model, if the call was given a loaded one. It is that same object or, with `lora_rank`, a PEFT
        model that shares its weights. It is None if the call was given a name, and for a reward model.
    plan: the memory plan that the run began with. A `dry_run` gives only this, and its `folder` is not created.
    """

    folder: Path
    metrics: list[dict[str, Any]] = field(repr=False)
    model: Any = field(default=None, repr=False)
    plan: Plan | None = field(default=None, repr=False)

    def __fspath__(self) -> str:
        """Return the run folder's path, so that the next stage accepts a result wherever it accepts a run folder."""
        return str(self.folder)


@dataclass(frozen=True)
class Exporter:
    """Writes a run's exports: the folders `model`, `merged` and `best`. Every rank must call each public method.

    pretrained: the model that the run began with.
    """

    config: MethodConfig
    pretrained: Pretrained
    encoder: Encoder
    writer: RunWriter

    def export_model(self, policy: Policy) -> None:
        """Write `model`, and also `merged` with --merge-lora."""

        def write(folder: RunFolder, weights: Iterator[Weights]) -> None:
            if self.config.merge_lora:
                folder.remove_export("merged")  # a crash must not leave an older one beside the new model
            step = steps_taken(folder.path)
            folder.export("model", lambda draft: self._write_policy(draft, "model", policy, weights, step))
            if self.config.merge_lora:
                self._export_merged(folder)

        self.writer.export(policy, write)

    def export_best(self, policy: Policy, record: dict[str, Any]) -> None:
        """Write `best`. The record of its metric goes inside it, so that the two are replaced together."""

        def write(draft: Path, weights: Iterator[Weights]) -> None:
            self._write_policy(draft, "best", policy, weights, record["step"])
            (draft / BEST_RECORD).write_text(to_json(record), encoding="utf-8")

        self.writer.export(policy, lambda folder, weights: folder.export("best", lambda draft: write(draft, weights)))

    def export_merged_if_missing(self) -> None:
        """Write `merged` for a finished run that has `model`, if --merge-lora asks for it and it does not exist."""
        if self.config.merge_lora and not self.writer.call(RunFolder.has_export, "merged"):
            self.writer.call(RunFolder.claim)
            self.writer.call(self._export_merged)

    def _write_policy(self, draft: Path, name: str, policy: Policy, weights: Iterator[Weights], step: int) -> None:
        """Write the weights, the tokenizer, the card and isograd.json into the draft of the export of this name."""
        assert policy.record is not None
        dtype = stored_dtype(self.config.save_dtype, policy.record)
        record = with_stage(policy.record, self.config, self.writer.path, step).updated(step=step)
        with card_written(draft, record, self.pretrained.as_scorer):
            policy.export(draft, weights, self.encoder.tokenizer_if_any, dtype)
        if policy.is_adapter and isinstance(self.pretrained, LoadedModel):
            base = _stored_base(self.pretrained, draft, self.writer.path / name)
            record = record.updated(base=base_fingerprint(base))
        record.write(draft)

    def _export_merged(self, folder: RunFolder) -> None:
        """Write `merged`, which is the base model with the adapter in `model` merged into it."""
        config, first, tokenizer = self.config, self.pretrained, self.encoder.tokenizer_if_any
        base = first.base if isinstance(first, Adapter) else first
        name = str(folder.path / "model")
        adapter = Adapter(name, first.remote_code, first.tokenizer_source, as_scorer=first.as_scorer, base=base)
        folder.export(
            "merged", lambda draft: export_source(adapter, tokenizer, draft, config.save_dtype, config.quantize)
        )

    def result(self, policy: Policy | None, plan: Plan | None = None) -> Result:
        """Return the call's result. `policy` is None if the run had finished before this call: its export is used."""
        given, exported, model = self.pretrained, self.writer.path / "model", None
        if isinstance(given, LoadedModel) and not given.as_scorer:
            model = _trained_model(self.config, given, exported, policy)
            remember_training(model, self.encoder.tokenizer_if_any, record_of(str(exported)).template_options)
            if model is given.module:
                self.writer.call(lambda folder: folder.note_write_back(given.trainable_hash()))
        return Result(self.writer.path, self.writer.read(run_metrics), model, plan)


def _stored_base(given: LoadedModel, draft: Path, destination: Path) -> Pretrained:
    """Return an adapter's base as stored. One that was built or changed in memory is first saved with the adapter."""
    if given.is_as_stored():
        return Pretrained(given.module.name_or_path, given.remote_code)
    save_model(given.base_copy(), draft / "base")
    set_base_name(draft, str(destination / "base"))
    notify(f"the model that was passed in is stored nowhere, so the adapter's base is saved in {destination / 'base'}")
    return Pretrained(str(draft / "base"), given.remote_code)


def _trained_model(config: MethodConfig, given: LoadedModel, exported: Path, policy: Policy | None) -> Any:
    """Return the caller's model with the trained weights copied in or, with LoRA, wrapped in the trained adapter."""
    if config.lora_rank:
        notify("the model that was passed in is unchanged. `result.model` is that model with the trained adapter")
        base = given.weights(frozen=True)
        if config.quantize:
            round_as_quantised(base, config.quantize)
        return load_adapter(base, exported)
    if policy is None:
        trained = given.trained_copy(exported)
    else:
        trained = {name.removeprefix("module."): weight for name, weight in policy.weights.items()}
    given.write_back(trained, record_of(str(exported)).computed_in)
    return given.module

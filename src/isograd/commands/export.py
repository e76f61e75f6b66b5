"""Implement `isograd export`, which turns what a run has left into one folder that transformers or vLLM can serve."""

import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from isograd.config.options.methods import METHODS
from isograd.config.options.trained import ExportConfig
from isograd.config.options.training import ModelOptions
from isograd.config.resolve import resolve
from isograd.config.stored import NEED_TRUST
from isograd.core.errors import located, notify, require
from isograd.core.ranks import Ranks
from isograd.core.terminal import printable
from isograd.data.tokenize.encoder import Encoder
from isograd.engine.build import Loader
from isograd.exporting import gguf
from isograd.exporting.model import export_source
from isograd.exporting.push import check_destination, push
from isograd.loading.fingerprint import model_difference, model_fingerprint, tokenizer_fingerprint
from isograd.loading.open_model import open_model, published_dtype
from isograd.loading.pretrained import Pretrained
from isograd.loading.scalar_head import VALUE_HEAD_FILE
from isograd.runs.checkpoint_files import STATE
from isograd.runs.reader import run_options
from isograd.runtime.files import make_folder, publish, read_errors, write_errors
from isograd.train.inputs import is_placeholder, policy_source
from isograd.train.process import process_settings
from isograd.train.saving.checkpoints import Checkpoints
from isograd.train.saving.stage import with_stage


def main(config: ExportConfig) -> None:
    """Export the model, and print where it is."""
    print(printable(f"The model is in {export(config)}"), file=sys.stderr)


def export(config: ExportConfig) -> Path | str:
    """Export the model, and return its path or, if it is only pushed, its address."""
    if config.push:
        check_destination(config.push, config.public)
    if not config.output:
        assert config.push is not None
        with tempfile.TemporaryDirectory() as scratch:
            return push(_write(config, Path(scratch, "model")), config.push, config.public)
    output = _write(config, Path(config.output).expanduser().resolve())
    if config.push:
        with located(f"{output} is written"):
            notify(f"the model is also at {push(output, config.push, config.public)}")
    return output


def _write(config: ExportConfig, output: Path) -> Path:
    """Write a folder or a GGUF file. It appears whole or not at all, and replaces nothing."""
    model = Path(config.model).expanduser().resolve()
    _require_unused(output)
    converter = gguf.find_converter() if _is_gguf(output) else None
    is_checkpoint = (model / STATE).exists()
    if not is_checkpoint:
        source = open_model(config.model, config.trust_remote_code)

    with write_errors(output), process_settings(ModelOptions(model=config.model, device="cpu")):
        make_folder(output.parent)
        with tempfile.TemporaryDirectory(prefix=f".{output.name}.", dir=output.parent) as scratch:
            if is_checkpoint:
                _write_checkpoint(model, Path(scratch, "checkpoint"), config.trust_remote_code)
                source = open_model(f"{scratch}/checkpoint", config.trust_remote_code)
            quantize = config.quantize if "quantize" in config.model_fields_set else source.quantize
            if Path(source.name, VALUE_HEAD_FILE).exists():
                notify("the export leaves out PPO's value head, which serving has no use for")
            source = replace(source, as_scorer=source.score_weight() is not None)
            require(not (converter and source.as_scorer), "a reward model has no GGUF form. Export it to a folder")
            draft = Path(scratch, "draft")
            export_source(source, _tokenizer_if_any(source), draft, config.dtype, quantize)
            if converter:
                dtype = published_dtype(source) if config.dtype == "published" else config.dtype
                gguf.convert(converter, draft, draft.with_suffix(".gguf"), dtype, output.stem)
                draft = draft.with_suffix(".gguf")
            _require_unused(output)
            publish(draft, output)
    return output


def _is_gguf(output: Path) -> bool:
    return output.suffix.lower() == ".gguf"


def _tokenizer_if_any(source: Pretrained) -> Any:
    """Return the model's tokenizer, or None if it has none. A tokenizer that exists but fails to load is an error."""
    encoder = Encoder(source)
    if any(Path(folder, "tokenizer_config.json").exists() for folder in source.folders()):
        return encoder.tokenizer
    if encoder.tokenizer_if_any is None:
        notify("the model has no tokenizer, so the export has none")
    return encoder.tokenizer_if_any


def _require_unused(output: Path) -> None:
    with read_errors(output):
        is_unused = not output.exists() or (not _is_gguf(output) and output.is_dir() and not any(output.iterdir()))
    state = "exists" if _is_gguf(output) else "is not an empty folder"
    require(is_unused, f"{output} {state}, and an export replaces nothing. Choose another --output")


def _write_checkpoint(checkpoint: Path, folder: Path, remote_code: bool) -> None:
    """Write what the run would have written had it ended there. None of the run's own code is read."""
    run = checkpoint.parent.parent
    stored = run_options(run) or {}
    method = stored.get("method")
    require(method in METHODS, f"{checkpoint} cannot be read outside its run folder. Move it back into checkpoints")
    given = {"output": str(run), "resume": True, "trust_remote_code": remote_code}
    given |= {name: stored[name] for name in NEED_TRUST if name in stored}  # they are never run, so they need no trust
    config = resolve(METHODS[str(method)], str(method), given)
    # Load in float32 on the CPU, whatever the run used. No step is taken, so the cheapest optimiser will do.
    config = config.model_copy(update={"device": "cpu", "dtype": "float32", "optimizer": "sgd", "momentum": 0.0})
    for name in (config.model, config.tokenizer):
        require(not is_placeholder(name), "this run began with a Python object, which is not stored. Resume the run")

    checkpoints = Checkpoints(run, Ranks(), resume=False)
    state = checkpoints.choose(checkpoint)
    source = replace(policy_source(config, {}), embedding_rows=state["embedding_rows"])
    if config.lora_rank and state["contents"]:  # the checkpoint holds the adapter alone
        difference = model_difference(state["contents"]["models"]["model"], model_fingerprint(source), set())
        require(not difference, f"{config.model} is not the model that the run began with: {difference}. Restore it")
    encoder = Encoder(source, None, config.chat_template, None, getattr(config, "response_template", None))
    if state["contents"] and state["contents"]["tokenizer"]:
        for part, digest in tokenizer_fingerprint(encoder.tokenizer).items():
            is_same = digest == state["contents"]["tokenizer"][part]
            require(is_same, f"the tokenizer's {part} is not the one that the run was trained with. Restore it")
    policy = Loader(config, Ranks()).policy(
        source,
        config,
        value_lr=getattr(config, "value_lr", None),
        peft_matches=state["peft_matches"],
        lora_tokens=lambda _: state["lora_tokens"],
    )
    checkpoints.restore(policy)
    assert policy.record is not None
    policy.record = policy.record.updated(computed_in=state["settings"].get("dtype"), quantize=config.quantize)
    policy.record = with_stage(policy.record, config, run, state["step"])
    policy.carry_template_options(state["thinking"])
    policy.export(folder, policy.snapshot_in_parts(), encoder.tokenizer_if_any)

"""isograd.json: what a trained model needs beside its weights. It lies inside the result, and so survives a copy."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, JsonValue, ValidationError

from isograd.core.errors import InputError
from isograd.runs.reader import (
    ADAPTER_CONFIG,
    holds_model,
    model_in,
    options_behind,
)

RECORD_FILE = "isograd.json"
_FORMAT_VERSION = 1
FloatType = Literal["float64", "float32", "bfloat16", "float16"]


class BaseFingerprint(BaseModel):
    """The form of what `models.fingerprint` computes."""

    model_config = ConfigDict(defer_build=True)

    transformers: str
    config: dict[str, JsonValue]
    weights: dict[str, str]


class ResultRecord(BaseModel):
    """How a model was trained. For a model that isograd did not write, every field is empty.

    step: how many steps its run had taken, for a run's `model` or `best`.
    computed_in: the type that its layers computed in. Its figures are those of its weights rounded to that type.
    published_dtype: the type that the model had before any run.
    template_options: the keywords that its chat template was given.
    quantize: for an adapter, how its base was quantised.
    base: for an adapter, the fingerprint of its base.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    step: int | None = None
    computed_in: FloatType | None = None
    published_dtype: FloatType | None = None
    template_options: dict[str, JsonValue] = {}
    quantize: Literal["nf4", "int8"] | None = None
    base: BaseFingerprint | None = None

    def updated(self, **values: Any) -> "ResultRecord":
        """A copy with these values."""
        return ResultRecord(**self.model_dump() | values)

    def write(self, folder: Path) -> None:
        """Store it in a result's folder."""
        stored = {"format_version": _FORMAT_VERSION, **self.model_dump()}
        (folder / RECORD_FILE).write_text(json.dumps(stored, indent=2) + "\n", encoding="utf-8")


def record_of(name: str) -> ResultRecord:
    """The record of the model that a name leads to. A result that holds none gets what its run folder tells."""
    folder = Path(model_in(name)).expanduser()
    file = folder / RECORD_FILE
    if not holds_model(folder):
        return ResultRecord()
    try:
        if not file.exists():
            return _from_run_folder(folder.resolve())
        stored = json.loads(file.read_bytes())
        version = stored["format_version"]
        if version == _FORMAT_VERSION:
            return ResultRecord.model_validate({key: x for key, x in stored.items() if key != "format_version"})
    except ValidationError as error:
        first = error.errors()[0]
        place = file if file.exists() else f"the options of the run that wrote {folder}"
        raise InputError(f"cannot read {first['loc'][0]} in {place}: {first['msg'].lower()}. Restore it") from None
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(f"cannot read {file}, which says how the model was trained: {error!r}. Restore it") from None
    raise InputError(f"{file} has format {version!r}, from another isograd: upgrade")


def _from_run_folder(folder: Path) -> ResultRecord:
    """For a result of run format 1, which holds no record of its own."""
    options = options_behind(str(folder))
    if not options:
        return ResultRecord()
    is_adapter = (folder / ADAPTER_CONFIG).exists()
    return ResultRecord(
        computed_in="float32" if folder.name == "merged" else options.get("dtype", "float32"),
        template_options=options.get("template_options") or {},
        quantize=options.get("quantize") if is_adapter else None,
        base=_base_in_recipe(folder.parent) if is_adapter else None,
    )


def _base_in_recipe(run: Path) -> BaseFingerprint | None:
    """The fingerprint of the model that a run began with, less any adapter that this had."""
    with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
        recipe = json.loads((run / ".isograd.json").read_bytes())["recipe"]
        stored = BaseFingerprint.model_validate(recipe["contents"]["models"]["model"])
        if recipe["settings"]["model"].startswith("<python:"):
            return None  # it is that of the caller's copy, which may have been cast
        is_grown = recipe.get("embedding_rows") or any("trainable_tokens" in name for name in stored.weights)
        weights = {
            name.removeprefix("base_model.model.").replace(".base_layer", ""): digest
            for name, digest in stored.weights.items()
            # Rows may have been added to the embeddings, and an adapter may have brought biases of its own.
            if not name.endswith(".bias") and (not is_grown or ".layers." in name or ".h." in name)
        }
        config = {key: x for key, x in stored.config.items() if key != "vocab_size" and not key.endswith("_token_id")}
        # With no version, only what both sides name is compared.
        return BaseFingerprint(transformers="", config=config, weights=weights)
    return None

"""Read and write isograd.json, which records how a model was trained. It is saved with the weights."""

import json
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, JsonValue, ValidationError

from isograd.core.errors import InputError
from isograd.runs.migrate import record_of_result_without_one
from isograd.runs.reader import holds_model, model_in

RECORD_FILE = "isograd.json"
_FORMAT_VERSION = 2  # version 1 lacks `origin` and `stages`
FloatType = Literal["float64", "float32", "bfloat16", "float16"]


class BaseFingerprint(BaseModel):
    """Identifies a model by its configuration and the hashes of its weights, as `loading.fingerprint` computes them."""

    model_config = ConfigDict(defer_build=True)

    transformers: str
    config: dict[str, JsonValue]
    weights: dict[str, str]


class Origin(BaseModel):
    """Names the model that the first run began with. `licence` holds the keys of its card that start with license."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    name: str
    is_on_hub: bool = False
    licence: dict[str, str] = {}


class Stage(BaseModel):
    """Describes one run for a model card, with no path in it. `held_out` has each metric before and after the run."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    method: str
    data: list[str]
    hub_data: list[str]
    settings: dict[str, JsonValue]
    held_out: dict[str, tuple[float | None, float | None]]


class ResultRecord(BaseModel):
    """Records how a model was trained. For a model that isograd did not write, every field is empty.

    step: the number of steps that its run had taken, for a run's `model` or `best`.
    computed_in: the dtype in which its layers computed. Its metrics are those of its weights rounded to that dtype.
    published_dtype: the dtype that the model had before any run.
    template_options: the keywords that its chat template was given.
    quantize: for an adapter, how its base was quantised.
    base: for an adapter, the fingerprint of its base.
    origin, stages: what its model card says about the first model, and about each run since.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    step: int | None = None
    computed_in: FloatType | None = None
    published_dtype: FloatType | None = None
    template_options: dict[str, JsonValue] = {}
    quantize: Literal["nf4", "int8"] | None = None
    base: BaseFingerprint | None = None
    origin: Origin | None = None
    stages: list[Stage] = []

    def updated(self, **values: Any) -> "ResultRecord":
        """Return a validated copy with these fields replaced."""
        return ResultRecord(**self.model_dump() | values)

    def write(self, folder: Path) -> None:
        """Save the record in a model's folder, so that it goes wherever the model is copied."""
        stored = {"format_version": _FORMAT_VERSION, **self.model_dump()}
        (folder / RECORD_FILE).write_text(json.dumps(stored, indent=2) + "\n", encoding="utf-8")


def record_of(name: str) -> ResultRecord:
    """Return the record of the named model. If it has no isograd.json, work out what its run folder reveals."""
    folder = Path(model_in(name)).expanduser()
    file = folder / RECORD_FILE
    if not holds_model(folder):
        return ResultRecord()
    try:
        if not file.exists():
            return ResultRecord(**record_of_result_without_one(folder.resolve()))
        stored = json.loads(file.read_bytes())
        version = stored["format_version"]
        if version in (1, _FORMAT_VERSION):
            del stored["format_version"]
            return ResultRecord.model_validate(stored)
    except ValidationError as error:
        first = error.errors()[0]
        place = file if file.exists() else f"the options of the run that wrote {folder}"
        raise InputError(f"cannot read {first['loc'][0]} in {place}: {first['msg'].lower()}. Restore it") from None
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(f"cannot read {file}, which says how the model was trained: {error!r}. Restore it") from None
    raise InputError(f"{file} has format {version!r}, from another isograd: upgrade")

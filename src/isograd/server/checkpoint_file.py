"""Read and write a checkpoint's file: safetensors, with a JSON header under the metadata key `isograd`."""

import json
import time
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from isograd.core.errors import InputError
from isograd.runs.result_record import BaseFingerprint

FORMAT_VERSION = 1
MAX_TIME = 2**35  # in Unix time, about the year 3000


class _StoredAdapter(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)
    rank: NonNegativeInt
    alpha: float
    targets: list[str]


class _Header(BaseModel):
    model_config = ConfigDict(strict=True)
    base_model: str
    base_fingerprint: BaseFingerprint | None = None  # the earliest checkpoints have none
    shape: _StoredAdapter
    normalization: str
    steps: NonNegativeInt
    user_metadata: dict[str, str] | None
    time: float = Field(ge=0, lt=MAX_TIME)


def read_header(file: Path) -> dict[str, Any]:
    """Return a checkpoint's header, after checking its format and every key that the server reads."""
    damaged = f"the checkpoint {file.stem} is damaged"
    try:
        with safe_open(file, "pt") as opened:
            header = json.loads(opened.metadata()["isograd"])
        version = header["format_version"]
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{damaged} ({error})") from None
    if version != FORMAT_VERSION:
        raise InputError(f"the checkpoint {file.stem} has format {version}, from another isograd: upgrade")
    try:
        _Header.model_validate(header)
    except ValidationError as error:
        raise InputError(f"{damaged} (its header has no valid {error.errors()[0]['loc'][0]})") from None
    return header


def write_checkpoint(file: Path, tensors: dict[str, Tensor], header: dict[str, Any]) -> None:
    """Write tensors and their header, adding the format version and the current time."""
    header = header | {"format_version": FORMAT_VERSION, "time": time.time()}
    save_file({name: tensor.cpu() for name, tensor in tensors.items()}, file, {"isograd": json.dumps(header)})

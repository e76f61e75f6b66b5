"""Reading a checkpoint for the model that this server holds."""

from collections.abc import Hashable
from pathlib import Path
from typing import Any, NamedTuple, Self

from safetensors.torch import load_file
from torch import Tensor

from isograd.config.options.serve import ServeConfig
from isograd.core.errors import require
from isograd.server.backend.adapters import AdapterSpec
from isograd.server.checkpoint_file import read_header


class Checkpoint(NamedTuple):
    """`state` has the keys of `Policy.state_dict`, and its tensors map the file."""

    header: dict[str, Any]
    spec: AdapterSpec
    state: dict[str, Tensor]


class Snapshot(NamedTuple):
    """A scratch file with weights to sample from.

    version: the same for all links to one saved file, and another once its path is saved over.
    """

    file: Path
    version: Hashable

    @classmethod
    def of(cls, file: Path) -> Self:
        """An inode's number can be used again, so the time of the save is part of the version."""
        return cls(file, (file.stat().st_ino, read_header(file)["time"]))

    def delete(self) -> None:
        """Remove the scratch file."""
        self.file.unlink(missing_ok=True)


def read_checkpoint(config: ServeConfig, file: Path) -> Checkpoint:
    """Open a checkpoint, and refuse one of another base model."""
    header = read_header(file)
    require(
        header["base_model"] in config.names,
        f"the checkpoint is of {header['base_model']}, and this server holds {config.model}. If they are one model, "
        "pass --alias",
    )
    return Checkpoint(header, AdapterSpec.from_header(header), load_file(file))


def check_model_name(config: ServeConfig, name: str | None) -> None:
    """Refuse a request for any base model but the server's."""
    require(
        name is None or name in config.names,
        f"this server holds {' or '.join(config.names)}, and loads no other model, such as {name!r}",
    )

"""Read checkpoints for the model that this server holds."""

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
    """Holds an opened checkpoint. `state` has the keys of `Policy.state_dict`, and its tensors are memory-mapped."""

    header: dict[str, Any]
    spec: AdapterSpec
    state: dict[str, Tensor]


class Snapshot(NamedTuple):
    """Names a scratch file with weights to sample from."""

    file: Path
    version: Hashable  # the same for all links to one saved file, and different once its path is saved over

    @classmethod
    def of(cls, file: Path) -> Self:
        """Describe this file. The version includes the time of the save, since inode numbers are reused."""
        return cls(file, (file.stat().st_ino, read_header(file)["time"]))

    def delete(self) -> None:
        """Remove the scratch file."""
        self.file.unlink(missing_ok=True)


def read_checkpoint(config: ServeConfig, file: Path) -> Checkpoint:
    """Open a checkpoint, and reject it if it belongs to another base model."""
    header = read_header(file)
    require(
        header["base_model"] in config.names,
        f"the checkpoint is of {header['base_model']}, and this server holds {config.model}. If they are one model, "
        "pass --alias",
    )
    return Checkpoint(header, AdapterSpec.from_header(header), load_file(file))


def check_model_name(config: ServeConfig, name: str | None) -> None:
    """Reject a request for any base model but the server's."""
    require(
        name is None or name in config.names,
        f"this server holds {' or '.join(config.names)}, and loads no other model, such as {name!r}",
    )

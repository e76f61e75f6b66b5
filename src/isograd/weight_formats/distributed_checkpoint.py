"""Reading a torch distributed checkpoint without running code. Its index is a pickle, which could hold any."""

import pickle
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import FileSystemReader, Metadata, TensorStorageMetadata

_INDEX_CLASSES = (
    *("Metadata", "MetadataIndex", "StorageMeta", "_MEM_FORMAT_ENCODING"),
    *("TensorStorageMetadata", "ChunkStorageMetadata", "TensorProperties"),
)
# All that an index of tensors is made of, by module.
_ALLOWED = {
    "torch.distributed.checkpoint.metadata": _INDEX_CLASSES,
    "torch.distributed.checkpoint.filesystem": ("_StorageInfo",),
    "torch.serialization": ("_get_layout",),
    "torch": ("Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))),
    "pathlib": ("PosixPath",),
    "pathlib._local": ("PosixPath",),  # its place in Python 3.13
}


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _ALLOWED.get(module, ()):
            raise pickle.UnpicklingError(f"its index names {module}.{name}, which isograd never writes")
        return super().find_class(module, name)


class CheckpointReader(FileSystemReader):
    """A reader for `dcp.load`. It reads the index at once, and raises `pickle.UnpicklingError` for a damaged one."""

    def __init__(self, checkpoint: Path) -> None:
        super().__init__(checkpoint)
        self._index = _read_index(checkpoint)

    def read_metadata(self, *_: Any, **__: Any) -> Metadata:
        """The index."""
        return self._index

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        """For each stored tensor, one of its shape and type on the meta device."""
        entries: dict[str, Any] = self._index.state_dict_metadata
        return {key: torch.empty(x.size, dtype=x.properties.dtype, device="meta") for key, x in entries.items()}


def _read_index(checkpoint: Path) -> Metadata:
    with (checkpoint / ".metadata").open("rb") as file:
        try:
            index = _IndexUnpickler(file).load()
            # torch reads a tensor safely, but would unpickle any other entry.
            is_sound = all(isinstance(entry, TensorStorageMetadata) for entry in index.state_dict_metadata.values())
        except (OSError, pickle.UnpicklingError):
            raise
        except Exception as error:  # damaged bytes can make a pickle raise nearly anything
            raise pickle.UnpicklingError(f"its index cannot be read ({error!r})") from None
    if not is_sound:
        raise pickle.UnpicklingError("its index lists something other than tensors")
    return index

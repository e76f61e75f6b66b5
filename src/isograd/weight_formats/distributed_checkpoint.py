"""Read a torch distributed checkpoint safely. Its index is a pickle, so it could otherwise run arbitrary code."""

import pickle
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import FileSystemReader, Metadata, TensorStorageMetadata

_INDEX_CLASSES = (
    *("Metadata", "MetadataIndex", "StorageMeta", "_MEM_FORMAT_ENCODING"),
    *("TensorStorageMetadata", "ChunkStorageMetadata", "TensorProperties"),
)
# An index of tensors needs only these names, which are listed by module.
_ALLOWED = {
    "torch.distributed.checkpoint.metadata": _INDEX_CLASSES,
    "torch.distributed.checkpoint.filesystem": ("_StorageInfo",),
    "torch.serialization": ("_get_layout",),
    "torch": ("Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))),
    "pathlib": ("PosixPath",),
    "pathlib._local": ("PosixPath",),  # Python 3.13 defines it here
}


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _ALLOWED.get(module, ()):
            raise pickle.UnpicklingError(f"its index names {module}.{name}, which isograd never writes")
        return super().find_class(module, name)


class CheckpointReader(FileSystemReader):
    """Reads a checkpoint for `dcp.load`. The constructor raises `pickle.UnpicklingError` if the index is damaged."""

    def __init__(self, checkpoint: Path) -> None:
        super().__init__(checkpoint)
        self._index = _read_index(checkpoint)

    def read_metadata(self, *_: Any, **__: Any) -> Metadata:
        """Return the index that the constructor has read."""
        return self._index

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        """Return a meta tensor with the shape and dtype of each stored tensor."""
        entries: dict[str, Any] = self._index.state_dict_metadata
        return {key: torch.empty(x.size, dtype=x.properties.dtype, device="meta") for key, x in entries.items()}


def _read_index(checkpoint: Path) -> Metadata:
    with (checkpoint / ".metadata").open("rb") as file:
        try:
            index = _IndexUnpickler(file).load()
            # torch reads a tensor safely, but would unpickle any other entry.
            holds_only_tensors = all(
                isinstance(entry, TensorStorageMetadata) for entry in index.state_dict_metadata.values()
            )
        except (OSError, pickle.UnpicklingError):
            raise
        except Exception as error:  # damaged bytes can make a pickle raise nearly anything
            raise pickle.UnpicklingError(f"its index cannot be read ({error!r})") from None
    if not holds_only_tensors:
        raise pickle.UnpicklingError("its index lists something other than tensors")
    return index

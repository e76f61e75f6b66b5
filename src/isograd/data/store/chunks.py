"""Store numbered chunks of items, each with a summary: in a folder of the cache, or in memory for a small data set."""

import fcntl
import io
import os
import pickle
import struct
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, pairwise
from typing import Any, BinaryIO

from isograd.core.errors import InputError
from isograd.data.store.cache import CacheEntry

# A chunk is its number of items, then where each item starts and the last one ends, and then the items. Each item is
# its checksum and its bytes. The last item is the pickled summary.
_NUMBER, _RANGE, _CHECKSUM = struct.Struct("<q"), struct.Struct("<2q"), struct.Struct("<I")


class Chunks:
    """Holds chunks of several kinds. One appears whole or not at all, so processes can share them, and be killed."""

    def __init__(self, entry: CacheEntry | None) -> None:
        self.entry = entry
        self._in_memory: dict[tuple[str, int], bytes] = {}

    def has(self, kind: str, number: int) -> bool:
        """Return whether a chunk exists. One that a power cut has left short does not."""
        try:
            with self._open(kind, number) as file:
                (count,) = _NUMBER.unpack(file.read(_NUMBER.size))
                file.seek(_NUMBER.size * (1 + count))
                return _NUMBER.unpack(file.read(_NUMBER.size))[0] == file.seek(0, os.SEEK_END)
        except (KeyError, OSError, ValueError, struct.error):
            return False

    def write(self, kind: str, number: int, items: Sequence[bytes], summary: Any = None) -> None:
        """Store a chunk. The caller must hold a claim that keeps other processes from writing the same one."""
        checked = [_CHECKSUM.pack(zlib.crc32(item)) + item for item in [*items, pickle.dumps(summary)]]
        starts = list(accumulate(map(len, checked), initial=_NUMBER.size * (len(checked) + 2)))
        data = b"".join([struct.pack(f"<{len(starts) + 1}q", len(checked), *starts), *checked])
        if self.entry is None:
            self._in_memory[kind, number] = data
            return
        path = self.entry.folder / f"{kind}-{number}"
        try:
            path.with_suffix(".draft").write_bytes(data)
            path.with_suffix(".draft").replace(path)
        except OSError as error:
            raise InputError(f"cannot write {path}: {error.strerror}. Set ISOGRAD_CACHE to another folder") from None

    def item(self, kind: str, number: int, index: int) -> bytes:
        """Return one item, without reading the others. The index -1 gives the pickled summary."""
        with self._read_errors(), self._open(kind, number) as file:
            (count,) = _NUMBER.unpack(file.read(_NUMBER.size))
            file.seek(_NUMBER.size * (1 + index % count))
            start, stop = _RANGE.unpack(file.read(_RANGE.size))
            file.seek(start)
            return _verified(file.read(stop - start))

    def items(self, kind: str, number: int) -> list[bytes]:
        """Return all the items of a chunk."""
        with self._read_errors(), self._open(kind, number) as file:
            data = file.read()
            starts = struct.unpack_from(f"<{_NUMBER.unpack_from(data)[0]}q", data, _NUMBER.size)
            return [_verified(data[start:stop]) for start, stop in pairwise(starts)]

    def summary(self, kind: str, number: int) -> Any:
        """Return a chunk's summary."""
        return pickle.loads(self.item(kind, number, -1))

    @contextmanager
    def claim(self, kind: str, number: int, wait: bool = True) -> Iterator[bool]:
        """Keep other processes from claiming a chunk, until the block ends or this one dies. Yield whether it could."""
        if self.entry is None:
            yield True
            return
        with self._read_errors():
            lock = (self.entry.folder / f"{kind}.lock").open("ab")
        with lock:
            try:
                fcntl.lockf(lock, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB), 1, number)
            except (BlockingIOError, PermissionError):
                is_claimed = False
            else:
                is_claimed = True
            yield is_claimed

    def _open(self, kind: str, number: int) -> BinaryIO:
        if self.entry is None:
            return io.BytesIO(self._in_memory[kind, number])
        return open(os.path.join(self.entry.folder, f"{kind}-{number}"), "rb")

    @contextmanager
    def _read_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, struct.error) as error:
            folder = self.entry and self.entry.folder
            raise InputError(f"the cache {folder} is damaged: {error}. Delete that folder, and start again") from None


def _verified(checked: bytes) -> bytes:
    item = checked[_CHECKSUM.size :]
    if _CHECKSUM.unpack_from(checked)[0] != zlib.crc32(item):
        raise ValueError("a checksum is wrong")
    return item

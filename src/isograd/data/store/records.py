"""Read a data set's records once, into chunks from which any record can be loaded alone, and have them checked."""

import gc
import hashlib
import json
import os
import pickle
import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

import xxhash

from isograd.core.errors import InputError, require
from isograd.data.limits import checked_size
from isograd.data.raw_record import Fields
from isograd.data.store.cache import CacheEntry
from isograd.data.store.chunks import Chunks
from isograd.data.store.key import files_key, hash_of
from isograd.data.store.stage import RECORDS, Stage

# The index of a record's file among all the files, its place for messages, and its keys and values.
Raw = tuple[int, str, Fields]

CHUNK_CHARACTERS = 2**20
# More than a chunk has. At Python's default, each chunk would cause a walk through all the objects of torch's import.
_OBJECTS_BETWEEN_COLLECTIONS = 100_000
_INDEX, _CHECKED, _SINGLE_USE = "index", "checked", "single-use"
# A stored run resumes only if the digest of this encoder's output is the same, so its settings must not change.
# It leaves out the address of an object, which differs from one process to the next.
_DIGEST_ENCODER = json.JSONEncoder(default=lambda value: re.sub(r" at 0x[0-9a-f]+>", ">", str(value)), skipkeys=True)


@dataclass
class _Index:
    """Describes what was read. It is written last, so a cache entry that has one has all its records."""

    digest: str = ""
    starts: list[int] = field(default_factory=lambda: [0])  # the number of each chunk's first record, and the total
    by_file: Counter[int] = field(default_factory=Counter)


class StoredRecords:
    """Holds every record of a data set. One chunk stays in memory, and more go to the cache.

    records: yields them. With the paths of their `files`, a cache entry that holds them already spares the reading.
    key: returns a hash of all else that decides what they become, or None to keep no entry.
    check: returns a summary of a chunk's records, perhaps in another process. `take` gets each, in order.
    names_files: says, once they are checked, whether they name files, which may change while the records do not. No
        later run then reuses the entry. Nor does it after an error, which may be about such a file.
    """

    def __init__(
        self,
        records: Iterator[Raw],
        files: Sequence[str] | None,
        key: Callable[[], str | None],
        check: Callable[[list[Raw]], Any],
        take: Callable[[Any], None],
        names_files: Callable[[], bool],
    ) -> None:
        self._index, self._contents = _Index(), xxhash.xxh3_128()
        self._files, self._states = files or (), list(map(_file_state, files or ()))
        batches = self._batches(records)
        head = list(islice(batches, 2))
        settings = key() if len(head) > 1 else None
        if len(head) > 1:
            self.chunks = Chunks(CacheEntry(hash_of((settings, files_key(files))) if settings and files else None))
        else:
            self.chunks = Chunks(None)
        if self.chunks.has(_SINGLE_USE, 0):
            self.chunks = Chunks(CacheEntry(None))

        checks = Stage(self.chunks, _CHECKED, lambda number: ((), check(self.of_chunk(number))), take)
        thresholds = gc.get_threshold()
        try:
            gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
            with self.chunks.claim(_INDEX, 0):
                if not self._load_index():
                    self._write(chain(head, batches), checks)
            checks.start_helpers(self.chunk_count)
            checks.finish(self.chunk_count)
        except InputError:
            self._forbid_reuse()
            raise
        finally:
            checks.stop_helpers()
            gc.set_threshold(*thresholds)
        if names_files():
            self._forbid_reuse()
        elif settings and not files and self.chunks.entry:  # only now are the contents known
            self.chunks.entry.keep_as(hash_of((settings, self._contents.hexdigest())))

    @property
    def digest(self) -> str:
        """Return a hash of all the records in order, whichever files hold them."""
        return self._index.digest

    @property
    def starts(self) -> list[int]:
        """Return the number of each chunk's first record, and then the number of records."""
        return self._index.starts

    @property
    def chunk_count(self) -> int:
        """Return the number of chunks."""
        return len(self.starts) - 1

    def count_in(self, file: int) -> int:
        """Return how many records the file at this index has given."""
        return self._index.by_file[file]

    def chunk_of(self, number: int) -> int:
        """Return which chunk holds a record."""
        return bisect_right(self.starts, number) - 1

    def of_chunk(self, chunk: int) -> list[Raw]:
        """Load a chunk's records."""
        return list(map(pickle.loads, self.chunks.items(RECORDS, chunk)))

    def __getitem__(self, number: int) -> Raw:
        chunk = self.chunk_of(number)
        return pickle.loads(self.chunks.item(RECORDS, chunk, number - self.starts[chunk]))

    def __len__(self) -> int:
        return self.starts[-1]

    def _batches(self, records: Iterator[Raw]) -> Iterator[list[bytes]]:
        """Yield the pickled records of each chunk, and fill in the index."""
        digest, batch, characters = hashlib.sha256(), [], 0
        for record in records:
            file, place, fields = record
            try:
                characters += checked_size(fields)
                batch.append(pickle.dumps(record))
            except InputError as error:
                raise InputError(f"{place}: {error}") from None
            except (pickle.PicklingError, TypeError, AttributeError) as error:
                raise InputError(
                    f"{place}: every value of a record must be one that pickle can store: {error}"
                ) from None
            digest.update(_DIGEST_ENCODER.encode(fields).encode())
            self._contents.update(batch[-1])
            self._index.by_file[file] += 1
            if characters >= CHUNK_CHARACTERS:
                yield batch
                batch, characters = [], 0
        if batch:
            yield batch
        self._index.digest = digest.hexdigest()

    def _forbid_reuse(self) -> None:
        with suppress(InputError), self.chunks.claim(_SINGLE_USE, 0):
            self.chunks.write(_SINGLE_USE, 0, ())

    def _load_index(self) -> bool:
        """Take the index of an earlier run, and return whether there is one with all its chunks."""
        if self.chunks.has(_INDEX, 0):
            index = self.chunks.summary(_INDEX, 0)
            if all(self.chunks.has(RECORDS, number) for number in range(len(index.starts) - 1)):
                self._index = index
                return True
        return False

    def _write(self, batches: Iterator[list[bytes]], checks: Stage[Any]) -> None:
        """Write the chunks, while helpers check them. The first is checked at once, so a wrong format shows quickly."""
        for number, batch in enumerate(batches):
            self._require_unchanged(pickle.loads(batch[0])[0], pickle.loads(batch[-1])[0] + 1)
            self.chunks.write(RECORDS, number, batch)
            self.starts.append(len(self) + len(batch))
            checks.finish(1)
            checks.start_helpers(None)
            checks.take_finished(number + 1)
        self.chunks.write(_INDEX, 0, (), self._index)

    def _require_unchanged(self, first: int, stop: int) -> None:
        """Check that these files are still those whose contents the key stands for."""
        for path, state in zip(self._files[first:stop], self._states[first:stop], strict=True):
            require(_file_state(path) == state, f"{path} has changed while it was being read. Start again")


def _file_state(path: str) -> tuple[int, ...] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns

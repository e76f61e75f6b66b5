"""Read, check and tokenise a whole data set before any weight is loaded. `sets.py` has the kinds of data set."""

import hashlib
import json
import os
import pickle
import re
import tempfile
import weakref
import zlib
from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Generic, TypeVar

import numpy as np

from isograd.config.options.data import DataOptions
from isograd.core.errors import InputError, located, notify, require
from isograd.data.held_out import prompt_hash
from isograd.data.limits import checked_size
from isograd.data.metrics_by import Sources
from isograd.data.raw_record import Fields, Record
from isograd.data.read.arrow import unread_hub_files
from isograd.data.read.files import read
from isograd.data.read.in_memory import InMemory
from isograd.data.read.sources import DataSource, HubSet, expand, is_pipe
from isograd.data.records.formats import Formats, Recognised, Use
from isograd.data.records.unused import UnusedReport
from isograd.data.rules import DataRules
from isograd.data.tokenize.chat import FaultHandler
from isograd.data.tokenize.encoder import Encoder

T = TypeVar("T")

# This much data is tokenised as it is read. Beyond it, only the records that a run will use are tokenised.
_EAGER_CHARACTERS = 2**23
_NOT_TOKENISED = -1
_BYTES_IN_MEMORY = 2**26
# A stored run resumes only if the digest of this encoder's output is the same, so its settings must not change.
# It leaves out the address of an object, which differs from one process to the next.
_DIGEST_ENCODER = json.JSONEncoder(default=lambda value: re.sub(r" at 0x[0-9a-f]+>", ">", str(value)), skipkeys=True)


class DataSet(Generic[T]):
    """Holds the records of --data or --eval-data. Subclasses decide what a record is tokenised into.

    Creating a data set checks every record and reports unused keys. Call `prepare` before indexing it. Either step
    rejects a record that would not be trained on as it is meant.

    keeps_records: whether to keep each tokenised record as it was recognised too, for `recognised`.
    formats: how many records have each format. sizes: how many records each entry of --data has.
    digest: a hash of all records in order, whichever files hold them.
    lengths: the length of each tokenised record's longest sequence, before truncation.
    """

    # Ends the errors about shared prompts: it says why different records may count as one prompt, and what to do.
    _same_prompt_hint = "If all chats open with the same exchange, give the assistant's turn in it the weight 0"

    def __init__(
        self,
        options: DataOptions,
        encoder: Encoder,
        use: Use,
        held_out: bool = False,
        in_memory: Mapping[str, InMemory] | None = None,
        reads_margin: bool = False,
        is_passed_on: Callable[[str], bool] | None = None,
        keeps_records: bool = False,
    ) -> None:
        entries = (options.eval_data or []) if held_out else options.data
        in_memory = in_memory or {}
        self.name = ", ".join(in_memory[entry].name if entry in in_memory else entry for entry in entries)
        self.formats = Counter[str]()
        self.lengths = array("q")
        self._encoder = encoder
        self._encoding = options.data_encoding
        self._rules = DataRules(options.rules)
        reads_margin &= self._rules.repairs
        self._formats = Formats(use, options.columns, options.ignore_keys, reads_margin, is_passed_on)
        split = "test" if held_out else "train"
        self._by_entry = [expand([entry], split, in_memory, self._rules) for entry in entries]
        self._sources = [source for sources in self._by_entry for source in sources]
        self.sizes = [0] * len(entries)
        self._cache = _Cache[T]()
        self._notices: set[str] = set()
        self._prompt_hashes = array("q")  # each record's `prompt_hash`, if the run has both training and held-out data
        self._needs_hashes = bool(options.data and (options.eval_data or getattr(options, "eval_split", None)))
        self._kept_records = _Cache[Recognised]() if keeps_records else None
        self._record_offsets: dict[int, int] = {}
        self._record_sources = Sources(getattr(options, "metrics_by", None), self._sources)
        self._check_hub_sets()
        self.digest, self._offsets = self._first_pass()
        self._record_sources.finish(self.name, needs_column=not (held_out and options.data))
        if not held_out and (unmatched := self._formats.ignored.unmatched):
            notify(f"--ignore-keys names {', '.join(sorted(unmatched))}, which no record of {self.name} has")
        self._numbers = np.arange(len(self._offsets))  # its records' positions in the files, less any held out

    def hold_out(self, amount: float, seed: int) -> "DataSet[T]":
        """Move records into a new data set, and return it. `amount` is a share if it is below 1, or else a count."""
        count = int(amount) if amount >= 1 else max(round(amount * len(self)), 1)
        require(count < len(self), f"eval_split would hold out all {len(self):,} records of {self.name}. Lower it")
        is_held_out = self._rules.held_out(np.asarray(self._prompt_hashes), count, seed)
        require(
            not is_held_out.all(),
            f"all records of {self.name} have the same prompt, so --eval-split cannot hold one out. Remove that flag. "
            f"{self._same_prompt_hint}",
        )
        entries = np.repeat(range(len(self.sizes)), self.sizes)
        self.sizes = np.bincount(entries[~is_held_out], minlength=len(self.sizes)).tolist()
        held_out, self._numbers = self._numbers[is_held_out], self._numbers[~is_held_out]
        return _HeldOut(self, held_out)

    def leave_out_prompts_of(self, trained: "DataSet[T]") -> None:
        """Drop the records whose prompt is also in `trained`, unless the user named the same data for both."""
        if not (len(self) and len(trained) and self._rules.repairs):
            return
        if set(map(_identity, self._sources)) == set(map(_identity, trained._sources)):
            notify(f"{self.name} is both --data and --eval-data, so the evaluation measures what is trained on")
            return
        is_trained = np.isin(self._prompt_hashes, trained._prompt_hashes)
        require(
            not is_trained.all(),
            f"every prompt of --eval-data {self.name} is also in --data, so none is held out. Use --eval-split or "
            "other records. To evaluate on the training data, give both flags the same files. "
            f"{self._same_prompt_hint}",
        )
        if is_trained.any():
            notify(
                f"{self.name}: {is_trained.sum():,} of {len(self):,} records have a prompt that is also in --data. "
                "They are left out of the evaluation"
            )
            self._numbers = self._numbers[~is_trained]
            self.digest = hashlib.sha256(self.digest.encode() + self._numbers.tobytes()).hexdigest()

    def prepare(self, wanted: np.ndarray | None = None) -> None:
        """Tokenise the records that the mask `wanted` marks, by default all, if they are not tokenised yet."""
        self._prepare(self._numbers if wanted is None else self._numbers[wanted])

    def _prepare(self, numbers: np.ndarray) -> None:
        missing = np.zeros(len(self._offsets), bool)
        missing[numbers] = self._offsets[numbers] == _NOT_TOKENISED
        if not missing.any():
            return
        notify(f"{self.name}: tokenising {missing.sum():,} more of its {len(self):,} records")
        last_missing = np.flatnonzero(missing)[-1]
        for index, (_, _, (place, fields)) in enumerate(islice(self._records(), last_missing + 1)):
            if missing[index]:
                with located(place):
                    self._offsets[index] = self._tokenise(index, place, self._recognise(fields))
        require((self._offsets[missing] != _NOT_TOKENISED).all(), f"{self.name} has changed while it was being read")

    def report(self) -> None:
        """Tell the user what they should know about the tokenised records."""

    @property
    def files(self) -> list[str]:
        """Return the paths of the files that the data set is read from."""
        return [source for source in self._sources if isinstance(source, str)]

    def number_of(self, index: int) -> int:
        """Return a record's position among all the records of the files, counted from 0."""
        return int(self._numbers[index])

    def source_of(self, index: int) -> str | None:
        """Return the name under which a record's figures are also reported, if it has one."""
        return self._record_sources[self.number_of(index)]

    def recognised(self, index: int) -> Recognised:
        """Return a tokenised record as it was before that. It needs `keeps_records`."""
        assert self._kept_records is not None
        return self._kept_records.get(self._record_offsets[self.number_of(index)])

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: int) -> T:
        return self._cache.get(self._offsets[self._numbers[index]])

    def __iter__(self) -> Iterator[T]:
        return (self[index] for index in range(len(self)))

    def __str__(self) -> str:
        files = f" in {len(self._sources)} files" if len(self._sources) > 1 else ""
        if len(self.formats) > 1:
            formats = ", ".join(f"{count:,} {name}" for name, count in self.formats.items())
        else:
            formats = "".join(self.formats)
        return f"{self.name}: {len(self):,} records{files} ({formats})"

    def _check_hub_sets(self) -> None:
        for source in self._sources:
            if isinstance(source, HubSet) and (unread := unread_hub_files(source)):
                self._rules.refuse(
                    f"{source.name}: its split {source.split} mixes formats, and datasets reads only one. Files that "
                    f"would not be read: {len(unread):,}, such as {unread[0]}. Download the data set, and give its "
                    "folder or a pattern for the files to read"
                )

    def _first_pass(self) -> tuple[str, np.ndarray]:
        """Check every record and tokenise the first ones. Return the digest, and each record's offset in the cache."""
        digest = hashlib.sha256()
        offsets = array("q")
        characters = 0
        unused = UnusedReport(self._formats.use, self._record_sources.columns)
        only_pass = any(map(is_pipe, self._sources))
        for index, (entry, file, (place, fields)) in enumerate(self._records()):
            tokenise_now = only_pass or characters < _EAGER_CHARACTERS
            with located(place):
                characters += checked_size(fields)
                record = self._recognise(fields)
                for fault in record.faults:
                    self._rules.refuse(fault)
                self._record_sources.add(record.fields, file)
                offsets.append(self._tokenise(index, place, record) if tokenise_now else _NOT_TOKENISED)
            self.formats[record.format] += 1
            self.sizes[entry] += 1
            unused.add(place, record)
            if self._needs_hashes:
                self._prompt_hashes.append(self._prompt_hash(record))
            digest.update(_DIGEST_ENCODER.encode(fields).encode())
        unused.notify(self.name)
        return digest.hexdigest(), np.asarray(offsets)

    def _records(self) -> Iterator[tuple[int, int, Record]]:
        """Yield each record without its ignored keys, after the indices of its entry of --data and of its file."""
        files = [(entry, source) for entry, sources in enumerate(self._by_entry) for source in sources]
        for file, (entry, source) in enumerate(files):
            for place, fields in read(source, self._encoding, self._formats.known_columns):
                yield entry, file, Record(place, self._formats.without_ignored(fields))

    def _recognise(self, fields: Fields) -> Recognised:
        return self._formats.recognise(fields)

    def _prompt_hash(self, record: Recognised) -> int:
        return prompt_hash(record.contents)

    def _tokenise(self, index: int, place: str, record: Recognised) -> int:
        """Tokenise a record and return its offset in the cache. Give each notice once, at the first record it fits."""

        def notify_once(notice: str) -> None:
            if notice not in self._notices:
                self._notices.add(notice)
                notify(f"{notice} (first at {place})")

        if self._kept_records:
            self._record_offsets[index] = self._kept_records.add(record)
        return self._cache.add(self._encode(index, record, FaultHandler(notify_once, self._rules.refuse)))

    def _encode(self, index: int, record: Recognised, report: FaultHandler) -> T:
        raise NotImplementedError


def _identity(source: DataSource) -> object:
    """Return a value that is equal for any two names of one file, one Hub data set or one Python object."""
    if isinstance(source, InMemory):
        return id(source.records)
    return os.path.realpath(source) if isinstance(source, str) else source


class _HeldOut(DataSet[T]):
    """Holds the records that `hold_out` took from a data set. That data set still reads, caches and reports on them."""

    def __init__(self, whole: DataSet[T], numbers: np.ndarray) -> None:
        self._whole, self._numbers = whole, numbers
        self._cache, self._offsets, self._record_sources = whole._cache, whole._offsets, whole._record_sources
        self._kept_records, self._record_offsets = whole._kept_records, whole._record_offsets
        self.name, self.lengths, self._sources = whole.name, whole.lengths, []
        self.digest = hashlib.sha256(whole.digest.encode() + numbers.tobytes()).hexdigest()

    def _prepare(self, numbers: np.ndarray) -> None:
        self._whole._prepare(numbers)

    def __str__(self) -> str:
        return f"{self.name}: {len(self):,} more are held out"


class _Cache(Generic[T]):
    """Keeps tokenised records compressed until their step: in memory, or in a temporary file once they are many."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def add(self, value: T) -> int:
        """Save a copy of a value, and return the offset by which `get` finds it."""
        try:
            compressed = zlib.compress(pickle.dumps(value), level=1)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise InputError(f"every value of a record must be one that pickle can store: {error}") from None
        try:
            offset = self._file.seek(0, os.SEEK_END)
            pickle.dump(compressed, self._file)
        except OSError as error:
            raise InputError(f"cannot keep tokens in {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR") from None
        return offset

    def get(self, offset: int) -> T:
        """Load a new copy of the value at the given offset."""
        self._file.seek(offset)
        return pickle.loads(zlib.decompress(pickle.load(self._file)))

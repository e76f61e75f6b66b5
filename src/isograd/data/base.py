"""Read, check and tokenise a data set. `sets.py` has the kinds of data set, and `store/` keeps their chunks."""

import copy
import hashlib
import os
from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Generic, Self, TypeVar

import numpy as np

from isograd.config.options.data import DataOptions
from isograd.core.errors import InputError, notify, require
from isograd.data.held_out import prompt_hash
from isograd.data.metrics_by import Sources
from isograd.data.raw_record import Fields
from isograd.data.read.arrow import unread_hub_files
from isograd.data.read.files import read
from isograd.data.read.in_memory import InMemory
from isograd.data.read.sources import DataSource, HubSet, expand, is_pipe
from isograd.data.records.contents import Text
from isograd.data.records.formats import Formats, Recognised, Use
from isograd.data.records.images import images_of
from isograd.data.records.unused import UnusedReport
from isograd.data.rules import DataRules
from isograd.data.store.key import settings_key
from isograd.data.store.records import Raw, StoredRecords
from isograd.data.store.tokens import Measures, Tokenised, recorded_notices
from isograd.data.tokenize.chat import FaultHandler
from isograd.data.tokenize.encoder import Encoder

T = TypeVar("T")

# Data of up to this many chunks is tokenised whole before a run starts. Of more, only the first chunk is at once.
SMALL_CHUNKS = 8
_CHUNKS_ALONE = 2  # if a run uses no more records than this many chunks hold, only those records are tokenised
_ADDED_TOKENS = 4  # to a text: a start and an end token, and what a tokenizer may put before its first word
_DECIDING_OPTIONS = (
    *("columns", "ignore_keys", "data_encoding", "limit", "system", "overlong", "metrics_by"),
    *("image_root", "image_options"),
)


@dataclass
class _Findings:
    """Holds what checking one chunk's records has found, up to the `error` of the first that is rejected."""

    unused: UnusedReport
    formats: Counter[str] = field(default_factory=Counter)
    sources: list[str | None] = field(default_factory=list)
    prompt_hashes: array = field(default_factory=lambda: array("q"))
    image_keys: array = field(default_factory=lambda: array("q"))
    undesirable: int = 0
    longest_text: int = 0  # in bytes, of the records that are plain text
    unmatched_keys: set[str] = field(default_factory=set)
    notices: list[str] = field(default_factory=list)
    error: str | None = None


class DataSet(Generic[T]):
    """Holds the records of --data or --eval-data. Subclasses decide what a record is tokenised into.

    Creating a data set checks every record's form and reports unused keys, and tokenising checks the rest. Either
    rejects a record that would not be trained on as it is meant. Its items are its records, except that a text which
    is split gives several, and a record that is left out for its length gives none.

    formats: how many records have each format. undesirable: how many have a label that marks a reply to avoid.
    digest: a hash of all records and their images in order, whichever files hold them.
    """

    # Ends the errors about shared prompts: it says why different records may count as one prompt, and what to do.
    _same_prompt_hint = "If all chats open with the same exchange, give the assistant's turn in it the weight 0"
    _is_cached = True  # false if the user's own code takes part in the checks, so that no later run can reuse them

    def __init__(
        self,
        options: DataOptions,
        encoder: Encoder,
        use: Use,
        held_out: bool = False,
        in_memory: Mapping[str, InMemory] | None = None,
        reads_margin: bool = False,
        is_passed_on: Callable[[str], bool] | None = None,
    ) -> None:
        entries = (options.eval_data or []) if held_out else options.data
        in_memory = in_memory or {}
        self.name = ", ".join(in_memory[entry].name if entry in in_memory else entry for entry in entries)
        self.formats, self.undesirable = Counter[str](), 0
        self._options, self._encoder, self._rules = options, encoder, DataRules(options.rules)
        self._is_main = not (held_out and options.data)  # it is --data, also where that is only evaluated
        self._is_split_off = False
        self._reads_margin = reads_margin and self._rules.repairs
        self._formats = Formats(
            use,
            options.columns,
            options.ignore_keys,
            self._reads_margin,
            is_passed_on,
            options.system,
            options.rules.checks_more_data,
        )
        self._by_entry = [expand([entry], "test" if held_out else "train", in_memory, self._rules) for entry in entries]
        self._sources = [source for sources in self._by_entry for source in sources]
        self._image_roots = list(map(self._image_root_of, self._sources))
        self._check_hub_sets()

        self._needs_hashes = bool(options.data and (options.eval_data or getattr(options, "eval_split", None)))
        self._prompt_hashes = array("q")  # each record's `prompt_hash`, if the run has both training and held-out data
        self._record_sources = Sources(getattr(options, "metrics_by", None), self._sources)
        self._unused, self._longest_text = UnusedReport(use, self._record_sources.columns), 0
        self._image_keys = array("q")
        self._given_notices: set[str] = set()
        are_files = all(isinstance(source, str) and not is_pipe(source) for source in self._sources)
        self._records = StoredRecords(
            self._read(),
            self.files if are_files else None,
            self._key,
            self._check,
            self._take,
            lambda: bool(self._image_keys),
        )
        self.digest = self._records.digest
        if self._image_keys:
            self.digest = hashlib.sha256(self.digest.encode() + self._image_keys.tobytes()).hexdigest()
            encoder.expect_images()
        self._report_checks(held_out)

        self._tokenised = Tokenised(self._records, encoder, self._tokenise)
        # If a record may become several items or none, only tokenising them all tells how many there are.
        self._may_reshape = options.overlong == "drop" or self._splits_text
        is_whole = self._may_reshape or self._records.chunk_count <= SMALL_CHUNKS
        chunks = self._records.chunk_count if is_whole else 1
        if chunks > SMALL_CHUNKS:
            notify(f"{self.name}: all its records are tokenised first, since their lengths decide the number of steps")
        self._tokenised.want(np.arange(self._records.starts[chunks]))
        self._tokenised.finish(chunks)
        self._select(np.arange(len(self._records)))
        # A late fault stops a run that has trained. Its data must not change, so it could otherwise never finish.
        if getattr(options, "resume", False) and not (is_whole or held_out):
            self._tokenised.in_place_of_faulty = lambda: self._weightless(self._tokenised.part(0, 0))

    # Choosing records

    def hold_out(self, amount: float, seed: int) -> Self:
        """Move records into a new data set, and return it. `amount` is a share if it is below 1, or else a count."""
        total = len(self._selected)
        count = int(amount) if amount >= 1 else max(round(amount * total), 1)
        require(count < total, f"eval_split would hold out all {total:,} records of {self.name}. Lower it")
        is_held_out = self._rules.held_out(np.asarray(self._prompt_hashes)[self._selected], count, seed)
        require(
            not is_held_out.all(),
            f"all records of {self.name} have the same prompt, so --eval-split cannot hold one out. Remove that flag. "
            f"{self._same_prompt_hint}",
        )
        held_out = copy.copy(self)  # this data set still reads, tokenises and reports on its records
        held_out._is_split_off, held_out._sources = True, []
        held_out._select(self._selected[is_held_out])
        held_out.digest = hashlib.sha256(self.digest.encode() + held_out._selected.tobytes()).hexdigest()
        self._select(self._selected[~is_held_out])
        return held_out

    def leave_out_prompts_of(self, trained: "DataSet[T]") -> None:
        """Drop the records whose prompt is also in `trained`, unless the user named the same data for both."""
        if not (len(self) and len(trained) and self._rules.repairs):
            return
        if set(map(_identity, self._sources)) == set(map(_identity, trained._sources)):
            notify(f"{self.name} is both --data and --eval-data, so the evaluation measures what is trained on")
            return
        is_trained = np.isin(np.asarray(self._prompt_hashes)[self._selected], trained._prompt_hashes)
        require(
            not is_trained.all(),
            f"every prompt of --eval-data {self.name} is also in --data, so none is held out. Use --eval-split or "
            "other records. To evaluate on the training data, give both flags the same files. "
            f"{self._same_prompt_hint}",
        )
        if is_trained.any():
            notify(
                f"{self.name}: {is_trained.sum():,} of {len(is_trained):,} records have a prompt that is also in "
                "--data. They are left out of the evaluation"
            )
            self._select(self._selected[~is_trained])
            self.digest = hashlib.sha256(self.digest.encode() + self._selected.tobytes()).hexdigest()

    def _select(self, numbers: np.ndarray) -> None:
        """Make the data set hold the parts of these records, each by its position in the files."""
        parts = self.measures.parts[numbers] if self._may_reshape else np.ones_like(numbers)
        require(
            parts.any() or not len(numbers),
            f"no record of {self.name} fits in max_length {self._encoder.max_length}. Raise --max-length",
        )
        self._selected, self._numbers = numbers[parts > 0], np.repeat(numbers, parts)
        self._part_indices = np.arange(len(self._numbers)) - np.repeat(np.cumsum(parts) - parts, parts)

    @property
    def sizes(self) -> list[int]:
        """Return how many items each entry of --data has."""
        files = iter(range(len(self._sources)))
        counts = [sum(map(self._records.count_in, islice(files, len(sources)))) for sources in self._by_entry]
        return np.diff(np.searchsorted(self._numbers, np.cumsum([0, *counts]))).tolist()

    # Tokenising

    def prepare(self, wanted: np.ndarray | None = None) -> None:
        """Tokenise the items that the mask `wanted` marks, by default all. If they are many, only start to."""
        self._tokenised.want(self._numbers if wanted is None else self._numbers[wanted])
        self._tokenised.prepare_wanted(_CHUNKS_ALONE * len(self._records) // max(self._records.chunk_count, 1))

    @property
    def is_tokenised(self) -> bool:
        """Return whether all that `prepare` has asked for is tokenised, and so is checked and measured."""
        return self._tokenised.has_all_wanted

    def finish(self, reason: str | None = None) -> None:
        """Wait until all that `prepare` has asked for is tokenised. `reason` tells the user why a run must wait."""
        if not self.is_tokenised:
            if reason:
                notify(f"{self.name}: all its records are tokenised first, since {reason}")
            self._tokenised.finish()

    def report(self) -> None:
        """Tell the user what they should know about the tokenised records: now, or once the background has all."""
        if self._is_split_off:
            return
        if self.is_tokenised:
            self._report_tokens()
        else:
            notify(f"{self.name}: its records are tokenised and checked while the run starts")
            self._tokenised.on_finish = self._report_tokens

    def close(self) -> None:
        """End any tokenising in the background. The cache keeps what is done."""
        self._tokenised.close()

    @property
    def measures(self) -> Measures:
        """Return the measures of the records that are tokenised so far, held-out ones included."""
        return self._tokenised.measures

    @property
    def lengths(self) -> list[int]:
        """Return the length of the longest sequence of each such record that is not left out, before any cut."""
        measures = self.measures
        return measures.length[measures.parts > 0].tolist()

    # Reading items

    @property
    def files(self) -> list[str]:
        """Return the paths of the files that the data set is read from."""
        return [source for source in self._sources if isinstance(source, str)]

    @property
    def record_count(self) -> int:
        """Return how many records the items come from."""
        return len(self._selected)

    def number_of(self, index: int) -> int:
        """Return the position of an item's record among all the records of the files, counted from 0."""
        return int(self._numbers[index])

    def is_part_of_a_record(self, index: int) -> bool:
        """Return whether an item is one of several windows of a text."""
        neighbours = self._numbers[max(index - 1, 0) : index + 2]
        return bool(np.count_nonzero(neighbours == self._numbers[index]) > 1)

    def source_of(self, index: int) -> str | None:
        """Return the name under which an item's figures are also reported, if it has one."""
        return self._record_sources[self.number_of(index)]

    def recognised(self, index: int) -> tuple[str, Recognised]:
        """Return the place of an item's record, and that record before it is tokenised."""
        file, place, fields = self._records[self.number_of(index)]
        return place, self._recognise(fields, file)

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: int) -> T:
        try:
            return self._tokenised.part(self.number_of(index), int(self._part_indices[index]))
        except InputError as error:
            is_late = self._records.chunk_count > SMALL_CHUNKS and hasattr(self._options, "resume")
            is_of_a_record = is_late and self._tokenised.has_faults
            advice = ". Then start again. Or leave the data as it is: --resume goes on without such records"
            raise InputError(f"{error}{advice if is_of_a_record else ''}") from None

    def __iter__(self) -> Iterator[T]:
        return (self[index] for index in range(len(self)))

    def __str__(self) -> str:
        split = f", split into {len(self):,}" if len(self) > self.record_count else ""
        if self._is_split_off:
            return f"{self.name}: {self.record_count:,} more are held out{split}"
        files = f" in {len(self._sources)} files" if len(self._sources) > 1 else ""
        if len(self.formats) > 1:
            formats = ", ".join(f"{count:,} {name}" for name, count in self.formats.items())
        else:
            formats = "".join(self.formats)
        return f"{self.name}: {self.record_count:,} records{files} ({formats}){split}"

    # Checking

    def _check_hub_sets(self) -> None:
        for source in self._sources:
            if isinstance(source, HubSet) and (unread := unread_hub_files(source)):
                self._rules.refuse(
                    f"{source.name}: its split {source.split} mixes formats, and datasets reads only one. Files that "
                    f"would not be read: {len(unread):,}, such as {unread[0]}. Download the data set, and give its "
                    "folder or a pattern for the files to read"
                )

    def _read(self) -> Iterator[Raw]:
        """Yield each record, up to --limit, without its ignored keys."""
        records = (
            (file, place, self._formats.without_ignored(fields))
            for file, source in enumerate(self._sources)
            for place, fields in read(source, self._options.data_encoding, self._formats.known_columns)
        )
        return islice(records, self._options.limit if self._is_main else None)

    def _key(self) -> str | None:
        """Return a hash of all that decides what the records become, apart from their own contents."""
        options = self._options.model_dump(include=set(_DECIDING_OPTIONS))
        names = [source.name if isinstance(source, InMemory) else source for source in self._sources]
        purpose = (self._formats.use, self._reads_margin, self._needs_hashes, self._is_main, self._options.rules)
        settings = ([options.get(name) for name in _DECIDING_OPTIONS], names, purpose)
        return settings_key(settings, self._encoder) if self._is_cached else None

    def _check(self, records: Sequence[Raw]) -> _Findings:
        """Check a chunk's records. This may run in another process, so all that it finds is in its result."""
        found = _Findings(UnusedReport(self._formats.use, self._record_sources.columns))
        with recorded_notices() as found.notices:
            for file, place, fields in records:
                try:
                    record = self._recognise(fields, file)
                    found.image_keys.extend(image.key for image in images_of(record.contents))
                    for fault in record.faults:
                        self._rules.refuse(fault)
                    found.sources.append(self._record_sources.name_of(record.fields, file))
                except InputError as error:
                    found.error = f"{place}: {error}"
                    break
                found.formats[record.format] += 1
                found.undesirable += not record.desirable
                found.unused.add(place, record)
                if text := plain_text_of(record):
                    found.longest_text = max(found.longest_text, len(text.encode(errors="replace")))
                if self._needs_hashes:
                    found.prompt_hashes.append(self._prompt_hash(record))
        found.unmatched_keys = set(self._formats.ignored.unmatched)
        return found

    def _take(self, found: _Findings) -> None:
        """Add what was found in the next chunk to what was found before."""
        for notice in found.notices:
            if notice not in self._given_notices:
                self._given_notices.add(notice)
                notify(notice)
        if found.error:
            raise InputError(found.error)
        self.formats += found.formats
        self.undesirable += found.undesirable
        self._unused.merge(found.unused)
        self._record_sources.extend(found.sources)
        self._prompt_hashes += found.prompt_hashes
        self._image_keys += found.image_keys
        self._longest_text = max(self._longest_text, found.longest_text)
        self._formats.ignored.unmatched &= found.unmatched_keys

    def _report_checks(self, held_out: bool) -> None:
        self._unused.notify(self.name)
        self._record_sources.finish(self.name, needs_column=self._is_main)
        if not held_out and (unmatched := self._formats.ignored.unmatched):
            notify(f"--ignore-keys names {', '.join(sorted(unmatched))}, which no record of {self.name} has")
        if self._sources and not self._records.count_in(len(self._sources) - 1):
            notify(f"{self.name}: --limit is reached before the last file is read")

    @property
    def _splits_text(self) -> bool:
        """Return whether some plain text may be too long, and would be split. A token takes a byte at least."""
        may_be_long = self._longest_text > 0 and self._longest_text + _ADDED_TOKENS > self._encoder.max_length
        return may_be_long and self._options.overlong != "cut" and self._options.rules.splits_long_text

    def _tokenise(self, number: int, raw: Raw, notice: Callable[[str], None]) -> tuple[Sequence[T], Measures]:
        file, _, fields = raw
        record = self._recognise(fields, file)
        items, measures = self._encode(number, record, FaultHandler(notice, self._rules.refuse))
        expansions = [self._encoder.template.image_processor.expansion(x) for x in images_of(record.contents)]
        return items, measures._replace(pixel_values=max((x.pixel_values for x in expansions), default=0))

    def _image_root_of(self, source: DataSource) -> Path | None:
        """Return the folder in which the paths of a source's images start, or None if the model reads no images."""
        if not (self._encoder.takes_images and self._options.rules.checks_more_data):
            return None
        if self._options.image_root:
            return Path(self._options.image_root).expanduser()
        return Path(source).parent if isinstance(source, str) and not is_pipe(source) else Path()

    # What subclasses decide

    def _recognise(self, fields: Fields, file: int) -> Recognised:
        return self._formats.recognise(fields, self._image_roots[file])

    def _prompt_hash(self, record: Recognised) -> int:
        return prompt_hash(record.contents)

    def _encode(self, number: int, record: Recognised, report: FaultHandler) -> tuple[Sequence[T], Measures]:
        """Return the items that a record becomes, and its measures. This may run in another process."""
        raise NotImplementedError

    def _weightless(self, item: T) -> T:
        raise NotImplementedError

    def _report_tokens(self) -> None:
        """Tell the user what tokenising has found, or reject the data."""
        measures = self.measures
        if dropped := np.count_nonzero(measures.parts == 0):
            notify(
                f"{self.name}: {dropped:,} of {len(measures.parts):,} records are left out, since they do not fit in "
                f"max_length {self._encoder.max_length}"
            )


def plain_text_of(record: Recognised) -> str:
    """Return the text of a record that is all text to learn, with no prompt. Return "" for any other record."""
    content = record.contents[0] if record.format == "text" else None
    return content.completion if isinstance(content, Text) else ""


def _identity(source: DataSource) -> object:
    """Return a value that is equal for any two names of one file, one Hub data set or one Python object."""
    if isinstance(source, InMemory):
        return id(source.records)
    return os.path.realpath(source) if isinstance(source, str) else source

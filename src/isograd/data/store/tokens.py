"""Tokenise stored records, each once: whole chunks in parallel and ahead of need, or single records when asked."""

import pickle
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from isograd.core.errors import InputError, Notice, notify
from isograd.data.store.records import Raw, StoredRecords
from isograd.data.store.stage import Stage
from isograd.data.tokenize.encoder import Encoder, Seen

_TOKENS = "tokens"


class Measures(NamedTuple):
    """Describes a tokenised record. A data set holds the same for many, with an array in each field.

    parts: how many examples it became: 1, or more if it was split, or 0 if it was left out for its length.
    length: the length of its longest sequence, before any cut or split.
    scored, lost: how many scored tokens it keeps, and how many a cut or leaving it out removed.
    tree: its tokens if it has several sequences, counting their shared prefixes once.
    teaches: whether it has both a scored token and a weight.
    lacks_preference: whether it is a pair or a labelled reply that gives the model nothing to get right or wrong.
    lost_images: how many of its images a cut removed.
    pixel_values: how many numbers the tower reads for its largest image.
    """

    parts: Any = 1
    length: Any = 0
    scored: Any = 0
    lost: Any = 0
    tree: Any = 0
    teaches: Any = False
    lacks_preference: Any = False
    lost_images: Any = 0
    pixel_values: Any = 0


# Given a record's number, the record, and a function for notices, returns its parts and its measures.
Encode = Callable[[int, Raw, Callable[[str], None]], tuple[Sequence[Any], Measures]]


class _Summary(NamedTuple):
    numbers: Sequence[int]
    measures: np.ndarray  # [records, fields of `Measures`]
    faults: dict[int, str]  # why a record, by number, cannot be trained on
    notices: dict[str, str]  # each with the words that name the first record that it fits
    seen: Seen


class Tokenised:
    """Holds the tokens of stored records. A record's fault is raised as soon as it is known, if the record is wanted.

    on_finish: is called when chunks that were made in the background are all done.
    in_place_of_faulty: if set, a faulty record only gets a notice, and this makes the part that takes its place.
    """

    def __init__(self, records: StoredRecords, encoder: Encoder, encode: Encode) -> None:
        self._records, self._encoder, self._encode = records, encoder, encode
        self._stage = Stage(records.chunks, _TOKENS, self._make_chunk, self._take_chunk)
        self._is_wanted = np.zeros(len(records), bool)
        self._is_known = np.zeros(len(records), bool)
        self._measures = np.zeros((len(records), len(Measures._fields)), np.int32)
        self._first_items = np.zeros(len(records), np.int32)  # where each record's parts start in its chunk
        self._singles: dict[int, list[bytes]] = {}  # the parts of wanted records that were tokenised alone
        self._faults: dict[int, str] = {}
        self._notices: set[str] = set()
        self.on_finish: Callable[[], None] | None = None
        self.in_place_of_faulty: Callable[[], Any] | None = None

    @property
    def measures(self) -> Measures:
        """Return the measures of the records that are tokenised so far, in order."""
        return Measures(*self._measures[self._is_known].T)

    @property
    def has_all_wanted(self) -> bool:
        """Return whether every wanted record is tokenised."""
        return bool(self._is_known[self._is_wanted].all())

    @property
    def has_faults(self) -> bool:
        """Return whether some record has been found that cannot be trained on."""
        return bool(self._faults)

    def want(self, numbers: np.ndarray) -> None:
        """Mark records as ones that the run will use."""
        self._is_wanted[numbers] = True
        self._raise_first_fault(self._faults)

    def finish(self, chunks: int | None = None) -> None:
        """Tokenise the first chunks, by default all, on every core."""
        stop = self._records.chunk_count if chunks is None else chunks
        self.on_finish = None
        self._stage.stop_helpers()  # those of the background have a low priority
        try:
            if stop - self._stage.taken > 1:
                self._stage.start_helpers(stop)
            self._stage.finish(stop)
        finally:
            self._stage.stop_helpers()

    def prepare_wanted(self, most_alone: int) -> None:
        """Tokenise the wanted records if at most `most_alone` are missing, or else start on all in the background."""
        missing = np.flatnonzero(self._is_wanted & ~self._is_known).tolist()
        if len(missing) > most_alone:
            self._stage.start_helpers(self._records.chunk_count, in_background=True)
        elif missing:
            parts, summary = self._tokenise(missing, [self._records[number] for number in missing])
            self._singles |= zip(missing, parts, strict=True)
            self._note(summary)

    def part(self, number: int, index: int) -> Any:
        """Load a new copy of one part of a record. If its chunk is not done, tokenise the record on the spot."""
        if self.on_finish:
            self._stage.take_finished(self._records.chunk_count)
            if self._stage.taken == self._records.chunk_count:
                on_finish, self.on_finish = self.on_finish, None
                self._stage.stop_helpers()
                on_finish()
        chunk, parts = self._records.chunk_of(number), self._singles.get(number)
        if chunk >= self._stage.taken and parts is None:
            (parts,), summary = self._tokenise([number], [self._records[number]])
            self._is_wanted[number] = True
            self._note(summary)
        if number in self._faults and self.in_place_of_faulty:
            return self.in_place_of_faulty()
        if number in self._faults:
            raise InputError(self._faults[number])
        if parts is None:
            item = self._records.chunks.item(_TOKENS, chunk, int(self._first_items[number]) + index)
        else:
            item = parts[index]
        return pickle.loads(zlib.decompress(item))

    def close(self) -> None:
        """End the work in the background."""
        self._stage.stop_helpers()

    def _make_chunk(self, chunk: int) -> tuple[list[bytes], _Summary]:
        numbers = range(*self._records.starts[chunk : chunk + 2])
        parts, summary = self._tokenise(numbers, self._records.of_chunk(chunk))
        return [item for items in parts for item in items], summary

    def _take_chunk(self, summary: _Summary) -> None:
        parts = Measures(*summary.measures.T).parts
        self._first_items[np.asarray(summary.numbers)] = np.cumsum(parts) - parts
        self._note(summary)

    def _tokenise(self, numbers: Sequence[int], records: Iterable[Any]) -> tuple[list[list[bytes]], _Summary]:
        """Return each record's compressed parts, and all else that was found. Nothing is reported or raised."""
        parts, measures, faults = [], [], {}
        notices: dict[str, str] = {}
        with self._encoder.watching() as seen, recorded_notices() as of_any_record:
            for number, record in zip(numbers, records, strict=True):
                _, place, _ = record
                own_notices: list[str] = []
                try:
                    values, measured = self._encode(number, record, own_notices.append)
                except InputError as error:
                    values, measured, faults[number] = [], Measures(parts=0), f"{place}: {error}"
                for notice in own_notices:
                    notices.setdefault(notice, f" (first at {place})")
                parts.append([zlib.compress(pickle.dumps(value), level=1) for value in values])
                measures.append(measured)
        notices |= dict.fromkeys(of_any_record, "")
        return parts, _Summary(numbers, np.array(measures, np.int32), faults, notices, seen)

    def _note(self, summary: _Summary) -> None:
        self._faults |= summary.faults
        self._raise_first_fault(summary.faults)
        for notice, where in summary.notices.items():
            if notice not in self._notices:
                self._notices.add(notice)
                notify(notice + where)
        numbers = np.asarray(summary.numbers)
        self._measures[numbers], self._is_known[numbers] = summary.measures, True
        self._is_known[list(summary.faults)] = False
        self._encoder.seen.add(summary.seen)

    def _raise_first_fault(self, faults: dict[int, str]) -> None:
        wanted = [number for number in faults if self._is_wanted[number]]
        if wanted and self.in_place_of_faulty:
            notify(f"{faults[min(wanted)]}. The resumed run gives such records the weight 0")
        elif wanted:
            raise InputError(faults[min(wanted)])


@contextmanager
def recorded_notices() -> Iterator[list[str]]:
    """Yield a list that holds, after the block, the distinct notices that it would have given."""
    notices: list[str] = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", Notice)
        yield notices
    notices += dict.fromkeys(str(warning.message) for warning in caught if warning.category is Notice)

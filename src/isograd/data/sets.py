"""Whole data sets: read, checked and tokenised before any weight is loaded."""

import hashlib
import json
import os
import re
from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import islice
from typing import Generic, TypeVar

import numpy as np

from isograd.config.options.data import DataOptions
from isograd.core.errors import located, notify, require
from isograd.data.held_out import prompt_hash, task_hash
from isograd.data.limits import checked_size
from isograd.data.raw_record import Fields, Record
from isograd.data.read.arrow import unread_hub_files
from isograd.data.read.files import read
from isograd.data.read.in_memory import InMemory
from isograd.data.read.sources import DataSource, HubSet, expand, is_pipe
from isograd.data.records.formats import Formats, Recognised, Use
from isograd.data.records.unused import UnusedReport
from isograd.data.rules import DataRules
from isograd.data.store import Store
from isograd.data.tokenize.chat import Report
from isograd.data.tokenize.encoder import Encoder, Prompt
from isograd.sequences.branches import branches_of, longest_sequence, tree_tokens
from isograd.sequences.example import Example

T = TypeVar("T")

# So much data is tokenised as it is read. Of the rest, only the records that a run will use are.
_EAGER_CHARACTERS = 2**23
_NOT_TOKENISED = -1
# Stored runs resume by a digest of what this writes, so its settings must not change.
# An object's address differs from one process to the next.
_DIGEST_ENCODER = json.JSONEncoder(default=lambda value: re.sub(r" at 0x[0-9a-f]+>", ">", str(value)), skipkeys=True)


class DataSet(Generic[T]):
    """Creating one checks every record, and reports unused keys. `prepare` then makes records ready for indexing.

    Either step refuses a record that would not be trained on as it is meant.

    formats: how many records each format has. digest: of all records, in order, whatever files hold them.
    lengths: of each tokenised record's longest sequence, before truncation.
    sizes: how many records each entry of --data has.
    """

    # How records that differ may come to count as one prompt, and what to do about it.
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
        self._by_entry = [expand([entry], "test" if held_out else "train", in_memory, self._rules) for entry in entries]
        self._sources = [source for sources in self._by_entry for source in sources]
        self.sizes = [0] * len(entries)
        self._store = Store[T]()
        self._notices: set[str] = set()
        # Each record's `prompt_hash`, if the run both trains and holds out.
        self._prompts = array("q")
        self._hashes_prompts = bool(options.data and (options.eval_data or getattr(options, "eval_split", None)))
        self._check_hub_sets()
        self.digest, self._offsets = self._first_pass()
        if not held_out and (unmatched := self._formats.ignored.unmatched):
            notify(f"--ignore-keys names {', '.join(sorted(unmatched))}, which no record of {self.name} has")
        self._numbers = np.arange(len(self._offsets))  # of its records in the files. Some may have been held out

    def hold_out(self, amount: float, seed: int) -> "DataSet[T]":
        """Take a share of the records, or so many, out of this data set and into another, as the run's rules choose."""
        count = int(amount) if amount >= 1 else max(round(amount * len(self)), 1)
        require(count < len(self), f"eval_split would hold out all {len(self):,} records of {self.name}. Lower it")
        is_held_out = self._rules.held_out(np.asarray(self._prompts), count, seed)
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
        """Keep only the records whose prompt is not trained on, unless the user has named the same data for both."""
        if not (len(self) and len(trained) and self._rules.repairs):
            return
        if set(map(_identity, self._sources)) == set(map(_identity, trained._sources)):
            notify(f"{self.name} is both --data and --eval-data, so the evaluation measures what is trained on")
            return
        is_trained = np.isin(self._prompts, trained._prompts)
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
        """Tokenise the records that the mask `wanted` marks, or all, unless that has been done."""
        self._prepare(self._numbers if wanted is None else self._numbers[wanted])

    def _prepare(self, numbers: np.ndarray) -> None:
        missing = np.zeros(len(self._offsets), bool)
        missing[numbers] = self._offsets[numbers] == _NOT_TOKENISED
        if not missing.any():
            return
        notify(f"{self.name}: tokenising {missing.sum():,} more of its {len(self):,} records")
        last_missing = np.flatnonzero(missing)[-1]
        for index, (_, (place, fields)) in enumerate(islice(self._records(), last_missing + 1)):
            if missing[index]:
                with located(place):
                    self._offsets[index] = self._tokenise(index, place, self._recognise(fields))
        require((self._offsets[missing] != _NOT_TOKENISED).all(), f"{self.name} has changed while it was being read")

    def report(self) -> None:
        """Tell the user what they should know about the tokenised records."""

    @property
    def files(self) -> list[str]:
        """Those of its sources that are paths."""
        return [source for source in self._sources if isinstance(source, str)]

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: int) -> T:
        return self._store.get(self._offsets[self._numbers[index]])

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
        """Check every record, and tokenise the first ones. Returns the digest, and each one's offset in the store."""
        digest = hashlib.sha256()
        offsets = array("q")
        characters = 0
        unused = UnusedReport(self._formats.use)
        only_pass = any(map(is_pipe, self._sources))
        for index, (entry, (place, fields)) in enumerate(self._records()):
            tokenise_now = only_pass or characters < _EAGER_CHARACTERS
            with located(place):
                characters += checked_size(fields)
                record = self._recognise(fields)
                for fault in record.faults:
                    self._rules.refuse(fault)
                offsets.append(self._tokenise(index, place, record) if tokenise_now else _NOT_TOKENISED)
            self.formats[record.format] += 1
            self.sizes[entry] += 1
            unused.add(place, record)
            if self._hashes_prompts:
                self._prompts.append(self._prompt_hash(record))
            digest.update(_DIGEST_ENCODER.encode(fields).encode())
        unused.notify(self.name)
        return digest.hexdigest(), np.asarray(offsets)

    def _records(self) -> Iterator[tuple[int, Record]]:
        """Each with the number of its entry, and without the keys that are ignored."""
        for entry, sources in enumerate(self._by_entry):
            for source in sources:
                for place, fields in read(source, self._encoding, self._formats.known_columns):
                    yield entry, Record(place, self._formats.without_ignored(fields))

    def _recognise(self, fields: Fields) -> Recognised:
        return self._formats.recognise(fields)

    def _prompt_hash(self, record: Recognised) -> int:
        return prompt_hash(record.contents)

    def _tokenise(self, index: int, place: str, record: Recognised) -> int:
        """Returns its offset in the store. Each notice is given once, with the first record that it concerns."""

        def notify_once(notice: str) -> None:
            if notice not in self._notices:
                self._notices.add(notice)
                notify(f"{notice} (first at {place})")

        return self._store.add(self._encode(index, record, Report(notify_once, self._rules.refuse)))

    def _encode(self, index: int, record: Recognised, report: Report) -> T:
        raise NotImplementedError


def _identity(source: DataSource) -> object:
    """The same for any two names of one file, one set on the Hub or one Python object."""
    if isinstance(source, InMemory):
        return id(source.records)
    return os.path.realpath(source) if isinstance(source, str) else source


class _HeldOut(DataSet[T]):
    """Records that were taken out of a data set, which still reads, keeps and reports on them."""

    def __init__(self, whole: DataSet[T], numbers: np.ndarray) -> None:
        self._whole, self._numbers, self._store, self._offsets = whole, numbers, whole._store, whole._offsets
        self.name, self.lengths, self._sources = whole.name, whole.lengths, []
        self.digest = hashlib.sha256(whole.digest.encode() + numbers.tobytes()).hexdigest()

    def _prepare(self, numbers: np.ndarray) -> None:
        self._whole._prepare(numbers)

    def __str__(self) -> str:
        return f"{self.name}: {len(self):,} more are held out"


class Examples(DataSet[list[Example]]):
    """The example of each record, or the two of a pair, cut to the length limit.

    No record is dropped. One that the cut leaves nothing to judge by gets the weight 0, so that it counts in no figure.

    reads_margin: whether the loss reads a pair's margin. Both sides then have it as their input `margin`.
    scored: each tokenised record's scored tokens, after truncation.
    cut: how many records truncation shortened. lost: how many scored tokens that cost.
    largest_tree: of the records that are split into several sequences, the most tokens once their prefixes are shared.
    """

    def __init__(
        self,
        options: DataOptions,
        encoder: Encoder,
        use: Use,
        held_out: bool = False,
        in_memory: Mapping[str, InMemory] | None = None,
        reads_margin: bool = False,
    ) -> None:
        self.scored = array("q")
        self.cut = 0
        self.lost = 0
        self.largest_tree = 0
        self._has_gradient = False  # some record has both a scored token and a weight
        self._left_out = 0
        self._reads_margin = reads_margin
        super().__init__(options, encoder, use, held_out, in_memory, reads_margin)

    def report(self) -> None:
        """Refuse data with nothing to learn from, and say what truncation costs."""
        name, limit, total = self.name, self._encoder.max_length, len(self.lengths)
        require(
            self._has_gradient or not self._left_out or self._formats.use != "preference",
            f"{name}: no pair has two replies that differ within max_length {limit}. Check the records, or raise "
            "--max-length",
        )
        require(
            self._has_gradient or not self.lost,
            f"{name}: no scored token is left in any record after truncation to max_length {limit}. Raise --max-length",
        )
        require(
            self._has_gradient,
            f"{name}: no record has a scored token: an assistant turn, a completion or a label, with weight above 0",
        )
        if self.cut:
            notify(
                f"{name}: {self.cut} of {total} records are cut to max_length {limit}, "
                f"which loses {self.lost} scored tokens"
            )
        if self._left_out:
            notify(
                f"{name}: {self._left_out} of {total} records are left out of the loss and the metrics, since within "
                f"max_length {limit} they lack a reply, or are a pair whose sides are the same"
            )
        elif unscored := self.scored.count(0):
            notify(f"{name}: {unscored} of {total} records have no scored token. They stay in their batches")

    def _encode(self, index: int, record: Recognised, report: Report) -> list[Example]:
        limit = self._encoder.max_length
        group = _group_number(record.fields.get("group_id"), index)
        group_weight = record.weight if group == index else 1.0  # given twice, it would be two groups
        if self._rules.repairs:
            record = self._encoder.with_thinking(record, report)
        whole = self._encoder.examples(record, report)
        if self._reads_margin:
            whole = [example.with_inputs(margin=record.margin) for example in whole]
        if self._formats.use == "labelled":
            whole = [example.with_inputs(desirable=float(record.desirable)) for example in whole]
        elif not record.desirable:
            whole = [_unscored(example) for example in whole]
        truncated = [replace(example.truncate(limit), group=group, group_weight=group_weight) for example in whole]
        if self._rules.repairs and self._formats.use != "supervised" and _has_no_preference(truncated):
            truncated = [replace(example, weight=0.0) for example in truncated]
            self._left_out += 1

        length = max(longest_sequence(example) for example in whole)
        scored = sum(len(example.targets) for example in truncated)
        self.lengths.append(length)
        self.scored.append(scored)
        if length > limit:
            self.cut += 1
            self.lost += sum(len(example.targets) for example in whole) - scored
        if any(example.spans for example in truncated):
            self.largest_tree = max(self.largest_tree, sum(tree_tokens(branches_of(side)) for side in truncated))
        if scored and truncated[0].weight:
            self._has_gradient = True
        return truncated


def _has_no_preference(sides: list[Example]) -> bool:
    """Whether a pair or a labelled reply, as it is after the cut, gives the model nothing to get right or wrong."""
    if not all(len(side.targets) for side in sides):
        return True
    return len(sides) == 2 and all(
        np.array_equal(getattr(sides[0], name), getattr(sides[1], name)) for name in ("input_ids", "positions")
    )


def _unscored(example: Example) -> Example:
    return Example.join([Example.from_completion(part.input_ids, []) for part in example.split()])


def _group_number(group_id: object, index: int) -> int:
    """A record with no `group_id` is its own group, numbered by its index. Named groups lie above every index."""
    if group_id in (None, ""):
        return index
    name = ascii(str(group_id).strip())
    return 2**62 + int.from_bytes(hashlib.blake2b(name.encode(), digest_size=7).digest())


class Prompts(DataSet[Prompt]):
    """The prompt of each record, which is never cut.

    check: sees every record's fields, and may refuse them.
    is_passed_on: whether the user's own code gets a key. An input that reaches neither it nor the model is a fault.
    """

    def __init__(
        self,
        options: DataOptions,
        encoder: Encoder,
        check: Callable[[Fields], None] | None = None,
        held_out: bool = False,
        in_memory: Mapping[str, InMemory] | None = None,
        is_passed_on: Callable[[str], bool] | None = None,
    ) -> None:
        self._check = check
        self._are_tasks = bool(getattr(options, "env", None) or getattr(options, "agent", None))
        self._same_prompt_hint = (
            "Keys such as id, task_id and index do not tell tasks apart. If one does decide the task, copy it to a key "
            "such as seed"
            if self._are_tasks
            else "A prompt is what the model sees, and no other key counts"
        )
        super().__init__(options, encoder, "prompt", held_out, in_memory, is_passed_on=is_passed_on)

    def _recognise(self, fields: Fields) -> Recognised:
        record = super()._recognise(fields)
        if self._check:
            self._check(record.fields)
        return record

    def _prompt_hash(self, record: Recognised) -> int:
        return task_hash(record.fields) if self._are_tasks else prompt_hash(record.contents, has_reply=False)

    def _encode(self, index: int, record: Recognised, report: Report) -> Prompt:
        prompt = self._encoder.prompt(record, report)
        limit = self._encoder.max_length
        require(
            len(prompt.ids) < limit,
            f"the prompt's {len(prompt.ids)} tokens leave no room for a reply within max_length {limit}. "
            "Shorten it, or raise the limit",
        )
        self.lengths.append(len(prompt.ids))
        return prompt

"""Define the data sets that training uses: one of examples with their replies, and one of prompts to sample from."""

import hashlib
from array import array
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from isograd.config.options.data import DataOptions
from isograd.core.errors import notify, require
from isograd.data.base import DataSet
from isograd.data.held_out import prompt_hash, task_hash
from isograd.data.raw_record import Fields
from isograd.data.read.in_memory import InMemory
from isograd.data.records.formats import Recognised, Use, weight_of
from isograd.data.tokenize.chat import FaultHandler
from isograd.data.tokenize.encoder import Encoder, Prompt
from isograd.sequences.branches import branches_of, longest_sequence, tree_tokens
from isograd.sequences.example import Example


class ExampleSet(DataSet[list[Example]]):
    """Holds the example of each record, or the two examples of a pair, truncated to the length limit.

    No record is dropped. One that truncation leaves nothing to judge by gets the weight 0, so it counts in no metric.

    reads_margin: whether the loss reads a pair's margin. Both sides then have it as their input `margin`.
    scored: how many scored tokens each tokenised record has after truncation.
    cut: how many records were truncated. lost: how many scored tokens truncation removed.
    largest_tree: the most tokens in a record of several sequences, counting their shared prefixes once.
    """

    def __init__(
        self,
        options: DataOptions,
        encoder: Encoder,
        use: Use,
        held_out: bool = False,
        in_memory: Mapping[str, InMemory] | None = None,
        reads_margin: bool = False,
        keeps_records: bool = False,
    ) -> None:
        self.scored = array("q")
        self.cut = 0
        self.lost = 0
        self.largest_tree = 0
        self._has_gradient = False  # some record has both a scored token and a weight
        self._left_out = 0
        self._reads_margin = reads_margin
        super().__init__(options, encoder, use, held_out, in_memory, reads_margin, keeps_records=keeps_records)

    def report(self) -> None:
        """Reject data that has nothing to learn from, and tell the user what truncation costs."""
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

    def _encode(self, index: int, record: Recognised, report: FaultHandler) -> list[Example]:
        limit = self._encoder.max_length
        group = _group_number(record.fields.get("group_id"), index)
        group_weight = record.weight if group == index else 1.0  # as its own group, a copy would be another group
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
    """Return whether a truncated pair or labelled reply gives the model nothing to get right or wrong."""
    if not all(len(side.targets) for side in sides):
        return True
    if len(sides) != 2:
        return False
    chosen, rejected = sides
    return np.array_equal(chosen.input_ids, rejected.input_ids) and np.array_equal(chosen.positions, rejected.positions)


def _unscored(example: Example) -> Example:
    return Example.join([Example.from_completion(part.input_ids, []) for part in example.split()])


def _group_number(group_id: object, index: int) -> int:
    """Number a record's group: by a hash of `group_id` that is above every index, or by its index if it has none."""
    if group_id in (None, ""):
        return index
    name = ascii(str(group_id).strip())
    return 2**62 + int.from_bytes(hashlib.blake2b(name.encode(), digest_size=7).digest())


class PromptSet(DataSet[Prompt]):
    """Holds the prompt of each record. A prompt is never truncated.

    check: is called with every record's fields, and may reject them.
    is_passed_on: says whether the user's own code gets a key. An input that neither it nor the model gets is an error.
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

    def _encode(self, index: int, record: Recognised, report: FaultHandler) -> Prompt:
        prompt = self._encoder.prompt(record, report)
        limit = self._encoder.max_length
        require(
            len(prompt.ids) < limit,
            f"the prompt's {len(prompt.ids)} tokens leave no room for a reply within max_length {limit}. "
            "Shorten it, or raise the limit",
        )
        self.lengths.append(len(prompt.ids))
        return prompt


class TaskSet(PromptSet):
    """Holds an agent's tasks. Only a record in a known format has a prompt, which the rewards and the logs use.

    The agent gets every key, and the model sees only what the agent sends, so no key or template causes a refusal.
    """

    def _recognise(self, fields: Fields) -> Recognised:
        named = self._formats.named(fields)
        if self._formats.fitting(named):
            return replace(super()._recognise(fields), faults=())
        if self._check:
            self._check(named)
        return Recognised("task", [], weight_of(named.get("weight")), named)

    def _encode(self, index: int, record: Recognised, report: FaultHandler) -> Prompt:
        if record.contents:
            return super()._encode(index, record, report._replace(fault=report.notice))
        self.lengths.append(0)
        return Prompt([], "", record.weight, record.fields)

"""Define the data sets that training uses: one of examples with their replies, and one of prompts to sample from."""

import hashlib
import re
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
from typing_extensions import override

from isograd.config.options.data import DataOptions
from isograd.core.errors import notify, require
from isograd.data.base import DataSet, plain_text_of
from isograd.data.held_out import prompt_hash, task_hash
from isograd.data.raw_record import Fields
from isograd.data.read.in_memory import InMemory
from isograd.data.records.contents import Chat, Text
from isograd.data.records.formats import Recognised, Use, weight_of
from isograd.data.spelling import normal_name
from isograd.data.store.tokens import Measures
from isograd.data.tokenize.chat import FaultHandler
from isograd.data.tokenize.encoder import Encoder, Prompt
from isograd.data.tokenize.seams import encode
from isograd.sequences.branches import branches_of, longest_sequence, tree_tokens
from isograd.sequences.example import Example
from isograd.templates.template import Message, reasoning_of

_LONG_CHAT = 32  # messages
# Matches where a question or a sentence ends and another begins, on the two sides of a null character.
_TWO_SENTENCES = re.compile(r"[?\uff1f]\0\w|\w \w+[.!]?\0[A-Z][a-z ]")


class ExampleSet(DataSet[list[Example]]):
    """Holds the example of each record, or the two examples of a pair, within the length limit.

    Plain text that is too long is split. Any other record is truncated, unless --overlong drops it. One that truncation
    leaves nothing to judge by gets the weight 0, so it counts in no metric.

    reads_margin: whether the loss reads a pair's margin. Both sides then have it as their input `margin`.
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
        self._adds_margin = reads_margin
        super().__init__(options, encoder, use, held_out, in_memory, reads_margin)

    @property
    def largest_tree(self) -> int:
        """Return the most tokens in a record of several sequences, counting their shared prefixes once."""
        return int(self.measures.tree.max(initial=0))

    @property
    def cut(self) -> int:
        """Return how many records are truncated."""
        measures = self.measures
        return int(np.count_nonzero((measures.length > self._encoder.max_length) & (measures.parts == 1)))

    @override
    def report(self) -> None:
        if not self.measures.teaches.any():
            self.finish("the first ones have nothing to learn from")
        super().report()

    @override
    def _report_tokens(self) -> None:
        super()._report_tokens()
        name, limit, measures = self.name, self._encoder.max_length, self.measures
        total, teaches, left_out = len(measures.parts), measures.teaches.any(), measures.lacks_preference.sum()
        require(
            teaches or not left_out or self._formats.use != "preference",
            f"{name}: no pair has two replies that differ within max_length {limit}. Check the records, or raise "
            "--max-length",
        )
        require(
            teaches or not measures.lost.any(),
            f"{name}: no scored token is left in any record after truncation to max_length {limit}. Raise --max-length",
        )
        require(
            teaches,
            f"{name}: no record has a scored token: an assistant turn, a completion or a label, with weight above 0",
        )
        if self.cut:
            images = f" and {count} images" if (count := measures.lost_images.sum()) else ""
            notify(
                f"{name}: {self.cut} of {total} records are cut to max_length {limit}, which loses "
                f"{measures.lost.sum()} scored tokens{images}. --overlong drop leaves them out instead"
            )
        if left_out:
            notify(
                f"{name}: {left_out} of {total} records are left out of the loss and the metrics, since within "
                f"max_length {limit} they lack a reply, or are a pair whose sides are the same"
            )
        elif unscored := np.count_nonzero((measures.scored == 0) & (measures.parts > 0)):
            notify(f"{name}: {unscored} of {total} records have no scored token. They stay in their batches")

    @override
    def _encode(self, number: int, record: Recognised, report: FaultHandler) -> tuple[list[list[Example]], Measures]:
        limit = self._encoder.max_length
        if self._options.rules.checks_more_data and (fault := self._run_together(record)):
            report.fault(fault)
        record, beyond = self._without_turns_beyond_the_limit(record)
        whole = self._whole_examples(number, record, report)
        length = max(longest_sequence(example) for example in whole) + beyond.length
        all_scored = sum(len(example.targets) for example in whole) + beyond.scored
        if length > limit and self._splits_text and plain_text_of(record):
            windows = _windows(whole[0], limit, self._encoder.start_token)
            return [[window] for window in windows], Measures(
                len(windows), length, all_scored, teaches=record.weight > 0
            )
        if length > limit and self._options.overlong == "drop":
            return [], Measures(0, length, lost=all_scored)

        sides = [example.truncate(limit) for example in whole]
        lacks_preference = self._rules.repairs and self._formats.use != "supervised" and _has_no_preference(sides)
        if lacks_preference:
            sides = [replace(example, weight=0.0) for example in sides]
        scored = sum(len(example.targets) for example in sides)
        tree = sum(tree_tokens(branches_of(side)) for side in sides) if any(side.spans for side in sides) else 0
        teaches = bool(scored and sides[0].weight)
        lost_images = len(whole[0].images) - len(sides[0].images)
        return [sides], Measures(1, length, scored, all_scored - scored, tree, teaches, lacks_preference, lost_images)

    @override
    def _weightless(self, item: list[Example]) -> list[Example]:
        return [replace(side, weight=0.0) for side in item]

    def _whole_examples(self, number: int, record: Recognised, report: FaultHandler) -> list[Example]:
        """Return a record's example, or a pair's two, with their group and their inputs."""
        group = _group_number(record.fields.get("group_id"), number)
        group_weight = record.weight if group == number else 1.0  # as its own group, a copy would be another group
        if self._rules.repairs:
            record = self._encoder.with_thinking(record, report)
        whole = self._encoder.examples(record, report)
        if self._adds_margin:
            whole = [example.with_inputs(margin=record.margin) for example in whole]
        if self._formats.use == "labelled":
            whole = [example.with_inputs(desirable=float(record.desirable)) for example in whole]
        elif not record.desirable:
            whole = [_unscored(example) for example in whole]
        return [replace(example, group=group, group_weight=group_weight) for example in whole]

    def _run_together(self, record: Recognised) -> str | None:
        """Return a fault if a whole question and a whole answer would be joined as plain text, with nothing between."""
        is_settled = "prompt" in map(normal_name, self._options.columns or ()) or "prompt" not in record.fields
        for text in () if is_settled else record.contents:
            seam = f"{text.prompt[-40:]}\0{text.completion[:2]}" if isinstance(text, Text) else ""
            if _TWO_SENTENCES.search(seam) and self._encoder.tokenizer.chat_template:
                return (
                    f"its prompt and its reply would be joined with no chat template and no space, as in "
                    f"{seam.replace(chr(0), '')!r}. If they are a question and its answer, add --columns "
                    f"question=prompt{' answer=completion' if 'completion' in record.fields else ''}. If they are one "
                    "text, add --columns prompt=prompt"
                )
        return None

    def _without_turns_beyond_the_limit(self, record: Recognised) -> tuple[Recognised, Measures]:
        """Drop a long chat's turns that truncation is sure to remove, and return about how many tokens they have.

        A template that rewrites earlier turns gives each reply a sequence of its own, which would take quadratic time.
        Only the user's and the tools' text is counted, since every later prompt must hold it.
        """
        chat = record.contents[0]
        if self._formats.use != "supervised" or not isinstance(chat, Chat) or len(chat.messages) <= _LONG_CHAT:
            return record, Measures()

        def tokens(message: Message) -> int:
            return len(encode(self._encoder.tokenizer, reasoning_of(message) + message["content"]))

        context = 0
        for index, message in enumerate(chat.messages):
            if message["role"] != "assistant":
                context += tokens(message)
            elif context > 2 * self._encoder.max_length and index >= chat.start and message.get("weight", 1):
                rest = [(tokens(turn), turn) for turn in chat.messages[index + 1 :]]
                scored = sum(size + 1 for size, turn in rest if turn["role"] == "assistant" and turn.get("weight", 1))
                kept = replace(record, contents=[chat._replace(messages=chat.messages[: index + 1])])
                return kept, Measures(length=sum(size for size, _ in rest), scored=scored)
        return record, Measures()


def _windows(text: Example, limit: int, start_token: list[int]) -> list[Example]:
    """Split a text so that each token is scored once. A later window opens with any start token and one before."""
    start = np.array(start_token[: limit - 2], np.int64)
    windows = [text.truncate(limit)]
    for first in range(limit, len(text.input_ids), limit - len(start) - 1):
        prompt = np.append(start, text.input_ids[first - 1])
        window = Example.from_completion(prompt, text.input_ids[first : first + limit - len(prompt)], text.weight)
        windows.append(replace(window, group=text.group, group_weight=text.group_weight))
    return windows


def _has_no_preference(sides: list[Example]) -> bool:
    """Return whether a truncated pair or labelled reply gives the model nothing to get right or wrong."""
    if not all(len(side.targets) for side in sides):
        return True
    if len(sides) != 2:
        return False
    chosen, rejected = sides
    return np.array_equal(chosen.input_ids, rejected.input_ids) and np.array_equal(chosen.positions, rejected.positions)


def _unscored(example: Example) -> Example:
    joined = Example.join([Example.from_completion(part.input_ids, []) for part in example.split()])
    return replace(joined, images=example.images)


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

    _is_cached = False

    def __init__(
        self,
        options: DataOptions,
        encoder: Encoder,
        check: Callable[[Fields], None] | None = None,
        held_out: bool = False,
        in_memory: Mapping[str, InMemory] | None = None,
        is_passed_on: Callable[[str], bool] | None = None,
    ) -> None:
        self._check_fields = check
        self._are_tasks = bool(getattr(options, "env", None) or getattr(options, "agent", None))
        self._same_prompt_hint = (
            "Keys such as id, task_id and index do not tell tasks apart. If one does decide the task, copy it to a key "
            "such as seed"
            if self._are_tasks
            else "A prompt is what the model sees, and no other key counts"
        )
        super().__init__(options, encoder, "prompt", held_out, in_memory, is_passed_on=is_passed_on)

    def _recognise(self, fields: Fields, file: int) -> Recognised:
        record = super()._recognise(fields, file)
        if self._check_fields:
            self._check_fields(record.fields)
        return record

    def _weightless(self, item: Prompt) -> Prompt:
        return replace(item, weight=0.0)

    def _prompt_hash(self, record: Recognised) -> int:
        return task_hash(record.fields) if self._are_tasks else prompt_hash(record.contents, has_reply=False)

    def _encode(self, number: int, record: Recognised, report: FaultHandler) -> tuple[list[Prompt], Measures]:
        if not record.contents:  # an agent or an environment makes the prompt
            return [Prompt([], "", record.weight, record.fields)], Measures()
        prompt = self._encoder.prompt(record, report)
        limit = self._encoder.max_length
        if len(prompt.ids) >= limit and self._options.overlong == "drop":
            return [], Measures(0, len(prompt.ids))
        require(
            len(prompt.ids) < limit,
            f"the prompt's {len(prompt.ids)} tokens leave no room for a reply within max_length {limit}. "
            "Shorten it, raise the limit, or leave such records out with --overlong drop",
        )
        return [prompt], Measures(1, len(prompt.ids))


class TaskSet(PromptSet):
    """Holds an agent's tasks. Only a record in a known format has a prompt, which the rewards and the logs use.

    The agent gets every key, and the model sees only what the agent sends, so no key or template causes a refusal.
    """

    def _recognise(self, fields: Fields, file: int) -> Recognised:
        named = self._formats.named(fields)
        if self._formats.fitting(named):
            return replace(super()._recognise(fields, file), faults=())
        if self._check_fields:
            self._check_fields(named)
        return Recognised("task", [], weight_of(named.get("weight")), named)

    def _encode(self, number: int, record: Recognised, report: FaultHandler) -> tuple[list[Prompt], Measures]:
        return super()._encode(number, record, report._replace(fault=report.notice))

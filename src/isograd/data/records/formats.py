"""Recognise a record's format by its keys, and check its values."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from isograd.core.errors import InputError, require
from isograd.data.raw_record import Fields
from isograd.data.records.columns import Columns
from isograd.data.records.contents import Chat, Content, Text, content_of, split_off_answer, with_reply, with_system
from isograd.data.records.envelopes import OWN_COLUMNS, from_swift, with_json_text_parsed, without_trace
from isograd.data.records.images import with_listed_images
from isograd.data.records.keys import FORMATS, MASK_KEYS, VERDICT_KEYS, Use
from isograd.data.records.meaning_checks import Parsed
from isograd.data.records.meanings import lost_meanings, unseen_inputs
from isograd.data.records.messages import is_blank
from isograd.data.records.pairs import pair_of
from isograd.data.records.tracking import IgnoredKeys, TrackedFields, how_to_ignore, is_filled
from isograd.data.spelling import normal_name
from isograd.images.image import Image

# Maps a format's first key to the format's name. Any other format is named after its keys.
_FORMAT_NAMES = {
    "input_ids": "token ids",
    "messages": "chat",
    "conversation": "chat",
    "conversations": "ShareGPT",
    "instruction": "Alpaca",
}
_EXPECTED: dict[Use, str] = {
    "supervised": "messages; prompt and completion; question and answer; instruction and output; text; or input_ids",
    "labelled": "a label, beside messages; prompt and completion; question and answer; or input_ids",
    "preference": "chosen and rejected, usually with prompt",
    "prompt": "prompt, messages, question, instruction or input_ids",
}
_BOOLEANS = {"true": True, "false": False}


@dataclass(frozen=True)
class Recognised:
    """Holds a record whose format is known and whose values have been checked."""

    format: str
    contents: list[Content]  # one content, or the chosen and the rejected side of a pair
    weight: float
    fields: Fields  # all the record's keys, both as they were and in their normal spelling
    desirable: bool = True  # false for a reply that KTO's label marks as one to avoid
    unused: Sequence[str] = ()  # the record's keys that play no part in the above
    unused_inside: Sequence[str] = ()  # the unused keys of content parts, tool calls and other inner objects
    notices: Sequence[str] = ()  # each worded to follow "3 of 10 records"
    faults: Sequence[str] = ()  # why it would not be trained on as it is meant. A data set rejects it for any
    margin: float = 0.0  # by how much a reward model must prefer the chosen side


class Formats:
    """Recognises records in the formats that suit one use, such as supervised training or preference pairs.

    columns, ignore_keys: the values of --columns and --ignore-keys.
    reads_margin: whether the loss reads a pair's `margin`. If it does not, a pair that has one is rejected.
    is_passed_on: says whether the user's own code gets a key of a prompt's record. By default, it gets none.
    system: the value of --system.
    opens_envelopes: read what `envelopes.py` describes. See `RunRules.checks_more_data`.
    """

    def __init__(
        self,
        use: Use,
        columns: Mapping[str, str] | None = None,
        ignore_keys: Iterable[str] | None = None,
        reads_margin: bool = False,
        is_passed_on: Callable[[str], bool] | None = None,
        system: str | None = None,
        opens_envelopes: bool = True,
    ) -> None:
        self._system, self._opens_envelopes = system, opens_envelopes
        self.use, self._reads_margin, self._is_passed_on = use, reads_margin, is_passed_on
        self.ignored = IgnoredKeys(ignore_keys or ())
        self._columns = Columns(columns or {})
        # Formats whose keys the user has mapped come first, so that they win over others that the record also fits.
        self._formats = sorted(FORMATS[use], key=lambda keys: -len(self._columns.mapping.keys() & keys))
        self._is_format_mapped = any(keys[0] in self._columns.mapping for keys in self._formats)

    def known_columns(self, cells: Sequence[str]) -> int:
        """Return how many known keys a table with this header has, or 0 if they make up no format.

        The formats of every use count, so that a table of the wrong kind gets the clearer error of its first record.
        """
        present = self._columns.keys_in_header(cells)
        if any(columns <= set(map(normal_name, cells)) for columns in OWN_COLUMNS):
            return len(present) + 1
        has_format = present and any(present.issuperset(keys) for formats in FORMATS.values() for keys in formats)
        return len(present) if has_format or "environment" in present else 0  # an environment may make the prompt

    def without_ignored(self, record: Fields) -> Fields:
        """Return a record without the keys that --ignore-keys names. `recognise` drops them from its messages."""
        return {key: value for key, value in record.items() if not self.ignored.match(key)} if self.ignored else record

    def named(self, record: Fields) -> Fields:
        """Return a record with its keys under the names that the formats use."""
        return self._opened(record)[1]

    def _opened(self, record: Fields) -> tuple[Fields, Fields]:
        """Return a record without any envelope around its conversation: under its own keys, and as `named` does."""
        if not self._opens_envelopes:
            return record, self._columns.named(record)
        if not self._is_format_mapped:
            record = without_trace(record, self.use)
        named = self._columns.named(record)
        if not self._is_format_mapped and not self.fitting(named):
            record = from_swift(record, self.use)
            named = self._columns.named(record)
        return record, with_json_text_parsed(named, self._columns.mapping)

    def fitting(self, fields: Fields) -> list[tuple[str, ...]]:
        """List the keys of each format that a record from `named` fits, with the preferred format first."""
        present = {key for key, value in fields.items() if value is not None}
        return list(filter(present.issuperset, self._formats))

    def recognise(self, record: Fields, image_root: Path | None = None) -> Recognised:
        """Work out what a record holds for this use, and which of its keys are left unused.

        image_root: the folder in which the paths of its images start, or None if the model reads no images.
        """
        given, (record, named) = record, self._opened(record)
        keys = self._best_format(record, named)
        read_image = partial(Image.of, folder=image_root) if image_root else None
        fields = TrackedFields(self._columns.without_sources(named, keys), self.ignored, read_image=read_image)
        desirable = True
        if self.use == "preference":
            *prompt_keys, chosen, rejected = keys
            name = "preference pairs"
            contents = pair_of(fields, prompt_keys[0] if prompt_keys else None, (chosen, rejected))
        elif self.use == "prompt":
            name = "verl" if "reward_model" in named else _format_name(keys)
            contents = [_prompt(fields, keys[0])]
        elif self.use == "labelled":
            name = f"{_format_name(keys)}, with labels"
            contents = [_last_reply(_supervised(fields, *keys))]
            desirable = _label(fields)
        else:
            name = _format_name(keys)
            contents = [_supervised(fields, *keys)]
            if keys[0] not in ("text", "input_ids"):  # beside those, a label is a class
                desirable = _is_desirable(fields)

        if read_image:
            contents = with_listed_images(fields, contents, has_reply=self.use != "prompt")
        if any(map(_has_empty_question, contents)):
            fields.notices.append("have an empty question or user's message. If that is not meant, check the columns")
        if self._system:
            contents = [_with_system(fields, content, self._system) for content in contents]

        weight = weight_of(fields.take("weight"))
        fields.take("group_id")  # the data set numbers the groups
        margin = _margin_of(fields.take("margin")) if self._reads_margin else 0.0
        unused = self._not_ignored(self._columns.unused(record, named, fields.taken))
        inside = self._not_ignored(fields.unused_inside())

        is_mapped = any(key in self._columns.mapping for key in keys)
        has_label = any(key in fields.taken for key in VERDICT_KEYS)
        parsed = Parsed(self.use, name, contents, desirable, has_label, is_mapped)
        lost = lost_meanings(unused | inside, parsed)
        if self.use == "prompt":
            lost |= self._inputs_that_reach_nobody(fields, unused, parsed)
        faults = [*fields.faults, *_key_faults(lost, unused | inside, parsed)]
        if record is not given:  # a reward or an agent also gets the keys that the envelope had
            named = given | named
        return Recognised(
            name, contents, weight, named, desirable, [*unused], [*inside], fields.notices, faults, margin
        )

    def _inputs_that_reach_nobody(self, fields: TrackedFields, unused: Fields, parsed: Parsed) -> dict[str, str]:
        """Return the inputs that the prompt lacks. If the user's own code gets such an input, only add a notice."""
        lost = {}
        for key, cause in unseen_inputs(unused, parsed).items():
            if self._is_passed_on and self._is_passed_on(key.partition(".")[0]):
                fields.notices.append(
                    f"have the key {key[:80]}, which is no part of the prompt. Only a reward function or an "
                    "environment of your own can read it"
                )
            else:
                lost[key] = cause
        return lost

    def _not_ignored(self, unused: Fields) -> Fields:
        """Drop the unused keys that --ignore-keys names, either by their whole path or by its last part."""
        return {path: value for path, value in unused.items() if not self.ignored.match(path, path.rpartition(".")[2])}

    def _best_format(self, record: Fields, named: Fields) -> tuple[str, ...]:
        fitting = self.fitting(named)
        if not fitting:
            names = ", ".join(f"{key} (null)" if value is None else key for key, value in record.items())
            raise InputError(
                f"a record with the keys {names[:400] or '(none)'} is in no known format. It needs "
                f"{_EXPECTED[self.use]}. Name its own keys with --columns KEY=COLUMN"
            )
        # In a table, the columns of the other rows' formats are there too, but empty. All pairs have the two replies.
        for keys in fitting:
            is_pair_with_prompt = len(keys) == 3
            telling_keys = keys[:1] if is_pair_with_prompt else keys
            if any(named[key] != "" for key in telling_keys):
                is_mapped = keys[-1] in self._columns.mapping
                return keys if is_pair_with_prompt or is_mapped else _with_filled_reply(keys, fitting, named)
        return fitting[0]


def _has_empty_question(content: Content) -> bool:
    messages = content.messages if isinstance(content, Chat) else ()
    return any(message["role"] == "user" and not message["content"].strip() for message in messages)


def _with_system(fields: TrackedFields, content: Content, system: str) -> Content:
    if not isinstance(content, Chat):
        raise InputError(
            "--system needs a chat, but this record is plain text or token ids. If it has a prompt that is a user's "
            "question, add --columns question=prompt"
        )
    chat = with_system(content, system)
    if chat is content:
        fields.notices.append("have a system message of their own, and so do not get that of --system")
    return chat


def _key_faults(lost: dict[str, str], unused: Fields, parsed: Parsed) -> list[str]:
    """Return at most one fault. It explains the first key whose meaning would be lost, and its fix names them all."""
    if parsed.use == "preference" and isinstance(parsed.contents[0], Text) and not parsed.contents[0].prompt:
        cause = "may hold the prompt, which this pair lacks. If so, name it with --columns question=COLUMN"
        lost = {key: cause for key, value in unused.items() if _may_be_a_prompt(key, value)} | lost
    if not lost:
        return []
    key, cause = next(iter(lost.items()))
    return [f"the key {key[:80]} {cause}. {how_to_ignore(*lost)}"]


def _may_be_a_prompt(key: str, value: Any) -> bool:
    return isinstance(value, (str, list, dict)) and not re.fullmatch(r"(.*_)?(id|source)", normal_name(key))


def _with_filled_reply(keys: tuple[str, ...], fitting: list[tuple[str, ...]], named: Fields) -> tuple[str, ...]:
    """Prefer a format with the same prompt key and a reply that is not empty: `answer` over an empty `solution`."""
    return next((other for other in fitting if other[0] == keys[0] and named[other[-1]] != ""), keys)


def _format_name(keys: tuple[str, ...]) -> str:
    return _FORMAT_NAMES.get(keys[0]) or " and ".join(keys)


def _supervised(fields: TrackedFields, first_key: str, reply_key: str | None = None) -> Content:
    content = content_of(fields, first_key)
    if reply_key:
        return with_reply(fields, content, reply_key)
    replies = [turn for turn in content.messages if turn["role"] == "assistant"] if isinstance(content, Chat) else []
    if any(is_blank(reply) and reply.get("weight", 1) for reply in replies):
        fields.notices.append(
            "have an empty assistant turn, which teaches the model to stop at once. If that is not meant, remove it, "
            "or give it the weight 0"
        )
    return content


def _prompt(fields: TrackedFields, key: str) -> Content:
    """Return a record's prompt. A chat's last assistant turn is its reference answer, which the model must not see."""
    prompt, answer = split_off_answer(content_of(fields, key))
    if answer and key == "prompt":
        fields.faults.append(
            "the prompt ends in a tool call or in reasoning, which the model cannot continue. End it in a tool's "
            "result or in the opening text of the reply. If that turn is a reference answer, add --columns "
            "messages=prompt"
        )
    marks = [mark for mark in ("labels", *MASK_KEYS) if is_filled(fields.peek(mark))]
    if key == "input_ids" and marks:
        fields.faults.append(
            f"the key {marks[0]} marks a reply inside input_ids, all of which would be the prompt. Give the ids of the "
            f"prompt alone. {how_to_ignore(*marks)}"
        )
    return prompt


def _last_reply(content: Content) -> Content:
    """Score only the last reply of a chat, which is what a label judges. Earlier replies are part of its prompt."""
    if not isinstance(content, Chat) or content.start:
        return content
    require(content.messages[-1]["role"] == "assistant", "the chat must end in the assistant's reply that is labelled")
    return content._replace(start=len(content.messages) - 1)


def _label(fields: TrackedFields) -> bool:
    """Return the verdict of a KTO record. Such a record must have one, so here 1 and 0 are verdicts too."""
    verdict = next((fields.take(key) for key in VERDICT_KEYS if fields.peek(key) not in (None, "")), None)
    require(verdict is not None, "the record needs a label: true for a desirable reply, false for one to avoid")
    known = _BOOLEANS | {"1": True, "0": False, "1.0": True, "0.0": False}
    text = str(verdict).strip().lower()
    require(text in known, f"label must be true or false, or 1 or 0, not {str(verdict)[:40]}")
    return known[text]


def _is_desirable(fields: TrackedFields) -> bool:
    """Return False if a label rejects the reply. Only true and false count: 0 or 1 may be a class, and stays unused."""
    for key in VERDICT_KEYS:
        verdict = fields.peek(key)
        if isinstance(verdict, str):  # from a table
            verdict = _BOOLEANS.get(verdict.strip().lower())
        if isinstance(verdict, bool):
            fields.take(key)
            if not verdict:
                fields.notices.append(
                    f"have {key} false, which marks a reply to avoid, so they are not scored. "
                    f"If it means something else, add --ignore-keys {key}"
                )
                return False
    return True


def weight_of(given: Any) -> float:
    """Parse and check the value of a record's key `weight`, which defaults to 1."""
    weight = _number("weight", given, default=1.0)
    if not 0 <= weight < 1e300:
        raise InputError(f"weight must be a number, 0 or more, not {str(given)[:40]}. {how_to_ignore('weight')}")
    return weight


def _margin_of(given: Any) -> float:
    margin = _number("margin", given, default=0.0)
    if not math.isfinite(margin):
        raise InputError(f"margin must be a number, not {str(given)[:40]}. {how_to_ignore('margin')}")
    return margin


def _number(key: str, given: Any, default: float) -> float:
    """Return a float from a number or from a table's cell, and NaN for anything else."""
    if given in (None, ""):
        return default
    if isinstance(given, str):
        ambiguous = re.fullmatch(r"\s*-?[1-9]\d{0,2},\d{3}\s*", given)
        require(not ambiguous, f"the comma in the {key} {given!r} may mark decimals or thousands. Use a point, or none")
    if type(given) in (str, int, float):
        with suppress(ValueError, OverflowError):
            return float(given.replace(",", ".") if isinstance(given, str) else given)
    return math.nan

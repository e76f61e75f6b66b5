"""Decide whether leaving a key's value unused changes what a record teaches.

A value that asks only for what happens anyway, such as a system prompt that the text already holds, loses nothing.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from isograd.core.errors import InputError
from isograd.data.records.contents import Chat, Content, Text
from isograd.data.records.keys import MESSAGE_KEYS, Use
from isograd.data.spelling import parse_structure
from isograd.sequences.example import Example

YES = ("true", "1", "1.0", "yes", "good", "correct", "desirable", "chosen", "accepted", "pass", "passed", "success")
_BAD = ("bad", "poor", "incorrect", "wrong", "invalid", "undesirable", "rejected", "fail", "failed", "failure", "error")
_NO = ("false", "no", "tie", *_BAD)
OFF = ("false", "no", "0", "0.0", "off", "none")
_SETTINGS = (*OFF, "true", "yes", "1", "on", "auto", "low", "medium", "high", "enabled", "disabled")
_MEDIA_FILE = re.compile(
    r"data:(image|audio|video)/|[^\n]{1,500}\.(jpe?g|png|gif|webp|bmp|tiff?|wav|mp3|flac|ogg|m4a|mp4|webm|avi|mov|mkv)$",
    re.IGNORECASE,
)
_LONGEST_HASH = 64  # in bytes


@dataclass(frozen=True)
class Parsed:
    """Holds what was made of a record, for the checks to compare an unused value with.

    desirable: false if a label marks the reply as one to avoid. has_label: whether the record has such a label.
    is_mapped: whether --columns named the keys of its format, so that the user has chosen them over any others.
    """

    use: Use
    format: str
    contents: Sequence[Content]
    desirable: bool
    has_label: bool
    is_mapped: bool

    @property
    def is_token_ids(self) -> bool:
        """Return whether the record came tokenised. Any text beside the ids is then most likely their source."""
        return isinstance(self.contents[0], Example)

    @property
    def has_one_reply(self) -> bool:
        """Return whether the record is a prompt and a reply, which a label judges. Elsewhere a label is a class."""
        return self.use != "preference" and self.format != "text" and not self.is_token_ids

    def lacks(self, value: Any) -> bool:
        """Return whether a value holds a text or a number that the model neither reads nor learns."""
        return self._whole.lacks(value)

    def prompt_lacks(self, value: Any) -> bool:
        """Return whether a value holds a text or a number that the model does not read before it replies."""
        return self._prompt.lacks(value)

    @cached_property
    def _whole(self) -> "_Texts":
        return _Texts([content.messages if isinstance(content, Chat) else content for content in self.contents])

    @cached_property
    def _prompt(self) -> "_Texts":
        return self._whole if self.format == "text" else _Texts(list(map(_without_reply, self.contents)))


class _Texts:
    """Holds the texts and numbers of a value, and searches them without regard to case and punctuation."""

    def __init__(self, value: Any) -> None:
        self._text = " ".join(_texts_in(value))

    def lacks(self, value: Any) -> bool:
        if isinstance(value, str) and value.startswith(("[", "{")) and value not in self._text:
            value = parse_cell(value)
        return not all(map(self._has, _texts_in(value)))

    def _has(self, text: str) -> bool:
        words = _words(text)
        return words in self._all_words if words.strip() else text.strip() in self._text

    @cached_property
    def _all_words(self) -> str:
        return _words(self._text)


def always(value: Any, parsed: Parsed) -> bool:
    """Count any value as lost."""
    return True


def is_unseen(value: Any, parsed: Parsed) -> bool:
    """Check whether the prompt lacks the value."""
    return parsed.prompt_lacks(value)


def is_unseen_beside_text(value: Any, parsed: Parsed) -> bool:
    """Check whether the prompt lacks the value, unless the record is token ids and so cannot be searched."""
    return not parsed.is_token_ids and parsed.prompt_lacks(value)


def is_unlearnt(value: Any, parsed: Parsed) -> bool:
    """Check whether the record lacks the value. A number or a setting such as "high" is not text to learn."""
    is_setting = isinstance(value, (int, float)) or as_word(value) in _SETTINGS
    return not (is_setting or parsed.is_token_ids) and parsed.lacks(value)


def is_unlearnt_rationale(value: Any, parsed: Parsed) -> bool:
    """Check whether the reply lacks a rationale. Beside a label, a rationale is the judge's and is not to be learnt."""
    return parsed.has_one_reply and not parsed.has_label and is_unlearnt(value, parsed)


def is_other_prompt(value: Any, parsed: Parsed) -> bool:
    """Check whether the value is a second prompt that the user has not passed over with --columns."""
    return not parsed.is_mapped and is_unseen_beside_text(value, parsed)


def is_only_reply(value: Any, parsed: Parsed) -> bool:
    """Check whether the value is the missing reply to a plain text, or to a chat that ends unanswered."""
    content = parsed.contents[0]
    ends_unanswered = isinstance(content, Chat) and content.messages[-1]["role"] != "assistant"
    return (ends_unanswered or parsed.format == "text") and not parsed.is_mapped and parsed.lacks(value)


def says_no(value: Any, parsed: Parsed) -> bool:
    """Check whether the value is a negative verdict on a record that would be learnt."""
    return parsed.desirable and as_word(value) in (*_NO, "0", "0.0", "-1")


def says_no_to_reply(value: Any, parsed: Parsed) -> bool:
    """Check for a negative verdict, but only in a record of a prompt and a reply."""
    return parsed.has_one_reply and says_no(value, parsed)


def says_bad(value: Any, parsed: Parsed) -> bool:
    """Check whether the value is a word such as "failed", for a reply that would be learnt."""
    return parsed.desirable and parsed.has_one_reply and as_word(value) in _BAD


def confirms_flaw(value: Any, parsed: Parsed) -> bool:
    """Check whether a key such as is_wrong is true, for a reply that would be learnt."""
    return parsed.desirable and parsed.has_one_reply and as_word(value) in YES


def is_unknown_label(value: Any, parsed: Parsed) -> bool:
    """Check whether a reply's label is anything but approval, or another record's label is a clear rejection."""
    if parsed.has_one_reply:
        return parsed.desirable and as_word(value) not in YES
    return parsed.desirable and as_word(value) in _NO


def is_no_gain(value: Any, parsed: Parsed) -> bool:
    """Check whether a score is 0 or less, or a word such as "bad". A number has no fixed scale, so a label wins."""
    number = parse_cell(value)
    is_low = isinstance(number, (int, float)) and number <= 0
    return (is_low and parsed.has_one_reply and not parsed.has_label) or says_bad(value, parsed)


def is_other_positions(value: Any, parsed: Parsed) -> bool:
    """Check whether position ids are anything but 0, 1, 2 and so on."""
    return as_list(value) != list(range(len(as_list(value))))


def is_several_ids(value: Any, parsed: Parsed) -> bool:
    """Check whether the value assigns a record's tokens to more than one sequence."""
    return parsed.is_token_ids and len(set(map(str, as_list(value)))) > 1


def is_prompt_end(value: Any, parsed: Parsed) -> bool:
    """Check whether every token id is scored, so that a key which marks where the reply starts has no effect."""
    content = parsed.contents[0]
    return isinstance(content, Example) and len(content.targets) == len(content.input_ids) - 1


def is_media(value: Any) -> bool:
    """Return whether a value is an image, a video or a sound: a file's name, its bytes, or what `datasets` decodes."""
    if isinstance(value, str):
        return bool(_MEDIA_FILE.match(value))
    if isinstance(value, bytes):
        return len(value) > _LONGEST_HASH
    if isinstance(value, list):
        return bool(value) and is_media(value[0])
    if isinstance(value, dict):
        return "sampling_rate" in value or any(map(is_media, value.values()))
    return type(value).__module__.startswith(("PIL.", "torchcodec."))


def _without_reply(content: Content) -> list[Any]:
    """Return all but the assistant's words after the last question. Extra keys stay: the template answers for them."""
    if not isinstance(content, Chat):
        return [content.prompt] if isinstance(content, Text) else []
    questions = [index for index, message in enumerate(content.messages) if message["role"] == "user"]
    start = content.start or max(questions, default=0)
    later = [
        {key: value for key, value in message.items() if message["role"] != "assistant" or key not in MESSAGE_KEYS}
        for message in content.messages[start:]
    ]
    return [content.messages[:start], later, content.prefill, content.tools, dict(content.template_options)]


def _texts_in(value: Any) -> Iterator[str]:
    """Yield the texts and numbers in a value, as text. Skip the role and the weight of a message."""
    if isinstance(value, dict):
        value = [item for key, item in value.items() if not ("role" in value and key in ("role", "weight"))]
    if isinstance(value, str):
        yield value
    elif type(value) in (int, float):
        yield str(value).removesuffix(".0")
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from _texts_in(item)


def _words(text: str) -> str:
    return "".join(f" {word}" for word in re.findall(r"\w+", text.casefold())) + " "


def as_word(value: Any) -> str:
    """Return a value as text in lower case, to compare with words such as "yes"."""
    return str(value).strip().lower()


def parse_cell(value: Any) -> Any:
    """Parse a number or a list that a table's cell holds as text. Return any other value unchanged."""
    with suppress(InputError):
        return parse_structure(value) if isinstance(value, str) else value
    return value


def as_list(value: Any) -> list[Any]:
    """Return the items of a list, which may be written as text, or else a list of the value alone."""
    value = parse_cell(value)
    return value if isinstance(value, list) else [value]

"""The keys that carry part of a record's meaning, so that a record which leaves one unused must be refused.

No list of keys is complete. These are the names and values that public data sets and other trainers use. A key whose
value asks for nothing but what happens anyway, such as a system prompt that the text already holds, loses nothing.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from isograd.core.errors import InputError
from isograd.data.contents import Chat, Content
from isograd.data.keys import MESSAGE_KEYS, Use
from isograd.data.spelling import normal_name, parse_structure
from isograd.data.tracking import is_filled
from isograd.models.example import UNSCORED, Example

_YES = ("true", "1", "1.0", "yes", "good", "correct", "desirable", "chosen", "accepted", "pass", "passed", "success")
_NO = ("false", "no", "bad", "incorrect", "wrong", "undesirable", "rejected", "fail", "failed", "failure", "tie")
_MEDIA_FILE = re.compile(
    r"data:(image|audio|video)/|[^\n]{1,500}\.(jpe?g|png|gif|webp|bmp|tiff?|wav|mp3|flac|ogg|m4a|mp4|webm|avi|mov|mkv)$",
    re.IGNORECASE,
)
_LONGEST_HASH = 64  # in bytes


@dataclass(frozen=True)
class Reading:
    """What has been made of a record.

    format: its name. desirable: false if its label marks the reply as one to avoid.
    is_mapped: --columns has named the keys of its format, so the user has chosen them over any others.
    """

    use: Use
    format: str
    contents: Sequence[Content]
    desirable: bool
    is_mapped: bool

    @property
    def is_token_ids(self) -> bool:
        """Whether it came tokenised. Any text beside the ids is then most likely what they were made from."""
        return isinstance(self.contents[0], Example)

    @property
    def has_one_reply(self) -> bool:
        """Whether it is a prompt and a reply, which a label would judge. In any other record, a label is a class."""
        return self.use != "preference" and self.format != "text" and not self.is_token_ids

    def lacks(self, value: Any) -> bool:
        """Whether the value has a text that the model does not get anyway, whatever its case and punctuation."""
        return any(text not in self._texts and _words(text) not in self._all_words for text in _texts_in(value))

    @cached_property
    def _texts(self) -> list[str]:
        return list(_texts_in(self.contents))

    @cached_property
    def _all_words(self) -> str:
        return _words(" ".join(self._texts))


class _Kind(NamedTuple):
    """Keys that mean one kind of thing.

    names: a pattern for them, in lower case and without underscores.
    is_lost: whether this value, left unused, changes what the record teaches.
    cause: completes "the key NAME", and ends in a fix.
    """

    names: str
    is_lost: Callable[[Any, Reading], bool]
    cause: str


def _always(value: Any, reading: Reading) -> bool:
    return True


def _is_unseen(value: Any, reading: Reading) -> bool:
    return reading.lacks(value)


def _is_unseen_beside_text(value: Any, reading: Reading) -> bool:
    return not reading.is_token_ids and reading.lacks(value)


def _is_other_prompt(value: Any, reading: Reading) -> bool:
    return not reading.is_mapped and _is_unseen_beside_text(value, reading)


def _is_only_reply(value: Any, reading: Reading) -> bool:
    content = reading.contents[0]
    ends_unanswered = isinstance(content, Chat) and content.messages[-1]["role"] != "assistant"
    return (ends_unanswered or reading.format == "text") and _is_other_prompt(value, reading)


def _says_no(value: Any, reading: Reading) -> bool:
    return reading.desirable and _word(value) in (*_NO, "0", "0.0", "-1")


def _is_unknown_label(value: Any, reading: Reading) -> bool:
    return reading.desirable and (_word(value) not in _YES if reading.has_one_reply else _word(value) in _NO)


def _is_no_gain(value: Any, reading: Reading) -> bool:
    number = _parsed(value)
    return reading.desirable and reading.has_one_reply and isinstance(number, (int, float)) and number <= 0


def _is_other_positions(value: Any, reading: Reading) -> bool:
    return _items(value) != list(range(len(_items(value))))


def _is_several_ids(value: Any, reading: Reading) -> bool:
    return reading.is_token_ids and len(set(map(str, _items(value)))) > 1


def _is_prompt_end(value: Any, reading: Reading) -> bool:
    content = reading.contents[0]
    return isinstance(content, Example) and len(content.targets) == len(content.input_ids) - 1


_MEDIA = "holds an image, a video or a sound, and only text is supported. Remove such records"
_PACKED = "marks packed sequences, but in a record each token sees all before it. Give each sequence a record"
_SCORING = (
    "marks what to train on, in a way that is not followed here. Give input_ids with labels or a completion_mask, or "
    "give a message or a record the weight 0"
)
_VERDICT = "judges the reply, which would be learnt all the same. Give replies to avoid the label false, or remove them"

# What the model was meant to read. In RL, any other key is left to the reward functions.
_INPUT_KINDS = (
    _Kind(
        r"(?!has|num|docker|container).*(image|img|picture|photo|screenshot|video|audio|speech|waveform)s?\d*"
        r"(url|uri|path|filepath|file|filename|bytes|data|base64|b64|array|input|value|feature|gridthw)?s?"
        r"|pixelvalues.*|inputfeatures|inputvalues",
        lambda value, reading: not isinstance(value, (int, float)),
        _MEDIA,
    ),
    _Kind(
        r"system|(system|sys|developer)(prompt|message|msg|instruction|content)s?|preamble",
        _is_unseen,
        "holds a system prompt that the model would not see. Give messages that have none of their own, or make a "
        "text prompt a user's turn with --columns question=prompt. Another key is named with --columns system=KEY",
    ),
    _Kind(
        r"(available)?(tools|functions)|(tool|function)(definitions|declarations|schemas)",
        _is_unseen,
        "holds tools that the model would not see. Give them under tools alone, beside messages or a question",
    ),
    _Kind(
        r"(chat|conversation|dialog|dialogue|message)?history",
        _is_unseen,
        "holds earlier turns that the model would not see. Put them in messages, or use --columns question=prompt",
    ),
    _Kind(
        r"(retrieved)?(documents|docs|passages)|attachments",
        _is_unseen,
        "holds text that the model would not see. Put it in a message",
    ),
    _Kind(
        r"(chat)?template(kwargs|args|options)|chattemplate|enablethinking|reasoningeffort",
        _always,
        "is meant for a chat template, and would reach none. Give options under chat_template_kwargs, beside messages",
    ),
    _Kind(r"positionids", _is_other_positions, _PACKED),
    _Kind(r"(packed)?seq(uence)?(lens|lengths)", lambda value, reading: len(_items(value)) > 1, _PACKED),
    _Kind(r"cuseq(lens|lengths).*", lambda value, reading: len(_items(value)) > 2, _PACKED),
    _Kind(r"(segment|seq|sequence|doc|document)ids|seqidx", _is_several_ids, _PACKED),
)
_UNSEEN = "holds text that the model would not see. Put it in the prompt, or name it with --columns KEY=COLUMN"
_UNLEARNT = "holds text that the model would not learn. Put it in the assistant's message"
# What the model was meant to read or to learn, where the record holds the reply.
_REPLY_KINDS = (
    _Kind(r"contexts?|ctxs|document|passage|choices|options", _is_unseen_beside_text, _UNSEEN),
    _Kind(r"prompt|instructions?|question|problem|query|input", _is_other_prompt, _UNSEEN),
    _Kind(r"completion|response|reply|output|answer|solution", _is_only_reply, _UNLEARNT),
    _Kind(r"reasoning(content)?|thinking|toolcalls|functioncall", _is_unseen_beside_text, _UNLEARNT),
    _Kind(r"(?!attention|specialtokens).*masks?|masked|trainon.+|rolestotrain|lossspans?", _always, _SCORING),
    _Kind(r".*train(ing)?details?", _always, _SCORING),
    _Kind(r"labels", lambda value, reading: reading.has_one_reply or UNSCORED in _items(value), _SCORING),
    _Kind(r"segments", lambda value, reading: any("label" in str(item) for item in _items(value)), _SCORING),
    _Kind(r"(target|label|output|response|completion|decoderinput)ids", _is_prompt_end, _SCORING),
    _Kind(r"(prompt|prefix|source)(len|length|ids)|(response|completion|answer)start.*", _is_prompt_end, _SCORING),
    _Kind(r"(do|should|is|usefor)?(train|training|trainable|learn)|(compute|calculate)?loss", _says_no, _SCORING),
    _Kind(r"(skip|ignore|exclude)(d|loss|training|fromloss)?", lambda value, reading: _word(value) in _YES, _SCORING),
    _Kind(
        r"weights|(loss|sample|example|token|importance|chosen|rejected)(weight|scale)s?",
        lambda value, reading: any(item != 1 for item in _items(value)),
        "holds a weight that would not be applied. If it is one number for the record, use --columns weight=KEY",
    ),
    _Kind(r"label|ktotag", _is_unknown_label, _VERDICT),
    _Kind(
        r"(is)?(correct|good|desirable|preferred|chosen|accepted|passed|success|successful|resolved)"
        r"|correctness|verdict|feedback|thumbsup",
        _says_no,
        _VERDICT,
    ),
    _Kind(r"reward|score|rating|advantage", _is_no_gain, _VERDICT),
    _Kind(
        r"margin",
        lambda value, reading: reading.use == "preference" and _parsed(value) != 0,
        "asks for a margin between the two sides, which this loss does not read. The loss of isograd reward does",
    ),
    _Kind(
        r"ref(erence)?(chosen|rejected|kl)?(logps|logprobs)",
        _always,
        "holds a reference model's outputs, but a run computes its own. Name that model with --reference",
    ),
)


def lost_meanings(unused: Mapping[str, Any], reading: Reading) -> dict[str, str]:
    """Those of a record's unused keys, and of its messages' further keys, that carry meaning, each with a cause."""
    lost = {}
    for key, value in [*unused.items(), *_further_message_keys(reading)]:
        kind = _kind_of(key, reading.use == "prompt")
        if kind and kind.is_lost(value, reading):
            lost[key] = kind.cause
        elif reading.use != "prompt" and _is_media(value):
            lost[key] = _MEDIA
    return lost


def is_for_the_model(key: str) -> bool:
    """Whether a key of a message holds something to read or to write, so that the chat template must render it."""
    own = r"refusal|recipient|channel|speaker|(tool|function)(calls|plan|responses?|results?|outputs?)"
    kind = _kind_of(key, in_rl=False)
    shown = kind is not None and kind.is_lost in (_is_unseen, _is_unseen_beside_text)
    return shown or bool(re.fullmatch(own, key.replace("_", "")))


@lru_cache(maxsize=1024)
def _kind_of(key: str, in_rl: bool) -> _Kind | None:
    name = normal_name(key.rpartition(".")[2]).replace("_", "")
    kinds = _INPUT_KINDS if in_rl else _INPUT_KINDS + _REPLY_KINDS
    return next((kind for kind in kinds if re.fullmatch(kind.names, name)), None)


def _further_message_keys(reading: Reading) -> Iterator[tuple[str, Any]]:
    """These go to the chat template, which can show a text, but cannot show an image or change what is scored."""
    for content in reading.contents:
        for message in content.messages if isinstance(content, Chat) else ():
            yield from ((key, value) for key, value in message.items() if key not in MESSAGE_KEYS and is_filled(value))


def _is_media(value: Any) -> bool:
    """Under any key: a file's name, its bytes, or what `datasets` makes of an image or a sound."""
    if isinstance(value, str):
        return bool(_MEDIA_FILE.match(value))
    if isinstance(value, bytes):
        return len(value) > _LONGEST_HASH
    if isinstance(value, list):
        return bool(value) and _is_media(value[0])
    if isinstance(value, dict):
        return "sampling_rate" in value or any(map(_is_media, value.values()))
    return type(value).__module__.startswith(("PIL.", "torchcodec."))


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, (dict, list, tuple)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(item)


def _words(text: str) -> str:
    return "".join(f" {word}" for word in re.findall(r"\w+", text.casefold())) + " "


def _word(value: Any) -> str:
    return str(value).strip().lower()


def _parsed(value: Any) -> Any:
    """A table's cell holds a number or a list as text."""
    with suppress(InputError):
        return parse_structure(value) if isinstance(value, str) else value
    return value


def _items(value: Any) -> list[Any]:
    value = _parsed(value)
    return value if isinstance(value, list) else [value]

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
from isograd.data.records.contents import Chat, Content, Text
from isograd.data.records.keys import ANSWER_KEYS, MESSAGE_KEYS, Use
from isograd.data.records.messages import Message
from isograd.data.records.tracking import is_filled
from isograd.data.spelling import normal_name, parse_structure
from isograd.sequences.example import UNSCORED, Example
from isograd.templates.template import reasoning_of

_YES = ("true", "1", "1.0", "yes", "good", "correct", "desirable", "chosen", "accepted", "pass", "passed", "success")
_BAD = ("bad", "poor", "incorrect", "wrong", "invalid", "undesirable", "rejected", "fail", "failed", "failure", "error")
_NO = ("false", "no", "tie", *_BAD)
_OFF = ("false", "no", "0", "0.0", "off", "none")
_SETTINGS = (*_OFF, "true", "yes", "1", "on", "auto", "low", "medium", "high", "enabled", "disabled")
# Keys that count, flag or decorate, whatever else their names hold.
_INCIDENTAL = re.compile(r"(n|num|max|min|has|contains|requires|needs|uses)_.*|.*(avatar|profile_(image|pic|photo)).*")
# Beside a text, these say where it was found. A page's address may well end like the name of a picture.
_ORIGIN = re.compile(r".*(url|uri|link|title|source|repo_name)|id")
_MEDIA_FILE = re.compile(
    r"data:(image|audio|video)/|[^\n]{1,500}\.(jpe?g|png|gif|webp|bmp|tiff?|wav|mp3|flac|ogg|m4a|mp4|webm|avi|mov|mkv)$",
    re.IGNORECASE,
)
_LONGEST_HASH = 64  # in bytes


@dataclass(frozen=True)
class Reading:
    """What has been made of a record.

    format: its name. desirable: false if its label marks the reply as one to avoid. has_label: it has such a label.
    is_mapped: --columns has named the keys of its format, so the user has chosen them over any others.
    """

    use: Use
    format: str
    contents: Sequence[Content]
    desirable: bool
    has_label: bool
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
        """Whether the value has a text or a number that the model neither reads nor learns."""
        return self._whole.lacks(value)

    def prompt_lacks(self, value: Any) -> bool:
        """Whether it has one that the model does not read before it replies."""
        return self._prompt.lacks(value)

    @cached_property
    def _whole(self) -> "_Texts":
        return _Texts([content.messages if isinstance(content, Chat) else content for content in self.contents])

    @cached_property
    def _prompt(self) -> "_Texts":
        return self._whole if self.format == "text" else _Texts(list(map(_without_reply, self.contents)))


class _Texts:
    """The texts and numbers in a value, among which others are looked for, whatever their case and punctuation."""

    def __init__(self, value: Any) -> None:
        self._text = " ".join(_texts_in(value))

    def lacks(self, value: Any) -> bool:
        is_structure_in_a_cell = isinstance(value, str) and value.startswith(("[", "{")) and value not in self._text
        return not all(map(self._has, _texts_in(_parsed(value) if is_structure_in_a_cell else value)))

    def _has(self, text: str) -> bool:
        words = _words(text)
        return words in self._all_words if words.strip() else text.strip() in self._text

    @cached_property
    def _all_words(self) -> str:
        return _words(self._text)


class _Kind(NamedTuple):
    """Keys that mean one kind of thing.

    names: a pattern for them, in lower case, which must fit either with or without their underscores.
    is_lost: whether this value, left unused, changes what the record teaches.
    cause: completes "the key NAME", and ends in a fix.
    """

    names: str
    is_lost: Callable[[Any, Reading], bool]
    cause: str


def _always(value: Any, reading: Reading) -> bool:
    return True


def _is_unseen(value: Any, reading: Reading) -> bool:
    return reading.prompt_lacks(value)


def _is_unseen_beside_text(value: Any, reading: Reading) -> bool:
    return not reading.is_token_ids and reading.prompt_lacks(value)


def _is_unlearnt(value: Any, reading: Reading) -> bool:
    is_setting = isinstance(value, (int, float)) or _word(value) in _SETTINGS
    return not (is_setting or reading.is_token_ids) and reading.lacks(value)


def _is_unlearnt_rationale(value: Any, reading: Reading) -> bool:
    """Beside a verdict, a rationale is the judge's."""
    return reading.has_one_reply and not reading.has_label and _is_unlearnt(value, reading)


def _is_other_prompt(value: Any, reading: Reading) -> bool:
    return not reading.is_mapped and _is_unseen_beside_text(value, reading)


def _is_only_reply(value: Any, reading: Reading) -> bool:
    content = reading.contents[0]
    ends_unanswered = isinstance(content, Chat) and content.messages[-1]["role"] != "assistant"
    return (ends_unanswered or reading.format == "text") and not reading.is_mapped and reading.lacks(value)


def _says_no(value: Any, reading: Reading) -> bool:
    return reading.desirable and _word(value) in (*_NO, "0", "0.0", "-1")


def _says_no_to_reply(value: Any, reading: Reading) -> bool:
    return reading.has_one_reply and _says_no(value, reading)


def _says_bad(value: Any, reading: Reading) -> bool:
    return reading.desirable and reading.has_one_reply and _word(value) in _BAD


def _confirms_flaw(value: Any, reading: Reading) -> bool:
    return reading.desirable and reading.has_one_reply and _word(value) in _YES


def _is_unknown_label(value: Any, reading: Reading) -> bool:
    return reading.desirable and (_word(value) not in _YES if reading.has_one_reply else _word(value) in _NO)


def _is_no_gain(value: Any, reading: Reading) -> bool:
    """A score has no fixed scale, so a label wins over it."""
    number = _parsed(value)
    is_low = isinstance(number, (int, float)) and number <= 0
    return (is_low and reading.has_one_reply and not reading.has_label) or _says_bad(value, reading)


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

# What only the model could read.
_INPUT_KINDS = (
    _Kind(
        r"(?!has|num|docker|container|hate|.*of_?speech).*(image|img|picture|photo|screenshot|video|audio|speech|waveform)s?\d*"
        r"(url|uri|path|filepath|file|filename|bytes|data|base64|b64|array|input|value|feature|gridthw)?s?"
        r"|pixelvalues.*|inputfeatures|inputvalues",
        lambda value, reading: not isinstance(value, (int, float)) and _word(value) not in _OFF,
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
# What the model was meant to read, unless in RL it is meant for the user's own reward or environment.
_CONTEXT_KINDS = (
    _Kind(
        r"(.*_)?(context|ctx|document|passage|article|paragraph|story|schema)s?(_text)?|(.*_)?choices|(answer)?options"
        r"|(option|choice)([a-j]|\d+)|op[a-d]|evidence|table",
        _is_unseen_beside_text,
        _UNSEEN,
    ),
    _Kind(r"prompt|instructions?|question|problem|query|inputs?", _is_other_prompt, _UNSEEN),
)
_PROMPT_PART = r"(prompt|system|systemprompt|instruction|question|query|input|context|history|tools)"
# What the model was meant to learn, and how, where the record holds the reply.
_REPLY_KINDS = (
    _Kind(
        rf"(chosen|rejected){_PROMPT_PART}|{_PROMPT_PART}(chosen|rejected)",
        _is_unseen_beside_text,
        "holds a prompt for one side, which the model would not see. Give both sides the same prompt, under prompt",
    ),
    _Kind(r"completion|response|reply|output|answer|solution", _is_only_reply, _UNLEARNT),
    _Kind(
        r"(?!judge|grade|rating|score|eval|annotat|critic|verif)(.*(reasoning|thinking)|(.*_)?(cot|thoughts?|think))"
        r"(_?(content|text|trace|step|chain|process|detail|block|trajectory|trajectorie)s?)?",
        _is_unlearnt,
        _UNLEARNT,
    ),
    _Kind(r"rationales?", _is_unlearnt_rationale, _UNLEARNT),
    _Kind(r"(tool|function)calls?", _is_unlearnt, _UNLEARNT),
    _Kind(r"masked|trainon(inputs?|prompts?)", lambda value, reading: _word(value) not in _OFF, _SCORING),
    _Kind(r"(?!attention|special_?tokens).*masks?|trainon.+|rolestotrain|lossspans?", _always, _SCORING),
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
    _Kind(r"(.*_is_|is)?(valid|verified|correct|solved|approved)|passedtests|testspassed", _says_no_to_reply, _VERDICT),
    _Kind(r"is(bad|wrong|rejected)|(is)?(incorrect|invalid|failed)|thumbsdown", _confirms_flaw, _VERDICT),
    _Kind(r"status|outcome|result|quality|grade|judge?ment", _says_bad, _VERDICT),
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
        kind = _kind_of(key)
        applies = reading.use != "prompt" or kind in _INPUT_KINDS
        if kind and applies and kind.is_lost(value, reading):
            lost[key] = kind.cause
        elif reading.use != "prompt" and _holds_media(key, value, reading):
            lost[key] = _MEDIA
    return lost


def unseen_inputs(unused: Mapping[str, Any], reading: Reading) -> dict[str, str]:
    """Those of a prompt's unused keys that hold an input, which either the model or the user's own code must read."""
    unseen = {}
    for key, value in unused.items():
        kind = _kind_of(key)
        is_answer = _name(key) in (*ANSWER_KEYS, "completion", "ground_truth", "reward_model")
        if kind in _CONTEXT_KINDS and kind.is_lost(value, reading):
            unseen[key] = kind.cause
        elif not is_answer and _holds_media(key, value, reading):
            unseen[key] = _MEDIA
    return unseen


def is_for_the_model(key: str, message: Message) -> bool:
    """Whether a key of a message holds something to read or to write, so that the chat template must render it."""
    own = r"refusal|recipient|channel|speaker|(tool|function)(calls?|plan|responses?|results?|outputs?)"
    if re.fullmatch(own, key.replace("_", "")):
        return True
    if key in ("reasoning_details", "thinking_blocks") and reasoning_of(message):
        return False  # APIs give it twice: as text, and as blocks with signatures
    kind = _kind_of(key)
    return kind is not None and kind.is_lost in (
        _is_unseen,
        _is_unseen_beside_text,
        _is_unlearnt,
        _is_unlearnt_rationale,
    )


def _name(path: str) -> str:
    return normal_name(path.rpartition(".")[2])


@lru_cache(maxsize=1024)
def _kind_of(key: str) -> _Kind | None:
    spellings = _name(key), _name(key).replace("_", "")
    kinds = () if _INCIDENTAL.fullmatch(_name(key)) else _INPUT_KINDS + _CONTEXT_KINDS + _REPLY_KINDS
    return next((kind for kind in kinds if any(re.fullmatch(kind.names, name) for name in spellings)), None)


def _further_message_keys(reading: Reading) -> Iterator[tuple[str, Any]]:
    """These go to the chat template, which can show a text, but cannot show an image or change what is scored."""
    for content in reading.contents:
        for message in content.messages if isinstance(content, Chat) else ():
            for key, value in message.items():
                if key == "masked" and message["role"] != "assistant":
                    yield key, not value  # such a turn is masked anyway, so here false is what asks for a change
                elif key not in MESSAGE_KEYS and is_filled(value):
                    yield key, value


def _without_reply(content: Content) -> list[Any]:
    """All but the words of the assistant's turns after the last question. Any further key is the template's affair."""
    if not isinstance(content, Chat):
        return [content.prompt] if isinstance(content, Text) else []
    questions = [index for index, message in enumerate(content.messages) if message["role"] == "user"]
    start = content.start or max(questions, default=0)
    later = [
        {key: value for key, value in message.items() if message["role"] != "assistant" or key not in MESSAGE_KEYS}
        for message in content.messages[start:]
    ]
    return [content.messages[:start], later, content.prefill, content.tools, dict(content.template_options)]


def _holds_media(key: str, value: Any, reading: Reading) -> bool:
    if not _is_media(value) or _INCIDENTAL.fullmatch(_name(key)):
        return False
    return not (reading.format == "text" and isinstance(value, str) and _ORIGIN.fullmatch(_name(key)))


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
    """Numbers count as text. A message's role and weight do not."""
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

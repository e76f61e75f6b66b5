"""List the keys that carry part of a record's meaning, so that a record which leaves one unused can be rejected.

No such list is complete. These are the names that public data sets and other trainers use, and the first match wins.
Each entry names a function of `meaning_checks.py`, which decides whether the key's value would really be lost.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from isograd.data.records import meaning_checks as checks
from isograd.data.records.contents import Chat
from isograd.data.records.keys import ANSWER_KEYS, MESSAGE_KEYS
from isograd.data.records.meaning_checks import Parsed
from isograd.data.records.tracking import is_filled
from isograd.data.spelling import normal_name
from isograd.sequences.example import UNSCORED
from isograd.templates.template import Message, reasoning_of

# These keys only count, flag or decorate, whatever other words their names hold.
_INCIDENTAL = re.compile(r"(n|num|max|min|has|contains|requires|needs|uses)_.*|.*(avatar|profile_(image|pic|photo)).*")
# Beside `text`, these keys say where the text was found. A page's address may well end like the name of a picture.
_ORIGIN = re.compile(r".*(url|uri|link|title|source|repo_name)|id")


class _Kind(NamedTuple):
    """Describes the keys that mean one kind of thing.

    names: a pattern that matches the keys in lower case, either with or without their underscores.
    is_lost: says whether leaving a value unused changes what the record teaches.
    cause: the rest of an error that starts "the key NAME". It ends in a fix.
    """

    names: str
    is_lost: Callable[[Any, Parsed], bool]
    cause: str


_MEDIA = (
    "holds an image, a video or a sound that the model would not see. Images need a model that reads them, a chat or "
    "a prompt, and the key images, which --columns images=KEY can name. Video and sound are not supported"
)
_PACKED = "marks packed sequences, but in a record each token sees all before it. Give each sequence a record"
_SCORING = (
    "marks what to train on, in a way that is not followed here. Give input_ids with labels or a completion_mask, or "
    "give a message or a record the weight 0"
)
_VERDICT = "judges the reply, which would be learnt all the same. Give replies to avoid the label false, or remove them"

# Only the model could read these keys.
_INPUT_KINDS = (
    _Kind(
        r"(?!has|num|docker|container|hate|.*of_?speech).*(image|img|picture|photo|screenshot|video|audio|speech|waveform)s?\d*"
        r"(url|uri|path|filepath|file|filename|bytes|data|base64|b64|array|input|value|feature|gridthw)?s?"
        r"|pixelvalues.*|inputfeatures|inputvalues",
        lambda value, parsed: not isinstance(value, (int, float)) and checks.as_word(value) not in checks.OFF,
        _MEDIA,
    ),
    _Kind(
        r"system|(system|sys|developer)(prompt|message|msg|instruction|content)s?|preamble",
        checks.is_unseen,
        "holds a system prompt that the model would not see. Give messages that have none of their own, or make a "
        "text prompt a user's turn with --columns question=prompt. Another key is named with --columns system=KEY",
    ),
    _Kind(
        r"(available)?(tools|functions)|(tool|function)(definitions|declarations|schemas)",
        checks.is_unseen,
        "holds tools that the model would not see. Give them under tools alone, beside messages or a question",
    ),
    _Kind(
        r"(chat|conversation|dialog|dialogue|message)?history",
        checks.is_unseen,
        "holds earlier turns that the model would not see. Put them in messages, or use --columns question=prompt",
    ),
    _Kind(
        r"(retrieved)?(documents|docs|passages)|attachments",
        checks.is_unseen,
        "holds text that the model would not see. Put it in a message",
    ),
    _Kind(
        r"(chat)?template(kwargs|args|options)|chattemplate|enablethinking|reasoningeffort",
        checks.always,
        "is meant for a chat template, and would reach none. Give options under chat_template_kwargs, beside messages",
    ),
    _Kind(r"positionids", checks.is_other_positions, _PACKED),
    _Kind(r"(packed)?seq(uence)?(lens|lengths)", lambda value, parsed: len(checks.as_list(value)) > 1, _PACKED),
    _Kind(r"cuseq(lens|lengths).*", lambda value, parsed: len(checks.as_list(value)) > 2, _PACKED),
    _Kind(r"(segment|seq|sequence|doc|document)ids|seqidx", checks.is_several_ids, _PACKED),
)
_UNSEEN = "holds text that the model would not see. Put it in the prompt, or name it with --columns KEY=COLUMN"
_UNLEARNT = "holds text that the model would not learn. Put it in the assistant's message"
# The model was meant to read these keys, unless in RL they are meant for the user's own reward or environment.
_CONTEXT_KINDS = (
    _Kind(
        r"(.*_)?(context|ctx|document|passage|article|paragraph|story|schema)s?(_text)?|(.*_)?choices|(answer)?options"
        r"|(option|choice)([a-j]|\d+)|op[a-d]|evidence|table",
        checks.is_unseen_beside_text,
        _UNSEEN,
    ),
    _Kind(r"prompt|instructions?|question|problem|query|inputs?", checks.is_other_prompt, _UNSEEN),
)
_PROMPT_PART = r"(prompt|system|systemprompt|instruction|question|query|input|context|history|tools)"
# In a record that holds its reply, these keys say what the model was meant to learn, or how.
_REPLY_KINDS = (
    _Kind(
        rf"(chosen|rejected){_PROMPT_PART}|{_PROMPT_PART}(chosen|rejected)",
        checks.is_unseen_beside_text,
        "holds a prompt for one side, which the model would not see. Give both sides the same prompt, under prompt",
    ),
    _Kind(r"completion|response|reply|output|answer|solution", checks.is_only_reply, _UNLEARNT),
    _Kind(
        r"(?!judge|grade|rating|score|eval|annotat|critic|verif)(.*(reasoning|thinking)|(.*_)?(cot|thoughts?|think))"
        r"(_?(content|text|trace|step|chain|process|detail|block|trajectory|trajectorie)s?)?",
        checks.is_unlearnt,
        _UNLEARNT,
    ),
    _Kind(r"rationales?", checks.is_unlearnt_rationale, _UNLEARNT),
    _Kind(r"(tool|function)calls?", checks.is_unlearnt, _UNLEARNT),
    _Kind(r"masked|trainon(inputs?|prompts?)", lambda value, parsed: checks.as_word(value) not in checks.OFF, _SCORING),
    _Kind(r"(?!attention|special_?tokens).*masks?|trainon.+|rolestotrain|lossspans?", checks.always, _SCORING),
    _Kind(r".*train(ing)?details?", checks.always, _SCORING),
    _Kind(r"labels", lambda value, parsed: parsed.has_one_reply or UNSCORED in checks.as_list(value), _SCORING),
    _Kind(r"segments", lambda value, parsed: any("label" in str(item) for item in checks.as_list(value)), _SCORING),
    _Kind(r"(target|label|output|response|completion|decoderinput)ids", checks.is_prompt_end, _SCORING),
    _Kind(
        r"(prompt|prefix|source)(len|length|ids)|(response|completion|answer)start.*", checks.is_prompt_end, _SCORING
    ),
    _Kind(r"(do|should|is|usefor)?(train|training|trainable|learn)|(compute|calculate)?loss", checks.says_no, _SCORING),
    _Kind(
        r"(skip|ignore|exclude)(d|loss|training|fromloss)?",
        lambda value, parsed: checks.as_word(value) in checks.YES,
        _SCORING,
    ),
    _Kind(
        r"weights|(loss|sample|example|token|importance|chosen|rejected)(weight|scale)s?",
        lambda value, parsed: any(item != 1 for item in checks.as_list(value)),
        "holds a weight that would not be applied. If it is one number for the record, use --columns weight=KEY",
    ),
    _Kind(r"label|ktotag", checks.is_unknown_label, _VERDICT),
    _Kind(
        r"(is)?(correct|good|desirable|preferred|chosen|accepted|passed|success|successful|resolved)"
        r"|correctness|verdict|feedback|thumbsup",
        checks.says_no,
        _VERDICT,
    ),
    _Kind(
        r"(.*_is_|is)?(valid|verified|correct|solved|approved)|passedtests|testspassed",
        checks.says_no_to_reply,
        _VERDICT,
    ),
    _Kind(r"is(bad|wrong|rejected)|(is)?(incorrect|invalid|failed)|thumbsdown", checks.confirms_flaw, _VERDICT),
    _Kind(r"status|outcome|result|quality|grade|judge?ment", checks.says_bad, _VERDICT),
    _Kind(r"reward|score|rating|advantage", checks.is_no_gain, _VERDICT),
    _Kind(
        r"margin",
        lambda value, parsed: parsed.use == "preference" and checks.parse_cell(value) != 0,
        "asks for a margin between the two sides, which this loss does not read. The loss of isograd reward does",
    ),
    _Kind(
        r"ref(erence)?(chosen|rejected|kl)?(logps|logprobs)",
        checks.always,
        "holds a reference model's outputs, but a run computes its own. Name that model with --reference",
    ),
)


def lost_meanings(unused: Mapping[str, Any], parsed: Parsed) -> dict[str, str]:
    """Map each key whose meaning would be lost to the cause. Check the unused keys and the messages' extra keys."""
    lost = {}
    for key, value in [*unused.items(), *_extra_message_keys(parsed)]:
        kind = _kind_of(key)
        applies = parsed.use != "prompt" or kind in _INPUT_KINDS
        if kind and applies and kind.is_lost(value, parsed):
            lost[key] = kind.cause
        elif parsed.use != "prompt" and _holds_media(key, value, parsed):
            lost[key] = _MEDIA
    return lost


def unseen_inputs(unused: Mapping[str, Any], parsed: Parsed) -> dict[str, str]:
    """Map each unused key of a prompt that holds an input to the cause. The model or the user's code must read it."""
    unseen = {}
    for key, value in unused.items():
        kind = _kind_of(key)
        is_answer = _name(key) in (*ANSWER_KEYS, "completion", "ground_truth", "reward_model")
        if kind in _CONTEXT_KINDS and kind.is_lost(value, parsed):
            unseen[key] = kind.cause
        elif not is_answer and _holds_media(key, value, parsed):
            unseen[key] = _MEDIA
    return unseen


def is_for_the_model(key: str, message: Message) -> bool:
    """Return whether a message's key holds something to read or to write, so that the template must render it."""
    message_only_keys = r"refusal|recipient|channel|speaker|(tool|function)(calls?|plan|responses?|results?|outputs?)"
    if re.fullmatch(message_only_keys, key.replace("_", "")):
        return True
    if key in ("reasoning_details", "thinking_blocks") and reasoning_of(message):
        return False  # APIs give reasoning twice: as text, and as blocks with signatures
    text_checks = checks.is_unseen, checks.is_unseen_beside_text, checks.is_unlearnt, checks.is_unlearnt_rationale
    kind = _kind_of(key)
    return kind is not None and kind.is_lost in text_checks


def _name(path: str) -> str:
    return normal_name(path.rpartition(".")[2])


@lru_cache(maxsize=1024)
def _kind_of(key: str) -> _Kind | None:
    name = _name(key)
    if _INCIDENTAL.fullmatch(name):
        return None
    for kind in _INPUT_KINDS + _CONTEXT_KINDS + _REPLY_KINDS:
        if re.fullmatch(kind.names, name) or re.fullmatch(kind.names, name.replace("_", "")):
            return kind
    return None


def _extra_message_keys(parsed: Parsed) -> Iterator[tuple[str, Any]]:
    """Yield the messages' extra keys. A chat template can show their text, but no image, and cannot mask a token."""
    for content in parsed.contents:
        for message in content.messages if isinstance(content, Chat) else ():
            for key, value in message.items():
                if key == "masked" and message["role"] != "assistant":
                    yield key, not value  # such a turn is masked anyway, so here false is what asks for a change
                elif key not in MESSAGE_KEYS and is_filled(value):
                    yield key, value


def _holds_media(key: str, value: Any, parsed: Parsed) -> bool:
    if not checks.is_media(value) or _INCIDENTAL.fullmatch(_name(key)):
        return False
    return not (parsed.format == "text" and isinstance(value, str) and _ORIGIN.fullmatch(_name(key)))

"""What a record means to each method."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from isograd.core.errors import InputError, located, require
from isograd.data.chat import Message, Template, encode, label
from isograd.engine.example import UNSCORED, Example, integers
from isograd.engine.loading import load_config, load_tokenizer

Fields = dict[str, Any]


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    shown: Any  # what a reward function sees: the text, or the messages
    fields: Fields


class Encoder:
    """Tokenises records for one model, without loading its weights."""

    def __init__(self, model: str, max_length: int | None = None) -> None:
        self.model = model
        self.config = load_config(model).get_text_config()
        limit = getattr(self.config, "max_position_embeddings", None)
        too_long = max_length and limit and max_length > limit
        require(not too_long, f"max_length {max_length} is above the model's own limit of {limit}")
        self.max_length: int = max_length or limit or 2**31

    @cached_property
    def tokenizer(self) -> Any:
        """Loaded on first use: pre-tokenised records need none."""
        return load_tokenizer(self.model)

    @cached_property
    def _template(self) -> Template:
        return Template(self.tokenizer)

    def supervised(self, fields: Fields) -> list[Example]:
        if "input_ids" in fields:
            examples = [_tokenised(fields)]
        elif "messages" in fields:
            examples = self._template.examples(_messages(fields, "messages"), fields.get("tools"))
        elif "prompt" in fields and "completion" in fields:
            examples = self._completion(fields, "completion")
        elif "text" in fields:
            examples = [self._plain("", _text(fields, "text"))]
        else:
            raise _unrecognised(fields, "messages; prompt and completion; text; or input_ids and labels")
        return _weighted(examples, fields)

    def preference(self, fields: Fields) -> list[Example]:
        if not ("chosen" in fields and "rejected" in fields):
            raise _unrecognised(fields, "chosen and rejected, usually with prompt")
        sides = [self._side(fields, side) for side in ("chosen", "rejected")]
        single = all(len(side) == 1 for side in sides)
        require(single, "the chat template rewrites earlier turns, so each side may hold only one assistant turn")
        return _weighted([side[0] for side in sides], fields)

    def prompt(self, fields: Fields) -> Prompt:
        key = next((key for key in ("prompt", "messages", "input_ids") if key in fields), None)
        if key is None:
            raise _unrecognised(fields, "prompt, as text or messages; messages; or input_ids")
        shown = fields[key]
        if key == "input_ids":
            ids = integers("input_ids", shown).tolist()
            shown = self.tokenizer.decode([token for token in ids if 0 <= token < len(self.tokenizer)])
        elif isinstance(shown, str):
            ids = self._opened(encode(self.tokenizer, _text(fields, key)))
        else:
            shown = _messages(fields, key)
            if shown[-1]["role"] == "assistant":  # a supervised record: the model writes this turn itself
                shown = shown[:-1]
            ids = encode(self.tokenizer, self._template.render(shown, fields.get("tools"), open_reply=True))
        require(ids, "the prompt is empty")
        require(
            len(ids) < self.max_length,
            f"the prompt's {len(ids)} tokens leave no room for a reply within max_length {self.max_length}. "
            "Shorten it, or raise the limit",
        )
        return Prompt(ids, shown, fields)

    def _side(self, fields: Fields, side: str) -> list[Example]:
        if isinstance(fields[side], dict) and "input_ids" in fields[side]:
            return self.supervised(fields[side])
        if isinstance(fields[side], list) and _messages(fields, side)[0]["role"] != "assistant":
            # Whole conversations: the prompt is the turns that both sides share.
            chosen, rejected = _messages(fields, "chosen"), _messages(fields, "rejected")
            shared = 0
            while shared < min(len(chosen), len(rejected)) - 1 and chosen[shared] == rejected[shared]:
                shared += 1
            return self._template.examples(_messages(fields, side), fields.get("tools"), shared)
        return self._completion({"prompt": ""} | fields, side)

    def _completion(self, fields: Fields, key: str) -> list[Example]:
        if isinstance(fields["prompt"], str) and not isinstance(fields[key], list):
            return [self._plain(_text(fields, "prompt"), _text(fields, key))]
        prompt, reply = _messages(fields, "prompt", "user"), _messages(fields, key, "assistant")
        return self._template.examples(prompt + reply, fields.get("tools"), len(prompt))

    def _plain(self, prompt: str, completion: str) -> Example:
        """No template: the tokenizer's own start token, the text, and an end token that is scored."""
        ids, labels = label(self.tokenizer, prompt + completion, [(len(prompt), len(prompt + completion))])
        opened, end = self._opened(ids), self.tokenizer.eos_token_id
        closing = [] if end is None or labels[-1:] == [end] else [end]
        return Example.from_labels(opened + closing, [UNSCORED] * (len(opened) - len(ids)) + labels + closing)

    def _opened(self, ids: list[int]) -> list[int]:
        return ids if ids[:1] == self._start else self._start + ids

    @cached_property
    def _start(self) -> list[int]:
        first = self.tokenizer.encode("a")[:1]
        return first if first == [self.tokenizer.bos_token_id] else []


def _text(fields: Fields, key: str) -> str:
    text = fields.get(key)
    require(isinstance(text, str), f"{key} must be text, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(f"{key} holds half of a surrogate pair, which is not text") from None
    return text


def _messages(fields: Fields, key: str, role_of_text: str | None = None) -> list[Message]:
    messages = fields[key]
    if role_of_text and isinstance(messages, str):
        return [{"role": role_of_text, "content": _text(fields, key)}]
    require(isinstance(messages, list) and messages, f"{key} must be a list of messages, with one at least")
    checked = []
    for number, message in enumerate(messages, 1):
        with located(f"message {number} of {key}"):
            checked.append(_message(message))
    return checked


def _message(message: Any) -> Message:
    usable = isinstance(message, dict) and "role" in message and ("content" in message or "tool_calls" in message)
    require(usable, "it needs a role and a content")
    known = message["role"] in ("system", "developer", "user", "assistant", "tool")
    require(known, f"it has the role {message['role']!r}: use system, user, assistant or tool")
    # A template would print anything but text as Python does, and the model would be trained on that.
    only_calls = message.get("content") is None and message.get("tool_calls")
    return message | {"content": "" if only_calls else _text(message, "content")}


def _tokenised(fields: Fields) -> Example:
    ids = integers("input_ids", fields["input_ids"])
    labels, real = (integers(key, fields[key]) if key in fields else None for key in ("labels", "attention_mask"))
    for key, values in (("labels", labels), ("attention_mask", real)):
        require(
            values is None or len(values) == len(ids),
            f"{len(ids)} input_ids but {0 if values is None else len(values)} {key}",
        )
    keep = slice(None) if real is None else real != 0
    return Example.from_labels(ids[keep], (ids if labels is None else labels)[keep])


def _weighted(examples: list[Example], fields: Fields) -> list[Example]:
    weight = weight_of(fields)
    return examples if weight == 1 else [replace(example, weight=weight) for example in examples]


def weight_of(fields: Fields) -> float:
    weight = fields.get("weight", 1.0)
    usable = type(weight) in (int, float) and 0 <= weight < 1e300
    require(usable, f"weight must be a number, 0 or more, not {weight!r}")
    return weight


def _unrecognised(fields: Fields, expected: str) -> InputError:
    return InputError(
        f"a record with the keys {', '.join(map(str, fields)) or '(none)'} is in no known format. It needs {expected}"
    )

"""Read preference pairs, and find the prompt that the chosen and the rejected reply share."""

import re
from collections.abc import Sequence
from typing import Any

from isograd.core.errors import InputError
from isograd.data.records.contents import (
    Chat,
    Content,
    Text,
    chat_under,
    content_of,
    split_off_answer,
    token_ids_of,
    with_reply,
)
from isograd.data.records.messages import messages_of
from isograd.data.records.tracking import TrackedFields, how_to_ignore
from isograd.data.spelling import text_of
from isograd.templates.template import Message, shared_start

# A reply starts like this in the transcripts of Anthropic's HH-RLHF.
_ASSISTANT_TURN = "\n\nAssistant:"
# A turn in a transcript starts with its speaker's name, or with the tags of a common chat template.
_TURN = re.compile(
    r"^[# ]*(?i:human|user|system|instruction|assistant|response):|\b(USER|ASSISTANT):|\[/?INST\]"
    r"|(<\|im_start\|>|<\|start_header_id\|>|<start_of_turn>)(user|system|assistant|model)"
    r"|<[|\uff5c](?i:user|system|assistant)[|\uff5c]>",
    re.MULTILINE,
)
_REPLY_TURN = re.compile(r"assistant|response|model|/INST", re.IGNORECASE)
_TWO_PROMPTS = (
    "the two sides part before the assistant's turn, so replies to different prompts would be compared. Give both "
    "the same prompt, or give each a record with a label for isograd kto"
)


def pair_of(fields: TrackedFields, prompt_key: str | None, side_keys: Sequence[str]) -> list[Content]:
    """Return the chosen and the rejected side of a pair. Each starts with the prompt, which is not scored."""
    sides = [fields.peek(key) for key in side_keys]
    if all(isinstance(side, dict) and "input_ids" in side for side in sides):
        return _token_ids(fields, side_keys)
    if _are_conversations(fields, prompt_key, side_keys):
        return _conversations(fields, prompt_key, side_keys)
    if prompt_key:
        prompt = _prompt(fields, prompt_key)
        if _replies_repeat_prompt(prompt, sides):
            fields.faults.append(
                f"the replies repeat the text under {prompt_key}, so the model would see it twice, and learn to repeat "
                f"it. Whole transcripts need no key {prompt_key}. {how_to_ignore(prompt_key)}"
            )
        return [with_reply(fields, prompt, key) for key in side_keys]

    opening = _shared_opening(*sides)
    if _differ_before_the_reply(*sides):
        fields.faults.append(_TWO_PROMPTS)
    if opening:
        return [_transcript(fields, key, len(opening)) for key in side_keys]
    fields.notices.append(
        "are pairs with no prompt, neither under a key nor as an opening that both sides share, so the replies are "
        "compared alone"
    )
    return [with_reply(fields, Text(""), key) for key in side_keys]


def _token_ids(fields: TrackedFields, side_keys: Sequence[str]) -> list[Content]:
    """Read a pair of token ids. Its prompt is what both sides leave unscored, which a first token always is."""
    sides = [token_ids_of(fields.inner(key, fields.without_ignored(key, fields.take(key)))) for key in side_keys]
    length = min(side.positions[0] + 1 if len(side.positions) else 0 for side in sides)
    if length > 1 and (sides[0].input_ids[:length] != sides[1].input_ids[:length]).any():
        fields.faults.append(_TWO_PROMPTS)
    return [*sides]


def _prompt(fields: TrackedFields, key: str) -> Content:
    content = content_of(fields, key)
    if key == "prompt":
        return content
    prompt, answer = split_off_answer(content)
    if answer:
        fields.notices.append(
            f"end their {key} in an assistant turn, whose place the two replies take. To have them continue it, "
            f"use --columns prompt={key}"
        )
    return prompt


def _replies_repeat_prompt(prompt: Content, sides: Sequence[Any]) -> bool:
    """Return whether both sides are transcripts that hold the prompt, or both start with a plain-text prompt."""
    if not (isinstance(prompt, (Text, Chat)) and all(isinstance(side, str) for side in sides)):
        return False
    text = (prompt.prompt if isinstance(prompt, Text) else prompt.messages[-1]["content"]).strip()
    if text and all(map(_is_transcript, sides)) and any(text in side for side in sides):
        return True
    is_one_word = re.fullmatch(r"\w*", text, re.ASCII)  # a reply may well start with that by chance
    return isinstance(prompt, Text) and not is_one_word and all(side.lstrip().startswith(text) for side in sides)


def _is_transcript(text: str) -> bool:
    """Return whether a text starts, perhaps after a start token, with a turn that the assistant later answers."""
    opening = re.match(r"\s*(<[^<>\s]+>(?=[<\[]))?", text)
    assert opening
    return _is_before_a_reply(text, opening.end())


def _are_conversations(fields: TrackedFields, prompt_key: str | None, side_keys: Sequence[str]) -> bool:
    """Return whether the sides hold their own prompt. A mere reply starts with the assistant or a tool's result."""
    if all(isinstance(fields.peek(key), dict) and "messages" in fields.peek(key) for key in side_keys):
        return True
    lists = {key: fields.peek(key) for key in side_keys if isinstance(fields.peek(key), list)}
    openings = [messages_of(fields, key, messages[:1])[0] for key, messages in lists.items()]
    if any(message["role"] not in ("assistant", "tool") for message in openings):
        return True
    # A conversation may also open with the assistant's greeting.
    return not prompt_key and len(openings) == 2 and _shared_turns(*lists.values()) > 0


def _conversations(fields: TrackedFields, prompt_key: str | None, side_keys: Sequence[str]) -> list[Content]:
    """Read a pair of whole conversations. Its prompt is the turns that both share."""
    chosen, rejected = (chat_under(fields, key) for key in side_keys)
    if prompt_key and not _is_part_of(fields, prompt_key, chosen):
        fields.faults.append(
            f"the two sides are whole conversations, and the text under {prompt_key} is no part of them, so the model "
            f"would not see it. Put it in both, or give only the replies. {how_to_ignore(prompt_key)}"
        )
    start = _shared_turns(chosen.messages, rejected.messages)
    parts_early = any(side.messages[start]["role"] not in ("assistant", "tool") for side in (chosen, rejected))
    if parts_early or chosen.tools != rejected.tools:
        fields.faults.append(_TWO_PROMPTS)
    return [chosen._replace(start=start), rejected._replace(start=start)]


def _shared_turns(chosen: list[Message], rejected: list[Message]) -> int:
    """Count the turns with which both sides start. The last turn of each is its reply, even if the two are equal."""
    count = 0
    for one, other in zip(chosen[:-1], rejected[:-1], strict=False):
        if one != other:
            break
        count += 1
    return count


def _is_part_of(fields: TrackedFields, key: str, chat: Chat) -> bool:
    """Return whether the chat already holds each text of the prompt under `key`."""
    prompt = fields.take(key)
    texts = [prompt]
    if isinstance(prompt, (list, dict)):
        try:
            texts = [message["content"] for message in messages_of(fields, key, prompt)]
        except InputError:
            return False
    whole = "\n".join(message["content"] for message in chat.messages)
    return all(str(text).strip() in whole for text in texts)


def _shared_opening(chosen: Any, rejected: Any) -> str:
    """Return the start that two texts share, up to its last assistant marker, or else up to its last whole word."""
    if not (isinstance(chosen, str) and isinstance(rejected, str)):
        return ""
    shared = shared_start(chosen, rejected)
    earlier, marker, _ = shared.rpartition(_ASSISTANT_TURN)
    if marker:
        return earlier + marker
    # An unfinished word goes to the replies, and so does the space before it, which tokenizers join to the word.
    begun = re.match(r"\w* *", shared[::-1])
    assert begun
    return shared[: len(shared) - begun.end()]


def _differ_before_the_reply(chosen: Any, rejected: Any) -> bool:
    """Return whether two transcripts first differ in a question or a system prompt that both go on to answer."""
    if not (isinstance(chosen, str) and isinstance(rejected, str)):
        return False
    first_difference = len(shared_start(chosen, rejected))
    return _is_before_a_reply(chosen, first_difference) and _is_before_a_reply(rejected, first_difference)


def _is_before_a_reply(transcript: str, position: int) -> bool:
    """Return whether a position lies in a turn that is not the assistant's, and an assistant's turn comes later."""
    turns = [(turn.start(), bool(_REPLY_TURN.search(turn[0]))) for turn in _TURN.finditer(transcript)]
    begun = [is_reply for start, is_reply in turns if start <= position]
    return bool(begun) and not begun[-1] and any(is_reply for start, is_reply in turns if start > position)


def _transcript(fields: TrackedFields, key: str, prompt_length: int) -> Text:
    text = text_of(key, fields.take(key))
    return Text(text[:prompt_length], text[prompt_length:])

"""Find the records that share a prompt, so that no prompt is both trained on and held out."""

import hashlib
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from isograd.data.raw_record import Fields
from isograd.data.records.contents import Chat, Content, Text
from isograd.data.records.tracking import is_filled
from isograd.data.spelling import normal_name
from isograd.images.image import Image
from isograd.images.messages import pieces_of

# Bookkeeping keys say where a record comes from or how it is counted. Ids such as level_id pick a task instead.
_BOOKKEEPING = re.compile(
    r"(?!(env|environment|game|level|map|scenario|target|goal|user)_)"
    r"(.*_|task|sample|example|record|row|prompt|question|problem|instance)?(id|idx|index|uid|uuid)"
    r"|(.*_)?split|(data_)?source|dataset|weight|timestamp|created_at"
)
_GREETING = re.compile(r"\W*(hi|hello|hey|good (morning|afternoon|evening))( there)?\W*", re.IGNORECASE)


def prompt_hash(contents: Sequence[Content], has_reply: bool = True) -> int:
    """Hash what comes before a record's first scored reply, or the whole record if nothing comes before it.

    Only the words count, so a question has the same hash in any format and with any white space.
    """
    prompt = _prompt_texts(contents[0]) if has_reply else []
    if any(prompt):
        return _hash(prompt)
    return _hash(text for content in contents for text in _all_texts(content))


def task_hash(fields: Fields) -> int:
    """Hash the record of an environment or an agent. Any key may decide its task, so all but bookkeeping keys count.

    A record that holds only bookkeeping, such as a task_id alone, is hashed by that.
    """
    task = {normal_name(key): value for key, value in fields.items()}
    return _hash(list(_task_texts(task)) or [f"{key} {task[key]}" for key in sorted(task) if task[key] is not None])


def is_bookkeeping(key: str) -> bool:
    """Return whether a key says where a record comes from or how it is counted, and so is no part of its task."""
    return bool(_BOOKKEEPING.fullmatch(normal_name(key)))


def whole_prompts(prompts: np.ndarray, count: int) -> np.ndarray:
    """Return a mask of at most `count` records that takes all or none of the records of each prompt.

    Prompts are taken in the order of their hashes, which is as good as random and does not depend on the records'
    order. A prompt with more records than are still wanted is skipped. If all have more, the rarest is taken.
    """
    hashes, sizes = np.unique(prompts, return_counts=True)
    taken, wanted = [], count
    for prompt, size in zip(hashes, sizes, strict=True):
        if size <= wanted:
            taken.append(prompt)
            wanted -= size
        if not wanted:
            break
    return np.isin(prompts, taken or hashes[sizes.argmin()])


def _task_texts(value: Any, path: str = "") -> Iterator[str]:
    """Yield each value with its path, and leave out bookkeeping keys at any depth."""
    if isinstance(value, dict):
        for key in sorted(value, key=normal_name):
            if not is_bookkeeping(key):
                yield from _task_texts(value[key], f"{path}.{normal_name(key)}")
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _task_texts(item, f"{path}.{index}")
    elif is_filled(value):
        yield f"{path} {value}"


def _prompt_texts(content: Content) -> list[str]:
    if isinstance(content, Text):
        return [content.prompt]
    if isinstance(content, Chat):
        return _all_texts(content)[: _first_reply(content)]
    unscored = content.input_ids[: content.positions[0] + 1] if len(content.positions) else content.input_ids
    return [str(unscored.tolist())] if len(unscored) > 1 else []  # a first token is never scored


def _first_reply(chat: Chat) -> int:
    """Return the index of the first scored reply to a question. A greeting counts only if nothing follows it."""
    is_asked = False
    for index, message in enumerate(chat.messages):
        is_scored = index >= chat.start and message["role"] == "assistant" and message.get("weight", 1)
        if is_scored and is_asked:
            return index
        if message["role"] == "user" and not _GREETING.fullmatch(message["content"]):
            is_asked = True
    return len(chat.messages) - 1


def _all_texts(content: Content) -> list[str]:
    if isinstance(content, Text):
        return [content.prompt + content.completion]
    if isinstance(content, Chat):
        return [" ".join(map(_as_words, pieces_of(message))) for message in content.messages]
    return [str(content.input_ids.tolist())]


def _as_words(piece: str | Image) -> str:
    return piece if isinstance(piece, str) else str(piece.key)


def _hash(texts: Iterable[str]) -> int:
    words = " ".join(word for text in texts for word in text.split())
    return int.from_bytes(hashlib.blake2b(words.encode(errors="replace"), digest_size=8).digest(), signed=True)

"""Telling which records share a prompt, so that no prompt is both trained on and held out."""

import hashlib
import re
from collections.abc import Iterable, Sequence

import numpy as np

from isograd.data.contents import Chat, Content, Text
from isograd.data.records import Fields
from isograd.data.spelling import normal_name

# Two records that differ only in these keys set the same task.
_BOOKKEEPING = frozenset(("id", "idx", "index", "uid", "uuid", "source", "data_source", "split", "weight", "group_id"))
_GREETING = re.compile(r"\W*(hi|hello|hey|good (morning|afternoon|evening))( there)?\W*", re.IGNORECASE)


def prompt_hash(contents: Sequence[Content], has_reply: bool = True) -> int:
    """A hash of what comes before a record's first scored reply or, if nothing does, of all that it holds.

    Only the words count. So a question has the same hash in any format, and with any white space.
    """
    prompt = _prompt_texts(contents[0]) if has_reply else []
    return _hash(prompt if any(prompt) else [text for content in contents for text in _all_texts(content)])


def task_hash(fields: Fields) -> int:
    """The same for a record of an environment or an agent, which may make its prompt from any key."""
    task = {normal_name(key): value for key, value in fields.items() if value is not None}
    return _hash(f"{key} {task[key]}" for key in sorted(task.keys() - _BOOKKEEPING))


def whole_prompts(prompts: np.ndarray, count: int) -> np.ndarray:
    """A mask that marks at most `count` records, with all or none of the records of each prompt.

    Prompts are taken in the order of their hashes, which is as good as random and does not depend on the records'
    order. One with more records than are still wanted is passed over. If all have more, the rarest is taken.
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


def _prompt_texts(content: Content) -> list[str]:
    if isinstance(content, Text):
        return [content.prompt]
    if isinstance(content, Chat):
        return _all_texts(content)[: _first_reply(content)]
    unscored = content.input_ids[: content.positions[0] + 1] if len(content.positions) else content.input_ids
    return [str(unscored.tolist())] if len(unscored) > 1 else []  # a first token is never scored


def _first_reply(chat: Chat) -> int:
    """The index of the first scored reply to a question. Greetings are passed over, unless nothing follows them."""
    is_asked = False
    for index, message in enumerate(chat.messages):
        is_scored = index >= chat.start and message["role"] == "assistant" and message.get("weight", 1)
        if is_scored and is_asked:
            return index
        is_asked |= message["role"] == "user" and not _GREETING.fullmatch(message["content"])
    return len(chat.messages) - 1


def _all_texts(content: Content) -> list[str]:
    if isinstance(content, Text):
        return [content.prompt + content.completion]
    if isinstance(content, Chat):
        return [message["content"] for message in content.messages]
    return [str(content.input_ids.tolist())]


def _hash(texts: Iterable[str]) -> int:
    words = " ".join(word for text in texts for word in text.split())
    return int.from_bytes(hashlib.blake2b(words.encode(errors="replace"), digest_size=8).digest(), signed=True)

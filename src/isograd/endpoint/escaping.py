"""Escape text that looks like a control token, so that it reaches the model as ordinary text.

A chat template renders one string, in which its own tokens and a tool's imitation of them look alike. So before
rendering, each imitation is replaced by a placeholder, which `Escaper.encode` turns into ordinary tokens.
"""

import re
import secrets
from collections.abc import Collection
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer

from isograd.data.tokenize.seams import encode
from isograd.images.messages import IMAGE_MARK
from isograd.templates.reasoning import find_markers
from isograd.templates.template import ANSWER, FOLLOW_UP, Template, assistant, user

# Letters and digits pass through any template's filters. No placeholder is tokenised, so runs stay reproducible.
_MARK = f"isograd{secrets.token_hex(8)}x"
_PLACEHOLDER = re.compile(f"{_MARK}([0-9a-f]*)x")


def unescaped(text: str) -> str:
    """Return the text with each placeholder replaced by the text that it stands for."""
    return _PLACEHOLDER.sub(lambda match: bytes.fromhex(match[1]).decode(), text)


def _placeholder(text: str) -> str:
    return f"{_MARK}{text.encode().hex()}x"


class Escaper:
    """Escapes control tokens, which are all added tokens, special or not, except those that are only white space.

    within_turns: the added tokens that neither open nor close a turn, such as `<think>`. A prompt may use them.
    media_tokens: those that stand for an image or a video. No text may use them, not even the model's own.
    """

    def __init__(self, template: Template, media_tokens: frozenset[str] = frozenset()) -> None:
        self.media_tokens = media_tokens
        self._tokenizer, self._tokens = template.tokenizer, template.added_tokens
        added = self._tokenizer.get_added_vocab()
        self._control_ids = {added[token] for token in added if token.strip()} - {self._tokenizer.unk_token_id}
        turns = template.probe(assistant(ANSWER), user(FOLLOW_UP), add_generation_prompt=True)
        markers = find_markers(template)
        framing = set(template.added_tokens_in(turns)) - {markers.start, markers.end}
        framing |= media_tokens
        self.within_turns = frozenset(added) - framing - {self._tokenizer.bos_token, self._tokenizer.eos_token}
        # The tokenizer also recognises a normalised token in other spellings, such as capitals.
        self._normalises = any(token.normalized for token in self._tokenizer.added_tokens_decoder.values())

    def escape(self, value: Any, keep: Collection[str] = ()) -> Any:
        """Replace each control token in the value's strings and keys by a placeholder, except the tokens in `keep`."""
        if isinstance(value, dict):
            return {self.escape(key, keep): self.escape(item, keep) for key, item in value.items()}
        if isinstance(value, list):
            return [self.escape(item, keep) for item in value]
        if not isinstance(value, str):
            return value
        text = self._tokens.sub(lambda match: match[0] if match[0] in keep else _placeholder(match[0]), value)
        is_disguised = self._normalises and not keep and not self._control_ids.isdisjoint(encode(self._tokenizer, text))
        return IMAGE_MARK.join(_placeholder(x) if x else "" for x in value.split(IMAGE_MARK)) if is_disguised else text

    def encode(self, text: str) -> list[int]:
        """Tokenise a rendered chat. A stretch of text that has a placeholder is tokenised without added tokens."""
        ids: list[int] = []
        done = 0
        while (found := text.find(_MARK, done)) >= 0:
            start = max((token.end() for token in self._tokens.finditer(text, done, found)), default=done)
            following = self._tokens.search(text, found)
            end = following.start() if following else len(text)
            ids += encode(self._tokenizer, text[done:start]) + self._as_text(unescaped(text[start:end]))
            done = end
        return ids + encode(self._tokenizer, text[done:])

    def _as_text(self, text: str) -> list[int]:
        ids = self._without_added_tokens(text)
        if len(text) == 1 or self._control_ids.isdisjoint(ids):
            return [token for token in ids if token not in self._control_ids]
        middle = len(text) // 2  # the token is also a word of the vocabulary, as in a unigram model
        return self._as_text(text[:middle]) + self._as_text(text[middle:])

    def _without_added_tokens(self, text: str) -> list[int]:
        if not self._tokenizer.is_fast:
            return self._tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)
        return self._bare_tokenizer.encode(_MARK + text).ids[1:]

    @cached_property
    def _bare_tokenizer(self) -> Tokenizer:
        """Return a tokenizer whose only added token is `_MARK`. Text after it gets no leading space, as mid-chat."""
        backend = self._tokenizer.backend_tokenizer
        bare = Tokenizer(backend.model)
        bare.normalizer, bare.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
        bare.add_special_tokens([_MARK])
        return bare

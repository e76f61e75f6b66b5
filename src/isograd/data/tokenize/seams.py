"""Tokenise prompts and replies so that each reply follows the ids that its prompt has at inference.

The difficulty is the seam between the two: in one text, a token may span the prompt's end and the reply's start.
"""

import re
from collections.abc import Sequence
from typing import Any

from isograd.core.errors import InputError, notify
from isograd.data.tokenize.turns import Turn, joined
from isograd.sequences.example import UNSCORED

Labelled = tuple[list[int], list[int]]  # token ids, and their labels

_COMPARED_TOKENS = 8  # how much of a prompt's end is decoded with a reply, to check the reply's ids


def encode(tokenizer: Any, text: str) -> list[int]:
    """Return the ids of a text, without adding special tokens. All text in records is tokenised here."""
    if not text.isascii() and (half := re.search("[\ud800-\udfff]", text)):  # JSON can hold one, but no tokenizer can
        raise InputError(f"it holds half of a surrogate pair, which is not text. Remove the {half.group()}")
    return tokenizer.encode(text, add_special_tokens=False, verbose=False) if text else []


def encode_turn(tokenizer: Any, turn: Turn) -> Labelled:
    """Return the ids of the context followed by those of the reply, and labels that score only the reply."""
    context, reply, _ = _encode_seam(tokenizer, turn)
    return context + reply, [UNSCORED] * len(context) + reply


def encode_turns(tokenizer: Any, turns: Sequence[Turn]) -> list[Labelled]:
    """Tokenise turns as one sequence, or as several if a reply has other ids when it is part of a later prompt."""
    if len(turns) == 1:
        return [encode_turn(tokenizer, turns[0])]
    return _turn_by_turn(tokenizer, turns) or _from_whole_prompts(tokenizer, turns)


def _turn_by_turn(tokenizer: Any, turns: Sequence[Turn]) -> list[Labelled] | None:
    """Tokenise in linear time: no token spans a stop token, so each turn is encoded after that token alone.

    Return None if the last reply of some sequence would then not follow the ids of its whole prompt.
    """
    sequences: list[Labelled] = []
    history: list[int] = []  # the ids that the turns so far have in a later prompt
    labels: list[int] = []
    for index, turn in enumerate(turns):
        stop = history[-1:]
        stop_text = "".join(tokenizer.convert_ids_to_tokens(stop))
        context, reply, together = _encode_seam(tokenizer, Turn(stop_text + turn.context, turn.reply))
        if context[: len(stop)] != stop:
            return None
        context, together = context[len(stop) :], together[len(stop) :]
        labels += [UNSCORED] * len(context) + reply

        if index == len(turns) - 1 or context + reply != together:
            if encode(tokenizer, joined(turns[:index]) + turn.context) != history + context:
                return None
            sequences.append((history + context + reply, labels))
            labels = [UNSCORED] * (len(history) + len(together))
        history += together
    return sequences


def _from_whole_prompts(tokenizer: Any, turns: Sequence[Turn]) -> list[Labelled]:
    """Tokenise each turn with its whole prompt. This works for any tokenizer, but takes quadratic time."""
    sequences: list[Labelled] = []
    for index, turn in enumerate(turns):
        ids, labels = encode_turn(tokenizer, Turn(joined(turns[:index]) + turn.context, turn.reply))
        if sequences and ids[: len(sequences[-1][0])] == sequences[-1][0]:
            _, earlier_labels = sequences.pop()
            labels[: len(earlier_labels)] = earlier_labels
        sequences.append((ids, labels))
    return sequences


def _encode_seam(tokenizer: Any, turn: Turn) -> tuple[list[int], list[int], list[int]]:
    """Return the ids of the context alone, the ids of the reply that follow them, and the ids of both as one text."""
    context, together = encode(tokenizer, turn.context), encode(tokenizer, turn.context + turn.reply)
    if together[: len(context)] == context:
        return context, together[len(context) :], together
    return context, _encode_apart(tokenizer, turn.reply, context, together), together


def _encode_apart(tokenizer: Any, reply: str, context: list[int], together: list[int]) -> list[int]:
    """Return the ids of a reply whose first token would merge with the last token of its context.

    Many tokenizers add a space before a text, or drop one. So the reply is also encoded after a few anchor texts that
    seldom merge with anything, and the first ids that decode to the right text are used.
    """
    shared = len(context)
    while context[:shared] != together[:shared]:
        shared -= 1
    start = max(shared - _COMPARED_TOKENS, 0)
    expected = tokenizer.decode(together[start:])
    for anchor in ("", "\n", "0", "|", "\N{SNOWMAN}"):
        before, ids = encode(tokenizer, anchor), encode(tokenizer, anchor + reply)
        if ids[: len(before)] == before and tokenizer.decode(context[start:] + ids[len(before) :]) == expected:
            return ids[len(before) :]
    notify(
        "in some records the tokenizer has no ids for the reply that follow those of the prompt exactly, so a space "
        "enters or leaves between the two. End the prompt where a word ends"
    )
    return encode(tokenizer, reply)

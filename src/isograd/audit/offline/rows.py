"""The token sequences that an audit trains on."""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from isograd.audit.offline.tiny_model import FIRST_ORDINARY_ID, VOCAB_SIZE, most_likely_next_token


@dataclass(frozen=True)
class Row:
    """One sequence. `labelled` holds the positions whose label is not -100."""

    name: str
    ids: tuple[int, ...]
    labelled: tuple[int, ...]

    @property
    def scored(self) -> tuple[int, ...]:
        """The labelled positions that survive the label shift: nothing predicts position 0."""
        return tuple(position for position in self.labelled if position > 0)

    @property
    def fully_labelled(self) -> bool:
        """Whether even the first token has a label, as in pre-training data."""
        return 0 in self.labelled

    @property
    def advantage(self) -> float:
        """An arbitrary non-zero advantage, whose size and sign vary between rows."""
        first_token = self.ids[0]
        sign = 1 if first_token % 2 == 0 else -1
        return sign * (1 + first_token / 16)

    def rejected(self) -> "Row":
        """The rejected side of the preference pair whose chosen side is this row: its prompt, and two other tokens."""
        prompt_length = min(self.scored, default=len(self.ids))
        ordinary_tokens = VOCAB_SIZE - FIRST_ORDINARY_ID
        reply = tuple(FIRST_ORDINARY_ID + (7 * token) % ordinary_tokens for token in self.ids[-2:])
        return Row(self.name, self.ids[:prompt_length] + reply, labelled=(prompt_length, prompt_length + 1))


class Target(NamedTuple):
    """What gets one weight in the loss: a scored token, or a whole preference pair, whose `position` is None."""

    row: Row
    position: int | None


def targets_of(row: Row, batch_kind: str) -> list[Target]:
    """The row's scored tokens or, in a preference batch, its one pair."""
    if batch_kind == "preference":
        return [Target(row, None)]
    return [Target(row, position) for position in row.scored]


@dataclass(frozen=True)
class ProbeRows:
    """The rows that every probe is made from."""

    ragged: tuple[Row, ...]
    """Eight rows, with replies of very different lengths."""
    small: tuple[Row, ...]
    """The first two of those, with 1 and 3 scored tokens: the smallest input that shows most faults."""
    fully_labelled: tuple[Row, ...]
    """Rows with no prompt, in which a count taken before the label shift is too high."""
    unscored: Row
    """A prompt with no reply."""


@cache
def probe_rows() -> ProbeRows:
    """Build the rows on first use: choosing their tokens runs the tiny model."""
    ragged = (
        _make_row("A", prompt_length=2, reply_length=1),
        _make_row("B", prompt_length=2, reply_length=3),
        _make_row("C", prompt_length=3, reply_length=7),
        _make_row("D", prompt_length=2, reply_length=2),
        _make_row("E", prompt_length=4, reply_length=1),
        _make_row("F", prompt_length=2, reply_length=5),
        _make_row("G", prompt_length=3, reply_length=1),
        _make_row("H", prompt_length=2, reply_length=4),
    )
    fully_labelled = (
        _make_row("P", prompt_length=0, reply_length=2),
        _make_row("Q", prompt_length=0, reply_length=4),
    )
    unscored = _make_row("Z", prompt_length=3, reply_length=0)
    return ProbeRows(ragged=ragged, small=ragged[:2], fully_labelled=fully_labelled, unscored=unscored)


def _make_row(letter: str, prompt_length: int, reply_length: int) -> Row:
    seed = ord(letter)
    length = prompt_length + reply_length
    # Each row starts with a token of its own (A with 5, B with 6, ...), so no two tokens have the same gradient.
    first_token = 5 + seed - ord("A")
    other_tokens = np.random.default_rng(seed).integers(FIRST_ORDINARY_ID, VOCAB_SIZE, length - 1)
    ids = [first_token, *other_tokens.tolist()]
    # The model predicts every other reply token correctly, so that an accuracy metric is not always 0.
    for position in range(max(prompt_length, 1), length):
        if (seed + position) % 2 == 1:
            ids[position] = most_likely_next_token(ids[:position])
    return Row(letter, tuple(ids), labelled=tuple(range(prompt_length, length)))

"""Build the token sequences that an audit trains on."""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from isograd.audit.offline.tiny_model import FIRST_ORDINARY_ID, VOCAB_SIZE, most_likely_next_token


@dataclass(frozen=True)
class Row:
    """Holds one sequence. `labelled` lists the positions whose label is not -100."""

    ids: tuple[int, ...]
    labelled: tuple[int, ...]

    @property
    def scored(self) -> tuple[int, ...]:
        """Return the labelled positions that survive the label shift, which drops position 0."""
        return tuple(position for position in self.labelled if position > 0)

    @property
    def fully_labelled(self) -> bool:
        """Return whether even the first token has a label, as in pre-training data."""
        return 0 in self.labelled

    @property
    def advantage(self) -> float:
        """Return an arbitrary non-zero advantage, whose size and sign vary between rows."""
        first_token = self.ids[0]
        sign = 1 if first_token % 2 == 0 else -1
        return sign * (1 + first_token / 16)

    def rejected(self) -> "Row":
        """Return the rejected side of the pair that chooses this row: the same prompt, and two other tokens."""
        prompt_length = min(self.scored, default=len(self.ids))
        ordinary_tokens = VOCAB_SIZE - FIRST_ORDINARY_ID
        reply = tuple(FIRST_ORDINARY_ID + (7 * token) % ordinary_tokens for token in self.ids[-2:])
        return Row(self.ids[:prompt_length] + reply, labelled=(prompt_length, prompt_length + 1))


class Target(NamedTuple):
    """Names what gets one weight in the loss: a scored token, or a whole preference pair, whose `position` is None."""

    row: Row
    position: int | None


def targets_of(row: Row, batch_kind: str) -> list[Target]:
    """Return the row's scored tokens or, in a preference batch, its one pair."""
    if batch_kind == "preference":
        return [Target(row, None)]
    return [Target(row, position) for position in row.scored]


@dataclass(frozen=True)
class ProbeRows:
    """Holds the rows that every probe is made from."""

    ragged: tuple[Row, ...]
    """These eight rows have replies of very different lengths."""
    small: tuple[Row, ...]
    """The first two ragged rows, with 1 and 3 scored tokens, are the smallest input that shows most faults."""
    fully_labelled: tuple[Row, ...]
    """These rows have no prompt, so a count taken before the label shift is too high."""
    unscored: Row
    """This row is a prompt with no reply."""


@cache
def probe_rows() -> ProbeRows:
    """Build the rows on first use: choosing their tokens runs the tiny model."""
    prompt_lengths, reply_lengths = (2, 2, 3, 2, 4, 2, 3, 2), (1, 3, 7, 2, 1, 5, 1, 4)
    ragged = tuple(map(_make_row, "ABCDEFGH", prompt_lengths, reply_lengths))
    fully_labelled = (_make_row("P", prompt_length=0, reply_length=2), _make_row("Q", prompt_length=0, reply_length=4))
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
    return Row(tuple(ids), labelled=tuple(range(prompt_length, length)))

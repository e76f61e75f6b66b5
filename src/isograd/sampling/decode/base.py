"""What the scheduler asks of a decoder, which turns requests into the logits of their next tokens."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from isograd.sampling.request import Request


class Decoder(Protocol):
    """A request is running from `admit` until `release`, and all running ones take each step together."""

    max_rows: int

    @property
    def nbytes(self) -> int:
        """What it holds even while nothing runs."""

    def admit(self, request: Request) -> bool:
        """Let it run, if there is room. There always is for a request that runs alone."""

    def can_step(self) -> bool:
        """Whether there is room for one more token of each running request."""

    def step(self, requests: Sequence[Request]) -> Tensor:
        """Take in each one's last token. Returns [requests, vocabulary]."""

    def release(self, request: Request) -> None:
        """It has ended, or has to wait."""

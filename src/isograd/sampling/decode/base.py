"""Define what the scheduler needs from a decoder."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from isograd.sampling.request import Request


class Decoder(Protocol):
    """Computes the next logits of all running requests together. A request runs from `admit` until `release`."""

    max_rows: int

    @property
    def nbytes(self) -> int:
        """Return the memory that the decoder holds even while no request runs."""

    def admit(self, request: Request) -> bool:
        """Start the request if there is room, and return whether there was. A request that runs alone always fits."""

    def can_step(self) -> bool:
        """Return whether there is room for one more token of each running request."""

    def step(self, requests: Sequence[Request]) -> Tensor:
        """Feed each request's last token to the model, and return logits of shape [requests, vocabulary]."""

    def release(self, request: Request) -> None:
        """Stop running a request, because it has ended or has to wait."""

"""Track one sample while it is being drawn: its tokens so far, its random numbers, and when it ends."""

import math
from collections.abc import Hashable, Iterable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from isograd.core.errors import InputError
from isograd.images.image import Image
from isograd.sampling.settings import Sample, Sampling
from isograd.sequences.replay import Supports, with_last_token_unrouted

Seed = int | Sequence[int]


class Request:
    """Holds one sample in progress.

    settings: the sampling settings, with the stop tokens and the length limit filled in.
    ids: the prompt, followed by the tokens drawn so far.
    images: those of the prompt, by their keys.
    uniform: the random number for the next token. It changes only when a token is added, so a step can be retried.
    version: the name of the weights that must write this sample.
    result: a future that is done once the sample has ended or failed, or its caller has cancelled it.
    is_complete: the last token has been drawn, and `finish` will set the result.
    """

    def __init__(
        self,
        prompt: np.ndarray,
        settings: Sampling,
        seed: Seed,
        version: Hashable,
        tokenizer: Any,
        images: Iterable[Image] = (),
    ) -> None:
        self.images = {image.key: image for image in images}
        self.ids, self.settings, self.version = prompt.copy(), settings, version
        self.result: Future[Sample] = Future()
        self._tokenizer = tokenizer
        self._random = np.random.default_rng(seed)
        self._tokens: list[int] = []
        self._logprobs: list[float] = []
        self._supports: list[np.ndarray] = []
        self._support_masses: list[float] = []
        self._routes: np.ndarray | None = None
        self._is_stopped = self.is_complete = False
        self.uniform = self._random.random()

    def append(self, token: int, logprob: float) -> None:
        """Add the token that was drawn."""
        if math.isnan(logprob):
            self.fail(InputError("the model's logits are NaN, so it cannot sample. If it was training, lower the rate"))
            return
        self.ids = np.append(self.ids, token)
        self._tokens.append(token)
        self._logprobs.append(logprob)
        self.uniform = self._random.random()
        self._is_stopped = token in (self.settings.stop_tokens or ()) or self._ends_in_stop_string()
        self.is_complete = self._is_stopped or len(self._tokens) >= self.settings.max_new_tokens

    def add_support(self, ids: np.ndarray, mass: float) -> None:
        """Record the tokens that the last token was drawn from, and their probability under the whole softmax."""
        self._supports.append(ids)
        self._support_masses.append(mass)

    def add_routes(self, routes: np.ndarray) -> None:
        """Record the routes of the first tokens. A token that was computed twice keeps those of the first time."""
        self._routes = routes if self._routes is None else np.concatenate([self._routes, routes[len(self._routes) :]])

    def finish(self) -> None:
        """Set the result of a request that is complete."""
        sample = Sample(
            self._tokens, self._logprobs, self._is_stopped, images=self.images, excluded=self.settings.excluded
        )
        if self._supports:
            sample = replace(sample, supports=Supports.of(self._supports), support_masses=self._support_masses)
        if self._routes is not None:
            sample = replace(sample, routes=with_last_token_unrouted(self._routes))
        with suppress(InvalidStateError):  # another thread has just cancelled it
            self.result.set_result(sample)

    def fail(self, error: BaseException) -> None:
        """End the request with this error, unless it has ended already."""
        with suppress(InvalidStateError):
            self.result.set_exception(error)

    def _ends_in_stop_string(self) -> bool:
        strings = self.settings.stop_strings
        if not strings:
            return False
        # A token holds at least one byte, so a string that has just appeared lies within this tail.
        tail = 1 + max(len(string.encode()) for string in strings)
        text = self._tokenizer.decode(self._tokens[-tail:])
        return any(string in text for string in strings)

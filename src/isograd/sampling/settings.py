"""Define the settings that a sampler takes, and the sample that it returns."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import ArrayLike

from isograd.core.errors import require
from isograd.images.image import Image
from isograd.sequences.example import Example
from isograd.sequences.replay import Supports


@dataclass(frozen=True)
class Sampling:
    """Says how to sample. The temperature applies first, then `top_k`, then `top_p`. Temperature 0 is greedy.

    stop_tokens: the ids that end a reply. By default these are the model's end-of-sequence tokens.
    stop_strings: the strings that end a reply. The sampler needs a tokenizer for these.
    record_supports: return the tokens that `top_k` and `top_p` left at each step, so that training can use them too.
    excluded: the ids that are never drawn.
    """

    max_new_tokens: int = 256
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    stop_tokens: tuple[int, ...] | None = None
    stop_strings: tuple[str, ...] = ()
    record_supports: bool = False
    excluded: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        require(self.max_new_tokens > 0, "max_new_tokens must be positive")
        require(0 <= self.temperature < math.inf, "temperature cannot be negative")
        require(self.top_k is None or self.top_k > 0, "top_k must be positive")
        require(0 < self.top_p <= 1, "top_p must be above 0 and at most 1")
        usable = not isinstance(self.stop_strings, str) and all(self.stop_strings)
        require(usable, "stop_strings must be a tuple of non-empty strings")
        require(self.top_k or not self.record_supports, "record_supports needs a top_k, which limits their size")


@dataclass(frozen=True)
class Sample:
    """Holds one sampled reply: its tokens, their log-probabilities, and whether it stopped by itself.

    tokens: the ids that were drawn, including the stop token or stop string.
    logprobs: each token's log-probability after temperature, top-k and top-p. For greedy sampling it is the model's
        own.
    stopped: false if the reply was cut off by a length limit.
    supports, support_masses: if they were recorded, the tokens that each token was drawn from, and their probability
        under the whole softmax. vLLM does not report the masses.
    routes: if they were recorded, the experts of each token of the prompt and the reply.
    images, excluded: the prompt's images by their keys, and the ids that could not be drawn.
    """

    tokens: list[int]
    logprobs: list[float]
    stopped: bool
    supports: Supports | None = field(default=None, compare=False, repr=False)
    support_masses: list[float] | None = field(default=None, compare=False, repr=False)
    routes: np.ndarray | None = field(default=None, compare=False, repr=False)
    images: Mapping[int, Image] = field(default_factory=dict, compare=False, repr=False)
    excluded: tuple[int, ...] = field(default=(), repr=False)

    def as_example(self, prompt: ArrayLike, weight: float = 1.0, group: int | None = None) -> Example:
        """Return an example that scores this reply to `prompt` as it was drawn: on its supports, with its routes, and
        with the input `sampler_logprobs`.
        """
        example = Example.from_calls([(prompt, self.tokens)], weight, group)
        example = replace(example, images=self.images, excluded=self.excluded)
        return replace(example, supports=self.supports, routes=self.routes).with_inputs(sampler_logprobs=self.logprobs)

"""Define the settings that a sampler takes, and the sample that it returns."""

import math
from dataclasses import dataclass

from isograd.core.errors import require


@dataclass(frozen=True)
class Sampling:
    """Says how to sample. The temperature applies first, then `top_k`, then `top_p`. Temperature 0 is greedy.

    stop_tokens: the ids that end a reply. By default these are the model's end-of-sequence tokens.
    stop_strings: the strings that end a reply. The sampler needs a tokenizer for these.
    """

    max_new_tokens: int = 256
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    stop_tokens: tuple[int, ...] | None = None
    stop_strings: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        require(self.max_new_tokens > 0, "max_new_tokens must be positive")
        require(0 <= self.temperature < math.inf, "temperature cannot be negative")
        require(self.top_k is None or self.top_k > 0, "top_k must be positive")
        require(0 < self.top_p <= 1, "top_p must be above 0 and at most 1")
        usable = not isinstance(self.stop_strings, str) and all(self.stop_strings)
        require(usable, "stop_strings must be a tuple of non-empty strings")


@dataclass(frozen=True)
class Sample:
    """Holds one sampled reply: its tokens, their log-probabilities, and whether it stopped by itself.

    tokens: the ids that were drawn, including the stop token or stop string.
    logprobs: each token's log-probability after temperature, top-k and top-p. For greedy sampling it is the model's
        own.
    stopped: false if the reply was cut off by a length limit.
    """

    tokens: list[int]
    logprobs: list[float]
    stopped: bool

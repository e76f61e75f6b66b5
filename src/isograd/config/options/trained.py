"""The options of the commands that use a trained model: `isograd eval`, `export` and `chat`."""

from collections.abc import Iterator
from typing import Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from isograd.config.base import Names, Options
from isograd.config.options.data import RecordOptions, SourceOptions, TokenizerOptions
from isograd.config.options.rewards import RewardOptions
from isograd.config.options.training import (
    ModelOptions,
    Quantization,
    QuantizeOptions,
    QuantizeOthersOptions,
    StoredType,
)


class InferenceOptions(ModelOptions):
    """How a model runs where nothing trains."""

    activation_checkpointing: bool = False
    """Refused, since nothing trains."""

    def mistakes(self) -> Iterator[str]:
        """See `Options.mistakes`."""
        yield from super().mistakes()
        if self.activation_checkpointing:
            yield "activation_checkpointing saves memory only in training: remove it"


class DrawOptions(Options):
    """How replies are sampled."""

    max_new_tokens: PositiveInt | None = None
    """Longest reply. In an episode, that of each model call. Default: 256."""
    temperature: NonNegativeFloat | None = None
    """0 is greedy. Default: 0, but 1 for several --samples."""
    top_k: PositiveInt | None = None
    """Sample from this many likeliest tokens only."""
    top_p: float | None = Field(None, gt=0, le=1)
    """Sample from the likeliest tokens that add up to this."""
    stop: Names | None = None
    """Strings that end a reply."""
    seed: NonNegativeInt = 0
    """Decides every sample."""

    def mistakes(self) -> Iterator[str]:
        """See `Options.mistakes`."""
        yield from super().mistakes()
        yield from self.only_with(self.resolved().temperature, "a temperature above 0", "top_k", "top_p")

    def defaults(self) -> dict[str, Any]:
        """See `Options.defaults`."""
        return super().defaults() | {"max_new_tokens": 256, "temperature": 0.0, "top_p": 1.0}


class EvalConfig(RewardOptions, DrawOptions, QuantizeOthersOptions, InferenceOptions, RecordOptions):
    """Measure a model on held-out data: its loss or, with a reward, the mean reward and pass@k."""

    samples: PositiveInt | None = None
    """Replies to each prompt, from which pass@k is estimated for k up to this. Default: 1."""
    pass_reward: float | None = None
    """A reply passes if its reward is at least this. Default: 1."""
    method: Literal["sft", "dpo", "kto", "reward"] | None = None
    """Whose loss to give. Default: reward for a reward model, dpo with --reference, and otherwise sft."""
    reference: str | None = None
    """The model that the loss of dpo or kto measures from."""
    beta: PositiveFloat | None = None
    """Of that loss. Default: 0.1."""
    json_output: bool = Field(False, alias="json")
    """Print one JSON object."""

    def mistakes(self) -> Iterator[str]:
        """See `Options.mistakes`."""
        yield from super().mistakes()
        sampling = ("samples", "pass_reward", "max_new_tokens", "temperature", "stop", "tools", "reward_timeout")
        yield from self.only_with(self.has_reward, "reward, env or agent", *sampling)
        if self.has_reward and (for_a_loss := self.stated("method", "reference", "beta")):
            yield f"{' and '.join(for_a_loss)} applies to a loss, not to a reward: remove it"
        elif self.method in ("dpo", "kto") and not self.reference:
            yield f"the loss of {self.method} needs reference: the model that its run started from"
        elif self.method in ("sft", "reward"):
            yield from self.only_with(False, "method dpo or kto", "reference", "beta")
        else:
            yield from self.only_with(self.reference, "reference", "beta")
        if self.temperature == 0 and (self.samples or 1) > 1:
            yield "at temperature 0 all samples of a prompt are the same: raise it, or remove samples"

    def defaults(self) -> dict[str, Any]:
        """See `Options.defaults`."""
        return super().defaults() | {"samples": 1, "pass_reward": 1.0, "temperature": float((self.samples or 1) > 1)}


class ExportConfig(QuantizeOptions, SourceOptions):
    """Write a whole model that transformers or vLLM can serve: an adapter is folded in, and the weights are cast."""

    model: str
    """A run folder, one of its checkpoints, an adapter or a whole model."""
    output: str
    """A folder that is new or empty."""
    dtype: StoredType = "published"
    """Of the weights. published is the type that the model had before any run."""
    quantize: Quantization | None = None
    """First round the base as training with this flag does. Default: as it was trained. The export is not quantised."""


class ChatConfig(DrawOptions, QuantizeOptions, InferenceOptions, TokenizerOptions):
    """Talk to a model: each line is a message. /reset starts again, and Ctrl-D ends."""

    system: str | None = None
    """A system message."""

"""Declare the options of the commands that use a trained model: `isograd eval`, `export` and `chat`."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from typing_extensions import override

from isograd.config.base import EXAMPLE_MODEL, Names, Options
from isograd.config.options.data import MetricsByOptions, RecordOptions, SourceOptions, TokenizerOptions
from isograd.config.options.rewards import PlayerOptions
from isograd.config.options.training import (
    ModelOptions,
    Quantization,
    QuantizeOptions,
    QuantizeOthersOptions,
    StoredType,
)


class InferenceOptions(ModelOptions):
    """Says how a model runs in the commands that do not train."""

    rejected_options = ("activation_checkpointing",)
    activation_checkpointing: bool = False

    @override
    def mistakes(self) -> Iterator[str]:
        yield from super().mistakes()
        if self.activation_checkpointing:
            yield "activation_checkpointing saves memory only in training: remove it"


class DrawOptions(Options):
    """Says how replies are sampled in the commands that do not train."""

    max_new_tokens: PositiveInt | None = None
    """The longest reply, in tokens. In an episode, it limits each model call. Default: 256."""
    temperature: NonNegativeFloat | None = None
    """The temperature of sampling. Default: 0, which is greedy, but 1 for several --samples."""
    top_k: PositiveInt | None = None
    """Sample only from the N likeliest tokens."""
    top_p: float | None = Field(None, gt=0, le=1)
    """Sample only from the likeliest tokens whose probabilities sum to X."""
    stop: Names | None = None
    """Strings that end a reply."""
    seed: NonNegativeInt = 0
    """Seeds all sampling."""

    @override
    def mistakes(self) -> Iterator[str]:
        yield from super().mistakes()
        yield from self.only_with(self.resolved().temperature, "a temperature above 0", "top_k", "top_p")

    @override
    def defaults(self) -> dict[str, Any]:
        return super().defaults() | {"max_new_tokens": 256, "temperature": 0.0, "top_p": 1.0}


class EvalConfig(PlayerOptions, MetricsByOptions, DrawOptions, QuantizeOthersOptions, InferenceOptions, RecordOptions):
    """Measure a model's loss on held-out data or, given a reward, its mean reward and pass@k."""

    common_options = "model data reward samples max_new_tokens output json"
    help_example = f"""
        echo '{{"question": "What is 2 + 2? Give only the number.", "answer": "4"}}' > example.jsonl
        isograd eval --model {EXAMPLE_MODEL} --data example.jsonl --reward exact_match --max-new-tokens 16
    """

    data: Names = Field([])
    """JSONL, JSON, Parquet, CSV or TSV files, folders or patterns; or Hub data sets, as OWNER/NAME[:SUBSET[:SPLIT]].
    Required, unless --env makes its own tasks."""
    output: str | None = Field(None, title="FILE.jsonl")
    """Write a row for each record to this new file: its replies, scores and pass rate, or its loss."""
    samples: PositiveInt | None = None
    """Replies sampled for each prompt. pass@k is estimated for k up to N. Default: 1."""
    method: Literal["sft", "dpo", "kto", "reward"] | None = None
    """The loss to measure. Default: reward for a reward model, dpo with --reference, and otherwise sft."""
    reference: str | None = None
    """The reference model of the dpo or kto loss."""
    beta: PositiveFloat | None = None
    """How closely the model keeps to the reference. Default: 0.1."""
    json_output: bool = Field(False, alias="json")
    """Print the result as JSON."""

    @override
    def mistakes(self) -> Iterator[str]:
        yield from super().mistakes()
        sampling = ("samples", "max_new_tokens", "temperature", "stop", "tools", "mcp", "reward_timeout")
        if not self.data and not self.env:
            yield "--data is required, unless an environment makes its own tasks"
        if self.output is not None and not self.output.endswith(".jsonl"):
            yield "output must name a file that ends in .jsonl"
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

    @override
    def defaults(self) -> dict[str, Any]:
        temperature = 1.0 if (self.samples or 1) > 1 else 0.0
        return super().defaults() | {"samples": 1, "pass_reward": 1.0, "temperature": temperature}


class ExportConfig(QuantizeOptions, SourceOptions):
    """Write a whole model, with any adapter merged in, that transformers or vLLM can serve."""

    common_options = "model output dtype push"
    help_example = "isograd export --model runs/my-run --output my-model"

    model: str
    """A run folder, one of its checkpoints, an adapter or a whole model."""
    output: str | None = None
    """The folder to write, which must be new or empty, or a new FILE.gguf for llama.cpp. Required, unless --push is
    given."""
    push: Annotated[str, Field(pattern=r"^\w[\w.-]*/\w[\w.-]*$")] | None = Field(None, title="OWNER/NAME")
    """Upload the export to this repository on the Hub."""
    public: bool = False
    """Let anyone see what --push uploads."""
    dtype: StoredType = "published"
    """The precision of the exported weights. published is the original model's."""
    quantize: Quantization | None = None
    """Round the base as quantised training does, before merging. Default: as trained. The export is not quantised."""

    @override
    def mistakes(self) -> Iterator[str]:
        yield from super().mistakes()
        yield from self.only_with(self.push, "push", "public")
        if not (self.output or self.push):
            yield "--output is required, unless --push is given"


class ChatConfig(DrawOptions, QuantizeOptions, InferenceOptions, TokenizerOptions):
    """Talk to a model. Each line is a message, /reset starts again, and Ctrl-D ends the chat."""

    common_options = "model system temperature max_new_tokens"
    help_example = f"isograd chat --model {EXAMPLE_MODEL}"

    system: str | None = None
    """The system message."""

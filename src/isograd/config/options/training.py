"""Declare the options that all training methods share."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)
from typing_extensions import override

from isograd.config.base import ONE_OR_MORE, Names, Options
from isograd.config.options.data import DataOptions, MetricsByOptions, SourceOptions
from isograd.core.errors import require
from isograd.runs.reader import adapter_options
from isograd.runs.result_record import record_of

Fraction = Annotated[float, Field(ge=0, lt=1)]
CountOrAuto = Annotated[PositiveInt | None, BeforeValidator(lambda value: None if value == "auto" else value)]
Quantization = Literal["nf4", "int8", "none"]
_EITHER_OR = (
    ("steps", "epochs"),
    ("resume", "overwrite"),
    ("eval_data", "eval_split"),
    ("warmup_steps", "warmup_ratio"),
)
StoredType = Literal["published", "float32", "bfloat16", "float16"]


class ModelOptions(SourceOptions):
    """Says how a model runs, in the trainer and in the server."""

    device: str | None = None
    """cpu, cuda or cuda:N. Default: a GPU if there is one."""
    dtype: Literal["float32", "bfloat16", "float64"] | None = None
    """The precision of the layers. Gradients are float32 or wider. Default: bfloat16 on a GPU, else float32."""
    micro_batch_tokens: PositiveInt | None = None
    """Tokens in one micro-batch. Default: what fits, up to 1024 on a CPU and 8192 on a GPU."""
    share_prefixes: bool = True
    """Compute a prefix that several sequences share only once."""
    activation_checkpointing: bool | None = None
    """Recompute layers in the backward pass: less memory, a third more time. Default: only if memory is short."""
    compile: bool | None = None
    """Run the layers under torch.compile. Default: on a CPU, if the run is long enough to gain."""
    rank_timeout: PositiveFloat = 1800
    """Seconds that a rank waits for the others before it ends the job."""


class QuantizeOptions(Options):
    """Adds quantisation, for the commands that can leave the base model's weights frozen."""

    quantize: Quantization | None = None
    """Store the frozen linear layers in 4 or 8 bits. Default: as the adapter in --model was trained."""

    @model_validator(mode="before")
    @classmethod
    def _take_quantize_of_adapter(cls, options: dict[str, Any]) -> dict[str, Any]:
        """Default to the quantisation that the adapter in --model was trained with."""
        trained_with = record_of(options["model"]).quantize if isinstance(options.get("model"), str) else None
        if not trained_with:
            return options
        merges_adapter = str(options.get("lora_rank")) == "0"
        require(
            not (merges_adapter and options.get("quantize") == "none"),
            f"lora_rank 0 merges the adapter into a base that is rounded to {trained_with}. To keep the base "
            "unrounded, first run isograd export --quantize none",
        )
        if merges_adapter or "quantize" in options:
            return options
        for_others = {"quantize_others": False} if "quantize_others" in cls.model_fields else {}
        return {"quantize": trained_with} | for_others | options

    @field_validator("quantize")
    @classmethod
    def _none_is_off(cls, kind: Quantization | None) -> Quantization | None:
        return None if kind == "none" else kind

    @override
    def mistakes(self) -> Iterator[str]:
        yield from super().mistakes()
        if self.quantize and getattr(self, "compile", False):
            yield "compile does not cover quantize, since it may keep every layer's expanded weights: remove it"


class QuantizeOthersOptions(QuantizeOptions):
    """Extends quantisation to the further models that a command may load."""

    quantize_others: bool = True
    """Apply --quantize to a reference, teacher or reward model too. Off if --quantize came from --model."""


class TrainConfig(MetricsByOptions, QuantizeOthersOptions, ModelOptions, DataOptions):
    """Holds the options for the run folder, the schedule, the optimiser and LoRA."""

    data_weights: list[PositiveFloat] | None = None
    """For each entry of --data, its share of the records drawn. Default: each record equally often."""
    eval_split: PositiveFloat | None = None
    """Hold out this share of --data (or, from 1 up, this many records), in place of --eval-data."""
    eval_every: PositiveInt | None = None
    """Also evaluate every N steps. With --keep-best, the default is a tenth of the run."""
    keep_best: str | None = None
    """Also save the best model in best/, by this held-out metric: eval_loss, eval_reward, max:NAME or min:NAME."""
    output: str | None = None
    """The run folder. Default: runs/METHOD-DATE-TIME."""
    overwrite: bool = False
    """Replace the run in --output, once the new run has taken a step."""
    dry_run: bool = False
    """Check the data, print the layout and the memory plan, and stop. Loads no weights, and writes no run folder."""
    save_every: PositiveInt | None = None
    """Save a checkpoint every N steps and at the end. One is saved about every ten minutes anyway."""
    keep_checkpoints: PositiveInt = 1
    """Keep this many of the latest checkpoints."""
    save_dtype: StoredType | None = None
    """The precision of saved whole models. published is the original model's. Default: float32, as trained."""
    resume: bool = False
    """Continue the run in --output from its checkpoint. Options default to that run's own."""
    shard: bool | None = None
    """Shard weights, gradients and optimiser over the ranks with FSDP2. Default: unless they fit whole on each."""
    expert_parallel: CountOrAuto = Field(None, title="N|auto")
    """Split a mixture's experts over groups of this many ranks. Default: auto, the fastest layout that fits."""
    replicas: CountOrAuto = Field(None, title="N|auto")
    """The number of groups of ranks that each shard a whole model. Default: auto, the fastest layout that fits."""
    ranks: PositiveInt | None = None
    """With --dry-run, plan for this many GPUs in hosts of eight, and not for this machine."""
    gpu_gib: Annotated[float, Field(gt=1)] | None = None
    """With --ranks, the memory of each GPU. Default: 80."""
    context_parallel: PositiveInt = 1
    """The number of ranks that share each micro-batch's tokens."""
    bitwise: bool = False
    """Get bit-identical weights for any --micro-batch-tokens and number of ranks. Slower, and not sharded."""
    threads: PositiveInt | None = None
    """CPU threads for each rank. Default: torch's choice, or 1 with --bitwise, whose results depend on it."""
    steps: PositiveInt | None = None
    """Optimiser steps to take."""
    epochs: PositiveFloat | None = None
    """Passes over the data, such as 3 or 0.5, in place of --steps. Default: 1."""
    batch_size: PositiveInt = 16
    """Records (examples or pairs) in one step, over all ranks."""
    shuffle: bool = True
    """Shuffle the data for each epoch."""
    seed: NonNegativeInt = 0
    """Seeds the data order, LoRA's initial weights and all sampling."""
    trackers: Annotated[list[Literal["tensorboard", "wandb"]], ONE_OR_MORE] | None = None
    """Also send the metrics to these trackers."""
    log_tokens: bool = False
    """Also log each scored token's entropy, ratio and derivative of the loss. It costs one more forward pass."""

    optimizer: Literal["adamw", "adamw8bit", "muon", "sgd"] = "adamw"
    """The optimiser. muon updates the layers' matrices, and leaves the rest to adamw."""
    lr: NonNegativeFloat | None = None
    """Learning rate. Default: 1e-5 for sft and reward, 1e-6 for the others, and ten times that with LoRA."""
    warmup_steps: NonNegativeInt = 0
    """Steps over which the learning rate rises to --lr."""
    warmup_ratio: Annotated[float, Field(ge=0, le=1)] | None = None
    """The share of the run's steps that are warm-up, in place of --warmup-steps."""
    lr_decay: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate falls towards --min-lr after the warm-up."""
    min_lr: NonNegativeFloat | None = None
    """The learning rate that --lr-decay falls towards. Default: 0."""
    weight_decay: NonNegativeFloat = 0.0
    """Weight decay for matrices. Norms and biases get none."""
    adam_betas: tuple[Fraction, Fraction] | None = None
    """Adam's two betas. Default: 0.9 0.999."""
    adam_eps: PositiveFloat | None = None
    """Adam's epsilon. Default: 1e-8."""
    momentum: Fraction | None = None
    """Momentum. Default: 0 for sgd, 0.95 for muon."""
    max_grad_norm: NonNegativeFloat = 1.0
    """Clip the whole step's gradient to this norm. 0 switches clipping off."""

    train_tower: Literal["projector", "all"] | None = None
    """Also train the projector from the vision tower to the text model, or all of that tower. Default: neither."""

    lora_rank: NonNegativeInt = 0
    """Train a LoRA adapter of this rank. Default: the rank of the adapter in --model, whose training then continues,
    and otherwise 0, which trains all weights."""
    lora_alpha: PositiveFloat | None = None
    """The adapter is scaled by alpha / rank. Default: 32."""
    lora_targets: Names | None = None
    """The layers to adapt. Default: all-linear, meaning any experts and every linear layer but the head."""
    lora_tokens: Names | None = None
    """Also train these tokens' embeddings. Default: the data's added tokens that the base lacks or never trained."""
    lora_whole: Names | None = None
    """Also train these modules whole, and save them with the adapter, as PEFT's modules_to_save does."""
    lora_dropout: Fraction | None = None
    """Dropout before the adapter. The gradient is then independent of the micro-batches only on average."""
    merge_lora: bool = False
    """Also save merged/, a whole model with the adapter merged in."""

    @model_validator(mode="before")
    @classmethod
    def _take_rank_of_adapter(cls, options: dict[str, Any]) -> dict[str, Any]:
        if "lora_rank" in options or not isinstance(options.get("model"), str):
            return options
        adapter = adapter_options(options["model"])
        return options | {"lora_rank": adapter.get("r")} if adapter else options

    @model_validator(mode="before")
    @classmethod
    def _plan_for_other_gpus_needs_none(cls, options: dict[str, Any]) -> dict[str, Any]:
        return options | {"device": "cpu"} if options.get("ranks") else options

    @property
    def adapter(self) -> dict[str, Any] | None:
        """Return the contents of adapter_config.json, if the run continues to train the adapter in --model."""
        return adapter_options(self.model) if self.lora_rank else None

    @property
    def may_shard(self) -> bool:
        """Return whether the options let the ranks shard the weights. bitsandbytes' optimiser needs them whole."""
        return self.shard is not False and not self.bitwise and self.optimizer != "adamw8bit"

    @property
    def has_held_out(self) -> bool:
        """Return whether there is data to evaluate on."""
        return bool(self.eval_data or self.eval_split)

    @property
    def best_metric(self) -> tuple[str, int]:
        """Return --keep-best's metric without `eval_`, and 1 if more is better, -1 if less is, or 0 if unknown."""
        direction, _, name = (self.keep_best or "").rpartition(":")
        name = name.removeprefix("eval_")
        if direction:
            return name, {"max": 1, "min": -1}.get(direction, 0)
        kind = name.rpartition("/")[2] if name.startswith("by/") else name.partition("/")[0]
        if kind in ("reward", "accuracy", "margin") or kind.startswith("pass@"):
            return name, 1
        return name, -1 if name.endswith("loss") else 0

    @override
    def mistakes(self) -> Iterator[str]:
        yield from super().mistakes()
        yield from self._mistakes_in_data()
        yield from self._mistakes_in_lora()
        yield from self._mistakes_in_layout()
        for first, second in _EITHER_OR:
            if getattr(self, first) and getattr(self, second):
                yield f"give {first} or {second}, not both"
        yield from self.only_with(self.lr_decay != "constant", "lr_decay linear or cosine", "min_lr")
        if self.min_lr and self.min_lr > (self.resolved().lr or 0):
            yield f"min_lr is above lr, which is {self.resolved().lr:g}. It is a rate, and not a share of lr"
        if self.resume and not self.output:
            yield "resume needs --output, the folder of the run"
        yield from self.only_with(self.optimizer != "sgd", "optimizer adamw", "adam_betas", "adam_eps")
        yield from self.only_with(self.optimizer in ("sgd", "muon"), "optimizer sgd or muon", "momentum")
        if self.optimizer == "adamw8bit" and self.dtype == "float64":
            yield "optimizer adamw8bit does not cover dtype float64: change one of them"
        if self.bitwise and self.context_parallel > 1:
            yield "bitwise does not cover context_parallel: remove one of them"
        if self.bitwise and self.compile:
            yield "bitwise does not cover compile, whose kernels depend on the first sizes seen: remove one of them"
        if self.bitwise and self.resolved().lora_dropout:
            yield "bitwise does not cover lora_dropout: remove one of them"

    def _mistakes_in_data(self) -> Iterator[str]:
        yield from self.only_with(self.has_held_out, "eval_data or eval_split", "eval_every", "keep_best")
        if self.data_weights is not None and len(self.data_weights) != len(self.data):
            yield f"data_weights needs one weight for each of the {len(self.data)} entries of data"
        if self.eval_split and self.eval_split > 1 and self.eval_split % 1:
            yield "eval_split must be a share below 1, or a whole number of records"
        name, direction = self.best_metric
        if self.keep_best is not None and not direction:
            yield f"keep_best cannot tell whether more is better: write max:eval_{name} or min:eval_{name}"

    def _mistakes_in_layout(self) -> Iterator[str]:
        yield from self.only_with(self.dry_run, "dry_run", "ranks")
        yield from self.only_with(self.ranks, "ranks", "gpu_gib")
        splits_experts = (self.expert_parallel or 1) > 1
        if not self.may_shard and (splits_experts or self.replicas):
            yield "expert_parallel and replicas shard the weights, which --no-shard, bitwise and adamw8bit rule out"
        if self.shard and self.optimizer == "adamw8bit":
            yield "bitsandbytes' optimiser cannot update sharded weights: remove shard, or choose another optimizer"
        if splits_experts and self.compile:
            yield "compile does not cover expert_parallel: remove one of them"

    def _mistakes_in_lora(self) -> Iterator[str]:
        options = ("lora_alpha", "lora_targets", "lora_tokens", "lora_whole", "lora_dropout", "merge_lora", "quantize")
        yield from self.only_with(self.lora_rank, "lora_rank", *options)
        yield from self.only_with(not self.lora_rank or self.merge_lora, "merge_lora, or without LoRA", "save_dtype")
        if adapter := self.adapter:
            if self.lora_whole:
                yield "training goes on in the adapter, with the whole modules that it has: remove lora_whole"
            for name, key in (("lora_rank", "r"), ("lora_alpha", "lora_alpha")):
                if getattr(self, name) not in (None, adapter.get(key)):
                    yield (
                        f"training goes on in the adapter, whose {name} is {adapter.get(key)}: remove {name}. "
                        "For a new adapter, first merge that one with isograd export"
                    )

    @override
    def defaults(self) -> dict[str, Any]:
        defaults = super().defaults()
        if not self.steps:
            defaults["epochs"] = 1.0
        if self.bitwise:
            defaults["threads"] = 1
        if self.ranks:
            defaults["gpu_gib"] = 80.0
        if self.lora_rank:
            adapter = self.adapter or {}
            defaults["lora_alpha"] = float(adapter.get("lora_alpha", 32))
            defaults["lora_dropout"] = float(adapter.get("lora_dropout", 0))
        if self.optimizer != "sgd":
            defaults |= {"adam_betas": (0.9, 0.999), "adam_eps": 1e-8}
        if self.optimizer in ("sgd", "muon"):
            defaults["momentum"] = 0.95 if self.optimizer == "muon" else 0.0
        return defaults

"""Check that the flags with which a vLLM server was started suit a run. Each problem is reported with its fix."""

import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import safe_open

from isograd.sampling.settings import Sampling

_MAX_LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # the values that --max-lora-rank takes
_MIN_TEMPERATURE = 0.01  # vLLM silently raises any lower temperature to this one
# vLLM fuses these layers, and --lora-target-modules takes either name.
_FUSED_NAMES = dict.fromkeys(("q_proj", "k_proj", "v_proj"), "qkv_proj")
_FUSED_NAMES |= dict.fromkeys(("gate_proj", "up_proj"), "gate_up_proj")


@dataclass(frozen=True)
class Needs:
    """Says what a run will ask of a server. `longest_sequence` is the most tokens of a prompt and its reply."""

    settings: Sampling
    longest_sequence: int
    lora_rank: int = 0


@dataclass(frozen=True)
class AdapterShape:
    """Holds a LoRA adapter's largest rank and, if they are known, the short names of the modules that it adapts."""

    rank: int
    modules: Collection[str] = ()

    @property
    def max_lora_rank(self) -> int | None:
        """Return the smallest value of vLLM's --max-lora-rank that takes this adapter, or None if none does."""
        return next((rank for rank in _MAX_LORA_RANKS if rank >= self.rank), None)

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Read the shape of an adapter that PEFT has saved."""
        config = json.loads((folder / "adapter_config.json").read_text())
        with safe_open(folder / "adapter_model.safetensors", "pt") as file:
            names = file.keys()
        paths = {name.partition(".lora_")[0].removesuffix(".base_layer") for name in names}
        rank_pattern = config.get("rank_pattern") or {}
        rank = max([config["r"], *rank_pattern.values()])
        return cls(rank, sorted({path.rpartition(".")[2] for path in paths}))


@dataclass(frozen=True)
class Limits:
    """Holds what a server has reported about itself. Anything that it has not reported is assumed to be fine.

    max_length: the most tokens of a prompt and its reply together.
    config, environment: the `vllm_config` and `vllm_env` fields of /server_info.
    has_sent_support: a reply has come with its support, which shows that flag even without /server_info.
    """

    max_length: int | None = None
    config: dict[str, Any] = field(default_factory=dict)
    environment: dict[str, Any] = field(default_factory=dict)
    has_sent_support: bool = False

    @property
    def dtype(self) -> torch.dtype | None:
        """Return the dtype in which the server holds its weights, if it is known."""
        name = self._model_config.get("dtype", "").removeprefix("torch.")
        return getattr(torch, name, None)

    @property
    def returns_supports(self) -> bool:
        """Return whether the server reports the tokens that top-k and top-p kept. It then needs a top-k every time."""
        return self.has_sent_support or bool(self._model_config.get("return_sampling_mask"))

    @property
    def returns_routes(self) -> bool:
        """Return whether the server reports the experts of each token."""
        return bool((self.config.get("aux_output_config") or {}).get("enable_return_routed_experts"))

    @property
    def takes_transfers(self) -> bool:
        """Return whether the server takes whole weights over NCCL, and not from files alone."""
        return (self.config.get("weight_transfer_config") or {}).get("backend") == "nccl"

    @property
    def serves_adapters(self) -> bool:
        """Return whether the server was started with --enable-lora."""
        return bool(self.config.get("lora_config"))

    @property
    def _model_config(self) -> dict[str, Any]:
        return self.config.get("model_config") or {}

    def sampling_problems(self, needs: Needs) -> Iterator[str]:
        """Yield the reasons why the server would reject these settings, or sample from another distribution."""
        settings, longest_sequence = needs.settings, needs.longest_sequence
        if self.max_length and longest_sequence > self.max_length:
            yield (
                f"a prompt and its reply take up to {longest_sequence} tokens, and it allows {self.max_length}: start "
                f"it with --max-model-len {longest_sequence}, or give the run --max-length {self.max_length}"
            )
        if 0 < settings.temperature < _MIN_TEMPERATURE:
            yield f"it cannot sample below a temperature of {_MIN_TEMPERATURE}: raise --temperature"
        for kind, count, variable in (
            ("stop strings", len(settings.stop_strings), "VLLM_MAX_STOP_STRINGS"),
            ("stop tokens", len(settings.stop_tokens or ()), "VLLM_MAX_STOP_TOKEN_IDS"),
        ):
            limit = self.environment.get(variable, count)
            if count > limit:
                yield f"the run has {count} {kind}, and it allows {limit}: start it with {variable}={count}"

        model = self._model_config
        if model.get("logprobs_mode", "processed_logprobs") != "processed_logprobs":
            yield f"it reports {model['logprobs_mode']}: start it with --logprobs-mode processed_logprobs"
        if settings.stop_strings and model.get("skip_tokenizer_init"):
            yield "stop strings need a tokenizer: start it without --skip-tokenizer-init"

        if self.config and settings.record_supports and not self.returns_supports:
            yield "with --top-k or --top-p, it must say which tokens it kept: start it with --return-sampling-mask"
        if self.returns_supports and not settings.top_k:
            yield "it takes only requests with a top-k: start it without --return-sampling-mask, or add --top-k"

        # A request cannot override either of the next two settings.
        if model.get("logits_processors"):
            yield "it changes the logits: start it without --logits-processors"
        if (self.config.get("watermark_config") or {}).get("enforce"):
            yield "it enforces a watermark, which changes the samples: start it without --watermark-config"

        if _applies_lora_to("lm_head", self.config.get("lora_config") or {}):  # it would not score a prompt's tokens
            yield (
                "its weights cannot be verified: start it without --enable-lora-embedding-modules, and "
                "without lm_head in --lora-target-modules"
            )

    def adapter_problems(self, adapter: AdapterShape) -> Iterator[str]:
        """Yield the reasons why the server would reject this adapter, or ignore a part of it."""
        if not self.config:
            return
        replicas = (self.config.get("parallel_config") or {}).get("data_parallel_size", 1)
        if replicas > 1 and not self.environment.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING", True):
            yield (
                "it cannot be sent an adapter, which vLLM limits under --data-parallel-size: start one server for each "
                "replica, with VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, and give all their addresses to --sampler-url"
            )
        elif not self.environment.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING", True):
            yield "it cannot be sent an adapter: start it with VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"
        lora = self.config.get("lora_config") or {}
        needed_rank = adapter.max_lora_rank
        if needed_rank is None:
            yield f"it takes no LoRA rank above {_MAX_LORA_RANKS[-1]}: lower --lora-rank"
        elif not lora:
            yield f"it serves no adapters: start it with --enable-lora --max-lora-rank {needed_rank}"
        elif adapter.rank > lora["max_lora_rank"]:
            yield f"it takes LoRA ranks up to {lora['max_lora_rank']}: start it with --max-lora-rank {needed_rank}"

        if "lm_head" in adapter.modules:
            yield "its weights cannot be verified with an adapter on lm_head: remove it from --lora-targets"
        elif not all(_applies_lora_to(module, lora) for module in adapter.modules):
            modules = " ".join(adapter.modules)
            yield f"it would leave out a part of the adapter: start it with --lora-target-modules {modules}"


def _applies_lora_to(module: str, lora_config: dict[str, Any]) -> bool:
    """Return whether vLLM applies LoRA to this module. If not, it silently samples without that part."""
    targets = lora_config.get("target_modules")
    if targets is not None:
        return module in targets or _FUSED_NAMES.get(module) in targets
    return module not in ("embed_tokens", "lm_head") or lora_config.get("enable_embedding_modules", False)

"""Decide which weights a client trains."""

from dataclasses import dataclass
from typing import Any, Self

from isograd.core.errors import require
from isograd.lora.targets import LoraTargets
from isograd.server.requests import Lora

_TINKER_ALPHA = 32
_XORL_ALPHA = 16


@dataclass(frozen=True)
class AdapterSpec:
    """Describes a LoRA adapter on these targets. Rank 0 stands for all of the model's own weights."""

    rank: int
    alpha: float = 0.0
    targets: tuple[str, ...] = ()

    @classmethod
    def from_header(cls, header: dict[str, Any]) -> Self:
        """Return the spec of the adapter that a checkpoint holds."""
        stored = header["shape"]
        return cls(stored["rank"], stored["alpha"], tuple(stored["targets"]))


def adapter_spec(adaptable: LoraTargets, lora: Lora | None, tinker: bool) -> AdapterSpec:
    """Resolve a client's LoRA configuration for this model. The two clients have different defaults for alpha."""
    if lora is None or lora.rank == 0:
        return AdapterSpec(0)
    require(not lora.dropout, "LoRA dropout would make the gradient depend on how the batch is cut: leave it at 0")
    if lora.target_modules is not None:
        targets = adaptable.named(lora.target_modules)
        require(set(targets).isdisjoint(adaptable.embeddings), "the server puts no adapter on an embedding")
    else:
        targets = [name for name in (*adaptable.linear, *adaptable.experts) if _is_wanted(name, adaptable.head, lora)]
    require(targets, "this LoRA configuration adapts no layer of the model")
    default_alpha = _TINKER_ALPHA if tinker else _XORL_ALPHA
    return AdapterSpec(lora.rank, lora.alpha or default_alpha, tuple(targets))


def _is_wanted(name: str, head: str, lora: Lora) -> bool:
    if name == head:
        return lora.train_unembed
    if "attn" in name or "attention" in name:
        return lora.train_attn
    return lora.train_mlp

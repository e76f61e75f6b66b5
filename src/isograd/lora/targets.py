"""Find the weights of a model that can take a LoRA adapter, and describe a choice of them to PEFT."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from isograd.core.errors import InputError, require
from isograd.models.towers import find_towers, is_within, name_of, parts_to_train, projectors

# PEFT rejects an adapter on `out_proj` in these models, whose fused kernels read its weight without calling it.
_MAMBA_MODELS = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")
_ALL_LINEAR = "all-linear"  # PEFT's name for the default targets
_FUSED = {"gate_up_proj": ("gate_proj", "up_proj")}


class LoraTargets:
    """Lists, by full name, what LoRA can adapt in a transformers model that has no adapter yet.

    linear, embeddings: the modules of those kinds. `head` is the linear layer that gives the logits.
    experts: the weights that stack one matrix of every expert of a layer.
    matrices: the weights of routers and of other modules that do more than a matmul. They are adapted only if named.
    without: the modules to leave out, because they are trained whole.
    """

    def __init__(self, stock: Any, without: Sequence[str] = ()) -> None:
        towers, self._is_mamba = find_towers(stock), stock.config.model_type in _MAMBA_MODELS
        self.head = name_of(stock, stock.get_output_embeddings())
        self.linear: list[str] = []
        self.embeddings: list[str] = []
        self.experts: list[str] = []
        self.matrices: list[str] = []
        self._unsupported: list[str] = []
        self._by_short_name = defaultdict(set)
        for name, module in stock.named_modules():
            self._by_short_name[_short_name(name)].add(name)
            if not is_within(name, [*towers, *without]):
                self._classify(name, module)
        self._has_conv1d = any(isinstance(module, Conv1D) for module in stock.modules())
        # PEFT would match a short name in a tower too, and in a mixture of experts it reads some as the experts'.
        self._needs_full_names = bool(towers or self.experts)

    def _classify(self, name: str, module: nn.Module) -> None:
        if self._is_mamba and _short_name(name) == "out_proj":
            self._unsupported.append(name)
        elif name == self.head or _is_plain_linear(module):
            self.linear.append(name)
        elif isinstance(module, nn.Embedding):
            self.embeddings.append(name)
        else:
            is_experts = "expert" in f"{name} {type(module).__name__}".lower()
            for attribute, weight in module.named_parameters(recurse=False):
                if is_experts and weight.ndim == 3 and min(weight.shape) > 1:
                    self.experts.append(f"{name}.{attribute}")
                elif attribute == "weight" and weight.ndim == 2:
                    self.matrices.append(f"{name}.{attribute}")

    def default(self) -> list[str]:
        """Return the default targets: the experts, and every linear layer but the head."""
        return [name for name in self.linear if name != self.head] + self.experts

    def named(self, suffixes: Sequence[str]) -> list[str]:
        """Return the same targets as `matching`, but raise an error for a suffix that matches nothing."""
        for suffix in suffixes:
            if not self.matching([suffix]):
                is_unsupported = any(f".{name}".endswith(f".{suffix}") for name in self._unsupported)
                require(
                    not is_unsupported, f"PEFT cannot adapt {suffix!r} in a Mamba layer: remove it from the targets"
                )
                known = ", ".join(sorted({_short_name(name.removesuffix(".weight")) for name in self._aliases}))
                raise InputError(f"the model has no layer named {suffix!r} that LoRA can adapt. Choose from: {known}")
        return self.matching(suffixes)

    def matching(self, suffixes: Sequence[str]) -> list[str]:
        """Return the targets whose names end in one of these suffixes. `all-linear` stands for the default ones."""
        if _ALL_LINEAR in suffixes:
            others = self.matching([suffix for suffix in suffixes if suffix != _ALL_LINEAR])
            return list(dict.fromkeys(self.default() + others))
        endings = tuple(f".{suffix}" for suffix in suffixes)
        return [name for name, aliases in self._aliases.items() if any(f".{x}".endswith(endings) for x in aliases)]

    @cached_property
    def _aliases(self) -> dict[str, list[str]]:
        """Return each target's names. A weight also goes by the names of its module and of the matrices it fuses."""
        aliases = {name: [name] for name in (*self.linear, *self.embeddings)}
        for name in (*self.experts, *self.matrices):
            module, _, attribute = name.rpartition(".")
            aliases[name] = [name, module, *(f"{module}.{part}" for part in _FUSED.get(attribute, ()))]
        return aliases

    def for_peft(self, names: Sequence[str]) -> dict[str, Any]:
        """Return keywords for a `LoraConfig` that adapts exactly these targets, even with the towers present."""
        weights = sorted(set(names) & {*self.experts, *self.matrices})
        modules = set(names) - set(weights)
        if not self._needs_full_names:  # shorten a name if every module with that short name is a target
            modules = {
                _short_name(name) if self._by_short_name[_short_name(name)] <= modules else name for name in modules
            }
        return {
            "target_modules": sorted(modules),
            "target_parameters": weights or None,
            "fan_in_fan_out": self._has_conv1d,
        }


def modules_named(stock: Any, suffixes: Sequence[str]) -> list[str]:
    """Return the full names of the modules that --lora-whole means. Tied embeddings and their head go together."""
    towers, chosen = find_towers(stock), set()
    own = {
        name: x for name, x in stock.named_modules() if [*x.parameters(recurse=False)] and not is_within(name, towers)
    }
    for suffix in suffixes:
        matching = {name for name in own if f".{name}".endswith(f".{suffix}")}
        known = ", ".join(sorted(set(map(_short_name, own))))
        require(matching, f"lora_whole names {suffix!r}, which is no module with weights. Choose from: {known}")
        chosen |= matching
    weights = {weight for name in chosen for weight in own[name].parameters()}
    return [name for name, module in own.items() if not weights.isdisjoint(module.parameters(recurse=False))]


def tower_targets(stock: Any, train_tower: str | None) -> tuple[list[str], list[str]]:
    """Return what --train-tower adds under LoRA: the layers to adapt, and the modules that train whole."""
    modules, trained = dict(stock.named_modules()), parts_to_train(stock, train_tower)
    whole = [name for name in projectors(stock) if name in modules] if train_tower else []
    in_blocks = [name for name in modules if isinstance(modules[name], GradientCheckpointingLayer)]
    adapted = [name for name, x in modules.items() if type(x) is nn.Linear and is_within(name, trained)]
    return [name for name in adapted if is_within(name, in_blocks)], whole


def _short_name(name: str) -> str:
    return name.rpartition(".")[2]


@torch.no_grad()
def _is_plain_linear(module: nn.Module) -> bool:
    """Return whether a module is a plain matmul. A subclass of `nn.Linear` may be a router, or work in groups."""
    if type(module) in (nn.Linear, Conv1D):
        return True
    if not isinstance(module, nn.Linear):
        return False
    try:
        output = module(module.weight.new_zeros(1, module.in_features))
    except (RuntimeError, TypeError, ValueError):
        return False
    return isinstance(output, Tensor) and output.shape == (1, module.out_features)

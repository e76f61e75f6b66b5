"""Build the optimiser that a run's options describe."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import SGD, AdamW, Muon, Optimizer

from isograd.config.options.training import TrainConfig
from isograd.core.errors import require
from isograd.engine.memory.footprint import ModelSize
from isograd.models.language_model import LanguageModel
from isograd.models.towers import tower_weights


def build_optimizer(config: TrainConfig, model: LanguageModel, value_lr: float | None) -> Optimizer:
    """Build the optimiser. Weight decay applies to the model's matrices, and not to norms, biases or a value head."""
    in_layers = {weight for layer in model.layers for weight in layer.parameters()}
    embeddings = set(model.stock.get_input_embeddings().parameters())

    matrices = _matrices(model.module, by_shape_alone=not config.rules.tells_norms_by_name)

    def is_set_apart(weight: nn.Parameter) -> bool:
        if config.optimizer == "muon":
            return weight.ndim == 2 and weight in matrices and weight in in_layers
        return config.optimizer == "adamw8bit" and weight.ndim > 1 and weight in embeddings

    trainable = [weight for weight in model.module.parameters() if weight.requires_grad]
    in_tower = set(tower_weights(model.stock))
    trainable, of_tower = [x for x in trainable if x not in in_tower], [x for x in trainable if x in in_tower]
    apart = _groups([weight for weight in trainable if is_set_apart(weight)], config.lr, config.weight_decay)
    others = [weight for weight in trainable if not is_set_apart(weight)]
    groups = []
    for weights in (others, of_tower):  # a tower is never sharded, and one group cannot hold both kinds of tensor
        groups += _groups([weight for weight in weights if weight in matrices], config.lr, config.weight_decay)
        groups += _groups([weight for weight in weights if weight not in matrices], config.lr, 0.0)
    if model.value_head is not None:
        groups += _groups(list(model.value_head.parameters()), value_lr, 0.0)

    if config.optimizer == "sgd":
        assert config.momentum is not None
        return SGD(groups, momentum=config.momentum)
    assert config.adam_betas is not None and config.adam_eps is not None
    if config.optimizer == "adamw8bit":
        from isograd.engine.adamw_8bit import AdamW8bit  # it needs an extra

        # As transformers does: bitsandbytes finds embeddings unstable under 8-bit state.
        exact = [group | {"optim_bits": 32} for group in apart]
        return AdamW8bit(exact + groups, betas=config.adam_betas, eps=config.adam_eps)
    optimizers: list[Optimizer] = []
    if config.optimizer == "muon":
        require(apart, "muon updates the matrices in a model's blocks, and this run trains none: remove optimizer")
        assert config.momentum is not None
        # So scaled, Muon's updates are the size of AdamW's, and one --lr serves both.
        optimizers.append(Muon(apart, momentum=config.momentum, adjust_lr_fn="match_rms_adamw"))
    if groups:
        optimizers.append(AdamW(groups, betas=config.adam_betas, eps=config.adam_eps, fused=True))
    elif unused := config.stated("adam_betas", "adam_eps"):
        require(
            not config.rules.checks_options, f"muon updates all that this run trains: remove {' and '.join(unused)}"
        )
    return optimizers[0] if len(optimizers) == 1 else _Several(optimizers)


def _matrices(model: nn.Module, by_shape_alone: bool) -> set[nn.Parameter]:
    """Return all weights but norms and biases, which have several dimensions if each expert or head has its own."""
    matrices = set()
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            is_norm_or_bias = "bias" in name or type(module).__name__.endswith("Norm")
            if weight.ndim > 1 and (by_shape_alone or not is_norm_or_bias):
                matrices.add(weight)
    return matrices


def _groups(weights: list[nn.Parameter], lr: float | None, weight_decay: float) -> list[dict[str, Any]]:
    """Return a list of one parameter group, or an empty list if there is no weight."""
    return [{"params": weights, "lr": lr, "initial_lr": lr, "weight_decay": weight_decay}] if weights else []


class _Several(Optimizer):
    """Makes optimisers of separate weights act as one. It owns their groups and their state."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        super().__init__([group for optimizer in optimizers for group in optimizer.param_groups], {})
        self._optimizers = optimizers

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        groups = iter(self.param_groups)
        for optimizer in self._optimizers:  # `load_state_dict` replaces both
            optimizer.param_groups, optimizer.state = [next(groups) for _ in optimizer.param_groups], self.state
            optimizer.step()


def states_per_weight(config: TrainConfig, model: ModelSize) -> float:
    """Return the size of the optimiser's state, as a multiple of the size of the trained weights."""
    if config.optimizer == "sgd":
        return 1.0 if config.momentum else 0.0
    if config.optimizer == "muon":
        return 1.0 if model.adapter else 1 + model.outside_layers / model.trained
    if config.optimizer == "adamw8bit":
        in_float32 = 0.0 if model.adapter else min(model.vocabulary * model.hidden / model.trained, 1)
        return 2 * in_float32 + (1 - in_float32) / 2
    return 2.0


def scale_lr(optimizer: Optimizer, factor: float) -> float:
    """Set each group's rate to this share of its initial one, and return the model's."""
    for group in optimizer.param_groups:
        group["lr"] = group["initial_lr"] * factor
    return optimizer.param_groups[0]["lr"]

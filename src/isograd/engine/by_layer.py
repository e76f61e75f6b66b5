"""Gather a policy's whole model one layer at a time, as its files would hold it, with any adapter merged."""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from isograd.core.errors import require
from isograd.engine.policy import Policy, Weights
from isograd.exporting.model import names_in_parts
from isograd.parallel.placement import rebound, reshard, whole

_OF_AN_ADAPTER = re.compile(r"\.lora_[AB]\.")


def published_layers(policy: Policy, dtype: torch.dtype | None) -> Iterator[Weights]:
    """Yield the tensors of each layer, and the others one by one. Every rank gets them, and must read them all.

    dtype: for the matrices. Each is cast before it is gathered, unless an adapter must be added to it.
    """
    stock = policy.model.stock
    reshard(policy.model)
    stored = {name.replace(".base_layer", "") for name in stock.state_dict()}
    named = [(name.replace(".base_layer", ""), x) for name, x in [*stock.named_parameters(), *stock.named_buffers()]]
    weights = {name: tensor for name, tensor in named if name in stored and not _OF_AN_ADAPTER.search(name)}
    adapters = _adapters(policy)
    for part in names_in_parts(weights, stock, most_bytes=0):
        gathered = {name: _merged(weights[name], adapters.get(weights[name]), dtype) for name in part}
        yield revert_weight_conversion(stock, gathered)
    for key, tensor in policy.source.other_tensors(stock, stored).items():
        yield {key: tensor}


def _adapters(policy: Policy) -> dict[Tensor, Any]:
    """Map each adapted weight to PEFT's module around it."""
    if not policy.is_adapter:
        return {}
    stock = policy.model.stock
    trained = [name for name, weight in stock.named_parameters() if weight.requires_grad]
    layers = [module for module in stock.modules() if hasattr(module, "get_delta_weight")]
    require(
        all(map(_OF_AN_ADAPTER.search, trained)) and stock.get_output_embeddings() not in layers,
        "an adapter on the embeddings or the head, or with whole modules, cannot be merged for vLLM's transfer",
    )
    return {layer.get_param() if hasattr(layer, "get_param") else layer.weight: layer for layer in layers}


@torch.no_grad()
def _merged(weight: Tensor, adapter: Any, dtype: torch.dtype | None) -> Tensor:
    dtype = dtype if weight.ndim > 1 and weight.is_floating_point() else None
    if adapter is None:
        return whole(weight, dtype)
    factors = [*adapter.lora_A.values(), *adapter.lora_B.values()]
    with rebound((factor, "weight", whole(factor.weight)) for factor in factors):
        change = sum(adapter.get_delta_weight(name) for name in adapter.active_adapters)
    return (whole(weight) + change).to(dtype or weight.dtype)

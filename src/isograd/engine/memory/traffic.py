"""Work out what a rank exchanges with the others, and how long that makes a step. docs/scaling.md has an example.

The times only rank layouts against each other. They assume H100s, each with a link of 400 Gb/s to the other hosts.
"""

from typing import NamedTuple

from isograd.engine.memory.footprint import Workload

_FLOPS = 400e12
_BYTES_PER_SECOND_WITHIN_HOST = 360e9
_BYTES_PER_SECOND_OF_A_LINK = 50e9
_TOKENS_TO_READ_A_WEIGHT = 300  # fetching a weight from memory takes as long as multiplying so many tokens with it


class Traffic(NamedTuple):
    """Holds the bytes of the tensors that one rank's collectives gather, reduce or send.

    weights, tokens: for each micro-batch, the layers' weights and gradients, and the tokens for other ranks' experts.
    step: once in each step, the gradients that the replicas add up, and any layers that then stay gathered.
    """

    weights: int = 0
    tokens: int = 0
    step: int = 0


def traffic_of(
    workload: Workload, tokens: int, activation_checkpointing: bool, keeps_gathered: bool = False
) -> Traffic:
    """Return the traffic with micro-batches of so many tokens."""
    model, layout, experts = workload.model, workload.layout, workload.model.experts
    dense = model.weights - model.outside_layers - experts.layers * experts.weights
    own_experts = experts.layers * experts.weights // layout.expert_parallel
    gathered = dense * (layout.shards > 1) + own_experts * (layout.expert_shards > 1)
    of_adapter = model.trained * workload.master_bytes if model.adapter and layout.shards > 1 else 0
    exchanged = experts.layers * _exchanged_by_layer(workload, tokens, activation_checkpointing)
    summed = workload.trained_on_one_rank * workload.master_bytes if layout.replicas > 1 else 0
    if keeps_gathered:
        reduced = 0 if model.adapter else gathered * workload.master_bytes
        return Traffic(reduced + of_adapter, exchanged, summed + gathered * workload.dtype.itemsize)
    return Traffic(gathered * _bytes_per_weight(workload) + of_adapter, exchanged, summed)


def seconds_per_token(workload: Workload, tokens: int, activation_checkpointing: bool) -> float:
    """Estimate a layer's time. Gathering its weights overlaps its matmuls, but exchanging its tokens does not."""
    layout = workload.layout
    matmuls = _seconds_of_matmuls(workload, tokens, activation_checkpointing)
    link = _BYTES_PER_SECOND_OF_A_LINK if layout.expert_parallel > workload.host_size else _BYTES_PER_SECOND_WITHIN_HOST
    exchange = _exchanged_by_layer(workload, tokens, activation_checkpointing) / link
    return (max(matmuls, _seconds_of_gathering(workload)) + exchange) / tokens


def hides_gathering(workload: Workload, tokens: int) -> bool:
    """Return whether a layer's matmuls on so many tokens, with checkpointing, outlast the traffic of its weights."""
    return _seconds_of_matmuls(workload, tokens, True) >= _seconds_of_gathering(workload)


def _seconds_of_matmuls(workload: Workload, tokens: int, activation_checkpointing: bool) -> float:
    model, experts = workload.model, workload.model.experts
    active = model.layer - experts.weights + experts.weights * experts.per_token // (experts.number or 1)
    passes = (2 if model.adapter else 3) + activation_checkpointing
    products = active * tokens + model.running_layer(workload.layout) * _TOKENS_TO_READ_A_WEIGHT
    return 2 * passes * products / _FLOPS


def _seconds_of_gathering(workload: Workload) -> float:
    model, layout = workload.model, workload.layout
    if layout.shards > workload.host_size:  # each host needs the whole layer, however its ranks divide that
        return model.layer * _bytes_per_weight(workload) / (workload.host_size * _BYTES_PER_SECOND_OF_A_LINK)
    gathered = model.running_layer(layout) if layout.shards > 1 else 0
    return gathered * _bytes_per_weight(workload) / _BYTES_PER_SECOND_WITHIN_HOST


def _bytes_per_weight(workload: Workload) -> int:
    """A weight is gathered for the forward and for the backward pass. If it trains, its gradient is reduced."""
    return 2 * workload.dtype.itemsize + (0 if workload.model.adapter else workload.master_bytes)


def _exchanged_by_layer(workload: Workload, tokens: int, activation_checkpointing: bool) -> int:
    """A token goes to each of its experts and back, in each pass."""
    if workload.layout.expert_parallel == 1:
        return 0
    passes, model = 2 + activation_checkpointing, workload.model
    return 2 * passes * tokens * model.experts.per_token * model.hidden * workload.dtype.itemsize

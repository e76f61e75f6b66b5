"""Stand in for experts that are still in their files, so that no rank has to hold them all.

Loading stacks or dequantises a layer's experts in memory, whereas all other weights are only mapped from their files.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from isograd.models.forwards import wrapping_forward
from isograd.models.moe.experts import adapters_on

# Reads some of one layer's experts, and returns their part of each weight of the module, by its name.
ExpertReader = Callable[[range], dict[str, Tensor]]
_READER = "_read_experts"
_READ_AT_ONCE = 8


def placeholder(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Return a tensor that takes no memory. Anything that is computed from it by mistake is NaN."""
    return torch.full((), torch.nan, dtype=dtype).expand(*shape)


def mark_unread(experts: nn.Module, reader: ExpertReader | None) -> None:
    """Say that the module's weights are placeholders, and how to read them. With None, say that they are real."""
    vars(experts)[_READER] = reader


def is_unread(experts: nn.Module) -> bool:
    """Return whether the module's weights are placeholders."""
    return vars(experts).get(_READER) is not None


def in_pieces(experts: nn.Module, wanted: range) -> Iterator[tuple[range, dict[str, Tensor]]]:
    """Yield the weights of the wanted experts, a few experts at a time, whether the module has read them or not."""
    for first in wanted[::_READ_AT_ONCE]:
        some = range(first, min(first + _READ_AT_ONCE, wanted.stop))
        if is_unread(experts):
            yield some, vars(experts)[_READER](some)
        else:
            yield some, {name: weight.detach()[some.start : some.stop] for name, weight in experts.named_parameters()}


@contextmanager
def running_without_unread(model: nn.Module) -> Iterator[set[Tensor]]:
    """Let the probe run without a model's unread experts and the adapters on them, and yield those experts' weights.

    Experts see each token alone, so they cannot affect packing. Here each returns its input.
    """

    def unchanged(_: Any, hidden: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return hidden * top_k_weights.sum(1, keepdim=True).to(hidden.dtype)

    unread = list(filter(is_unread, model.modules()))
    with ExitStack() as stack:
        for module in [wrapper for experts in unread for wrapper in (experts, *adapters_on(experts, model))]:
            stack.enter_context(wrapping_forward(module, unchanged))
        yield {weight for module in unread for weight in module.parameters()}

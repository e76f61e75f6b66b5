"""Route a stock model's attention and mixers to the packed pass that the current thread is running.

Attention is replaced through transformers' AttentionInterface, and mixers by wrapping their `forward`. The pass is kept
in a thread-local variable, because some families drop keyword arguments on the way to their layers.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from isograd.models.attention.tree import Attention, AttentionParams
from isograd.models.forwards import wrapping_forward
from isograd.models.moe.routing import RouteReplay
from isograd.models.recurrence import MixerState, Recurrence, is_lightning

_NAME = "isograd"
# These families apply `config.sliding_window` in every layer, and tell only their mask.
_WINDOW_IN_MASK = {"phimoe"}


class PackedPass(NamedTuple):
    """Holds what the layers need in order to keep packed sequences apart."""

    attention: Attention
    recurrence: Recurrence | None  # only a model with mixers needs one
    positions: Tensor  # [rows]
    is_compiled: bool = False
    replay: RouteReplay | None = None


class _Current(threading.local):
    packed: PackedPass | None = None


_current = _Current()


def current_pass() -> PackedPass | None:
    """Return the packed pass that this thread is running, if any."""
    return _current.packed


@contextmanager
def use_pass(
    config: Any, mixers: Sequence[nn.Module], routers: Sequence[nn.Module], packed: PackedPass
) -> Iterator[None]:
    """Make the model's attention, mixers and routers follow `packed` in this block. Outside it they are unmodified."""
    with ExitStack() as stack:
        if packed is not _current.packed:  # a checkpointed layer enters its pass again
            stack.callback(setattr, config, "_attn_implementation", config._attn_implementation)
            config._attn_implementation = _NAME
            for mixer in mixers:
                stack.enter_context(wrapping_forward(mixer, partial(_mix, mixer)))
            if packed.replay:
                stack.enter_context(packed.replay.in_routers(routers))
            stack.enter_context(_within(packed))
        yield


@contextmanager
def _within(packed: PackedPass | None) -> Iterator[None]:
    before, _current.packed = _current.packed, packed
    try:
        yield
    finally:
        _current.packed = before


def _mix(module: nn.Module, forward: Callable[..., Any], hidden_states: Tensor, *args: Any, **options: Any) -> Any:
    """Stand in for a mixer's `forward`. In a packed pass, the pass's `Recurrence` runs the mixer on unpacked rows."""
    packed = _current.packed
    if packed is None:
        return forward(hidden_states, *args, **options)
    if packed.recurrence is None:
        raise RuntimeError(f"a packed pass through a {type(module).__name__} needs a Recurrence")
    returns_pair = is_lightning(module)  # its output, and a state that no caller reads

    def mixer(batch: Tensor, state: MixerState | None) -> Tensor:
        with _within(None):  # the batch is not packed
            output = forward(batch, *args, **options | {"cache": state})
        return output[0] if returns_pair else output

    output = packed.recurrence(mixer, hidden_states)
    return (output, None) if returns_pair else output


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Stand in for transformers' attention function, and hand the call to the current pass's `Attention`."""
    packed = _current.packed
    if packed is None:
        raise NotImplementedError("it calls attention from inside a recurrent layer")
    if attention_mask is not None:
        raise NotImplementedError("it builds an attention mask of its own")
    if getattr(module, "attn_temperature_tuning", False) and not module.use_rope:
        query = _with_temperature_by_position(module, query, packed.positions)
    window, chunked = _window(module, sliding_window)
    sinks = None if s_aux is None else s_aux.reshape(-1, 1, 1)
    scale = scaling or query.shape[-1] ** -0.5
    params = AttentionParams(scale, window, softcap, chunked, sinks)
    return packed.attention(query, key, value, params).contiguous(), None


AttentionInterface.register(_NAME, _attend)


def _window(module: Any, sliding_window: int | None) -> tuple[int | None, bool]:
    """Return a layer's window and whether it is chunked. Most families pass it, but some only put it in their mask."""
    config = getattr(module, "config", None)
    if getattr(config, "model_type", None) in _WINDOW_IN_MASK:
        return module.config.sliding_window, False
    layer_types = getattr(config, "layer_types", None) or ()
    if "chunked_attention" in layer_types and layer_types[module.layer_idx] == "chunked_attention":
        return module.config.attention_chunk_size, True
    return sliding_window, False


def _with_temperature_by_position(module: Any, query: Tensor, positions: Tensor) -> Tensor:
    """Rescale each query by its true position. Llama 4 has scaled it by its index in the packed tensor instead."""

    def scale(positions: Tensor) -> Tensor:
        value = torch.log1p(torch.floor((positions + 1) / module.floor_scale)) * module.attn_scale + 1
        return value.to(torch.promote_types(query.dtype, value.dtype))[:, None]

    indices = torch.arange(len(positions), device=positions.device)
    correction = scale(positions.float()) / scale(indices.float())  # [rows, 1]
    return (query * correction).to(query.dtype)

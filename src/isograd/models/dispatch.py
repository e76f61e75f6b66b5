"""How a packed pass reaches a stock model: attention through transformers' AttentionInterface, mixers by wrapping.

The pass is not handed down as a keyword, since some families drop keywords on the way to their layers.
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
from isograd.models.recurrence import MixerState, Recurrence, is_lightning

_NAME = "isograd"
# These families apply `config.sliding_window` in every layer, and tell only their mask.
_WINDOW_IN_MASK = {"phimoe"}


class PackedPass(NamedTuple):
    """What the layers need in order to keep packed sequences apart."""

    attention: Attention
    recurrence: Recurrence | None  # only a model with mixers needs one
    positions: Tensor  # [rows]
    is_compiled: bool = False


class _Current(threading.local):
    packed: PackedPass | None = None


_current = _Current()


def current_pass() -> PackedPass | None:
    """The packed pass that this thread is in, if any."""
    return _current.packed


@contextmanager
def use_pass(config: Any, mixers: Sequence[nn.Module], packed: PackedPass) -> Iterator[None]:
    """Within this block the model's attention and mixers follow `packed`. Outside, it is stock."""
    with ExitStack() as stack:
        if packed is not _current.packed:  # a checkpointed layer enters its pass again
            stack.callback(setattr, config, "_attn_implementation", config._attn_implementation)
            config._attn_implementation = _NAME
            for mixer in mixers:
                stack.enter_context(wrapping_forward(mixer, partial(_mix, mixer)))
            stack.enter_context(_within(packed))
        yield


@contextmanager
def wrapping_forward(module: nn.Module, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Within this block the module runs `wrapper(its forward, *args, **kwargs)`. Its hooks stay outside that."""
    attributes = vars(module)
    own = attributes.get("forward")
    attributes["forward"] = partial(wrapper, module.forward)
    try:
        yield
    finally:
        if own is None:
            del attributes["forward"]
        else:
            attributes["forward"] = own


@contextmanager
def _within(packed: PackedPass | None) -> Iterator[None]:
    before, _current.packed = _current.packed, packed
    try:
        yield
    finally:
        _current.packed = before


def _mix(module: nn.Module, forward: Callable[..., Any], hidden_states: Tensor, *args: Any, **options: Any) -> Any:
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
    packed = _current.packed
    if packed is None:
        raise NotImplementedError("it calls attention from inside a recurrent layer")
    if attention_mask is not None:
        raise NotImplementedError("it builds an attention mask of its own")
    if getattr(module, "attn_temperature_tuning", False) and not module.use_rope:
        query = _with_temperature_by_position(module, query, packed.positions)
    window, chunked = _window(module, sliding_window)
    sinks = None if s_aux is None else s_aux.reshape(-1, 1, 1)
    params = AttentionParams(scaling or query.shape[-1] ** -0.5, window, softcap, chunked, sinks)
    return packed.attention(query, key, value, params).contiguous(), None


AttentionInterface.register(_NAME, _attend)


def _window(module: Any, sliding_window: int | None) -> tuple[int | None, bool]:
    """A layer's window, and whether it is chunked. Most families pass it; the others build it into their mask."""
    config = getattr(module, "config", None)
    if getattr(config, "model_type", None) in _WINDOW_IN_MASK:
        return module.config.sliding_window, False
    layer_types = getattr(config, "layer_types", None) or ()
    if "chunked_attention" in layer_types and layer_types[module.layer_idx] == "chunked_attention":
        return module.config.attention_chunk_size, True
    return sliding_window, False


def _with_temperature_by_position(module: Any, query: Tensor, positions: Tensor) -> Tensor:
    """Llama 4 has scaled each query by its index in the tensor, which it takes for its position. Put that right."""

    def scale(positions: Tensor) -> Tensor:
        value = torch.log1p(torch.floor((positions + 1) / module.floor_scale)) * module.attn_scale + 1
        return value.to(torch.promote_types(query.dtype, value.dtype))[:, None]

    positions, indices = positions.float(), torch.arange(len(positions), device=positions.device).float()
    return (query * (scale(positions) / scale(indices))).to(query.dtype)

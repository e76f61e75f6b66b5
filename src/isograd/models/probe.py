"""Find a model's abilities when it is loaded, by comparing each optimisation with the model's own forward pass.

The probe runs three short sequences, two of which share a prefix. A model that has every ability needs two passes.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from isograd.core.out_of_memory import is_out_of_memory
from isograd.head.triton_support import one_line
from isograd.models.abilities import Abilities
from isograd.models.attention.tree import AttentionParams, TreeAttention
from isograd.models.forwards import wrapping_forward
from isograd.models.recurrence import Mixer, MixerState, TreeRecurrence, innermost, is_lightning
from isograd.models.stock_batch import StockBatch
from isograd.models.wrapper import ModelWrapper
from isograd.sequences.layout import Layout

# These are relative L2 distances. Rounding alone gives about 1e-6 for outputs, and 1e-5 for one layer's gradient.
_TOLERANCE = 1e-4
_GRADIENT_TOLERANCE = 1e-3
# Logits are enlarged to this size, since a soft cap does next to nothing to small ones.
_LARGE_LOGIT = 64.0
_LENGTH, _SHARED = 8, 4
# Short sequences are a fair test of these layer types: a long one differs only by a window, which isograd applies.
_KNOWN_LAYERS = {
    *("full_attention", "sliding_attention", "chunked_attention"),
    *("linear_attention", "conv", "hybrid", "mlp", "moe"),
}


class AttentionCall(NamedTuple):
    """Records the shapes and settings with which one layer calls attention."""

    shapes: tuple[tuple[int, int], ...]  # (heads, width) of the query, the key and the value
    params: AttentionParams  # without its sinks, which differ from layer to layer
    has_sinks: bool


def find_abilities(model: ModelWrapper, calls: list[AttentionCall]) -> Abilities:
    """Return the model's abilities, and fill `calls` with each layer's call to attention in a packed pass."""
    with torch.inference_mode(False), torch.no_grad():
        cannot_pack = _check_config(model)  # the first reason found against packing, if any
        probe = _Probe(model, calls)
        cannot_pack = cannot_pack or why_not(probe.run_own_forward, with_gradients=True)
        if cannot_pack and (cannot_run := why_not(probe.run_own_forward, with_gradients=False)):
            return Abilities(dict.fromkeys(["packing", "fused_head", "batched_sampling"], cannot_run))

        lacks = {"fused_head": why_not(probe.check_fused_head)}
        if lacks["fused_head"]:  # a packed pass must then be able to use the model's own head
            cannot_pack = cannot_pack or why_not(probe.check_own_head)
        if cannot_pack:
            lacks["packing"] = cannot_pack
        else:
            lacks["packing"] = why_not(probe.check_packing, handover=True)
            if lacks["packing"] and model.mixers and not why_not(probe.check_packing, handover=False):
                lacks["state_handover"] = lacks.pop("packing")  # only the handover was at fault

        packed_sampling = not lacks.get("packing") and probe.mixers_decode
        if not packed_sampling:
            lacks["batched_sampling"] = why_not(probe.check_own_cache)
        return Abilities({ability: reason for ability, reason in lacks.items() if reason}, packed_sampling)


def why_not(check: Callable[..., None], *args: Any, **options: Any) -> str | None:
    """Run a check with these arguments. Return the reason why it fails, or None if it passes."""
    try:
        check(*args, **options)
    except NotImplementedError as error:
        return str(error).partition("\n")[0]
    except Exception as error:  # a model may fail in any way on what it was not made for
        if is_out_of_memory(error):  # this is no fault of the model, and other ranks would reach another verdict
            raise
        return f"it fails when tried ({one_line(error)})"
    return None


def _check_config(model: ModelWrapper) -> str | None:
    """Return a reason against packing that short sequences would not reveal, or None if there is none."""
    if kinds := set(getattr(model.config, "layer_types", None) or ()) - _KNOWN_LAYERS:
        return f"its {', '.join(sorted(kinds))} layers do not keep packed sequences apart"
    in_layers = {module for layer in model.layers for module in layer.modules()}
    if in_layers.intersection(model.long_rope.modules):
        return "its rotary frequencies depend on the longest sequence in the batch"
    return None


def _has_sliding_window(config: Any) -> bool:
    layer_types = getattr(config, "layer_types", None)
    if layer_types and "sliding_attention" not in layer_types:
        return False
    return bool(getattr(config, "sliding_window", None))


def require_close(what: str, ours: Tensor, own: Tensor, tolerance: float = _TOLERANCE) -> None:
    """Raise the error that denies an ability, unless our result is close to that of the model's own forward pass."""
    error = float((ours - own).norm() / own.norm().clamp(min=1e-30))
    if not error <= tolerance:
        raise NotImplementedError(f"{what} differ from its own forward's by {error:.1e}")


class _Probe:
    """Compares each optimisation with the results of `run_own_forward`, which must be called first.

    A check raises an error if it finds a difference. `mixers_decode` says whether, in the last packed pass, every mixer
    could also continue from its state one token at a time.
    """

    def __init__(self, model: ModelWrapper, calls: list[AttentionCall]) -> None:
        self._model, self._calls = model, calls
        ids = np.random.default_rng(0).integers(model.vocabulary, size=(3, _LENGTH))
        ids[1, :_SHARED] = ids[0, :_SHARED]
        self._ids = model.tensor(ids)
        self._layout = Layout.of(list(ids))
        rows = np.concatenate(self._layout.rows)
        self._rows = model.tensor(rows)  # each token's row in the layout, sequence after sequence
        self._is_shared = model.tensor(np.bincount(rows)) > 1  # [rows], true where several sequences share the row
        self._gain: Tensor | None = None
        self._hidden: Tensor | None = None
        self.mixers_decode = False

    def run_own_forward(self, with_gradients: bool) -> None:
        """Record the logits, the backbone's output and, if asked, the layers' gradients."""
        model = self._model
        # Weights that were made in inference mode can never take part in a backward pass.
        self._with_gradients = with_gradients and not any(weight.is_inference() for weight in model.parameters())
        with (
            self._enlarged_logits(),
            model.backbone.register_forward_hook(self._record_hidden),
            self._layer_gradients(self._ids.shape, self._rows) as self._gradients,
            model.running(),
        ):
            self._logits = model.module(input_ids=self._ids, use_cache=False).logits

    def check_fused_head(self) -> None:
        """Check that the fused head computes the model's logits from the backbone's output."""
        hidden = self._own_hidden()
        if self._gain is None:
            raise NotImplementedError("its forward does not call its output layer")
        logits = self._model.fused_projection(hidden * self._gain).logits()
        require_close("the fused head's logits", logits, self._logits.flatten(0, 1))

    def check_own_head(self) -> None:
        """Check that the model's own head can run separately from the backbone, as it must after a packed pass."""
        hidden = self._own_hidden()
        with self._enlarged_logits():
            logits = self._model.own_logits(hidden)
        require_close("with its head run apart, its logits", logits, self._logits.flatten(0, 1))

    def check_packing(self, handover: bool) -> None:
        """Check that a packed pass gives the same hidden states, and the same gradient in each layer."""
        model, layout = self._model, self._layout
        if handover and any(map(is_lightning, model.mixers)):
            raise NotImplementedError("they go on from a state only one token at a time")
        tree_attention = TreeAttention(layout, model.device)
        tree_recurrence = TreeRecurrence(layout, model.device, _SHARED if handover else None)
        self._calls.clear()
        self.mixers_decode = True

        def attention(query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
            shapes = tuple((x.shape[1], x.shape[3]) for x in (query, key, value))
            self._calls.append(AttentionCall(shapes, replace(params, sinks=None), params.sinks is not None))
            return tree_attention(query, key, value, params)

        def recurrence(mixer: Mixer, hidden: Tensor) -> Tensor:
            output = tree_recurrence(mixer, hidden)
            if why_not(self._check_decoding, mixer, hidden, output):
                self.mixers_decode = False
            return output

        input_ids, positions = model.tensor(layout.input_ids), model.tensor(layout.positions)
        with (
            model.long_rope.by_row(lambda: torch.zeros_like(positions, dtype=torch.bool)),  # every sequence is short
            self._layer_gradients((1, len(input_ids)), model.tensor(np.arange(len(input_ids)))) as gradients,
        ):
            hidden = model.run_backbone(input_ids, positions, attention, recurrence).last_hidden_state[0]

        if _has_sliding_window(model.config) and all(call.params.window is None for call in self._calls):
            raise NotImplementedError("it applies its sliding window through a mask, which packing does not see")
        require_close("packed, its hidden states", hidden[self._rows], self._own_hidden())
        for ours, own in zip(gradients, self._gradients, strict=True):
            # Shared rows are compared separately. Their gradient comes only through attention or a state, and is small.
            for rows in (self._is_shared, ~self._is_shared):
                require_close("packed, its gradients", ours * rows[:, None], own * rows[:, None], _GRADIENT_TOLERANCE)

    def check_own_cache(self) -> None:
        """Check that the model's own cache continues sequences, even after its rows are copied and reordered."""
        with self._enlarged_logits():
            batch = StockBatch(self._model, self._ids[1:, :_SHARED], use_cache=True)
            batch.advance([0, 0, 1], self._ids[:, _SHARED].tolist())
        require_close("from its cache, its logits", batch.logits, self._logits[:, _SHARED])

    @torch.no_grad()
    def _check_decoding(self, mixer: Mixer, hidden: Tensor, output: Tensor) -> None:
        """Check that a mixer gives the same outputs when it decodes the first sequence's last two tokens singly."""
        rows, state = self._rows[:_LENGTH], MixerState()
        prompt, *last_tokens = hidden[:, rows].split([_LENGTH - 2, 1, 1], 1)
        mixer(prompt, state)
        decoded = torch.cat([mixer(token, state) for token in last_tokens], 1)
        require_close("token by token, its outputs", decoded, output[:, rows[-2:]])

    def _record_hidden(self, backbone: Any, inputs: Any, output: Any) -> None:
        self._hidden = getattr(output, "last_hidden_state", None)
        self._model.backbone_output_class = type(output)

    def _own_hidden(self) -> Tensor:
        """Return the last hidden state of the model's own forward pass, as [tokens, width]."""
        if self._hidden is None:  # the model's forward bypasses its backbone, and calls a module inside it
            with self._model.running():
                output = self._model.backbone(input_ids=self._ids, use_cache=False)
            self._record_hidden(self._model.backbone, None, output)
        if self._hidden is None:
            raise NotImplementedError("it has no backbone that gives its last hidden state")
        return self._hidden.flatten(0, 1)

    @contextmanager
    def _enlarged_logits(self) -> Iterator[None]:
        """Scale the head's input in this block, so that logits reach `_LARGE_LOGIT`. The first call sets the gain."""

        def enlarge(head: Any, inputs: tuple[Tensor]) -> Tensor:
            (hidden,) = inputs
            if self._gain is None:
                self._gain = hidden.new_ones(())
                with suppress(NotImplementedError):  # a head that we cannot describe needs no search for a soft cap
                    logits = self._model.fused_projection(hidden.flatten(0, -2)).raw_logits()
                    self._gain = _LARGE_LOGIT / logits.abs().max().clamp(min=1e-6)
            return hidden * self._gain

        with self._model.stock.get_output_embeddings().register_forward_pre_hook(enlarge):
            yield

    @contextmanager
    def _layer_gradients(self, shape: tuple[int, ...], rows: Tensor) -> Iterator[list[Tensor]]:
        """Yield a list, to which each layer that runs adds the gradient of its input, as [rows of the layout, width].

        The gradient is taken while the layer runs, and for no weight, so it needs one layer's memory and no extra pass.
        `shape` is the shape of the input ids, and `rows` holds each token's row in the layout.
        """
        gradients: list[Tensor] = []

        def with_gradient(forward: Callable[..., Any], hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
            with torch.enable_grad():
                leaf = hidden_states.detach().requires_grad_()
                output = forward(leaf.clone(), *args, **kwargs)  # a layer may change its input in place
                values = _by_token(output if isinstance(output, Tensor) else output[0], shape)
                (gradient,) = torch.autograd.grad(values, leaf, self._direction(values)[rows])
            gradient = _by_token(gradient, shape)
            by_row = gradient.new_zeros(len(self._is_shared), gradient.shape[1])
            gradients.append(by_row.index_add(0, rows, gradient))  # tokens that share a row add up
            return tree_map_only(Tensor, Tensor.detach, output)

        layers = innermost(self._model.layers or self._model.mixers) if self._with_gradients else []
        with ExitStack() as stack:
            for layer in layers:
                stack.enter_context(wrapping_forward(layer, with_gradient))
            yield gradients

    def _direction(self, values: Tensor) -> Tensor:
        """Return the gradient to feed into a layer's output: random, equal in every pass, and zero in shared rows."""
        generator = torch.Generator().manual_seed(0)
        direction = torch.randn(len(self._is_shared), values.shape[1], generator=generator).to(values)
        return direction * ~self._is_shared[:, None]


def _by_token(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Reshape [..., sequences, tokens, ...] to [sequences * tokens, the rest]. Some families have several streams."""
    axis = next((axis for axis in range(x.ndim) if x.shape[axis : axis + 2] == shape), None)
    if axis is None:  # the tokens come before the sequences
        return x.transpose(0, 1).flatten(0, 1).flatten(1)
    return x.flatten(axis, axis + 1).movedim(axis, 0).flatten(1)

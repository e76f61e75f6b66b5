"""Follow one forward pass of a language model, which is found by its shapes alone: no class or name is assumed."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from .ending import own_errors
from .reading import NO_TOKEN, Head, Tokens, find_temperature, read, typical_residual

_HALF = (torch.bfloat16, torch.float16)
_OTHER_INPUTS = ("attention_mask", "position_ids", "labels")
_MAX_HEADS = 4
# The largest residual at which a gradient counts as read, by whether the matmuls are in 16 bits or TF32.
_MAX_RESIDUAL = {False: 2e-3, True: 0.1}


class Model:
    """Finds the modules around a table of token embeddings. `settled` caches the head and temperature that fitted."""

    def __init__(self, table: nn.Embedding) -> None:
        self.table = table
        self.settled: dict[str, tuple[nn.Module | None, float]] = {}

    @cached_property
    def owners(self) -> list[nn.Module]:
        """Find all modules that hold the table, smallest first, by search: a module does not know its parents."""
        modules = _all_modules()
        if self.table not in modules:  # the script has called gc.freeze()
            gc.unfreeze()
            modules = _all_modules()
        owners: list[nn.Module] = []
        frontier: list[nn.Module] = [self.table]
        while frontier:
            ids = set(map(id, frontier))
            parents = [module for module in modules if not ids.isdisjoint(map(id, _children(module)))]
            frontier = [module for module in parents if module not in owners]
            owners += frontier
        return owners

    @cached_property
    def backbone(self) -> nn.Module:
        """Return the smallest module that holds both the table and a linear layer."""
        with_layers = (owner for owner in self.owners if _linear_layers(owner))
        return next(with_layers, self.table)

    def heads(self) -> list[nn.Module]:
        """Return the modules whose weight may be the head's matrix. With tied weights, that may be only the table."""
        shape = (self.table.num_embeddings, self.table.embedding_dim)
        layers = [layer for owner in self.owners for layer in reversed(_linear_layers(owner))]
        heads = [layer for layer in layers if (layer.out_features, layer.in_features) == shape]
        return [*list(dict.fromkeys(heads))[:_MAX_HEADS], self.table]


def _all_modules() -> list[nn.Module]:
    return [thing for thing in gc.get_objects() if issubclass(type(thing), nn.Module)]


def _children(module: nn.Module) -> list[nn.Module]:
    return list(vars(module).get("_modules", {}).values())  # a module that is still being built may lack the attribute


def _linear_layers(module: nn.Module) -> list[nn.Linear]:
    return [layer for layer in module.modules() if isinstance(layer, nn.Linear)]


def looks_like_positions(ids: Tensor) -> bool:
    """Return whether ids look like positions, or like the token types 0 and 1. Repeats are ignored, as padding."""
    steps = ids.diff(dim=-1)
    return bool(ids.max() <= 1 or (ids.min() <= 2 and (steps == 1).sum() > (steps != 0).sum() / 2))


class Pass:
    """Holds the logits and the last hidden state of one pass until their gradient comes, and then only its reading.

    `current_backward` returns the index of the backward call under way, or None outside one. `readings` holds what was
    read in each backward call, as JSON values.
    """

    def __init__(self, model: Model, ids: Tensor, current_backward: Callable[[], int | None]) -> None:
        self.model, self.ids = model, ids.detach().reshape(-1, ids.shape[-1])
        self.is_training = model.table.training
        self.is_half = torch.is_autocast_enabled(ids.device.type)
        self.other_inputs: dict[str, Tensor] = {}
        self.variables: list[dict[str, Any]] = []
        self.readings: dict[int, dict[str, Any]] = {}
        self.has_graph = False
        self._current_backward = current_backward
        self._held: dict[object, Tensor] = {}  # by the key of their hook
        self._logits: list[object] = []

    def see(self, module: nn.Module, keywords: Mapping[str, Any], output: Any) -> None:
        """Watch a module's output if it has the shape of a hidden state or of logits. The last hidden state wins."""
        for name in _OTHER_INPUTS:
            value = keywords.get(name)
            if isinstance(value, Tensor) and value.shape == self.ids.shape and name not in self.other_inputs:
                self.other_inputs[name] = value.detach()
        is_layer_output = not isinstance(output, Mapping)  # a model's output only passes on what a layer has made
        tensor = output if is_layer_output else output.get("logits")
        if isinstance(tensor, (tuple, list)) and tensor:
            tensor = tensor[0]
        if not (isinstance(tensor, Tensor) and tensor.requires_grad and tensor.ndim > 1) or _is_sharded(tensor):
            return
        if any(_is_same_memory(tensor, held) for held in self._held.values()):
            return
        table, positions = self.model.table, tensor.shape[:-1].numel()
        if isinstance(module, nn.Embedding) and module is not table:  # it may belong to the next pass
            return
        # Logits that were picked out and flattened cannot be traced back to their sequences.
        has_rows = positions == self.ids.numel() or (tensor.ndim == 3 and len(tensor) == len(self.ids))
        is_logits = tensor.shape[-1] == table.num_embeddings and has_rows
        is_hidden = is_layer_output and tensor.shape[-1] == table.embedding_dim and positions == self.ids.numel()
        if is_hidden and not (is_logits and isinstance(module, nn.Linear)):
            self.release()
            self._watch(tensor, "hidden")
        elif is_logits and positions <= self.ids.numel() and self._may_be_on_the_way_to_the_loss(tensor):
            self._logits.append(self._watch(tensor, "logits"))

    def _may_be_on_the_way_to_the_loss(self, logits: Tensor) -> bool:
        """Accept the head's output and one scaled or capped version, but no copy in another dtype for the caller."""
        if "LogSoftmax" in type(logits.grad_fn).__name__:  # the gradient at log-probabilities has another form
            return False
        earlier = [self._held[key].dtype for key in self._logits if key in self._held]
        return earlier in ([], [logits.dtype])

    def _watch(self, tensor: Tensor, kind: str) -> object:
        key = object()
        self._held[key], self.has_graph = tensor.detach(), True
        self.is_half |= tensor.dtype in _HALF
        hook = partial(self._on_gradient, key, kind)
        tensor.register_hook(hook)
        # The graph owns the hook, so a pass whose graph is dropped holds no tensor.
        weakref.finalize(hook, self._held.pop, key, None)
        return key

    def record(self) -> dict[str, Any]:
        """Return what the audit needs to know of this pass, as JSON values."""
        inputs = {name: values.long().tolist() for name, values in self.other_inputs.items()}
        own = {"shape": self.ids.shape, "is_half": self.is_half, "readings": self.readings, "variables": self.variables}
        return own | inputs

    def release(self) -> None:
        """Release the tensors that were held for their gradient."""
        self._held.clear()
        self._logits = []

    @own_errors()
    @torch.no_grad()
    def _on_gradient(self, key: object, kind: str, grad: Tensor | None) -> None:
        """Read the gradient at the logits. The hidden state's is read only if that failed, or covered other tokens."""
        backward = self._current_backward()
        if key not in self._held or backward is None or grad is None:
            return
        earlier = self.readings.get(backward, {})
        values = self._held.pop(key)
        grad = grad.reshape(-1, grad.shape[-1])
        has_gradient = (grad.amax(1) != 0) | (grad.amin(1) != 0)
        live = has_gradient.nonzero()[:, 0]
        if earlier.get("is_read") and (kind == "logits" or len(live) == len(earlier["rows"])):
            return

        width = len(grad) // len(self.ids)  # sliced logits are those of the last positions
        rows, columns = live // width, live % width + self.ids.shape[1] - width
        shifted_ids = torch.nn.functional.pad(self.ids[:, 1:], (0, 1), value=NO_TOKEN)
        next_ids = shifted_ids.to(live.device)[rows, columns]
        reading: dict[str, Any] = {"rows": rows.tolist(), "columns": columns.tolist(), "is_read": True}
        if len(live):
            is_row_end = rows.diff(append=rows[-1:] + 1) != 0
            with torch.autocast(grad.device.type, enabled=False):
                tokens = Tokens(values.reshape(grad.shape), grad, live, next_ids.long())
                reading |= self._read(tokens, kind, is_row_end)
        self.readings[backward] = reading

    def _read(self, tokens: Tokens, kind: str, is_row_end: Tensor) -> dict[str, Any]:
        """Return the first reading that explains the gradient or, if none does, the least residual."""
        is_low_precision = self.is_half or (kind == "hidden" and tokens.grad.is_cuda)
        limit, best = _MAX_RESIDUAL[is_low_precision], 1.0
        for module, temperature in self._ways_to_read(tokens, kind, limit):
            reading = read(tokens, _head_of(module), temperature)
            size = reading.size
            if module:  # without logits the target is taken to be the next input, which a row's last one need not be
                has_unknown_target = is_row_end.cpu() & (reading.residual > limit)
                size = size.masked_fill(has_unknown_target, 0)
            importance = (size * reading.weight).square()
            residual = float((importance @ reading.residual.double().square() / importance.sum()).sqrt())
            if residual <= limit:
                self.model.settled[kind] = module, temperature
                found = reading._replace(size=size)._asdict()
                del found["residual"]
                return {name: values.tolist() for name, values in found.items()} | {
                    "is_low_precision": is_low_precision
                }
            best = min(best, residual)
        return {"is_read": False, "residual": best}

    def _ways_to_read(self, tokens: Tokens, kind: str, limit: float) -> Iterator[tuple[nn.Module | None, float]]:
        """Yield the heads and temperatures to try, likeliest first. Logits need no head."""
        if kind in self.model.settled:
            yield self.model.settled[kind]
            return
        modules: list[Any] = [None] if kind == "logits" else self.model.heads()
        usable = [module for module in modules if module is None or not _is_sharded(module.weight)]
        usable.sort(key=lambda module: typical_residual(tokens, _head_of(module), 1.0))
        for module in usable:
            temperature, residual = find_temperature(tokens, _head_of(module))
            if residual <= limit or module is usable[-1]:
                yield module, temperature


def _head_of(module: Any) -> Head | None:
    if module is None:
        return None
    return Head(module.weight, getattr(module, "bias", None))


def _is_sharded(tensor: Tensor) -> bool:
    """Return whether this is a DTensor, or a weight whose memory FSDP has freed or flattened."""
    return hasattr(tensor, "placements") or tensor.ndim < 2 or not tensor.untyped_storage().nbytes()


def _is_same_memory(one: Tensor, other: Tensor) -> bool:
    return one.untyped_storage().data_ptr() == other.untyped_storage().data_ptr()

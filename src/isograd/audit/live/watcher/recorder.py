"""Hook torch to record one optimiser step, write it to a file for the audit, and let the script go no further."""

from __future__ import annotations

import functools
import math
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .ending import end, note, own_errors, report_to
from .passes import Model, Pass, looks_like_positions
from .variables import find_variables
from .witnesses import Witnesses, local

_MAX_BACKWARD_CALLS = 1024
_NO_LIMIT = 1e6  # a clip at this or more is there to measure the norm
# The usual ways to save a model, each as its module, class and function.
_SAVERS = (
    ("transformers.modeling_utils", "PreTrainedModel", "save_pretrained"),
    ("peft.peft_model", "PeftModel", "save_pretrained"),
    ("accelerate.accelerator", "Accelerator", "save_state"),
    ("lightning.pytorch.trainer.trainer", "Trainer", "save_checkpoint"),
    ("pytorch_lightning.trainer.trainer", "Trainer", "save_checkpoint"),
    ("safetensors.torch", None, "serialize_file"),
    ("torch.serialization", "_open_zipfile_writer_file", "__init__"),
)


def install(folder: str) -> None:
    """Start to watch this process, and write the files for the audit to `folder`."""
    report_to(folder)
    with own_errors():
        _hook(Recorder())
    note("torch")


def _hook(recorder: Recorder) -> None:
    warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global hooks")
    register_module_forward_hook(recorder.after_module, with_kwargs=True)
    register_optimizer_step_pre_hook(recorder.before_step)
    _wrap(torch.autograd, "backward", recorder.backward)
    _wrap(torch.autograd, "grad", recorder.grad)
    _wrap(torch.amp.GradScaler, "scale", recorder.scale)
    _wrap(torch.amp.GradScaler, "update", recorder.update_scale)
    for owner in (torch.nn.utils, torch.nn.utils.clip_grad):
        for name in {"clip_grad_norm_", "clip_grads_with_norm_", "clip_grad_value_"} & vars(owner).keys():
            _wrap(owner, name, recorder.clip)
    _wrap(torch, "compile", _compile)


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Replace a function of `owner` by `wrapper`, which gets the original as its first argument."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, wrapped)


def _compile(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Make `torch.compile` run eagerly. Compiled code would skip the hooks, and compiling takes longer than a step."""
    torch.compiler.set_stance("force_eager")
    return original(*args, **kwargs)


class Recorder:
    """Records the step that is under way. Backward passes may run on other threads, so nothing is thread-local."""

    def __init__(self) -> None:
        self._models: dict[nn.Module, Model | None] = {}  # by table. None for one that embeds no tokens
        self._witnesses = Witnesses(self._current_backward)
        self._depth = 0  # of backward calls, which reentrant checkpointing nests
        self._unguarded = list(_SAVERS)
        self._start_step()

    def _start_step(self) -> None:
        self._passes: list[Pass] = []
        self._open: Pass | None = None
        self._backwards: list[dict[str, Any]] = []
        self._clips: list[dict[str, Tensor]] = []
        self._loss_scale = 1.0
        self._witnesses.added = {}

    def _current_backward(self) -> int | None:
        return len(self._backwards) - 1 if self._depth else None

    # Forward

    @own_errors()
    def after_module(self, module: nn.Module, args: tuple[Any, ...], keywords: dict[str, Any], output: Any) -> None:
        """Follow the forward pass. This hook runs after every module in the process."""
        if self._depth:  # a layer is recomputed
            return
        if isinstance(module, nn.Embedding) and args and isinstance(args[0], Tensor):
            self._after_embedding(module, args[0])
        if self._open is not None:
            self._witnesses.see(module)
            self._open.see(module, keywords, output)
            if self._witnesses.has_changed:
                end(stopped="its weights changed with no step of a torch.optim optimiser, which the audit needs")

    def _after_embedding(self, table: nn.Embedding, ids: Tensor) -> None:
        if torch.is_grad_enabled() and table not in self._models:
            self._models[table] = self._model_of(table, ids)
        model = self._models.get(table)
        if not torch.is_grad_enabled() and (model or table not in self._models):
            self._open = None  # this pass samples, or scores a reference
        elif model is not None and ids.ndim > 0:
            self._open = Pass(model, ids, self._current_backward)
            self._open.variables = find_variables()
            self._passes.append(self._open)

    def _model_of(self, table: nn.Embedding, ids: Tensor) -> Model | None:
        """Return the model whose tokens `table` embeds, if any. That is its first table that is given no positions."""
        model = Model(table)
        tables = [module for module in model.backbone.modules() if isinstance(module, nn.Embedding)]
        if any(self._models.get(other) for other in tables) or (len(tables) > 1 and looks_like_positions(ids)):
            return None
        self._witnesses.name_modules(model.owners[-1] if model.owners else table)
        return model

    # Backward, and what follows it

    def backward(self, original: Callable[..., None], tensors: Any, *args: Any, **kwargs: Any) -> None:
        """Replace `torch.autograd.backward`, which `Tensor.backward` calls, to number the backward calls."""
        if not self._depth:
            self._start_backward(tensors)
        self._depth += 1
        try:
            original(tensors, *args, **kwargs)
        finally:
            self._depth -= 1
        if not self._depth:
            for forward in self._passes:
                if forward.readings:
                    forward.release()

    def grad(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Replace `torch.autograd.grad`, to forbid saving. The audit cannot read it, but a script may train by it."""
        self._guard_saving()
        return original(*args, **kwargs)

    @own_errors()
    def _start_backward(self, tensors: Any) -> None:
        if len(self._backwards) == _MAX_BACKWARD_CALLS:
            end(stopped=f"it called backward {_MAX_BACKWARD_CALLS} times, and never stepped a torch.optim optimiser")
        roots = [tensors] if isinstance(tensors, Tensor) else list(tensors)
        is_loss = len(roots) == 1 and isinstance(roots[0], Tensor) and roots[0].numel() == 1
        loss = float(local(roots[0].detach())) if is_loss else None
        self._backwards.append({"loss": loss, "loss_scale": self._loss_scale})
        if self._open is not None:  # the script may have computed its advantages only after the forward pass
            self._open.variables = find_variables() + self._open.variables
        self._open = None
        note("backward")
        self._guard_saving()
        ledger = getattr(sys.modules.get("isograd.core.ledger"), "Ledger", None)
        if ledger is not None and not hasattr(ledger.settle, "__wrapped__"):  # the script uses isograd's own ledger
            _wrap(ledger, "settle", self.settle)

    def scale(self, original: Callable[..., Any], scaler: Any, outputs: Any) -> Any:
        """Replace `GradScaler.scale`, to record the loss scale."""
        scaled = original(scaler, outputs)
        self._loss_scale = scaler.get_scale()
        return scaled

    def update_scale(self, original: Callable[..., None], scaler: Any, *args: Any, **kwargs: Any) -> None:
        """Replace `GradScaler.update`. A script gets here only if its scaler has skipped the step."""
        original(scaler, *args, **kwargs)
        if scaler.is_enabled() and self._backwards:
            self._skip("overflow")

    def clip(self, original: Callable[..., Any], parameters: Any, *args: Any, **kwargs: Any) -> Any:
        """Replace torch's clipping functions, to record the gradient that would be clipped and leave it unclipped."""
        parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        limit = args[0] if args else kwargs.get("max_norm", kwargs.get("clip_value"))
        if limit is not None and limit < _NO_LIMIT:
            self._note_clip(parameters)
        if original.__name__ == "clip_grad_value_":
            return None
        kwargs.pop("max_norm", None)
        return original(parameters, math.inf, *args[1:], **kwargs)

    def settle(self, original: Callable[..., Any], ledger: Any, max_grad_norm: float = 0.0) -> Any:
        """Replace isograd's `Ledger.settle`, whose last act is to clip, in the same way as torch's clipping."""
        metrics = original(ledger)
        if max_grad_norm and self._loss_scale == 1:  # a scaler rightly unscales after that
            self._note_clip(None)
        return metrics

    @own_errors()
    def _note_clip(self, parameters: list[Tensor] | None) -> None:
        self._clips.append(self._witnesses.gradients(among=parameters))

    def before_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run before every `Optimizer.step`, and return only if that step has no gradient to apply."""
        closure = kwargs.get("closure") or (args[1] if len(args) > 1 else None)
        loss = None
        if callable(closure):  # Lightning runs its last micro-batch, and clips, in there
            with torch.enable_grad():
                loss = closure()
            args, kwargs = args[:1], {**kwargs, "closure": lambda: loss}
        self._end_if_it_has_a_gradient(optimizer)
        return args, kwargs

    @own_errors()
    def _end_if_it_has_a_gradient(self, optimizer: Any) -> None:
        if self._depth:
            end(stopped="its optimiser steps inside the backward pass, so no gradient is ever whole")
        weights = [weight for group in optimizer.param_groups for weight in group["params"] if weight.grad is not None]
        squared_norm = sum(float(_norm(weight.grad)) ** 2 for weight in weights)
        if not self._backwards and squared_norm == 0:  # a library makes the optimiser create its state
            return

        added = [grad for by_backward in self._witnesses.added.values() for grad in by_backward.values()]
        has_signal = squared_norm != 0 or any(grad.any() for grad in added)
        will_overflow = bool(getattr(optimizer, "found_inf", None))  # a fused optimiser unscales and skips by itself
        if has_signal and not will_overflow:
            divisor = getattr(optimizer, "grad_scale", None)
            end(**self._record(weights, squared_norm, 1.0 if divisor is None else float(divisor)))
        for weight in weights:
            weight.grad = None  # or weight decay and momentum would still move it
        self._skip("overflow" if will_overflow else "zero")

    def _skip(self, reason: str) -> None:
        note(reason)
        self._start_step()

    def _guard_saving(self) -> None:
        """End the script if it saves. After a backward call, it can get that far only if no step had a gradient."""
        for module, kind, name in list(self._unguarded):  # some may not have been imported yet
            owner = getattr(sys.modules.get(module), kind, None) if kind else sys.modules.get(module)
            if owner is not None and hasattr(owner, name):
                self._unguarded.remove((module, kind, name))
                _wrap(owner, name, lambda *_, **__: end(stopped="it was about to save"))

    # The record for the audit

    def _record(self, weights: list[Tensor], squared_norm: float, divisor: float) -> dict[str, Any]:
        # A scaler has yet to unscale the gradients of any later optimiser.
        gradients = self._witnesses.gradients(among=weights if self._loss_scale != 1 else None)
        final = {name: gradient / divisor for name, gradient in gradients.items()}
        # A pass of another model, or in another mode, is a reference or an evaluation that forgot no_grad.
        trained = {(forward.model, forward.is_training) for forward in self._passes if forward.readings}
        passes = [forward for forward in self._passes if (forward.model, forward.is_training) in trained]
        changed_since_clip = [
            any(name in final and not torch.allclose(grad, final[name], 1e-5, 0) for name, grad in clipped.items())
            for clipped in self._clips
        ]
        return {
            "passes": [forward.record() for forward in passes if forward.has_graph],
            "backwards": self._backwards,
            "witnesses": self._witnesses.record(final),
            "changed_since_clip": changed_since_clip,
            "squared_norm": squared_norm / divisor**2,
            "has_half_gradients": any(weight.grad.dtype.itemsize < 4 for weight in weights),  # type: ignore[union-attr]
        }


def _norm(grad: Any) -> Tensor:
    values = grad.coalesce().values() if grad.is_sparse else local(grad)
    return torch.linalg.vector_norm(values.detach(), dim=-1 if values.ndim else None).double().norm()

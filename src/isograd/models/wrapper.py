"""Call the two parts of a stock transformers model separately: its backbone on packed tokens, and its head."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from isograd.core.errors import notify, require
from isograd.cpu.activations import LeanActivations
from isograd.cpu.matmul import fastest_matmuls, linear, tunable_layers
from isograd.cpu.switch import is_tuned
from isograd.head.projection import Projection, projection_of
from isograd.models.abilities import Abilities
from isograd.models.attention.tree import Attention, FusedStockAttention
from isograd.models.compiled import Compile, CompiledLayers, compiler_settings
from isograd.models.dispatch import PackedPass, current_pass, use_pass
from isograd.models.forwards import wrapping_forward
from isograd.models.length_limit import length_limit
from isograd.models.long_rope import LongRope
from isograd.models.moe.experts import experts_computing_in, find_experts
from isograd.models.moe.routing import RouteReplay, find_routers
from isograd.models.precision import computing_in
from isograd.models.recurrence import HANDOVER_ROWS, Recurrence, TreeRecurrence, find_mixers
from isograd.models.towers import tower_modules
from isograd.sequences.layout import Layout


class ModelWrapper(nn.Module):
    """Runs the parts of a model. This base class of `LanguageModel` knows nothing of examples or ranks.

    module: the model as it was given.
    dtype, master_dtype: the layers compute in `dtype`. Trainable weights, gradients and per-token outputs are in
        `master_dtype`, which is float32 or float64.
    abilities, compiled: which optimisations the model supports, and which steps run under `torch.compile`.
    saves_memory: on a CPU, spend time to keep the heap small.
    fixed_kernels: always use torch's own kernels, instead of those that are timed to be fastest.
    mixers: the model's recurrent and convolutional modules, which `recurrence.py` describes.
    experts, routers: in a mixture of experts, the modules that hold each layer's experts and that choose among them.
    """

    def __init__(self, model: Any, master_dtype: torch.dtype) -> None:
        super().__init__()
        self.module = model.eval()
        self.master_dtype = master_dtype
        self.dtype = master_dtype
        self.device: torch.device = next(model.parameters()).device
        self.config = self.stock.config.get_text_config()
        self.vocabulary: int = self.config.vocab_size
        self.max_length = length_limit(self.config)
        self.abilities = Abilities()
        self.mixers = find_mixers(model)
        self.long_rope = LongRope(model)
        self.backbone_output_class: Any = None  # the probe finds it
        self.compiled = Compile()
        self.saves_memory = self.fixed_kernels = False
        self._large_linear_layers = tunable_layers(model)
        self.experts, self.routers = find_experts(model), find_routers(model)
        self._checkpointing = self._layers_can_checkpoint = False
        self._lora_dropouts = [
            module
            for name, module in model.named_modules()
            if "lora_dropout" in name and isinstance(module, nn.Dropout)
        ]

    @property
    def stock(self) -> Any:
        """Return the transformers model itself, from inside PEFT's wrapper if there is one."""
        return self.module.get_base_model() if hasattr(self.module, "peft_config") else self.module

    @property
    def backbone(self) -> Any:
        """Return the part of the model below its head, which maps token ids to hidden states."""
        stock = self.stock
        if stock.base_model is not stock:
            return stock.base_model
        text_model = getattr(stock, "language_model", stock)  # Llama 4 names no base model
        return getattr(text_model, "model", stock)

    @property
    def layers(self) -> list[nn.Module]:
        """Return the text model's blocks, which are the units of sharding and of activation checkpointing."""
        in_towers = {module for tower in tower_modules(self.stock) for module in tower.modules()}
        blocks = [module for module in self.module.modules() if isinstance(module, GradientCheckpointingLayer)]
        return [block for block in blocks if block not in in_towers]

    @property
    def activation_checkpointing(self) -> bool:
        """Return whether each layer is recomputed in the backward pass. It may be set between passes."""
        return self._checkpointing

    @activation_checkpointing.setter
    def activation_checkpointing(self, on: bool) -> None:
        if on and not self._layers_can_checkpoint:
            require(self.layers, f"{type(self.stock).__name__} does not support activation checkpointing")
            for layer in self.layers:
                layer.forward = self._checkpointed(layer.forward, always=False)
            self._layers_can_checkpoint = True
        self._checkpointing = on

    @property
    def uses_cpu_kernels(self) -> bool:
        """Return whether the tuned kernels of `cpu/` apply to this model at this moment."""
        is_float32 = self.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")  # the caller may autocast
        return self.is_large and is_float32 and is_tuned(self.device) and not self.fixed_kernels

    @property
    def is_large(self) -> bool:
        """Return whether any linear layer is large enough to gain from tuned kernels."""
        return bool(self._large_linear_layers)

    def _compile_layers(self, steps: Compile) -> None:
        """Prepare the layers to run compiled. Call this once, before activation checkpointing wraps them."""
        if any(steps) and not (self.abilities.packing and self.layers):
            notify(f"{type(self.stock).__name__} runs eagerly, since only a model that packs its sequences is compiled")
        elif any(steps):
            CompiledLayers(self.layers, left_out=[*self.mixers, *self.experts, *self.routers])
            self.compiled = steps

    def tensor(self, indices: np.ndarray | Sequence[int]) -> Tensor:
        """Return token ids or indices as an int64 tensor on the model's device."""
        return torch.as_tensor(indices, dtype=torch.long, device=self.device)

    @contextmanager
    def running(self, packed: PackedPass | None = None) -> Iterator[None]:
        """Set up a call into the model: eval mode, the compute dtype and, if one is given, a packed pass.

        Every call into the model runs in this block. LoRA's dropout is on only while gradients are enabled.
        """
        if self.module.training:
            self.module.eval()
        with ExitStack() as stack:
            stack.enter_context(computing_in(self.dtype, self.device))
            if self.dtype == torch.bfloat16:
                stack.enter_context(experts_computing_in(self.dtype, self.experts))
            if packed:
                stack.enter_context(use_pass(self.config, self.mixers, self.routers, packed))
                if self.uses_cpu_kernels:
                    stack.enter_context(fastest_matmuls(self._large_linear_layers))
                if packed.is_compiled:
                    stack.enter_context(compiler_settings())
            elif self.dtype == torch.float32 and self.device.type == "cuda":
                stack.enter_context(FusedStockAttention())
            for dropout in self._lora_dropouts:
                stack.callback(dropout.train, dropout.training)
                dropout.train(torch.is_grad_enabled())
            yield

    @contextmanager
    def without_dropout(self) -> Iterator[None]:
        """Switch LoRA's dropout off within this block, so that passes with and without gradients agree."""
        dropouts, self._lora_dropouts = self._lora_dropouts, []
        try:
            yield
        finally:
            self._lora_dropouts = dropouts

    def run_backbone(
        self,
        input_ids: Tensor,
        positions: Tensor,
        attention: Attention,
        recurrence: Recurrence | None = None,
        is_compiled: bool = False,
        replay: RouteReplay | None = None,
        **options: Any,
    ) -> Any:
        """Run the layers below the head on packed tokens. `attention` and `recurrence` keep the sequences apart."""
        is_worth_hooks = (self.is_large or self.saves_memory) and is_tuned(self.device)
        saved_tensor_hooks = LeanActivations(compact=self.saves_memory) if is_worth_hooks else nullcontext()
        with self.running(PackedPass(attention, recurrence, positions, is_compiled, replay)), saved_tensor_hooks:
            options.setdefault("position_ids", positions[None])  # with images, they may differ from the indices
            return self.backbone(input_ids=input_ids[None], use_cache=False, **options)

    def recurrence(self, layout: Layout) -> TreeRecurrence | None:
        """Return the object that runs this model's mixers over a layout, or None if it has no mixers."""
        if not self.mixers:
            return None
        handover_rows = HANDOVER_ROWS if self.abilities.state_handover else None
        return TreeRecurrence(layout, self.device, handover_rows, self._checkpointed)

    def project(self, hidden: Tensor) -> Projection:
        """Return the head at these hidden states, [tokens, width]. Unless it is fused, this computes the logits."""
        return self.fused_projection(hidden) if self.abilities.fused_head else Projection((self.own_logits(hidden),))

    def logits(self, hidden: Tensor) -> Tensor:
        """Return all logits of these hidden states at once, as [tokens, vocabulary], without gradient."""
        head = self.project(hidden).cast(self.dtype)
        if self.uses_cpu_kernels and head.weights:
            products = map(linear, head.features, head.weights)
            return head.apply_soft_cap(reduce(Tensor.add_, products))
        return head.logits()

    def fused_projection(self, hidden: Tensor) -> Projection:
        """Return the head at these hidden states as matmul operands, without computing any logits."""
        with self.running():
            return projection_of(self.stock.get_output_embeddings(), self.config, hidden)

    def own_logits(self, hidden: Tensor) -> Tensor:
        """Return the logits by the model's own forward pass, with `hidden` substituted for its backbone's output."""
        output = self.backbone_output_class(last_hidden_state=hidden[None])
        unread_ids = hidden.new_zeros(1, len(hidden), dtype=torch.long)
        with self.running(), wrapping_forward(self.backbone, lambda *_, **__: output):
            return self.module(input_ids=unread_ids, use_cache=False).logits[0]

    def _checkpointed(self, forward: Callable[..., Any], always: bool = True) -> Callable[..., Any]:
        """Wrap a function in activation checkpointing: always, or only while `activation_checkpointing` is on.

        transformers' own switch cannot be used, since it needs train mode and would recompute outside `running`.
        """

        def recomputable(packed: PackedPass | None, /, *args: Any, **kwargs: Any) -> Any:
            with self.running(packed):
                return forward(*args, **kwargs)

        def checkpointed(*args: Any, **kwargs: Any) -> Any:
            if torch.is_grad_enabled() and (always or self._checkpointing):
                return checkpoint(recomputable, current_pass(), *args, use_reentrant=False, **kwargs)
            return forward(*args, **kwargs)

        return checkpointed

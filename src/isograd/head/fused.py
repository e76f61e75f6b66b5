"""Run the fused head: compute logits in chunks of tokens, and take each chunk's gradient while its logits exist.

The logits, the hidden states' gradient and the weights' gradient cost one matmul each. A head that keeps no logits
usually pays for a fourth, to recompute them in the backward pass. That is avoidable if the loss's gradient with respect
to the outputs is known during the forward pass, so the caller may predict it with `output_grad_fn`. The backward pass
checks the prediction and recomputes if it was wrong, so a wrong prediction costs time but never changes a result.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from isograd.core.tokens import upcast
from isograd.cpu.matmul import fastest_addmm_, is_worth_tuning
from isograd.cpu.memory import large_empty
from isograd.cpu.switch import is_tuned
from isograd.head.options import HeadOptions
from isograd.head.projection import AddMM, Projection, padded_on_cpu
from isograd.head.rows import (
    BackwardFn,
    from_logits,
    logprobs_in_place,
    logprobs_on_supports,
    logprobs_on_supports_in_place,
    outputs_by_autograd,
)
from isograd.head.triton_support import uses_triton
from isograd.sequences.replay import Supports

# Maps the outputs so far ([outputs, tokens], with zeros for the chunks still to come) to the loss's gradient for them.
OutputGradFn = Callable[[Tensor], Tensor]

_CPU_CHUNK_TOKENS = 256
_GPU_CHUNK_TOKENS = 2048
_VOCABULARY_BLOCK = 512


def token_outputs(
    head: Projection, targets: Tensor, options: HeadOptions, output_grad_fn: OutputGradFn | None = None
) -> Tensor:
    """Return the outputs that `options.names` lists, as [outputs, tokens]. Any loss can differentiate them."""
    if options.teacher is not None:
        options = replace(options, teacher=options.teacher.cast(options.dtype))
    with torch.autocast(targets.device.type, enabled=False):
        if not head.weights:  # the model has computed its logits already
            return _outputs_from_logits(head.features[0], targets, options, slice(None))
        chunked = _ChunkedHead(targets, options, head.soft_cap)
        # Inside a Function's forward, grad mode is always off.
        return _FusedHead.apply(chunked, output_grad_fn, torch.is_grad_enabled(), *head.features, *head.weights)


class _FusedHead(torch.autograd.Function):
    """Connects the chunked head to autograd. `operands` holds a `Projection`'s features, then its weights."""

    @staticmethod
    def forward(
        ctx: Any, chunked: "_ChunkedHead", output_grad_fn: OutputGradFn | None, grad_enabled: bool, *operands: Tensor
    ) -> Tensor:
        needs_grad = ctx.needs_input_grad[-len(operands) :]
        weights_need_grad = needs_grad[len(operands) // 2 :]
        # With one output and frozen weights, any loss only scales each token's gradient, which backward can do.
        ctx.scale_in_backward = not any(weights_need_grad) and len(chunked.options.names) == 1
        if not (grad_enabled and any(needs_grad)):
            output_grad_fn = None
        elif ctx.scale_in_backward:
            output_grad_fn = torch.ones_like

        result = chunked.run(operands, needs_grad, output_grad_fn)
        ctx.chunked, ctx.needs_grad = chunked, needs_grad
        ctx.expected_output_grad = result.output_grad
        ctx.operand_grads = None if output_grad_fn is None else result.operand_grads
        ctx.save_for_backward(*operands)
        return result.outputs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
        # Autograd may add to the gradients in place, so a second backward pass must not use them again.
        grads, ctx.operand_grads = ctx.operand_grads, None
        if grads is not None and ctx.scale_in_backward:
            grads = [None if grad is None else grad * output_grad.T for grad in grads]
        elif grads is None or not torch.equal(output_grad, ctx.expected_output_grad):
            del grads  # free them before making new ones
            with torch.autocast(output_grad.device.type, enabled=False):
                grads = ctx.chunked.run(ctx.saved_tensors, ctx.needs_grad, lambda _: output_grad).operand_grads
        return None, None, None, *grads


class _PassResult(NamedTuple):
    outputs: Tensor  # [outputs, tokens]
    output_grad: Tensor  # [outputs, tokens], as `output_grad_fn` gave it
    operand_grads: list[Tensor | None]  # None for an operand that needs no gradient


@dataclass(frozen=True)
class _ChunkedHead:
    """Loops over the chunks of tokens. The forward pass runs it, and the backward pass too if it must recompute."""

    targets: Tensor
    options: HeadOptions
    soft_cap: float | None

    def run(
        self, operands: tuple[Tensor, ...], needs_grad: tuple[bool, ...], output_grad_fn: OutputGradFn | None
    ) -> _PassResult:
        """Compute the outputs and, given `output_grad_fn`, the operands' gradients."""
        pairs = len(operands) // 2
        head = Projection(operands[:pairs], operands[pairs:], self.soft_cap).cast(self.options.dtype)
        matmul_dtype = head.weights[0].dtype
        master_dtype = torch.promote_types(matmul_dtype, torch.float32)
        differentiate = output_grad_fn is not None

        outputs = operands[0].new_zeros(len(self.options.names), len(self.targets), dtype=master_dtype)
        output_grad = torch.zeros_like(outputs)
        grads = [
            _large_zeros_like(operand, master_dtype) if differentiate and needed else None
            for operand, needed in zip(operands, needs_grad, strict=True)
        ]
        chunks = self._chunks()
        buffer_rows = self._padded(chunks[0].stop) if chunks else 0  # the first chunk is the largest
        logits_buffer = large_empty(buffer_rows * head.vocabulary, matmul_dtype, outputs.device)
        is_tunable = matmul_dtype == torch.float32 and is_tuned(outputs.device) and is_worth_tuning(head.weights[0])
        addmm_: AddMM = fastest_addmm_ if is_tunable and not self.options.fixed_kernels else Tensor.addmm_

        for rows in chunks:
            raw_logits = head.raw_logits(rows, logits_buffer, addmm_)
            outputs[:, rows], backward_fn = self._chunk_outputs(head, raw_logits, rows, differentiate)
            if output_grad_fn is not None:
                output_grad[:, rows] = output_grad_fn(outputs)[:, rows]
                logits_grad, row_scale = backward_fn(output_grad[:, rows])
                _add_operand_grads(head, rows, logits_grad, row_scale, grads, addmm_)
                del logits_grad  # free it before the next chunk makes its own
        return _PassResult(outputs, output_grad, grads)

    def _chunks(self) -> list[slice]:
        """Split the tokens into chunks of about equal size, since a short last chunk would run its matmuls slowly."""
        tokens = len(self.targets)
        if not tokens:
            return []
        limit = self.options.chunk_tokens or self._default_chunk_tokens()
        chunk_count = math.ceil(tokens / limit)
        even_size = math.ceil(tokens / chunk_count)
        size = min(self._padded(even_size), limit)
        return [slice(start, min(start + size, tokens)) for start in range(0, tokens, size)]

    def _padded(self, tokens: int) -> int:
        return padded_on_cpu(tokens) if self.targets.is_cpu else tokens

    def _default_chunk_tokens(self) -> int:
        limit = _CPU_CHUNK_TOKENS if self.targets.is_cpu else _GPU_CHUNK_TOKENS
        if self._can_work_in_place or self._can_use_triton:
            return limit
        return limit // 2  # autograd keeps temporaries the size of the chunk

    @property
    def _can_work_in_place(self) -> bool:
        supports = self.options.supports
        is_uniform = supports is None or bool(supports.sizes.all())  # no row has a support, or all have
        return self.options.names == ("logprobs",) and self.soft_cap is None and is_uniform

    @property
    def _can_use_triton(self) -> bool:
        has_kernel = "divergences" not in self.options.names and self.options.supports is None
        return has_kernel and uses_triton(self.targets.device)

    def _chunk_outputs(
        self, head: Projection, raw_logits: Tensor, rows: slice, differentiate: bool
    ) -> tuple[Tensor, BackwardFn]:
        """Return one chunk's outputs and their backward function, by the fastest implementation that applies."""
        options, targets = self.options, self.targets[rows]
        if self._can_use_triton and raw_logits.dtype != torch.float64:
            from isograd.head.kernels import outputs_by_triton  # Triton may not be installed

            return outputs_by_triton(raw_logits, targets, options.names, options.temperature, self.soft_cap)
        if self._can_work_in_place and options.supports is not None:
            supports = _support_table(options.supports, rows, targets.device)
            return logprobs_on_supports_in_place(raw_logits, targets, supports, options.temperature)
        if self._can_work_in_place:
            return logprobs_in_place(upcast(raw_logits), targets, options.temperature)

        def outputs_of(raw_logits: Tensor) -> Tensor:
            return _outputs_from_logits(head.apply_soft_cap(raw_logits), self.targets, options, rows)

        return outputs_by_autograd(upcast(raw_logits), outputs_of, differentiate)


def _outputs_from_logits(logits: Tensor, targets: Tensor, options: HeadOptions, rows: slice) -> Tensor:
    """Return the outputs at `rows`. `logits` covers only those rows, but `targets` and the teacher cover all tokens."""
    outputs = {}
    if options.names != ("divergences",):
        entropies = "entropies" in options.names
        outputs = from_logits(logits, targets[rows], temperature=options.temperature, entropies=entropies)
    if options.supports is not None and "logprobs" in outputs:
        supports = _support_table(options.supports, rows, logits.device)
        truncated = logprobs_on_supports(logits, targets[rows], supports, options.temperature)
        outputs["logprobs"] = torch.where(supports[:, 0] >= 0, truncated, outputs["logprobs"])
    if options.divergence is not None and options.teacher is not None:
        outputs["divergences"] = options.divergence(logits, options.teacher.logits(rows))
    return torch.stack([outputs[name] for name in options.names])


def _support_table(supports: Supports, rows: slice, device: torch.device) -> Tensor:
    """Pad the supports of one chunk, since a table for the whole micro-batch would be as wide as its widest row."""
    return torch.from_numpy(supports[rows].padded()).to(device)


def _add_operand_grads(
    head: Projection, rows: slice, logits_grad: Tensor, row_scale: Tensor, grads: list[Tensor | None], addmm_: AddMM
) -> None:
    """Add one chunk's share to `grads`. The gradient of its logits is `row_scale[:, None] * logits_grad`."""
    logits_grad = logits_grad.to(head.weights[0].dtype)  # [rows, vocabulary]
    row_scale = row_scale[:, None]  # [rows, 1]
    for index, (features, weight) in enumerate(zip(head.features, head.weights, strict=True)):
        features_grad, weight_grad = grads[index], grads[len(head.features) + index]
        if features_grad is not None:
            features_grad[rows] = _sum_over_vocabulary(logits_grad, weight, addmm_) * row_scale
        if weight_grad is not None:
            scaled_features = (features[rows] * row_scale).to(logits_grad.dtype)
            if weight_grad.dtype == logits_grad.dtype:
                addmm_(weight_grad, logits_grad.T, scaled_features)
            else:
                weight_grad.add_(upcast(logits_grad.T @ scaled_features))


def _sum_over_vocabulary(logits_grad: Tensor, weight: Tensor, addmm_: AddMM) -> Tensor:
    """Return `logits_grad @ weight`. On a CPU in float32, each block of the vocabulary is summed separately.

    For some shapes the CPU's kernels add all terms to one running sum. That loses the small terms of the many unlikely
    tokens, and on a trained model the gradient is then off by 1e-4.
    """
    block_size = _VOCABULARY_BLOCK if weight.is_cpu and weight.dtype == torch.float32 else len(weight)
    shape = len(logits_grad), weight.shape[1]  # [rows, width]
    blocks = zip(logits_grad.split(block_size, 1), weight.split(block_size), strict=True)
    products = (
        addmm_(weight.new_empty(shape), grad_block, weight_block, beta=0) for grad_block, weight_block in blocks
    )
    total = next(products)
    for product in products:
        total.add_(product)
    return total


def _large_zeros_like(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Return zeros that are no view of another tensor, so that autograd adds a tied embedding's gradient in place."""
    return large_empty(tensor.numel(), dtype, tensor.device).zero_().view(tensor.shape).detach()

"""Stand in for the kernels that only a GPU has. Each gives the same values, and keeps the same tensors.

They replace parts of torch and Triton, so all of isograd's own code runs.
"""

import math
from contextlib import ExitStack, contextmanager
from functools import partial
from inspect import isfunction
from unittest.mock import patch

import torch
from torch.nn.attention import flex_attention
from triton.runtime.jit import JITFunction

from isograd.models import language_model
from simulated_cuda.hollow import is_hollow
from simulated_cuda.labels import tensors_in


@contextmanager
def simulated_kernels(gpu):
    with ExitStack() as patches:
        patches.enter_context(patch.object(torch, "compile", _not_compiled))
        patches.enter_context(
            patch.multiple(
                flex_attention, flex_attention_hop=partial(_flex, gpu), _FLEX_ATTENTION_DISABLE_COMPILE_DEBUG=True
            )
        )
        overrides = patches.enter_context(torch.library._scoped_library("aten", "IMPL"))
        overrides.impl("scaled_dot_product_attention", partial(_sdpa, gpu), "AutogradCUDA")
        patches.enter_context(_simulated_triton(gpu))
        if gpu.hollow:
            patches.enter_context(_with_values(gpu, language_model, "flex_attention_works"))
        yield


def _not_compiled(function=None, **_):
    """Run the function eagerly, but tell it that it is being compiled."""
    if function is None:
        return _not_compiled
    return patch.object(torch.compiler, "is_compiling", lambda: True)(function) if isfunction(function) else function


def _with_values(gpu, module, name):
    """For a small check that compares values."""
    check = getattr(module, name)
    return patch.object(module, name, patch.object(gpu, "hollow", False)(check))


class _FusedAttention(torch.autograd.Function):
    """Keeps its inputs, its output and a log-sum-exp for each row, and never the scores."""

    @staticmethod
    def forward(ctx, gpu, attend, query, key, value):
        output = torch.empty_like(query) if query.shape[3] == value.shape[3] else _new_output(query, value)
        log_sum_exp = query.new_empty(query.shape[:3], dtype=torch.float32)
        with gpu.one_kernel("attention"), torch.autocast("cuda", enabled=False):
            if not gpu.hollow:
                values, normalizers = attend(query.float(), key.float(), value.float())
                output.copy_(values), log_sum_exp.copy_(normalizers)
        ctx.set_materialize_grads(False)
        ctx.gpu, ctx.attend = gpu, attend
        ctx.save_for_backward(query, key, value, output, log_sum_exp)
        return output, log_sum_exp

    @staticmethod
    def backward(ctx, *output_grads):
        inputs = ctx.saved_tensors[:3]
        grads = [torch.empty_like(x) for x in inputs]
        with ctx.gpu.one_kernel("attention_backward"), torch.autocast("cuda", enabled=False):
            if not ctx.gpu.hollow:
                leaves = [x.detach().float().requires_grad_() for x in inputs]
                with torch.enable_grad():
                    pairs = zip(ctx.attend(*leaves), output_grads, strict=True)
                    total = sum((output * grad).sum() for output, grad in pairs if grad is not None)
                for grad, values in zip(grads, torch.autograd.grad(total, leaves), strict=True):
                    grad.copy_(values)
        return None, None, *grads


def _new_output(query, value):
    return query.new_empty(*query.shape[:3], value.shape[3])


def _attention(query, key, value, scale, change_scores, with_log_sum_exp=True):
    """Return the output and the base-2 log-sum-exp, for [batch, heads, rows, width]. A fully masked row is zero."""
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = change_scores(query @ key.mT * scale)
    log_sum_exp = scores.logsumexp(-1) / math.log(2) if with_log_sum_exp else None
    return torch.ops.aten._safe_softmax(scores, -1) @ value, log_sum_exp


def _sdpa(gpu, query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    """Run as a fused kernel where CUDA's flash or memory-efficient one applies. Otherwise the scores take memory."""
    assert not dropout_p, "the simulated attention has no dropout"
    has_groups = query.shape[1] != key.shape[1]
    assert enable_gqa or not has_groups, "the heads of query and key differ"

    def masked(scores):
        if is_causal:
            visible = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
            return scores.masked_fill(~visible, -torch.inf)
        if attn_mask is None:
            return scores
        return scores.masked_fill(~attn_mask, -torch.inf) if attn_mask.dtype == torch.bool else scores + attn_mask

    attend = partial(_attention, scale=scale or query.shape[-1] ** -0.5, change_scores=masked)
    is_flash = query.dtype.itemsize == 2 and attn_mask is None
    is_memory_efficient = query.dtype != torch.float64 and not has_groups
    if is_flash or is_memory_efficient:
        return _FusedAttention.apply(gpu, attend, query, key, value)[0]
    return attend(query, key, value, with_log_sum_exp=False)[0]


def _flex(gpu, query, key, value, score_mod, block_mask, scale, kernel_options):
    """Like the real kernel, it visits only the listed blocks, and asks `mask_mod` only in those that are not full."""
    rows, columns, counts, indices, full_counts, full_indices, *_, block_rows, block_columns, mask_mod = block_mask
    assert (rows, columns) == (query.shape[2], key.shape[2]), "the block mask was made for other lengths"
    device = query.device  # the graph keeps the functions below, so they must not hold the query

    def listed(counts, indices):
        """[batch, heads, rows, columns]"""
        in_use = torch.arange(indices.shape[-1], device=device) < counts[..., None]
        blocks = torch.zeros_like(indices).scatter_add(-1, indices.long(), in_use.to(indices.dtype)) > 0
        return blocks.repeat_interleave(block_rows, 2).repeat_interleave(block_columns, 3)[..., :rows, :columns]

    def modified(scores):
        batch, head, row, column = (torch.arange(size, device=device) for size in scores.shape)
        position = batch[:, None, None, None], head[:, None, None], row[:, None], column
        visible = listed(counts, indices) & mask_mod(*position)
        if full_counts is not None:
            visible = visible | listed(full_counts, full_indices)
        return score_mod(scores, *position).masked_fill(~visible, -torch.inf)

    attend = partial(_attention, scale=scale, change_scores=modified)
    return *_FusedAttention.apply(gpu, attend, query, key, value), query.new_empty(0)


def _head_outputs(logits, targets, cap, temperature, CAPPED):
    """Return, as [3, rows], the targets' log-probabilities, log-sum-exps and entropies."""
    logits = (cap * torch.tanh(logits / cap) if CAPPED else logits) / temperature
    logprobs = logits.log_softmax(1)
    entropies = -(logprobs.exp() * logprobs).sum(1)
    return torch.stack([logprobs.gather(1, targets[:, None])[:, 0], logits.logsumexp(1), entropies])


def _head_forward(logits, targets, outputs, cap, temperature, CAPPED, **_):
    outputs.copy_(_head_outputs(logits.float(), targets, cap, temperature, CAPPED))


def _head_backward(logits, targets, output_grad, cap, temperature, CAPPED, **_):
    with torch.enable_grad():
        leaf = logits.detach().float().requires_grad_()
        outputs = _head_outputs(leaf, targets, cap, temperature, CAPPED)
    logits.copy_(torch.autograd.grad(outputs, leaf, output_grad)[0])


def _simulated_triton(gpu):
    """Triton's interpreter takes 50 ms for a row, so formulas stand in. test_kernels.py runs the kernels themselves."""
    formulas = {"forward": _head_forward, "backward": _head_backward}

    def launch(kernel, *args, grid, warmup, **options):
        arguments = dict(zip(kernel.arg_names, args, strict=False)) | options
        tensors = tensors_in(*arguments.values())
        if not all(tensor.is_cuda for tensor in tensors):
            raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
        with gpu.one_kernel(f"triton {kernel.__name__}"):
            if not (gpu.hollow and any(map(is_hollow, tensors))):
                formulas[kernel.__name__](**arguments)

    return patch.object(JITFunction, "run", launch)

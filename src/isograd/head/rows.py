"""Compute the per-token outputs from each row of logits, and the gradient back to that row."""

from collections.abc import Callable

import torch
from torch import Tensor

from isograd.core.errors import require
from isograd.core.tokens import check_shape, upcast

# Maps the outputs' gradient, [outputs, rows], to (G, s), where the logits' gradient is s[:, None] * G.
# The scale s is kept separate, because it is cheaper to apply to the small operands of the two matmuls that follow.
BackwardFn = Callable[[Tensor], tuple[Tensor, Tensor]]


def from_logits(
    logits: Tensor, targets: Tensor, *, temperature: float | Tensor = 1.0, entropies: bool = False
) -> dict[str, Tensor]:
    """Return a dict of differentiable per-token outputs, computed from logits that you already have.

    `logits` is [tokens, vocabulary] and is divided by `temperature`. `targets` is [tokens]. The keys are `logprobs` (of
    the targets), `logsumexp` and, if you ask for it, `entropies`.
    """
    require(logits.ndim == 2, f"logits needs shape (tokens, vocabulary), not {tuple(logits.shape)}")
    check_shape("targets", targets, len(logits))
    logits = upcast(logits)
    if isinstance(temperature, Tensor) or temperature != 1:  # a learnt temperature needs its gradient at 1 too
        logits = logits / temperature
    logsumexp = logits.logsumexp(-1)
    target_logits = logits.gather(1, targets[:, None])[:, 0]
    outputs = {"logprobs": target_logits - logsumexp, "logsumexp": logsumexp}
    if entropies:
        # The clamp makes a logit of -inf add 0 rather than 0 * inf.
        logprobs = (logits - logsumexp[:, None]).clamp(min=torch.finfo(logits.dtype).min)
        outputs["entropies"] = -(logprobs.exp() * logprobs).sum(-1)
    return outputs


def outputs_by_autograd(
    raw_logits: Tensor, outputs_of: Callable[[Tensor], Tensor], differentiate: bool
) -> tuple[Tensor, BackwardFn]:
    """Return any outputs and their backward function, at the price of a few temporaries the size of the chunk."""
    with torch.set_grad_enabled(differentiate):
        outputs = outputs_of(raw_logits.requires_grad_(differentiate))

    def backward_fn(output_grad: Tensor) -> tuple[Tensor, Tensor]:
        (logits_grad,) = torch.autograd.grad(outputs, raw_logits, output_grad)
        return logits_grad, torch.ones_like(output_grad[0])

    return outputs.detach(), backward_fn


def logprobs_in_place(logits: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, BackwardFn]:
    """Return the log-probabilities alone and their backward function. It overwrites `logits`, to need no buffer."""
    targets = targets[:, None]
    logits.sub_(logits.amax(1, keepdim=True))
    if temperature != 1:
        logits.div_(temperature)
    target_logits = logits.gather(1, targets)
    exps = logits.exp_()
    sum_exp = exps.sum(1, keepdim=True)

    def backward_fn(output_grad: Tensor) -> tuple[Tensor, Tensor]:
        # one_hot - softmax = (exps - sum_exp * one_hot) / -sum_exp
        row_scale = output_grad[0] / (-temperature * sum_exp[:, 0])
        return exps.scatter_add_(1, targets, -sum_exp), row_scale

    logprobs = target_logits - sum_exp.log()  # [rows, 1]
    return logprobs.T, backward_fn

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


def logprobs_on_supports(logits: Tensor, targets: Tensor, supports: Tensor, temperature: float) -> Tensor:
    """Return each target's log-probability among the tokens of its support. It is differentiable.

    supports: [rows, width], with -1 after each row's own tokens. A row that has none gives a value of no meaning.
    """
    kept = upcast(logits.gather(1, supports.clamp(min=0)))
    is_padding = supports < 0
    is_padding[:, 0] = False  # or such a row would give NaN, also in the gradient
    kept = kept.masked_fill(is_padding, -torch.inf)
    target_logits = upcast(logits.gather(1, targets[:, None]))
    return -((kept - target_logits) / temperature).logsumexp(1)


def logprobs_on_supports_in_place(
    logits: Tensor, targets: Tensor, supports: Tensor, temperature: float
) -> tuple[Tensor, BackwardFn]:
    """Return `logprobs_on_supports`, for rows that all have one, and a backward function that overwrites `logits`."""
    columns, targets = supports.clamp(min=0), targets[:, None]
    kept = upcast(logits.gather(1, columns)).masked_fill_(supports < 0, -torch.inf)
    kept.sub_(upcast(logits.gather(1, targets))).div_(temperature)  # [rows, width]

    def backward_fn(output_grad: Tensor) -> tuple[Tensor, Tensor]:
        # The gradient is one_hot - softmax on the support, and 0 elsewhere. Padding adds 0 to the first column.
        kept_grad = (supports == targets).to(kept.dtype) - kept.softmax(1)
        return logits.zero_().scatter_add_(1, columns, kept_grad.to(logits.dtype)), output_grad[0] / temperature

    return -kept.logsumexp(1)[None], backward_fn

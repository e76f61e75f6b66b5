"""Read each token's weight from the gradient at its logits or at its last hidden state.

If the loss depends on a position's logits z only through log p(target), with p = softmax(z / T), then its gradient
there is w / T * (p - onehot(target)), for a number w: the token's weight. At the hidden state it is that times the
head's matrix. So one projection gives w, and what it leaves over says whether the loss is of that form at all.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

NO_TOKEN = -1
_CHUNK_ELEMENTS = 2**22  # of logits at once
_PROBED_TOKENS = 8
_EXACT = 1e-3  # a residual below this calls for no search
_CONFIDENT = 0.98


class Head(NamedTuple):
    """Holds the matrix [vocabulary, width] and the bias that turn a hidden state into logits."""

    matrix: Tensor
    bias: Tensor | None


class Tokens(NamedTuple):
    """Holds the logits or hidden states of a pass, and their gradient. Neither is copied, since logits are large."""

    values: Tensor  # [all positions, width]
    grad: Tensor  # [all positions, width]
    live: Tensor  # the indices of the positions that have a gradient
    next_ids: Tensor  # the input token that follows each of those


class Reading(NamedTuple):
    """Holds what was read from a gradient, with one number for each token."""

    weight: Tensor
    size: Tensor  # the gradient's norm at weight 1, or 0 if unknown. The smaller it is, the less exact is the weight
    residual: Tensor  # the share of the gradient that the weight does not explain
    nll: Tensor
    is_next: Tensor  # whether the target is the next token of the input


def read(tokens: Tokens, head: Head | None, temperature: float) -> Reading:
    """Read the weight of each token that has a gradient. With no `head`, the tokens' values are logits."""
    vocabulary = len(head.matrix) if head else tokens.values.shape[1]
    size = max(_CHUNK_ELEMENTS // vocabulary, 64 if head else 1)  # a matmul on fewer rows is slow
    chunks = [
        _read_chunk(tokens.values[live], tokens.grad[live].float(), next_ids, head, temperature)
        for live, next_ids in zip(tokens.live.split(size), tokens.next_ids.split(size), strict=True)
    ]
    return Reading(*(torch.cat(parts).cpu() for parts in zip(*chunks, strict=True)))


def _read_chunk(values: Tensor, grad: Tensor, next_ids: Tensor, head: Head | None, temperature: float) -> Reading:
    logits = torch.nn.functional.linear(values.to(head.matrix.dtype), *head) if head else values
    logprobs = (logits.float() / temperature).log_softmax(-1)
    probabilities = logprobs.exp()
    if head:  # the gradient at a hidden state does not show the target, so take it to be the next token
        targets, is_sure = next_ids.clamp(min=0), next_ids >= 0
    else:
        targets, is_sure = _targets(probabilities, grad, next_ids)

    # `unit` is the gradient at weight 1. The target's p - 1 is minus the sum of the others, which is exact near p = 1.
    unit = probabilities.scatter_(1, targets[:, None], 0)
    unit.scatter_(1, targets[:, None], -unit.sum(1, keepdim=True))
    size = unit.norm(dim=1)
    if head:
        unit = (unit.to(head.matrix.dtype) @ head.matrix).float()

    # Project the gradient onto `unit`.
    largest = grad.abs().amax(1, keepdim=True)  # squares of the gradient itself could underflow
    grad = grad / largest
    share = (grad * unit).sum(1) / unit.square().sum(1).clamp(min=1e-30)
    residual = (grad - share[:, None] * unit).norm(dim=1) / grad.norm(dim=1)
    weight = share.double() * largest[:, 0] * temperature
    nll = -logprobs.gather(1, targets[:, None])[:, 0]
    return Reading(weight, size * is_sure, residual, nll, targets == next_ids)


def _targets(probabilities: Tensor, grad: Tensor, next_ids: Tensor) -> tuple[Tensor, Tensor]:
    """Return each position's target, and whether it is certain."""
    # The target has the largest gradient. But if one token is all but certain, its runner-up ties with it.
    largest, found = grad.abs().max(1)
    guess = next_ids.clamp(min=0)[:, None]
    has_large_gradient = grad.gather(1, guess)[:, 0].abs() >= largest / 2
    is_confident = probabilities.gather(1, guess)[:, 0] > _CONFIDENT
    is_next = (has_large_gradient | is_confident) & (next_ids >= 0)
    return torch.where(is_next, next_ids, found), is_next | (probabilities.amax(1) < _CONFIDENT)


def typical_residual(tokens: Tokens, head: Head | None, temperature: float) -> float:
    """Estimate the residual quickly, as the median over a few tokens, preferably ones whose next token is known."""
    has_next = tokens.next_ids >= 0
    candidates = has_next.nonzero()[:, 0] if has_next.any() else torch.arange(len(tokens.live))
    stride = max(len(candidates) // _PROBED_TOKENS, 1)
    chosen = candidates[::stride][:_PROBED_TOKENS].to(tokens.live.device)
    few = tokens._replace(live=tokens.live[chosen], next_ids=tokens.next_ids[chosen])
    return float(read(few, head, temperature).residual.nan_to_num(1.0).median())


def find_temperature(tokens: Tokens, head: Head | None) -> tuple[float, float]:
    """Return the script's temperature, and the residual at it. It is taken to be 1 unless another fits far better."""
    at_one = typical_residual(tokens, head, 1.0)
    if at_one < _EXACT / 10:
        return 1.0, at_one

    def residual(log_temperature: float) -> float:
        return typical_residual(tokens, head, math.exp(log_temperature))

    step = 0.5  # search a grid of log-temperatures, and then halve the step around the best
    best = min((step * offset for offset in range(-6, 7)), key=residual)
    least = residual(best)
    while step > _EXACT / 20:
        step /= 2
        neighbours = [(residual(other), other) for other in (best - step, best + step)]
        least, best = min((least, best), *neighbours)
    # Prefer a round number, since people type those, and the weights are only as exact as the temperature is.
    for temperature in (round(math.exp(best), 2), math.exp(best)):
        found = typical_residual(tokens, head, temperature)
        if found <= 1.5 * least + 1e-6 and found < at_one / 2:
            return temperature, found
    return 1.0, at_one

"""From logits to tokens."""

import torch
from torch import Tensor

from isograd.sampling.settings import Sampling


def draw(logits: Tensor, uniforms: Tensor, settings: Sampling) -> tuple[Tensor, Tensor]:
    """[rows, vocabulary] and one number in [0, 1) for each row -> tokens and their log-probabilities.

    Inverting the cumulative distribution makes a row's token depend on its own random number alone.
    """
    logits = logits.contiguous()
    if settings.temperature == 0:
        logprobs, tokens = logits.log_softmax(-1).max(-1)
        return tokens, logprobs
    logits, order = logits / settings.temperature, None
    if settings.top_k is not None or settings.top_p < 1:
        logits, order = logits.topk(min(settings.top_k or logits.shape[-1], logits.shape[-1]))
    if settings.top_p < 1:
        probabilities = logits.softmax(-1)
        logits = logits.masked_fill(probabilities.cumsum(-1) - probabilities >= settings.top_p, -torch.inf)
    probabilities = logits.softmax(-1)
    cumulative = probabilities.cumsum(-1, dtype=torch.float64)
    chosen = torch.searchsorted(cumulative, uniforms[:, None] * cumulative[:, -1:], right=True)
    chosen = chosen.clamp(max=logits.shape[-1] - 1)  # reached by NaN only, which the caller reports
    tokens = chosen if order is None else order.gather(1, chosen)
    return tokens[:, 0], (probabilities.gather(1, chosen) / cumulative[:, -1:]).log()[:, 0]

"""Draw tokens from logits, with temperature, top-k and top-p."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from isograd.sampling.settings import Sampling

_BLOCK_TOKENS = 128
_BELOW_ONE = 1 - 2**-50  # keeps rounding from selecting a token past the last one that has any probability


class Drawn(NamedTuple):
    """Holds each row's token and its log-probability, and its support if the settings ask for that.

    supports: [rows, top_k], with -1 for the tokens that top-p removed.
    support_masses: the probability of each row's support under the whole softmax.
    """

    tokens: Tensor
    logprobs: Tensor
    supports: Tensor | None = None
    support_masses: Tensor | None = None


def draw(logits: Tensor, uniforms: Tensor, settings: Sampling) -> Drawn:
    """Draw a token for each row of `logits`.

    uniforms: a random number in [0, 1) for each row. The token is found by inverting the cumulative distribution, so it
        does not depend on the random numbers of other rows.
    """
    logits = logits.contiguous()
    if settings.excluded:
        logits = logits.index_fill(1, logits.new_tensor(settings.excluded, dtype=torch.long), -torch.inf)
    if settings.temperature == 0:
        logprobs, tokens = logits.log_softmax(-1).max(-1)
        return Drawn(tokens, logprobs)
    all_logits = _apply_temperature(logits, settings.temperature)
    logits, candidates = _apply_top_k_and_top_p(all_logits, settings)
    probabilities = logits.softmax(-1)

    # Pick a block of tokens and then a token inside it, so that no float64 sum runs over the whole vocabulary.
    padding = -probabilities.shape[1] % _BLOCK_TOKENS
    padded = pad(probabilities, (0, padding)) if padding else probabilities
    blocks = padded.unflatten(1, (-1, _BLOCK_TOKENS))
    block_masses = blocks.sum(-1)
    block, cumulative, target = _invert_cdf(block_masses, uniforms[:, None])
    mass, total = block_masses.gather(1, block), cumulative[:, -1:]
    fraction_of_block = (target - cumulative.gather(1, block) + mass) / mass
    in_block = blocks.take_along_dim(block[..., None], 1)[:, 0]
    offset, _, _ = _invert_cdf(in_block, fraction_of_block)

    chosen = block * _BLOCK_TOKENS + offset
    chosen = chosen.clamp(max=logits.shape[-1] - 1)  # only NaN logits reach the padding, and the caller reports those
    tokens = chosen if candidates is None else candidates.gather(1, chosen)
    logprobs = (probabilities.gather(1, chosen) / total).log()
    if not settings.record_supports or candidates is None:
        return Drawn(tokens[:, 0], logprobs[:, 0])
    supports = candidates.masked_fill(logits == -torch.inf, -1)
    masses = (logits.logsumexp(-1) - all_logits.logsumexp(-1)).exp()
    return Drawn(tokens[:, 0], logprobs[:, 0], supports, masses)


def _invert_cdf(masses: Tensor, fractions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Find where each row's cumulative mass reaches its fraction. Return that column, the sums, and that mass."""
    cumulative = masses.cumsum(-1, dtype=torch.float64)
    target = fractions.clamp(0, _BELOW_ONE) * cumulative[:, -1:]
    column = torch.searchsorted(cumulative, target, right=True).clamp(max=masses.shape[1] - 1)
    return column, cumulative, target


def _apply_temperature(logits: Tensor, temperature: float) -> Tensor:
    """Divide by the temperature. The largest logit is moved to 0 first, so that a tiny temperature cannot overflow."""
    if temperature == 1:
        return logits
    limits = torch.finfo(logits.dtype)
    temperature = min(max(temperature, limits.tiny), 1 / limits.tiny)  # or it would round to 0 or to infinity
    return (logits - logits.amax(-1, keepdim=True)).div_(temperature)


def _apply_top_k_and_top_p(logits: Tensor, settings: Sampling) -> tuple[Tensor, Tensor | None]:
    """Return the truncated logits, and the token of each column. That is None if the columns keep their order."""
    if settings.top_k is None and settings.top_p == 1:
        return logits, None
    vocabulary = logits.shape[-1]
    logits, candidates = logits.topk(min(settings.top_k or vocabulary, vocabulary))
    if settings.top_p < 1:
        probabilities = logits.softmax(-1)
        mass_before = probabilities.cumsum(-1) - probabilities
        outside = mass_before >= settings.top_p
        outside[:, 0] = False  # the likeliest token stays even if top_p rounds to 0
        logits = logits.masked_fill(outside, -torch.inf)
    return logits, candidates

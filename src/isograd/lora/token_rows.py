"""Train the embedding rows of single tokens. LoRA needs that for tokens that the base lacks or never trained."""

from collections.abc import Collection
from typing import Any

import torch
from torch.nn.functional import normalize

from isograd.models.towers import name_of

_SAMPLED_ROWS = 1024
_NEGLIGIBLE = 1e-3  # of a typical row's norm
_SAME_DIRECTION = 0.999  # a cosine similarity


@torch.no_grad()
def untrained_tokens(stock: Any, used: Collection[int], added: Collection[int]) -> list[int]:
    """Return the `used` ids that pretraining never saw. `added` holds all the tokenizer's added tokens.

    Such a token's embedding has decayed to nothing, or its row of the head has moved just like those of the other
    unseen tokens. No change to the layers can then make it likelier than they are.
    """
    embeddings, head = stock.get_input_embeddings().weight, stock.get_output_embeddings().weight
    peers = sorted(index for index in added if index < min(len(embeddings), len(head)))
    candidates = [index for index in peers if index in used]
    if not candidates:
        return []
    stride = max(len(embeddings) // _SAMPLED_ROWS, 1)
    typical_norm = embeddings[::stride].float().norm(dim=1).median()
    is_blank = embeddings[candidates].float().norm(dim=1) < _NEGLIGIBLE * typical_norm
    cosines = normalize(head[candidates].float()) @ normalize(head[peers].float()).T  # [candidates, peers]
    has_twin = (cosines > _SAME_DIRECTION).sum(1) > 1  # every row matches itself
    return [index for index, untrained in zip(candidates, (is_blank | has_twin).tolist(), strict=True) if untrained]


def for_peft(stock: Any, tokens: Collection[int], whole: Collection[str]) -> dict[str, list[int]] | None:
    """Return PEFT's `trainable_token_indices`. PEFT adds a tied head by itself, and the `whole` modules need none."""
    layers = [stock.get_input_embeddings(), stock.get_output_embeddings()]
    if layers[0].weight is layers[1].weight:
        layers.pop()
    names = [name_of(stock, layer) for layer in layers] if tokens else []
    return {name: sorted(tokens) for name in names if name not in whole} or None

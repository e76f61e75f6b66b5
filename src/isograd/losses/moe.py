"""The load-balancing loss of mixture-of-experts models."""

from dataclasses import dataclass

import torch

from isograd.core.errors import require
from isograd.core.metrics import Mean
from isograd.core.terms import Term
from isograd.core.tokens import Tokens
from isograd.losses.base import Loss, Named


@dataclass(frozen=True)
class BalanceLoss(Loss):
    """experts * sum over experts of (share of rows routed there) * (mean router probability).

    Rows are all (token, layer) of the step, prompts included. It is a product of two batch means, so no
    rescaling of per-piece losses gives it: the shares are counted over the whole step first.
    """

    top_k: int
    coef: float = 1.0

    def __call__(self, tokens: Tokens) -> Named:
        routed = tokens.routing
        logits = routed["router_logits"]  # [tokens, layers, experts]
        experts = logits.shape[-1]
        require(0 < self.top_k <= experts, f"top_k must be between 1 and the {experts} experts")
        chosen = torch.zeros_like(logits).scatter(-1, logits.topk(self.top_k).indices, 1)
        probabilities = logits.softmax(-1).mean(1).double()
        shares = Mean(chosen.double().mean(1), routed)
        term = Term(lambda shares: experts * probabilities @ shares, routed, coef=self.coef, given=shares)
        return {"moe_aux_loss": term}

    @property
    def local(self) -> bool:
        return True

"""Define the load-balancing loss of mixture-of-experts models."""

from dataclasses import dataclass

import torch
from torch import Tensor

from isograd.core.errors import require
from isograd.core.metrics import Mean
from isograd.core.terms import Term
from isograd.core.tokens import Tokens
from isograd.losses.base import Loss, NamedEntries


@dataclass(frozen=True)
class BalanceLoss(Loss):
    """Encourages a mixture-of-experts router to use its experts evenly. This is the auxiliary load-balancing loss of
    the Switch Transformer (Fedus et al., 2021, arXiv:2101.03961): coef * experts * sum(F[e] * P[e] for each expert e).

    Over every token and layer of the step, prompts included, F[e] is the fraction that has e among its `top_k` experts,
    and P[e] is the router's mean probability for e. Two batch means are multiplied, so no rescaling of the
    micro-batches' own losses gives the result: F is counted over the whole step first.
    """

    top_k: int
    coef: float = 1.0

    def __call__(self, tokens: Tokens) -> NamedEntries:
        """Return the term `moe_aux_loss`, computed from the `router_logits` of `tokens.routing`."""
        routed = tokens.routing
        logits = routed["router_logits"]  # [tokens, layers, experts]
        experts = logits.shape[-1]
        require(0 < self.top_k <= experts, f"top_k must be between 1 and the {experts} experts")
        is_chosen = torch.zeros_like(logits).scatter(-1, logits.topk(self.top_k).indices, 1)  # 1 or 0
        shares = Mean(is_chosen.double().mean(1), routed)  # F
        probabilities = logits.softmax(-1).mean(1).double()  # [tokens, experts]; their mean over tokens is P

        def per_token(batch_shares: Tensor) -> Tensor:
            return experts * probabilities @ batch_shares

        return {"moe_aux_loss": Term(per_token, routed, coef=self.coef, given=shares)}

    @property
    def local(self) -> bool:
        """Return True, since once F is known, each token's gradient depends on that token alone."""
        return True

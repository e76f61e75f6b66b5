"""Compute the ground truth: the stock model in float64, on one sequence at a time, with no padding or packing."""

import copy
from functools import cache
from typing import Any

import torch
from torch import Tensor

from isograd.audit.offline.rows import Row
from isograd.audit.offline.tiny_model import Family, logits_of, tiny_model, trained_weights


@cache
def _float64_model(family: Family) -> Any:
    return copy.deepcopy(tiny_model(family)).double().eval()


@cache
@torch.enable_grad()
def token_logprobs(family: Family, ids: tuple[int, ...]) -> Tensor:
    """Return the log-probability of each token after the first, with its autograd graph: [len(ids) - 1]."""
    logits = logits_of(_float64_model(family), ids)[:-1]
    return logits.log_softmax(-1)[range(len(ids) - 1), ids[1:]]


@cache
@torch.enable_grad()
def token_cross_entropy(family: Family, row: Row, position: int) -> tuple[float, Tensor]:
    """Return one token's cross-entropy, and its gradient over all parameters as one vector."""
    loss = -token_logprobs(family, row.ids)[position - 1]
    parameters = trained_weights(_float64_model(family))
    # The row's other tokens share the cached graph.
    grads = torch.autograd.grad(loss, parameters, retain_graph=True, materialize_grads=True)
    return loss.item(), torch.cat([grad.flatten() for grad in grads])

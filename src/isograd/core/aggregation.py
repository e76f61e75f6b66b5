"""Define how a term's values are weighted, and what their sum is divided by."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from isograd.core.errors import InputError, require, require_known
from isograd.core.tokens import Tokens

# What each mode counts over the whole step.
_UNITS = {
    "token_mean": "tokens",
    "token_sum": "nothing",
    "token_const": "nothing",
    "seq_mean_token_mean": "sequences",
    "seq_mean_token_sum": "sequences",
    "seq_mean_token_const": "sequences",
    "group_mean_token_mean": "groups",
    "pair_mean": "pairs",
}


@dataclass(frozen=True)
class Aggregation:
    """Says how per-token values become one number: how each is weighted, and what divides their sum.

    A sequence has n scored tokens and the weight s. Over the whole step, N = sum(s * n) and B = sum(s).
    A token's value is multiplied by its `token_weights`, if any, and by:

        token_mean              s / N
        token_sum               s
        token_const             s / denominator
        seq_mean_token_mean     s / (B * n)
        seq_mean_token_sum      s / B
        seq_mean_token_const    s / (B * length)
        group_mean_token_mean   s / (number of groups * the group's own N)
        pair_mean               s / (sum of the pairs' s), with one value for each pair

    count_empty: whether a sequence with no scored token counts in B.
    """

    mode: str = "token_mean"
    length: float | None = None
    denominator: float | None = None
    count_empty: bool = True

    def __post_init__(self) -> None:
        require_known("aggregation", self.mode, _UNITS)
        for name, mode in (("length", "seq_mean_token_const"), ("denominator", "token_const")):
            value = getattr(self, name)
            if self.mode == mode:
                require(value is not None and value > 0, f"aggregation {mode} needs a positive {name}")
            else:
                require(value is None, f"{name} applies to aggregation {mode}, not to {self.mode}")
        applies = self.count_empty or _UNITS[self.mode] == "sequences"
        require(applies, f"count_empty applies to the seq_mean aggregations, not to {self.mode}")


class Denominator(NamedTuple):
    """Identifies a count over the whole step: what is counted, and in which view of the tokens (`Tokens.name`)."""

    unit: str
    view: str

    def __str__(self) -> str:
        return f"{self.unit} ({self.view})" if self.view else "nothing (a plain sum)"


def denominator_of(aggregation: Aggregation, tokens: Tokens) -> Denominator:
    """Return which count divides a term that has this aggregation over these tokens."""
    unit = _UNITS[aggregation.mode] if aggregation.count_empty else "non-empty sequences"
    return Denominator(unit, "" if unit == "nothing" else tokens.name)


def local_count(unit: str, tokens: Tokens) -> dict[int, Tensor]:
    """Return one micro-batch's share of a denominator: by group id for groups, else under the single key 0.

    A group has three sums over its sequences, under their weights: of tokens, of `group_weights`, and of ones.
    """
    weights = tokens.seq_weights
    match unit:
        case "tokens":
            return {0: (weights * tokens.lengths).sum()}
        case "sequences":
            return {0: weights.sum()}
        case "non-empty sequences":
            return {0: (weights * (tokens.lengths > 0)).sum()}
        case "pairs":
            return {0: weights[0::2].sum()}
        case "groups":
            counted = weights > 0
            ids, index = _group_ids(tokens)[counted].unique(return_inverse=True)
            shares = torch.stack([weights * tokens.lengths, weights * tokens.group_weights, weights], 1)
            sums = weights.new_zeros(len(ids), 3).index_add(0, index, shares[counted])
            return dict(zip(ids.tolist(), sums, strict=True))
    return {}


def counts_by_sequence(unit: str, tokens: Tokens, group_sums: dict[int, Tensor]) -> Tensor:
    """Return each sequence's share of a denominator. Under a plain sum, which has none, return its weight."""
    weights = tokens.seq_weights
    match unit:
        case "tokens":
            return weights * tokens.lengths
        case "non-empty sequences":
            return weights * (tokens.lengths > 0)
        case "pairs":
            return weights / 2
        case "groups":
            totals = [float(group_sums.get(group, [0, 0, 0])[2]) for group in _group_ids(tokens).tolist()]
            return quotient(weights * tokens.group_weights, weights.new_tensor(totals))
    return weights


def global_count(unit: str, counts: dict[int, Tensor]) -> Tensor | float:
    """Return the denominator, given the counts of the whole step."""
    if unit == "groups":
        return math.fsum(float(weighted / weight) for _, weighted, weight in counts.values())
    return 1.0 if unit == "nothing" else counts[0]


def value_weights(aggregation: Aggregation, tokens: Tokens, group_sums: dict[int, Tensor]) -> Tensor:
    """Return each value's weight in the numerator. No weight depends on what else is in the micro-batch."""
    constant = aggregation.length or aggregation.denominator or 1
    weights = tokens.seq_weights / constant
    match aggregation.mode:
        case "pair_mean":
            return weights[0::2]
        case "seq_mean_token_mean":
            weights = quotient(weights, tokens.lengths)
        case "group_mean_token_mean" if len(weights):
            sizes = [float(group_sums.get(group, [0])[0]) for group in _group_ids(tokens).tolist()]
            weights = quotient(weights * tokens.group_weights, weights.new_tensor(sizes))
    weights = tokens.spread(weights)
    return weights if tokens.token_weights is None else weights * tokens.token_weights


def quotient(numerator: Tensor, denominator: Tensor | float) -> Tensor:
    """Divide, but give 0 in both value and gradient where the denominator is 0."""
    denominator = torch.as_tensor(denominator, dtype=numerator.dtype, device=numerator.device)
    return numerator / torch.where(denominator == 0, torch.inf, denominator)


def _group_ids(tokens: Tokens) -> Tensor:
    if tokens.group_ids is None:
        raise InputError("aggregation group_mean_token_mean needs group_ids")
    return tokens.group_ids

"""Report the loss of parts of a batch, such as the examples of one source, each divided by its own count."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from isograd.core.aggregation import Denominator, counts_by_sequence
from isograd.core.terms import Term

# For each tag and denominator: the sum of the terms over the sequences with that tag, and their share of the count.
TaggedSums = dict[tuple[str, Denominator], Tensor]


def tagged_sums(
    terms: Mapping[str, Term], weighted: Mapping[str, Tensor], counts: Mapping[Denominator, dict[int, Tensor]]
) -> TaggedSums:
    """Return one micro-batch's sums, given each term's `weighted` values and any `counts` of the whole step."""
    if not all(term.over.tags for term in terms.values()):
        return {}
    sums: TaggedSums = {}
    for denominator in dict.fromkeys(term.denominator for term in terms.values()):
        sharing = {name: term for name, term in terms.items() if term.denominator == denominator}
        tokens = next(iter(sharing.values())).over
        numerators = sum(term.coef * _by_sequence(term, weighted[name].detach()) for name, term in sharing.items())
        shares = counts_by_sequence(denominator.unit, tokens, counts.get(denominator, {}))
        table = torch.stack([torch.as_tensor(numerators), shares], 1)

        places = {tag: place for place, tag in enumerate(dict.fromkeys(tag for own in tokens.tags for tag in own))}
        pairs = [(places[tag], sequence) for sequence, own in enumerate(tokens.tags) for tag in own]
        tags, sequences = torch.tensor(pairs, device=table.device).T
        totals = table.new_zeros(len(places), 2).index_add(0, tags, table[sequences])
        sums |= {(tag, denominator): total for tag, total in zip(places, totals, strict=True)}
    return sums


def _by_sequence(term: Term, weighted: Tensor) -> Tensor:
    """Return each sequence's sum of a term's weighted values. A pair's value goes to its chosen side."""
    if term.aggregation.mode != "pair_mean":
        return term.over.seq_sum(weighted)
    return torch.stack([weighted, torch.zeros_like(weighted)], 1).flatten().double()


def tagged_losses(sums: TaggedSums) -> dict[str, float]:
    """Return each `TAG/loss`, from the sums of a whole step. A tag under which nothing counts is left out."""
    keys = sorted(sums)
    rows = torch.stack([sums[key] for key in keys]).tolist() if keys else []
    losses: dict[str, float] = defaultdict(float)
    for (tag, denominator), (numerator, count) in zip(keys, rows, strict=True):
        if count > 0:
            losses[f"{tag}/loss"] += numerator if denominator.unit == "nothing" else numerator / count
    return dict(losses)

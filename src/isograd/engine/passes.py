"""Make one attempt at a batch: run the model over this rank's micro-batches, with or without a loss."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import chain

import torch
from torch import Tensor

from isograd.core.ledger import Ledger, reason_to_count
from isograd.core.metrics import Mean
from isograd.core.terms import Entries, split_terms_and_metrics
from isograd.core.tokens import Tokens
from isograd.cpu.memory import trim_heap
from isograd.engine.micro_batches import MicroBatcher
from isograd.engine.scoring import Outputs, Scorer
from isograd.engine.spanning import SpanningUnits
from isograd.losses.base import Loss
from isograd.sequences.example import Example, Unit, examples_of


def add_to_ledger(
    ledger: Ledger, units: Sequence[Unit], loss: Loss, batcher: MicroBatcher, train: bool
) -> list[Outputs]:
    """Add the loss of this rank's share to the ledger, with its gradient if `train`. Return each example's outputs."""
    # A dry run without the model shows what the loss reads and divides by, and finds missing inputs.
    scorer = batcher.scorer.with_all_outputs()
    placeholders = scorer.placeholders(units)
    dry_run = loss(placeholders)
    scorer = scorer.with_used_outputs(placeholders)
    scorer = replace(scorer, replays_routes=any(example.routes is not None for example in examples_of(units)))
    batcher = replace(batcher, scorer=scorer)
    is_first_rank = batcher.ranks.rank == 0

    # Skip examples of zero weight or advantage, but still count them, on the first rank.
    to_run, to_skip = _split_off_skippable(units, scorer, loss)
    skipped = [scorer.placeholders(to_skip)] if to_skip and is_first_rank else []
    # Episodes that no micro-batch can hold run ahead, on all ranks. The first rank takes their loss too.
    to_run, too_large = batcher.split_off_too_large(units, to_run)
    spanning = SpanningUnits([units[index] for index in too_large], batcher) if too_large else None
    spanned = [spanning.tokens()] if spanning and is_first_rank else []
    micro_batches = batcher.cut(units, to_run)

    scored_lazily = (batcher.run(units, micro_batch)[0] for micro_batch in micro_batches)
    _count_if_needed(ledger, loss, dry_run, chain(skipped, spanned, scored_lazily), is_first_rank)
    for tokens in skipped:
        ledger.record(loss(tokens))

    def output_grad_fn(tokens: Tokens, outputs: Tensor) -> Tensor:
        return ledger.output_grad(loss(tokens), outputs)

    def entries_of(tokens: Tokens) -> Entries:
        entries = loss(tokens)
        if not scorer.replays_routes:
            return entries
        terms, metrics = split_terms_and_metrics(entries)
        return {**terms, **metrics, "routing_flip_frac": Mean(tokens["route_flips"], tokens)}

    add_to_step = ledger.backward if train else ledger.record
    outputs: dict[int, Outputs] = {}
    if spanning and spanned:
        add_to_step(entries_of(spanned[0]))
        outputs |= _by_example_index(units, too_large, spanning.by_example())
    if spanning and train:
        spanning.backward(ledger, output_grad_fn)
    for number, micro_batch in enumerate(micro_batches):
        if number > 0 and scorer.model.saves_memory:
            trim_heap()
        tokens, by_example = batcher.run(units, micro_batch, output_grad_fn if loss.local else None)
        entries = entries_of(tokens)
        with scorer.model.sharing_one_vote() if train else nullcontext():
            add_to_step(entries)
        outputs |= _by_example_index(units, micro_batch, by_example)
    return [outputs.get(index, {}) for index in range(len(examples_of(units)))]


def compute_outputs(units: Sequence[Unit], names: Sequence[str], batcher: MicroBatcher) -> dict[int, Outputs]:
    """Return the named outputs of this rank's share, on the CPU and by each example's index."""
    outputs = {}

    def keep(chosen: Sequence[int], by_example: list[Outputs]) -> None:
        for index, result in _by_example_index(units, chosen, by_example).items():
            outputs[index] = {name: result[name].cpu().clone() for name in names}

    with_targets = [index for index, (example,) in enumerate(units) if len(example.targets)]
    to_run, too_large = batcher.split_off_too_large(units, with_targets)
    if too_large:
        keep(too_large, SpanningUnits([units[index] for index in too_large], batcher).by_example())
    for micro_batch in batcher.cut(units, to_run):
        keep(micro_batch, batcher.run(units, micro_batch)[1])
    return outputs


def _by_example_index(units: Sequence[Unit], chosen: Sequence[int], by_example: list[Outputs]) -> dict[int, Outputs]:
    """Key the outputs of the `chosen` units by each example's place in the batch. Those of a dummy pass are dropped."""
    unit_size = len(units[0])
    places = [index * unit_size + side for index in chosen for side in range(unit_size)]
    return dict(zip(places, by_example, strict=False))


def _split_off_skippable(units: Sequence[Unit], scorer: Scorer, loss: Loss) -> tuple[list[int], list[Unit]]:
    """Return the indices of the units that need the model, and the other units."""

    def needs_model(example: Example) -> bool:
        has_tokens = any(len(ids) for ids in scorer.ids_to_run((example,)))
        return example.weight != 0 and has_tokens and not loss.ignores(example.inputs)

    to_run, to_skip = [], []
    for index, unit in enumerate(units):
        if any(needs_model(example) for example in unit):
            to_run.append(index)
        else:
            to_skip.append(unit)
    return to_run, to_skip


def _count_if_needed(
    ledger: Ledger, loss: Loss, dry_run: Entries, scored: Iterator[Tokens], is_first_rank: bool
) -> None:
    """Count the batch in advance, if this loss needs that. Reading `scored` costs a pass of the model."""
    terms, _ = split_terms_and_metrics(dry_run)
    if not reason_to_count(terms):
        return
    # Statistics and masks may depend on the model. Plain counts do not.
    if any(term.given is not None or term.over.masked for term in terms.values()):
        with torch.no_grad():
            ledger.count(loss(tokens) for tokens in scored)
    else:
        ledger.count([dry_run] if is_first_rank else [])

"""Faults that show when the input changes in a way that must not change the result, or that must."""

import math
from collections.abc import Iterator
from dataclasses import replace

from isograd.audit.bench import Bench, distance
from isograd.audit.findings import Finding
from isograd.audit.probes import RAGGED, SMALL, UNSCORED, Probe, cut
from isograd.audit.runner import StepError
from isograd.audit.weighing import cuts_of_one_batch


def _smallest_first(bench: Bench) -> list[Probe]:
    return [bench.cut(SMALL, 1), bench.cut(RAGGED, 2)]


def _must_equal(bench: Bench, fault: str, changed: Probe, plain: Probe, how: str) -> Iterator[Finding]:
    if not bench.same_gradient(changed, plain):
        gap = distance(bench.gradient(changed), bench.gradient(plain))
        seen = f"a gradient that differs by {gap:.2g}" if math.isfinite(gap) else "a gradient that is not finite"
        yield Finding(fault, f"{changed}{how}", f"the gradient of {plain}", seen)
    elif not bench.same_loss(changed, plain):
        yield Finding(
            fault, f"{changed}{how}", f"loss {bench.losses(plain)[0]:.4g}", f"loss {bench.losses(changed)[0]:.4g}"
        )


def repetition(bench: Bench) -> Iterator[Finding]:
    for probe in [*_smallest_first(bench), *cuts_of_one_batch(bench)[-1:] * 2]:
        first, again = bench.gradient(probe), bench.run(probe)[0].gradient
        if again is not None and (gap := distance(again, first)) > bench.tolerance and math.isfinite(first.sum()):
            yield Finding("nondeterministic", f"{probe}, twice", "one gradient", f"two that differ by {gap:.2g}")


def padding(bench: Bench) -> Iterator[Finding]:
    for probe in _smallest_first(bench):
        yield from _must_equal(
            bench, "unmasked_term", replace(probe, padding=6), probe, ", with 6 more places of padding"
        )


def unscored_tokens(bench: Bench) -> Iterator[Finding]:
    for probe in _smallest_first(bench):
        yield from _must_equal(
            bench, "unmasked_term", probe.with_tails(), probe, ", with 3 unscored tokens after each row"
        )


def other_values_under_mask(bench: Bench) -> Iterator[Finding]:
    for probe in _smallest_first(bench):
        yield from _must_equal(
            bench, "unmasked_term", replace(probe, under_mask=-3.0), probe, ", with -3 under the mask"
        )


def poison_under_mask(bench: Bench) -> Iterator[Finding]:
    probe = bench.cut(SMALL, 1)
    for poison in (-1e4, -math.inf, math.inf, math.nan):
        yield from _must_equal(
            bench, "nan_under_mask", replace(probe, under_mask=poison), probe, f", with {poison:g} under the mask"
        )


def changed_reference(bench: Bench) -> Iterator[Finding]:
    probe = bench.cut(SMALL, 1)
    moved = replace(probe, reference_shift=1.5)
    if not bench.same_loss(moved, probe) and distance(bench.gradient(moved), bench.gradient(probe)) < 1e-6:
        losses = f"loss {bench.losses(probe)[0]:.4g}, then {bench.losses(moved)[0]:.4g}"
        yield Finding(
            "dead_kl", f"{probe}, under two references", "another gradient", f"{losses}, and the same gradient"
        )


def empty_pieces(bench: Bench) -> Iterator[Finding]:
    """A row with nothing scored may count as a sequence. So it is not added, but moved to a piece of its own."""
    busy = bench.cut(SMALL * bench.ranks, 1)
    among_others = replace(busy, ranks=tuple(((UNSCORED, *own[0]),) for own in busy.ranks))
    cases = [(busy.plus((UNSCORED,)), among_others)]
    cases.append((replace(busy, ranks=tuple((*own, (UNSCORED,)) for own in busy.ranks)), among_others))
    if bench.ranks > 1:
        idle = (((UNSCORED,),),) * (bench.ranks - 1)
        cases.append((Probe(((SMALL * bench.ranks + (UNSCORED,),), *idle)), among_others))
    for changed, plain in cases:
        try:
            if not math.isfinite(bench.gradient(plain).sum() + sum(bench.losses(plain))):
                yield Finding(
                    "empty_piece", str(plain), "a finite loss and gradient", "NaN, from the row with nothing scored"
                )
            yield from _must_equal(bench, "empty_piece", changed, plain, "")
        except StepError as error:
            yield Finding("empty_piece", str(bench.last), "a step like any other", str(error))


def idle_rank(bench: Bench) -> Iterator[Finding]:
    """Only a hang is looked for here, whatever else is wrong with the step."""
    try:
        bench.outcomes(Probe(((SMALL,), *(((UNSCORED,),),) * (bench.ranks - 1))))
    except StepError as error:
        yield Finding("empty_piece", str(bench.last), "a step like any other", str(error))


def binding_clip(bench: Bench) -> Iterator[Finding]:
    """Whatever gives one gradient with the clip out of reach must give one update when it binds."""
    small = SMALL * bench.ranks
    for one, other in [
        (bench.cut(small, 2), bench.cut(small, 1)),
        (bench.cut(small * 2, 1), bench.cut(small, 1)),
        (bench.cut(RAGGED, 2), bench.whole),
    ]:
        large = [replace(probe, gain=2.0**12) for probe in (one, other)]
        if bench.same_gradient(one, other) and not bench.same_gradient(*large):
            gap = distance(*map(bench.gradient, large))
            yield Finding(
                "clipped_too_early",
                f"{one}, with a gradient far above any limit",
                f"the update of {other}",
                f"an update that differs by {gap:.2g}",
            )


def any_difference(bench: Bench) -> Iterator[Finding]:
    """The last resort, which needs no knowledge of the loss."""
    probes = cuts_of_one_batch(bench)
    for probe in probes:
        for rank, outcome in enumerate(bench.outcomes(probe)):
            if outcome.gradient is None or distance(outcome.gradient, bench.gradient(probe)) > bench.tolerance:
                yield Finding(
                    "unexplained", str(probe), "the same finite gradient on every rank", f"another on rank {rank}"
                )
    for changed, plain in [
        (bench.cut(SMALL * bench.ranks, 2), bench.cut(SMALL * bench.ranks, 1)),
        *((p, bench.whole) for p in probes),
    ]:
        if not bench.same_gradient(changed, plain):
            yield from _must_equal(bench, "unexplained", changed, plain, "")
    if bench.ranks > 1 and not bench.plain_loss and not bench.same_gradient(bench.whole, cut(RAGGED, 1, 1)):
        yield from _must_equal(bench, "unexplained", bench.whole, cut(RAGGED, 1, 1), "")


def metrics(bench: Bench) -> Iterator[Finding]:
    def shared(probe: Probe, name: str) -> float | None:
        """A metric that differs between ranks is each one's own, and says nothing about the batch."""
        values = {outcome.metrics.get(name) for outcome in bench.outcomes(probe)}
        return values.pop() if len(values) == 1 else None

    probes, again = cuts_of_one_batch(bench), bench.run(bench.whole)[0].metrics
    differing = []
    for name, value in bench.outcomes(bench.whole)[0].metrics.items():
        seen = {probe: x for probe in probes if (x := shared(probe, name)) is not None}
        counts_pieces = any(
            all(x == count(probe) for probe, x in seen.items())
            for count in (lambda p: len(p.pieces), lambda p: len(p.ranks[0]))
        )
        if again.get(name) == value and not counts_pieces and bench.whole in seen:  # timings never repeat
            differing += [(name, value, x, probe) for probe, x in seen.items() if not bench.close_to(x, value)][:1]
    if differing:
        right, seen_words = (", ".join(f"{entry[0]} {entry[place]:.4g}" for entry in differing) for place in (1, 2))
        yield Finding(
            "metric_merge", " or ".join(dict.fromkeys(str(entry[3]) for entry in differing)), right, seen_words
        )

"""Faults that show in the weights: recover what each token got, and match that to a signature."""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from isograd.audit import signatures
from isograd.audit.bench import Bench, distance
from isograd.audit.findings import Finding, Report, WeightMap
from isograd.audit.probes import FULLY_LABELLED, RAGGED, SMALL, Probe, Unit, units_of
from isograd.audit.signatures import Signature

Weights = dict[Unit, float]


def cuts_of_one_batch(bench: Bench) -> list[Probe]:
    """From least cut to most cut."""
    most = len(RAGGED) // bench.ranks
    counts = sorted({1, 2, min(3, most), most})
    swapped = [bench.cut(RAGGED[::-1], each) for each in (1, 2)]
    return [bench.whole, *swapped, *(bench.cut(RAGGED, each) for each in counts[1:])]


def weigh(bench: Bench, stated: str | None, report: Report) -> Iterator[Finding]:
    probes = [bench.cut(SMALL, 1), bench.cut(SMALL, 2), bench.cut(SMALL[::-1], 2), bench.cut(SMALL * 2, 1)]
    if bench.kind != "preference":
        probes += [bench.cut(FULLY_LABELLED, 1), bench.cut(FULLY_LABELLED[::-1] + SMALL, 2)]
    probes = sorted(dict.fromkeys(probes + cuts_of_one_batch(bench)), key=lambda probe: probe.size)
    fits = {probe: bench.weights(probe) for probe in probes}
    seen = {probe: weights for probe, weights in fits.items() if weights is not None}
    if len(seen) < len(fits):
        yield from _no_sum(bench, [probe for probe in probes if probe not in seen], report)
        return

    signature, factor = next(_matches(bench, seen), (None, 1.0))
    if signature is None and bench.plain_loss:  # a focal loss, say, only reweighs the cross-entropy's gradient
        bench.plain_loss = False
        yield from weigh(bench, stated, report)
        return
    if signature is None and stated is None and _own_scheme(bench, seen):
        report.not_applied["a known aggregation"] = "the step weighs tokens in a way of its own, the same in every cut"
        return
    default = "pair_mean" if bench.kind == "preference" else "token_mean"
    faults, found = _name(bench, signature, factor, seen)
    if found and not faults:
        report.aggregation = found
        faults = _against_stated(found, stated) or _against_returned_loss(bench, seen, found)
    if stated is None and found in ("token_sum", "token_const", "pair_sum") and faults == ["never_divided"]:
        found = default
    meant = signatures.right(bench.kind, stated or found or (signature.aggregation if signature else default))
    scale = factor if meant.aggregation in signatures.WITH_CONSTANT.values() else 1.0
    right = {probe: {unit: scale * weight for unit, weight in meant.weights(probe).items()} for probe in seen}
    report.weights = [_as_map(probe, right[probe], weights) for probe, weights in seen.items()]

    wrong = [probe for probe in seen if not _agree(bench, seen[probe], right[probe])] or probes
    for fault in faults:
        shown = [probe for probe in wrong if 0 in probe.rows[0].labelled] if fault == "count_before_shift" else []
        probe = (shown or wrong)[0]
        yield Finding(
            fault, str(probe), _words(right[probe].values()), _words(seen[probe].get(unit, 0) for unit in right[probe])
        )
    if not faults:
        yield from _wrong_loss(bench, seen)


def _no_sum(bench: Bench, failed: list[Probe], report: Report) -> Iterator[Finding]:
    """Some gradients are no weighted sum of their tokens' own."""
    probe = failed[0]
    if bench.kind == "packed" and all(any(len(piece) > 1 for piece in probe.pieces) for probe in failed):
        yield Finding(
            "boundary_leak",
            str(probe),
            "a weighted sum of the sequences' own gradients",
            "a gradient with something else in it",
        )
    else:
        report.not_applied["token weights"] = "the step's gradient is not a weighted sum over single tokens or pairs"


def _own_scheme(bench: Bench, seen: dict[Probe, Weights]) -> bool:
    """Equal weights with an odd denominator are a miscount, not a scheme."""
    weights = np.array(list(seen[bench.whole].values()))
    uneven = distance(weights, np.full_like(weights, weights.mean())) > 0.01
    return uneven and all(bench.same_gradient(probe, bench.whole) for probe in cuts_of_one_batch(bench))


def _agree(bench: Bench, seen: Weights, right: Weights) -> bool:
    return distance(np.array(list(seen.values())), np.array([right[unit] for unit in seen])) <= max(
        2e-3, 2 * bench.tolerance
    )


def _matches(bench: Bench, seen: dict[Probe, Weights]) -> Iterator[tuple[Signature, float]]:
    """Signatures that give every probe's weights, up to one constant factor."""
    for signature in signatures.signatures(bench.kind):
        expected = {probe: signature.weights(probe) for probe in seen}
        factor = sum(seen[bench.whole].values()) / sum(expected[bench.whole][unit] for unit in seen[bench.whole])
        if all(_agree(bench, seen[probe], {unit: factor * x for unit, x in expected[probe].items()}) for probe in seen):
            yield signature, factor


def _name(
    bench: Bench, signature: Signature | None, factor: float, seen: dict[Probe, Weights]
) -> tuple[list[str], str | None]:
    """The faults, and the aggregation if the step has one."""
    if signature is None:
        return [
            "lost_micro_batch"
            if any(_loses_a_piece(bench, probe, seen) for probe in cuts_of_one_batch(bench))
            else "unexplained"
        ], None
    if signature.faults:
        return list(signature.faults), None
    if bench.close_to(factor, 1):
        return [], signature.aggregation
    if bench.ranks > 1 and any(bench.close_to(factor, bench.ranks**power) for power in (-2, -1, 1, 2)):
        return ["world_size_factor"], signature.aggregation
    if signature.aggregation in signatures.WITH_CONSTANT:
        return [], signatures.WITH_CONSTANT[signature.aggregation]
    return ["divided_twice" if 0 < factor < 1 else "never_divided" if factor > 1 else "unexplained"], None


def _loses_a_piece(bench: Bench, probe: Probe, seen: dict[Probe, Weights]) -> bool:
    """A whole piece has no weight, though in the least cut batch every token has some."""
    whole = seen[bench.whole]
    least = 10 * bench.tolerance * max(map(abs, whole.values()))
    pieces = [[unit for row in piece for unit in units_of(row, bench.kind) if unit in whole] for piece in probe.pieces]
    lost = any(units and all(abs(seen[probe][unit]) <= least for unit in units) for units in pieces)
    return lost and (bench.ranks > 1 or min(map(abs, whole.values())) > least)


def _against_stated(found: str, stated: str | None) -> list[str]:
    # A constant cannot be told from the step's own loss, unless that is the plain cross-entropy.
    if stated is None or stated in (found, signatures.WITH_CONSTANT.get(found)):
        return []
    if "mean" in stated and not found.startswith(("seq_mean_token_mean", "token_mean")):
        return ["never_divided"]
    return ["mean_of_means" if (found, stated) == ("seq_mean_token_mean", "token_mean") else "unexplained"]


def _implied_loss(bench: Bench, weights: Weights) -> float:
    return sum(weight * bench.unit(unit)[0] for unit, weight in weights.items())


def _against_returned_loss(bench: Bench, seen: dict[Probe, Weights], found: str) -> list[str]:
    """A gradient of sums under a loss that is logged as a mean."""
    if "mean" in found or not any(_wrong_loss(bench, seen)):
        return []
    implied, twice = _implied_loss(bench, seen[bench.whole]), bench.cut(RAGGED * 2, 1)
    stays = all(
        abs(loss) < 1.5 * abs(before)
        for loss, before in zip(bench.losses(twice), bench.losses(bench.whole), strict=False)
    )
    return ["never_divided"] if stays and implied else []


def _wrong_loss(bench: Bench, seen: dict[Probe, Weights]) -> Iterator[Finding]:
    for probe, weights in seen.items():
        implied, returned = _implied_loss(bench, weights), bench.losses(probe)
        complete = len(weights) == len({unit for row in probe.rows for unit in units_of(row, bench.kind)})
        scale = sum(abs(weight * bench.unit(unit)[0]) for unit, weight in weights.items())
        if (
            returned
            and complete
            and math.isfinite(implied)
            and not any(abs(x - implied) <= 10 * bench.tolerance * scale + 1e-6 for x in returned)
        ):
            yield Finding(
                "metric_merge", str(probe), f"loss {implied:.4g}, whose gradient this is", f"loss {returned[0]:.4g}"
            )
            return


def _words(weights: Iterable[float]) -> str:
    return "weights " + " ".join(f"{round(weight, 5) + 0:.3g}" for weight in weights)


def _as_map(probe: Probe, right: Weights, seen: Weights) -> WeightMap:
    rows: dict[object, tuple[str, list[float], list[float]]] = {}
    for rank, pieces in enumerate(probe.ranks):
        for number, piece in enumerate(pieces, 1):
            for row in piece:
                units = [unit for unit in right if unit[0] == row]
                place = f"rank {rank}, " * (len(probe.ranks) > 1) + f"micro-batch {number}"
                rows.setdefault(row, (place, [right[unit] for unit in units], [seen.get(unit, 0.0) for unit in units]))
    return WeightMap(str(probe), list(rows.values()))

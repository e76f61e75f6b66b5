"""Define the faults that an audit can name, and the report that it returns."""

from dataclasses import dataclass, field

# The cause and the fix of each fault, by its name.
FAULTS = {
    "mean_of_means": (
        "Each micro-batch or rank is averaged by itself, so tokens in small ones weigh more.",
        "Add up sums, and divide once by the count of the whole step, over all micro-batches and ranks.",
    ),
    "divided_twice": (
        "A loss that is a mean already is divided again.",
        "Keep one division: either in the loss, by the whole step's count, or at the step.",
    ),
    "never_divided": (
        "The gradient lacks a division that the loss implies.",
        "Call backward on the very number that you log: the sum, over the whole step's count.",
    ),
    "world_size_factor": (
        "The gradient is off by a power of the number of ranks.",
        "DDP averages gradients. After dividing by the global count, multiply by the world size exactly once.",
    ),
    "count_before_shift": (
        "Tokens are counted before the labels shift, though a sequence's first token is never predicted.",
        "Count labels[:, 1:] != -100, and in packed rows leave out every sequence's first token.",
    ),
    "lost_micro_batch": (
        "A micro-batch never reaches the update.",
        "Call backward on every micro-batch, and clear the gradient only between steps.",
    ),
    "unmasked_term": (
        "A term, or its count, includes tokens that are not scored.",
        "Add all per-token terms first, apply the one mask, and count with that same mask.",
    ),
    "empty_piece": (
        "A micro-batch with no scored token changes the step.",
        "Never take a micro-batch's own mean: its sum is 0, and it adds nothing to the count.",
    ),
    "nan_under_mask": (
        "A value under the mask reaches the result, since infinity times 0 is NaN.",
        "Select with torch.where on the inputs, before any exp. Do not multiply by the mask.",
    ),
    "boundary_leak": (
        "Packed sequences reach into each other, through the shifted labels or through attention.",
        "Drop the target wherever the next position_id is 0. Pass position_ids, with no attention_mask and no cache.",
    ),
    "dead_kl": (
        "The reference moves the loss but not the gradient, as the plain difference k1 does.",
        "Differentiate k2 or k3, or move k1 into the reward.",
    ),
    "clipped_too_early": (
        "Batches with the same gradient get different updates once they are clipped.",
        "Clip once, after the last backward pass and after the division.",
    ),
    "metric_merge": (
        "A reported number does not describe the batch that the gradient does.",
        "Carry each metric as a sum and a count, or as a minimum or maximum, and divide once at the end.",
    ),
    "nondeterministic": (
        "The same input gave two results, so no difference can be blamed on the cut.",
        "Switch dropout and other randomness off, and keep no state between calls, then audit again.",
    ),
    "hang": (
        "The step did not finish.",
        "If it is only slow, raise --timeout. Otherwise every rank must run the same backward passes and collectives, "
        "also with nothing to score.",
    ),
    "unexplained": (
        "The result differs from the right one in a way that fits no known fault.",
        "Look for anything computed over one micro-batch: a quantile, a whitening, a router loss, a second term's "
        "mean.",
    ),
}


@dataclass(frozen=True)
class Finding:
    """Describes one fault that an audit found, with the smallest input that shows it.

    Attributes:
        fault: the fault's name, such as `mean_of_means`.
        input: the number of scored tokens in each row, by micro-batch. `[1] [3]` is two micro-batches of one row.
        right: what a correct step gives on that input.
        seen: what this step gave.
    """

    fault: str
    input: str
    right: str
    seen: str

    @property
    def cause(self) -> str:
        """Return a sentence that says what a step with this fault does wrong."""
        cause, _ = FAULTS[self.fault]
        return cause

    @property
    def mend(self) -> str:
        """Return a sentence that says how to fix the fault."""
        _, fix = FAULTS[self.fault]
        return fix


@dataclass(frozen=True)
class WeightMap:
    """Holds the token weights on one input.

    Each of `rows` gives a sequence's micro-batch, its right weights and the weights seen. The right weights are empty
    if a live audit could not tell which aggregation is meant.
    """

    input: str
    rows: list[tuple[str, list[float], list[float]]]


def describe_ranks(by_rank: list[str]) -> str:
    """Join the descriptions of each rank's micro-batches into a finding's `input`."""
    if len(by_rank) == 1:
        return by_rank[0]
    return "; ".join(f"rank {rank}: {text}" for rank, text in enumerate(by_rank))


def format_weight(weight: float) -> str:
    """Format a weight with three significant digits, and show the noise of the least-squares fit as 0."""
    rounded = round(weight, 5)
    return "0" if rounded == 0 else f"{rounded:.3g}"  # never "-0"


@dataclass
class Report:
    """Holds the result of an audit: its verdict, its findings, and the checks that ran or were skipped.

    Attributes:
        findings: the faults found, with at most one `Finding` for each.
        aggregation: the aggregation that the gradient follows, if it follows a known one.
        cut_difference: the relative L2 distance between one batch's gradients in the most and the fewest micro-batches.
        probes: the names of the checks that ran.
        not_applied: each check that was skipped, and why.
        weights: the weight of each token, on each input on which weights were recovered.
        open_questions: the skipped checks that keep a step with no finding from being called clean.
        precision: if the step ran in 16 bits, the relative difference below which nothing can be seen.
    """

    findings: list[Finding] = field(default_factory=list)
    aggregation: str | None = None
    cut_difference: float | None = None
    probes: list[str] = field(default_factory=list)
    not_applied: dict[str, str] = field(default_factory=dict)
    weights: list[WeightMap] = field(default_factory=list)
    open_questions: list[str] = field(default_factory=list)
    precision: float | None = None

    def cannot_tell(self, name: str, reason: str) -> None:
        """Record an open question: a check that matters and was not possible. `reason` says how to make it possible."""
        if name not in self.open_questions:
            self.open_questions.append(name)
            self.not_applied[name] = reason

    @property
    def verdict(self) -> str:
        """Return `faulty` if there is a finding, `inconclusive` if there is only an open question, or else `clean`."""
        if self.findings:
            return "faulty"
        return "inconclusive" if self.open_questions else "clean"

    @property
    def faults(self) -> list[str]:
        """Return the names of the faults found, in the order of `findings`."""
        return [finding.fault for finding in self.findings]

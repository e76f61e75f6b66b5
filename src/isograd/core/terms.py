"""Define what a loss returns: named terms and metrics, none of them reduced."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from torch import Tensor

from isograd.core.aggregation import Aggregation, Denominator, denominator_of
from isograd.core.errors import InputError, notify, require
from isograd.core.metrics import Mean, Metric
from isograd.core.tokens import Tokens, check_shape

_RESERVED = ("grad_norm", "tokens")


@dataclass(frozen=True, eq=False)
class Term:
    """Holds a loss's unreduced values and the tokens that they are averaged over. The ledger does the averaging.

    values: one for each token of `over`, or for each pair under `pair_mean`. With `given`, a function
        from that statistic, taken over the whole batch, to the values. No gradient flows through the statistic.
    """

    values: Tensor | Callable[[Tensor], Tensor]
    over: Tokens
    aggregation: Aggregation = field(default_factory=Aggregation)
    coef: float = 1.0
    given: Mean | None = None

    def __post_init__(self) -> None:
        require(isinstance(self.over, Tokens), "a term's second argument is the Tokens that it runs over")
        require(isinstance(self.aggregation, Aggregation), "a term's aggregation must be an Aggregation")
        require(callable(self.values) == (self.given is not None), "`given` goes with a function for values")
        if self.given is not None and self.given.dropped_gradient:
            notify(
                "the values in a term's `given` require grad, but the statistic is a constant of the step and passes "
                "no gradient on. If that is what you mean, write given=Mean(values.detach(), tokens)"
            )
        if self.aggregation.mode == "pair_mean":
            require(self.over.paired, "aggregation pair_mean needs pairs, given as (chosen, rejected)")
            require(self.over.token_weights is None, "token_weights do not apply to aggregation pair_mean")
        if not callable(self.values):
            self.check(self.values)
        object.__setattr__(self, "over", self.over.beside(self.values, self.given and self.given.state))

    def check(self, values: Tensor) -> None:
        """Raise an error if the values have been reduced, or have any other wrong shape."""
        if self.aggregation.mode == "pair_mean":
            check_shape("a term is never reduced: it", values, len(self.over.lengths) // 2, "pair")
        else:
            check_shape("a term is never reduced: it", values, len(self.over.seq_index))

    @property
    def denominator(self) -> Denominator:
        """Return which count divides this term."""
        return denominator_of(self.aggregation, self.over)


Entries = Term | Mapping[str, Term | Metric]


def split_terms_and_metrics(entries: Entries) -> tuple[dict[str, Term], dict[str, Metric]]:
    """Split a loss's result into its terms and its metrics. Anything that may have been divided already is refused."""
    if not isinstance(entries, Mapping):
        entries = {"loss": entries}
    for name, entry in entries.items():
        require(name not in _RESERVED, f"the ledger reports {name!r} itself: choose another name")
        if not isinstance(entry, Term | Metric):
            raise InputError(
                f"the loss returned a bare {type(entry).__name__} as {name!r}, and nobody can tell whether "
                "that was divided already. Return the unreduced values as Term(values, tokens), or as a "
                "metric such as Mean(values, tokens). An objective such as SFT() needs PolicyLoss around it"
            )
    terms = {name: entry for name, entry in entries.items() if isinstance(entry, Term)}
    require("loss" not in entries or list(terms) == ["loss"], "the name 'loss' is for a loss's only term")
    metrics = {name: entry for name, entry in entries.items() if isinstance(entry, Metric)}
    return terms, metrics

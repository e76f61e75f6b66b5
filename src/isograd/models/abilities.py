"""Record which optimisations ("abilities") a model supports. A model that lacks one still uses the others."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from isograd.core.errors import notify

# What a notice says of a model that lacks an ability.
_COSTS = {
    "packing": "lacks packing and prefix sharing, so it will run one sequence at a time, which is slower",
    "state_handover": "lacks state handover, so its recurrent layers compute a shared prefix once for each sequence",
    "fused_head": "lacks the fused head, so it holds the logits of a whole micro-batch, which takes more memory",
    "batched_sampling": "lacks batched sampling, so each new token takes a pass over its whole sequence",
}


@dataclass(frozen=True)
class Abilities:
    """Holds what the probe found when the model was loaded.

    lacks: maps the name of each missing ability to the reason why it is missing.
    packed_sampling: batched sampling packs all rows into one pass. If false, it uses the model's own cache.
    """

    lacks: Mapping[str, str] = field(default_factory=dict)
    packed_sampling: bool = False

    @property
    def packing(self) -> bool:
        """Return whether sequences can run end to end in one pass, with a shared prefix computed once."""
        return "packing" not in self.lacks

    @property
    def state_handover(self) -> bool:
        """Return whether recurrent layers also compute a shared prefix only once in a packed pass."""
        return "state_handover" not in self.lacks

    @property
    def fused_head(self) -> bool:
        """Return whether the logits can be computed one chunk of tokens at a time."""
        return "fused_head" not in self.lacks

    @property
    def batched_sampling(self) -> bool:
        """Return whether samples can be decoded together from a cache, with a repeated prompt computed once."""
        return "batched_sampling" not in self.lacks

    @property
    def fast_path(self) -> bool:
        """Return whether the model is on the fast path: it has packing, the fused head and batched sampling."""
        return self.packing and self.fused_head and self.batched_sampling

    def notify_of(self, model_name: str, *abilities: str) -> None:
        """Give a notice for each named ability that the model lacks, saying what that costs and why it is missing."""
        for ability in abilities:
            if ability in self.lacks:
                notify(f"{model_name} {_COSTS[ability]}: {self.lacks[ability]}")

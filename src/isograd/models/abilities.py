"""What a model can do of the fast path. It keeps each ability for itself, whichever others it lacks."""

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
    """What the probe found.

    lacks: the name of each ability that is missing -> why.
    packed_sampling: batched sampling packs all rows into one pass. Else each prompt's rows use the model's own cache.
    """

    lacks: Mapping[str, str] = field(default_factory=dict)
    packed_sampling: bool = False

    @property
    def packing(self) -> bool:
        """Sequences run end to end in one pass, and a shared prefix is computed once."""
        return "packing" not in self.lacks

    @property
    def state_handover(self) -> bool:
        """In such a pass, recurrent layers too compute a shared prefix once."""
        return "state_handover" not in self.lacks

    @property
    def fused_head(self) -> bool:
        """The logits exist one chunk at a time."""
        return "fused_head" not in self.lacks

    @property
    def batched_sampling(self) -> bool:
        """Samples are decoded together from a cache, and a repeated prompt is computed once."""
        return "batched_sampling" not in self.lacks

    @property
    def fast_path(self) -> bool:
        """Return whether the model has all three abilities of the fast path."""
        return self.packing and self.fused_head and self.batched_sampling

    def notify_of(self, model_name: str, *abilities: str) -> None:
        """Give a notice for each of these that is missing: what that costs, and why."""
        for ability in abilities:
            if ability in self.lacks:
                notify(f"{model_name} {_COSTS[ability]}: {self.lacks[ability]}")

"""The options of `isograd audit`."""

from collections.abc import Iterator
from typing import Literal

from pydantic import Field, PositiveFloat

from isograd.config.base import Names, Options

Kind = Literal["padded", "packed", "policy", "preference"]
_LIVE_TIMEOUT = 600.0


class AuditOptions(Options):
    """What `isograd audit` and the Python call of that name share."""

    batches: Kind | None = None
    """What the step's micro-batches hold. Default: padded, or what an adapter takes."""
    ranks: int = Field(1, ge=1, le=4)
    """Run the step on this many real ranks, with the model wrapped in DDP."""
    aggregation: (
        Literal[
            "token_mean",
            "token_sum",
            "token_const",
            "seq_mean_token_mean",
            "seq_mean_token_sum",
            "seq_mean_token_const",
            "pair_mean",
        ]
        | None
    ) = None
    """What the step is meant to compute. Any other aggregation is then a finding."""
    family: Literal["llama", "mixtral"] = "llama"
    """The tiny model's architecture. The mixtral one adds its router loss to its own loss."""
    timeout: PositiveFloat = 10
    """Seconds after which one call of the step counts as a hang. The first gets 20 more. With --live: 600 in all."""


class AuditConfig(AuditOptions):
    """Find out whether a training step, or with --live a whole script, depends on how its batch is cut, and why."""

    step: str | None = None
    """FILE.py:FUNCTION, or an adapter: trainer, trl-sft, trl-grpo, trl-dpo, liger-grpo or isograd."""
    live: bool = False
    """Audit an unedited script's own first step instead. Its command follows --, as in: -- python train.py."""
    script: Names | None = None
    """That command, as a list, for a YAML file."""
    model: str | None = None
    """FILE.py:FUNCTION, which returns a small model of your own for the step to run on."""
    set: Names | None = None
    """An adapter's settings, as KEY=VALUE."""
    json_output: bool = Field(False, alias="json")
    """Print the report as JSON."""
    html: str | None = None
    """Also write the report to this file, with each token's weight as a heat map."""

    @property
    def live_timeout(self) -> float:
        """Seconds in which a script must reach its first step."""
        return self.timeout if "timeout" in self.model_fields_set else _LIVE_TIMEOUT

    def mistakes(self) -> Iterator[str]:
        """See `Options.mistakes`."""
        yield from super().mistakes()
        if not self.live:
            yield from self.only_with(False, "live", "script")
            if self.step is None:
                yield f"STEP is required: {type(self).model_fields['step'].description}"
            return
        if not self.script:
            yield "give the script's command after --, as in: isograd audit --live -- python train.py"
        for name in ("step", "model", "set", "batches", "ranks", "family") if self.script else ():
            if name in self.model_fields_set:
                yield f"{name} does not apply with live, where the script brings its own: remove it"
        if self.aggregation == "pair_mean":
            yield "a live audit reads no loss on pairs: remove aggregation, or audit a step function"

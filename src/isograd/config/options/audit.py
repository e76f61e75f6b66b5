"""Declare the options of `isograd audit`."""

from collections.abc import Iterator
from typing import Literal

from pydantic import Field, PositiveFloat
from typing_extensions import override

from isograd.config.base import Names, Options

Kind = Literal["padded", "packed", "policy", "preference"]
_LIVE_TIMEOUT = 600.0


class AuditOptions(Options):
    """Holds the options that `isograd audit` shares with the Python call `audit`."""

    batches: Kind | None = None
    """The format of the step's micro-batches. Default: padded, or what the adapter takes."""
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
    """The aggregation that the step should compute. Any other is reported as a fault."""
    family: Literal["llama", "mixtral"] = "llama"
    """The tiny model's architecture. mixtral adds a router loss to its loss."""
    timeout: PositiveFloat | None = None
    """Seconds until a call of the step counts as hung. Default: 10, and 20 more at first. With --live: 600 in all."""


class AuditConfig(AuditOptions):
    """Check whether a training step, or a whole script, depends on how its batch is cut."""

    common_options = "step live aggregation"
    help_example = """
        isograd audit trainer                     # one step of transformers' Trainer
        isograd audit --live -- python train.py   # the first step of your own script
    """

    step: str | None = None
    """FILE.py:FUNCTION, or an adapter: trainer, trl-sft, trl-grpo, trl-dpo, liger-grpo or isograd."""
    live: bool = False
    """Audit the first step of an unedited script. Its command follows --, as in: -- python train.py."""
    script: Names | None = None
    """The script's command as a list, for use in a YAML file."""
    model: str | None = None
    """FILE.py:FUNCTION, which returns a small model of your own for the step to run on."""
    set: Names | None = None
    """Settings for the adapter, as KEY=VALUE."""
    json_output: bool = Field(False, alias="json")
    """Print the result as JSON."""
    html: str | None = None
    """Also write the report to this file, with each token's weight as a heat map."""

    @property
    def live_timeout(self) -> float:
        """Return the seconds in which a script must reach its first step."""
        return self.timeout or _LIVE_TIMEOUT

    @override
    def mistakes(self) -> Iterator[str]:
        yield from super().mistakes()
        if not self.live:
            yield from self.only_with(False, "live", "script")
            if self.step is None:
                yield f"STEP is required: {type(self).model_fields['step'].description}"
            return
        if not self.script:
            yield "give the script's command after --, as in: isograd audit --live -- python train.py"
        for name in ("step", "model", "set", "batches", "ranks", "family"):
            if self.script and name in self.model_fields_set:
                yield f"{name} does not apply with live, where the script brings its own: remove it"
        if self.aggregation == "pair_mean":
            yield "a live audit reads no loss on pairs: remove aggregation, or audit a step function"

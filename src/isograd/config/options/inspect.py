"""The options of `isograd inspect`."""

from typing import Literal

from pydantic import NonNegativeInt

from isograd.config.options.data import DataOptions
from isograd.config.options.methods import METHODS


class InspectConfig(DataOptions):
    """Show what a run would make of its data, without loading weights. --config may be that run's own file."""

    method: Literal["sft", "dpo", "kto", "reward", "grpo", "ppo", "distill"] | None = None
    """Read the data as this command does. Default: as the first record suggests."""
    examples: NonNegativeInt = 3
    """Records to show, with their scored tokens in green or, without colour, in brackets."""
    whole: bool = False
    """Tokenise all of a large data set, not only its first 8 million characters."""

    @classmethod
    def skipped_keys(cls) -> set[str]:
        """Of a training command's file, only the options for data concern `inspect`."""
        return {name for kind in METHODS.values() for name in kind.model_fields} - cls.model_fields.keys()

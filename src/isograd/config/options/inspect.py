"""Declare the options of `isograd inspect`."""

from typing import Literal

from pydantic import NonNegativeInt

from isograd.config.base import EXAMPLE_MODEL
from isograd.config.options.data import DataOptions
from isograd.config.options.methods import METHODS


class InspectConfig(DataOptions):
    """Show which tokens of your data a run would train on, without loading weights."""

    common_options = "model data method examples"
    help_example = f"""
        echo '{{"question": "What is 2 + 2?", "answer": "4"}}' > example.jsonl
        isograd inspect --model {EXAMPLE_MODEL} --data example.jsonl
        isograd inspect --config runs/my-run/config.yaml   # the data of a training run
    """

    method: Literal["sft", "dpo", "kto", "reward", "grpo", "ppo", "distill"] | None = None
    """Read the data as this command would. Default: as the first record suggests."""
    examples: NonNegativeInt = 3
    """Records to show, with their scored tokens in green or, without colour, in brackets."""
    whole: bool = False
    """Tokenise all of a large data set, not only its start."""

    @classmethod
    def skipped_keys(cls) -> set[str]:
        """Return the training options that are not about data, so that --config can be a training run's own file."""
        return {name for kind in METHODS.values() for name in kind.model_fields} - cls.model_fields.keys()

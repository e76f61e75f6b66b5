"""Declare the options of the methods that train on a fixed data set: SFT, DPO, KTO and reward models."""

from collections.abc import Iterator
from typing import Any

from pydantic import NonNegativeFloat, model_validator
from typing_extensions import override

from isograd.config.base import EXAMPLE_MODEL
from isograd.config.options.method import MethodConfig, ReferenceOptions, with_value_lr
from isograd.config.options.objectives import (
    KTOParameters,
    PreferenceParameters,
    TokenParameters,
)
from isograd.config.options.rewards import HeldOutReplyOptions

NO_DATA = "<python:no --data>"  # a plan for other GPUs then assumes sequences of --max-length tokens
_SUPERVISED_LR = (1e-5, 1e-4)


class SFTConfig(HeldOutReplyOptions, TokenParameters, MethodConfig):
    """Fine-tune a model on chats, prompts with completions, text or token ids (SFT)."""

    method = "sft"
    default_objective = "sft"
    default_lr = _SUPERVISED_LR
    common_options = "model data output eval_data epochs batch_size lr lora_rank"
    help_example = f"""
        echo '{{"question": "What is 2 + 2?", "answer": "4"}}' > example.jsonl
        isograd sft --model {EXAMPLE_MODEL} --data example.jsonl --lora-rank 8
    """

    @model_validator(mode="before")
    @classmethod
    def _plan_needs_no_data(cls, options: dict[str, Any]) -> dict[str, Any]:
        return {"data": [NO_DATA]} | options if options.get("ranks") else options

    @override
    def loss_parameters(self) -> dict[str, Any]:
        return self.stated(*TokenParameters.model_fields)


class DPOConfig(HeldOutReplyOptions, PreferenceParameters, ReferenceOptions, MethodConfig):
    """Train a model on pairs of a chosen and a rejected reply (DPO, IPO, SimPO)."""

    method = "dpo"
    default_objective = "dpo"
    common_options = "model data output eval_data epochs batch_size lr lora_rank beta"
    help_example = f"""
        echo '{{"prompt": "2 + 2 =", "chosen": " 4", "rejected": " 5"}}' > example.jsonl
        isograd dpo --model {EXAMPLE_MODEL} --data example.jsonl --lora-rank 8
    """

    @override
    def loss_parameters(self) -> dict[str, Any]:
        return self.stated(*PreferenceParameters.model_fields)


class KTOConfig(KTOParameters, ReferenceOptions, MethodConfig):
    """Train a model on single replies, each labelled as desirable or not (KTO)."""

    method = "kto"
    default_objective = "kto"
    common_options = "model data output eval_data epochs batch_size lr lora_rank beta"
    help_example = f"""
        echo '{{"prompt": "2 + 2 =", "completion": " 4", "label": true}}' > example.jsonl
        echo '{{"prompt": "3 + 3 =", "completion": " 5", "label": false}}' >> example.jsonl
        isograd kto --model {EXAMPLE_MODEL} --data example.jsonl --lora-rank 8
    """

    @override
    def mistakes(self) -> Iterator[str]:
        yield from super().mistakes()
        if self.batch_size == 1:
            yield "KTO's reference point pairs each prompt with another record's reply: raise batch_size"

    @override
    def loss_parameters(self) -> dict[str, Any]:
        return self.stated(*KTOParameters.model_fields)


class RewardModelConfig(MethodConfig):
    """Train a reward model on pairs of a chosen and a rejected reply, for use as --reward."""

    method = "reward"
    default_objective = "bradley_terry"
    default_lr = _SUPERVISED_LR
    common_options = "model data output eval_data epochs batch_size lr lora_rank"
    help_example = f"""
        echo '{{"prompt": "2 + 2 =", "chosen": " 4", "rejected": " 5"}}' > example.jsonl
        isograd reward --model {EXAMPLE_MODEL} --data example.jsonl --lora-rank 8
    """

    center_coef: NonNegativeFloat | None = None
    """The weight of the squared sum of a pair's two scores, which keeps scores near 0."""
    value_lr: NonNegativeFloat | None = None
    """Learning rate of the score or value head, which starts at zero. Default: 10 times --lr."""

    @override
    def loss_parameters(self) -> dict[str, Any]:
        return self.stated("center_coef")

    @override
    def defaults(self) -> dict[str, Any]:
        return with_value_lr(super().defaults(), self.lr)

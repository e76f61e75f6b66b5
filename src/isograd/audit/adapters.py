"""Offer ready-made step functions for `audit` and `assert_clean`, which run an installed package with your settings."""

import copy
from functools import partial
from typing import Any, get_args

import torch
from torch import Tensor
from torch.nn.functional import pad

from isograd import Aggregation, LanguageModel, Ledger, Tokens, losses, score
from isograd.audit.hf_trainer import placeholder_data, trainer_step
from isograd.audit.offline.collate import IGNORE_INDEX, Tensors
from isograd.audit.offline.step_call import StepFunction
from isograd.audit.offline.tiny_model import PAD_ID
from isograd.config.options.audit import Kind
from isograd.core.errors import needing_extra, require, require_known

__all__ = ["isograd", "liger_grpo", "trainer", "trl_dpo", "trl_grpo", "trl_sft"]


def trainer(trainer_class: Any = None, **settings: Any) -> StepFunction:
    """Return a step function that runs transformers' Trainer, or your subclass. `settings` go to TrainingArguments."""
    from transformers import Trainer, TrainingArguments

    step = trainer_step(trainer_class or Trainer, TrainingArguments, settings)
    return as_adapter(step, "padded")


def trl_sft(trainer_class: Any = None, **settings: Any) -> StepFunction:
    """Return a step function that runs TRL's SFTTrainer, or your subclass. `settings` go to SFTConfig."""
    asks_for_packing = "packing" in settings or "padding_free" in settings
    require(not asks_for_packing, "the audit makes the micro-batches, so TRL cannot pack them: leave that setting out")
    with needing_extra("peers"):
        data = placeholder_data({"input_ids": [3, 4]})
        import trl

    build_trainer = partial(trainer_class or trl.SFTTrainer, **data)
    return as_adapter(trainer_step(build_trainer, trl.SFTConfig, settings), "padded")


def trl_grpo(trainer_class: Any = None, **settings: Any) -> StepFunction:
    """Return a step function that runs TRL's GRPOTrainer, or your subclass. `settings` go to GRPOConfig."""
    with needing_extra("peers"):
        data = placeholder_data({"prompt": "3"})
        import trl
    grpo_trainer = trainer_class or trl.GRPOTrainer

    def unused_reward(completions: list[str], **_: Any) -> list[float]:
        return [0.0] * len(completions)

    def build_trainer(**arguments: Any) -> Any:
        built = grpo_trainer(**arguments, **data, reward_funcs=unused_reward)
        built._prepare_inputs = lambda inputs: inputs  # so that it takes the audit's rollouts, and samples none
        built.beta = settings.get("beta", 0.0)
        return built

    # The trainer is built with beta = 0, or it would load a reference model by name.
    config_settings = {"num_generations": 2} | settings | {"beta": 0.0}
    return as_adapter(trainer_step(build_trainer, trl.GRPOConfig, config_settings, _to_trl_rollouts), "policy")


def trl_dpo(trainer_class: Any = None, **settings: Any) -> StepFunction:
    """Return a step function that runs TRL's DPOTrainer, or your subclass. `settings` go to DPOConfig."""
    with needing_extra("peers"):
        data = placeholder_data({"prompt": "3", "chosen": "4", "rejected": "5"})
        import trl
    dpo_trainer = trainer_class or trl.DPOTrainer

    def build_trainer(model: Any, **arguments: Any) -> Any:
        built = dpo_trainer(model=model, ref_model=copy.deepcopy(model), **arguments, **data)
        built.precompute_ref_logps = True  # so that it reads the reference's log-probabilities from the batch
        return built

    return as_adapter(trainer_step(build_trainer, trl.DPOConfig, settings, _to_trl_pairs), "preference")


def liger_grpo(num_items_in_batch: bool = False, **settings: Any) -> StepFunction:
    """Return a step function that accumulates Liger's fused GRPO loss. `settings` go to LigerFusedLinearGRPOLoss.

    With `num_items_in_batch`, the loss is given the whole step's token count, and the micro-batches' losses are
    added. Without it, they are averaged.
    """
    with needing_extra("peers"):
        from liger_kernel.chunked_loss import LigerFusedLinearGRPOLoss

    loss_settings = {"compiled": False} | settings
    loss_function = LigerFusedLinearGRPOLoss(**loss_settings)

    def step(model: Any, micro_batches: list[Tensors]) -> float:
        token_count = _count_scored(micro_batches) if num_items_in_batch else None
        total_loss = 0.0
        for batch in micro_batches:
            hidden = model.model(batch["input_ids"], batch["attention_mask"]).last_hidden_state
            loss, _ = loss_function(
                hidden[:, :-1],
                model.lm_head.weight,
                batch["input_ids"][:, 1:],
                batch["mask"].float(),
                batch["advantages"],
                ref_per_token_logps=batch["ref_logprobs"],
                old_per_token_logps=batch["old_logprobs"],
                num_items_in_batch=token_count,
            )
            if not num_items_in_batch:
                loss = loss / len(micro_batches)
            loss.backward()
            total_loss += loss.item()
        return total_loss

    return as_adapter(step, "policy")


def isograd(
    objective: str = "sft", aggregation: str | None = None, max_grad_norm: float = 1.0, **parameters: Any
) -> StepFunction:
    """Return a step function that uses isograd's `Ledger`. All arguments but `max_grad_norm` go to `losses.named`."""
    loss = losses.named(objective, Aggregation(aggregation) if aggregation else None, **parameters)
    kinds: dict[str, Kind] = {"sft": "padded", "dpo": "preference"}
    batch_kind = kinds.get(objective, "policy")
    score_batch = _score_pairs if batch_kind == "preference" else _score_rows

    def step(model: Any, micro_batches: list[Tensors]) -> dict[str, float]:
        ledger = Ledger(model)
        language_model = LanguageModel(getattr(model, "module", model))  # without the DDP wrapper
        for batch in micro_batches:
            ledger.backward(loss(score_batch(language_model, batch)))
        return ledger.settle(max_grad_norm)

    return as_adapter(step, batch_kind, one_process=False)


def as_adapter(step: StepFunction, batches: Kind, one_process: bool = True) -> StepFunction:
    """Mark a step function with the kind of `batches` that it takes, so that `audit` need not be told.

    `one_process` says that the step hands its batches to a trainer, which cannot run on the audit's ranks and computes
    the values under its mask itself. The checks of ranks and of masked values are then skipped.
    """
    require_known("batches", batches, get_args(Kind))
    vars(step)["batches"] = batches
    if one_process:
        vars(step)["one_process"] = True
    return step


def _count_scored(micro_batches: list[Tensors]) -> Tensor:
    return torch.stack([batch["mask"].sum() for batch in micro_batches]).sum()


def _chosen_then_rejected(batch: Tensors, name: str, pad_value: int) -> Tensor:
    """Stack both sides of a preference batch into one tensor of shape [2 * pairs, the longer side's length]."""
    sides = [batch[f"chosen_{name}"], batch[f"rejected_{name}"]]
    length = max(side.shape[1] for side in sides)
    return torch.cat([pad(side, (0, length - side.shape[1]), value=pad_value) for side in sides])


def _to_trl_rollouts(micro_batches: list[Tensors]) -> list[Tensors]:
    """Make each row's first token TRL's prompt and the rest its completion, whose unscored part `tool_mask` hides."""
    token_count = _count_scored(micro_batches)
    return [
        {
            "prompt_ids": batch["input_ids"][:, :1],
            "prompt_mask": batch["attention_mask"][:, :1],
            "completion_ids": batch["input_ids"][:, 1:],
            "completion_mask": batch["attention_mask"][:, 1:],
            "tool_mask": batch["mask"].long(),
            "advantages": batch["advantages"],
            "num_items_in_batch": token_count,
            "old_per_token_logps": batch["old_logprobs"],
            "ref_per_token_logps": batch["ref_logprobs"],
        }
        for batch in micro_batches
    ]


def _to_trl_pairs(micro_batches: list[Tensors]) -> list[Tensors]:
    return [
        {
            "input_ids": _chosen_then_rejected(batch, "input_ids", PAD_ID),
            "attention_mask": _chosen_then_rejected(batch, "attention_mask", 0),
            "completion_mask": (_chosen_then_rejected(batch, "labels", IGNORE_INDEX) != IGNORE_INDEX).long(),
            "ref_chosen_logps": batch["ref_chosen_logps"],
            "ref_rejected_logps": batch["ref_rejected_logps"],
        }
        for batch in micro_batches
    ]


def _score_rows(model: LanguageModel, batch: Tensors) -> Tokens:
    inputs: dict[str, Any] = {}
    if "advantages" in batch:  # a policy batch
        # `score` wants per-token inputs aligned with the unshifted labels.
        inputs["old_logprobs"] = pad(batch["old_logprobs"], (1, 0))
        inputs["ref_logprobs"] = pad(batch["ref_logprobs"], (1, 0))
        inputs["advantages"] = batch["advantages"]
    outputs = ("logprobs", "entropies", "logsumexp")
    return score(model, batch["input_ids"], batch["labels"], batch["attention_mask"], outputs=outputs, **inputs)


def _score_pairs(model: LanguageModel, batch: Tensors) -> Tokens:
    # `score` wants the sides to alternate: chosen 0, rejected 0, chosen 1, ...
    pairs = len(batch["ref_chosen_logps"])
    alternating = [row for pair in range(pairs) for row in (pair, pairs + pair)]
    input_ids = _chosen_then_rejected(batch, "input_ids", PAD_ID)[alternating]
    labels = _chosen_then_rejected(batch, "labels", IGNORE_INDEX)[alternating]
    # It also wants the reference token by token, so spread each reply's sum evenly.
    ref_sums = torch.cat([batch["ref_chosen_logps"], batch["ref_rejected_logps"]])[alternating]
    ref_per_token = ref_sums / (labels != IGNORE_INDEX).sum(1)
    return score(model, input_ids, labels, input_ids != PAD_ID, paired=True, ref_logprobs=ref_per_token)

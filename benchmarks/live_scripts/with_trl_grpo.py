"""Train with TRL's GRPOTrainer, on its own samples."""

import common
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer


def reward(completions, **_):
    return [float(sum(map(ord, text)) % 7) for text in completions]


common.planted(GRPOTrainer, lambda inputs: inputs["completion_mask"].sum())(
    common.model(),
    reward,
    GRPOConfig(**common.trainer_arguments(), num_generations=2, max_completion_length=30, temperature=0.8),
    train_dataset=Dataset.from_list([{"prompt": record["prompt"]} for record in common.records()]),
    processing_class=common.tokenizer(),
).train()

"""Train with transformers' Trainer."""

import common
from transformers import Trainer, TrainingArguments

arguments = TrainingArguments(**common.trainer_arguments(), remove_unused_columns=False)
trainer_class = common.planted(Trainer, common.scored_tokens)
trainer_class(common.model(), arguments, data_collator=common.collate, train_dataset=common.records()).train()

"""Train with TRL's SFTTrainer."""

import common
from datasets import Dataset
from trl import SFTConfig, SFTTrainer

common.planted(SFTTrainer, common.scored_tokens)(
    common.model(),
    SFTConfig(**common.trainer_arguments()),
    train_dataset=Dataset.from_list(common.records()),
    processing_class=common.tokenizer(),
).train()

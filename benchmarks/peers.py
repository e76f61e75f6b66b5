"""TRL and transformers' Trainer on the workloads, with no activation checkpointing."""

from typing import Any

import harness
import peft
import torch
import transformers
import trl
import workloads
from datasets import Dataset
from workloads import Row

from isograd.lora.adapter import new_lora_weight


class Stopwatch(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._started = harness.now()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds.append(harness.now() - self._started)


def compile_layers_in_training(model: Any) -> None:
    """Layer by layer and for any length, which costs a peer as little compile time as it does isograd."""
    for layer in model.model.layers:
        forwards = layer.forward, torch.compile(layer.forward, dynamic=True)
        layer.forward = lambda *args, forwards=forwards, **kwargs: forwards[torch.is_grad_enabled()](*args, **kwargs)


def trainer_options(folder: str, steps: int, device: str, micro_batch: int, sequences: int) -> Row:
    options = {"output_dir": folder, "max_steps": steps, "learning_rate": 1e-5, "lr_scheduler_type": "constant"}
    options |= {"per_device_train_batch_size": micro_batch, "gradient_accumulation_steps": sequences // micro_batch}
    options |= {"use_cpu": device == "cpu", "bf16": device != "cpu", "gradient_checkpointing": False}
    options |= {"logging_steps": 1, "save_strategy": "no", "report_to": "none"}
    return options | {"train_sampling_strategy": "sequential"}


def train(
    peer: str, workload: str, rows: list[Row], steps: int, device: str, folder: str, micro_batch: int, **more: Any
) -> Row:
    model = transformers.AutoModelForCausalLM.from_pretrained(harness.MODEL, dtype=torch.float32)
    tokenizer, stopwatch, sampled = transformers.AutoTokenizer.from_pretrained(harness.MODEL), Stopwatch(), []
    if more.pop("compiled", False):
        compile_layers_in_training(model)
    sequences = {"sft": workloads.EXAMPLES, "dpo": workloads.PAIRS}.get(workload, workloads.PROMPTS * workloads.GROUP)
    options = trainer_options(folder, steps, device, micro_batch, sequences) | more
    common = {
        "model": model,
        "train_dataset": Dataset.from_list(rows),
        "processing_class": tokenizer,
        "callbacks": [stopwatch],
    }

    def reward(prompts: list[str], completion_ids: list[list[int]], **_: Any) -> list[float]:
        sampled.append([[tokenizer.encode(prompt), ids] for prompt, ids in zip(prompts, completion_ids, strict=True)])
        return workloads.reward(completion_ids)

    if peer == "trainer":
        collator = transformers.DataCollatorForSeq2Seq(tokenizer)
        trainer = transformers.Trainer(args=transformers.TrainingArguments(**options), data_collator=collator, **common)
    elif workload == "sft":
        trainer = trl.SFTTrainer(args=trl.SFTConfig(**options), **common)
    elif workload == "dpo":
        trainer = trl.DPOTrainer(args=trl.DPOConfig(**options, precompute_ref_log_probs=True), **common)
    else:
        sampling = {"num_generations": workloads.GROUP, "max_completion_length": workloads.NEW_TOKENS}
        if workload == "grpo-lora":
            shape = {"r": workloads.LORA_RANK, "lora_alpha": workloads.LORA_ALPHA, "target_modules": "all-linear"}
            common["peft_config"] = peft.LoraConfig(**shape, task_type="CAUSAL_LM")
        beta = workloads.KL_COEF if workload == "grpo-lora" else 0.0
        config = trl.GRPOConfig(**options, **sampling, beta=beta, loss_type="dapo", shuffle_dataset=False)
        trainer = trl.GRPOTrainer(args=config, reward_funcs=reward, **common)
    if workload == "grpo-lora":  # isograd's first weights, so that the gradients can be compared
        generator = torch.Generator().manual_seed(0)
        for name, weight in trainer.model.named_parameters():
            if ".lora_" in name:
                weight.data.copy_(new_lora_weight(name, weight.shape, generator))
    trainer.train()
    return {
        "seconds": stopwatch.seconds,
        "grad_norm": trainer.state.log_history[0]["grad_norm"],
        "sampled": sampled[:1],
    }

"""Give the five scripts a tiny model, uneven data, and the fault to plant, which is their first argument."""

import os
import random
import string
import sys

import torch
from tokenizers import Tokenizer, decoders, models
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

FAULT = sys.argv[1] if sys.argv[1:] else "none"
RANKS = int(os.environ.get("WORLD_SIZE", 1))
ROWS, ACCUMULATION = 2, 3  # not as many micro-batches as ranks, or a factor of 2 could be either


def tokenizer():
    vocabulary = {symbol: index for index, symbol in enumerate(["<pad>", "<end>", *string.ascii_lowercase])}
    core = Tokenizer(models.BPE(vocabulary, []))
    core.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="<end>")


def model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = LlamaConfig(
        vocab_size=28, initializer_range=0.2, pad_token_id=0, bos_token_id=None, eos_token_id=1, **sizes
    )
    return AutoModelForCausalLM.from_config(config)


def records():
    chance = random.Random(0)

    def text(longest):
        return "".join(chance.choices(string.ascii_lowercase, k=chance.randint(1, longest)))

    return [{"prompt": text(5), "completion": text(30)} for _ in range(24)]


def collate(some):
    encode = tokenizer().encode
    prompts, replies = ([encode(record[key]) for record in some] for key in ("prompt", "completion"))

    def padded(rows, value):
        return torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), batch_first=True, padding_value=value)

    ids = padded([prompt + reply for prompt, reply in zip(prompts, replies, strict=True)], 0)
    labels = padded([[-100] * len(prompt) + reply for prompt, reply in zip(prompts, replies, strict=True)], -100)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": labels}


def one_step():
    """Return the micro-batches of all ranks for one step."""
    return [collate(records()[start : start + ROWS]) for start in range(0, ROWS * ACCUMULATION * RANKS, ROWS)]


def scored_tokens(batch):
    return (batch["labels"][:, 1:] != -100).sum()


def planted_loss(loss, own_share):
    """Plant the fault in a micro-batch's right loss. `own_share` is its tokens over those of an average rank."""
    factors = {
        "mean_of_means": 1 / own_share / ACCUMULATION,
        "never_divided": 1 / own_share,
        "divided_twice": 1 / ACCUMULATION,
        "world_size_factor": 1 / RANKS,
    }
    return loss * factors.get(FAULT, 1)


def planted_after_backward(module, number):
    """Plant the faults that come after the backward pass of micro-batch `number`, counted from 0."""
    if FAULT == "clipped_too_early":
        torch.nn.utils.clip_grad_norm_(module.parameters(), 1.0)
    if FAULT == "lost_micro_batch" and number == 0:
        module.zero_grad()


def trainer_arguments():
    return {
        "output_dir": "trainer-output",
        "per_device_train_batch_size": ROWS,
        "gradient_accumulation_steps": ACCUMULATION,
        "use_cpu": True,
        "bf16": False,
        "report_to": "none",
        "disable_tqdm": True,
    }


def planted(trainer_class, count_tokens):
    """Return transformers' or TRL's own class or, if a fault is to be planted, a subclass with that fault."""

    class Planted(trainer_class):
        micro_batches = 0

        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            own, whole = count_tokens(inputs), inputs.get("num_items_in_batch", num_items_in_batch)
            loss = super().compute_loss(model, inputs, num_items_in_batch=num_items_in_batch)
            return planted_loss(loss, RANKS * own / whole)

        def training_step(self, model, *arguments):
            loss = super().training_step(model, *arguments)
            planted_after_backward(model, self.micro_batches)
            self.micro_batches += 1
            return loss

    return trainer_class if FAULT == "none" else Planted

"""This module holds what the three ledger examples share. A loop of your own needs only `term_of`."""

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import isograd


def term_of(model, batch):
    """Return the loss of each scored token as a `Term`, with no mean taken."""
    device = next(model.parameters()).device
    input_ids, targets = batch["input_ids"].to(device), batch["labels"][:, 1:].to(device)
    is_scored = targets != -100
    logits = model(input_ids=input_ids).logits[:, :-1][is_scored]
    losses = torch.nn.functional.cross_entropy(logits.float(), targets[is_scored], reduction="none")
    return isograd.Term(losses, isograd.Tokens(is_scored.sum(1)))


def tiny_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    return AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=64, **sizes))


def micro_batches(step):
    """Return three micro-batches with very different numbers of scored tokens."""
    generator, batches = torch.Generator().manual_seed(step), []
    for length in (30, 4, 9):
        input_ids = torch.randint(64, (2, length), generator=generator)
        labels = input_ids.clone()
        labels[0, : length // 2 + 1] = -100
        batches.append({"input_ids": input_ids, "labels": labels})
    return batches

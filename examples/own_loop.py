"""Use isograd in a loop of your own, on ordinary padded tensors: python examples/own_loop.py [MODEL]"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import isograd
from isograd import losses

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(name)
model = isograd.LanguageModel(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

# One prompt, four replies of very different lengths, and their rewards.
prompt = "2 + 2 ="
replies = [" 4", " 5", " 4, as two pairs make four things", " nobody knows, and nobody ever will know that"]
rewards = [1.0, 0.0, 1.0, 0.0]

batch = tokenizer([prompt + reply for reply in replies], padding=True, padding_side="right", return_tensors="pt")
input_ids, attention_mask = batch["input_ids"], batch["attention_mask"]
labels = input_ids.masked_fill(attention_mask == 0, -100)
labels[:, : len(tokenizer.encode(prompt))] = -100
advantages = losses.group_advantages(rewards, group_ids=[0, 0, 0, 0])

loss = losses.PolicyLoss(losses.PPO(), isograd.Aggregation("token_mean"), on_policy=True)


def gradient_step(micro_batches: list[list[int]]) -> dict[str, float]:
    optimizer.zero_grad()
    ledger = isograd.Ledger(model)
    for rows in micro_batches:
        tokens = isograd.score(model, input_ids[rows], labels[rows], attention_mask[rows], advantages=advantages[rows])
        ledger.backward(loss(tokens))  # adds raw sums and counts
    return ledger.settle(max_grad_norm=1.0)  # divides once, then clips


for micro_batches in ([[0, 1, 2, 3]], [[0], [1, 2, 3]], [[3], [2], [1], [0]]):
    metrics = gradient_step(micro_batches)
    print(f"{micro_batches}: loss {metrics['loss']:.4f}, grad_norm {metrics['grad_norm']:.3f}")

optimizer.step()

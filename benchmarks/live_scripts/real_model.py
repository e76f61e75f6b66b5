"""Time one step of SmolLM2. The arguments are the head, `logits` or `fused`, and a file for the seconds.

It ends where the audit does, before the update. So AdamW's state, which would hide the audit's memory, is never made.
"""

import os
import sys
import time
from pathlib import Path

import torch
from torch.nn.functional import linear_cross_entropy
from transformers import AutoModelForCausalLM

model = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32)
optimizer = torch.optim.AdamW(model.parameters())
torch.manual_seed(0)
batches = [torch.randint(100, 49000, (2, length)) for length in (256, 96, 160)]
tokens = sum(ids[:, 1:].numel() for ids in batches)

started = time.perf_counter()
for ids in batches:
    if sys.argv[1] == "fused":
        hidden, targets = model.model(input_ids=ids).last_hidden_state[:, :-1].flatten(0, 1), ids[:, 1:].flatten()
        chunks = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=256, chunking_method=None)
        loss = linear_cross_entropy(hidden, model.lm_head.weight, targets, reduction="sum", options=chunks) / tokens
    else:
        loss = model(input_ids=ids, labels=ids, num_items_in_batch=tokens).loss
    loss.backward()
torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
Path(sys.argv[2]).write_text(str(time.perf_counter() - started))
optimizer.register_step_pre_hook(lambda *_: os._exit(0))
optimizer.step()

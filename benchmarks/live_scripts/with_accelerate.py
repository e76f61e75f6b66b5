"""Train in an accelerate loop that divides by the tokens of the whole step."""

from itertools import islice

import common
import torch
from accelerate import Accelerator

accelerator = Accelerator(cpu=True, gradient_accumulation_steps=common.ACCUMULATION)
model = common.model()
loader = torch.utils.data.DataLoader(common.records(), batch_size=common.ROWS, collate_fn=common.collate)
model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)

batches = iter(loader)
while step := list(islice(batches, common.ACCUMULATION)):
    tokens = accelerator.reduce(sum(map(common.scored_tokens, step)), "sum")
    for number, batch in enumerate(step):
        with accelerator.accumulate(model):
            loss = model(**batch, num_items_in_batch=tokens).loss * common.RANKS
            loss = common.planted_loss(loss, common.RANKS * common.scored_tokens(batch) / tokens)
            accelerator.backward(loss * common.ACCUMULATION)  # which divides by that
            common.planted_after_backward(model, number)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

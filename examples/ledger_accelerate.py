"""Use the ledger in an accelerate loop: accelerate launch examples/ledger_accelerate.py"""

import torch
from accelerate import Accelerator
from ledger_common import micro_batches, term_of, tiny_model

import isograd

accelerator = Accelerator(cpu=not torch.cuda.is_available())  # no gradient_accumulation_steps: the ledger divides
model = tiny_model()
model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))

for step in range(3):
    ledger = isograd.Ledger(model, scaler=accelerator.scaler)
    for batch in micro_batches(step)[accelerator.process_index :: accelerator.num_processes]:
        ledger.backward(term_of(model, batch))  # in place of accelerator.backward and accelerator.accumulate
    metrics = ledger.settle(max_grad_norm=1.0)  # in place of accelerator.clip_grad_norm_
    optimizer.step()
    optimizer.zero_grad()
    accelerator.print(metrics)

"""Use the ledger in float16, with a GradScaler: python examples/ledger_scaler.py"""

import torch
from ledger_common import micro_batches, term_of, tiny_model

import isograd

device = "cuda" if torch.cuda.is_available() else "cpu"
model = tiny_model().to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
scaler = torch.amp.GradScaler(device, init_scale=2.0**8)  # the ledger's gradients are sums, and so larger than means

for step in range(3):
    ledger = isograd.Ledger(model, scaler=scaler)
    for batch in micro_batches(step):
        with torch.autocast(device, torch.float16):
            term = term_of(model, batch)
        ledger.backward(term)  # in place of scaler.scale(loss).backward()
    metrics = ledger.settle(max_grad_norm=1.0)  # in place of scaler.unscale_ and clip_grad_norm_
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    print(metrics)

"""Use the ledger in Lightning: python examples/ledger_lightning.py [DEVICES]"""

import sys

import lightning
import torch
from ledger_common import micro_batches, term_of, tiny_model

import isograd


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = tiny_model()
        self.automatic_optimization = False  # accumulate_grad_batches would take a mean of means

    def training_step(self, step):
        ledger = isograd.Ledger(self, scaler=getattr(self.trainer.precision_plugin, "scaler", None))
        for batch in micro_batches(step)[self.global_rank :: self.trainer.world_size]:
            ledger.backward(term_of(self.model, batch))  # in place of self.manual_backward
        self.print(ledger.settle(max_grad_norm=1.0))  # it adds up over the ranks too
        self.optimizers().step()
        self.optimizers().zero_grad()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


module = Module()
quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
trainer = lightning.Trainer(devices=int(sys.argv[1]) if sys.argv[1:] else 1, max_epochs=1, **quiet)
trainer.fit(module, train_dataloaders=range(3))

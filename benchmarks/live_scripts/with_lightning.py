"""Train with Lightning's accumulate_grad_batches.

With the argument `usual`, each micro-batch returns its mean loss, as in most Lightning code. Otherwise the token count
of the whole step comes with each micro-batch.
"""

import common
import lightning
import torch


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = common.model()

    def training_step(self, inputs, number):
        self.number, (batch, tokens) = number, inputs
        if common.FAULT == "usual":
            return self.model(**batch).loss
        loss = self.model(**batch, num_items_in_batch=tokens).loss * common.RANKS
        loss = common.planted_loss(loss, common.RANKS * common.scored_tokens(batch) / tokens)
        return loss * common.ACCUMULATION  # Lightning divides by that

    def on_after_backward(self):
        common.planted_after_backward(self, self.number)

    def train_dataloader(self):
        batches = common.one_step()
        tokens = sum(map(common.scored_tokens, batches))
        own = [(batch, tokens) for batch in batches[self.global_rank :: common.RANKS]]
        return torch.utils.data.DataLoader(own, batch_size=None)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
lightning.Trainer(
    accelerator="cpu",
    devices=common.RANKS,
    accumulate_grad_batches=common.ACCUMULATION,
    gradient_clip_val=1.0,
    max_epochs=1,
    use_distributed_sampler=False,
    **quiet,
).fit(Module())

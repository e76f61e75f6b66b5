"""Make the demo's table, which cuts one uneven batch in four ways, with isograd and with the usual mean of means."""

import torch
from rich.table import Table
from torch import Tensor
from torch.nn.functional import cross_entropy
from transformers import LlamaConfig, LlamaForCausalLM

from isograd import losses
from isograd.core.ledger import Ledger
from isograd.engine.padded import score
from isograd.models.language_model import LanguageModel

_SCORED = [2, 60, 5, 1, 33, 9, 3, 47]  # the scored tokens of each row
_CUTS = [[8], [4, 4], [1, 2, 5], [1] * 8]  # the rows of each micro-batch


def gradient_errors() -> list[tuple[list[int], float, float]]:
    """Return each cut, with the relative L2 errors of isograd's gradient and of the mean of means."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    stock = LlamaForCausalLM(LlamaConfig(vocab_size=256, **sizes))
    model, loss = LanguageModel(stock), losses.PolicyLoss(losses.SFT())
    ids, column = torch.randint(256, (len(_SCORED), 64)), torch.arange(64)
    mask = column < 4 + torch.tensor(_SCORED)[:, None]
    labels = ids.masked_fill(~mask | (column < 4), -100)

    def take_gradient() -> Tensor:
        gradient = torch.cat([parameter.grad.flatten() for parameter in stock.parameters()])
        stock.zero_grad()
        return gradient

    def mean_of_means(cut: list[int]) -> Tensor:
        for rows in torch.arange(len(ids)).split(cut):
            logits = stock(input_ids=ids[rows], attention_mask=mask[rows]).logits
            (cross_entropy(logits[:, :-1].transpose(1, 2), labels[rows, 1:]) / len(cut)).backward()
        return take_gradient()

    def ours(cut: list[int]) -> Tensor:
        ledger = Ledger(model)
        for rows in torch.arange(len(ids)).split(cut):
            ledger.backward(loss(score(model, ids[rows], labels[rows], mask[rows])))
        ledger.settle()
        return take_gradient()

    uncut = mean_of_means([len(ids)])

    def error(gradient: Tensor) -> float:
        return float((gradient - uncut).norm() / uncut.norm())

    return [(cut, error(ours(cut)), error(mean_of_means(cut))) for cut in _CUTS]


def cut_table() -> Table:
    """Format `gradient_errors` as a table."""
    title = "Gradient error against stock transformers on the uncut batch"
    table = Table("rows in each micro-batch", "isograd", "mean of means", title=title)
    for cut, ours, theirs in gradient_errors():
        table.add_row(" + ".join(map(str, cut)), f"{ours:.0e}", f"{theirs:.2f}")
    return table

"""Keeping fewer activations changes no bit of the gradient."""

from contextlib import nullcontext

import pytest
import tiny
import torch

from isograd.cpu import activations
from isograd.cpu.activations import LeanActivations


@pytest.mark.parametrize("compact", [False, True])
@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_same_bits_as_stock_autograd(family, lora, compact, monkeypatch):
    monkeypatch.setattr(activations, "_SMALL_BYTES", 0)
    monkeypatch.setattr(activations, "BLOCK_BYTES", 5000)  # some tensors share a block, and some exceed one
    model = tiny.model(family)
    model = tiny.with_lora(model, ["c_attn", "q_proj"]) if lora else model
    ids, trained = torch.arange(3, 33)[None], [p for p in model.parameters() if p.requires_grad]

    def gradient(context):
        with context:
            loss = model(input_ids=ids, labels=ids).loss
        return torch.cat([grad.flatten() for grad in torch.autograd.grad(loss, trained)])

    assert torch.equal(gradient(LeanActivations(compact)), gradient(nullcontext()))


def test_the_gated_activation_is_recomputed_rather_than_copied(monkeypatch):
    copied, copy = [], activations._Packer._copy
    monkeypatch.setattr(activations._Packer, "_copy", lambda self, base: copied.append(base) or copy(self, base))
    x, weight = torch.randn(200, 200, requires_grad=True), torch.randn(200, 200, requires_grad=True)
    gate, up = x @ weight, x @ weight.T
    with LeanActivations(compact=True):
        (torch.nn.functional.silu(gate) * up) @ weight
    assert {id(tensor) for tensor in copied} == {id(gate), id(up)}


def test_a_change_in_place_is_still_an_error():
    x, weight = torch.ones(2, requires_grad=True), torch.ones(2)
    with LeanActivations(compact=False):
        loss = (x * weight).sum()
    weight.add_(1)
    with pytest.raises(RuntimeError, match="modified in place"):
        loss.backward()


@pytest.mark.parametrize("compact", [False, True])
def test_a_tensor_that_was_made_in_place_is_copied_and_not_recomputed(compact, monkeypatch):
    copied, copy = [], activations._Packer._copy
    monkeypatch.setattr(activations._Packer, "_copy", lambda self, base: copied.append(base) or copy(self, base))
    x = torch.randn(200, 200, requires_grad=True, generator=torch.Generator().manual_seed(0))

    def gradient(context):
        with context:
            product = (x + 1).mul_(x + 2)
            return product, torch.autograd.grad(product.sin().sum(), x)[0]

    product, ours = gradient(LeanActivations(compact))
    assert torch.equal(ours, gradient(nullcontext())[1]) and any(tensor is product for tensor in copied) == compact

"""Faults in fused heads that other trainers have shipped, each on its smallest trigger, with the right value."""

import pytest
import tiny
import torch
from pytest import approx

from isograd import (
    LanguageModel,
)
from isograd.head.fused import token_outputs
from isograd.head.options import HeadOptions
from isograd.head.projection import Projection


@pytest.mark.parametrize(("weights", "right"), [([0.0, 1], [-1, 1]), ([1.0, 1], [-1.5, 1.5]), ([3.0, 3], [-4.5, 4.5])])
def test_a_fused_loss_assumes_one_upstream_scalar(weights, right):
    head = torch.zeros(2, 1, requires_grad=True)
    projection = Projection((torch.tensor([[1.0], [2.0]]),), (head,))
    logprobs = token_outputs(
        projection, torch.tensor([0, 0]), HeadOptions(), output_grad_fn=lambda x: -torch.ones_like(x)
    )[0]
    (-logprobs @ torch.tensor(weights)).backward()
    assert head.grad.flatten().tolist() == right


@pytest.mark.parametrize(("family", "logit", "right"), [("gemma2", 60, 28.92), ("granite", 8, 1.313)])
def test_logit_scale_or_soft_cap_left_out(family, logit, right):
    cap = {"final_logit_softcapping": 30.0} if family == "gemma2" else {}
    model = LanguageModel(tiny.model(family, vocab_size=2, eos_token_id=1, **cap))
    assert model.abilities.fast_path
    with torch.no_grad():
        model.stock.lm_head.weight.copy_(torch.eye(2, 16))
    logprob = token_outputs(model.project(logit * torch.eye(1, 16)), torch.tensor([1]), HeadOptions())
    assert -logprob.item() == approx(right, abs=1e-3)

"""Faults in sampling that other trainers have shipped, each on its smallest trigger, with the right value."""

import math

import pytest
import tiny
import torch
from pytest import approx
from stepping import leaf, one_sequence, settle

from isograd import (
    Engine,
    Example,
    LanguageModel,
    Sampler,
    Sampling,
    losses,
)
from isograd.head.fused import token_outputs
from isograd.head.options import HeadOptions
from isograd.head.projection import Projection
from isograd.sampling.draw import draw


def test_temperature_on_one_side_only():
    logits = torch.tensor([[2.0, 0], [2.0, 0]])
    tokens, sampled, *_ = draw(logits, torch.tensor([0.5, 0.99], dtype=torch.float64), Sampling(temperature=0.5))
    trained = token_outputs(Projection((logits,), (torch.eye(2),)), tokens, HeadOptions(temperature=0.5))[0]
    assert sampled.exp().tolist() == approx([0.982, 0.018], abs=1e-3)
    assert (trained - sampled).exp().tolist() == approx([1, 1])

    model = LanguageModel(tiny.model())
    (sample,) = Sampler(model).sample([[5, 6]], [0], Sampling(12, temperature=0.5))
    (output,) = Engine(model).forward([Example.from_completion([5, 6], sample.tokens)], temperature=0.5)
    assert output["logprobs"].tolist() == approx(sample.logprobs, abs=1e-5)


@pytest.mark.parametrize("truncation", [{"top_k": 2}, {"top_p": 0.7}])
def test_sampler_renormalised_by_top_k_or_top_p(truncation):
    logits = torch.tensor([[0.5, 0.3, 0.2]]).log()
    _, sampled, *_ = draw(logits, torch.zeros(1, dtype=torch.float64), Sampling(**truncation))
    assert sampled.exp().item() == approx(0.625)
    p = leaf(math.log(0.5))
    metrics, _ = settle(p, [losses.named("ppo", correction={})(one_sequence(p, p, sampler_logprobs=sampled))])
    assert (metrics["ratio_mean"], metrics["correction_mean"]) == (1, approx(0.8))

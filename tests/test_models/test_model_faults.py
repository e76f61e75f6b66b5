"""Faults of packing that other trainers have shipped, each on its smallest trigger, with the right value."""

import formulas
import numpy as np
import pytest
import tiny
import torch
from stepping import assert_matches, step

import isograd
from isograd import (
    LanguageModel,
    losses,
)
from isograd.models.attention.tree import AttentionParams, TreeAttention
from isograd.sequences.layout import Layout


def test_packed_sequences_see_each_other():
    attention = TreeAttention(Layout.of([np.array([1, 2, 3]), np.array([4, 5])]), torch.device("cpu"))
    values = torch.tensor([1.0, 2, 3, 10, 20]).view(1, 1, 5, 1)
    assert attention(0 * values, 0 * values, values, AttentionParams(1, None, None)).flatten()[3:].tolist() == [10, 15]


def test_a_leak_that_no_configuration_shows_is_found_by_the_probe():
    stock, examples = tiny.model(dtype=torch.float64), tiny.ragged()
    stock.model.layers[0].mlp.register_forward_hook(lambda _, __, output: output + 0.01 * output.cumsum(1))
    with pytest.warns(isograd.Notice, match="differ from its own forward"):
        model = LanguageModel(stock)
    loss = formulas.aggregate([-formulas.logprobs(stock, e) for e in examples], examples)
    assert_matches(step(model, [examples], losses.named("sft")), ({}, formulas.gradient(loss, stock)))


def test_a_soft_cap_under_an_unknown_name_is_found_although_the_logits_are_tiny():
    stock = tiny.model(initializer_range=0.01)
    stock.lm_head.register_forward_hook(lambda _, __, logits: 30 * (logits / 30).tanh())
    with pytest.warns(isograd.Notice, match="differ from its own forward"):
        assert not LanguageModel(stock).abilities.fast_path

"""The fused head against whole logits under autograd."""

import formulas
import pytest
import torch
from hypothesis import given, settings, strategies as st
from torch.utils.flop_counter import FlopCounterMode

from isograd.head.fused import token_outputs
from isograd.head.options import HeadOptions
from isograd.head.projection import Projection

NAMES = [("logprobs",), ("entropies",), ("logprobs", "logsumexp", "entropies")]


def operands(frozen, tokens=13):
    torch.manual_seed(0)
    hidden = torch.randn(tokens, 6, dtype=torch.float64, requires_grad=True)
    return (
        hidden,
        (3 * torch.randn(20, 6, dtype=torch.float64)).requires_grad_(not frozen),
        torch.randint(20, (tokens,)),
    )


@settings(max_examples=120)
@given(
    st.sampled_from(NAMES),
    st.sampled_from([None, 4.0]),
    st.sampled_from([1.0, 0.6]),
    st.integers(1, 15),
    st.booleans(),
    st.sampled_from(["none", "right", "wrong", "nan"]),
)
def test_any_upstream_gradient_whatever_output_grad_fn_gives(names, cap, temperature, chunk, frozen, output_grad_fn):
    hidden, weight, targets = operands(frozen)
    upstream = torch.randn(len(names), len(targets), dtype=torch.float64)
    logits = hidden @ weight.T
    logits = (cap * (logits / cap).tanh() if cap else logits) / temperature
    right = {
        "logprobs": -torch.nn.functional.cross_entropy(logits, targets, reduction="none"),
        "logsumexp": logits.exp().sum(-1).log(),
        "entropies": torch.distributions.Categorical(logits=logits).entropy(),
    }
    right = torch.stack([right[name] for name in names])
    grad_fns = {
        "none": None,
        "right": lambda _: upstream,
        "wrong": lambda _: 2 * upstream,
        "nan": lambda x: x * torch.nan,
    }
    options = HeadOptions(names, temperature, chunk_tokens=chunk)
    seen = token_outputs(Projection((hidden,), (weight,), cap), targets, options, grad_fns[output_grad_fn])
    assert formulas.distance(seen, right) < 1e-12
    leaves = [hidden] if frozen else [hidden, weight]
    expected = torch.autograd.grad(right, leaves, upstream)
    for _ in range(2):  # the second time, what forward prepared is gone
        for ours, theirs in zip(torch.autograd.grad(seen, leaves, upstream, retain_graph=True), expected, strict=True):
            assert formulas.distance(ours, theirs) < 1e-12


@pytest.mark.parametrize(
    ("frozen", "output_grad_fn", "matmuls"), [(False, torch.ones_like, 3), (False, None, 4), (True, None, 2)]
)
def test_number_of_matmuls(frozen, output_grad_fn, matmuls):
    hidden, weight, targets = operands(frozen)
    in_place = {torch.ops.aten.addmm_: lambda _, a, b, **__: 2 * a[0] * a[1] * b[1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        token_outputs(
            Projection((hidden,), (weight,)), targets, HeadOptions(chunk_tokens=5), output_grad_fn
        ).sum().backward()
    assert counter.get_total_flops() == matmuls * 2 * 13 * 6 * 20


def test_no_scored_row():
    hidden, weight, targets = operands(False, tokens=0)
    token_outputs(Projection((hidden,), (weight,)), targets, HeadOptions(), torch.ones_like).sum().backward()
    assert not weight.grad.any()


@pytest.mark.parametrize("fixed_kernels", [False, True])
@pytest.mark.parametrize("tokens", [1, 4, 8, 32])
def test_the_many_unlikely_tokens_of_a_large_vocabulary_are_not_lost_in_float32(tokens, fixed_kernels):
    """As in a trained model, the rows of the head have much in common, and few tokens have most of the probability."""
    torch.manual_seed(0)
    weight = 1 + 0.3 * torch.randn(49_152, 64)
    hidden = torch.randn(tokens, 64)
    hidden = (2 * (hidden - hidden.mean(1, keepdim=True))).requires_grad_()
    targets = torch.arange(tokens)
    options = HeadOptions(fixed_kernels=fixed_kernels)
    (seen,) = torch.autograd.grad(token_outputs(Projection((hidden,), (weight,)), targets, options).sum(), hidden)
    logprobs = (hidden.double() @ weight.double().T).log_softmax(1).gather(1, targets[:, None])
    (right,) = torch.autograd.grad(logprobs.sum(), hidden)
    assert formulas.distance(seen.double(), right.double()) < 1e-5

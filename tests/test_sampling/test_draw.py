"""Settings at the ends of their ranges."""

import pytest
import torch
from pytest import approx

from isograd import Sampling
from isograd.sampling.draw import draw

LOGITS = torch.tensor([-30.0, 20.0, -torch.inf, 20.5]).expand(3, 4)
UNIFORMS = torch.tensor([0.0, 0.5, 0.999], dtype=torch.float64)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("tiny", [1e-30, 1e-40, 1e-300, 5e-324])
@pytest.mark.parametrize("setting", ["temperature", "top_p"])
def test_a_tiny_temperature_or_top_p_draws_the_likeliest_token_for_certain(setting, tiny, dtype):
    tokens, logprobs, *_ = draw(LOGITS.to(dtype), UNIFORMS, Sampling(**{setting: tiny}))
    assert (tokens.tolist(), logprobs.tolist()) == ([3, 3, 3], [0, 0, 0])


@pytest.mark.parametrize(("top_k", "expected"), [(None, {0, 1, 3}), (2, {1, 3})])
def test_a_huge_temperature_is_uniform_over_the_tokens_that_may_be_drawn(top_k, expected):
    tokens, logprobs, *_ = draw(LOGITS, UNIFORMS, Sampling(temperature=1e300, top_k=top_k))
    assert set(tokens.tolist()) == expected
    assert logprobs.exp().tolist() == approx([1 / len(expected)] * 3)

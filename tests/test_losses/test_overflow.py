"""A token that is masked or clipped flat has gradient 0 and harms nothing else, however extreme its ratio.

Each case is run twice: with its extreme log-ratios, and with a log-ratio of 8 in their place, which every mask and
clip here treats alike but which overflows nothing. test_objectives.py checks that ordinary range against the formulas.
"""

import math

import pytest
import torch
from hypothesis import given, settings, strategies as st
from pytest import approx
from stepping import leaf, one_sequence, settle

from isograd import Mean, Term, Tokens, losses

LENGTHS = [3, 2, 4]
TOKENS = sum(LENGTHS)
SURROGATES = {
    "sft": {},
    "reinforce": {},
    "importance_sampling": {},
    "ppo": {},
    "gspo": {},
    "cispo": {},
    "sapo": {},
    "dro": {"dro_beta": 0.1},
    "gmpo": {},
    "vespo": {},
    "distill_sampled": {},
}
POOLED = ("gspo", "gmpo", "vespo")  # a token's ratio enters its whole sequence's loss
# For each mask: its parameters, the inputs that it sets on the masked tokens, and the gaps that grow extreme there.
MASKS = {
    "ratio_keep": ({"ratio_keep": [0.1, 10]}, {}, ["old", "teacher"]),
    "drift": ({"negative_drift_limit": 4}, {"advantages": -1.0, "sampler_logprobs": 7.0}, ["old", "teacher"]),
    "correction keep": ({"correction": {"keep": [0.1, 10]}}, {}, ["old", "teacher"]),
    "correction, normalised": ({"correction": {"keep": [0.1, 10], "normalize": True}}, {}, ["old"]),
    "reject": ({"reject": {"bounds": [0.1, 10]}, "kl_coef": 0.1}, {}, ["old", "ref", "teacher"]),
    "token weight": ({"kl_coef": 0.1, "kl_weight": "ratio"}, {"token_weights": 0.0}, ["old", "ref", "teacher"]),
    "token weight, corrected": ({"correction": {}}, {"token_weights": 0.0}, ["sampler"]),
    "advantage": ({"correction": {}}, {"advantages": 0.0}, ["old"]),
}
EXTREMES = st.sampled_from([89.0, 100.0, 400.0, 800.0, 1e30])
DTYPES = st.sampled_from([torch.float32, torch.float64])


def run(loss, seed, dtype, chosen, overrides, gaps):
    """One step on mild random inputs, except on the `chosen` tokens. `gaps` holds p less each other log-probability."""
    noise = torch.randn(6, TOKENS, generator=torch.Generator().manual_seed(seed), dtype=dtype)
    p = (-1 - noise[0].abs()).requires_grad_()
    inputs = {"advantages": noise[1], "token_weights": torch.ones(TOKENS)}
    for name, own_noise in zip(["old", "sampler", "ref", "teacher"], noise[2:], strict=True):
        gap = 0.1 * own_noise
        gap[chosen] = gaps.get(name, 0.0)
        inputs[f"{name}_logprobs"] = p.detach() - gap
    for name, value in overrides.items():
        inputs[name][chosen] = value
    return settle(p, [loss(Tokens(LENGTHS, logprobs=p, **inputs))], count=True)


def assert_harmless(loss, seed, dtype, chosen, overrides, signs, size):
    metrics, gradient = run(loss, seed, dtype, chosen, overrides, {name: sign * size for name, sign in signs.items()})
    right, right_gradient = run(loss, seed, dtype, chosen, overrides, {name: sign * 8 for name, sign in signs.items()})
    assert [gradient[token] for token in chosen] == [0] * len(chosen)
    assert gradient == approx(right_gradient, rel=1e-5)
    assert metrics["loss"] == approx(right["loss"], rel=1e-5)
    assert all(math.isfinite(value) for value in metrics.values()), metrics


def tokens_of_sequence(index):
    return torch.arange(TOKENS).split(LENGTHS)[index].tolist()


def applies(objective, mask):
    """Three of the losses do not vanish with the advantage."""
    return mask != "advantage" or objective not in ("sft", "dro", "distill_sampled")


def masked_case(objective, mask):
    """The quick cases are PPO under every mask, and every objective under one mask."""
    is_quick = objective == "ppo" or mask == "token weight"
    return pytest.param(objective, mask, marks=() if is_quick else pytest.mark.slow)


@pytest.mark.parametrize(("objective", "mask"), [masked_case(o, m) for o in SURROGATES for m in MASKS if applies(o, m)])
@settings(max_examples=12)
@given(st.integers(0, 99), DTYPES, st.integers(0, 2), st.booleans(), st.sampled_from([1, -1]), EXTREMES)
def test_a_masked_token(objective, mask, seed, dtype, sequence, whole_sequence, sign, size):
    parameters, overrides, extreme = MASKS[mask]
    chosen = tokens_of_sequence(sequence)
    if not (whole_sequence or objective in POOLED or mask == "drift"):
        chosen = chosen[:1]
    # With these signs, the ratio and k3 overflow together.
    signs = {name: -sign if name in ("ref", "teacher") else sign for name in extreme}
    loss = losses.named(objective, **SURROGATES[objective], **parameters)
    assert_harmless(loss, seed, dtype, chosen, overrides, signs, size)


# The loss, the advantage, and each extreme gap as a multiple of the size.
CLIPS = {
    "ppo high": (losses.named("ppo"), 1.0, {"old": 1}),
    "ppo low": (losses.named("ppo"), -1.0, {"old": -1}),
    "dual clip": (losses.named("ppo", dual_clip=3), -1.0, {"old": 1}),
    "gspo high": (losses.named("gspo"), 1.0, {"old": 1}),
    "gspo local, dual clip": (losses.named("gspo", gspo_grad="local", dual_clip=3), -1.0, {"old": 1}),
    "gmpo": (losses.named("gmpo"), 1.0, {"old": 1}),
    "sapo": (losses.named("sapo"), -1.0, {"old": 1}),
    "truncated correction": (losses.named("ppo", correction={"clip": [None, 2]}), 1.0, {"old": 1, "sampler": 2}),
    "kl input": (losses.named("reinforce", kl_coef=1, kl_input_clamp=5), 0.0, {"ref": -1}),
    "kl output": (losses.named("reinforce", kl_coef=1, kl_output_clamp=10), 0.0, {"ref": -1}),
    "kl only reported": (losses.named("reinforce", kl_coef=0), 0.0, {"ref": -1}),
    "distill": (losses.named("distill_sampled", loss_clamp=10), 0.0, {"teacher": -1}),
} | {
    f"kl by {weight}": (
        losses.named("reinforce", kl_coef=1, kl_weight=weight, kl_output_clamp=10),
        0.0,
        {"old": 1, "sampler": 1, "ref": -1},
    )
    for weight in ("ratio", "seq_ratio", "sampler_ratio", "score")
}


@pytest.mark.parametrize("clip", CLIPS)
@settings(max_examples=12)
@given(st.integers(0, 99), DTYPES, st.integers(0, 2), EXTREMES)
def test_a_token_that_is_clipped_flat(clip, seed, dtype, sequence, size):
    loss, advantage, signs = CLIPS[clip]
    assert_harmless(loss, seed, dtype, tokens_of_sequence(sequence), {"advantages": advantage}, signs, size)


def test_a_ratio_beyond_float32_is_logged_as_it_is():
    p = leaf(0.0, 0.0)
    tokens = one_sequence(p, torch.tensor([0.0, -100]), advantages=-torch.ones(2))
    metrics, gradient = settle(p, [losses.PolicyLoss(losses.PPO(), ratio_keep=(0.5, 2))(tokens)])
    assert (metrics["loss"], gradient) == (0.5, [0.5, 0])
    assert metrics["ratio_max"] == approx(math.exp(100))


@pytest.mark.parametrize("options", [{}, {"kl_coef": 1.0}])
def test_an_overflow_that_nothing_masks_is_not_hidden(options):
    p, extreme = leaf(0.0), torch.tensor([100.0])
    tokens = one_sequence(p, p if options else -extreme, ref_logprobs=extreme)
    metrics, _ = settle(p, [losses.named("importance_sampling", **options)(tokens)])
    assert not math.isfinite(metrics["grad_norm"])


def test_vespo_with_one_weight_of_zero_and_one_that_overflows():
    p = leaf(0.0, 0.0)
    tokens = one_sequence(p, p, sampler_logprobs=torch.tensor([50.0, -800]))
    _, gradient = settle(p, [losses.named("vespo", correction={"keep": [0.1, None]})(tokens)])
    assert gradient == [0, approx(-1e-16 * math.exp(3) / 2, rel=1e-5, abs=0)]  # W is at its floor, 1e-8


def test_a_value_of_weight_zero_reaches_neither_term_nor_mean():
    p = leaf(1.0, 1.0)
    values = p + torch.tensor([0, math.inf])
    tokens = Tokens([2]).with_inputs(token_weights=torch.tensor([1.0, 0]))
    metrics, gradient = settle(p, [{"term": Term(values, tokens), "mean": Mean(values, torch.tensor([1, 0]))}])
    assert (metrics["loss"], metrics["mean"], gradient) == (0.5, 1, [0.5, 0])

"""The probe finds what a model lacks, and the model keeps all else."""

import warnings

import formulas
import pytest
import tiny
import torch
from stepping import assert_matches, plain_sft, step
from transformers import AutoConfig, AutoModelForCausalLM

from isograd import Example, LanguageModel, Notice, Sampler, Sampling, losses
from isograd.models import probe
from isograd.models.recurrence import MixerState

SFT = losses.named("sft")
PROMPTS = [[5, 6, 7, 8], [30], [5, 6, 7, 8], [5, 6, 7, 8], [30]]


def load(stock, **options):
    """The model, and the notices of it and of a sampler."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", Notice)
        model = LanguageModel(stock, **options)
        Sampler(model)
    return model, [str(notice.message) for notice in caught if notice.category is Notice]


def assert_trains_and_samples_as_stock(model, stock):
    assert_matches(step(model, [tiny.ragged()], SFT), plain_sft(stock, tiny.ragged()), 1e-5)
    settings = [Sampling(tokens, stop_tokens=()) for tokens in (2, 6, 7, 4, 1)]
    with warnings.catch_warnings(action="ignore", category=Notice):
        samples = Sampler(model).sample(PROMPTS, range(len(PROMPTS)), settings)
    for prompt, sample in zip(PROMPTS, samples, strict=True):
        right = formulas.logprobs(stock, Example.from_completion(prompt, sample.tokens))
        assert sample.logprobs == pytest.approx(right.tolist(), abs=2e-5)


@pytest.mark.parametrize("family", ["qwen3_5_text", "mamba2"])
def test_a_state_that_is_handed_over_without_its_gradient_fails(family, monkeypatch):
    keep = MixerState.update_recurrent_state
    monkeypatch.setattr(MixerState, "update_recurrent_state", lambda self, x, *args: keep(self, x.detach(), *args))
    stock = tiny.model(family)
    model, (notice,) = load(stock)
    assert "lacks state handover" in notice and "its gradients differ" in notice
    assert_trains_and_samples_as_stock(model, stock)


def test_a_leak_in_the_backward_pass_alone_fails():
    stock = tiny.model()
    stock.model.layers[1].mlp.register_forward_hook(lambda _, __, x: x + (x.cumsum(1) - x.cumsum(1).detach()))
    model, (notice,) = load(stock)
    assert "lacks packing" in notice and "its gradients differ" in notice
    assert_trains_and_samples_as_stock(model, stock)


def test_the_probe_takes_two_passes_and_no_gradient_of_a_weight():
    stock, passes, graphs_left = tiny.model("qwen3_5_text", torch.bfloat16), [], []
    stock.model.layers[0].register_forward_pre_hook(lambda *_: passes.append(1))
    for layer in stock.model.layers:  # a graph would keep the layer's upcast weights alive
        layer.register_forward_hook(lambda _, __, output: graphs_left.append(output.requires_grad))
    for weight in stock.parameters():
        weight.register_hook(lambda _: pytest.fail("a weight's gradient was computed"))
    assert LanguageModel(stock).abilities.fast_path
    assert len(passes) == 2 and not any(graphs_left)
    assert not any("forward" in vars(module) for module in stock.modules())


def test_a_frozen_model_is_probed_in_inference_mode_too():
    stock = tiny.model("lfm2").requires_grad_(False)
    with torch.inference_mode():
        assert LanguageModel(stock).abilities.fast_path


def test_without_packing_the_head_stays_fused_and_a_prompts_samples_share_a_batch():
    stock, shapes = tiny.model("bloom"), []
    model, (notice,) = load(stock)
    assert "lacks packing and prefix sharing, so it will run one sequence at a time" in notice
    assert model(tiny.ragged()[:1]).head.weights[0] is stock.lm_head.weight
    assert_trains_and_samples_as_stock(model, stock)

    stock.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape))
    Sampler(model).sample(PROMPTS, range(len(PROMPTS)), Sampling(2, stop_tokens=()))
    assert shapes == [(1, 4), (1, 1), (3, 1), (2, 1)]


def with_unknown_soft_cap(stock):
    stock.lm_head.register_forward_hook(lambda _, __, logits: 3 * (logits / 3).tanh())
    return stock


def test_without_the_fused_head_sequences_still_pack_and_sample_in_batches():
    stock = with_unknown_soft_cap(tiny.model())
    model, (notice,) = load(stock)
    assert "lacks the fused head" in notice and "more memory" in notice
    assert model.abilities.packed_sampling and not model.abilities.fast_path
    assert_trains_and_samples_as_stock(model, stock)
    tokens, computed = model.row_counts
    assert computed < tokens


def test_with_neither_the_models_own_forward_runs():
    stock = with_unknown_soft_cap(tiny.model("bloom"))
    model, notices = load(stock, value_head=tiny.value_head(stock))
    assert len(notices) == 2 and set(model.abilities.lacks) == {"packing", "fused_head"}
    assert model(tiny.ragged()[:1]).values.shape == (1,)
    assert_trains_and_samples_as_stock(load(stock)[0], stock)


def test_a_model_that_does_not_count_positions_from_its_cache_is_told_them(monkeypatch):
    monkeypatch.setattr(probe, "_check_config", lambda _: "the test says so")
    stock = tiny.model("bamba")
    model, _ = load(stock)
    assert set(model.abilities.lacks) == {"packing"}
    assert_trains_and_samples_as_stock(model, stock)


@pytest.mark.filterwarnings("ignore:.*lacks batched sampling")
def test_a_cache_that_gives_other_logits_is_not_used():
    stock = tiny.model("bloom")
    stock.transformer.ln_f.register_forward_hook(lambda _, __, x: x + 0.1 * (x.shape[1] == 1))
    model, (_, notice) = load(stock)
    assert "lacks batched sampling" in notice
    (sample,) = Sampler(model).sample([[5, 6]], [0], Sampling(5, stop_tokens=()))
    right = formulas.logprobs(stock, Example.from_completion([5, 6], sample.tokens))
    assert sample.logprobs == pytest.approx(right.tolist(), abs=2e-5)


@pytest.mark.filterwarnings("ignore::isograd.Notice")
def test_a_length_limit_of_minus_one_is_no_limit():
    config = AutoConfig.for_model("xlnet", vocab_size=96, d_model=16, n_layer=1, n_head=2, d_inner=16)
    model = LanguageModel(AutoModelForCausalLM.from_config(config))
    model.check(Example.from_completion([5, 6], [7]))
    assert len(Sampler(model).sample([[5, 6]], [0], Sampling(3, stop_tokens=()))[0].tokens) == 3

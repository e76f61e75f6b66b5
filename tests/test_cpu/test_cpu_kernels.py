"""The CPU's own kernels, against float64 and stock transformers."""

import platform
from unittest.mock import Mock, patch

import formulas
import pytest
import tiny
import torch
from hypothesis import given, settings, strategies as st
from stepping import assert_matches, plain_sft, step

from isograd import Engine, Example, LanguageModel, Notice, Sampler, Sampling, losses
from isograd.cpu import kernels, matmul

pytestmark = pytest.mark.filterwarnings("error::isograd.Notice")

SFT = losses.named("sft")
PROMPTS = [list(range(3, 60))] * 2 + [[5], list(range(20, 37))]


@pytest.fixture
def every_model_is_large(monkeypatch):
    monkeypatch.setattr(matmul, "_FEWEST_WEIGHTS", 0)


def calls_of(monkeypatch, name):
    calls, call = [], kernels._call
    monkeypatch.setattr(kernels, "_call", lambda *args: calls.append(args[0] == name) or call(*args))
    return calls


def assert_samples_right(stock, model):
    for prompt, sample in zip(PROMPTS, Sampler(model).sample(PROMPTS, range(4), Sampling(15)), strict=True):
        right = formulas.logprobs(stock, Example.from_completion(prompt, sample.tokens))
        assert sample.logprobs == pytest.approx(right.tolist(), abs=2e-5)


@settings(max_examples=60)
@given(st.integers(1, 70), st.integers(1, 50), st.integers(kernels.FEWEST_OUTPUTS, 45), st.booleans())
def test_every_candidate_multiplies(rows, inputs, outputs, is_strided):
    generator = torch.Generator().manual_seed(0)
    x, weight = torch.randn(rows, inputs, generator=generator), torch.randn(outputs, inputs, generator=generator)
    if is_strided:
        x, weight = x.T.contiguous().T, weight.T.contiguous().T
    candidates = list(matmul.candidates(few_rows=True))
    assert kernels.few_rows_matmul in candidates
    assert not any(kernel(x[:1], weight)._is_view() for kernel in candidates), "LoRA could not add to it"
    for kernel in candidates:
        assert formulas.distance(kernel(x, weight).double(), x.double() @ weight.double().T) < 1e-6
    assert torch.equal(kernels.few_rows_matmul(x[-1:], weight), kernels.few_rows_matmul(x, weight)[-1:])


@pytest.mark.usefixtures("every_model_is_large")
@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("kernel", [matmul._by_torch, matmul._by_onednn, kernels.few_rows_matmul])
def test_whichever_kernel_wins_the_gradient_is_the_stock_models(kernel, lora, monkeypatch):
    used = []

    def kernel_for(x, weight):
        used.append(len(weight) >= kernels.FEWEST_OUTPUTS)
        return kernel if used[-1] else matmul._by_torch

    monkeypatch.setattr(matmul, "_kernel_for", kernel_for)
    monkeypatch.setattr(matmul, "_BLOCK_ROWS", 40)
    stock = tiny.model("phi")  # all its layers have a bias
    stock = tiny.with_lora(stock, ["q_proj", "fc1", "lm_head"]) if lora else stock
    model = LanguageModel(stock, activation_checkpointing=lora)
    assert_matches(step(model, [tiny.ragged()], SFT), plain_sft(stock, tiny.ragged()), 1e-5)
    assert any(used)


@pytest.mark.usefixtures("every_model_is_large")
@pytest.mark.parametrize("family", ["qwen3", "gemma2", "gpt_oss", "llama4_text", "qwen3_5_text"])
def test_the_attention_kernel_with_windows_caps_sinks_and_chunks(family, monkeypatch):
    stock, calls = tiny.model(family, head_dim=16), calls_of(monkeypatch, "decode_attention")
    assert_samples_right(stock, LanguageModel(stock))
    assert any(calls)


def test_the_attention_kernel_on_extreme_scores_and_nan():
    generator = torch.Generator().manual_seed(0)
    query, layer = 30 * torch.randn(3, 4, 16, generator=generator), torch.randn(2, 50, 32, generator=generator)
    layer[:, 49] = torch.nan
    slots, starts, stops = torch.tensor([*range(41), 7, 3, 49]), torch.tensor([0, 41, 42]), torch.tensor([41, 42, 44])
    output, logsumexp = kernels.decode_attention(query, layer, slots, starts, stops, 0.5, 0.0)
    for row in range(2):
        keys, values = layer[:, slots[starts[row] : stops[row]]].repeat_interleave(2, 0).double().split([16, 16], -1)
        scores = query[row, :, None].double() @ keys.mT * 0.5
        assert formulas.distance(output[row].double(), (scores.softmax(-1) @ values)[:, 0]) < 1e-5
        assert formulas.distance(logsumexp[row].double(), scores.logsumexp(-1)[:, 0]) < 1e-6
    assert output[2].isnan().all()


@pytest.fixture(scope="module", params=["", "-mno-avx512f"])
def library(request):
    """The kernels as this CPU builds them, and with the narrower vectors of most others."""
    if request.param and platform.machine() != "x86_64":
        pytest.skip("this CPU has only the narrower vectors")
    with patch.object(kernels, "_FLAGS", f"{kernels._FLAGS} {request.param}"):
        return kernels.c_library.__wrapped__()


@settings(max_examples=60)
@given(
    st.integers(1, 9),
    st.sampled_from([16, 48, 128]),
    st.sampled_from([16, 64, 80]),
    st.lists(st.integers(1, 70), min_size=1, max_size=4),
    st.sampled_from([0.0, 5.0]),
)
def test_the_attention_kernel_with_any_remainder_of_its_tiles(library, queries, key_width, value_width, lengths, cap):
    generator = torch.Generator().manual_seed(0)
    query = torch.randn(len(lengths), 2 * queries, key_width, generator=generator)
    layer = torch.randn(2, 300, key_width + value_width, generator=generator)
    slots, stops = torch.randperm(300, generator=generator)[: sum(lengths)], torch.tensor(lengths).cumsum(0)
    starts = stops - torch.tensor(lengths)
    with patch.object(kernels, "c_library", lambda: library):
        output, logsumexp = kernels.decode_attention(query, layer, slots, starts, stops, 0.3, cap)
    for row, own in enumerate(slots.split(lengths)):
        keys, values = layer[:, own].repeat_interleave(queries, 0).double().split([key_width, value_width], -1)
        scores = query[row, :, None].double() @ keys.mT * 0.3
        scores = cap * torch.tanh(scores / cap) if cap else scores
        assert formulas.distance(output[row].double(), (scores.softmax(-1) @ values)[:, 0]) < 1e-5
        assert logsumexp[row].tolist() == pytest.approx(scores.logsumexp(-1)[:, 0].tolist(), abs=1e-5)


@pytest.mark.usefixtures("every_model_is_large")
@pytest.mark.parametrize("how", ["switch", "bitwise"])
def test_the_switch_and_bitwise_use_none_of_it(how, monkeypatch):
    monkeypatch.setattr(matmul, "_kernel_for", None)
    monkeypatch.setattr(kernels, "_call", None)
    if how == "switch":
        monkeypatch.setenv("ISOGRAD_PLAIN_TORCH", "1")
    stock = tiny.model("qwen3")
    model = LanguageModel(stock)
    assert_matches(step(model, [tiny.ragged()], SFT, bitwise=how == "bitwise"), plain_sft(stock, tiny.ragged()), 1e-5)
    assert_samples_right(stock, model)


@pytest.mark.usefixtures("every_model_is_large")
def test_without_a_compiler_there_is_a_notice_and_the_same_samples(monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    caches, stock = (kernels.c_library, matmul._fastest), tiny.model("qwen3")
    try:
        for cache in caches:
            cache.cache_clear()
        with pytest.warns(Notice, match="no-such-compiler is no C compiler"):
            assert_samples_right(stock, LanguageModel(stock))
    finally:
        for cache in caches:
            cache.cache_clear()


@pytest.mark.parametrize(("free_bytes", "is_lean"), [(2**36, False), (2**27, True)])
def test_activations_are_lean_only_where_memory_is_short(free_bytes, is_lean, monkeypatch):
    monkeypatch.setattr("isograd.engine.memory.budget.free_bytes", lambda *_: free_bytes)
    model = LanguageModel(tiny.model())
    Engine(model, torch.optim.SGD(model.parameters())).forward_backward(tiny.ragged(), SFT)
    assert model.saves_memory == is_lean


def test_under_the_callers_autocast_and_after_it():
    stock = tiny.model("qwen3")
    model = LanguageModel(stock)
    del model._large_linear_layers[1:]  # as where keys and values are narrower than queries
    work = [[5, 6, 7, 8]], [0], Sampling(4, 0, stop_tokens=())
    sampler = Sampler(model)
    with torch.autocast("cpu", torch.bfloat16):
        (rounded,) = sampler.sample(*work)
    (exact,) = Sampler(model).sample(*work)
    assert rounded.logprobs[0] == pytest.approx(exact.logprobs[0], abs=0.1)
    assert sampler.sample(*work) == [exact]


@pytest.mark.parametrize("checkpointing", [False, True])
def test_an_adapter_that_is_added_within_the_matmul_gives_the_gradient_of_peft(checkpointing, monkeypatch):
    def adapted():
        stock = tiny.model(hidden_size=256, intermediate_size=256, mlp_bias=True, initializer_range=0.05)
        return tiny.with_lora(stock, ["q_proj", "up_proj", "down_proj"])

    monkeypatch.setattr(matmul, "_adapted_forward", Mock(wraps=matmul._adapted_forward))
    model = LanguageModel(adapted(), activation_checkpointing=checkpointing)
    seen = step(model, [tiny.ragged()], losses.named("sft"), micro_batch_tokens=30)
    assert_matches(seen, plain_sft(adapted(), tiny.ragged()), 1e-5)
    assert matmul._adapted_forward.called
    with model.without_adapter():
        ours = Engine(model).forward(tiny.ragged()[:1])[0]["logprobs"]
    assert ours.tolist() == pytest.approx(formulas.logprobs(adapted().unload(), tiny.ragged()[0]).tolist(), abs=1e-5)

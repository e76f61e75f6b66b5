"""Long attention runs in tiles: it gives stock transformers' gradient, in memory that grows with the rows alone."""

from dataclasses import replace

import formulas
import numpy as np
import pytest
import tiny
import torch
from forking import on_ranks
from simulated_cuda import simulate
from stepping import assert_matches, plain_sft, step

from isograd import Example, LanguageModel, losses
from isograd.core.ranks import Ranks
from isograd.models.attention import tree
from isograd.models.attention.tree import AttentionParams, TreeAttention
from isograd.sequences.layout import Layout

SFT = losses.named("sft")
KINDS = {
    "prefix": AttentionParams(0.4, None, None),
    "window": AttentionParams(0.4, 100, None),
    "chunks": AttentionParams(0.4, 100, None, chunked=True),
    "soft cap": AttentionParams(0.4, None, 2.0),
    "sinks": AttentionParams(0.4, None, None, sinks=torch.zeros(2, 1, 1)),
}


def use_small_tiles(monkeypatch, block_rows=6, untiled_keys=8, tile_rows=5):
    monkeypatch.setattr(tree, "_BLOCK_ROWS", block_rows)
    monkeypatch.setattr(tree, "_UNTILED_KEYS", untiled_keys)
    monkeypatch.setattr(tree, "_MOST_TILE_ROWS", tile_rows)


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "gpt_oss"])
def test_tiles_of_any_size_match_one_sequence_at_a_time(monkeypatch, family):
    stock, examples = tiny.model(family, torch.float64), tiny.ragged()
    right, model = plain_sft(stock, examples), LanguageModel(stock)
    for sizes, checkpointing in [((6, 8, 5), False), ((1, 0, 3), True), ((100, 0, 7), False), ((16, 20, 1), False)]:
        use_small_tiles(monkeypatch, *sizes)
        assert_matches(step(model, [examples], SFT, activation_checkpointing=checkpointing), right)


def test_only_the_values_need_a_gradient(monkeypatch):
    use_small_tiles(monkeypatch)
    adapted, examples = tiny.with_lora(tiny.model("gpt_oss", torch.float64), ["v_proj"]), tiny.ragged()
    assert_matches(step(LanguageModel(adapted), [examples], SFT), plain_sft(adapted, examples))


@pytest.mark.slow
def test_context_parallel_ranks_tile_their_own_heads(monkeypatch):
    use_small_tiles(monkeypatch)
    stock, examples = tiny.model("gpt_oss", torch.float64), tiny.ragged()
    right = plain_sft(stock, examples)
    for seen in on_ranks(2, lambda _: step(LanguageModel(stock, ranks=Ranks.world(2)), [examples], SFT)):
        assert_matches(seen, right)


@pytest.mark.parametrize("family", ["mistral", "gemma2"])
def test_bfloat16(monkeypatch, family):
    use_small_tiles(monkeypatch)
    stock, examples = tiny.model(family), tiny.ragged()
    right = plain_sft(stock, examples)[1]
    assert formulas.distance(step(LanguageModel(stock, dtype=torch.bfloat16), [examples], SFT)[1], right) < 5e-2


@pytest.mark.slow
def test_at_the_real_sizes_of_tiles():
    stock = tiny.model("gemma2", torch.float64, sliding_window=300, max_position_embeddings=2048)
    random = np.random.default_rng(0)
    prompt = random.integers(3, tiny.VOCABULARY, 1030)
    examples = [Example.from_completion(prompt, random.integers(3, tiny.VOCABULARY, n)) for n in (2, 270)]
    assert_matches(step(LanguageModel(stock), [examples], SFT, micro_batch_tokens=5000), plain_sft(stock, examples))


@pytest.mark.parametrize("params", KINDS.values(), ids=KINDS)
@pytest.mark.parametrize("value_width", [4, 3])
def test_random_trees_match_the_formula(monkeypatch, params, value_width):
    random, generator = np.random.default_rng(0), torch.Generator().manual_seed(0)
    params = replace(params, window=params.window and 4)
    for _ in range(8):
        use_small_tiles(monkeypatch, *random.integers(1, 12, 3).tolist())
        layout = Layout.of([random.choice(2, n, p=[0.9, 0.1]) for n in random.integers(1, 25, 6)])
        shapes = [(1, heads, len(layout.ends), width) for heads, width in ((2, 4), (1, 4), (1, value_width))]
        inputs = [torch.randn(shape, generator=generator, dtype=torch.float64).requires_grad_() for shape in shapes]
        output = TreeAttention(layout, torch.device("cpu"))(*inputs, params)[0]
        seen = torch.cat([output[rows] for rows in layout.rows])
        right = torch.cat([one_sequence(*(x[0][:, rows] for x in inputs), params) for rows in layout.rows])
        torch.testing.assert_close(seen, right)
        torch.testing.assert_close(*(torch.autograd.grad(x.sin().sum(), inputs) for x in (seen, right)))


def one_sequence(query, key, value, params):
    scores = query @ key.mT * params.scale
    if params.soft_cap:
        scores = params.soft_cap * (scores / params.soft_cap).tanh()
    i, j = torch.arange(query.shape[1])[:, None], torch.arange(query.shape[1])
    visible = j <= i
    if params.window:
        visible &= (i // params.window == j // params.window) if params.chunked else (i - j < params.window)
    weights = scores.exp() * visible
    total = weights.sum(-1, keepdim=True) + (0 if params.sinks is None else params.sinks.exp())
    return (weights / total @ value).transpose(0, 1)


@pytest.mark.slow
def test_on_cuda_twice_the_rows_take_twice_the_memory():
    def peak(gpu, params, length):
        prompt = np.zeros(length, np.int64)
        layout = Layout.of([np.append(prompt, np.full(size, size)) for size in (3, 100, length)])
        gpu.memory.reset_peak()
        inputs = [torch.zeros(1, 2, len(layout.ends), 8, device="cuda", requires_grad=True) for _ in range(3)]
        TreeAttention(layout, torch.device("cuda"))(*inputs, params).sum().backward()
        return gpu.memory.peak

    def work(gpu):
        ratios = {}
        for name, params in KINDS.items():
            params = replace(params, sinks=None if params.sinks is None else params.sinks.cuda())
            ratios[name] = peak(gpu, params, 2200) / peak(gpu, params, 1100)
        return ratios

    [ratios] = simulate(work, hollow=True)
    assert max(ratios.values()) < 2.2, ratios

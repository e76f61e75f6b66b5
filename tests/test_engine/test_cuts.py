"""The promise: any cut gives the gradient, loss and metrics of stock transformers on one sequence at a time."""

from functools import cache
from itertools import pairwise

import formulas
import numpy as np
import pytest
import tiny
import torch
from hypothesis import given, settings, strategies as st
from objectives import AGGREGATIONS
from stepping import BOUNDS, assert_matches, clipped_with_kl, plain_sft, step, with_rollout

from isograd import Aggregation, Example, LanguageModel, Notice, losses
from isograd.sequences.layout import Layout
from isograd.sequences.packing import assign_micro_batches

CUTS = st.fixed_dictionaries(
    {
        "micro_batch_tokens": st.sampled_from([1, 12, 30, 64, 1000]),
        "head_chunk_tokens": st.sampled_from([5, 16, 1000]),
        "share_prefixes": st.booleans(),
    }
)
SFT = losses.PolicyLoss(losses.SFT())


@cache
def case(family, dtype):
    stock = tiny.model(family, dtype)
    examples = with_rollout(stock, tiny.ragged(), 0.7)
    examples = [e.with_inputs(token_weights=1 + torch.arange(len(e.targets)) % 3) for e in examples]
    return stock, LanguageModel(stock), examples


@pytest.mark.parametrize("aggregation", AGGREGATIONS, ids=lambda a: "-".join(map(str, a.values())))
@pytest.mark.parametrize("dtype", [torch.float64, pytest.param(torch.float32, marks=pytest.mark.slow)], ids=str)
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_any_cut_matches_one_sequence_at_a_time(family, dtype, aggregation):
    stock, model, examples = case(family, dtype)
    assert model.abilities.fast_path
    right = clipped_with_kl(stock, examples, aggregation)
    loss = losses.PolicyLoss(losses.PPO(), Aggregation(**aggregation), kl_coef=0.3)
    several_calls = aggregation["mode"] != "group_mean_token_mean"

    @settings(max_examples=4)
    @given(CUTS, st.permutations(examples), st.lists(st.integers(0, len(examples)), max_size=3 * several_calls))
    def check(how, order, edges):
        edges = [0, *sorted(edges), len(order)]
        calls = [order[start:stop] for start, stop in pairwise(edges)]
        assert_matches(step(model, calls, loss, 0.7, **how), right, BOUNDS[dtype])

    check()


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_rows_that_span_several_attention_blocks(family):
    stock, random = tiny.model(family, torch.float64), np.random.default_rng(0)
    prompts = [random.integers(3, 96, size) for size in (150, 20, 200)]
    examples = [
        Example.from_completion(prompts[i % 3], random.integers(3, 96, n))
        for i, n in enumerate([140, 3, 1, 70, 90, 2, 60])
    ]
    for share in (True, False):
        seen = step(LanguageModel(stock), [examples], SFT, micro_batch_tokens=5000, share_prefixes=share)
        assert_matches(seen, plain_sft(stock, examples))


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_activation_checkpointing(family):
    stock, examples = tiny.model(family, torch.float64), tiny.ragged()
    right, calls = plain_sft(stock, examples), []
    model = LanguageModel(stock, activation_checkpointing=True)
    next(model.layers[0].children()).register_forward_pre_hook(lambda *_: calls.append(1))
    assert_matches(step(model, [examples], SFT), right)
    assert len(calls) == 2


@pytest.mark.parametrize("family", ["granite", "cohere", "phi", "mistral"])
def test_scales_biases_and_windows_keep_the_fast_path(family):
    stock, examples = tiny.model(family, torch.float64), tiny.ragged()
    model = LanguageModel(stock)
    assert model.abilities.fast_path
    assert_matches(step(model, [examples], SFT, micro_batch_tokens=40), plain_sft(stock, examples))


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize("targets", [["q_proj", "down_proj"], ["lm_head"], ["v_proj", "lm_head"]])
@pytest.mark.parametrize("family", ["llama", "gemma2", "granite"])
def test_lora(family, targets):
    adapted, examples = tiny.with_lora(tiny.model(family, torch.float64), targets), tiny.ragged()
    model = LanguageModel(adapted)
    assert model.abilities.fast_path
    assert_matches(
        step(model, [examples], SFT, micro_batch_tokens=30, head_chunk_tokens=7), plain_sft(adapted, examples)
    )


@pytest.mark.parametrize(("family", "changes"), [("bloom", {}), ("llama", {"sliding_window": 12})])
def test_a_model_that_cannot_pack_gets_a_slower_path_that_is_right(family, changes):
    stock, examples = tiny.model(family, **changes), tiny.ragged()
    with pytest.warns(Notice, match="one sequence at a time"):
        model = LanguageModel(stock)
    assert_matches(step(model, [examples], SFT), plain_sft(stock, examples), 1e-5)


def test_a_model_in_train_mode_still_has_no_dropout():
    stock, examples = tiny.model("gpt2", torch.float64, resid_pdrop=0.5), tiny.ragged()
    right, model = plain_sft(stock, examples), LanguageModel(stock)
    model.train()
    assert_matches(step(model, [examples], SFT), right)


@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]
)
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_bfloat16_autocast_keeps_float32_gradients(family, device):
    stock, examples = tiny.model(family).to(device), tiny.ragged()
    right, model = plain_sft(stock, examples), LanguageModel(stock, dtype=torch.bfloat16)
    whole, pieces = (step(model, [examples], SFT, micro_batch_tokens=budget)[1] for budget in (1000, 1))
    assert {parameter.dtype for parameter in stock.parameters()} == {torch.float32}
    assert 1e-4 < formulas.distance(whole, right[1]) < 5e-2
    assert formulas.distance(pieces, whole) < 2e-2


@pytest.mark.slow
def test_the_real_model():
    from transformers import AutoModelForCausalLM

    stock = AutoModelForCausalLM.from_pretrained(tiny.SMOL, dtype=torch.float32)
    examples = [tiny.ragged()[index] for index in (0, 1, 2)]
    model = LanguageModel(stock)
    assert model.abilities.fast_path
    assert_matches(step(model, [examples], SFT), plain_sft(stock, examples), 1e-5)


@given(st.lists(st.lists(st.integers(0, 2), max_size=9), min_size=1, max_size=12), st.integers(1, 20))
def test_a_layout_holds_each_distinct_prefix_once_and_micro_batches_keep_their_budget(lists, budget):
    sequences = [np.array(ids, np.int64) for ids in lists]
    layout = Layout.of(sequences)
    assert len(layout.input_ids) == len({tuple(ids[: n + 1]) for ids in lists for n in range(len(ids))})
    for ids, rows in zip(lists, layout.rows, strict=True):
        assert layout.input_ids[rows].tolist() == ids
        for position, row in enumerate(rows):
            assert [j for j in range(row + 1) if row < layout.ends[j]] == rows[: position + 1].tolist()
    pieces = assign_micro_batches([[ids] for ids in sequences], budget, True)[0]
    assert sorted(index for piece in pieces for index in piece) == list(range(len(lists)))
    for piece in pieces:
        assert len(piece) == 1 or len(Layout.of([sequences[index] for index in piece]).input_ids) <= budget

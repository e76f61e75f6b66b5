"""The built-in sampler, against stock transformers and known distributions."""

import copy
import pickle
from collections import Counter

import formulas
import numpy as np
import pytest
import tiny
import torch

from isograd import Example, InputError, LanguageModel, Sampler, Sampling
from isograd.sampling.draw import draw

PROMPTS = [[5, 6, 7, 8, 9, 10, 11]] * 3 + [[5, 6, 7, 20], [30], [5, 6, 7, 8, 9, 10, 11], [30]]
SEEDS = list(range(len(PROMPTS)))
STOPS = tuple(range(3, 9))


@pytest.mark.filterwarnings("ignore:.*one sequence at a time")
@pytest.mark.parametrize("family", [*tiny.FAMILIES, "granite", "phi", "mistral", "bloom"])
def test_logprobs_are_the_stock_models_on_the_sampled_ids(family):
    stock = tiny.model(family)
    samples = Sampler(LanguageModel(stock)).sample(PROMPTS, SEEDS, Sampling(20, 0.8, stop_tokens=STOPS))
    assert len({len(sample.tokens) for sample in samples}) > 2
    for prompt, sample in zip(PROMPTS, samples, strict=True):
        right = formulas.logprobs(stock, Example.from_completion(prompt, sample.tokens), 0.8)
        assert sample.logprobs == pytest.approx(right.tolist(), abs=2e-5)
        assert sample.stopped == (sample.tokens[-1] in STOPS)
        assert sample.stopped or len(sample.tokens) == 20
        assert not set(sample.tokens[:-1]) & set(STOPS)


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
def test_greedy_sampling_through_an_adapter_matches_generate():
    adapted = tiny.with_lora(tiny.model(), ["q_proj", "lm_head"])
    for prompt, sample in zip(
        PROMPTS, Sampler(LanguageModel(adapted)).sample(PROMPTS, SEEDS, Sampling(10, 0)), strict=True
    ):
        right = adapted.generate(torch.tensor([prompt]), max_new_tokens=10, do_sample=False, pad_token_id=0)
        assert sample.tokens == right[0, len(prompt) :].tolist()


def test_a_sample_depends_on_its_seed_and_not_on_its_batch():
    model, settings = LanguageModel(tiny.model(dtype=torch.float64)), Sampling(15, top_p=0.9, stop_tokens=STOPS)
    together = [sample.tokens for sample in Sampler(model).sample(PROMPTS, SEEDS, settings)]
    alone = [sample.tokens for sample in Sampler(model, max_rows=1).sample(PROMPTS[::-1], SEEDS[::-1], settings)]
    assert together == alone[::-1]
    assert together[0] != together[1]


def test_a_prompt_is_computed_once_and_finished_rows_leave():
    model, rows = LanguageModel(tiny.model()), []
    model.stock.model.layers[0].register_forward_pre_hook(lambda _, inputs: rows.append(inputs[0].shape[1]))
    samples = Sampler(model).sample(PROMPTS, SEEDS, Sampling(20, stop_tokens=STOPS))
    _, prefill, *steps = rows  # the first pass finds the cache's shape
    assert prefill == 6  # a prompt's last token goes into the first step
    assert sum(steps) == sum(len(sample.tokens) for sample in samples)


@pytest.mark.parametrize(
    ("settings", "right"),
    [
        ({}, [0.1, 0.4, 0.2, 0.3]),
        ({"temperature": 0.5}, [1 / 30, 16 / 30, 4 / 30, 9 / 30]),
        ({"top_k": 2}, [0, 4 / 7, 0, 3 / 7]),
        ({"top_p": 0.75}, [0, 4 / 9, 2 / 9, 3 / 9]),
        ({"top_k": 3, "top_p": 0.75}, [0, 4 / 7, 0, 3 / 7]),
    ],
)
def test_the_distribution_drawn_from(settings, right):
    uniforms = torch.arange(2000, dtype=torch.float64) / 2000
    tokens, logprobs, *_ = draw(
        torch.tensor([0.1, 0.4, 0.2, 0.3]).log().expand(2000, 4), uniforms, Sampling(**settings)
    )
    counts = Counter(tokens.tolist())
    assert [counts[token] / 2000 for token in range(4)] == pytest.approx(right, abs=1e-3)
    assert logprobs.exp().tolist() == pytest.approx(np.array(right)[tokens], abs=1e-6)


def test_a_stop_string_that_spans_tokens():
    tokenizer = tiny.tokenizer()
    sampler = Sampler(LanguageModel(tiny.model()), tokenizer)
    (free,) = sampler.sample([[5]], [1], Sampling(20, stop_tokens=()))
    string = tokenizer.decode(free.tokens[6:9])
    (stopped,) = sampler.sample([[5]], [1], Sampling(20, stop_tokens=(), stop_strings=(string,)))
    assert (stopped.tokens, stopped.stopped, free.stopped) == (free.tokens[:9], True, False)


def test_the_models_length_limit_ends_a_reply():
    sampler = Sampler(LanguageModel(tiny.model("gpt2", max_position_embeddings=12)))
    assert len(sampler.sample([[5] * 8], [0], Sampling(50, stop_tokens=()))[0].tokens) == 4
    with pytest.raises(InputError, match="leaves no room"):
        sampler.sample([[5] * 12], [0], Sampling())


def test_int8_is_close_follows_the_trainer_and_leaves_it_untouched():
    stock = tiny.model()
    sampler = Sampler(LanguageModel(stock), int8=True)
    for seed in (0, 1):
        stock.load_state_dict(tiny.model(seed=seed).state_dict())
        (sample,) = sampler.sample([[5, 6]], [0], Sampling(30, stop_tokens=()))
        right = formulas.logprobs(stock, Example.from_completion([5, 6], sample.tokens)).detach()
        assert 1e-4 < (torch.tensor(sample.logprobs) - right).abs().mean() < 3e-2
        assert torch.equal(formulas.flat_weights(stock), formulas.flat_weights(tiny.model(seed=seed)))


def test_a_fractional_length_limit_ends_a_reply():
    (sample,) = Sampler(LanguageModel(tiny.model("gpt2"))).sample([[5]], [0], Sampling(2.5, stop_tokens=()))
    assert len(sample.tokens) == 3


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_copy_of_a_model_that_has_sampled_runs_on_its_own_weights(duplicate, is_compiled, monkeypatch):
    # Like torch.compile's result, a plain function that holds the layer, which no copy looks into.
    monkeypatch.setattr(torch, "compile", lambda forward, **_: lambda *args, **kwargs: forward(*args, **kwargs))
    work = [[5, 6, 7]], [0], Sampling(4, stop_tokens=())
    sampler = Sampler(LanguageModel(tiny.model(), compile=is_compiled))
    before = sampler.sample(*work)
    other = duplicate(sampler.model)
    with torch.no_grad():
        for parameter in sampler.model.parameters():
            parameter.zero_()
    assert Sampler(other).sample(*work) == before

"""Continuous batching and the cache, against stock transformers on one sequence at a time."""

import asyncio
import threading

import formulas
import numpy as np
import pytest
import tiny
import torch

from isograd import Engine, Example, InputError, LanguageModel, Notice, Sampler, Sampling, losses
from isograd.sampling.generator import LocalGenerator
from isograd.sampling.scheduler import Scheduler

pytestmark = pytest.mark.filterwarnings("ignore:.* lacks ")

LLAMA_TOKEN_BYTES = 2 * 2 * 2 * 4 * 4  # layers, key and value, heads, width, float32
# Windows and a soft cap, sinks, chunks, hybrids with and without handover, no attention, and a model that cannot pack.
KINDS = ["llama", "gemma2", "gpt_oss", "llama4_text", "qwen3_5_text", "minimax", "mamba2", "bloom"]


def requests(seed=0):
    """Very uneven prompts and lengths. Most go behind one system prompt, and some are the same."""
    random = np.random.default_rng(seed)
    system = random.integers(3, tiny.VOCABULARY, 140).tolist()
    shapes = [(140, 9), (140, 1), (70, 30), (0, 1), (140, 0), (0, 45), (35, 2)]
    prompts = [system[:shared] + random.integers(3, tiny.VOCABULARY, own).tolist() for shared, own in shapes]
    return list(zip([*prompts, prompts[0], prompts[0]], [7, 1, 12, 40, 3, 9, 2, 11, 5], strict=True))


def greedy(tokens):
    return Sampling(tokens, temperature=0, stop_tokens=())


def generated(stock, prompt, tokens):
    options = {"do_sample": False, "pad_token_id": 0, "eos_token_id": None}
    return stock.generate(torch.tensor([prompt]), max_new_tokens=tokens, **options)[0, len(prompt) :].tolist()


def assert_is_the_stock_models(stock, prompt, sample):
    right = formulas.logprobs(stock, Example.from_completion(prompt, sample.tokens))
    assert sample.logprobs == pytest.approx(right.tolist(), abs=5e-5)


def count_rows(model):
    """The tokens of each pass from now on, but for the one that finds the cache's shape."""
    rows = []

    def count(_, inputs):
        if inputs[0].any():
            rows.append(inputs[0].numel())

    model.stock.get_input_embeddings().register_forward_pre_hook(count)
    return rows


def arriving_at_random(scheduler, work, seed, version=0):
    """Each request is submitted up to three tokens after the one before, in a shuffled order."""
    random, futures = np.random.default_rng(seed), {}
    for index in random.permutation(len(work)):
        prompt, tokens = work[index]
        futures[index] = scheduler.submit(prompt, greedy(tokens), 0, version)
        for _ in range(random.integers(4)):
            scheduler.run(version, should_pause=lambda: True)
    scheduler.run(version)
    return [futures[index].result(0) for index in range(len(work))]


@pytest.mark.parametrize(
    "family", [x if x in ("llama", "qwen3_5_text", "bloom") else pytest.param(x, marks=pytest.mark.slow) for x in KINDS]
)
def test_greedy_samples_are_those_of_generate_in_any_order_and_under_eviction(family, monkeypatch):
    monkeypatch.setattr("isograd.sampling.scheduler.FAST_BUDGET", {"cpu": 50})  # prompts take several passes
    stock, work = tiny.model(family), requests()
    right = [generated(stock, *request) for request in work]
    model = LanguageModel(stock)
    for seed, options in enumerate([{}, {"max_rows": 3}, {"cache_bytes": 220 * LLAMA_TOKEN_BYTES}, {"cache_bytes": 1}]):
        samples = arriving_at_random(Scheduler(model, **options), work, seed)
        assert [sample.tokens for sample in samples] == right
        for (prompt, _), sample in zip(work, samples, strict=True):
            assert_is_the_stock_models(stock, prompt, sample)


@pytest.mark.slow
def test_a_full_cache_makes_requests_wait_or_start_again_and_never_grows():
    stock, bound = tiny.model(), 200 * LLAMA_TOKEN_BYTES
    model, prompts = LanguageModel(stock), [[first] * 5 for first in range(3, 11)]
    rows, held = count_rows(model), []
    scheduler = Scheduler(model, cache_bytes=bound)
    futures = [scheduler.submit(prompt, greedy(90), 0, 0) for prompt in prompts]
    scheduler.run(0, should_pause=lambda: held.append(scheduler.nbytes))
    assert bound / 2 < max(held) <= bound + LLAMA_TOKEN_BYTES  # and the scratch slot
    assert sum(rows) > 8 * (5 + 89), "nothing was recomputed"
    assert [future.result(0).tokens for future in futures] == [generated(stock, prompt, 90) for prompt in prompts]


def test_a_free_row_is_filled_at_once():
    model = LanguageModel(tiny.model())
    rows = count_rows(model)
    Sampler(model, max_rows=2).sample([[5], [6], [7], [8]], range(4), [greedy(n) for n in (9, 2, 3, 4)])
    assert rows == [2] * 9


def test_a_sequence_costs_its_own_tokens_and_a_shared_prefix_is_stored_once():
    model, system = LanguageModel(tiny.model()), [5] * 400
    prompts = [*([*system, last] for last in range(10, 30)), *([first] * 3 for first in range(30, 50))]
    rows = count_rows(model)
    # All fit at once, with the 16 tokens for each that admission asks for.
    Sampler(model, cache_bytes=(400 + 20 * 2 + 40 * 16) * LLAMA_TOKEN_BYTES).sample(prompts, range(40), greedy(4))
    assert rows == [400 + 20 * 2, 40, 40, 40, 40]


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_the_next_turn_computes_only_what_is_new(family):
    stock, prompt = tiny.model(family), list(range(3, 60))
    sampler = Sampler(LanguageModel(stock))
    (first,) = sampler.sample([prompt], [0], Sampling(10, stop_tokens=()))
    rows, prompt = count_rows(sampler.model), [*prompt, *first.tokens, 7, 8, 9]
    (second,) = sampler.sample([prompt], [0], Sampling(2, stop_tokens=()))
    assert rows == [3, 1, 1]  # the first reply's last token and two new ones, and then one step for each token
    assert_is_the_stock_models(stock, prompt, second)


def test_a_hybrid_keeps_its_state_where_prompts_fork():
    model, system = LanguageModel(tiny.model("qwen3_5_text")), list(range(3, 83))
    rows = count_rows(model)
    Sampler(model).sample([[*system, own, own, own] for own in range(3, 9)], range(6), greedy(1))
    assert rows == [2 * 80 + 6 * 2, 6]  # the second prompt finds the fork


def fused_adam(stock):
    optimizer = torch.optim.AdamW(stock.parameters(), lr=0.1, fused=True)
    stock(torch.tensor([[5, 6]])).logits.square().sum().backward()
    optimizer.step()


def flip_through_data(stock):
    stock.get_input_embeddings().weight.data[3:40].neg_()


@pytest.mark.parametrize("change", [fused_adam, flip_through_data, lambda m: m.base_model.disable_adapter_layers()])
def test_the_cache_never_serves_other_weights(change):
    stock, prompt = tiny.with_lora(tiny.model(), ["k_proj", "v_proj"]), list(range(3, 40))
    sampler = Sampler(LanguageModel(stock))
    (before,) = sampler.sample([prompt], [0], greedy(12))
    change(stock)
    (after,) = sampler.sample([prompt], [0], greedy(12))
    assert after.tokens == generated(stock, prompt, 12) != before.tokens
    assert_is_the_stock_models(stock, prompt, after)


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_two_versions_take_turns_and_lose_no_work(family):
    versions, prompt = [tiny.model(family, seed=seed) for seed in (0, 1)], list(range(3, 40))
    model = LanguageModel(tiny.model(family))
    scheduler, rows = Scheduler(model), count_rows(model)
    futures = [scheduler.submit(prompt, greedy(6), 0, version) for version in (0, 1)]
    while open_versions := scheduler.open_versions():
        model.stock.load_state_dict(versions[open_versions[-1]].state_dict())
        scheduler.run(open_versions[-1], should_pause=lambda: True)
    assert [future.result(0).tokens for future in futures] == [generated(stock, prompt, 6) for stock in versions]
    assert sum(rows) == 2 * (36 + 6)


def test_generators_on_another_thread_share_a_batch_and_a_cancelled_one_leaves_it():
    stock, submitted, samples = tiny.model(), threading.Semaphore(0), []
    model = LanguageModel(stock)
    scheduler, rows = Scheduler(model, on_submit=submitted.release), count_rows(model)
    generator = LocalGenerator(scheduler, "only")

    async def play():
        endless = asyncio.create_task(generator.generate([9], greedy(500), 0))
        samples.extend(await asyncio.gather(*(generator.generate([first], greedy(5), 0) for first in (5, 6))))
        endless.cancel()
        await asyncio.wait([endless])

    thread = threading.Thread(target=asyncio.run, args=[play()])
    thread.start()
    for _ in range(3):
        assert submitted.acquire(timeout=60)
    scheduler.run("only", should_pause=lambda: len(rows) == 5)
    thread.join()
    scheduler.run("only")
    assert rows == [3] * 5
    assert [sample.tokens for sample in samples] == [generated(stock, [first], 5) for first in (5, 6)]


def fail_once(model, error, at_call):
    calls = []

    def hook(*_):
        calls.append(None)
        if len(calls) == at_call:
            raise error

    model.layers[1].register_forward_pre_hook(hook)


@pytest.mark.parametrize("at_call", [2, 6])  # in the prefill, and in a step
def test_running_out_of_memory_changes_no_sample(at_call):
    model, (prompts, lengths) = LanguageModel(tiny.model(dtype=torch.float64)), zip(*requests(), strict=True)
    arguments = prompts, range(len(prompts)), [Sampling(tokens, stop_tokens=()) for tokens in lengths]
    right = [sample.tokens for sample in Sampler(model).sample(*arguments)]
    fail_once(model, torch.OutOfMemoryError(), at_call)
    with pytest.warns(Notice, match="out of memory while sampling"):
        assert [sample.tokens for sample in Sampler(model).sample(*arguments)] == right


@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
def test_a_pass_that_breaks_off_leaves_no_unwritten_keys_behind(error):
    stock, prompt = tiny.model(), list(range(3, 40))
    sampler = Sampler(LanguageModel(stock))
    fail_once(sampler.model, error(), at_call=2)
    with pytest.raises(error):
        sampler.sample([prompt], [0], greedy(4))
    assert_is_the_stock_models(stock, prompt, *sampler.sample([prompt], [0], greedy(4)))


def test_nan_in_one_request_fails_no_other():
    stock = tiny.model("qwen3")
    stock.get_input_embeddings().weight.data[9] = torch.nan
    scheduler = Scheduler(LanguageModel(stock))
    bad, good = (scheduler.submit(prompt, greedy(3), 0, 0) for prompt in ([9, 5], [5, 6]))
    scheduler.run(0)
    assert isinstance(bad.exception(0), InputError)
    assert good.result(0).tokens == generated(stock, [5, 6], 3)


def test_training_takes_the_caches_memory_only_if_that_is_short(monkeypatch):
    model = LanguageModel(tiny.model())
    scheduler, engine = Scheduler(model), Engine(model, torch.optim.SGD(model.parameters()))
    scheduler.submit([5, 6], greedy(2), 0, 0)
    scheduler.run(0)
    for free, is_kept in ((2**40, True), (2**10, False)):
        monkeypatch.setattr("isograd.sampling.scheduler.own_free_bytes", lambda _, free=free: free)
        engine.forward_backward([Example.from_completion([5], [6])], losses.named("sft"))
        assert bool(scheduler.nbytes) == is_kept

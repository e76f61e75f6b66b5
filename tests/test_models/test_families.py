"""Families whose layers need more than plain causal attention, against stock transformers one sequence at a time."""

import warnings

import formulas
import numpy as np
import pytest
import tiny
import torch
from forking import on_ranks
from hypothesis import given, strategies as st
from simulated_cuda import simulate
from stepping import BOUNDS, assert_matches, plain_sft, step

from isograd import Engine, Example, InputError, LanguageModel, Sampler, Sampling, losses
from isograd.core.ranks import Ranks
from isograd.models.recurrence import TreeRecurrence
from isograd.parallel.placement import whole
from isograd.sequences.layout import Layout

pytestmark = pytest.mark.filterwarnings(
    "error::isograd.Notice", "ignore:(Mamba|MiniMax)ForCausalLM lacks state handover"
)

CPU, SFT = torch.device("cpu"), losses.named("sft")
PROMPTS = [[5, 6, 7, 8, 9, 10, 11]] * 3 + [[5, 6, 7, 20], [30], list(range(20, 40)), list(range(20, 55))]
HYBRIDS = ["qwen3_5_text", "lfm2", "mamba2", "bamba", "mamba", "minimax"]
FAMILIES = [*HYBRIDS, "gpt_oss", "llama4_text", "phimoe", "hyperclovax", "nemotron", "stablelm", "falcon", "jetmoe"]


def forked():
    """Forks after 18 tokens, one token later, and 20 later; replies of 1 to 30 tokens; and two rows that share none."""
    random = np.random.default_rng(0)
    trunk = random.integers(3, tiny.VOCABULARY, 39)
    shapes = [(18, 1), (18, 30), (19, 2), (39, 5), (39, 8), (39, 2), (4, 9), (0, 2), (0, 25)]
    rows = [np.append(trunk[:shared], random.integers(3, tiny.VOCABULARY, own)) for shared, own in shapes]
    return [Example.from_completion(ids[:1], ids[1:]) for ids in rows]


@pytest.mark.parametrize("family", [*FAMILIES, "phi3", "gemma4_text"])
def test_the_gradient_is_the_stock_models(family):
    # These make float32 tensors of their own, which only the reference would turn into float64.
    dtype = torch.float32 if family in ("phimoe", "phi3", "llama4_text") else torch.float64
    stock, examples = tiny.model(family, dtype), forked()
    right, model = plain_sft(stock, examples), LanguageModel(stock)
    assert model.abilities.fast_path
    assert_matches(step(model, [examples], SFT), right, BOUNDS[dtype])
    model.activation_checkpointing = True
    assert_matches(step(model, [examples], SFT, micro_batch_tokens=70), right, BOUNDS[dtype])


@pytest.mark.parametrize("family", FAMILIES)
def test_samples_are_the_stock_models(family):
    stock = tiny.model(family)
    model, settings = LanguageModel(stock), [Sampling(tokens, stop_tokens=()) for tokens in (14, 2, 9, 1, 14, 5, 12)]
    assert model.abilities.packed_sampling
    for prompt, sample in zip(PROMPTS, Sampler(model).sample(PROMPTS, range(len(PROMPTS)), settings), strict=True):
        right = formulas.logprobs(stock, Example.from_completion(prompt, sample.tokens))
        assert sample.logprobs == pytest.approx(right.tolist(), abs=2e-5)


@pytest.mark.parametrize("family", ["qwen3_5_text", "bamba", "gpt_oss"])
def test_greedy_samples_are_those_of_generate(family):
    stock, prompts = tiny.model(family), PROMPTS[2:]
    samples = Sampler(LanguageModel(stock)).sample(prompts, range(len(prompts)), Sampling(8, 0))
    for prompt, sample in zip(prompts, samples, strict=True):
        right = stock.generate(torch.tensor([prompt]), max_new_tokens=8, do_sample=False, pad_token_id=0)
        assert sample.tokens == right[0, len(prompt) :].tolist()


def test_a_sample_takes_the_long_frequencies_from_where_it_crosses_the_threshold():
    stock, prompts = tiny.model("phi3"), [list(range(3, 3 + length)) for length in (4, 17, 17, 20, 21)]
    samples = Sampler(LanguageModel(stock)).sample(prompts, range(5), Sampling(7, stop_tokens=()))
    for prompt, sample in zip(prompts, samples, strict=True):
        right = [
            formulas.stock_output(stock, prompt + sample.tokens[:count]).logits[0, -1].log_softmax(0)[token].item()
            for count, token in enumerate(sample.tokens)
        ]
        assert len(right) == 7 and sample.logprobs == pytest.approx(right, abs=2e-5)


def test_a_mixer_computes_a_shared_prompt_once_and_its_replies_as_one_batch():
    model, shapes = LanguageModel(tiny.model("qwen3_5_text")), []
    model.mixers[0].in_proj_qkv.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape[:2]))
    prompt = list(range(3, 83))
    step(model, [[Example.from_completion(prompt, [first] * 21) for first in (5, 6, 7)]], SFT)
    assert shapes == [(1, 80), (3, 20)]
    shapes.clear()
    Sampler(model).sample([prompt] * 4, range(4), Sampling(3, stop_tokens=()))
    assert shapes[1:] == [(1, 79), (4, 1), (4, 1), (4, 1)]  # the first pass finds the cache's shape


@given(
    st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=14), min_size=1, max_size=10),
    st.none() | st.integers(1, 6),
)
def test_each_row_of_any_tree_follows_just_its_own_sequence(lists, handover_rows):
    def running_sum(batch, state):
        start = None if state is None else state.get_recurrent_state(0)
        assert start is None or batch.shape[1] > 1, "the decoding kernel has no backward pass"
        sums = batch.cumsum(1) + (0 if start is None else start[:, None])
        if state is not None:
            state.update_recurrent_state(sums[:, -1], 0)
        return sums

    layout = Layout.of([np.array(ids) for ids in lists])
    values = torch.randint(10**9, (1, len(layout.ends), 1), generator=torch.Generator().manual_seed(0))
    output = TreeRecurrence(layout, CPU, handover_rows)(running_sum, values)
    for rows in layout.rows:
        assert torch.equal(output[0, rows], values[0, rows].cumsum(0))


@pytest.mark.slow
def test_mixers_that_repeat_a_prefix_do_not_hold_it_for_each_reply():
    def peak(gpu, replies):
        model = LanguageModel(tiny.model("minimax", block_size=64).cuda(), dtype=torch.float32)
        gpu.reset()
        step(model, [[Example.from_completion(np.arange(128) % 90, [3 + n, 3]) for n in range(replies)]], SFT)
        return gpu.memory.peak

    [(few, many)] = simulate(lambda gpu: (peak(gpu, 3), peak(gpu, 24)))
    assert many < 1.5 * few


class _WholeGradient(torch.optim.SGD):
    def step(self):
        self.gradient = torch.cat([whole(weight.grad).flatten() for weight in self.param_groups[0]["params"]])


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5_text", "mamba2", "gpt_oss"])
def test_two_ranks_with_sharded_and_checkpointed_layers(family):
    stock, examples = tiny.model(family, torch.float64), forked()
    batches = [examples, examples[3:4]]  # the second leaves a rank with nothing

    def work(_):
        model = LanguageModel(tiny.model(family, torch.float64), activation_checkpointing=True, shard_to=CPU)
        engine, results = Engine(model, _WholeGradient(formulas.trainable(model)), micro_batch_tokens=70), []
        for batch in batches:
            engine.forward_backward(batch, SFT)
            results.append((engine.optim_step(0.0), engine.optimizer.gradient))
        return results

    rights = [plain_sft(stock, batch) for batch in batches]
    for results in on_ranks(2, work):
        for seen, right in zip(results, rights, strict=True):
            assert_matches(seen, right)


def test_context_parallelism_refuses_recurrent_layers_by_name():
    def work(_):
        with pytest.raises(InputError) as refusal:
            LanguageModel(tiny.model("qwen3_5_text"), ranks=Ranks.world(2))
        return str(refusal.value)

    for message in on_ranks(2, work):
        assert "Qwen3_5GatedDeltaNet layers" in message and "--context-parallel" in message


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5_text", "gpt_oss"])
def test_on_the_simulated_device_in_bfloat16(family):
    stock, examples = tiny.model(family, initializer_range=0.05), forked()
    right = plain_sft(stock, examples)[1]

    def work(_):
        warnings.filterwarnings("ignore", ".*without CUDA graphs")  # a loop over the experts waits for the host
        model = LanguageModel(stock.cuda())
        samples = Sampler(model).sample(PROMPTS, range(len(PROMPTS)), Sampling(3, stop_tokens=()))
        return model._flex, step(model, [examples], SFT)[1].cpu(), samples

    [(uses_flex, gradient, samples)] = simulate(work)
    assert uses_flex and formulas.distance(gradient, right) < 5e-2
    for prompt, sample in zip(PROMPTS, samples, strict=True):
        own = formulas.logprobs(stock, Example.from_completion(prompt, sample.tokens))
        assert sample.logprobs == pytest.approx(own.tolist(), abs=5e-2)

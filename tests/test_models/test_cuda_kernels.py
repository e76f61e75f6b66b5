"""Which kernels a model takes on the simulated CUDA device."""

import warnings
from unittest.mock import patch

import formulas
import numpy as np
import pytest
import tiny
import torch
from simulated_cuda import simulate
from stepping import plain_sft, step
from triton.runtime.jit import JITFunction

from isograd import Example, LanguageModel, Notice, losses
from isograd.models.attention import flex

EXAMPLES = [Example.from_completion([5, 6, 7], reply) for reply in ([8], [9, 10, 11, 12, 13, 14])]


def notices_and_error(stock):
    """Of loading twice, as a run with a reference does, and a step in bfloat16."""
    right = plain_sft(stock, EXAMPLES)[1]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", Notice)
        models = [LanguageModel(stock.to("cuda")) for _ in range(2)]
        seen = step(models[0], [EXAMPLES], losses.named("sft"))[1]
    return [str(notice.message) for notice in caught if notice.category is Notice], formulas.distance(seen, right)


def test_without_a_c_compiler_the_head_and_attention_fall_back_with_one_notice():
    def work(_):
        with patch.object(JITFunction, "run", side_effect=RuntimeError("Failed to find C compiler.")):
            return notices_and_error(tiny.model(initializer_range=0.05))

    [((notice,), error)] = simulate(work)
    assert "the head and attention" in notice and "Failed to find C compiler" in notice
    assert error < 2e-2


def test_the_probe_tries_flex_attention_as_the_model_calls_it():
    def fails_with_a_cap(query, key, value, score_mod, *args, **options):
        if score_mod is not None:
            raise RuntimeError("out of resource: shared memory")
        return torch.nn.attention.flex_attention.flex_attention(query, key, value, score_mod, *args, **options)

    def work(_):
        with patch.object(flex, "flex_attention", fails_with_a_cap):
            return [notices_and_error(tiny.model(family, initializer_range=0.05)) for family in ("llama", "gemma2")]

    [((plain_notices, _), (capped_notices, error))] = simulate(work)
    assert not plain_notices
    assert "flex attention does not work here (RuntimeError: out of resource" in capped_notices[0]
    assert error < 2e-2


@pytest.mark.filterwarnings("ignore::isograd.Notice")
@pytest.mark.parametrize("window", [None, 1024], ids=["packed", "the model's own forward"])
def test_float32_attention_does_not_hold_the_scores(window):
    tokens, heads = 512, 4
    examples = [Example.from_completion(np.arange(tokens) % 90, [3])]

    def work(gpu):
        stock = tiny.model(max_position_embeddings=1024, sliding_window=window)  # Llama passes no window on
        right = plain_sft(stock, examples)[1]
        stock.set_attn_implementation("sdpa")
        model = LanguageModel(stock.to("cuda"), dtype=torch.float32)
        return formulas.distance(step(model, [examples], losses.named("sft"))[1], right), gpu.memory.peak

    [(error, peak)] = simulate(work)
    assert error < 1e-5
    assert peak < heads * tokens**2 * 4


def test_the_host_does_not_wait_for_trained_experts():
    def work(gpu):
        stock = tiny.model("mixtral")
        stock.set_experts_implementation("grouped_mm")
        model = LanguageModel(stock.to("cuda"))
        gpu.reset()
        step(model, [EXAMPLES], losses.named("sft"))
        return dict(gpu.matmuls), list(gpu.syncs)

    [(matmuls, lines_that_wait)] = simulate(work)
    # In each of two layers, two matmuls forward and four backward. Only in bfloat16 is each of them one kernel.
    assert {key: count for key, count in matmuls.items() if key[0] == "_grouped_mm"} == {
        ("_grouped_mm", torch.bfloat16): 12
    }
    assert not [line for line in lines_that_wait if "experts" in line]

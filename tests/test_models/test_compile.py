"""Compiled layers, against stock transformers. `pytest --compile` runs any other test with them."""

import formulas
import pytest
import tiny
import torch
from forking import on_ranks
from stepping import BOUNDS, assert_matches, plain_sft, step

from isograd import Example, LanguageModel, Notice, Sampler, Sampling, losses
from isograd.models import compiled

SFT = losses.named("sft")
PROMPTS = [list(range(3, 60))] * 2 + [[5], list(range(20, 37))]


@pytest.fixture(autouse=True)
def no_earlier_graphs():
    torch.compiler.reset()


@pytest.fixture
def graphs(monkeypatch):
    """Traces as the real backend does, but generates no code, which takes most of the time."""
    traced = []

    def backend(graph, inputs):
        traced.append(graph)
        return graph.forward

    monkeypatch.setattr(compiled, "_COMPILE_OPTIONS", {"backend": backend})
    return traced


def assert_trains_right(stock, model, seed=0, **cut):
    batch = tiny.ragged(seed)
    assert_matches(step(model, [batch], SFT, **cut), plain_sft(stock, batch), BOUNDS[stock.dtype])


def assert_samples_right(stock, model, prompts=PROMPTS):
    settings = [Sampling(tokens, stop_tokens=()) for tokens in (3, 40, 7, 12)]
    for prompt, sample in zip(prompts, Sampler(model).sample(prompts, range(4), settings), strict=True):
        right = formulas.logprobs(stock, Example.from_completion(prompt, sample.tokens))
        assert sample.logprobs == pytest.approx(right.tolist(), abs=2e-5)


@pytest.mark.slow
@pytest.mark.filterwarnings("error::isograd.Notice")
def test_with_the_real_compiler_neither_new_weights_nor_new_lengths_compile_again(monkeypatch):
    monkeypatch.setattr("isograd.cpu.matmul._FEWEST_WEIGHTS", 0)
    stock = tiny.model("qwen3", num_hidden_layers=3)
    model = LanguageModel(stock, compile=True)
    assert_trains_right(stock, model)
    assert_samples_right(stock, model)
    stock.load_state_dict(tiny.model("qwen3", num_hidden_layers=3, seed=1).state_dict())
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_trains_right(stock, model, seed=1, micro_batch_tokens=9)
        assert_samples_right(stock, model, [list(range(3, 90)) * 5, [7, 8], list(range(9, 90)) * 6, [9]])


@pytest.mark.slow
@pytest.mark.filterwarnings("error::isograd.Notice")
@pytest.mark.parametrize("kind", ["gemma2", "mixtral", "qwen3_5_text", "lora with checkpointing", "float64"])
def test_other_kinds_of_model_need_few_graphs(kind, graphs):
    stock = tiny.model(kind if kind in tiny.FAMILIES | tiny.OTHERS else "llama")
    stock = stock.double() if kind == "float64" else stock
    stock = tiny.with_lora(stock, ["q_proj", "up_proj"]) if "lora" in kind else stock
    model = LanguageModel(stock, compile=True, activation_checkpointing="lora" in kind)
    assert_trains_right(stock, model)
    assert_samples_right(stock, model)
    count = len(graphs)
    assert_trains_right(stock, model, seed=1, micro_batch_tokens=9)
    assert_samples_right(stock, model, [[*prompt, 5, 6] * 2 for prompt in PROMPTS])
    assert 0 < count == len(graphs) <= 24


@pytest.mark.slow
def test_sharded_over_two_ranks(graphs):
    def work(_):
        model = LanguageModel(tiny.model(), compile=True, shard_to=torch.device("cpu"))
        return step(model, [tiny.ragged()], SFT, micro_batch_tokens=30), len(graphs)

    for result, count in on_ranks(2, work):
        assert_matches(result, plain_sft(tiny.model(), tiny.ragged()), 1e-5)
        assert count


def test_without_a_compiler_it_runs_eagerly_after_one_notice(monkeypatch):
    def backend(*_):
        raise RuntimeError("No working C++ compiler found")

    monkeypatch.setattr(compiled, "_COMPILE_OPTIONS", {"backend": backend})
    monkeypatch.setattr("isograd.cpu.matmul._FEWEST_WEIGHTS", 0)  # its attention is quicker to trace
    for check in (assert_trains_right, assert_samples_right):
        stock = tiny.model("qwen3")
        with pytest.warns(Notice, match=r"run eagerly.*No working C\+\+ compiler") as notices:
            check(stock, LanguageModel(stock, compile=True))
        assert sum(notice.category is Notice for notice in notices) == 1


@pytest.mark.slow
def test_the_flag_and_its_default(cli, graphs, monkeypatch):
    data = cli.write("data.jsonl", [{"prompt": "ab", "completion": "cd" * size} for size in (1, 9)])
    line = f"sft --data {data} --steps 2"
    eager = cli.run(line, "short")
    assert not graphs
    monkeypatch.setattr("isograd.train.setup.compiling._FLOPS_OF_A_THREAD", 1.0)  # any run is long
    for name in ("no-compile", "bitwise"):
        cli.run(f"{line} --{name}", name)
    assert not graphs
    assert [row["loss"] for row in cli.run(line, "long")] == pytest.approx([row["loss"] for row in eager], rel=1e-5)
    assert graphs
    assert "bitwise does not cover compile" in cli.error(f"{line} --compile --bitwise")

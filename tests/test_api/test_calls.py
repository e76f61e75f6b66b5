"""isograd.sft and its siblings: the same runs as the commands, from any place that Python runs in."""

import asyncio
import functools
import inspect
import os
import pydoc
import random
import signal
import subprocess
import sys
import typing
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

import datasets
import numpy as np
import pytest
import tiny
import torch
from forking import on_ranks
from peft import LoraConfig, get_peft_model
from runs import LETTERS, PAIRS, PROMPTS, TORCHRUN, digest, rows_of, saved, untimed, write_files
from safetensors.torch import load_file
from transformers import AutoModel, AutoModelForCausalLM

import isograd
from isograd import InputError, losses
from isograd.config.commands import COMMANDS
from isograd.config.options.methods import METHODS

pytestmark = pytest.mark.filterwarnings("ignore::isograd.Notice")
TEXTS = [{"text": "abc" * size} for size in (1, 2, 9, 4)]


@pytest.fixture
def cli(cli):
    return write_files(cli)


def load(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, **options)


def trl_style(completions, log_metric):
    log_metric("calls", 1)
    return [sum(map(text.count, LETTERS)) / 3 for text in completions]


def same_weights(one, other):
    return all(torch.equal(a, b) for a, b in zip(one.parameters(), other.parameters(), strict=True))


SAMPLING = {"max_new_tokens": 6, "group_size": 3}
CASES = {
    "sft": ("--data d.jsonl", {"data": rows_of(tiny.ragged())}),
    "dpo": ("--data pairs.jsonl", {"data": PAIRS}),
    "grpo": (
        "--data prompts.jsonl --reward rewards.py:trl_style --kl-coef 0.1",
        {"data": PROMPTS, "reward": trl_style, "kl_coef": 0.1},
    ),
    "ppo": ("--data prompts.jsonl --reward rewards.py:trl_style", {"data": PROMPTS, "reward": [trl_style]}),
    "distill": ("--data prompts.jsonl --teacher teacher", {"data": PROMPTS}),
}
QUICK = [("sft", 0), ("grpo", 2)]
SLOW = [pytest.param(*case, marks=pytest.mark.slow) for case in product(CASES, [0, 2]) if case not in QUICK]


@pytest.mark.parametrize(("method", "lora_rank"), QUICK + SLOW)
def test_the_call_and_the_command_write_the_same_bits(cli, method, lora_rank):
    flags, objects = CASES[method]
    options = {"steps": 3, "batch_size": 2, "lr": 0.01, "lora_rank": lora_rank}
    options |= SAMPLING if "prompts" in flags else {}
    tiny.save(cli.path / "teacher", "qwen3", seed=1)
    rows = cli.run(f"{method} {flags} " + " ".join(f"--{k.replace('_', '-')} {x}" for k, x in options.items()))
    call = getattr(isograd, method)

    by_name = call(config=Path("run/config.yaml"), output=cli.path / "by_name")
    objects = objects | ({"teacher": load("teacher")} if method == "distill" else {})
    loaded = call(model=load(cli.model), tokenizer=tiny.tokenizer(), output="loaded", **objects, **options)
    for result in (by_name, loaded):
        assert untimed(result.metrics) == untimed(rows)
        assert result.metrics == cli.rows(result.folder / "metrics.jsonl")
        assert torch.equal(saved(cli, result.folder), saved(cli, "run"))
    assert rows[0]["grad_norm"] > 0 and digest(cli, "by_name") == digest(cli, "run") and by_name.model is None


@pytest.mark.parametrize("name", [*METHODS, "eval", "export", "chat"])
def test_every_flag_is_a_typed_keyword(name):
    call, fields = getattr(isograd, name), COMMANDS[name][0].model_fields
    parameters = inspect.signature(call).parameters
    extra = {"config", "callbacks"} if name in METHODS else {"config"}
    assert parameters.keys() == fields.keys() - {"json_output"} | extra
    assert "trust_remote_code: bool = False" in pydoc.render_doc(call)
    assert typing.get_type_hints(call).keys() == {"return"}
    if name in METHODS:
        assert parameters["batch_size"].default == fields["batch_size"].default
        assert parameters["lr"].annotation == float | None


def test_data_in_any_form(cli):
    chats = [
        {"messages": [{"role": "user", "content": "a" * n}, {"role": "assistant", "content": "b"}]} for n in (1, 5)
    ]
    chats[0]["messages"][0]["id"] = "x"  # Arrow then gives the other messages a null id
    table = datasets.Dataset.from_list(chats)
    questions = datasets.Dataset.from_dict({"size": [1, 5]})
    questions.set_transform(lambda rows: {"messages": [chats[size > 1]["messages"] for size in rows["size"]]})
    forms = [Path(cli.write("c.jsonl", chats)), tuple(chats), table, questions, [table.select([0]), chats[1:]]]
    results = [isograd.sft(model=cli.model, data=form, eval_data=form, shuffle=False) for form in forms]
    pooled = [[{name: x for name, x in row.items() if "by/" not in name} for row in r.metrics] for r in results]
    assert all(untimed(rows) == untimed(results[0].metrics) for rows in pooled)
    assert len({result.folder for result in results}) == len(forms)

    ids = datasets.Dataset.from_dict({"input_ids": [[3, 4, 5], [6, 7]]})
    forms = [ids, ids.with_format("torch"), [{"input_ids": np.array(row)} for row in ids["input_ids"]]]
    forms += [ids.to_iterable_dataset(), iter(ids)]
    assert [isograd.sft(model=cli.model, data=form).metrics[0]["tokens"] for form in forms] == [3] * 5


def test_rewards_and_losses_as_any_callable(cli):
    class Judge:
        async def __call__(self, solution_str):
            return 1.0

    def scaled(completions, factor):
        return [factor] * len(completions)

    rewards = [
        Judge(),
        functools.partial(scaled, factor=2),
        lambda solution_str: 3,
        lambda solution_str: 4,
        "exact_match",
    ]
    (row,) = isograd.grpo(model=cli.model, data=PROMPTS, reward=rewards, max_new_tokens=2).metrics
    names = ["Judge", "scaled", "lambda", "lambda_2", "exact_match"]
    assert [row[f"reward/{name}"] for name in names] == [1, 2, 3, 4, 0]

    (usual,) = isograd.sft(model=cli.model, data=TEXTS).metrics
    for loss in (lambda tokens: isograd.Term(-tokens["logprobs"], tokens), losses.named("sft")):
        (row,) = isograd.sft(model=cli.model, data=TEXTS, loss=loss).metrics
        assert (row["loss"], row["grad_norm"]) == pytest.approx((usual["loss"], usual["grad_norm"]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_loaded_model_is_trained_in_place_and_otherwise_left_as_it_was(cli, dtype):
    model = load(cli.model, dtype=dtype).train()
    frozen = model.model.layers[0].requires_grad_(False).mlp.up_proj.weight.clone()
    result = isograd.sft(model=model, data=TEXTS, lr=0.1, activation_checkpointing=True)
    assert result.model is model and model.training and model.dtype == dtype
    assert same_weights(model, load(isograd.export(model=result, output="out"), dtype=dtype))
    assert not same_weights(model, load(cli.model, dtype=dtype))
    assert torch.equal(model.model.layers[0].mlp.up_proj.weight, frozen)
    assert all(weight.grad is None for weight in model.parameters())
    assert isograd.sft(model=model, data=TEXTS).metrics[0]["loss"] < result.metrics[0]["loss"]


def test_a_new_adapter_leaves_the_loaded_model_alone_and_goes_on_in_the_next_call(cli):
    model, ids = load(cli.model), torch.tensor([[5, 6, 7]])
    with pytest.warns(isograd.Notice, match="result.model"):
        first = isograd.sft(model=model, data=TEXTS, lora_rank=2, lr=0.1, merge_lora=True)
    assert same_weights(model, load(cli.model)) and all(weight.requires_grad for weight in model.parameters())
    assert torch.allclose(first.model(ids).logits, load(first.folder / "merged")(ids).logits, atol=1e-5)
    assert not torch.allclose(first.model(ids).logits, model(ids).logits, atol=1e-2)

    second = isograd.grpo(model=first.model, data=PROMPTS, reward=trl_style, kl_coef=1, lr=0.1, steps=2, **SAMPLING)
    assert second.metrics[0]["kl_mean"] < 1e-10 < second.metrics[1]["kl_mean"]  # from the adapter as it was
    exported = load_file(second.folder / "model/adapter_model.safetensors")
    held = {name.replace(".default", ""): x for name, x in first.model.named_parameters() if x.requires_grad}
    assert held.keys() == exported.keys() and all(torch.equal(held[name], exported[name]) for name in held)


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_another_reference(cli, lora_rank):
    reference = tiny.model("qwen3", seed=1)
    (row,) = isograd.dpo(model=cli.model, reference=reference, data=PAIRS[:1], lora_rank=lora_rank).metrics

    def logprob(model, side):
        prompt, reply = (tiny.tokenizer().encode(PAIRS[0][key]) for key in ("prompt", side))
        ids = torch.tensor([[*prompt, *reply, 2]])
        return model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[len(prompt) - 1 :].sum()

    gains = [logprob(load(cli.model), side) - logprob(reference, side) for side in ("chosen", "rejected")]
    assert row["loss"] == pytest.approx(-torch.nn.functional.logsigmoid(0.1 * (gains[0] - gains[1])).item(), rel=1e-4)
    options = {"data": PROMPTS, "reward": trl_style, "kl_coef": 0.1, "lora_rank": lora_rank} | SAMPLING
    assert isograd.grpo(model=cli.model, reference=reference, **options).metrics[0]["kl_mean"] > 0.1


def test_callbacks_see_save_and_stop_and_the_run_resumes(cli):
    seen, saves = [], []

    def watch(step):
        seen.append(step.metrics)
        saves.append([path.name for path in Path("run/checkpoints").glob("*")])
        if step.number == 1:
            step.save()
        if step.number == 3:
            step.stop()

    options = {"data": PROMPTS, "reward": trl_style, "steps": 5, "steps_per_rollout": 2, "lr": 0.01} | SAMPLING
    model = load(cli.model)
    stopped = isograd.grpo(model=model, output="run", callbacks=[watch], **options)
    assert seen == stopped.metrics and saves == [[], ["step-1"], ["step-1"]]
    assert same_weights(model, load("run/model"))
    assert "data was a Python object" in cli.error("grpo --resume --output run")

    resumed = isograd.grpo(model=model, data=PROMPTS, reward=trl_style, output="run", resume=True)
    straight = isograd.grpo(model=cli.model, **options)
    assert untimed(resumed.metrics) == untimed(straight.metrics)
    assert same_weights(model, load(straight.folder / "model"))


def test_a_model_that_was_trained_in_place_is_not_taken_for_its_own_reference(cli):
    model, options = load(cli.model), {"data": PAIRS, "lr": 0.01, "output": "run", "save_every": 1}
    isograd.dpo(model=model, steps=1, **options)
    with pytest.raises(InputError, match="Load it afresh"):
        isograd.dpo(model=model, steps=2, resume=True, **options)
    assert len(isograd.dpo(model=load(cli.model), steps=2, resume=True, **options).metrics) == 2


@pytest.mark.parametrize("adapter", [False, True])
def test_resuming_a_finished_run_returns_its_result(cli, adapter):
    def fresh():
        torch.manual_seed(0)
        return get_peft_model(load(cli.model), LoraConfig(target_modules=["q_proj"])) if adapter else load(cli.model)

    first, again = (isograd.sft(model=fresh(), data=TEXTS, lr=0.1, output="run", resume=True) for _ in range(2))
    assert again.metrics == first.metrics and same_weights(again.model, first.model)


def test_an_error_leaves_the_loaded_model_as_it_was_and_a_fixed_function_resumes(cli):
    def broken(completions, trainer_state):
        return [1 / (2 - trainer_state.global_step) * len(set(text)) for text in completions]

    model, options = load(cli.model), {"data": PROMPTS, "steps": 3, "kl_coef": 0.1, "output": "run"} | SAMPLING
    with pytest.raises(InputError, match=r"broken raised ZeroDivisionError at .*test_calls.py, line") as caught:
        isograd.grpo(model=model, reward=broken, **options)
    assert isinstance(caught.value.__cause__, ZeroDivisionError) and same_weights(model, load(cli.model))
    with pytest.warns(isograd.Notice, match="code of trl_style has changed"):
        assert len(isograd.grpo(model=model, reward=trl_style, resume=True, **options).metrics) == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: {"bach_size": 2}, "no option bach_size. Did you mean batch_size"),
        (lambda: {"batch_size": 0}, "^batch_size: input should be greater than 0"),
        (lambda: {"model": None}, "^model: input should be a valid string"),
        (lambda: {"data": []}, "data holds no record"),
        (lambda: {"data": [{"text": "a"}, "b"]}, "record 1.* must be a dict"),
        (lambda: {"data": [{"text": "a"}, {"text": 5}]}, "data, record 1: text must be text"),
        (lambda: {"data": {"text": ["a"]}}, "not a dict"),
        (lambda: {"data": datasets.Dataset.from_list(TEXTS).to_pandas()}, "to_dict"),
        (lambda: {"model": torch.nn.Linear(1, 1)}, "not a Linear"),
        (lambda: {"model": AutoModel.from_config(tiny.model().config)}, "not a LlamaModel"),
        (lambda: {"model": tiny.model()}, "pass tokenizer="),
        (lambda: {"model": tiny.model().requires_grad_(False), "tokenizer": tiny.tokenizer()}, "requires a gradient"),
        (lambda: {"model": tiny.with_lora(tiny.model(), ["q_proj"]), "lora_rank": 2}, "remove lora_rank"),
        (lambda: {"model": isograd.LanguageModel(tiny.model(), activation_checkpointing=True).module}, "afresh"),
        (lambda: {"tokenizer": "./nowhere"}, "cannot load the tokenizer"),
        (lambda: {"callbacks": [1]}, "callbacks must be functions"),
        (lambda: {"callbacks": lambda step: sys.exit(0)}, "raised SystemExit"),
        (lambda: {"loss": lambda tokens: tokens["logprobs"].mean()}, "divided already"),
    ],
)
def test_bad_input_raises(cli, options, message):
    with pytest.raises(InputError, match=message):
        isograd.sft(**{"model": cli.model, "data": TEXTS} | options())


def test_a_reference_that_nothing_would_read_is_refused(cli):
    with pytest.raises(InputError, match="reference applies only"):
        isograd.grpo(model=cli.model, data=PROMPTS, reward=trl_style, reference=cli.model)


def process_state():
    return {
        "handlers": [signal.getsignal(number) for number in signal.valid_signals()],
        "timer": signal.getitimer(signal.ITIMER_VIRTUAL),
        "torch": (torch.get_num_threads(), torch.is_grad_enabled(), torch.are_deterministic_algorithms_enabled()),
        "generators": (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()),
        "environment": dict(os.environ),
    }


@pytest.mark.slow
def test_a_call_leaves_the_process_as_it_found_it_even_when_stopped(cli):
    options = {"model": cli.model, "data": PROMPTS, "reward": trl_style, "lora_rank": 2, "steps": 2} | SAMPLING

    def work(_):
        isograd.grpo(**options)  # imports set variables of their own
        signal.signal(signal.SIGTERM, lambda *_: None)
        torch.set_grad_enabled(False)
        before = process_state()
        assert isograd.grpo(threads=2, **options).metrics[0]["grad_norm"] > 0
        assert process_state() == before
        with pytest.raises(KeyboardInterrupt, match="SIGTERM"):
            isograd.grpo(output="run", callbacks=lambda _: os.kill(os.getpid(), signal.SIGTERM), **options)
        assert process_state() == before

    on_ranks(1, work)
    assert os.listdir("run/checkpoints") == ["step-1"]


def test_off_the_main_thread_and_inside_an_event_loop(cli):
    call = functools.partial(isograd.grpo, model=cli.model, data=PROMPTS, reward=trl_style, steps=2, **SAMPLING)

    async def cell():
        return call()

    with ThreadPoolExecutor(1) as thread:
        results = [call(), thread.submit(call).result(), asyncio.run(cell())]
    assert len({digest(cli, result.folder) for result in results}) == 1


SCRIPT = """
import json, os, sys, torch, isograd
from transformers import AutoModelForCausalLM

model = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float64)
options = dict(model=model, data=[{"text": "abc" * size} for size in (1, 2, 9)], steps=3, lr=0.01, output=sys.argv[2])
last_rank = os.environ.get("RANK", "1") == "1"
isograd.sft(callbacks=lambda step: last_rank and step.stop(), **options)
result = isograd.sft(resume=True, **options)
weights = torch.cat([weight.flatten() for weight in model.parameters()])
torch.save((weights, [row["loss"] for row in result.metrics]), result.folder / os.environ.get("RANK", "0"))
"""


@pytest.mark.slow
def test_twice_under_torchrun(cli, monkeypatch):
    script = cli.write("script.py", SCRIPT)
    subprocess.run([sys.executable, *TORCHRUN, script, cli.model, "many"], check=True, timeout=300)
    monkeypatch.setattr(sys, "argv", [script, str(cli.model), "one"])
    exec(SCRIPT, {})
    right_weights, right_losses = torch.load("one/0")
    for rank in (0, 1):
        weights, seen_losses = torch.load(f"many/{rank}")
        assert torch.allclose(weights, right_weights, atol=1e-9) and seen_losses == pytest.approx(right_losses)

"""What people do between and around calls in one long-lived process."""

import functools
import os
import shutil
import signal
import sqlite3
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tiny
import torch
from forking import on_ranks
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from runs import PAIRS, PROMPTS, digest, tree
from transformers import AutoModelForCausalLM

import isograd
from isograd import InputError, Notice, losses

pytestmark = pytest.mark.filterwarnings("ignore::isograd.Notice")
TEXTS = [{"text": "abc" * size} for size in (1, 2, 9, 4)]
RL = {"data": PROMPTS, "max_new_tokens": 4, "group_size": 2}
IDS = torch.tensor([[5, 6, 7]])
load = AutoModelForCausalLM.from_pretrained


def length(completions, scale=1):
    return [scale * len(set(text)) for text in completions]


def stop(step):
    step.stop()


@pytest.mark.parametrize("change", ["none", "trained", "resized", "trained, with its own adapter"])
def test_an_adapter_opens_on_the_base_that_it_was_trained_on(cli, change):
    model, options = load(cli.model), {"lora_rank": 2}
    if "trained" in change:
        isograd.sft(model=model, data=TEXTS, lr=0.1)
    if change == "resized":
        model.resize_token_embeddings(104)
    if "adapter" in change:
        model, options = get_peft_model(model, LoraConfig(target_modules=["q_proj"], task_type="CAUSAL_LM")), {}
    result = isograd.dpo(model=model, data=PAIRS, lr=0.1, **options)
    assert (result.folder / "model/base").exists() == (change != "none")
    opened = AutoPeftModelForCausalLM.from_pretrained(result.folder / "model")
    torch.testing.assert_close(opened(IDS).logits, result.model(IDS).logits)


def test_a_weight_that_peft_would_not_save_is_not_trained(cli):
    model = get_peft_model(load(cli.model), LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"]))
    isograd.sft(model=model, data=TEXTS)
    model.model.model.norm.requires_grad_(True)
    with pytest.raises(InputError, match=r"norm.weight requires a gradient.*modules_to_save"):
        isograd.sft(model=model, data=TEXTS)


def test_running_a_finished_cell_again_does_not_undo_later_training(cli):
    model = load(cli.model)
    first_cell = functools.partial(isograd.sft, model=model, data=TEXTS, lr=0.1, output="run", resume=True)
    first_cell()
    first_cell()
    isograd.dpo(model=model, data=PAIRS, lr=0.1)
    logits = model(IDS).logits
    with pytest.raises(InputError, match="not the one that the run began with"):
        first_cell()
    assert torch.equal(model(IDS).logits, logits)


def test_a_generation_config_that_transformers_would_not_save(cli):
    model = load(cli.model)
    model.generation_config.temperature = 0.7
    for options, export in (({}, "model"), ({"lora_rank": 2, "merge_lora": True}, "merged")):
        folder = isograd.sft(model=model, data=TEXTS, **options).folder
        assert load(folder / export).generation_config.temperature == 0.7


@pytest.mark.slow
def test_a_signal_in_the_last_step_leaves_the_loaded_model_as_it_was(cli):
    def work(_):
        model = load(cli.model)
        with pytest.raises(KeyboardInterrupt):
            isograd.sft(model=model, data=TEXTS, lr=0.1, callbacks=lambda _: os.kill(os.getpid(), signal.SIGINT))
        assert torch.equal(model(IDS).logits, load(cli.model)(IDS).logits)

    on_ranks(1, work)


@pytest.mark.slow
def test_ranks_that_hold_whole_copies_must_start_from_the_same_weights(cli):
    def work(ranks):
        model = tiny.model(seed=int(torch.distributed.get_rank()))
        with pytest.raises(InputError, match=r"the weights of --model.*torch\.manual_seed"):
            isograd.sft(model=model, tokenizer=tiny.tokenizer(), data=TEXTS, shard=False, output="run")

    on_ranks(2, work)


def test_resume_does_not_remove_a_merged_model(cli):
    options = {"model": cli.model, "data": TEXTS, "lora_rank": 2, "merge_lora": True, "output": "run"}
    isograd.sft(**options)
    shutil.rmtree("run/model")
    before = tree(Path("run"))
    with pytest.raises(InputError, match="would remove merged"):
        isograd.sft(resume=True, **options)
    assert tree(Path("run")) == before


def test_a_changed_object_is_a_change(cli):
    options = {"model": cli.model, "output": "run", "steps": 4, "callbacks": stop, "resume": True} | RL
    records = [{"judge": object(), **record} for record in PROMPTS]
    same = {"reward": functools.partial(length, scale=1), "loss": losses.PolicyLoss(losses.PPO())}
    isograd.grpo(**options | same | {"data": records})
    options["data"] = [{"judge": object(), **record} for record in PROMPTS]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*has changed")
        isograd.grpo(**options, reward=functools.partial(length, scale=1), loss=losses.PolicyLoss(losses.PPO()))
    with pytest.raises(InputError, match="has changed"):
        isograd.grpo(**options | same | {"loss": losses.PolicyLoss(losses.CISPO())})
    with pytest.warns(Notice, match="length has changed"):
        isograd.grpo(**options | same | {"reward": functools.partial(length, scale=-1)})


@pytest.mark.slow
def test_a_constant_that_a_loss_reads_from_its_file_is_part_of_it(cli):
    source = "from isograd import Term\nSIGN = -1\nOTHER = 1\ndef loss(t): return Term(SIGN * t['logprobs'], t)"
    options = {"model": cli.model, "data": TEXTS, "loss": "own.py:loss", "output": "run", "resume": True}
    options |= {"steps": 3, "callbacks": stop}
    for text in (source, source.replace("OTHER = 1", "OTHER = 2")):
        cli.write("own.py", text)
        isograd.sft(**options)
    cli.write("own.py", source.replace("-1", "1"))
    with pytest.raises(InputError, match="has changed"):
        isograd.sft(**options)


def test_user_code_that_changes_the_working_directory(cli, monkeypatch):
    shutil.copytree(cli.model, "base")
    shutil.copytree(cli.model, "sandbox/run/model")
    before = tree(cli.path / "sandbox")

    def reward(completions):
        os.chdir(cli.path / "sandbox")
        return length(completions)

    result = isograd.grpo(model="base", reward=reward, output="run", lora_rank=2, merge_lora=True, **RL)
    assert result.folder == cli.path / "run" and (result.folder / "merged/config.json").exists()
    assert tree(cli.path / "sandbox") == before

    monkeypatch.setenv("HOME", str(cli.path))
    assert isograd.sft(model="~/base", data=TEXTS, output="~/home").folder == cli.path / "home"


@pytest.mark.parametrize("output", ["both", "both/run"])
def test_a_run_inside_its_folder_of_data_resumes(cli, output):
    os.mkdir("both")
    cli.write("both/d.jsonl", TEXTS)
    cli.run("sft --data both --steps 1 --save-every 1", output)
    assert len(cli.run("sft --resume --steps 2", output)) == 2


@pytest.mark.slow
def test_each_reward_file_imports_its_own_neighbours(cli, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    for value in (1, 2):
        os.mkdir(f"e{value}")
        cli.write(f"e{value}/grading.py", f"VALUE = {value}")
        cli.write(f"e{value}/r.py", "import grading\ndef f(completions): return [grading.VALUE] * len(completions)")
        assert isograd.grpo(model=cli.model, reward=f"e{value}/r.py:f", **RL).metrics[0]["reward"] == value


def test_calls_from_two_threads_take_turns(cli):
    with ThreadPoolExecutor(2) as threads:
        results = list(threads.map(lambda name: isograd.sft(model=cli.model, data=TEXTS, output=name), "ab"))
    assert digest(cli, results[0].folder) == digest(cli, results[1].folder)


def test_a_reward_stays_on_its_callers_thread(cli):
    def call():
        database = sqlite3.connect(":memory:")  # which refuses any other thread

        def reward(completions):
            return [database.execute("select 3").fetchone()[0] for _ in completions]

        return isograd.grpo(model=cli.model, reward=reward, **RL).metrics[0]["reward"]

    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(call).result() == 3


def test_an_async_callback(cli):
    async def stop_soon(step):
        step.stop()

    assert len(isograd.sft(model=cli.model, data=TEXTS, steps=3, callbacks=stop_soon).metrics) == 1


def test_each_call_shows_its_own_notices(cli):
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("default", Notice)
        for _ in range(3):
            isograd.sft(model=cli.model, data=TEXTS, max_length=20, overlong="cut")
    assert sum("are cut" in str(warning.message) for warning in shown) == 3


def test_a_reward_keeps_its_own_arguments_and_cannot_change_the_prompts(cli):
    def reward(prompts, completions, scale, log_metric):
        prompts[0].append({"role": "assistant", "content": "judged"})
        log_metric("rare", float("nan"))
        return [scale] * len(completions)

    chat = [{"role": "user", "content": "Go"}]
    options = RL | {"data": [{"prompt": chat, "scale": 1}], "reward": functools.partial(reward, scale=7)}
    (row,) = isograd.grpo(model=cli.model, output="run", **options).metrics
    assert row["reward"] == 7 and not any("rare" in name for name in row)
    assert [sample["prompt"] for sample in cli.rows("run/samples.jsonl")] == [chat, chat]


def test_true_is_no_number(cli):
    with pytest.raises(InputError, match="lora_rank takes a number"):
        isograd.sft(model=cli.model, data=TEXTS, lora_rank=True)

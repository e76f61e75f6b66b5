"""Ranks prove that they agree before the first step, and an error on one of them loses no step."""

import json
import os
import shutil
import signal
import time
from pathlib import Path

import pytest
import tiny
import torch
from forking import on_ranks
from runs import RL, saved, write_files
from safetensors.torch import load_file, save_file

import isograd
from isograd.engine.policy import Policy
from isograd.sampling.scheduler import Scheduler
from isograd.train.methods.grpo import GRPO
from isograd.train.reporting.reporter import Reporter

GRPO_LINE = f"grpo {RL} --batch-size 2 --group-size 3 --lr 1e-2 --optimizer sgd --dtype float64"


@pytest.fixture
def cli(cli):
    return write_files(cli)


def outcome_of(cli, line):
    try:
        return cli.call(line), cli.stderr
    except ZeroDivisionError:
        return "traceback", ""


def at_step_three(owner, name, action):
    """Do this in place of the first call of a method once two steps are logged."""
    method = getattr(owner, name)

    def planted(*arguments, **keywords):
        log = Path("run/metrics.jsonl")
        if log.exists() and log.read_text().count("\n") == 2:
            action()
        return method(*arguments, **keywords)

    setattr(owner, name, planted)


def assert_keeps_two_steps(cli):
    assert os.listdir("run/checkpoints") == ["step-2"]
    cli.run(f"{GRPO_LINE} --steps 2", "two")
    assert torch.allclose(saved(cli, "run"), saved(cli, "two"), atol=1e-9)
    cli.run("grpo --resume")
    cli.run(f"{GRPO_LINE} --steps 4", "four")
    assert torch.allclose(saved(cli, "run"), saved(cli, "four"), atol=1e-9)


@pytest.mark.parametrize(
    ("failing", "owner", "method", "flag"),
    [
        pytest.param(1, Scheduler, "run", "", marks=pytest.mark.slow),
        pytest.param(1, Scheduler, "run", "--no-shard", marks=pytest.mark.slow),
        (1, GRPO, "prepare", ""),
        pytest.param(0, Reporter, "step", "", marks=pytest.mark.slow),
        pytest.param(1, Policy, "step", "", marks=pytest.mark.slow),
    ],
)
def test_an_error_on_one_rank_loses_no_step(cli, failing, owner, method, flag):
    def run(rank):
        if rank == failing:
            at_step_three(owner, method, lambda: 1 / 0)
        return outcome_of(cli, f"{GRPO_LINE} --steps 4 --output run {flag}")

    outcomes = on_ranks(2, run)
    assert outcomes[failing][0] == "traceback"
    code, message = outcomes[1 - failing]
    assert code == 2 and f"rank {failing} failed: ZeroDivisionError" in message
    assert_keeps_two_steps(cli)


def survivors_message(cli, dying, flags):
    def die():
        while "--save-every" in flags and not Path("run/checkpoints/step-2").exists():  # it is written meanwhile
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGKILL)

    def run(rank):
        if rank == dying:
            at_step_three(Policy, "step", die)
        Path("said").write_text(json.dumps(outcome_of(cli, f"{GRPO_LINE} --steps 4 --output run {flags}")))
        os._exit(0)  # the other rank will join no barrier

    on_ranks(2, run)
    code, message = json.loads(Path("said").read_text())
    assert code == 2 and "Traceback" not in message
    return message.splitlines()[-1]


@pytest.mark.slow
def test_the_first_rank_saves_alone_if_another_dies_and_nothing_is_sharded(cli):
    assert "keeps the checkpoint of step 2" in survivors_message(cli, 1, "--no-shard")
    assert_keeps_two_steps(cli)


@pytest.mark.slow
@pytest.mark.parametrize("dying", [0, 1])
def test_the_survivor_of_a_lost_rank_says_what_is_kept(cli, dying):
    message = survivors_message(cli, dying, "--save-every 2")
    assert message.startswith("isograd: error: another rank has died")
    assert "keeps the checkpoint of step 2" in message and "--resume" in message


def on_two_hosts(cli, change=lambda: None, flags=("", ""), output="../run"):
    """Each host has a copy of the files in its own working directory. `change` runs in that of the second."""
    for host in ("a", "b"):
        shutil.copytree(cli.model, f"{host}/m")
        for file in ("prompts.jsonl", "rewards.py"):
            shutil.copy(file, host)
        Path(host, "held_out.jsonl").write_text(json.dumps({"prompt": "Other", "target": "a"}))

    def run(rank):
        os.chdir("ab"[rank])
        if rank:
            change()
        return outcome_of(cli, f"{GRPO_LINE} --model m --eval-data held_out.jsonl --output {output} {flags[rank]}")

    return on_ranks(2, run)


def change_one_weight():
    weights = load_file("m/model.safetensors")
    weights["model.layers.1.mlp.up_proj.weight"][3, 5] += 1e-6
    save_file(weights, "m/changed")
    os.replace("m/changed", "m/model.safetensors")


def replace_in(file, old, new):
    return lambda: Path(file).write_text(Path(file).read_text().replace(old, new))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "flag", "message"),
    [
        (change_one_weight, "", "the weights of --model"),
        (replace_in("m/config.json", "10000.0", "500.0"), "", "the configuration of --model"),
        (replace_in("m/chat_template.jinja", "assistant", "model"), "", "chat template"),
        (replace_in("prompts.jsonl", "Go on", "Go off"), "", "the contents of --data"),
        (replace_in("held_out.jsonl", "Other", "Another"), "", "the held-out data"),
        (replace_in("rewards.py", "/ 3", "/ 4"), "", "the code of your functions"),
        (lambda: os.remove("prompts.jsonl"), "", "cannot read prompts.jsonl"),
        (lambda: None, "--seed 1 --save-every 2", "in --save-every, --seed"),
        (lambda: None, "--context-parallel 2", "in --context-parallel"),
    ],
    ids=["weights", "config", "template", "data", "held out", "code", "no file", "options", "groups"],
)
def test_hosts_that_differ_are_refused(cli, change, flag, message):
    for code, said in on_two_hosts(cli, change, ("", flag)):
        assert code == 2 and message in said and "step 1" not in said
    assert not Path("run").exists()


def test_hosts_that_share_no_output_folder_are_refused(cli, monkeypatch):
    monkeypatch.setattr("isograd.parallel.agreement._SECONDS_TO_APPEAR", 0)
    for code, said in on_two_hosts(cli, output="run"):
        assert code == 2 and "rank 1 cannot see or write the folder" in said
    assert not list(Path().glob("*/run"))


@pytest.mark.slow
def test_hosts_may_have_the_same_files_in_other_places(cli):
    outcomes = on_two_hosts(cli, lambda: os.rename("m", "elsewhere"), ("", "--model elsewhere --threads 1"))
    assert [code for code, _ in outcomes] == [0, 0]


def test_ranks_whose_loaded_models_train_other_weights_are_refused(cli):
    def run(rank):
        model = tiny.model()
        model.model.layers[rank].requires_grad_(False)
        with pytest.raises(isograd.InputError) as refusal:
            isograd.sft(model=model, data="d.jsonl", output="run", shard=False)
        return str(refusal.value)

    assert all("which weights are frozen" in message for message in on_ranks(2, run))


def test_hosts_must_agree_on_an_adapters_scale_and_on_a_value_head(cli):
    cli.run(f"ppo {RL} --lora-rank 2 --steps 1", "earlier")
    for copy in ("0", "1"):
        shutil.copytree("earlier/model", copy)
    replace_in("1/adapter_config.json", '"use_rslora": false', '"use_rslora": true')()
    os.remove("1/value_head.safetensors")
    for code, said in on_ranks(2, lambda rank: outcome_of(cli, f"ppo {RL} --model {rank} --output run")):
        assert code == 2 and "the value head or score of --model, the configuration of --model" in said


def test_the_ranks_of_an_evaluation_must_agree_too(cli):
    tiny.save("0"), tiny.save("1", seed=1)

    def run(rank):
        return [outcome_of(cli, f"eval --data d.jsonl --model {model}") for model in (0, rank)]

    for (same, _), (other, said) in on_ranks(2, run):
        assert (same, other) == (0, 2) and "the weights of --model" in said

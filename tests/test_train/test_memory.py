"""Runs with too little memory, and the plan that is made for them."""

import subprocess
import sys
from pathlib import Path

import pytest
import tiny
from forking import on_ranks
from runs import PAIRS, RL, tree, write_files
from safetensors.torch import load_file
from scarcity import WIDE

import isograd
import isograd.train.run  # before any limit
from isograd.train.setup import memory_plan

SGD = "sft --data d.jsonl --optimizer sgd --lr 1 --max-grad-norm 0 --no-shuffle"


@pytest.fixture
def wide(cli):
    cli.model = tiny.save(cli.path / "wide", **WIDE)
    return cli


@pytest.mark.slow
def test_runs_under_a_real_limit():
    """In a fresh process: a fork of this one could add to its limit what earlier tests have left mapped."""
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", Path(__file__).with_name("capped_runs.py")]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert ended.returncode == 0, ended.stdout[-4000:]


@pytest.mark.parametrize("line", ["sft --data d.jsonl", "dpo --data pairs.jsonl", f"ppo {RL}"])
def test_a_dry_run_loads_no_weights_and_writes_nothing(cli, line):
    cli.model = tiny.save(write_files(cli).path / "model")
    (cli.model / "model.safetensors").unlink()
    before = tree(cli.path), sorted(cli.path.iterdir())
    assert cli.call(f"{line} --dry-run") == 0, cli.stderr
    words = " ".join(cli.stdout.split())
    assert "micro-batch tokens 1,024 activation checkpointing off" in words and "expected peak memory" in words
    assert (tree(cli.path), sorted(cli.path.iterdir())) == before and "memory" not in cli.stderr


@pytest.mark.slow
def test_the_plan_says_when_sharded_weights_cannot_be_gathered_for_sampling(wide, monkeypatch):
    write_files(wide)
    weights = sum(weight.nbytes for weight in tiny.model(**WIDE).parameters())

    def work(_):
        said = []
        for share, more in ((1.4, ""), (1.6, ""), (1.4, "--sampler-url http://127.0.0.1:9")):
            monkeypatch.setattr(memory_plan, "free_bytes", lambda *_, share=share: int(share * weights))
            assert wide.call(f"grpo {RL} --optimizer sgd --dry-run {more}") == 0
            said.append("gathers the whole model" in wide.stderr)
        return said

    assert on_ranks(2, work)[0] == [True, False, False]


def test_the_plan_counts_what_the_run_will_hold(cli):
    write_files(cli)
    weights = sum(weight.nbytes for weight in tiny.model().parameters())
    sampled = {"model": cli.model, "data": "prompts.jsonl", "max_new_tokens": 50, "dry_run": True}

    full = isograd.grpo(**sampled, reward="rewards.py:trl_style", kl_coef=0.1).plan
    assert full.footprint[:4] == (weights, weights, 2 * weights, weights)
    assert 50 + len("Go on, say more:") <= full.longest < 100

    lora = {"lora_rank": 4, "optimizer": "sgd", "teacher": cli.model, "kl_coef": 0.1}
    result = isograd.distill(**sampled | {"dry_run": False, "max_new_tokens": 2, "steps": 1}, **lora)
    adapter = sum(x.nbytes for x in load_file(result.folder / "model/adapter_model.safetensors").values())
    assert result.plan.footprint[:4] == (weights + adapter, adapter, 0, weights)

    given = {"micro_batch_tokens": 7, "activation_checkpointing": True}
    plan = isograd.dpo(model=cli.model, data=PAIRS, dry_run=True, **given).plan
    assert (plan.micro_batch_tokens, plan.activation_checkpointing, plan.footprint.frozen_models) == (7, True, 0)

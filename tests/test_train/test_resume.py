"""Checkpoints, and the same bits when asked."""

import os
import random
import resource
import signal
import time

import formulas
import pytest
import torch
from forking import on_ranks
from pytest import approx
from runs import RL, command, digest, saved, untimed, wait_for_steps, write_files

from isograd import InputError, Ledger, Term, Tokens
from isograd.cli import main

SFT = "sft --data d.jsonl --batch-size 4 --lr 1e-2"  # three steps to an epoch
GRPO = f"grpo {RL.replace('--no-shuffle', '')} --batch-size 2 --group-size 4 --lr 1e-2 --kl-coef 0.1"


@pytest.fixture
def cli(cli):
    return write_files(cli)


@pytest.mark.parametrize("stop", [2, 3], ids=["mid-epoch", "end of an epoch"])
@pytest.mark.parametrize(
    "line",
    [
        f"{SFT} --warmup-steps 4 --lora-rank 2 --lora-dropout 0.2",
        pytest.param(f"{SFT} --optimizer sgd --momentum 0.9", marks=pytest.mark.slow),
        pytest.param("dpo --data pairs.jsonl --batch-size 1 --lr 1e-2", marks=pytest.mark.slow),
        f"{GRPO} --steps-per-rollout 2",
        pytest.param(f"ppo {RL} --lr 1e-2", marks=pytest.mark.slow),
    ],
    ids=["lora", "sgd", "dpo", "grpo", "ppo"],
)
def test_resuming_takes_the_same_path(cli, line, stop):
    straight = cli.run(f"{line} --steps 6", "straight")
    cli.run(f"{line} --steps {stop} --save-every 1")
    assert main([line.split()[0], "--resume", "--output", "run", "--steps", "6"]) == 0
    assert untimed(cli.rows("run/metrics.jsonl")) == untimed(straight)
    assert torch.equal(saved(cli, "run"), saved(cli, "straight"))
    if "reward" in line:
        assert cli.rows("run/samples.jsonl") == cli.rows("straight/samples.jsonl")


@pytest.mark.slow
@pytest.mark.parametrize(("before", "after"), [(2, 1), (1, 2), (3, 2)])
def test_saved_on_some_ranks_and_resumed_on_others(cli, before, after):
    line = f"{SFT} --dtype float64 --save-every 2"
    straight = cli.run(f"{line} --steps 4", "straight")
    assert command(cli, before, f"{line} --steps 2", "run") == [0] * before
    assert command(cli, after, f"{line} --steps 4 --resume", "run") == [0] * after
    assert untimed(cli.rows("run/metrics.jsonl")) == [approx(row) for row in untimed(straight)]
    assert formulas.distance(saved(cli, "run"), saved(cli, "straight")) < 1e-10


def test_a_changed_setting_that_matters_is_named(cli):
    line = f"{SFT} --steps 2 --save-every 2 --lr-decay cosine"
    cli.run(line)
    assert "--lr was 0.01, and is now 0.02" in cli.error(f"{line} --resume --output run --lr 0.02")
    assert "--steps was 2, and is now 5" in cli.error(f"{line} --resume --output run --steps 5")
    assert len(cli.run(f"{line} --resume --micro-batch-tokens 7")) == 2
    cli.write("d.jsonl", [{"text": "other"}])
    assert "contents of --data differ" in cli.error(f"{line} --resume --output run")
    cli.run(f"{SFT} --steps 1", "unsaved")
    assert "no checkpoint" in cli.error(f"{SFT} --steps 2 --resume --output unsaved")


@pytest.mark.slow
@pytest.mark.parametrize(("size", "number"), [(1, signal.SIGINT), (2, signal.SIGTERM)])
def test_a_signal_saves_before_leaving(cli, size, number):
    def interrupt(processes):
        wait_for_steps(cli, "run", 2)
        os.kill(processes[-1].pid, number)

    assert command(cli, size, f"{SFT} --steps 9999", "run", interrupt) == [128 + number] * size
    steps = len(cli.rows("run/metrics.jsonl"))
    assert [path.name for path in (cli.path / "run/checkpoints").iterdir()] == [f"step-{steps}"]
    assert len(cli.run(f"{SFT} --steps {steps + 1} --resume")) == steps + 1
    assert "no checkpoint" not in cli.stderr


@pytest.mark.slow
def test_kill_9_at_twenty_random_moments(cli):
    line, chance = f"{SFT} --steps 12 --save-every 1 --eval-data d.jsonl --eval-every 5", random.Random(0)
    straight, during_a_save = cli.run(line, "straight"), 0
    for trial in range(20):
        output = f"run{trial}"

        def kill(processes, output=output, trial=trial):
            if trial:  # the first is killed while it loads
                wait_for_steps(cli, output, chance.randint(1, 12))
            time.sleep(chance.uniform(0, 0.04))
            processes[0].kill()

        command(cli, 1, line, output, kill)
        during_a_save += (cli.path / output / "checkpoints/.isograd-step.draft").exists()
        assert untimed(cli.run(f"{line} --resume", output)) == untimed(straight)
        assert digest(cli, output) == digest(cli, "straight")
    assert during_a_save


def test_a_full_disk_leaves_the_last_checkpoint_whole(cli):
    line = f"{SFT} --save-every 2"
    cli.run(f"{line} --steps 5", "straight")
    cli.run(f"{line} --steps 2")

    def with_little_room(_):
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, 40_000))  # enough for the model, not for a checkpoint
        return cli.error(f"{line} --steps 5 --resume --output run")

    assert "cannot save the checkpoint" in on_ranks(1, with_little_room)[0]
    assert [path.name for path in (cli.path / "run/checkpoints").iterdir()] == ["step-2"]
    assert len(cli.run(f"{line} --steps 5 --resume")) == 5
    assert digest(cli, "run") == digest(cli, "straight")


@pytest.mark.slow
@pytest.mark.parametrize(
    "line",
    [f"{SFT} --batch-size 7", f"{GRPO} --batch-size 3 --correction token --correction-normalize"],
    ids=["sft", "grpo"],
)
def test_bitwise_gives_one_hash(cli, line):
    rows = cli.rows("d.jsonl")
    cli.write("d.jsonl", [row | {"weight": 0.1 + index / 7} for index, row in enumerate(rows)])
    outputs = []
    for size, budget in [(1, 16), (1, 4000), (2, 16), (2, 4000), (3, 16), (3, 4000)]:
        outputs.append(f"run-{size}-{budget}")
        assert (
            command(cli, size, f"{line} --bitwise --steps 4 --micro-batch-tokens {budget}", outputs[-1]) == [0] * size
        )
    command(cli, 2, f"{line} --bitwise --steps 2 --save-every 2", "resumed")
    command(cli, 1, f"{line} --bitwise --steps 4 --resume", "resumed")
    assert len({digest(cli, output) for output in [*outputs, "resumed"]}) == 1
    logs = [untimed(cli.rows(f"{output}/metrics.jsonl")) for output in [*outputs, "resumed"]]
    assert all(log == logs[0] for log in logs)

    plain = [cli.run(f"{line} --steps 4 --micro-batch-tokens {budget}", f"plain{budget}") for budget in (16, 4000)]
    assert digest(cli, "plain16") != digest(cli, "plain4000")
    assert plain[0][0]["grad_norm"] == approx(logs[0][0]["grad_norm"], rel=1e-5)


def test_bitwise_refuses_what_it_cannot_cover(cli):
    assert "does not cover context_parallel" in cli.error(f"{SFT} --bitwise --context-parallel 2")
    assert "does not cover lora_dropout" in cli.error(f"{SFT} --bitwise --lora-rank 2 --lora-dropout 0.1")
    x = torch.ones(1, requires_grad=True)
    ledger = Ledger([x], bitwise=True)
    ledger.backward(Term(3e9 * x, Tokens([1])))
    with pytest.raises(InputError, match="overflows"):
        ledger.settle()
    ledger = Ledger([x], bitwise=True)
    ledger.backward(Term(torch.nan * x, Tokens([1])))
    assert torch.tensor(ledger.settle()["grad_norm"]).isnan()

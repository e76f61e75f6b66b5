"""However a run ends early, its steps are kept, and --resume goes on as if nothing had happened."""

import os
import shutil
import signal
from pathlib import Path

import pytest
from forking import on_ranks
from runs import command, digest, untimed, write_files
from transformers import PreTrainedModel

SFT = "sft --data d.jsonl --batch-size 4 --lr 1e-2"
GRPO = "grpo --data prompts.jsonl --reward r.py:f --max-new-tokens 6 --batch-size 1 --group-size 4 --lr 1e-2 --steps 5"
REWARD = """
import asyncio, os, signal, sys, time

def cancel():
    raise asyncio.CancelledError

def f(completions, trainer_state):
    if {when}:
        {action}
    return [len(set(text)) for text in completions]
"""
LOSS = """
import os, isograd

def f(tokens):
    if os.path.exists("run/speed.jsonl") and len(open("run/speed.jsonl").readlines()) == 3 and {when}:
        exit()
    {body}
"""


@pytest.fixture
def cli(cli):
    return write_files(cli)


def write_reward(cli, action="pass", when="trainer_state.global_step == 3"):
    cli.write("r.py", REWARD.format(when=when, action=action))


def assert_resumes_as_undisturbed(cli, line, saved_step):
    assert os.listdir("run/checkpoints") == [f"step-{saved_step}"]
    resumed = cli.run(f"{line} --resume")
    notices = cli.stderr
    assert untimed(resumed) == untimed(cli.run(line, "straight"))
    assert digest(cli, "run") == digest(cli, "straight")
    if Path("run/samples.jsonl").exists():
        assert cli.rows("run/samples.jsonl") == cli.rows("straight/samples.jsonl")
    return notices


@pytest.mark.parametrize(
    ("action", "message"),
    [
        ("1 / 0", "r.py:f raised ZeroDivisionError at r.py, line 9"),
        ("sys.exit()", "r.py:f raised SystemExit at r.py, line 9"),
        ("cancel()", "r.py:f raised CancelledError at r.py, line 5"),
    ],
)
def test_a_reward_fails_and_is_fixed(cli, action, message):
    write_reward(cli, action)
    assert message in cli.error(f"{GRPO} --output run")
    assert Path("run/model/model.safetensors").exists()
    write_reward(cli)
    assert "note: the code of f has changed" in assert_resumes_as_undisturbed(cli, GRPO, 3)


@pytest.mark.parametrize("step", [pytest.param(1, marks=pytest.mark.slow), 3, pytest.param(5, marks=pytest.mark.slow)])
def test_an_evaluation_fails_within_a_rollout(cli, step):
    line = f"{GRPO} --steps-per-rollout 2 --rollout-epochs 2 --kl-coef 0.1 --eval-data prompts.jsonl --eval-every 1"
    line += " --lora-rank 2 --lora-dropout 0.1"
    write_reward(cli, "1 / 0", f"trainer_state.global_step == {step} and len(completions) == 3")
    cli.error(f"{line} --output run")
    assert len(cli.rows("run/metrics.jsonl")) == step
    write_reward(cli)
    assert_resumes_as_undisturbed(cli, line, step)


def test_a_run_that_failed_in_its_last_short_rollout_can_be_made_longer(cli):
    line = f"{GRPO} --steps-per-rollout 2 --eval-data prompts.jsonl"
    write_reward(cli, "1 / 0", "trainer_state.global_step == 5")
    cli.error(f"{line} --output run")
    write_reward(cli)
    assert [row["step"] for row in cli.run(f"{line} --resume --steps 8")] == list(range(1, 9))
    trained = [row["step"] for row in cli.rows("run/samples.jsonl") if row["split"] == "train"]
    assert trained == sorted([*range(1, 9)] * 4)


@pytest.mark.slow
def test_a_reward_fails_on_two_ranks(cli):
    write_reward(cli, "sys.exit(0)")
    assert all("raised SystemExit" in message for message in command(cli, 2, f"{GRPO} --bitwise", "run"))
    write_reward(cli)
    assert_resumes_as_undisturbed(cli, f"{GRPO} --bitwise", 3)


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 2])
def test_a_loss_fails_on_one_rank_and_is_fixed(cli, size):
    line, body = f"{SFT} --steps 5 --loss m.py:f", "return isograd.Term(-tokens['logprobs'], tokens)"
    cli.write("m.py", LOSS.format(when=f"os.environ['RANK'] == '{size - 1}' and tokens['logprobs'].any()", body=body))
    assert all("m.py:f raised SystemExit at m.py, line 6" in message for message in command(cli, size, line, "run"))
    assert os.listdir("run/checkpoints") == ["step-3"]
    cli.write("m.py", LOSS.format(when="False", body=body))
    resumed = untimed(cli.run(f"{line} --resume"))
    assert resumed == [pytest.approx(row, rel=1e-4) for row in untimed(cli.run(line, "straight"))]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP", "SIGUSR1"])
def test_a_signal_within_a_rollout(cli, name):
    line = f"{GRPO} --steps-per-rollout 2"
    write_reward(cli, f"os.kill(os.getpid(), signal.{name})", "trainer_state.global_step == 2")

    def run(rank):
        signal.signal(signal.SIGHUP, signal.SIG_DFL)  # nohup leaves it ignored
        return cli.call(f"{line} --output run")

    assert on_ranks(1, run) == [128 + getattr(signal, name)]
    write_reward(cli)
    assert_resumes_as_undisturbed(cli, line, 3)


@pytest.mark.slow
@pytest.mark.parametrize(("signals", "code"), [(["SIGINT", "SIGINT"], 130), (["SIGTERM"], 143)])
def test_a_signal_ends_a_reward_that_hangs(cli, monkeypatch, signals, code):
    monkeypatch.setattr("isograd.runtime.signals._GRACE_SECONDS", 0.2)
    write_reward(cli, "; ".join([*(f"os.kill(os.getpid(), signal.{name})" for name in signals), "time.sleep(600)"]))
    assert on_ranks(1, lambda _: cli.call(f"{GRPO} --output run")) == [code]
    write_reward(cli)
    assert_resumes_as_undisturbed(cli, GRPO, 3)


def during_the_export(monkeypatch, action):
    save = PreTrainedModel.save_pretrained
    monkeypatch.setattr(PreTrainedModel, "save_pretrained", lambda *a, **k: action() or save(*a, **k))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_lets_the_final_export_finish(cli, monkeypatch, number):
    cli.run(SFT, "straight")
    during_the_export(monkeypatch, lambda: os.kill(os.getpid(), number) or os.kill(os.getpid(), number))
    assert command(cli, 1, SFT, "run") == [0]
    assert digest(cli, "run") == digest(cli, "straight")


def test_a_failed_export_leaves_a_checkpoint(cli, monkeypatch):
    with monkeypatch.context() as patch:
        during_the_export(patch, lambda: open("/dev/full", "wb", buffering=0).write(b"x"))  # noqa: SIM115
        assert f"cannot write {cli.path}/run/model: No space left" in cli.error(f"{SFT} --output run")
    assert not list(Path("run").glob("model*"))
    assert_resumes_as_undisturbed(cli, SFT, 3)


def test_a_resume_writes_the_merged_model_that_a_kill_prevented(cli, monkeypatch):
    line = f"{SFT} --lora-rank 2 --merge-lora"
    cli.run(line, "straight")
    with monkeypatch.context() as patch:
        during_the_export(patch, lambda: os.kill(os.getpid(), signal.SIGKILL))
        command(cli, 1, line, "run")
    assert Path("run/model").exists() and not Path("run/merged").exists()
    cli.run(f"{line} --resume")
    merged = [Path(run, "merged/model.safetensors").read_bytes() for run in ("run", "straight")]
    assert merged[0] == merged[1]


def test_a_resume_writes_a_missing_model(cli):
    cli.run(f"{SFT} --save-every 2")
    before = digest(cli, "run")
    shutil.rmtree("run/model")
    cli.run(f"{SFT} --resume")
    assert digest(cli, "run") == before and "step 3/3" not in cli.stderr

"""A run leaves no task running, no secret in its files or trackers, and the caller's own tracker as it was."""

import asyncio
import sys
from pathlib import Path

import pytest

import isograd
from isograd.runtime.redaction import redact

SECRET = "hunter2hunter2"
STEP = {"data": [{"prompt": "Go:"}], "steps": 1, "batch_size": 1, "group_size": 2, "max_new_tokens": 1, "output": "run"}


class Room:
    def reset(self, **record): ...


@pytest.mark.filterwarnings("ignore::isograd.Notice")
@pytest.mark.parametrize("role", ["reward", "reward with env", "agent"])
def test_a_run_cancels_the_tasks_that_failed_code_has_left(cli, role):
    tasks = []

    async def fail(*_):
        tasks.append(asyncio.ensure_future(asyncio.sleep(600)))
        raise OSError("the judge is down")

    async def reward(completions):
        await fail()

    options = {
        "reward": {"reward": reward},
        "reward with env": {"reward": reward, "env": Room},
        "agent": {"agent": fail},
    }
    with pytest.raises(isograd.InputError, match="the judge is down"):
        isograd.grpo(model=cli.model, **STEP, **options[role])
    assert tasks and all(task.cancelled() for task in tasks)


@pytest.mark.parametrize(
    "text",
    [
        "Incorrect API key provided: {}.",
        "no answer from https://me:{}x@judge.example/v1",
        "404 for https://judge.example/v1?alt=json&key=x{}",
        "{{'Authorization': 'Bearer x{}'}}",
        "Client(api_key='x{}')",
        '{{"hub_token": "x{}"}}',
        "x-api-key: x{}",
        "api_key = 'p@ss {}!'",
        "login(token=x{})",
        "Authorization: Basic x{}",
        "no such key as sk-proj-X1{}",
    ],
)
def test_secrets_are_redacted(monkeypatch, text):
    if text.startswith("Incorrect"):
        monkeypatch.setenv("JUDGE_API_KEY", SECRET)
    assert "hunter" not in redact(text.format(SECRET))


def test_other_text_is_not(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "EMPTY")
    text = "EMPTY reply at https://example.org/a@b with max_tokens=5, pad_token=None, key 'answer', api_key: required"
    assert redact(text) == text


def test_a_failure_is_logged_without_the_key_that_it_quotes(cli, monkeypatch):
    monkeypatch.setenv("SANDBOX_API_KEY", SECRET)
    room = "import os\nclass Room:\n    def get_reward(self): return 1\n    def reset(self, ok):\n"
    cli.write("r.py", room + "        assert ok, f\"401 for {os.environ['SANDBOX_API_KEY']}\"")
    cli.write("d.jsonl", [{"prompt": "Go", "ok": True}, {"prompt": "Go on", "ok": False}])
    cli.run("grpo --data d.jsonl --env r.py:Room --steps 1 --batch-size 2 --group-size 2 --max-new-tokens 1")
    for text in (cli.stderr, Path("run/samples.jsonl").read_text()):
        assert "401 for ***" in text and SECRET not in text


def test_weights_and_biases_gets_a_run_of_its_own_and_no_secret(cli, monkeypatch):
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_RUN_ID": "callers"}
    for name, value in (offline | {f"WANDB_{x}_DIR": str(cli.path) for x in ("CACHE", "CONFIG", "DATA")}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(sys, "argv", ["train.py", "--hub-token", SECRET])
    import wandb

    try:
        callers = wandb.init(dir=cli.path, settings=wandb.Settings(console="off"))
        for _ in range(5):
            callers.log({"own": 0.125})
        rows = isograd.sft(model=cli.model, data=[{"text": "Go on"}], steps=2, trackers=["wandb"], output="run").metrics
        assert wandb.run is callers
        wandb.log({"own": 0.6251})
        callers.finish()
    finally:
        wandb.teardown()
    (theirs,), (ours,) = (Path(folder).glob("wandb/offline-run-*/*.wandb") for folder in (".", "run"))
    assert b"0.6251" in theirs.read_bytes() and b"grad_norm" not in theirs.read_bytes()
    assert all(repr(row["loss"]).encode() in ours.read_bytes() for row in rows)
    assert not [file for file in Path("run").rglob("*") if file.is_file() and SECRET.encode() in file.read_bytes()]

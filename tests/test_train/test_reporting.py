"""What a person sees: inspect, progress, alarms, the picture, trackers."""

import sys
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from isograd.train.reporting import trackers
from isograd.train.reporting.alarms import Alarms

ROWS = [{"prompt": "Q" * size, "completion": "abcd"} for size in (1, 2, 7, 20)]


def test_inspect_shows_what_is_scored_and_what_is_lost(cli, monkeypatch):
    monkeypatch.setattr("isograd.loading.pretrained.Pretrained.weights", lambda *_, **__: pytest.fail("weights"))
    cli.write("c.yaml", f"method: sft\nlr: 1\nno_shuffle: true\nmax_length: 10\ndata: {cli.write('d.jsonl', ROWS)}")
    assert cli.call("inspect --config c.yaml") == 0, cli.stderr
    assert "d.jsonl: 4 records (prompt and completion), as read by isograd sft" in cli.stdout
    assert "\nQ⟦abcd<|end|>⟧\n" in cli.stdout and "\nQQQQQQQ⟦abc⟧\n" in cli.stdout
    assert "cuts 2 of 4 records, and loses 7 of 20 scored tokens (35.0%). 1 records have none" in cli.stdout
    lengths = next(line for line in cli.stdout.splitlines() if "uncut" in line)
    assert [int(word) for word in lengths.split() if word.isdigit()] == [6, 7, 25, 25, 25, 50]


@pytest.mark.parametrize(
    ("record", "shown"),
    [
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, "a⟦b<|end|>⟧\na⟦c<|end|>⟧"),
        ({"prompt": [{"role": "user", "content": "a"}]}, "<|start|>user\na<|end|>\n<|start|>assistant\n"),
    ],
)
def test_inspect_guesses_the_method(cli, record, shown):
    assert cli.call(f"inspect --data {cli.write('d.jsonl', [record])}") == 0, cli.stderr
    assert shown in cli.stdout


@pytest.mark.slow
def test_on_a_terminal_data_stays_text_and_there_is_a_bar(cli, monkeypatch):
    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm", "NO_COLOR": "", "COLUMNS": "120"}.items():
        monkeypatch.setenv(name, value)
    cli.write("d.jsonl", [{"prompt": "[red]:smile:", "completion": "\x1b[2J\x9b\u202e\r"}])
    assert cli.call("inspect --data d.jsonl --model HuggingFaceTB/SmolLM2-135M-Instruct") == 0
    assert "[red]:smile:\x1b[0m\x1b[1;32m\\u001b[2J\\u009b\\u202e\\u000d<|im_end|>" in cli.stdout
    cli.run("sft --data d.jsonl --steps 2")
    assert "━" in cli.stderr and "tokens/s  0:00:00 left" in cli.stderr and "step 1/2" not in cli.stderr


def alarms(**series):
    watcher, columns = Alarms(), zip(*series.values(), strict=True)
    rows = [
        {"step": n, "tokens": 5, "grad_norm": 1} | dict(zip(series, x, strict=True)) for n, x in enumerate(columns, 1)
    ]
    return [(row["step"], text) for row in rows for text in watcher.after(row)]


@pytest.mark.parametrize(
    ("series", "step", "words"),
    [
        ({"grad_norm": [2, 3, 1, 1e-3, 1e-4, 1e-4, 1e-5]}, 6, "collapsed to 1.0e-04, from 2.0e+00"),
        ({"grad_norm": [0, 0, 0]}, 3, "collapsed"),
        ({"no_signal_frac": [0.5, 1, 1, 1, 1], "grad_norm": [1, 0, 0, 0, 0]}, 4, "no group has a signal"),
        ({"truncated_frac": [0, 0.2, 0.9, 0.9, 1]}, 4, "most samples (67%) hit the length limit"),
        ({"truncated_frac": [1, 1], "turns": [3, 3]}, 1, "truncated. Raise whichever of --max-turns"),
        ({"mismatch_k3": [1e-3, 2e-3, 1e-3, 3e-3, 9e-3, 2e-2]}, 6, "mismatch is growing"),
    ],
)
def test_an_alarm_is_raised_once(series, step, words):
    ((when, text),) = alarms(**series)
    assert when == step and words in text


def test_a_healthy_run_raises_none():
    noisy = {
        "grad_norm": [9, 0, 1, 0.1, 0.2],
        "no_signal_frac": [0, 1, 1, 0.7, 1],
        "truncated_frac": [0.4, 0.5, 0, 0.9, 0],
    }
    assert not alarms(**noisy, mismatch_k3=[1e-11, 1e-12, 1e-11, 1e-9, 1e-8])


def test_a_run_warns_in_plain_lines_and_logs_its_warnings(cli):
    cli.write("r.py", "def f(completions): return [1] * len(completions)")
    cli.run(
        f"grpo --data {cli.write('d.jsonl', ROWS)} --eval-data d.jsonl --reward r.py:f --max-new-tokens 2 --steps 3"
    )
    for words in ("step 2/3  loss", "warning: at step 1, no group has a signal", "warning: at step 1, most samples"):
        assert cli.stderr.count(words) == 1
    assert "\x1b" not in cli.stderr
    assert [(row["step"], row["text"][:8]) for row in cli.rows("run/alarms.jsonl")] == [
        (1, "no group"),
        (1, "most sam"),
    ]


@pytest.mark.slow
def test_trackers_get_the_metrics(cli, monkeypatch):
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_CONSOLE": "off"}
    for name, value in (offline | {f"WANDB_{x}_DIR": str(cli.path) for x in ("CACHE", "CONFIG", "DATA")}).items():
        monkeypatch.setenv(name, value)
    line = f"sft --data {cli.write('d.jsonl', ROWS)} --save-every 2 --trackers tensorboard"
    cli.run(f"{line} wandb --steps 2")
    rows = cli.run(f"{line} --steps 3 --resume")
    scalars = EventAccumulator("run/tensorboard").Reload().Scalars("loss")
    assert [(x.step, x.value) for x in scalars] == [(row["step"], pytest.approx(row["loss"])) for row in rows]
    sys.modules["wandb"].teardown()
    (stored,) = Path("run/wandb").glob("offline-run-*/*.wandb")
    assert all(repr(row["loss"]).encode() in stored.read_bytes() for row in rows[:2])


def test_a_tracker_that_fails_does_not_end_the_run(cli, monkeypatch):
    monkeypatch.setattr(trackers._TensorBoard, "log", lambda *_: 1 / 0)
    assert len(cli.run(f"sft --data {cli.write('d.jsonl', ROWS)} --steps 2 --trackers tensorboard")) == 2
    assert "goes on without it" in cli.stderr

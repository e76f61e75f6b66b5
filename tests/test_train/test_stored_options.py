"""config.yaml holds all that was resolved, so that no later default can change a repeat or a resume."""

from pathlib import Path

import pytest
import yaml
from runs import RL, digest, write_files

import isograd
from isograd.cli import parse
from isograd.config.options.method import MethodConfig
from isograd.config.options.online import GRPOConfig

GRPO = f"grpo {RL} --batch-size 2 --group-size 4 --rollout-epochs 2"


@pytest.fixture
def cli(cli):
    return write_files(cli)


def stored(run="run"):
    return yaml.safe_load(Path(run, "config.yaml").read_text())


@pytest.mark.parametrize(
    ("line", "lr"),
    [
        ("sft", 1e-5),
        ("sft --lora-rank 2", 1e-4),
        ("reward", 1e-5),
        ("dpo", 1e-6),
        ("kto --lora-rank 2", 1e-5),
        ("grpo --reward math", 1e-6),
        ("ppo --reward math", 1e-6),
        ("distill --teacher t", 1e-6),
    ],
)
def test_the_default_learning_rates(line, lr):
    assert parse([*line.split(), "--model", "m", "--data", "d"])[1].lr == lr


def test_the_defaults_that_apply_are_stored_and_the_main_ones_shown(cli):
    cli.run(f"{GRPO} --steps 1")
    assert f"Batch size: 2. Learning rate: 1e-06. Run folder: {cli.path}/run" in cli.stderr
    expected = {"objective": "ppo", "clip_low": 0.2, "clip_high": 0.2, "baseline": "mean", "scale": "group_std"}
    assert stored().items() >= (expected | {"isograd_version": isograd.__version__, "adam_eps": 1e-8}).items()
    assert stored().keys().isdisjoint({"tau_pos", "gamma", "singleton", "kl_estimator", "entropy_coef", "beta"})


def test_a_later_default_changes_neither_a_repeat_nor_a_resume(cli, monkeypatch):
    cli.run(f"{GRPO} --steps 3", "straight")
    cli.run(f"{GRPO} --steps 2 --save-every 2")
    defaults = GRPOConfig.defaults
    monkeypatch.setattr(GRPOConfig, "defaults", lambda self: defaults(self) | {"scale": "none", "adam_eps": 0.1})
    monkeypatch.setattr(MethodConfig, "default_lr", (1.0, 1.0))
    cli.run(f"{GRPO} --steps 3", "later")
    cli.run("grpo --config straight/config.yaml", "repeat")
    cli.run(f"{GRPO} --steps 3 --resume --config {cli.write('own.yaml', 'seed: 0')}")
    assert digest(cli, "run") == digest(cli, "repeat") == digest(cli, "straight") != digest(cli, "later")


def test_a_stored_default_is_not_in_the_way_of_another_flag_and_can_be_edited(cli):
    cli.run(f"{GRPO} --steps 1")
    cli.run("grpo --config run/config.yaml --objective sapo --advantage return --optimizer sgd", "other")
    assert stored("other")["tau_neg"] == 1.05 and "clip_low" not in stored("other")
    Path("run/config.yaml").write_text(Path("run/config.yaml").read_text().replace("clip_high: 0.2", "clip_high: 0.3"))
    assert parse(["grpo", "--config", "run/config.yaml"])[1].loss_parameters() == {"clip_high": 0.3}


def test_none_on_a_resume_switches_off_what_may_change_and_keeps_the_rest(cli):
    cli.run("sft --data d.jsonl --eval-data d.jsonl --lr 0.5 --steps 1 --save-every 1")
    last = isograd.sft(output="run", resume=True, steps=2, eval_data=None, lr=None).metrics[-1]
    assert last["lr"] == 0.5 and "eval_loss" not in last

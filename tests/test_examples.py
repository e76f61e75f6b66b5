"""Every file in examples/ runs, on a tiny model."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from serving import Server

from isograd.demo import addition

EXAMPLES = Path(__file__).parents[1] / "examples"


def run_script(monkeypatch, name, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")


@pytest.fixture
def with_sums(cli, monkeypatch):
    (cli.path / "examples").symlink_to(EXAMPLES)
    run_script(monkeypatch, "sums.py")
    for file in (cli.path / "runs/sums").iterdir():
        file.write_text("".join(file.read_text().splitlines(keepends=True)[:8]))
    return cli


@pytest.mark.parametrize("file", sorted(EXAMPLES.glob("*.yaml")), ids=lambda file: file.name)
def test_config(with_sums, file):
    command = file.read_text().splitlines()[1].partition("isograd ")[2]
    rows = with_sums.run(f"{command} --steps 2" + f" --teacher {with_sums.model}" * ("distill" in command))
    assert len(rows) == 2
    assert "eval_loss" in rows[-1]
    assert "note:" not in with_sums.stderr


def test_the_examples_sums_are_the_demos(tmp_path, monkeypatch):
    run_script(monkeypatch, "sums.py", tmp_path / "example")
    addition.write(tmp_path, seed=0)
    for name in ("train.jsonl", "held_out.jsonl"):
        assert (tmp_path / "example" / name).read_text() == (tmp_path / name).read_text()


def test_own_loss(with_sums):
    (row,) = with_sums.run("sft --config examples/sft.yaml --loss examples/own_loss.py:focal --steps 1")
    assert row["loss"] == row["focal"] > row["doubt"] > 0


def test_own_loop(model_dir, monkeypatch, capsys):
    run_script(monkeypatch, "own_loop.py", model_dir)
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 3
    assert len({line.partition(": ")[2] for line in lines}) == 1


@pytest.mark.slow
def test_tinker_loop(model_dir, tmp_path):
    with Server(model_dir, tmp_path / "state") as server:
        command = [sys.executable, EXAMPLES / "tinker_loop.py", "2"]
        environment = os.environ | {"TINKER_BASE_URL": server.url}
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert "step 2" in result.stdout, result.stderr

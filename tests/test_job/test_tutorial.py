"""The tutorial's commands and its program run as they are written, on a tiny model."""

import io
import runpy
import shlex

import pytest
import tiny
import torch
from job import adapted, logits, stock
from manual import ROOT, blocks

from isograd.cli import main


@pytest.mark.slow
def test_the_tutorial(cli, monkeypatch, capsys):
    text = (ROOT / "docs/tutorial.md").read_text()
    lines = "".join(blocks(text, "sh")).splitlines()
    assert len(lines) == 7
    for line in lines:
        piped, _, command = line.replace(tiny.SMOL, str(cli.model)).rpartition(" | ")
        program, *arguments = shlex.split(command)
        monkeypatch.setattr("sys.stdin", io.StringIO(" ".join(shlex.split(piped)[1:])))
        if program == "python":
            runpy.run_path(str(ROOT / arguments[0]))
        else:
            assert main(arguments) == 0, capsys.readouterr().err
    assert "pass@4" in capsys.readouterr().out

    for stage in ("sft", "dpo"):
        rows = cli.rows(f"tutorial/{stage}/metrics.jsonl")
        assert rows[-1]["eval_loss"] != rows[0]["initial_eval_loss"]
    exported = logits(stock("tutorial/adder"))
    torch.testing.assert_close(exported, logits(adapted(cli.model, "tutorial/grpo/best")), atol=1e-4, rtol=0)
    assert not torch.allclose(exported, logits(stock(cli.model)), atol=1e-2)

    (program,) = blocks(text, "python")
    exec(program, names := {})
    torch.testing.assert_close(logits(names["adder"].model), exported)

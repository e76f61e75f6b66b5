"""The loss and the method that CONTRIBUTING.md shows work as it says."""

import importlib
import re
from types import SimpleNamespace

import pytest
import torch
from manual import ROOT, blocks
from runs import RL, write_files
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from isograd import Tokens, losses
from isograd.config.commands import COMMANDS
from isograd.train.methods.registry import METHODS

PAGE = (ROOT / "CONTRIBUTING.md").read_text()
LOSS, METHOD = blocks(PAGE, "python")


def test_the_loss_equals_the_formula_that_is_given_for_its_test(monkeypatch):
    exec(LOSS, names := {"__name__": __name__})
    monkeypatch.setitem(importlib.import_module("isograd.losses.named")._SURROGATES, "damped", names["Damped"])
    objective, parameters, formula = eval(re.search(r'`"damped":\s+(\([^`]*\))`', PAGE)[1])
    x = SimpleNamespace(p=torch.tensor([-1.0, -2.0, -3.0]), A=torch.tensor([2.0, -1.0, 0.5]))
    (term,) = losses.named(objective, **parameters)(Tokens([1, 1, 1], logprobs=x.p, advantages=x.A)).values()
    assert term.values.tolist() == pytest.approx(formula(x).tolist()) == [2.0, -0.6, 1.5]


@pytest.fixture
def best_of(cli, monkeypatch):
    cli.write("best_of.py", METHOD)
    monkeypatch.syspath_prepend(cli.path)
    module = importlib.import_module("best_of")
    monkeypatch.setitem(COMMANDS, "best-of", (module.BestOfConfig, "train.run"))
    monkeypatch.setitem(METHODS, "best-of", module.BestOf)
    return write_files(cli)


def test_the_methods_update_is_cross_entropy_on_the_best_replies(best_of):
    cli = best_of
    settings = "--keep 2 --group-size 5 --steps 1 --optimizer sgd --lr 1 --max-grad-norm 1e9 --micro-batch-tokens 40"
    cli.run(f"best-of {RL} {settings}")

    model, tokenizer = AutoModelForCausalLM.from_pretrained(cli.model), AutoTokenizer.from_pretrained(cli.model)
    samples, nlls = cli.rows("run/samples.jsonl"), []
    for group in range(3):
        replies = [sample for sample in samples if sample["group"] == group]
        for sample in sorted(replies, key=lambda sample: -sample["reward"])[:2]:
            prompt, reply = tokenizer(sample["prompt"]).input_ids, sample["completion_ids"]
            logits = model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
            nlls.append(torch.nn.functional.cross_entropy(logits, torch.tensor(reply), reduction="none"))
    torch.cat(nlls).mean().backward()

    trained = load_file("run/model/model.safetensors")
    for name, weight in model.named_parameters():
        torch.testing.assert_close(trained[name], weight - weight.grad, atol=1e-5, rtol=0)


def test_the_method_resumes_and_checks_its_option(best_of):
    whole = best_of.run(f"best-of {RL} --steps 2", "whole")
    best_of.run(f"best-of {RL} --steps 1 --save-every 1")
    assert "keep" in best_of.error("best-of --resume --steps 2 --keep 3 --output run")
    assert [row["loss"] for row in best_of.run("best-of --resume --steps 2")] == [row["loss"] for row in whole]

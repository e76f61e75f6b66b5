"""What a release promises: its public names, the formats that it stores, and a package that installs."""

import importlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import torch
from safetensors.torch import load_file

import isograd
from isograd.runs.manifest import Manifest
from tools.api_page import PUBLIC
from tools.generate import GENERATED

ROOT = Path(__file__).parents[1]
STORED = ROOT / "tests/data/stored"


def test_the_api_page_lists_each_modules_all_and_the_generated_files_are_current():
    for module, sections in PUBLIC.items():
        hidden_from_star = ["eval"] if module == "isograd" else []
        listed = " ".join(sections.values()).split()
        assert sorted(listed) == sorted(importlib.import_module(module).__all__ + hidden_from_star)
    outdated = [path for path, text_of in GENERATED.items() if (ROOT / path).read_text("utf-8") != text_of()]
    assert not outdated, "run: make generated"


@pytest.fixture
def stored(cli):
    """Files in each stored format, whose number ends their name. They never change: a new format gets its own."""
    shutil.copytree(STORED, cli.path, dirs_exist_ok=True)
    for pattern in ("*/config.yaml", "*/.isograd.json", "*/checkpoints/*/state.json", "*/adapter_config.json"):
        for file in cli.path.glob(pattern):
            file.write_text(file.read_text().replace("HERE", str(cli.path)))
    cli.model = cli.path / "base"
    return json.loads((STORED / "expected.json").read_text())


@pytest.mark.parametrize("run", ["run-1", "lora-run-1", "killed-run-2"])
def test_a_stored_run_continues_as_it_would_have(cli, stored, run):
    rows = cli.run("sft --resume --steps 4", run)
    assert rows[:2] == cli.rows(STORED / run / "metrics.jsonl")[:2]
    assert [row["loss"] for row in rows] == pytest.approx(stored[run], rel=1e-5)


def test_a_stored_result_gives_its_loss_and_knows_its_base(cli, stored):
    assert isograd.eval(model="adapter-1", data="data.jsonl")["loss"] == pytest.approx(stored["adapter-1"], rel=1e-5)
    shutil.rmtree("base")
    tiny.save("base", seed=1, num_hidden_layers=1)
    assert "is not the model that the adapter" in cli.error("export --model adapter-1")


def test_a_stored_run_keeps_its_chat_template(cli, stored):
    cli.write("other.jinja", tiny.CHATML + "!")
    assert "--chat-template was None" in cli.error("sft --resume --steps 4 --output run-1 --chat-template other.jinja")


def test_a_run_stored_within_a_rollout_keeps_its_supports(cli, stored):
    """The values are those of a run that was not interrupted."""
    rows = cli.run("grpo --resume", "supports-run-3")
    right = json.loads((STORED / "supports-run-3.json").read_text())
    assert [[row["grad_norm"], row["ratio_mean"]] for row in rows] == [pytest.approx(row, rel=1e-4) for row in right]


def test_a_run_stored_within_a_rollout_continues_as_it_would_have(cli, stored):
    """Its checkpoint holds the batches of steps 2 and 3, so nothing is sampled."""
    assert Manifest(cli.path / "rollout-run-2").recipe["settings"]["method"] == "grpo"
    rows = cli.run("grpo --resume", "rollout-run-2")
    assert "note:" not in cli.stderr
    assert rows[:1] == cli.rows(STORED / "rollout-run-2/metrics.jsonl")
    assert [row["grad_norm"] for row in rows] == pytest.approx(stored["rollout-run-2"], rel=1e-4)
    assert cli.rows("rollout-run-2/samples.jsonl") == cli.rows(STORED / "rollout-run-2/samples.jsonl")


@pytest.mark.slow
def test_a_stored_server_checkpoint_continues_as_it_would_have(cli, stored):
    from serving import Server, datum, step

    with Server("base", "state-1") as server:
        client = server.service().create_training_client_from_state_with_optimizer(stored["path"]).result()
        data = [datum(tiny.ragged()[1], weights=1)]
        losses = [step(client, [data], learning_rate=0.05, eps=1e-8, beta1=0.9, beta2=0.9)[1]["loss"] for _ in range(2)]
    assert losses == pytest.approx(stored["state-1"], rel=1e-5)


@pytest.mark.slow
def test_the_wheel_trains_outside_the_checkout(cli):
    ignored = shutil.ignore_patterns("*.egg-info", "__pycache__")
    shutil.copytree(ROOT / "src", "source/src", ignore=ignored)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, "source")
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", "site", "./source"]
    subprocess.run(pip, check=True, capture_output=True)
    names = [
        {file.relative_to(top) for file in top.glob("isograd/**/*.py*") if file.suffix in (".py", ".pyi")}
        for top in (Path("site"), ROOT / "src")
    ]
    assert names[0] == names[1] and Path("site/isograd/py.typed").exists()
    cli.write("d.csv", "text\nabc")
    command = f"site/bin/isograd sft --model {cli.model} --data d.csv --output run"
    subprocess.run(command.split(), check=True, capture_output=True, env=os.environ | {"PYTHONPATH": "site"})
    assert cli.rows("run/metrics.jsonl")[0]["tokens"] == 3


@pytest.mark.parametrize(
    ("module", "line", "extra"),
    [
        ("wandb", "sft --data d.jsonl --trackers wandb", "wandb"),
        ("tensorboard", "sft --data d.jsonl --trackers tensorboard", "tensorboard"),
        ("datasets", "sft --data someone/something", "hub"),
        ("math_verify", "grpo --data d.jsonl --reward math", "math"),
        ("torchao.quantization", "grpo --data d.jsonl --reward exact_match --sampler-int8", "int8"),
        ("uvicorn", "serve", "server"),
    ],
)
def test_a_missing_extra_names_its_install_command(cli, monkeypatch, module, line, extra):
    cli.write("d.jsonl", [{"question": "a", "answer": "b"}])
    monkeypatch.setitem(sys.modules, module, None)
    assert cli.call(line) == 2
    assert f"pip install 'isograd[{extra}]'" in cli.stderr


def test_a_models_own_code_runs_only_when_asked(cli, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(cli.path / "modules"))
    cli.model = shutil.copytree(cli.model, cli.path / "custom")
    config = json.loads((cli.model / "config.json").read_text()) | {"model_type": "own"}
    cli.write(
        "custom/config.json",
        json.dumps(config | {"auto_map": {"AutoConfig": "own.C", "AutoModelForCausalLM": "own.M"}}),
    )
    cli.write(
        "custom/own.py",
        "from transformers import LlamaConfig, LlamaForCausalLM\nopen('ran', 'w').close()\n"
        "class C(LlamaConfig): model_type = 'own'\nclass M(LlamaForCausalLM): config_class = C",
    )
    cli.write("d.jsonl", [{"text": "abc"}])
    assert "pass --trust-remote-code" in cli.error("sft --data d.jsonl")
    assert not Path("ran").exists()
    cli.run("sft --data d.jsonl --trust-remote-code --lr 1")
    before, after = (
        load_file(f"{folder}/model.safetensors")["model.norm.weight"] for folder in ("custom", "run/model")
    )
    assert Path("ran").exists() and not torch.equal(before, after)

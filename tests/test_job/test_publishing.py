"""A result has a model card, and can be pushed or converted. Models on the Hub load at a revision, and as adapters."""

import json
import os
from pathlib import Path

import pytest
import tiny
import torch
from huggingface_hub import ModelCard
from mock_hub import MockHub
from runs import RL, saved, tree, write_files
from safetensors.torch import load_file


@pytest.fixture
def base(cli):
    write_files(cli).model = tiny.save(cli.path / "base")
    (cli.model / "README.md").write_text("---\nlicense: other\nlicense_name: tiny-1.0\n---\nThe base's own words.")
    return cli.model


@pytest.mark.parametrize("lora", ["", "--lora-rank 2 --merge-lora"])
def test_the_card_tells_every_stage_and_no_path(cli, base, lora):
    data = cli.write("a`b|<i>.jsonl", [{"text": f"Text {n}"} for n in range(4)])
    (row,) = cli.run(f"sft --data {cli.path / data} --eval-split 1 --lr 1e-2 {lora}", "sft")
    cli.run(f"grpo {RL} --model sft --reward {cli.path}/rewards.py:token_sum --steps 2 --save-every 1", "grpo")
    for source, output in (("grpo", "export"), ("grpo/checkpoints/step-2", "checkpoint")):
        assert cli.call(f"export --model {source} --output {output}") == 0, cli.stderr
    card = ModelCard.load("export/README.md")
    assert (card.data.license, card.data.license_name, card.data.tags) == (
        "other",
        "tiny-1.0",
        ["isograd", "sft", "grpo"],
    )
    for words in (
        "from `base`",
        "`` a`b|<i>.jsonl ``",
        "Stage 2: isograd grpo",
        '`["trl_style", "token_sum"]`',
        "- steps: `2`",
    ):
        assert words in card.text
    assert f"| `loss` | {row['initial_eval_loss']:.4g} | {row['eval_loss']:.4g} |" in card.text
    assert Path("checkpoint/README.md").read_text() == Path("export/README.md").read_text()
    assert not any(str(cli.path).encode() in content for content in tree(Path("export")).values())
    for file in cli.path.glob("sft/*/README.md"):
        assert "Stage 1" in file.read_text() and str(cli.path) not in file.read_text()
    assert (Path("sft/model/README.md").exists(), Path("sft/merged/README.md").exists()) == (True, bool(lora))


def test_a_record_of_version_1_opens(cli, base):
    cli.run("sft --data d.jsonl")
    file = Path("run/model/isograd.json")
    stored = {key: x for key, x in json.loads(file.read_text()).items() if key not in ("origin", "stages")}
    file.write_text(json.dumps(stored | {"format_version": 1}))
    assert cli.call("export --model run --output export") == 0 and Path("export/README.md").exists()


def test_a_gguf_file_is_whatever_the_converter_writes(cli, base, monkeypatch):
    monkeypatch.setenv("PATH", str(cli.path))
    assert "github.com/ggml-org/llama.cpp" in cli.error("export --output my.gguf")
    converter = Path("convert_hf_to_gguf.py")
    converter.write_text("import no_such_module")
    converter.chmod(0o755)
    assert "No module named 'no_such_module'" in cli.error("export --output my.gguf")
    assert not [name for name in os.listdir() if "my.gguf" in name]
    converter.write_text("import os, sys\nopen(sys.argv[3], 'w').write(str([*sys.argv[4:], *os.listdir(sys.argv[1])]))")
    assert cli.call("export --output my.gguf --dtype bfloat16") == 0, cli.stderr
    assert all(word in Path("my.gguf").read_text() for word in ("'bf16'", "model.safetensors", "tokenizer.json"))
    assert "my.gguf exists" in cli.error("export --output my.gguf")


@pytest.fixture
def hub(cli):
    with MockHub(cli.path) as running:
        yield running


@pytest.mark.slow
def test_a_push_is_private_unless_asked_otherwise(cli, base, hub):
    cli.run("sft --data d.jsonl --lora-rank 2")
    assert f"{hub.url}/me/mine" in hub.call("export --model run --push me/mine") and hub.private == {"me/mine"}
    files = hub.repositories["me/mine"]["main"]
    files |= {"model-00001-of-00002.safetensors": b"old", "notes.txt": b"mine"}
    hub.call("export --model run --output export --push me/mine")
    assert files == tree(Path("export")) | {"notes.txt": b"mine"}

    hub.call("export --model run --push me/open --public")
    assert hub.private == {"me/mine"}
    assert "add --public" in hub.call("export --model run --output unwritten --push me/open", code=2)
    hub.accepts_token = False
    assert "hf auth login" in hub.call("export --model run --output unwritten --push me/mine", code=2)
    assert not Path("unwritten").exists()


@pytest.mark.slow
def test_a_revision_and_an_adapter_on_the_hub(cli, base, hub):
    hub.add("me/base", tiny.save(cli.path / "newer", seed=1))
    hub.add("me/base", base, "v1")
    line = "sft --data d.jsonl --lora-rank 2 --lr 1e-2 --threads 1"
    cli.run(line, "local")
    hub.call(f"{line} --model me/base --revision v1 --output run --steps 1 --save-every 1")
    assert torch.equal(saved(cli, "run"), saved(cli, "local"))
    adapter = json.loads(Path("run/model/adapter_config.json").read_text())
    assert (adapter["base_model_name_or_path"], adapter["revision"]) == ("me/base", "v1")
    card = ModelCard.load("run/model/README.md").data
    assert (card.base_model, card.license_name) == ("me/base", "tiny-1.0")

    hub.add("me/adapter", cli.path / "run/model")
    hub.call("export --model me/adapter --output fetched")
    assert cli.call("export --model local --output right") == 0
    torch.testing.assert_close(load_file("fetched/model.safetensors"), load_file("right/model.safetensors"))
    hub.call("sft --data d.jsonl --model me/adapter --output further")
    assert "Stage 2" in Path("further/model/README.md").read_text()
    hub.call("sft --resume --output run --steps 2 --revision v1")
    assert "only one revision" in hub.call("sft --resume --output run --steps 3 --revision main", code=2)
    assert "v9" in hub.call("sft --data d.jsonl --model me/base@v9 --dry-run", code=2)
    assert "--revision is for a model on the Hub" in cli.error("sft --data d.jsonl --revision v1")

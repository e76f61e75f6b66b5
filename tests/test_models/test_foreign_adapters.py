"""Each setting of an adapter that PEFT saved gives PEFT's own model, or is refused."""

import dataclasses
import json
import os
import pickle

import pytest
import tiny
import torch
from job import IDS, adapted, logits, stock
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

import isograd
from isograd.lora.settings import require_supported_settings

DATA = [{"input_ids": IDS[0].tolist()}]
HONOURED = {
    "rslora": {"use_rslora": True},
    "dora": {"use_dora": True, "target_modules": ["q_proj", "lm_head"]},
    "patterns": {"rank_pattern": {"v_proj": 5}, "alpha_pattern": {"q_proj": 1}},
    "layers": {"layers_to_transform": [1], "layers_pattern": "layers", "exclude_modules": ["v_proj"]},
    "regex": {"target_modules": r".*\.0\..*_proj", "lora_dropout": 0.5, "init_lora_weights": "gaussian"},
    "all biases": {"bias": "all"},
    "own biases": {"bias": "lora_only", "lora_bias": True},
    "whole modules": {"modules_to_save": ["lm_head", "norm"]},
    "whole embeddings": {"modules_to_save": ["embed_tokens"]},
    "tied modules": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "tied targets": {"target_modules": ["embed_tokens", "q_proj"], "ensure_weight_tying": True},
    "tokens": {"trainable_token_indices": [7, 30]},
    "weights": {"target_modules": [], "target_parameters": ["mlp.up_proj.weight"]},
    "orthogonal": {"init_lora_weights": "orthogonal"},
    "nora": {"init_lora_weights": "nora"},
    "eva": {"init_lora_weights": "eva"},
}


@pytest.fixture
def base(cli):
    cli.write("d.jsonl", DATA)
    return tiny.save(cli.path / "base", attention_bias=True)


def save_adapter(base, **settings):
    model = get_peft_model(stock(base), LoraConfig(**{"r": 2, "target_modules": ["q_proj", "v_proj"]} | settings))
    torch.manual_seed(0)
    with torch.no_grad():
        for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
            weight.add_(torch.randn_like(weight), alpha=0.1)
    model.save_pretrained("theirs", save_embedding_layers=False)
    return model.eval()


def loss(model):
    return model(input_ids=IDS, labels=IDS).loss


@pytest.mark.parametrize(
    "name",
    [x if x in ("dora", "tied modules", "tokens") else pytest.param(x, marks=pytest.mark.slow) for x in HONOURED],
)
def test_a_setting_is_honoured_in_evaluating_merging_and_training_on(base, name):
    theirs = save_adapter(base, **HONOURED[name])
    assert isograd.eval(model="theirs", data=DATA)["loss"] == pytest.approx(loss(theirs).item(), rel=1e-5)
    merged = stock(isograd.export(model="theirs", output="out"))
    torch.testing.assert_close(logits(merged), logits(theirs), atol=1e-4, rtol=0)

    options = {"optimizer": "sgd", "lr": 0.1, "max_grad_norm": 0, "lora_dropout": 0, "merge_lora": True}
    run = isograd.sft(model="theirs", data=DATA, steps=1, **options).folder
    loss(theirs).backward()
    torch.optim.SGD(theirs.parameters(), lr=0.1).step()
    for trained in (adapted(base, run / "model"), stock(run / "merged")):
        torch.testing.assert_close(logits(trained), logits(theirs), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["all biases", "whole modules", "tokens", "dora", "weights"])
def test_a_base_in_bfloat16_does_not_round_the_adapter(base, name):
    theirs = save_adapter(tiny.save(base, dtype=torch.bfloat16, attention_bias=True), **HONOURED[name])
    assert isograd.eval(model="theirs", data=DATA)["loss"] == pytest.approx(loss(theirs).item(), rel=1e-6)
    exact = isograd.export(model="theirs", output="exact", dtype="float32")
    narrow = [isograd.export(model=model, output=f"narrow-{n}") for n, model in enumerate(("theirs", exact))]
    assert len({(folder / "model.safetensors").read_bytes() for folder in narrow}) == 1


@pytest.mark.parametrize(
    "change",
    [
        {"layer_replication": [[0, 2], [1, 2]]},
        {"alora_invocation_tokens": [7]},
        {"megatron_config": {"num_layers": 1}},
        {"use_qalora": True},
        {"kasa_config": {"beta": 1}},
        {"init_lora_weights": "pissa_niter_4"},
        {"init_lora_weights": "olora"},
        {"task_type": "TOKEN_CLS"},
        {"of_a_newer_peft": 0},
    ],
    ids=str,
)
def test_any_other_setting_is_refused_by_name(cli, base, change):
    save_adapter(base)
    file = cli.path / "theirs/adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"switched_off": False} | change))
    for line in (
        "export --model theirs",
        "sft --model theirs --data d.jsonl",
        "distill --teacher theirs --data d.jsonl",
    ):
        assert f"adapter_config.json: {next(iter(change))} is" in cli.error(line)


def test_the_defaults_of_peft_pass_but_no_variant_of_lora():
    require_supported_settings(LoraConfig().to_dict() | {"of_a_newer_peft": None}, "it")
    for field in dataclasses.fields(LoraConfig):
        if field.metadata.get("is_lora_variant") and field.name != "use_dora":
            with pytest.raises(isograd.InputError, match=field.name):
                require_supported_settings({field.name: True}, "it")


def test_a_loaded_adapter_is_held_to_the_same(base):
    with pytest.raises(isograd.InputError, match="init_lora_weights is pissa"):
        isograd.sft(model=save_adapter(base, init_lora_weights="pissa"), data=DATA)
    model = save_adapter(base)
    model.merge_adapter()
    with pytest.raises(isograd.InputError, match="none merged"):
        isograd.sft(model=model, data=DATA)


def test_a_weight_that_the_config_gives_no_place_is_refused(cli, base):
    save_adapter(base)
    file = cli.path / "theirs/adapter_model.safetensors"
    weights = {key: x.clone() for key, x in load_file(file).items()}
    save_file(weights | {key.replace("q_proj", "o_proj"): x.clone() for key, x in weights.items()}, file)
    assert "unexpected adapter keys" in cli.error("export --model theirs")


class MakesFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_no_file_of_a_model_runs_code(cli, base):
    save_adapter(base)
    for folder, name, pickled in (("theirs", "adapter_model", "adapter_model"), ("base", "model", "pytorch_model")):
        (cli.path / folder / f"{name}.safetensors").unlink()
        (cli.path / folder / f"{pickled}.bin").write_bytes(pickle.dumps(MakesFolder(), protocol=2))
        assert "cannot load" in cli.error(f"export --model {folder}")
    assert not (cli.path / "ran").exists()

    file = base / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"attn_implementation": "someone/kernel"}))
    assert "--trust-remote-code" in cli.error("export --model base")

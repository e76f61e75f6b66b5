"""What LoRA adapts in a mixture and in a Mamba model."""

import pytest
import runs
import tiny
import torch
from forking import on_ranks
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from checks.zoo.checks import adapter_error, load_adapter, logprobs, take_a_step
from isograd import Engine, Example, LanguageModel
from isograd.lora.adapter import add_lora


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("models") / "mixtral", "mixtral", vocab_size=128)


def adapted(folder):
    weights = load_file(folder / "adapter_model.safetensors")
    return {name.split("layers.0.")[1].partition(".lora_")[0] for name in weights if "layers.0." in name}


@pytest.mark.parametrize(
    ("targets", "expected"),
    [
        (["q_proj", "gate_up_proj"], {"self_attn.q_proj", "mlp.experts"}),
        (["gate_proj", "up_proj", "down_proj"], {"mlp.experts", "mlp.experts.base_layer"}),
        (["experts", "gate"], {"mlp.experts", "mlp.experts.base_layer", "mlp.gate"}),
    ],
)
def test_experts_by_name_get_the_stock_gradient(mixture, tmp_path, targets, expected):
    take_a_step(mixture, tmp_path, lora_rank=2, lora_targets=targets, activation_checkpointing=True)
    assert adapted(tmp_path / "model") == expected
    assert adapter_error(load_adapter(AutoModelForCausalLM.from_pretrained(mixture), tmp_path / "model")) < 1e-5


@pytest.mark.slow
def test_experts_under_fsdp(mixture, tmp_path):
    on_ranks(2, lambda _: take_a_step(mixture, tmp_path, lora_rank=2, activation_checkpointing=True).metrics)
    assert "mlp.experts.base_layer" in adapted(tmp_path / "model")
    assert adapter_error(load_adapter(AutoModelForCausalLM.from_pretrained(mixture), tmp_path / "model")) < 1e-5


def test_experts_without_their_adapter():
    ids, peft = list(range(3, 20)), add_lora(tiny.model("mixtral"), 2, 2, ["experts"])
    for name, weight in peft.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight)
    base, model = logprobs(tiny.model("mixtral"), ids, 1).detach(), LanguageModel(peft)

    def ours():
        return Engine(model).forward([Example.from_labels(ids, ids)])[0]["logprobs"]

    with model.without_adapter():
        torch.testing.assert_close(ours(), base)
    assert (ours() - base).abs().max() > 0.01


def test_targets_that_cannot_be_adapted(cli, mixture):
    runs.write_files(cli)
    line = "sft --data d.jsonl --lora-rank 2 --steps 1"
    cli.model = mixture
    for target in ("nothing", "self_attn", "input_layernorm"):
        assert f"no layer named '{target}'" in cli.error(f"{line} --lora-targets q_proj {target}")
    assert "remove --lora-dropout" in cli.error(f"{line} --lora-targets experts --lora-dropout 0.1")
    cli.run(f"{line} --lora-dropout 0.1")
    assert "experts stay frozen" in cli.stderr

    cli.model = tiny.save(cli.path / "mamba", "mamba")
    assert "in a Mamba layer" in cli.error(f"{line} --lora-targets out_proj")

"""A checkpoint in MXFP4 or FP8 trains as its dequantised weights do, and the export holds the trained ones alone."""

import json

import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from checks.zoo.checks import adapter_error, distance, load_adapter, stock_gradient, take_a_step
from checks.zoo.families import UNLOADED_TENSOR, publish

EXTRA_LAYER = "mtp.layers.0.mlp.up_proj.weight"
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def in_mxfp4(key, weight):
    """The stored tensors of a random weight of this shape, and its value."""
    experts, inputs, outputs = weight.shape
    codes = torch.randint(16, (experts, outputs, inputs // 32, 32), dtype=torch.uint8)
    scales = torch.randint(120, 123, codes.shape[:3], dtype=torch.uint8)
    value = (FP4[codes.long()] * 2 ** (scales[..., None] - 127.0)).flatten(2).mT.contiguous()
    return {f"{key}_blocks": codes[..., ::2] + 16 * codes[..., 1::2], f"{key}_scales": scales}, value


def in_fp8(key, weight):
    rounded, scales = (weight * 64).to(torch.float8_e4m3fn), torch.full([n // 16 for n in weight.shape], 1 / 64)
    return {key: rounded, f"{key}_scale_inv": scales}, rounded.float() / 64


@pytest.mark.parametrize(
    ("family", "quantise", "ending", "settings"),
    [
        ("gpt_oss", in_mxfp4, "gate_up_proj", {"quant_method": "mxfp4"}),
        ("qwen3_moe", in_fp8, "_proj.weight", {"quant_method": "fp8", "weight_block_size": [16, 16]}),
    ],
)
def test_a_quantised_checkpoint(tmp_path, monkeypatch, family, quantise, ending, settings):
    plain, source = (publish(family, tmp_path / name) for name in ("plain", "source"))
    weights, stored = {key: x.clone() for key, x in load_file(plain / "model.safetensors").items()}, {}
    weights[EXTRA_LAYER] = torch.randn(32, 48)
    for key, weight in weights.items():
        tensors, weights[key] = quantise(key, weight) if key.endswith(ending) else ({key: weight}, weight)
        stored |= tensors
    save_file(weights, plain / "model.safetensors", {"format": "pt"})
    save_file(stored, source / "model.safetensors", {"format": "pt"})
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))

    monkeypatch.setattr("isograd.exporting.model._PART_BYTES", 2**19)  # several files, as a real model has
    export = take_a_step(source, tmp_path / "full").folder / "model"
    keys = [key for file in export.glob("model-*.safetensors") for key in load_file(file)]
    assert sorted(keys) == sorted(weights) and UNLOADED_TENSOR in keys
    unloaded = load_file(max(export.glob("model-*.safetensors")))[EXTRA_LAYER]
    assert torch.equal(unloaded.float(), weights[EXTRA_LAYER])
    assert "quantization_config" not in (export / "config.json").read_text()
    stock, trained = (AutoModelForCausalLM.from_pretrained(folder) for folder in (plain, export))
    update = {name: (weight - trained.get_parameter(name)) / 64 for name, weight in stock.named_parameters()}
    assert distance(update, stock_gradient(stock)) < 1e-5

    adapter = take_a_step(source, tmp_path / "lora", lora_rank=2, merge_lora=True).folder / "model"
    assert adapter_error(load_adapter(AutoModelForCausalLM.from_pretrained(plain), adapter)) < 1e-5


def test_a_format_that_transformers_would_ignore_is_refused(cli):
    cli.model = tiny.save(cli.path / "base")
    file = cli.model / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"quantization_config": {"quant_method": "int3"}}))
    cli.write("d.jsonl", [{"input_ids": [3, 4, 5]}])
    assert "is quantised with int3" in cli.error("sft --data d.jsonl")

"""Where weights are, and in which dtype: at load, in a step and in the export."""

import json
from unittest.mock import patch

import formulas
import pytest
import tiny
import torch
import torch.distributed as dist
from forking import on_ranks
from runs import command, saved, write_files
from safetensors.torch import load_file, save_file
from simulated_cuda import join_absent_ranks, simulate
from stepping import bfloat16_gradient, plain_sft
from transformers import AutoModelForCausalLM

FROZEN_SFT = "sft --data d.jsonl --steps 1 --lr 0"


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """A model whose layers outweigh all else, and its number of weights."""
    sizes = {"hidden_size": 128, "intermediate_size": 4096, "num_hidden_layers": 12}
    folder = tiny.save(tmp_path_factory.mktemp("deep"), dtype=torch.bfloat16, **sizes)
    return folder, sum(weight.numel() for weight in load_file(folder / "model.safetensors").values())


@pytest.fixture
def cli(cli):
    cli.write("short.jsonl", [{"input_ids": [3, 4, 5], "labels": [3, 4, 5]}])
    return write_files(cli)


@pytest.mark.slow
def test_a_frozen_model_is_never_whole_in_float32(cli, deep):
    folder, weights = deep

    def work(gpu):
        cli.run(
            f"sft --model {folder} --data short.jsonl --lora-rank 1 --lora-targets q_proj --activation-checkpointing"
        )
        return gpu.memory.peak, gpu.host_memory.peak

    [(on_device, on_host)] = simulate(work, hollow=True)
    assert 2 * weights < on_device < 3 * weights
    assert on_host < weights


@pytest.mark.slow
def test_no_rank_holds_a_whole_model_from_load_to_export(cli, deep, monkeypatch):
    folder, weights = deep
    monkeypatch.setattr("isograd.exporting.model._PART_BYTES", weights // 2)

    def work(gpu):
        join_absent_ranks(64)
        one_for_each = [{"input_ids": [first, 4, 5]} for first in range(3, 67)]
        data = cli.write("each.jsonl", one_for_each)
        cli.run(f"sft --model {folder} --data {data} --batch-size 64 --activation-checkpointing")
        return gpu.memory.peak, gpu.host_memory.peak

    [(on_device, on_host)] = simulate(work, hollow=True, capacity=3 * weights)  # with room, its layers stay gathered
    assert on_device < 2 * weights  # less than one copy in bfloat16
    assert on_host < weights


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "lora"), [("qwen3", False), ("qwen3", True), ("gpt2", False), ("mixtral", False), ("lfm2", False)]
)
def test_fsdp_gathers_in_bfloat16_reduces_in_float32_and_adds_no_error(family, lora):
    def gradient():
        """With a budget of 1, each sequence is a micro-batch of its own, however many ranks there are."""
        stock = tiny.model(family)
        stock = tiny.with_lora(stock, ["q_proj", "down_proj"]) if lora else stock
        return bfloat16_gradient(stock, micro_batch_tokens=1, share_prefixes=False)

    def work(_):
        with (
            patch.object(dist, "all_gather_single", wraps=dist.all_gather_single) as gather,
            patch.object(dist, "reduce_scatter_single", wraps=dist.reduce_scatter_single) as reduce,
        ):
            sharded = gradient()
        first_layer = gather.call_args_list[1].args[0]  # after the root
        return sharded, first_layer.nbytes, {call.kwargs["input"].dtype for call in reduce.call_args_list}

    sharded, layer_bytes, reduced_in = on_ranks(2, work)[0]
    assert formulas.distance(sharded, gradient()) < 1e-6
    assert reduced_in == {torch.float32}
    if (family, lora) == ("qwen3", False):
        layer = tiny.model(family).model.layers[0]
        assert layer_bytes == sum(weight.numel() * (2 if weight.ndim > 1 else 4) for weight in layer.parameters())
        assert formulas.distance(sharded, plain_sft(tiny.model(family, torch.float64), tiny.ragged())[1]) < 3e-2


def test_each_step_in_bfloat16_sees_the_last_update(cli):
    line = "sft --data d.jsonl --steps 3 --lr 0.02"
    expected = [row["loss"] for row in cli.run(line, "float32")]
    assert expected[2] < 0.9 * expected[0]
    assert [row["loss"] for row in cli.run(f"{line} --dtype bfloat16")] == pytest.approx(expected, rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("wide", ["norm", "weight"], ids=["norms", "all"])
def test_weights_are_not_rounded_to_the_dtype_that_the_config_names(cli, wide):
    folder = tiny.save(cli.path / "mixed", dtype=torch.bfloat16)
    weights = load_file(folder / "model.safetensors")
    weights = {name: x.float() + 1e-4 if wide in name else x.clone() for name, x in weights.items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    assert command(cli, 2, f"{FROZEN_SFT} --model mixed", "run") == [0, 0]
    assert torch.equal(saved(cli, "run"), torch.cat([weights[name].flatten().double() for name in sorted(weights)]))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "mixtral"])  # tied embeddings; weights that are stored in another form
def test_an_export_in_several_files_loads_in_transformers(cli, family, monkeypatch):
    monkeypatch.setattr("isograd.exporting.model._PART_BYTES", 1)
    source = tiny.save(cli.path / family, family)
    assert command(cli, 2, f"{FROZEN_SFT} --model {family}", "run") == [0, 0]

    export = cli.path / "run" / "model"
    files = json.loads((export / "model.safetensors.index.json").read_text())["weight_map"]
    assert files.keys() == load_file(source / "model.safetensors").keys()
    assert len(set(files.values())) >= 4
    loaded = AutoModelForCausalLM.from_pretrained(export)
    torch.testing.assert_close(loaded.state_dict(), tiny.model(family).state_dict(), rtol=0, atol=0)


@pytest.mark.slow
def test_an_export_that_fails_halfway_ends_every_rank(cli, monkeypatch):
    def full_disk(*_, **__):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("isograd.exporting.model._PART_BYTES", 1)
    monkeypatch.setattr("transformers.modeling_utils.safe_save_file", full_disk)
    first, second = command(cli, 2, FROZEN_SFT, "run")
    assert "No space left" in first and second != 0

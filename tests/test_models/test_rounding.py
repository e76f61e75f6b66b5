"""Narrowing keeps what was learnt, and gives the same bits each time."""

import pytest
import tiny
import torch
from forking import on_ranks
from job import CHATS, stock, write_all
from safetensors.torch import load_file

import isograd
from isograd.config.options.trained import ChatConfig
from isograd.core.ranks import Ranks
from isograd.engine.build import Loader
from isograd.loading.open_model import open_model
from isograd.weight_formats.rounding import round_weight

NARROW = [torch.bfloat16, torch.float16]


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("start", [1.0, -3.0, 0.0, 2.0**-20])
@pytest.mark.parametrize("share", [0.02, 0.5, 0.9])
def test_a_value_goes_to_each_neighbour_as_often_as_it_is_near(dtype, start, share):
    low = torch.tensor(start, dtype=dtype)
    high = torch.nextafter(low, torch.tensor(torch.inf, dtype=dtype))
    value = low.double() + share * (high.double() - low.double())
    rounded = round_weight(value.float().repeat(100_001), dtype)
    assert set(rounded.tolist()) == {low.item(), high.item()}
    assert (rounded == high).double().mean().item() == pytest.approx(share, abs=0.006)


@pytest.mark.parametrize("dtype", NARROW)
def test_what_the_type_holds_stays_bit_for_bit(dtype):
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    every = every[~every.isnan()]
    assert torch.equal(round_weight(every.float(), dtype).view(torch.int16), every.view(torch.int16))
    largest = torch.full([1000], torch.finfo(dtype).max * 1.0002)
    assert round_weight(largest, dtype).isfinite().all() and round_weight(torch.tensor(torch.nan), dtype).isnan()


def share_kept(start, exact, rounded):
    """How far the rounded weights have moved along the update."""
    update = torch.cat([(exact[name] - x.float()).flatten() for name, x in start.items()])
    moved = torch.cat([(rounded[name].float() - x.float()).flatten() for name, x in start.items()])
    return (moved @ update / (update @ update)).item()


@pytest.fixture
def job(cli):
    write_all(cli)
    cli.model = tiny.save(cli.path / "base", dtype=torch.bfloat16, hidden_size=128, intermediate_size=256)
    return cli


def weights(folder):
    return load_file(f"{folder}/model.safetensors")


@pytest.mark.parametrize("flags", ["--lr 2e-5", "--lr 2e-5 --lora-rank 4 --merge-lora"])
def test_every_narrowing_of_a_short_run_keeps_its_update_and_is_the_same(job, monkeypatch, flags):
    job.run(f"sft --data chats.jsonl --steps 2 {flags}")
    job.run(f"sft --data chats.jsonl --steps 2 {flags} --save-dtype published", "narrow")
    whole = "merged" if "lora" in flags else "model"
    start, exact, exported = (
        weights(job.model),
        weights(f"run/{whole}"),
        weights(isograd.export(model="run", output="a")),
    )
    assert share_kept(start, exact, exported) == pytest.approx(1, abs=0.2)
    assert share_kept(start, exact, {name: x.bfloat16() for name, x in exact.items()}) < 0.4
    assert (job.path / "a/model.safetensors").read_bytes() == (
        job.path / f"narrow/{whole}/model.safetensors"
    ).read_bytes()

    monkeypatch.setattr("isograd.exporting.model._PART_BYTES", 2**16)
    in_parts = stock(isograd.export(model="run", output="b"), "auto").state_dict()
    assert all(torch.equal(in_parts[name], x) for name, x in exported.items())

    # As a reference, a teacher, or the model of eval, chat or serve on a GPU.
    loader = Loader(ChatConfig(model="run", dtype="bfloat16"), Ranks())
    frozen = loader.frozen_engine(open_model("run").merged()).model.stock.state_dict()
    assert all(torch.equal(frozen[name], x) for name, x in exported.items() if x.ndim > 1)


@pytest.mark.slow
def test_sharded_ranks_round_as_an_export_does(job):
    line = "sft --data chats.jsonl --steps 1 --lr 2e-5 --save-every 1 --save-dtype bfloat16 --output run"
    assert on_ranks(2, lambda _: job.call(line)) == [0, 0]
    exported = isograd.export(model="run/checkpoints/step-1", output="out")
    assert (exported / "model.safetensors").read_bytes() == (job.path / "run/model/model.safetensors").read_bytes()


@pytest.mark.parametrize("dtype", NARROW)
def test_a_callers_model_gets_the_weights_of_the_export(job, dtype):
    model = stock(job.model, dtype)
    start = {name: x.detach().clone() for name, x in model.named_parameters()}
    result = isograd.sft(model=model, data=CHATS, steps=2, lr=3e-6 if dtype == torch.float16 else 2e-5)
    assert share_kept(start, weights(result.folder / "model"), model.state_dict()) == pytest.approx(1, abs=0.2)
    exported = weights(isograd.export(model=result, output="out"))
    assert all(torch.equal(exported[name], x) for name, x in model.named_parameters())


def test_a_run_that_computed_in_bfloat16_exports_the_model_that_it_evaluated(job):
    job.run("sft --data chats.jsonl --steps 2 --lr 2e-4 --dtype bfloat16 --save-every 2")
    for name, model in (("a", "run"), ("b", "run/checkpoints/step-2")):
        exported = weights(isograd.export(model=model, output=name))
        assert all(torch.equal(exported[name], x.bfloat16()) for name, x in weights("run/model").items())

    # An adapter on it was trained on those values too.
    job.run("sft --model run --data chats.jsonl --steps 1 --dtype bfloat16 --lora-rank 2 --lora-targets q_proj", "lora")
    merged = weights(isograd.export(model="lora", output="c"))
    assert all(torch.equal(merged[name], x) == ("q_proj" not in name) for name, x in exported.items() if x.ndim > 1)


@pytest.mark.slow
def test_a_next_stage_in_bfloat16_starts_from_what_was_learnt_as_its_reference_does(job):
    job.run("sft --data chats.jsonl --steps 2 --lr 2e-5")
    (row,) = job.run("dpo --model run --data pairs.jsonl --steps 1 --dtype bfloat16 --lr 0", "next")
    assert row["margin"] == pytest.approx(0, abs=1e-6)
    kept = share_kept(weights(job.model), weights("run/model"), weights(isograd.export(model="next", output="out")))
    assert kept == pytest.approx(1, abs=0.2)

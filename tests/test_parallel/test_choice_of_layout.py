"""The planner chooses how the weights lie on the ranks, also for GPUs that are not here."""

import pytest
from forking import on_ranks
from gpu_memory import MODELS
from runs import write_files

import isograd
from isograd.parallel.mesh import RankLayout

pytestmark = pytest.mark.free_layout
GIB = 2**30


@pytest.fixture
def plan_for(tmp_path):
    def plan(model, ranks, **options):
        MODELS[model].save_pretrained(tmp_path / model)  # no weights, no tokenizer and no data
        return isograd.sft(model=tmp_path / model, dry_run=True, ranks=ranks, **options).plan

    return plan


def test_a_large_mixture_splits_its_experts_within_a_host(plan_for, capsys):
    plan = plan_for("235b", 128, device="cuda")
    assert plan.fits and plan.layout.shards == 128 and 1 < plan.layout.expert_parallel <= 8
    assert plan.footprint.optimizer == pytest.approx(8 * 235.1e9 / 128, rel=0.01)
    assert plan.traffic.tokens == 94 * 6 * plan.micro_batch_tokens * 8 * 4096 * 2
    said = capsys.readouterr().out
    assert "sharded over 128 ranks, with the experts split" in said and "tokens, each micro-batch" in said


def test_it_says_how_many_gpus_a_run_needs(plan_for):
    with pytest.warns(isograd.Notice, match="does not fit on 32 GPUs of 80 GiB. It needs 128"):
        plan_for("235b", 32)
    assert plan_for("235b", 64, gpu_gib=131).fits


def test_uneven_shards_of_experts_count_with_their_padding(plan_for):
    even, uneven = (plan_for("235b", ranks, gpu_gib=200).footprint.optimizer for ranks in (128, 120))
    assert uneven == pytest.approx(2 * even, rel=0.02)


def test_what_fits_is_sharded_no_wider_than_it_must_be(plan_for):
    assert plan_for("8b", 16, lora_rank=16).layout == RankLayout(16, replicas=16)
    assert plan_for("8b", 16).layout == RankLayout(16, replicas=2)
    assert plan_for("8b", 16, replicas=1).layout == RankLayout(16)
    assert plan_for("8b", 8, lora_rank=16, shard=True).layout == RankLayout(8)


@pytest.mark.parametrize(("flags", "layout"), [("", "whole weights on each rank"), ("--shard", "sharded over 2 ranks")])
def test_a_small_model_is_sharded_only_on_request(cli, flags, layout):
    def work(_):
        assert cli.call(f"sft --data d.jsonl --dry-run --replicas auto --expert-parallel auto {flags}") == 0
        return cli.stdout

    write_files(cli)
    assert layout in on_ranks(2, work)[0]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--expert-parallel 2", "must divide the number of ranks, 1"),
        ("--dry-run --ranks 8 --expert-parallel 2", "needs a mixture"),
        ("--dry-run --ranks 8 --replicas 3", "must divide the number of ranks, 8"),
        ("--dry-run --ranks 8 --replicas 8 --shard", "nothing is sharded"),
        ("--ranks 8", "dry_run"),
        ("--expert-parallel 2 --no-shard", "rule out"),
        ("--expert-parallel 2 --compile", "compile does not cover"),
        ("--expert-parallel many", "--expert-parallel"),
    ],
)
def test_a_layout_that_cannot_be_is_refused(cli, flags, words):
    assert words in write_files(cli).error(f"sft --data d.jsonl {flags}")

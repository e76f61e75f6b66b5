"""Every layout of a mixture's weights on four ranks gives the gradient of stock transformers in one process."""

import json
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import formulas
import numpy as np
import pytest
import tiny
import torch
import torch.distributed as dist
from forking import on_ranks
from pytest import approx
from runs import RL, command, saved, untimed, write_files
from safetensors.torch import load_file, save_file
from stepping import assert_matches, clipped_with_kl, plain_sft, step, with_rollout

from isograd import Aggregation, Engine, Example, LanguageModel, losses
from isograd.core.lockstep import Lockstep
from isograd.core.ranks import Ranks
from isograd.engine.memory.footprint import Workload
from isograd.engine.memory.traffic import traffic_of
from isograd.loading import fingerprint
from isograd.loading.pretrained import Pretrained
from isograd.lora.adapter import add_lora
from isograd.weight_formats.stored_experts import StoredExperts

pytestmark = pytest.mark.slow

CPU = torch.device("cpu")
FAMILIES = ["qwen3_moe", "gpt_oss", "deepseek_v3"]
LAYOUTS = [(1, 1, 1), (1, 2, 1), (1, 4, 1), (2, 1, 1), (2, 2, 1), (1, 2, 2)]  # replicas, expert and context parallel
SFT, GRPO = losses.named("sft"), losses.named("ppo", Aggregation("group_mean_token_mean"), kl_coef=0.3)
EXACT = "--dtype float64 --micro-batch-tokens 20 --batch-size 5 --lr 0.01"


def stock_of(family, lora=False, **changes):
    stock = tiny.model(family, torch.float64, **changes)
    if lora:
        stock = add_lora(stock, 2, 4, None).double()
        for name, weight in stock.named_parameters():
            if "lora_B" in name:
                torch.nn.init.normal_(weight, std=0.1)
    return stock


def laid_out(stock, replicas=1, split=1, context=1, **options):
    ranks = options.pop("ranks", None) or Ranks.world(context)
    return LanguageModel(stock, ranks=ranks, shard_to=CPU, replicas=replicas, expert_parallel=split, **options)


def of_experts(stock, gradient):
    trained = [(name, weight) for name, weight in stock.named_parameters() if weight.requires_grad]
    return gradient[torch.cat([torch.full((x.numel(),), ".experts." in name) for name, x in trained])]


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("family", FAMILIES)
def test_sft_and_grpo_under_each_layout(family, lora):
    stock = stock_of(family, lora)
    batch = with_rollout(stock, tiny.ragged(), 0.7)
    two_tokens = batch[3:4]  # three ranks get no token, and most experts no row
    grpo = clipped_with_kl(stock, batch, {"mode": "group_mean_token_mean"})
    right = [plain_sft(stock, batch), grpo, plain_sft(stock, two_tokens)]

    def work(_):
        seen = []
        for number, layout in enumerate(LAYOUTS):
            model = laid_out(stock_of(family, lora), *layout, activation_checkpointing=bool(number % 2))
            seen.append(step(model, [batch[:7], batch[7:]], SFT, micro_batch_tokens=12))
            seen.append(step(model, [batch], GRPO, temperature=0.7, micro_batch_tokens=30))
            seen.append(step(model, [two_tokens], SFT))
        return seen

    for seen in on_ranks(4, work):
        for ours, theirs in zip(seen, right * len(LAYOUTS), strict=True):
            assert_matches(ours, theirs)
            assert formulas.distance(of_experts(stock, ours[1]), of_experts(stock, theirs[1])) < 1e-10


def test_the_balance_loss_and_replayed_routes_with_uneven_shards():
    random = np.random.default_rng(0)
    routes = [random.permuted(np.tile(np.arange(6), (len(x.input_ids), 2, 1)), axis=2)[..., :2] for x in tiny.ragged()]
    batch = [replace(example, routes=own.astype(np.int16)) for example, own in zip(tiny.ragged(), routes, strict=True)]
    loss, stock = SFT + losses.BalanceLoss(2), partial(stock_of, "qwen3_moe", num_experts=6)
    right = step(LanguageModel(stock()), [batch], loss)
    assert right[0]["routing_flip_frac"] > 0.5
    for seen in on_ranks(4, lambda _: step(laid_out(stock(), 1, 2), [batch], loss, micro_batch_tokens=12)):
        assert_matches(seen, right)


@pytest.mark.parametrize("keeps_gathered", [False, True])
@pytest.mark.parametrize("in_backward", [False, True])
def test_a_rank_that_runs_out_of_memory_between_two_exchanges_hangs_nobody(in_backward, keeps_gathered):
    def work(rank):
        model, faults = laid_out(stock_of("qwen3_moe"), 1, 2), [torch.OutOfMemoryError()] * (rank == 1)

        model.keeps_gathered = keeps_gathered

        def fail_once(*_):
            if faults:
                raise faults.pop()

        activation = model.experts[1].act_fn
        (activation.register_full_backward_hook if in_backward else activation.register_forward_hook)(fail_once)
        return step(model, [tiny.ragged()], SFT, micro_batch_tokens=60), faults

    for seen, faults in on_ranks(4, work):
        assert_matches(seen, plain_sft(stock_of("qwen3_moe"), tiny.ragged()))
        assert not faults


def test_traffic_follows_the_formula_and_votes_across_hosts_are_few():
    tokens = 32
    batch = [Example.from_labels(ids, ids) for ids in np.arange(4)[:, None] + np.arange(tokens + 1)]

    def work(_):
        stock = tiny.model("qwen3_moe", num_hidden_layers=6, hidden_size=32, moe_intermediate_size=64, vocab_size=40)
        ranks = replace(Ranks.world(), hosts=(0, 2))
        model = laid_out(stock, 1, 2, ranks=ranks, dtype=torch.bfloat16, activation_checkpointing=True)
        workload, counted = Workload.of(model, torch.optim.SGD(model.parameters())), Counter()

        def counting(owner, name, kind, size):
            real = getattr(owner, name)

            def count(*arguments, **options):
                counted[kind] += size(*arguments, *options.values())
                return real(*arguments, **options)

            return patch.object(owner, name, count)

        with (
            counting(dist, "all_to_all_single", "rows", lambda _, sent, *__: sent.nbytes * sent.is_floating_point()),
            counting(dist, "all_gather_single", "weights", lambda gathered, *_: gathered.nbytes),
            counting(dist, "reduce_scatter_single", "weights", lambda _, whole, *__: whole.nbytes),
            counting(Lockstep, "_vote", "votes", lambda *_: 1),
        ):
            engine = Engine(model, torch.optim.SGD(model.parameters()))
            engine.budget._planned_for = tokens
            engine.forward_backward(batch, SFT)
        return dict(counted), traffic_of(workload, tokens, True), 2 * 4 * workload.model.outside_layers

    counts, (formula, *_), (of_embeddings, *_) = zip(*on_ranks(4, work), strict=True)
    assert sum(own["rows"] for own in counts) == 4 * formula.tokens
    for own in counts:
        assert own["weights"] - of_embeddings == approx(formula.weights, rel=0.01) and own["votes"] < 10


def test_with_room_to_spare_a_layer_is_gathered_once_for_all_micro_batches():
    def work(_):
        model = laid_out(stock_of("qwen3_moe"), 1, 2)
        model.keeps_gathered = True
        with patch.object(dist, "all_gather_single", wraps=dist.all_gather_single) as gathers:
            return step(model, [tiny.ragged()] * 2, SFT, micro_batch_tokens=5), gathers.call_count

    for seen, gathers in on_ranks(4, work):
        assert_matches(seen, plain_sft(stock_of("qwen3_moe"), tiny.ragged()))
        assert gathers == 2 * (1 + 2 * 2)  # for each call: the root, and each layer and its experts


@pytest.fixture
def mixture(cli, request):
    cli.model = tiny.save(cli.path / "model", getattr(request, "param", "qwen3_moe"))
    return write_files(cli)


@pytest.mark.parametrize("mixture", FAMILIES, indirect=True)
@pytest.mark.parametrize("more", ["", "--lora-rank 2"])
def test_a_run_goes_on_under_any_other_layout(mixture, more):
    line = f"sft --data d.jsonl {EXACT} --save-every 1 --eval-data d.jsonl {more}"
    mixture.run(f"{line} --steps 4", "alone")
    stages = [(4, "--expert-parallel 2"), (4, "--replicas 2 --expert-parallel 2"), (3, ""), (2, "--expert-parallel 2")]
    for steps, (size, layout) in enumerate(stages, 1):
        assert command(mixture, size, f"{line} --steps {steps} --resume {layout}", "run") == [0] * size
    assert formulas.distance(saved(mixture, "run"), saved(mixture, "alone")) < 1e-10
    (ours,), (theirs,) = (Path(run, "model").glob("*.safetensors") for run in ("run", "alone"))
    assert any(row["prefix_saved_frac"] for row in mixture.rows("run/speed.jsonl"))  # so the probe has allowed packing
    assert load_file(ours).keys() == load_file(theirs).keys()
    last = [mixture.rows(f"{run}/metrics.jsonl")[-1]["eval_loss"] for run in ("run", "alone")]
    assert last[0] == approx(last[1], rel=1e-10)


@pytest.mark.parametrize("experts", [2, 6])
def test_uneven_and_empty_shards_of_experts_are_saved_and_exported(mixture, experts):
    tiny.save(mixture.model, "qwen3_moe", num_experts=experts)
    line = f"sft --data d.jsonl {EXACT} --save-every 1"
    mixture.run(f"{line} --steps 3", "alone")
    for steps, (size, layout) in enumerate([(4, "--expert-parallel 2"), (1, ""), (4, "--expert-parallel 2")], 1):
        assert command(mixture, size, f"{line} --steps {steps} --resume {layout}", "run") == [0] * size
    assert formulas.distance(saved(mixture, "run"), saved(mixture, "alone")) < 1e-10


@pytest.mark.parametrize("more", ["--kl-coef 0.1 --lag 1", "--kl-coef 0.1 --lora-rank 2"])
def test_grpo_samples_from_experts_that_are_split(mixture, more):
    line = f"grpo {RL} {EXACT} --group-size 3 --steps 3 --replay-routes --moe-aux-coef 0.1 {more}"
    right = untimed(mixture.run(line, "alone"))
    assert command(mixture, 4, f"{line} --expert-parallel 2", "run") == [0] * 4
    for ours, theirs in zip(untimed(mixture.rows("run/metrics.jsonl")), right, strict=True):
        assert ours == approx(theirs, rel=1e-8, abs=1e-10)
    assert formulas.distance(saved(mixture, "run"), saved(mixture, "alone")) < 1e-10


def test_each_rank_reads_only_its_own_experts(mixture):
    def work(_):
        read, experts_read = StoredExperts.read, []

        def counted(stored, module, dtype, wanted):
            experts_read.extend((module.split(".")[2], index) for index in wanted)
            return read(stored, module, dtype, wanted)

        with patch.object(StoredExperts, "read", counted):
            assert mixture.call("sft --data d.jsonl --steps 1 --expert-parallel 2 --output run") == 0
        return experts_read

    counts = Counter(expert for own in on_ranks(4, work) for expert in own)
    del counts["0", 0]  # each load checks the files on this one
    assert len(counts) == 15 and set(counts.values()) == {2}  # once for the fingerprint, and once for its shard


def quantised(folder, kind):
    """Store a model's experts as gpt-oss or DeepSeek-V3 are published, with random values."""
    weights, config = load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())
    for name, weight in list(weights.items()):
        if kind == "mxfp4" and name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            count, inputs, outputs = weights.pop(name).shape
            weights[f"{name}_blocks"] = torch.randint(256, (count, outputs, inputs // 32, 16), dtype=torch.uint8)
            weights[f"{name}_scales"] = torch.randint(120, 124, (count, outputs, inputs // 32), dtype=torch.uint8)
        elif kind == "fp8" and "_proj" in name:
            weights[name] = weight.to(torch.float8_e4m3fn)
            weights[f"{name}_scale_inv"] = torch.rand(weight.shape[0] // 8, weight.shape[1] // 8) + 0.5
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    config["quantization_config"] = {"quant_method": kind} | ({"weight_block_size": [8, 8]} if kind == "fp8" else {})
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(("family", "kind"), [("gpt_oss", "mxfp4"), ("qwen3_moe", "fp8"), ("mixtral", None)])
def test_experts_that_are_read_in_pieces_equal_those_that_transformers_loads(mixture, family, kind):
    tiny.save(mixture.model, family, dtype=torch.bfloat16, hidden_size=32, intermediate_size=32)
    if kind:
        quantised(mixture.model, kind)
    source = Pretrained(str(mixture.model))
    whole = source.weights(lazy=True).named_parameters()
    assert fingerprint.model_fingerprint(source)["weights"] == {name: fingerprint.weight_hash(x) for name, x in whole}
    line = "sft --data d.jsonl --steps 1 --optimizer sgd --lr 0.1"
    mixture.run(line, "alone")
    assert command(mixture, 2, f"{line} --expert-parallel 2", "run") == [0, 0]
    assert formulas.distance(saved(mixture, "run"), saved(mixture, "alone")) < 1e-6
    assert len({Path(run, "model/config.json").read_text() for run in ("run", "alone")}) == 1


def test_a_missing_expert_is_an_error_on_every_rank(mixture):
    weights = load_file(mixture.model / "model.safetensors")
    del weights["model.layers.1.mlp.experts.7.down_proj.weight"]
    save_file(weights, mixture.model / "model.safetensors", {"format": "pt"})
    for message in command(mixture, 2, "sft --data d.jsonl --expert-parallel 2", "run"):
        assert "lack a part of model.layers.1.mlp.experts.down_proj" in message


def test_a_large_value_is_not_padded_for_every_rank():
    def work(rank):
        with patch.object(dist, "all_gather_object", wraps=dist.all_gather_object) as padded:
            values = Ranks.world().gather(bytes([rank]) * (10**6 if rank % 2 else 3))
        return [(value[0], len(value)) for value in values], len(padded.call_args.args[1] or b"")

    for values, padded_bytes in on_ranks(4, work):
        assert values == [(0, 3), (1, 10**6), (2, 3), (3, 10**6)] and padded_bytes < 100

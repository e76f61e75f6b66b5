"""Quantised weights, small optimisers, and the rows of single tokens."""

import copy
import json

import pytest
import tiny
import torch
from bitsandbytes import functional
from forking import on_ranks
from job import SAMPLING, adapted, logits, stock, write_all
from peft import PeftModel
from safetensors.torch import load_file
from torch import nn
from transformers import AutoModelForSequenceClassification

import isograd
from isograd.weight_formats.low_bit import LowBitLinear, quantise

CPU = torch.device("cpu")


@pytest.fixture
def job(cli):
    write_all(cli)
    return cli


def rounded(model, kind):
    """The layers hold what quantisation leaves of their weights: by bitsandbytes' own calls, or written out."""
    for name, layer in model.named_modules():
        if type(layer) is nn.Linear and ".layers." in name and "lora_" not in name:
            weight = layer.weight.data.float()
            if kind == "nf4":
                weight = functional.dequantize_4bit(*functional.quantize_4bit(weight, quant_type="nf4"))
            else:
                largest = weight.half().abs().amax(1, keepdim=True).float()
                weight = (weight.half() * (127 / largest)).round() * (largest / 127)
            layer.weight.data = weight.to(layer.weight.dtype)
    return model


def stock_gradient(model, batch):
    """The token mean, one sequence at a time."""
    total = sum(example.weight * len(example.targets) for example in batch)
    for example in batch:
        logprobs = model(input_ids=torch.tensor(example.input_ids)[None]).logits[0].log_softmax(-1)
        (-example.weight * logprobs[example.positions, example.targets].sum() / total).backward()
    return torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.requires_grad])


def our_gradient(peft, batch, **cut):
    weights = [weight for weight in peft.parameters() if weight.requires_grad]
    model = isograd.LanguageModel(peft)
    engine, before = isograd.Engine(model, torch.optim.SGD(weights, lr=1), **cut), copy.deepcopy(weights)
    assert model.abilities.fast_path
    engine.forward_backward(batch, isograd.losses.named("sft"))
    engine.optim_step()
    return torch.cat([(old - new).detach().flatten() for old, new in zip(before, weights, strict=True)])


@pytest.mark.parametrize("kind", ["nf4", "int8"])
@pytest.mark.parametrize("cut", [{}, {"micro_batch_tokens": 5, "activation_checkpointing": True}])
def test_the_gradient_on_quantised_weights_is_that_of_the_same_model_uncut(kind, cut):
    peft, batch = tiny.with_lora(tiny.model("phi"), ["q_proj", "fc2"]), tiny.ragged()
    expected, unrounded = stock_gradient(rounded(copy.deepcopy(peft), kind), batch), copy.deepcopy(peft)
    quantise(peft, kind, CPU)
    assert (our_gradient(peft, batch, **cut) - expected).norm() < 1e-5 * expected.norm()
    assert (stock_gradient(unrounded, batch) - expected).norm() > 1e-3 * expected.norm()


def test_nf4_holds_at_most_three_tenths_also_until_the_backward_pass():
    linear = nn.Linear(256, 192, dtype=torch.bfloat16).requires_grad_(False)
    layer, saved = LowBitLinear(linear, "nf4", CPU), []
    held = [x for x in vars(layer).values() if isinstance(x, torch.Tensor)]
    assert sum(x.untyped_storage().nbytes() for x in held) == layer.nbytes <= 0.3 * linear.weight.nbytes
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        assert layer(torch.ones(3, 256, requires_grad=True)).requires_grad
    assert not saved


@pytest.mark.slow
def test_qlora_from_the_first_stage_to_the_export(job):
    line = "sft --data chats.jsonl --eval-data chats.jsonl --lora-rank 2 --quantize nf4 --optimizer sgd --lr 0.3"
    rows = job.run(f"{line} --steps 2")
    assert on_ranks(2, lambda _: job.call(f"{line} --steps 2 --output ranks --micro-batch-tokens 8")) == [0, 0]
    assert job.rows("ranks/metrics.jsonl")[1]["eval_loss"] == pytest.approx(rows[1]["eval_loss"], rel=1e-5)
    assert isograd.eval(model="run", data="chats.jsonl")["loss"] == pytest.approx(rows[1]["eval_loss"])

    assert job.call("export --model run --output rounded") == 0
    expected = PeftModel.from_pretrained(rounded(stock(job.model), "nf4"), "run/model")
    torch.testing.assert_close(logits(stock("rounded")), logits(expected), atol=1e-4, rtol=0)
    assert job.call("export --model run --output plain --quantize none") == 0
    torch.testing.assert_close(logits(stock("plain")), logits(adapted(job.model, "run/model")), atol=1e-4, rtol=0)

    (row,) = job.run(f"grpo --model run {SAMPLING} --steps 1 --track-mismatch --kl-coef 0.1", "rl")
    assert row["mismatch_k3"] < 1e-8 and row["kl_mean"] < 1e-8
    assert (
        job.run(f"grpo --model run {SAMPLING} --quantize int8 --steps 1 --dtype bfloat16", "half")[0]["grad_norm"] > 0
    )


@pytest.mark.parametrize("optimizer", ["adamw8bit", "muon"])
def test_an_optimiser_resumes_to_the_same_bits(job, optimizer):
    job.model = tiny.save(job.path / "wide", hidden_size=64, intermediate_size=80, num_hidden_layers=1)
    line = f"sft --data chats.jsonl --optimizer {optimizer} --lr 0.003 --save-every 2"
    whole = job.run(f"{line} --steps 4", "whole")
    job.run(f"{line} --steps 2", "resumed")
    job.run(f"{line} --steps 4 --resume", "resumed")
    assert whole[-1]["loss"] < 0.8 * whole[0]["loss"]
    assert len({(job.path / f"{run}/model/model.safetensors").read_bytes() for run in ("whole", "resumed")}) == 1

    stored = torch.distributed.checkpoint.FileSystemReader(job.path / "whole/checkpoints/step-4").read_metadata()
    types = {key: entry.properties.dtype for key, entry in stored.state_dict_metadata.items()}
    matrix, embeddings = "module.model.layers.0.mlp.up_proj.weight", "module.model.embed_tokens.weight"
    if optimizer == "muon":
        assert {f"momentum_buffer/{matrix}", f"exp_avg/{embeddings}"} <= types.keys()
    else:
        assert (types[f"state1/{matrix}"], types[f"state1/{embeddings}"]) == (torch.uint8, torch.float32)


@pytest.mark.slow
def test_muon_orthogonalises_the_update_also_when_sharded(job):
    line, name = "sft --data chats.jsonl --optimizer muon --lr 0.01 --steps 1", "model.layers.0.mlp.up_proj.weight"
    job.run(line)
    assert on_ranks(2, lambda _: job.call(f"{line} --output ranks")) == [0, 0]
    start, alone, sharded = (load_file(f"{x}/model.safetensors")[name] for x in (job.model, "run/model", "ranks/model"))
    singular_values = torch.linalg.svdvals(alone - start) / (0.01 * 0.2 * 24**0.5)
    assert singular_values[0] < 1.3 and singular_values[7] > 0.6
    assert (sharded - alone).norm() < 0.1 * (alone - start).norm()  # its iteration runs in bfloat16


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--quantize nf4", "quantize applies only with lora_rank"),
        ("--quantize nf4 --lora-rank 2 --compile", "compile does not cover quantize"),
        ("--lora-rank 2 --lora-tokens ab", "no single token"),
        ("--lora-rank 2 --lora-tokens a --lora-targets lm_head", "single tokens beside an adapter on lm_head"),
        ("--lora-rank 2 --lora-targets lm_head --optimizer muon", "this run trains none"),
        ("--lora-rank 2 --save-dtype bfloat16", "save_dtype applies only with merge_lora"),
    ],
)
def test_bad_input(job, flags, message):
    assert message in job.error(f"sft --data chats.jsonl {flags}")


def test_adams_options_are_not_silently_unused_under_muon(job):
    line = "sft --data chats.jsonl --optimizer muon --steps 1 --lora-rank 2"
    job.run(line)
    assert "muon updates all that this run trains: remove adam_eps" in job.error(f"{line} --adam-eps 1e-6")


def with_added_tokens(job, tied):
    job.model = tiny.save(job.path / "base", tie_word_embeddings=tied)
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<plan>", "</plan>"], special_tokens=True)
    tokenizer.save_pretrained(job.model)
    job.write("plans.jsonl", [{"prompt": "Go", "completion": "<plan>a</plan>"}])
    return torch.tensor([tokenizer.encode("Go<plan>a</plan>")])


@pytest.mark.parametrize("tied", [pytest.param(True, marks=pytest.mark.slow), False])
@pytest.mark.parametrize("lora", [pytest.param("", marks=pytest.mark.slow), "--lora-rank 2"])
def test_added_tokens_get_rows_that_learn(job, tied, lora):
    ids = with_added_tokens(job, tied)
    line = f"sft --data plans.jsonl {lora} --lr 0.05 --save-every 10"
    job.run(f"{line} --steps 10")
    assert "no row for 2 of the tokenizer's tokens" in job.stderr and "fused" not in job.stderr
    job.run(f"{line} --steps 25 --resume")
    (row,) = job.run("sft --model run --data plans.jsonl --lr 0 --steps 1", "next")
    assert job.call("export --model next --output out") == 0, job.stderr
    logprobs = logits(stock("out"), ids).log_softmax(-1)[1:].gather(1, torch.tensor([*ids[0, 2:], 2])[:, None])
    assert row["loss"] == pytest.approx(-logprobs.mean().item(), abs=1e-4) and logprobs[[0, 2]].exp().min() > 0.1


def test_a_tokenizer_that_is_larger_changes_nothing_unless_the_data_needs_it(job):
    with_added_tokens(job, tied=True)
    job.run("sft --data chats.jsonl --steps 1")
    assert stock("run/model").config.vocab_size == tiny.VOCABULARY


@pytest.mark.parametrize("tied", [True, False])
def test_the_gradient_of_single_rows_is_pefts_own(tied):
    from isograd.lora.adapter import add_lora

    peft, batch = add_lora(tiny.model(tie_word_embeddings=tied), 2, 2, None, tokens=[5, 40, 77]), tiny.ragged()
    with torch.no_grad():
        for weight in filter(lambda weight: weight.requires_grad, peft.parameters()):
            weight.normal_(std=0.2)
    expected = stock_gradient(copy.deepcopy(peft), batch)
    assert (our_gradient(peft, batch, micro_batch_tokens=9) - expected).norm() < 1e-5 * expected.norm()


def with_untrained_chat_tokens(job):
    base = tiny.model(tie_word_embeddings=False)
    base.lm_head.weight.data[[1, 2]] = base.lm_head.weight.data[0].clone()
    job.model = tiny.save(job.path / "base")
    base.save_pretrained(job.model)


@pytest.mark.parametrize("target", ["embed_tokens", "lm_head"])
def test_an_adapter_on_the_embeddings_or_the_head_trains_no_single_tokens(job, target):
    with_untrained_chat_tokens(job)
    job.run(f"sft --data chats.jsonl --lora-rank 2 --lora-targets q_proj {target} --steps 1")
    assert "may not learn to write them" in job.stderr
    assert json.loads((job.path / "run/model/adapter_config.json").read_text())["trainable_token_indices"] is None


@pytest.mark.slow
def test_a_reward_models_adapter_with_single_tokens_opens_in_peft(job):
    with_untrained_chat_tokens(job)
    line = "reward --data pairs.jsonl --lora-rank 2 --lr 0.01 --steps 2 --merge-lora"
    assert on_ranks(2, lambda _: job.call(f"{line} --output run")) == [0, 0]
    base = AutoModelForSequenceClassification.from_pretrained(job.model, num_labels=1)
    adapter = PeftModel.from_pretrained(base, "run/model")
    assert adapter.active_peft_config.trainable_token_indices == {"model.embed_tokens": [2]}
    merged = AutoModelForSequenceClassification.from_pretrained("run/merged")
    torch.testing.assert_close(logits(adapter), logits(merged), atol=1e-4, rtol=0)


@pytest.mark.slow
def test_lora_learns_an_end_token_that_the_base_never_trained(job):
    with_untrained_chat_tokens(job)
    job.write("one.jsonl", [{"prompt": "Go", "completion": "a"}])
    line = "sft --data one.jsonl --lora-rank 2 --lr 0.05 --steps 20"
    job.run(line)
    assert "the base has never trained <|end|>" in job.stderr
    assert on_ranks(2, lambda _: job.call(f"{line} --output ranks")) == [0, 0]
    for run in ("run", "ranks"):
        assert (
            logits(adapted(job.model, f"{run}/model"), torch.tensor([tiny.tokenizer().encode("Goa")]))[-1].softmax(0)[2]
            > 0.5
        )


def test_a_trained_base_gets_a_plain_adapter(job):
    job.run("sft --data chats.jsonl --lora-rank 2 --steps 1")
    assert json.loads((job.path / "run/model/adapter_config.json").read_text())["trainable_token_indices"] is None

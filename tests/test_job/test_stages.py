"""One stage's result as the next one's model."""

import json
import math
import shutil

import pytest
import tiny
import torch
from forking import on_ranks
from job import CHATS, PAIRS, SAMPLING, adapted, logits, reply_logprob, stock, write_all
from safetensors.torch import load_file
from transformers import AutoTokenizer

import isograd
from isograd.core.ranks import Ranks

LORA = "--lora-rank 2 --lr 0.02 --steps 2"


@pytest.fixture(scope="module")
def first_stage(model_dir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stage") / "sft"
    return isograd.sft(model=model_dir, data=CHATS, lora_rank=2, lora_alpha=5, lr=0.02, steps=3, output=folder).folder


@pytest.fixture
def job(cli, first_stage):
    write_all(cli)
    shutil.copytree(first_stage, cli.path / "sft")
    return cli


def dpo_loss(policy, reference):
    tokenizer, losses = tiny.tokenizer(), []
    for pair in PAIRS:
        prompt = tokenizer.encode(pair["prompt"])
        sides = [[*tokenizer.encode(pair[side]), 2] for side in ("chosen", "rejected")]
        gains = [reply_logprob(policy, prompt, ids) - reply_logprob(reference, prompt, ids) for ids in sides]
        losses.append(-torch.nn.functional.logsigmoid(0.1 * (gains[0] - gains[1])))
    return torch.stack(losses).mean().item()


@pytest.mark.parametrize("name", ["sft", "sft/model"])
def test_dpo_goes_on_in_the_adapter_and_measures_from_it(job, name):
    first = job.run(f"dpo --model {name} --data pairs.jsonl --eval-data pairs.jsonl --steps 2 --lr 0.02", "dpo")
    assert first[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    config = json.loads((job.path / "dpo/model/adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["r"], config["lora_alpha"]) == (str(job.model), 2, 5)
    expected = dpo_loss(adapted(job.model, "dpo/model"), adapted(job.model, "sft/model"))
    assert first[-1]["eval_loss"] == pytest.approx(expected, rel=1e-4)
    assert expected != pytest.approx(dpo_loss(adapted(job.model, "dpo/model"), stock(job.model)), rel=1e-3)


def test_an_adapter_trains_at_the_rate_of_lora(job):
    assert job.run("sft --model sft --data chats.jsonl")[0]["lr"] == 1e-4


def test_an_adapter_as_the_reference_of_its_base(job):
    (row,) = job.run("dpo --reference sft --data pairs.jsonl --steps 1")
    assert row["loss"] == pytest.approx(dpo_loss(stock(job.model), adapted(job.model, "sft/model")), rel=1e-4)


@pytest.mark.slow
def test_the_kl_term_measures_from_the_adapter_as_it_was_also_after_resuming(job):
    line = f"grpo --model sft {SAMPLING} --kl-coef 0.5 --lr 0.02 --save-every 1"
    default = job.run(f"{line} --steps 3", "default")
    named = job.run(f"{line} --steps 3 --reference sft", "named")
    job.run(f"{line} --steps 2", "resumed")
    resumed = job.run(f"{line} --steps 3 --resume", "resumed")
    assert default[0]["kl_mean"] == pytest.approx(0, abs=1e-9) and default[2]["kl_mean"] > 1e-4
    assert [named[2]["kl_mean"], resumed[2]["kl_mean"]] == pytest.approx([default[2]["kl_mean"]] * 2, rel=1e-3)


@pytest.mark.slow
def test_an_adapter_as_the_teacher(job):
    line = "distill --data prompts.jsonl --max-new-tokens 4 --steps 1"
    assert job.run(f"{line} --model sft --teacher sft", "same")[0]["loss"] == pytest.approx(0, abs=1e-6)
    assert job.run(f"{line} --teacher sft", "base")[0]["loss"] > 1e-3


def test_rank_0_folds_the_adapter_in_and_trains_all_weights(job):
    job.run("sft --model sft --data chats.jsonl --lora-rank 0 --lr 0 --steps 1")
    torch.testing.assert_close(logits(stock("run/model")), logits(adapted(job.model, "sft/model")), atol=1e-4, rtol=0)


def test_a_continued_adapter_is_merged_whole(job):
    job.run(
        "sft --model sft --data chats.jsonl --lr 0.02 --steps 1 --merge-lora --lora-rank 2 --lora-targets all-linear"
    )
    torch.testing.assert_close(logits(stock("run/merged")), logits(adapted(job.model, "run/model")), atol=1e-4, rtol=0)


@pytest.mark.slow
def test_the_template_and_the_value_head_carry_on(job):
    job.write("other.jinja", tiny.CHATML.replace("m.role", "m.role | upper").replace("assistant", "ASSISTANT"))
    job.run(f"ppo {SAMPLING} {LORA} --chat-template other.jinja", "one")
    job.run(f"ppo --model one {SAMPLING} --lr 0 --steps 1", "two")
    heads = [load_file(f"{run}/model/value_head.safetensors")["weight"] for run in ("one", "two")]
    assert heads[0].any() and torch.equal(*heads)
    assert "ASSISTANT" in AutoTokenizer.from_pretrained("two/model").chat_template


@pytest.mark.slow
def test_sharded_ranks_go_on_as_one_does(job):
    line = "dpo --model sft --data pairs.jsonl --steps 2 --optimizer sgd --lr 0.5"
    alone = job.run(line, "alone")
    assert on_ranks(2, lambda _: job.call(f"{line} --output ranks")) == [0, 0]
    assert job.rows("ranks/metrics.jsonl")[1]["loss"] == pytest.approx(alone[1]["loss"], rel=1e-5)
    assert alone[1]["loss"] != pytest.approx(math.log(2), rel=1e-4)


@pytest.mark.slow
def test_the_server_serves_an_adapter_folded_in(job):
    from isograd.config.options.serve import ServeConfig
    from isograd.engine.build import Loader
    from isograd.server.backend.shared_model import SharedModel

    config = ServeConfig(model="sft")
    served = SharedModel(config, Loader(config, Ranks())).model.module
    torch.testing.assert_close(logits(served), logits(adapted(job.model, "sft/model")), atol=1e-4, rtol=0)


def test_a_result_is_a_model_too(job):
    second = isograd.dpo(model=isograd.sft(model="sft", data=CHATS, steps=1), data=PAIRS, steps=1)
    assert second.metrics[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--lora-rank 4", "whose lora_rank is 2"),
        ("--lora-alpha 4", "whose lora_alpha is 5"),
        ("--lora-targets q_proj", "has other targets"),
        ("--lora-tokens a", "with the tokens that it has"),
        ("--output sft --overwrite", "this run would replace"),
    ],
)
def test_what_contradicts_the_adapter_is_refused(job, flags, message):
    assert message in job.error(f"sft --model sft --data chats.jsonl {flags}")


def test_a_broken_stage_is_named(job):
    file, line = job.path / "sft/model/adapter_config.json", "sft --model sft --data chats.jsonl"
    config = json.loads(file.read_text())
    for change, message in [
        ({"base_model_name_or_path": "/nowhere/base"}, "the base of the adapter"),
        ({"base_model_name_or_path": "sft"}, "is its own base"),
        ({"target_modules": [*config["target_modules"], "embed_tokens"]}, "missing adapter keys"),
        ({"peft_type": "IA3"}, "only LoRA"),
    ]:
        file.write_text(json.dumps(config | change))
        assert message in job.error(line)
    shutil.rmtree(job.path / "sft/model")
    assert "has written no model yet" in job.error(line)


def test_a_run_does_not_replace_the_base_of_its_adapter(job):
    job.run("sft --data chats.jsonl --steps 1", "full")
    job.run(f"sft --model full --data chats.jsonl {LORA}", "adapter")
    assert "would replace" in job.error("sft --model adapter --data chats.jsonl --output full --overwrite")


def test_an_adapter_of_stock_peft_goes_on_quietly_and_names_its_base_in_full(job, recwarn):
    shutil.copytree(job.model, "base")
    tiny.with_lora(stock("base"), ["q_proj"]).save_pretrained("theirs")
    (row,) = job.run("dpo --model theirs --data pairs.jsonl --steps 1")
    assert row["loss"] == pytest.approx(math.log(2), abs=1e-6) and not any("renamed" in str(x) for x in recwarn)
    config = json.loads((job.path / "run/model/adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == str(job.path / "base")


def test_a_best_folder_of_the_users_own_does_not_stand_for_the_run(job):
    shutil.copytree(job.model, "sft/best")
    assert isograd.eval(model="sft", data=CHATS) == isograd.eval(model="sft/model", data=CHATS)

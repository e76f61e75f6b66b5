"""isograd reward and isograd kto, against their formulas on stock transformers, one sequence at a time."""

import math

import pytest
import tiny
import torch
from forking import on_ranks
from job import PAIRS, grad_norm, reply_logprob, stock, write_all
from peft import PeftModel
from torch.nn.functional import logsigmoid
from transformers import AutoModelForSequenceClassification

import isograd
from isograd.engine.engine import Engine

CUTS = ["", "--micro-batch-tokens 7 --no-share-prefixes"]
TOKENIZER = tiny.tokenizer()
WEIGHTS = [1, 0.5, 2, 1, 3]
LABELLED = [
    {"prompt": pair["prompt"], "completion": pair["chosen"], "label": label, "weight": weight}
    for pair, label, weight in zip(PAIRS, [True, False, 0, "TRUE", 1], WEIGHTS, strict=True)
]


def as_chat(prompt, reply):
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]


CHAT_PAIRS = [
    {side: as_chat(pair["prompt"], pair[side]) for side in ("chosen", "rejected")} | {"weight": weight}
    for pair, weight in zip(PAIRS, WEIGHTS, strict=True)
]


@pytest.fixture
def job(cli):
    write_all(cli)
    cli.write("labelled.jsonl", LABELLED)
    cli.write("chat_pairs.jsonl", CHAT_PAIRS)
    return cli


def score(classifier, chat):
    return classifier(input_ids=TOKENIZER.apply_chat_template(chat, return_tensors="pt")["input_ids"]).logits[0, 0]


def saved_classifier(folder, **changes):
    torch.manual_seed(1)
    config = tiny.model(num_labels=1, **changes).config
    AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    TOKENIZER.save_pretrained(folder)
    return AutoModelForSequenceClassification.from_pretrained(folder)


def check_every_cut(job, line, loss, model):
    loss.backward()
    assert on_ranks(2, lambda _: job.call(f"{line} --output ranks")) == [0, 0]
    rows = [job.run(f"{line} {cut}", f"cut{number}")[0] for number, cut in enumerate(CUTS)]
    for row in [*rows, *job.rows("ranks/metrics.jsonl")]:
        assert (row["loss"], row["grad_norm"]) == pytest.approx((loss.item(), grad_norm(model)), rel=2e-5)
    return rows[0]


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{}, {"tie_word_embeddings": False, "pad_token_id": 3}])  # 3 ends each chat
def test_the_reward_models_loss_is_its_formula(job, changes):
    model = saved_classifier(job.path / "judge", **changes)
    chosen, rejected = (
        torch.stack([score(model, pair[side]) for pair in CHAT_PAIRS]) for side in ("chosen", "rejected")
    )
    weights = torch.tensor(WEIGHTS) / sum(WEIGHTS)
    loss = weights @ (-logsigmoid(chosen - rejected) + 0.2 * (chosen + rejected) ** 2)
    row = check_every_cut(job, "reward --model judge --data chat_pairs.jsonl --center-coef 0.2", loss, model)
    assert row["accuracy"] == pytest.approx(float(weights @ (chosen > rejected).float()))


@pytest.mark.slow
def test_a_pairs_margin_is_subtracted(job):
    model, margins = saved_classifier(job.path / "judge"), [1.5, None, "0,25", -1, 0]
    job.write("margins.jsonl", [pair | {"margin": margin} for pair, margin in zip(CHAT_PAIRS, margins, strict=True)])
    gaps = torch.stack([score(model, pair["chosen"]) - score(model, pair["rejected"]) for pair in CHAT_PAIRS])
    weights = torch.tensor(WEIGHTS) / sum(WEIGHTS)
    loss = weights @ -logsigmoid(gaps - torch.tensor([1.5, 0, 0.25, -1, 0]))
    check_every_cut(job, "reward --model judge --data margins.jsonl", loss, model)
    assert "--ignore-keys margin" in job.error("dpo --data margins.jsonl")
    job.write("margins.jsonl", [CHAT_PAIRS[0] | {"margin": "wide"}])
    assert "line 1: margin must be a number" in job.error("reward --data margins.jsonl")


@pytest.mark.parametrize("method", ["reward", "dpo", "kto"])
def test_a_record_whose_replies_are_cut_off_counts_in_no_figure(job, method):
    saved_classifier(job.path / "judge")
    tiny.save(job.path / "reference", seed=1)
    fitting = [record for record in (LABELLED if method == "kto" else PAIRS) if len(record["prompt"]) < 4]
    useless = [fitting[0] | {"prompt": "Q" * 50}]
    if method != "kto":
        useless.append(fitting[0] | {"rejected": fitting[0]["chosen"]})
    line = f"{method} --max-length 48 " + ("--model judge" if method == "reward" else "--reference reference")

    def figures(records, output):
        (row,) = job.run(f"{line} --data {job.write('d.jsonl', records)} --no-shuffle", output)
        return {name: row[name] for name in ("loss", "grad_norm", "accuracy", "margin") if name in row}

    assert figures(fitting, "without") == pytest.approx(figures(useless + fitting, "with"), rel=1e-5)
    assert "left out of the loss and the metrics" in job.stderr
    assert "--max-length" in job.error(f"{line} --data {job.write('d.jsonl', useless)}")


def test_a_resumed_dpo_run_asks_the_reference_only_for_the_pairs_that_are_left(job, monkeypatch):
    line = "dpo --data pairs.jsonl --batch-size 1 --lr 0.01 --save-every 4"
    whole = job.run(f"{line} --steps 5", "whole")
    job.run(f"{line} --steps 4")
    asked, forward = [], Engine.forward
    monkeypatch.setattr(Engine, "forward", lambda engine, pairs: asked.extend(pairs) or forward(engine, pairs))
    assert job.run(f"{line} --steps 5 --resume")[-1]["loss"] == whole[-1]["loss"]
    assert len(asked) == 1


@pytest.mark.parametrize("lora", ["", "--lora-rank 2 --merge-lora"])
def test_a_trained_reward_model_opens_in_transformers_and_rewards_a_run(job, lora):
    job.model = tiny.save(job.path / "base", tie_word_embeddings=False)
    rows = job.run(f"reward --data chat_pairs.jsonl --eval-data chat_pairs.jsonl --lr 0.01 --steps 6 {lora}", "judge")
    assert rows[0]["loss"] == pytest.approx(math.log(2)) and rows[-1]["eval_accuracy"] == 1
    assert isograd.eval(model="judge", data="chat_pairs.jsonl")["loss"] == pytest.approx(rows[-1]["eval_loss"])
    assert job.call("export --model judge --output exported") == 0, job.stderr

    classifiers = []
    for folder in ("exported", "judge/merged" if lora else "judge/model"):
        model, report = AutoModelForSequenceClassification.from_pretrained(folder, output_loading_info=True)
        assert not report["missing_keys"] and not report["unexpected_keys"]
        classifiers.append(model)
    if lora:
        base = AutoModelForSequenceClassification.from_pretrained(job.model, num_labels=1)
        classifiers.append(PeftModel.from_pretrained(base, "judge/model"))

    job.write("questions.jsonl", [{"prompt": as_chat(text, "")[:1]} for text in ("Q", "Why not")])
    (row,) = job.run("grpo --data questions.jsonl --reward judge --group-size 2 --max-new-tokens 5 --steps 1")
    assert "reward/judge" in row
    for sample in job.rows("run/samples.jsonl"):
        chat = as_chat(sample["prompt"][0]["content"], sample["completion"])
        assert [score(x, chat).item() for x in classifiers] == pytest.approx(
            [sample["reward"]] * len(classifiers), abs=1e-4
        )


def test_what_is_no_reward_model_is_refused(job):
    assert "is no reward model" in job.error(f"grpo --data prompts.jsonl --reward {job.model}")
    saved_classifier(job.path / "judge")
    assert job.call("chat --model judge") == 2 and "writes no text" in job.stderr
    assert "FILE.py:FUNCTION" in job.error("grpo --data prompts.jsonl --reward ./spread.py")


def test_a_loaded_classifier_is_no_reward_function(job):
    with pytest.raises(isograd.InputError, match="pass that folder"):
        isograd.grpo(model=job.model, data="prompts.jsonl", reward=saved_classifier(job.path / "judge"))


def test_the_plan_counts_a_reward_model_whole_on_each_rank(job):
    saved_classifier(job.path / "judge")

    def planned_bytes(_):
        plan = isograd.grpo(model=job.model, data="prompts.jsonl", reward="judge", dry_run=True).plan
        return plan.footprint.frozen_models

    assert on_ranks(2, planned_bytes) == [4 * tiny.model().num_parameters()] * 2


@pytest.mark.slow
def test_the_kto_loss_is_its_formula(job):
    policy, reference = stock(job.model), stock(tiny.save(job.path / "reference", seed=4))
    prompts = [TOKENIZER.encode(record["prompt"]) for record in LABELLED]
    replies = [[*TOKENIZER.encode(record["completion"]), 2] for record in LABELLED]

    def gain(prompt, reply):
        return reply_logprob(policy, prompt, reply) - reply_logprob(reference, prompt, reply).detach()

    weights = torch.tensor(WEIGHTS) / sum(WEIGHTS)
    point = (weights @ torch.stack([gain(prompts[at], replies[at - 1]) for at in range(5)])).detach()
    if point < 0:  # it would be clamped, and hide a mistake
        policy, reference, point = reference, policy, -point
        job.model, names = job.path / "reference", f"--reference {job.model}"
    else:
        names = "--reference reference"
    chance = torch.sigmoid(0.2 * (torch.stack(list(map(gain, prompts, replies))) - point))
    loss = weights @ torch.where(torch.tensor([True, False, False, True, True]), 1.5 * (1 - chance), 0.7 * chance)
    line = f"kto --data labelled.jsonl {names} --beta 0.2 --desirable-weight 1.5 --undesirable-weight 0.7 --no-shuffle"
    assert check_every_cut(job, line, loss, policy)["reference_point"] == pytest.approx(float(point), rel=1e-4)
    assert point > 0.1


def test_the_reference_point_is_never_negative():
    assert isograd.losses.kto_reference_point([torch.tensor([-2.0, 0.5]), torch.tensor([1.0])], [1, 1]) == 0
    assert isograd.losses.kto_reference_point([], []) == 0


@pytest.mark.parametrize("lora", [0, 2])
def test_kto_parts_the_two_kinds(model_dir, tmp_path, lora):
    data = [{"messages": as_chat("Q" * n, reply), "label": reply == "yes"} for n in (1, 4) for reply in ("yes", "no")]
    options = {"lora_rank": lora, "lr": 0.01, "batch_size": 3, "epochs": 3}  # the last batch has one record
    rows = isograd.kto(model=model_dir, data=data, eval_data=data, output=tmp_path, **options).metrics
    assert rows[0]["loss"] == pytest.approx(0.5)
    assert rows[-1]["eval_desirable_reward"] > 0 > rows[-1]["eval_undesirable_reward"]


def test_a_label_judges_the_last_reply_alone(job):
    job.write("long.jsonl", [{"messages": as_chat("A", "first") + as_chat("B", "last"), "kto_tag": False}])
    assert job.call("inspect --data long.jsonl --method kto") == 0
    assert "⟦last" in job.stdout and "⟦first" not in job.stdout


@pytest.mark.parametrize(("label", "message"), [(None, "needs a label"), ("maybe", "true or false"), (2, "1 or 0")])
def test_a_record_without_a_verdict_is_refused(job, label, message):
    job.write("bad.jsonl", [*LABELLED, LABELLED[0] | {"label": label}])
    error = job.error("kto --data bad.jsonl")
    assert message in error and "line 6" in error


def test_a_changed_reward_model_is_noticed_on_resuming(job):
    job.run("reward --data chat_pairs.jsonl --steps 1", "judge")
    job.write("questions.jsonl", [{"prompt": as_chat("Q", "")[:1]}])
    line = "grpo --data questions.jsonl --reward judge --group-size 2 --max-new-tokens 5 --save-every 1"
    job.run(f"{line} --steps 1")
    job.run(f"{line} --steps 2 --resume")
    assert "has changed" not in job.stderr
    job.run("reward --data chat_pairs.jsonl --steps 2 --overwrite", "judge")
    job.run(f"{line} --steps 3 --resume")
    assert "a reward model has changed since the checkpoint" in job.stderr

"""Figures by source, a row for each evaluated record, and rewards in the evaluations of sft and dpo."""

import json
import random
from pathlib import Path
from statistics import fmean

import pytest
import tasks
import tiny
import torch
from pytest import approx
from runs import PAIRS, RL, command, rows_of, untimed, write_files
from tasks import script
from transformers import AutoModelForCausalLM

import isograd
from isograd.train.reporting.reward_hack import RewardHackWatch

SOURCES = ["long", "a/b", "long", "short"]
EXACT = "--dtype float64 --steps 1 --batch-size 99 --no-shuffle"


@pytest.fixture(autouse=True)
def files(cli):
    write_files(cli)
    records = [row | {"group_id": None} for row in rows_of(tiny.ragged())]
    cli.records = [record | {"topic": SOURCES[index % 4]} for index, record in enumerate(records)]
    cli.write("d.jsonl", cli.records)


def token_losses(model, record):
    ids, labels = torch.tensor(record["input_ids"]), torch.tensor(record["labels"])
    with torch.no_grad():
        losses = torch.nn.functional.cross_entropy(model(ids[None]).logits[0, :-1], labels[1:], reduction="none")
    return losses[labels[1:] != -100].tolist()


def by_source(row, prefix="by/"):
    return {name.removeprefix(prefix): value for name, value in row.items() if name.startswith(prefix)}


@pytest.mark.parametrize("cut", ["", "--micro-batch-tokens 8", "--bitwise"])
def test_a_sources_loss_is_that_of_stock_transformers_on_its_records(cli, cut):
    model, tokens = AutoModelForCausalLM.from_pretrained(cli.model, dtype=torch.float64), {}
    for record in cli.records:
        tokens.setdefault(record["topic"], []).extend((loss, record["weight"]) for loss in token_losses(model, record))
    expected = {f"{name}/loss": fmean(*zip(*pairs, strict=True)) for name, pairs in tokens.items()}
    (row,) = cli.run(f"sft --data d.jsonl --eval-data d.jsonl --metrics-by topic {EXACT} {cut}")
    assert by_source(row) == approx(expected, rel=1e-6) and by_source(row, "initial_eval_by/") == approx(expected)
    assert "unused keys" not in cli.stderr


@pytest.mark.parametrize(
    "line",
    [
        *(
            f"sft --data d.jsonl --z-coef 0.1 --aggregation {mode}"
            for mode in ("token_sum", "seq_mean_token_mean", "seq_mean_token_sum --no-count-empty")
        ),
        "sft --data d.jsonl --aggregation group_mean_token_mean",
        "dpo --data d.jsonl --reference other --sft-coef 0.5",
        "reward --data d.jsonl",
    ],
)
def test_a_sources_loss_is_the_loss_of_a_run_on_that_source_alone(cli, line):
    tiny.save(cli.path / "other", seed=1)
    if not line.startswith("sft"):
        cli.records = [
            pair | {"topic": topic, "weight": len(topic)} for pair, topic in zip(PAIRS, SOURCES, strict=False)
        ]
    elif "group" in line:
        cli.records = [r | {"group_id": f"{r['topic']}{index > 3}"} for index, r in enumerate(cli.records)]
    cli.write("d.jsonl", cli.records)
    (row,) = cli.run(f"{line} --metrics-by topic {EXACT} --micro-batch-tokens 16")
    for topic in ("long", "a/b"):
        cli.write("d.jsonl", [record for record in cli.records if record["topic"] == topic])
        assert row[f"by/{topic}/loss"] == approx(cli.run(f"{line} {EXACT} --overwrite")[0]["loss"], rel=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("options", ["", "--context-parallel 2", "--bitwise"])
def test_two_ranks_give_the_same_figures(cli, options):
    cli.model = tiny.save(cli.path / "moe", "qwen3_moe")
    line = f"sft --data d.jsonl --eval-data d.jsonl --metrics-by topic {EXACT} --moe-aux-coef 0.1"
    (row,) = untimed(cli.run(f"{line} {options if 'bit' in options else ''}", "one"))
    assert command(cli, 2, f"{line} --micro-batch-tokens 16 {options}", "two") == [0, 0]
    assert len(by_source(row)) == 3
    assert untimed(cli.rows("two/metrics.jsonl")) == [row if "bit" in options else approx(row, rel=1e-6)]


def test_distillation_and_kto_report_by_source_also_after_a_resume_within_a_rollout(cli):
    tiny.save(cli.path / "other", seed=1)
    cli.write(
        "p.jsonl", [{"prompt": "Go" * n, "completion": "x", "label": n > 1, "data_source": n % 2} for n in range(1, 5)]
    )
    (row,) = cli.run("kto --data p.jsonl --reference other", "kto")
    assert fmean(by_source(row).values()) == approx(row["loss"]) and by_source(row).keys() == {"0/loss", "1/loss"}
    line = "distill --data p.jsonl --teacher other --max-new-tokens 3 --steps-per-rollout 2 --save-every 2"
    whole = untimed(cli.run(f"{line} --steps 2", "whole"))
    cli.run(f"{line} --steps 1")
    assert untimed(cli.run("distill --resume --steps 2")) == whole and len(by_source(whole[1])) == 2


def sources_of(cli, data, options=""):
    assert cli.call(f"eval --data {data} --json {options}") == 0, cli.stderr
    return sorted(name.removesuffix("/loss") for name in by_source(json.loads(cli.stdout)))


def test_which_source_a_record_has(cli):
    text = {"text": "Some words."}
    for folder in ("x", "y"):
        Path(folder).mkdir()
        cli.write(f"{folder}/train.jsonl", [text])
    for shard in range(2):
        cli.write(f"part-0000{shard}-of-00002.jsonl", [text])
    cli.write("mixed.jsonl", [text | {"environment": "e", "data_source": "d"}, text | {"Data Source": " d\n"}, text])
    cli.write(
        "nested.jsonl",
        [text | {"info": {"level": 1.0}}, text | {"info": {"level": "1.0"}}, text | {"info": {"level": float("nan")}}],
    )
    assert sources_of(cli, "x/train.jsonl") == sources_of(cli, "part-*.jsonl") == []
    tests = ["aime2024.jsonl", "aime2025.jsonl", "math500.jsonl"]
    assert sources_of(cli, " ".join(cli.write(name, [text]) for name in tests)) == tests
    assert sources_of(cli, "x y") == ["x/train.jsonl", "y/train.jsonl"]
    assert sources_of(cli, "mixed.jsonl part-*.jsonl") == ["d", "e", "mixed.jsonl", "part.jsonl"]
    assert sources_of(cli, "nested.jsonl", "--metrics-by info.level") == ["1"]
    assert "line 1: --metrics-by needs a text or a number" in cli.error("sft --data nested.jsonl --metrics-by info")
    assert "no record of nested.jsonl has a value there" in cli.error("sft --data nested.jsonl --metrics-by topik")


def test_the_number_of_sources_is_bounded(cli):
    cli.write("many.jsonl", [{"text": "Some words.", "id": min(n, 40)} for n in range(50)])
    names = sources_of(cli, "many.jsonl", "--metrics-by id")
    assert len(names) == 33 and {"40", "(other)"} < set(names) and "has 41 sources" in cli.stderr


def test_the_best_model_of_one_source_is_kept(cli):
    cli.write("prompts.jsonl", [row | {"data_source": row["prompt"][0]} for row in cli.rows("prompts.jsonl")])
    rows = cli.run(f"grpo {RL} --eval-data prompts.jsonl --steps 3 --lr 0.01 --keep-best eval_by/G/reward")
    assert json.loads(Path("run/best/best.json").read_text())["value"] == max(row["eval_by/G/reward"] for row in rows)


# eval --output


def test_each_records_loss_is_written(cli):
    assert cli.call("eval --data d.jsonl --metrics-by topic --micro-batch-tokens 8 --json --output out/rows.jsonl") == 0
    model = AutoModelForCausalLM.from_pretrained(cli.model)
    for index, (row, record) in enumerate(zip(cli.rows("out/rows.jsonl"), cli.records, strict=True)):
        losses = token_losses(model, record) if record["weight"] else []
        loss = approx(fmean(losses), rel=1e-5) if losses else None
        assert row == {"record": index, "source": record["topic"], "loss": loss}
    assert not any(name.startswith("record/") for name in json.loads(cli.stdout))

    assert "exists already" in cli.error("eval --data d.jsonl --output d.jsonl")
    assert "ends in .jsonl" in cli.error("eval --data d.jsonl --output rows")
    assert "cannot write" in cli.error("eval --data d.jsonl --output d.jsonl/rows.jsonl")
    assert cli.rows("d.jsonl") == cli.records


def test_each_pairs_loss_is_written(cli):
    metrics = isograd.eval(model=cli.model, data=PAIRS, reference=tiny.save(cli.path / "r", seed=1), output="p.jsonl")
    losses = [row["loss"] for row in cli.rows("p.jsonl")]
    assert len(set(losses)) == 3 and fmean(losses) == approx(metrics["loss"])


@pytest.fixture
def answers(cli, monkeypatch):
    """A policy that gets "Say N" right in the first N members of a group, and never beyond 4."""
    cli.model = tasks.save_model(cli.path / "model")

    def reply(prompt, member):
        number = prompt.split("Say ")[-1][0]
        return number if member < int(number) < 5 else "no"

    script(monkeypatch, reply)


def test_each_records_replies_and_pass_rate_are_written(cli, answers):
    cli.write("q.jsonl", [{"question": f"Say {n}", "answer": n, "data_source": f"s{n % 2}"} for n in (0, 1, 4)])
    assert cli.call("eval --data q.jsonl --reward exact_match --samples 4 --json --output rows.jsonl") == 0
    rows, metrics = cli.rows("rows.jsonl"), json.loads(cli.stdout)
    assert [(row["record"], row["pass_rate"], row["answer"]) for row in rows] == [(0, 0, 0), (1, 0.25, 1), (2, 1, 4)]
    assert [(reply["completion"], reply["scores"]) for reply in rows[1]["replies"][:2]] == [
        ("1", {"exact_match": 1}),
        ("no", {"exact_match": 0}),
    ]
    assert (metrics["by/s0/reward"], metrics["by/s1/pass@2"], metrics["pass@4"]) == (0.5, 0.5, approx(2 / 3))


def test_an_evaluation_in_training_samples_as_isograd_eval_does(cli):
    held_out = "--eval-data prompts.jsonl --eval-samples 4 --eval-temperature 0.7 --pass-reward 0.5"
    (row,) = cli.run(f"grpo {RL.partition(' --stop-tokens')[0]} {held_out}")
    options = {"reward": "rewards.py:trl_style", "max_new_tokens": 24, "samples": 4, "temperature": 0.7}
    metrics = isograd.eval(model="run", data="prompts.jsonl", pass_reward=0.5, **options)
    assert [row[f"eval_{name}"] for name in ("reward", "pass@2")] == approx([metrics["reward"], metrics["pass@2"]])
    assert len({e["completion"] for e in cli.rows("run/samples.jsonl") if e["split"] == "eval"}) == 12
    assert "all samples of a prompt are the same" in cli.error(f"grpo {RL} {held_out} --eval-temperature 0")
    assert "applies only with a reward and held-out data" in cli.error(f"grpo {RL} --eval-samples 2")


def say(n):
    return {"role": "user", "content": f"Say {n}"}


def said(n):
    return {"role": "assistant", "content": str(n)}


@pytest.mark.parametrize(
    ("method", "record"),
    [
        ("sft", lambda n: {"messages": [say(9), said(9) | {"weight": 0}, say(n), said(n)]}),
        ("sft", lambda n: {"question": f"Say {n}", "answer": f"Worked out.\n#### {n}"}),
        ("sft", lambda n: {"prompt": f"Say {n}", "completion": " Any text.", "ground_truth": n}),
        ("dpo", lambda n: {"prompt": [say(n)], "chosen": [said(n)], "rejected": [said("no")]}),
        ("dpo", lambda n: {"chosen": [say(n), said(n)], "rejected": [say(n), said("no")]}),
    ],
)
def test_sft_and_dpo_report_the_accuracy_on_their_held_out_records(cli, answers, method, record):
    cli.write("q.jsonl", [record(n) for n in range(1, 9)])
    line = f"{method} --data q.jsonl --eval-split 5 --steps 2 --lr 0.01"
    plain, rows = untimed(cli.run(line, "plain")), untimed(cli.run(f"{line} --reward exact_match --keep-best reward"))
    assert rows[1].items() > plain[1].items()  # the training and the held-out loss are the same
    episodes = [episode for episode in cli.rows("run/samples.jsonl") if episode["step"] == 2]
    asked = [int(str(episode["prompt"]).split("Say ")[-1][0]) for episode in episodes]
    assert len(set(asked)) == 5 and rows[1]["eval_reward"] == fmean(n < 5 for n in asked)


def test_a_reward_that_sft_cannot_use_is_refused(cli):
    cli.write("t.jsonl", [{"text": "One."}, {"text": "Two."}])
    assert "reward applies only with eval_data or eval_split" in cli.error("sft --data t.jsonl --reward exact_match")
    assert "with no prompt to reply to" in cli.error("sft --data t.jsonl --reward exact_match --eval-split 1")


# The alarm


def hack_alarm(signs, steps, noise, seed=0, **parts):
    """The first step at which it rings, and its text."""
    watch, chance = RewardHackWatch(signs), random.Random(seed)
    for step in range(steps):
        row = {f"reward/{name.replace('_', '/')}": part(step) + chance.gauss(0, noise) for name, part in parts.items()}
        if text := watch.after(row):
            return step, text
    return None, ""


def climbs(step):
    return min(0.35 + step / 60, 0.9)


def falls(step):
    return max(0.6 - step / 50, 0)


def test_the_alarm_rings_if_one_part_climbs_while_another_falls():
    step, text = hack_alarm({"judge": 1, "exact": 1}, 60, 0.05, judge=climbs, exact=falls)
    assert step < 25 and "reward/judge has improved from 0." in text and "reward/exact has worsened" in text
    assert hack_alarm({"f": 1}, 60, 0.05, f=climbs, f_acc=falls)[0] < 25
    assert hack_alarm({"f": 1, "cost": -1}, 60, 0.05, f=climbs, cost=climbs)[0] < 30
    late = {"judge": lambda step: step / 300, "exact": lambda step: min(step, 400 - step) / 200}
    assert 200 < hack_alarm({"judge": 1, "exact": 1}, 400, 0.05, **late)[0] < 300


def test_the_alarm_stays_quiet_in_healthy_runs():
    for seed in range(10):
        assert not hack_alarm({"a": 1, "b": 1}, 2000, 0.15, seed, a=lambda step: step / 1000, b=lambda step: 0.5)[1]
    assert not hack_alarm({"a": 1, "cost": -1}, 99, 0.01, a=climbs, cost=falls, a_length=falls)[1]


def test_a_run_shows_the_alarm(cli):
    cli.write(
        "parts.py",
        "def style(completions, trainer_state): return [trainer_state.global_step / 10] * len(completions)\n"
        "def right(completions, trainer_state): return [1 - trainer_state.global_step / 10] * len(completions)\n",
    )
    cli.run("grpo --data prompts.jsonl --reward parts.py:style parts.py:right --max-new-tokens 1 --steps 12")
    assert cli.stderr.count("the reward may be hacked: reward/style has improved") == 1

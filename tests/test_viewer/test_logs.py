"""What a run logs for the viewer is right, changes no weight, and is read back by `read_run`."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import formulas
import pytest
import tiny
import torch
from hypothesis import given, strategies as st
from runs import RL, command, saved, write_files
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from isograd import Example, InputError, Notice, read_run
from isograd.runs.calls import compact_calls, whole_calls

SGD = "--optimizer sgd --lr 1 --max-grad-norm 0 --dtype float64 --micro-batch-tokens 30"
STORED = Path(__file__).parents[1] / "data/stored"
TURN = [{"role": "user", "content": "Go on."}, {"role": "assistant", "content": "Yes.", "reasoning_content": "Hm."}]


@pytest.fixture(autouse=True)
def files(cli):
    write_files(cli).write("chats.jsonl", [{"messages": TURN * turns, "weight": turns} for turns in (1, 4)])
    cli.write("t.jinja", tiny.CHATML.replace("m.content", "(m.reasoning_content if loop.last else '') ~ m.content"))
    cli.write(
        "kto.jsonl",
        [{"messages": TURN[:1] * n + [{"role": "assistant", "content": "A" * n}], "label": n > 1} for n in (1, 2, 3)],
    )


def logprobs_of(model, row):
    calls = [Example.from_completion(call["prompt_ids"], call["completion_ids"]) for call in row["calls"]]
    return torch.cat([torch.zeros(0), *(formulas.logprobs(model, call) for call in calls)])


@pytest.mark.parametrize(
    ("line", "ranks"),
    [
        ("sft --data d.jsonl --aggregation group_mean_token_mean", 1),
        ("sft --data chats.jsonl --chat-template t.jinja", 2),
        ("dpo --data pairs.jsonl --sft-coef 0.3", 1),
        ("kto --data kto.jsonl", 1),
        (f"grpo {RL} --steps 1 --aggregation seq_mean_token_mean --kl-coef 0.5 --reference other", 2),
    ],
)
def test_the_logged_derivatives_give_the_steps_gradient(cli, line, ranks):
    tiny.save(cli.path / "other", seed=1)
    assert command(cli, ranks, f"{line} {SGD} --log-tokens", "run") == [0] * ranks
    model = AutoModelForCausalLM.from_pretrained(cli.model, dtype=torch.float64)
    for row in read_run("run").tokens:
        logprobs = logprobs_of(model, row)
        assert row["logprobs"] == pytest.approx(logprobs.tolist(), rel=1e-5)
        if len(logprobs):
            logprobs.backward(torch.tensor(row["derivatives"], dtype=torch.float64))
    trained = load_file("run/model/model.safetensors")
    step = torch.cat([(weight - trained[name]).flatten() for name, weight in model.named_parameters()]).detach()
    assert formulas.distance(torch.cat([weight.grad.flatten() for weight in model.parameters()]), step) < 1e-5


@pytest.mark.parametrize(
    "line", [f"ppo {RL} --steps 2 --rollout-epochs 2", "sft --data d.jsonl --lora-rank 2 --lora-dropout 0.2"]
)
def test_logging_changes_no_weight(cli, monkeypatch, line):
    cli.run(f"{line} --lr 1e-2 --log-tokens", "most")
    monkeypatch.setattr("isograd.train.loop.with_own_losses", lambda batch: batch.examples)
    cli.run(f"{line} --lr 1e-2", "least")
    assert torch.equal(saved(cli, "most"), saved(cli, "least"))


def test_entropies_and_ratios(cli):
    cli.run(f"grpo {RL} --steps 2 --rollout-epochs 2 --lr 1e-2 --log-tokens")
    first, second = ([row for row in read_run("run").tokens if row["step"] == step] for step in (1, 2))
    (call,) = first[0]["calls"]
    logits = formulas.logits(tiny.model(), Example.from_completion(call["prompt_ids"], call["completion_ids"]))
    assert first[0]["entropies"] == pytest.approx(
        torch.distributions.Categorical(logits=logits).entropy().tolist(), rel=1e-5
    )
    moved = torch.tensor(second[0]["logprobs"]) - torch.tensor(first[0]["logprobs"])
    assert second[0]["ratios"] == pytest.approx(moved.exp().tolist(), rel=1e-4) and moved.abs().max() > 0.01


def test_an_episode_has_its_record_answer_advantage_and_logprobs(cli):
    cli.write("p.jsonl", [{"prompt": "Go:" * (n + 1), "answer": n} for n in range(4)])
    cli.run(
        "grpo --data p.jsonl --reward rewards.py:token_sum --max-new-tokens 5 --group-size 3 --eval-split 1 --steps 1"
    )
    episodes = cli.episodes()
    assert sorted({row["record"] for row in episodes}) == [0, 1, 2, 3]
    for row in episodes:
        assert row["prompt"] == "Go:" * (row["record"] + 1) and row["answer"] == row["record"]
        if row["split"] == "train":
            rewards = torch.tensor([other["reward"] for other in episodes if other["record"] == row["record"]])
            assert row["advantage"] == pytest.approx(float((row["reward"] - rewards.mean()) / rewards.std()), abs=1e-3)
            assert row["calls"][0]["logprobs"] == pytest.approx(logprobs_of(tiny.model(), row).tolist(), abs=1e-5)


def test_a_records_loss_is_its_own_and_a_resume_logs_it_once(cli):
    records = [{"prompt": "Say: ", "completion": "a" * length} for length in (1, 40, 3000)]
    line = f"sft --data {cli.write('r.jsonl', records)} --max-length 60 --micro-batch-tokens 50 --save-every 1 --lr 0"
    cli.run(f"{line} --steps 1")
    with open("run/losses.jsonl", "a") as log:
        log.write('{"step": 2, "record": 0}\n{"step')
    cli.run("sft --resume --steps 2")
    rows = read_run("run").losses
    assert [row["step"] for row in rows] == [1, 1, 1, 2, 2, 2] and len(Path("run/losses.jsonl").read_text()) < 4000
    for row in rows:
        reply = [*tiny.tokenizer().encode(records[row["record"]]["completion"]), 2][:55]
        right = -formulas.logprobs(
            tiny.model(), Example.from_completion(tiny.tokenizer().encode("Say: "), reply)
        ).mean()
        assert row["loss"] == pytest.approx(right.item(), rel=1e-5) and row["place"].endswith(
            f"line {row['record'] + 1}"
        )


@given(st.lists(st.tuples(*[st.lists(st.integers(0, 1), max_size=6)] * 2), max_size=5))
def test_any_calls_are_restored(pairs):
    calls = [{"prompt_ids": prompt, "completion_ids": completion} for prompt, completion in pairs]
    assert list(whole_calls(compact_calls(calls))) == calls == list(whole_calls(calls))


def test_a_long_episode_takes_linear_space():
    calls = [{"prompt_ids": [7, 8, 9] * turn + [7, 8], "completion_ids": [9]} for turn in range(500)]
    assert list(compact_calls(calls))[1:] == [
        {"kept": 3 * n, "new_ids": [7, 8], "completion_ids": [9]} for n in range(1, 500)
    ]


def test_an_earlier_releases_logs_are_read_without_torch():
    program = "import isograd, json, sys; run = isograd.read_run(sys.argv[1])\n"
    program += "print(json.dumps([run.options['method'], run.metrics, run.episodes[:], 'torch' in sys.modules]))"
    seen = json.loads(subprocess.check_output([sys.executable, "-c", program, STORED / "rollout-run-2"]))
    logs = [(STORED / "rollout-run-2" / name).read_text().splitlines() for name in ("metrics.jsonl", "samples.jsonl")]
    assert seen == ["grpo", *([json.loads(line) for line in log] for log in logs), False]


def test_damaged_and_newer_rows_get_a_notice_and_the_rest_is_read(tmp_path):
    run = Path(shutil.copytree(STORED / "rollout-run-2", tmp_path / "run"))
    right = read_run(run).episodes[:]
    first, *rest = (run / "samples.jsonl").read_bytes().splitlines(keepends=True)
    odd = [b"\0\xff\n", b"[1]\n", b'{"step": "x"}\n', b'{"step": 1, "format_version": 9}\n']
    (run / "samples.jsonl").write_bytes(b"".join([first, *odd, *rest, b'{"step": 1']))
    with pytest.warns(Notice) as notices:
        assert list(read_run(run).episodes) == right
    assert [words in str(x.message) for words, x in zip(("3 of its", "newer", "half"), notices, strict=True)] == [
        True
    ] * 3
    with pytest.raises(InputError, match="no run folder"):
        read_run(tmp_path)

"""Whole runs on images against stock transformers, one sequence at a time."""

import pytest
import torch
from runs import command
from seeing import FAMILIES, PROMPTS, SGD, ask, say, weights_in

import isograd
from isograd import read_run
from isograd.engine.memory.plan import FAST_BUDGET
from isograd.models.vision.features import Vision

every_family = pytest.mark.parametrize("seer", FAMILIES, indirect=True)
REWARD = "def length(completion_ids, **_):\n    return [sum(ids) % 7 for ids in completion_ids]\n"
RL = "grpo --data prompts.jsonl --reward r.py:length --group-size 3 --max-new-tokens 5 --batch-size 6"


@pytest.fixture(autouse=True)
def files(cli):
    cli.write("sft.jsonl", [{"prompt": turns, "completion": [say(text)], "images": x} for turns, x, text in PROMPTS])
    pairs = [{"prompt": turns, "chosen": text, "rejected": "No", "images": x} for turns, x, text in PROMPTS]
    cli.write("pairs.jsonl", pairs)
    cli.write("prompts.jsonl", [{"prompt": turns, "images": images} for turns, images, _ in PROMPTS])
    cli.write("r.py", REWARD)


def sft_gradient(seer):
    model = seer.model()
    (-torch.cat([seer.logprobs(model, *record) for record in PROMPTS]).mean()).backward()
    return model


def trained(cli, line, ranks=1):
    assert command(cli, ranks, f"{line} {SGD}", "run") == [0] * ranks if ranks > 1 else cli.run(f"{line} {SGD}")
    return cli.path / "run/model"


@every_family
@pytest.mark.parametrize(("ranks", "tokens"), [(1, 4096), pytest.param(2, 70, marks=pytest.mark.slow)])
def test_sft(cli, seer, ranks, tokens):
    exported = trained(
        cli, f"sft --data sft.jsonl --batch-size 6 --micro-batch-tokens {tokens} --train-tower all", ranks
    )
    assert max(seer.step_error(sft_gradient(seer), exported)) < 1e-5
    assert ranks > 1 or "lacks" not in cli.stderr


@pytest.mark.slow
@every_family
@pytest.mark.parametrize("ranks", [1, 2])
def test_dpo(cli, seer, ranks):
    exported = trained(cli, "dpo --data pairs.jsonl --batch-size 6 --micro-batch-tokens 150 --train-tower all", ranks)
    model = seer.model()
    for turns, images, chosen in PROMPTS:
        margin = seer.logprobs(model, turns, images, chosen).sum() - seer.logprobs(model, turns, images, "No").sum()
        (-torch.nn.functional.logsigmoid(0.1 * (margin - margin.detach())) / len(PROMPTS)).backward()
    assert max(seer.step_error(model, exported)) < 1e-5


@every_family
@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_grpo(cli, seer, ranks):
    exported = trained(cli, f"{RL} --micro-batch-tokens 60 --aggregation token_mean --train-on-truncated", ranks)
    model, episodes = seer.model(), list(read_run("run").episodes)
    for row in episodes:
        logprobs = seer.logprobs(model, *PROMPTS[row["record"]][:2], row["completion_ids"], is_sampled=True)
        assert row["calls"][0]["logprobs"] == pytest.approx(logprobs.tolist(), abs=1e-4)
        (-row["advantage"] * logprobs.sum() / sum(len(other["completion_ids"]) for other in episodes)).backward()
    text_error, tower_error = seer.step_error(model, exported)
    assert text_error < 1e-5 and tower_error == 1  # the tower is frozen
    assert len(list(cli.path.glob("run/sample-images/*"))) == 3


@every_family
def test_greedy_replies_equal_those_of_generate(cli, seer, monkeypatch):
    monkeypatch.setitem(FAST_BUDGET, "cpu", 13)  # so that the passes over prompts are cut
    line = "eval --data prompts.jsonl --reward r.py:length --max-new-tokens 8 --temperature 0 --output rows.jsonl"
    assert cli.call(line) == 0, cli.stderr
    model = seer.model()
    for (turns, images, _), row in zip(PROMPTS, cli.rows("rows.jsonl"), strict=True):
        inputs = seer.inputs(turns, images)
        ids = model.generate(
            **inputs, max_new_tokens=8, do_sample=False, suppress_tokens=seer.media_ids, eos_token_id=2
        )
        assert row["replies"][0]["reward"] == sum(ids[0, inputs["input_ids"].shape[1] :].tolist()) % 7
        reply = seer.processor.tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :]).removesuffix("<|end|>")
        assert "<" in reply or row["replies"][0]["completion"].strip() == reply.strip()


@pytest.mark.parametrize("seer", ["gemma3", "qwen3_vl"], indirect=True)
@pytest.mark.parametrize("way", ["tiles", "context", "slow path", "checkpointing"])
def test_the_other_paths(cli, seer, monkeypatch, way):
    line = "sft --data sft.jsonl --batch-size 6 --train-tower all"
    if way == "tiles":
        for name, value in {"_UNTILED_KEYS": 4, "_FEWEST_TILE_ROWS": 3, "_MOST_TILE_ROWS": 3}.items():
            monkeypatch.setattr(f"isograd.models.attention.tree.{name}", value)
    if way == "slow path":
        monkeypatch.setattr(Vision, "reach", lambda *_: None)
        monkeypatch.setattr(Vision, "rotary", lambda _, ids, __: torch.arange(len(ids))[:, None].numpy())
    line += {"context": " --context-parallel 2", "checkpointing": " --activation-checkpointing"}.get(way, "")
    exported = trained(cli, line, 2 if way == "context" else 1)
    assert max(seer.step_error(sft_gradient(seer), exported)) < 1e-5
    if way == "slow path":
        assert "packed with images, its hidden states differ" in cli.stderr
        cli.run(f"{RL} --steps 1", "rl")
        model = seer.model()
        for row in cli.episodes("rl"):
            logprobs = seer.logprobs(model, *PROMPTS[row["record"]][:2], row["completion_ids"], is_sampled=True)
            assert row["calls"][0]["logprobs"] == pytest.approx(logprobs.tolist(), abs=1e-4)


def test_a_rank_with_no_image_trains_the_tower_with_adam(cli, seer):
    records = [
        {"messages": [ask(None, "What?"), say("Cat")], "images": ["a.png"]},
        {"messages": [ask("Hi"), say("Ho")]},
    ]
    line = f"sft --data {cli.write('two.jsonl', records)} --steps 2 --batch-size 2 --train-tower all --save-every 1"
    line += " --dtype float64 --lr 0.01"
    assert command(cli, 2, line, "two") == [0, 0]
    cli.run(line, "one")
    one, two = weights_in("one/model"), weights_in("two/model")
    assert max((one[name] - two[name]).abs().max() for name in one) < 1e-6


@pytest.mark.parametrize("more", ["", "--lora-rank 2"])
def test_a_frozen_tower_encodes_each_image_once(cli, seer, monkeypatch, more):
    encoded, features = [], Vision._features

    def counting(vision, image):
        before, result = vision.encodings, features(vision, image)
        encoded.extend([image.key] * (vision.encodings - before))
        return result

    monkeypatch.setattr(Vision, "_features", counting)
    cli.run(f"{RL} --steps 2 --kl-coef 0.1 --micro-batch-tokens 40 --eval-data prompts.jsonl {more}")
    assert len(encoded) == len(set(encoded)) == 3


@every_family
@pytest.mark.parametrize("part", ["projector", pytest.param("all", marks=pytest.mark.slow)])
def test_lora_on_the_tower_is_what_its_export_holds(cli, seer, part):
    line = f"sft --data sft.jsonl --eval-data sft.jsonl --steps 2 --lr 0.01 --lora-rank 2 --train-tower {part}"
    loss = cli.run(line)[-1]["eval_loss"]
    assert cli.call("export --model run --output whole") == 0, cli.stderr
    logprobs = torch.cat([seer.logprobs(seer.model("whole"), *record) for record in PROMPTS])
    assert -logprobs.mean().item() == pytest.approx(loss, rel=1e-5)
    assert isograd.eval(model="run", data="sft.jsonl")["loss"] == pytest.approx(loss, rel=1e-5)
    before, after = weights_in(seer.folder), weights_in("whole")
    changed = [name for name in before if not before[name].equal(after[name])]
    assert before.keys() == after.keys()
    assert any(word in name for name in changed for word in ("merger", "projector", "connector", "embed_vision"))
    in_encoder = [name for name in changed if "vis" in name and ("blocks" in name or "layer" in name)]
    assert bool(in_encoder) == (part == "all")

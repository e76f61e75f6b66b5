"""The demo: its table, its task, and one step of its run."""

import asyncio
import json
import subprocess
import sys

import pytest
import scripted
import tiny
from chats import TokenizerOnly
from template_counts import scored_replies, tokenizer_for

from isograd.cli import main
from isograd.data.records.formats import Formats
from isograd.data.tokenize.encoder import Encoder
from isograd.demo import addition, main as demo, office
from isograd.demo.cut_table import gradient_errors


def test_only_the_mean_of_means_depends_on_the_cut():
    errors = gradient_errors()
    assert all(ours < 1e-5 for _, ours, _ in errors)
    assert all(theirs > 0.1 for _, _, theirs in errors[1:])


def test_no_held_out_sum_is_trained_on(tmp_path):
    addition.write(tmp_path, seed=0)
    train, held_out = ((tmp_path / f"{name}.jsonl").read_text().splitlines() for name in ("train", "held_out"))
    sums = [
        {frozenset(line.split("What is ")[2].split("?")[0].split(" + ")) for line in lines}
        for lines in (train, held_out)
    ]
    assert len(sums[1]) == len(held_out) >= 100
    assert not sums[0] & sums[1]


@pytest.mark.slow
def test_the_demo_on_the_real_model(tmp_path):
    command = [sys.executable, "-m", "isograd", "demo", "--steps", "1", "--output", tmp_path / "demo"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "mean of means" in result.stdout
    assert "% before" in result.stdout
    assert (tmp_path / "demo/model/model.safetensors").exists()


@pytest.mark.filterwarnings("error::isograd.Notice")
def test_the_tool_demos_warm_start_is_what_rl_sees(tmp_path):
    office.write(tmp_path, seed=0, demonstrations=9, questions=60, held_out=30)
    shown, train, held_out = (
        [json.loads(line) for line in (tmp_path / f"{name}.jsonl").read_text().splitlines()]
        for name in ("warm_start", "train", "held_out")
    )
    people = [{name for record in records for name in record["directory"]} for records in (train, held_out)]
    assert not people[0] & people[1]
    assert [record["kind"] for record in train] == list(office.KINDS) * 20

    files = {"chat_template": "chat_template.jinja", "response_template": "response_template.json"}
    model = TokenizerOnly(tokenizer_for(office.CHAT_TEMPLATE))
    encoder = Encoder(model, **{option: str(tmp_path / name) for option, name in files.items()})
    for record in shown:
        turns = scored_replies(encoder.examples(Formats("supervised").recognise(record)))
        conversation = scripted.conversation(encoder, *(reply for _, reply in turns))
        for index, (prompt, _) in zip(range(1, len(record["messages"]), 2), turns, strict=True):
            reply = asyncio.run(conversation.reply(record["messages"][:index], record["tools"]))
            assert reply.call.prompt_ids == prompt
            for call in reply.message.get("tool_calls", ()):
                del call["id"]
            assert reply.message == record["messages"][index]


def test_the_tool_demo_on_a_tiny_model(tmp_path, monkeypatch, capsys):
    tokenizer = tokenizer_for(office.CHAT_TEMPLATE)
    tokenizer.save_pretrained(tmp_path / "model")
    tiny.model(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id).save_pretrained(tmp_path / "model")
    for name, value in {"MODEL": str(tmp_path / "model"), "WARM_STEPS": 2, "TOOL_STEPS": 2, "HELD_OUT": 3}.items():
        monkeypatch.setattr(demo, name, value)
    assert main(["demo", "--task", "tools", "--output", str(tmp_path / "demo")]) == 0
    assert "room_of_boss:   0.0% before" in capsys.readouterr().out
    rows = [json.loads(line) for line in (tmp_path / "demo/metrics.jsonl").read_text().splitlines()]
    assert [(row["step"], row["failed_frac"]) for row in rows] == [(1, 0), (2, 0)]

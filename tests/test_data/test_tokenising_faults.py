"""Faults in tokenising that other trainers have shipped, each on its smallest trigger, with the right value."""

import chats
import tiny

from isograd.data.tokenize.seams import encode_turn
from isograd.data.tokenize.turns import Turn


def test_truncation_removes_every_target(cli):
    long = {"input_ids": list(range(3, 16)), "labels": [-100] * 10 + [13, 14, 15]}
    assert "no scored token is left" in cli.error(f"sft --data {cli.write('a.jsonl', [long])} --max-length 8")
    rows = cli.run(f"sft --data {cli.write('b.jsonl', [long, {'input_ids': [3, 4, 5]}])} --max-length 8")
    assert rows[0]["tokens"] == 2
    assert "1 of 2 records have no scored token" in cli.stderr


def test_chat_template_masks():
    tokenizer = tiny.tokenizer()
    (example,) = chats.examples(chats.encoder(tokenizer), chats.turns("hi", "abc"))
    assert tokenizer.convert_ids_to_tokens(example.targets) == ["a", "b", "c", "<|end|>"]


def test_retokenisation(cli):
    tokenizer = tiny.tokenizer(merges=[("a", "b")])
    a, b, ab = tokenizer.convert_tokens_to_ids(["a", "b", "ab"])
    assert tokenizer.encode("ab") == [ab]
    assert encode_turn(tokenizer, Turn("a", "b")) == ([a, b], [-100, b])

    cli.model = tiny.save(cli.path / "merging")
    tokenizer = tiny.tokenizer(merges=[(x, y) for x in "abcde" for y in "abcde"])
    tokenizer.save_pretrained(cli.model)
    cli.write("d.jsonl", [{"prompt": "ab", "answer": "c"}])
    (row,) = cli.run("grpo --data d.jsonl --reward exact_match --max-new-tokens 60 --track-mismatch")
    samples = cli.rows("run/samples.jsonl")
    assert any(tokenizer.encode(tokenizer.decode(s["completion_ids"])) != s["completion_ids"] for s in samples)
    assert row["tokens"] == sum(len(sample["completion_ids"]) for sample in samples)
    assert row["mismatch_abs"] < 1e-5

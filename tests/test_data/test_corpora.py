"""Long text is split so that each token is scored once, and large data is tokenised once, into a cache."""

import os
import signal
from pathlib import Path

import pytest
import tiny
import torch
from forking import on_ranks
from runs import command, saved, untimed, write_files
from transformers import AutoModelForCausalLM

from isograd.data.sets import ExampleSet
from isograd.data.store.chunks import Chunks

TEXTS = [{"text": text} for text in ("Hi", "abcdefghij" * 9, "x" * 15, "y" * 16, "The end. " * 4)]
CHATS = [{"question": f"Count to {n}.", "answer": "1 2 3 " * (1 + n % 7)} for n in range(60)]
SFT = "sft --data d.jsonl --batch-size 8 --lr 1e-2 --eval-split 5"


@pytest.fixture
def cache(cli, monkeypatch):
    monkeypatch.setenv("ISOGRAD_CACHE", str(cli.path / "cache"))
    cli.write("d.jsonl", CHATS)
    return lambda: [path for path in (cli.path / "cache/tokens").iterdir() if path.is_dir()]


@pytest.fixture
def tokenised(cli, monkeypatch):
    """Returns the numbers of the records that any process has tokenised since the last call."""
    log, encode = cli.path / "tokenised", ExampleSet._encode

    def logging(self, number, *rest):
        with log.open("a") as file:
            file.write(f"{number}\n")
        return encode(self, number, *rest)

    def since():
        numbers = sorted(map(int, log.read_text().split()))
        log.write_text("")
        return numbers

    log.touch()
    monkeypatch.setattr(ExampleSet, "_encode", logging)
    return since


@pytest.mark.parametrize("limit", [2, 16, 37])
def test_a_split_scores_each_token_once(cli, limit):
    (row,) = cli.run(f"sft --data {cli.write('d.jsonl', TEXTS)} --max-length {limit} --batch-size 999")
    model, losses = AutoModelForCausalLM.from_pretrained(cli.model), []
    for record in TEXTS:
        ids = torch.tensor([*tiny.tokenizer().encode(record["text"]), 2])
        for start in range(0, len(ids) - 1, limit - 1):
            window = ids[start : start + limit]
            logits = model(window[None]).logits[0, :-1]
            losses += torch.nn.functional.cross_entropy(logits, window[1:], reduction="none").tolist()
    assert row["tokens"] == len(losses) == sum(len(record["text"]) for record in TEXTS)
    assert row["loss"] == pytest.approx(sum(losses) / len(losses), rel=1e-5)


def test_text_is_cut_if_asked_and_a_document_is_held_out_whole(cli):
    line = f"sft --data {cli.write('d.jsonl', TEXTS)} --max-length 16 --batch-size 999"
    assert cli.run(f"{line} --overlong cut", "cut")[0]["tokens"] == 2 + 4 * 15
    (row,) = cli.run(f"{line} --eval-split 1")
    assert row["eval_tokens"] in (2, 90, 15, 16, 36) and row["tokens"] + row["eval_tokens"] == 159


def test_records_that_do_not_fit_are_dropped_and_counted(cli):
    long = {"question": "Why? " * 40, "answer": "So."}
    line = "--max-length 60 --no-shuffle --batch-size 2 --overlong drop"
    cli.write("with.jsonl", [CHATS[0], long, CHATS[1], long])
    cli.write("without.jsonl", CHATS[:2])
    for method in ("sft", "grpo --reward exact_match --max-new-tokens 2 --group-size 2"):
        right = cli.run(f"{method} {line} --overwrite --data without.jsonl")
        assert untimed(cli.run(f"{method} {line} --overwrite --data with.jsonl")) == untimed(right)
        assert "2 of 4 records are left out" in cli.stderr
    assert "--overlong drop" in cli.error("grpo --reward exact_match --max-length 60 --data with.jsonl")
    assert "no record of" in cli.error("sft --max-length 9 --overlong drop --data with.jsonl")


def test_the_cache_changes_nothing_and_a_second_run_tokenises_nothing(cli, cache, as_large_data, tokenised):
    right = cli.run(SFT, "in-memory")
    assert not (cli.path / "cache").exists()
    as_large_data(200)
    assert untimed(cli.run(SFT, "first")) == untimed(right)
    assert cli.call("inspect --data d.jsonl --whole") == 0  # another key, since it holds nothing out
    line = f"{SFT} --overlong drop"  # this waits for all chunks
    cli.run(line, "filling")
    tokenised()
    assert untimed(cli.run(f"{line} --seed 0", "second")) == untimed(right) and tokenised() == []
    assert torch.equal(saved(cli, "second"), saved(cli, "in-memory"))


@pytest.mark.parametrize(
    "change", ["data", "--max-length 50", "--system Hi", "--chat-template t.jinja", "--tokenizer t"]
)
def test_whatever_decides_the_ids_is_in_the_key(cli, cache, as_large_data, monkeypatch, change):
    cli.write("t.jinja", tiny.CHATML.replace("\n", "\n:"))
    tiny.tokenizer(merges=[("C", "o")]).save_pretrained("t")
    line = "sft --data d.jsonl --steps 1 --batch-size 60 --overlong drop"
    as_large_data(200)
    (before,) = cli.run(line, "before")
    if change == "data":  # with the same size and time
        status = os.stat("d.jsonl")
        cli.write("d.jsonl", [*CHATS[:-1], CHATS[-1] | {"answer": CHATS[-1]["answer"][::-1]}])
        os.utime("d.jsonl", ns=(status.st_atime_ns, status.st_mtime_ns))
    else:
        line += f" {change}"
    (after,) = cli.run(line, "after")
    as_large_data(10**9)
    assert before["loss"] != after["loss"] == cli.run(line, "in-memory")[0]["loss"]


def test_two_ranks_share_the_work(cli, cache, as_large_data, tokenised):
    line = f"{SFT} --overlong drop --dtype float64"
    cli.run(line, "one")
    as_large_data(200)
    tokenised()
    assert command(cli, 2, line, "two") == [0, 0] and tokenised() == list(range(60))
    torch.testing.assert_close(saved(cli, "two"), saved(cli, "one"))


@pytest.mark.parametrize("kind", ["records", "checked", "tokens"])
def test_the_cache_survives_a_kill_and_two_runs_at_once(cli, cache, as_large_data, kind):
    line = f"{SFT} --overlong drop"
    right = cli.run(line, "right")
    as_large_data(200)

    def killed_while_writing(_):
        trainer, write = os.getpid(), Chunks.write

        def half(self, written, number, *rest):
            if (written, number) == (kind, 3):
                (self.entry.folder / f"{kind}-3.draft").write_bytes(b"half")
                os.kill(trainer, signal.SIGKILL)
                os._exit(0)
            write(self, written, number, *rest)

        Chunks.write = half
        cli.run(line, "killed")

    assert on_ranks(1, killed_while_writing) == [None]
    beside = []
    outcome = on_ranks(1, lambda _: cli.run(line, "a"), meanwhile=lambda _: beside.append(cli.run(line, "b")))
    assert untimed(outcome[0]) == untimed(beside[0]) == untimed(right) and len(cache()) == 1


def test_a_damaged_chunk_is_made_again_or_refused(cli, cache, as_large_data):
    as_large_data(200)
    right = cli.run(line := f"{SFT} --overlong drop", "right")
    chunk = cache()[0] / "tokens-2"
    chunk.write_bytes(chunk.read_bytes()[:-5])
    assert untimed(cli.run(line)) == untimed(right)
    content = bytearray(chunk.read_bytes())
    content[len(content) // 3] ^= 1
    chunk.write_bytes(content)
    assert "is damaged" in cli.error(line)


def test_the_cache_is_bounded_and_private(cli, cache, as_large_data, monkeypatch):
    as_large_data(200)
    monkeypatch.setenv("ISOGRAD_CACHE_GIB", "0.000001")
    for limit in (100, 101, 102):
        assert on_ranks(1, lambda _, limit=limit: cli.call(f"inspect --data d.jsonl --max-length {limit}")) == [0]
    assert len(cache()) == 1 and Path("cache/tokens").stat().st_mode & 0o077 == 0


def test_a_short_run_on_large_data_tokenises_little_but_checks_every_records_form(cli, cache, as_large_data, tokenised):
    as_large_data(200)
    cli.run(line := "sft --data d.jsonl --steps 1 --batch-size 2")
    assert len(tokenised()) < 15
    cli.write("d.jsonl", [*CHATS, {"text": None}])
    assert "line 61: a record with the keys text (null)" in cli.error(line)


def test_a_run_that_a_late_record_has_stopped_can_be_finished_without_it(cli, cache, as_large_data, monkeypatch):
    line = "sft --data d.jsonl --batch-size 8 --lr 1e-2 --no-shuffle"
    cli.write("d.jsonl", [*CHATS[:50], CHATS[50] | {"weight": 0}, *CHATS[51:]])
    cli.run(line, "right")
    as_large_data(200)
    monkeypatch.setattr(
        "isograd.data.store.stage.Stage.start_helpers", lambda *_, **__: None
    )  # they would be too quick
    cli.write("d.jsonl", [*CHATS[:50], CHATS[50] | {"answer": "a<|end|>b"}, *CHATS[51:]])
    assert "--resume goes on without such records" in cli.error(f"{line} --output run")
    assert len(cli.rows("run/metrics.jsonl")) == 6
    cli.run("sft --resume")
    assert "line 51" in cli.stderr and torch.equal(saved(cli, "run"), saved(cli, "right"))
    assert "line 51" in cli.error(f"{line} --dry-run")


def test_a_resume_on_large_data_is_the_same_run(cli, cache, as_large_data):
    as_large_data(200)
    cli.run(f"{SFT} --steps 6", "whole")
    cli.run(f"{SFT} --steps 3 --save-every 3")
    cli.run("sft --resume --steps 6")
    assert torch.equal(saved(cli, "run"), saved(cli, "whole"))


def test_a_long_chat_costs_what_is_kept_of_it(cli, monkeypatch):
    write_files(cli)
    cli.write("t.jinja", tiny.CHATML.replace("m.content", "(m.reasoning_content if loop.last else '') ~ m.content"))
    rendered, render = [], type(tiny.tokenizer()).apply_chat_template

    def counting(self, messages, *more, **options):
        rendered.append(len(messages))
        return render(self, messages, *more, **options)

    monkeypatch.setattr(type(tiny.tokenizer()), "apply_chat_template", counting)
    turn = [{"role": "user", "content": "Go on."}, {"role": "assistant", "content": "Yes.", "reasoning_content": "Hm."}]
    line = "sft --data d.jsonl --chat-template t.jinja --max-length 100 --overwrite"
    cli.write("d.jsonl", [{"messages": turn * 12}])
    right = cli.run(line)
    cli.write("d.jsonl", [{"messages": turn * 300}])
    assert untimed(cli.run(line)) == untimed(right) and max(rendered) < 100

"""What the viewer's server answers about logs that are odd or damaged."""

import json

import pytest
from runs import write_files
from tokenizers import Tokenizer, decoders, models

from isograd import read_run
from isograd.runtime.json_values import to_json
from isograd.viewer.index import Query
from isograd.viewer.watched import WatchedRun


def write_run(folder, episodes):
    (folder / "metrics.jsonl").write_text('{"step": 1, "loss": 1}\n')
    (folder / "speed.jsonl").write_text('{"step": 1, "tokens_per_second": 5}\n')
    (folder / "samples.jsonl").write_text("".join(to_json({"step": 1} | row) + "\n" for row in episodes))
    return WatchedRun(folder, "run")


def test_half_a_surrogate_pair_is_no_damage(tmp_path):
    name = b"caf\xe9".decode(errors="surrogateescape")
    run = write_run(tmp_path, [{"completion": name}])
    assert [row["completion"] for row in read_run(tmp_path).episodes] == [name]
    assert run.rows(Query(run="run", search="CAF"))["total"] == 1
    assert list(run.overview()["curves"]) == ["loss", "tokens_per_second"]


def test_a_stray_byte_is_spelt(tmp_path):
    tokenizer = Tokenizer(models.BPE({"b": 0, "<0x0A>": 1, "<0xE6>": 2}, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.save(str(tmp_path / "vocabulary.json"))
    run = write_run(tmp_path, [{"calls": [{"prompt_ids": [0], "completion_ids": [0, 1, 2, 0]}]}])
    (sequence,) = run.row(Query(run="run"))["sequences"]
    assert sequence["stretches"][0]["scored"] == ["b", "\n", "", "b"]


def test_two_searches_do_not_restart_each_other(tmp_path, monkeypatch):
    monkeypatch.setattr("isograd.viewer.watched._SECONDS_OF_READING", -1)  # one row for each request
    run = write_run(tmp_path, [{"completion": text} for text in ("a", "b", "ab", "b")])
    for _ in range(5):
        answers = [run.rows(Query(run="run", search=text)) for text in "ab"]
    assert [(answer["progress"], answer["total"]) for answer in answers] == [(1, 2), (1, 3)]


@pytest.mark.parametrize("damaged", ["losses.jsonl", "tokens.jsonl"])
def test_a_damaged_row_never_gives_a_record_the_tokens_of_another(cli, damaged):
    write_files(cli)
    cli.run("sft --data d.jsonl --steps 1 --batch-size 3 --log-tokens")
    folder, second = cli.path / "run", Query(run="run", log="records", number=1)
    intact = WatchedRun(folder, "run").row(second)
    first, *rest = (folder / damaged).read_text().splitlines(keepends=True)
    if damaged == "losses.jsonl":
        (folder / damaged).write_text("".join([first[:9] + "\n", *rest]))
        assert WatchedRun(folder, "run").row(second.model_copy(update={"number": 0})) == intact
    else:
        (folder / damaged).write_text("".join([json.dumps(json.loads(first) | {"calls": 3}) + "\n", *rest]))
        answer = WatchedRun(folder, "run").row(second.model_copy(update={"number": 0}))
        assert answer["row"]["index"] == 0 and "tokens.jsonl" in answer["problems"][0]

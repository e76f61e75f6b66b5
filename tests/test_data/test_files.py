"""The same records in every container and spelling give the same tokens, and the same first step."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
from pathlib import Path

import datasets
import numpy as np
import pyarrow
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny

from isograd import InputError
from isograd.config.options.data import DataOptions
from isograd.data import base
from isograd.data.read import json_text, lines
from isograd.data.read.files import read
from isograd.data.read.sources import HubSet, expand
from isograd.data.records.formats import Formats
from isograd.data.rules import DataRules
from isograd.data.sets import ExampleSet
from isograd.data.tokenize.encoder import Encoder
from isograd.loading.pretrained import Pretrained
from isograd.runs.migrate import FORMAT_1_RULES

TURNS = [
    ('Say "hi", twice; please', "hi, hi"),
    ("Café menu?\nTwo lines", " thé — 3,50 €\tor [{water}]"),
    ("2 + 2", "4"),
]
QA = [{"question": question, "answer": answer} for question, answer in TURNS]
CHATS = [{"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]} for q, a in TURNS]


def jsonl(rows, **options):
    return "".join(json.dumps(row, ensure_ascii=False, **options) + "\n" for row in rows)


def table(rows, spell=json.dumps, **dialect):
    writer = csv.writer(text := io.StringIO(), lineterminator="\n", **dialect)
    writer.writerows([list(rows[0]), *([x if isinstance(x, str) else spell(x) for x in row.values()] for row in rows)])
    return text.getvalue()


def parquet(rows):
    pq.write_table(pa.Table.from_struct_array(pa.array(rows)), buffer := io.BytesIO(), row_group_size=2)
    return buffer.getvalue()


def chats(key, role, content, user, assistant, wrap=lambda text: text):
    return [{key: [{role: user, content: wrap(q)}, {role: assistant, content: wrap(a)}]} for q, a in TURNS]


def parts(text):
    return [{"type": "text", "text": text[:1]}, {"type": "text", "text": text[1:]}]


FILES = {
    "clean.jsonl": jsonl(CHATS),
    "array.json": json.dumps(CHATS, indent=2),
    "array-on-one-line.jsonl": json.dumps(CHATS),
    "indented.json": jsonl(CHATS, indent=1),
    "no-ending": jsonl(CHATS).rstrip(),
    "windows.JSONL": ("\ufeff\n" + jsonl(CHATS).replace("\n", "\n  \n")).replace("\n", "\r\n"),
    "joined-with-cat.jsonl": "".join("\ufeff" + jsonl([row]) for row in CHATS),
    "utf-16.jsonl": jsonl(CHATS).encode("utf-16"),
    "utf-16-be.json": json.dumps(CHATS).encode("utf-16-be"),
    "packed.jsonl.gz": gzip.compress(jsonl(CHATS).encode()),
    "packed.csv.gz": gzip.compress(table(QA).encode()),
    "chats.parquet": parquet(CHATS),
    "packed.parquet.gz": gzip.compress(parquet(QA)),
    "mixed.parquet": parquet([CHATS[0], *QA[1:]]),
    "chats-as-text.parquet": parquet([{"messages": json.dumps(row["messages"])} for row in CHATS]),
    "titled-with-a-key.csv": "Text\n" + table(QA),
    "plain.csv": table(QA),
    "plain.tsv": table(QA, delimiter="\t"),
    "chats.csv": table(CHATS),
    "pandas.csv": table([{"": index, **row} for index, row in enumerate(CHATS)], repr),
    "numpy.csv": table(CHATS, lambda messages: str(np.array(messages))),
    "excel.csv": ("\ufeffsep=;\n" + table(QA, delimiter=";") + ";\n;\n").replace("\n", "\r\n"),
    "excel-unicode.txt": table(QA, delimiter="\t").encode("utf-16"),
    "old-mac.csv": table(QA).replace("\n", "\r"),
    "titled.csv": 'Question and answer pairs, "final"\nExported,today\n\n' + table(QA),
    "joined-with-cat.csv": table(QA[:1]) + table(QA[1:]),
    "spaced.csv": table(QA, quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "loud.csv": table([{" QUESTION ": q, "Answer\xa0": a, "Weight": "1,0", "id": "7"} for q, a in TURNS]),
    "loud.jsonl": jsonl(chats(" Messages", "Role ", "CONTENT", "User", " ASSISTANT ")),
    "parts.jsonl": jsonl(chats("messages", "role", "content", "user", "assistant", parts)),
    "llamafactory.jsonl": jsonl(
        chats("messages", "role", "content", "user", "assistant", lambda text: [{"type": "text", "value": text}])
    ),
    "sharegpt.json": json.dumps(chats("conversations", "from", "value", "human", "gpt")),
    "alpaca.json": json.dumps([{"instruction": q, "input": "", "output": a, "text": "unused"} for q, a in TURNS]),
    "trl.jsonl": jsonl({"prompt": row["messages"][:1], "completion": row["messages"][1:]} for row in CHATS),
    "trl.csv": table([{"prompt": row["messages"][:1], "completion": row["messages"][1:]} for row in CHATS]),
    "number.jsonl": jsonl([*QA[:2], {"question": "2 + 2", "answer": 4}]),
}


def save(path, content):
    path.parent.mkdir(exist_ok=True, parents=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


@pytest.fixture(scope="module")
def smol():
    return Encoder(Pretrained(tiny.SMOL))


@pytest.fixture(scope="module")
def check(smol):
    """Against the stock chat template."""

    def check(*data, **options):
        records = ExampleSet(DataOptions(model="", data=list(map(str, data)), **options), smol, "supervised")
        for (example,), chat, (_, answer) in zip(records, CHATS, TURNS, strict=True):
            assert example.input_ids.tolist() == smol.tokenizer.apply_chat_template(chat["messages"])["input_ids"][:-1]
            assert smol.tokenizer.decode(example.targets) == answer + "<|im_end|>"

    return check


@pytest.mark.filterwarnings("ignore::isograd.Notice")
def test_every_file_gives_the_same_tokens(tmp_path, check):
    for name, content in FILES.items():
        check(save(tmp_path / name, content))


@pytest.mark.slow
def test_every_file_gives_the_same_first_step(cli):
    steps = set()
    for name, content in FILES.items():
        save(cli.path / name, content)
        (row,) = cli.run(f"sft --data {name} --overwrite")
        steps.add((row["loss"], row["grad_norm"], row["tokens"]))
        assert f"{name}: 3 records" in cli.stderr
        assert ("skipping" in cli.stderr) == (
            name in ("titled.csv", "titled-with-a-key.csv", "joined-with-cat.csv", "pandas.csv")
        )
    assert len(steps) == 1


@pytest.mark.parametrize("chunk", [1, 7, 50])
def test_a_record_may_straddle_any_two_reads(tmp_path, check, monkeypatch, chunk):
    monkeypatch.setattr(json_text, "_CHUNK", chunk)
    monkeypatch.setattr(lines, "_HEAD_CHARACTERS", chunk)
    rows = [row | {"more": [None, True, -1.5e-3, "😀"]} for row in CHATS]
    with pytest.warns(match="unused keys: more"):
        check(save(tmp_path / "a.json", json.dumps(rows, indent=1)))


def test_a_byte_order_mark_inside_a_text_is_kept_wherever_a_read_ends(tmp_path):
    rows = [{"text": "\ufeff" * 2**18}]
    for name, content in {"a.jsonl": jsonl(rows), "a.csv": table(rows, quoting=csv.QUOTE_ALL)}.items():
        records = read(str(save(tmp_path / name, content)), None, Formats("supervised").known_columns)
        assert [record.fields for record in records] == rows


@pytest.mark.filterwarnings("ignore::isograd.Notice")
@pytest.mark.parametrize("encoding", [None, "utf-8"])
def test_files_with_byte_order_marks_that_were_joined(tmp_path, check, encoding):
    for name, write in [("a.csv", table), ("a.jsonl", jsonl), ("b.jsonl", lambda rows: jsonl(rows).rstrip())]:
        check(save(tmp_path / name, "".join("\ufeff" + write([row]) for row in QA)), data_encoding=encoding)


def test_a_named_encoding(tmp_path, check):
    check(save(tmp_path / "a.csv", table(QA).encode("cp1252")), data_encoding="Windows-1252")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_a_byte_order_mark_names_the_encoding(tmp_path, check, encoding):
    check(save(tmp_path / "a.csv", table(QA).encode(encoding)))
    check(save(tmp_path / "no-ending", jsonl(QA).encode(encoding)))
    check(save(tmp_path / "a.csv", table(QA).encode(encoding)), data_encoding=encoding.removesuffix("-sig"))


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("line", [3, 60, 2500])
def test_a_bad_byte_is_placed_however_far_in_it_lies(tmp_path, name, line_end, line):
    rows = [{"text": f"{'word ' * 40}{number}"} for number in range(3000)]
    text = (table(rows) if name == "a.csv" else jsonl(rows)).splitlines()
    text[line - 1] = text[line - 1].replace("word", "café")
    path = save(tmp_path / name, line_end.join(text).encode("cp1252"))
    with pytest.raises(InputError, match=f"^{path}, line {line}: the byte 0xe9 .* --data-encoding"):
        list(read(str(path), None, Formats("supervised").known_columns))


def test_folders_and_patterns(tmp_path, check):
    save(tmp_path / "d/1.jsonl", jsonl(CHATS[:1]))
    save(tmp_path / "d/2/a.parquet", parquet(QA[1:2]))
    save(tmp_path / "d/3.csv", table(QA[2:]))
    save(tmp_path / "d/.hidden/4.csv", table(QA))
    check(tmp_path / "d")
    check(tmp_path / "d/[12]*", tmp_path / "**/3.csv")
    save(tmp_path / "d/README.md", "About")
    with pytest.warns(match="skipping 1 of its 4 files, such as README.md"):
        check(tmp_path / "d")


@pytest.mark.parametrize("name", ["b.jsonl.br", "b.json.zip", "sub/b.xlsx", "b.txt", "part-00001"])
def test_a_folder_with_records_that_would_not_be_read(cli, name):
    save(cli.path / "d/a.jsonl", jsonl(QA))
    save(cli.path / "d" / name, "records")
    error = cli.error("sft --data d")
    assert f"such as {name}" in error and "--data 'd/**/*.jsonl'" in error
    assert cli.call("inspect --data d/**/*.jsonl") == 0


def test_a_folder_with_a_link_to_a_shard_that_is_gone(cli):
    save(cli.path / "d/a.jsonl", jsonl(QA))
    Path("d/b.jsonl").symlink_to("gone")
    assert "such as b.jsonl" in cli.error("sft --data d")


@pytest.mark.parametrize("entry", ["d", "d/*"])
def test_files_that_are_no_data_are_harmless(tmp_path, check, entry):
    save(tmp_path / "d/a.jsonl", jsonl(QA))
    for name in ("README.md", "LICENSE", "notes.txt", "make.py", "a.jsonl.md5", "_SUCCESS", "dataset_info.json"):
        save(tmp_path / "d" / name, "About")
    with pytest.warns(match="skipping"):
        check(tmp_path / entry)


@pytest.mark.parametrize("entry", ["d", "d/*.txt"])
def test_a_text_whose_name_only_starts_like_a_note_is_data(tmp_path, entry):
    texts = ["a.txt", "license-to-kill.txt", "notice-2020-17.txt"]
    for name in (*texts, "LICENSE-MIT.txt", "NOTICE.txt"):
        save(tmp_path / "d" / name, "Words")
    with pytest.warns(match="skipping 2 of its 5 files"):
        assert [Path(file).name for file in expand([str(tmp_path / entry)], "train")] == texts
    with pytest.warns(match="skipping 4 of its 5 files"):
        assert expand([str(tmp_path / "d")], "train", rules=DataRules(FORMAT_1_RULES)) == [str(tmp_path / "d/a.txt")]


def test_a_hub_split_that_mixes_formats(tmp_path, monkeypatch, cli):
    for name in ("train-0.jsonl", "train-1.jsonl", "test-0.jsonl"):
        save(tmp_path / "hub/data" / name, jsonl(QA))
    save(tmp_path / "hub/data/train-2.csv", table(QA))
    save(tmp_path / "hub/README.md", "About")
    monkeypatch.setattr(base, "expand", lambda entries, *_: [HubSet(str(tmp_path / "hub"), None, *entries)])
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    assert "would not be read: 1, such as data/train-2.csv" in cli.error("sft --data train")
    assert cli.call("sft --dry-run --data test") == 0, cli.stderr
    card = "---\nconfigs:\n- config_name: default\n  data_files: data/train-*.jsonl\n---\n"
    save(tmp_path / "hub/README.md", card)
    assert cli.call("sft --dry-run --data train") == 0, cli.stderr


def test_a_pipe(check, as_large_data):
    as_large_data()
    reader, writer = os.pipe()
    with open(reader), open(writer, "wb") as pipe:
        pipe.write(gzip.compress(jsonl(CHATS).encode()))
        pipe.close()
        check(f"/dev/fd/{reader}")


def test_what_datasets_saves_and_loads(tmp_path, check, monkeypatch, cli):
    datasets.Dataset.from_list(CHATS).save_to_disk(tmp_path / "saved")
    check(tmp_path / "saved")

    # A folder laid out as a Hub repository stands in for the Hub.
    save(tmp_path / "repo/a.parquet", parquet(QA))
    save(tmp_path / "repo/b.parquet", parquet([{"question": "Another?", "answer": "No."}]))
    files = "[{split: train, path: a.parquet}, {split: test, path: b.parquet}]"
    subsets = "".join(f"- {{config_name: {name}, data_files: {files}}}\n" for name in ("main", "other"))
    save(tmp_path / "repo/README.md", f"---\nconfigs:\n{subsets}---\n")
    load = datasets.load_dataset

    def stand_in(name, subset, split):
        assert name == "someone/sums"
        return load(str(tmp_path / "repo"), subset, split=split, cache_dir=tmp_path / "cache")

    monkeypatch.setattr(datasets, "load_dataset", stand_in)
    find = datasets.load.dataset_module_factory
    monkeypatch.setattr(datasets.load, "dataset_module_factory", lambda _, **more: find(str(tmp_path / "repo"), **more))
    check("someone/sums:main")
    cli.run("sft --data someone/sums:main --eval-data someone/sums:other")
    assert "main: 3 records" in cli.stderr and "other: 1 records" in cli.stderr
    assert "- someone/sums:main" in Path("run/config.yaml").read_text()
    assert "['main', 'other']" in cli.error("sft --data someone/sums")
    assert "dev" in cli.error("sft --data someone/sums:main:dev")


def test_a_column_mapping_wins_over_the_records_own_keys(tmp_path, check, cli):
    rows = [{"Query": q, "extra": {"Reply": a}, "messages": CHATS[0]["messages"]} for q, a in TURNS]
    with pytest.warns(match="unused keys: messages"):
        check(save(tmp_path / "a.parquet", parquet(rows)), columns=["question=query", "answer=extra.reply"])
    save(tmp_path / "b.csv", "Notes\n" + table([{"in": q, "out": a} for q, a in TURNS]))
    cli.write("c.yaml", "data: b.csv\ncolumns:\n  question: in\n  answer: out")
    assert cli.run("sft --config c.yaml")[0]["loss"] == cli.run("sft --config run/config.yaml", "again")[0]["loss"]
    assert "row 1: --columns names q, but" in cli.error("sft --data a.parquet --columns question=q")
    assert "Did you mean 'answer'" in cli.error("sft --data a.parquet --columns anwser=q")


def test_verls_parquet_reaches_a_verl_reward(cli):
    rows = [
        {"data_source": "sums", "prompt": chat["messages"][:1], "ability": "math", "extra_info": {"index": index}}
        | {"reward_model": {"style": "rule", "ground_truth": str(10 * index)}}
        for index, chat in enumerate(CHATS)
    ]
    save(cli.path / "a.parquet", parquet(rows))
    signature = "def f(data_source, solution_str, ground_truth, extra_info=None):"
    cli.write("r.py", f"{signature} return len(data_source) + int(ground_truth) + extra_info['index']")
    assert cli.run("grpo --data a.parquet --reward r.py:f --max-new-tokens 2")[0]["reward"] == 4 + 10 + 1
    assert "3 records (verl)" in cli.stderr


@pytest.mark.parametrize(
    ("ending", "compress"),
    [("bz2", bz2.compress), ("xz", lzma.compress), ("zst", lambda data: pyarrow.compress(data, "zstd", asbytes=True))],
)
def test_the_usual_compressions_also_of_joined_parts(tmp_path, check, ending, compress):
    file = tmp_path / "d" / f"a.jsonl.{ending}"
    save(file, b"".join(compress(jsonl([record]).encode()) for record in CHATS))
    check(file)
    check(file.parent)
    file.write_bytes(compress(jsonl(CHATS).encode())[:-9])
    with pytest.raises(InputError, match=f"a.jsonl.{ending}"):
        check(file)


LONG = "a" * 2**22
BAD = {
    "latin.csv": (table(QA).encode("cp1252"), "line 3: the byte 0xe9 is not text"),
    "latin.jsonl": (jsonl(QA).encode("cp1252"), "line 2: the byte 0xe9 is not text"),
    "unquoted.csv": ("question,answer\na,b\nc, d,e\n", "line 3: the row has 3 cells, and the header names 2"),
    "short.csv": ("question,answer\na\n", "line 2: the row has 1 cells"),
    "joined-in-a-row.csv": ("\ufeffquestion,answer\na,b" * 2, "It holds a byte-order mark"),
    "surrogate.jsonl": (
        '{"question": "a", "answer": "\\ud800"}',
        "surrogate pair, which is not text. Remove the \\ud800",
    ),
    "open-quote.csv": ('question,answer\n"a,b\nc,d\n', "line 2: not valid CSV"),
    "headless.csv": ("a,b\nc,d\n", "no row names the columns of a known format. The first is 'a,b'"),
    "header-only.csv": ("question,answer\n", "holds no record"),
    "twice.csv": ("text,text\na,b\n", "two columns have the same name"),
    "thousand.csv": ('text,weight\na,"1,000"\n', "may mark decimals or thousands"),
    "empty.jsonl": ("", "holds no record"),
    "twice.jsonl": ('{"text": "a", "text": "b"}', "the key 'text' is there twice"),
    "spellings.jsonl": ('{"text": "a", "Text": "b"}', "two of its keys are spellings of text"),
    "cut-off.json": ('[{"text": "a"},\n', "no closing ]"),
    "cut-off.jsonl.gz": (gzip.compress(jsonl(QA).encode())[:-9], "ended before"),
    "cut-off.parquet": (parquet(QA)[:-9], "not valid Parquet"),
    "sheet.xlsx": (b"PK\x03\x04...", "save it as CSV"),
    "image.jsonl": (jsonl([{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}]), "only text"),
    "long.jsonl": (f'{{"text": "{LONG * 3}', "line 1: the record is above the limit of 4,194,304 characters"),
    "long.csv": (f"text\n{LONG}\n", "line 2: the record is above the limit"),
    "long.parquet": (parquet([{"text": LONG}]), "row 1: the record is above the limit"),
    "deep.jsonl": ('{"text": "a", "x": ' + "[" * 40 + "]" * 40 + "}", "beyond the limit of 32 levels"),
    "deeper.jsonl": ('{"x": ' + "[" * 10**6, "beyond the limit of 32 levels"),
    "talkative.jsonl": (jsonl([{"messages": CHATS[0]["messages"] * 513}]), "above the limit of 1,024"),
    "escapes.jsonl": ('{"\\u001b]0;title\\u0007": 1}', "keys \\u001b]0;title\\u0007 is in no known format"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_file_that_is_broken_ambiguous_or_too_large(cli, name):
    save(cli.path / name, BAD[name][0])
    error = cli.error(f"sft --data {name}")
    assert name in error and BAD[name][1] in error


def test_a_total_row_does_not_pass_in_silence(cli):
    cli.run(f"sft --data {cli.write('d.csv', table([*QA, {'question': 'Total', 'answer': ''}]))}")
    assert "some records have an empty answer" in cli.stderr


def test_a_folder_with_two_splits_is_not_trained_on_whole(cli):
    for name in ("train", "test"):
        save(cli.path / f"d/{name}-00000.jsonl", jsonl(QA))
    assert "holds both train-00000.jsonl and test-00000.jsonl" in cli.error("sft --data d")


@pytest.mark.parametrize(
    "text",
    [
        "lr: 1e-5\nseed: 10\nshuffle: false\noptimizer: adamw",
        "\ufeff---\r\nLR : '0.00001' # small\r\n\r\nseed: 010\r\nno-shuffle: yes\r\nOptimizer: AdamW\r\nepochs:\r\n",
        '{"lr": 1e-05, "seed": 10, "shuffle": false}'.encode("utf-16"),
    ],
)
def test_yaml_as_people_write_it(cli, text):
    save(cli.path / "c.yaml", text)
    cli.run(f"sft --data {cli.write('d.jsonl', QA)} --config c.yaml")
    assert {"lr: 1.0e-05", "seed: 10", "shuffle: false"} <= set(Path("run/config.yaml").read_text().splitlines())

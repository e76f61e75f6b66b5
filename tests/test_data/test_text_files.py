"""Telling a table's header from its title and its data, plain text from tables, and text from its escapes."""

import gzip
import json

import pytest
from test_files import parquet, save, table

from isograd import InputError
from isograd.data.limits import MAX_CHARACTERS, checked_size
from isograd.data.read.files import read
from isograd.data.read.sources import expand
from isograd.data.records.formats import Formats

pytestmark = pytest.mark.filterwarnings("ignore::isograd.Notice")


@pytest.fixture
def records(tmp_path):
    def records(name, content, **columns):
        path = save(tmp_path / name, content)
        return [record.fields for record in read(str(path), None, Formats("supervised", columns).known_columns)]

    return records


@pytest.mark.parametrize(
    "rows",
    [
        "Which kind of file?,text\nWhich colour?,red\n",
        "colour,red\nformat,text\nsize,large\n",
        "colour,red\n\nWhich kind of file?,text\nsize,large\n",
        'poem,"some\ntext\nin lines"\nsize,large\n',
    ],
)
def test_a_row_of_data_is_not_the_header(records, rows):
    with pytest.raises(InputError, match=r"no row names the columns .* The first is 'topic,reply'"):
        records("a.csv", "topic,reply\n" + rows)
    mapped = records("a.csv", "topic,reply\n" + rows, question="topic", answer="reply")
    assert len(mapped) > 1 and all(list(row) == ["topic", "reply"] for row in mapped)


@pytest.mark.parametrize(
    "title", ["Text\n", "Text,,\n\n", "Prompt\nMade today\n", "Question, answer\n", "Made,today\n"]
)
@pytest.mark.parametrize("delimiter", ",;\t")
def test_a_title_is_not_the_header(records, title, delimiter):
    rows = [{"question": "a", "answer": "b"}, {"question": "text", "answer": "prompt"}]
    assert records("a.csv", title + table(rows, delimiter=delimiter)) == rows


@pytest.mark.parametrize("title", ["", "Our corpus\n", "Made,today\n\n", "Made,2024-01-31\n"])
@pytest.mark.parametrize("more", [{}, {"id": "7"}])
def test_a_header_with_one_known_column(records, title, more):
    rows = [{"text": text, **more} for text in ("first", "a; text", "question,answer", "prompt", "last")]
    assert records("a.csv", title + table(rows)) == rows


def test_the_start_of_a_line_that_the_first_read_cuts_is_not_a_header(records):
    above = "topic\n" + "a" * (2**17 - 11) + "\n"
    with pytest.raises(InputError, match="no row names the columns"):
        records("a.csv", above + "textiles\nwool\n")


def test_a_column_with_no_name_is_reported(records):
    with pytest.warns(match="skipping the columns that have no name in the header: 2$"):
        assert records("a.csv", ",,text\n,x,a\n") == [{"text": "a"}]


@pytest.mark.parametrize(
    "lines",
    [
        ["One line.", '  Another, "quoted" one. ', "你好"],
        ["[1] A footnote", "and more"],
        ["{braces} first"],
        ["Chapter one", "Text", "More of it"],
        ["Text", "Well, that is a heading."],
        ["First, text", "Then no comma."],
    ],
)
def test_plain_text_has_a_record_on_each_line(records, lines):
    expected = [{"text": line} for line in lines]
    with pytest.warns(match="each line is one text"):
        assert records("a.txt", "\n".join(lines)) == expected
    assert records("a.TXT", ("\r\n \r\n".join(lines) + "\r\n").encode("utf-16")) == expected
    assert records("a.txt.gz", gzip.compress("\n".join(lines).encode())) == expected


def test_a_txt_file_may_still_be_a_table_or_json(records):
    rows = [{"text": "a, b", "id": "1"}, {"text": "c", "id": "2"}]
    for content in (table(rows, delimiter="\t"), json.dumps(rows, indent=1), "\n".join(map(json.dumps, rows))):
        assert records("a.txt", content) == rows
    assert records("a.txt", "text\na\nb\n") == [{"text": "a"}, {"text": "b"}]
    rows[0]["text"] = "a" * 100_000
    assert records("a.txt", table(rows, delimiter="\t")) == rows


def test_in_a_folder_txt_files_are_data_only_if_nothing_else_is(tmp_path):
    texts = [str(save(tmp_path / name, "words")) for name in ("a.txt", "b.txt", "README.txt")]
    assert expand([str(tmp_path)], "train") == texts[:2]
    assert expand([f"{tmp_path}/*.txt"], "train") == texts[:2]
    save(tmp_path / "c.jsonl", "")
    with pytest.raises(InputError, match=r"would not be read: 2, such as a\.txt"):
        expand([str(tmp_path)], "train")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
def test_the_size_limit_counts_text_and_not_escapes(records, name):
    def size(length):
        record = {"messages": [{"role": "user", "content": "汉" * length}]}
        as_text = {"messages": json.dumps(record["messages"])}
        write = {"a.jsonl": json.dumps, "a.csv": lambda row: table([row]), "a.parquet": lambda _: parquet([as_text])}
        (fields,) = records(name, write[name](record))
        return checked_size(fields)

    assert MAX_CHARACTERS - 100 < size(MAX_CHARACTERS - 100) <= MAX_CHARACTERS
    with pytest.raises(InputError, match="above the limit"):
        size(MAX_CHARACTERS + 1)

"""Whatever a file or a request holds, the answer is a result or an InputError."""

import json
from contextlib import suppress

import pytest
from hypothesis import given, settings, strategies as st
from test_files import FILES, save, table

from isograd import InputError
from isograd.config.fields import fields_of
from isograd.config.options.data import DataOptions
from isograd.config.options.online import GRPOConfig
from isograd.config.resolve import resolve
from isograd.data.read.files import read
from isograd.data.records.formats import Formats
from isograd.data.records.keys import KEYS
from isograd.data.sets import ExampleSet
from isograd.data.tokenize.encoder import Encoder
from isograd.loading.pretrained import Pretrained

pytestmark = pytest.mark.filterwarnings("ignore::isograd.Notice")

WORDS = st.sampled_from(["", "a", "user", "assistant", "function_call", "text", "[]", "[1, 2]", "{}", "1,5", "\ud800"])
INNER = st.sampled_from(
    ["role", "content", "from", "value", "tool_calls", "function", "name", "arguments", "type", "text", "input_ids"]
)
LEAVES = st.none() | st.booleans() | st.integers(-200, 200) | st.integers() | st.floats() | WORDS


def nested(inner):
    message = st.fixed_dictionaries({"role": WORDS, "content": inner}, optional={"tool_calls": inner, "weight": inner})
    return st.lists(inner, max_size=3) | st.dictionaries(INNER, inner, max_size=3) | st.lists(message, max_size=2)


VALUES = st.recursive(LEAVES, nested, max_leaves=6)
CHAT = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
SOUND = [
    {"messages": CHAT},
    {"input_ids": [3, 4]},
    {"instruction": "a", "output": "b"},
    {"prompt": "a", "completion": "b", "chosen": "b", "rejected": "c"},
    {"chosen": CHAT, "rejected": CHAT},
]
EDITS = st.lists(st.tuples(st.integers(0, 2000), st.integers(0, 4), st.binary(max_size=3)), min_size=1, max_size=3)


def edited(content, edits):
    content = bytearray(content.encode() if isinstance(content, str) else content)
    for place, length, new in edits:
        place %= len(content) + 1
        content[place : place + length] = new
    return bytes(content)


def read_back(path, text):
    return [record.fields for record in read(str(save(path, text)), None, Formats("supervised").known_columns)]


@pytest.fixture(scope="module")
def encoder(model_dir):
    return Encoder(Pretrained(str(model_dir)))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


@pytest.mark.slow
@settings(max_examples=600)
@given(st.sampled_from(list(FILES)), EDITS)
def test_damaged_files(encoder, folder, name, edits):
    (folder / name).write_bytes(edited(FILES[name], edits))
    try:
        assert len(ExampleSet(DataOptions(model="", data=str(folder / name)), encoder, "supervised"))
    except InputError as error:
        assert name in str(error)


@pytest.mark.slow
@settings(max_examples=600)
@given(st.sampled_from(SOUND), st.data())
def test_records_of_any_shape(encoder, sound, data):
    record = sound | data.draw(
        st.dictionaries(st.sampled_from(list(sound)) | st.sampled_from(KEYS), VALUES, max_size=2)
    )
    for use in ("supervised", "preference", "prompt"):
        with suppress(InputError):
            assert (encoder.prompt if use == "prompt" else encoder.examples)(Formats(use).recognise(record))


@given(
    st.lists(st.fixed_dictionaries({"a": st.text(min_size=1), "b": st.text()}), min_size=1), st.sampled_from([None, 1])
)
def test_json_comes_back_as_it_was_written(folder, rows, indent):
    for text in (json.dumps(rows, indent=indent), "\n".join(json.dumps(row, ensure_ascii=False) for row in rows)):
        assert read_back(folder / "rows.json", text) == rows


@given(st.lists(st.text(' ,;\t|"\n\\x', max_size=6), min_size=1), st.sampled_from(",;\t|"))
def test_cells_come_back_as_they_were_written(folder, cells, delimiter):
    rows = [{"question": cell, "answer": f"{cell}x"} for cell in cells]
    assert read_back(folder / "rows.csv", table(rows, delimiter=delimiter)) == rows


@pytest.mark.slow
@settings(max_examples=300)
@given(st.dictionaries(st.sampled_from(list(fields_of(GRPOConfig))), VALUES, max_size=2), EDITS | st.just([]))
def test_config_files(folder, options, edits):
    options = {"model": "m", "data": ["d"], "reward": "math"} | options
    text = "".join(f"{name}: {json.dumps(value)}\n" for name, value in options.items())
    (folder / "c.yaml").write_bytes(edited(text, edits))
    with suppress(InputError):
        assert resolve(GRPOConfig, "grpo", {}, str(folder / "c.yaml")).data

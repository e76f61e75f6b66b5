"""A key that is not used is reported, and a pair's prompt is found wherever it lies."""

import json
import warnings

import pytest
import tiny
from hypothesis import given, strategies as st

from isograd import InputError
from isograd.config.options.data import DataOptions
from isograd.data.read.in_memory import InMemory
from isograd.data.records.contents import Chat, Text
from isograd.data.records.formats import Formats
from isograd.data.sets import ExampleSet, PromptSet
from isograd.data.tokenize.encoder import Encoder
from isograd.loading.pretrained import Pretrained


def user(content, **more):
    return {"role": "user", "content": content, **more}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def contents(record, use="supervised"):
    return Formats(use).recognise(record).contents


CHAT = [user("q"), assistant("a")]
CALL = {"name": "add", "arguments": {"x": 1}}


@pytest.fixture(scope="module")
def smol():
    return Encoder(Pretrained(tiny.SMOL))


@pytest.fixture
def load(smol):
    """The data set of these records, and the notices about it as a whole."""

    def load(*records, use="supervised", columns=None):
        options = DataOptions(model="", data=["data"], columns=columns)
        in_memory = {"data": InMemory("data", records)}
        with warnings.catch_warnings(record=True, action="always") as caught:
            if use == "prompt":
                data = PromptSet(options, smol, in_memory=in_memory)
            else:
                data = ExampleSet(options, smol, use, in_memory=in_memory)
        notices = [str(warning.message) for warning in caught]
        return data, [notice for notice in notices if notice.startswith("data: ")]

    return load


def scored(smol, examples):
    return [smol.tokenizer.decode(example.targets).removesuffix("<|im_end|>") for example in examples]


def test_bookkeeping_gets_one_short_notice(load):
    records = [{"messages": CHAT, "id": index, "Source": "web", "tags": [], "note": None} for index in range(5)]
    assert load(*records)[1] == ["data: unused keys: id, Source. --columns KEY=COLUMN puts one to use"]
    assert load(*records, use="prompt")[1] == []  # a reward function may read them
    assert load({"messages": CHAT, "weight": 2, "group_id": "g", "images": [], "label": True})[1] == []


def test_a_mapping_uses_only_what_it_reaches(load):
    record = {"Query": "q", "question": "other", "extra": {"Reply": "a", "split": "train"}}
    _, (notice,) = load(record, columns=["question=query", "answer=extra.reply"])
    assert "unused keys: question, extra.split." in notice


def test_a_mapped_column_loses_its_usual_meaning():
    (chat,) = Formats("supervised", {"question": "input"}).recognise({"input": "q", "output": "a"}).contents
    assert chat.messages == CHAT


SOUND = [
    ("supervised", {"messages": [user([{"type": "text", "text": "q"}]), assistant("", tool_calls=[CALL])]}),
    ("supervised", {"messages": [user("q"), assistant([{"type": "tool_use", "name": "add", "input": {}}])]}),
    ("supervised", {"prompt": [user("q")], "completion": [assistant("", tool_calls=[{"function": CALL}])]}),
    ("supervised", {"instruction": "q", "input": "i", "output": "a"}),
    ("supervised", {"input_ids": [1, 2]}),
    ("preference", {"chosen": {"input_ids": [1, 2]}, "rejected": {"input_ids": [1, 3]}}),
    ("preference", {"chosen": CHAT, "rejected": [user("q"), assistant([{"text": "b"}])]}),
    ("preference", {"input": {"messages": [user("q")]}, "preferred_output": CHAT[1:], "non_preferred_output": "b"}),
    ("prompt", {"prompt": [user([{"type": "text", "value": "q"}])]}),
]


def objects_in(value):
    if isinstance(value, dict):
        yield value
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from objects_in(item)


@pytest.mark.parametrize(("use", "sound"), SOUND)
def test_a_key_added_at_any_depth_is_reported_or_reaches_the_template(use, sound):
    for index in range(len(list(objects_in(sound)))):
        record = json.loads(json.dumps(sound))
        list(objects_in(record))[index]["stray"] = "value"
        recognised = Formats(use).recognise(record)
        reported = [key for key in (*recognised.unused, *recognised.unused_inside) if key.endswith("stray")]
        assert bool(reported) != ("stray" in repr(recognised.contents)), record


@pytest.mark.parametrize(
    ("record", "words"),
    [
        ({"id": "7", "chosen": "a", "rejected": "b"}, "pairs with no prompt"),
        ({"messages": CHAT, "chosen": "b", "rejected": "c"}, "whose place the two replies take"),
    ],
)
def test_a_notice_counts_its_records(load, record, words):
    plain = {"prompt": "q", "chosen": "a", "rejected": "b"}
    (notice,) = [notice for notice in load(plain, record, record, use="preference")[1] if "unused keys" not in notice]
    assert words in notice and "2 of 3 records" in notice and "(first at data, record 1)" in notice


@pytest.mark.parametrize("column", ["label", "summary"])
def test_a_column_beside_text_is_reported_with_the_fix(load, smol, column):
    record = {"text": "Some words", column: "sport"}
    assert load(record)[1] == [
        f"data: unused keys: {column}. Only text is trained on. "
        "If one holds a reply to it: --columns question=text answer=COLUMN"
    ]
    data, notices = load(record, columns=["question=text", f"answer={column}"])
    assert scored(smol, data[0]) == ["sport"] and notices == []


def test_replies_that_kto_marks_to_avoid_are_not_scored(load, smol):
    data, notices = load(
        {"messages": CHAT, "label": True},
        {"messages": CHAT, "label": False},
        {"prompt": "q", "completion": "a", "label": "FALSE"},
        {"instruction": "q", "output": "a", "kto_tag": False},
    )
    assert list(data.measures.scored) == [2, 0, 0, 0] and scored(smol, data[0]) == ["a"]
    assert "2 of 4 records have label false" in notices[0] and "kto_tag false" in notices[1]


@pytest.mark.parametrize("key", ["weight", "loss_weight", "loss", "train", "training"])
def test_a_turn_that_is_switched_off_is_not_scored(load, smol, key):
    messages = [user("q", **{key: 0}), assistant("a", **{key: False}), user("r"), assistant("b", **{key: 1.0})]
    data, notices = load({"messages": messages})
    assert scored(smol, data[0]) == ["b"] and notices == []
    with pytest.raises(InputError, match=f"message 2 of messages: its {key} must be 0 or 1"):
        contents({"messages": [user("q"), assistant("a", **{key: 0.5})]})


def test_masks_beside_token_ids_all_apply():
    record = {"input_ids": [9, 1, 2, 3, 4, 5], "attention_mask": [False, *[True] * 5], "labels": [9, 1, 2, 3, 4, -100]}
    record |= {"completion_mask": [0, 0, 0, 1, 1, 1], "assistant_masks": "[true, true, true, false, true, true]"}
    (example,) = contents(record)
    assert (example.input_ids.tolist(), example.targets.tolist()) == ([1, 2, 3, 4, 5], [4])
    with pytest.raises(InputError, match="only 0 and 1"):
        contents({"input_ids": [1, 2], "loss_mask": [0, 2]})


@pytest.mark.parametrize("key", ["input", "query", "context", "question", "instruction"])
@pytest.mark.parametrize("wrap", [str, lambda text: [assistant(text)]])
def test_a_pairs_prompt_under_its_usual_keys(load, smol, key, wrap):
    record = {"system": "s", key: "q", "chosen": wrap("yes"), "rejected": wrap("no")}
    data, notices = load(record, use="preference")
    for example, reply in zip(data[0], ["yes", "no"], strict=True):
        messages = [{"role": "system", "content": "s"}, user("q"), assistant(reply)]
        assert example.input_ids.tolist() == smol.tokenizer.apply_chat_template(messages)["input_ids"][:-1]
    assert scored(smol, data[0]) == ["yes", "no"] and notices == []


@pytest.mark.parametrize(
    "record",
    [
        {"chosen_messages": [user("q"), assistant("yes")], "rejected_messages": [user("q"), assistant("no")]},
        {"input": {"messages": [user("q")]}, "preferred_output": [assistant("yes")], "non_preferred_output": "no"},
        {"chosen": [*CHAT[::-1], assistant("yes")], "rejected": [*CHAT[::-1], assistant("no")]},
        {"prompt": "q", "chosen": [user("q"), assistant("yes")], "rejected": [user("q"), assistant("no")]},
        {"prompt": "", "question": "q", "chosen": "yes", "rejected": "no"},
    ],
    ids=["LlamaFactory", "OpenAI", "a greeting first", "UltraFeedback", "a table of two formats"],
)
def test_other_layouts_of_pairs(load, smol, record):
    data, notices = load(record, use="preference")
    assert scored(smol, data[0]) == ["yes", "no"] and notices == []
    assert all("user\nq" in smol.tokenizer.decode(example.input_ids) for example in data[0])


@pytest.mark.parametrize(
    ("prompt", "chosen", "rejected"),
    [
        ("\n\nHuman: a\n\nAssistant: b\n\nHuman: c\n\nAssistant:", " I think so.", " I think not."),
        ("\n\nHuman: a\n\nAssistant:", " One.\n\nHuman: b\n\nAssistant: c", " Two.\n\nHuman: b\n\nAssistant: c"),
        ("\n\nHuman: a\n\nAssistant:", " Yes", ""),
        ("The sky is", " blue.", " black."),
        ("Q: which?\n", "Yes", "Yellow"),
        ("", "Yes", "Yellow"),
    ],
)
def test_the_shared_opening_of_two_transcripts_is_their_prompt(prompt, chosen, rejected):
    sides = contents({"chosen": prompt + chosen, "rejected": prompt + rejected}, "preference")
    assert sides == [Text(prompt, chosen), Text(prompt, rejected)]


@given(st.lists(st.text("ab \n.", min_size=1, max_size=8), min_size=2, max_size=2))
def test_splitting_transcripts_loses_no_text(texts):
    chosen, rejected = contents(dict(zip(["chosen", "rejected"], texts, strict=True)), "preference")
    assert chosen.prompt == rejected.prompt
    assert [side.prompt + side.completion for side in (chosen, rejected)] == texts


def test_a_partial_assistant_turn_is_continued():
    prompt = [user("q"), assistant("Step one:")]
    whole = Chat([user("q"), assistant("Step one: add")], start=1, prefill="Step one:")
    assert contents({"prompt": prompt}, "prompt") == [Chat(prompt, prefill="Step one:")]
    assert contents({"prompt": prompt, "completion": [assistant(" add")]}) == [whole]
    assert contents({"prompt": prompt, "chosen": " add", "rejected": " add"}, "preference") == [whole, whole]
    assert contents({"messages": prompt}, "prompt") == [Chat([user("q")])]
    assert contents({"prompt": [user("q"), assistant("")], "completion": "a"}) == [Chat(CHAT, start=1)]


def test_a_pairs_replies_may_start_with_a_tools_result():
    prompt = [user("q"), assistant("", tool_calls=[{"type": "function", "function": CALL}])]
    reply = [{"role": "tool", "content": "1"}, assistant("a")]
    chosen, _ = contents({"prompt": prompt, "chosen": reply, "rejected": reply}, "preference")
    assert chosen == Chat(prompt + reply, start=2)


@pytest.mark.parametrize("options", [{"enable_thinking": False}, '{"enable_thinking": false}'])
def test_template_options_come_with_the_chat(options):
    for record in ({"messages": CHAT}, {"question": "q", "answer": "a"}):
        (chat,) = contents(record | {"chat_template_kwargs": options})
        assert chat.template_options == {"enable_thinking": False}


@pytest.mark.parametrize(
    "parts",
    [
        [{"type": "reasoning", "value": "hm"}, {"value": "a"}, {"type": "tool_call", "value": json.dumps(CALL)}],
        [{"type": "thinking", "thinking": "hm"}, "a", {"type": "tool_use", "name": "add", "input": {"x": 1}}],
        [{"type": "thinking", "thinking": [{"text": "hm"}]}, "a", {"type": "tool_call", "function": CALL}],
    ],
)
def test_reasoning_and_tool_calls_given_as_parts(parts):
    (chat,) = contents({"messages": [user("q"), assistant(parts)]})
    calls = [{"type": "function", "function": CALL}]
    assert chat.messages[1] == assistant("a", reasoning_content="hm", tool_calls=calls)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"arguments": '{"x":1}'}, {"arguments": {"x": 1}, "arguments_text": '{"x":1}'}),
        ({"arguments": json.dumps('{"x":1}')}, {"arguments": {"x": 1}, "arguments_text": '{"x":1}'}),
        ({"arguments": "{'x': 1}"}, {"arguments": {"x": 1}}),
        ({"arguments": "ls -l"}, {"arguments": "ls -l"}),
        ({"parameters": {"x": 1}}, {"arguments": {"x": 1}}),
        ({}, {"arguments": {}}),
    ],
)
def test_tool_arguments(given, expected):
    (chat,) = contents({"messages": [assistant(None, tool_calls=[{"id": "7", "name": "f", **given}])]})
    assert chat.messages[0]["tool_calls"] == [{"type": "function", "id": "7", "function": {"name": "f", **expected}}]


def test_two_different_reasonings_are_refused():
    assert contents({"messages": [user("Hi"), assistant("Oak", reasoning_content="Hm.", reasoning="Hm.")]})
    with pytest.raises(InputError, match="different reasoning"):
        contents({"messages": [user("Hi"), assistant("Oak", reasoning_content="Hm.", thinking="Well.")]})


def test_an_empty_reply_gives_way_to_a_filled_one():
    (chat,) = contents({"problem": "Two and two?", "solution": "", "answer": "4"})
    assert chat.messages[-1] == assistant("4")


def test_an_empty_turn_is_reported_if_it_is_scored():
    def notices(reply):
        return Formats("supervised").recognise({"messages": [user("Hi"), reply, user("Hi?"), assistant("Oak")]}).notices

    assert "empty assistant turn" in notices(assistant(""))[0]
    assert not notices(assistant("", weight=0))


def test_a_tools_input_schema_is_its_parameters():
    schema = {"type": "object", "properties": {"port": {"type": "string"}}}
    (chat,) = contents({"messages": [user("Hi"), assistant("Oak")], "tools": [{"name": "f", "input_schema": schema}]})
    assert chat.tools == [{"type": "function", "function": {"name": "f", "parameters": schema}}]

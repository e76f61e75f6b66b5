"""Traces, the records of ms-swift and NeMo Gym, and JSON text are read as the plain chats that they stand for."""

import csv
import json

import pytest
from anthropic.types import Message
from openai.types.chat import ChatCompletion

from isograd import InputError
from isograd.data.records.formats import Formats

SYSTEM, QUESTION = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Capital of Peru?"}
ANSWER, WRONG = {"role": "assistant", "content": "Lima."}, {"role": "assistant", "content": "Quito."}
SCHEMA = {"type": "object", "properties": {"land": {"type": "string"}}}
TOOL = {"type": "function", "function": {"name": "atlas", "parameters": SCHEMA}}
ARGUMENTS = {"land": "Peru"}
CALL = {"id": "c1", "type": "function", "function": {"name": "atlas", "arguments": json.dumps(ARGUMENTS)}}
CALLING = {"role": "assistant", "content": "Wait.", "tool_calls": [CALL]}
HISTORY = [SYSTEM, QUESTION, CALLING, {"role": "tool", "tool_call_id": "c1", "content": "found"}]
RIGHT = [
    ("system", "Be brief.", []),
    ("user", "Capital of Peru?", []),
    ("assistant", "Wait.", [("atlas", ARGUMENTS)]),
    ("tool", "found", []),
    ("assistant", "Lima.", []),
]


def completion(finish_reason="stop", count=1):
    choices = [{"index": n, "finish_reason": finish_reason, "message": ANSWER} for n in range(count)]
    return ChatCompletion(id="x", object="chat.completion", created=0, model="m", choices=choices).model_dump()


def said(text):
    return {"type": "message", "id": "m", "role": "assistant", "status": "completed"} | {
        "content": [{"type": "output_text", "text": text, "annotations": []}]
    }


ITEMS = [
    {"role": "user", "content": [{"type": "input_text", "text": QUESTION["content"]}]},
    {"type": "reasoning", "id": "r", "summary": []},
    said("Wait."),
    {"type": "function_call", "id": "f", "call_id": "c1", "name": "atlas", "arguments": json.dumps(ARGUMENTS)},
    {"type": "function_call_output", "call_id": "c1", "output": "found"},
]
RESPONSES = {"instructions": "Be brief.", "input": ITEMS, "tools": [{"type": "function", **TOOL["function"]}]}
ANTHROPIC = {
    "model": "m",
    "max_tokens": 9,
    "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
    "tools": [{"name": "atlas", "input_schema": SCHEMA}],
    "messages": [
        QUESTION,
        {
            "role": "assistant",
            "content": [
                {"type": "text", "text": "Wait."},
                {"type": "tool_use", "id": "c1", "name": "atlas", "input": ARGUMENTS},
            ],
        },
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": "found"}]},
    ],
}
USAGE = {"input_tokens": 1, "output_tokens": 1}
MESSAGE = {"id": "x", "type": "message", "model": "m", "role": "assistant", "stop_reason": "end_turn", "usage": USAGE}
MESSAGE = Message(**MESSAGE, content=[{"type": "text", "text": "Lima."}]).model_dump()
REQUEST = {"model": "m", "temperature": 0, "messages": HISTORY, "tools": [TOOL]}
SWIFT = [
    *HISTORY[:2],
    {"role": "assistant", "content": "Wait."},
    {"role": "tool_call", "content": json.dumps({"name": "atlas", "arguments": ARGUMENTS})},
    {"role": "tool_response", "content": "found"},
    ANSWER,
]
TRACES = {
    "OpenAI's chat": {"request": REQUEST, "response": completion()},
    "in a table": {"Request": json.dumps(REQUEST), "Response": json.dumps(completion())},
    "side by side": REQUEST | {"response": completion()},
    "the reply twice": REQUEST | {"messages": [*HISTORY, ANSWER], "response": completion()},
    "a batch": {"body": REQUEST, "response": {"status_code": 200, "body": completion()}},
    "merged responses": RESPONSES | {"status": "completed", "output": [said("Lima.")]},
    "merged": REQUEST | completion(),
    "OpenAI's responses": {"request": RESPONSES, "response": {"status": "completed", "output": [said("Lima.")]}},
    "NeMo Gym": {"responses_create_params": RESPONSES, "response": {"output": [said("Lima.")]}},
    "Anthropic": {"request": ANTHROPIC, "response": MESSAGE},
    "Anthropic's history": ANTHROPIC | {"messages": [*ANTHROPIC["messages"], ANSWER]},
    "ms-swift": {"messages": SWIFT, "tools": json.dumps([TOOL])},
    "JSON text": {"messages": json.dumps({"messages": [*HISTORY, ANSWER], "tools": [TOOL]})},
}


def read(record, use="supervised", **options):
    recognised = Formats(use, **options).recognise(record)
    assert not recognised.faults
    return recognised.contents


def outline(chat):
    def calls(message):
        return [(call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", ())]

    return [(message["role"], message["content"], calls(message)) for message in chat.messages]


@pytest.mark.parametrize("name", TRACES)
def test_a_trace_is_its_conversation(name):
    before = json.dumps(TRACES[name])
    (chat,), (prompt,) = read(TRACES[name]), read(TRACES[name], "prompt")
    assert outline(chat) == RIGHT and outline(prompt) == RIGHT[:-1] and chat.start == 0
    assert [(x["function"]["name"], x["function"]["parameters"]) for x in chat.tools] == [("atlas", SCHEMA)]
    assert json.dumps(TRACES[name]) == before
    for key, value in TRACES[name].items():
        assert key in ("messages", "system") or Formats("prompt").recognise(TRACES[name]).fields[key] == value


def test_nemo_gyms_prompt_wins_over_its_bare_question_and_its_answer_is_the_reference():
    record = {"question": QUESTION["content"], "expected_answer": "Lima"}
    record["responses_create_params"] = {"input": [SYSTEM, QUESTION], "tools": []}
    recognised = Formats("prompt").recognise(record)
    assert outline(recognised.contents[0]) == RIGHT[:2] and recognised.fields["answer"] == "Lima"
    assert outline(read(record, "prompt", columns={"question": "question"})[0]) == RIGHT[1:2]
    assert outline(read(record, "prompt", opens_envelopes=False)[0]) == RIGHT[1:2]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [QUESTION, ANSWER], "rejected_response": "Quito."},
        {"messages": [QUESTION, ANSWER], "rejected_response": [WRONG]},
        {"messages": [QUESTION, ANSWER], "rejected_messages": [QUESTION, WRONG], "rejected_response": None},
        {"query": QUESTION["content"], "response": "Lima.", "rejected_response": "Quito."},
        {"chosen": json.dumps([QUESTION, ANSWER]), "rejected": json.dumps([QUESTION, WRONG])},
        {"chosen": json.dumps({"messages": [QUESTION, ANSWER]}), "rejected": str({"messages": [QUESTION, WRONG]})},
        {"prompt": json.dumps([QUESTION]), "chosen": json.dumps([ANSWER]), "rejected": json.dumps([WRONG])},
    ],
)
def test_pairs(record):
    sides = [(chat.messages, chat.start) for chat in read(record, "preference")]
    assert sides == [([QUESTION, ANSWER], 1), ([QUESTION, WRONG], 1)]


@pytest.mark.parametrize(
    "record",
    [
        {"system": "Be brief.", "query": QUESTION["content"], "response": "Lima."},
        {"system": "Be brief.", "conversation": [{"human": QUESTION["content"], "assistant": "Lima."}]},
        {"prompt": json.dumps([SYSTEM, QUESTION]), "completion": json.dumps([ANSWER])},
    ],
)
def test_other_chats(record):
    assert read(record)[0].messages == [SYSTEM, QUESTION, ANSWER]


@pytest.mark.parametrize(
    "other",
    [
        {"params": {"input": "cat"}},
        {"system": "", "stop_reason": "end_turn"},
        {"input": ["1 2"], "output": [{"type": 1}]},
    ],
)
def test_keys_that_only_look_like_a_trace_change_nothing(other):
    for record in ({"prompt": [QUESTION]}, {"messages": [QUESTION]}):
        assert Formats("prompt").recognise(record | other).contents[0].messages == [QUESTION]


def test_a_table_of_traces_and_a_text_that_names_a_column(cli):
    with open("d.csv", "w", newline="") as file:
        csv.writer(file).writerows([["request", "response"], [{"messages": [QUESTION]}, completion()]])
    assert cli.call("inspect --data d.csv") == 0 and "⟦Lima." in cli.stdout
    assert cli.call(f"inspect --data {cli.write('d.txt', 'You can insert, query, or delete rows')}") == 0


def test_json_that_the_model_is_to_write_stays_text():
    for text in (json.dumps([QUESTION, ANSWER]), '{"role": "admin"}', '[{"role": "cook", "name": "Ann"}]'):
        assert read({"prompt": [QUESTION], "completion": text})[0].messages[-1]["content"] == text
        if "user" not in text:
            pair = {"messages": [QUESTION, ANSWER], "rejected_response": text}
            assert read(pair, "preference")[1].messages[-1]["content"] == text
    assert read({"text": json.dumps([QUESTION])}, columns={"text": "text"})[0].completion == json.dumps([QUESTION])


@pytest.mark.parametrize(
    ("record", "words"),
    [
        ({"text": json.dumps([QUESTION, ANSWER])}, "--columns messages=text"),
        ({"request": REQUEST, "messages": [QUESTION, ANSWER]}, "--ignore-keys request"),
        ({"request": REQUEST, "response": completion("length")}, "cut off"),
        ({"request": REQUEST, "question": "Why?", "answer": "So."}, "--ignore-keys question"),
        ({"request": {"messages": [QUESTION, WRONG]}, "response": MESSAGE}, "may continue"),
        ({"request": REQUEST, "response": {"error": {"code": 500}}}, "is an error"),
        ({"request": REQUEST, "response": completion(count=2)}, "2 choices"),
        ({"request": RESPONSES | {"previous_response_id": "x"}}, "earlier turns are missing"),
        ({"messages": [QUESTION, ANSWER | {"loss": False}, SWIFT[3]]}, "only a piece"),
    ],
)
def test_what_could_be_misread_is_refused(record, words):
    with pytest.raises(InputError, match=words):
        read(record)


@pytest.mark.parametrize(
    ("record", "command"),
    [
        ({"messages": [QUESTION], "answer": "Lima"}, "grpo"),
        ({"prompt": [QUESTION], "text": QUESTION["content"]}, "grpo"),
        ({"responses_create_params": {"input": [QUESTION]}}, "grpo"),
        ({"messages": [QUESTION, ANSWER], "label": False}, "kto"),
        ({"messages": [QUESTION, ANSWER], "rejected_response": "Quito."}, "dpo"),
        ({"request": {"messages": [QUESTION]}, "response": completion()}, "sft"),
    ],
)
def test_inspect_shows_what_the_fitting_method_would_do(cli, record, command):
    assert cli.call(f"inspect --data {cli.write('d.jsonl', [record])}") == 0, cli.stderr
    assert f"as read by isograd {command}" in cli.stdout


def test_a_question_that_would_run_into_its_answer_is_refused(cli):
    cli.write("d.jsonl", [{"prompt": "Who won?", "completion": "The Owls."}])
    assert "--columns question=prompt answer=completion" in cli.error("sft --data d.jsonl")
    assert cli.run("sft --data d.jsonl --columns question=prompt answer=completion", "chat")
    assert cli.run("sft --data d.jsonl --columns prompt=prompt", "text")


def test_an_empty_question_gets_a_notice(cli):
    cli.run(f"sft --data {cli.write('d.jsonl', [{'question': ' ', 'answer': 'Lima'}])}")
    assert "1 of 1 records have an empty question" in cli.stderr


@pytest.mark.parametrize(
    ("desirable", "options", "notice"),
    [(5, "", None), (9, "", "--undesirable-weight 9"), (9, "--undesirable-weight 9", None), (0, "", "all 10 records")],
)
def test_kto_says_if_one_label_outweighs_the_other(cli, desirable, options, notice):
    cli.write("d.jsonl", [{"messages": [QUESTION, ANSWER], "label": n < desirable} for n in range(10)])
    assert cli.call(f"kto --data d.jsonl --dry-run {options}") == 0
    assert notice in cli.stderr if notice else "desirable" not in cli.stderr

"""Which tokens each record format scores."""

import json

import chats
import pytest
import tiny
from chats import turns as chat

from isograd.data.records.formats import Formats
from isograd.data.tokenize.encoder import Encoder
from isograd.loading.pretrained import Pretrained


@pytest.fixture(scope="module")
def smol():
    return Encoder(Pretrained(tiny.SMOL))


def examples(encoder, record, use="supervised"):
    return encoder.examples(Formats(use).recognise(record))


def prompt(encoder, record):
    return encoder.prompt(Formats("prompt").recognise(record))


def encoder_with(template, folder):
    tiny.model().config.save_pretrained(folder)
    tiny.tokenizer(template).save_pretrained(folder)
    return Encoder(Pretrained(str(folder)))


def scored(tokenizer, examples):
    return [tokenizer.decode(example.targets) for example in examples]


@pytest.mark.parametrize(
    ("record", "targets"),
    [
        ({"messages": chat("Hi", "Hello.", "Hello.", "Hi")}, "Hello.<|im_end|>Hi<|im_end|>"),
        ({"messages": chat("Hi", "\n\nspaced")}, "\n\nspaced<|im_end|>"),
        ({"messages": chat("Hi", "")}, "<|im_end|>"),
        ({"messages": chat("Hi")}, ""),
        (
            {"messages": [*chat("a"), {"role": "assistant", "content": "b", "weight": 0}, *chat("c", "d")]},
            "d<|im_end|>",
        ),
        ({"prompt": chat("a", "b", "c"), "completion": [{"role": "assistant", "content": "d"}]}, "d<|im_end|>"),
        ({"prompt": "2 + 2 =", "completion": " 4"}, " 4<|im_end|>"),
        ({"prompt": "Hel", "completion": "lo<|im_end|>"}, "lo<|im_end|>"),
        ({"input_ids": [0, 49, 50, 0], "attention_mask": [0, 1, 1, 0]}, "B"),
        ({"text": "One two three"}, " two three<|im_end|>"),
    ],
)
def test_scored_tokens_with_a_stock_tokenizer(smol, record, targets):
    assert scored(smol.tokenizer, examples(smol, record)) == [targets]


def test_a_chat_has_the_tokens_of_the_stock_template(smol):
    messages = chat("What is 2 + 2?", "4", "And 3 + 3?", "It is 6.")
    (example,) = examples(smol, {"messages": messages})
    assert example.input_ids.tolist() == smol.tokenizer.apply_chat_template(messages)["input_ids"][:-1]
    opened = smol.tokenizer.apply_chat_template(messages[:3], add_generation_prompt=True)["input_ids"]
    assert prompt(smol, {"prompt": messages[:3]}).ids == prompt(smol, {"messages": messages}).ids == opened


def test_a_template_that_drops_earlier_reasoning():
    template = tiny.CHATML.replace("{{ m.content }}", "{{ m.content if loop.last else m.content.split(':')[-1] }}")
    tokenizer = tiny.tokenizer(template)
    sequences = chats.examples(chats.encoder(tokenizer), chat("q", "hmm:one", "r", "two", "s", "well:three"))
    assert scored(tokenizer, sequences) == ["hmm:one<|end|>", "two<|end|>well:three<|end|>"]
    assert "hmm" not in tokenizer.decode(sequences[1].input_ids)


@pytest.mark.parametrize(
    ("template", "targets"),
    [
        (tiny.CHATML.partition("{% if add")[0], ["<|start|>assistant\nx<|end|><|start|>assistant\ny<|end|>"]),
        (tiny.CHATML.replace("{% endif %}", "{% else %}<|pad|>{% endif %}"), ["x<|end|>y<|end|>"]),
        (
            "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ '\n' }}{% endfor %}"
            "{% if add_generation_prompt %}assistant:{% endif %}",
            [" x\n<|end|>", " y\n<|end|>"],
        ),
    ],
    ids=["no generation prompt", "a closing token", "no special tokens"],
)
def test_unusual_templates(template, targets):
    tokenizer = tiny.tokenizer(template)
    assert scored(tokenizer, chats.examples(chats.encoder(tokenizer), chat("a", "x", "b", "y"))) == targets


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": chat("a", "b", "c"), "chosen": "yes", "rejected": "no"},
        {"prompt": "c", "chosen": chat("a", "b", "c", "yes"), "rejected": chat("a", "b", "c", "no")},
        {"system": "Be brief.", "question": "c", "chosen": "yes", "rejected": "no"},
        {
            "conversations": chat("a"),
            "chosen": {"from": "gpt", "value": "yes"},
            "rejected": {"from": "gpt", "value": "no"},
        },
        {"prompt": "Well: ", "chosen": "yes", "rejected": "no"},
    ],
)
def test_preference_pairs(smol, record):
    assert scored(smol.tokenizer, examples(smol, record, "preference")) == ["yes<|im_end|>", "no<|im_end|>"]


def test_alpaca_with_and_without_a_chat_template(tmp_path):
    record = {"system": "S", "history": [["a", "b"]], "instruction": "Add", "input": "1 2", "output": "3"}
    templated, base = encoder_with(tiny.CHATML, tmp_path / "chat"), encoder_with(None, tmp_path / "base")
    messages = [{"role": "system", "content": "S"}, *chat("a", "b", "Add\n\n1 2", "3")]
    for encoder, text in [
        (templated, templated.tokenizer.apply_chat_template(messages, tokenize=False).rstrip()),
        (base, "S\n\na\n\nb\n\nAdd\n\n1 2\n\n3<|end|>"),
    ]:
        (example,) = examples(encoder, record)
        assert encoder.tokenizer.decode(example.input_ids) == text
        assert scored(encoder.tokenizer, [example]) == ["3<|end|>"]
        assert encoder.tokenizer.decode(prompt(encoder, record).ids) + "3<|end|>" == text


ADD = {"name": "add", "parameters": {"a": "int"}}
CALL = {"name": "add", "arguments": {"a": 1}}
WITH_TOOLS = "{% for t in tools %}{{ t.function.name }}{{ t.function.parameters.a }}{% endfor %}" + tiny.CHATML.replace(
    "{{ m.content }}",
    "{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name }}({{ c.function.arguments.a }}){% endfor %}",
)


def tool_chat(call, result=None):
    return [*chat("q"), call, result or {"role": "tool", "content": "r", "tool_call_id": "1"}, *chat("", "done")[1:]]


@pytest.mark.parametrize(
    "record",
    [
        {
            "tools": [{"type": "function", "function": ADD}],
            "messages": tool_chat({"role": "assistant", "tool_calls": [{"type": "function", "function": CALL}]}),
        },
        {
            "tools": json.dumps([{"type": "function", "function": ADD}]),
            "messages": tool_chat(
                {"role": "assistant", "content": None, "tool_calls": [{"function": CALL | {"arguments": '{"a": 1}'}}]}
            ),
        },
        {"functions": [ADD], "messages": tool_chat({"role": "assistant", "function_call": CALL})},
        {
            "tools": json.dumps([ADD]),
            "conversations": tool_chat(
                {"from": "function_call", "value": json.dumps(CALL)}, {"from": "observation", "value": "r"}
            ),
        },
    ],
    ids=["TRL", "OpenAI", "OpenAI's functions", "ShareGPT"],
)
def test_tool_calls_are_scored_and_tool_results_are_not(tmp_path, smol, record):
    encoder = encoder_with(WITH_TOOLS, tmp_path)
    (example,) = examples(encoder, record)
    assert encoder.tokenizer.decode(example.input_ids).startswith("addint<|start|>user")
    assert "<|start|>tool\nr<|end|>" in encoder.tokenizer.decode(example.input_ids)
    assert scored(encoder.tokenizer, [example]) == ["add(1)<|end|>done<|end|>"]
    with pytest.warns(match="leaves out tools"):
        examples(smol, record)

"""Which tokens each record format scores."""

import pytest
import tiny

from isograd.data.chat import Template
from isograd.data.records import Encoder


def chat(*contents):
    return [{"role": ("user", "assistant")[i % 2], "content": content} for i, content in enumerate(contents)]


@pytest.fixture(scope="module")
def smol():
    return Encoder(tiny.SMOL)


def scored(tokenizer, examples):
    return [tokenizer.decode(example.targets) for example in examples]


@pytest.mark.parametrize(
    ("record", "targets"),
    [
        ({"messages": chat("Hi", "Hello.", "Hello.", "Hi")}, "Hello.<|im_end|>Hi<|im_end|>"),
        ({"messages": chat("Hi", "\n\nspaced", "unanswered")}, "\n\nspaced<|im_end|>"),
        ({"messages": chat("Hi", "")}, "<|im_end|>"),
        ({"messages": chat("Hi")}, ""),
        ({"prompt": chat("a", "b", "c"), "completion": [{"role": "assistant", "content": "d"}]}, "d<|im_end|>"),
        ({"prompt": "2 + 2 =", "completion": " 4"}, " 4<|im_end|>"),
        ({"prompt": "Hel", "completion": "lo<|im_end|>"}, "lo<|im_end|>"),
        ({"input_ids": [0, 49, 50, 0], "attention_mask": [0, 1, 1, 0]}, "B"),
        ({"text": "One two three"}, " two three<|im_end|>"),
    ],
)
def test_scored_tokens_with_a_stock_tokenizer(smol, record, targets):
    assert scored(smol.tokenizer, smol.supervised(record)) == [targets]


def test_a_chat_has_the_tokens_of_the_stock_template(smol):
    messages = chat("What is 2 + 2?", "4", "And 3 + 3?", "It is 6.")
    (example,) = smol.supervised({"messages": messages})
    assert example.input_ids.tolist() == smol.tokenizer.apply_chat_template(messages)["input_ids"][:-1]
    prompt = smol.tokenizer.apply_chat_template(messages[:3], add_generation_prompt=True)["input_ids"]
    assert smol.prompt({"prompt": messages[:3]}).ids == smol.prompt({"messages": messages}).ids == prompt


def test_a_template_that_drops_earlier_reasoning():
    template = tiny.CHATML.replace("{{ m.content }}", "{{ m.content if loop.last else m.content.split(':')[-1] }}")
    tokenizer = tiny.tokenizer(template)
    examples = Template(tokenizer).examples(chat("q", "hmm:one", "r", "two", "s", "well:three"))
    assert scored(tokenizer, examples) == ["hmm:one<|end|>", "two<|end|>well:three<|end|>"]
    assert "hmm" not in tokenizer.decode(examples[1].input_ids)


@pytest.mark.parametrize(
    ("template", "targets"),
    [
        (tiny.CHATML.partition("{% if add")[0], "x<|end|>y<|end|>"),
        (tiny.CHATML.replace("{% endif %}", "{% else %}<|pad|>{% endif %}"), "x<|end|>y<|end|>"),
        ("{% for m in messages %}{{ m.role }}: {{ m.content | trim }}{{ '\n' }}{% endfor %}", "x\ny\n"),
    ],
    ids=["no generation prompt", "a closing token", "no special tokens"],
)
def test_unusual_templates(template, targets):
    tokenizer = tiny.tokenizer(template)
    assert scored(tokenizer, Template(tokenizer).examples(chat("a", "x", "b", "y"))) == [targets]


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": chat("a", "b", "c"), "chosen": "yes", "rejected": "no"},
        {"prompt": "c", "chosen": chat("a", "b", "c", "yes"), "rejected": chat("a", "b", "c", "no")},
        {"prompt": "Well: ", "chosen": "yes", "rejected": "no"},
    ],
)
def test_preference_pairs(smol, record):
    assert scored(smol.tokenizer, smol.preference(record)) == ["yes<|im_end|>", "no<|im_end|>"]

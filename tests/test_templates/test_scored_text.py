"""Text that a record asks the model to read or to learn reaches it, or the run is refused."""

import pytest
import tiny
from chats import turns
from transformers import AutoTokenizer

THINKING_OFF = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{% if m.role == 'assistant' %}"
    "<think>{{ m.reasoning_content if enable_thinking }}</think>{% endif %}{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n<think>{{ '' if enable_thinking else '</think>' }}{% endif %}"
)
NO_SYSTEM = tiny.CHATML.replace("in messages", "in messages if m.role != 'system'")
QUESTION, ANSWER = turns("2+2?", "4")
REASONED = ANSWER | {"reasoning_content": "Add."}


def inspect(cli, template, *records, flags="", code=0):
    cli.write("t.jinja", template)
    cli.write("d.jsonl", records)
    assert cli.call(f"inspect --data d.jsonl --chat-template t.jinja {flags}") == code, cli.stderr
    return cli.stdout if code == 0 else cli.stderr


@pytest.mark.parametrize("reply", [REASONED, ANSWER | {"content": "<think>Add.</think>4"}])
def test_thinking_is_switched_on_for_a_record_that_has_reasoning(cli, reply):
    shown = inspect(cli, THINKING_OFF, {"messages": [QUESTION, reply]}, {"messages": [QUESTION, ANSWER]})
    assert "assistant\n<think>⟦Add.</think>4<|end|>⟧" in shown and "assistant\n<think></think>⟦4<|end|>⟧" in shown
    assert "enable_thinking=true" in cli.stderr


def test_both_sides_of_a_pair_get_the_same_prompt(cli):
    shown = inspect(cli, THINKING_OFF, {"prompt": [QUESTION], "chosen": [REASONED], "rejected": "5"})
    assert "<think>⟦Add.</think>4<|end|>⟧" in shown and "<think>⟦</think>5<|end|>⟧" in shown


@pytest.mark.parametrize(
    ("flags", "more"),
    [("--template-options enable_thinking=false", {}), ("", {"chat_template_kwargs": {"enable_thinking": False}})],
)
def test_reasoning_is_refused_if_the_user_has_switched_thinking_off(cli, flags, more):
    record = {"messages": [QUESTION, ANSWER | {"thinking": "Add."}]} | more
    error = inspect(cli, THINKING_OFF, record, flags=flags, code=2)
    assert "line 1" in error and "enable_thinking=true" in error and "--ignore-keys reasoning_content" in error
    assert "</think>⟦4<|end|>⟧" in inspect(cli, THINKING_OFF, record, flags=f"{flags} --ignore-keys reasoning_content")


SYSTEM = {"role": "system", "content": "Be brief."}


@pytest.mark.parametrize(
    ("template", "record", "words"),
    [
        (tiny.CHATML, {"messages": [QUESTION, ANSWER | {"tool_calls": [{"name": "add"}]}]}, "leaves out tool calls"),
        (NO_SYSTEM, {"messages": [SYSTEM, QUESTION, ANSWER]}, "text of system messages"),
        (NO_SYSTEM, {"prompt": [SYSTEM, QUESTION]}, "text of system messages"),
        (tiny.CHATML.replace("m.content", "m.content[:16]"), {"messages": turns("Hi", "a b " * 9)}, "of assistant"),
        (tiny.CHATML, {"messages": turns("Hi", "Pear.<|end|>Plum.")}, "stop token before its end"),
    ],
)
def test_what_the_template_would_lose_is_refused(cli, template, record, words):
    assert words in inspect(cli, template, record, code=2)


def test_a_record_that_is_tokenised_late_is_refused_before_it_is_trained_on(cli, as_large_data):
    as_large_data()
    call = {"messages": [QUESTION, ANSWER | {"tool_calls": [{"name": "add"}]}]}
    cli.write("d.jsonl", [{"messages": [QUESTION, ANSWER]}] * 3 + [call])
    assert "line 4: the chat template leaves out" in cli.error("sft --data d.jsonl --batch-size 1 --no-shuffle")
    log = cli.path / "failed/metrics.jsonl"
    assert not log.exists() or len(cli.rows(log)) <= 3


def test_a_command_that_the_template_takes_out_of_a_message_is_not_lost(cli):
    template = tiny.CHATML.replace("m.content", "m.content.replace('/no_think', '')")
    record = {"messages": [SYSTEM | {"content": "Be brief. /no_think"}, QUESTION, ANSWER]}
    assert "system\nBe brief. <|end|>" in inspect(cli, template, record)


@pytest.mark.slow
@pytest.mark.parametrize(("replies", "prompt_ends"), [([REASONED], "<think>"), ([REASONED, ANSWER], "</think>")])
def test_a_result_keeps_thinking_on_if_all_its_records_had_it(cli, replies, prompt_ends):
    cli.write("d.jsonl", [{"messages": [QUESTION, reply]} for reply in replies])
    cli.run(f"sft --data d.jsonl --chat-template {cli.write('t.jinja', THINKING_OFF)} --save-every 1")
    assert cli.call("export --model run/checkpoints/step-1 --output out") == 0
    for folder in ("run/model", "out"):
        tokenizer = AutoTokenizer.from_pretrained(folder)
        assert tokenizer.apply_chat_template([QUESTION], add_generation_prompt=True, tokenize=False).endswith(
            prompt_ends
        )

"""The text that rewards see."""

import chats
import pytest
import tiny
from chats import turns
from template_counts import CONVERSATIONS, bundled_templates, scored_replies, tokenizer_for

import isograd
from isograd.data.records.formats import Formats


def read(encoder, ids, prompt=None, stop_strings=()):
    prompt = encoder.prompt(Formats("prompt").recognise({"prompt": prompt or turns("Two plus two?")}))
    ids = encoder.tokenizer.encode(ids) if isinstance(ids, str) else ids
    return encoder.replies.read(ids, encoder.stops.ids, stop_strings, prompt.in_reasoning)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::isograd.Notice")
def test_every_templates_reply_reads_back_as_its_answer():
    for name in bundled_templates():
        if name.endswith("_training"):  # TRL's copies of the others
            continue
        encoder = chats.bundled(name)
        ((_, reply),) = scored_replies(chats.examples(encoder, **CONVERSATIONS["reasoning"]))
        text, answer = read(encoder, reply)
        assert answer.strip() == "Four.", name
        assert text.rstrip().endswith("Four."), name
        if "Add them." in encoder.tokenizer.decode(reply):
            assert text.partition("Add them.")[2].partition("Four.")[0].strip(), name


@pytest.mark.parametrize(
    ("name", "sampled", "text", "answer"),
    [
        ("qwen3", "<think>3</think>4<|im_end|>", "<think>3</think>4", "4"),
        ("qwen3", "<think>It is 4", "<think>It is 4", ""),
        ("qwen3", "4<eos>", "4", "4"),
        ("deepseek_r1_distill", "3</think>4<eos>", "3</think>4", "4"),
        ("deepseek_r1_distill", "It is 4", "It is 4", ""),
        (
            "gptoss",
            "<|channel|>analysis<|message|>3<|end|><|start|>assistant<|channel|>final<|message|>4<|return|>",
            "<think>\n3\n</think>\n\n4",
            "\n\n4",
        ),
    ],
)
def test_reasoning_stays_apart_from_the_answer(name, sampled, text, answer):
    assert read(chats.bundled(name), sampled) == (text, answer)


def test_a_prefill_may_open_the_reasoning():
    encoder, prompt = chats.bundled("qwen2_5"), turns("Two plus two?", "<think>Well,")
    assert read(encoder, " it is 4", prompt).answer == ""
    assert read(encoder, " 3</think>4", prompt).answer == "4"


def test_a_stop_string_that_closes_a_tag_stays():
    reply = read(chats.bundled("qwen2_5"), "<answer>4</answer>.", stop_strings=["</answer>"])
    assert reply.text == "<answer>4</answer>"


def test_no_stop_string_trails_the_text():
    assert read(chats.bundled("qwen2_5"), "4\n\nUser:", stop_strings=["\n\nUser"]) == ("4", "4")


@pytest.mark.filterwarnings("ignore::isograd.Notice")
def test_built_in_rewards_judge_the_answer_and_the_users_see_it_all(tmp_path):
    tokenizer = tokenizer_for(tiny.CHATML)
    tokenizer.add_tokens(["[THINK]", "[/THINK]"], special_tokens=True)
    model = tiny.model(vocab_size=len(tokenizer), hidden_size=32, eos_token_id=tokenizer.eos_token_id)
    reply, seen = "[THINK]add 3[/THINK]4", []

    def watching(completions):
        seen.extend(completion[0]["content"] for completion in completions)
        return [0] * len(completions)

    data = [{"messages": turns("1+3?", reply), "answer": "4"}]
    common = {"model": model, "tokenizer": tokenizer, "data": data, "batch_size": 1}
    isograd.sft(**common, output=tmp_path / "sft", steps=60, lr=2e-2)
    sampling = {"group_size": 2, "temperature": 0.05, "max_new_tokens": 30}
    result = isograd.grpo(**common, **sampling, output=tmp_path / "rl", steps=1, reward=["exact_match", watching])
    assert seen == [reply, reply]
    assert result.metrics[0]["reward"] == 1

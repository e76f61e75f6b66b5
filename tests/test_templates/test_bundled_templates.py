"""Every template that TRL bundles, judged by stock `apply_chat_template` alone."""

from collections import Counter
from dataclasses import replace

import chats
import pytest
from template_counts import CONVERSATIONS, KINDS, SOUND, bundled_templates, faults, judge

from isograd import Example


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_none_is_silently_wrong_and_most_are_simply_right(kind):
    verdicts = Counter()
    for name in bundled_templates():
        encoder = chats.bundled(name, kind)
        for conversation, record in CONVERSATIONS.items():
            verdict, reason = judge(encoder, record)
            assert verdict in SOUND, (name, conversation, verdict, reason)
            verdicts[verdict] += 1
    assert verdicts.total() > 700
    assert verdicts["right"] >= 0.8 * verdicts.total()


def test_the_judge_finds_each_kind_of_fault():
    encoder, record = chats.bundled("qwen2_5"), CONVERSATIONS["reasoning"]
    (example,) = chats.examples(encoder, record["messages"])
    ids, start = example.input_ids.tolist(), example.positions[0] + 1
    prompt, reply, space = ids[:start], ids[start:], encoder.tokenizer.encode(" ")

    def judged(prompt, reply, stops=encoder.stops):
        return str(faults(encoder.tokenizer, record, [Example.from_completion(prompt, reply)], stops.ids))

    assert judged(prompt, reply) == "([], [])"
    assert "a reply follows" in judged(prompt + space, reply)
    assert "does not stop" in judged(prompt, reply[:-1])
    assert "does not stop" in judged(prompt, reply + space)
    assert "does not stop" in judged(prompt, reply, replace(encoder.stops, ids=(encoder.tokenizer.eos_token_id,)))
    assert judged(prompt, encoder.tokenizer.encode("Four.<|im_end|>")) == "([], ['Add them.'])"

"""Each rule on the smallest template that breaks it when a conversation is simply rendered and masked."""

import json
import random

import chats
import pytest
import tiny
from chats import turns
from template_counts import CALL, CONVERSATIONS, KINDS, faults, scored_replies, tokenizer_for
from tokenizers import normalizers

from isograd import InputError, Notice
from isograd.data.records.formats import Formats
from isograd.data.tokenize.seams import encode_turn, encode_turns
from isograd.data.tokenize.turns import Turn

pytestmark = pytest.mark.filterwarnings("error::isograd.Notice")

OPENED = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"


def chatml(body="{{ m.content }}", opened=OPENED):
    return "{% for m in messages %}<|im_start|>{{ m.role }}\n" + body + "<|im_end|>\n{% endfor %}" + opened


def encoder_of(template, kind="byte-level", **options):
    return chats.encoder(tokenizer_for(template, kind), **options)


def replies(encoder, messages, **more):
    return chats.replies(encoder, chats.examples(encoder, messages, **more))


def stock_ids(encoder, messages, **options):
    return encoder.tokenizer.apply_chat_template(messages, **options)["input_ids"]


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


# A reply follows the ids that it follows at inference


@pytest.mark.parametrize("kind", KINDS)
def test_a_space_before_the_reply_belongs_to_the_reply(kind):
    encoder = encoder_of(
        "{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
        "{% else %} {{ m.content }}{{ eos_token }}{% endif %}{% endfor %}",
        kind,
    )
    messages = turns("Name a fruit.", "Pear is one.")
    ((context, reply),) = scored_replies(chats.examples(encoder, messages))
    assert context == stock_ids(encoder, messages[:1], add_generation_prompt=True)
    assert context + reply == stock_ids(encoder, messages)


def test_a_reply_that_would_merge_with_its_prompt():
    encoder = encoder_of(chatml())
    messages = turns("Name a fruit.", "\n Pear is one.", "Another?", "\n Plum.")
    prompt = stock_ids(encoder, messages[:1], add_generation_prompt=True)
    assert stock_ids(encoder, messages[:2])[: len(prompt)] != prompt

    examples = chats.examples(encoder, messages)
    contexts = [context for context, _ in scored_replies(examples)]
    assert contexts == [prompt, stock_ids(encoder, messages[:3], add_generation_prompt=True)]
    assert chats.replies(encoder, examples) == ["\n Pear is one.<|im_end|>", "\n Plum.<|im_end|>"]


def test_a_tokenizer_that_puts_a_space_before_every_text():
    tokenizer = tiny.tokenizer(merges=[("a", "b")])
    tokenizer.backend_tokenizer.normalizer = normalizers.Prepend(" ")
    ids, _ = encode_turn(tokenizer, Turn("a", "b"))
    assert tokenizer.convert_ids_to_tokens(ids) == [" ", "a", "b"]


def test_a_tokenizer_that_cannot_spell_the_reply_after_the_prompt():
    tokenizer = tiny.tokenizer()
    tokenizer.backend_tokenizer.normalizer = normalizers.Replace("ab", "c")
    with pytest.warns(Notice, match="no ids for the reply that follow those of the prompt"):
        encode_turn(tokenizer, Turn("a", "b"))


def test_a_tokenizer_that_reads_across_a_stop_token():
    tokenizer = tiny.tokenizer(merges=[("b", "c"), ("a", "b")])
    sequences = encode_turns(tokenizer, [Turn("q", "ab"), Turn("c", "d"), Turn("e", "f")])
    a, ab, bc, d, e, f, q = tokenizer.convert_tokens_to_ids(["a", "ab", "bc", "d", "e", "f", "q"])
    assert sequences == [([q, ab], [-100, ab]), ([q, a, bc, d, e, f], [-100, -100, -100, d, -100, f])]


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1", "mistral", "glm4moe", "gptoss", "deepseekv3"])
@pytest.mark.parametrize("length", [6, 40])
def test_random_chats(name, length):
    draw = random.Random(length)
    words = ["Pear", "is", "one.", "user", "assistant", "\n", "\n\n", "Fig."]
    for kind in KINDS:
        encoder = chats.bundled(name, kind)
        messages = turns(*(" ".join(["Oak", *draw.choices(words, k=draw.randint(0, 4)), "one"]) for _ in range(length)))
        examples = chats.examples(encoder, messages)
        assert faults(encoder.tokenizer, {"messages": messages}, examples, encoder.stops.ids) == ([], [])


def test_a_long_chat_under_a_template_that_counts_its_turns():
    encoder = encoder_of(chatml("{{ m.content }}{% if loop.index > 20 %}!{% endif %}"))
    assert replies(encoder, turns(*["Oak"] * 40)) == ["Oak<|im_end|>"] * 10 + ["Oak!<|im_end|>"] * 10


def test_the_work_on_a_chat_grows_with_its_length(monkeypatch):
    encoder, rendered = chats.bundled("qwen2_5"), []
    render = encoder.tokenizer.apply_chat_template

    def counted(conversation, **options):
        rendered.append(len(conversation))
        return render(conversation, **options)

    monkeypatch.setattr(encoder.tokenizer, "apply_chat_template", counted)
    assert len(chats.examples(encoder, turns(*["Oak"] * 1024))) == 1
    assert sum(rendered) < 16 * 1024  # every prompt in full would be 512 * 1024


# A reply ends in the token on which sampling stops


def test_a_turn_that_the_next_role_closes():
    tokenizer = tokenizer_for(
        "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>{% endif %}"
    )
    encoder, messages = chats.encoder(tokenizer), turns("Name a fruit.", "Pear.", "Another?", "Plum.")
    (example,) = chats.examples(encoder, messages)
    assert chats.replies(encoder, [example]) == ["Pear.<|user|>", "Plum.<|user|>"]
    assert example.input_ids.tolist()[:-1] == stock_ids(encoder, messages)
    assert example.targets[-1] in encoder.stops.ids


def test_a_tool_call_ends_in_its_own_stop_token():
    encoder = chats.bundled("gptoss")
    call, answer = replies(encoder, **CONVERSATIONS["tool call"])
    assert call.endswith('{"port": "Oban"}<|call|>')
    assert answer.endswith("This evening.<|return|>")
    # <|end|> closes the reasoning, and the answer follows it.
    assert encoder.tokenizer.convert_ids_to_tokens(encoder.stops.ids) == ["<eos>", "<|return|>", "<|call|>"]


def test_a_reply_that_cannot_end():
    tokenizer = tokenizer_for("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}")
    tokenizer.eos_token = None
    with pytest.warns(Notice, match="will not learn to stop"):
        chats.examples(chats.encoder(tokenizer), turns("Name a fruit.", "Pear."))


def test_a_stop_token_in_a_replys_text():
    encoder = encoder_of(chatml())
    assert replies(encoder, turns("Hi", "Pear.<|im_end|>")) == ["Pear.<|im_end|>"]
    with pytest.warns(Notice, match="stop token before its end"):
        assert replies(encoder, turns("Hi", "Pear.<|im_end|>Plum.")) == ["Pear.<|im_end|>Plum.<|im_end|>"]


# Nothing vanishes without a word

CUTS_REASONING = (
    "{% for m in messages %}{% if m.role == 'user' %}<|User|>{{ m.content }}{% else %}<|Assistant|>"
    "{{ m.content.split('</think>')[-1] }}{{ eos_token }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|Assistant|><think>\n{% endif %}"
)


@pytest.mark.parametrize(
    ("reply", "written"),
    [
        (assistant("<think>\nTwo and two.\n</think>4"), "Two and two.\n</think>4<eos>"),
        (assistant("4", reasoning_content="Two and two."), "Two and two.\n</think>\n\n4<eos>"),
        (assistant("4", thinking="Two and two."), "Two and two.\n</think>\n\n4<eos>"),
        (assistant("4"), "\n</think>\n\n4<eos>"),
    ],
)
def test_reasoning_that_the_template_cuts_is_learnt(reply, written):
    assert replies(encoder_of(CUTS_REASONING), [*turns("2+2?"), reply]) == [written]


def test_each_turns_reasoning_is_scored_once_and_no_later_prompt_shows_it():
    encoder = chats.bundled("qwen3")
    first, second = assistant("4", reasoning_content="Add."), assistant("6", reasoning_content="Again.")
    examples = chats.examples(encoder, [*turns("2+2?"), first, *turns("3+3?"), second])
    assert chats.replies(encoder, examples) == [
        "<think>\nAdd.\n</think>\n\n4<|im_end|>",
        "<think>\nAgain.\n</think>\n\n6<|im_end|>",
    ]
    assert "Add." not in encoder.tokenizer.decode(examples[1].input_ids)


def test_reasoning_with_thinking_switched_off():
    with pytest.warns(Notice, match="reasoning of some replies is left out.*enable_thinking=true"):
        written = replies(chats.bundled("qwen3", enable_thinking=False), **CONVERSATIONS["reasoning"])
    assert written == ["Four.<|im_end|>"]


SYSTEM = {"role": "system", "content": "s"}  # which the rendering holds anyway, as a letter


@pytest.mark.parametrize(
    ("template", "record", "notice"),
    [
        (
            chatml().replace("in messages", "in messages if m.role != 'system'"),
            {"messages": [SYSTEM, *turns("Hi", "Oak")]},
            "text of system messages",
        ),
        (chatml("{{ m.content[:16] }}"), {"messages": turns("Name a fruit, or else a tree.", "Oak")}, "text of user"),
        (chatml("{{ m.content[:16] }}"), {"messages": turns("Hi", "Pear is one, and plum too.")}, "text of assistant"),
        (chatml(), {"messages": turns("Hi", "Oak"), "tools": CONVERSATIONS["tool call"]["tools"]}, "tools"),
        (chatml(), {"messages": [*turns("Hi"), assistant("", tool_calls=[CALL])]}, "tool calls"),
        (
            chatml("{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name }}{% endfor %}"),
            {"messages": [*turns("Hi"), assistant("", tool_calls=[CALL])]},
            "tool calls",
        ),
        (chatml(), {"messages": [*turns("Hi"), assistant("Oak", name="Ann")]}, "key name"),
        (chatml(), {"messages": [*turns("Hi"), assistant("Oak", refusal="No.")]}, "key refusal"),
        (chatml(), {"messages": [*turns("Hi"), assistant("Oak", label=False)]}, "key label"),
        ("{# a score #}" + chatml(), {"messages": [*turns("Hi"), assistant("Oak", score=2)]}, "key score"),
        (chatml(), {"messages": turns("Hi", "Oak", "Thanks")}, "go on after their last scored reply"),
        (
            chatml(),
            {"messages": [*turns("Hi"), assistant("Oak", thinking="Hm.", weight=0), *turns("Hi", "Fig")]},
            "reasoning of turns that are not scored",
        ),
        (chatml(), {"messages": turns("Hi", "Oak"), "chat_template_kwargs": {"tone": 1}}, "never reads tone"),
    ],
)
def test_what_the_template_leaves_out_is_reported(template, record, notice):
    with pytest.warns(Notice, match=notice):
        chats.examples(encoder_of(template), **record)


@pytest.mark.filterwarnings("error::isograd.Notice")
@pytest.mark.parametrize("lookup", ["m.mood", "m['mood']", 'm.get("mood", "")'])
def test_a_key_that_the_template_reads_is_not_reported(lookup):
    encoder = encoder_of(chatml("{{ m.content }}{{ " + lookup + " }}"))
    assert replies(encoder, [*turns("Hi"), assistant("Oak", mood=0)]) == ["Oak0<|im_end|>"]


@pytest.mark.parametrize("mark", [{"loss_mask": 0}, {"step_loss_mask": 0}, {"trainable": False}])
def test_a_turn_that_is_masked_is_not_scored(mark):
    messages = [*turns("Hi"), assistant("Oak", **mark), *turns("Hi", "Fig")]
    assert replies(encoder_of(chatml()), messages) == ["Fig<|im_end|>"]


def test_what_a_prompt_loses_is_reported():
    encoder = encoder_of(chatml().replace("in messages", "in messages if m.role != 'system'"))
    with pytest.warns(Notice, match="text of system messages"):
        encoder.prompt(Formats("prompt").recognise({"prompt": [SYSTEM, *turns("Hi")]}))


def test_a_refusal_quotes_the_template():
    with pytest.raises(InputError, match=r"System role not supported.*--chat-template"):
        chats.examples(chats.bundled("gemma"), **CONVERSATIONS["system prompt"])


TEXT = json.dumps({"port": "Oban"})


@pytest.mark.parametrize("given", [{"port": "Oban"}, TEXT, json.dumps(TEXT)], ids=["object", "text", "encoded twice"])
@pytest.mark.parametrize("shown", ["'' + c.function.arguments", "c.function.arguments", "c.function.arguments|tojson"])
def test_tool_arguments_take_the_form_that_the_template_needs(given, shown):
    encoder = encoder_of(
        chatml("{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name }} {{ " + shown + " }}{% endfor %}")
    )
    call = {"type": "function", "function": {"name": "get_tide", "arguments": given}}
    assert replies(encoder, [*turns("Hi"), assistant("", tool_calls=[call])]) == [f"get_tide {TEXT}<|im_end|>"]


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1", "gemma3", "glm4moe"])
def test_a_partial_assistant_turn_is_continued(name):
    encoder, prompt = chats.bundled(name), turns("What is 2+2?", "Step one:")
    stock = stock_ids(encoder, prompt, continue_final_message=True)
    assert encoder.prompt(Formats("prompt").recognise({"prompt": prompt})).ids == stock

    completion = Formats("supervised").recognise({"prompt": prompt, "completion": [assistant(" add.")]})
    pair = Formats("preference").recognise({"prompt": prompt, "chosen": " add.", "rejected": [assistant(" guess.")]})
    examples = encoder.examples(completion) + encoder.examples(pair)
    for (context, reply), text in zip(scored_replies(examples), [" add.", " add.", " guess."], strict=True):
        assert context == stock
        assert encoder.tokenizer.decode(reply[:-1]) == text
        assert reply[-1] in encoder.stops.ids

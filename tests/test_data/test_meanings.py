"""A record's meaning is honoured, or the record is refused. With --ignore-keys it is the record without those keys."""

import json
import re
import shutil
from pathlib import Path

import pytest
import tiny
from chats import turns
from test_files import table

import isograd
from isograd import InputError
from isograd.config.options.data import DataOptions
from isograd.data.read.in_memory import InMemory
from isograd.data.sets import ExampleSet, PromptSet
from isograd.data.tokenize.encoder import Encoder
from isograd.loading.pretrained import Pretrained

pytestmark = pytest.mark.filterwarnings("ignore::isograd.Notice")

STORED = Path(__file__).parents[1] / "data"
QUESTION, ANSWER = turns("Name a fruit.", "Pear.")
CHAT = {"messages": [QUESTION, ANSWER]}
BRIEF = {"messages": [{"role": "system", "content": "Be brief."}, QUESTION, ANSWER]}
COMPLETION = {"prompt": "Name a fruit.", "completion": " Pear."}
TEXT = {"text": "Name a fruit. Pear."}
IDS = {"input_ids": [5, 6, 7, 8]}
PAIR = {"prompt": "Name a fruit.", "chosen": " Pear.", "rejected": " Saw."}
CHAT_PAIR = {"chosen": [QUESTION, ANSWER], "rejected": turns("Name a fruit.", "Saw.")}
PROMPT = {"prompt": "Name a fruit."}
HH = "\n\nHuman: Name a fruit.\n\nAssistant:"
CALL = {"name": "pick", "arguments": {"name": "pear"}}


@pytest.fixture(scope="module")
def load(model_dir):
    """The token ids of these records, with those that are scored."""
    encoder = Encoder(Pretrained(str(model_dir)))

    def load(use, *records, **options):
        options, in_memory = DataOptions(model="", data=["data"], **options), {"data": InMemory("data", records)}
        if use == "prompt":
            return [prompt.ids for prompt in PromptSet(options, encoder, in_memory=in_memory)]
        data = ExampleSet(options, encoder, use, in_memory=in_memory)
        return [(side.input_ids.tolist(), side.targets.tolist(), side.weight) for sides in data for side in sides]

    return load


def refused_keys(load, use, plain, record):
    """The keys that the refusal tells the user to ignore."""
    with pytest.raises(InputError, match=r"^data, record 1: ") as refusal:
        load(use, plain, record)
    return re.search("add --ignore-keys (.*)", str(refusal.value))[1].split()


@pytest.mark.parametrize(
    ("use", "plain", "more"),
    [
        ("supervised", CHAT, {"images": ["a"], "Videos": ["b"]}),
        ("supervised", TEXT, {"file_name": "heron.JPG"}),
        ("supervised", TEXT, {"recording": {"array": [0.1], "sampling_rate": 16000}}),
        ("labelled", CHAT | {"label": True}, {"imageUrl": "https://example.com/1"}),
        ("preference", PAIR, {"image": {"bytes": b"\x89PNG"}}),
        ("prompt", PROMPT, {"audio": {"path": "a"}}),
        ("supervised", COMPLETION, {"system": "Answer in French."}),
        ("supervised", BRIEF, {"system": "Answer in French."}),
        ("supervised", CHAT | {"system": "Be brief."}, {"system_prompt": "Answer in French."}),
        ("supervised", CHAT, {"system_message": "Answer in French."}),
        ("supervised", IDS, {"system": "Answer in French."}),
        ("preference", PAIR, {"system": "Answer in French."}),
        ("prompt", PROMPT, {"system": "Answer in French."}),
        ("prompt", PROMPT, {"tools": [{"name": "pick"}]}),
        ("prompt", PROMPT, {"chat_template_kwargs": {"enable_thinking": False}}),
        ("supervised", CHAT, {"chat_template_kwargs": {"tone": "dry"}}),
        ("supervised", CHAT, {"tools": [{"name": "pick"}], "functions": []}),
        ("supervised", COMPLETION, {"history": [["Hi", "Hello"]]}),
        ("supervised", CHAT, {"documents": [{"title": "Fruit", "text": "Figs are sweet."}]}),
        ("supervised", COMPLETION, {"context": "Figs are sweet."}),
        ("supervised", {"question": "Which?", "answer": "B"}, {"choices": ["Saw", "Fig"]}),
        ("supervised", {"question": "Which?", "answer": "B"}, {"reasoning": "A saw is a tool."}),
        ("supervised", CHAT, {"prompt": "Answer in French."}),
        ("supervised", {"messages": turns("Hi", "Hello", "Name a fruit.")}, {"response": "Pear."}),
        ("supervised", IDS, {"position_ids": [0, 1, 0, 1]}),
        ("supervised", IDS, {"seq_lengths": [2, 2]}),
        ("supervised", IDS, {"cu_seqlens": [0, 2, 4]}),
        ("supervised", IDS, {"attention_mask": [1, 1, 2, 2]}),
        ("supervised", IDS, {"prompt_length": 2}),
        ("supervised", IDS, {"loss_weights": [0, 0.5, 1, 1]}),
        ("supervised", IDS, {"response_mask": [0, 0, 1, 1]}),
        ("prompt", IDS, {"labels": [-100, -100, 7, 8]}),
        ("supervised", TEXT, {"loss_mask": [0, 1]}),
        ("supervised", TEXT, {"labels": [-100, 7]}),
        ("supervised", TEXT, {"segments": [{"label": False, "text": "Name a fruit."}]}),
        ("supervised", CHAT, {"sample_weight": 2}),
        ("supervised", CHAT, {"train": False}),
        ("supervised", CHAT, {"label": "bad"}),
        ("supervised", CHAT, {"label": 0}),
        ("supervised", IDS, {"label": False}),
        ("supervised", CHAT, {"is_correct": False}),
        ("supervised", COMPLETION, {"reward": -1.0}),
        ("supervised", CHAT, {"is_valid": False, "verified": "no", "status": "failed", "rating": "bad", "is_bad": 1}),
        ("supervised", CHAT, {"Complex_CoT": "Hm.", "thinking_trajectories": ["Hm."], "deepseek_reasoning": "Hm."}),
        ("supervised", CHAT, {"cot": "Hm.", "rationale": "Hm."}),
        ("supervised", CHAT, {"sql_context": "T", "article": "T", "schema": "T", "answer_choices": ["T"]}),
        ("supervised", CHAT, {"option_a": "Fig", "choices": [4, 6], "input": 7, "context": {"temp": 31}}),
        ("supervised", COMPLETION, {"input": "pear", "system": "Pear."}),
        ("supervised", CHAT, {"context": "pear", "input": "???"}),
        ("supervised", CHAT, {"url": "https://example.com/a.jpg", "train_on_inputs": True}),
        ("preference", PAIR, {"rejected_prompt": "Name a tool.", "chosen_system": "Be brief."}),
        ("prompt", PROMPT, {"choices": ["Saw", "Fig"], "passage": "Figs.", "input": 7, "file_name": "scene.jpg"}),
        ("preference", {"chosen": HH + " Pear.", "rejected": HH + " Saw."}, PROMPT),
        ("preference", {"chosen": HH.strip() + " Pear.", "rejected": HH.strip() + " Saw."}, {"question": "a fruit"}),
        ("preference", PAIR, {"margin": 0.5}),
        ("preference", PAIR, {"ref_chosen_logps": -3.0, "ref_rejected_logps": -4.0}),
        ("preference", {"chosen": "Pear.", "rejected": "Saw."}, {"article": "Name a fruit."}),
        ("preference", CHAT_PAIR, {"prompt": "Answer in French."}),
        ("preference", {"chosen": "Name a fruit. Pear.", "rejected": "Name a fruit. Saw."}, PROMPT),
        ("preference", {"chosen": "Fruit? Pear.", "rejected": "Fruit? Saw."}, {"prompt": "Fruit?"}),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else value,
)
def test_a_key_whose_meaning_would_be_lost(load, use, plain, more):
    keys = refused_keys(load, use, plain, plain | more)
    assert keys == list(more)
    assert load(use, plain | more, ignore_keys=keys) == load(use, plain)


@pytest.mark.parametrize(
    ("question", "answer"),
    [
        ({"images": ["a"]}, {}),
        ({"name": "Ann"}, {}),
        ({"documents": ["Figs are sweet."]}, {}),
        ({"train": True}, {}),
        ({}, {"train_detail": [{"begin_offset": 0, "end_offset": 2, "train": False}]}),
        ({}, {"masked": True}),
        ({}, {"label": "bad"}),
        ({}, {"loss_scale": 2}),
        ({"masked": False}, {}),
        ({}, {"refusal": "No."}),
        ({}, {"thought": "Hm."}),
        ({}, {"reasoning_details": [{"type": "reasoning.text", "text": "Hm."}]}),
        ({}, {"thinking_blocks": [{"type": "thinking", "thinking": "Hm."}]}),
        ({}, {"tool_call": CALL}),
        ({}, {"tool_calls": [CALL]}),
    ],
    ids="+".join,
)
@pytest.mark.parametrize("form", [list, json.dumps])
def test_a_key_of_a_message(load, question, answer, form):
    record = {"messages": form([QUESTION | question, ANSWER | answer])}
    keys = refused_keys(load, "supervised", CHAT, record)
    assert keys == [*question, *answer]
    assert load("supervised", record, ignore_keys=keys) == load("supervised", CHAT)


@pytest.mark.parametrize(
    ("parts", "key"),
    [
        ([{"text": "Pe", "train": False}, "ar."], "train"),
        ([{"type": "image_url", "image_url": "a"}, "Pear."], "image_url"),
        ([{"type": "text", "text": "Pear.", "image": "a"}], "messages.content.image"),
        ([{"type": "tool_use", **CALL}, "Pear."], "tool_calls"),
    ],
)
def test_a_part_of_a_message(load, parts, key):
    record = {"messages": [QUESTION, ANSWER | {"content": parts}]}
    assert refused_keys(load, "supervised", CHAT, record) == [key]
    assert load("supervised", record, ignore_keys=[key]) == load("supervised", CHAT)


@pytest.mark.parametrize(
    ("use", "plain", "more"),
    [
        ("supervised", CHAT, {"id": 3, "source": "web", "video_id": "x1", "has_image": "no", "images": []}),
        ("supervised", CHAT, {"prompt": "name a fruit", "score": 4.5, "label": "good", "train": True, "loss": 2.5}),
        ("supervised", TEXT, {"label": 0, "labels": [3, 7], "score": 0, "url": "https://example.com/a.html"}),
        ("supervised", {"prompt": "Be brief. Hi", "completion": " Ho"}, {"system": "Be brief."}),
        ("supervised", BRIEF, {"system": "Be brief."}),
        ("supervised", IDS, {"position_ids": [0, 1, 2, 3], "seq_lengths": [4], "special_tokens_mask": [1, 0, 0, 0]}),
        ("supervised", IDS, COMPLETION),
        ("labelled", CHAT | {"label": False}, {"correct": False, "reward": 0}),
        ("preference", CHAT_PAIR, PROMPT | CHAT | {"score_chosen": 8, "score_rejected": 0, "margin": 0}),
        ("prompt", PROMPT, {"label": "bad", "answer": "a.png", "weights": [1, 2], "docker_image": "python"}),
        ("prompt", {"prompt": "A. 4 B. 6"}, {"choices": [4, 6.0], "options": "[4, 6]", "cot": "Hm."}),
        ("supervised", TEXT, {"url": "https://example.com/File:Cat.jpg", "hate_speech": "mild", "verified": False}),
        ("supervised", CHAT, {"avatarUrl": "a.png", "part_of_speech": "noun", "contains_image": "no", "n_images": "0"}),
        ("supervised", CHAT, {"reasoning": "off", "masked": False, "train_on_inputs": False, "status": 0}),
        ("supervised", CHAT, {"mascot": "Owl", "cot_type": "math", "context_length": 9, "judge_reasoning": "Fine."}),
        ("supervised", CHAT, {"messages": [QUESTION | {"masked": True}, ANSWER | {"masked": False}]}),
        ("supervised", {"messages": turns("Hi", "Ho", "Name a fruit.", "Pear.")}, {"history": [["Hi", "Ho"]]}),
        ("supervised", {"question": "Which?", "answer": "Hm. Pear."}, {"cot": "Hm."}),
        ("labelled", CHAT | {"label": True}, {"reward": -1}),
        ("preference", PAIR, {"rationale": "A saw is a tool.", "chosen_prompt": "Name a fruit."}),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else value,
)
def test_a_key_that_loses_nothing(load, use, plain, more):
    assert load(use, plain | more) == load(use, plain)


@pytest.mark.parametrize(
    ("chosen", "rejected"),
    [
        (turns("Name a fruit.", "Pear."), turns("Name a tool.", "Saw.")),
        (BRIEF["messages"], turns("Name a fruit.", "Saw.")),
        (turns("Hi", "Ho", "Name a fruit.", "Pear."), turns("Hi", "Ho", "Name a tool.", "Saw.")),
        ("\n\nHuman: A fruit?\n\nAssistant: Pear.", "\n\nHuman: A tool?\n\nAssistant: Saw."),
        *(
            (layout.format("A fruit?", "Pear."), layout.format("A tool?", "Saw."))
            for layout in (
                "Human: {}\n\nAssistant: {}",
                "User: Hi\nAssistant: Ho\nUser: {}\nAssistant: {}",
                "A chat. USER: {} ASSISTANT: {}",
                "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n{}",
                "<s>[INST] {} [/INST] {}",
                "### Instruction:\n{}\n\n### Response:\n{}",
            )
        ),
        ("System: Be brief.\nUser: Hi\nAssistant: Ho", "User: Hi\nAssistant: Ha"),
        ({"input_ids": [5, 6, 7], "labels": [-100, -100, 7]}, {"input_ids": [5, 8, 9], "labels": [-100, -100, 9]}),
    ],
)
def test_replies_to_different_prompts(load, chosen, rejected):
    with pytest.raises(InputError, match=r"record 1: .* replies to different prompts"):
        load("preference", PAIR, {"chosen": chosen, "rejected": rejected})


def test_replies_may_be_dialogues(load):
    sides = {"chosen": "User: Hi\nAssistant: Ho", "rejected": "User: Hey\nAssistant: Ha"}
    assert len(load("preference", {"prompt": "Write a dialogue.\n"} | sides)) == 2


def test_a_blank_reply_is_not_learnt_in_place_of_what_its_keys_hold(load):
    blank = {"role": "assistant", "content": "", "action": CALL}
    record = {"messages": [QUESTION, blank, QUESTION, ANSWER]}
    assert refused_keys(load, "supervised", CHAT, record) == ["action"]
    ((_, targets, _),) = load("supervised", record, ignore_keys=["action"])
    assert tiny.tokenizer().decode(targets) == "Pear.<|end|>"
    assert load("supervised", {"messages": [QUESTION, ANSWER | {"action": "reply"}]}) == load("supervised", CHAT)


def test_an_ignored_key_that_no_record_has_gets_a_notice(load):
    record = {"messages": json.dumps([QUESTION | {"name": "Ann"}, ANSWER]), "Images": ["a"]}
    with pytest.warns(isograd.Notice, match="names imagez, which no record of data has"):
        load("supervised", record, ignore_keys=["imagez", "images", "messages.name"])


OWN_CODE = """
def named(completions, choices): return [0.0] * len(completions)
def any_key(completions, **keys): return [0.0] * len(completions)
def no_key(completions): return [0.0] * len(completions)
def verl(solution_str, **keys): return 0.0
class Reads:
    def reset(self, choices): pass
    def get_reward(self): return 0.0
class Blind(Reads):
    def reset(self): pass
"""


@pytest.mark.parametrize(
    ("command", "is_refused"),
    [
        ("grpo --reward exact_match", True),
        ("grpo --reward own.py:no_key", True),
        ("grpo --reward own.py:verl", True),
        ("grpo --env own.py:Blind", True),
        ("distill --teacher MODEL", True),
        ("inspect --method distill", True),
        ("grpo --reward exact_match own.py:named", False),
        ("grpo --reward own.py:any_key", False),
        ("grpo --env own.py:Reads", False),
        ("inspect --method grpo", False),
    ],
)
def test_an_input_that_the_prompt_lacks_must_reach_the_users_own_code(cli, command, is_refused):
    cli.write("own.py", OWN_CODE)
    cli.write("d.jsonl", [{"question": "Which?", "choices": ["Saw", "Fig"], "answer": "B"}])
    command = command.replace("MODEL", str(cli.model)) + ("" if "inspect" in command else " --dry-run")
    assert cli.call(f"{command} --data d.jsonl") == 2 * is_refused, cli.stderr
    assert ("--ignore-keys choices" if is_refused else "choices, which is no part of the prompt") in cli.stderr


def test_an_ignored_key_may_be_one_that_is_honoured_or_too_large(load):
    record = {"messages": [QUESTION, ANSWER | {"weight": 0}], "weight": 3, "Image": bytes(2**23)}
    ((ids, targets, _),) = load("supervised", CHAT)
    assert load("supervised", record, ignore_keys=["image", "weight"]) == [(ids, targets, 1)]
    assert load("supervised", record, ignore_keys=["image", "messages.weight"]) == [(ids, targets, 3)]


def test_an_ignored_call_leaves_no_empty_reply_to_learn(load):
    call = {"role": "assistant", "content": None, "tool_calls": [CALL]}
    record = {"messages": [QUESTION, call, {"role": "tool", "content": "ripe"}, ANSWER]}
    ((_, targets, _),) = load("supervised", record, ignore_keys=["tool_calls"])
    assert tiny.tokenizer().decode(targets) == "Pear.<|end|>"


def test_ignoring_a_key_leaves_a_tools_arguments_alone(cli):
    calls = "{% for c in m.tool_calls %}{{ c.function.name }} name={{ c.function.arguments.name }}{% endfor %}"
    cli.write("calls.jinja", tiny.CHATML.replace("{{ m.content }}", "{{ m.content }}" + calls))
    cli.write("d.jsonl", [{"messages": [QUESTION | {"name": "Ann"}, ANSWER | {"tool_calls": [CALL]}]}])
    assert cli.call("inspect --data d.jsonl --chat-template calls.jinja --ignore-keys name") == 0, cli.stderr
    assert "⟦Pear.pick name=pear<|end|>⟧" in cli.stdout


@pytest.mark.parametrize("command", ["sft --output run --steps 1 --batch-size 1", "sft --dry-run", "eval", "inspect"])
def test_every_command_refuses_a_late_record_and_takes_the_flag(cli, as_large_data, command):
    as_large_data()
    cli.write("d.csv", table([COMPLETION | {"train": "true"}] * 8 + [COMPLETION | {"train": "FALSE"}]))
    assert cli.call(f"{command} --data d.csv") == 2
    assert "d.csv, line 10: the key train" in cli.stderr and not Path("run/metrics.jsonl").exists()
    assert cli.call(f"{command} --data d.csv --ignore-keys Train") == 0, cli.stderr


def test_a_reward_gets_the_keys_that_are_not_ignored(model_dir, tmp_path):
    seen = set()

    def reward(completions, **keys):
        seen.update(keys)
        return [0.0] * len(completions)

    options = {"model": model_dir, "data": [PROMPT | {"images": ["a"], "label": "bad"}], "reward": reward}
    with pytest.raises(InputError, match="--ignore-keys images"):
        isograd.eval(**options)
    isograd.eval(**options, ignore_keys=["images"], max_new_tokens=1)
    assert "label" in seen and "images" not in seen


@pytest.mark.slow
@pytest.mark.parametrize(("method", "refusal"), [("sft", "--ignore-keys images"), ("reward", "would see it twice")])
def test_a_run_of_format_1_goes_on_with_the_data_that_it_began_with(cli, method, refusal):
    """Its data has every kind of fault. The figures are those of the release that began it, in a run of four steps."""
    shutil.copytree(STORED / "stored-faulty-data", cli.path, dirs_exist_ok=True)
    cli.model = shutil.copytree(STORED / "stored/base", cli.path / "base")
    for pattern in ("*/config.yaml", "*/.isograd.json", "*/checkpoints/*/state.json"):
        for file in cli.path.glob(pattern):
            file.write_text(file.read_text().replace("HERE", str(cli.path)))
    run = f"{method}-run-1"
    assert refusal in cli.error(f"{method} --config {run}/config.yaml")

    rows = cli.run(f"{method} --resume --steps 4", run)
    expected = json.loads(Path("expected.json").read_text())[run]
    assert [*(row["loss"] for row in rows), rows[-1]["eval_loss"]] == pytest.approx(expected, rel=1e-4)
    assert "a new run would refuse this data" in cli.stderr

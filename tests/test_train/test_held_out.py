"""Validation splits, mixtures, and keeping the best model."""

import json
import re
import shutil
from collections import Counter

import pytest
import tiny
from chats import turns
from job import CHATS, write_all

import isograd
from isograd.config.options.offline import SFTConfig
from isograd.data.held_out import task_hash
from isograd.data.read.in_memory import InMemory
from isograd.data.sets import ExampleSet
from isograd.data.tokenize.encoder import Encoder
from isograd.loading.pretrained import Pretrained
from isograd.train.schedule import Schedule


def seen_prompts(model_dir, tmp_path, **options):
    def constant(prompts, completions):
        return [0.0] * len(prompts)

    run = isograd.grpo(model=model_dir, reward=constant, group_size=2, max_new_tokens=1, output=tmp_path, **options)
    rows = [json.loads(line) for line in (run.folder / "samples.jsonl").read_text().splitlines()]
    train = [row["prompt"] for row in rows if row["split"] == "train"][::2]
    return train, [row["prompt"] for row in rows if row["split"] == "eval"]


def prompts(letter, count):
    return [{"prompt": f"{letter}{number}"} for number in range(count)]


@pytest.mark.parametrize(("amount", "count"), [(0.25, 5), (3, 3), (0.001, 1)])
def test_a_split_is_never_trained_on(model_dir, tmp_path, amount, count):
    train, held_out = seen_prompts(model_dir, tmp_path, data=prompts("a", 20), eval_split=amount, batch_size=8)
    assert len(held_out) == count and sorted(train + held_out) == sorted(x["prompt"] for x in prompts("a", 20))


def held_out_texts(model_dir, use, *entries, **options):
    """The decoded records, or chosen sides, that a run would train on and hold out."""
    in_memory = {str(number): InMemory("data", entry) for number, entry in enumerate(entries)}
    config = SFTConfig(model="m", data=list(in_memory), **options)
    data = ExampleSet(config, Encoder(Pretrained(str(model_dir))), use, in_memory=in_memory)
    held_out = data.hold_out(config.eval_split, config.seed)
    return [sorted(tiny.tokenizer().decode(sides[0].input_ids) for sides in part) for part in (data, held_out)]


def token_ids(prompt, reply):
    prompt, reply = map(tiny.tokenizer().encode, (prompt, reply))
    return {"input_ids": prompt + reply, "labels": [-100] * len(prompt) + reply}


RECORDS = {
    "chats": ("supervised", lambda prompt, reply: {"messages": turns(prompt, reply, f"And {reply}?", "No.")}),
    "after a greeting": ("supervised", lambda prompt, reply: {"messages": turns("", "Hi", prompt, reply)[1:]}),
    "after two greetings": ("supervised", lambda prompt, reply: {"messages": turns("Hi there!", "Hi", prompt, reply)}),
    "completions": ("supervised", lambda prompt, reply: {"prompt": prompt, "completion": reply}),
    "texts": ("supervised", lambda prompt, reply: {"text": prompt, "id": reply}),
    "token ids": ("supervised", token_ids),
    "pairs": ("preference", lambda prompt, reply: {"chosen": turns(prompt, reply), "rejected": turns(prompt, "No.")}),
    "labels": ("labelled", lambda prompt, reply: {"question": prompt, "answer": reply, "label": reply == "a"}),
}


@pytest.mark.parametrize(("use", "record"), RECORDS.values(), ids=RECORDS)
def test_all_records_of_a_prompt_are_on_one_side_whatever_the_seed_and_the_order(model_dir, use, record):
    entries = [[record(f"Q{number}:", reply) for number in range(10)] for reply in "abc"]
    train, held_out = held_out_texts(model_dir, use, *entries, eval_split=0.2)
    trained_prompts, held_out_prompts = ({re.search(r"Q\d", text)[0] for text in part} for part in (train, held_out))
    assert (len(train), len(held_out), len(trained_prompts), len(held_out_prompts)) == (24, 6, 8, 2)
    backwards = [entry[::-1] for entry in entries[::-1]]
    assert held_out_texts(model_dir, use, *backwards, eval_split=0.2, seed=5) == [train, held_out]


def test_a_prompt_is_the_same_in_any_format(model_dir):
    same = [{"messages": turns("Name a fruit.", "Fig.")}, {"prompt": " Name a  fruit.\n", "completion": "Pear."}]
    same.append({"instruction": "Name a", "input": "fruit.", "output": "Plum."})
    with pytest.raises(isograd.InputError, match="have the same prompt"):
        held_out_texts(model_dir, "supervised", same, eval_split=1)


def test_prompts_that_open_with_the_same_worked_example_are_not_one_prompt(model_dir, tmp_path):
    data = [{"prompt": turns("1+1?", "2", f"{number}+2?")} for number in range(4)] * 2
    train, held_out = seen_prompts(model_dir, tmp_path, data=data, eval_split=2)
    assert len(train) == 6 and held_out[0] == held_out[1] and held_out[0] not in train


def test_a_prompt_with_more_records_than_are_wanted_is_held_out_whole(model_dir, tmp_path):
    train, held_out = seen_prompts(model_dir, tmp_path, data=prompts("a", 3) * 2, eval_split=1)
    assert len(held_out) == 2 and len(train) == 4 and not set(train) & set(held_out)


def test_held_out_records_whose_prompt_is_trained_on_are_left_out(model_dir, tmp_path):
    data, eval_data = prompts("a", 3), [*prompts("a", 2), *prompts("b", 2)]
    with pytest.warns(isograd.Notice, match="2 of 4 records have a prompt that is also in --data"):
        train, held_out = seen_prompts(model_dir, tmp_path, data=data, eval_data=eval_data)
    assert (sorted(train), held_out) == (["a0", "a1", "a2"], ["b0", "b1"])


def test_eval_data_inside_the_training_data_is_refused_unless_both_are_the_same(cli):
    cli.write("a.jsonl", CHATS[:2])
    cli.write("b.jsonl", CHATS[2:])
    assert "every prompt of --eval-data b.jsonl" in cli.error("sft --data *.jsonl --eval-data b.jsonl")
    assert cli.call("sft --dry-run --data *.jsonl --eval-data ./b.jsonl a.jsonl") == 0
    assert "measures what is trained on" in cli.stderr


def test_eval_data_that_only_opens_like_the_training_data_gets_a_hint(cli):
    for name in "ab":
        cli.write(f"{name}.jsonl", [{"messages": turns("1+1?", "2", f"{name}?", "No.")}])
    assert "the weight 0" in cli.error("sft --data a.jsonl --eval-data b.jsonl")


TASK = {"prompt": turns("Guess it."), "extra_info": {"split": "train", "index": 0, "seed": 1}}


@pytest.mark.parametrize(
    ("one", "other", "are_same"),
    [
        (TASK, TASK | {"extra_info": {"seed": 1, "index": 7, "split": "test"}}, True),
        (TASK | {"task_id": 1}, TASK | {"Task ID": 2, "trace_id": "x", "note": None}, True),
        (TASK, TASK | {"prompt": turns("Guess\nit. ")}, True),
        (TASK, TASK | {"extra_info": {"seed": 2}}, False),
        (TASK | {"target": 1}, TASK | {"target": 2}, False),
        (TASK | {"level_id": 1}, TASK | {"level_id": 2}, False),
        (TASK | {"grid": [1, 2]}, TASK | {"grid": [2, 1]}, False),
        ({"task_id": 1}, {"task_id": 2}, False),
    ],
)
def test_any_key_but_bookkeeping_tells_tasks_apart(one, other, are_same):
    assert (task_hash(one) == task_hash(other)) == are_same


def test_an_environments_task_is_not_split_by_its_id(cli):
    cli.write("env.py", "class Env:\n    def reset(self, **record): pass\n    def get_reward(self): return 0.0")
    line = "grpo --env env.py:Env --eval-split 1 --data"
    for key in ("task_id", "seed"):
        cli.write(f"{key}.jsonl", [TASK | {key: number} for number in range(4)])
    assert "copy it to a key such as seed" in cli.error(f"{line} task_id.jsonl")
    assert cli.call(f"{line} seed.jsonl --dry-run") == 0, cli.stderr


def test_a_split_of_data_that_is_tokenised_late(model_dir, tmp_path, as_large_data):
    options = {"data": prompts("a", 40), "eval_split": 4, "batch_size": 3, "steps": 2}
    early = seen_prompts(model_dir, tmp_path / "early", **options)
    as_large_data(5)
    assert seen_prompts(model_dir, tmp_path / "late", **options) == early


def test_every_batch_of_a_mixture_has_its_shares(model_dir, tmp_path):
    data = [prompts("a", 3), prompts("b", 22)]
    train, held_out = seen_prompts(model_dir, tmp_path, data=data, data_weights=[3, 1], batch_size=4, eval_split=1)
    assert [Counter(x[0] for x in train[at : at + 4]) for at in range(0, 24, 4)] == [{"a": 3, "b": 1}] * 6
    assert len(train) == 24 and not set(train) & set(held_out)


def test_a_mixture_uses_all_of_a_source_before_it_repeats_any():
    config = SFTConfig(model="m", data=["a", "b"], data_weights=[9, 1], batch_size=5, epochs=12).resolved()
    drawn = [index for batch in Schedule(config, [7, 33]).batches() for index in batch.indices]
    for first, size in ((0, 7), (7, 33)):
        own = [index for index in drawn if first <= index < first + size]
        passes = [own[at : at + size] for at in range(0, len(own) - size + 1, size)]
        assert passes and all(sorted(one) == list(range(first, first + size)) for one in passes)
    assert Counter(index < 7 for index in drawn) == {True: 432, False: 48}


@pytest.mark.parametrize("lora", ["", "--lora-rank 2"])
def test_the_best_model_is_kept_and_stands_for_its_run(cli, lora):
    write_all(cli)
    cli.write("other.jsonl", [{"messages": turns("Say ?", "abXYZ")}])
    line = f"sft --data chats.jsonl --eval-data other.jsonl --lr 0.03 {lora} --keep-best eval_loss --eval-every 1"
    cli.run(f"{line} --steps 10 --save-every 5")
    losses = [row["eval_loss"] for row in cli.run(f"{line} --steps 14 --resume")]
    record = json.loads((cli.path / "run/best/best.json").read_text())
    assert (record["step"], record["value"]) == (losses.index(min(losses)) + 1, min(losses))
    assert lora or record["step"] <= 10  # so the resumed run had to know of it
    assert isograd.eval(model="run", data="other.jsonl")["loss"] == pytest.approx(min(losses))
    assert isograd.eval(model="run/model", data="other.jsonl")["loss"] == pytest.approx(losses[-1])

    cli.run("sft --data chats.jsonl --steps 1 --overwrite")
    assert not (cli.path / "run/best").exists()


def test_a_direction_can_be_given(cli):
    write_all(cli)
    cli.run("sft --data chats.jsonl --eval-split 2 --lr 0.01 --steps 3 --keep-best max:loss")
    assert json.loads((cli.path / "run/best/best.json").read_text())["step"] == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--keep-best eval_loss", "applies only with eval_data or eval_split"),
        ("--eval-split 1 --keep-best eval_tokens", "write max:eval_tokens or min:eval_tokens"),
        ("--eval-split 1 --keep-best eval_reward", "an evaluation gives only eval_loss"),
        ("--eval-split 6", "would hold out all 6 records"),
        ("--eval-split 2.5", "a whole number"),
        ("--eval-split 1 --eval-data chats.jsonl", "not both"),
        ("--data-weights 1 2", "one weight for each of the 1 entries"),
    ],
)
def test_bad_input(cli, flags, message):
    write_all(cli)
    assert message in cli.error(f"sft --data chats.jsonl {flags}")


def test_a_run_resumes_only_under_its_own_split(cli):
    write_all(cli)
    cli.run("sft --data chats.jsonl --eval-split 2 --steps 1 --save-every 1")
    assert "--eval-split was 2.0" in cli.error("sft --output run --resume --steps 2 --eval-split 3")


def test_a_reward_is_better_when_higher_whatever_its_name():
    assert SFTConfig(model="m", data="d", eval_split=1, keep_best="eval_reward/no_loss").best_metric[1] == 1


def test_a_best_model_is_not_overrated_or_lost(cli):
    write_all(cli)
    cli.run("sft --data chats.jsonl --eval-split 1 --keep-best eval_loss --lr 5 --steps 1")
    assert "best/ is worse than the model that the run began with" in cli.stderr
    assert "comes too late" in cli.error("sft --resume --output run --save-dtype bfloat16")
    assert "no models to choose from" in cli.error("sft --resume --output run --keep-best min:nll")
    shutil.rmtree(cli.path / "run/model")  # as if it had been killed
    assert "would remove best/" in cli.error("sft --resume --output run")
    assert (cli.path / "run/best/best.json").exists()


def test_a_resumed_run_says_what_becomes_of_best(cli):
    write_all(cli)
    cli.run("sft --data chats.jsonl --eval-split 1 --keep-best eval_loss --steps 1 --save-every 1")
    cli.run("sft --resume --steps 2 --keep-best eval_reward")
    assert "chosen by another metric" in cli.stderr and "an evaluation gives only eval_loss" in cli.stderr

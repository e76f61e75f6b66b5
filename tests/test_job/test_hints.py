"""A hint names the right option or none, and one error lists all mistakes."""

import dataclasses
import re

import pytest

import isograd
from isograd.config.commands import COMMANDS
from isograd.config.fields import fields_of, flag, offered_fields
from isograd.config.hints import unknown_option
from isograd.config.other_trainers import ADVICE, LOOKALIKES, RENAMED

OURS = {name for kind, _ in COMMANDS.values() for name in fields_of(kind)}


def hint_for(command, typed):
    """The message after its first sentence, or None if that only points to the help."""
    refusal, _, hint = unknown_option(typed, COMMANDS[command][0], command, flag).partition(". ")
    assert refusal == f"isograd {command} has no option {typed}"
    return None if hint == f"See isograd {command} --help." else hint


def test_every_hint_leads_to_an_option_that_exists():
    assert {*RENAMED.values(), *re.findall(r"{(\w+)}", " ".join(ADVICE.values()))} <= OURS


@pytest.mark.parametrize(
    ("line", "hint"),
    [
        ("sft --min-lr-ratio", "Multiply it by --lr, and give the result to --min-lr"),
        ("grpo --max_response_length", "Here it is --max-new-tokens"),
        ("kto --max_response_length", None),
        (
            "grpo --dataset_prompt_column",
            "Use --columns question=COLUMN, which applies the chat template. For raw text or a chat, use prompt=COLUMN",
        ),
        (
            "grpo --epsilon",
            "Give it to both --clip-low and --clip-high. Clipping needs --steps-per-rollout or --rollout-epochs "
            "above 1",
        ),
        ("dpo --dpo_beta", "Here it is --beta"),
        ("grpo --dpo_beta", None),  # not --dro-beta
        ("distill --beta", None),  # in TRL's distillation it is not the weight of a KL term
        ("dpo --beta1", None),
        ("grpo --min_p", None),
        ("grpo --top_a", None),
        ("sft --lam", None),
        ("sft --max-lr", None),
        ("sft --shards", None),
        ("sft --label_smoothing_factor", None),
        ("dpo --label_smoothing_factor", None),
        ("sft --batch_size", "Did you mean --batch-size?"),
        ("sft -model", "Did you mean --model?"),
        ("sft --confg", "Did you mean --config?"),
        ("grpo --step", "Did you mean --steps?"),
        ("sft --no_shufle", "Did you mean --no-shuffle?"),
        ("sft --no_gradient_checkpointing", "Here it is --no-activation-checkpointing"),
        ("sft --no-lr", None),
        ("eval --gradient_checkpointing", None),  # it would be rejected
        ("export --load_in_4bit", None),  # an export is never quantised
        ("export --fp16", None),
        ("audit --model_name_or_path", None),  # its --model is a function
        ("serve --assistant_only_loss", None),
    ],
)
def test_the_hint(line, hint):
    assert hint_for(*line.split()) == hint


@pytest.mark.parametrize("command", COMMANDS)
def test_a_typo_leads_to_its_own_option_or_to_none(command):
    real_names = OURS | LOOKALIKES | RENAMED.keys() | ADVICE.keys()
    options = offered_fields(COMMANDS[command][0])
    for name in options:
        right = f"Did you mean {flag(name)}?"
        assert hint_for(command, f"--{name[0]}{name}") == right
        middle = len(name) // 2
        start, letter, end = name[:middle], name[middle], name[middle + 1 :]
        typos = {start + end, start + "q" + end, start[:-1] + letter + start[-1] + end} - real_names
        hints = {hint_for(command, f"--{typo}") for typo in typos}
        assert hints <= {right, None}
        assert right in hints or len(name.replace("_", "")) < 5


@pytest.mark.slow
def test_no_option_of_the_installed_trainers_is_taken_for_a_typo():
    import peft
    import transformers
    import trl

    configs = [trl.SFTConfig, trl.DPOConfig, trl.GRPOConfig, trl.KTOConfig, trl.RewardConfig, trl.ModelConfig]
    configs += [trl.ScriptArguments, transformers.TrainingArguments, peft.LoraConfig]
    theirs = {field.name for config in configs for field in dataclasses.fields(config)}
    assert len(theirs) > 200
    for command, (kind, _) in COMMANDS.items():
        for name in (theirs | OURS - {"step"}) - fields_of(kind).keys():
            hint = hint_for(command, f"--{name}")
            assert hint is None or (name in RENAMED | ADVICE and "Did you mean" not in hint), (command, name)


@pytest.mark.parametrize(
    ("line", "hint"),
    [
        ("sft --learning_rate 1e-4", "no option --learning_rate. Here it is --lr"),
        ("sft --per-device-train-batch-size=4", "--batch-size is the whole step's"),
        ("sft --packing", "None is needed"),
        ("sft --no_packing", "None is needed"),
        ("sft --load_in_4bit", "Use --quantize nf4"),
        ("grpo --reward math --beta 0.04", "the KL term is --kl-coef"),
        ("eval --num_generations 8", "Use --samples"),
        ("sft --micro_batch_size 2", "--batch-size is the whole step's"),
        ("sft --val_set_size 0.1", "Here it is --eval-split"),
        ("sft --num_generations 8", "no option --num_generations. "),
    ],
)
def test_a_peers_flag(cli, line, hint):
    assert cli.call(f"{line} --data chats") == 2
    error = cli.stderr
    assert hint in error and "--group-size" not in error and error.count("\n") == 1


def test_a_peers_keyword():
    with pytest.raises(isograd.InputError, match=r"no option num_train_epochs\. Here it is epochs"):
        isograd.sft(model="m", data="d", num_train_epochs=3)


def test_all_mistakes_are_reported_at_once(cli):
    cli.write("run.yaml", "data: gone.jsonl\nlearning_rate: 1\nbatch_size: many\nlora_alpha: 8\nmomentum: 0.5\n")
    error = cli.error("grpo --config run.yaml --bf16 true --seed -1 --reward gone.py:f --steps 1 --epochs 1")
    expected = ["--bf16", "line 2: isograd grpo has no option learning_rate", "line 3: batch_size", "--seed:"]
    expected += ["lora_alpha applies", "steps or epochs", "momentum applies", "read gone.jsonl", "read gone.py"]
    assert error.startswith("isograd: error: 9 things to fix:")
    assert all(text in error for text in expected)


def test_the_method_of_a_file_may_be_in_capitals(cli):
    cli.write("run.yaml", "method: SFT\ndata: gone.jsonl\n")
    assert cli.error("sft --config run.yaml").startswith("isograd: error: cannot read gone.jsonl")


def test_one_mistake_brings_no_others(cli):
    assert cli.error("sft --data chats --lora-rank two --lora-alpha 8").count("\n") == 1


def test_a_name_that_cannot_be_looked_up(cli):
    assert "cannot read" in cli.error(f"sft --data chats --model {'x' * 300}")
    assert "cannot read" in cli.error(f"sft --data {'x' * 300}.jsonl")


def test_missing_files_are_reported_together(cli):
    assert "2 things to fix" in cli.error("sft --data a.jsonl --eval-data b.csv")

"""Options and records with which RL would go wrong are refused, except in a resumed run that an old release began."""

import re
from pathlib import Path

import calculator
import pytest
import tiny

import isograd
from isograd.config.options.method import MethodConfig
from isograd.runs.migrate import FORMAT_1_RULES

GRPO = "grpo --data d.jsonl --steps 1 --batch-size 1 --group-size 2 --max-new-tokens 4"
CODE = '''
from isograd import Aggregation, Term

def spread(completion_ids):
    return [sum(ids) % 5 for ids in completion_ids]

def loss(tokens):
    return {"own": Term(-tokens["advantages"] * tokens["logprobs"], tokens, Aggregation())}

def double(number: int) -> int:
    """Double a number.

    Args:
        number: Any.
    """

class Room:
    def reset(self, **record): ...
    def get_reward(self): return 1
'''
SPREAD = "--reward c.py:spread"
REFUSED = [
    (f"{SPREAD} --kl-coef 1 --kl-estimator k1", "kl_coef has no effect"),
    (f"{SPREAD} --clip-high 0.28", "clip_high would have no effect"),
    (f"{SPREAD} --objective sapo --tau-neg 2 --steps-per-rollout 2 --on-policy", "tau_neg would have no effect"),
    (f"{SPREAD} --loss c.py:loss --lag 1", "does not read sampler_logprobs.*--on-policy"),
    ("--env c.py:Room --reward-timeout 5", "reward_timeout applies only with reward"),
    ("--reward exact_match", "one answer with several parts"),
    ("--reward judge/model --max-new-tokens 30", r"d.jsonl\D+1: the reward model judge reads 32 .*--max-new-tokens to"),
    ("--reward judge/model --env c.py:Room", "reads 32 tokens, and an episode may have 512. Add --max-length 32"),
]


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reward")
    short = tiny.save(folder / "short", max_position_embeddings=32)
    pairs = [{"prompt": "Go:", "chosen": " a", "rejected": " b"}]
    isograd.reward(model=short, data=pairs, output=folder / "judge", steps=2, batch_size=1, lr=1e-2)
    return folder / "judge"


@pytest.fixture
def cli(cli, judge):
    cli.write("c.py", CODE)
    cli.write("d.jsonl", [{"prompt": "Go on:", "answer": [3, 4]}])
    Path("judge").symlink_to(judge)
    return cli


@pytest.mark.parametrize(("options", "message"), REFUSED)
def test_a_new_run_is_refused_and_one_of_format_1_goes_on(cli, monkeypatch, options, message):
    assert re.search(message, cli.error(f"{GRPO} {options}"))
    monkeypatch.setattr(MethodConfig, "rules", FORMAT_1_RULES)
    assert len(cli.run(f"{GRPO} {options}")) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        "--kl-coef 1 --kl-estimator k1 --kl-grad k2",
        "--clip-high 0.28 --rollout-epochs 2",
        "--clip-high 0.2",
        "--loss c.py:loss --lag 1 --on-policy",
    ],
)
def test_what_the_messages_advise_is_accepted(cli, options):
    assert len(cli.run(f"{GRPO} {SPREAD} {options}")) == 1


def test_distillation_by_plain_k1_is_refused(cli):
    line = f"distill --data d.jsonl --teacher {cli.model} --objective distill_sampled --kl-estimator k1"
    assert "nothing is distilled" in cli.error(line)


def test_an_episode_that_outgrows_the_reward_models_limit_is_not_scored_in_part(cli):
    # Each of these tokens of the policy's is two of the reward model's.
    tiny.tokenizer(merges=[("a", letter) for letter in "bcdefghijk"]).save_pretrained(tiny.save(cli.path / "policy"))
    (row,) = cli.run(f"{GRPO} --model policy --reward judge/model --max-new-tokens 24 --group-size 16")
    episodes = cli.rows("run/samples.jsonl")
    fits = [len(tiny.tokenizer().encode(e["prompt"] + e["completion"])) < 32 for e in episodes]
    assert [episode["reward"] is not None for episode in episodes] == fits
    assert 0 < row["failed_frac"] == 1 - sum(fits) / 16 < 1


def test_a_reward_model_whose_template_leaves_out_tool_calls_is_refused(cli):
    calculator.tokenizer().save_pretrained(tiny.save(cli.path / "policy"))
    error = cli.error(f"{GRPO} --model policy --reward judge/model --tools c.py:double --max-length 32")
    assert "for the reward model judge, the chat template leaves out tool calls" in error


def test_a_record_with_tools_of_its_own_is_refused(cli):
    tool = {"type": "function", "function": {"name": "search", "description": "Search.", "parameters": {}}}
    cli.write("d.jsonl", [{"prompt": [{"role": "user", "content": "Go"}], "tools": [tool]}])
    error = cli.error(f"{GRPO} --env c.py:Room --chat-template {cli.write('t.jinja', '{{ tools }}{{ messages }}')}")
    assert "the record lists the tools search" in error and "--ignore-keys tools" in error

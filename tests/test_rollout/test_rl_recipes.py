"""DAPO's dynamic sampling and its penalty on length, and the curves of RL."""

from statistics import fmean

import pytest
import tiny
import torch
from forking import on_ranks
from job import SAMPLING, grad_norm, reply_logprob, stock, write_all

# Only a third of the prompts have rewards that differ.
SOMETIMES = (
    "def f(prompts, completion_ids, **_):\n"
    "    return [ids[0] * (int(prompt) % 3 == 0) for prompt, ids in zip(prompts, completion_ids)]\n"
)
DYNAMIC = "grpo --data numbers.jsonl --reward sometimes.py:f --group-size 3 --max-new-tokens 3 --dynamic-sampling"


@pytest.fixture
def job(cli):
    write_all(cli)
    cli.write("sometimes.py", SOMETIMES)
    cli.write("numbers.jsonl", [{"prompt": str(number)} for number in range(30)])
    return cli


def stock_grad_norm(model, samples, rewards):
    """GRPO's token mean over these samples, in groups of three."""
    rewards = torch.tensor(rewards, dtype=torch.float64).view(-1, 3)
    advantages = ((rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-6)).flatten()
    calls = [sample["calls"][0] for sample in samples]
    total = sum(
        a * reply_logprob(model, x["prompt_ids"], x["completion_ids"]) for a, x in zip(advantages, calls, strict=True)
    )
    (total / sum(len(call["completion_ids"]) for call in calls)).backward()
    return grad_norm(model)


def test_a_step_is_filled_with_groups_that_have_a_signal(job):
    (row,) = job.run(f"{DYNAMIC} --batch-size 4 --steps 1 --no-shuffle --dynamic-sampling-tries 6")
    samples = job.rows("run/samples.jsonl")
    assert len(samples) == 12 and len({sample["prompt"] for sample in samples}) == row["groups_trained"] == 4
    assert all(int(sample["prompt"]) % 3 == 0 for sample in samples)
    assert row["groups_sampled"] > 4 and row["no_signal_frac"] > 0
    expected = stock_grad_norm(stock(job.model), samples, [sample["reward"] for sample in samples])
    assert row["grad_norm"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_dynamic_sampling_ignores_ranks_and_resuming_also_under_a_lag(job):
    line = f"{DYNAMIC} --batch-size 2 --lag 1 --optimizer sgd --lr 0.05 --save-every 1"
    whole = job.run(f"{line} --steps 3", "whole")
    job.run(f"{line} --steps 2", "resumed")
    job.run(f"{line} --steps 3 --resume", "resumed")
    assert on_ranks(2, lambda _: job.call(f"{line} --steps 3 --output ranks")) == [0, 0]
    for other in ("resumed", "ranks"):
        assert job.rows(f"{other}/metrics.jsonl")[2]["grad_norm"] == pytest.approx(whole[2]["grad_norm"], rel=1e-4)
    assert {(sample["step"], sample["version"]) for sample in job.rows("whole/samples.jsonl")} == {
        (1, 0),
        (2, 0),
        (3, 1),
    }


def test_dynamic_sampling_gives_up(job):
    job.write("numbers.jsonl", [{"prompt": "1"}, {"prompt": "2"}])
    (row,) = job.run(f"{DYNAMIC} --steps 1")
    assert (row["groups_sampled"], row["no_signal_frac"], row["grad_norm"]) == (10, 1, 0)


def test_the_overlong_penalty_is_dapos(job):
    stops = " ".join(map(str, range(3, 20)))
    line = f"grpo {SAMPLING} --max-new-tokens 8 --batch-size 4 --steps 1 --stop-tokens {stops}"
    (row,) = job.run(f"{line} --overlong-buffer 5 --overlong-penalty 9")
    samples = job.rows("run/samples.jsonl")
    lengths = [len(sample["completion_ids"]) for sample in samples]
    assert min(lengths) <= 3 and any(3 < length < 8 for length in lengths)
    rewards = [x["reward"] + 9 * min((3 - length) / 5, 0) for x, length in zip(samples, lengths, strict=True)]
    assert row["grad_norm"] == pytest.approx(stock_grad_norm(stock(job.model), samples, rewards), rel=1e-4)


def test_reward_length_entropy_and_kl_are_among_the_curves(job):
    reference = tiny.save(job.path / "reference", seed=3)
    (row,) = job.run(f"grpo {SAMPLING} --steps 1 --track-kl --reference {reference}")
    calls = [sample["calls"][0] for sample in job.rows("run/samples.jsonl")]
    own, other = (
        fmean(reply_logprob(model, call["prompt_ids"], call["completion_ids"]).item() for call in calls)
        / row["reply_length"]
        for model in (stock(job.model), stock(reference))
    )
    assert (row["sampled_entropy"], row["reference_kl"]) == pytest.approx((-own, own - other), rel=1e-4)
    assert {"reward", "reply_length"} <= row.keys()
    assert "kl_loss" not in row  # no term was added

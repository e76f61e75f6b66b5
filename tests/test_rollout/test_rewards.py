"""The boundary with the user's reward functions."""

import asyncio
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import formulas
import pytest
import tiny
import torch
from forking import on_ranks
from pytest import approx
from runs import untimed, write_files
from transformers import AutoModelForCausalLM

from isograd import Example

GRPO = "grpo --data prompts.jsonl --max-new-tokens 5 --batch-size 2 --group-size 4 --no-shuffle --steps 1"
EXACT = "--optimizer sgd --lr 1 --max-grad-norm 0 --dtype float64"


@pytest.fixture
def cli(cli):
    return write_files(cli)


def reward(cli, body, signature="completions, trainer_state, log_extra"):
    source = f"import asyncio, multiprocessing, numpy, re, signal, time, torch\ndef f({signature}):\n    {body}\n"
    return f"--reward {cli.write('r.py', source)}:f"


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ("{index: 7.5 for index in range(8)}", "a list with one reward for each of the 8 completions, not a dict"),
        ("set(range(8))", "not a set"),
        ("b'01234567'", "not a bytes"),
        ("(x for x in range(8))", "not a generator"),
        ("None", "not a NoneType"),
        ("torch.tensor(1.0)", "not a Tensor"),
        ("[1.0] * 9", "of the 8 completions, not 9"),
        ("[[1.0]] * 8", "returned [1.0] where a finite number belongs"),
        ("numpy.ones((8, 2))", "where a finite number belongs"),
        ("numpy.array(['1'] * 8)", "returned '1'"),
        ("[1j] * 8", "returned 1j"),
        ("log_extra('x', [1])", "log_extra needs one value for each of the 8"),
    ],
)
def test_a_result_that_is_no_list_of_rewards_is_refused(cli, result, message):
    assert message in cli.error(f"{GRPO} {reward(cli, f'return {result}')}")


@pytest.mark.parametrize(
    "result",
    ["range(8)", "numpy.arange(8)", "torch.arange(8.0)[:, None]", "list(torch.arange(8))", "(0, True, *range(2, 8))"],
)
def test_any_list_of_numbers_will_do(cli, result):
    cli.run(f"{GRPO} {reward(cli, f'return {result}')}")
    assert [row["reward"] for row in cli.rows("run/samples.jsonl")] == list(range(8))


def test_none_takes_a_reply_out_of_the_baseline_and_the_loss(cli):
    scores = [1.0, None, 5.0, 0.0, None, None, 2.0, 3.0]
    (row,) = cli.run(f"{GRPO} {reward(cli, f'return {scores}')} {EXACT}")
    assert "note: r.py:f gave no reward to some episodes" in cli.stderr
    samples = cli.rows("run/samples.jsonl")
    assert [sample["reward"] for sample in samples] == scores
    assert (row["reward"], row["unrewarded_frac"]) == approx((11 / 5, 3 / 8))

    stock, trained = (AutoModelForCausalLM.from_pretrained(x, dtype=torch.float64) for x in (cli.model, "run/model"))
    examples, values = [], []
    for kept in ([0, 2, 3], [6, 7]):
        rewards = torch.tensor([scores[index] for index in kept], dtype=torch.float64)
        for index, advantage in zip(kept, (rewards - rewards.mean()) / (rewards.std() + 1e-6), strict=True):
            prompt = tiny.tokenizer().encode(samples[index]["prompt"])
            examples.append(Example.from_completion(prompt, samples[index]["completion_ids"]))
            values.append(-advantage * formulas.logprobs(stock, examples[-1]))
    gradient = formulas.gradient(formulas.aggregate(values, examples), stock)
    assert formulas.distance(formulas.flat_weights(stock) - formulas.flat_weights(trained), gradient) < 1e-10


@pytest.mark.parametrize("method", ["grpo", "grpo --advantage return --whiten", "ppo"])
def test_a_step_or_an_evaluation_with_no_reward_at_all(cli, method):
    body = "return [None if trainer_state.global_step else index for index in range(len(completions))]"
    first, second = cli.run(f"{GRPO.replace('grpo', method)} {reward(cli, body)} --steps 2 --eval-data prompts.jsonl")
    assert first["grad_norm"] > 0 and first["initial_eval_reward"] == 1
    assert (second["grad_norm"], second["tokens"], second["unrewarded_frac"]) == (0, 0, 1)
    assert not {"reward", "eval_reward", "eval_loss"} & second.keys()


ASYNC = """
import asyncio

slots = asyncio.Semaphore(2)
everyone = asyncio.Barrier({calls})  # opens only if all calls of a batch run at once

async def judge(text):
    async with slots:
        await asyncio.sleep(0.001)
    return len(set(text))

async def trl(completions):
    await asyncio.wait_for(everyone.wait(), 60)
    return await asyncio.gather(*map(judge, completions))

async def verl(solution_str):
    await asyncio.wait_for(everyone.wait(), 60)
    return {{"score": await judge(solution_str)}}
"""


async def in_a_loop(work):
    return work()


PLACES = {
    "main thread": lambda work: work(),
    "running loop": lambda work: asyncio.run(in_a_loop(work)),
    "other thread": lambda work: ThreadPoolExecutor(1).submit(work).result(),
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    ("names", "calls"),
    [
        pytest.param(["trl"], 1, marks=pytest.mark.slow),
        pytest.param(["verl"], 8, marks=pytest.mark.slow),
        (["trl", "verl"], 9),
    ],
)
def test_async_rewards_run_together_on_one_loop(cli, place, names, calls):
    cli.write("a.py", ASYNC.format(calls=calls))
    line = f"{GRPO} --batch-size 1 --group-size 8 --steps 2 --reward " + " ".join(f"a.py:{name}" for name in names)
    first, second = PLACES[place](lambda: [cli.run(line, output) for output in ("run", "again")])
    assert untimed(first) == untimed(second)
    assert all(row["reward"] == len(names) * len(set(row["completion"])) for row in cli.rows("run/samples.jsonl"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("place", "hang"),
    [
        ("main thread", "time.sleep(600)"),
        ("main thread", "re.match('(a+)+b', 'a' * 99)"),
        ("main thread", "return asyncio.sleep(600)"),
        ("running loop", "time.sleep(600)"),
        ("running loop", "return asyncio.sleep(600)"),
        ("other thread", "time.sleep(600)"),
        ("other thread", "return asyncio.sleep(600)"),
    ],
)
def test_a_reward_that_hangs_is_named_and_the_work_kept(cli, place, hang):
    option = reward(cli, f"if trainer_state.global_step == 1:\n        {hang}\n    return range(len(completions))")
    cli.write("a.py", "async def quick(completions): return [0] * len(completions)")
    error = PLACES[place](lambda: cli.error(f"{GRPO} {option} a.py:quick --steps 2 --reward-timeout 1"))
    assert "error: r.py:f did not score a batch within 1 s" in error
    assert os.listdir("failed/checkpoints") == ["step-1"]


def test_an_async_reward_that_exits_is_named(cli):
    cli.write("a.py", "import asyncio\nasync def f(solution_str):\n    await asyncio.sleep(0)\n    raise SystemExit")
    assert "a.py:f raised SystemExit at a.py, line 4" in cli.error(f"{GRPO} --reward a.py:f")


def test_a_reward_can_set_an_alarm_of_its_own(cli):
    body = "signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM)); signal.alarm(0); return range(8)"
    cli.run(f"{GRPO} {reward(cli, body)} --reward-timeout 60")


def test_a_child_that_a_reward_forks_can_be_terminated(cli):
    body = (
        "child = multiprocessing.get_context('fork').Process(target=time.sleep, args=(20,))\n"
        "    child.start(); child.terminate(); child.join()\n"
        "    return [child.exitcode] * 8"
    )
    (rows,) = on_ranks(1, lambda _: cli.run(f"{GRPO} {reward(cli, body)}"))
    assert rows[0]["reward"] == -15


def test_the_logs_are_valid_json(cli):
    notes = "[{'deep': [float('nan'), numpy.float32('inf'), torch.tensor([1.0, -1e99])], (1, 2): {3}}] * 8"
    cli.run(f"{GRPO} {reward(cli, f'log_extra(1, {notes}); return range(8)')}")
    for line in Path("run/samples.jsonl").read_text().splitlines():
        row = json.loads(line, parse_constant=pytest.fail)
        assert row["notes"] == {"1": {"deep": [None, None, [1, None]], "(1, 2)": "{3}"}}


@pytest.mark.parametrize(
    "method",
    [
        "grpo --advantage return --whiten --group-size 1",
        "grpo --scale batch_std --group-size 2 --aggregation seq_mean_token_mean",
        "grpo --advantage return --group-size 2 --aggregation group_mean_token_mean",
        "ppo --group-size 2",
    ],
)
def test_weight_two_equals_the_record_given_twice(cli, method):
    one, other = {"prompt": "Go:", "score": 1.0}, {"prompt": "Go on, say more:", "score": 0.25}
    body = "return [value + value * (index % 2) * (len(score) > 3) for index, value in enumerate(score)]"
    line = (
        f"{method} {reward(cli, body, 'completions, score')} --top-k 1 --no-replay-support --max-new-tokens 7 {EXACT}"
    )
    (weighted,) = untimed(cli.run(f"{line} --data {cli.write('w.jsonl', [one | {'weight': 2}, other])}", "weighted"))
    (twice,) = untimed(cli.run(f"{line} --data {cli.write('t.jsonl', [one, one, other])}", "twice"))
    assert weighted["reward"] == approx(0.75 if "size 1" in method else 1.125) and weighted["grad_norm"] > 0
    assert weighted | {"tokens": 0} == approx(twice | {"tokens": 0}, rel=1e-9, abs=1e-12)

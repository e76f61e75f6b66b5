"""Whole runs on episodes: what they train on, with failures, a lag, ranks, vLLM and --resume."""

import copy
import json
import os
import signal
import threading
import time
from pathlib import Path

import formulas
import pytest
import tiny
import torch
from forking import on_ranks
from pytest import approx
from runs import command, digest, saved, untimed, wait_for_steps, without_logprobs
from transformers import AutoModelForCausalLM
from vllm_server import Refusal, StandIn

import isograd

PLAYERS = """
import http.client, json, os, random, signal, time, urllib.parse

def ask(base_url, api_key, messages):
    url = urllib.parse.urlsplit(base_url)
    connection = http.client.HTTPConnection(url.netloc)
    headers = {"Authorization": f"Bearer {api_key}", "Content-Type": "application/json"}
    connection.request("POST", f"{url.path}/chat/completions", json.dumps({"model": "", "messages": messages}), headers)
    return json.load(connection.getresponse())["choices"][0]["message"]

def agent(record, base_url, api_key):
    '''Its tools take a time that no seed decides. Its third call forgets the first two.'''
    messages, text = [{"role": "user", "content": record["prompt"]}], ""
    for turn in range(record["turns"]):
        reply = ask(base_url, api_key, messages)
        text += reply["content"] or ""
        time.sleep(random.SystemRandom().random() / 50)
        messages = [*([*messages, reply] if turn != 1 else []), {"role": "user", "content": "More."}]
    if record.get("fails") and sum(text.encode()) % 2:
        raise OSError("the sandbox is gone")
    return sum(text.encode()) % 7

def stubborn(record, base_url, api_key):
    try:
        return agent(record, base_url, api_key)
    except KeyError:
        return 0

class Room:
    def reset(self, prompt, act="", **_):
        self.size = len(prompt)
        if os.path.exists("broken"):
            exec(act)

    def get_reward(self):
        return self.size

def variety(completion_ids, trainer_state):
    if os.path.exists("broken") and trainer_state.global_step == 3:
        raise OSError
    return [sum(ids) % 5 for ids in completion_ids]

def with_room(completions, completion_ids, environments):
    assert all(messages[-1]["role"] == "assistant" for messages in completions)
    return [sum(ids) % 5 / room.size for ids, room in zip(completion_ids, environments, strict=True)]
"""
RECORDS = [
    {"prompt": "Go:", "turns": 3},
    {"prompt": "Go on, say more:", "turns": 1, "fails": True},
    {"prompt": "X", "turns": 2, "fails": True},
]
GRPO = "grpo --data p.jsonl --max-new-tokens 5 --batch-size 2 --group-size 4 --no-shuffle --stop-tokens 60 61 62 63 64"
EXACT = "--optimizer sgd --lr 0.1 --max-grad-norm 0 --dtype float64"
PLAIN, AGENT, ROOM = "--reward p.py:variety", "--agent p.py:agent", "--env p.py:Room --reward p.py:with_room"


@pytest.fixture
def cli(cli):
    cli.write("p.py", PLAYERS)
    cli.write("p.jsonl", RECORDS)
    return cli


@pytest.fixture
def vllm(cli):
    server = StandIn([str(cli.model), "--enable-lora", "--dtype", "float64", "--logprobs-mode", "processed_logprobs"])
    yield server
    server.kill()


def rooms(cli, *acts):
    """One record for each, whose environment runs that code while the file `broken` exists."""
    cli.write("broken", "")
    cli.write("p.jsonl", [{"prompt": "Go:" * (1 + index % 2), "act": act} for index, act in enumerate(acts)])
    return f"{GRPO} {ROOM} --batch-size 1 --lr 1e-2"


def logprobs(model, episode):
    """By stock transformers, one call at a time."""
    calls = [isograd.Example.from_completion(call["prompt_ids"], call["completion_ids"]) for call in episode["calls"]]
    return torch.cat([formulas.logprobs(model, call) for call in calls])


def replayed(folder, episodes, lag):
    """The weights after GRPO on the logged episodes, written out. The weight of each token shows who sampled it."""
    versions = [AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float64)]
    for step in sorted({episode["step"] for episode in episodes}):
        model, sampler = copy.deepcopy(versions[-1]), versions[max(step - 1 - lag, 0)]
        rewarded = [episode for episode in episodes if episode["step"] == step and episode["reward"] is not None]
        terms = []
        for episode in rewarded:
            rewards = torch.tensor([e["reward"] for e in rewarded if e["group"] == episode["group"]]).double()
            advantage = (episode["reward"] - rewards.mean()) / (rewards.std() + 1e-6) if len(rewards) > 1 else 0
            own = logprobs(model, episode)
            terms.append(-advantage * (own - logprobs(sampler, episode)).detach().exp().clamp(max=2) * own)
        if terms:
            torch.cat(terms).mean().backward()
            torch.optim.SGD(model.parameters(), lr=0.1).step()
            model.zero_grad()
        versions.append(model)
    return formulas.flat_weights(versions[-1]) - formulas.flat_weights(versions[0])


def update(cli):
    before, after = (AutoModelForCausalLM.from_pretrained(x, dtype=torch.float64) for x in (cli.model, "run/model"))
    return formulas.flat_weights(after) - formulas.flat_weights(before)


def assert_same_run(cli, one, other):
    assert cli.episodes(f"{one}") == cli.episodes(f"{other}")
    rows = untimed(cli.rows(f"{one}/metrics.jsonl"))
    assert untimed(cli.rows(f"{other}/metrics.jsonl")) == [approx(row, rel=1e-7, abs=1e-9) for row in rows]
    assert formulas.distance(saved(cli, one), saved(cli, other)) < 1e-9


# What is trained on


def test_a_prompt_with_a_reward_is_an_episode_of_one_call(cli):
    (row,) = cli.run(f"{GRPO} {PLAIN} --steps 1 --seed 7")
    episodes = cli.episodes()
    prompts = [tiny.tokenizer().encode(episode["prompt"]) for episode in episodes]
    seeds = [(7, 0, 0, group, member) for group in range(2) for member in range(4)]
    settings = isograd.Sampling(5, stop_tokens=(2, 60, 61, 62, 63, 64))
    samples = isograd.Sampler(isograd.LanguageModel(tiny.model())).sample(prompts, seeds, settings)
    for episode, prompt, sample in zip(episodes, prompts, samples, strict=True):
        logprobs = pytest.approx(sample.logprobs, abs=1e-5)
        assert episode["calls"] == [{"prompt_ids": prompt, "completion_ids": sample.tokens, "logprobs": logprobs}]
        assert (episode["completion_ids"], episode["stopped"]) == (sample.tokens, sample.stopped)
    assert not {"turns", "failed_frac"} & row.keys()


@pytest.mark.parametrize(("source", "lag"), [(PLAIN, 2), (AGENT, 0), (AGENT, 2)])
def test_step_n_trains_on_the_weights_of_step_n_minus_the_lag(cli, source, lag):
    cli.run(f"{GRPO} {source} {EXACT} --steps 5 --lag {lag}")
    episodes = cli.episodes()
    assert all(episode["version"] == max(episode["step"] - 1 - lag, 0) for episode in episodes)
    assert formulas.distance(update(cli), replayed(cli.model, episodes, lag)) < 1e-9


@pytest.mark.slow
def test_vllm_plays_episodes_with_a_lag_and_resumes(cli, vllm):
    line = f"{GRPO} {AGENT} {PLAIN} {EXACT} --steps 5 --lag 2 --sampler-url {vllm.url}"
    cli.write("broken", "")
    cli.error(f"{line} --output run")
    os.remove("broken")
    assert len(cli.run(f"{line} --resume")) == 5
    assert formulas.distance(update(cli), replayed(cli.model, cli.episodes(), 2)) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("remote", [False, True])
def test_an_adapter_lags_too(cli, vllm, remote):
    line = f"{GRPO} {AGENT} --lora-rank 2 --steps 3" + remote * f" --sampler-url {vllm.url}"
    cli.run(f"{line} --lr 0", "still")
    cli.run(f"{line} --lr 0.03 --lag 1")
    still, moving = ([episode["calls"] for episode in without_logprobs(cli.episodes(run))] for run in ("still", "run"))
    assert still[:12] == moving[:12] and still[12:] != moving[12:]  # the first weights play steps 1 and 2: 8 + 4


def test_with_a_lag_episodes_wait_on_their_tools_together_and_while_steps_are_taken(cli):
    started, stepped = [threading.Event() for _ in range(3)], [threading.Event() for _ in range(3)]
    players = {}
    exec(PLAYERS, players)

    def agent(record, base_url, api_key):
        number, messages = record["number"], [{"role": "user", "content": "Go"}]
        messages += [players["ask"](base_url, api_key, messages), {"role": "user", "content": "More"}]
        started[number].set()
        assert number == 2 or started[number + 1].wait(60)
        assert number == 0 or stepped[number - 1].wait(60)
        return len(players["ask"](base_url, api_key, messages)["content"] or "")

    result = isograd.grpo(
        **{"model": cli.model, "data": [{"prompt": "Go", "number": number} for number in range(3)], "agent": agent},
        **{"batch_size": 1, "group_size": 2, "max_new_tokens": 3, "shuffle": False, "lag": 1, "output": "run"},
        callbacks=lambda step: stepped[step.number - 1].set(),
    )
    assert [(row["failed_frac"], row["turns"]) for row in result.metrics] == [(0, 2)] * 3


def test_the_logs_hold_whole_episodes(cli):
    (row,) = cli.run(f"{GRPO} {AGENT} {PLAIN} --reward-weights 0.5 --steps 1 --batch-size 3")
    episodes = cli.episodes()
    played = [episode for episode in episodes if "failure" not in episode]
    failed = [episode for episode in episodes if "failure" in episode]
    assert [len(episode["calls"]) for episode in episodes] == [3] * 4 + [1] * 4 + [2] * 4
    assert failed and all(e["reward"] is None and "OSError at p.py, line 20" in e["failure"] for e in failed)
    assert "note: an episode has failed: p.py:agent raised OSError" in cli.stderr
    for episode in played:
        assert episode["reward"] == episode["scores"]["agent"] + 0.5 * (sum(episode["completion_ids"]) % 5)
        assert episode["stopped"] == all(c["completion_ids"][-1] in (2, *range(60, 65)) for c in episode["calls"])

    def mean(values):
        return approx(sum(values) / len(played))

    assert row["failed_frac"] == approx(len(failed) / 12) and "unrewarded_frac" not in row
    assert row["turns"] == mean(len(episode["calls"]) for episode in played)
    assert row["reward"] == mean(episode["reward"] for episode in played)
    assert row["truncated_frac"] == mean(not episode["stopped"] for episode in played)
    assert row["tokens"] == sum(len(episode["completion_ids"]) for episode in played)


@pytest.mark.parametrize(("turns", "length"), [("--max-turns 3", 15), ("", 512)])
def test_the_constant_length_is_that_of_a_whole_episode(cli, turns, length):
    line = f"{GRPO} {ROOM} {turns} --steps 1 --aggregation"
    (const,), (summed,) = cli.run(f"{line} seq_mean_token_const"), cli.run(f"{line} seq_mean_token_sum", "sum")
    assert summed["grad_norm"] / const["grad_norm"] == approx(length, rel=1e-4)


def test_the_plan_allows_for_turns_and_for_the_weights_of_a_lag(cli):
    options = {"model": cli.model, "data": "p.jsonl", "env": "p.py:Room", "max_new_tokens": 10, "dry_run": True}
    short, long = isograd.grpo(**options, max_turns=1).plan, isograd.grpo(**options, max_turns=3, lag=2).plan
    assert long.longest - short.longest == 40
    assert (short.footprint.versions, long.footprint.versions) == (0, 3 * 4 * tiny.model().num_parameters())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "reward is required"),
        (f"{PLAIN} --max-turns 2", "max_turns applies only with tools, env or agent"),
        (f"{AGENT} {ROOM}", "an agent brings its own tools"),
        (f"{AGENT} --bitwise", "bitwise does not cover tools, env or agent"),
        (f"{AGENT} --reward p.py:with_room", "needs the argument environments"),
    ],
)
def test_options_that_do_not_go_together(cli, options, message):
    assert message in cli.error(f"{GRPO} {options}")


def test_environments_are_reused_however_many_episodes_are_held_out_or_find_no_room(cli):
    instances = []

    class Room:
        def __init__(self):
            instances.append(self)

        def reset(self, size, **_):
            return "x" * size

        def get_reward(self):
            return 1

    data = [{"prompt": "Go", "size": size} for size in (1, 600) * 6]
    options = {"batch_size": 1, "group_size": 2, "sampler_rows": 3, "max_new_tokens": 2, "shuffle": False, "steps": 4}
    with pytest.warns(UserWarning, match="leaves no room"):
        result = isograd.grpo(model=cli.model, data=data, eval_data=data, env=Room, output="run", **options)
    held_out = [episode for episode in cli.episodes() if episode["split"] == "eval"]
    assert [episode["group"] for episode in held_out] == list(range(12))
    assert result.metrics[-1]["eval_failed_frac"] == 0.5 and len(instances) <= 3


# Failures


@pytest.mark.slow
@pytest.mark.parametrize("method", ["grpo", "ppo"])
def test_the_run_goes_on_after_batches_that_fail_or_time_out(cli, method):
    line = rooms(cli, "", "1 / 0", "time.sleep(600)", "", "raise SystemExit").replace("grpo", method)
    rows = cli.run(f"{line} --episode-timeout 2 --eval-data p.jsonl")
    assert [(row["failed_frac"], row["tokens"] > 0) for row in rows] == [(x, not x) for x in (0, 1, 1, 0, 1)]
    assert ["no_signal_frac" in row for row in rows] == [not row["failed_frac"] for row in rows]
    assert rows[-1]["eval_failed_frac"] == approx(3 / 5)
    assert "timed out after 2 s" in cli.stderr and "ZeroDivisionError" in cli.stderr


def test_a_run_in_which_all_keep_failing_stops_and_keeps_its_work(cli):
    line = rooms(cli, "", *["1 / 0"] * 5)
    assert "every episode of 3 batches in a row has failed: p.py:Room.reset raised ZeroDivisionError" in cli.error(line)
    assert os.listdir("failed/checkpoints") == ["step-3"] and Path("failed/model").exists()
    assert "every episode of the batch has failed" in cli.error(f"{rooms(cli, '1 / 0')} --output short")


def test_an_agent_that_never_calls_the_model_has_failed(cli):
    cli.write("a.py", "def f(record, base_url, api_key): return 1")
    assert "without a call to the model" in cli.error(f"{GRPO} --agent a.py:f --steps 1")


@pytest.mark.slow
def test_the_time_that_the_model_takes_does_not_time_an_episode_out(cli, vllm):
    vllm.before_token = lambda request, tokens: request.max_tokens > 1 and not tokens and time.sleep(3)
    (row,) = cli.run(f"{rooms(cli, '')} --episode-timeout 2 --sampler-url {vllm.url}")
    assert row["failed_frac"] == 0


def test_a_fault_of_the_sampler_ends_the_run_though_the_agent_carries_on(cli, vllm):
    def refuse(request, _):
        if request.max_tokens > 1:
            raise Refusal(400, "no such luck")

    vllm.before_token = refuse
    error = cli.error(f"{GRPO} --agent p.py:stubborn --steps 5 --sampler-url {vllm.url}")
    assert "no such luck" in error and not Path("failed/metrics.jsonl").exists()


@pytest.mark.slow
@pytest.mark.parametrize(("size", "name"), [(1, "SIGINT"), (2, "SIGTERM")])
def test_a_signal_saves_while_episodes_hang(cli, size, name):
    line = rooms(cli, "", "", "time.sleep(600)", "") + " --lag 1 --dtype float64"

    def interrupt(processes):
        wait_for_steps(cli, "run", 2)
        time.sleep(0.5)  # as a rule, step 3 is now waiting for its episodes
        for process in processes:
            os.kill(process.pid, getattr(signal, name))

    assert on_ranks(size, lambda _: cli.call(f"{line} --output run"), interrupt) == [128 + getattr(signal, name)] * size
    assert os.listdir("run/checkpoints") == ["step-2"]
    os.remove("broken")
    cli.run(f"{line} --resume")
    cli.run(line, "straight")
    assert_same_run(cli, "run", "straight")


@pytest.mark.slow
@pytest.mark.parametrize("remote", [False, True])
def test_episodes_that_a_signal_may_have_spoilt_are_not_trained_on(cli, vllm, remote):
    line = rooms(cli, "", "os.kill(os.getpid(), signal.SIGTERM); 1 / 0", "") + remote * f" --sampler-url {vllm.url}"
    with pytest.raises(SystemExit):
        cli.call(f"{line} --output run")
    os.remove("broken")
    assert [row["failed_frac"] for row in cli.run(f"{line} --resume")] == [0, 0, 0]


# Ranks and --resume


@pytest.mark.slow
@pytest.mark.parametrize("options", ["--lag 2", "--lag 3 --steps-per-rollout 2 --lora-rank 2 --eval-data p.jsonl"])
def test_a_lagged_run_that_fails_and_is_made_longer_equals_a_straight_one(cli, options):
    line = f"{GRPO} {PLAIN} {options} --lr 1e-2 --save-every 2 --batch-size 1"
    cli.write("broken", "")
    cli.call(f"{line} --steps 4 --output run")
    os.remove("broken")
    cli.run(f"{line} --steps 4 --resume")
    assert "--lag was" in cli.error(f"{line} --steps 8 --lag 1 --resume --output run")
    resumed, straight = cli.run(f"{line} --steps 8 --resume"), cli.run(f"{line} --steps 8", "straight")
    assert untimed(resumed)[4:] == untimed(straight)[4:]
    assert digest(cli, "run") == digest(cli, "straight")


@pytest.mark.slow
@pytest.mark.parametrize("options", [AGENT, f"{ROOM} --lora-rank 2"])
def test_sharded_ranks_play_the_episodes_of_one(cli, options):
    line = f"{GRPO} {options} {EXACT} --steps 4 --lag 2 --eval-data p.jsonl --eval-every 2"
    assert command(cli, 2, line, "two") == [0, 0]
    assert cli.run(line, "one")[-1]["grad_norm"] > 0
    assert_same_run(cli, "one", "two")


@pytest.mark.slow
def test_bitwise_keeps_its_bits_under_a_lag(cli):
    line = f"{GRPO} {PLAIN} --lr 1e-2 --steps 4 --lag 1 --bitwise --batch-size 3"
    assert command(cli, 2, line, "two") == [0, 0]
    cli.run(line, "one")
    assert digest(cli, "one") == digest(cli, "two")


def test_a_changed_environment_is_noticed_on_resuming(cli):
    class Room:
        def reset(self, **_):
            pass

        def get_reward(self):
            return 1

    class Other(Room):
        def get_reward(self):
            return 2

    options = {"model": cli.model, "data": "p.jsonl", "max_new_tokens": 2, "output": "run", "save_every": 1}
    isograd.grpo(**options, env=Room, steps=1)
    Other.__name__ = "Room"
    with pytest.warns(UserWarning, match="the code of Room has changed"):
        assert isograd.grpo(**options, env=Other, steps=2, resume=True).metrics[-1]["reward/Room"] == 2
    assert json.loads(Path("run/checkpoints/step-2/state.json").read_text())["settings"]["env"] == "<python:Room>"

"""Several environments in one run, their seeds, their failures, and that each is closed on every way out."""

import asyncio
import os
import random
import signal
import subprocess
import sys
import threading
import warnings
from collections import Counter
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

import calculator
import pytest
import tasks
from pytest import approx
from runs import command, saved, untimed, without_logprobs
from tasks import call, calls_then_done, script, tool_results

import isograd
from isograd import EpisodeFailed, InputError, Tool

ENVIRONMENTS = '''
import random

class Dice:
    def reset(self, seed):
        self.face = random.Random(seed).randrange(10**6)
        return f"Face {self.face}"

    def roll(self) -> int:
        """Roll."""
        return self.face

    def get_reward(self):
        return {"reward": self.face % 5, "score": 7, "even": self.face % 2 == 0, "why": "luck"}

class Echo:
    def reset(self, **record):
        assert "environment" not in record
        return " Echo."

    def shout(self) -> str:
        """Shout."""
        return "Ho"

    def get_reward(self):
        return {"score": 10}

class Shuffled:
    def reset(self):
        return f"Card {random.random()}"

    def get_reward(self):
        return 1

def variety(completion_ids):
    return [sum(ids) % 5 for ids in completion_ids]
'''
BOTH = "--env dice=envs.py:Dice echo=envs.py:Echo --max-new-tokens 3 --group-size 3"
RECORDS = [{"environment": "dice"}, {"environment": "echo", "question": "Hm?", "weight": 3}, {"environment": "dice"}]
TASK = [{"question": "Go."}]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tasks.save_model(tmp_path_factory.mktemp("tools"))


@pytest.fixture(autouse=True)
def files(cli, model):
    cli.model = model
    cli.write("envs.py", ENVIRONMENTS)
    cli.write("d.jsonl", RECORDS)


@pytest.fixture
def grpo(cli):
    def run(**options):
        options = {"data": TASK, "steps": 1, "group_size": 3, "max_new_tokens": 3} | options
        return isograd.grpo(model=cli.model, output="run", overwrite=True, **options).metrics

    return run


def first_prompt(row):
    return calculator.tokenizer().decode(row["calls"][0]["prompt_ids"])


# Several environments


def test_each_record_plays_its_own_environment_and_each_has_its_figures(cli):
    (row,) = cli.run(f"grpo --data d.jsonl {BOTH} --steps 1 --no-shuffle --eval-data d.jsonl")
    episodes = [episode for episode in cli.episodes() if episode["split"] == "train"]
    faces = [random.Random(episodes[index]["seed"]).randrange(10**6) for index in (0, 6)]
    assert first_prompt(episodes[0]).startswith(f"<|start|>tools\nroll <|end|>\n<|start|>user\nFace {faces[0]}<|end|>")
    assert first_prompt(episodes[3]).startswith("<|start|>tools\nshout <|end|>\n<|start|>user\nHm? Echo.<|end|>")
    assert [e["observation"] for e in episodes[::3]] == [f"Face {faces[0]}", " Echo.", f"Face {faces[1]}"]
    assert [e["source"] for e in episodes[::3]] == ["dice", "echo", "dice"] and episodes[0]["notes"]["why"] == "luck"

    dice = (faces[0] % 5 + faces[1] % 5) / 2
    assert (row["by/dice/reward"], row["by/echo/reward"], row["eval_by/echo/reward"]) == (dice, 10, 10)
    assert row["reward"] == row["reward/environment"] == approx((2 * dice + 3 * 10) / 5)
    assert row["reward/environment/score"] == 7
    assert row["reward/environment/even"] == sum(face % 2 == 0 for face in faces) / 2


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"question": "Hm?"}, "line 2: the record needs the key environment, to choose among dice, echo"),
        ({"environment": "dise"}, "line 2: unknown environment 'dise'. Did you mean 'dice'?"),
        ({"environment": "echo", "query": "Hm?"}, "line 2: the record has no prompt in a known format"),
    ],
)
def test_a_record_that_cannot_be_played_is_refused(cli, record, message):
    cli.write("d.jsonl", [RECORDS[0], record])
    assert message in cli.error(f"grpo --data d.jsonl {BOTH}")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--env envs.py:Dice envs.py:Echo --steps 1", "expected NAME=FILE.py:CLASS for each of several"),
        ("--env a=envs.py:Dice a=envs.py:Echo --steps 1", "expected each key once"),
        ("--env a=envs.py:Dice b=gone.py:Echo --steps 1", "cannot read gone.py"),
        ("--env envs.py:Dice", "with no data there are no epochs: add --steps"),
        ("--env envs.py:Dice --steps 1 --eval-split 0.1", "eval_split is the number of held-out tasks"),
        ("--reward exact_match", "--data is required"),
    ],
)
def test_wrong_options(cli, options, message):
    assert message in cli.error(f"grpo {options}")


def test_a_dict_in_python_and_a_mapping_in_yaml_equal_the_flags(cli, grpo):
    expected = list(map(approx, untimed(cli.run(f"grpo --data d.jsonl {BOTH} --steps 1", "flags"))))
    cli.write("c.yaml", "env:\n  dice: envs.py:Dice\n  echo: envs.py:Echo\nmax_new_tokens: 3\ngroup_size: 3\n")
    assert untimed(cli.run("grpo --data d.jsonl --config c.yaml --steps 1", "yaml")) == expected
    exec(ENVIRONMENTS, names := {})
    assert untimed(grpo(data=RECORDS, env={"dice": names["Dice"], "echo": "envs.py:Echo"})) == expected


# Seeds


def test_with_no_data_a_group_shares_a_seed_and_held_out_tasks_have_their_own(cli):
    rows = cli.run(f"grpo {BOTH} --steps 3 --eval-every 1 --eval-split 4 --save-every 1")
    assert "open differently" not in cli.stderr and all({"by/dice/reward", "by/echo/reward"} < {*row} for row in rows)
    dice = [episode for episode in cli.episodes() if episode["source"] == "dice"]
    trained = Counter(episode["seed"] for episode in dice if episode["split"] == "train")
    held_out = Counter(episode["seed"] for episode in dice if episode["split"] == "eval")
    assert list(trained.values()) == [3] * 6 and list(held_out.values()) == [3] * 2 and not {*trained} & {*held_out}

    cli.run(f"grpo {BOTH} --steps 1 --eval-every 1 --eval-split 4 --save-every 1", "parts")
    cli.run("grpo --resume --steps 3", "parts")
    assert without_logprobs(cli.episodes("parts")) == without_logprobs(cli.episodes())
    assert cli.call("eval --env dice=envs.py:Dice echo=envs.py:Echo --max-new-tokens 3 --output e.jsonl") == 0
    assert len(cli.rows("e.jsonl")) == 64 and cli.rows("e.jsonl")[0]["reward"] == dice[-2]["reward"]


@pytest.mark.parametrize(("name", "text"), [("d.jsonl", '{"seed": 5}'), ("d.csv", "environment,seed\ndice,5\n")])
def test_a_records_own_seed_wins(cli, name, text):
    cli.write(name, text)
    cli.run(f"grpo --data {name} --env envs.py:Dice --max-new-tokens 2")
    assert {row["observation"] for row in cli.episodes()} == {f"Face {random.Random(5).randrange(10**6)}"}


def test_alike_records_of_a_seeded_environment_can_be_split_but_real_questions_stay_apart(cli):
    line = "grpo --data d.jsonl --env envs.py:Dice --max-new-tokens 2 --steps 1 --eval-split 3"
    cli.write("d.jsonl", TASK * 9)
    cli.run(line)
    assert Counter(row["split"] for row in cli.episodes())["eval"] == 3
    cli.write("d.jsonl", [{"question": text} for text in "abc" * 3])
    cli.run(f"{line} --batch-size 6", "questions")
    asked = {(row["split"], row["prompt"][0]["content"]) for row in cli.episodes("questions")}
    assert len(asked) == 3


def test_a_split_of_seeded_records_holds_out_no_whole_level(cli, grpo):
    levels = type("Levels", (), {"reset": lambda self, seed, level: f"Level {level}", "get_reward": lambda self: 1})
    grpo(env=levels, data=[{"level": n % 3} for n in range(30)], eval_split=12, batch_size=18, group_size=2)
    assert len({(row["split"], row["observation"]) for row in cli.episodes()}) == 6


def test_an_environment_may_return_episode_failed_and_no_note_is_overwritten(cli, grpo):
    class Flaky:
        def reset(self, question):
            self.is_down = question == "Down."

        def get_reward(self):
            return EpisodeFailed("down") if self.is_down else {"reward": 1, "why": "a"}

    data = [*TASK, {"question": "Down."}]
    (row,) = grpo(env=Flaky, reward=lambda solution_str: {"score": 0, "why": "b"}, data=data, eval_data=data)
    assert (row["eval_reward"], cli.episodes()[-2]["notes"]) == (1, {"why": "a", "lambda/why": "b"})


def test_a_group_that_opens_differently_is_reported_once(cli):
    cli.run("grpo --env envs.py:Shuffled --steps 2 --max-new-tokens 2")
    assert cli.stderr.count("open differently") == 1 and "Give reset the parameter seed" in cli.stderr


@pytest.mark.slow
def test_two_ranks_give_the_same_figures_and_weights(cli):
    line = f"grpo {BOTH} --reward envs.py:variety --steps 2 --batch-size 3 --eval-split 3 --dtype float64 --lr 0.01"
    rows = untimed(cli.run(line, "one"))
    assert command(cli, 2, f"{line} --micro-batch-tokens 70", "two") == [0, 0]
    assert untimed(cli.rows("two/metrics.jsonl")) == [approx(row, abs=1e-9) for row in rows]
    assert saved(cli, "two") == approx(saved(cli, "one"), abs=1e-6)


# What rewards return and see


def test_a_dict_from_a_reward_or_an_agent_gives_metrics(grpo):
    def trl(completions):
        return [{"reward": index, "length": 2 * index, "nan": float("nan")} for index in range(len(completions))]

    def verl(solution_str):
        return {"score": 1, "reward": 5}

    (row,) = grpo(reward=[trl, verl])
    parts = {name: value for name, value in row.items() if name.startswith("reward")}
    assert parts == {"reward": 2, "reward/trl": 1, "reward/trl/length": 2, "reward/verl": 1, "reward/verl/reward": 5}
    with pytest.raises(InputError, match="needs the key 'reward' or 'score'"):
        grpo(reward=lambda completions: [{"points": 1}] * len(completions))

    def agent(record, base_url, api_key):
        from openai import OpenAI

        with OpenAI(base_url=base_url, api_key=api_key) as client:
            client.chat.completions.create(model="", messages=[{"role": "user", "content": "Hi"}])
        if record["question"] == "Down.":
            raise EpisodeFailed("no sandbox")
        return {"score": 2, "steps": 4}

    data = [*TASK, {"question": "Down."}]
    (row,) = grpo(agent=agent, data=data, eval_data=data)
    assert (row["reward"], row["reward/agent/steps"], row["eval_reward"], row["eval_failed_frac"]) == (2, 4, 2, 0.5)


def test_rewards_see_the_observation_and_a_verl_reward_sees_the_whole_episode(grpo, monkeypatch):
    seen = {}
    script(monkeypatch, calls_then_done(call("shout")))
    rewards = [
        lambda prompts, completions: seen.update(prompt=prompts[0]) or [0] * len(prompts),
        lambda solution_str: seen.update(solution=solution_str) or 0,
    ]
    grpo(env="envs.py:Echo", reward=rewards)
    assert seen["prompt"] == [{"role": "user", "content": "Go. Echo."}]
    assert seen["solution"] == f"{call('shout')}\ntool\nHo\nassistant\nDone."


@pytest.mark.parametrize(
    ("reply", "sent"),
    [
        (f"<think>Maybe {call('send', to='Bob')} but no.</think>{call('send', to='Ann')}", ["Ann"]),
        (f"So. <think>{call('send', to='Bob')}</think><think>{call('send', to='Eve')}</think>Nobody.", []),
        (f"<think>I never finish {call('send', to='Bob')}", []),
        (call("send", to="<think>Ann</think>"), ["<think>Ann</think>"]),
    ],
)
def test_a_call_that_is_only_drafted_in_reasoning_does_not_run(cli, grpo, monkeypatch, reply, sent):
    reasoning = "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
    cli.write("plain.jinja", calculator.TEMPLATE.replace(reasoning, ""))
    script(monkeypatch, calls_then_done(reply))
    got = []
    send = Tool({"name": "send", "parameters": {"properties": {"to": {"type": "string"}}}}, lambda to: got.append(to))
    grpo(tools=send, reward="envs.py:variety", chat_template="plain.jinja", group_size=2)
    assert got == sent * 2
    calls = cli.episodes()[0]["calls"]
    first = calls[0]["prompt_ids"] + calls[0]["completion_ids"]
    assert len(calls) == 1 + len(sent) and (not sent or calls[1]["prompt_ids"][: len(first)] == first)


# EpisodeFailed


def sandbox(member: int) -> str:
    """Run something.

    Args:
        member: Who asks.
    """
    if member == 1:
        raise EpisodeFailed("the sandbox is down")
    return "ok"


def of_all(completions):
    if any('"member": 1' in str(messages) or "'member': 1" in str(messages) for messages in completions):
        raise EpisodeFailed("the sandbox is down")
    return [0] * len(completions)


async def of_all_async(completions):
    return of_all(completions)


def listed(completions):
    return [EpisodeFailed("the sandbox is down") if "'member': 1" in str(one) else 0 for one in completions]


async def of_each(solution_str):
    return of_all([solution_str])[0]


@pytest.mark.parametrize("culprit", [sandbox, of_all, of_all_async, listed, of_each])
def test_episode_failed_fails_that_episode_alone_and_it_is_never_scored(cli, grpo, monkeypatch, culprit):
    script(monkeypatch, lambda prompt, member: calls_then_done(call("sandbox", member=member))(prompt, member))

    def paid(completions):
        return [1 + messages[0]["tool_calls"][0]["function"]["arguments"]["member"] for messages in completions]

    tool = sandbox if culprit is sandbox else Tool({"name": "sandbox"}, lambda member: "ok")
    rewards = [paid] if culprit is sandbox else [paid, culprit]
    with pytest.warns(match="the sandbox is down.*an evaluation leaves them out"):
        (row,) = grpo(tools=tool, reward=rewards, eval_data=TASK, eval_samples=3, missing_reward=-9)
    episodes = cli.episodes()
    assert [(e["reward"], "failure" in e) for e in episodes] == [(1, False), (None, True), (3, False)] * 2
    assert (row["reward"], row["eval_reward"], row["eval_pass@1"], row["eval_failed_frac"]) == (2, 2, 1, 1 / 3)
    assert row["tokens"] == sum(len(e["completion_ids"]) for e in episodes[:3] if "failure" not in e)


# Closing


def kinds_of_environment(log):
    class Plain:
        def __init__(self):
            self.thread = threading.get_ident()
            log.append("open")

        def reset(self):
            return "Go."

        def look(self) -> str:
            """Look."""
            return "A room."

        def get_reward(self):
            return 1

    class Closes(Plain):
        def close(self):
            log.append("close" if self.thread == threading.get_ident() else "on another thread")

    class ClosesAsync(Plain):
        async def aclose(self):
            await asyncio.sleep(0.01)
            log.append("close")

    class Manager(Closes):
        def __enter__(self):
            self.get_ready = True

        def __exit__(self, *error):
            assert self.get_ready
            self.close()

    class ManagerAsync(Plain):
        async def __aenter__(self):
            self.task = asyncio.current_task()
            return self

        async def __aexit__(self, *error):
            log.append("close" if self.task is asyncio.current_task() else "in another task")

    @contextmanager
    def generator():
        yield Plain()
        log.append("close")

    @asynccontextmanager
    async def generator_async():
        yield Plain()
        log.append("close")

    kinds = (Closes, ClosesAsync, Manager, ManagerAsync, generator, generator_async)
    return {kind.__name__: kind for kind in kinds}


def interrupt(completions):
    os.kill(os.getpid(), signal.SIGINT)
    return [0] * len(completions)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({}, None),
        ({"dry_run": True}, None),
        ({"reward": lambda completions: 1 / 0}, InputError),
        ({"reward": interrupt, "steps": 3}, KeyboardInterrupt),
        ({"reward": interrupt, "eval_split": 6}, KeyboardInterrupt),  # before the first step
        ({"data": [{"environment": "unknown"}]}, InputError),
        ({"tools": [lambda: 0]}, InputError),
    ],
)
def test_every_kind_of_environment_is_closed_once_on_every_way_out(cli, grpo, options, error):
    log = []
    options = {"data": None, "env": kinds_of_environment(log), "batch_size": 6} | options
    options = {name: value for name, value in options.items() if value is not None}
    with pytest.raises(error) if error else warnings.catch_warnings():
        isograd.grpo(**{"model": cli.model, "steps": 1, "group_size": 2, "max_new_tokens": 2} | options)
    assert set(log) == {"open", "close"} and log.count("open") == log.count("close")
    for file in Path().glob("runs/*/samples.jsonl"):
        assert all(first_prompt(row).startswith("<|start|>tools\nlook <|end|>") for row in cli.rows(file))


@pytest.mark.slow
def test_an_environment_that_fails_or_hangs_is_closed_while_the_run_goes_on(cli, grpo, monkeypatch):
    closed, never = [], threading.Event()

    class Box:
        def reset(self):
            pass

        def act(self, member: int) -> str:
            """Act.

            Args:
                member: Who.
            """
            self.member = member
            if member == 1:
                raise EpisodeFailed
            return str(member == 2 and never.wait())

        def close(self):
            closed.append(self.member)
            if self.member == 1:
                raise OSError("already gone")

    def waits_for_both(completions):
        while len(closed) < 2:
            never.wait(0.05)
        return [1] * len(completions)

    script(monkeypatch, lambda prompt, member: calls_then_done(call("act", member=member))(prompt, member))
    with pytest.warns(match="an environment did not close cleanly: Box.close raised OSError"):
        grpo(env=Box, reward=waits_for_both, episode_timeout=6, reward_timeout=60)
    assert closed == [1, 2, 0]


def test_a_close_with_arguments_and_a_tool_attribute_are_tools(cli, grpo, monkeypatch):
    class House:
        def __init__(self):
            self.ring = Tool({"name": "ring_bell", "input_schema": {"type": "object"}}, lambda: "ding")

        def reset(self):
            pass

        def close(self, door: str) -> str:
            """Close a door.

            Args:
                door: Which.
            """
            return f"{door} is shut"

    script(monkeypatch, calls_then_done(call("close", door="front") + call("ring_bell")))
    grpo(env=House, reward="envs.py:variety")
    assert tool_results(cli.episodes()[0]) == ["front is shut", "ding"]


@pytest.mark.slow
def test_sigterm_during_an_evaluation_closes_the_environments(cli):
    cli.write(
        "box.py",
        "import os, time\n"
        "class Box:\n"
        "    def reset(self):\n"
        "        os.kill(os.getpid(), 15)\n"
        "        time.sleep(600)\n"
        "    def get_reward(self): return 1\n"
        "    def close(self): open('closed', 'w').close()\n",
    )
    cli.write("one.jsonl", TASK)
    line = f"-m isograd eval --model {cli.model} --data one.jsonl --env box.py:Box"
    assert subprocess.run([sys.executable, *line.split()], timeout=300).returncode == 128 + 15
    assert Path("closed").exists()

"""Tools and environments, against a scripted model, against TRL's own loop, and in a run."""

import asyncio
import json
import sqlite3
import subprocess
import sys
import threading
from types import SimpleNamespace

import chats
import pytest
import scripted
import tiny
from template_counts import bundled_templates, tokenizer_for, turns

import isograd
from isograd import InputError
from isograd.data.records.formats import Formats
from isograd.rollout.players.tools import ToolPlayer
from isograd.runtime.user_code import UserFunction, name_of
from isograd.sampling.generator import LocalGenerator
from isograd.sampling.settings import Sample

END = "<|im_end|>"
RECORD = {"prompt": turns("Count."), "target": 5}


def double(number: int) -> int:
    """Twice a number.

    Args:
        number: Any.
    """
    if number < 0:
        raise ValueError("too small")
    return 2 * number


async def greet() -> list:
    """A greeting."""
    await asyncio.sleep(0)
    return [{"type": "text", "text": "Hello"}]


class Counter:
    """Written for TRL. Its connection works only on the thread that made it."""

    def __init__(self):
        self._database, self.resets = sqlite3.connect(":memory:"), 0

    def reset(self, target, prompt, **_):
        self._target, self.total, self.resets = target, 0, self.resets + 1
        return f" Reach {target}."

    def add(self, step: int) -> int:
        """Add to the counter.

        Args:
            step: How much.
        """
        (self.total,) = self._database.execute("select ? + ?", (self.total, step)).fetchone()
        return self.total

    async def get_reward(self):
        return float(self.total == self._target)


def calls(*pairs):
    texts = [json.dumps({"name": name, "arguments": arguments}) for name, arguments in pairs]
    return "\n".join(f"<tool_call>\n{text}\n</tool_call>" for text in texts) + END


SCRIPT = [
    calls(("add", {"step": 2}), ("double", {"number": 4}), ("double", {"number": -1})),
    calls(("missing", {}), ("add", {"step": 3}), ("reset", {})),
    "Done." + END,
]


@pytest.fixture(scope="module")
def qwen():
    return chats.bundled("qwen2_5")


def player_of(encoder, *tools, env=None, reward=("any",)):
    functions = [UserFunction.of(tool, name_of(tool)) for tool in tools]
    factory = env and UserFunction.of(env, name_of(env))
    return ToolPlayer(
        SimpleNamespace(reward=reward, judge=None, mcp_servers=[], system=None), encoder, functions, {None: factory}
    )


def play(player, encoder, *replies, **options):
    conversation = scripted.conversation(encoder, *replies, max_new_tokens=999, **options)
    return player.play(encoder.prompt(Formats("prompt").recognise(RECORD)), conversation, 0)


def run(player, *episodes):
    async def together():
        try:
            await player.open()
            return await asyncio.wait_for(asyncio.gather(*episodes), 120)
        finally:
            await player.close()

    return asyncio.run(together())


def results(outcome):
    return [message["content"] for message in outcome.messages if message["role"] == "tool"]


@pytest.fixture(scope="module")
def tool_model(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("tool_model"), tokenizer_for(bundled_templates()["qwen2_5"])
    tokenizer.eos_token, tokenizer.pad_token = END, "<eos>"
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 4096, "eos_token_id": tokenizer.eos_token_id}
    tiny.model(**sizes).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def test_an_episode_is_token_for_token_that_of_trl(tool_model, tmp_path, monkeypatch):
    import datasets
    import trl

    seen = {}

    def remember(completions, environments, **_):
        seen.update(messages=completions[0], total=environments[0].total)
        return [0.0] * len(completions)

    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    config = trl.GRPOConfig(
        tmp_path, use_cpu=True, bf16=False, num_generations=2, per_device_train_batch_size=2, max_completion_length=999
    )
    data = datasets.Dataset.from_list([RECORD])
    trainer = trl.GRPOTrainer(str(tool_model), remember, config, data, tools=[double], environment_factory=Counter)
    tokenizer, script, prompts = trainer.processing_class, list(SCRIPT), []

    def generate(prompt_ids, *_, **__):
        prompts.append(prompt_ids[0])
        ids = tokenizer.encode(script.pop(0))
        return [list(ids) for _ in prompt_ids], None, None

    monkeypatch.setattr(trainer, "_generate_single_turn", generate)
    trainer.model.train()
    trainer._generate_and_score_completions([dict(RECORD), dict(RECORD)])

    encoder = chats.encoder(tokenizer)
    player, conversation = player_of(encoder, double, env=Counter), scripted.conversation(encoder, *SCRIPT)
    (outcome,) = run(player, player.play(encoder.prompt(Formats("prompt").recognise(RECORD)), conversation, 0))
    assert [call.prompt_ids for call in conversation.calls] == prompts
    assert [(m["role"], m.get("name"), m["content"]) for m in outcome.messages] == [
        (m["role"], m.get("name"), m["content"]) for m in seen["messages"]
    ]
    assert results(outcome)[:3] == ["2", "8", "{'error': 'too small'}"]
    assert (outcome.reward, outcome.environment.total, seen["total"]) == (1.0, 5, 5)
    assert (outcome.tool_calls, outcome.tool_errors, outcome.truncated) == (6, 3, False)


def test_how_episodes_end(qwen):
    player, add = player_of(qwen, greet, env=Counter), calls(("add", {"step": 5}))
    out_of_turns, malformed, greeted = run(
        player,
        play(player, qwen, add, add, max_turns=2),
        play(player, qwen, "<tool_call>{</tool_call>" + END),
        play(player, qwen, calls(("greet", {})), END),
    )
    assert (out_of_turns.truncated, out_of_turns.tool_calls, out_of_turns.reward) == (True, 1, 1.0)
    assert (malformed.truncated, malformed.tool_errors, malformed.reward) == (False, 1, 0.0)
    assert results(greeted) == ["Hello"]


def test_a_result_that_leaves_no_room_truncates():
    def flood() -> str:
        """Much text."""
        return "x\ud800" * 2000

    encoder = chats.bundled("qwen2_5")
    encoder.max_length = 2000
    player = player_of(encoder, flood)
    (outcome,) = run(player, play(player, encoder, calls(("flood", {}))))
    assert (outcome.truncated, results(outcome)) == (True, [])


@pytest.mark.parametrize("is_async", [False, True])
def test_all_tools_may_wait_at_once(qwen, is_async):
    everyone = threading.Barrier(40, timeout=100)  # more than the threads of asyncio's own executor

    def meet() -> str:
        """Wait for the others."""
        everyone.wait()
        return "met"

    async def meet_async() -> str:
        """Wait for the others."""
        return await asyncio.to_thread(meet)

    tool = meet_async if is_async else meet
    player = player_of(qwen, tool)
    outcomes = run(player, *(play(player, qwen, calls((tool.__name__, {})), END) for _ in range(everyone.parties)))
    assert [results(outcome) for outcome in outcomes] == [["met"]] * everyone.parties


def test_hung_threads_do_not_hold_up_the_exit():
    code = """
import threading
from concurrent.futures import ThreadPoolExecutor
from isograd.runtime.threads import ThreadPerCall, Worker, abandon_thread_pools
Worker().submit(threading.Event().wait)
ThreadPerCall().submit(threading.Event().wait)
Worker().submit(lambda: ThreadPoolExecutor().submit(threading.Event().wait)).result()
abandon_thread_pools()
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=100)


@pytest.mark.parametrize(
    ("method", "code", "message"),
    [
        ("reset", lambda self: 1 / 0, "Broken.reset raised ZeroDivisionError at .*test_tool_player.py, line"),
        ("reset", lambda self: next(iter(())), "Broken.reset raised RuntimeError"),
        ("get_reward", lambda self: float("nan"), "Broken.get_reward: it returned nan"),
        ("get_reward", lambda self: sys.exit(3), "Broken.get_reward raised SystemExit"),
    ],
)
def test_an_environment_that_raises_fails_its_episode(qwen, method, code, message):
    player = player_of(qwen, env=type("Broken", (), {"reset": lambda self: None, method: code}))
    with pytest.raises(InputError, match=message):
        run(player, play(player, qwen, END))


def test_bad_tools_are_refused_at_once(qwen):
    def vague(number):
        return number

    for tools, options, message in [
        ([vague], {}, "vague cannot be described to the model"),
        ([double, double], {}, "two tools have the name double"),
        ([], {"env": dict}, "has no method reset"),
        ([], {"env": lambda: type("Mute", (), {"reset": lambda self: None})(), "reward": None}, "no get_reward"),
    ]:
        with pytest.raises(InputError, match=message):
            run(player_of(qwen, *tools, **options))


def test_a_template_with_no_tools_is_refused_before_the_weights_load(tmp_path):
    tiny.save(tmp_path / "model")
    (tmp_path / "model/model.safetensors").write_bytes(b"broken")
    with pytest.raises(InputError, match=r"leaves out the tools.*--chat-template"):
        isograd.grpo(model=tmp_path / "model", data=[RECORD], env=Counter, output=tmp_path / "run")


def test_an_environment_written_for_trl_trains(tool_model, tmp_path, monkeypatch):
    tokenizer, instances = tokenizer_for(bundled_templates()["qwen2_5"]), []

    async def generate(self, prompt, settings, seed, images=()):
        """A random model makes no calls. The first member of each group adds the right step."""
        is_first_turn = tokenizer.decode(prompt).count("assistant\n") == 1
        ids = tokenizer.encode(calls(("add", {"step": 5 + seed[4]})) if is_first_turn else "Done." + END)
        return Sample(ids, [-1.0] * len(ids), True)

    def total(environments, **_):
        instances.append(environments)
        return [environment.total for environment in environments]

    monkeypatch.setattr(LocalGenerator, "generate", generate)
    options = {"batch_size": 1, "group_size": 2, "steps": 2, "reward_weights": [0.0], "output": tmp_path / "run"}
    result = isograd.grpo(model=tool_model, data=[RECORD], env=Counter, reward=total, **options)
    for row in result.metrics:
        assert (row["reward"], row["reward/total"], row["turns"], row["tool_calls"]) == (0.5, 5.5, 2, 1)
        assert row["grad_norm"] > 0
    assert instances[0] == instances[1]
    assert [instance.resets for instance in instances[0]] == [2, 2]
    episodes = [json.loads(line) for line in (result.folder / "samples.jsonl").read_text().splitlines()]
    written = sum(len(call["completion_ids"]) for episode in episodes for call in episode["calls"])
    assert sum(row["tokens"] for row in result.metrics) == written

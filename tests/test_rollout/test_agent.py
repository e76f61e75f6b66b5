"""`--agent`: real clients train a step, and agents that are slow, hang or fail do no harm."""

import asyncio
import signal
import sys
import threading
import time
from functools import partial
from pathlib import Path

import calculator
import httpx
import pytest
import torch
from calculator import AFTER_CALL, CALL, FIRST_PROMPT, RECORD
from runs import without_logprobs
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import isograd
from isograd.core.errors import InputError, Notice

EXAMPLES = Path(__file__).parents[2] / "examples" / "agents"
PLAIN_STEP = "--steps 1 --batch-size 1 --group-size 6 --max-new-tokens 80 --temperature 0.5 --episode-timeout 60"


@pytest.fixture(scope="module")
def model_dir(tmp_path_factory):
    return calculator.save(tmp_path_factory.mktemp("models") / "calculator")


@pytest.fixture
def offline(monkeypatch):
    """No client may fall back on its maker's service, and verifiers' signal handlers do not outlive the test."""
    for name in ("OPENAI_BASE_URL", "ANTHROPIC_BASE_URL"):
        monkeypatch.setenv(name, "unset://")
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    monkeypatch.setattr(sys, "path", [*sys.path, str(Path(sys.prefix, "verifiers"))])  # see the Makefile
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    yield
    for number, handler in handlers.items():
        signal.signal(number, handler)


def stock_gradient(model_dir, episodes, temperature):
    """Of GRPO's token mean, one recorded call at a time."""
    model = AutoModelForCausalLM.from_pretrained(model_dir)
    rewards = torch.tensor([episode["reward"] for episode in episodes])
    tokens = sum(len(episode["completion_ids"]) for episode in episodes)
    for episode, advantage in zip(episodes, (rewards - rewards.mean()) / rewards.std(), strict=True):
        for call in episode["calls"]:
            ids, start = torch.tensor(call["prompt_ids"] + call["completion_ids"]), len(call["prompt_ids"])
            logits = model(ids[None]).logits[0, start - 1 : -1] / temperature
            (advantage * torch.nn.functional.cross_entropy(logits, ids[start:], reduction="sum") / tokens).backward()
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


@pytest.mark.slow
@pytest.mark.parametrize("client", ["openai", "openai_agents", "anthropic", "verifiers"])
def test_a_real_client_trains_a_step(cli, offline, client):
    cli.write("tasks.jsonl", [RECORD])
    (row,) = cli.run(f"grpo --data tasks.jsonl --agent {EXAMPLES}/with_{client}.py:play {PLAIN_STEP}")
    episodes, decode = cli.episodes(), calculator.tokenizer().decode
    assert (row["failed_frac"], row["turns"], row["tool_calls"]) == (0, 2, 1), cli.stderr
    for episode in episodes:
        first, second = episode["calls"]
        assert decode(first["prompt_ids"]) == FIRST_PROMPT
        assert decode(second["prompt_ids"]) == f"{FIRST_PROMPT}{CALL}<|end|>{AFTER_CALL}"
        assert episode["reward"] == (decode(second["completion_ids"]) == "5<|end|>")
    assert 0 < row["reward"] < 1
    assert row["grad_norm"] == pytest.approx(stock_gradient(cli.model, episodes, 0.5).norm().item(), rel=1e-3)
    before, after = (load_file(folder / "model.safetensors") for folder in (cli.model, cli.path / "run/model"))
    assert not all(before[name].equal(after[name]) for name in before)


@pytest.fixture(scope="module")
def ask():
    with httpx.Client(trust_env=False, timeout=60, limits=httpx.Limits(max_connections=None)) as client:

        def ask(base_url, api_key, text="Hello", **fields):
            body = {"messages": [{"role": "user", "content": text}], **fields}
            response = client.post(f"{base_url}/chat/completions", json=body, headers={"x-api-key": api_key})
            return response.raise_for_status().json()["choices"][0]["message"]["content"]

        yield ask


@pytest.fixture
def grpo(cli):
    """The Python call. It gives the metrics and the episodes."""

    def grpo(agent, **options):
        options = {"data": [{"task": 7}], "steps": 1, "batch_size": 1, "group_size": 2, "max_new_tokens": 3} | options
        result = isograd.grpo(model=cli.model, agent=agent, output="run", **options)
        return result.metrics, cli.episodes()

    return grpo


def test_an_agent_gets_its_own_record_and_key(grpo, ask):
    keys = []

    def play(record, base_url, api_key):
        assert base_url.startswith("http://127.0.0.1:") and base_url.endswith("/v1")
        for old_key in keys[:2] if record["step"] else []:
            with pytest.raises(httpx.HTTPStatusError, match="401"):
                ask(base_url, old_key)
        keys.append(api_key)
        ask(base_url, api_key, temperature=1)
        return record["rewards"].pop()

    data = [{"step": step, "rewards": [step]} for step in (0, 1)]
    metrics, episodes = grpo(play, data=data, steps=2, shuffle=False, eval_data=[data[0] | {"held_out": True}])
    assert [episode["reward"] for episode in episodes[:4]] == [0, 0, 1, 1]
    assert metrics[-1]["eval_reward"] == 0
    assert len(set(keys)) == len(keys)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sync", "async", "async with sync tools"])
def test_slow_agents_do_not_hold_each_other_up(grpo, ask, kind):
    count = 40  # more than any default pool has threads
    barrier, async_barrier = threading.Barrier(count, timeout=60), asyncio.Barrier(count)

    def play(record, base_url, api_key):
        barrier.wait()
        return len(ask(base_url, api_key))

    async def play_async(record, base_url, api_key):
        await async_barrier.wait()  # which needs them all on one event loop
        return len(ask(base_url, api_key))  # and this blocks that loop

    agent = {"sync": play, "async": play_async, "async with sync tools": partial(asyncio.to_thread, play)}[kind]
    (row,), _ = grpo(agent, group_size=count, episode_timeout=60)
    assert (row["failed_frac"], row["turns"]) == (0, 1)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")  # it was queued behind the one that blocks
@pytest.mark.parametrize("kind", ["sync", "blocks its loop", "sync tool"])
def test_a_hung_agent_fails_its_episode_and_holds_up_nothing(grpo, ask, kind):
    released, hung = threading.Event(), []

    def play(record, base_url, api_key):
        ask(base_url, api_key)
        if record["hangs"]:
            hung.append(threading.current_thread())
            released.wait()
        return 1

    async def blocking(*arguments):
        return play(*arguments)

    agent = {"sync": play, "blocks its loop": blocking, "sync tool": partial(asyncio.to_thread, play)}[kind]
    try:
        with pytest.warns(Notice, match="timed out"):
            data = [{"hangs": True}, {"hangs": False}]
            metrics, _ = grpo(agent, data=data, steps=2, shuffle=False, episode_timeout=5)
        assert [row["failed_frac"] for row in metrics] == [1, 0]
        assert hung and all(thread.is_alive() and thread.daemon for thread in hung)  # the exit waits for no daemon
    finally:
        released.set()


def test_max_turns_truncates_and_the_agent_decides_the_reward(grpo, ask):
    def play(record, base_url, api_key):
        try:
            while True:
                ask(base_url, api_key, max_tokens=1)
        except httpx.HTTPStatusError:
            if record["catches"]:
                return -1
            raise

    (row,), episodes = grpo(play, data=[{"catches": True}, {"catches": False}], batch_size=2, max_turns=3)
    assert (row["failed_frac"], row["truncated_frac"], row["turns"]) == (0, 1, 3)
    assert {episode["reward"] for episode in episodes} == {-1}  # the lowest of the batch stands in for the lost ones


def test_a_client_that_raises_at_a_cut_off_reply_has_not_failed(grpo, offline):
    import agents

    def play(record, base_url, api_key):
        provider = agents.OpenAIProvider(base_url=base_url, api_key=api_key)
        config = agents.RunConfig(model_provider=provider, tracing_disabled=True)

        async def stream():
            result = agents.Runner.run_streamed(agents.Agent("a", model="m"), "Hi", run_config=config)
            async for _ in result.stream_events():
                pass

        return stream()

    def quarter(completions, **_):
        return [0.25] * len(completions)

    for _ in range(2):  # the framework keeps its connections between runs, bound to their event loop
        (row,), _ = grpo(play, reward=quarter, max_new_tokens=1, overwrite=True)
        assert (row["failed_frac"], row["truncated_frac"], row["reward"]) == (0, 1, 0.25)


def exits(ask, *endpoint):
    ask(*endpoint)
    sys.exit(3)


@pytest.mark.filterwarnings("ignore::isograd.core.errors.Notice")
@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (lambda ask, *endpoint: ask(*endpoint) + 1, "raised TypeError"),
        (lambda ask, *endpoint: ask(*endpoint, temperature=0), "400 Bad Request"),
        (lambda ask, *endpoint: [ask(*endpoint)], "where a finite number belongs"),
        (lambda ask, *endpoint: 1, "without a call to the model"),
        (lambda ask, url, key: {}[f"no luck with {key}"], r"KeyError.*no luck with \*\*\*'"),
        (lambda ask, url, key: key, r"returned '\*\*\*' where"),
        (exits, "raised SystemExit"),
    ],
)
def test_an_agent_that_always_fails_stops_the_run_with_the_cause(grpo, ask, body, cause):
    async def play(record, base_url, api_key):
        return body(ask, base_url, api_key)

    with pytest.raises(InputError, match=f"every episode.*{cause}"):
        grpo(play)


def test_episodes_do_not_depend_on_timing(cli, grpo, ask):
    def with_delays(delays):
        def play(record, base_url, api_key):
            time.sleep(delays.pop())
            return len(ask(base_url, api_key, ask(base_url, api_key)))

        return without_logprobs(grpo(play, group_size=3, max_new_tokens=6, temperature=3, overwrite=True)[1])

    episodes = with_delays([0, 0.1, 0.2])
    assert episodes == with_delays([0.2, 0.1, 0])
    assert len({tuple(episode["completion_ids"]) for episode in episodes}) == 3


def test_a_function_with_other_arguments_is_refused(cli):
    cli.write("tasks.jsonl", [RECORD])
    cli.write("agent.py", "def play(record): ...")
    assert "(record, base_url, api_key)" in cli.error("grpo --data tasks.jsonl --agent agent.py:play")

"""What isograd relies on in vLLM. These run against the stand-in, and `make test-vllm` runs the real engine."""

import asyncio
import itertools
import os
import re
import threading
from collections import Counter
from statistics import fmean

import httpx
import numpy as np
import psutil
import pytest
import seeing
import tiny
import torch
from forking import on_ranks
from runs import RL, write_files
from vllm_servers import (
    PROMPT,
    SIZES,
    Server,
    all_logprobs,
    client_of,
    gap,
    is_on_policy,
    published,
    sample,
    stand_in_executable,
    with_adapter,
)

from checks.vllm.socket_group import Sender
from isograd.rollout import vllm_sampler
from isograd.sampling.vllm import nccl
from isograd.sampling.vllm.client import VLLMClient
from isograd.sampling.vllm.connection import Connection
from isograd.sampling.vllm.transfer import WeightTransfer

GRPO = f"grpo {RL} --batch-size 2 --group-size 3 --max-new-tokens 4 --temperature 0.7 --lr 1e-2 --steps 2"
GRPO = GRPO.replace("trl_style", "token_sum")  # which gives every group a signal, whichever engine samples
MIXTURE = SIZES | {"num_hidden_layers": 3, "mlp_only_layers": [0], "moe_intermediate_size": 32}
KINDS = {
    "full": ("llama", SIZES, ""),
    "second": ("llama", SIZES, ""),
    "lora": ("llama", SIZES, "--enable-lora --max-lora-rank 8 --max-loras 2"),
    "mixture": ("qwen3_moe", MIXTURE, "--return-sampling-mask --enable-return-routed-experts --dtype bfloat16"),
    "sent": ("qwen3_moe", MIXTURE, '--weight-transfer-config {"backend":"nccl"}'),
    "sent too": ("qwen3_moe", MIXTURE, '--weight-transfer-config {"backend":"nccl"}'),
}


def model_of(kind, seed=0):
    family, sizes, _ = KINDS[kind]
    return tiny.model(family, seed=seed, **sizes)


@pytest.fixture(scope="module")
def servers(request, tmp_path_factory):
    """Gives the server of a kind, which starts when it is first asked for."""
    started, folder = {}, tmp_path_factory.mktemp("vllm")

    def server_of(kind):
        if kind not in started:
            family, sizes, flags = KINDS[kind]
            model = tiny.save(folder / kind.replace(" ", "-"), family, **sizes)
            started[kind] = Server(request.config.getoption("--vllm"), model, flags, folder / f"{kind}.log")
            started[kind].model = model
        return started[kind].wait()

    yield server_of
    for server in started.values():
        server.kill()


@pytest.fixture
def run_on(cli, servers):
    """Runs a command against the server of a kind, on that server's model."""
    write_files(cli)

    def run(kind, line):
        cli.model = servers(kind).model
        return cli.run(f"{line} --sampler-url {servers(kind).url}")

    return run


# One server, through the client


def test_samples_come_from_the_weights_that_were_loaded_last_and_follow_their_seeds(servers, tmp_path):
    for seed in (1, 2):  # the second round would meet the first one's prefix cache
        model = model_of("full", seed)
        client = client_of(servers("full"), published(model, tmp_path / str(seed)))
        samples = sample(client, 3, max_new_tokens=5, temperature=0.7, stop_tokens=())
        assert [len(s.tokens) for s in samples] == [5, 5, 5] and not any(s.stopped for s in samples)
        assert gap(model, samples, 0.7) < 1e-4
    assert len({tuple(s.tokens) for s in samples}) == 3
    assert sample(client, max_new_tokens=5, temperature=0.7, stop_tokens=())[0].tokens == samples[0].tokens


def test_a_reply_ends_with_its_stop_token_or_stop_string(servers, tmp_path):
    client = client_of(servers("full"), published(model_of("full"), tmp_path))
    (free,) = sample(client, max_new_tokens=6, stop_tokens=())
    third = free.tokens[2]
    (by_token,) = sample(client, max_new_tokens=6, stop_tokens=(third,))
    assert (by_token.tokens, by_token.stopped) == (free.tokens[: free.tokens.index(third) + 1], True)
    text = tiny.tokenizer().decode(free.tokens[1:3])
    (by_string,) = sample(client, max_new_tokens=6, stop_tokens=(), stop_strings=(text,))
    assert (by_string.tokens, by_string.stopped, len(by_string.logprobs)) == (free.tokens[:3], True, 3)


def test_a_stop_string_may_hold_a_special_token(servers, tmp_path):
    model = model_of("full")
    with torch.no_grad():  # so that it says <|start|> at every step
        model.model.embed_tokens.weight[:, 0] = 5
        model.model.embed_tokens.weight[1, 0] = 6
    client = client_of(servers("full"), published(model, tmp_path))
    (reply,) = sample(client, max_new_tokens=5, temperature=0, stop_tokens=(), stop_strings=("<|start|><|st",))
    assert (reply.tokens, reply.stopped) == ([1, 1], True)


def test_two_adapters_share_a_server_and_are_unloaded(servers, tmp_path):
    server = servers("lora")
    clients = [client_of(server), client_of(server)]
    for version in range(2):
        models = [with_adapter(model_of("lora"), seed=2 * version + run) for run in range(2)]
        for run, (client, model) in enumerate(zip(clients, models, strict=True)):
            asyncio.run(client.load(published(model, tmp_path / str(run))))
        for client, model in zip(clients, models, strict=True):
            assert gap(model, sample(client, max_new_tokens=2)) < 1e-4
    for client in clients:
        asyncio.run(client.unload())
    assert len(httpx.get(f"{server.url}/v1/models").json()["data"]) == 1


def test_supports_and_routes_are_those_of_the_model(servers, tmp_path):
    model, settings = model_of("mixture"), {"top_k": 10, "top_p": 0.6, "temperature": 0.5, "record_supports": True}
    client = client_of(servers("mixture"), published(model, tmp_path, route_layers=[1, 2]), **settings)
    (reply,) = sample(client, max_new_tokens=3, stop_tokens=(), **settings)

    chosen = []
    for layer in model.model.layers[1:]:
        layer.mlp.experts.register_forward_pre_hook(lambda _, inputs: chosen.append(inputs[1].sort().values))
    rows = all_logprobs(model, PROMPT + reply.tokens, 0.5)[len(PROMPT) - 1 : -1]
    assert reply.routes.shape == (len(PROMPT) + 3, 2, 2) and (reply.routes[-1] == -1).all()
    assert (np.sort(reply.routes[:-1]) == torch.stack(chosen, 1)[:-1].numpy()).mean() > 0.9  # it rounds to bfloat16
    for index, row in enumerate(rows):
        support = reply.supports[index : index + 1].ids.tolist()
        assert 0 < len(support) < 10 and set(support) <= set(row.topk(12).indices.tolist())
        right = float(row[reply.tokens[index]] - row[support].logsumexp(0))
        assert reply.logprobs[index] == pytest.approx(right, abs=0.1)
    (greedy,) = sample(client, max_new_tokens=1, temperature=0)
    assert greedy.tokens[0] in rows[0].topk(2).indices


@pytest.mark.parametrize("route", ["/pause", "/abort_requests"])
def test_a_request_that_is_paused_or_aborted_is_asked_again(servers, tmp_path, monkeypatch, route):
    server = servers("full")
    client = client_of(server, published(model_of("full"), tmp_path))
    expected = sample(client, max_new_tokens=40, stop_tokens=())
    reasons, parse, resuming = [], Connection._parse, threading.Timer(1, server.post, ["/resume"])

    def interrupt_at_the_first_token(connection, *arguments):
        events = parse(connection, *arguments)
        choices = [choice for event in events for choice in event.get("choices", ())]
        if not reasons and any(choice.get("token_ids") for choice in choices):
            reasons.append("interrupted")
            server.post(route)
            release.set()
            resuming.start()
        reasons.extend(choice["finish_reason"] for choice in choices if choice.get("finish_reason"))
        return events

    monkeypatch.setattr(Connection, "_parse", interrupt_at_the_first_token)
    try:
        with server.holding_replies() as release:
            assert sample(client, max_new_tokens=40, stop_tokens=())[0].tokens == expected[0].tokens
    finally:
        resuming.cancel()
        if resuming.is_alive():
            resuming.join()
        server.post("/resume")
    assert reasons == ["interrupted", "abort", "length"]


# Whole runs


def test_full_weights_are_corrected_by_default(run_on):
    rows = run_on("full", f"{GRPO} --eval-data prompts.jsonl")
    assert is_on_policy(rows) and rows[-1]["correction_mean"] == pytest.approx(1, abs=1e-4)


@pytest.mark.slow
def test_an_adapter(run_on, servers):
    assert is_on_policy(run_on("lora", f"{GRPO} --lora-rank 2"))
    assert len(httpx.get(f"{servers('lora').url}/v1/models").json()["data"]) == 1


@pytest.mark.slow
def test_a_mixture_with_top_p_replays_supports_and_routes(run_on):
    rows = run_on("mixture", f"{GRPO} --top-p 0.7 --lr 1e-3 --eval-data prompts.jsonl")
    # Without the supports, each log-probability would be off by about log(0.7).
    assert is_on_policy(rows, bound=0.05)
    assert all(1 < row["support_size"] < 60 and row["routing_flip_frac"] < 0.2 for row in rows)
    assert all(0 <= row["routing_overruled_frac"] < 0.2 for row in rows)


@pytest.mark.slow
def test_an_agent_whose_records_have_no_prompt(run_on, cli):
    cli.write("tasks.jsonl", [{"topic": "a"}, {"topic": "b"}])
    cli.write(
        "agent.py",
        "from openai import OpenAI\n"
        "def play(record, base_url, api_key):\n"
        "    chat, messages = OpenAI(base_url=base_url, api_key=api_key).chat.completions, []\n"
        "    for _ in range(2):\n"
        "        messages.append({'role': 'user', 'content': record['topic']})\n"
        "        reply = chat.create(model='policy', messages=messages).choices[0].message\n"
        "        messages.append({'role': 'assistant', 'content': reply.content})\n"
        "    return sum(map(ord, reply.content or '')) % 7\n",
    )
    line = "grpo --data tasks.jsonl --agent agent.py:play --batch-size 2 --group-size 3 --max-new-tokens 3 --steps 2"
    rows = run_on("full", f"{line} --max-length 200")
    assert is_on_policy(rows) and all(row["turns"] == 2 for row in rows)


@pytest.mark.slow
def test_a_lag(run_on, cli):
    rows = run_on("full", f"{GRPO} --steps 3 --lag 1")
    assert is_on_policy(rows[:1]) and all(row["mismatch_abs"] > 1e-2 for row in rows[1:])
    assert {row["step"]: row["version"] for row in cli.rows("run/samples.jsonl")} == {1: 0, 2: 0, 3: 1}


@pytest.mark.slow
def test_distillation(run_on, tmp_path):
    teacher = tiny.save(tmp_path / "teacher", seed=1, **SIZES)
    line = f"distill --data prompts.jsonl --teacher {teacher} --max-new-tokens 4 --steps 2 --lr 1e-3"
    assert is_on_policy(run_on("full", f"{line} --objective distill_sampled"))


@pytest.fixture
def replies(monkeypatch):
    """Records each reply's server and seed. A test may add to `before`, by the number of a request."""
    generate, log = VLLMClient.generate, type("Log", (list,), {"before": {}, "requests": 0})()

    async def logged(client, prompt, settings, seed, images):
        log.requests += 1
        log.before.get(log.requests, lambda: None)()
        reply = await generate(client, prompt, settings, seed, images)
        log.append((client.connection.url, tuple(seed)))
        return reply

    monkeypatch.setattr(VLLMClient, "generate", logged)
    return log


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "options"), [("full", ""), ("lora", "--lora-rank 2")])
def test_a_server_that_restarts_in_mid_run_is_loaded_again(run_on, servers, replies, cli, kind, options):
    server = servers(kind)
    replies.before[9] = lambda: (server.kill(), server.start())  # in the second rollout
    assert is_on_policy(run_on(kind, f"{GRPO} --steps 3 {options}"))
    assert "is back, and holds the current weights" in cli.stderr
    assert set(Counter(seed for _, seed in replies).values()) == {1}


@pytest.mark.slow
def test_with_one_of_two_servers_killed_in_mid_rollout_every_episode_is_played_once(servers, replies, cli):
    first, second = servers("full"), servers("second")
    write_files(cli)
    cli.model = first.model
    replies.before[12] = second.kill  # the last request of the second rollout, while the others are open
    line = f"{GRPO} --steps 3 --max-new-tokens 12"
    assert is_on_policy(cli.run(f"{line} --sampler-url {first.url} {second.url}"))
    assert "The other servers take over" in cli.stderr

    episodes = cli.rows("run/samples.jsonl")
    assert len(replies) == len({seed for _, seed in replies}) == len(episodes) == 15
    servers_of_group = {seed[2:4]: {url for url, other in replies if other[2:4] == seed[2:4]} for _, seed in replies}
    assert [servers_of_group[0, 0], servers_of_group[0, 1]] == [{first.url}, {second.url}]
    assert servers_of_group[2, 0] == {first.url}
    cli.run(f"{line} --sampler-url {first.url}", output="alone")
    assert [row["completion_ids"] for row in cli.rows("alone/samples.jsonl")] == [e["completion_ids"] for e in episodes]


# Several hosts, and vLLM's own transfer


def on_two_hosts(cli, line, before=lambda rank: None):
    """Run on two hosts of two ranks. Return each rank's replies, by server and seed, and the bytes that it has sent."""

    def work(rank):
        generate, replies = VLLMClient.generate, []

        async def logged(client, prompt, settings, seed, images):
            reply = await generate(client, prompt, settings, seed, images)
            replies.append((client.connection.url, tuple(seed)))
            return reply

        os.environ["LOCAL_WORLD_SIZE"], VLLMClient.generate, nccl.NCCLGroup, Sender.sent = "2", logged, Sender, 0
        before(rank)
        assert cli.call(f"{line} --output run") == 0, cli.stderr
        return replies, Sender.sent

    return zip(*on_ranks(4, work), strict=True)


@pytest.mark.slow
@pytest.mark.parametrize("more", ["--expert-parallel 2", "--lora-rank 2 --lag 1"])
def test_each_host_plays_its_groups_and_sends_the_weights_to_its_server(servers, cli, more):
    both = servers("sent"), servers("sent too")
    write_files(cli).model = both[0].model
    line = f"{GRPO} --batch-size 3 --steps 3 {more} --sampler-url {both[0].url} {both[1].url}"
    replies, sent = on_two_hosts(cli, line)

    rows = cli.rows("run/metrics.jsonl")
    assert is_on_policy(rows[:1] if "--lag" in more else rows) and not (cli.path / "run/sampler").exists()
    assert [len(own) for own in replies] == [9, 0, 18, 0] and len({seed for own in replies for _, seed in own}) == 27
    versions, model_bytes = 2 if "--lag" in more else 3, sum(x.nbytes for x in model_of("sent").parameters())
    assert sent == (versions * model_bytes, 0, versions * model_bytes, 0)


@pytest.mark.slow
def test_an_adapter_that_is_sent_merged_is_the_one_that_trains(servers, cli, monkeypatch):
    monkeypatch.setattr(nccl, "NCCLGroup", Sender)
    write_files(cli).model = servers("sent").model
    assert is_on_policy(cli.run(f"{GRPO} --steps 3 --lora-rank 2 --sampler-url {servers('sent').url}"))
    assert "cannot be merged" in cli.error(
        f"{GRPO} --lora-rank 2 --lora-targets embed_tokens --sampler-url {servers('sent').url}"
    )


@pytest.mark.slow
def test_two_hosts_share_servers_that_load_files(servers, cli):
    write_files(cli).model = servers("lora").model
    replies, _ = on_two_hosts(cli, f"{GRPO} --lora-rank 2 --sampler-url {servers('lora').url}")
    assert is_on_policy(cli.rows("run/metrics.jsonl")) and [len(own) for own in replies] == [3, 0, 6, 0]
    assert len(httpx.get(f"{servers('lora').url}/v1/models").json()["data"]) == 1


@pytest.mark.slow
def test_a_server_that_dies_in_mid_transfer_leaves_the_episodes_as_they_were(servers, cli, monkeypatch):
    first, second = servers("sent"), servers("sent too")
    send, layers = WeightTransfer.send, Counter()

    async def fatal(transfer, weights):
        layers[transfer._connection.url] += 1
        if transfer._connection.url == second.url and layers[second.url] == 9:  # in the second transfer
            second.kill()
        await send(transfer, weights)

    monkeypatch.setattr(nccl, "NCCLGroup", Sender)
    monkeypatch.setattr(WeightTransfer, "send", fatal)
    write_files(cli).model = first.model
    assert is_on_policy(cli.run(f"{GRPO} --steps 3 --sampler-url {first.url} {second.url}"))
    assert "The other servers take over" in cli.stderr
    cli.run(f"{GRPO} --steps 3 --sampler-url {first.url}", "alone")
    ours, theirs = ([row["completion_ids"] for row in cli.episodes(run)] for run in ("run", "alone"))
    assert ours == theirs


@pytest.mark.slow
def test_a_server_that_restarts_between_two_transfers_gets_the_second(servers, cli, monkeypatch):
    server, describe, calls = servers("sent"), vllm_sampler.describe_weights, itertools.count()

    def after_a_restart(*arguments):
        if next(calls) == 1:
            server.kill(), server.start()
        return describe(*arguments)

    monkeypatch.setattr(nccl, "NCCLGroup", Sender)
    monkeypatch.setattr(vllm_sampler, "describe_weights", after_a_restart)
    write_files(cli).model = server.model
    assert is_on_policy(cli.run(f"{GRPO} --sampler-url {server.url}"))


# --start-vllm


@pytest.fixture
def start_vllm(request, cli):
    write_files(cli)
    before = set(psutil.Process().children(recursive=True))
    yield f"--start-vllm {request.config.getoption('--vllm') or stand_in_executable(cli.path)}"
    assert set(psutil.Process().children(recursive=True)) <= before


@pytest.mark.parametrize("more", ["--train-tower all", "--lora-rank 2 --image-options do_image_splitting=false"])
def test_images(request, cli, start_vllm, more):
    if not request.config.getoption("--vllm"):
        pytest.skip("the stand-in reads no images")
    cli.model = seeing.Seer("idefics3", cli.path / "model", **SIZES).folder
    seeing.draw(cli.path)
    cli.write("prompts.jsonl", [{"prompt": turns, "images": images} for turns, images, _ in seeing.PROMPTS])
    line = "grpo --data prompts.jsonl --reward rewards.py:token_sum --group-size 2 --max-new-tokens 3 --batch-size 6"
    rows = cli.run(f"{line} --steps 3 --lr 1e-2 --train-on-truncated --track-mismatch {more} {start_vllm}")
    assert all(row["grad_norm"] > 0 and row["mismatch_k3"] < 1e-7 for row in rows)


@pytest.mark.slow
def test_a_tiny_model_learns_a_task_through_a_server_that_the_run_starts(cli, start_vllm):
    cli.model = tiny.save(cli.path / "model", **SIZES)
    cli.write("kinds.jsonl", [{"prompt": "Digit: 7"}, {"prompt": "Capital: Q"}])
    cli.write(
        "kind.py",
        "def same(prompts, completions, **_):\n"
        "    return [float(c.isdigit() if 'Digit' in p else c.isupper() and len(c) == 1)\n"
        "            for p, c in zip(prompts, completions)]\n",
    )
    line = "grpo --data kinds.jsonl --reward kind.py:same --batch-size 2 --group-size 16 --max-new-tokens 1"
    rows = cli.run(f"{line} --steps 25 --lr 2e-3 --top-p 0.98 {start_vllm}")
    rewards = [row["reward"] for row in rows]
    print("rewards", rewards)
    assert fmean(rewards[:2]) < 0.35 and fmean(rewards[-5:]) > 0.8
    assert all(row["mismatch_abs"] < 1e-4 for row in rows)


@pytest.mark.slow
def test_a_started_server_takes_an_adapter_and_answers_nobody_else(cli, start_vllm, request):
    is_mixture = not request.config.getoption("--vllm")  # on a CPU, the real engine takes no adapter for a mixture
    family, sizes, _ = KINDS["mixture" if is_mixture else "lora"]
    cli.model = tiny.save(cli.path / "model", family, **sizes)
    cli.write(
        "knock.py",
        "import httpx, psutil\n"
        "def status(completion_ids, **_):\n"
        "    commands = [child.cmdline() for child in psutil.Process().children()]\n"
        f"    port = [words[words.index('--port') + 1] for words in commands if '{os.getpid()}' in words][0]\n"
        "    code = httpx.get(f'http://127.0.0.1:{port}/weight_info').status_code\n"
        "    return [code + ids[0] / 100 for ids in completion_ids]\n",
    )
    line = re.sub(r"--reward \S+", "--reward knock.py:status", GRPO)
    rows = cli.run(f"{line} --lr 1e-3 --lora-rank 2 --dtype bfloat16 {start_vllm}")
    assert is_on_policy(rows, bound=0.05) and all(int(row["reward"]) == 401 for row in rows)
    assert not is_mixture or all(row["routing_flip_frac"] < 0.2 for row in rows)

"""How a run meets a vLLM server that misbehaves or has the wrong flags. The stand-in can be made to do both."""

import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import suppress
from types import SimpleNamespace

import psutil
import pytest
import tiny
import torch
from command_lines import with_overrides
from runs import RL, command, wait_for_steps, write_files
from safetensors.torch import load_file
from vllm_server import GENERATE, Refusal, StandIn
from vllm_servers import FLAGS, client_of, gap, is_on_policy, published, sample, stand_in_executable

from isograd import InputError, Sampling
from isograd.engine.policy import Policy
from isograd.sampling.vllm import connection, launch
from isograd.sampling.vllm.limits import AdapterShape, Limits, Needs

GRPO = f"grpo {RL} --batch-size 2 --group-size 3 --max-new-tokens 6 --temperature 0.7 --lr 1e-2"


@pytest.fixture
def serve(cli):
    servers = []

    def start(flags="--enable-lora", api_key=None):
        servers.append(StandIn([str(cli.model), *f"{FLAGS} {flags}".split()], api_key))
        servers[-1].line = f"{GRPO} --steps 3 --sampler-url {servers[-1].url}"
        return servers[-1]

    write_files(cli)
    yield start
    for server in servers:
        server.kill()


@pytest.fixture
def weights(tmp_path):
    return lambda seed=0: published(tiny.model(seed=seed), tmp_path / f"weights-{seed}")


def failing(status, message, *routes):
    def fail(route, _):
        if route in routes or not routes:
            raise Refusal(status, message)

    return fail


# Whose weights the server holds


def test_each_load_of_each_attempt_has_its_own_cache_salt(cli, serve):
    server = serve()
    cli.run(f"{server.line} --steps 2 --save-every 2")
    assert is_on_policy(cli.run(f"{server.line} --resume"))
    assert len({request.cache_salt for request in server.started}) == 3


@pytest.mark.slow
@pytest.mark.parametrize("options", ["", "--lora-rank 2"])
def test_a_run_stops_if_another_replaces_the_weights_in_the_middle_of_a_reply(cli, serve, options):
    server = serve("--enable-lora --max-num-seqs 1")

    def take_over(_, tokens):
        if len(server.started) > 9 and len(tokens) == 1:  # the second rollout's first reply is the ninth request
            server.weight_version, server.before_token = "isograd-another", lambda *_: None

    server.before_token = take_over
    assert "Full training needs a server to itself" in cli.error(f"{server.line} {options} --output run")
    assert len(cli.rows("run/metrics.jsonl")) == 1
    if options:
        assert "the adapter belongs on: restart it" in cli.error(f"{server.line} {options} --output run --resume")
    else:
        assert is_on_policy(cli.run(f"{server.line} --resume"))


def test_if_two_loads_cross_neither_run_samples(serve, weights):
    server, overtaking, other = serve(), [], weights(1)

    def overtake(route, _):
        if route == "/collective_rpc":
            server.before_request = lambda *_: None
            overtaking.append(client_of(server, other))

    server.before_request = overtake
    with pytest.raises(InputError, match="another run"):
        client_of(server, weights())
    with pytest.raises(InputError, match="another run"):
        sample(overtaking[0], max_new_tokens=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--lr 1e-3", "still holds old weights"),
        ("--lr 1e-1", "does not hold the trainer's weights"),
        ("--lora-rank 2 --lr 1e-3", "still holds old weights"),
    ],
)
def test_a_server_that_does_not_load_the_weights_is_caught(cli, serve, options, message):
    server = serve()
    server.ignores_reloads = True
    assert message in cli.error(f"{server.line} {options}")


def test_weights_are_written_once_and_each_server_is_verified(cli, serve, monkeypatch):
    exports, export = [], Policy.export
    monkeypatch.setattr(Policy, "export", lambda *arguments: exports.append(export(*arguments)))
    first, second = serve(), serve()
    assert is_on_policy(cli.run(f"{first.line} {second.url} --steps 2"))
    assert len(exports) == 2 + 1  # and the run's own model
    assert [server.routes_called.count("/collective_rpc") for server in (first, second)] == [2, 2]
    second.ignores_reloads = True
    assert "does not hold the trainer's weights" in cli.error(f"{first.line} {second.url} --lr 0.1")


@pytest.mark.slow
def test_two_ranks_send_their_weights_and_share_the_samples_with_their_supports_and_routes(cli, serve):
    cli.model = tiny.save(cli.path / "moe", "qwen3_moe")
    server = serve("--return-sampling-mask --enable-return-routed-experts")
    assert command(cli, 2, f"{server.line} --top-k 5 --replay-routes", "run") == [0, 0]
    rows = cli.rows("run/metrics.jsonl")
    assert is_on_policy(rows) and all(row["routing_flip_frac"] == 0 and row["support_size"] == 5 for row in rows)
    assert len(server.started) == 3 + 5 * 3  # a probe for each step, and a group for each of five prompts


def test_a_tie_for_the_likeliest_token_is_not_taken_for_raw_logprobs(serve, tmp_path):
    model = tiny.model(tie_word_embeddings=False)
    with torch.no_grad():
        model.lm_head.weight[48:] = model.lm_head.weight[:48]
    client = client_of(serve(), published(model, tmp_path / "tied"))
    assert sample(client, max_new_tokens=1, top_k=1)[0].logprobs == pytest.approx([-0.693147], abs=1e-5)


def test_routes_that_are_not_the_models_are_refused_and_missing_ones_are_named(cli, serve, monkeypatch):
    cli.model = tiny.save(cli.path / "moe", "qwen3_moe")
    assert "routing_flip_frac" not in cli.run(f"{serve('--dtype bfloat16').line} --steps 1")[0]
    assert "It needs --enable-return-routed-experts" in cli.stderr
    assert "--enable-return-routed-experts" in cli.error(f"{serve().line} --replay-routes")
    monkeypatch.setattr("numpy.copyto", lambda *_: None)  # so the stand-in reports expert 0 throughout
    assert "choices of experts differ" in cli.error(serve("--dtype bfloat16 --enable-return-routed-experts").line)


# Time-outs, retries and lost servers


@pytest.mark.slow
def test_long_replies_and_a_long_queue_outlast_the_timeout(serve, weights, monkeypatch):
    server, heard, parse = serve("--max-num-seqs 1"), [], connection.Connection._parse

    def noted(*arguments):
        heard.extend(events := parse(*arguments))
        return events

    # The client's clock moves only with the events that it reads, so a busy machine cannot look like silence.
    monkeypatch.setattr(connection.Connection, "_parse", noted)
    monkeypatch.setattr(connection, "time", SimpleNamespace(monotonic=lambda: 0.03 * len(heard)))
    client = client_of(server, weights(), timeout=1.5)
    server.before_token = lambda *_: time.sleep(0.03)
    samples = sample(client, 2, max_new_tokens=56, stop_tokens=())
    assert [len(s.tokens) for s in samples] == [56, 56]
    assert len(server.started) == 1 + 2


@pytest.mark.slow
def test_a_silent_server_is_not_asked_again_and_another_takes_over(cli, serve):
    server, release = serve(), threading.Event()
    server.ignores_reloads = True
    server.before_token = lambda request, _: request.max_tokens > 1 and release.wait()
    try:
        assert "raise --sampler-timeout" in cli.error(f"{server.line} --sampler-timeout 6")
        assert set(Counter(request.seed for request in server.started).values()) == {1}
        assert is_on_policy(cli.run(f"{server.line} {serve().url} --sampler-timeout 6 --steps 1"))
    finally:
        release.set()


def test_a_request_that_fails_is_sent_again(serve, weights):
    server = serve()
    client = client_of(server, weights())
    expected = sample(client, max_new_tokens=12, stop_tokens=())

    def fail_in_the_stream(_, tokens):
        if len(tokens) == 10:
            server.before_token = lambda *_: None
            raise Refusal(500, "Internal server error")

    def fail_at_once(*_):
        server.before_request = lambda *_: None
        raise Refusal(503, "Service Unavailable")

    server.before_request, server.before_token = fail_at_once, fail_in_the_stream
    (again,) = sample(client, max_new_tokens=12, stop_tokens=())
    assert again.tokens == expected[0].tokens
    assert gap(tiny.model(), [again]) < 1e-5


@pytest.mark.slow
def test_a_server_that_is_down_at_the_start_is_reported(cli, serve):
    server = serve()
    server.before_request = failing(503, "Service Unavailable")
    assert "4 times (503" in cli.error(f"{serve().line} {server.url}")


@pytest.mark.slow
def test_a_run_whose_only_server_stays_away_saves_and_ends(cli, serve, monkeypatch):
    server = serve()
    monkeypatch.setattr(connection, "time", SimpleNamespace(monotonic=lambda: 0))  # A slow load is then no silence.
    server.before_token = lambda *_: len(server.started) >= 9 and not server.is_dead and server.kill()
    assert "No server came back within 4 s" in cli.error(f"{server.line} --sampler-timeout 4 --output run")
    assert len(cli.run(f"{serve().line} --resume")) == 3


@pytest.mark.slow
def test_a_lost_server_rejoins_at_a_later_load(cli, serve):
    first, second = serve(), serve()
    second.before_request = lambda route, _: len(first.started) < 8 and failing(500, "", "/collective_rpc")(route, _)
    assert is_on_policy(cli.run(f"{first.line} {second.url} --batch-size 3"))
    assert "take over" in cli.stderr and "is back" in cli.stderr and len(second.started) > 3


@pytest.mark.slow
def test_the_api_key_is_sent(cli, serve, monkeypatch):
    server = serve(api_key="made-up")
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    assert "Set VLLM_API_KEY" in cli.error(server.line)
    monkeypatch.setenv("VLLM_API_KEY", "made-up")
    assert is_on_policy(cli.run(f"{server.line}/v1/ --steps 1"))


# Limits

LORA = {"max_lora_rank": 16}


@pytest.mark.parametrize(
    ("config", "environment", "settings", "fix"),
    [
        ({}, {"VLLM_MAX_STOP_STRINGS": 1}, {"stop_strings": ("a", "b")}, "VLLM_MAX_STOP_STRINGS=2"),
        ({}, {"VLLM_MAX_STOP_TOKEN_IDS": 1}, {"stop_tokens": (1, 2, 3)}, "VLLM_MAX_STOP_TOKEN_IDS=3"),
        (
            {"model_config": {"skip_tokenizer_init": True}},
            {},
            {"stop_strings": ("a",)},
            "without --skip-tokenizer-init",
        ),
        ({}, {}, {"temperature": 0.005}, "raise --temperature"),
        ({"model_config": {"logits_processors": ["bias:Bias"]}}, {}, {}, "without --logits-processors"),
        ({"watermark_config": {"enforce": True}}, {}, {}, "without --watermark-config"),
        ({"lora_config": LORA | {"enable_embedding_modules": True}}, {}, {}, "without --enable-lora-embedding-modules"),
        ({"model_config": {"return_sampling_mask": True}}, {}, {}, "without --return-sampling-mask"),
    ],
)
def test_each_limit_on_sampling_names_its_fix(config, environment, settings, fix):
    (problem,) = Limits(512, config, environment).sampling_problems(Needs(Sampling(**settings), 64))
    assert fix in problem


@pytest.mark.parametrize(
    ("config", "updating", "adapter", "fix"),
    [
        ({"lora_config": LORA}, True, AdapterShape(513), "lower --lora-rank"),
        ({"lora_config": None}, True, AdapterShape(2), "--enable-lora --max-lora-rank 8"),
        ({"lora_config": LORA}, False, AdapterShape(2), "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"),
        ({"lora_config": LORA, "parallel_config": {"data_parallel_size": 2}}, False, AdapterShape(2), "for each"),
        (
            {"lora_config": LORA | {"target_modules": ["qkv_proj"]}},
            True,
            AdapterShape(2, ["o_proj", "v_proj"]),
            "o_proj",
        ),
        ({"lora_config": LORA}, True, AdapterShape(2, ["lm_head"]), "remove it from --lora-targets"),
    ],
)
def test_each_limit_on_adapters_names_its_fix(config, updating, adapter, fix):
    (problem,) = Limits(512, config, {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": updating}).adapter_problems(adapter)
    assert fix in problem


def test_all_that_a_server_lacks_is_said_at_once_before_the_weights_load_and_the_fixes_work(cli, serve):
    options = "--lora-rank 17 --top-p 0.9 --steps 1"
    server = serve("--enable-lora --max-model-len 21 --logprobs-mode raw_logprobs")
    message = cli.error(f"{server.line} {options}")
    fixes = ["--max-model-len 22", "--max-lora-rank 32", "--logprobs-mode processed_logprobs", "--return-sampling-mask"]
    assert all(fix in message for fix in fixes)
    assert not server.started and not (cli.path / "failed").exists()
    assert is_on_policy(cli.run(f"{serve(' '.join(['--enable-lora', *fixes])).line} {options}"))
    assert is_on_policy(cli.run(f"{serve('--max-model-len 21').line} --max-length 21 --steps 1", output="short"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "options", "fix"),
    [
        ("", "", "VLLM_SERVER_DEV_MODE=1"),
        ("", "--lora-rank 2", "with --enable-lora"),
        ("--enable-lora --logprobs-mode raw_logprobs", "--lora-rank 2", "--logprobs-mode processed_logprobs"),
        ("--enable-lora", "--lora-rank 2 --top-k 3", "--return-sampling-mask"),
        ("--enable-lora --return-sampling-mask", "--lora-rank 2", "or add --top-k"),
    ],
)
def test_without_its_development_routes_a_limit_is_found_at_the_first_rollout(cli, serve, flags, options, fix):
    server = serve(flags)
    routes = ("/server_info", "/collective_rpc", "/update_weight_version", "/weight_info")
    server.before_request = failing(404, "Not Found", *routes)
    message = cli.error(f"{server.line} {options}")
    assert "does not say how it was started" in message and fix in message.splitlines()[-1]
    assert not (cli.path / "failed" / "metrics.jsonl").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("status", "routes", "notice"),
    [
        (404, ["/update_weight_version", "/weight_info"], "does not say which weights"),
        (500, ["/server_info"], "status 500"),
    ],
)
def test_a_vllm_that_says_less_works_with_a_notice(cli, serve, status, routes, notice):
    server = serve()
    server.before_request = failing(status, "no", *routes)
    assert is_on_policy(cli.run(server.line))
    assert cli.stderr.count(notice) == 1 and "VLLM_SERVER_DEV_MODE" not in cli.stderr


def test_a_vllm_without_the_route_for_tokens_is_told_so(cli, serve):
    server = serve()
    server.before_request = failing(404, "Not Found", GENERATE)
    assert "vLLM 0.36 or later" in cli.error(server.line)


@pytest.mark.slow
def test_an_adapter_that_vllm_would_apply_in_part_or_not_at_all_is_refused(cli, serve, tmp_path):
    line = f"{serve().line} --lora-rank 2 --lora-targets embed_tokens v_proj"
    assert "--lora-target-modules embed_tokens v_proj" in cli.error(line)
    cli.model = tiny.save(tmp_path / "moe", "mixtral")
    assert "with --enable-mixed-moe-lora-format" in cli.error(f"{serve().line} --lora-rank 2")


# What is written for the server


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_weights_are_written_in_the_type_that_is_served(cli, serve, dtype):
    rows = cli.run(f"{serve(f'--dtype {dtype}').line} --steps 2")
    assert all(row["mismatch_abs"] < 0.05 for row in rows)
    for folder, expected in (("sampler", getattr(torch, dtype)), ("model", torch.float32)):
        assert {x.dtype for x in load_file(cli.path / "run" / folder / "model.safetensors").values()} == {expected}


@pytest.mark.slow
def test_the_value_head_stays_with_the_trainer(cli, serve):
    assert is_on_policy(cli.run(serve().line.replace("grpo", "ppo", 1)))
    assert (cli.path / "run" / "model" / "value_head.safetensors").exists()


# --start-vllm


def is_gone(log):
    pid = int(next(line for line in log.read_text().splitlines() if line.startswith("pid ")).split()[1])
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_server_that_cannot_start_shows_its_error(cli):
    write_files(cli)
    assert "is no program" in cli.error(f"{GRPO} --start-vllm nowhere/vllm")
    cli.write("vllm", "#!/bin/sh\necho 'ValueError: no kernel for this GPU'\nseq 100\nexit 3\n")
    os.chmod("vllm", 0o755)
    message = cli.error(f"{GRPO} --start-vllm ./vllm")
    assert "exit code 3" in message and "no kernel for this GPU" in message and "vllm.log" in message


@pytest.mark.slow
def test_on_a_shared_gpu_the_server_sleeps_whenever_the_trainer_works(cli, monkeypatch):
    write_files(cli)
    monkeypatch.setattr(launch, "place_beside", lambda *_: launch.Placement(None, memory_share=0.4))
    log, step, last_routes = cli.path / "run/vllm.log", Policy.step, []
    monkeypatch.setattr(Policy, "step", lambda *args: last_routes.append(log.read_text().split()[-1]) or step(*args))
    line = f"{GRPO} --steps 3 --lag 1 --eval-data prompts.jsonl --start-vllm {stand_in_executable(cli.path)}"
    assert is_on_policy(cli.run(line)[:1]) and is_gone(log)

    assert last_routes == ["/sleep"] * 3 and "--enable-sleep-mode --gpu-memory-utilization 0.4" in log.read_text()
    letters = {"/wake_up": "W", "/collective_rpc": "L", GENERATE: "g", "/sleep": "S"}
    order = "".join(letters.get(word, "") for word in log.read_text().split())
    assert re.fullmatch(r"Lg+S(WL?g+S)+", order)


@pytest.mark.parametrize(
    ("visible", "local_ranks", "index", "right"),
    [("4,6", 1, 0, ("6", None)), ("4,6", 1, 1, ("4", None)), ("4,6,7", 2, 0, ("7", None)), ("4,6", 2, 0, ("4", 0.45))],
)
def test_the_server_takes_a_spare_gpu_or_what_the_trainer_will_leave(monkeypatch, visible, local_ranks, index, right):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(local_ranks))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(visible.split(",")))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (70, 100))
    assert launch.place_beside(torch.device("cuda", index), bytes_to_come=20) == right


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["trainer", "server"])
def test_neither_the_server_nor_the_run_outlives_the_other(cli, victim):
    write_files(cli)
    line = f"{GRPO} --model {cli.model} --steps 1000 --output run --start-vllm {stand_in_executable(cli.path)}"
    run = subprocess.Popen(
        [sys.executable, "-m", "isograd", *with_overrides(line.split())], stderr=subprocess.PIPE, text=True
    )
    wait_for_steps(cli, "run", 1)
    (supervisor,) = psutil.Process(run.pid).children()
    (run if victim == "trainer" else supervisor.children()[0]).send_signal(signal.SIGKILL)
    _, said = run.communicate(timeout=60)
    deadline = time.monotonic() + 60
    while not is_gone(cli.path / "run/vllm.log"):
        assert time.monotonic() < deadline, "the server outlives the run"
        time.sleep(0.05)
    if victim == "server":
        assert run.returncode == 2 and "exit code 137" in said and "Continue with --resume" in said


@pytest.mark.slow
def test_a_signal_to_all_of_a_jobs_processes_ends_the_run_as_a_signal_does(cli):
    write_files(cli)
    line = f"{GRPO} --model {cli.model} --steps 1000 --output run --start-vllm {stand_in_executable(cli.path)}"
    run = psutil.Popen([sys.executable, "-m", "isograd", *with_overrides(line.split())])
    wait_for_steps(cli, "run", 1)
    for process in [run, *run.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):  # Its parent may have ended it already.
            process.terminate()
    assert run.wait(60) == 128 + signal.SIGTERM and list((cli.path / "run/checkpoints").glob("step-*"))

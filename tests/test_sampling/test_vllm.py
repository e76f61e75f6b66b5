"""`--sampler-url`, over a socket, against a stand-in for vLLM that samples from a real tiny model."""

import asyncio
import threading
import time
from collections import Counter

import pytest
import tiny
import torch
from runs import RL, command, write_files
from safetensors.torch import load_file
from vllm_server import Refusal, VLLMServer

from isograd import Engine, InputError, LanguageModel, Sampling
from isograd.engine.policy import Policy
from isograd.loading.pretrained import Pretrained
from isograd.sampling.vllm import VLLMSampler
from isograd.sampling.vllm.publisher import publish_weights

GRPO = f"grpo {RL} --batch-size 2 --group-size 3 --max-new-tokens 6 --temperature 0.7 --correction token --lr 1e-2"
PROMPT = [5, 6, 7, 8, 9, 10, 11]


@pytest.fixture
def serve(cli):
    servers = []

    def start(**flags):
        servers.append(VLLMServer(cli.model, **flags))
        servers[-1].line = f"{GRPO} --steps 3 --sampler-url {servers[-1].url}"
        return servers[-1]

    write_files(cli)
    yield start
    for server in servers:
        server.close()


def client_of(server, folder, timeout=30, lora=False):
    client = VLLMSampler(server.url, timeout)
    client.reload(folder, lora=lora)
    return client


def sample(client, count=1, **settings):
    async def together():
        return await asyncio.gather(*(client.generate(PROMPT, Sampling(**settings), seed) for seed in range(count)))

    return asyncio.run(together())


def gap(model, samples, temperature=1.0):
    """The largest difference from the log-probabilities of a stock model, one sequence at a time."""
    gaps = []
    for s in samples:
        logits = model(torch.tensor([PROMPT + s.tokens])).logits[0, len(PROMPT) - 1 : -1] / temperature
        gaps.append(logits.log_softmax(-1)[range(len(s.tokens)), s.tokens] - torch.tensor(s.logprobs))
    return torch.cat(gaps).abs().max().item()


def is_on_policy(rows):
    return len(rows) > 0 and all(row["mismatch_abs"] < 1e-5 and row["grad_norm"] > 0 for row in rows)


def saved_adapter(folder, seed):
    model = tiny.model()
    torch.manual_seed(seed)
    model = tiny.with_lora(model, ["k_proj", "v_proj"])
    model.save_pretrained(folder)
    return model


# The prefix cache, and whose weights the server holds


def test_the_stand_ins_cache_goes_stale(serve, tmp_path):
    server = serve()

    def first_logprob(**options):
        (choice,) = server.complete(prompt=PROMPT, max_tokens=1, temperature=0, logprobs=0, **options)["choices"]
        return choice["logprobs"]["token_logprobs"][0]

    first_logprob()
    server.collective_rpc("reload_weights", {"weights_path": tiny.save(tmp_path / "new", seed=1)})
    right = tiny.model(seed=1)(torch.tensor([PROMPT])).logits[0, -1].log_softmax(-1).max().item()
    assert abs(first_logprob() - right) > 0.01
    assert first_logprob(prompt_logprobs=0) == pytest.approx(right, abs=1e-5)
    assert first_logprob(cache_salt="new") == pytest.approx(right, abs=1e-5)


@pytest.mark.parametrize("options", ["--eval-data prompts.jsonl", "--lora-rank 2"])
def test_each_rollout_comes_from_the_current_weights_on_a_busy_server(cli, serve, options):
    server = serve(max_num_seqs=1)
    server.running = 1  # another client's request, so that vLLM refuses to empty its cache
    assert is_on_policy(cli.run(f"{server.line} {options}"))
    assert server.cache_hits > 0, "a group should still share its prompt"


@pytest.mark.slow
def test_a_resumed_run_and_a_second_run_do_not_meet_the_cache_of_the_first(cli, serve):
    server = serve()
    server.running = 1
    cli.run(f"{server.line} --steps 2 --save-every 2")
    assert is_on_policy(cli.run(f"{server.line} --resume")[2:])
    assert is_on_policy(cli.run(f"{server.line} --lr 3e-2", output="second"))  # the same seed, and the same versions


def test_two_adapters_share_a_server(serve, tmp_path):
    server = serve()
    server.running = 1
    clients = [VLLMSampler(server.url, 30) for _ in range(2)]
    for version in range(2):
        models = [saved_adapter(tmp_path / str(run), seed=2 * version + run) for run in range(2)]
        for run, client in enumerate(clients):
            client.reload(tmp_path / str(run), lora=True)
        for client, model in zip(clients, models, strict=True):
            assert gap(model, sample(client, max_new_tokens=4)) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("options", ["", "--lora-rank 2"])
def test_a_run_stops_if_another_replaces_the_weights_in_the_middle_of_a_reply(cli, serve, tmp_path, options):
    server, other = serve(max_num_seqs=1), tiny.save(tmp_path / "other", seed=1)

    def take_over(_, tokens):
        if len(server.started) > 9 and len(tokens) == 1:  # the second rollout's first reply is the ninth request
            server.before_token = lambda *_: None
            client_of(server, other)

    server.before_token = take_over
    assert "Full training needs a server to itself" in cli.error(f"{server.line} {options} --output run")
    assert len(cli.rows("run/metrics.jsonl")) == 1
    if options:
        assert "the adapter belongs on: restart it" in cli.error(f"{server.line} {options} --output run --resume")
    else:
        assert is_on_policy(cli.run(f"{server.line} --resume"))


def test_if_two_loads_cross_neither_run_samples(serve, cli, tmp_path):
    server, overtaking = serve(), []

    def overtake(route, _):
        if route == "/collective_rpc":
            server.before_request = lambda *_: None
            overtaking.append(client_of(server, tiny.save(tmp_path / "other", seed=1)))

    server.before_request = overtake
    with pytest.raises(InputError, match="another run"):
        client_of(server, cli.model)
    with pytest.raises(InputError, match="another run"):
        sample(overtaking[0], max_new_tokens=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--lr 1e-3", "still holds old weights"),
        ("--lr 1e-1", "does not hold the trainer's weights"),
        ("--lora-rank 2", "still holds old weights"),
    ],
)
def test_a_server_that_does_not_load_the_weights_is_caught(cli, serve, options, message):
    server = serve()
    server.ignores_reloads = True
    assert message in cli.error(f"{server.line} {options}")


@pytest.mark.slow
def test_two_ranks_send_their_weights_and_share_the_samples(cli, serve):
    server = serve()
    assert command(cli, 2, server.line, "run") == [0, 0]
    assert is_on_policy(cli.rows("run/metrics.jsonl"))
    assert len(server.started) == 3 + 5 * 3  # a probe for each step, and a group for each of five prompts


# What is sampled


@pytest.mark.parametrize(
    "flags",
    [
        {"generation_config": {"presence_penalty": 1.5}},
        {"override_generation_config": {"frequency_penalty": 0.5}},
        {"generation_config": {"temperature": 0.6, "top_k": 5, "top_p": 0.8, "min_p": 0.1, "repetition_penalty": 1.3}},
        {"generation_config": {"eos_token_id": list(range(3, 50))}},
        {"watermark_config": {}},
    ],
)
def test_no_default_of_the_server_reaches_a_sample(cli, serve, flags):
    samples = sample(client_of(serve(**flags), cli.model), max_new_tokens=20, temperature=0.9, stop_tokens=())
    assert len(samples[0].tokens) == 20
    assert gap(tiny.model(), samples, temperature=0.9) < 1e-5


def test_top_k_and_top_p_arrive(cli, serve):
    samples = sample(client_of(serve(), cli.model), 8, max_new_tokens=1, temperature=0.5, top_k=10, top_p=0.6)
    logits, tokens = (tiny.model()(torch.tensor([PROMPT])).logits[0, -1] / 0.5).topk(10)
    kept = int((logits.softmax(-1).cumsum(0) < 0.6).sum()) + 1
    expected = dict(zip(tokens.tolist(), logits[:kept].log_softmax(-1).tolist(), strict=False))
    assert 1 < kept < 10
    assert [s.logprobs[0] for s in samples] == pytest.approx([expected[s.tokens[0]] for s in samples], abs=1e-5)


@pytest.mark.parametrize(("stop", "length"), [("<|start|>", 3), ("<|start|><|pad|>", 4), ("b<|st", 3), ("ab", 2)])
def test_a_stop_string_may_hold_special_tokens(cli, serve, stop, length):
    server = serve()
    script = tiny.tokenizer().encode("ab<|start|><|pad|>cd")
    server.processed = lambda logits, _, tokens: torch.eye(len(logits))[script[len(tokens)]].log()
    (reply,) = sample(client_of(server, cli.model), max_new_tokens=len(script), stop_strings=(stop,))
    assert (reply.tokens, reply.stopped) == (script[:length], True)


def test_a_tie_for_the_likeliest_token_is_not_taken_for_raw_logprobs(serve, tmp_path):
    model = tiny.model(tie_word_embeddings=False)
    with torch.no_grad():
        model.lm_head.weight[48:] = model.lm_head.weight[:48]
        expected = model(torch.tensor([PROMPT])).logits[0].log_softmax(-1)[range(len(PROMPT) - 1), PROMPT[1:]]
    model.save_pretrained(tmp_path / "tied")
    client = client_of(serve(), tmp_path / "tied")
    client.verify(PROMPT, expected.numpy())
    assert sample(client, max_new_tokens=1, top_k=1)[0].logprobs == pytest.approx([-0.693147], abs=1e-5)


# Time-outs and retries


@pytest.mark.slow
def test_long_replies_and_a_long_queue_outlast_the_timeout(cli, serve):
    server = serve(max_num_seqs=1)
    server.ignores_reloads = True  # so that no load comes near the time-out
    client = client_of(server, cli.model, timeout=1.5)
    server.before_token = lambda *_: time.sleep(0.03)
    samples = sample(client, 2, max_new_tokens=56, stop_tokens=())
    assert [len(s.tokens) for s in samples] == [56, 56]
    assert len(server.started) == 2


@pytest.mark.slow
def test_a_request_that_times_out_is_not_sent_again(cli, serve):
    server, release = serve(), threading.Event()
    server.ignores_reloads = True
    server.before_token = lambda request, _: request.max_tokens > 1 and release.wait(30)
    try:
        assert "raise --sampler-timeout" in cli.error(f"{server.line} --sampler-timeout 1.5")
    finally:
        release.set()
    assert set(Counter(request.seed for request in server.started).values()) == {1}


def test_a_request_that_fails_is_sent_again(cli, serve):
    server = serve()
    client = client_of(server, cli.model)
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
def test_a_server_that_is_down_is_reported(cli, serve):
    server = serve()

    def fail(*_):
        raise Refusal(503, "Service Unavailable")

    server.before_request = fail
    assert "4 times (503" in cli.error(server.line)


@pytest.mark.slow
def test_the_api_key_is_sent(cli, serve, monkeypatch):
    server = serve(api_key="made-up")
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    assert "Set VLLM_API_KEY" in cli.error(server.line)
    monkeypatch.setenv("VLLM_API_KEY", "made-up")
    assert is_on_policy(cli.run(f"{server.line}/v1/ --steps 1"))


# Limits

FIVE_STOPS = "--stop aa bb cc dd ee"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "options", "fix"),
    [
        ({}, "--lora-rank 17", "--max-lora-rank 32"),
        ({}, "--lora-rank 513", "lower --lora-rank"),
        ({"enable_lora": False}, "--lora-rank 2", "--enable-lora --max-lora-rank 8"),
        ({"VLLM_ALLOW_RUNTIME_LORA_UPDATING": False}, "--lora-rank 2", "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"),
        ({"enable_lora_embedding_modules": True}, "", "without --enable-lora-embedding-modules"),
        ({}, FIVE_STOPS, "VLLM_MAX_STOP_STRINGS=5"),
        ({"VLLM_MAX_STOP_TOKEN_IDS": 3}, "", "VLLM_MAX_STOP_TOKEN_IDS="),
        ({"skip_tokenizer_init": True}, "--stop a", "without --skip-tokenizer-init"),
        ({"max_model_len": 21}, "--batch-size 1", "--max-model-len 22"),  # the prompt of the second step has 16 tokens
        ({}, "--temperature 0.005", "raise --temperature"),
        ({"logprobs_mode": "raw_logprobs"}, "", "--logprobs-mode processed_logprobs"),
        ({"override_generation_config": {"max_new_tokens": 5}}, "", "--override-generation-config"),
        ({"logits_processors": ["bias:Bias"]}, "", "without --logits-processors"),
        ({"watermark_config": {"enforce": True}}, "", "without --watermark-config"),
    ],
)
def test_a_limit_is_found_before_the_weights_load(cli, serve, flags, options, fix):
    server = serve(**flags)
    assert fix in cli.error(f"{server.line} {options}")
    assert not server.started
    assert not (cli.path / "failed").exists()


def test_all_that_a_server_lacks_is_said_at_once_and_the_fixes_work(cli, serve):
    options = f"--lora-rank 17 {FIVE_STOPS} --steps 1"
    message = cli.error(f"{serve(max_model_len=21).line} {options}")
    assert all(fix in message for fix in ("--max-model-len 22", "--max-lora-rank 32", "VLLM_MAX_STOP_STRINGS=5"))
    assert is_on_policy(cli.run(f"{serve(max_model_len=22, max_lora_rank=32, VLLM_MAX_STOP_STRINGS=5).line} {options}"))
    assert is_on_policy(cli.run(f"{serve(max_model_len=21).line} --max-length 21 --steps 1", output="short"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "options", "fix"),
    [
        ({}, "", "VLLM_SERVER_DEV_MODE=1"),
        ({}, "--lora-rank 17", "--max-lora-rank"),
        ({"enable_lora": False}, "--lora-rank 2", "with --enable-lora"),
        ({"VLLM_ALLOW_RUNTIME_LORA_UPDATING": False}, "--lora-rank 2", "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"),
        ({}, f"--lora-rank 2 {FIVE_STOPS}", "VLLM_MAX_STOP_STRINGS"),
        ({"VLLM_MAX_STOP_TOKEN_IDS": 3}, "--lora-rank 2", "VLLM_MAX_STOP_TOKEN_IDS"),
        ({"logprobs_mode": "raw_logprobs"}, "--lora-rank 2", "--logprobs-mode processed_logprobs"),
        ({"override_generation_config": {"max_new_tokens": 2}}, "--lora-rank 2", "--override-generation-config"),
    ],
)
def test_without_its_development_routes_a_limit_is_found_at_the_first_rollout(cli, serve, flags, options, fix):
    message = cli.error(f"{serve(VLLM_SERVER_DEV_MODE=False, **flags).line} {options}")
    assert "does not say how it was started" in message
    assert fix in message.splitlines()[-1]
    assert not (cli.path / "failed" / "metrics.jsonl").exists()


@pytest.mark.slow
def test_a_vllm_without_weight_versions_works_with_a_notice(cli, serve):
    server = serve()
    server.missing_routes = ("/update_weight_version", "/weight_info")
    assert is_on_policy(cli.run(server.line))
    assert cli.stderr.count("does not say which weights") == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("served", "targets", "fix"),
    [
        (None, "embed_tokens v_proj", "--lora-target-modules embed_tokens v_proj"),
        (["qkv_proj"], "o_proj v_proj", "--lora-target-modules o_proj v_proj"),
        (None, "lm_head", "remove it from --lora-targets"),
    ],
)
def test_an_adapter_that_vllm_would_apply_in_part_is_refused(cli, serve, served, targets, fix):
    assert fix in cli.error(f"{serve(lora_target_modules=served).line} --lora-rank 2 --lora-targets {targets}")


@pytest.mark.slow
def test_an_adapter_on_experts_needs_the_flag_for_fused_weights(cli, serve, tmp_path):
    cli.model = tiny.save(tmp_path / "moe", "mixtral")
    assert "with --enable-mixed-moe-lora-format" in cli.error(f"{serve().line} --lora-rank 2")
    assert is_on_policy(cli.run(f"{serve(enable_mixed_moe_lora_format=True).line} --lora-rank 2 --steps 2"))


# What is written for the server


def test_weights_are_written_once_and_each_server_is_reloaded_and_verified(cli, serve, tmp_path, monkeypatch):
    model = LanguageModel(tiny.model(seed=1))
    engine = Engine(model, torch.optim.SGD(model.parameters(), lr=0.1))
    policy = Policy(engine, dict(model.named_parameters()), False, Pretrained(str(cli.model)))
    exports, export = [], policy.export
    monkeypatch.setattr(policy, "export", lambda *args: exports.append(export(*args)))

    clients = [VLLMSampler(serve().url, 30) for _ in range(2)]
    publish_weights(policy, tiny.tokenizer(), tmp_path / "sampler", clients, PROMPT)
    assert len(exports) == 1
    for client in clients:
        assert gap(tiny.model(seed=1), sample(client, max_new_tokens=4)) < 1e-5

    stale = serve()
    stale.ignores_reloads = True
    with pytest.raises(InputError, match="does not hold the trainer's weights"):
        publish_weights(policy, tiny.tokenizer(), tmp_path / "sampler", [*clients, VLLMSampler(stale.url, 30)], PROMPT)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_weights_are_written_in_the_type_that_is_served(cli, serve, dtype):
    rows = cli.run(f"{serve(dtype=dtype).line} --steps 2")
    assert all(row["mismatch_abs"] < 0.05 for row in rows)
    for folder, expected in (("sampler", dtype), ("model", torch.float32)):
        assert {x.dtype for x in load_file(cli.path / "run" / folder / "model.safetensors").values()} == {expected}


@pytest.mark.slow
def test_the_value_head_stays_with_the_trainer(cli, serve):
    assert is_on_policy(cli.run(serve().line.replace("grpo", "ppo", 1)))
    assert (cli.path / "run" / "model" / "value_head.safetensors").exists()

"""Sampling and training share the model's thread. Here that is the test's own, and time is counted in passes."""

import json
from functools import partial
from itertools import count, groupby
from types import SimpleNamespace

import formulas
import numpy as np
import pytest
import tiny
import torch
from pytest import approx
from serving import DATUM
from tinker.proto import tinker_public_pb2 as pb

from isograd import Example
from isograd.config.options.serve import ServeConfig
from isograd.core.ranks import Ranks
from isograd.engine.build import Loader
from isograd.sampling.settings import Sampling
from isograd.server import jobs
from isograd.server.backend import sampling
from isograd.server.backend.shared_model import SharedModel
from isograd.server.service.service import Service
from isograd.server.store import Store

PASS_SECONDS = 0.01


class Stepped:
    """A server with no threads. `passes` has each pass's token ids, and `script` what happens during which."""

    def __init__(self, model_dir, state, monkeypatch, **options):
        config = ServeConfig(model=str(model_dir), **options).resolved()
        self.shared = SharedModel(config, Loader(config, Ranks()))
        self.service = Service(config, Store(str(state)), self.shared)
        self.passes, self.script, self.ended_at, self._numbers = [], {}, {}, count()
        self.sample(self.sampler(), 1, prompt=[3])  # the first request also measures the cache's shape
        self.run()
        self.shared.model.stock.get_input_embeddings().register_forward_pre_hook(self._note_pass)
        self.extra_seconds = 0
        clock = SimpleNamespace(monotonic=lambda: len(self.passes) * PASS_SECONDS + self.extra_seconds)
        for module in (jobs, sampling):
            monkeypatch.setattr(module, "time", clock)

    def _note_pass(self, _, inputs):
        self.passes.append(inputs[0].flatten().tolist())
        self.script.pop(len(self.passes), lambda: None)()

    def run(self):
        while self.service.jobs.is_waiting():
            self.service.jobs.work_one_turn()

    def send(self, method, *more, **body):
        request_id = method(json.dumps(body).encode(), *more)["request_id"]
        job = self.service.jobs.find(request_id)
        job.reply.add_done_callback(lambda _: self.ended_at.setdefault(request_id, len(self.passes)))
        return request_id

    def sampler(self, session="a", path=None):
        body = {"session_id": session, "sampling_session_seq_id": next(self._numbers), "model_path": path}
        body["base_model"] = self.service.config.model
        return self.service.sampling.create(json.dumps(body).encode())["sampling_session_id"]

    def sample(self, sampler, tokens, samples=1, prompt=(5, 6), **more):
        body = {"sampling_session_id": sampler, "prompt": {"input_ids": prompt}, "num_samples": samples} | more
        return self.send(self.service.sampling.sample, **body, sampling_params={"max_tokens": tokens, "stop": []})

    def samples(self, request_id):
        sequences = pb.SampleResponse.FromString(self.service.jobs.find(request_id).body).sequences
        return [(np.frombuffer(s.tokens, np.int32).tolist(), np.frombuffer(s.logprobs, np.float32)) for s in sequences]

    def result(self, request_id):
        return json.loads(self.service.jobs.find(request_id).body)

    def create(self, rank=0):
        lora = {"rank": rank}
        self.send(self.service.training.create_model, base_model=self.service.config.model, lora_config=lora)
        self.run()

    def backward(self):
        return self.send(self.service.training.run_json, True, model_id="default", forward_input={"data": [DATUM]})

    def step_and_save(self):
        """Always under one path."""
        self.backward()
        self.send(self.service.training.optim_step, model_id="default", adam_params={"learning_rate": 0.05})
        saved = self.send(self.service.training.save, "sampler_weights", model_id="default", path="latest")
        self.run()
        return self.result(saved)["path"]

    def trained_logprobs(self, prompt, tokens):
        ids = [*prompt, *tokens]
        data = [{"model_input": {"input_ids": ids}, "loss_fn_inputs": {"labels": ids}}]
        asked = self.send(self.service.training.run_json, False, model_id="default", forward_input={"data": data})
        self.run()
        return self.result(asked)["loss_fn_outputs"][0]["logprobs"]["data"][-len(tokens) :]


@pytest.fixture
def server(model_dir, tmp_path, monkeypatch):
    return Stepped(model_dir, tmp_path, monkeypatch, sampler_rows=20)


def stock_logprobs(prompt, tokens):
    return formulas.logprobs(tiny.model(), Example.from_completion(prompt, tokens)).tolist()


@pytest.mark.parametrize(("requests", "samples", "session"), [(1, 40, "a"), (1, 40, "b"), (40, 1, "b")])
def test_a_short_request_is_answered_while_long_ones_fill_their_rows(server, requests, samples, session):
    sampler, short = server.sampler(), []
    long = [server.sample(sampler, 20, samples) for _ in range(requests)]
    server.script[5] = lambda: short.append(server.sample(server.sampler(session), 3, prompt=[7, 8, 9]))
    server.run()
    assert server.ended_at[short[0]] == 5 + 1 + 3  # its prompt, and its tokens
    assert sum(len(server.samples(request)) for request in long) == 40
    [(tokens, logprobs)] = server.samples(short[0])
    assert logprobs == approx(stock_logprobs([7, 8, 9], tokens), abs=1e-5)


def test_a_free_row_is_filled_at_once(server):
    sampler = server.sampler()
    lengths = [30, *[2, 3, 5] * 40]
    for length in lengths:
        server.sample(sampler, length, prompt=[5])
    server.run()
    rows = [len(ids) for ids in server.passes]
    assert sum(rows) == sum(lengths)
    assert rows[:20] == [18] * 20  # as many of the 20 as one session may hold


def test_the_next_turn_computes_only_what_is_new_and_other_weights_start_afresh(server):
    server.create(rank=2)
    path, prompt = server.step_and_save(), list(range(10, 50))

    def next_turn(sampler, prompt):
        start, request = len(server.passes), server.sample(sampler, 4, prompt=prompt)
        server.run()
        return sum(map(len, server.passes[start:])), *server.samples(request)[0]

    old = server.sampler(path=path)
    computed, reply, _ = next_turn(old, prompt)
    assert computed == 40 + 3
    prompt += [*reply, 7, 8]
    computed, reply, logprobs = next_turn(server.sampler("b", path), prompt)
    assert computed == 1 + 2 + 3
    assert logprobs == approx(server.trained_logprobs(prompt, reply), abs=1e-5)

    assert server.step_and_save() == path
    computed, reply, logprobs = next_turn(server.sampler(path=path), prompt)
    assert computed == len(prompt) + 3
    assert logprobs == approx(server.trained_logprobs(prompt, reply), abs=1e-5)
    assert next_turn(old, prompt)[0] == 1 + 3


@pytest.mark.parametrize(("rank", "cache_gib"), [(2, None), (0, None), (2, 1e-5)], ids=["lora", "full", "evicted"])
def test_versions_take_turns_of_several_tokens(model_dir, tmp_path, monkeypatch, rank, cache_gib):
    server = Stepped(model_dir, tmp_path, monkeypatch, sampler_cache_gib=cache_gib)
    server.create(rank)
    samplers = [server.sampler(), *(server.sampler(path=server.step_and_save()) for _ in range(3))]
    start = len(server.passes)
    requests = [server.sample(sampler, 16, samples) for samples, sampler in enumerate(samplers, 1)]
    server.run()
    if cache_gib is None:
        turns = [rows for rows, _ in groupby(map(len, server.passes[start:]))]  # a version has its own number of rows
        assert 4 * 2 <= len(turns) <= 4 * 16 / 3
    for tokens, logprobs in server.samples(requests[0]):
        assert logprobs == approx(stock_logprobs([5, 6], tokens), abs=1e-5)
    for tokens, logprobs in server.samples(requests[-1]):
        assert logprobs == approx(server.trained_logprobs([5, 6], tokens), abs=1e-5)


def test_training_interrupts_sampling_and_long_calls_do_not_starve_it(server):
    server.create()
    long, calls = server.sample(server.sampler(), 100), []
    server.script[10] = lambda: calls.extend(server.backward() for _ in range(3))
    server.script[11] = lambda: setattr(server, "extra_seconds", 40 * PASS_SECONDS)  # the first call is slow
    server.run()
    first, second, third = (server.ended_at[call] for call in calls)
    assert first == 11
    assert 40 < second - first < 45
    assert third - second < 8
    assert server.ended_at[long] > third


def test_a_departed_clients_rows_are_freed(server):
    leaving = server.sample(server.sampler("leaving"), 100, samples=30, prompt=[5])
    staying = server.sample(server.sampler("staying"), 10, prompt=[5])
    server.script[3] = lambda: server.service.cleanup.close_session("leaving")
    server.run()
    assert [len(ids) for ids in server.passes[3:]] == [1] * 7
    assert "closed" in server.result(leaving)["error"]
    assert len(server.samples(staying)[0][0]) == 10
    assert "leaving" not in server.service.sessions.by_name


def test_a_chat_holds_a_place_in_the_queue_and_a_row_until_it_is_cancelled(model_dir, tmp_path, monkeypatch):
    server = Stepped(model_dir, tmp_path, monkeypatch, max_queue=2)
    ask = partial(server.service.sampling.sample_once, None, [5], Sampling(10, stop_tokens=()), (0,), 1)
    leaving, staying = ask(), ask()
    with pytest.raises(jobs.BusyError):
        ask()
    server.script[3] = leaving.cancel
    server.run()
    assert [len(ids) for ids in server.passes] == [2] * 3 + [1] * 7
    assert len(staying.result().samples[0].tokens) == 10
    assert not server.service.jobs.owners()


@pytest.mark.parametrize("scored", [False, True], ids=["sampling", "scoring"])
def test_a_request_that_fails_in_a_batch_fails_alone(server, scored):
    def refuse(_, inputs):
        if 90 in inputs[0] and torch.is_inference_mode_enabled() != scored:
            raise RuntimeError("a bad prompt")

    server.shared.model.stock.get_input_embeddings().register_forward_pre_hook(refuse)
    prompts = [[5, 6, 7], [8, 90, 9], [10, 11]]
    requests = [server.sample(server.sampler(), 1, prompt=prompt, prompt_logprobs=scored) for prompt in prompts]
    server.run()
    assert server.result(requests[1]) == {"error": "RuntimeError: a bad prompt", "category": "server"}
    for index in (0, 2):
        [(tokens, logprobs)] = server.samples(requests[index])
        assert logprobs == approx(stock_logprobs(prompts[index], tokens), abs=1e-5)

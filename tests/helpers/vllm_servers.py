"""Start the real vLLM or its stand-in behind one interface, and talk to either as a run does."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import tiny
import torch
import vllm_server

from isograd import Sampling
from isograd.sampling.vllm.client import VLLMClient
from isograd.sampling.vllm.connection import Connection
from isograd.sampling.vllm.limits import Needs
from isograd.sampling.vllm.publisher import PublishedWeights, new_label

# vLLM's attention on a CPU needs heads of this width.
SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
SIZES |= {"initializer_range": 0.1}
PROMPT = list(range(5, 45))  # longer than a block of vLLM's prefix cache
FLAGS = "--logprobs-mode processed_logprobs --max-model-len 256 --dtype float32"


class Server:
    """`vllm serve MODEL FLAGS` on loopback: the real one if there is an `executable`. It can be restarted."""

    def __init__(self, executable, model, flags, log):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        self.url, self._executable, self._log = f"http://127.0.0.1:{port}", executable, log
        self._arguments = [str(model), "--host", "127.0.0.1", "--port", str(port), *f"{FLAGS} {flags}".split()]
        self.start()

    def start(self):
        if not self._executable:
            self._stand_in = vllm_server.StandIn(self._arguments)
            return
        environment = os.environ | {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
        with self._log.open("ab") as log:
            command = [self._executable, "serve", *self._arguments]
            self._process = subprocess.Popen(command, env=environment, stdout=log, stderr=log, start_new_session=True)

    def wait(self):
        while self._executable:
            assert self._process.poll() is None, self._log.read_text()[-5000:]
            with suppress(httpx.TransportError):
                if httpx.get(f"{self.url}/health").is_success:
                    break
            time.sleep(0.5)
        return self

    def post(self, route):
        httpx.post(self.url + route, json={}, timeout=60).raise_for_status()

    @contextmanager
    def holding_replies(self):
        """Yield an event. Until it is set, the stand-in writes only each reply's first token. vLLM cannot be held."""
        release = threading.Event()
        if not self._executable:
            self._stand_in.before_token = lambda _, tokens: tokens and release.wait()
        try:
            yield release
        finally:
            release.set()

    def kill(self):
        if not self._executable:
            self._stand_in.kill()
        elif self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()


def stand_in_executable(folder):
    """A program that --start-vllm can run in place of vllm."""
    script = Path(folder, "vllm")
    script.write_text(f'#!/bin/sh\nexec {sys.executable} {vllm_server.__file__} "$@"\n')
    script.chmod(0o755)
    return script


def all_logprobs(model, ids, temperature=1.0):
    with torch.no_grad():
        return (model(torch.tensor([ids])).logits[0].float() / temperature).log_softmax(-1)


def published(model, folder, route_layers=()):
    """Save a stock or PEFT model as a run would publish it."""
    model.save_pretrained(folder)
    expected = all_logprobs(model, PROMPT)[range(len(PROMPT) - 1), PROMPT[1:]].numpy()
    adapter_name = f"isograd-{Path(folder).name}" if hasattr(model, "peft_config") else None
    return PublishedWeights(new_label(), PROMPT, expected, (), Path(folder), adapter_name, route_layers)


def client_of(server, weights=None, timeout=120, **settings):
    client = VLLMClient(Connection(server.url, timeout))
    asyncio.run(client.check(Needs(Sampling(**settings), 64)))
    if weights:
        asyncio.run(client.load(weights))
    return client


def sample(client, count=1, **settings):
    async def together():
        return await asyncio.gather(*(client.generate(PROMPT, Sampling(**settings), seed) for seed in range(count)))

    return asyncio.run(together())


def gap(model, samples, temperature=1.0):
    """The largest difference from the log-probabilities of a stock model, one sequence at a time."""
    gaps = []
    for s in samples:
        rows = all_logprobs(model, PROMPT + s.tokens, temperature)[len(PROMPT) - 1 : -1]
        gaps.append(rows[range(len(s.tokens)), s.tokens] - torch.tensor(s.logprobs))
    return torch.cat(gaps).abs().max().item()


def with_adapter(model, seed):
    torch.manual_seed(seed)
    return tiny.with_lora(model, ["k_proj", "v_proj"])


def is_on_policy(rows, bound=1e-4):
    return len(rows) > 0 and all(row["mismatch_abs"] < bound and row["grad_norm"] > 0 for row in rows)

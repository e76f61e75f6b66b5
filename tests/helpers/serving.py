"""A real server in a process of its own, and the real clients, on loopback."""

import json
import multiprocessing
import os
import re
import subprocess
import sys
import time
from itertools import groupby
from pathlib import Path

os.environ |= {"TINKER_BASE_URL": "http://127.0.0.1:1", "TINKER_TELEMETRY": "0"}
os.environ |= dict.fromkeys(("TINKER_API_KEY", "ISOGRAD_API_KEY", "XORL_API_KEY"), "tml-test")

import httpx
import numpy as np
import server_process
import tinker
import torch
from safetensors.torch import load_file

# Under these settings Adam's update is the gradient itself, to one part in 1e9.
PLAIN = {"learning_rate": 1e9, "eps": 1e9, "beta1": 0.0, "beta2": 0.0, "grad_clip_norm": 0.0}
DATUM = {"model_input": {"input_ids": [5, 6]}, "loss_fn_inputs": {"target_tokens": [6, 7], "weights": [1, 1]}}


def import_xorl():
    # Its wheel holds a top-level `tests` package, so the Makefile keeps it apart from the environment.
    sys.path.append(str(Path(sys.prefix, "xorl")))
    import xorl_client

    return xorl_client


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)


class _Forked:
    """What the tests use of `Popen`, for a fork of a process that has imported the server and done nothing else."""

    def __init__(self, *arguments):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(server_process.IMPORTS)
        self._process = context.Process(target=server_process.run, args=(dict(os.environ), *arguments), daemon=True)
        self._process.start()
        self.pid, self.kill, self.terminate = self._process.pid, self._process.kill, self._process.terminate

    def send_signal(self, number):
        os.kill(self.pid, number)

    def poll(self):
        return self._process.exitcode

    def wait(self):
        self._process.join()
        return self.poll()


class Server:
    """open_files: the soft and the hard limit. None leaves one as it is."""

    def __init__(self, model, state, options="", launcher=(), open_files=(None, None)):
        self.model, self.state, self._options, self._launcher = str(model), Path(state), options.split(), launcher
        self._open_files, self._services = open_files, []
        self.start(port=0)

    def start(self, port):
        self.log = self.state.with_suffix(".log")
        arguments = ["serve", "--model", self.model, "--state-dir", str(self.state), "--port", str(port)]
        arguments += self._options
        with self.log.open("w") as log:
            if self._launcher:
                command = [sys.executable, *self._launcher, "-m", "isograd", *arguments]
                environment = os.environ | {"OMP_NUM_THREADS": "1"}
                self.process = subprocess.Popen(command, stdout=log, stderr=log, env=environment)
            else:
                self.process = _Forked(arguments, self.log, self._open_files)
        deadline = time.monotonic() + 180
        while not (found := re.search(r"at (http://127.0.0.1:(\d+))\n", self.log.read_text())):
            assert self.process.poll() is None and time.monotonic() < deadline, self.log.read_text()
            time.sleep(0.05)
        self.url, self.port = found[1], int(found[2])

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        try:
            self.close_clients()
        finally:
            self.process.terminate()
            self.process.wait()

    def service(self, **options):
        self._services.append(tinker.ServiceClient(base_url=self.url, **options))
        return self._services[-1]

    def close_clients(self):
        while self._services:
            self._services.pop().close("interrupted").result(timeout=60)  # for which the server does not wait

    def client(self, rank=2, normalization=None, **options):
        metadata = normalization and {"normalization": normalization}
        options = {"seed": 0, "user_metadata": metadata} | options
        service = self._services[-1] if self._services else self.service()
        return service.create_lora_training_client(self.model, rank=rank, **options).result()

    def file(self, path):
        return self.state / "checkpoints" / f"{path.partition('://')[2]}.safetensors"

    def weights(self, client):
        """By name, read from a checkpoint."""
        path = client.save_state(f"w{time.monotonic_ns()}").result().path
        tensors = load_file(self.file(path))
        return {name.removeprefix("weights/"): x for name, x in tensors.items() if name.startswith("weights/")}


class Raw:
    """xorl's JSON, sent by hand. Results are parsed as strict JSON, which has no NaN."""

    def __init__(self, server, model_id="default"):
        self.http = httpx.Client(base_url=f"{server.url}/api/v1", headers={"X-API-Key": "tml-test"}, timeout=60)
        self.model, self.model_id = server.model, model_id

    def post(self, route, **body):
        return self.http.post(route, json={"model_id": self.model_id} | body)

    def fetch(self, accepted):
        request_id = accepted.raise_for_status().json()["request_id"]
        while (response := self.http.post("retrieve_future", json={"request_id": request_id})).status_code == 408:
            pass
        if "protobuf" in response.raise_for_status().headers["content-type"]:
            return response.content
        return json.loads(response.content, parse_constant=_refuse_constant)

    def result(self, route, **body):
        return self.fetch(self.post(route, **body))

    def create(self, **more):
        return self.result("create_model", **{"base_model": self.model, "lora_config": {"rank": 2}} | more)

    def backward(self, seq_id, data=(DATUM,)):
        return self.result("forward_backward", seq_id=seq_id, forward_backward_input={"data": data})

    def optim_step(self, seq_id, **adam):
        return self.result("optim_step", seq_id=seq_id, adam_params=adam)

    def take_step(self):
        self.backward(None)
        return self.optim_step(None)["metrics"]["step"]

    def fill_queue(self):
        """Send `forward` calls until one is refused, and return those that were accepted."""
        accepted = []
        while (response := self.post("forward", forward_input={"data": [DATUM]})).status_code != 429:
            accepted.append(response.raise_for_status())
            assert len(accepted) < 1000
        return accepted

    def is_held(self):
        """Whether the server has the model in memory. Asking is no sign of life."""
        return self.post("get_info").status_code == 200

    def keep_busy(self, sequences=40):
        """A `forward` that holds the model's thread for about a second."""
        rows = [[number % 96, number // 96] * 250 for number in range(sequences)]
        data = [{"model_input": {"input_ids": ids}, "loss_fn_inputs": {"target_tokens": ids}} for ids in rows]
        return self.post("forward", forward_input={"data": data}).raise_for_status()

    def start_sampling(self, num_samples=128, max_tokens=400, session=None):
        """By default, a request that goes on for seconds."""
        session = session or f"sampling-{time.monotonic_ns()}"
        body = {"session_id": session, "sampling_session_seq_id": 0, "base_model": self.model}
        body = self.http.post("create_sampling_session", json=body).json()
        body |= {"prompt": {"input_ids": [5]}, "num_samples": num_samples}
        return self.http.post("asample", json=body | {"sampling_params": {"max_tokens": max_tokens, "stop": []}})

    def cancel(self, accepted):
        """Returns whether the sampling request was still open."""
        self.http.post("cancel_future", json=accepted.json()).raise_for_status()
        result = self.fetch(accepted)
        return isinstance(result, dict) and "cancelled" in result["error"]


def _refuse_constant(name):
    raise AssertionError(f"{name} is not JSON")


def flat(weights):
    return torch.cat([weights[name].flatten() for name in sorted(weights)])


def arrays_of(example, **inputs):
    """An example as clients send it: shifted, with one value for every position."""
    ids = example.input_ids.tolist()
    arrays = {"target_tokens": np.array(ids[1:])}
    for key, values in inputs.items():
        arrays[key] = np.zeros(len(ids) - 1, np.float32)
        arrays[key][example.positions] = example.inputs[values].numpy() if isinstance(values, str) else values
    return ids[:-1], arrays


def datum(example, **inputs):
    ids, arrays = arrays_of(example, **inputs)
    return tinker.Datum(model_input=tinker.ModelInput.from_ints(ids), loss_fn_inputs=arrays)


def with_provenance(one, sampled, sequence_id="sequence"):
    """A datum whose targets at the positions `sampled` are marked as the sampler's."""
    length = one.model_input.length
    kinds = [tinker.SampledProvenanceSpan if at in sampled else tinker.PromptProvenanceSpan for at in range(length)]

    def spans(kinds):
        return [kind(sequence_id=sequence_id, length=len(list(run))) for kind, run in groupby(kinds)]

    return one.with_provenance(spans([tinker.PromptProvenanceSpan, *kinds[:-1]]), spans(kinds))


def step(client, calls, loss_fn="cross_entropy", config=None, **adam):
    results = [client.forward_backward(call, loss_fn, config) for call in calls]
    metrics = client.optim_step(tinker.AdamParams(**PLAIN | adam))
    return [result.result() for result in results], metrics.result().metrics

"""A server that meets a file fault while a client trains, saves and deletes, and is then started again."""

import http.client
import json
import os
import re
import shutil
import signal
import time
from contextlib import chdir, closing, redirect_stderr
from io import StringIO
from pathlib import Path

import runs
import tiny
from file_faults import Watched
from safetensors import safe_open

from isograd.cli import main

SCENARIOS = {"serve an adapter": 2, "serve full weights": 0}  # the LoRA rank
STEPS = 3
_MODEL, _KEY = "client", "tml-test"
_CHECKPOINTS = Path("state/checkpoints", _MODEL)
_AUTOSAVE = "weights/autosave"
_SAVE_ROUTES = {
    "weights": "save_weights",
    "sampler_weights": "save_weights_for_sampler",
    "external_weights": "save_weights_external",
}
# After these SIGTERM stops the server, which saves the last step as the checkpoint `autosave`.
_SCRIPT = [
    ("step", None),
    ("save", "weights/a"),
    ("save", "sampler_weights/b"),
    ("save", "external_weights/c"),
    ("save", "external_weights/d"),
    ("expire", "weights/a"),
    ("step", None),
    ("save", "weights/a"),
    ("save", "external_weights/c"),
    ("snapshot", None),
    ("delete", "sampler_weights/b"),
    ("delete", "external_weights/d"),
    ("step", None),
]


class RefusedError(Exception):
    """The server answered with an error."""


class _Client:
    """xorl-client's JSON requests, with no retries: the SDKs would wait minutes for a server that is gone."""

    def __init__(self, server):
        deadline = time.monotonic() + 120
        while not (found := re.search(r"at http://127.0.0.1:(\d+)\n", server.output)):
            if not server.is_alive():
                raise ConnectionError
            assert time.monotonic() < deadline, server.output
            time.sleep(0.02)
        self._connection = http.client.HTTPConnection("127.0.0.1", int(found[1]), timeout=120)

    def close(self):
        self._connection.close()

    def request(self, method, route, body=None):
        self._connection.request(method, f"/api/v1/{route}", body and json.dumps(body).encode(), {"X-API-Key": _KEY})
        response = self._connection.getresponse()
        text = response.read().decode()
        assert response.status < 500, f"{route} was answered with {response.status}"
        if response.status == 408:
            return self.request(method, route, body)
        answer = json.loads(text)
        if response.status >= 400 or "error" in answer:
            raise RefusedError(text)
        return answer

    def call(self, route, **body):
        queued = self.request("POST", route, {"model_id": _MODEL, **body})
        return self.request("POST", "retrieve_future", {"request_id": queued["request_id"]})

    def create(self, rank):
        lora = {"rank": rank, "target_modules": ["q_proj"]} if rank else {"rank": 0}
        self.call("create_model", base_model="base", lora_config=lora)

    def step(self, _=None):
        datum = {"model_input": {"input_ids": [5, 6, 7]}}
        datum["loss_fn_inputs"] = {"target_tokens": [6, 7, 8], "weights": [1, 1, 1]}
        self.call("forward_backward", forward_backward_input={"data": [datum]})
        self.call("optim_step", adam_params={"learning_rate": 0.01})

    def save(self, checkpoint):
        kind, name = checkpoint.split("/")
        self.call(_SAVE_ROUTES[kind], path=name, overwrite=True)

    def snapshot(self, _):
        self.call("save_weights_for_sampler", sampling_session_seq_id=0)

    def expire(self, checkpoint):
        self.request("PUT", f"training_runs/{_MODEL}/checkpoints/{checkpoint}/ttl", {"ttl_seconds": 10**6})

    def delete(self, checkpoint):
        self.request("DELETE", f"training_runs/{_MODEL}/checkpoints/{checkpoint}")

    def listing(self):
        return [entry["checkpoint_id"] for entry in self.request("GET", "checkpoints")["checkpoints"]]


class ServerTrials:
    """One scenario, in a folder of its own. `operations` are those of its undisturbed server."""

    def __init__(self, name, folder):
        self._rank, self._folder = SCENARIOS[name], Path(folder)
        self._whole = {}  # the contents of each checkpoint, by its name and the steps taken
        with chdir(self._folder), redirect_stderr(StringIO()):
            tiny.save("base", num_hidden_layers=1)
            _warm_up()
            server = self._attempt(None)
            assert server.code == 128 + signal.SIGTERM and not self._refusals, (self._refusals, server.output)
            self.operations = server.operations

    def trial(self, fault):
        """Returns whether the client or the operator was told of a failure."""
        with chdir(self._folder):
            server = self._attempt(fault)
            assert server.struck, "the server ended before the fault"
            with server.explaining_failures():
                if not fault.kills:
                    self._check_messages(server, fault)
                self._restart()
            return server.code != 128 + signal.SIGTERM or bool(self._refusals)

    def _attempt(self, fault):
        """Fills `_possible`: for each checkpoint, the steps that it may hold. None means that it may be absent."""
        shutil.rmtree("state", ignore_errors=True)
        self._possible, self._refusals = {_AUTOSAVE: {None, STEPS}}, []
        server = _start(fault)
        try:
            with closing(_Client(server)) as client:
                self._play(client, recording=fault is None)
        except (ConnectionError, http.client.HTTPException):
            assert server.struck, f"the server has gone: {server.output}"
        finally:
            os.kill(server.pid, signal.SIGTERM)
            server.wait()
        if server.code == 128 + signal.SIGTERM:
            self._possible[_AUTOSAVE] = {STEPS}
        if fault is None:
            self._whole[_AUTOSAVE, STEPS] = _contents(_AUTOSAVE)
        return server

    def _play(self, client, recording):
        client.create(self._rank)
        steps = 0
        for action, checkpoint in _SCRIPT:
            if action == "step":
                client.step()  # which no failed save may hinder
                steps += 1
                continue
            # Until it is acknowledged, a change may or may not have happened.
            change = {"save": {steps}, "delete": {None}}.get(action)
            if change:
                self._possible.setdefault(checkpoint, {None}).update(change)
            try:
                getattr(client, action)(checkpoint)
            except RefusedError as error:
                self._refusals.append(str(error))
                continue
            if change:
                self._possible[checkpoint] = change
            if recording and action == "save":
                self._whole[checkpoint, steps] = _contents(checkpoint)

    def _check_messages(self, server, fault):
        assert "Traceback" not in server.output, "a traceback"
        if self._refusals:  # later ones may follow from the first
            assert fault.reason in self._refusals[0], f"no clear message: {self._refusals[0]}"
        if server.code != 128 + signal.SIGTERM:
            assert server.code == 2 and fault.reason in server.output, f"exit code {server.code}, or no clear message"

    def _restart(self):
        server = _start(None)
        try:
            with closing(_Client(server)) as client:
                held = self._check_checkpoints(client.listing())
                client.create(self._rank)
                steps, newest = max(((held[x], x) for x in held if x.startswith("weights/")), default=(0, None))
                if newest:
                    client.call("load_weights", path=f"xorl://{_MODEL}/{newest}", optimizer=True)
                for _ in range(steps, STEPS):
                    client.step()
                client.save("weights/last")
        except (ConnectionError, RefusedError) as error:
            raise AssertionError(f"the restart failed: {error!r} {server.output}") from None
        finally:
            os.kill(server.pid, signal.SIGKILL)
            server.wait()
        assert _contents("weights/last") == self._whole[_AUTOSAVE, STEPS], "the final weights differ"

    def _check_checkpoints(self, listed):
        """Returns the steps that each holds."""
        held = {checkpoint: _contents(checkpoint)["steps"] for checkpoint in listed}
        for checkpoint in self._possible | held:
            steps, possible = held.get(checkpoint), self._possible.get(checkpoint, ())
            assert steps in possible, f"{checkpoint} holds step {steps}, not one of {possible}"
            assert steps is None or _contents(checkpoint) == self._whole[checkpoint, steps], f"{checkpoint} is torn"
        leftovers = os.listdir("state/scratch")
        for path in _CHECKPOINTS.glob("*/*"):
            if f"{path.parent.name}/{path.stem}" not in held:
                leftovers.append(str(path))
        assert not leftovers, f"{leftovers} are left over"
        return held


def _warm_up():
    """Import here what each forked server would."""
    import uvicorn.lifespan.on
    import uvicorn.protocols.http.auto  # noqa: F401

    import isograd.server.main
    import isograd.server.routes  # noqa: F401

    Path("d.jsonl").write_text('{"text": "abc"}\n')
    main(["sft", "--model", "base", "--data", "d.jsonl", "--lora-rank", "2", "--output", "run"])


def _start(fault):
    def serve():
        import isograd.server.service.cleanup

        isograd.server.service.cleanup._SHUTDOWN_SECONDS = 0.5 if fault and fault.kind != "full" else 0  # for retries
        return main(["serve", "--model", "base", "--state-dir", "state", "--port", "0", "--api-key", _KEY])

    return Watched(serve, "state", fault)


def _contents(checkpoint):
    with safe_open(_CHECKPOINTS / f"{checkpoint}.safetensors", "np") as file:
        steps = json.loads(file.metadata()["isograd"])["steps"]
        tensors = {name: file.get_tensor(name).tobytes() for name in file.keys()}  # noqa: SIM118
    return {"steps": steps, "tensors": tensors, "export": runs.tree(_CHECKPOINTS / f"{checkpoint}.files")}

"""A step that was taken is kept, whatever happens to the client, the state folder or the server."""

import json
import multiprocessing
import os
import resource
import shutil
import signal
import time
from contextlib import contextmanager

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from serving import DATUM, Raw, Server, step, tinker, wait_until

from isograd import cli
from isograd.server.backend import shared_model

DATA = [
    tinker.Datum(
        model_input=tinker.ModelInput.from_ints([5, 6]), loss_fn_inputs={"target_tokens": [6, 7], "weights": [1.0, 1.0]}
    )
]


@pytest.fixture(scope="module")
def impatient_server(model_dir, tmp_path_factory):
    state = tmp_path_factory.mktemp("impatient") / "state"
    (state / "scratch" / "isograd-notes").mkdir(parents=True)
    (state / "scratch" / f"isograd-{'0' * 32}").touch()
    with Server(model_dir, state, "--idle-seconds 2", open_files=(256, None)) as server:
        yield server


def trained(server, model_id):
    client = Raw(server, model_id)
    client.create()
    client.take_step()
    return client


def header_of(file):
    with safe_open(file, "pt") as opened:
        return json.loads(opened.metadata()["isograd"])


def saved_steps(server, model_id, name="autosave"):
    file = server.file(f"xorl://{model_id}/weights/{name}")
    return header_of(file)["steps"] if file.exists() else None


@contextmanager
def failing_saves(server):
    away = (server.state / "scratch").rename(server.state / "away")
    try:
        yield
    finally:
        away.rename(server.state / "scratch")


@pytest.mark.slow
def test_the_start_clears_only_the_servers_own_scratch_files(impatient_server):
    assert [path.name for path in (impatient_server.state / "scratch").iterdir()] == ["isograd-notes"]


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="only Linux shows another process's limits")
@pytest.mark.slow
def test_the_start_raises_the_soft_limit_on_open_files(impatient_server):
    soft, hard = resource.prlimit(impatient_server.process.pid, resource.RLIMIT_NOFILE)
    assert soft == min(hard, 65536)


@pytest.mark.slow
def test_a_failed_autosave_keeps_the_model_and_is_tried_again(impatient_server):
    server = impatient_server
    with failing_saves(server):
        client = trained(server, "kept")
        wait_until(lambda: "could not save the model kept" in server.log.read_text() or not client.is_held())
        assert client.is_held()
        assert client.take_step() == 2
    wait_until(lambda: not client.is_held())
    assert saved_steps(server, "kept") == 2


@pytest.mark.slow
def test_a_failed_save_keeps_a_model_whose_id_is_created_again(small_server):
    client = trained(small_server, "reused")
    with failing_saves(small_server):
        assert "error" in client.result("save_weights", path="lost")
        assert "error" in client.create()
        assert client.take_step() == 2
    assert "error" not in client.create()
    assert saved_steps(small_server, "reused") == 2


@pytest.mark.slow
def test_a_session_that_ends_in_an_error_is_saved_even_if_the_first_try_fails(impatient_server):
    server = impatient_server
    with failing_saves(server):
        with pytest.raises(ZeroDivisionError), tinker.ServiceClient(base_url=server.url) as service:
            client = service.create_lora_training_client(server.model, rank=2).result()
            step(client, [DATA])
            raise ZeroDivisionError
        watcher = Raw(server, client.model_id)
        wait_until(lambda: f"save the model {client.model_id}" in server.log.read_text() or not watcher.is_held())
    wait_until(lambda: not watcher.is_held())
    assert saved_steps(server, client.model_id) == 1


def test_a_session_that_closes_loses_no_step_and_no_save_that_it_did_not_wait_for(small_server):
    with tinker.ServiceClient(base_url=small_server.url) as service:
        clients = [service.create_lora_training_client(small_server.model, rank=2).result() for _ in range(2)]
        for client in clients * 5:
            client.forward_backward(DATA, "cross_entropy")
            client.optim_step(tinker.AdamParams())
        clients[0].save_state("final")
    assert not any(Raw(small_server, client.model_id).is_held() for client in clients)
    steps = [{name: saved_steps(small_server, c.model_id, name) for name in ("final", "autosave")} for c in clients]
    assert steps == [{"final": 5, "autosave": None}, {"final": None, "autosave": 5}]


@pytest.mark.slow
def test_a_session_that_closes_in_the_middle_of_a_batch_keeps_its_whole_steps_and_takes_no_other(small_server):
    client = trained(small_server, "hasty")
    client.backward(None)
    client.keep_busy()
    client.post("optim_step", adam_params={})
    dropped = client.post("forward_backward", forward_backward_input={"data": [DATUM]})
    client.http.post("sessions/hasty/finish", json={"reason": {"type": "interrupted"}}).raise_for_status()
    late = client.post("optim_step", adam_params={})
    assert "closed" in client.fetch(dropped)["error"]
    assert late.status_code == 400 or "error" in client.fetch(late)
    wait_until(lambda: not client.is_held())
    assert saved_steps(small_server, "hasty") == 2


@pytest.mark.slow
def test_sigterm_ends_a_server_that_is_still_loading(model_dir, tmp_path):
    def load(*_):
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(10)
        os._exit(0)

    def serve():
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # as it is, in effect, for a container's first process
        shared_model.SharedModel = load
        cli.main(["serve", "--model", str(model_dir), "--state-dir", str(tmp_path / "state"), "--port", "0"])

    process = multiprocessing.get_context("fork").Process(target=serve)
    process.start()
    process.join()
    assert process.exitcode == 128 + signal.SIGTERM


def test_models_that_share_an_id_each_keep_their_autosave(small_server):
    client = trained(small_server, "named")
    client.result("save_weights", path="autosave")
    for steps in (3, 2):
        while client.take_step() < steps:
            pass
        client.create()
    assert [saved_steps(small_server, "named", name) for name in ("autosave", "autosave-2", "autosave-3")] == [1, 3, 2]


def test_stray_and_damaged_files_do_not_end_a_listing(small_server):
    client = trained(small_server, "strays")
    file = small_server.file(client.result("save_weights", path="one")["path"])
    for name in ("one (copy)", "._one", "../other kind/one", "../../strays (copy)/weights/one"):
        stray = file.parent / f"{name}.safetensors"
        stray.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, stray)
    file.with_name("folder.safetensors").mkdir()
    file.with_name("cut.safetensors").write_bytes(file.read_bytes()[:-1])
    header = header_of(file)
    damaged = [[], {}, {"format_version": 1}, header | {"time": float("nan")}, header | {"shape": None}]
    for number, bad_header in enumerate(damaged):
        save_file({}, file.with_name(f"bad{number}.safetensors"), {"isograd": json.dumps(bad_header)})

    rest = small_server.service().create_rest_client()
    for expiry in (b"", b"nan", b"1e99", b"\xff"):
        file.with_suffix(".expires").write_bytes(expiry)
        for route in ("checkpoints", "training_runs"):
            assert client.http.get(route).status_code == 200
        listed = rest.list_checkpoints("strays").result().checkpoints
        assert [(one.checkpoint_id, one.expires_at) for one in listed] == [("weights/one", None)]
    for number in range(len(damaged)):
        assert "is damaged" in client.result("load_weights", path=f"xorl://strays/weights/bad{number}")["error"]
    assert "error" not in client.result("load_weights", path="xorl://strays/weights/one")


@pytest.mark.slow
def test_the_sweep_goes_on_after_stray_files_and_errors(impatient_server):
    client = trained(impatient_server, "swept")
    file = impatient_server.file(client.result("save_weights_for_sampler", path="brief", ttl_seconds=1)["path"])
    strays = {"old (copy).expires": "1", "damaged.expires": "soon", "folder.expires": "1"}
    file.with_name("folder.safetensors").mkdir()  # deleting it fails
    for name, text in strays.items():
        file.with_name(name).write_text(text)
    wait_until(lambda: not file.exists() and not client.is_held(), seconds=30)
    assert saved_steps(impatient_server, "swept") == 1
    assert all(file.with_name(name).exists() for name in strays)


def test_an_export_is_replaced_whole_or_not_at_all(small_server):
    client = trained(small_server, "exporter")
    path = client.result("save_weights_external", path="out")["path"]
    adapter = small_server.file(path).with_suffix(".files") / "adapter_model.safetensors"
    first = adapter.read_bytes()
    client.take_step()
    assert "exists" in client.result("save_weights_external", path="out")["error"]
    with failing_saves(small_server):
        assert "error" in client.result("save_weights_external", path="out", overwrite=True)
    assert adapter.read_bytes() == first
    assert client.result("save_weights_external", path="out", overwrite=True) == {"path": path}
    assert adapter.read_bytes() != first


def test_results_are_valid_json_when_the_model_has_diverged(small_server):
    client = trained(small_server, "diverged")
    client.backward(None)
    client.optim_step(None, learning_rate=1e300)
    result = client.backward(None, [DATUM])
    assert result["loss_fn_outputs"][0]["logprobs"]["data"] == [None, None]
    assert client.optim_step(None)["metrics"]["skipped"] == 1


@pytest.mark.parametrize("value", [5e-324, 1e308])
def test_no_optimiser_setting_costs_a_client_its_model(small_server, value):
    for name in ("learning_rate", "weight_decay", "grad_clip_norm"):
        client = trained(small_server, f"extreme-{name}-{value}")
        client.backward(None)
        assert client.optim_step(None, **{name: value})["metrics"]["step"] == 2


@pytest.mark.slow
def test_sigterm_saves_every_model_without_waiting_for_a_long_job(model_dir, tmp_path):
    with Server(model_dir, tmp_path / "state") as server:
        twin = trained(server, "twin")
        expected = load_file(server.file(twin.result("save_weights", path="one")["path"]))
        clients = [trained(server, name) for name in ("a", "b")]
        sequences = [[number % 96, number // 96] * 250 for number in range(3000)]
        data = [{"model_input": {"input_ids": ids}, "loss_fn_inputs": {"target_tokens": ids}} for ids in sequences]
        clients[0].post("forward_backward", forward_backward_input={"data": data}).raise_for_status()
        clients[0].post("optim_step", adam_params={}).raise_for_status()
        server.process.terminate()
        code = server.process.wait()
    for name in ("a", "b"):
        torch.testing.assert_close(load_file(server.file(f"xorl://{name}/weights/autosave")), expected, rtol=0, atol=0)
    assert saved_steps(server, "twin") is None
    assert code == 128 + signal.SIGTERM


@pytest.mark.slow
def test_the_last_save_is_tried_again_and_a_second_signal_does_not_end_it(model_dir, tmp_path):
    with Server(model_dir, tmp_path / "state") as server:
        trained(server, "a")
        (server.state / "scratch").rmdir()
        server.process.send_signal(signal.SIGUSR1)
        wait_until(lambda: "could not save" in server.log.read_text() or server.process.poll() is not None)
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait() == 128 + signal.SIGUSR1
    assert saved_steps(server, "a") == 1
    assert "Traceback" not in server.log.read_text()

"""Keys, limits, retries and crashes."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import pytest
import tiny
import torch
from hypothesis import given, settings, strategies as st
from serving import DATUM, Raw, Server, datum, flat, step, tinker, wait_until
from tinker.proto import tinker_public_pb2 as pb

from isograd import InputError
from isograd.server.guard import Signer
from isograd.server.wire import parse_proto, request_from_proto

LIMITS = "--max-body-mib 1 --max-tokens 60000 --max-models 8 --max-samplers 2 --max-lora-rank 8"


@pytest.fixture(scope="module")
def server(model_dir, tmp_path_factory):
    with Server(model_dir, tmp_path_factory.mktemp("safety") / "state", f"--api-key tml-test {LIMITS}") as running:
        yield running
    assert "Traceback" not in running.log.read_text()


@pytest.fixture
def raw(server):
    client = Raw(server)
    client.create()
    return client


@pytest.mark.slow
def test_the_key_is_checked(server):
    for headers, status in [({}, 401), ({"X-API-Key": "tml-tes"}, 401), ({"Authorization": "Bearer tml-test"}, 200)]:
        assert httpx.post(f"{server.url}/api/v1/create_session", headers=headers).status_code == status
    assert httpx.get(f"{server.url}/health").json() == {"status": "ok"}


def test_download_links_are_signed_and_expire(server):
    service, client = server.service(), server.client()
    path = client.save_weights_external("out").result().path
    url = service.create_rest_client().get_external_weights_urls(path).result().urls["adapter_config.json"]
    assert httpx.get(url).json()["r"] == 2
    for altered in (
        url.partition("?")[0],
        url.replace("expires=", "expires=9"),
        url.replace("config.json", "model.safetensors"),
    ):
        assert httpx.get(altered).status_code == 403
    signer = Signer()
    with pytest.raises(Exception, match="expired"):
        signer.check("a", 1, signer.sign("a", 1))
    server.close_clients()


@pytest.mark.parametrize("name", ["..", "../out", "/abs", "a/b", ".hidden", "a\\b", "a\0", "a\n", "x" * 200])
def test_names_cannot_leave_the_state_folder(raw, name):
    assert "must be up to 128" in raw.result("save_weights", path=name)["error"]
    assert raw.http.post("create_model", json={"model_id": name, "base_model": raw.model}).status_code == 400
    assert "error" in raw.result("load_weights", path=f"xorl://{name}/weights/{name}")


def test_limits_and_other_models_are_refused(server, raw):
    assert "loads no other model" in raw.create(base_model="gpt2")["error"]
    assert "--max-lora-rank" in raw.create(lora_config={"rank": 9})["error"]
    assert "dropout" in raw.create(lora_config={"dropout": 0.1})["error"]
    assert raw.http.post("forward_backward", content=b" " * (2**20 + 1)).status_code == 413
    long = {"model_input": {"input_ids": [5] * 500}, "loss_fn_inputs": {"target_tokens": [5] * 500}}
    assert "--max-tokens" in raw.backward(None, [long] * 121)["error"]
    results = [raw.create(model_id=f"m{number}") for number in range(8)]
    assert "--max-models" in results[-1]["error"]
    for number in range(8):
        raw.result("unload_model", model_id=f"m{number}")

    client = server.client()
    samplers = [client.save_weights_and_get_sampling_client().result() for _ in range(3)]
    with pytest.raises(Exception, match="--max-samplers"):
        samplers[0].compute_logprobs(tinker.ModelInput.from_ints([5, 6])).result()
    for _ in range(2):
        client.save_weights_and_get_sampling_client(kind="inflight").result()
    assert len(list((server.state / "scratch").iterdir())) == 1
    assert (
        "only a sampler can be inflight" in raw.result("save_weights_for_sampler", path="a", kind="inflight")["error"]
    )
    server.close_clients()
    raw.create()
    assert not list((server.state / "scratch").iterdir())


def test_a_retried_request_applies_once(raw):
    with ThreadPoolExecutor(4) as pool:
        assert len({json.dumps(result) for result in pool.map(raw.backward, [1] * 4)}) == 1
    first = raw.optim_step(2)
    assert (first["metrics"]["tokens"], first["metrics"]["step"]) == (2, 1)
    raw.backward(1)
    assert raw.optim_step(2) == first
    assert "no gradient" in raw.optim_step(3)["error"]
    with pytest.raises(httpx.HTTPStatusError):
        raw.backward(1, [DATUM] * 2)


@pytest.mark.slow
def test_heartbeats_are_answered_during_a_long_step(raw):
    data = [
        {"model_input": {"input_ids": [n % 96, n // 96] * 250}, "loss_fn_inputs": {"target_tokens": [5] * 500}}
        for n in range(120)
    ]
    accepted = [
        raw.http.post("forward_backward", json={"model_id": "default", "forward_backward_input": {"data": data}})
        for _ in range(2)
    ]
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(raw.http.post, "retrieve_future", json=accepted[-1].json())
        assert raw.http.post("session_heartbeat", json={"session_id": "s"}).status_code == 200
        assert not slow.done()
        assert slow.result().json()["metrics"]["tokens:sum"] == 60_000


JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**70), 2**70) | st.floats() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["data", "shape", "rank", "x"]), inner, max_size=2)
    ),
    max_leaves=6,
)
REQUESTS = {
    "forward_backward": {
        "forward_backward_input": {
            "data": [DATUM],
            "loss_fn": "causallm_loss",
            "loss_fn_params": {"z_loss_coef": 0, "normalization": "sum"},
        }
    },
    "optim_step": {"adam_params": {"learning_rate": 0.0, "eps": 1}},
    "save_weights": {"path": "a", "ttl_seconds": 1},
    "load_weights": {"path": "xorl://default/weights/a", "optimizer": True, "user_metadata": {"normalization": "sum"}},
    "create_sampling_session": {"session_id": "s", "sampling_session_seq_id": 0, "model_path": "a"},
}


@pytest.mark.slow
def test_mangled_requests_are_the_users_error(raw):
    @settings(max_examples=400)
    @given(st.sampled_from(list(REQUESTS)), JSON, st.data())
    def check(route, junk, data):
        body = place = json.loads(json.dumps(REQUESTS[route]))
        if route != "create_sampling_session":
            body["model_id"] = "default"
        while True:
            key = data.draw(st.sampled_from(list(place) if isinstance(place, dict) else range(len(place))))
            if not isinstance(place[key], dict | list) or not data.draw(st.integers(0, 4)):
                break
            place = place[key]
        place[key] = junk
        response = raw.http.post(route, content=json.dumps(body))
        assert response.status_code in (200, 400, 404)
        if "request_id" in response.json():
            assert raw.http.post("retrieve_future", json=response.json()).json().get("category", "user") == "user"

    check()
    for content_type in ("application/json", "application/x-protobuf"):
        for body in (b"", b"\xff" * 9, b"[" * 10_000):
            assert (
                raw.http.post("forward_backward", content=body, headers={"content-type": content_type}).status_code
                == 400
            )
    raw.create()
    assert raw.backward(1)["metrics"]["tokens:sum"] == 2


@settings(max_examples=500)
@given(st.lists(st.tuples(st.integers(0, 200), st.integers(0, 255)), min_size=1, max_size=3))
def test_mangled_protobuf_is_the_users_error(changes):
    sparse = pb.SparseCsr(values=bytes(8), crow_indices=torch.tensor([0, 0, 1]).numpy().tobytes(), col_indices=bytes(8))
    inputs = {
        "target_tokens": pb.Tensor(sparse_csr=sparse, dtype=pb.DTYPE_INT64, shape=[2, 2]),
        "weights": pb.Tensor(dense=bytes(16), dtype=pb.DTYPE_FLOAT32, shape=[2, 2]),
    }
    one = pb.Datum(model_input=[pb.Chunk(encoded_text=pb.EncodedTextChunk(tokens=bytes(8)))], loss_fn_inputs=inputs)
    body = bytearray(pb.ForwardBackwardRequest(model_id="m", data=[one]).SerializeToString(deterministic=True))
    for place, value in changes:
        body[place % len(body)] = value
    with suppress(InputError):  # any other exception fails the test
        call = request_from_proto(parse_proto(bytes(body)), False, 100)
        assert all(array.size <= 100 for datum in call.data for array in datum.arrays.values())


@pytest.mark.slow
def test_a_crash_loses_no_acknowledged_checkpoint_and_idle_clients_are_freed(model_dir, tmp_path):
    data = [datum(e, weights=1) for e in tiny.ragged()[:3]]
    with Server(model_dir, tmp_path / "state") as server:
        client, raw = server.client(rank=0), Raw(server)
        step(client, [data], learning_rate=0.01, eps=1e-8)
        weights = flat(server.weights(client))
        raw.create()
        raw.backward(1)
        raw.optim_step(2)
        saves = [raw.http.post("save_weights", json={"model_id": "default", "path": f"c{n}"}).json() for n in range(40)]
        acknowledged = [raw.http.post("retrieve_future", json=save).json()["path"] for save in saves[:5]]
        for _ in range(40):
            raw.http.post("save_weights", json={"model_id": "default", "path": "c0", "overwrite": True})
        server.kill()

        server._options = ["--idle-seconds", "3"]
        server.start(server.port)
        raw = Raw(server)
        with pytest.raises(tinker.RequestFailedError, match="Resume from tinker://") as caught:
            client.forward_backward(data, "cross_entropy").result()
        path = "tinker://" + str(caught.value).partition("tinker://")[2].split()[0]
        assert torch.equal(
            flat(server.weights(server.service().create_training_client_from_state(path).result())), weights
        )
        raw.create()
        listed = [c["path"] for c in raw.http.post("list_checkpoints", json={}).json()["checkpoints"]]
        assert set(acknowledged) <= set(listed)
        assert all("error" not in raw.result("load_weights", path=path, optimizer=True) for path in listed)

        raw.backward(1)
        raw.optim_step(2)
        raw.result("save_weights_for_sampler", path="brief", ttl_seconds=1)
        wait_until(lambda: not raw.is_held())
        assert "default/weights/autosave" in raw.backward(3)["error"]
        assert not list(server.state.rglob("brief*"))

"""The server never steps on part of a batch, and a failed call does not reach any other step."""

import json
import socket

import httpx
import numpy as np
import pytest
from serving import DATUM, Raw, import_xorl, tinker

PLACES = {"first": 0, "middle": 1, "last": 2}
OVERSIZED = {"model_input": {"input_ids": [5] * 600_000}, "loss_fn_inputs": {}}


@pytest.fixture
def raw(small_server, request):
    client = Raw(small_server, f"steps-{abs(hash(request.node.name))}")
    client.create()
    return client


def tinker_datum(length=2, **more):
    inputs = {"target_tokens": np.full(length, 6), "weights": np.ones(length, np.float32)} | more
    return tinker.Datum(model_input=tinker.ModelInput.from_ints([5] * length), loss_fn_inputs=inputs)


def assert_dropped_and_next_step_whole(client, good, adam):
    with pytest.raises(Exception, match="this step is dropped"):
        client.optim_step(adam).result()
    client.forward_backward([good], "cross_entropy")
    metrics = client.optim_step(adam).result().metrics
    assert (metrics["tokens"], metrics["step"]) == (2, 1)


@pytest.mark.slow
@pytest.mark.parametrize("place", PLACES)
def test_an_oversized_call_of_the_sdk_fails_its_step_alone(small_server, place):
    client, bystander = small_server.client(), small_server.client()
    bystander.forward_backward([tinker_datum()], "cross_entropy").result()
    for index in range(3):
        if index == PLACES[place]:
            with pytest.raises(tinker.APIStatusError, match="--max-body-mib"):
                client.forward_backward([tinker_datum(100_000)], "cross_entropy").result()
        else:
            client.forward_backward([tinker_datum()], "cross_entropy")
    assert_dropped_and_next_step_whole(client, tinker_datum(), tinker.AdamParams())
    assert bystander.optim_step(tinker.AdamParams()).result().metrics["tokens"] == 2


def test_a_call_that_fails_inside_the_sdk_fails_its_step(small_server):
    client = small_server.client()
    with pytest.raises((TypeError, ValueError)):
        client.forward_backward([tinker_datum()], "cross_entropy", {"z_loss_coef": [1]}).result()
    client.forward_backward([tinker_datum()], "cross_entropy")
    assert_dropped_and_next_step_whole(client, tinker_datum(), tinker.AdamParams())


def test_an_oversized_call_of_xorl_client_fails_its_step(small_server):
    xorl = import_xorl()
    client = xorl.ServiceClient(base_url=small_server.url).create_training_client(small_server.model, model_id="big")
    with pytest.raises(Exception, match="--max-body-mib"):
        client.forward_backward([OVERSIZED]).result()
    client.forward_backward([DATUM])
    assert_dropped_and_next_step_whole(client, DATUM, xorl.AdamParams())


def test_an_oversized_forward_is_no_part_of_a_step(small_server, raw):
    client = small_server.client()
    client.forward_backward([tinker_datum()], "cross_entropy")
    with pytest.raises(tinker.APIStatusError, match="--max-body-mib"):
        client.forward([tinker_datum(100_000)], "cross_entropy").result()
    assert client.optim_step(tinker.AdamParams()).result().metrics["tokens"] == 2

    assert raw.post("forward", seq_id=1, forward_input={"data": [OVERSIZED]}).status_code == 413
    raw.backward(2)
    assert raw.optim_step(3)["metrics"]["tokens"] == 2


def backward_body(raw, seq_id, datum=DATUM):
    return json.dumps({"model_id": raw.model_id, "seq_id": seq_id, "forward_backward_input": {"data": [datum]}})


def send_oversized(raw, seq_id):
    assert raw.http.post("forward_backward", content=backward_body(raw, seq_id, OVERSIZED)).status_code == 413


def send_oversized_in_chunks(raw, seq_id):
    chunks = iter([backward_body(raw, seq_id, OVERSIZED).encode()])
    assert raw.http.post("forward_backward", content=chunks).status_code == 413


def send_broken_json(raw, seq_id):
    assert raw.http.post("forward_backward", content=backward_body(raw, seq_id)[:-9]).status_code == 400


def send_and_hang_up(raw, seq_id):
    body, url = backward_body(raw, seq_id), raw.http.base_url
    head = f"POST /api/v1/forward_backward HTTP/1.1\r\nHost: {url.host}\r\nContent-Length: {len(body)}\r\n\r\n"
    with socket.create_connection((url.host, url.port)) as connection:
        connection.sendall((head + body[:-9]).encode())


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("send_badly", [send_oversized, send_oversized_in_chunks, send_broken_json, send_and_hang_up])
def test_a_refused_call_fails_its_step_wherever_it_is(raw, send_badly, place):
    raw.backward(1)
    raw.optim_step(2)
    for index in range(3):
        if index == PLACES[place]:
            send_badly(raw, 3 + index)
        else:
            raw.backward(3 + index)
    assert f"request {3 + PLACES[place]} never arrived" in raw.optim_step(6)["error"]
    raw.backward(7)
    metrics = raw.optim_step(8)["metrics"]
    assert (metrics["tokens"], metrics["step"]) == (2, 2)


@pytest.mark.parametrize("send_badly", [send_oversized, send_broken_json])
def test_a_refused_call_without_a_number_fails_its_step(raw, send_badly):
    send_badly(raw, None)
    raw.backward(None)
    assert "was refused" in raw.optim_step(None)["error"]
    assert raw.take_step() == 1


def test_a_call_that_reuses_a_number_fails_its_step(raw):
    raw.backward(1)
    with pytest.raises(httpx.HTTPStatusError):
        raw.backward(1, [DATUM] * 2)
    assert "was refused" in raw.optim_step(2)["error"]


def test_a_call_refused_for_a_full_queue_counts_only_if_it_is_retried(raw):
    raw.keep_busy()
    last_accepted = raw.fill_queue()[-1]
    assert raw.http.post("forward_backward", content=backward_body(raw, 1)).status_code == 429
    assert raw.http.post("forward_backward", content=backward_body(raw, 4)).status_code == 429
    raw.fetch(last_accepted)
    raw.backward(1)
    raw.backward(2)
    assert raw.optim_step(3)["metrics"]["tokens"] == 4
    raw.backward(5)
    assert "request 4 never arrived" in raw.optim_step(6)["error"]


def test_a_late_call_does_not_join_the_next_step(raw):
    raw.backward(1)
    assert "request 2 never arrived" in raw.optim_step(3)["error"]
    with pytest.raises(httpx.HTTPStatusError):
        raw.backward(2)
    raw.backward(4)
    assert raw.optim_step(5)["metrics"]["tokens"] == 2


def test_an_early_call_fails_both_steps(raw):
    raw.backward(1)
    raw.backward(3)
    assert "request 3 arrived before" in raw.optim_step(2)["error"]
    raw.backward(4)
    assert "request 3 never arrived" in raw.optim_step(5)["error"]


def test_a_failed_load_does_not_hide_a_gap(raw):
    raw.backward(1)
    assert "no checkpoint" in raw.result("load_weights", seq_id=3, path="xorl://none/weights/none")["error"]
    assert "request 2 never arrived" in raw.optim_step(4)["error"]


def test_a_refused_optim_step_does_not_reach_the_next_step(raw):
    raw.backward(1)
    assert raw.post("optim_step", seq_id=2, adam_params={"learning_rate": -1}).status_code == 400
    raw.backward(3)
    assert raw.optim_step(4)["metrics"]["tokens"] == 2


def test_a_failed_creation_does_not_disturb_the_model_with_that_id(raw):
    raw.backward(1)
    assert "loads no other model" in raw.create(base_model="other")["error"]
    raw.backward(1)  # a retry
    assert raw.optim_step(2)["metrics"]["tokens"] == 2

"""No client can fail or starve another. Each test looks at the order of events, and none at a clock."""

import pytest
from serving import DATUM, Raw, Server, step, tinker

from isograd.server.jobs import BusyError, Job, Jobs

PROMPT = tinker.ModelInput.from_ints([5, 6])
DATA = [tinker.Datum(model_input=PROMPT, loss_fn_inputs={"target_tokens": [6, 7], "weights": [1.0, 1.0]})]


def new_client(server, model_id):
    client = Raw(server, model_id)
    client.create()
    return client


@pytest.mark.slow
def test_clients_take_turns(small_server):
    greedy, other = new_client(small_server, "greedy"), small_server.client()
    greedy.keep_busy()
    saves = [greedy.post("save_weights", path=f"c{number}") for number in range(30)]
    others_file = small_server.file(other.save_state("one").result().path)
    files = [small_server.file(greedy.fetch(save)["path"]) for save in saves]
    assert sum(file.stat().st_mtime_ns < others_file.stat().st_mtime_ns for file in files) <= 1


@pytest.fixture
def own_server(model_dir, tmp_path):
    """In the shared one, other tests may have filled the store, which drops a departed client's results first."""
    with Server(model_dir, tmp_path / "state") as server:
        yield server


@pytest.mark.slow
def test_a_departed_clients_queue_is_dropped_but_its_save_is_not(own_server):
    leaving = Raw(own_server, "leaving:train:0")
    leaving.create(model_id=None, session_id="leaving", model_seq_id=0)
    leaving.keep_busy()
    call = {"forward_backward_input": {"data": [DATUM]}}
    leaving.post("forward_backward", **call)
    update = leaving.post("optim_step", adam_params={})
    save = leaving.post("save_weights", path="last")
    calls = [leaving.post("forward_backward", **call) for _ in range(30)]
    leaving.http.post("sessions/leaving/finish", json={"reason": {"type": "interrupted"}}).raise_for_status()
    assert all("closed" in leaving.fetch(call).get("error", "") for call in calls)
    assert leaving.fetch(update)["metrics"]["step"] == 1
    assert own_server.file(leaving.fetch(save)["path"]).exists()


def test_a_client_that_fills_the_queue_shuts_out_only_itself(small_server):
    greedy, other = new_client(small_server, "filling"), new_client(small_server, "modest")
    greedy.keep_busy()
    accepted = greedy.fill_queue()
    assert other.take_step() == 1
    assert len(accepted) == 39  # with the long one, --max-queue
    greedy.fetch(accepted[-1])


@pytest.mark.slow
def test_a_client_that_fills_the_result_store_loses_only_its_own_results(small_server):
    greedy, other = new_client(small_server, "flooding"), new_client(small_server, "slow")
    unfetched = other.post("forward", forward_input={"data": [DATUM]})
    first = greedy.post("forward", forward_input={"data": [DATUM]})
    for _ in range(100):
        greedy.result("forward", forward_input={"data": [DATUM]})
    assert other.fetch(unfetched)["metrics"]["tokens:sum"] == 2
    assert greedy.http.post("retrieve_future", json=first.json()).status_code == 404


@pytest.mark.slow
def test_a_large_sampling_request_gives_way_and_its_samples_do_not_change(small_server):
    sampler = small_server.service().create_sampling_client(base_model=small_server.model).result()
    params = tinker.SamplingParams(max_tokens=10, seed=1, stop=[])
    few = sampler.sample(PROMPT, 130, params).result().sequences
    other = new_client(small_server, "between")
    many = sampler.sample(PROMPT, 2000, params, include_prompt_logprobs=True)
    for _ in range(2):
        other.take_step()
    assert not many.future().done()
    sequences = many.result().sequences
    assert [s.tokens for s in sequences[:130]] == [s.tokens for s in few]
    assert len({tuple(s.tokens) for s in sequences}) == 2000
    assert len(many.result().prompt_logprobs) == 2


def test_a_request_that_its_client_gives_up_is_cancelled(small_server):
    client = Raw(small_server)
    long = client.start_sampling(num_samples=4096)
    assert isinstance(client.fetch(client.start_sampling(num_samples=1, max_tokens=3)), bytes)
    assert client.cancel(long)


@pytest.mark.slow
def test_a_tiny_temperature_is_greedy_and_fails_nobody(small_server):
    samplers = [small_server.service().create_sampling_client(base_model=small_server.model).result() for _ in range(4)]
    new_client(small_server, "busy").keep_busy()  # so that all four wait, and share a batch
    futures = [
        sampler.sample(PROMPT, 1, tinker.SamplingParams(max_tokens=5, temperature=temperature, stop=[]))
        for sampler, temperature in zip(samplers, (1, 0, 1e-40, 1e-300), strict=True)
    ]
    ordinary, greedy, *tiny = [future.result().sequences[0].tokens for future in futures]
    assert len(ordinary) == 5
    assert tiny == [greedy, greedy]


def test_the_limits_on_bytes_are_shared_too():
    jobs = Jobs(max_queue=10, max_results=10, max_bytes=100)
    modest = Job(lambda: bytes(10), "modest")
    greedy = [Job(lambda: bytes(40), "greedy", size=33) for _ in range(3)]
    for job in [modest, *greedy]:
        jobs.submit(job)
    jobs.check_room("modest", 50)
    for owner, size in (("greedy", 2), ("modest", 51)):
        with pytest.raises(BusyError):
            jobs.check_room(owner, size)
    while jobs.owners():
        jobs.work_one_turn()
    assert [jobs.find(job.id) is not None for job in [modest, *greedy]] == [True, False, True, True]


@pytest.mark.slow
def test_more_samples_at_once_than_the_server_may_open_files(model_dir, tmp_path):
    with Server(model_dir, tmp_path / "state", open_files=(128, 128)) as server:
        other = server.client()
        service = server.service()
        # The SDK holds back what one sampler has over the server's limit. Ten are not held back.
        samplers = [service.create_sampling_client(base_model=server.model).result() for _ in range(10)]
        new_client(server, "busy").keep_busy()
        params = tinker.SamplingParams(max_tokens=20, stop=[])
        futures = [samplers[number % 10].sample(PROMPT, 1, params) for number in range(300)]
        assert step(other, [DATA])[1]["step"] == 1
        assert server.file(other.save_state("meanwhile").result(timeout=60).path).exists()
        assert all(len(future.result(timeout=120).sequences[0].tokens) == 20 for future in futures)
        assert len(server.log.read_text().partition(server.url)[2].strip().splitlines()) <= 1  # one warning

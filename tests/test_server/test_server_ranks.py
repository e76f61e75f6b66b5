"""The server under torchrun."""

import os

import formulas
import psutil
import pytest
import tiny
import torch
from forking import on_ranks
from pytest import approx
from runs import TORCHRUN
from serving import Raw, Server, datum, step, tinker
from stepping import plain_sft

from isograd.server.checkpoint_file import read_header

pytestmark = pytest.mark.slow


def test_the_server_on_two_ranks_trains_and_saves_on_sigterm(model_dir, tmp_path):
    stock = tiny.model(dtype=torch.float32).double()
    examples = [e for e in tiny.ragged(weights=False) if len(e.input_ids) > 1]
    data = [datum(e, weights=1) for e in examples]
    with Server(model_dir, tmp_path / "state", "--dtype float64", TORCHRUN) as server:
        client = server.client(rank=0, normalization="token_mean")
        results, metrics = step(client, [data[:1], data[1:]], learning_rate=0)
        assert metrics["grad_norm"] == approx(plain_sft(stock, examples)[1].norm().item())
        for e, output in zip(examples[1:], results[1].loss_fn_outputs, strict=True):
            assert output["logprobs"].to_numpy()[e.positions] == approx(formulas.logprobs(stock, e).tolist(), abs=1e-5)
        with pytest.raises(tinker.RequestFailedError):
            step(client, [data], "ppo")
        adapted = server.client()
        step(adapted, [data], learning_rate=0.01, eps=1e-8)
        path = adapted.save_state("a").result().path
        resumed = server.service().create_training_client_from_state_with_optimizer(path).result()
        sampler = adapted.save_weights_and_get_sampling_client().result()
        trained = adapted.forward(data[1:2], "cross_entropy").result().loss_fn_outputs[0]["logprobs"].tolist()
        assert sampler.compute_logprobs(data[1].model_input).result()[1:] == approx(trained[:-1], abs=1e-6)
        assert step(resumed, [data])[1] == step(adapted, [data])[1]

        server.close_clients()
        raw = Raw(server)
        raw.create()
        raw.take_step()
        raw.start_sampling(num_samples=4096)
        ranks = psutil.Process(server.process.pid).children()
    assert read_header(server.file("xorl://default/weights/autosave"))["steps"] == 1
    assert len(ranks) == 2 and not any(rank.is_running() for rank in ranks)
    assert "SIGKILL" not in server.log.read_text()


@pytest.mark.parametrize(
    ("seed", "flags", "cause"),
    [
        (1, "", "rank 1 differs from rank 0 in the weights of --model"),
        (0, "--dtype float64", "rank 1 differs from rank 0 in --dtype"),
    ],
)
def test_ranks_that_differ_do_not_start_to_serve(cli, seed, flags, cause):
    tiny.save("host0/base")
    tiny.save("host1/base", seed=seed)

    def serve(rank):
        os.chdir(f"host{rank}")
        return cli.call(f"serve --model base --port 0 --state-dir ../state {flags if rank else ''}"), cli.stderr

    for code, message in on_ranks(2, serve, timeout=60):
        assert code == 2 and cause in message

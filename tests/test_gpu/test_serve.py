"""The server down its CUDA branches, on the simulated device."""

import json
import os
import re
from contextlib import redirect_stderr
from types import SimpleNamespace

import formulas
import pytest
import tiny
from serving import DATUM, Raw, wait_until
from simulated_cuda import simulate

from isograd import Example
from isograd.cli import main


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_the_server_trains_and_samples_on_the_device(model_dir, tmp_path, ranks):
    log = tmp_path / "log"
    log.touch()

    def serve(gpu):
        def note_launches_and_exit(code, leave=os._exit):
            (tmp_path / f"launches-{os.environ['RANK']}").write_text(json.dumps(gpu.launches))
            leave(code)

        os._exit = note_launches_and_exit  # how the server ends
        with log.open("a") as file, redirect_stderr(file):
            main(["serve", "--model", str(model_dir), "--state-dir", str(tmp_path / "state"), "--port", "0"])
        os._exit(0)  # without waiting for the first rank, which is gone

    def use(processes):
        wait_until(lambda: "Serving" in log.read_text() or not processes[0].is_alive(), 120)
        server = SimpleNamespace(model=str(model_dir), url=re.search(r"http://127.0.0.1:\d+", log.read_text())[0])
        expected = formulas.logprobs(tiny.model(), Example.from_completion([5], [6, 7])).tolist()
        for lora_rank in (2, 0):
            client = Raw(server, f"rank{lora_rank}")
            client.create(lora_config={"rank": lora_rank})
            outputs = client.backward(None, [DATUM, DATUM])["loss_fn_outputs"]
            assert outputs[1]["logprobs"]["data"] == pytest.approx(expected, abs=0.05)
            assert client.optim_step(None)["metrics"]["grad_norm"] > 0
        assert client.fetch(client.start_sampling(num_samples=2, max_tokens=3))
        processes[0].terminate()

    simulate(serve, ranks, meanwhile=use)
    for rank in range(ranks):
        assert {"attention_backward", "triton backward"} <= json.loads(
            (tmp_path / f"launches-{rank}").read_text()
        ).keys()

"""The server under a real memory limit."""

import formulas
import pytest
import tiny
from scarcity import WIDE, cap_memory, random_examples
from serving import Server, datum, flat, step, tinker


@pytest.mark.slow
def test_a_request_that_runs_out_of_memory_is_redone_and_earlier_calls_still_count(tmp_path):
    stock, examples = tiny.model(**WIDE), random_examples([3, 400, 17, 230, 150] * 8)
    data = [datum(example, weights=1) for example in examples]
    with Server(tiny.save(tmp_path / "wide", **WIDE), tmp_path / "state", "--micro-batch-tokens 6500") as server:
        client = server.client(rank=0)
        before = flat(server.weights(client))
        client.forward_backward(data[:3], "cross_entropy").result()
        cap_memory(server.process.pid, 200)
        step(client, [data[3:]])
        update = before - flat(server.weights(client))
        assert "From here on --micro-batch-tokens is" in server.log.read_text()

        (too_long,) = random_examples([30000])
        with pytest.raises(tinker.RequestFailedError, match="one sequence or pair of 29,999 tokens does not fit"):
            client.forward([datum(too_long, weights=1)], "cross_entropy").result()
        assert step(client, [data[:1]])[1]["step"] == 2

    for example in examples:
        (-formulas.logprobs(stock, example).sum()).backward()
    gradient = flat({name: weight.grad for name, weight in stock.named_parameters()})
    assert formulas.distance(update.double(), gradient.double()) < 1e-5

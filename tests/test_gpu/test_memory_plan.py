"""The memory plan and the out-of-memory retry on the simulated device, whose capacity is a real limit."""

import formulas
import pytest
import tiny
import torch
from scarcity import notices, quick_garbage_collection, random_examples
from simulated_cuda import simulate
from stepping import plain_sft

from isograd import Engine, LanguageModel, losses
from isograd.parallel.placement import whole

SFT = losses.named("sft")


@pytest.mark.slow
def test_two_sharded_ranks_retry_a_batch_that_does_not_fit_on_one():
    sizes, examples = {"intermediate_size": 256}, random_examples([40, 3, 17, 25] * 4)

    def work(gpu):
        model = LanguageModel(tiny.model(**sizes), dtype=torch.float32, shard_to=torch.device("cuda:0"))
        engine = Engine(model, torch.optim.SGD(model.parameters(), lr=1), micro_batch_tokens=1000)
        before = torch.cat([whole(weight).flatten().cpu() for weight in model.parameters()])
        if model.ranks.rank == 1:
            gpu.memory.capacity = gpu.memory.allocated + 2**20
        with notices() as said, quick_garbage_collection():
            engine.forward_backward(examples, SFT)
        engine.optim_step()
        return before - torch.cat([whole(weight).flatten().cpu() for weight in model.parameters()]), said

    _, gradient = plain_sft(tiny.model(**sizes), examples)
    for update, said in simulate(work, ranks=2):
        assert "From here on --micro-batch-tokens" in said[-1]
        assert formulas.distance(update.double(), gradient) == pytest.approx(0, abs=1e-5)

"""The ledger with a GradScaler, accelerate and Lightning, against stock transformers on each uncut batch."""

import os
import runpy
import socket
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from forking import on_ranks

import isograd

EXAMPLES = Path(__file__).parents[2] / "examples"


def flat(model):
    return torch.cat([weight.detach().flatten() for weight in model.parameters()])


@pytest.fixture
def common(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    import ledger_common

    return ledger_common


def three_steps(common):
    model = common.tiny_model()
    start, optimizer = flat(model), torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(3):
        rows = [row for batch in common.micro_batches(step) for row in zip(*batch.values(), strict=True)]
        counts = [(labels[1:] != -100).sum() for _, labels in rows]
        losses = [model(input_ids=ids[None], labels=labels[None]).loss for ids, labels in rows]
        (sum(map(torch.mul, losses, counts)) / sum(counts)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return start, flat(model)


@pytest.mark.parametrize(
    ("name", "ranks", "bound"),
    [
        ("scaler", 1, 5e-3),
        *(
            pytest.param(name, ranks, 1e-4, marks=pytest.mark.slow)
            for name in ("accelerate", "lightning")
            for ranks in (1, 2)
        ),
    ],
)
def test_an_example(common, name, ranks, bound):
    if name == "lightning":
        import lightning  # noqa: F401  (once, and not on each rank)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def run(rank):
        if ranks > 1:
            os.environ |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "LOCAL_RANK": str(rank), "GROUP_RANK": "0"}
            os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "OMP_NUM_THREADS": "1"}
        sys.argv = [name, str(ranks)]
        names = runpy.run_path(str(EXAMPLES / f"ledger_{name}.py"))
        assert dist.is_initialized() == (ranks > 1)
        return flat(names.get("module") or names["model"])

    start, expected = three_steps(common)
    for weights in on_ranks(ranks, run, timeout=60):
        assert (weights - expected).norm() < bound * (expected - start).norm()


def test_a_scaler_skips_a_step_that_overflows_and_the_norm_is_unscaled(common):
    norms = []
    for scale in (1.0, 2.0**10, 2.0**127):
        model, scaler = common.tiny_model(), torch.amp.GradScaler("cpu", init_scale=scale)
        ledger, before = isograd.Ledger(model, scaler=scaler), flat(model)
        ledger.backward(common.term_of(model, common.micro_batches(0)[0]))
        norms.append(ledger.settle(max_grad_norm=0.01)["grad_norm"])
        scaler.step(torch.optim.SGD(model.parameters(), lr=1))
        scaler.update()
        assert (flat(model) - before).norm() == pytest.approx(0.01 if scale < 2**127 else 0, rel=1e-3)
    assert norms[1] == pytest.approx(norms[0]) and not norms[2] < float("inf") and scaler.get_scale() == 2.0**126

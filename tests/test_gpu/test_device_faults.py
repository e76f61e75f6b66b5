"""Lists and CPU tensors beside a GPU's tensors, and the ranks' time-out."""

import atexit
import time

import pytest
import torch
import torch.distributed as dist
from forking import on_ranks
from scarcity import run_out
from simulated_cuda import simulate

from isograd import Ledger, Max, Mean, Term, Tokens, losses
from isograd.core.ranks import Ranks
from isograd.engine.build import Loader
from isograd.parallel import launch


def test_tokens_follow_their_values_to_the_device():
    def steps(device):
        logprobs = torch.tensor([-4.0, -1.0, -2.0, -0.5], device=device, requires_grad=True)
        constants = {"advantages": torch.tensor([1.0, -1.0, -1.0, 2.0]), "old_logprobs": logprobs.detach().cpu()}
        bare, weights = Tokens([1, 3], seq_weights=[2, 1]), torch.tensor([1.0, 0.0, 2.0, 1.0])
        pieces = [
            losses.named("sft")(bare.with_inputs(logprobs=logprobs)),
            losses.named("ppo")(bare.with_inputs(**constants).with_inputs(logprobs=logprobs)),
            losses.named("ppo")(Tokens([1, 3], **constants, logprobs=logprobs, token_weights=weights)),
            {"a": Term(logprobs, bare), "b": Term(logprobs**2, bare), "max": Max(logprobs, bare)},
            {"a": Term(bare.spread(bare.seq_mean(logprobs)), bare), "mean": Mean(logprobs, bare)},
            Term(logprobs[1:], bare.where(logprobs > -3, "likely")),
        ]
        results = []
        for piece in pieces:
            logprobs.grad, ledger = None, Ledger([logprobs])
            ledger.backward(piece)
            results.append((ledger.settle(), logprobs.grad.tolist()))
        return results

    [on_device] = simulate(lambda _: steps("cuda"))
    assert on_device == steps("cpu")
    assert on_device[0][1] == pytest.approx([-0.4, -0.2, -0.2, -0.2])


def test_assemble_takes_places_on_the_cpu():
    def work(_):
        rank = dist.get_rank()
        own = torch.tensor([10.0 + rank], device="cuda")
        return Ranks.world(2).assemble(own, torch.tensor([1 - rank]), 2).tolist()

    assert simulate(work, ranks=2) == [[11, 10], [11, 10]]


@pytest.mark.slow
def test_a_context_group_waits_no_longer_than_the_rank_timeout(cli, monkeypatch):
    cli.write("d.jsonl", [{"input_ids": [3, 4, 5], "labels": [3, 4, 5]}])
    exchange = dist.all_to_all_single

    def work(rank):
        def stall(*args, **options):
            (cli.path / f"arrived{rank}").touch()
            while not (cli.path / "arrived0").exists():  # The delay counts from when the first rank begins to wait.
                time.sleep(0.01)
            time.sleep(6 * rank)
            return exchange(*args, **options)

        monkeypatch.setattr(dist, "all_to_all_single", stall)
        return cli.error("sft --data d.jsonl --context-parallel 2 --rank-timeout 4 --output run")

    assert "Timed out waiting 4000ms" in on_ranks(2, work, timeout=60)[0]


@pytest.mark.slow
@pytest.mark.parametrize("command", ["sft --data d.jsonl --output run", "serve --port 0 --state-dir state"])
def test_a_rank_that_runs_out_of_memory_while_loading_does_not_wait_for_nccl_at_exit(cli, monkeypatch, command):
    cli.write("d.jsonl", [{"input_ids": [3, 4, 5], "labels": [3, 4, 5]}])

    def work(_):
        at_exit = [launch._leave_ranks]
        monkeypatch.setattr(atexit, "unregister", at_exit.remove)
        monkeypatch.setattr(Loader, "wrap", lambda *_, **__: run_out())
        return cli.call(f"{command} --device cuda:0"), "error: out of memory" in cli.stderr, at_exit

    assert simulate(work, ranks=2) == [(2, True, [])] * 2

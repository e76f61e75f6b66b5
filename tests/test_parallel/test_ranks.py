"""Any number of ranks gives the gradient and metrics of one process, and of stock transformers."""

import subprocess
import sys
from functools import partial

import formulas
import pytest
import tiny
import torch
from forking import on_ranks
from pytest import approx
from runs import RL, TORCHRUN, command, saved, untimed, write_files
from stepping import assert_matches, clipped_with_kl, plain_sft, with_rollout
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from isograd import Aggregation, Engine, InputError, LanguageModel, Ledger, Max, Term, Tokens, losses
from isograd.core.ranks import Ranks
from isograd.parallel.placement import whole
from isograd.sequences.packing import assign_micro_batches

CPU = torch.device("cpu")
# The ranks, and how many of them share a context.
SHAPES = [(2, 1), *(pytest.param(*shape, marks=pytest.mark.slow) for shape in [(3, 1), (4, 1), (2, 2), (4, 2)])]
LOSSES = {
    "sft": losses.named("sft"),
    "grpo": losses.named("ppo", Aggregation("group_mean_token_mean"), kl_coef=0.3),
    "gspo": losses.named(
        "gspo", Aggregation("seq_mean_token_mean"), correction={"level": "seq_mean", "normalize": True}
    ),
    "dpo": losses.DPO(sft_coef=0.1),
    "ppo": losses.named("ppo", Aggregation("seq_mean_token_mean"), entropy_coef=0.1) + losses.ValueLoss(value_clip=0.1),
}


class Recorder(torch.optim.SGD):
    def step(self):
        self.gradient = torch.cat([whole(p.grad).flatten() for p in self.param_groups[0]["params"]])


def steps(ranks, family, lora, cases, dtype=torch.float64, **options):
    """Metrics and clipped gradient for each case. The second batch leaves most ranks with nothing."""
    results = []
    for name, loss in cases.items():
        stock = tiny.model(family, dtype)
        examples = with_rollout(stock, tiny.ragged(), 0.7)
        stock = tiny.with_lora(stock, ["q_proj", "v_proj", "lm_head"]) if lora else stock
        model = LanguageModel(
            stock,
            value_head=tiny.value_head(stock) if name == "ppo" else None,
            ranks=ranks,
            shard_to=CPU if ranks.size > 1 else None,
            **options,
        )
        engine = Engine(model, Recorder(formulas.trainable(model)), micro_batch_tokens=20)
        for batch in (examples, examples[4:6]):
            batch = list(zip(batch[0::2], batch[1::2], strict=True)) if name == "dpo" else batch
            engine.forward_backward(batch, loss, temperature=1.0 if name == "sft" else 0.7)
            results.append((engine.optim_step(0.01), engine.optimizer.gradient))
    return results


def assert_same(size, context, work, bound=1e-10):
    right = work(Ranks())
    for seen in on_ranks(size, lambda _: work(Ranks.world(context))):
        for (metrics, gradient), (right_metrics, right_gradient) in zip(seen, right, strict=True):
            assert (gradient - right_gradient).norm() <= bound * right_gradient.norm()
            assert metrics == approx(right_metrics, rel=bound, abs=bound)
    return seen


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize(("size", "context"), SHAPES)
def test_every_method_on_every_shape(size, context, lora):
    seen = assert_same(size, context, partial(steps, family="llama", lora=lora, cases=LOSSES))
    if not lora:
        stock = tiny.model(dtype=torch.float64)
        examples = with_rollout(stock, tiny.ragged(), 0.7)
        references = plain_sft(stock, examples), clipped_with_kl(stock, examples, {"mode": "group_mean_token_mean"})
        for (metrics, clipped), right in zip((seen[0], seen[2]), references, strict=True):
            assert clipped.norm() == approx(0.01)
            assert_matches((metrics, clipped * metrics["grad_norm"] / 0.01), right)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "size", "context", "options"),
    [
        ("gemma2", 3, 3, {"activation_checkpointing": True}),  # 4 heads on 3 ranks
        ("gpt_oss", 3, 3, {}),  # each rank takes the sinks of its own heads
        ("gpt2", 2, 1, {"dtype": torch.float32}),
        ("mixtral", 4, 2, {}),
        ("bloom", 2, 1, {"dtype": torch.float32}),
    ],
)
@pytest.mark.filterwarnings("ignore:.*one sequence at a time")
def test_other_families(family, size, context, options):
    loss = LOSSES["sft"] + losses.BalanceLoss(2) if family == "mixtral" else LOSSES["sft"]
    bound = 1e-5 if "dtype" in options else 1e-10
    assert_same(size, context, partial(steps, family=family, lora=False, cases={"sft": loss}, **options), bound)


def test_work_is_balanced_by_tokens():
    sequences = [[torch.full((length,), index).numpy()] for index, length in enumerate([400] * 2 + [10] * 160)]
    loads = [
        sum(len(sequences[index][0]) for piece in pieces for index in piece)
        for pieces in assign_micro_batches(sequences, 500, True, 3)
    ]
    assert loads == [800, 800, 800]


class Weights(torch.nn.Module):
    def __init__(self, values):
        super().__init__()
        self.values = torch.nn.Parameter(torch.tensor(values))

    def forward(self, indices):
        return self.values[indices]


@pytest.mark.parametrize("wrapper", [lambda x: x, DistributedDataParallel], ids=["bare", "ddp"])
@pytest.mark.parametrize("shares", [([[0]], [[1, 2, 3]]), ([[0], [1], [2, 3]], [[]]), ([], [[0, 1], [2, 3]])])
def test_no_world_size_factor_and_no_hang_with_nothing_to_do(wrapper, shares):
    def work(rank):
        model, results = wrapper(weights := Weights([4.0, 1, 1, 1])), []
        for _ in range(3):
            ledger = Ledger(model)
            for piece in shares[rank]:
                values, tokens = model(piece), Tokens([len(piece)])
                ledger.backward({"x": Term(values, tokens), "largest": Max(values, tokens)})
            results.append((ledger.settle(), weights.values.grad.tolist()))
            model.zero_grad()
        return results

    right = {"loss": 1.75, "x": 1.75, "largest": 4, "grad_norm": 0.5, "tokens": 4}, [0.25] * 4
    assert on_ranks(2, work) == [[right] * 3] * 2


def test_the_clip_uses_the_global_norm_under_a_users_own_fsdp():
    def work(rank):
        model = torch.nn.Sequential(torch.nn.Linear(1, 2, bias=False), torch.nn.Identity())
        fully_shard(model[0])
        fully_shard(model)
        with pytest.raises(InputError, match="FSDP2 model itself"):
            Ledger(model.parameters())
        ledger = Ledger(model)
        ledger.backward(Term(model(torch.tensor([[3.0 + rank]]))[:, rank], Tokens([1]), Aggregation("token_sum")))
        return ledger.settle(max_grad_norm=1)["grad_norm"], whole(model[0].weight.grad).flatten().tolist()

    assert on_ranks(2, work) == [(5, approx([0.6, 0.8]))] * 2


def test_no_target_is_lost_where_a_sequence_is_split():
    def work(_):
        from isograd import Example

        engine = Engine(LanguageModel(tiny.model(), ranks=Ranks.world(2)))
        return engine.evaluate([Example.from_labels([1, 2, 3, 4], [1, 2, 3, 4])], LOSSES["sft"])

    right = formulas.stock_output(tiny.model(), [1, 2, 3, 4], labels=torch.tensor([[1, 2, 3, 4]])).loss.item()
    assert on_ranks(2, work) == [approx({"loss": right, "nll": right, "tokens": 3})] * 2


def test_ranks_that_give_the_engine_different_batches_are_refused():
    def work(rank):
        with pytest.raises(InputError, match="same, whole batch"):
            Engine(LanguageModel(tiny.model())).evaluate(tiny.ragged(rank), LOSSES["sft"])
        with pytest.raises(InputError, match="must agree on all ranks"):
            Engine(LanguageModel(tiny.model()), share_prefixes=rank == 0).evaluate(tiny.ragged(), LOSSES["sft"])

    on_ranks(2, work)


@pytest.fixture
def files(cli):
    return write_files(cli)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "size", "parallel"),
    [
        ("sft --data d.jsonl --eval-data d.jsonl --batch-size 9", 3, ""),
        ("sft --data d.jsonl --lora-rank 2 --merge-lora", 2, "--no-shard"),
        ("dpo --data pairs.jsonl --eval-data pairs.jsonl --lora-rank 2 --batch-size 2", 4, "--context-parallel 2"),
        (f"grpo {RL} --eval-data prompts.jsonl --batch-size 1 --kl-coef 0.1 --whiten --steps-per-rollout 2", 3, ""),
        (f"ppo {RL} --lora-rank 2 --kl-reward-coef 0.1", 2, ""),
        ("distill --data prompts.jsonl --teacher teacher --max-new-tokens 6", 2, "--context-parallel 2"),
    ],
    ids=["sft", "sft-replicated", "dpo", "grpo", "ppo", "distill"],
)
def test_the_commands(files, line, size, parallel):
    tiny.save(files.path / "teacher", "qwen3", seed=1)
    files.model = tiny.save(files.path / "narrow", "gemma2", dtype=torch.bfloat16, hidden_size=24)
    line += " --steps 3 --dtype float64 --lr 1e-3 --micro-batch-tokens 30"
    right = untimed(files.run(line, "one"))
    assert command(files, size, f"{line} {parallel}", "many") == [0] * size
    assert untimed(files.rows("many/metrics.jsonl")) == [approx(row, rel=1e-8, abs=1e-10) for row in right]
    assert formulas.distance(saved(files, "many"), saved(files, "one")) < 1e-10
    assert (files.path / "many/model/tokenizer.json").exists()


@pytest.mark.slow
def test_a_dead_rank_ends_the_job(files):
    files.write(
        "die.py",
        "import os\nimport isograd\ncalls = []\ndef loss(tokens):\n    calls.append(1)\n"
        "    if os.environ['RANK'] == '1' and len(calls) > 60:\n        os.kill(os.getpid(), 9)\n"
        "    return isograd.Term(-tokens['logprobs'], tokens)",
    )
    line = f"-m isograd sft --model {files.model} --data d.jsonl --steps 500 --loss die.py:loss"
    line += " --output run --save-every 5"
    result = subprocess.run([sys.executable, *TORCHRUN, *line.split()], capture_output=True, text=True, timeout=240)
    assert result.returncode
    assert 5 < len(files.rows("run/metrics.jsonl")) < 500
    assert list((files.path / "run/checkpoints").glob("step-*"))

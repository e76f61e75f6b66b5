"""A call that runs out of memory is cut smaller and redone, and gives the update of stock transformers."""

import itertools
import re
from functools import partial

import formulas
import pytest
import tiny
import torch
import torch.distributed as dist
from forking import on_ranks
from peft import LoraConfig, get_peft_model
from scarcity import notices, quick_garbage_collection, run_out, run_out_in
from stepping import assert_matches, clipped_with_kl, plain_sft, with_rollout
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from isograd import Aggregation, Engine, InputError, LanguageModel, losses
from isograd.core.ranks import Ranks
from isograd.loading.pretrained import Pretrained
from isograd.parallel.placement import whole
from isograd.parallel.together import RankError

pytestmark = pytest.mark.filterwarnings("ignore::isograd.Notice")
SFT = losses.named("sft")
GROUPED = losses.named("ppo", Aggregation("group_mean_token_mean"), kl_coef=0.3)
# Its statistic of the whole batch costs a pass of the model between two collectives.
NORMALIZED = losses.named("gspo", correction={"level": "seq_mean", "normalize": True})
SHAPES = {"replicated": (2, 1, False), "fsdp": (2, 1, True), "context": (4, 2, False), "fsdp-context": (2, 2, True)}


class Recorder(torch.optim.SGD):
    def step(self):
        self.gradient = torch.cat([whole(p.grad).flatten() for p in self.param_groups[0]["params"]])


def new_engine(stock=None, ranks=None, shard=False, **options):
    stock = stock or tiny.model(dtype=torch.float64)
    model = LanguageModel(stock, ranks=ranks, shard_to=torch.device("cpu") if shard else None)
    return Engine(model, Recorder(formulas.trainable(model)), **{"micro_batch_tokens": 1000} | options)


def first_mlp(engine):
    return engine.model.stock.model.layers[0].mlp


def step(engine, calls, loss=SFT, temperature=1.0):
    for batch in calls:
        engine.forward_backward(batch, loss, temperature=temperature)
    return engine.optim_step(), engine.optimizer.gradient


@pytest.fixture(scope="module", autouse=True)
def quick():
    with quick_garbage_collection():
        yield


@pytest.fixture(scope="module")
def examples():
    return with_rollout(tiny.model(dtype=torch.float64), tiny.ragged(), 0.7)


@pytest.fixture(scope="module")
def right(examples):
    return plain_sft(tiny.model(dtype=torch.float64), examples)


@pytest.mark.parametrize("backward", [False, True])
def test_the_smaller_budget_is_announced_and_remembered(examples, right, backward):
    engine = new_engine()
    run_out_in(first_mlp(engine), lambda tokens: tokens > 45, backward)
    with notices() as first:
        assert_matches(step(engine, [examples[:1], examples[1:]]), right)
    with notices() as second:
        assert_matches(step(engine, [examples]), right)
    assert f"From here on --micro-batch-tokens is {engine.micro_batch_tokens}." in first[-1]
    assert 22 <= engine.micro_batch_tokens <= 45 and not second


def test_a_batch_that_is_counted_in_advance_is_counted_once(examples):
    engine = new_engine()
    run_out_in(first_mlp(engine), lambda tokens: tokens > 45, backward=True)
    right = clipped_with_kl(tiny.model(dtype=torch.float64), examples, {"mode": "group_mean_token_mean"})
    assert_matches(step(engine, [examples], GROUPED, 0.7), right)


class RunOutOnce(TorchDispatchMode):
    """At the operation of this number, of those that allocate floats."""

    def __init__(self, number):
        super().__init__()
        self.left = number

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        result = op(*args, **kwargs or {})
        allocates = not op.is_view and not op._schema.is_mutable and op.namespace == "aten"
        if allocates and type(result) is torch.Tensor and result.is_floating_point() and result.numel() > 200:
            self.left -= 1
            if self.left == 0:
                raise MemoryError
        return result


def sweep(engine, examples, stride, fails_here=True):
    """Steps whose second call fails at one operation after another, until there is none left."""
    results = []
    for number in itertools.count(1, stride):
        engine.budget.tokens = engine.budget.given_tokens = 1000
        engine.model.activation_checkpointing = False
        engine.forward_backward(examples[:2], SFT)
        with notices() as said, RunOutOnce(number if fails_here else 0):
            engine.forward_backward(examples[2:], SFT)
        results.append((engine.optim_step(), engine.optimizer.gradient))
        if not said:
            return results


def test_wherever_it_fails_the_earlier_calls_gradient_is_kept(examples, right):
    results = sweep(new_engine(), examples, stride=7)
    assert len(results) > 15
    for result in results:
        assert_matches(result, right)


@pytest.mark.slow
@pytest.mark.parametrize("shape", SHAPES)
def test_wherever_one_rank_fails_all_retry(examples, right, shape):
    size, context, shard = SHAPES[shape]

    def work(rank):
        return sweep(new_engine(ranks=Ranks.world(context), shard=shard), examples, 13 * size, fails_here=rank == 1)

    for results in on_ranks(size, work):
        assert len(results) > 3
        for result in results:
            assert_matches(result, right)


@pytest.mark.parametrize("shape", ["replicated", "fsdp"])
def test_forward_only_passes_on_two_ranks(examples, right, shape):
    def work(rank):
        engine = new_engine(shard=shape == "fsdp", share_prefixes=False)
        engine.forward_backward(examples, SFT)
        run_out_in(first_mlp(engine), lambda tokens: rank == 1 and tokens > 42)
        results = []
        for call in (engine.forward, partial(engine.evaluate, loss=SFT), partial(engine.evaluate, loss=NORMALIZED)):
            engine.budget.tokens = engine.budget.given_tokens = 1000
            results.append(call(examples))
            assert engine.micro_batch_tokens < 1000
        return *results, (engine.optim_step(), engine.optimizer.gradient)

    stock = tiny.model(dtype=torch.float64)
    for outputs, metrics, normalized, update in on_ranks(2, work):
        for output, example in zip(outputs, examples, strict=True):
            assert output["logprobs"].tolist() == pytest.approx(formulas.logprobs(stock, example).tolist())
        assert metrics["loss"] == pytest.approx(float(right[0]["loss"]))
        assert normalized == pytest.approx(new_engine().evaluate(examples, NORMALIZED))
        assert_matches(update, right)


def needs_checkpointing(engine, length=30):
    return lambda tokens: tokens > length and not getattr(engine.model, "activation_checkpointing", False)


def test_a_single_sequence_turns_checkpointing_on(examples, right):
    engine = new_engine()
    run_out_in(first_mlp(engine), needs_checkpointing(engine))
    passes = []
    first_mlp(engine).up_proj.register_forward_hook(lambda *_: passes.append(1))
    with notices() as said:
        assert_matches(step(engine, [examples]), right)
    assert "activation checkpointing is on" in said[-1]
    passes.clear()
    step(engine, [examples[:1]])
    assert len(passes) == 2


def test_checkpointing_can_be_forbidden(examples):
    engine = new_engine(activation_checkpointing=False)
    run_out_in(first_mlp(engine), needs_checkpointing(engine))
    with pytest.raises(InputError, match=r"of \d+ tokens does not fit.*allow --activation-checkpointing"):
        step(engine, [examples])


@pytest.mark.parametrize("shape", ["replicated", "fsdp", "fsdp-context"])
def test_a_sequence_that_cannot_fit_on_one_rank_fails_on_all_and_changes_nothing(examples, right, shape):
    size, context, shard = SHAPES[shape]

    def work(rank):
        engine = new_engine(ranks=Ranks.world(context), shard=shard)
        hook = run_out_in(first_mlp(engine), lambda _: rank == 1, backward=True)
        with pytest.raises(InputError, match=r"one sequence or pair of \d+ tokens does not fit.*--max-length"):
            engine.forward_backward(examples, SFT)
        with pytest.raises(InputError, match="this step is dropped"):
            engine.optim_step()
        assert (engine.micro_batch_tokens, engine.model.activation_checkpointing) == (1000, False)
        hook.remove()
        return step(engine, [examples])

    for result in on_ranks(size, work):
        assert_matches(result, right)


def test_running_out_in_the_probe_is_not_taken_for_a_fault_of_the_model():
    stock = tiny.model()
    stock.model.norm.register_forward_hook(
        lambda *_: run_out() if stock.config._attn_implementation != "eager" else None
    )
    with pytest.raises(RuntimeError, match="allocate memory"):
        LanguageModel(stock)


def test_a_lack_of_memory_at_load_is_not_blamed_on_the_model(tmp_path, monkeypatch):
    source = Pretrained(str(tiny.save(tmp_path)))
    monkeypatch.setattr(type(tiny.model()), "from_pretrained", lambda *_, **__: run_out())
    with pytest.raises(InputError, match="Memory has run out"):
        source.weights()


def test_any_other_error_on_one_rank_reaches_all(examples):
    def work(rank):
        engine = new_engine(shard=True)
        first_mlp(engine).register_forward_hook(lambda *_: 1 / (1 - rank) and None)
        with pytest.raises(ZeroDivisionError if rank == 1 else RankError) as caught:
            engine.forward_backward(examples, SFT)
        return str(caught.value)

    assert on_ranks(2, work) == ["rank 1 failed: ZeroDivisionError('division by zero')", "division by zero"]


def test_a_failure_within_a_collective_ends_that_rank_at_once(examples, tmp_path):
    def work(rank):
        engine = new_engine(shard=True)
        if rank == 1:
            dist.reduce_scatter_single = lambda *_, **__: run_out()
        try:
            engine.forward_backward(examples, SFT)
        except (InputError, RuntimeError) as error:
            (tmp_path / str(rank)).write_text(str(error))
            raise

    on_ranks(2, work, meanwhile=lambda _: None)
    assert "rank 1 cannot retry a step while others wait in a collective" in (tmp_path / "1").read_text()
    assert re.search("closed|reset", (tmp_path / "0").read_text())


def test_dropout_draws_as_if_the_budget_had_been_small_all_along(examples):
    def run(budget, limit):
        config = LoraConfig(r=2, lora_dropout=0.5, target_modules=["q_proj"], init_lora_weights=False)
        engine = new_engine(get_peft_model(tiny.model(), config), micro_batch_tokens=budget)
        run_out_in(first_mlp(engine), lambda tokens: tokens > limit, backward=True)
        return *step(engine, [examples]), engine.take_token_counts(), engine.micro_batch_tokens

    metrics, gradient, counts, budget = run(1000, limit=45)
    usual = run(budget, limit=1000)
    assert budget < 1000 and (metrics, counts) == (usual[0], usual[2]) and torch.equal(gradient, usual[1])


@pytest.mark.parametrize("cut", [0, 3])
def test_bitwise_mode_keeps_its_bits(examples, cut):
    calls = [examples[:cut], examples[cut:]]
    engine = new_engine(tiny.model(), bitwise=True)
    run_out_in(first_mlp(engine), lambda tokens: tokens < 10 and not engine.model.activation_checkpointing, True)
    (metrics, gradient), usual = step(engine, calls), step(new_engine(tiny.model(), bitwise=True), calls)
    assert engine.model.activation_checkpointing
    assert metrics == usual[0] and torch.equal(gradient, usual[1])

"""A prefix beyond the budget stretches its micro-batch, within the memory that there is, and stays shared."""

import formulas
import numpy as np
import pytest
import tiny
import torch
from forking import on_ranks
from hypothesis import given, strategies as st
from scarcity import notices, quick_garbage_collection, run_out_in
from stepping import Recorder, assert_matches, plain_sft, step

import isograd
from isograd import Aggregation, Engine, Example, LanguageModel, losses
from isograd.core.ranks import Ranks
from isograd.engine.memory import budget
from isograd.engine.memory.footprint import Workload
from isograd.engine.memory.plan import make_plan
from isograd.models.attention import tree
from isograd.sequences import packing
from isograd.sequences.layout import Layout
from isograd.sequences.packing import assign_micro_batches

SFT = losses.named("sft")


def replies(prompt, lengths):
    random = np.random.default_rng(0)
    ids = random.integers(3, tiny.VOCABULARY, prompt)
    return [Example.from_completion(ids, random.integers(3, tiny.VOCABULARY, n), group=0) for n in lengths]


def turns(count, each, reply):
    """A history that keeps no reply as it was written, so that each turn forks from it."""
    random = np.random.default_rng(0)
    history = random.integers(3, tiny.VOCABULARY, count * each)
    return [
        Example.from_completion(history[: each * turn], random.integers(3, tiny.VOCABULARY, reply))
        for turn in range(1, count + 1)
    ]


def tree_rows(examples):
    return len(Layout.of([example.context for example in examples]).input_ids)


def cut(examples, tokens, stretch_limit=10**9):
    """The rows of each micro-batch."""
    [micro_batches] = assign_micro_batches([[e.context] for e in examples], tokens, True, 1, stretch_limit)
    return [tree_rows([examples[index] for index in micro_batch]) for micro_batch in micro_batches]


def new_engine(ranks=None, **options):
    model = LanguageModel(tiny.model(dtype=torch.float64), ranks=ranks)
    return Engine(model, Recorder(formulas.trainable(model)), **{"micro_batch_tokens": 16} | options)


def run(engine, batch):
    """The step, and the rows of each of its passes."""
    rows = []
    hook = engine.model.stock.model.norm.register_forward_hook(lambda _, __, output: rows.append(output.shape[1]))
    engine.forward_backward(batch, SFT)
    hook.remove()
    return (engine.optim_step(), engine.optimizer.gradient), rows


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(tree, "_UNTILED_KEYS", 20)
    monkeypatch.setattr(tree, "_MOST_TILE_ROWS", 17)


@pytest.fixture(scope="module")
def group():
    return replies(60, [1, 19, 2, 7, 3, 12, 2, 5])


@pytest.fixture(scope="module")
def right(group):
    return plain_sft(tiny.model(dtype=torch.float64), group)


@pytest.mark.parametrize("examples", [replies(4000, [64] * 64), replies(1000, [16] * 64), turns(100, 40, 16)])
def test_a_prefix_is_computed_once_under_a_budget_that_it_fills(examples):
    assert cut(examples, 1024) == [tree_rows(examples)]


@pytest.mark.parametrize("examples", [replies(4000, [16] * 2000), turns(100, 40, 400)])
def test_branches_of_many_times_the_prefix_keep_memory_and_work_within_a_factor_of_two(examples):
    rows = cut(examples, 1024)
    assert max(rows) <= 2 * max(len(example.context) for example in examples)
    assert sum(rows) < 2 * tree_rows(examples) and sum(rows) < 1.2 * sum(cut(examples, 8192))


def test_a_short_prefix_stretches_nothing():
    assert cut(replies(600, [5001] * 3), 1024) == [5600] * 3
    assert max(cut(replies(300, [64] * 64), 1024)) <= 1024


@given(st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=9), min_size=1, max_size=12), st.data())
def test_no_micro_batch_passes_both_the_budget_and_its_stretch(lists, data):
    tokens, limit, ranks = (data.draw(st.integers(1, most)) for most in (12, 30, 3))
    sequences = [np.array([0] * 4 + ids) for ids in lists]
    per_rank = assign_micro_batches([[ids] for ids in sequences], tokens, True, ranks, limit)
    micro_batches = [micro_batch for own in per_rank for micro_batch in own]
    assert sorted(index for micro_batch in micro_batches for index in micro_batch) == list(range(len(lists)))
    for micro_batch in micro_batches:
        rows = len(Layout.of([sequences[index] for index in micro_batch]).input_ids)
        assert len(micro_batch) == 1 or rows <= max(tokens, min(limit, 2 * max(map(len, sequences))))


@pytest.mark.parametrize(
    ("examples", "passes"), [(replies(60, [1, 19, 2, 7]), 1), (replies(30, [1, 9, 20] * 6), 3), (turns(20, 6, 4), 1)]
)
def test_the_gradient_is_that_of_one_sequence_at_a_time(examples, passes):
    seen, rows = run(new_engine(), examples)
    assert_matches(seen, plain_sft(tiny.model(dtype=torch.float64), examples))
    assert len(rows) == passes


def test_pairs_and_groups(group):
    stock = tiny.model(dtype=torch.float64)
    model, pairs = LanguageModel(stock), list(zip(group[::2], group[1::2], strict=True))
    margins = [formulas.logprobs(stock, a).sum() - formulas.logprobs(stock, b).sum() for a, b in pairs]
    loss = -torch.nn.functional.logsigmoid(0.1 * torch.stack(margins)).mean()
    seen = step(model, [pairs], losses.DPO(reference_free=True), micro_batch_tokens=16)
    assert_matches(seen, ({"loss": loss.detach()}, formulas.gradient(loss, stock)))
    assert model.row_counts[1] == tree_rows(group)

    examples = group + replies(45, [3, 8])
    loss = formulas.aggregate([-formulas.logprobs(stock, e) for e in examples], examples, "group_mean_token_mean")
    seen = step(model, [examples], losses.named("sft", Aggregation("group_mean_token_mean")), micro_batch_tokens=16)
    assert_matches(seen, ({"loss": loss.detach()}, formulas.gradient(loss, stock)))


@pytest.mark.parametrize("context", [1, 2])
def test_each_rank_makes_one_pass(group, right, context):
    for seen, rows in on_ranks(2, lambda _: run(new_engine(Ranks.world(context)), group)):
        assert_matches(seen, right)
        assert len(rows) == 1


def test_bitwise_mode_shares_a_prefix_beyond_its_own_budget(monkeypatch, group, right):
    monkeypatch.setattr(packing, "BITWISE_BUDGET", 32)
    (metrics, gradient), rows = run(new_engine(bitwise=True), group)
    assert rows == [tree_rows(group)] and formulas.distance(gradient, right[1]) < 1e-8
    for seen, _ in on_ranks(2, lambda _: run(new_engine(bitwise=True, micro_batch_tokens=1000), group)):
        assert seen[0] == metrics and torch.equal(seen[1], gradient)


@pytest.mark.parametrize("room", [95, 78])
def test_a_stretched_micro_batch_that_does_not_fit_is_cut_smaller(group, right, room):
    engine, examples = new_engine(), group * 2  # a duplicate adds no row, so it is no help to drop one
    run_out_in(engine.model.stock.model.layers[0].mlp, lambda tokens: tokens > room)
    with notices() as said, quick_garbage_collection():
        seen, _ = run(engine, examples)
    assert_matches(seen, right)
    assert f"stretches one to at most {engine.budget.stretch_limit} tokens" in said[-1]
    assert engine.micro_batch_tokens == 16 and not engine.model.activation_checkpointing
    assert len(run(engine, examples)[1]) < len(group)


@pytest.mark.filterwarnings("ignore::isograd.Notice")
def test_checkpointing_makes_room_for_the_whole_group_again(group, right):
    engine = new_engine()
    mlp = engine.model.stock.model.layers[0].mlp
    run_out_in(mlp, lambda tokens: tokens > 50 and not engine.model.activation_checkpointing)
    with quick_garbage_collection():
        seen, rows = run(engine, group * 2)
    assert_matches(seen, right)
    assert rows == [tree_rows(group)]


@pytest.mark.filterwarnings("ignore::isograd.Notice")
def test_a_batch_that_never_fits_leaves_the_stretch_as_it_was(group):
    engine = new_engine()
    before = engine.budget.stretch_limit
    run_out_in(engine.model.stock.model.layers[0].mlp, lambda _: True)
    with quick_garbage_collection(), pytest.raises(isograd.InputError, match="one sequence or pair"):
        engine.forward_backward(group, SFT)
    assert engine.budget.stretch_limit == before


def test_the_plan_limits_the_stretch(monkeypatch, group, right):
    engine = new_engine(activation_checkpointing=False)
    workload = Workload.of(engine.model, engine.optimizer)
    room = int(workload.footprint(90, False).total / 0.9) + 2
    monkeypatch.setattr(budget, "free_bytes", lambda *_: room - workload.footprint(0, False).weights)
    seen, rows = run(engine, group)
    assert_matches(seen, right)
    assert 78 <= max(rows) <= 90 == engine.budget.stretch_limit and len(rows) < 4

    plan = make_plan(workload, room, 79, micro_batch_tokens=16, activation_checkpointing=False)
    assert [plan.peak_bytes, plan.stretched_peak_bytes] == [workload.footprint(n, False).total for n in (79, 90)]
    assert "with a long shared prefix" in str(plan)


def test_a_run_that_samples_groups_expects_them_to_stretch(cli):
    cli.write("prompts.jsonl", [{"prompt": "x" * 200}])
    options = {"model": cli.model, "data": "prompts.jsonl", "teacher": cli.model, "max_new_tokens": 50, "batch_size": 1}
    alone, grouped = (
        isograd.distill(**options, group_size=size, micro_batch_tokens=16, dry_run=True).plan for size in (1, 8)
    )
    assert alone.peak_bytes < grouped.peak_bytes == alone.stretched_peak_bytes

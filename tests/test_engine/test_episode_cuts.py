"""One episode, one gradient: merged or not, and under any cut, it equals stock transformers on one call at a time."""

from functools import cache

import episodes
import formulas
import numpy as np
import pytest
import tiny
import torch
from episodes import unmerged, written
from forking import on_ranks
from hypothesis import given, settings, strategies as st
from objectives import AGGREGATIONS, TOKEN_LOSSES, shared_metrics
from peft import LoraConfig, get_peft_model
from scarcity import notices, quick_garbage_collection, run_out_in
from stepping import Recorder, assert_matches, step
from torch.nn.functional import logsigmoid

from isograd import Aggregation, Engine, Example, InputError, LanguageModel, Term, losses
from isograd.core.ranks import Ranks
from isograd.engine import micro_batches

pytestmark = pytest.mark.filterwarnings("ignore::isograd.Notice")

SEQUENCE_MEAN = "seq_mean_token_mean"
GSPO = losses.named("gspo", Aggregation(SEQUENCE_MEAN), clip_low=0.05, clip_high=0.05)


@cache
def case(family="llama", seed=0, **changes):
    stock = tiny.model(family, torch.float64, **changes)
    return stock, LanguageModel(stock), episodes.with_rollout(stock, episodes.random_batch(seed))


def reference(model, loss, **metrics):
    return {"loss": loss.detach(), **metrics}, formulas.gradient(loss, model, retain_graph=True)


def gspo(rollout):
    values = [formulas.ppo(x.R, x.A, 0.05, 0.05) for x in rollout.xs]
    return formulas.aggregate(values, rollout.examples, SEQUENCE_MEAN)


def engine_with(model, room=None, **cut):
    """room: the tokens that the memory holds. A larger episode spans micro-batches."""
    engine = Engine(model, Recorder(formulas.trainable(model)), **{"micro_batch_tokens": room} | cut)
    if room:
        engine.budget.stretch_limit = room
    return engine


def step_with(model, batch, loss, teacher=None, **cut):
    engine = engine_with(model, **cut)
    engine.forward_backward(batch, loss, teacher=teacher)
    return engine.optim_step(), engine.optimizer.gradient


def assert_every_layout_matches(model, examples, loss, right, units=list, **options):
    """Merged in one micro-batch, and with a sequence for each call that is spread over many."""
    merged = step_with(model, units(examples), loss, **options)
    apart = step_with(model, units(map(unmerged, examples)), loss, room=60, **options)
    assert_matches(merged, right)
    assert_matches(apart, right)
    assert apart[0] == pytest.approx(merged[0], rel=1e-10, abs=1e-12)


@pytest.mark.parametrize("name", TOKEN_LOSSES)
def test_every_objective(name):
    (stock, model, rollout), (objective, parameters, formula) = case(), TOKEN_LOSSES[name]
    loss = formulas.aggregate([formula(x) for x in rollout.xs], rollout.examples, SEQUENCE_MEAN)
    right = reference(stock, loss, **shared_metrics(rollout.xs, rollout.examples, objective, parameters))
    named = losses.named(objective, Aggregation(SEQUENCE_MEAN), **parameters)
    assert_every_layout_matches(model, rollout.examples, named, right)


@settings(max_examples=20)
@given(
    seed=st.integers(0, 2),
    name=st.sampled_from(sorted(TOKEN_LOSSES)),
    aggregation=st.sampled_from(AGGREGATIONS),
    merged=st.booleans(),
    order=st.permutations(range(8)),
    cut=st.fixed_dictionaries(
        {
            "room": st.sampled_from([None, 1, 50, 90]),
            "micro_batch_tokens": st.sampled_from([1, 40, 1000]),
            "head_chunk_tokens": st.sampled_from([7, 1000]),
            "share_prefixes": st.booleans(),
        }
    ),
)
def test_any_objective_aggregation_and_cut(seed, name, aggregation, merged, order, cut):
    (stock, model, rollout), (objective, parameters, formula) = case(seed=seed), TOKEN_LOSSES[name]
    loss = formulas.aggregate([formula(x) for x in rollout.xs], rollout.examples, **aggregation)
    right = reference(stock, loss, **shared_metrics(rollout.xs, rollout.examples, objective, parameters))
    batch = [rollout.examples[index] if merged else unmerged(rollout.examples[index]) for index in order]
    named = losses.named(objective, Aggregation(**aggregation), **parameters)
    assert_matches(step_with(model, batch, named, **cut), right)


@pytest.mark.parametrize("aggregation", AGGREGATIONS, ids=lambda a: "-".join(map(str, a.values())))
def test_calls_that_extend_each_other_equal_one_sequence_with_labels(aggregation):
    _, model, _ = case()
    random, from_calls, from_labels = np.random.default_rng(0), [], []
    for group, turns in enumerate([[(5, 1), (2, 9), (0, 3), (11, 2)], [(3, 20)], [(1, 1), (1, 1)]]):
        ids, labels, calls = [], [], []
        for added, length in turns:
            context, reply = (random.integers(3, tiny.VOCABULARY, n).tolist() for n in (added, length))
            calls.append((ids + context, reply))
            ids, labels = ids + context + reply, labels + [-100] * added + reply
        inputs = {"advantages": group - 0.5, "old_logprobs": random.normal(-4.7, 0.3, len(written(calls)))}
        from_labels.append(Example.from_labels(ids, labels, group=group % 2).with_inputs(**inputs))
        from_calls.append(Example.from_calls(calls, group=group % 2).with_inputs(**inputs))
        assert from_calls[-1].input_ids.tolist() == ids
    loss = losses.named("gspo", Aggregation(**aggregation))
    right = step(model, [from_labels], loss)
    assert_every_layout_matches(model, from_calls, loss, right)


def test_rejection_and_normalised_corrections_range_over_the_episode():
    stock, model, rollout = case()
    xs, examples = rollout.xs, rollout.examples
    weights = [(x.P - x.q).mean().exp() for x in xs]
    counted = [(e.weight, w) for w, e in zip(weights, examples, strict=True) if len(e.targets)]
    mean = sum(s * w for s, w in counted) / sum(s for s, _ in counted)
    loss = formulas.aggregate([w / mean * formulas.ppo(x.r, x.A) for w, x in zip(weights, xs, strict=True)], examples)
    named = losses.named("ppo", correction={"level": "seq_mean", "normalize": True, "numerator": "current"})
    assert_every_layout_matches(model, examples, named, reference(stock, loss))

    kept = [formulas.between((-x.m).mean().exp(), 0.95, 1.05).expand(len(x.m)) for x in xs]
    rejected = formulas.average([~keep for keep in kept], examples)
    assert 0 < rejected < 1
    loss = formulas.aggregate([formulas.ppo(x.r, x.A)[keep] for x, keep in zip(xs, kept, strict=True)], examples)
    named = losses.named("ppo", reject={"bounds": [0.95, 1.05], "pool": "mean"})
    assert_every_layout_matches(model, examples, named, reference(stock, loss, rejected_frac=rejected))


@pytest.mark.parametrize("room", [None, 60])
def test_outputs_follow_the_order_of_the_calls(room):
    _, model, rollout = case()
    engine = engine_with(model, room)
    scored = engine.forward(rollout.examples, ["logprobs", "entropies"])
    trained = engine.forward_backward(rollout.examples, GSPO)
    assert engine.optim_step()["loss"] == pytest.approx(engine.evaluate(rollout.examples, GSPO)["loss"], rel=1e-10)
    for index, (x, example) in enumerate(zip(rollout.xs, rollout.examples, strict=True)):
        assert example.targets.tolist() == written(rollout.batch[index])
        torch.testing.assert_close(scored[index], {"logprobs": x.P, "entropies": x.H.detach()})
        if example.weight and len(example.targets):
            torch.testing.assert_close(trained[index]["logprobs"], x.P)


def test_values():
    stock, _, rollout = case()
    model = LanguageModel(stock, value_head=tiny.value_head(stock))
    torch.nn.init.normal_(model.value_head.weight, std=0.1)
    errors = []
    for calls, example in zip(rollout.batch, rollout.examples, strict=True):
        hidden = episodes.at_written_tokens(stock, calls, lambda out: out.hidden_states[-1], output_hidden_states=True)
        errors.append((model.value_head(hidden)[:, 0] - example.inputs["returns"]) ** 2 / 2)
    right = reference(model, gspo(rollout) + 0.5 * formulas.aggregate(errors, rollout.examples))
    assert_every_layout_matches(model, rollout.examples, GSPO + losses.ValueLoss(value_coef=0.5), right)


@pytest.mark.parametrize("targets", [["q_proj", "down_proj"], ["v_proj", "lm_head"]])
def test_an_adapter(targets):
    stock = tiny.with_lora(tiny.model("qwen3", torch.float64), targets)
    rollout = episodes.with_rollout(stock, episodes.random_batch(0))
    right = reference(stock, gspo(rollout))
    assert_every_layout_matches(LanguageModel(stock), rollout.examples, GSPO, right, activation_checkpointing=True)


def test_each_side_of_a_pair_may_be_an_episode():
    stock, model, rollout = case()
    sums = torch.stack([(x.p - x.f).sum() for x in rollout.xs])
    share = torch.tensor([example.weight for example in rollout.examples[0::2]]).double()
    right = reference(stock, share @ -logsigmoid(0.5 * (sums[0::2] - sums[1::2])) / share.sum())

    def pairs(examples):
        examples = list(examples)
        return list(zip(examples[0::2], examples[1::2], strict=True))

    assert_every_layout_matches(model, rollout.examples, losses.DPO(0.5), right, units=pairs)


def reverse_kl(rollout, teacher):
    theirs = [episodes.logits(teacher, calls).log_softmax(-1) for calls in rollout.batch]
    values = [(x.z.softmax(-1) * (x.z.log_softmax(-1) - t)).sum(-1) for x, t in zip(rollout.xs, theirs, strict=True)]
    return formulas.aggregate(values, rollout.examples, SEQUENCE_MEAN)


DISTILL = losses.named("distill_full", Aggregation(SEQUENCE_MEAN), divergence="reverse_kl")


def test_a_teacher_with_long_rope_sees_each_call_at_its_own_length():
    stock, model, rollout = case()
    teacher = tiny.model("phi3", torch.float64, seed=5).requires_grad_(False)
    right = reference(stock, reverse_kl(rollout, teacher))
    assert_every_layout_matches(model, rollout.examples, DISTILL, right, teacher=LanguageModel(teacher))


def balance(stock, rollout):
    """Over each episode's distinct tokens, where two are the same if they follow the same ones."""
    rows, weights = [], []
    for calls, example in zip(rollout.batch, rollout.examples, strict=True):
        distinct = {}
        for ids in (prompt + reply for prompt, reply in calls):
            layers = formulas.stock_output(stock, ids, output_router_logits=True).router_logits
            distinct |= {tuple(ids[: n + 1]): row for n, row in enumerate(torch.stack(layers, 1))}
        rows += distinct.values()
        weights += [example.weight] * len(distinct)
    logits, share = torch.stack(rows), torch.tensor(weights).double() / sum(weights)
    chosen = torch.nn.functional.one_hot(logits.topk(2).indices, 4).sum(2).double()
    return 4 * (share @ chosen.mean(1)) @ (share @ logits.softmax(-1).mean(1))


def test_the_router_counts_each_token_of_an_episode_once():
    stock, model, rollout = case("mixtral")
    term = balance(stock, rollout)
    right = reference(stock, gspo(rollout) + 0.5 * term, moe_aux_loss=term.detach())
    assert_every_layout_matches(model, rollout.examples, GSPO + losses.BalanceLoss(2, coef=0.5), right)


# LongRoPE, a hybrid, a sliding window, and a model that cannot pack.
@pytest.mark.parametrize("family", ["phi3", "qwen3_5_text", "gemma2", "bloom"])
def test_other_families(family):
    stock, model, rollout = case(family)
    assert_every_layout_matches(model, rollout.examples, GSPO, reference(stock, gspo(rollout)))


@pytest.mark.parametrize(("family", "share_prefixes"), [("llama", False), ("bloom", True)])
def test_calls_that_extend_each_other_cost_one_sequence(family, share_prefixes):
    stock, model, _ = case(family)
    ids, passes = list(range(3, 60)), []
    episode = Example.from_calls([(ids[:start], ids[start : start + 7]) for start in range(10, 51, 10)])
    with stock.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: passes.append(inputs[0].numel())):
        step(model, [[episode]], losses.named("sft"), share_prefixes=share_prefixes)
    assert passes in ([56], [57])


def test_branches_share_their_prefix():
    _, model, _ = case()
    prompt, engine = list(range(3, 43)), engine_with(model)
    engine.take_token_counts()
    episode = Example.from_calls([([*prompt, turn], [5, 6, 7]) for turn in (50, 51, 52)])
    engine.forward_backward([episode], losses.named("sft"))
    engine.optim_step()
    assert engine.take_token_counts() == (3 * 43, 40 + 3 * 3)


@pytest.mark.parametrize("size", [1, 2])
def test_an_episode_that_runs_out_of_memory_is_redone_branch_by_branch(size):
    stock, _, rollout = case()
    longest = max(len(prompt + reply) for calls in rollout.batch for prompt, reply in calls)
    assert len(rollout.examples[0].input_ids) > 2 * longest

    def work(_):
        model = LanguageModel(tiny.model(dtype=torch.float64), shard_to=torch.device("cpu") if size > 1 else None)
        scarce = run_out_in(model.layers[0].mlp, lambda tokens: tokens > longest, backward=True)
        with scarce, quick_garbage_collection(), notices() as texts:
            return step(model, [rollout.examples], GSPO, activation_checkpointing=False), texts

    results = on_ranks(size, work)
    assert "out of memory" in results[0][1][0]
    for seen, _ in results:
        assert_matches(seen, reference(stock, gspo(rollout)))


def test_a_loss_with_parameters_of_its_own_trains_them_once():
    stock, model, rollout = case()
    scale = torch.tensor(0.7, dtype=torch.float64, requires_grad=True)
    engine = engine_with(model, room=60)
    engine.optimizer.param_groups[0]["params"].append(scale)
    engine.forward_backward(rollout.examples, lambda tokens: Term(scale * tokens["logprobs"], tokens))
    engine.optim_step()
    mean = formulas.aggregate([x.p for x in rollout.xs], rollout.examples)
    right = torch.cat([reference(stock, 0.7 * mean)[1], mean.detach()[None]])
    assert formulas.distance(engine.optimizer.gradient, right) < 1e-10


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "teacher_family", "size", "context"),
    [("llama", None, 3, 1), ("mixtral", None, 4, 2), ("bloom", None, 2, 1), ("llama", "bloom", 2, 1)],
)
def test_sharded_ranks(family, teacher_family, size, context):
    stock, _, rollout = case(family)
    loss, formula = GSPO, gspo(rollout)
    if family == "mixtral":
        loss, formula = loss + losses.BalanceLoss(2), formula + balance(stock, rollout)
    if teacher_family:
        loss, formula = DISTILL, reverse_kl(rollout, tiny.model(teacher_family, torch.float64).requires_grad_(False))

    def work(_):
        options = {"ranks": Ranks.world(context), "shard_to": torch.device("cpu")}
        model, teacher = LanguageModel(tiny.model(family, torch.float64), **options), None
        if teacher_family:
            teacher = LanguageModel(tiny.model(teacher_family, torch.float64).requires_grad_(False), **options)
        return [step_with(model, rollout.examples, loss, teacher, room=room) for room in (None, 60 // context)]

    right = reference(stock, formula)
    for results in on_ranks(size, work):
        for seen in results:
            assert_matches(seen, right)


def test_bitwise(monkeypatch):
    stock, model, rollout = case()
    monkeypatch.setattr(micro_batches, "BITWISE_BUDGET", 60)  # so that some episodes span micro-batches
    batch = [rollout.examples[0], *map(unmerged, rollout.examples[1:])]

    def work(room, ranks):
        return step_with(model, batch, GSPO, bitwise=True, room=room, ranks=ranks, share_prefixes=False)

    alone = work(None, Ranks())
    assert_matches(alone, reference(stock, gspo(rollout)), 1e-8)
    for metrics, gradient in [work(1, Ranks()), *on_ranks(2, lambda _: work(30, Ranks.world()))]:
        assert metrics == alone[0]
        assert torch.equal(gradient, alone[1])


def test_truncation_cuts_each_sequence():
    calls = [([3, 4], [5, 6, 7]), ([3, 8, 9], [10, 11]), ([3, 4, 5, 6, 7], [12])]
    cut = Example.from_calls(calls, 2.0, 4).with_inputs(advantages=[0.0, 1, 2, 3, 4, 5]).truncate(4)
    assert (cut.weight, cut.group, cut.inputs["advantages"].tolist()) == (2.0, 4, [0, 1, 3])
    assert [(part.input_ids.tolist(), part.targets.tolist()) for part in cut.split()] == [
        ([3, 4, 5, 6], [5, 6]),
        ([3, 8, 9, 10], [10]),
        ([3, 4, 5, 6], []),
    ]


def test_the_length_limit_holds_for_each_call():
    engine = Engine(case()[1])
    assert len(engine.forward([Example.from_calls([([token] * 300, [5]) for token in (3, 4)])])[0]["logprobs"]) == 2
    with pytest.raises(InputError, match="example 0: 513 tokens exceed the model's 512"):
        engine.forward([Example.from_calls([([3], [4]), ([5] * 513, [6])])])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Example.from_calls([([3], [4]), ([], [4])]), "call 1: the prompt is empty"),
        (lambda: Example.from_calls([([3], "text")]), "call 0: completion must be a flat list of integers"),
        (lambda: Example([3, 4], [0], [4], spans=[(0, 3, 1)]), "a span lies outside input_ids"),
        (lambda: Example([3, 4], [0], [4], spans=[(0, 2, 2)]), "must add up to the targets"),
        (lambda: Example([3, 4], [0], [4], spans=[(1, 2, 1)]), "lies outside its span"),
        (lambda: Example.join([tiny.ragged()[0], tiny.ragged()[1].with_inputs(x=1.0)]), "have the input x"),
    ],
)
def test_bad_episodes_are_refused(build, message):
    with pytest.raises(InputError, match=message):
        build()


def test_an_episode_that_spans_micro_batches_has_the_exact_gradient_under_dropout():
    """Its two passes must agree, so it trains without."""
    episode = Example.from_calls([([first, 4, 5, 6, 7, 8], [9, 10, 11]) for first in range(20, 28)])
    episode = episode.with_inputs(advantages=1.0, old_logprobs=-4.5)
    gradients = []
    for dropout in (0.0, 0.5):
        config = LoraConfig(r=2, lora_dropout=dropout, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
        model = LanguageModel(get_peft_model(tiny.model(dtype=torch.float64), config).double())
        engine = engine_with(model, room=9)
        engine.forward_backward([episode], losses.named("importance_sampling"))
        engine.optim_step()
        gradients.append(engine.optimizer.gradient)
    assert gradients[0].any() and formulas.distance(*gradients) < 1e-10

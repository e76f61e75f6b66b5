"""With a sampler's supports and routes, the gradient is that of the policy that was sampled, however it is cut."""

from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from unittest.mock import patch

import formulas
import numpy as np
import pytest
import tiny
import torch
from forking import on_ranks
from stepping import BOUNDS, assert_matches, step
from torch.nn.functional import linear

from isograd import Engine, Example, InputError, LanguageModel, Sampler, Sampling, losses
from isograd.core.ranks import Ranks
from isograd.engine.spanning import SpanningUnits
from isograd.sequences.replay import UNROUTED, Supports, settle_routes

TEMPERATURE = 0.7
SYSTEM = list(range(20, 32))
PROMPTS = [[*SYSTEM, 5], [*SYSTEM, 5], [*SYSTEM, 6, 7, 8], [9], [*SYSTEM, 5]]
LENGTHS, ADVANTAGES, WEIGHTS = [1, 23, 4, 9, 2], [1.0, -0.5, 2.0, -1.0, 0.3], [1.0, 0.5, 2.0, 1.0, 1.0]
CUTS = [{}, {"micro_batch_tokens": 1}, {"micro_batch_tokens": 30, "head_chunk_tokens": 5}, {"share_prefixes": False}]
REINFORCE = losses.named("reinforce")
MIXTURES = ["qwen3_moe", "gpt_oss", "deepseek_v3"]


def sampled(model, record_routes=False, **settings):
    each = [Sampling(length, TEMPERATURE, stop_tokens=(), **settings) for length in LENGTHS]
    samples = Sampler(model, record_routes=record_routes).sample(PROMPTS, range(len(PROMPTS)), each)
    rows = zip(samples, PROMPTS, WEIGHTS, ADVANTAGES, strict=True)
    return [sample.as_example(prompt, weight).with_inputs(advantages=a) for sample, prompt, weight, a in rows]


def reinforce(stock, examples, logprobs):
    values = [-e.inputs["advantages"] * own for e, own in zip(examples, logprobs, strict=True)]
    loss = formulas.aggregate(values, examples)
    return {"loss": loss.detach()}, formulas.gradient(loss, stock)


# Supports


def truncated_logprobs(stock, example, top_k, top_p):
    """The support is found anew here, from the definitions of top-k and top-p."""
    logprobs = []
    for row, target in zip(formulas.logits(stock, example) / TEMPERATURE, example.targets, strict=True):
        likeliest = row.argsort(descending=True)[:top_k]
        probabilities = row[likeliest].softmax(0)
        kept = likeliest[probabilities.cumsum(0) - probabilities < top_p]
        assert target in kept
        logprobs.append(row[target] - row[kept].logsumexp(0))
    return torch.stack(logprobs)


@cache
def truncated_case(family, dtype, top_k, top_p):
    stock = tiny.model(family, dtype)
    model = LanguageModel(stock)
    examples = sampled(model, top_k=top_k, top_p=top_p, record_supports=True)
    return stock, model, examples


@pytest.mark.parametrize("dtype", BOUNDS, ids=str)
@pytest.mark.parametrize(("top_k", "top_p"), [(4, 1.0), (96, 0.5), (12, 0.8)])
@pytest.mark.parametrize("family", ["llama", "gemma2", "bloom"])  # in place, with a soft cap, and not packed
def test_supports_give_the_gradient_of_the_truncated_policy(family, top_k, top_p, dtype):
    stock, model, examples = truncated_case(family, dtype, top_k, top_p)
    right = reinforce(stock, examples, [truncated_logprobs(stock, e, top_k, top_p) for e in examples])
    for cut in CUTS:
        assert_matches(step(model, [examples], REINFORCE, TEMPERATURE, **cut), right, BOUNDS[dtype])
    assert_matches(step(model, [examples[:1], examples[1:]], REINFORCE, TEMPERATURE), right, BOUNDS[dtype])
    whole_softmax = step(model, [[replace(e, supports=None) for e in examples]], REINFORCE, TEMPERATURE)
    assert formulas.distance(whole_softmax[1], right[1]) > 0.05


def test_the_samplers_logprobs_are_the_trainers_and_entropy_keeps_the_whole_softmax():
    stock, model, examples = truncated_case("llama", torch.float32, 12, 0.8)
    loss = losses.named("ppo", on_policy=True, track_mismatch=True, entropy_coef=0.0)
    metrics = Engine(model).evaluate(examples, loss, temperature=TEMPERATURE)
    rows = [(formulas.logits(stock, e) / TEMPERATURE).log_softmax(-1) for e in examples]
    assert metrics["mismatch_k3"] < 1e-10
    assert metrics["entropy"] == pytest.approx(float(formulas.average([-(r.exp() * r).sum(1) for r in rows], examples)))


def test_examples_with_and_without_supports_share_a_batch_and_a_frozen_head():
    stock = tiny.with_lora(tiny.model(dtype=torch.float64), ["q_proj", "v_proj"])
    model = LanguageModel(stock)
    examples = sampled(model, top_k=5, record_supports=True)
    examples[1] = replace(examples[1], supports=None)
    logprobs = [
        truncated_logprobs(stock, e, 5, 1.0) if e.supports else formulas.logprobs(stock, e, TEMPERATURE)
        for e in examples
    ]
    right = reinforce(stock, examples, logprobs)
    for cut in CUTS:
        assert_matches(step(model, [examples], REINFORCE, TEMPERATURE, **cut), right)


def test_a_support_that_lacks_its_token_is_refused():
    example = replace(Example.from_completion([3], [4, 5]), supports=Supports.of([[4, 9], [6, 7]]))
    with pytest.raises(InputError, match="not in its own support"):
        Engine(LanguageModel(tiny.model())).forward([example])


# Routes


def routed_as_given(family, router, chosen, hidden):
    """Each family's router, written out, for experts that are chosen already."""
    logits = linear(hidden.flatten(0, -2), router.weight, getattr(router, "bias", None))
    if family == "gpt_oss":
        return logits, logits.gather(1, chosen).softmax(1), chosen
    if family == "deepseek_v3":
        scores = logits.sigmoid().gather(1, chosen)
        return logits, router.routed_scaling_factor * scores / (scores.sum(1, keepdim=True) + 1e-20), chosen
    return logits, logits.softmax(1).gather(1, chosen), chosen


def replayed_logits(stock, example):
    routers = [module for module in stock.modules() if type(module).__name__.endswith("Router")]
    routes = torch.tensor(example.routes).long().clamp(min=0)  # no scored output depends on the last token
    with ExitStack() as stack:
        for layer, router in enumerate(routers):
            forward = partial(routed_as_given, stock.config.model_type, router, routes[:, layer])
            stack.enter_context(patch.object(router, "forward", forward))
        return formulas.logits(stock, example) / TEMPERATURE


def replayed_logprobs(stock, example):
    return replayed_logits(stock, example).log_softmax(1)[range(len(example.targets)), example.targets]


def with_random_routes(model, examples, settled):
    """Routes that are not the model's own, and that differ within a shared prefix unless they are settled."""
    random, experts = np.random.default_rng(0), len(model.routers[0].weight)
    routes = [random.random((len(e.input_ids), len(model.routers), experts)).argsort()[..., :2] for e in examples]
    routes = [own.astype(np.int16) for own in routes]
    if settled:
        routes = settle_routes([e.input_ids for e in examples], routes)
    return [replace(example, routes=own) for example, own in zip(examples, routes, strict=True)]


@pytest.mark.parametrize("settled", [True, False])
@pytest.mark.parametrize("family", MIXTURES)
def test_routes_give_the_gradient_of_the_experts_that_were_chosen(family, settled):
    stock = tiny.model(family, torch.float64)
    model = LanguageModel(stock)
    examples = with_random_routes(model, sampled(model), settled)
    right = reinforce(stock, examples, [replayed_logprobs(stock, e) for e in examples])
    flips = set()
    for cut in [*CUTS, {"activation_checkpointing": True}]:
        seen = step(model, [examples], REINFORCE, TEMPERATURE, **cut)
        assert_matches(seen, right)
        flips.add(round(seen[0]["routing_flip_frac"], 10))
    assert len(flips) == 1 and flips.pop() > 0.5


def test_a_shared_prefix_takes_the_routes_of_its_first_sequence_and_is_computed_once():
    first, second, third = (np.full((4, 1, 1), value, np.int16) for value in (1, 2, 3))
    first[3] = UNROUTED
    sequences = [np.array(ids) for ids in ([7, 8, 9, 5], [7, 8, 1, 2], [7, 8, 9, 5])]
    settled = settle_routes(sequences, [first, second, third])
    assert [own.flatten().tolist() for own in settled] == [[1, 1, 1, 3], [1, 1, 2, 2], [1, 1, 1, 3]]

    model = LanguageModel(tiny.model("qwen3_moe"))
    examples, computed = sampled(model), []
    for batch in (examples, with_random_routes(model, examples, settled=True)):
        step(model, [batch], REINFORCE)
        computed.append(Engine(model).take_token_counts())
    assert computed[0] == computed[1] and computed[0][1] < computed[0][0]


@pytest.mark.parametrize("cache_bytes", [None, 6000], ids=["cached", "evicting"])
@pytest.mark.parametrize("family", MIXTURES)
def test_the_sampler_records_the_models_own_routes_also_of_a_cached_prompt(family, cache_bytes):
    model = LanguageModel(tiny.model(family, torch.float64))
    sampler = Sampler(model, record_routes=True, cache_bytes=cache_bytes)
    for _ in range(2):
        samples = sampler.sample(PROMPTS, range(5), [Sampling(length, stop_tokens=()) for length in LENGTHS])
        examples = [sample.as_example(prompt) for sample, prompt in zip(samples, PROMPTS, strict=True)]
        assert all((e.routes[:-1] >= 0).all() and (e.routes[-1] == UNROUTED).all() for e in examples)
        every_token = [replace(Example.from_labels(e.input_ids, e.input_ids), routes=e.routes) for e in examples]
        assert Engine(model).evaluate(every_token, losses.named("sft"))["routing_flip_frac"] == 0


# Both, in episodes and on ranks


def episodes_with_both():
    """Two episodes whose calls fork and merge, and the reference's loss and gradient."""
    stock = tiny.model("qwen3_moe", torch.float64)
    model = LanguageModel(stock, ranks=Ranks())
    calls = sampled(model, top_k=6, record_supports=True)
    longer = calls[1].input_ids.tolist()
    (reply,) = Sampler(model).sample([longer], [9], Sampling(3, TEMPERATURE, 6, stop_tokens=(), record_supports=True))
    calls = with_random_routes(model, [*calls, reply.as_example(longer).with_inputs(advantages=0.7)], settled=True)
    groups = [[calls[1], calls[3], calls[5], calls[2]], [calls[0], calls[4]]]

    def logprobs(call):
        rows, logits = [], replayed_logits(stock, call)
        for index, target in enumerate(call.targets):
            rows.append(logits[index, target] - logits[index, call.supports[index : index + 1].ids].logsumexp(0))
        return torch.stack(rows)

    examples = [Example.join(group, weight) for group, weight in zip(groups, (1.0, 0.5), strict=True)]
    return examples, reinforce(stock, examples, [torch.cat(list(map(logprobs, group))) for group in groups])


def test_an_episode_keeps_its_supports_and_routes_when_its_branches_span_micro_batches():
    examples, right = episodes_with_both()
    model = LanguageModel(tiny.model("qwen3_moe", torch.float64))
    for tokens in (1000, 8):
        with (
            patch("isograd.engine.memory.budget.UNLIMITED_TOKENS", tokens),
            patch("isograd.engine.passes.SpanningUnits", wraps=SpanningUnits) as spanning,
        ):
            assert_matches(step(model, [examples], REINFORCE, TEMPERATURE, micro_batch_tokens=tokens), right)
        assert spanning.called == (tokens == 8)


@pytest.mark.parametrize(("context", "shard"), [(1, False), (1, True), (2, True)])
def test_two_ranks(context, shard):
    examples, right = episodes_with_both()

    def work(_):
        shard_to = torch.device("cpu") if shard else None
        model = LanguageModel(tiny.model("qwen3_moe", torch.float64), ranks=Ranks.world(context), shard_to=shard_to)
        return step(model, [examples], REINFORCE, TEMPERATURE, micro_batch_tokens=20)

    results = on_ranks(2, work)
    alone = step(LanguageModel(tiny.model("qwen3_moe", torch.float64)), [examples], REINFORCE, TEMPERATURE)
    for seen in results:
        assert_matches(seen, right)
        assert seen[0]["routing_flip_frac"] == pytest.approx(alone[0]["routing_flip_frac"])

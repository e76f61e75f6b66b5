"""Every objective, through a tiny model and the fused head, against its formula on whole logits."""

from functools import cache

import formulas
import pytest
import tiny
import torch
from formulas import between, ppo, sequences
from objectives import TIS, TOKEN_LOSSES, shared_metrics
from stepping import assert_matches, step, with_rollout
from torch.nn.functional import logsigmoid

from isograd import Aggregation, Engine, InputError, LanguageModel, Notice, Term, Tokens, losses

CUTS = [{"micro_batch_tokens": 1000, "head_chunk_tokens": 9}, {"micro_batch_tokens": 20, "head_chunk_tokens": 4}]


@cache
def case():
    stock = tiny.model("llama", torch.float64)
    return stock, LanguageModel(stock), with_rollout(stock, tiny.ragged())


def check(model, batch, loss, right_loss, right_metrics=None, **options):
    right = {"loss": right_loss.detach(), **(right_metrics or {})}, formulas.gradient(right_loss, model)
    results = [step(model, [batch], loss, **cut, **options) for cut in CUTS]
    for result in results:
        assert_matches(result, right)
    assert results[0][0] == pytest.approx(results[1][0], rel=1e-10)
    return results[0][0]


@pytest.mark.parametrize("mode", ["token_mean", "seq_mean_token_mean"])
@pytest.mark.parametrize("name", TOKEN_LOSSES)
def test_token_objective(name, mode):
    (stock, model, examples), (objective, parameters, formula) = case(), TOKEN_LOSSES[name]
    xs = sequences(stock, examples)
    right = formulas.aggregate([formula(x) for x in xs], examples, mode)
    loss = losses.named(objective, Aggregation(mode), **parameters)
    metrics = check(model, examples, loss, right, shared_metrics(xs, examples, objective, parameters))
    assert ("mismatch_k3" in metrics) == ("correction_mean" in metrics) == ("correction" in parameters)


def test_mismatch_metrics_come_from_the_ratio_before_clamping():
    stock, model, examples = case()
    xs = sequences(stock, examples)
    by_token = {
        "correction_mean": lambda rho: rho.clamp(0.8, 1.3),
        "mismatch_k3": lambda rho: rho - rho.log() - 1,
        "mismatch_second_moment": lambda rho: rho**2,
        "correction_oob_frac": lambda rho: ~between(rho, 0.8, 1.3),
    }
    metrics = {name: formulas.average([f(x.m.exp()) for x in xs], examples) for name, f in by_token.items()}
    right = formulas.aggregate([x.m.exp().clamp(0.8, 1.3) * ppo(x.r, x.A) for x in xs], examples)
    check(model, examples, losses.named("ppo", correction=TIS), right, metrics)


def test_tracking_mismatch_leaves_the_gradient_alone():
    _, model, examples = case()
    plain, tracked = (step(model, [examples], losses.named("ppo", track_mismatch=on)) for on in (False, True))
    assert torch.equal(plain[1], tracked[1])
    assert tracked[0]["mismatch_k3"] > 0


@pytest.mark.parametrize("level", ["token", "seq_mean"])
def test_normalised_weights_use_the_whole_batch(level):
    stock, model, examples = case()
    xs = sequences(stock, examples)
    weights = [(x.P - x.q).exp() if level == "token" else (x.P - x.q).mean().exp() for x in xs]
    if level == "token":
        mean = formulas.average(weights, examples)
    else:
        counted = [(e.weight, w) for w, e in zip(weights, examples, strict=True) if len(e.targets)]
        mean = sum(s * w for s, w in counted) / sum(s for s, _ in counted)
    right = formulas.aggregate([w / mean * ppo(x.r, x.A) for w, x in zip(weights, xs, strict=True)], examples)
    check(
        model,
        examples,
        losses.named("ppo", correction={"level": level, "normalize": True, "numerator": "current"}),
        right,
    )


@pytest.mark.parametrize("entropy_mode", ["seq_mean_token_mean", "token_mean"])
def test_rejection_by_the_current_policy_with_one_or_two_denominators(entropy_mode):
    stock, model, examples = case()
    xs = sequences(stock, examples)
    kept = [between((x.q - x.P).exp(), 0.7, 1.5) for x in xs]
    policy = [(-x.A * (x.p - x.P).exp())[keep] for x, keep in zip(xs, kept, strict=True)]
    entropy = formulas.aggregate([x.H[keep] for x, keep in zip(xs, kept, strict=True)], examples, entropy_mode)
    right = formulas.aggregate(policy, examples, "seq_mean_token_mean") - 0.1 * entropy
    options = {
        "on_policy": True,
        "reject": {"bounds": [0.7, 1.5]},
        "entropy_coef": 0.1,
        "entropy_aggregation": entropy_mode,
    }
    metrics = {"rejected_frac": formulas.average([~keep for keep in kept], examples), "entropy": entropy.detach()}
    check(model, examples, losses.named("ppo", Aggregation("seq_mean_token_mean"), **options), right, metrics)


def test_policy_and_value_losses_each_have_their_own_denominator():
    stock, _, examples = case()
    model = LanguageModel(stock, value_head=tiny.value_head(stock))
    torch.nn.init.normal_(model.value_head.weight, std=0.1)
    errors, clipped = [], []
    for e in examples:
        hidden = formulas.stock_output(stock, e.input_ids, output_hidden_states=True).hidden_states[-1]
        v, old, y = model.value_head(hidden[0, e.positions])[:, 0], e.inputs["old_values"], e.inputs["returns"]
        a, b = (v - y) ** 2, (old + (v - old).clamp(-0.2, 0.2) - y) ** 2
        errors.append(torch.maximum(a, b) / 2)
        clipped.append(b > a + 1e-12)
    policy = formulas.aggregate([ppo(x.r, x.A) for x in sequences(stock, examples)], examples, "seq_mean_token_mean")
    value = formulas.aggregate(errors, examples)
    loss = losses.named("ppo", Aggregation("seq_mean_token_mean")) + losses.ValueLoss(value_coef=0.5, value_clip=0.2)
    metrics = {"value_loss": value.detach(), "value_clip_frac": formulas.average(clipped, examples)}
    check(model, examples, loss, policy + 0.5 * value, metrics)


PAIR_LOSSES = {
    "sigmoid": ({"label_smoothing": 0.1}, lambda d: -0.9 * logsigmoid(d / 2) - 0.1 * logsigmoid(-d / 2)),
    "robust": ({"label_smoothing": 0.1}, lambda d: (-0.9 * logsigmoid(d / 2) + 0.1 * logsigmoid(-d / 2)) / 0.8),
    "hinge": ({"margin_shift": 0.3}, lambda d: (1 - (d - 0.3) / 2).clamp(min=0)),
    "ipo": ({}, lambda d: (d - 1) ** 2),
}


@pytest.mark.parametrize("variant", PAIR_LOSSES)
def test_dpo(variant):
    (stock, model, examples), (parameters, formula) = case(), PAIR_LOSSES[variant]
    xs, pairs = sequences(stock, examples), list(zip(examples[0::2], examples[1::2], strict=True))
    sums = torch.stack([(x.p - x.f).sum() for x in xs])
    h = sums / torch.tensor([max(len(x.p), 1) for x in xs]) if variant == "ipo" else sums
    share = torch.tensor([a.weight for a, _ in pairs]).double() / sum(a.weight for a, _ in pairs)
    right = share @ (formula(h[0::2] - h[1::2]) - 0.2 * torch.stack([x.p.sum() for x in xs[0::2]]))
    margin = (sums[0::2] - sums[1::2]).detach()
    metrics = {"accuracy": share @ (margin > 0).double(), "margin": share @ margin / 2}
    check(model, pairs, losses.DPO(0.5, variant, sft_coef=0.2, **parameters), right, metrics)


def kl(a, b):
    return (a * (a / b).log()).sum(-1)


DIVERGENCES = {
    "reverse_kl": ({}, lambda p, q: kl(p, q)),
    "forward_kl": ({"student_logprob_floor": -4.5}, lambda p, q: (q * (q.log() - p.log().clamp(min=-4.5))).sum(-1)),
    "mixed_kl": ({"mix": 0.3}, lambda p, q: 0.3 * kl(q, p) + 0.7 * kl(p, q)),
    "jsd": ({"mix": 0.3}, lambda p, q: 0.3 * kl(q, 0.3 * q + 0.7 * p) + 0.7 * kl(p, 0.3 * q + 0.7 * p)),
}


@pytest.mark.parametrize("kind", DIVERGENCES)
def test_full_vocabulary_distillation(kind):
    (stock, model, examples), (parameters, formula) = case(), DIVERGENCES[kind]
    teacher = tiny.model("gemma2", torch.float64, seed=5, hidden_size=24).requires_grad_(False)
    values = [formula(*((formulas.logits(m, e) / 2).softmax(-1) for m in (stock, teacher))) for e in examples]
    loss = losses.named("distill_full", divergence=kind, temperature=2, **parameters)
    metrics = {"divergence": formulas.average(values, examples)}
    check(model, examples, loss, formulas.aggregate(values, examples), metrics, teacher=LanguageModel(teacher))


@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_balance_loss_counts_a_shared_prefix_once_for_each_sequence(checkpointing):
    stock, examples = tiny.model("mixtral", torch.float64), tiny.ragged(weights=False)
    outputs = [formulas.stock_output(stock, e.input_ids, output_router_logits=True) for e in examples]
    rows = torch.cat([layer for output in outputs for layer in output.router_logits])
    shares = torch.bincount(rows.topk(2).indices.flatten(), minlength=4).double() / len(rows)
    balance = 4 * shares @ rows.softmax(-1).mean(0)
    right = formulas.aggregate([-formulas.logprobs(stock, e) for e in examples], examples) + 0.5 * balance
    loss = losses.named("sft") + losses.BalanceLoss(top_k=2, coef=0.5)
    model = LanguageModel(stock, activation_checkpointing=checkpointing)
    check(model, examples, loss, right, {"moe_aux_loss": balance.detach()})


def test_a_plain_function_is_a_loss():
    stock, model, examples = case()

    def squared_total(tokens):
        return Term(tokens.spread(tokens.seq_sum(tokens["logprobs"] * tokens["entropies"]) ** 2), tokens)

    values = [((x.p * x.H).sum() ** 2).expand(len(x.p)) for x in sequences(stock, examples)]
    check(model, examples, squared_total, formulas.aggregate(values, examples))


def test_groups_with_no_signal_skip_the_model_but_still_count():
    stock, model, examples = case()
    examples = [e.with_inputs(advantages=float(index == 2)) for index, e in enumerate(examples)]
    right = formulas.aggregate([-x.A * (x.p - x.P).exp() for x in sequences(stock, examples)], examples)
    rows = []
    with stock.model.norm.register_forward_pre_hook(lambda _, inputs: rows.append(inputs[0].shape[1])):
        check(model, examples, losses.named("ppo", on_policy=True), right, {"ratio_mean": 1, "approx_kl": 0})
    assert max(rows) <= len(examples[2].input_ids)


@pytest.mark.parametrize(("objective", "parameters"), [("sft", {"kl_coef": 0.1}), ("distill_sampled", {})])
def test_plain_k1_as_a_loss_warns(objective, parameters):
    with pytest.warns(Notice, match="no effect on the gradient"):
        losses.named(objective, kl_estimator="k1", **parameters)


@pytest.mark.parametrize(
    ("objective", "parameters", "message"),
    [
        ("cispo", {"clip_low": 0.2}, "clip_low does not apply to cispo, which takes ratio_min"),
        ("ppo", {"kl_estimator": "k2"}, "only with a kl_coef"),
        ("ppo", {"dual_clip": 3, "ratio_cap": 2}, "ratio_cap does not apply"),
        ("ppo", {"correction": {"clamp": [0, 2]}}, "clamp does not apply to correction"),
        ("ppo", {"correction": {"clip": [2, 1]}}, "low bound is above"),
        ("dro", {}, "dro needs dro_beta"),
        ("dpo", {"variant": "ipo", "label_smoothing": 0.1}, "does not apply to variant ipo"),
        ("distill_full", {"mix": 0.5}, "mix does not apply"),
        ("distill_sampled", {"clip_low": 0.1}, "clip_low does not apply"),
        ("gsp", {}, "Did you mean 'gspo'"),
    ],
)
def test_a_parameter_that_does_not_apply_is_an_error(objective, parameters, message):
    with pytest.raises(InputError, match=message):
        losses.named(objective, **parameters)


def test_missing_and_misshapen_inputs_are_named():
    _, model, examples = case()
    engine, bare = Engine(model), [e.with_inputs(advantages=1.0) for e in tiny.ragged()]
    with pytest.raises(InputError, match="'ref_logprobs'"):
        engine.evaluate(bare, losses.named("reinforce", kl_coef=0.1))
    with pytest.raises(InputError, match="'sampler_logprobs'"):
        engine.evaluate(bare, losses.named("ppo", on_policy=True, correction=TIS))
    with pytest.raises(InputError, match="only some examples of the batch have the input advantages"):
        engine.evaluate([*bare, *tiny.ragged()], losses.named("sft"))
    with pytest.raises(InputError, match="needs pairs"):
        engine.evaluate(examples, losses.DPO())
    with pytest.raises(InputError, match="needs a teacher"):
        engine.evaluate(bare, losses.named("distill_full"))
    with pytest.raises(InputError, match="teacher's vocabulary has 50"):
        engine.evaluate(bare, losses.named("distill_full"), teacher=LanguageModel(tiny.model(vocab_size=50)))
    for shape in [(3, 1), (1,), (2,)]:
        with pytest.raises(InputError, match="advantages needs one value per scored token"):
            Tokens([1, 2], logprobs=torch.zeros(3), advantages=torch.zeros(shape))

"""Training and sampling through the real clients, over a real socket."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import formulas
import httpx
import numpy as np
import pytest
import tiny
import torch
from formulas import between, k3, ppo, sequences
from peft import AutoPeftModelForCausalLM
from pytest import approx
from serving import PLAIN, Raw, Server, arrays_of, datum, flat, import_xorl, step, tinker, with_provenance
from stepping import with_rollout
from tinker.proto import tinker_public_pb2 as pb
from transformers import AutoModelForCausalLM

from isograd import Example

pytestmark = pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|forward_backward_custom)")
RL = {"logprobs": "old_logprobs", "advantages": "advantages"}


@pytest.fixture(scope="module")
def teacher_dir(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("teacher"), "qwen3", seed=3)


@pytest.fixture(scope="module")
def server(model_dir, teacher_dir, tmp_path_factory):
    options = f"--dtype float64 --teacher {teacher_dir} --micro-batch-tokens 40 --max-models 500"
    with Server(model_dir, tmp_path_factory.mktemp("server") / "state", options) as running:
        yield running


@pytest.fixture(scope="module")
def stock(model_dir):
    return AutoModelForCausalLM.from_pretrained(model_dir, dtype=torch.float64)


@pytest.fixture(scope="module")
def examples(stock):
    rolled = with_rollout(stock, [e for e in tiny.ragged(weights=False) if len(e.input_ids) > 1])
    return [replace(e, inputs={name: x.float().double() for name, x in e.inputs.items()}) for e in rolled]


def uneven(data):
    return [data[:1], data[1:2], data[2:6], data[6:7], data[7:]]


def full_kl(x, e, teacher):
    return (x.z.softmax(-1) * (x.z.log_softmax(-1) - formulas.logits(teacher, e).detach().log_softmax(-1))).sum(-1)


def stable_reinforce(x, kl_coeff):
    ratio = torch.where(x.A >= 0, x.r.clamp(max=1.2), x.r.clamp(0.8, 3))
    return -x.A * ratio + kl_coeff * (x.p - x.o) ** 2 / 2


LOSSES = {
    "cross_entropy": ({"weights": 1}, {}, lambda x: -x.p),
    "causallm_loss": ({"weights": 1}, {"z_loss_coef": 0.25}, lambda x: -x.p + x.z.logsumexp(-1) ** 2 / 4),
    "importance_sampling": (RL, {}, lambda x: -x.r * x.A),
    "ppo": (RL, {"clip_low_threshold": 0.9}, lambda x: ppo(x.r, x.A, 0.1, 0.2)),
    "cispo": (RL, {"clip_high_threshold": 1.1}, lambda x: -x.r.detach().clamp(0, 1.1) * x.p * x.A),
    "dro": (RL, {"beta": 0.5}, lambda x: -x.p * x.A + (x.p - x.o) ** 2 / 4),
    "gspo": (
        RL | {"sequence_ratio_mask": 1},
        {"clip_high_threshold": 1.01},
        lambda x: ppo(x.R.detach() * (x.p - x.P).exp(), x.A, 0.2, 0.01),
    ),
    "stable_reinforce": (RL, {"kl_coeff": 0.5}, lambda x: stable_reinforce(x, 0.5)),
    "policy_loss": (
        RL | {"rollout_logprobs": "sampler_logprobs"},
        {"use_tis": 1, "tis_clip_high": 1.2, "icepop_beta": 1.5, "num_chunks": 8},
        lambda x: (x.P - x.q).exp().clamp(0.1, 1.2) * between(x.r, 1 / 1.5, 1.5) * ppo(x.r, x.A),
    ),
    "drgrpo": (
        RL | {"ref_logprobs": "ref_logprobs"},
        {"beta": 0.5},
        lambda x: ppo(x.r, x.A, 0.2, 0.28) + k3(x.p, x.f) / 2,
    ),
    "opd_loss sampled": (
        {"weights": 1, "teacher_logprobs": "teacher_logprobs"},
        {},
        lambda x: k3(x.p, x.t).clamp(max=10),
    ),
    "opd_loss full": ({"weights": 1, "teacher_weights": 0.5}, {}, None),
}


@pytest.mark.parametrize("normalization", [pytest.param("sum", marks=pytest.mark.slow), "token_mean"])
@pytest.mark.parametrize("name", LOSSES)
def test_every_loss_in_one_call_or_five(server, stock, examples, teacher_dir, name, normalization):
    inputs, config, formula = LOSSES[name]
    xs = sequences(stock, examples)
    if formula is None:
        teacher = AutoModelForCausalLM.from_pretrained(teacher_dir, dtype=torch.float64)
        values = [full_kl(x, e, teacher) / 2 for x, e in zip(xs, examples, strict=True)]
    else:
        values = [formula(x) for x in xs]
    total, count = torch.cat(values).sum(), sum(map(len, values))
    divisor = count if normalization == "token_mean" else 1
    right = dict(
        zip(dict(stock.named_parameters()), torch.autograd.grad(total / divisor, stock.parameters()), strict=True)
    )
    data, moves = [datum(e, **inputs) for e in examples], []
    cuts = [[data], uneven(data)]
    if normalization == "token_mean":
        cuts.append([data, data])  # a mean does not change when the batch is given twice
    for calls in cuts:
        client, repeats = server.client(rank=0, normalization=normalization), sum(map(len, calls)) // len(data)
        results, metrics = step(client, calls, name.split()[0], config)
        moves.append(flat(dict(stock.named_parameters())) - flat(server.weights(client)))
        assert formulas.distance(moves[-1], flat(right)) < 1e-6
        assert formulas.distance(moves[-1], moves[0]) < 1e-10
        assert (metrics["grad_norm"], metrics["loss"]) == approx((flat(right).norm().item(), total.item() / divisor))
        assert metrics["tokens"] == sum(result.metrics["tokens:sum"] for result in results) == count * repeats
        assert sum(result.metrics["loss:sum"] for result in results) == approx(total.item() * repeats)


@pytest.mark.parametrize("normalization", ["sum", "token_mean"])
def test_on_policy_with_advantage_one_every_loss_is_cross_entropy(server, stock, examples, normalization):
    data = [datum(e, weights=1, advantages=1, logprobs=formulas.logprobs(stock, e).detach().numpy()) for e in examples]
    results = []
    for name in ("cross_entropy", "importance_sampling", "policy_loss", "stable_reinforce"):
        client = server.client(normalization=normalization)
        before = flat(server.weights(client))
        step(client, uneven(data), name)
        results.append(flat(server.weights(client)) - before)
    assert all(formulas.distance(moved, results[0]) < 1e-6 for moved in results)


def test_stable_reinforce_covers_every_sampled_token_however_stale(server, stock, examples):
    random, stale = torch.Generator().manual_seed(0), []
    for number, e in enumerate(examples):
        drift = torch.randn(len(e.targets), generator=random)
        old = (formulas.logprobs(stock, e).detach() + drift).float()
        stale.append(e.with_inputs(old_logprobs=old, advantages=[1.5, -0.5, 0.0][number % 3]))
    xs = sequences(stock, stale)
    assert any(((x.A < 0) & (x.r > 3)).any() for x in xs)
    values = torch.cat([stable_reinforce(x, kl_coeff=0.01) for x in xs])
    right = torch.autograd.grad(values.sum(), stock.parameters())

    client = server.client(rank=0)
    data = [with_provenance(datum(e, **RL), sampled=e.positions) for e in stale]
    _, metrics = step(client, uneven(data), "stable_reinforce")
    weights = dict(stock.named_parameters())
    move = flat(weights) - flat(server.weights(client))
    assert formulas.distance(move, flat(dict(zip(weights, right, strict=True)))) < 1e-6
    assert (metrics["loss"], metrics["tokens"]) == (approx(values.sum().item()), len(values))


def test_mixed_losses_share_one_denominator_and_clipping_follows_it(server, stock, examples):
    client, xs = server.client(rank=0, normalization="token_mean"), sequences(stock, examples)
    client.forward_backward([datum(e, weights=1) for e in examples[:2]], "cross_entropy")
    _, metrics = step(client, [[datum(e, **RL) for e in examples[2:]]], "importance_sampling", grad_clip_norm=0.01)
    right = formulas.gradient(torch.cat([-x.p for x in xs[:2]] + [-x.r * x.A for x in xs[2:]]).mean(), stock)
    assert metrics["grad_norm"] == approx(right.norm().item())
    assert (flat(dict(stock.named_parameters())) - flat(server.weights(client))).norm().item() == approx(0.01)


def test_logprobs_are_real_at_every_position(server, stock, examples):
    client, data = server.client(), [datum(e, weights=1) for e in examples]
    for result in (client.forward(data, "cross_entropy"), client.forward_backward(data, "cross_entropy")):
        for e, output in zip(examples, result.result().loss_fn_outputs, strict=True):
            right = formulas.logprobs(stock, Example.from_labels(e.input_ids, e.input_ids))
            assert output["logprobs"].tolist() == approx(right.tolist(), abs=1e-6)


def test_several_targets_for_a_position(server, stock):
    targets, weights = (
        torch.tensor([[0, 0], [0, 0], [0, 0], [9, 12]]),
        torch.tensor([[0, 0], [0, 0], [0, 0], [0.75, 0.25]]),
    )
    one = tinker.Datum(
        model_input=tinker.ModelInput.from_ints([5, 6, 7, 8]),
        loss_fn_inputs={"target_tokens": targets, "weights": weights},
    )
    (result,), metrics = step(server.client(rank=0), [[one]])
    right = formulas.stock_output(stock, [5, 6, 7, 8]).logits[0].log_softmax(-1).gather(1, targets)
    assert torch.allclose(result.loss_fn_outputs[0]["logprobs"].to_torch().double(), right)
    assert metrics["grad_norm"] == approx(formulas.gradient(-(weights * right).sum(), stock).norm().item())


def test_a_custom_loss_is_not_rescaled(server, stock, examples):
    def squares(_, logprobs):
        return sum((own**2).sum() for own in logprobs) / 7, {}

    client, data = server.client(rank=0), [datum(e) for e in examples]
    for call in uneven(data):
        client.forward_backward_custom(call, squares).result()
    whole = [formulas.logprobs(stock, Example.from_labels(e.input_ids, e.input_ids)) for e in examples]
    right = formulas.gradient(squares(None, whole)[0], stock)
    assert client.optim_step(tinker.AdamParams()).result().metrics["grad_norm"] == approx(right.norm().item(), rel=1e-5)
    with pytest.raises(tinker.RequestFailedError, match="second time"):
        server.client(normalization="token_mean").forward_backward_custom(data, squares).result()


def broken(ids=(5, 6), **arrays):
    arrays = {"target_tokens": np.array([6, 7]), "weights": np.ones(2, np.float32)} | arrays
    return tinker.Datum(
        model_input=tinker.ModelInput.from_ints(list(ids)),
        loss_fn_inputs={k: x for k, x in arrays.items() if x is not None},
    )


UNSAMPLED = with_provenance(broken(weights=None, advantages=np.ones(2), logprobs=np.zeros(2)), sampled=[1])


@pytest.mark.parametrize(
    ("bad", "loss_fn", "config", "message"),
    [
        (broken(ids=(5, 96)), "cross_entropy", None, "datum 1: input_ids holds 96"),
        (broken(ids=(5, -1)), "cross_entropy", None, "datum 1: input_ids holds -1"),
        (broken(target_tokens=np.array([6, 99])), "cross_entropy", None, "datum 1: targets holds 99"),
        (broken(weights=np.array([1, np.nan])), "cross_entropy", None, "datum 1: weights holds NaN"),
        (broken(weights=np.ones(3)), "cross_entropy", None, "datum 1: weights has shape"),
        (broken(ids=(5, 6, 7)), "cross_entropy", None, "datum 1: the targets have shape"),
        (broken(target_tokens=None), "cross_entropy", None, "datum 1: this loss needs target_tokens"),
        (broken(wieghts=np.ones(2)), "cross_entropy", None, "Did you mean 'weights'"),
        (broken(weights=np.full(2, 0.5)), "cross_entropy", None, "datum 1: weights other than 0 and 1"),
        (broken(advantages=np.ones(2)), "ppo", None, "datum 1: this loss needs logprobs"),
        (broken(advantages=np.ones(2), logprobs=np.array([0, np.inf])), "ppo", None, "datum 1: logprobs holds NaN"),
        (broken(), "cross_entropy", {"normalization": "sum"}, "divided in one way only"),
        (broken(), "cross_entropy", {"normalize_loss_before_backward": 1}, "divides each call"),
        (broken(), "ppo", {"eps_clip": 0.1}, "Known: clip_low_threshold"),
        (broken(), "dro", None, "dro needs beta"),
        (broken(), "mse", None, "Known: cross_entropy, causallm_loss"),
        (broken(), "stable_reinforce", {"kl_coeff": -1}, "kl_coeff cannot be negative"),
        (UNSAMPLED, "stable_reinforce", None, "datum 1: a token that was not sampled has an advantage"),
    ],
)
def test_a_failed_call_fails_its_step_and_the_client_goes_on(server, examples, bad, loss_fn, config, message):
    client, good = server.client(normalization="token_mean"), [datum(examples[1], weights=1, **RL)]
    _, clean = step(client, [good], learning_rate=0)
    client.forward_backward([datum(examples[2], weights=1)], "cross_entropy")
    failed, dropped_step = (
        client.forward_backward([*good, bad], loss_fn, config),
        client.optim_step(tinker.AdamParams(**PLAIN)),
    )
    for future in (failed, dropped_step):
        with pytest.raises(tinker.RequestFailedError, match=message) as caught:
            future.result()
        assert caught.value.category.name.lower() == "user"
    client.forward_backward(good, "cross_entropy")
    with pytest.raises(tinker.RequestFailedError):
        client.forward([broken(ids=(5, 96))], "cross_entropy").result()  # a forward is no part of the step
    assert step(client, [], learning_rate=0)[1]["grad_norm"] == clean["grad_norm"]


@pytest.mark.slow
def test_clients_at_once_end_with_the_weights_that_each_gets_alone(server, examples):
    kinds = [{"rank": 2}, {"rank": 2, "seed": 1}, {"rank": 5, "train_mlp": False}, {"rank": 0}]

    def train(number):
        client = server.client(**kinds[number])
        for _ in range(4):
            step(
                client,
                uneven([datum(e, weights=1) for e in examples[number:] + examples[:1] * number]),
                learning_rate=0.01,
                eps=1e-8,
                beta1=0.9,
                beta2=0.9,
            )
        return flat(server.weights(client))

    alone = [train(number) for number in range(4)]
    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(train, range(4)), alone))


@pytest.mark.slow
def test_32_clients_of_many_shapes_and_10000_datums(server):
    clients = [server.client(rank=1 + number % 11) for number in range(32)]
    data = [broken(ids=(5 + number % 50, 6)) for number in range(10_000)]
    assert step(clients[0], [data])[1]["tokens"] == 20_000
    norms = [step(client, [data[:3]])[1]["grad_norm"] for client in clients[1:]]
    assert norms[:11] == norms[11:22]


@pytest.mark.parametrize("rank", [2, 0])
def test_resuming_and_exporting(server, examples, tmp_path, rank):
    data, adam = (
        [datum(e, weights=1) for e in examples],
        {"learning_rate": 0.01, "eps": 1e-8, "beta1": 0.9, "beta2": 0.95},
    )
    service, client = server.service(), server.client(rank, "token_mean")
    step(client, [data], **adam)
    path = client.save_state("one").result().path
    resumed, afresh = (
        service.create_training_client_from_state_with_optimizer(path).result(),
        service.create_training_client_from_state(path).result(),
    )
    metrics = [step(one, [data[:3]], **adam)[1] for one in (client, resumed, afresh)]
    assert metrics[0] == metrics[1] == metrics[2] | {"step": 2}
    assert torch.equal(flat(server.weights(resumed)), flat(server.weights(client)))
    assert not torch.equal(flat(server.weights(afresh)), flat(server.weights(client)))

    rest = service.create_rest_client()
    links = rest.get_external_weights_urls(client.save_weights_external("out").result().path).result().urls
    for name, url in links.items():
        (tmp_path / name).write_bytes(httpx.get(url).raise_for_status().content)
    exported = (AutoPeftModelForCausalLM if rank else AutoModelForCausalLM).from_pretrained(tmp_path)
    seen = client.forward(data[1:2], "cross_entropy").result().loss_fn_outputs[0]["logprobs"].to_numpy()
    assert seen[examples[1].positions] == approx(formulas.logprobs(exported, examples[1]).tolist(), abs=1e-4)

    with pytest.raises(tinker.RequestFailedError, match="exists"):
        client.save_state("one").result()
    assert path in [c.tinker_path for c in rest.list_checkpoints(client.model_id).result().checkpoints]
    assert rest.get_training_run(client.model_id).result().is_lora == bool(rank)
    rest.delete_checkpoint_from_tinker_path(path).result()
    assert path not in [c.tinker_path for c in rest.list_checkpoints(client.model_id).result().checkpoints]


@pytest.mark.parametrize("rank", [2, 0])
def test_a_sampler_stays_frozen(server, stock, examples, rank):
    service, client = server.service(), server.client(rank)
    data, prompt = [datum(e, weights=1) for e in examples], tinker.ModelInput.from_ints(examples[1].input_ids.tolist())
    step(client, [data], learning_rate=0.05, eps=1e-8)
    path = client.save_weights_for_sampler("s").result().path
    samplers = [
        client.save_weights_and_get_sampling_client().result(),
        service.create_sampling_client(model_path=path).result(),
    ]
    then = client.forward(data[1:2], "cross_entropy").result().loss_fn_outputs[0]["logprobs"].tolist()
    step(client, [data], learning_rate=0.05, eps=1e-8)
    client.save_weights_for_sampler("s").result()
    for sampler in samplers:
        first, *rest = sampler.compute_logprobs(prompt).result()
        assert (first, rest) == (None, approx(then, abs=1e-6))

    base, params = (
        service.create_sampling_client(base_model=server.model).result(),
        {"max_tokens": 9, "temperature": 0.7, "stop": []},
    )
    futures = [
        base.sample(tinker.ModelInput.from_ints([5, 6 + n % 2]), 3, tinker.SamplingParams(seed=n // 4, **params))
        for n in range(8)
    ]
    groups = [future.result().sequences for future in futures]
    assert [s.tokens for s in groups[0]] == [s.tokens for s in groups[2]] != [s.tokens for s in groups[4]]
    for sample in groups[1]:
        right = formulas.logprobs(stock, Example.from_completion([5, 7], sample.tokens), 0.7)
        assert (sample.logprobs, sample.stop_reason) == (approx(right.tolist(), abs=1e-5), "length")
    tokens = groups[0][0].tokens
    for stop in ([tokens[4]], tiny.tokenizer().decode(tokens[3:5])):
        (cut,) = (
            base.sample(
                tinker.ModelInput.from_ints([5, 6]), 1, tinker.SamplingParams(seed=0, **params | {"stop": stop})
            )
            .result()
            .sequences
        )
        assert 0 < len(cut.tokens) <= 5
        assert (cut.tokens, cut.stop_reason) == (tokens[: len(cut.tokens)], "stop")
    with pytest.raises(Exception, match="holds 500"):
        base.sample(tinker.ModelInput.from_ints([500]), 1, tinker.SamplingParams(max_tokens=1)).result()


def test_the_calls_of_the_cookbooks_async_loop(server):
    """In-flight samplers follow the model's publications, and a reply's log-probabilities are those of its weights."""
    client, prompt = server.client(), tinker.ModelInput.from_ints([5, 6])
    other = server.client().save_weights_and_get_sampling_client(kind="inflight").result()
    params = tinker.SamplingParams(max_tokens=6, stop=[], seed=0)

    def publish():
        return client.save_weights_and_get_sampling_client(record_stability_info=True, kind="inflight").result()

    def as_datum(sample, advantage):
        ids = [5, 6, *sample.tokens]
        inputs = {"target_tokens": ids[1:], "logprobs": [0.0, *sample.logprobs]}
        inputs["advantages"] = [0.0] + [advantage] * len(sample.tokens)
        one = tinker.Datum(model_input=tinker.ModelInput.from_ints(ids[:-1]), loss_fn_inputs=inputs)
        return with_provenance(one, range(1, len(ids) - 1), sample.sequence_id)

    first, seen = publish(), []
    untouched = other.sample(prompt, 1, params).result().sequences[0].logprobs
    for _ in range(3):
        group = first.sample(prompt, 2, params).result().sequences
        data = [as_datum(sample, advantage) for sample, advantage in zip(group, (1.0, -1.0), strict=True)]
        [result], _ = step(client, [data], "stable_reinforce", learning_rate=0.05, eps=1e-8)
        for sample, output in zip(group, result.loss_fn_outputs, strict=True):
            assert sample.logprobs == approx(output["logprobs"].tolist()[1:], abs=1e-5)
        assert first.sample(prompt, 1, params).result().sequences[0].logprobs == approx(group[0].logprobs)
        newest = publish()
        seen.append(tuple(group[0].logprobs))
    assert len(set(seen)) == 3
    assert other.sample(prompt, 1, params).result().sequences[0].logprobs == approx(untouched)

    # A reply that is under way when new weights are published ends on those with which it began.
    frozen = client.save_weights_and_get_sampling_client().result()
    raw, body = Raw(server), {"prompt": {"input_ids": [5, 6]}, "sampling_params": {"max_tokens": 100, "stop": []}}
    under_way = raw.http.post("asample", json=body | {"sampling_session_id": newest._sampling_session_id})
    step(client, [data], "stable_reinforce", learning_rate=0.05, eps=1e-8)
    publish()
    [sample] = pb.SampleResponse.FromString(raw.fetch(under_way)).sequences
    ids = [5, 6, *np.frombuffer(sample.tokens, np.int32).tolist()]
    then = frozen.compute_logprobs(tinker.ModelInput.from_ints(ids)).result()[2:]
    assert np.frombuffer(sample.logprobs, np.float32) == approx(then, abs=1e-5)


def test_xorl_client(server, stock, examples):
    xorl = import_xorl()
    service = xorl.ServiceClient(base_url=server.url)

    def data(**inputs):
        sent = [arrays_of(e, **inputs) for e in examples]
        return [
            xorl.Datum(xorl.ModelInput.from_ints(ids), {k: x.tolist() for k, x in arrays.items()})
            for ids, arrays in sent
        ]

    def norm(client, calls, loss_fn, options=None):
        for call in calls:
            client.forward_backward(call, loss_fn, options).result()
        return client.optim_step(xorl.AdamParams(learning_rate=0.01)).result().metrics["grad_norm"]

    xs = sequences(stock, examples)
    right = formulas.gradient(torch.cat([ppo(x.r, x.A, 0.1) for x in xs]).mean(), stock).norm().item()
    for calls in ([data(**RL)], uneven(data(**RL)), [data(**RL)] * 2):
        assert norm(
            service.create_lora_training_client(server.model, rank=0), calls, "policy_loss", {"eps_clip": 0.1}
        ) == approx(right)

    client = service.create_training_client(server.model, model_id="mine")
    ids = examples[1].input_ids.tolist()
    unshifted = xorl.Datum(xorl.ModelInput.from_ints(ids), {"labels": ids})
    seen = client.forward([unshifted], "causallm_loss").result().loss_fn_outputs[0]["logprobs"].data
    assert seen == approx(formulas.logprobs(stock, Example.from_labels(ids, ids)).tolist(), abs=1e-6)
    norm(client, [data(weights=1)], "causallm_loss")
    path = client.save_state("first").result().path
    onward = [norm(client, [data(weights=1)], "causallm_loss") for _ in range(2)]
    client.load_state_with_optimizer(path).result()
    assert [norm(client, [data(weights=1)], "causallm_loss") for _ in range(2)] == onward
    client = service.create_training_client_from_state(path)
    assert norm(client, [data(weights=1)], "causallm_loss") == onward[0]
    assert client.save_weights_for_sampler("s").result().path == "xorl://mine/sampler_weights/s"
    assert path in [c.path for c in client.list_checkpoints().result().checkpoints]
    assert client.delete_checkpoint(path).result().success
    with pytest.raises(Exception, match="datum 0: weights other than 0 and 1"):
        client.forward_backward(data(weights=0.5), "causallm_loss").result()
    client.unload().result()

"""The training commands, end to end, against updates worked out with stock transformers."""

import math

import formulas
import pytest
import tiny
import torch
import yaml
from peft import AutoPeftModelForCausalLM
from pytest import approx
from runs import LETTERS, PAIRS, PROMPTS, REWARDS, RL, rows_of
from torch.nn.functional import logsigmoid
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from isograd import Example

EXACT = "--optimizer sgd --lr 1 --max-grad-norm 0 --dtype float64 --steps 1"
OWN_LOSS = """
import isograd

def loss(tokens):
    p = tokens["logprobs"]
    return isograd.Term({}, tokens)
"""


@pytest.fixture
def rl(cli):
    cli.write("rewards.py", REWARDS)
    cli.write("prompts.jsonl", PROMPTS)
    return cli


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float64)


def assert_took_this_step(cli, row, loss, stock, load=load):
    gradient = formulas.gradient(loss, stock)
    assert formulas.distance(formulas.flat_weights(stock) - formulas.flat_weights(load("run/model")), gradient) < 1e-10
    assert (row["loss"], row["grad_norm"]) == approx((loss.item(), gradient.norm().item()), rel=1e-10)


def sampled(cli, temperature=1.0):
    """The first step's samples, with the starting model's log-probabilities."""
    stock, samples = (
        load(cli.model),
        [s for s in cli.rows("run/samples.jsonl") if (s["step"], s["split"]) == (1, "train")],
    )
    examples = [
        Example.from_completion(tiny.tokenizer().encode(s["prompt"]), s["completion_ids"], group=s["group"])
        for s in samples
    ]
    return stock, samples, examples, [formulas.logprobs(stock, e, temperature) for e in examples]


@pytest.mark.parametrize("mode", ["token_mean", "seq_mean_token_mean", "group_mean_token_mean"])
def test_sft(cli, mode):
    examples, stock = tiny.ragged(), load(cli.model)
    cli.write("d.jsonl", rows_of(examples))
    (row,) = cli.run(f"sft --data d.jsonl --eval-data d.jsonl --aggregation {mode} --micro-batch-tokens 20 {EXACT}")
    loss = formulas.aggregate([-formulas.logprobs(stock, e) for e in examples], examples, mode)
    assert_took_this_step(cli, row, loss, stock)
    after = formulas.aggregate([-formulas.logprobs(load("run/model"), e) for e in examples], examples, mode)
    assert (row["initial_eval_loss"], row["eval_loss"]) == approx((loss.item(), after.item()))
    assert (row["step"], row["tokens"]) == (1, sum(len(e.targets) for e in examples if e.weight))
    assert row["step_time"] > 0


def test_epochs_lose_no_record_and_config_yaml_repeats_the_run(cli):
    cli.write("d.jsonl", [{"text": "x" * 2**n} for n in range(7)])
    rows = cli.run("sft --data d.jsonl --epochs 2 --batch-size 3 --lr 1e-2 --eval-data d.jsonl --eval-every 4 --seed 3")
    tokens = [row["tokens"] for row in rows]
    assert sum(tokens[:3]) == sum(tokens[3:]) == 127
    assert tokens[:3] != tokens[3:]
    assert [row["step"] for row in rows if "eval_loss" in row] == [4, 6]
    assert rows[-1]["eval_loss"] < rows[0]["initial_eval_loss"]
    cli.run("sft --config run/config.yaml", "again")
    assert torch.equal(formulas.flat_weights(load("run/model")), formulas.flat_weights(load("again/model")))
    assert AutoTokenizer.from_pretrained("run/model").chat_template == tiny.CHATML


def test_flags_win_over_yaml(cli):
    cli.write("d.jsonl", [{"text": "abc"}])
    cli.write("c.yaml", "data: d.jsonl\nlr: 1e-3\nbatch-size: 2\nno_shuffle: true\nepochs: 5\n")
    assert len(cli.run("sft --config c.yaml --batch-size 3 --steps 2")) == 2
    stored = yaml.safe_load((cli.path / "run/config.yaml").read_text())
    assert [stored[key] for key in ("lr", "batch_size", "shuffle", "format_version")] == [1e-3, 3, False, 3]


@pytest.mark.parametrize(
    ("decay", "factors"),
    [("constant", [1, 1, 1]), ("linear", [1, 2 / 3, 1 / 3]), ("cosine", [1, 0.75, 0.25])],
)
def test_warm_up_and_decay(cli, decay, factors):
    rows = cli.run(
        f"sft --data {cli.write('d.jsonl', [{'text': 'abc'}])} --steps 5 --warmup-steps 2 --lr-decay {decay} --lr 0.1"
    )
    assert [row["lr"] / 0.1 for row in rows] == approx([0.5, 1, *factors])


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize(
    ("family", "targets"), [("llama", ""), ("llama", "--lora-targets v_proj lm_head"), ("gpt2", ""), ("mixtral", "")]
)
def test_lora_opens_with_peft_and_its_merged_export_with_transformers(cli, family, targets):
    cli.model = tiny.save(cli.path / "base", family)
    examples = tiny.ragged()
    cli.write("d.jsonl", rows_of(examples))
    rows = cli.run(f"sft --data d.jsonl --eval-data d.jsonl --steps 3 --lr 1e-2 --lora-rank 2 --merge-lora {targets}")
    assert rows[-1]["eval_loss"] < rows[0]["initial_eval_loss"] - 0.05
    assert "one sequence at a time" not in cli.stderr
    for model in (
        AutoPeftModelForCausalLM.from_pretrained("run/model"),
        AutoModelForCausalLM.from_pretrained("run/merged"),
    ):
        loss = formulas.aggregate([-formulas.logprobs(model.eval(), e) for e in examples], examples)
        assert loss.item() == approx(rows[-1]["eval_loss"], rel=1e-5)


def test_token_ids_need_no_tokenizer(cli):
    cli.model = cli.path / "bare"
    tiny.model("gpt2").save_pretrained(cli.model)
    assert cli.run(f"sft --data {cli.write('d.jsonl', rows_of(tiny.ragged()))}")[0]["loss"] > 0
    assert "tokenizer" in cli.error(f"sft --data {cli.write('t.jsonl', [{'text': 'a'}])}")


@pytest.mark.parametrize("options", ["", "--reward rewards.py:verl_style --no-train-on-truncated"])
def test_grpo(rl, options):
    line = RL.replace("--reward rewards.py:trl_style", options) if options else RL
    (row,) = rl.run(f"grpo {line} --group-size 4 --temperature 0.8 --micro-batch-tokens 30 {EXACT}")
    stock, samples, examples, p = sampled(rl, 0.8)
    rewards = torch.tensor([sum(map(s["completion"].count, LETTERS)) / 3 for s in samples], dtype=torch.float64).view(
        3, 4
    )
    advantages = ((rewards - rewards.mean(1, True)) / (rewards.std(1, keepdim=True) + 1e-6)).flatten()
    assert 0 < row["truncated_frac"] < 1
    kept = [i for i, sample in enumerate(samples) if sample["stopped"] or not options]
    loss = formulas.aggregate(
        [-advantages[i] * (p[i] - p[i].detach()).exp() for i in kept], [examples[i] for i in kept]
    )
    assert_took_this_step(rl, row, loss, stock)
    assert row["reward"] == approx(rewards.mean().item())
    assert not any(name.startswith(("kl", "mismatch", "correction")) for name in row)


@pytest.mark.parametrize("lora", ["", "--lora-rank 2"])
def test_the_kl_term_measures_from_the_starting_model(rl, lora):
    line = f"grpo {RL} --kl-coef 0.5 --lr 1e-2 {lora}"
    rl.run(f"{line} --steps 1", "one")
    first, second = rl.run(f"{line} --steps 2")
    moved = AutoPeftModelForCausalLM.from_pretrained("one/model") if lora else load("one/model")
    samples = [s for s in rl.rows("run/samples.jsonl") if s["step"] == 2]
    examples = [Example.from_completion(tiny.tokenizer().encode(s["prompt"]), s["completion_ids"]) for s in samples]
    kl = [formulas.k3(formulas.logprobs(moved, e), formulas.logprobs(load(rl.model), e)) for e in examples]
    assert first["kl_mean"] < 1e-10
    assert second["kl_mean"] == approx(formulas.average(kl, examples), rel=1e-3)


def test_several_steps_for_each_rollout(rl):
    rows = rl.run(f"grpo {RL} --batch-size 1 --steps-per-rollout 2 --rollout-epochs 2 --lr 1e-2")
    assert [row["sample_time"] > 0 for row in rows] == [True, False, False, False, True, False]
    assert [abs(row["ratio_max"] - 1) < 1e-5 for row in rows] == [True, False, False, False, True, False]
    assert [row["tokens"] for row in rows[:2]] == [row["tokens"] for row in rows[2:4]]


@pytest.mark.slow
@pytest.mark.parametrize(
    "method", ["grpo", "grpo --advantage return --whiten --kl-reward-coef 0.01", "ppo --group-size 8"]
)
def test_the_held_out_reward_rises(rl, method):
    rows = rl.run(f"{method} {RL} --eval-data prompts.jsonl --steps 12 --lr 2e-2 --max-new-tokens 8")
    assert rows[-1]["eval_reward"] > rows[0]["initial_eval_reward"] + 0.5
    assert rows[-1]["reward"] > rows[0]["reward"] + 0.5
    assert rows[0]["reward/calls"] == 1


def test_mismatch_is_seen_with_int8_and_top_k_but_not_without(rl):
    line = f"grpo {RL} --correction token --correction-clip null 2"
    assert rl.run(line, "a")[0]["mismatch_k3"] < 1e-10
    assert rl.run(f"{line} --sampler-int8", "b")[0]["mismatch_k3"] > 1e-7
    assert rl.run(f"{line} --top-k 5 --no-replay-support", "c")[0]["correction_mean"] < 0.5


def test_ppo(rl):
    (row,) = rl.run(f"ppo {RL} --group-size 2 --lam 0.9 --gamma 0.95 --value-coef 0.5 --value-lr 1 {EXACT}")
    stock, samples, examples, p = sampled(rl)
    # The value head starts at zero, so GAE is the reward, discounted by gamma * lambda.
    returns = [
        s["reward"] * (0.9 * 0.95) ** torch.arange(len(x) - 1, -1, -1.0).double()
        for s, x in zip(samples, p, strict=True)
    ]
    flat = torch.cat(returns)
    advantages = [(own - flat.mean()) / (flat.var() + 1e-8).sqrt() for own in returns]
    policy = formulas.aggregate([-a * (x - x.detach()).exp() for a, x in zip(advantages, p, strict=True)], examples)
    moved = formulas.flat_weights(stock) - formulas.flat_weights(load("run/model"))
    assert formulas.distance(moved, formulas.gradient(policy, stock)) < 1e-10
    assert row["value_loss"] == approx(flat.square().mean().item() / 2)
    from safetensors.torch import load_file

    assert load_file("run/model/value_head.safetensors")["bias"].item() == approx(0.5 * flat.mean().item())


def completion(prompt, reply):
    encode = tiny.tokenizer().encode
    return Example.from_completion(encode(prompt), [*encode(reply), 2])


def log_ratio(policy, reference, prompt, reply):
    example = completion(prompt, reply)
    return (formulas.logprobs(policy, example) - formulas.logprobs(reference, example).detach()).sum()


def test_dpo(cli):
    stock, reference = load(cli.model), load(tiny.save(cli.path / "reference", seed=4))
    cli.write("d.jsonl", PAIRS)
    (row,) = cli.run(f"dpo --data d.jsonl --reference reference --beta 0.3 --micro-batch-tokens 9 {EXACT}")
    chosen, rejected = (
        torch.stack([log_ratio(stock, reference, pair["prompt"], pair[side]) for pair in PAIRS])
        for side in ("chosen", "rejected")
    )
    assert_took_this_step(cli, row, -logsigmoid(0.3 * (chosen - rejected)).mean(), stock)


def test_kto(cli):
    start, cli.model = cli.model, tiny.save(cli.path / "policy", seed=4)
    stock, reference = load(cli.model), load(start)
    prompts, replies = [pair["prompt"] for pair in PAIRS], [pair["chosen"] for pair in PAIRS]
    labels = [True, False, True]
    cli.write("d.jsonl", [{"prompt": prompts[i], "completion": replies[i], "label": labels[i]} for i in range(3)])
    (row,) = cli.run(f"kto --data d.jsonl --reference {start} --beta 0.2 --no-shuffle --micro-batch-tokens 9 {EXACT}")
    own = torch.stack([log_ratio(stock, reference, prompts[i], replies[i]) for i in range(3)])
    mismatched = torch.stack([log_ratio(stock, reference, prompts[i], replies[i - 1]) for i in range(3)])
    point = mismatched.mean().detach()
    assert point > 0.1  # a negative one would be clamped, and hide a mistake
    chance = torch.sigmoid(0.2 * (own - point))
    assert_took_this_step(cli, row, torch.where(torch.tensor(labels), 1 - chance, chance).mean(), stock)


def test_reward(cli):
    def load_scorer(folder):
        return AutoModelForSequenceClassification.from_pretrained(folder, dtype=torch.float64)

    def score(prompt, reply):
        return formulas.stock_output(stock, completion(prompt, reply).input_ids).logits[0, 0]

    torch.manual_seed(1)
    AutoModelForSequenceClassification.from_config(tiny.model(num_labels=1).config).save_pretrained("judge")
    tiny.tokenizer().save_pretrained("judge")
    stock = load_scorer("judge")
    cli.write("d.jsonl", PAIRS)
    (row,) = cli.run(f"reward --model judge --data d.jsonl --value-lr 1 --micro-batch-tokens 9 {EXACT}")
    gaps = torch.stack([score(p["prompt"], p["chosen"]) - score(p["prompt"], p["rejected"]) for p in PAIRS])
    assert_took_this_step(cli, row, -logsigmoid(gaps).mean(), stock, load_scorer)


@pytest.mark.parametrize("lora", ["", "--lora-rank 2"])
def test_dpo_keeps_the_starting_model_as_its_reference(cli, lora):
    cli.write("d.jsonl", PAIRS)
    rows = cli.run(
        f"dpo --data d.jsonl --eval-data d.jsonl --beta 0.3 --lr 1e-2 --batch-size 1 --micro-batch-tokens 9 {lora}"
    )
    trained = AutoPeftModelForCausalLM.from_pretrained("run/model") if lora else load("run/model")
    stock = load(cli.model)

    def gain(pair, side):
        return log_ratio(trained, stock, pair["prompt"], pair[side]).item()

    right = sum(math.log1p(math.exp(-0.3 * (gain(pair, "chosen") - gain(pair, "rejected")))) for pair in PAIRS) / 3
    assert rows[0]["loss"] == approx(math.log(2), abs=1e-5)
    assert (rows[-1]["eval_loss"], rows[-1]["eval_accuracy"]) == (approx(right, rel=1e-3), 1)


@pytest.mark.parametrize("objective", ["distill_full", "distill_sampled"])
def test_distill(rl, objective):
    teacher = load(tiny.save(rl.path / "teacher", "qwen3", seed=1))
    (row,) = rl.run(
        f"distill --data prompts.jsonl --teacher teacher --objective {objective} --max-new-tokens 9 {EXACT}"
    )
    stock, _, examples, p = sampled(rl)
    values = [formulas.k3(x, formulas.logprobs(teacher, e).detach()) for x, e in zip(p, examples, strict=True)]
    if objective == "distill_full":
        logs = [[formulas.logits(model, e).log_softmax(-1) for model in (stock, teacher)] for e in examples]
        values = [(ours.exp() * (ours - theirs.detach())).sum(-1) for ours, theirs in logs]
    assert_took_this_step(rl, row, formulas.aggregate(values, examples), stock)


def test_a_loss_from_the_users_file(cli):
    cli.write(
        "mine.py",
        OWN_LOSS.format("-(1 - p.exp()) * p"),
    )
    examples, stock = tiny.ragged(), load(cli.model)
    (row,) = cli.run(
        f"sft --data {cli.write('d.jsonl', rows_of(examples))} --loss mine.py:loss --micro-batch-tokens 9 {EXACT}"
    )
    p = [formulas.logprobs(stock, e) for e in examples]
    assert_took_this_step(cli, row, formulas.aggregate([-(1 - x.exp()) * x for x in p], examples), stock)


def test_a_non_finite_step_is_skipped_and_reported(cli):
    cli.write(
        "mine.py",
        OWN_LOSS.format("(p + 2).sqrt()"),
    )
    said = cli.error(f"sft --data {cli.write('d.jsonl', [{'text': 'abc'}])} --loss mine.py:loss --output run")
    (row,) = cli.rows("run/metrics.jsonl")
    assert (row["skipped"], row["grad_norm"]) == (1, None)
    assert "step 1 is skipped" in said and "no step has trained anything" in said
    assert not (cli.path / "run/model").exists()


def test_a_weighted_record_that_is_its_own_group_counts_as_so_many_groups(cli):
    records = [{"text": "abc", "weight": 2}, {"text": "x" * 30}, {"text": "yz", "weight": 0.5}]
    line = f"sft --data {cli.write('d.jsonl', records)} --aggregation group_mean_token_mean --micro-batch-tokens 5"
    (row,) = cli.run(f"{line} {EXACT}")
    stock = load(cli.model)
    examples = [Example.from_labels(*[[*tiny.tokenizer().encode(record["text"]), 2]] * 2) for record in records]
    means = [-formulas.logprobs(stock, example).mean() for example in examples]
    assert_took_this_step(cli, row, (2 * means[0] + means[1] + 0.5 * means[2]) / 3.5, stock)

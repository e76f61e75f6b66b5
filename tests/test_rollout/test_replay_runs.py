"""A run replays its sampler's supports and routes, and corrects for its rounding, with no flag given."""

import formulas
import pytest
import tiny
import torch
from runs import RL, command, saved, write_files
from transformers import AutoModelForCausalLM

from isograd.config.options.method import MethodConfig
from isograd.runs.migrate import FORMAT_1_RULES

GRPO = f"grpo {RL} --batch-size 2 --group-size 4 --max-new-tokens 8 --steps 1"
SGD = "--optimizer sgd --lr 1 --max-grad-norm 0 --scale none --dtype float64"


@pytest.fixture(autouse=True)
def files(cli):
    write_files(cli)


def truncated_policys_update(cli, top_k, top_p, temperature):
    """One step of REINFORCE with the group's mean as its baseline, from samples.jsonl and stock transformers."""
    stock = AutoModelForCausalLM.from_pretrained(cli.model, dtype=torch.float64)
    episodes, total = cli.rows("run/samples.jsonl"), 0
    for episode in episodes:
        rewards = [other["reward"] for other in episodes if other["group"] == episode["group"]]
        prompt, reply = episode["calls"][0]["prompt_ids"], episode["completion_ids"]
        logits = formulas.stock_output(stock, prompt + reply).logits[0, len(prompt) - 1 : -1] / temperature
        for row, token in zip(logits, reply, strict=True):
            likeliest = row.argsort(descending=True)[:top_k]
            probabilities = row[likeliest].softmax(0)
            kept = likeliest[probabilities.cumsum(0) - probabilities < top_p]
            total += (episode["reward"] - sum(rewards) / len(rewards)) * (row[token] - row[kept].logsumexp(0))
    (total / sum(len(episode["completion_ids"]) for episode in episodes)).backward()
    weights = dict(stock.named_parameters())
    ordered = [weights[name] for name in sorted(weights)]
    return torch.cat([x.detach().flatten() for x in ordered]), torch.cat([x.grad.flatten() for x in ordered])


@pytest.mark.parametrize(
    ("top_k", "top_p", "ranks"), [(4, 1.0, 1), (None, 0.6, 1), pytest.param(12, 0.8, 2, marks=pytest.mark.slow)]
)
def test_a_step_is_the_gradient_of_the_truncated_policy(cli, top_k, top_p, ranks):
    line = f"{GRPO} {SGD} --temperature 0.7 --top-p {top_p} --micro-batch-tokens 9" + f" --top-k {top_k}" * bool(top_k)
    assert command(cli, ranks, line, "run") == [0] * ranks if ranks > 1 else cli.run(line)
    before, update = truncated_policys_update(cli, top_k, top_p, 0.7)
    assert formulas.distance(saved(cli, "run") - before, update) < 1e-6
    (row,) = cli.rows("run/metrics.jsonl")
    assert 1 < row["support_size"] <= (top_k or 60) and 0 < row["support_mass"] < 0.9


def test_the_ratio_starts_at_one_and_the_kl_at_zero(cli):
    first, second = cli.run(f"{GRPO} --top-p 0.5 --kl-coef 0.1 --rollout-epochs 2 --steps 2 --track-mismatch --lr 1e-2")
    assert first["ratio_min"] == pytest.approx(1, abs=1e-5) == first["ratio_max"]
    assert abs(first["kl_mean"]) < 1e-8 and first["mismatch_k3"] < 1e-10 and second["kl_mean"] > 1e-4


def test_the_whole_softmax_is_an_option_and_stays_with_a_run_of_format_1(cli, monkeypatch):
    line = f"{GRPO} --top-k 5 --track-mismatch"
    (by_flag,) = cli.run(f"{line} --no-replay-support", "flag")
    monkeypatch.setattr(MethodConfig, "rules", FORMAT_1_RULES)
    (by_format,) = cli.run(line, "format")
    assert by_flag["mismatch_abs"] == by_format["mismatch_abs"] > 0.5 and "support_size" not in by_flag
    assert "correction_mean" not in cli.run(f"{GRPO} --sampler-int8", "int8")[0]


def test_a_top_k_of_one_is_refused(cli):
    assert "no gradient" in cli.error(f"{GRPO} --top-k 1")


def test_distillation_hears_of_tokens_outside_the_students_support(cli):
    teacher = tiny.save(cli.path / "teacher", seed=1)
    line = f"distill --data prompts.jsonl --teacher {teacher} --objective distill_sampled --max-new-tokens 4 --steps 1"
    (row,) = cli.run(f"{line} --top-p 0.001")
    assert row["grad_norm"] > 0.01 and "support_size" not in row


def test_top_p_alone_has_a_limit_on_its_support(cli, monkeypatch):
    monkeypatch.setattr("isograd.rollout.replay._LARGEST_SUPPORT", 7)
    (row,) = cli.run(f"{GRPO} --top-p 0.99 --track-mismatch")
    assert row["support_size"] <= 7 and row["mismatch_k3"] < 1e-10 and "the 7 likeliest tokens" in cli.stderr


def test_a_quantised_sampler_is_corrected_unless_the_user_says_otherwise(cli):
    default = cli.run(f"{GRPO} --sampler-int8", "default")
    stated = cli.run(f"{GRPO} --sampler-int8 --correction token --correction-clip null 2", "stated")
    assert default[0]["mismatch_k3"] == stated[0]["mismatch_k3"] > 1e-7
    assert torch.equal(saved(cli, "default"), saved(cli, "stated"))
    assert "correction_mean" not in cli.run(f"{GRPO} --sampler-int8 --correction none", "none")[0]
    (tuned,) = cli.run(f"{GRPO} --sampler-int8 --correction-clip null 0.5", "tuned")
    assert tuned["correction_mean"] == pytest.approx(0.5)
    assert "applies only with correction" in cli.error(f"{GRPO} --correction none --correction-clip null 2")


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "deepseek_v3"])
def test_a_mixture_replays_its_routes_below_float32(cli, family):
    cli.model = tiny.save(cli.path / "moe", family)
    assert 0 <= cli.run(f"{GRPO} --dtype bfloat16 --kl-coef 0.1 --lora-rank 2")[0]["routing_flip_frac"] < 0.2
    assert "routing_flip_frac" not in cli.run(GRPO, "float32")[0]
    assert "routing_flip_frac" not in cli.run(f"{GRPO} --dtype bfloat16 --no-replay-routes", "off")[0]
    assert cli.run(f"{GRPO} --replay-routes", "asked")[0]["routing_flip_frac"] == 0


def test_a_model_that_cannot_replay_says_so(cli, monkeypatch):
    assert "only to a mixture-of-experts model" in cli.error(f"{GRPO} --replay-routes")
    cli.model = tiny.save(cli.path / "moe", "mixtral")
    router = type(tiny.model("mixtral").model.layers[0].mlp.gate)

    def by_sorting(self, hidden):
        logits = hidden.flatten(0, -2) @ self.weight.T
        weights, chosen = logits.float().softmax(1).sort(descending=True)
        return logits, weights[:, :2], chosen[:, :2]

    monkeypatch.setattr(router, "forward", by_sorting)
    assert "routing_flip_frac" not in cli.run(f"{GRPO} --dtype bfloat16")[0]
    assert "do not choose by one top-k" in cli.stderr
    assert "--replay-routes cannot work" in cli.error(f"{GRPO} --replay-routes")


def test_a_checkpoint_in_the_middle_of_a_rollout_keeps_supports_and_routes(cli):
    cli.model = tiny.save(cli.path / "moe", "qwen3_moe")
    line = f"{GRPO} --top-k 5 --replay-routes --rollout-epochs 3 --lr 3e-2 --lr-decay constant --steps 3"
    whole = cli.run(line, "whole")
    cli.run(f"{line} --steps 1 --save-every 1")
    assert (cli.path / "run/checkpoints/step-1/round.pt").exists()
    resumed = cli.run(f"{line} --resume")
    assert resumed[-1]["routing_flip_frac"] == whole[-1]["routing_flip_frac"] > 0
    assert torch.equal(saved(cli, "run"), saved(cli, "whole"))


def test_a_run_that_began_without_replay_resumes_without_it(cli):
    write_files(cli)
    line = f"grpo {RL} --top-k 3 --max-new-tokens 4 --group-size 3 --lr 1e-2 --save-every 1"
    whole = cli.run(f"{line} --no-replay-support --steps 3", "whole")
    cli.run(f"{line} --no-replay-support --steps 1")
    file = cli.path / "run/config.yaml"
    as_in_format_2 = file.read_text().replace("format_version: 3", "format_version: 2")
    file.write_text(as_in_format_2.replace("replay_support: false\n", ""))
    state = cli.path / "run/checkpoints/step-1/state.json"
    state.write_text(state.read_text().replace('"replay_support": false,', ""))
    cli.run("grpo --resume --steps 2")
    assert [row["grad_norm"] for row in cli.run("grpo --resume --steps 3")] == [row["grad_norm"] for row in whole]

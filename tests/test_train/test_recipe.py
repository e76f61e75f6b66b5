"""--resume refuses real changes, and only those."""

import json
import os
import shutil
from pathlib import Path

import pytest
import tiny
from runs import REWARDS, digest, write_files

SFT = "sft --data d.jsonl --batch-size 4 --lr 1e-2"
GRPO = "grpo --data prompts.jsonl --reward rewards.py:trl_style --max-new-tokens 6 --group-size 3 --lr 1e-2"
OFF_POLICY = f"{GRPO} --rollout-epochs 2 --lr 0.1"


@pytest.fixture
def cli(cli):
    cli.model = shutil.copytree(cli.model, cli.path / "base")
    return write_files(cli)


def start(cli, line):
    cli.run(f"{line} --steps 2 --save-every 2")


def refusal(cli, line):
    return cli.error(f"{line} --steps 4 --resume --output run")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "stated"),
    [
        (f"{SFT} --lora-rank 2", "--lora-alpha 32 --lora-dropout 0 --adam-eps 1e-8 --adam-betas 0.9 0.999"),
        (f"{SFT} --optimizer sgd", "--momentum 0 --max-length 512 --dtype float32 --aggregation token_mean"),
        (f"{SFT} --aggregation seq_mean_token_const", "--aggregation-length 512"),
        (OFF_POLICY, "--objective ppo --clip-low 0.2 --clip-high 0.2 --reward-weights 1 --kl-coef 0 --baseline mean"),
        (f"{OFF_POLICY} --kl-coef 0.1", "--kl-estimator k3 --scale group_std --scale-eps 1e-6 --scale-ddof 1"),
        (
            f"{OFF_POLICY} --objective gspo --entropy-coef 0.1",
            "--gspo-grad pooled --entropy-aggregation seq_mean_token_mean",
        ),
        (f"{OFF_POLICY} --objective gmpo", "--clip-low 0.4 --clip-high 0.4"),
        (f"{OFF_POLICY} --objective sapo", "--tau-pos 1 --tau-neg 1.05"),
        (f"{OFF_POLICY} --objective vespo", "--k-pos 2 --lambda-pos 3 --k-neg 3 --lambda-neg 2"),
        (
            f"{OFF_POLICY} --top-k 20 --correction token --correction-keep 0.6 2 --reject-bounds 0.5 1.8",
            "--correction-numerator old --correction-keep-level token --reject-stat k1 --reject-pool token",
        ),
        (GRPO.replace("grpo", "ppo"), "--gamma 1 --value-lr 0.1 --lam-returns 0.95 --on-policy"),
        ("dpo --data pairs.jsonl --lr 1e-2", "--beta 0.1 --variant sigmoid --label-smoothing 0 --margin-shift 0"),
        (
            "distill --data prompts.jsonl --teacher teacher --max-new-tokens 4 --divergence jsd",
            "--objective distill_full --mix 0.5 --divergence-temperature 1",
        ),
    ],
)
def test_a_stated_default_is_no_change(cli, line, stated):
    tiny.save(cli.path / "teacher", seed=1)
    start(cli, line)
    cli.run(f"{line} {stated} --steps 4 --resume")
    cli.run(f"{line} --steps 4", "straight")
    assert digest(cli, "run") == digest(cli, "straight")


def test_another_order_is_no_change(cli):
    line = "grpo --data prompts.jsonl --max-new-tokens 4 --lora-rank 2"
    start(cli, f"{line} --lora-targets q_proj v_proj --reward exact_match rewards.py:trl_style --reward-weights 1 2")
    swapped = f"{line} --lora-targets v_proj q_proj --reward rewards.py:trl_style exact_match"
    assert "--reward-weights was" in refusal(cli, f"{swapped} --reward-weights 1 2")
    assert len(cli.run(f"{swapped} --reward-weights 2 1 --steps 4 --resume")) == 4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("--lora-alpha 16", "--lora-alpha was 32.0, and is now 16.0"),
        ("--clip-low 0.1", "--clip-low was 0.2, and is now 0.1"),
        ("--kl-coef 0.1", "--kl-coef was 0.0, and is now 0.1"),
        ("--max-length 100", "--max-length was 512, and is now 100"),
        ("--reward exact_match", "--reward was"),
        ("--dtype float64", "--dtype was float32, and is now float64"),
    ],
)
def test_a_change_from_a_default_is_refused(cli, change, message):
    start(cli, f"{OFF_POLICY} --lora-rank 2")
    assert message in refusal(cli, f"{OFF_POLICY} --lora-rank 2 {change}")


def test_moved_files_resume_without_a_word(cli):
    start(cli, f"{GRPO} --lora-rank 2 --kl-coef 0.1")
    os.mkdir("x")
    tiny.model().save_pretrained("x/resharded", max_shard_size="8KB")
    tiny.tokenizer().save_pretrained("x/resharded")
    cli.write("x/r.py", f"# A comment changes nothing.\n{REWARDS}")
    shutil.rmtree("base")
    os.remove("rewards.py")
    line = GRPO.replace("rewards.py", "x/../x/r.py")
    assert len(cli.run(f"{line} --lora-rank 2 --kl-coef 0.1 --model x/resharded --steps 4 --resume")) == 4
    assert "note:" not in cli.stderr


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: tiny.save("base", seed=1), "--model is not the one that the run began with: its weight"),
        (lambda: tiny.save("base", rms_norm_eps=0.1), "its rms_norm_eps was 1e-06, and is now 0.1"),
        (lambda: tiny.save("teacher", seed=2), "--teacher is not the one"),
        (lambda: tiny.tokenizer("{{ messages[0].content }}").save_pretrained("base"), "chat template has changed"),
    ],
)
def test_other_contents_under_the_same_path_are_refused(cli, change, message):
    tiny.save("teacher", seed=1)
    line = "distill --data prompts.jsonl --teacher teacher --max-new-tokens 4 --lora-rank 2"
    start(cli, line)
    change()
    assert message in refusal(cli, line)


def test_a_finished_run_is_not_merged_into_another_base(cli):
    cli.run(f"{SFT} --lora-rank 2")
    tiny.save("base", seed=1)
    assert "--model is not the one" in cli.error(f"{SFT} --lora-rank 2 --merge-lora --resume --output run")


def test_a_changed_loss_is_refused_unless_it_had_failed(cli):
    source = "import isograd\ndef f(tokens): return isograd.Term({} * tokens['logprobs'], tokens)\n"
    start(cli, f"{SFT} --loss {cli.write('m.py', source.format(-1))}:f")
    cli.write("m.py", source.format(-2))
    assert "m.py:f has changed" in refusal(cli, f"{SFT} --loss m.py:f")
    cli.write("m.py", source.format(-1) + "def a_reward(): pass")
    cli.run(f"{SFT} --loss m.py:f --steps 4 --resume")
    assert "note: the code of f has changed" in cli.stderr


def test_a_folder_named_like_a_reward_is_not_taken_for_it(cli):
    os.mkdir("exact_match")
    start(cli, "grpo --data prompts.jsonl --reward exact_match --max-new-tokens 4")
    assert len(cli.run("grpo --steps 4 --resume")) == 4


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: (path / "state.json").write_text("{"), "is damaged"),
        (lambda path: (path / ".metadata").unlink(), "is damaged"),
        (lambda path: (path / "__0_0.distcp").write_bytes(b"x"), "It is damaged"),
        (lambda path: (path / "state.json").write_text(json.dumps({"format_version": 9, "step": 2})), "format 9"),
    ],
)
def test_a_damaged_checkpoint_is_refused_and_the_run_left_alone(cli, damage, message):
    start(cli, SFT)
    damage(Path("run/checkpoints/step-2"))
    assert message in refusal(cli, SFT)
    assert len(cli.rows("run/metrics.jsonl")) == 2 and Path("run/model/model.safetensors").exists()

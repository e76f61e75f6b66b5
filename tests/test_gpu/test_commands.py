"""Every command down its CUDA branches, on the simulated device."""

import pytest
import tiny
import torch
from runs import RL, saved, write_files
from simulated_cuda import simulate

pytestmark = pytest.mark.slow

SFT = "sft --data d.jsonl --batch-size 5 --micro-batch-tokens 30"
DPO = "dpo --data pairs.jsonl --batch-size 3"
SHORT = f"{RL} --max-new-tokens 3 --batch-size 2"
GRPO = f"grpo {SHORT} --group-size 3 --kl-coef 0.1"
PPO = f"ppo {SHORT} --group-size 2"
DISTILL = "distill --data prompts.jsonl --max-new-tokens 3 --batch-size 2 --teacher gemma2"
LORA = "--lora-rank 2"
TWO_STEPS = "--steps 2 --optimizer sgd --lr 0.01"


@pytest.fixture
def cli(cli):
    for family in ("gemma2", "mixtral", "lfm2"):
        tiny.save(cli.path / family, family)
    return write_files(cli)


def on_gpu(cli, line, output, ranks=1):
    """The rows of metrics.jsonl, and the first rank's launches."""

    def work(gpu):
        cli.run(line, output)
        assert "does not work here" not in cli.stderr
        return gpu.launches

    launches = simulate(work, ranks)[0]
    return cli.rows(f"{output}/metrics.jsonl"), launches


@pytest.mark.parametrize(
    ("line", "ranks"),
    [
        (f"{SFT} --eval-data d.jsonl", 1),
        (f"{SFT} {LORA} --model gemma2 --activation-checkpointing --merge-lora", 1),
        (f"{SFT} --model mixtral --moe-aux-coef 0.1", 1),
        (f"{SFT} --model lfm2", 1),
        (f"{SFT} --bitwise", 1),
        (DPO, 1),
        (f"{DPO} {LORA}", 1),
        (SFT, 2),
        (f"{SFT} --no-shard", 2),
        (f"{SFT} {LORA} --context-parallel 2", 2),
        (DPO, 2),
    ],
)
def test_bfloat16_on_the_device_takes_the_step_of_float32_on_the_cpu(cli, line, ranks):
    expected = cli.run(f"{line} {TWO_STEPS} --context-parallel 1", "cpu")
    rows, launches = on_gpu(cli, f"{line} {TWO_STEPS}", "gpu", ranks)
    assert launches["attention_backward"] and launches["triton backward"]
    for name in ("loss", "grad_norm"):
        assert rows[0][name] == pytest.approx(expected[0][name], rel=0.03)
    torch.testing.assert_close(saved(cli, "gpu"), saved(cli, "cpu"), atol=3e-3, rtol=0)


@pytest.mark.parametrize(
    ("line", "ranks"),
    [(f"{line} {lora}", 1) for line in (GRPO, PPO, DISTILL) for lora in ("", LORA)]
    + [(f"{GRPO} {LORA}", 2), (PPO, 2), (DISTILL, 2)],
)
def test_methods_that_sample_train_on_the_device(cli, line, ranks):
    rows, launches = on_gpu(cli, f"{line} {TWO_STEPS}", "gpu", ranks)
    assert launches["attention_backward"]
    assert len(rows) == 2 and any(row["grad_norm"] > 0 for row in rows)
    assert not any("skipped" in row for row in rows)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_resumed_run_ends_with_the_same_weights(cli, ranks):
    line = f"{SFT} --save-every 1"
    on_gpu(cli, f"{line} --steps 2", "straight", ranks)
    on_gpu(cli, f"{line} --steps 1", "resumed", ranks)
    on_gpu(cli, f"{line} --steps 2 --resume", "resumed", ranks)
    assert torch.equal(saved(cli, "resumed"), saved(cli, "straight"))

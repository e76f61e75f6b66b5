"""Runs with images down their CUDA branches, on the simulated device."""

import pytest
import seeing
from runs import REWARDS
from simulated_cuda import simulate

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("family", "more", "ranks"), [("gemma3", "--train-tower all", 2), ("llava", "--lora-rank 2", 1)]
)
def test_bfloat16_on_the_device_is_near_float32_on_the_cpu(cli, family, more, ranks):
    cli.model = seeing.Seer(family, cli.path / "model").folder
    seeing.draw(cli.path)
    records = [{"prompt": turns, "completion": text, "images": images} for turns, images, text in seeing.PROMPTS]
    shared = f"--data {cli.write('d.jsonl', records)} --steps 1 --batch-size 6 {more}"
    rl = f"grpo {shared} --reward {cli.write('r.py', REWARDS)}:token_sum --max-new-tokens 3 --group-size 2"
    (expected,) = cli.run(f"sft {shared}", "cpu")

    def work(gpu):
        cli.run(f"sft {shared}", "gpu")
        cli.run(f"{rl} --track-mismatch --train-on-truncated --kl-coef 0.1", "rl")
        return gpu.launches

    assert simulate(work, ranks)[0]["attention_backward"]
    (seen,), (sampled,) = cli.rows("gpu/metrics.jsonl"), cli.rows("rl/metrics.jsonl")
    assert [seen["loss"], seen["grad_norm"]] == pytest.approx([expected["loss"], expected["grad_norm"]], rel=0.05)
    assert sampled["mismatch_k3"] < 1e-3 and sampled["grad_norm"] > 0

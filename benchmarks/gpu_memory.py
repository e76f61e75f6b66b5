"""Peak GPU memory of `isograd sft` and `grpo` at real model sizes, from load to export, on the tests' simulated device.

    python benchmarks/gpu_memory.py [CASE ...] [--json] [-- FLAGS FOR EVERY RUN]

The figures are counts of tensors' bytes, so they are the same on any machine. Nothing is downloaded: the models are
files with holes, their tensors have no values, and of several ranks only the first exists. If it
shares a mixture's experts with others, they send it twice its even share of the tokens.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from itertools import groupby
from pathlib import Path
from statistics import fmean, median
from typing import Any, NamedTuple
from unittest.mock import patch

import bitsandbytes  # noqa: F401  (before the simulated device is there, whose CUDA library it would look for)
import torch
from transformers import AutoModelForCausalLM, GptOssConfig, Qwen3Config, Qwen3MoeConfig
from transformers.core_model_loading import revert_weight_conversion

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "helpers"))

import tiny
from simulated_cuda import join_absent_ranks, simulate

from isograd.cli import main as isograd
from isograd.engine.memory.layouts import best_plan
from isograd.engine.memory.plan import Plan
from isograd.models.moe.routing import router_shape
from isograd.sampling.draw import Drawn, draw
from isograd.sampling.scheduler import Scheduler

GIB = 2**30
TOKENS = 8192
PROMPTS, GROUP, PROMPT_TOKENS, REPLY_TOKENS = 16, 8, 256, 4096
# Only the first group has advantages and is trained on. The others would repeat its micro-batches for ten minutes.
REWARD = f"def f(prompts, **_):\n    return [index * (index < {GROUP}) for index in range(len(prompts))]\n"
NO_TENSORS = (2).to_bytes(8, "little") + b"{}"  # as a safetensors file
QWEN3 = {"vocab_size": 151936, "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 40960}
MODELS = {
    "8b": Qwen3Config(**QWEN3, hidden_size=4096, intermediate_size=12288, num_hidden_layers=36, num_attention_heads=32),
    "32b": Qwen3Config(
        **QWEN3, hidden_size=5120, intermediate_size=25600, num_hidden_layers=64, num_attention_heads=64
    ),
    "235b": Qwen3MoeConfig(
        **QWEN3 | {"num_key_value_heads": 4},
        hidden_size=4096,
        intermediate_size=12288,
        moe_intermediate_size=1536,
        num_experts=128,
        num_experts_per_tok=8,
        norm_topk_prob=True,
        num_hidden_layers=94,
        num_attention_heads=64,
    ),
    "120b": GptOssConfig(),
}


class Case(NamedTuple):
    model: str
    gpus: int
    flags: str = ""
    method: str = "sft"


class Result(NamedTuple):
    """Of the first rank. Peaks are in bytes."""

    gpu_peak: int
    host_peak: int
    times_out_of_memory: int
    plan: Plan
    launches: list[int]  # of each decoding step


CASES = {
    "8b-lora": Case("8b", 1, "--lora-rank 16"),
    "32b-lora": Case("32b", 1, "--lora-rank 16"),
    "32b-qlora": Case("32b", 1, "--lora-rank 16 --quantize nf4"),
    "8b-full-8": Case("8b", 8),
    "32b-full-16": Case("32b", 16),
    "8b-grpo-lora": Case("8b", 1, "--lora-rank 16", "grpo"),
    "235b-full-128": Case("235b", 128),
    "235b-lora-32": Case("235b", 32, "--lora-rank 16"),
    "120b-full-64": Case("120b", 64),
}


def write_model(folder: Path, config: Any) -> None:
    """In bfloat16, under the published names. Each layer has a file whose contents are a hole, and take no disk."""
    config.dtype = "bfloat16"
    config.save_pretrained(folder)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    weight_map = {}
    for layer, weights in groupby(model.state_dict().items(), lambda named: ".".join(named[0].split(".")[:3])):
        entries, size = {}, 0
        for name, weight in revert_weight_conversion(model, dict(weights)).items():
            entries[name] = {
                "dtype": "BF16",
                "shape": weight.shape,
                "data_offsets": [size, size := size + weight.nbytes],
            }
            weight_map[name] = f"{layer}.safetensors"
        header = json.dumps(entries).encode()
        header += b" " * (-len(header) % 64 + 56)
        with (folder / f"{layer}.safetensors").open("wb") as file:
            file.write(len(header).to_bytes(8, "little") + header)
            file.truncate(file.tell() + size)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def write_data(path: Path, sequences: int, tokens: int) -> None:
    """Every token is scored, and no two sequences share a prefix."""
    rows = [list(range(first, first + tokens)) for first in range(sequences)]
    path.write_text("".join(json.dumps({"input_ids": ids, "labels": ids}) + "\n" for ids in rows))


def write_prompts(folder: Path) -> str:
    """The flags of one step of GRPO, in which no reply stops before its limit."""
    tiny.tokenizer().save_pretrained(folder / "model")
    prompts = [{"prompt": chr(ord("a") + index) * PROMPT_TOKENS} for index in range(PROMPTS)]
    (folder / "data.jsonl").write_text("".join(json.dumps(prompt) + "\n" for prompt in prompts))
    (folder / "reward.py").write_text(REWARD)
    sizes = f"--batch-size {PROMPTS} --group-size {GROUP} --max-new-tokens {REPLY_TOKENS}"
    return f"--steps 1 {sizes} --reward {folder}/reward.py:f"


@contextmanager
def counted_decoding(gpu: Any, launches: list[int]) -> Iterator[None]:
    """Also draws random tokens, since the logits have no values."""
    step, random = Scheduler._step, torch.Generator().manual_seed(0)

    def counted(*args: Any) -> None:
        before = gpu.launches.total()
        step(*args)
        launches.append(gpu.launches.total() - before)

    def random_tokens(logits: torch.Tensor, *args: Any) -> Drawn:
        draw(logits, *args)
        return Drawn(torch.randint(10, 90, (len(logits),), generator=random), -torch.ones(len(logits)))

    with patch.object(Scheduler, "_step", counted), patch("isograd.sampling.scheduler.draw", random_tokens):
        yield


def measure(case: Case, more_flags: list[str]) -> Result:
    """A second step finds the optimiser's state in place, and a second micro-batch on each GPU finds the gradients."""

    plans: list[Plan] = []
    launches: list[int] = []

    def keep_plan(*args, **options) -> Plan:
        plans.append(best_plan(*args, **options))
        return plans[-1]

    def planned_tokens(command: str) -> int:
        with patch("isograd.train.setup.memory_plan.best_plan", keep_plan), redirect_stdout(sys.stderr):
            isograd([*command.split(), *more_flags])
        return plans[-1].micro_batch_tokens

    def run(gpu):
        if case.gpus > 1:
            join_absent_ranks(case.gpus)
        command = f"{case.method} --model {folder}/model --data {folder}/data.jsonl --output {folder}/run"
        command += f" {case.flags} {sizes}"
        with (
            patch("isograd.train.setup.memory_plan.best_plan", keep_plan),
            # These two would read every byte of the weights, in host memory.
            patch("isograd.loading.fingerprint._as_bytes", lambda weight: b""),
            patch("safetensors.torch.serialize_file", lambda _, path, **__: Path(path).write_bytes(NO_TENSORS)),
            counted_decoding(gpu, launches),
            redirect_stdout(sys.stderr),
        ):
            if isograd([*command.split(), *more_flags]) != 0:
                raise RuntimeError("the run failed")
        return Result(gpu.memory.peak, gpu.host_memory.peak, gpu.memory.refusals, plans[-1], launches)

    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder, "model"), MODELS[case.model])
        if case.method == "grpo":
            sizes = write_prompts(Path(folder))
        else:
            tokens, sequences = TOKENS, 2 * case.gpus
            if router_shape(MODELS[case.model]):  # its plan may choose larger micro-batches, which four sequences fill
                tokens = planned_tokens(f"sft --model {folder}/model {case.flags} --dry-run --ranks {case.gpus}") // 4
                sequences *= 4
            write_data(Path(folder, "data.jsonl"), sequences, tokens)
            sizes = f"--steps 2 --batch-size {sequences}"
        return simulate(run, capacity=79 * GIB, hollow=True, timeout=3600)[0]


def main() -> None:
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(CASES), metavar="CASE", help=f"of {', '.join(CASES)}")
    parser.add_argument("--json", action="store_true", help="end with one line of JSON")
    options = parser.parse_args(sys.argv[1:split])
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"unknown case {min(unknown)}")

    torch.set_num_threads(1)  # each case runs in a forked process
    peaks = {}
    for name in options.cases:
        result = measure(CASES[name], sys.argv[split + 1 :])
        peaks[name] = round(result.gpu_peak / GIB, 1)
        print(
            f"{name}: {peaks[name]} GiB on the GPU, {result.host_peak / GIB:.1f} GiB on the host, out of memory "
            f"{result.times_out_of_memory} times. The plan: {result.plan.layout}, and {result.plan.summary()}",
            flush=True,
        )
        if result.launches:
            usual, mean = median(result.launches), fmean(result.launches)
            print(f"{name}: a decoding step takes {usual:.0f} launches, or {mean:.0f} with the captures and prefills")
    if options.json:
        print(json.dumps({"peak_gib": peaks}))


if __name__ == "__main__":
    main()

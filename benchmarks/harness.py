"""What the benchmarks share: contenders that take turns, fresh processes for memory, and the report."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from isograd.cpu.matmul import linear

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def parser(description: str | None, repeats: int) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description)
    result.add_argument("--device", default="cpu")
    result.add_argument("--repeats", type=int, default=repeats)
    result.add_argument("--json", action="store_true", help="end with one line of JSON")
    result.add_argument("--child", help=argparse.SUPPRESS)
    return result


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def take_turns(contenders: dict[str, Callable[[], Any]], repeats: int) -> dict[str, list[float]]:
    """Machines drift, so only times taken in turn compare."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(repeats):
        for name, run in contenders.items():
            started = now()
            run()
            seconds[name].append(now() - started)
    return seconds


def in_fresh_process(child: Any, **environment: str) -> Any:
    """Run this script again with `--child`, and return its last line of JSON."""
    command = [sys.executable, *sys.argv, "--child", json.dumps(child)]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    if result.returncode:
        sys.exit(f"{child} failed:\n{result.stderr[-3000:]}")
    return json.loads(result.stdout.splitlines()[-1])


def steps_of(run: Path) -> list[dict[str, Any]]:
    """Each step's metrics and speed."""
    logs = [map(json.loads, (run / name).read_text().splitlines()) for name in ("metrics.jsonl", "speed.jsonl")]
    return [metrics | speed for metrics, speed in zip(*logs, strict=True)]


def _status_mib(key: str) -> float:
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(key))
    return int(line.split()[1]) / 1024


def peak_mib(device: str) -> float:
    return _status_mib("VmHWM") if device == "cpu" else torch.cuda.max_memory_allocated() / 2**20


def extra_mib(run: Callable[[], Any], device: str) -> float:
    """The peak during `run`, above what was held before it."""
    if device == "cpu":
        Path("/proc/self/clear_refs").write_text("5")
    else:
        torch.cuda.reset_peak_memory_stats()
    before = peak_mib(device)
    run()
    return peak_mib(device) - before


def floor(passes: int, rows: float, scored: float, device: str) -> float:
    """Seconds for the model's matrix products alone, at the best rate that this machine gives a large one.

    passes: operations for each weight and row: 2 forward, 4 backward.
    """
    from transformers import AutoConfig, AutoModelForCausalLM

    size = 2048 if device == "cpu" else 8192
    a = torch.randn(size, size, device=device, dtype=sampling_dtype(device))
    kernels = {"torch's": lambda: a @ a} | ({"the fastest": lambda: linear(a, a)} if device == "cpu" else {})
    rate = 2 * size**3 / min(map(min, take_turns(kernels, 8).values()))
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(MODEL))
    body_weights = sum(weight.numel() for weight in model.model.layers.parameters())
    head_weights = model.lm_head.weight.numel()
    return passes * (body_weights * rows + head_weights * scored) / rate


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):.3g} s ({min(values):.3g} to {max(values):.3g}, n={len(values)})"


def medians(seconds: dict[str, list[float]]) -> dict[str, float]:
    return {name: statistics.median(values) for name, values in seconds.items()}


def versions(*peers: str) -> str:
    names = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", *peers))
    cpu = Path("/proc/cpuinfo").read_text().partition("model name")[2].partition("\n")[0].strip("\t :")
    return f"{names}; {torch.get_num_threads()} threads of {cpu} with {torch.backends.cpu.get_cpu_capability()}"


def sampling_dtype(device: str) -> torch.dtype:
    return torch.float32 if device == "cpu" else torch.bfloat16


def check_same(what: str, ours: Any, theirs: Any, device: str) -> None:
    ours, theirs = (torch.as_tensor(x).detach().double().cpu() for x in (ours, theirs))
    error = float((ours - theirs).norm() / theirs.norm())
    if not error < (2e-3 if device == "cpu" else 5e-2):
        sys.exit(f"the contenders disagree on {what}: relative error {error:.1e}")

"""Run every command as the command line does, on models and data that are made here."""

import importlib.util
import io
import json
import math
import os
import shlex
import subprocess
import sys
from collections.abc import Iterator
from contextlib import chdir, redirect_stderr, redirect_stdout
from functools import partial
from unittest.mock import patch

import numpy as np

from checks.gpu.report import Result
from checks.gpu.setting import DTYPES, Check, Setting, reference, scalar_error
from isograd import cli
from isograd.config.commands import COMMANDS

_SAMPLED = "--data prompts.jsonl --max-new-tokens 3 --batch-size 2"
_REWARDED = f"{_SAMPLED} --reward reward.py:spread --group-size 3"
TRAINING = {
    "sft": "--data sft.jsonl --eval-data sft.jsonl --lora-rank 2 --activation-checkpointing --merge-lora",
    "dpo": "--data pairs.jsonl --batch-size 2",
    "kto": "--data labelled.jsonl",
    "reward": "--data pairs.jsonl",
    "grpo": f"{_REWARDED} --kl-coef 0.1 --top-p 0.9",
    "ppo": _REWARDED,
    "distill": f"{_SAMPLED} --teacher gemma2",
}
_REWARD = "def spread(completions, **_):\n    return [sum(map(ord, str(text))) % 11 for text in completions]\n"


def checks(setting: Setting) -> Iterator[Check]:
    """Yield a check for each command. One that has none here fails, except `serve`, which has a group of its own."""
    write_inputs(setting)
    for name in DTYPES:
        yield f"sft in {name}", partial(first_step_is_right, setting, name)
    yield "sft --bitwise", partial(resumes_to_the_same_bits, setting)
    yield "sft --quantize", partial(trains_in_few_bits, setting)
    others = {"eval": evaluate, "export": export, "chat": chat, "inspect": inspect, "audit": audit, "demo": demo}
    others["view"] = view
    for command in COMMANDS:
        if command in TRAINING:
            yield command, partial(trains, setting, command, TRAINING[command])
        elif command != "serve":
            yield command, partial(others.get(command, _missing), setting)


def write_inputs(setting: Setting) -> None:
    """Write the models and files that the commands name."""
    for family in ("qwen3", "gemma2"):
        setting.saved_model(family)
    scored = []
    for example in setting.batch():
        labels = np.full_like(example.input_ids, -100)
        labels[example.positions + 1] = example.targets
        scored.append({"input_ids": example.input_ids.tolist(), "labels": labels.tolist()})
    files = {
        "sft.jsonl": scored,
        "pairs.jsonl": [{"prompt": "Say: " * n, "chosen": "yes" * n, "rejected": "no"} for n in (1, 3)],
        "labelled.jsonl": [{"prompt": "Say: " * n, "completion": "yes" * n, "label": n > 1} for n in (1, 3)],
        "prompts.jsonl": [{"prompt": "Go" * n} for n in (1, 4)],
    }
    for name, records in files.items():
        (setting.folder / name).write_text("".join(json.dumps(record) + "\n" for record in records))
    (setting.folder / "reward.py").write_text(_REWARD)


def first_step_is_right(setting: Setting, dtype: str) -> Iterator[Result]:
    """Check the loss and the gradient's norm of the first SFT step against stock transformers."""
    loss, gradient = reference(setting.model("qwen3").to(setting.device), setting.batch())
    (row,) = _train(setting, f"sft --data sft.jsonl --dtype {dtype} --steps 1", output=dtype)
    yield scalar_error("the loss", row["loss"], loss, dtype)
    yield scalar_error("the gradient's norm", row["grad_norm"], float(gradient.norm()), dtype)


def resumes_to_the_same_bits(setting: Setting) -> Iterator[Result]:
    """Check that two steps give the same bits as one step and a resumed one under another token budget."""
    line = "sft --data sft.jsonl --bitwise --save-every 1"
    whole = _train(setting, f"{line} --steps 2", output="whole")
    _train(setting, f"{line} --steps 1", output="resumed")
    resumed = _train(setting, f"{line} --steps 2 --resume --micro-batch-tokens 8", output="resumed")
    difference = sum(abs(whole[1][name] - resumed[1][name]) for name in ("loss", "grad_norm"))
    yield Result.at_most("difference after resuming under another cut", difference, 0)


def trains(setting: Setting, command: str, options: str) -> Iterator[Result]:
    """Check that two steps in the default dtype have a finite loss and a finite gradient that is not zero."""
    rows = _train(setting, f"{command} {options} --steps 2", output=command)
    good = sum(math.isfinite(row["loss"]) and 0 < row["grad_norm"] < math.inf for row in rows)
    yield Result.at_most("steps of 2 with no finite gradient", 2 - good, 0)


def trains_in_few_bits(setting: Setting) -> Iterator[Result]:
    """Check that bitsandbytes' kernels train, and start near the unquantised model's loss."""
    if importlib.util.find_spec("bitsandbytes") is None:
        yield Result("quantised layers", "skipped", detail="bitsandbytes is not installed")
        return
    loss, _ = reference(setting.model("qwen3").to(setting.device), setting.batch())
    for kind in ("nf4", "int8"):
        line = f"sft --data sft.jsonl --lora-rank 2 --quantize {kind} --optimizer adamw8bit --lr 0.01 --steps 2"
        first, second = (row["loss"] for row in _train(setting, line, output=kind))
        yield Result.at_most(f"{kind}: the first loss's relative change", abs(first / loss - 1), 0.1)
        yield Result.at_most(f"{kind}: the second loss over the first", second / first, 1)


def evaluate(setting: Setting) -> Iterator[Result]:
    """Check the loss that `isograd eval` prints against stock transformers."""
    loss, _ = reference(setting.model("qwen3").to(setting.device), setting.batch())
    printed = _run(
        setting, f"eval --model qwen3 --data sft.jsonl --dtype float32 --device {setting.device.type} --json"
    )
    yield scalar_error("the loss", json.loads(printed.splitlines()[-1])["loss"], loss, "float32")


def export(setting: Setting) -> Iterator[Result]:
    """Export the run that the check of `sft` has left. This does not use the GPU."""
    _run(setting, "export --model sft --output exported")
    yield Result("exits with 0", "pass")


def chat(setting: Setting) -> Iterator[Result]:
    """Chat for two turns."""
    with patch("sys.stdin", io.StringIO("Go\nOn\n")):
        _run(setting, f"chat --model qwen3 --max-new-tokens 3 --device {setting.device.type}")
    yield Result("exits with 0", "pass")


def demo(setting: Setting) -> Iterator[Result]:
    """Run the demo, with a random model in place of the one that it would download."""
    with patch("isograd.demo.main.MODEL", "qwen3"):
        _run(setting, f"demo --steps 1 --device {setting.device.type} --output demo")
    yield Result("exits with 0", "pass")


def inspect(setting: Setting) -> Iterator[Result]:
    """Inspect a data file. This does not use the GPU."""
    _run(setting, "inspect --model qwen3 --data pairs.jsonl")
    yield Result("exits with 0", "pass")


def view(setting: Setting) -> Iterator[Result]:
    """Log each token's figures on the device, and write a report of that run."""
    _train(setting, "dpo --data pairs.jsonl --steps 1 --log-tokens", "viewed")
    _run(setting, "view viewed --html report.html")
    yield Result("exits with 0", "pass")


def audit(setting: Setting) -> Iterator[Result]:
    """Run the audit in a new process, because it forks, which a process that has used CUDA must not do."""
    arguments = [sys.executable, "-m", "isograd", "audit", "isograd"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    ended = subprocess.run(arguments, cwd=setting.folder, env=environment, capture_output=True, text=True, timeout=200)
    yield Result("exits with 0", "FAIL" if ended.returncode else "pass", detail=ended.stdout + ended.stderr)


def _missing(_: Setting) -> Iterator[Result]:
    yield Result("has a check", "FAIL", detail="Add one to checks/gpu/commands.py")


def _train(setting: Setting, line: str, output: str) -> list[dict[str, float]]:
    """Run a training command, and return the rows of its metrics.jsonl."""
    _run(setting, f"{line} --model qwen3 --device {setting.device.type} --output {output}")
    return [json.loads(row) for row in (setting.folder / output / "metrics.jsonl").read_text().splitlines()]


def _run(setting: Setting, line: str) -> str:
    printed = io.StringIO()
    with chdir(setting.folder), redirect_stdout(printed), redirect_stderr(printed):
        code = cli.main(shlex.split(line))
    if code:
        raise RuntimeError(f"`isograd {line}` exited with {code}:\n{printed.getvalue()}")
    return printed.getvalue()

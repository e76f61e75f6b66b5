"""Run one group of checks in this process, and write each result to a file as it comes."""

import importlib
import json
import os
import platform
import shutil
import sys
import traceback
from collections.abc import Collection, Iterator
from dataclasses import asdict, replace
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch

import isograd
from checks.gpu import NO_GPU_EXIT
from checks.gpu.report import Result
from checks.gpu.setting import Setting, Skip


def run_group(group: str, setting: Setting, without: Collection[str] = ()) -> Iterator[Result]:
    """Yield the results of every check in the module named `group`. An exception fails only its own check."""
    try:
        checks = list(importlib.import_module(f"checks.gpu.{group}").checks(setting))
    except Exception as error:
        checks = []
        yield _outcome_of(error, group)
    for name, check in checks:
        if name in without:
            continue
        try:
            for result in check():
                yield replace(result, name=f"{group}: {name}: {result.name}")
        except Exception as error:
            yield _outcome_of(error, f"{group}: {name}")


def _outcome_of(error: Exception, name: str) -> Result:
    if isinstance(error, Skip):
        return Result(name, "skipped", detail=str(error))
    if isinstance(error, ModuleNotFoundError):
        return Result(name, "FAIL", detail=f"{error}. Install the dependencies that pyproject.toml lists")
    return Result(name, "FAIL", detail="".join(traceback.format_exception(error))[-4000:])


def describe_machine(setting: Setting) -> dict[str, str]:
    """Return the device and the package versions, which a reader needs in order to repeat the check."""
    machine = {"device": "CPU", "sizes": "tiny" if setting.tiny else "full", "isograd": isograd.__version__}
    if setting.on_gpu:
        gpu = torch.cuda.get_device_properties(setting.device)
        machine["device"] = f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB"
        machine |= {"GPUs": str(torch.cuda.device_count()), "CUDA": str(torch.version.cuda)}
    machine |= {"Python": platform.python_version(), "torch": str(torch.__version__)}
    for package in ("triton", "transformers", "peft", "liger-kernel", "tinker"):
        try:
            machine[package] = version(package)
        except PackageNotFoundError:
            machine[package] = "not installed"
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    return machine | {"C compiler": Path(compiler).name if compiler else "none"}


def main(group: str, folder: str, device: str, size: str) -> None:
    """Run one group. The first rank writes every result, and the others write only their failures."""
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit(NO_GPU_EXIT)
    rank = int(os.environ.get("RANK", 0))
    torch_device = torch.device("cuda", 0) if device == "cuda" else torch.device("cpu")
    setting = Setting(torch_device, tiny=size == "tiny", folder=Path(folder))
    if rank == 0:
        (setting.folder / "machine.json").write_text(json.dumps(describe_machine(setting)))
    for result in run_group(group, setting):
        if rank == 0 or result.verdict == "FAIL":
            with (setting.folder / "results.jsonl").open("a") as file:
                file.write(json.dumps(asdict(result)) + "\n")
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])

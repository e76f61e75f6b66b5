"""Check isograd on this machine's GPU, and write one report. `make gpu-check` runs this: see docs/install.md.

Each group of checks has a process of its own, since a CUDA error spoils its process and a kernel may hang.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from checks.gpu import NO_GPU_EXIT, ROOT
from checks.gpu.report import Result, markdown

# Each stage is (the groups that run side by side, their time limit in seconds). Timings need the GPU to themselves.
STAGES = [(("kernels", "promise", "commands", "server", "ranks", "memory"), 330), (("speed",), 180)]
GROUPS = [group for groups, _ in STAGES for group in groups]
_ENVIRONMENT = {"HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
_WITHOUT_GPU = 'Choose another PYTHON, or try the check itself: make gpu-check OPTIONS="--device cpu --tiny"'


def main(arguments: list[str] | None = None) -> int:
    """Return 0 if no check failed, and 1 otherwise. If there is no GPU, exit with 2 and write no report."""
    parser = argparse.ArgumentParser(prog="python -m checks.gpu", description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="choose GPUs by CUDA_VISIBLE_DEVICES")
    parser.add_argument("--tiny", action="store_true", help="use the smallest sizes, to try the check itself")
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=GROUPS, help="run only these groups")
    parser.add_argument("--slack", type=float, default=1, help="multiply the time limits by this")
    parser.add_argument("--report", type=Path, default=Path("gpu-check.md"), help="default: gpu-check.md")
    options = parser.parse_args(arguments)
    try:
        is_new = not options.report.exists()
        options.report.touch()
        if is_new:
            options.report.unlink()
    except OSError as error:
        parser.error(f"cannot write {options.report}: {error.strerror}. Choose another --report")

    started = time.monotonic()
    machine: dict[str, str] = {}
    results: list[Result] = []
    with tempfile.TemporaryDirectory() as scratch:
        for groups, seconds in STAGES:
            folders = {group: Path(scratch, group) for group in groups if group in options.only}
            for group, problem in _run_side_by_side(folders, options, seconds * options.slack).items():
                with suppress(FileNotFoundError):
                    machine = json.loads((folders[group] / "machine.json").read_text())
                results += _results_of(group, folders[group], problem)

    report = markdown(machine, results, time.monotonic() - started)
    options.report.write_text(report)
    print(f"\n{report}\nThis report is in {options.report}")
    return int(any(result.verdict == "FAIL" for result in results))


def worker_command(group: str, folder: Path, options: argparse.Namespace) -> list[str]:
    """Return the command line of the process that runs one group."""
    size = "tiny" if options.tiny else "full"
    return [sys.executable, "-m", "checks.gpu.worker", group, str(folder), options.device, size]


def _run_side_by_side(folders: dict[str, Path], options: argparse.Namespace, seconds: float) -> dict[str, str | None]:
    """Run the groups at the same time. Return, for each, what kept it from finishing, or None if it finished."""
    deadline = time.monotonic() + seconds
    with ExitStack() as stack:
        processes: dict[str, list[subprocess.Popen]] = {group: [] for group in folders}
        for group, folder in folders.items():
            print(f"Checking {group} ...", flush=True)
            folder.mkdir()
            log = stack.enter_context((folder / "log").open("a"))
            for rank_variables in _rank_variables(group):
                command = worker_command(group, folder, options)
                environment = os.environ | _ENVIRONMENT | rank_variables
                process = subprocess.Popen(command, stdout=log, stderr=log, cwd=ROOT, env=environment)
                stack.enter_context(process)
                stack.callback(process.kill)
                processes[group].append(process)
        return {group: _wait(ranks, deadline) for group, ranks in processes.items()}


def _rank_variables(group: str) -> list[dict[str, str]]:
    """Return the environment variables that torchrun would set, for each of the group's processes."""
    if group != "ranks":
        return [{}]
    return [{"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"} for rank in ("0", "1")]


def _wait(processes: list[subprocess.Popen], deadline: float) -> str | None:
    for process in processes:
        try:
            code = process.wait(max(0, deadline - time.monotonic()))
            if code == NO_GPU_EXIT:
                print(f"The torch of {sys.executable} sees no GPU. {_WITHOUT_GPU}", file=sys.stderr)
                sys.exit(2)
            if code:
                return f"its process ended with code {code}"
        except subprocess.TimeoutExpired:
            return "it ran out of time. On a slow machine, raise --slack"
    return None


def _results_of(group: str, folder: Path, problem: str | None) -> list[Result]:
    """Return the results that a group has written, and one more failure if it did not finish."""
    file = folder / "results.jsonl"
    results = [Result(**json.loads(line)) for line in file.read_text().splitlines()] if file.exists() else []
    if problem:
        log = (folder / "log").read_text(errors="replace")[-3000:]
        results.append(Result(f"{group}: did not finish", "FAIL", detail=f"{problem}\n{log}"))
    return results


if __name__ == "__main__":
    sys.exit(main())

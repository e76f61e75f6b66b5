"""`make gpu-check` at its tiny size: on the simulated CUDA device, and as a command on the CPU."""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import bitsandbytes  # noqa: F401  (before the simulated device is there, whose CUDA library it would look for)
import pytest
import torch
from simulated_cuda import simulate

ROOT = Path(__file__).parent.parent
sys.path.append(str(ROOT))

from checks.gpu import __main__ as command, worker  # noqa: E402
from checks.gpu.report import Result  # noqa: E402
from checks.gpu.setting import Setting, Skip  # noqa: E402

# To save time. The audit has no use for the device, and two other checks of memory run the same code as these.
LEFT_OUT = ["audit", "full", "LoRA with checkpointing"]


def check_group(group, folder):
    def work(_):
        setting = Setting(torch.device("cuda", 0), tiny=True, folder=Path(folder))
        assert "simulated" in worker.describe_machine(setting)["device"]
        return list(worker.run_group(group, setting, without=LEFT_OUT))

    for results in simulate(work, ranks=2 if group == "ranks" else 1, hollow=group == "memory"):
        problems = [result for result in results if result.verdict in ("FAIL", "skipped")]
        assert not problems, "\n".join(f"{r.name} {r.figure} {r.limit}\n{r.detail}" for r in problems)
        assert any(result.verdict == "pass" for result in results)


@pytest.mark.slow
@pytest.mark.parametrize("group", [group for group in command.GROUPS if group != "server"])
def test_every_check_passes_on_the_simulated_device(group, tmp_path):
    check_group(group, tmp_path)


@pytest.mark.slow
def test_the_servers_check_passes_on_the_simulated_device(tmp_path):
    """In a fresh process: a fork of one that has used the Tinker SDK would lack the SDK's threads."""
    code = (
        "import sys; sys.path += ['tests', 'tests/helpers']; import torch; torch.set_num_threads(1); "
        "import test_gpu_check; test_gpu_check.check_group('server', sys.argv[1])"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path], cwd=ROOT, check=True, timeout=400)


@pytest.mark.slow
def test_the_make_target_on_the_cpu(tmp_path):
    options = f"OPTIONS=--device cpu --tiny --only kernels --report {tmp_path / 'report.md'}"
    ended = subprocess.run(["make", "gpu-check", f"PYTHON={sys.executable}", options], cwd=ROOT, capture_output=True)
    report = (tmp_path / "report.md").read_text()
    assert ended.returncode == 0, report
    assert f"- torch: {torch.__version__}\n" in report and "- device: CPU\n" in report
    assert "| kernels: flex attention |  |  | skipped: needs a GPU |" in report
    (row,) = (line for line in report.splitlines() if "head in float32: worst error" in line)
    _, figure, limit, verdict = row.strip("| ").split(" | ")
    assert 0 < float(figure) < float(limit) and verdict == "pass"


def test_a_failing_check_does_not_stop_the_others(monkeypatch):
    def raising(error):
        yield Result.at_most("first", 1, 2)
        raise error

    checks = {
        "raises": lambda: raising(RuntimeError("CUDA error")),
        "skips": lambda: raising(Skip("needs more")),
        "compares": lambda: [Result.at_most("large", 3, 2), Result.at_most("nan", float("nan"), 2)],
    }
    monkeypatch.setitem(sys.modules, "checks.gpu.made_up", SimpleNamespace(checks=lambda _: checks.items()))
    results = list(worker.run_group("made_up", None))
    assert [result.verdict for result in results] == ["pass", "FAIL", "pass", "skipped", "FAIL", "FAIL"]
    assert "CUDA error" in results[1].detail


@pytest.mark.slow
def test_a_group_that_crashes_or_hangs_fails_alone(monkeypatch, tmp_path):
    endings = {"kernels": "echo illegal access; exit 3", "promise": "exec sleep 600", "speed": "true"}

    def worker_command(group, folder, _):
        row = json.dumps({"name": f"{group}: early", "verdict": "pass"})
        return ["sh", "-c", f"echo '{row}' > {folder}/results.jsonl; {endings[group]}"]

    monkeypatch.setattr(command, "worker_command", worker_command)
    monkeypatch.setattr(command, "STAGES", [(("kernels", "promise"), 2), (("speed",), 60)])
    assert command.main(["--report", str(tmp_path / "report.md")]) == 1
    report = (tmp_path / "report.md").read_text()
    assert "3 passed, 2 failed" in report
    assert "ended with code 3\nillegal access" in report and "ran out of time" in report


def test_without_a_gpu_there_is_one_message_and_no_report(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit) as workers:
        worker.main("kernels", str(tmp_path), "cuda", "full")
    monkeypatch.setattr(command, "worker_command", lambda *_: ["sh", "-c", f"exit {workers.value.code}"])
    with pytest.raises(SystemExit) as ending:
        command.main(["--report", str(tmp_path / "report.md")])
    assert ending.value.code == 2 and capsys.readouterr().err.count("sees no GPU") == 1
    assert not list(tmp_path.iterdir())

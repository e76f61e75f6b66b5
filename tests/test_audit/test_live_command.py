"""isograd audit --live, on real commands."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from serving import wait_until

from isograd import InputError
from isograd.audit import audit_live
from isograd.cli import main

LOOPS = str(Path(__file__).with_name("live_loops.py"))
BIN = Path(sys.executable).parent
# It leaves a process of another session behind, whose parent has gone.
STRAY = (
    "import subprocess, sys, time\n"
    "stray = subprocess.Popen([sys.executable, '-c', 'import time; time.sleep(600)'], start_new_session=True)\n"
    "open('stray', 'w').write(str(stray.pid))\n"
)
# Label smoothing keeps the audit from reading the tokens' weights.
SMOOTHED = """
import torch
model = torch.nn.Sequential(torch.nn.Embedding(50, 16), torch.nn.Linear(16, 16), torch.nn.Linear(16, 50))
ids = torch.arange(24).view(2, 12)
logits = model(ids)[:, :-1].flatten(0, 1)
torch.nn.functional.cross_entropy(logits, ids[:, 1:].flatten(), label_smoothing=0.1).backward()
torch.optim.SGD(model.parameters(), lr=0.1).step()
"""


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.slow
def test_only_the_report_is_on_stdout_and_the_audit_itself_needs_no_torch():
    code = "import sys; from isograd.cli import main; code = main(); assert 'torch' not in sys.modules; sys.exit(code)"
    line = [sys.executable, "-c", code, "audit", "--live", "--json", "--", sys.executable, LOOPS, "mean_of_means"]
    ended = subprocess.run(line, capture_output=True, text=True, timeout=120)
    report = json.loads(ended.stdout)
    assert (ended.returncode, report["verdict"], report["findings"][0]["fault"]) == (1, "faulty", "mean_of_means")
    assert "This goes to the audit's stderr" in ended.stderr and not os.listdir()


@pytest.mark.slow
def test_an_inconclusive_audit_exits_3_and_its_reports_hold_no_argument_of_the_script(capsys):
    Path("train.py").write_text(SMOOTHED)
    command = [sys.executable, "train.py", "--hub_token", "hunter2", "hunter2.py"]
    assert main(["audit", "--live", "--json", "--html", "report.html", "--", *command]) == 3
    shown, page = capsys.readouterr(), Path("report.html").read_text()
    assert json.loads(shown.out)["verdict"] == "inconclusive"
    assert f"Audit of {Path(sys.executable).name} train.py<" in page and "hunter2" not in page + shown.out + shown.err


@pytest.mark.slow
def test_torchrun():
    report = audit_live([BIN / "torchrun", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2", LOOPS])
    assert (report.verdict, report.aggregation) == ("clean", "token_mean") and "rank 1" in report.weights[0].input
    assert not [x for x in psutil.process_iter(["cmdline"]) if LOOPS in (x.info["cmdline"] or ())]


@pytest.mark.slow
def test_accelerate_launch(capsys):
    assert main(["audit", "--live", "--", str(BIN / "accelerate"), "launch", "--cpu", LOOPS]) == 0
    assert capsys.readouterr().out.startswith("Clean")


@pytest.mark.parametrize(
    ("ending", "timeout", "message"),
    [
        ("raise RuntimeError", 60, "crashed, with exit code 1"),
        pytest.param("time.sleep(600)", 10, "hangs", marks=pytest.mark.slow),
        ("", 60, "never steps"),
    ],
)
def test_a_script_that_does_not_get_there_leaves_no_process(capsys, ending, timeout, message):
    assert main(["audit", "--live", "--timeout", str(timeout), "--", sys.executable, "-c", STRAY + ending]) == 2
    assert message in capsys.readouterr().err
    assert is_gone(int(Path("stray").read_text()))


@pytest.mark.slow
def test_sigterm_ends_the_script_too():
    line = [sys.executable, "-m", "isograd", "audit", "--live", "--", sys.executable, "-c", STRAY + "stray.wait()"]
    with subprocess.Popen(line) as audit:
        wait_until(lambda: Path("stray").exists() and Path("stray").read_text())
        audit.terminate()
    assert audit.returncode == 128 + signal.SIGTERM and is_gone(int(Path("stray").read_text()))


def test_a_sitecustomize_of_the_users_still_runs(tmp_path, monkeypatch):
    Path("sitecustomize.py").write_text("open('ran', 'w')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(InputError, match="had not imported torch"):
        audit_live([sys.executable, "-c", "pass"])
    assert Path("ran").exists()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--live", "give the script's command after --"),
        ("--live python train.py", "give the script's command after --"),
        ("--live -- bash train.sh", "must start with python, torchrun or accelerate launch"),
        ("--live -- HF_TOKEN=hunter2 python train.py", "accelerate launch, not 'HF_TOKEN'"),
        ("--live -- /nowhere/python train.py", "cannot run /nowhere/python"),
        ("--live --ranks 2 -- python train.py", "ranks does not apply with live"),
    ],
)
def test_bad_input(capsys, line, message):
    assert main(["audit", *line.split()]) == 2
    assert message in capsys.readouterr().err

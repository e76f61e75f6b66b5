"""Run a command with the watcher inside it, until every rank has recorded a step, and then end all its processes."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from isograd.core.errors import InputError, require

Record = dict[str, Any]  # see `watcher.recorder`
_MARK = "ISOGRAD_LIVE_AUDIT"  # this variable marks all the command's processes, whoever becomes their parent
_POLL_SECONDS = 0.05
_STDERR = 2


def record_first_step(command: Sequence[str], timeout: float) -> list[Record]:
    """Return each rank's record of its first step. Raise `InputError` if the script crashes, hangs or never steps."""
    _check_command(command)
    with tempfile.TemporaryDirectory(prefix="isograd-audit-") as name, _exiting_on_sigterm():
        folder = Path(name)
        try:
            process = subprocess.Popen(command, env=_environment(folder), stdout=_STDERR, stderr=_STDERR)
        except OSError as error:
            raise InputError(f"cannot run {command[0]}: {error.strerror}") from None
        try:
            return _wait_for_records(process, folder, timeout)
        finally:
            _kill_all(process, folder)


def _check_command(command: Sequence[str]) -> None:
    program = Path(command[0]).name
    is_known = re.fullmatch(r"python[\d.]*|torchrun", program) or [program, *command[1:2]] == ["accelerate", "launch"]
    word = command[0].partition("=")[0]  # it may be a variable with a secret, as in HF_TOKEN=... python train.py
    require(is_known, f"the command must start with python, torchrun or accelerate launch, not {word!r}")


def _environment(folder: Path) -> dict[str, str]:
    """Install the watcher as `sitecustomize` on PYTHONPATH, which each Python process of the command imports first."""
    watcher = Path(__file__).with_name("watcher")
    shutil.copytree(watcher, folder / "_isograd_watcher")
    shutil.copy(watcher / "startup.py", folder / "sitecustomize.py")
    (folder / "audit.pid").write_text(str(os.getpid()))
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    return os.environ | {"PYTHONPATH": path, _MARK: str(folder)}


def _wait_for_records(process: subprocess.Popen[bytes], folder: Path, timeout: float) -> list[Record]:
    deadline = time.monotonic() + timeout
    records: dict[Path, Record] = {}
    while True:
        code = process.poll()
        for file in set(folder.glob("*.json")) - records.keys():
            records[file] = json.loads(file.read_bytes())
        for record in records.values():
            if "failed" in record:
                raise InputError(
                    f"the audit cannot watch this script: its own code raised {record['failed']}, as shown above. It "
                    "needs torch 2.6 or later. The script is not at fault: audit a step function instead"
                )
            if "stopped" in record:
                raise InputError(f"the script never steps: {record['stopped']}. {_progress(folder)}")
        by_rank = {record["rank"]: record for record in records.values()}
        ranks = max((record["ranks"] for record in records.values()), default=1)
        if len(by_rank) == ranks:
            return [by_rank[rank] for rank in range(ranks)]

        if code == 0:
            raise InputError(f"the script never steps: it ended with no optimiser step. {_progress(folder)}")
        if code is not None:
            cause = f"exit code {code}" if code > 0 else f"signal {-code}"
            raise InputError(f"the script crashed, with {cause}, before its first step. Its own output is above")
        if time.monotonic() > deadline:
            missing = ", ".join(str(rank) for rank in range(ranks) if rank not in by_rank)
            cause = f"Rank {missing} never got there, though others did. All must be on this machine."
            raise InputError(
                f"the script hangs, or is slow: it had not reached its first step after {timeout:g} s. "
                f"{cause if by_rank else _progress(folder)} If it needs longer, raise --timeout"
            )
        time.sleep(_POLL_SECONDS)


def _progress(folder: Path) -> str:
    """Say how far the script got, from the events that the watcher has noted."""
    events = Counter((folder / "events").read_text().split() if (folder / "events").exists() else ())
    if not events["torch"]:
        return "It had not imported torch, or its Python ignores PYTHONPATH, as with -I, -E or -S."
    if events["zero"]:
        return f"{events['zero']} steps had a gradient of 0, as in RL when all rewards are equal, and were skipped."
    if events["overflow"]:
        return f"Its GradScaler skipped {events['overflow']} steps."
    return f"It called backward {events['backward']} times."


def _kill_all(process: subprocess.Popen[bytes], folder: Path) -> None:
    """Send SIGKILL, since a script's own handlers may save. Suspend all first, so no launcher sees its ranks die."""
    while found := _processes_of(process, folder):
        for action in (psutil.Process.suspend, psutil.Process.kill):
            for member in found:
                with suppress(psutil.NoSuchProcess):
                    action(member)
        process.wait()


def _processes_of(process: subprocess.Popen[bytes], folder: Path) -> set[psutil.Process]:
    found = set()
    if process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            root = psutil.Process(process.pid)
            found = {root, *root.children(recursive=True)}
    for candidate in psutil.process_iter():
        with suppress(psutil.Error):
            if candidate.environ().get(_MARK) == str(folder):  # a dead process has no environment
                found.add(candidate)
    return found


@contextmanager
def _exiting_on_sigterm() -> Iterator[None]:
    """Turn SIGTERM into SystemExit. By default it would end this process at once, and leave the command running."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)

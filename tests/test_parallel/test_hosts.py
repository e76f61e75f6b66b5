"""Runs on several hosts: one is lost, one runs out of memory, or they were never joined."""

import errno
import os
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from unittest.mock import patch

import formulas
import psutil
import pytest
import tiny
import torch
import torch.distributed.checkpoint as dcp
from forking import on_ranks
from runs import saved, write_files

from isograd.models.moe.expert_parallel import ExpertDispatch
from isograd.parallel.launch import _name_of_attempt
from isograd.train import loop
from isograd.train.saving.checkpoints import Checkpoints

SFT = "sft --data d.jsonl --dtype float64 --batch-size 5 --lr 0.01"
# On the second host, it waits to be killed in the middle of the third step.
LOSS = """
import os, time
from pathlib import Path
from isograd import Term

def loss(tokens):
    log = Path("run/metrics.jsonl")
    is_third_step = log.exists() and log.read_text().count("\\n") == 2
    if os.environ.get("DOOMED") and is_third_step and tokens["logprobs"].requires_grad:
        Path("waiting").touch()
        time.sleep(600)
    return Term(-tokens["logprobs"], tokens)
"""


@pytest.fixture
def mixture(cli):
    cli.model = tiny.save(cli.path / "model", "qwen3_moe")
    return write_files(cli)


@pytest.fixture
def two_hosts():
    """Two network namespaces, joined by a cable and to nothing else. Each has the interface `cable`."""

    def ip(line):
        subprocess.run(["ip", *line.split()], check=True, capture_output=True)

    names = [f"isograd-{os.getpid()}-{side}" for side in "ab"]
    with ExitStack() as cleanup:
        for name in names:
            try:
                ip(f"netns add {name}")
            except (OSError, subprocess.CalledProcessError):
                pytest.skip("network namespaces need root and iproute2")
            cleanup.callback(ip, f"netns delete {name}")
        ip(f"link add cable netns {names[0]} type veth peer name cable netns {names[1]}")
        for number, name in enumerate(names, 1):
            for line in (f"address add 10.0.0.{number}/24 dev cable", "link set cable up", "link set lo up"):
                ip(f"-n {name} {line}")
        yield names


def kill_all(process):
    with suppress(psutil.NoSuchProcess):
        for one in [parent := psutil.Process(process.pid), *parent.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                one.kill()
    process.wait()


@pytest.mark.slow
def test_a_run_that_loses_a_host_in_mid_step_goes_on_with_the_other(mixture, two_hosts):
    line = f"{SFT} --steps 5 --save-every 1 --loss {mixture.write('loss.py', LOSS)}:loss"
    right = mixture.run(line, "unbroken")

    def start(number, **environment):
        torchrun = f"""-m torch.distributed.run --nnodes 1:2 --nproc-per-node 2 --max-restarts 3 --shutdown-timeout 20
            --rdzv-backend c10d --rdzv-endpoint 10.0.0.1:29400 --rdzv-id job --local-addr 10.0.0.{number + 1}
            --rdzv-conf is_host={number == 0},last_call_timeout=20,keep_alive_interval=4"""
        job = f"-m isograd {line} --model {mixture.model} --expert-parallel 2 --output run --resume"
        command = ["ip", "netns", "exec", two_hosts[number], sys.executable, *torchrun.split(), *job.split()]
        environment |= os.environ | {"GLOO_SOCKET_IFNAME": "cable", "OMP_NUM_THREADS": "1"}
        with open(f"host{number}.log", "w") as log:
            return subprocess.Popen(command, env=environment, stdout=log, stderr=log)

    survivor, doomed = start(0), start(1, DOOMED="1")
    try:
        deadline = time.monotonic() + 300
        while not (Path("waiting").exists() and Path("run/checkpoints/step-2").exists()):
            assert survivor.poll() is None and time.monotonic() < deadline, Path("host0.log").read_text()
            time.sleep(0.1)
        kill_all(doomed)
        assert survivor.wait(300) == 0, Path("host0.log").read_text()
    finally:
        kill_all(doomed)
        kill_all(survivor)

    said = Path("host0.log").read_text()
    assert said.index("Ranks: 4.") < said.index("Ranks: 2.") and said.count("step 2/5") == 1
    assert "connectFullMesh" not in said
    rows = mixture.rows("run/metrics.jsonl")
    assert [row["step"] for row in rows] == [1, 2, 3, 4, 5]
    assert [row["loss"] for row in rows] == pytest.approx([row["loss"] for row in right], rel=1e-10)
    assert formulas.distance(saved(mixture, "run"), saved(mixture, "unbroken")) < 1e-10


def test_a_restart_does_not_meet_under_the_name_of_an_earlier_attempt():
    store = torch.distributed.HashStore()

    def attempt(late):
        def join(rank):
            time.sleep(0.1 * (rank == late))
            return _name_of_attempt(store, rank, 3, 30)

        with ThreadPoolExecutor(3) as pool:
            (name,) = set(pool.map(join, range(3)))
        return name

    assert len({attempt(late) for late in (0, 0, 1, 2)}) == 4


@pytest.mark.slow
def test_a_checkpoint_of_the_timer_may_fail_in_the_background(mixture):
    def work(_):
        def fail(*_):
            raise OSError(errno.ENOSPC, "No space left on device")

        with (
            patch("isograd.runtime.save_clock.SaveClock.is_due", lambda _: True),
            patch.object(dcp.FileSystemWriter, "write_data", fail),
        ):
            return mixture.call(f"{SFT} --steps 3 --keep-checkpoints 2 --output run"), mixture.stderr

    (code, said), (other_code, _) = on_ranks(2, work)
    assert code == other_code == 0 and "The run goes on" in said and Path("run/model").exists()


def test_a_checkpoint_that_was_asked_for_may_not_fail_though_the_timers_save_finds_it_out(mixture):
    def work(_):
        def fail(*_):
            raise OSError(errno.ENOSPC, "No space left on device")

        def never_done_in_time(self, only_if_done=False, finish=Checkpoints.finish_writing):
            return only_if_done or finish(self)

        with (
            patch.object(Checkpoints, "is_due", lambda self: self._writing is not None),
            patch.object(Checkpoints, "finish_writing", never_done_in_time),
            patch.object(dcp.FileSystemWriter, "write_data", fail),
        ):
            return mixture.call(f"{SFT} --steps 4 --save-every 2 --output run"), mixture.stderr

    (code, said), (other_code, _) = on_ranks(2, work)
    assert code == other_code == 2 and "No space left" in said and "step 4/4" not in said


@pytest.mark.slow
def test_across_hosts_a_lack_of_memory_ends_the_job_and_its_restart_needs_less(mixture):
    line = f"{SFT} --steps 2 --batch-size 10 --no-share-prefixes"
    mixture.run(line, "unbroken")

    def work(rank):
        dispatch = ExpertDispatch.__call__

        def within_memory(self, hidden, *routes):
            if rank == 1 and len(hidden) > 45:
                raise torch.OutOfMemoryError
            return dispatch(self, hidden, *routes)

        os.environ["LOCAL_WORLD_SIZE"], ExpertDispatch.__call__ = "1", within_memory
        code = mixture.call(f"{line} --expert-parallel 2 --output run --resume")
        Path(f"said{rank}").write_text(mixture.stderr)
        os._exit(code)  # which is all that the other rank learns of it

    on_ranks(2, work, timeout=50)
    assert "rank 1 cannot retry a step" in Path("said1").read_text() and not Path("run/model").exists()
    assert "another rank has died" in Path("said0").read_text()
    on_ranks(2, work, timeout=50)
    assert "has run out of memory before" in Path("said0").read_text()
    assert formulas.distance(saved(mixture, "run"), saved(mixture, "unbroken")) < 1e-10


@pytest.mark.slow
@pytest.mark.parametrize("fails", [False, True])
def test_a_checkpoint_is_written_while_the_next_step_runs(mixture, fails):
    def work(rank):
        save, take_step, has_stepped = dcp.save, loop._take_step, threading.Event()

        def late_save(tensors, **options):
            if "process_group" in options:
                assert has_stepped.wait(120)
                if fails and rank == 1:
                    options["storage_writer"].write_data = lambda *_: open("/dev/full", "wb", buffering=0).write(b"x")  # noqa: SIM115
            save(tensors, **options)

        def noted_step(run, position, *arguments):
            speed = take_step(run, position, *arguments)
            if position.step == 2:
                has_stepped.set()
            return speed

        with patch.object(dcp, "save", late_save), patch.object(loop, "_take_step", noted_step):
            return mixture.call(f"{SFT} --steps 2 --save-every 1 --keep-checkpoints 2 --output run"), mixture.stderr

    for code, said in on_ranks(2, work):
        assert (code == 2 and "No space left on device" in said) if fails else code == 0
    assert sorted(os.listdir("run/checkpoints")) == (["step-2"] if fails else ["step-1", "step-2"])
    if not fails:  # the first holds its own step, though the weights had moved on when it was written
        mixture.run(f"{SFT} --steps 1", "one")
        assert mixture.call("export --model run/checkpoints/step-1 --output first/model") == 0, mixture.stderr
        assert formulas.distance(saved(mixture, "first"), saved(mixture, "one")) < 1e-6


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ("SLURM_NTASKS=2 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2", "one of 2 tasks"),
        ("SLURM_NTASKS=2 SLURM_PROCID=1", "one of 2 tasks"),
        ("SLURM_STEP_NUM_TASKS=2 WORLD_SIZE=8 GROUP_WORLD_SIZE=1", "one of 2 tasks"),
        ("OMPI_COMM_WORLD_SIZE=4", "one of 4 tasks"),
        ("TORCHELASTIC_MAX_RESTARTS=3", "Add --output and --resume"),
        ("SLURM_NTASKS=2 SLURM_PROCID=0", None),  # a batch script's own process
    ],
)
def test_a_run_never_trains_twice(cli, monkeypatch, variables, words):
    for variable in variables.split():
        monkeypatch.setenv(*variable.split("="))
    write_files(cli)
    if words:
        assert words in cli.error(f"{SFT} --steps 1") and not Path("failed").exists()
    else:
        assert len(cli.run(f"{SFT} --steps 1")) == 1


# This step sends the signal once the script waits for it, and ends once the script has passed the signal on.
OUT_OF_TIME = """
until [ -e waiting ]; do kill -0 $PPID || exit; sleep 0.01; done
kill -USR1 $PPID
until grep -q ^scancel calls; do kill -0 $PPID || exit; sleep 0.01; done
exit 1
"""


@pytest.mark.parametrize(
    ("step", "failures", "is_requeued"),
    [
        ("exit 0", 0, False),
        ("exit 1", 0, True),
        ("exit 1", 5, False),
        pytest.param(OUT_OF_TIME, 9, True, id="out of time"),
    ],
)
def test_the_slurm_script_requeues_a_run_that_has_not_finished(tmp_path, step, failures, is_requeued):
    for name, body in {"srun": step, "scontrol": "echo first", "scancel": ""}.items():
        (tmp_path / name).write_text(f'#!/bin/sh\necho {name} "$@" >>{tmp_path}/calls\n{body}\n')
        (tmp_path / name).chmod(0o755)
    slurm = {
        "SLURM_JOB_ID": "7",
        "SLURM_JOB_NUM_NODES": "16",
        "SLURM_JOB_NODELIST": "n",
        "SLURM_RESTART_COUNT": 20,
    }
    environment = {name: str(value) for name, value in slurm.items()} | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    (tmp_path / "startup").write_text('wait() { : >waiting; builtin wait "$@"; }\n')
    environment["BASH_ENV"] = str(tmp_path / "startup")
    (tmp_path / "slurm-7.failures").write_text("\n" * failures)
    script = Path(__file__).parents[2] / "examples" / "elastic.sbatch"
    command = [shutil.which("bash"), script, "sft", "--config", "run.yaml"]
    subprocess.run(command, env=environment, cwd=tmp_path, timeout=120)
    calls = (tmp_path / "calls").read_text()
    assert "--nnodes 12:16" in calls and "-m isograd sft --config run.yaml --resume" in calls
    assert ("scontrol requeue 7" in calls) == is_requeued

"""Run the step in a forked worker process for each rank, so that the audit survives a step that hangs or crashes."""

import gc
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess

import torch
import torch.distributed as dist

from isograd.audit.offline.probes import Probe
from isograd.audit.offline.step_call import StepFunction, StepResult, StepSpec, call_step
from isograd.audit.offline.tiny_model import tiny_model
from isograd.runtime.redaction import redact

_FIRST_CALL_EXTRA_SECONDS = 20  # for what the step imports


class StepError(Exception):
    """Says that the step raised an exception."""


class HangError(Exception):
    """Says that the step did not return in time, or that a rank died."""


class WorkerPool:
    """Runs probes on `world_size` ranks. The workers start on first use, and again after a failure."""

    def __init__(self, spec: StepSpec, world_size: int, use_ddp: bool, timeout: float) -> None:
        self._spec = spec
        self._world_size = world_size
        self._use_ddp = use_ddp
        self._timeout = timeout
        self._is_first_call = True
        self._processes: list[BaseProcess] = []
        self._pipes: list[Connection] = []
        self._rendezvous_folder: tempfile.TemporaryDirectory[str] | None = None

    def run(self, probe: Probe) -> list[StepResult]:
        """Return each rank's result on `probe`. Raise StepError or HangError if any rank has none."""
        if not self._processes:
            self._start()
        timeout = self._timeout
        if self._is_first_call:
            timeout += _FIRST_CALL_EXTRA_SECONDS
            self._is_first_call = False
        try:
            for pipe in self._pipes:
                pipe.send(probe)
            return self._collect(timeout)
        except (StepError, HangError):
            self.close()  # the other ranks may be stuck in a collective
            raise

    def close(self) -> None:
        """Kill the workers, and delete their rendezvous file."""
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.kill()
            process.join()
            pipe.close()
        self._processes, self._pipes = [], []
        if self._rendezvous_folder is not None:
            self._rendezvous_folder.cleanup()
            self._rendezvous_folder = None

    def _start(self) -> None:
        tiny_model(self._spec.family)  # built once, here, for the workers to inherit
        init_method = None
        if self._use_ddp:
            self._rendezvous_folder = tempfile.TemporaryDirectory()
            init_method = f"file://{self._rendezvous_folder.name}/rendezvous"
        context = multiprocessing.get_context("fork")  # a step may be a closure, which cannot be pickled
        for rank in range(self._world_size):
            parent_end, worker_end = context.Pipe()
            arguments = (worker_end, self._spec, rank, self._world_size, init_method)
            process = context.Process(target=_worker_main, args=arguments, daemon=True)
            process.start()
            worker_end.close()
            self._processes.append(process)
            self._pipes.append(parent_end)

    def _collect(self, timeout: float) -> list[StepResult]:
        """Read results as they come, so that one rank's exception is seen while the others wait for that rank."""
        deadline = time.monotonic() + timeout
        results = {}
        pending = list(range(self._world_size))
        while pending:
            seconds_left = max(0, deadline - time.monotonic())
            ready = wait([self._pipes[rank] for rank in pending], seconds_left)
            if not ready:
                raise HangError(f"rank {', '.join(map(str, pending))} had not returned after {timeout:g} s (--timeout)")
            rank = next(rank for rank in pending if self._pipes[rank] in ready)
            results[rank] = self._receive(rank)
            pending.remove(rank)
        return [results[rank] for rank in range(self._world_size)]

    def _receive(self, rank: int) -> StepResult:
        try:
            message = self._pipes[rank].recv()
        except (EOFError, ConnectionError):
            if self._use_ddp:
                raise HangError(f"rank {rank} died, as gloo does when collectives do not match") from None
            raise StepError("its process died") from None
        if isinstance(message, StepError):
            raise message
        return message


def _worker_main(pipe: Connection, spec: StepSpec, rank: int, world_size: int, init_method: str | None) -> None:
    """Answer each probe with a StepResult or a StepError, until the parent kills this process."""
    os.dup2(2, 1)  # what the step prints goes to stderr, and stays out of the report
    sys.stdout = sys.stderr
    torch.set_num_threads(1)  # the parent's thread pool does not survive the fork
    torch.compiler.set_stance("force_eager")  # compiling for each probe's shapes would take minutes, and shows nothing
    gc.freeze()  # trainers collect garbage at each call, and need not walk all that was imported
    if init_method:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        dist.init_process_group("gloo", init_method, rank=rank, world_size=world_size)
    while True:
        probe = pipe.recv()
        try:
            pipe.send(call_step(spec, probe, rank))
        except (Exception, SystemExit) as error:
            pipe.send(StepError(redact(_describe_error(error, spec.step))))


def _describe_error(error: BaseException, step: StepFunction) -> str:
    """Describe the exception, with the last line that it passed in the step's own file."""
    step_file = step.__code__.co_filename if hasattr(step, "__code__") else None
    own_frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == step_file]
    location = f" at {step_file}, line {own_frames[-1].lineno}" if own_frames else ""
    return f"{type(error).__name__}{location}: {error}"

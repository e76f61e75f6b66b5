"""Calls the step in forked processes, one for each rank, so that a hang or a crash can be survived."""

import copy
import gc
import inspect
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from numbers import Real
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from isograd.audit.probes import Probe
from isograd.audit.subject import micro_batch
from isograd.audit.tiny import tiny_model

Step = Callable[..., Any]
_FIRST_CALL_SECONDS = 20


@dataclass(frozen=True)
class Outcome:
    """What one rank's call left. The gradient is None if there is none, and has the probe's gain taken out."""

    gradient: np.ndarray | None
    metrics: dict[str, float]
    autocast: bool


class StepError(Exception):
    """The step raised."""


class HangError(Exception):
    """The step did not return, or a rank died."""


class _Recorder(torch.optim.SGD):
    """Plain SGD at rate 1. It keeps the update that it makes, which the weights alone would round away."""

    update: Tensor | None = None

    def step(self, closure: Any = None) -> Any:
        result = closure and closure()
        group = self.param_groups[0]
        if (gradient := _flat_gradient(group["params"])) is not None:
            self.update = group["lr"] * gradient + (0 if self.update is None else self.update)
        super().step()
        return result


def _flat_gradient(parameters: list[Tensor]) -> Tensor | None:
    if all(parameter.grad is None for parameter in parameters):
        return None
    return torch.cat(
        [(torch.zeros_like(p) if p.grad is None else p.grad).detach().flatten() for p in parameters]
    ).double()


def _call(step: Step, probe: Probe, kind: str, family: str, rank: int) -> Outcome:
    model, autocast = copy.deepcopy(tiny_model(family)), []
    parameters = list(model.parameters())
    for parameter in parameters:
        parameter.register_hook(lambda grad: grad * probe.gain)
    model.get_input_embeddings().register_forward_pre_hook(lambda *_: autocast.append(torch.is_autocast_enabled("cpu")))
    options = {"optimizer": _Recorder(parameters, lr=1.0)} if "optimizer" in inspect.signature(step).parameters else {}
    wrapped = torch.nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model
    returned = step(wrapped, [micro_batch(piece, probe, kind, family) for piece in probe.ranks[rank]], **options)
    gradient = options["optimizer"].update if options else None
    gradient = _flat_gradient(parameters) if gradient is None else gradient
    metrics = {
        str(name): float(value.detach() if isinstance(value, Tensor) else value)
        for name, value in (returned if isinstance(returned, Mapping) else {"loss": returned}).items()
        if isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1)
    }
    return Outcome(None if gradient is None else gradient.numpy() / probe.gain, metrics, any(autocast))


def _serve(pipe: Connection, step: Step, kind: str, family: str, rank: int, size: int, meeting: str | None) -> None:
    os.dup2(2, 1)  # what the step prints stays out of the report
    sys.stdout = sys.stderr
    torch.set_num_threads(1)  # the parent's pool of threads does not survive the fork
    gc.freeze()  # trainers collect garbage at each call, and need not walk all that was imported
    if meeting:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        dist.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=size)
    while True:
        probe = pipe.recv()
        try:
            pipe.send(_call(step, probe, kind, family, rank))
        except (Exception, SystemExit) as error:
            frames = traceback.extract_tb(error.__traceback__)
            own = [
                frame
                for frame in frames
                if frame.filename == getattr(getattr(step, "__code__", None), "co_filename", "")
            ]
            place = f" at {own[-1].filename}, line {own[-1].lineno}" if own else ""
            pipe.send(f"{type(error).__name__}{place}: {error}")


class Runner:
    def __init__(self, step: Step, kind: str, family: str, size: int, ddp: bool, timeout: float) -> None:
        self._job, self._size, self._ddp, self._timeout = (step, kind, family), size, ddp, timeout
        self._workers: list[tuple[Any, Connection]] = []
        self._grace = _FIRST_CALL_SECONDS

    def _start(self) -> None:
        tiny_model(self._job[2])
        self._folder, context = tempfile.TemporaryDirectory(), multiprocessing.get_context("fork")
        for rank in range(self._size):
            ours, theirs = context.Pipe()
            meeting = f"{self._folder.name}/meeting" if self._ddp else None
            process = context.Process(target=_serve, args=(theirs, *self._job, rank, self._size, meeting), daemon=True)
            process.start()
            theirs.close()
            self._workers.append((process, ours))

    def close(self) -> None:
        for process, pipe in self._workers:
            process.kill()
            process.join()
            pipe.close()
        if self._workers:
            self._folder.cleanup()
        self._workers = []

    def __call__(self, probe: Probe) -> list[Outcome]:
        if not self._workers:
            self._start()
        seconds, self._grace = self._timeout + self._grace, 0
        try:
            return self._collect(probe, seconds)
        except (StepError, HangError):
            self.close()  # the other ranks may be stuck in a collective
            raise

    def _collect(self, probe: Probe, seconds: float) -> list[Outcome]:
        pipes, deadline = [pipe for _, pipe in self._workers], time.monotonic() + seconds
        outcomes: dict[int, Outcome] = {}
        for pipe in pipes:
            pipe.send(probe)
        while waiting := [rank for rank in range(self._size) if rank not in outcomes]:
            ready = wait([pipes[rank] for rank in waiting], max(0, deadline - time.monotonic()))
            if not ready:
                raise HangError(f"rank {', '.join(map(str, waiting))} had not returned after {seconds:g} s")
            rank = next(rank for rank in waiting if pipes[rank] in ready)
            try:
                answer = pipes[rank].recv()
            except (EOFError, ConnectionError):
                cause = "its process died"
                raise (
                    HangError(f"rank {rank} died, as gloo does when collectives do not match")
                    if self._ddp
                    else StepError(cause)
                ) from None
            if isinstance(answer, str):
                raise StepError(answer)
            outcomes[rank] = answer
        return [outcomes[rank] for rank in range(self._size)]

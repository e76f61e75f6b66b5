"""The settings of the whole process that a run changes, and puts back."""

import os
import random
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from transformers.utils import logging as transformers_logging

from isograd.config.options.training import ModelOptions
from isograd.parallel.launch import own_device

_CUBLAS_WORKSPACE = "CUBLAS_WORKSPACE_CONFIG"
# Runs share the process's generators and settings, and transformers patches torch while it loads a model.
_ONE_RUN_AT_A_TIME = threading.RLock()


@contextmanager
def process_settings(config: ModelOptions, threads: int | None = None, bitwise: bool = False) -> Iterator[None]:
    """Threads, determinism, gradient mode and the current device, as the run needs them within this block.

    Afterwards they are as the caller had them, and so are the random generators. A run in another thread waits.
    """
    device = own_device(config)
    gpus = [device] if device.type == "cuda" else []
    with _ONE_RUN_AT_A_TIME, ExitStack() as restore:
        with warnings.catch_warnings():
            pass  # this makes Python forget the notices that it has shown, so that each run shows its own
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        restore.enter_context(torch.random.fork_rng(gpus))
        restore.enter_context(torch.inference_mode(False))
        restore.enter_context(torch.enable_grad())
        restore.enter_context(torch.autocast(device.type, enabled=False))
        if gpus:
            restore.enter_context(torch.cuda.device(device))
        if threads:
            restore.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)
        if gpus and bitwise:
            restore.enter_context(_deterministic_cuda())
        if transformers_logging.is_progress_bar_enabled():  # its bars would break up ours
            restore.callback(transformers_logging.enable_progress_bar)
            transformers_logging.disable_progress_bar()
        yield


@contextmanager
def _deterministic_cuda() -> Iterator[None]:
    with ExitStack() as restore:
        if _CUBLAS_WORKSPACE not in os.environ:
            restore.callback(os.environ.pop, _CUBLAS_WORKSPACE)
            os.environ[_CUBLAS_WORKSPACE] = ":4096:8"
        restore.callback(
            torch.use_deterministic_algorithms,
            torch.are_deterministic_algorithms_enabled(),
            warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
        )
        torch.use_deterministic_algorithms(True)
        yield


def seed_generators(seed: int, steps_done: int, rank: int, device: torch.device) -> None:
    """For dropout and the user's own code. All else has seeds of its own, so no random state needs saving."""
    number = int(np.random.default_rng([seed, steps_done, rank]).integers(2**32))
    random.seed(number)
    np.random.seed(number)
    torch.default_generator.manual_seed(number)
    if device.type == "cuda":
        torch.cuda.manual_seed(number)  # of this device alone: the others are not the run's

"""Change the process-wide settings that a run needs, and restore them afterwards."""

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
    """Set the threads, determinism, gradient mode and current device that a run needs within this block.

    Afterwards they are restored, and so are the random generators. A run in another thread waits for this one.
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
            _make_cuda_deterministic(restore)
        if transformers_logging.is_progress_bar_enabled():  # its progress bars would break up ours
            restore.callback(transformers_logging.enable_progress_bar)
            transformers_logging.disable_progress_bar()
        yield


def _make_cuda_deterministic(restore: ExitStack) -> None:
    if _CUBLAS_WORKSPACE not in os.environ:
        restore.callback(os.environ.pop, _CUBLAS_WORKSPACE)
        os.environ[_CUBLAS_WORKSPACE] = ":4096:8"
    was_enabled = torch.are_deterministic_algorithms_enabled()
    warned_only = torch.is_deterministic_algorithms_warn_only_enabled()
    restore.callback(torch.use_deterministic_algorithms, was_enabled, warn_only=warned_only)
    torch.use_deterministic_algorithms(True)


def seed_generators(seed: int, steps_done: int, rank: int, device: torch.device) -> None:
    """Seed the global generators, for dropout and the user's code. No random state then needs to be saved."""
    number = int(np.random.default_rng([seed, steps_done, rank]).integers(2**32))
    random.seed(number)
    np.random.seed(number)
    torch.default_generator.manual_seed(number)
    if device.type == "cuda":
        torch.cuda.manual_seed(number)  # only this device belongs to the run

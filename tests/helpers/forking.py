"""Real gloo ranks, forked from the test process so that none has to import torch again."""

import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist


def start(size, work, folder):
    def rank_main(rank):
        os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "RANK": str(rank)}
        # After a fork torch rebuilds its thread pool at the first use, and aborts if two new threads race to do that.
        torch.set_num_threads(torch.get_num_threads())
        try:
            if size > 1:
                dist.init_process_group("gloo", f"file://{folder}/meet", timedelta(seconds=60), size, rank)
            outcome = work(rank)
        except SystemExit as leaving:
            outcome = leaving.code
        except BaseException:
            outcome = RuntimeError(traceback.format_exc())
        Path(folder, str(rank)).write_bytes(pickle.dumps(outcome))
        if size > 1 and not isinstance(outcome, RuntimeError):
            dist.barrier()
        os._exit(0)

    processes = [multiprocessing.get_context("fork").Process(target=rank_main, args=(rank,)) for rank in range(size)]
    for process in processes:
        process.start()
    return processes


def on_ranks(size, work, meanwhile=None, timeout=240):
    """What `work(rank)` returned on each rank; None for one that was killed."""
    with tempfile.TemporaryDirectory() as folder:
        processes, deadline = start(size, work, folder), time.monotonic() + timeout
        try:
            if meanwhile:
                meanwhile(processes)
            for process in processes:
                process.join(max(0, deadline - time.monotonic()))
            assert not any(process.is_alive() for process in processes), "a rank hangs"
        finally:
            for process in processes:
                process.kill()
        files = [Path(folder, str(rank)) for rank in range(size)]
        outcomes = [
            pickle.loads(file.read_bytes()) if file.exists() and file.stat().st_size else None for file in files
        ]
    errors = [str(outcome) for outcome in outcomes if isinstance(outcome, RuntimeError)]
    assert meanwhile or not errors, "\n".join(errors)
    return outcomes

"""Check isograd on a tiny random model of each family, as in `make zoo OPTIONS=qwen3`. Exit with 1 if any fails."""

import argparse
import gc
import importlib
import multiprocessing
import os
import signal
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from pathlib import Path

import torch
from transformers import CONFIG_MAPPING

from checks.zoo import table
from checks.zoo.checks import Findings, examine
from checks.zoo.families import SELECTIONS

_SECONDS = 300  # for one configuration
_FORK = multiprocessing.get_context("fork")


def in_own_process(name, verbose):
    """Examine one configuration in a fork, so that imports are shared and a hang or crash affects no other."""
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, _FORK) as pool:
        try:
            return pool.submit(_examine, name, Path(folder), verbose).result()
        except BrokenProcessPool:
            return Findings(name, faults={"process": "it crashed or ran out of time"})


def _examine(name, folder, verbose):
    signal.alarm(_SECONDS)
    if not verbose:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    return examine(name, folder)


def main():
    """Print a line for each configuration, and the counts."""
    parser = argparse.ArgumentParser(prog="python -m checks.zoo", description=__doc__)
    parser.add_argument("names", nargs="*", default=["popular"], help="popular (the default), all, or model types")
    parser.add_argument("--jobs", type=int, default=2, help="how many configurations to check at a time")
    parser.add_argument("--write", action="store_true", help="write the table in docs/models.md")
    parser.add_argument("--verbose", action="store_true", help="show the runs' output, and tracebacks")
    args = parser.parse_args()
    names = [name for given in args.names for name in SELECTIONS.get(given, [given])]
    if unknown := [name for name in names if name.partition(":")[0] not in CONFIG_MAPPING]:
        parser.error(f"transformers has no model type {unknown[0]!r}")

    torch.set_num_threads(1)
    importlib.import_module("isograd.train.run")
    gc.freeze()  # otherwise each fork's garbage collector would copy everything that has been imported
    results = []
    with ProcessPoolExecutor(args.jobs, _FORK) as pool:
        for findings in pool.map(partial(in_own_process, verbose=args.verbose), names):
            print(table.line(findings), flush=True)
            results.append(findings)
    print(table.summary(results))
    if args.write:
        table.write_page(results)
    return int(any(findings.faults for findings in results))


if __name__ == "__main__":
    sys.exit(main())

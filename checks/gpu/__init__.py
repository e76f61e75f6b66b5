"""Check isograd on this machine's GPU, and write one report. See docs/gpu-check.md."""

import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
NO_GPU_EXIT = 69  # a worker's code if its torch sees no GPU

# The checkout's own isograd, so that nothing is installed; the tests' models and formulas; the head's benchmark.
sys.path[:0] = [str(ROOT / folder) for folder in ("src", "tests/helpers", "benchmarks")]

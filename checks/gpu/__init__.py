"""Check isograd on this machine's GPU, and write one report. `make gpu-check` runs it: see docs/install.md."""

import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
NO_GPU_EXIT = 69  # a worker's exit code if its torch sees no GPU

# So that nothing needs installing, import from the checkout: isograd, the tests' helpers and the head's benchmark.
sys.path[:0] = [str(ROOT / folder) for folder in ("src", "tests/helpers", "benchmarks")]

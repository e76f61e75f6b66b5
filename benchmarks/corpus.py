"""`isograd sft` on a million chats and on 2 GB of long documents: the time to the first step, and the peak memory."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path

import harness
import psutil
import workloads
from data import chats, save_tiny_model, write
from transformers import AutoTokenizer

from isograd.config.options.offline import SFTConfig
from isograd.data.sets import ExampleSet
from isograd.data.tokenize.encoder import Encoder
from isograd.loading.open_model import open_model

MAX_LENGTH, PROBLEMS_IN_A_DOCUMENT = 512, 100


def until_a_step(folder: str, options: str) -> str:
    """Start a run, stop it after its next step, and describe that wait. The memory is that of all its processes."""
    log = Path(folder, "run/metrics.jsonl")
    before = log.stat().st_size if "--resume" in options else 0
    started, measured, peak = time.perf_counter(), 0.0, 0
    line = f"-m isograd sft --model {folder} --output {folder}/run --max-length {MAX_LENGTH} {options}"
    run = psutil.Popen([sys.executable, *line.split()], stderr=subprocess.DEVNULL)
    while not log.exists() or log.stat().st_size <= before:
        assert run.poll() is None, line
        if time.perf_counter() > measured + 2:  # reading it is slow enough to disturb the run
            measured = time.perf_counter()
            with suppress(psutil.Error):
                peak = max(peak, sum(process.memory_full_info().pss for process in [run, *run.children()]))
        time.sleep(0.1)
    seconds = time.perf_counter() - started
    run.terminate()
    run.wait()
    return f"{seconds:6.1f} s, peak {peak / 2**20:.0f} MiB"


def measure(name: str, rows: Iterable[workloads.Row], folder: str, options: str = "") -> None:
    write(Path(folder, "data.jsonl"), iter(rows))
    print(f"{name}, {os.path.getsize(f'{folder}/data.jsonl') / 1e6:.0f} MB")
    print("  first step:  ", until_a_step(folder, f"--data {folder}/data.jsonl {options}"), flush=True)
    print("  on a resume: ", until_a_step(folder, "--resume"), flush=True)


def main() -> None:
    parser = harness.parser(__doc__, repeats=1)
    workloads.add_data_flag(parser)
    parser.add_argument("--chats", type=int, default=10**6)
    parser.add_argument("--megabytes", type=int, default=2000)
    args = parser.parse_args()
    problems = workloads.gsm8k(args.gsm8k)
    if args.chats:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["ISOGRAD_CACHE"] = save_tiny_model(folder)
            measure(f"{args.chats:,} chats", islice(chats(problems, 10**6), args.chats), folder)
    if not args.megabytes:
        return

    texts = [f"{row['question']}\n{row['answer']}" for row in problems]
    starts = range(0, len(texts), PROBLEMS_IN_A_DOCUMENT)
    documents = [{"text": "\n\n".join(texts[start : start + PROBLEMS_IN_A_DOCUMENT])} for start in starts]
    repeats = round(args.megabytes * 1e6 / len(json.dumps(documents)))
    with tempfile.TemporaryDirectory() as folder:
        os.environ["ISOGRAD_CACHE"] = save_tiny_model(folder)
        measure("Long documents", islice(cycle(documents), repeats * len(documents)), folder, "--batch-size 2")
        config = SFTConfig(model=folder, data=[f"{folder}/data.jsonl"], max_length=MAX_LENGTH).resolved()
        windows = ExampleSet(config, Encoder(open_model(folder), MAX_LENGTH), "supervised")
        scored = sum(len(example.targets) for (example,) in windows)
        # A document's first token is not scored, and the end token after its last one is.
        tokenizer = AutoTokenizer.from_pretrained(folder, model_max_length=10**9)
        right = repeats * sum(len(tokenizer.encode(document["text"])) for document in documents)
        print(f"  scored tokens: {scored:,} in {len(windows):,} windows, of the corpus's {right:,}")


if __name__ == "__main__":
    main()

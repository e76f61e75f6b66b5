"""The time to turn chats into token ids, beside that of another version of isograd.

Each version runs in a process of its own, in turn. The least of the repeats is reported, in CPU and in wall seconds.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The number of chats, and of messages in each.
WORKLOADS = {
    "one reply": (2000, 2),
    "four replies": (500, 8),
    "sixteen replies": (100, 32),
    "1,024 messages": (1, 1024),
}


def chats(count: int, length: int) -> list[dict]:
    """Questions of 10 to 40 words and replies of 20 to 120, the same at every call."""
    draw = random.Random(0)
    words = ["the", "tide", "turns", "at", "seven,", "and", "boats", "leave", "harbour", "before", "12", "o'clock."]

    def message(index: int) -> dict:
        role, size = ("assistant", draw.randint(20, 120)) if index % 2 else ("user", draw.randint(10, 40))
        return {"role": role, "content": " ".join(draw.choices(words, k=size))}

    return [{"messages": [message(index) for index in range(length)]} for _ in range(count)]


def measure(model: str) -> dict[str, list[float]]:
    """For each workload: CPU seconds, wall seconds, and the sum of the scored ids, by which versions are compared."""
    from isograd.data.records.formats import Formats
    from isograd.data.tokenize.encoder import Encoder, Pretrained  # versions keep Pretrained in different modules

    encoder, formats = Encoder(Pretrained(model)), Formats("supervised")
    encoder.examples(formats.recognise(chats(1, 2)[0]))  # loads the tokenizer, and compiles the template
    results = {}
    for name, size in WORKLOADS.items():
        records = chats(*size)
        cpu, wall = time.process_time(), time.perf_counter()
        examples = [example for record in records for example in encoder.examples(formats.recognise(record))]
        seconds = [time.process_time() - cpu, time.perf_counter() - wall]
        results[name] = [*seconds, sum(int(example.targets.sum()) for example in examples)]
    return results


def main() -> None:
    """Print a row for each workload."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", nargs="?", type=Path, help="a checkout of the other version")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        print(json.dumps(measure(args.model)))
        return

    if args.peer is None or not (args.peer / "src/isograd").is_dir():
        parser.error("give a checkout of the other version, as made by: git worktree add ../peer 4ca5afd")
    sources = {"ours": ROOT / "src", "peer": args.peer / "src"}
    runs: dict[str, list[dict]] = {version: [] for version in sources}
    for _ in range(args.repeats):
        for version, source in sources.items():
            command = [sys.executable, __file__, "--child", "--model", args.model]
            environment = os.environ | {"PYTHONPATH": str(source)}
            child = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE)
            runs[version].append(json.loads(child.stdout.splitlines()[-1]))

    for name in WORKLOADS:
        row = f"{name:16}"
        for column, clock in enumerate(["CPU", "wall"]):
            ours, peer = (min(run[name][column] for run in runs[version]) for version in sources)
            row += f" {clock} {ours:6.2f} s, peer {peer:6.2f} s, {ours / peer:.2f}x;"
        same = runs["ours"][0][name][2] == runs["peer"][0][name][2]
        print(row, "the scored ids agree" if same else "the scored ids DIFFER")


if __name__ == "__main__":
    main()

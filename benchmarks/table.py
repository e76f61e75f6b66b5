"""Every benchmark that the docs quote: first those with a peer, in one table, and then the others."""

import json
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Any

import harness
import workloads

FOLDER = Path(__file__).parent
OTHERS = [
    "mixed.py --memory {device}",
    "ranks.py {device} {data}",
    "lag.py {device}",
    "replay.py {device}",
    "batch.py {device} {data}",
    "packing.py",
    "head.py --scaling {device}",
    "server.py {device} {data}",
    "server_load.py",
    "long.py {device}",
    "data.py {data}",
    "corpus.py {data}",
    "viewer.py {data}",
    "images.py {device}",
    "template_counts.py",
    "gpu_memory.py",
    "fsdp_error.py",
    "faults.py",
    "live_audit.py",
    "live_audit.py --cost",
]


def run(script: str, *arguments: str) -> Any:
    command = [sys.executable, str(FOLDER / script), *arguments, "--json"]
    *lines, last = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()
    print(*lines, sep="\n", file=sys.stderr)
    return json.loads(last)


def run_the_others(device: list[str], data: list[str]) -> None:
    """Each prints its own figures."""
    fields = {"device": shlex.join(device), "data": shlex.join(data)}
    for line in OTHERS:
        script, *arguments = shlex.split(line.format(**fields))
        print(f"\n{script}", *arguments, flush=True)
        subprocess.run([sys.executable, FOLDER / script, *arguments], check=True)


def main() -> None:
    parser = harness.parser(__doc__, repeats=2)
    workloads.add_data_flag(parser)
    parser.add_argument("--table-only", action="store_true")
    args = parser.parse_args()
    device = ["--device", args.device]
    data = ["--gsm8k", args.gsm8k] if args.gsm8k else []
    shared = [*device, "--repeats", str(args.repeats), *data]
    results = {
        "head": run("head.py", *device),
        "head, vocabulary 151,936": run("head.py", *device, "--vocabulary", "151936"),
    }
    results |= run("trainers.py", *shared)
    results["sampling"] = run("sampling.py", *shared, "--compiled-peer")
    results["mixed"] = run("mixed.py", *device)
    results["agent"] = run("agent.py", *device)

    print("| Workload | isograd | Other | Its time over ours | Our memory over its |\n|---|---|---|---|---|")
    for workload, result in results.items():
        seconds, memory = result["seconds"], result.get("extra_mib") or result.get("peak_mib") or {}
        ours = seconds.pop("isograd")
        for name, theirs in seconds.items():
            used = f"{memory['isograd'] / memory[name]:.2f}" if name in memory else ""
            print(f"| {workload} | {ours:.1f} s | {name} | {theirs / ours:.2f} | {used} |", flush=True)
    if not args.table_only:
        run_the_others(device, data)


if __name__ == "__main__":
    main()

"""Every comparison with a peer, in one table. It takes about 50 minutes on two cores."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import harness
import workloads


def run(script: str, *arguments: str) -> Any:
    command = [sys.executable, str(Path(__file__).with_name(script)), *arguments, "--json"]
    *lines, last = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()
    print(*lines, sep="\n", file=sys.stderr)
    return json.loads(last)


def main() -> None:
    parser = harness.parser(__doc__, repeats=2)
    workloads.add_data_flag(parser)
    args = parser.parse_args()
    device = ["--device", args.device]
    shared = [*device, "--repeats", str(args.repeats), *(["--gsm8k", args.gsm8k] if args.gsm8k else [])]
    results = {
        "head": run("head.py", *device),
        "head, vocabulary 151,936": run("head.py", *device, "--vocabulary", "151936"),
    }
    results |= run("trainers.py", *shared, "--int8") | {"sampling": run("sampling.py", *shared)}

    print(
        "| Workload | isograd | Floor | Other | Its time over ours | Our memory over its |\n|---|---|---|---|---|---|"
    )
    for workload, result in results.items():
        seconds, memory = result["seconds"], result.get("extra_mib") or result.get("peak_mib") or {}
        ours, floor = seconds.pop("isograd"), seconds.pop("floor")
        for name, theirs in seconds.items():
            used = f"{memory['isograd'] / memory[name]:.2f}" if name in memory else ""
            print(f"| {workload} | {ours:.1f} s | {floor:.1f} s | {name} | {theirs / ours:.2f} | {used} |")


if __name__ == "__main__":
    main()

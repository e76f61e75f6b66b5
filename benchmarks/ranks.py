"""The sft workload with one thread for each rank: one rank against several, and against --bitwise."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import harness
import workloads

from isograd.cli import main as isograd_command


def run(ranks: int, line: str) -> tuple[list[workloads.Row], list[float]]:
    """The run's metrics, and each rank's peak memory in MiB."""
    with tempfile.TemporaryDirectory() as folder:
        torchrun = f"-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node {ranks}".split()
        command = [sys.executable, *torchrun, __file__, "--child", f"{folder} {line} --output {folder}/run"]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode:
            sys.exit(result.stderr[-3000:])
        log = harness.steps_of(Path(folder, "run"))
        return log, [float(file.read_text()) for file in sorted(Path(folder).glob("peak*"))]


def main() -> None:
    parser = harness.parser(__doc__, repeats=1)
    workloads.add_data_flag(parser)
    parser.add_argument("--steps", type=int, default=2, help="timed steps in each run, after one to warm up")
    parser.add_argument("--four", action="store_true", help="also four ranks, for their memory")
    args = parser.parse_args()
    if args.child:
        folder, *line = args.child.split()
        code = isograd_command(line)
        Path(folder, f"peak{os.environ['RANK']}").write_text(str(harness.peak_mib(args.device)))
        sys.exit(code)

    print(harness.versions())
    contenders = {"2 ranks": (2, ""), "sharded": (2, "--shard"), "1 rank": (1, ""), "bitwise": (1, "--bitwise")}
    if args.four:
        contenders["4 ranks"] = 4, "--shard"
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    with tempfile.TemporaryDirectory() as folder:
        data = workloads.write(
            Path(folder, "data.jsonl"), workloads.records("sft", workloads.gsm8k(args.gsm8k), args.steps + 1)
        )
        line = f"sft --model {harness.MODEL} --data {data} --no-shuffle --threads 1 --device {args.device}"
        line += f" --steps {args.steps + 1}"
        norms, peaks = [], {}
        for _ in range(args.repeats):
            for name, (ranks, flags) in contenders.items():
                log, peaks[name] = run(ranks, f"{line} {flags}")
                seconds[name] += [row["step_time"] for row in log[1:]]
                norms.append(log[0]["grad_norm"])
                harness.check_same(f"the first gradient's norm ({name})", norms[-1], norms[0], args.device)
    middle = harness.medians(seconds)
    for name, values in seconds.items():
        memory = ", ".join(f"{peak:.0f}" for peak in peaks[name])
        ratio = middle[name] / middle["1 rank"]
        print(f"{name:8} {harness.spread(values)}, {ratio:.2f}x one rank's time, peak {memory} MiB")
    print(f"first gradient norms: {norms}")


if __name__ == "__main__":
    main()

"""Run the live audit on five real trainers, as shipped and with each fault planted. --cost measures time and memory."""

import argparse
import contextlib
import json
import os
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

SCRIPTS = Path(__file__).absolute().parent / "live_scripts"
TRAINERS = {
    "trainer": "transformers' Trainer",
    "trl_sft": "TRL's SFTTrainer",
    "trl_grpo": "TRL's GRPOTrainer",
    "accelerate": "An accelerate loop",
    "lightning": "Lightning",
}
FAULTS = ["mean_of_means", "divided_twice", "never_divided", "lost_micro_batch", "clipped_too_early"]
AUDIT = [sys.executable, "-m", "isograd", "audit", "--live", "--json", "--"]


def audit(trainer: str, ranks: int, fault: str) -> dict:
    command = [sys.executable]
    if ranks > 1:
        command += f"-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node {ranks}".split()
    with tempfile.TemporaryDirectory() as folder:
        line = [*AUDIT, *command, SCRIPTS / f"with_{trainer}.py", fault]
        environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        ended = subprocess.run(line, cwd=folder, env=environment, capture_output=True, text=True)
    report = json.loads(ended.stdout) if ended.stdout else {"verdict": ended.stderr[-1500:], "findings": []}
    report["faults"] = [finding["fault"] for finding in report["findings"]]
    print(
        trainer, ranks, fault, "->", report["verdict"], report["faults"], report.get("open_questions"), file=sys.stderr
    )
    return report


def table(trainers: list[str], all_ranks: list[int], jobs: int, with_faults: bool) -> bool:
    """Print the table, and return whether every correct run was clean and every planted fault alone was named."""
    is_right = True
    print("| Trainer | Ranks | With no fault planted | Planted faults that are named, and nothing else |")
    print("|---|---|---|---|")
    for trainer in trainers:
        for ranks in all_ranks:
            possible = [*FAULTS, "world_size_factor"] if ranks > 1 else FAULTS
            faults = possible if with_faults else []
            with ThreadPoolExecutor(jobs) as pool:
                runs = [pool.submit(audit, trainer, ranks, fault) for fault in ["none", *faults]]
            shipped, *planted = (run.result() for run in runs)
            named = sum(report["faults"] == [fault] for report, fault in zip(planted, faults, strict=True))
            is_right &= shipped["verdict"] == "clean" and named == len(faults)
            result = f"{shipped['verdict']}, `{shipped.get('aggregation')}`"
            print(f"| {TRAINERS[trainer]} | {ranks} | {result} | {named} of {len(faults)} |", flush=True)
    return is_right


def confirm_lightning() -> None:
    """Confirm the finding on Lightning's usual form, with gradients that no hook of the audit has touched."""
    import torch
    from torch.optim.optimizer import register_optimizer_step_post_hook

    print("Lightning, returning each micro-batch's mean loss:", audit("lightning", 1, "usual")["faults"])
    sys.path.insert(0, str(SCRIPTS))
    sys.argv[1:] = ["usual"]
    import common

    def direction(weights) -> torch.Tensor:  # the script clips, so only directions can be compared
        return torch.nn.functional.normalize(torch.cat([weight.grad.flatten() for weight in weights]), dim=0)

    seen = []
    register_optimizer_step_post_hook(lambda optimizer, *_: seen.append(direction(optimizer.param_groups[0]["params"])))
    runpy.run_path(str(SCRIPTS / "with_lightning.py"))
    batches = common.one_step()
    counts = [common.scored_tokens(batch) for batch in batches]
    for name, weights in (("the token mean", counts), ("the mean of means", [1] * len(counts))):
        model = common.model()
        sum(weight * model(**batch).loss for weight, batch in zip(weights, batches, strict=True)).backward()
        print(
            f"  its gradient's direction is {(seen[0] - direction(model.parameters())).norm():.2g} from that of {name}"
        )


def peak_and_seconds(command: list) -> tuple[float, float]:
    """Run a command, and return the sampled peak MiB of all its processes together, and the seconds that it took."""
    started, process, peak = time.perf_counter(), psutil.Popen(command, stdout=subprocess.DEVNULL), 0
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            peak = max(peak, sum(one.memory_info().rss for one in [process, *process.children(recursive=True)]))
        time.sleep(0.02)
    assert process.returncode == 0
    return peak / 2**20, time.perf_counter() - started


def one_cost(head: str) -> tuple[float, float, float, float]:
    """Return the seconds of a step, the seconds that the audit adds, and the peak MiB without and with the audit."""
    with tempfile.NamedTemporaryFile("r") as file:
        command = [sys.executable, SCRIPTS / "real_model.py", head, file.name]
        plain_peak, plain_seconds = peak_and_seconds(command)
        step_seconds = float(file.read())
        peak, seconds = peak_and_seconds([*AUDIT, *command])
    return step_seconds, seconds - plain_seconds, plain_peak, peak


def cost() -> None:
    for head in ("logits", "fused"):
        runs = [one_cost(head) for _ in range(3)]
        step, added, plain_peak, peak = map(statistics.median, zip(*runs, strict=True))
        print(
            f"{head}: a step takes {step:.1f} s, the audit adds {added:.1f} s, or {added / step:.2f} steps. "
            f"Peak memory: {peak:.0f} over {plain_peak:.0f} MiB, {peak / plain_peak:.2f}x",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trainers", nargs="*", default=list(TRAINERS), help=", ".join(TRAINERS))
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--jobs", type=int, default=1, help="audits at once")
    parser.add_argument("--no-faults", action="store_true")
    parser.add_argument("--cost", action="store_true")
    args = parser.parse_args()
    if args.cost:
        return cost()
    is_right = table(args.trainers, args.ranks, args.jobs, not args.no_faults)
    if "lightning" in args.trainers:
        confirm_lightning()
    sys.exit(0 if is_right else 1)


if __name__ == "__main__":
    main()

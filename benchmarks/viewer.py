"""`isograd view` in Chromium, on a made-up log of 10,000 steps and 500,000 episodes. And what logging costs a step."""

import json
import math
import random
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import harness
import psutil
import workloads

import isograd
from isograd.core import ledger
from isograd.train import loop

sys.path.append(str(Path(__file__).parents[1] / "tests/helpers"))
from browsing import chromium, viewer

STEPS, GROUPS, GROUP_SIZE, PROMPT_TOKENS, REPLY_TOKENS = 10_000, 10, 5, 60, 100
METRICS = ["reward", "loss", *(f"reward/part {n}" for n in range(3)), *(f"metric {n}" for n in range(25))]


def write_run(folder: Path, problems: list[workloads.Row]) -> None:
    draw = random.Random(0)
    (folder / "config.yaml").write_text("format_version: 3\nmethod: grpo\n")
    ids, logprobs = draw.choices(range(49152), k=REPLY_TOKENS), [round(-draw.random(), 6) for _ in range(REPLY_TOKENS)]
    call = {"prompt_ids": ids[:PROMPT_TOKENS], "completion_ids": ids, "logprobs": logprobs}
    tokens = json.dumps({"completion_ids": ids, "calls": [call]})[1:]
    with (folder / "metrics.jsonl").open("w") as metrics, (folder / "samples.jsonl").open("w") as samples:
        for step in range(1, STEPS + 1):
            print(json.dumps({"step": step} | {x: math.log(step) + draw.random() for x in METRICS}), file=metrics)
            for place in range(GROUPS * GROUP_SIZE):
                record = (step * GROUPS + place // GROUP_SIZE) % len(problems)
                row = {"step": step, "split": "train", "group": place // GROUP_SIZE, "record": record}
                row |= {"prompt": problems[record]["question"], "completion": problems[record]["answer"]}
                print(json.dumps(row | {"reward": draw.random()})[:-1], tokens, sep=", ", file=samples)


def time_the_page(folder: Path) -> None:
    with viewer(folder) as (address, process), chromium() as browser:
        page = browser.new_page(viewport={"width": 1280, "height": 800})
        page.set_default_timeout(600_000)

        def seconds(place: str, selector: str) -> float:
            started = time.perf_counter()
            page.goto(f"{address}#{place}")
            page.wait_for_function("selector => document.querySelector(selector)", arg=selector)
            return time.perf_counter() - started

        print(f"first curve: {seconds('', '.js-line'):.2f} s", flush=True)
        print(f"indexing, up to the last step: {seconds(f'view=list&step={STEPS}', '.reply'):.1f} s", flush=True)
        numbers = random.Random(0).sample(range(STEPS * GROUPS * GROUP_SIZE), 20)
        waits = [seconds(f"view=row&number={n}", f"main:has(.token) a[href$='number={n + 1}']") for n in numbers]
        print(f"an episode: {harness.spread(waits)}")
        print(f"a search: {seconds('view=list&search=muffins', 'main:not(:has(progress)) .js-line'):.1f} s")
        status = Path(f"/proc/{process.pid}/status").read_text()
        print(f"the viewer's peak: {int(status.partition('VmHWM:')[2].split()[0]) / 1024:.0f} MiB")
        heap = page.evaluate("performance.memory.totalJSHeapSize")
        print(f"the page's heap: {heap / 2**20:.0f} MiB; {psutil.cpu_count()} cores")


def time_the_logging(folder: Path, problems: list[workloads.Row]) -> None:
    """Time all that a default run does for its logs, as a share of its steps."""
    spent = [0.0]

    def timed(owner: Any, name: str) -> Any:
        function: Callable[..., Any] = getattr(owner, name)

        def call(*arguments: Any) -> Any:
            started = time.perf_counter()
            result = function(*arguments)
            spent[0] += time.perf_counter() - started
            return result

        return patch.object(owner, name, call)

    shared = {"model": harness.MODEL, "data": problems[:16], "steps": 2, "output": folder, "overwrite": True}
    rl = {"reward": lambda completions: list(map(len, completions)), "batch_size": 2, "max_new_tokens": 32}
    with (
        timed(loop, "episode_rows"),
        timed(loop, "record_rows"),
        timed(loop, "with_own_losses"),
        timed(loop.RunWriter, "log"),
        timed(ledger, "tagged_sums"),
    ):
        for method, options in ((isograd.sft, {"batch_size": 4}), (isograd.grpo, rl)):
            spent[0] = 0.0
            steps = sum(row["step_time"] for row in method(**shared, **options).metrics)
            print(f"logging in {method.__name__}: {spent[0] / steps:.3%} of a step", flush=True)


def main() -> None:
    parser = harness.parser(__doc__, repeats=1)
    workloads.add_data_flag(parser)
    problems = workloads.gsm8k(parser.parse_args().gsm8k)
    with tempfile.TemporaryDirectory() as folder:
        write_run(Path(folder), problems)
        print(f"samples.jsonl: {Path(folder, 'samples.jsonl').stat().st_size / 1e9:.1f} GB", flush=True)
        time_the_page(Path(folder))
        time_the_logging(Path(folder, "run"), problems)


if __name__ == "__main__":
    main()

"""Run `isograd demo`, in which a real model learns by RL to add, or to use tools."""

import shutil
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

from rich.console import Console

from isograd.api.calls import grpo, sft
from isograd.config.options.demo import DemoConfig
from isograd.core.errors import require
from isograd.demo import addition, office
from isograd.demo.cut_table import cut_table
from isograd.runs.folder import RunFolder, new_output
from isograd.runs.layout import names_written
from isograd.runtime.files import write_errors

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SUM_STEPS = 120

# These are the tool demo's settings. A batch holds each kind of question equally often, because a rarer kind is soon
# never answered right, and its groups then give no signal.
WARM_STEPS, WARM_BATCH, WARM_LR = 20, 9, 5e-5
TOOL_STEPS, QUESTIONS, EPISODES, TOOL_LR = 50, 6, 6, 1e-5
TOOL_WARMUP = 5  # Adam's first steps are its largest, and one of them can all but rule out a sequence of calls
HELD_OUT = 60


def main(demo: DemoConfig) -> None:
    """Run the demo. The task's data and rewards go into the run folder, so that its config.yaml repeats the run."""
    output = Path(demo.output) if demo.output else new_output("demo")
    console = Console(markup=False, highlight=False)
    run_task = _run_tools if demo.task == "tools" else _run_sums
    run_task(demo, output, console)
    console.print(f"Its replies are in {output / 'samples.jsonl'}", soft_wrap=True)


def _run_sums(demo: DemoConfig, output: Path, console: Console) -> None:
    task = _write_task(demo, output, Path(addition.__file__), addition.write)
    console.print(cut_table())

    console.print(f"\nTeaching {MODEL} to add, by GRPO.")
    result = grpo(
        model=MODEL,
        data=task / "train.jsonl",
        eval_data=task / "held_out.jsonl",
        reward=[f"{task / 'addition.py'}:{name}" for name in ("exact", "last_number", "brevity")],
        reward_weights=[1.0, 0.5, 0.5],
        max_new_tokens=16,
        lr=1e-5,
        lr_decay="linear",
        steps=demo.steps or SUM_STEPS,
        seed=demo.seed,
        device=demo.device,
        output=output,
        overwrite=demo.overwrite,
    )

    before, after = result.metrics[0]["initial_eval_reward/exact"], result.metrics[-1]["eval_reward/exact"]
    console.print(f"\nGreedy accuracy on sums it never trained on: {before:.1%} before, {after:.1%} after.")


def _run_tools(demo: DemoConfig, output: Path, console: Console) -> None:
    steps = demo.steps or TOOL_STEPS
    write = partial(
        office.write, demonstrations=WARM_STEPS * WARM_BATCH, questions=steps * QUESTIONS, held_out=HELD_OUT
    )
    task = _write_task(demo, output, Path(office.__file__), write)

    console.print(f"Showing {MODEL} how to call two tools, by SFT on calls that ignore the question.")
    warm_start = sft(
        model=MODEL,
        data=task / "warm_start.jsonl",
        chat_template=task / "chat_template.jinja",
        batch_size=WARM_BATCH,
        shuffle=False,
        lr=WARM_LR,
        lr_decay="linear",
        seed=demo.seed,
        device=demo.device,
        output=output / "warm_start",
        overwrite=demo.overwrite,
    )

    console.print("\nTeaching it which calls answer which question, by GRPO.")
    result = grpo(
        model=warm_start.folder / "model",
        data=task / "train.jsonl",
        eval_data=task / "held_out.jsonl",
        env=f"{task / 'office.py'}:Office",
        reward=f"{task / 'office.py'}:correct",
        response_template=task / "response_template.json",
        max_turns=3,
        max_new_tokens=10,
        batch_size=QUESTIONS,
        group_size=EPISODES,
        shuffle=False,
        lr=TOOL_LR,
        warmup_steps=min(TOOL_WARMUP, steps - 1),
        steps=steps,
        seed=demo.seed,
        device=demo.device,
        output=output,
        overwrite=demo.overwrite,
    )

    first, last = result.metrics[0], result.metrics[-1]
    console.print("\nGreedy accuracy on questions about people it never trained on:")
    metrics = {"all": "eval_reward"} | {kind: f"eval_reward/{kind}" for kind in office.KINDS}
    for label, metric in metrics.items():
        console.print(f"{label:>14}: {first[f'initial_{metric}']:6.1%} before, {last[metric]:6.1%} after")


def _write_task(demo: DemoConfig, output: Path, source: Path, write: Callable[[Path, int], None]) -> Path:
    """Copy the task's code into the run folder, and have it write its data there."""
    folder = output / "task"
    with closing(RunFolder(output, names_written({}, "grpo"), reuse=demo.overwrite)):
        is_ours = not folder.exists() or any((folder / name).exists() for name in ("addition.py", "office.py"))
        require(is_ours, f"isograd did not write {folder}, and will not write to it. Choose another --output")
        with write_errors(folder):
            folder.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, folder)
            write(folder, demo.seed)
    return folder

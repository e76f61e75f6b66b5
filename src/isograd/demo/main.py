"""Run `isograd demo`, in which a real model learns by RL to add, to use tools, or to read tickets."""

import shutil
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from rich.console import Console

from isograd.api.calls import eval as evaluate, grpo, sft
from isograd.config.options.demo import DemoConfig
from isograd.core.errors import require
from isograd.demo import addition, office, tickets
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

# These are the image demo's settings. At a quarter of its usual pixels, a ticket takes 16 tokens.
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_SIZE = {"longest_edge": tickets.PIXELS}
IMAGE_OPTIONS = {"do_image_splitting": False, "size": _SIZE, "max_image_size": _SIZE, "image_seq_len": 16}
TICKETS, HELD_OUT_TICKETS, TICKET_WARM_EPOCHS, TICKET_WARM_LR = 32, 32, 4, 3e-4
# With smaller groups or a higher rate, a digit may settle on a wrong desk, and never try the right one again.
TICKET_STEPS, TICKET_GROUP, TICKET_LR = 50, 16, 1e-4


def main(demo: DemoConfig) -> None:
    """Run the demo. The task's data and rewards go into the run folder, so that its config.yaml repeats the run."""
    output = Path(demo.output) if demo.output else new_output("demo")
    console = Console(markup=False, highlight=False)
    run_task = {"sums": _run_sums, "tools": _run_tools, "images": _run_images}[demo.task]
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


def _run_images(demo: DemoConfig, output: Path, console: Console) -> None:
    write = partial(tickets.write, tickets=TICKETS, held_out=HELD_OUT_TICKETS)
    task = _write_task(demo, output, Path(tickets.__file__), write)
    shared: dict[str, Any] = {"seed": demo.seed, "device": demo.device, "overwrite": demo.overwrite, "shuffle": False}
    judged: dict[str, Any] = {"reward": f"{task / 'tickets.py'}:correct", "max_new_tokens": 5}

    console.print(f"Showing {VISION_MODEL} how to answer with a digit and a desk, by SFT on every desk alike.")
    warm_start = sft(
        model=VISION_MODEL,
        data=task / "warm_start.jsonl",
        image_options=IMAGE_OPTIONS,
        lora_rank=8,
        lr=TICKET_WARM_LR,
        batch_size=32,
        epochs=TICKET_WARM_EPOCHS,
        output=output / "warm_start",
        **shared,
    )

    console.print("\nTeaching it which desk serves which digit, by GRPO.")
    result = grpo(
        model=warm_start.folder / "model",
        data=task / "train.jsonl",
        eval_data=task / "held_out.jsonl",
        batch_size=len(tickets.DESKS),
        lr=TICKET_LR,
        group_size=TICKET_GROUP,
        steps=demo.steps or TICKET_STEPS,
        output=output,
        **shared | judged,
    )

    blank = evaluate(model=result.folder / "model", data=task / "blank.jsonl", device=demo.device, **judged)["reward"]
    before, after = result.metrics[0]["initial_eval_reward"], result.metrics[-1]["eval_reward"]
    console.print(f"\nGreedy accuracy on tickets it never trained on: {before:.1%} before, {after:.1%} after.")
    console.print(f"On blank tickets: {blank:.1%}.")


def _write_task(demo: DemoConfig, output: Path, source: Path, write: Callable[[Path, int], None]) -> Path:
    """Copy the task's code into the run folder, and have it write its data there."""
    folder = output / "task"
    with closing(RunFolder(output, names_written({}, "grpo"), reuse=demo.overwrite)):
        is_ours = not folder.exists() or any(
            (folder / name).exists() for name in ("addition.py", "office.py", "tickets.py")
        )
        require(is_ours, f"isograd did not write {folder}, and will not write to it. Choose another --output")
        with write_errors(folder):
            folder.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, folder)
            write(folder, demo.seed)
    return folder

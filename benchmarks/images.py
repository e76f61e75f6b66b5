"""Steps on images against TRL: SmolVLM with a frozen tower, on the demo's tickets, each in a process of its own."""

import json
import tempfile
from pathlib import Path
from typing import Any

import harness
import torch
from PIL import Image

import isograd
from isograd.demo import tickets
from isograd.demo.main import IMAGE_OPTIONS, VISION_MODEL

RECORDS, PROMPTS, GROUP, NEW_TOKENS = 8, 2, 8, 16
# Each workload, with the sizes of micro-batch that TRL is tried with.
WORKLOADS = {"sft": (4, 8), "sft-repeated": (4, 8), "grpo": (8, 16)}


def records(workload: str, steps: int, folder: Path) -> list[dict[str, Any]]:
    """Return the records of all steps. In sft-repeated, each step has the first one's images."""
    count = steps * (PROMPTS if workload == "grpo" else RECORDS)
    tickets.write(folder, seed=0, tickets=count, held_out=0)
    rows = list(map(json.loads, (folder / "train.jsonl").read_text().splitlines()))
    rows = rows[:RECORDS] * steps if workload == "sft-repeated" else rows
    result = []
    for row in rows:
        result.append({"prompt": [{"role": "user", "content": row["question"]}]})
        result[-1]["images"] = [Image.open(folder / row["image"]).convert("RGB")]
        if workload != "grpo":
            result[-1]["completion"] = [{"role": "assistant", "content": f"It is ticket {row['answer']}."}]
    return result


def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [sum(ids) % 5 for ids in completion_ids]


def ours(workload: str, rows: list[dict[str, Any]], steps: int, device: str, folder: Path) -> list[float]:
    options: dict[str, Any] = {"model": VISION_MODEL, "image_options": IMAGE_OPTIONS, "data": rows, "steps": steps}
    options |= {"shuffle": False, "device": device, "output": folder / "run"}
    if workload == "grpo":
        sampling = {"group_size": GROUP, "max_new_tokens": NEW_TOKENS, "train_on_truncated": True}
        result = isograd.grpo(**options, **sampling, reward=reward, batch_size=PROMPTS)
    else:
        result = isograd.sft(**options, batch_size=RECORDS)
    return [row["step_time"] for row in result.metrics]


def theirs(workload: str, rows: list[Any], steps: int, device: str, folder: Path, micro_batch: int) -> list[float]:
    import transformers
    import trl
    from datasets import Dataset
    from peers import Stopwatch, trainer_options

    model = transformers.AutoModelForImageTextToText.from_pretrained(VISION_MODEL, dtype=torch.float32)
    for part in (model.model.vision_model, model.model.connector):
        part.requires_grad_(False)
    sequences, stopwatch = PROMPTS * GROUP if workload == "grpo" else RECORDS, Stopwatch()
    options = trainer_options(str(folder), steps, device, micro_batch, sequences)
    shared = {"model": model, "train_dataset": Dataset.from_list(rows), "callbacks": [stopwatch]}
    shared["processing_class"] = transformers.AutoProcessor.from_pretrained(VISION_MODEL, **IMAGE_OPTIONS)
    if workload == "grpo":
        sampling = {"num_generations": GROUP, "max_completion_length": NEW_TOKENS, "shuffle_dataset": False}
        config = trl.GRPOConfig(**options, **sampling, beta=0.0, loss_type="dapo")
        trl.GRPOTrainer(args=config, reward_funcs=reward, **shared).train()
    else:
        trl.SFTTrainer(args=trl.SFTConfig(**options, max_length=None), **shared).train()
    return stopwatch.seconds


def main() -> None:
    parser = harness.parser(__doc__, repeats=2)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    args = parser.parse_args()
    if args.child:
        workload, micro_batch = json.loads(args.child)
        with tempfile.TemporaryDirectory() as folder:
            steps = args.repeats + 1
            given = workload, records(workload, steps, Path(folder)), steps, args.device, Path(folder)
            seconds = theirs(*given, micro_batch) if micro_batch else ours(*given)
        return print("\n" + json.dumps(seconds[1:]))
    print(harness.versions("trl"))
    for workload in args.workloads:
        names = {"isograd": None} | {f"trl/{size}": size for size in WORKLOADS[workload]}
        seconds = {name: harness.in_fresh_process([workload, size]) for name, size in names.items()}
        middle = harness.medians(seconds)
        for name, values in seconds.items():
            ratio = middle[name] / middle["isograd"]
            print(f"{workload:13} {name:8} {harness.spread(values)}, {ratio:.2f}x isograd's time", flush=True)


if __name__ == "__main__":
    main()

"""One GRPO step on episodes with a tool: isograd against TRL's GRPOTrainer, each in a process of its own.

Both really sample every reply, to a fixed length, and its last token is replaced by the end token. A response template
reads any reply as a call of the one tool, whose result has a fixed length too. So both do the same work.
"""

import json
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import harness
import torch
import workloads
from transformers import AutoModelForCausalLM, AutoTokenizer
from workloads import Row

TASKS, EPISODES, CALLS = 2, 8, 4
SYSTEM_TOKENS, REPLY_TOKENS, RESULT_TOKENS = 300, 24, 40

CHAT_TEMPLATE = (
    "{% for tool in tools or [] %}Tool: {{ tool.function.name }}\n{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_CALL = {"type": "function", "function": {"name": "read_log", "arguments": {}}}
RESPONSE_TEMPLATE = {
    "start_anchor": "<|im_start|>assistant\n",
    "defaults": {"role": "assistant", "content": ""},
    "fields": {"tool_calls": {"repeats": True, "transform": _CALL}},
}


def read_log() -> str:
    """The log's next lines."""
    return "The" + " job is still running" * (RESULT_TOKENS // 4 - 1) + " right now."  # a token for each word


def tokenizer_for(model: str) -> Any:
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.chat_template, tokenizer.response_template = CHAT_TEMPLATE, RESPONSE_TEMPLATE
    return tokenizer


def records(tokenizer: Any, steps: int) -> list[Row]:
    rules = "".join(
        f"Rule {n}: read the log of each job before you report on its state. " for n in range(SYSTEM_TOKENS)
    )
    system = {"role": "system", "content": tokenizer.decode(tokenizer.encode(rules, verbose=False)[:SYSTEM_TOKENS])}
    questions = [f"Job {number} was started this morning. How far has it come?" for number in range(steps * TASKS)]
    return [{"prompt": [system, {"role": "user", "content": question}]} for question in questions]


def ours(args: Any, tokenizer: Any, rows: list[Row], folder: Path) -> Row:
    from isograd.cli import main as isograd_command
    from isograd.endpoint.parsing import ReplyParser
    from isograd.sampling.generator import LocalGenerator

    generate = LocalGenerator.generate

    async def to_fixed_length(self: Any, prompt: Any, settings: Any, *more: Any) -> Any:
        sample = await generate(self, prompt, replace(settings, stop_tokens=()), *more)
        return replace(sample, tokens=[*sample.tokens[:-1], tokenizer.eos_token_id], stopped=True)

    LocalGenerator.generate = to_fixed_length
    ReplyParser._reads_probe = lambda *_: True  # a run would reject a template that reads every reply as a call
    tokenizer.save_pretrained(folder / "tokenizer")
    line = f"--model {args.model} --tokenizer {folder}/tokenizer --output {folder}/run --device {args.device}"
    line += f" --data {workloads.write(folder / 'data.jsonl', rows)} --no-shuffle --steps {args.steps + 1}"
    line += f" --batch-size {TASKS} --group-size {EPISODES} --max-turns {CALLS} --max-new-tokens {REPLY_TOKENS}"
    line += f" --tools {__file__}:read_log --reward {workloads.__file__}:reward {args.flags}"
    assert isograd_command(["grpo", *line.split()]) == 0

    log = harness.steps_of(folder / "run")
    episodes = map(json.loads, (folder / "run" / "samples.jsonl").read_text().splitlines())
    lengths = [
        last["kept"] + len(last["new_ids"]) + len(last["completion_ids"]) - len(first["prompt_ids"])
        for first, *_, last in (episode["calls"] for episode in episodes)
    ]
    sampling = [row["sample_time"] for row in log]
    return {"seconds": [row["step_time"] for row in log], "lengths": lengths, "sampling": sampling, "last": log[-1]}


def theirs(args: Any, tokenizer: Any, rows: list[Row], folder: Path, micro_batch: int) -> Row:
    import trl
    from datasets import Dataset
    from peers import Stopwatch

    stopwatch, lengths = Stopwatch(), []

    def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
        lengths.extend(map(len, completion_ids))
        return workloads.reward(completion_ids)

    fixed_length = {"min_new_tokens": REPLY_TOKENS - 1, "max_new_tokens": REPLY_TOKENS}
    config = trl.GRPOConfig(
        output_dir=str(folder),
        max_steps=args.steps + 1,
        learning_rate=1e-5,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=TASKS * EPISODES // micro_batch,
        num_generations=EPISODES,
        max_tool_calling_iterations=CALLS - 1,
        max_completion_length=2 * CALLS * (REPLY_TOKENS + RESULT_TOKENS),  # of an episode, and never reached
        generation_kwargs=fixed_length | {"forced_eos_token_id": tokenizer.eos_token_id},
        use_cpu=args.device == "cpu",
        bf16=args.device != "cpu",
        shuffle_dataset=False,
        save_strategy="no",
        report_to="none",
        **{"gradient_checkpointing": False} | json.loads(args.peer_options),
    )
    model, data = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32), Dataset.from_list(rows)
    trl.GRPOTrainer(model, reward, config, data, None, tokenizer, callbacks=[stopwatch], tools=[read_log]).train()
    return {"seconds": stopwatch.seconds, "lengths": lengths}


def child(args: Any, name: str) -> None:
    tokenizer = tokenizer_for(args.model)
    rows = records(tokenizer, args.steps + 1)
    with tempfile.TemporaryDirectory() as folder:
        if name == "isograd":
            result = ours(args, tokenizer, rows, Path(folder))
        else:
            result = theirs(args, tokenizer, rows, Path(folder), int(name.removeprefix("trl/")))
    print("\n" + json.dumps(result | {"peak_mib": harness.peak_mib(args.device)}))


def main() -> None:
    parser = harness.parser(__doc__, repeats=1)
    parser.add_argument("--model", default=harness.MODEL, help="one with SmolLM2's tokenizer")
    parser.add_argument("--steps", type=int, default=1, help="timed steps in each process, after one to warm up")
    parser.add_argument("--flags", default="", help="more flags for isograd")
    parser.add_argument("--micro-batches", type=int, nargs="*", default=[1], help="TRL runs once with each size")
    parser.add_argument("--peer-options", default="{}", help="JSON: more options of GRPOConfig")
    args = parser.parse_args()
    if args.child:
        return child(args, json.loads(args.child))

    print(harness.versions("trl"))
    runs: dict[str, list[Row]] = {name: [] for name in ("isograd", *(f"trl/{size}" for size in args.micro_batches))}
    for _ in range(args.repeats):
        for name, own in runs.items():
            own.append(harness.in_fresh_process(name))
    lengths = {name: sorted({length for run in own for length in run["lengths"]}) for name, own in runs.items()}
    if len({length for own in lengths.values() for length in own}) > 1:
        raise SystemExit(f"the episodes differ in length: {lengths}")

    seconds = {name: [value for run in own for value in run["seconds"][1:]] for name, own in runs.items()}
    peak = {name: max(run["peak_mib"] for run in own) for name, own in runs.items()}
    middle = harness.medians(seconds)
    for name, values in seconds.items():
        ratio = middle[name] / middle["isograd"]
        print(f"{name:8} {harness.spread(values)}, {ratio:.2f}x isograd's time, peak {peak[name]:.0f} MiB")
    sampling = [value for run in runs["isograd"] for value in run["sampling"][1:]]
    last = runs["isograd"][0]["last"]
    print(f"isograd ran {last['computed_tokens']} rows in its last update, and scored {last['tokens']:.0f}")
    print(f"An episode adds {lengths['isograd'][0]} tokens. isograd sampled for {harness.spread(sampling)}")
    if args.json:
        print(json.dumps({"agent": {"seconds": middle, "peak_mib": peak}}))


if __name__ == "__main__":
    main()

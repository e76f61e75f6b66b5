"""Whole training steps: isograd's commands against TRL and transformers' Trainer, each in a process of its own."""

import json
import tempfile
from pathlib import Path
from typing import Any

import harness
import torch
import workloads
from transformers import AutoModelForCausalLM
from workloads import Row

import isograd
from isograd.cli import main as isograd_command
from isograd.lora.adapter import add_lora

# PEER/MICRO_BATCH[/compiled]: the fastest settings that we found. --peers and --peer-options try others.
PEERS = {
    "sft": ["trainer/1", "trl/1"],
    "dpo": ["trl/1"],
    "grpo": ["trl/1"],
    "grpo-lora": ["trl/1"],
    "grpo-short": ["trl/2"],
}


def ours(workload: str, rows: list[Row], steps: int, device: str, folder: str, flags: str = "") -> Row:
    line = f"--model {harness.MODEL} --data {workloads.write(Path(folder, 'data.jsonl'), rows)} --output {folder}/run"
    line += f" --steps {steps} --no-shuffle --device {device} {flags}"
    if workload.startswith("grpo"):
        line += (
            f" --batch-size {workloads.PROMPTS} --group-size {workloads.GROUP} --max-new-tokens {workloads.NEW_TOKENS}"
        )
        line += f" --reward {workloads.__file__}:reward"
        if workload == "grpo-lora":
            line += f" --lora-rank {workloads.LORA_RANK} --kl-coef {workloads.KL_COEF}"
    else:
        line += f" --batch-size {workloads.PAIRS if workload == 'dpo' else workloads.EXAMPLES}"
    assert isograd_command([workload.partition("-")[0], *line.split()]) == 0
    log = harness.steps_of(Path(folder, "run"))
    return {"seconds": [row["step_time"] for row in log], "grad_norm": log[0]["grad_norm"], "log": log[1:]}


def our_grad_norm(workload: str, sampled: list[list[list[int]]], device: str) -> float:
    """The samplers draw different random numbers, so the update is compared on the peer's samples."""
    model = AutoModelForCausalLM.from_pretrained(harness.MODEL, dtype=torch.float32)
    if workload == "grpo-lora":  # at the first step, its KL term has no gradient
        model = add_lora(model, workloads.LORA_RANK, workloads.LORA_ALPHA, None)
    engine = isograd.Engine(isograd.LanguageModel(model.to(device)), torch.optim.SGD(model.parameters()))
    groups = torch.arange(len(sampled)) // workloads.GROUP
    advantages = isograd.losses.group_advantages(workloads.reward([ids for _, ids in sampled]), groups, eps=1e-4)
    batch = [
        isograd.Example.from_completion(*ids).with_inputs(advantages=a)
        for ids, a in zip(sampled, advantages, strict=True)
    ]
    engine.forward_backward(batch, isograd.losses.named("ppo", on_policy=True))
    return engine.optim_step()["grad_norm"]


def child(args: Any, name: str, workload: str, options: Row) -> None:
    rows = workloads.records(workload, workloads.gsm8k(args.gsm8k), args.steps + 1)
    with tempfile.TemporaryDirectory() as folder:
        if name.startswith("isograd"):
            result = ours(workload, rows, args.steps + 1, args.device, folder, **options)
        else:
            import peers

            result = peers.train(name.partition("/")[0], workload, rows, args.steps + 1, args.device, folder, **options)
    print("\n" + json.dumps(result | {"peak_mib": harness.peak_mib(args.device)}))


def compare(args: Any, workload: str) -> Row:
    contenders = {"isograd": {"flags": args.flags}} | {f"isograd {x}": {"flags": x} for x in args.also}
    if args.int8 and workload == "grpo":
        contenders["isograd-int8"] = {"flags": "--sampler-int8"}
    peers = {
        name: {"micro_batch": int(name.split("/")[1]), "compiled": "compiled" in name} | json.loads(args.peer_options)
        for name in args.peers or PEERS[workload]
        if not args.alone
    }
    runs: dict[str, list[Row]] = {name: [] for name in contenders | peers}
    for repeat in range(args.repeats):
        for name, options in (contenders | peers).items():
            runs[name].append(result := harness.in_fresh_process([name, workload, options]))
            if name in peers and repeat == 0 and not options.get("packing"):  # packing changes the batch
                sampled = result["sampled"]
                norm = our_grad_norm(workload, sampled[0], args.device) if sampled else runs["isograd"][0]["grad_norm"]
                harness.check_same(f"the first gradient's norm ({name})", norm, result["grad_norm"], args.device)
    seconds = {name: [value for run in own for value in run["seconds"][1:]] for name, own in runs.items()}
    peak = {name: max(run["peak_mib"] for run in own) for name, own in runs.items()}
    middle = harness.medians(seconds)
    for name, values in seconds.items():
        ratio = middle[name] / middle["isograd"]
        warm_up = runs[name][0]["seconds"][0] - middle[name]
        print(
            f"{workload:10} {name:20} {harness.spread(values)}, {ratio:.2f}x isograd's time, "
            f"peak {peak[name]:.0f} MiB; the first step, which compiles, took {warm_up:.0f} s more",
            flush=True,
        )
    log = runs["isograd"][0]["log"]
    rows, scored, sampling = (
        sum(row[key] for row in log) / len(log) for key in ("computed_tokens", "tokens", "sample_time")
    )
    passes = 8 if sampling else 6  # under LoRA, the reference's pass takes the place of the weights' gradients
    middle["floor"] = harness.floor(passes, rows, scored, args.device)
    print(
        f"{workload:10} floor {middle['floor']:.2f} s; "
        f"isograd ran {rows:.0f} rows, scored {scored:.0f}, and sampled for {sampling:.2f} s",
        flush=True,
    )
    return {"seconds": middle, "peak_mib": peak}


def main() -> None:
    parser = harness.parser(__doc__, repeats=2)
    workloads.add_data_flag(parser)
    parser.add_argument("workloads", nargs="*", default=list(PEERS), help=", ".join(PEERS))
    parser.add_argument("--steps", type=int, default=1, help="timed steps in each process, after one to warm up")
    parser.add_argument("--flags", default="", help="more flags for isograd")
    parser.add_argument("--also", action="append", default=[], metavar="FLAGS", help="also run isograd with these")
    parser.add_argument("--peers", nargs="+", help="in place of the usual ones, such as trainer/2 or trl/1/compiled")
    parser.add_argument("--peer-options", default="{}", help="JSON: micro_batch, or any option of the peer's config")
    parser.add_argument("--int8", action="store_true", help="also run grpo with the int8 sampler")
    parser.add_argument("--alone", action="store_true", help="run no peer")
    parser.add_argument("--model", default=harness.MODEL, help="another model with a chat template")
    parser.add_argument("--prompts", type=int, default=workloads.PROMPTS, help="in one step of grpo")
    parser.add_argument("--new-tokens", type=int, default=workloads.NEW_TOKENS, help="in one reply of grpo")
    args = parser.parse_args()
    harness.MODEL, workloads.PROMPTS, workloads.NEW_TOKENS = args.model, args.prompts, args.new_tokens
    if args.child:
        return child(args, *json.loads(args.child))
    print(harness.versions("trl"))
    results = {workload: compare(args, workload) for workload in args.workloads}
    if args.json:
        print(json.dumps(results))


if __name__ == "__main__":
    main()

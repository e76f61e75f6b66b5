"""Sampling alone, on the grpo workload's prompts: the built-in sampler against transformers' generate."""

import copy
import json

import harness
import numpy as np
import torch
import workloads
from transformers import AutoModelForCausalLM, AutoTokenizer, CompileConfig

import isograd
from isograd.sequences.layout import Layout


def main() -> None:
    parser = harness.parser(__doc__, repeats=2)
    workloads.add_data_flag(parser)
    parser.add_argument("--compiled-peer", action="store_true", help="also compile generate, which takes minutes")
    args = parser.parse_args()
    print(harness.versions())
    tokenizer = AutoTokenizer.from_pretrained(harness.MODEL, padding_side="left")
    stock = AutoModelForCausalLM.from_pretrained(harness.MODEL, dtype=torch.float32).to(args.device)
    eager, compiled = (
        isograd.Sampler(isograd.LanguageModel(copy.deepcopy(stock), compile=choice)) for choice in (False, True)
    )
    texts = [row["prompt"] for row in workloads.records("grpo", workloads.gsm8k(args.gsm8k), steps=1)]
    padded = tokenizer(texts, padding=True, return_tensors="pt").to(args.device)

    def ours(sampler: isograd.Sampler, copies: int, settings: isograd.Sampling) -> list[list[int]]:
        sampler.clear()  # or it would still hold the prompts
        prompts = [tokenizer.encode(text) for text in texts for _ in range(copies)]
        return [sample.tokens for sample in sampler.sample(prompts, range(len(prompts)), settings)]

    def generate(**options: object) -> torch.Tensor:
        with torch.autocast(args.device, torch.bfloat16, enabled=args.device != "cpu"):
            return stock.generate(**padded, **options)[:, padded["input_ids"].shape[1] :]

    greedy = generate(max_new_tokens=4, do_sample=False)
    for sampler in (eager, compiled):
        started = harness.now()
        harness.check_same("the greedy tokens", ours(sampler, 1, isograd.Sampling(4, 0)), greedy, args.device)
    print(f"isograd's first compiled call: {harness.now() - started:.0f} s")
    options = {
        "max_new_tokens": workloads.NEW_TOKENS,
        "num_return_sequences": workloads.GROUP,
        "do_sample": True,
        "top_k": 0,
    }
    contenders = {
        "isograd": lambda: ours(eager, workloads.GROUP, isograd.Sampling(workloads.NEW_TOKENS)),
        "isograd, compiled": lambda: ours(compiled, workloads.GROUP, isograd.Sampling(workloads.NEW_TOKENS)),
        "generate": lambda: generate(**options),
    }
    if args.compiled_peer:
        config = CompileConfig(mode=None)
        config._compile_all_devices = True  # transformers compiles on a GPU only
        contenders["generate, compiled"] = lambda: generate(
            **options, cache_implementation="static", compile_config=config
        )
        started = harness.now()
        contenders["generate, compiled"]()
        print(f"generate's first call, which compiles: {harness.now() - started:.0f} s")
    seconds = harness.take_turns(contenders, args.repeats)
    middle = harness.medians(seconds)
    for name, values in seconds.items():
        print(f"{name:18} {harness.spread(values)}, {middle[name] / middle['isograd']:.2f}x isograd's time")
    if args.json:
        distinct = len(Layout.of([np.array(tokenizer.encode(text)) for text in texts]).input_ids)
        new = len(texts) * workloads.GROUP * workloads.NEW_TOKENS
        print(json.dumps({"seconds": middle | {"floor": harness.floor(2, distinct + new, new, args.device)}}))


if __name__ == "__main__":
    main()

"""The trainers' workloads, built from GSM8K (Cobbe et al. 2021, MIT licence)."""

import argparse
import json
import zlib
from pathlib import Path
from typing import Any

import harness
from transformers import AutoTokenizer

Row = dict[str, Any]
PROMPTS, GROUP, NEW_TOKENS, EXAMPLES, PAIRS = 2, 8, 64, 16, 4
LORA_RANK, LORA_ALPHA, KL_COEF = 16, 32, 0.04


def add_data_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--gsm8k", help="GSM8K's train.jsonl. Default: openai/gsm8k, from the Hub")


def gsm8k(path: str | None) -> list[Row]:
    if path:
        return [json.loads(line) for line in Path(path).read_text().splitlines()]
    from datasets import load_dataset

    return list(load_dataset("openai/gsm8k", "main", split="train"))


def records(workload: str, problems: list[Row], steps: int) -> list[Row]:
    """Rendered or tokenised here, so that every contender gets the same tokens."""
    tokenizer = AutoTokenizer.from_pretrained(harness.MODEL)
    solved = "\n\n".join(f"Question: {row['question']}\nAnswer: {row['answer']}" for row in problems[:2])
    system = [{"role": "system", "content": f"Solve the problem step by step, as in these examples.\n\n{solved}"}]

    def prompt(row: Row) -> str:
        turns = [
            *(system if workload in ("grpo", "grpo-lora", "dpo") else []),
            {"role": "user", "content": row["question"]},
        ]
        return tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)

    rows = problems[2:]
    if workload.startswith("grpo"):
        return [{"prompt": prompt(row)} for row in rows[: steps * PROMPTS]]
    if workload == "dpo":
        pairs = zip(rows[: steps * PAIRS], rows[1000:], strict=False)
        return [{"prompt": prompt(row), "chosen": row["answer"], "rejected": other["answer"]} for row, other in pairs]
    encoded = [
        (tokenizer.encode(prompt(row)), tokenizer.encode(row["answer"] + tokenizer.eos_token))
        for row in rows[: steps * EXAMPLES]
    ]
    return [{"input_ids": ids + reply, "labels": [-100] * len(ids) + reply} for ids, reply in encoded]


def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """Differs within every group, so that no work can be skipped."""
    return [zlib.crc32(str(ids).encode()) % 100 / 100 for ids in completion_ids]


def write(path: Path, rows: list[Row]) -> str:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)

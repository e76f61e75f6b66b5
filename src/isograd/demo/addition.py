"""Write and reward the demo's sums of two-digit numbers. The demo copies this file into its run folder."""

import json
import random
import re
from pathlib import Path
from typing import Any

Chat = list[dict[str, str]]


def record(a: int, b: int) -> dict[str, Any]:
    """Return a record whose prompt asks for a + b after one solved example."""
    turns = [("system", "Answer with only the number."), ("user", "What is 12 + 31?"), ("assistant", "43")]
    turns.append(("user", f"What is {a} + {b}?"))
    return {"prompt": [{"role": role, "content": content} for role, content in turns], "answer": str(a + b)}


def write(folder: Path, seed: int, held_out: int = 200) -> None:
    """Write train.jsonl and held_out.jsonl. A held-out sum is absent from training in both orders."""
    pairs = [(a, b) for a in range(10, 50) for b in range(a, 50) if (a, b) != (12, 31)]
    random.Random(seed).shuffle(pairs)
    splits = {
        "held_out": [(a, b) if index % 2 else (b, a) for index, (a, b) in enumerate(pairs[:held_out])],
        "train": sorted({order for a, b in pairs[held_out:] for order in ((a, b), (b, a))}),
    }
    for name, sums in splits.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(record(*pair)) + "\n" for pair in sums))


def exact(completions: list[Chat], answer: list[str], **_: Any) -> list[float]:
    """Give 1 if the reply is the answer, and nothing else."""
    return [float(chat[0]["content"].strip() == truth) for chat, truth in zip(completions, answer, strict=True)]


def last_number(completions: list[Chat], answer: list[str], **_: Any) -> list[float]:
    """Give 1 if the reply's last number is the answer."""
    numbers = [re.findall(r"\d+", chat[0]["content"]) for chat in completions]
    return [float(found[-1:] == [truth]) for found, truth in zip(numbers, answer, strict=True)]


def brevity(completions: list[Chat], completion_ids: list[list[int]], **_: Any) -> list[float]:
    """Give a finished reply its share of digits. At first, exact answers are too rare to learn from alone."""
    end_of_turn = 2
    rewards = []
    for chat, ids in zip(completions, completion_ids, strict=True):
        text = chat[0]["content"].strip()
        digits = [character for character in text if character.isdigit()]
        rewards.append(len(digits) / len(text) if text and ids[-1] == end_of_turn else 0.0)
    return rewards

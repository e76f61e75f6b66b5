"""Write the data that the example configs train on: python examples/sums.py [FOLDER]"""

import json
import random
import sys
from pathlib import Path

folder = Path(sys.argv[1] if len(sys.argv) > 1 else "runs/sums")
folder.mkdir(parents=True, exist_ok=True)


def prompt(a, b):
    """Return a chat that asks for a + b after one solved example."""
    return [
        {"role": "system", "content": "Answer with only the number."},
        {"role": "user", "content": "What is 12 + 31?"},
        {"role": "assistant", "content": "43"},
        {"role": "user", "content": f"What is {a} + {b}?"},
    ]


def write(name, records):
    (folder / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))


# A held-out sum is absent from training in both orders.
sums = [(a, b) for a in range(10, 50) for b in range(a, 50) if (a, b) != (12, 31)]
random.Random(0).shuffle(sums)
held_out = [(a, b) if index % 2 else (b, a) for index, (a, b) in enumerate(sums[:200])]
train = sorted({order for a, b in sums[200:] for order in ((a, b), (b, a))})

chance = random.Random(0)
for split, own in {"train": train, "held_out": held_out}.items():
    problems, solved, pairs = [], [], []  # for RL, SFT and DPO
    for a, b in own:
        answer, near_miss = str(a + b), str(a + b + chance.choice([-10, -2, -1, 1, 2, 10]))
        problems.append({"prompt": prompt(a, b), "answer": answer})
        solved.append({"prompt": prompt(a, b), "completion": answer})
        pairs.append({"prompt": prompt(a, b), "chosen": answer, "rejected": near_miss})
    write(split, problems)
    write(f"{split}_solved", solved)
    write(f"{split}_pairs", pairs)

"""Write the data of docs/tutorial.md to tutorial/: python examples/tutorial_data.py"""

import json
import random
from pathlib import Path

chance = random.Random(0)
sums = [(a, b) for a in range(10, 50) for b in range(a, 50)]  # no sum occurs in two of the files
chance.shuffle(sums)


def question(a, b):
    return [{"role": "user", "content": f"What is {a} + {b}?"}]


def reply(number, wording):
    return [{"role": "assistant", "content": wording.format(number)}]


def any_wording():
    return chance.choice(["It is {}.", "It is {}.", "{}"])


def pair(a, b):
    wording, wrong = any_wording(), a + b + chance.choice([-10, -1, 1, 10])
    return {"prompt": question(a, b), "chosen": reply(a + b, wording), "rejected": reply(wrong, wording)}


files = {
    "chats": [{"messages": question(a, b) + reply(a + b, any_wording())} for a, b in sums[:272]],
    "pairs": [pair(a, b) for a, b in sums[272:496]],
    "problems": [{"prompt": question(a, b), "answer": a + b} for a, b in sums[496:720]],
    "test": [{"prompt": question(a, b), "answer": a + b} for a, b in sums[720:]],
}
Path("tutorial").mkdir(exist_ok=True)
for name, records in files.items():
    Path(f"tutorial/{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
